//! A *schedule* is a plan without its angles and matrices.
//!
//! Scheduling sees only which slots each operation involves. A schedule therefore serves for every list of operations
//! of the same shapes: a circuit with new parameters, or the same segment in another branch.

use smallvec::SmallVec;

use super::layout::{Layout, Positions};
use super::stage::Stage;
use crate::lower::Op;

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
pub(super) struct Shape {
    pub mixes: u64,
    pub reads: u64,
    pub kind: Kind,
    /// How much it is worth to run it in this pass and not a later one. For a phase that is 0, as any tile can run it.
    pub weight: u8,
    /// Its index among the operations.
    pub op: u32,
}

impl Shape {
    pub fn new((op, index): (&Op, u32)) -> Self {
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

    /// The slots that must not be in the lanes when it runs, since flips and dense gates work on whole vectors.
    pub fn above_lanes(&self) -> u64 {
        if matches!(self.kind, Kind::Flip | Kind::Dense) { self.mixes | self.reads } else { 0 }
    }
}

/// Indices of operations.
pub(super) type OpList = SmallVec<u32, 8>;

/// A [`Sweep`](super::stage::Sweep) that names its operations by index.
#[derive(Debug)]
pub(super) struct ScheduledSweep {
    pub occupied: u64,
    /// Where the slots are during the sweep.
    pub positions: Positions,
    pub action: ScheduledAction,
}

#[derive(Debug)]
pub(super) enum ScheduledAction {
    /// The keys and phases of each table; then rotations, or one dense gate.
    Multiply(Vec<(u64, OpList)>, OpList),
    /// One phase that reads too many positions for a table.
    WidePhase(u32),
    Permute(OpList),
    Transpose(Vec<(u32, u32)>),
    Probe(u32),
}

pub(super) struct Schedule {
    pub stages: Vec<Stage<ScheduledSweep>>,
    /// The layout after the stages.
    pub layout: Layout,
}
