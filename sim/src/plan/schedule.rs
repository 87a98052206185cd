//! A plan without its numbers.
//!
//! The planner sees only which slots each operation involves. Its *schedule* therefore serves for every list of
//! operations of the same shape: a circuit with new parameters, or the same segment in another branch.

use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::bind::bind;
use super::search::search;
use super::{Geometry, Layout, Positions, Stage};
use crate::lower::Op;

/// Schedules are forgotten when they cover this many operations together, which bounds their memory to a few MiB.
const REMEMBERED_OPS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Phase,
    Parity,
    Rotate,
    Flip,
    Dense,
    Probe,
}

/// The shape of an operation; see [`Op::mixes`] and [`Op::reads`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub mixes: u64,
    pub reads: u64,
    pub kind: Kind,
    /// The gain from running it now and not later. A phase gains nothing, as it can run anywhere.
    pub weight: u8,
    /// Its index among the operations.
    pub op: u32,
}

impl Node {
    fn new((op, index): (&Op, u32)) -> Self {
        let (kind, weight) = match op {
            Op::Phase(_) => (Kind::Phase, 0),
            Op::Parity(..) => (Kind::Parity, 0),
            Op::Rotate { .. } => (Kind::Rotate, 1),
            Op::Flip { .. } => (Kind::Flip, 1),
            Op::Dense { .. } => (Kind::Dense, 3),
            Op::Probe(_) => (Kind::Probe, 1),
        };
        Self { mixes: op.mixes(), reads: op.reads(), kind, weight, op: index }
    }

    /// The slots that the operation cannot have in the lanes.
    pub fn above_lanes(&self) -> u64 {
        if matches!(self.kind, Kind::Flip | Kind::Dense) { self.mixes | self.reads } else { 0 }
    }
}

pub(super) type OpList = SmallVec<u32, 8>;

/// A [`Sweep`](super::Sweep) that names its operations by index.
#[derive(Debug)]
pub(super) struct Draft {
    pub span: u64,
    /// Where the slots are during the sweep.
    pub positions: Positions,
    pub task: Task,
}

#[derive(Debug)]
pub(super) enum Task {
    /// The keys and phases of each table; then rotations, or one dense gate.
    Mix(Vec<(u64, OpList)>, OpList),
    /// One phase that is too wide for a table.
    Sparse(u32),
    Permute(OpList),
    Transpose(Vec<(u32, u32)>),
    Probe(u32),
}

/// The stages, and the layout after them.
pub(super) type Schedule = (Vec<Stage<Draft>>, Layout);

#[derive(Default)]
struct Remembered {
    schedules: FxHashMap<(Vec<Node>, Layout, Geometry), Arc<Schedule>>,
    ops: usize,
}

/// Makes plans, and remembers their schedules.
#[derive(Default)]
pub(crate) struct Planner(Mutex<Remembered>);

impl Planner {
    /// The stages that apply `ops` to a state with this `layout` and `gain`, which become those after them.
    pub fn plan(&self, ops: &[Op], layout: &mut Layout, gain: &mut f64, geometry: &Geometry) -> Vec<Stage> {
        let memory = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (ops.iter().zip(0..).map(Node::new).collect::<Vec<_>>(), layout.clone(), *geometry);
        let known = memory().schedules.get(&key).cloned();
        let made = known.unwrap_or_else(|| {
            let made = Arc::new(search(&key.0, layout, geometry));
            let mut memory = memory();
            if memory.ops > REMEMBERED_OPS {
                *memory = Remembered::default();
            }
            // A schedule without operations still takes room.
            memory.ops += ops.len() + 8;
            memory.schedules.insert(key, Arc::clone(&made));
            made
        });
        layout.clone_from(&made.1);
        made.0.iter().map(|stage| bind(stage, ops, gain, geometry.lanes())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Precision;
    use crate::cpu::Kernels;
    use crate::plan::{Action, Mixing};

    #[test]
    fn operations_of_one_shape_share_a_schedule_but_not_their_numbers() {
        let (planner, geometry) = (Planner::default(), Kernels::new(Precision::F64, 512).geometry(1 << 16));
        for (slot, tan, schedules) in [(0, 0.5, 1), (0, -2.0, 1), (1, 0.5, 2)] {
            let mut gain = 1.0;
            let stages =
                planner.plan(&[Op::Rotate { slot, tan }], &mut Layout::new(12, &geometry), &mut gain, &geometry);
            let [Stage::Pass(pass)] = &stages[..] else { panic!("{stages:?}") };
            assert!(
                matches!(&pass.sweeps[0].action, Action::Mix { mixing: Mixing::Rotations(all), .. } if all[..] == [(0, tan)])
            );
            assert_eq!((planner.0.lock().unwrap().schedules.len(), gain), (schedules, (1.0 + tan * tan).sqrt()));
        }
    }
}
