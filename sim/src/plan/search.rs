//! Tries several schedules for a large state and keeps the cheapest.
//!
//! Each choice of the planner is greedy, and one that leaves a few gates behind can cost a whole pass. Weighing the
//! operations differently leads it to other choices. The search gets a fixed share of the run's estimated time, so its
//! result depends on no clock and is the same on all ranks.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::costs::Costs;
use super::passes::schedule;
use super::schedule::{Node, Schedule};
use super::{Geometry, Layout};

/// The share of the run that the search may take.
const SHARE: f64 = 0.015;
const MAX_TRIES: f64 = 48.0;
/// All tries together schedule at most this many operations, which keeps a plan for a huge state well under a second.
const MAX_OPS: f64 = 60_000.0;

pub(super) fn search(ops: &[Node], start: &Layout, geometry: &Geometry) -> Schedule {
    let costs = Costs::of(geometry.device);
    let attempt = |ops: &[Node]| {
        let mut layout = start.clone();
        let stages = schedule(ops, &mut layout, geometry);
        (stages.iter().map(|stage| costs.stage(stage, ops, geometry)).sum::<f64>(), (stages, layout))
    };
    let mut best = attempt(ops);
    let affordable = SHARE * best.0 / (costs.scheduling * (ops.len() * best.1.0.len()).max(1) as f64);
    for variant in 0..affordable.min(MAX_TRIES).min(MAX_OPS / ops.len() as f64) as u64 {
        let reweigh = |op: &Node| Node {
            weight: op.weight * (2 + (FxBuildHasher.hash_one((variant, op.mixes, variant)) >> 20) % 4) as u8,
            ..*op
        };
        let other = attempt(&ops.iter().map(reweigh).collect::<Vec<_>>());
        if other.0 < best.0 {
            best = other;
        }
    }
    best.1
}
