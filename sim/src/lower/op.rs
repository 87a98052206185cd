//! The few operations that every gate is lowered to.

use num_complex::Complex64;

use super::probe::Overlap;
use super::tolerance::ROUNDING;
use crate::bits::{Condition, Parity, bit};
use crate::matrix::Matrix4;

/// A flip and its controls must all be outside the SIMD lanes at once; the smallest tile has four such bits.
pub(super) const MAX_FLIP_CONTROLS: usize = 3;

/// Multiplies the amplitudes that meet a condition. The factor of a measurement's collapse is not a pure phase.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Phase {
    pub when: Condition,
    pub factor: Complex64,
}

impl Phase {
    pub fn is_unitary(&self) -> bool {
        (self.factor.norm_sqr() - 1.0).abs() <= 8.0 * ROUNDING
    }
}

/// An operation on *slots*, the numbers that lowering gives to the qubits that need storage. When a plan is bound,
/// each is replaced by its position in memory.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    Phase(Phase),
    /// A pure phase where a parity holds.
    Parity(Parity, Complex64),
    /// The real rotation proportional to `[[1, -tan], [tan, 1]]`.
    Rotate {
        slot: u32,
        tan: f64,
    },
    /// A NOT, with controls.
    Flip {
        slot: u32,
        when: Condition,
    },
    /// Any matrix on two slots.
    Dense {
        slots: [u32; 2],
        matrix: Box<Matrix4>,
    },
    /// Changes nothing. A gradient reads derivatives here when it runs the plan backwards.
    Probe(Vec<Overlap>),
}

impl Op {
    /// The slots across which amplitudes are combined or moved. They must be local to a tile.
    pub fn mixes(&self) -> u64 {
        match self {
            Self::Phase(_) | Self::Parity(..) => 0,
            Self::Rotate { slot, .. } | Self::Flip { slot, .. } => bit(*slot),
            Self::Dense { slots, .. } => bit(slots[0]) | bit(slots[1]),
            Self::Probe(overlaps) => overlaps.iter().fold(0, |slots, overlap| slots | overlap.flip),
        }
    }

    /// The slots whose values only select what happens. They need not be in a tile, and readers of a slot commute.
    pub fn reads(&self) -> u64 {
        match self {
            Self::Phase(Phase { when, .. }) | Self::Flip { when, .. } => when.mask,
            Self::Rotate { .. } | Self::Dense { .. } => 0,
            Self::Parity(parity, _) => parity.mask,
            Self::Probe(overlaps) => {
                overlaps.first().map_or(0, |overlap| (overlap.when.mask | overlap.parity.mask) & !self.mixes())
            }
        }
    }

    /// The operation after `renumber` has moved the bits of its masks.
    pub fn map(mut self, renumber: impl Fn(u64) -> u64) -> Self {
        let moved = |slot: &mut u32| *slot = renumber(bit(*slot)).trailing_zeros();
        match &mut self {
            Self::Phase(Phase { when, .. }) => *when = when.map(&renumber),
            Self::Parity(parity, _) => *parity = parity.map(&renumber),
            Self::Rotate { slot, .. } => moved(slot),
            Self::Flip { slot, when } => {
                moved(slot);
                *when = when.map(&renumber);
            }
            Self::Dense { slots, .. } => slots.iter_mut().for_each(moved),
            Self::Probe(overlaps) => {
                for overlap in overlaps {
                    (overlap.when, overlap.flip) = (overlap.when.map(&renumber), renumber(overlap.flip));
                    overlap.parity = overlap.parity.map(&renumber);
                }
            }
        }
        self
    }
}

/// Operations, with what the state must do before and after them.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    /// Whether they start from |0…0> and not from the state so far.
    pub restart: bool,
    pub ops: Vec<Op>,
    /// They act on the slots below this.
    pub slots: u32,
    /// The slots that hold |0> afterwards and belong to no qubit.
    pub freed: u64,
    /// The least and the most that the squared norm can be afterwards, if the operations are applied without rounding.
    pub norm: [f64; 2],
}
