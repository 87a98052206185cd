//! Tries several schedules for a large state and keeps the cheapest.
//!
//! Each choice of the planner is greedy, and one that leaves a few gates behind can cost a whole pass. Weighing the
//! operations differently leads it to other choices. The search gets a fixed share of the run's estimated time, so its
//! result depends on no clock and is the same on all ranks.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::costs::Costs;
use super::geometry::Geometry;
use super::layout::Layout;
use super::passes::schedule;
use super::schedule::{Schedule, Shape};

/// The share of the run that the search may take.
const SHARE: f64 = 0.015;
const MAX_TRIES: f64 = 48.0;
/// All tries together schedule at most this many operations, which keeps a plan for a huge state well under a second.
const MAX_OPS: f64 = 60_000.0;

pub(super) fn search(ops: &[Shape], start: &Layout, geometry: &Geometry) -> Schedule {
    let costs = Costs::of(geometry.device);
    let attempt = |ops: &[Shape]| {
        let schedule = schedule(ops, start.clone(), geometry);
        (schedule.stages.iter().map(|stage| costs.stage(stage, ops, geometry)).sum::<f64>(), schedule)
    };
    let (cost, first) = attempt(ops);
    let affordable = SHARE * cost / (costs.scheduling * (ops.len() * first.stages.len()).max(1) as f64);
    let others = (0..affordable.min(MAX_TRIES).min(MAX_OPS / ops.len() as f64) as u64).map(|variant| {
        let reweigh = |op: &Shape| Shape {
            weight: op.weight * (2 + (FxBuildHasher.hash_one((variant, op.mixes, variant)) >> 20) % 4) as u8,
            ..*op
        };
        attempt(&ops.iter().map(reweigh).collect::<Vec<_>>())
    });
    others.fold((cost, first), |best, other| if other.0 < best.0 { other } else { best }).1
}
