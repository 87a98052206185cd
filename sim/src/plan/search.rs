//! Tries several schedules for a large state and keeps the cheapest.
//!
//! Each choice of the planner is greedy, and one that leaves a few gates behind can cost a whole pass. Weighing the
//! operations differently leads it to other choices. The search gets a fixed share of the run's estimated time, so its
//! result depends on no clock and is the same on all ranks.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::passes::schedule;
use super::schedule::{Draft, Kind, Node, Schedule, Task};
use super::{Geometry, Layout, Stage};

/// Scheduling one operation for one stage takes about as long as this many units of [`cost`].
const COST_PER_OP: f64 = 1000.0;
/// The share of the run that the search may take.
const SHARE: f64 = 0.015;
const MAX_TRIES: f64 = 48.0;
/// All tries together schedule at most this many operations, which keeps a plan for a huge state well under a second.
const MAX_OPS: f64 = 60_000.0;

pub(super) fn search(ops: &[Node], start: &Layout, geometry: &Geometry) -> Schedule {
    let attempt = |ops: &[Node]| {
        let mut layout = start.clone();
        let stages = schedule(ops, &mut layout, geometry);
        (stages.iter().map(|stage| cost(stage, ops, geometry)).sum::<f64>(), (stages, layout))
    };
    let mut best = attempt(ops);
    let affordable = SHARE * best.0 / (COST_PER_OP * (ops.len() * best.1.0.len()).max(1) as f64);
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

/// The time of a stage, in units of one multiply-add on a vector. The constants were measured with AVX-512.
fn cost(stage: &Stage<Draft>, ops: &[Node], geometry: &Geometry) -> f64 {
    const MEMORY: f64 = 110.0;
    const COPIES: f64 = 45.0;
    const MESSAGES: f64 = 1000.0;
    const LOAD_AND_STORE: f64 = 7.0;
    let vectors = |positions: u64| (1_u64 << (positions & !geometry.lanes()).count_ones()) as f64;
    match stage {
        Stage::Exchange(exchange) => {
            vectors(exchange.stored) * MESSAGES * (1.0 - 0.5_f64.powi(exchange.pairs.len() as i32))
        }
        Stage::Pass(pass) => {
            let sweeps = pass.sweeps.iter().map(|sweep| {
                let arithmetic = match &sweep.task {
                    Task::Mix(tables, mixed) => {
                        let mixing =
                            mixed.iter().map(|&op| if ops[op as usize].kind == Kind::Dense { 17.0 } else { 2.7 });
                        5.5 * tables.len() as f64 + mixing.sum::<f64>()
                    }
                    Task::Permute(_) => 14.0,
                    Task::Sparse(_) | Task::Transpose(_) | Task::Probe(_) => 0.0,
                };
                vectors(sweep.span | pass.outer()) * arithmetic.max(LOAD_AND_STORE)
            });
            let size = vectors(pass.stored | pass.tile);
            f64::max(size * MEMORY, size * COPIES + sweeps.sum::<f64>())
        }
    }
}
