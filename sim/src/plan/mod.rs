//! The plan: what to do to the state, as plain data that can be made without the state.
//!
//! A *position* is a bit of the index under which an amplitude is stored, and a [`Layout`] says which slot is at which
//! position. From the bottom, positions select a SIMD lane, a place in a *run* of contiguous memory, a run within the
//! memory that ranks share, and, for the *far* ones, the host. A [`Pass`] visits the state once, a *tile* at a time:
//! it gathers the runs that differ only in the tile's positions into cache, makes its [`Sweep`]s over them and puts
//! them back. An [`Exchange`] swaps far positions with near ones. Which slots to bring together is the same question
//! for hosts, tiles and lanes, and `placement` answers it for all three.

mod bind;
mod costs;
mod geometry;
mod growth;
mod layout;
mod passes;
mod placement;
mod reverse;
mod schedule;
mod search;
mod sweeps;
mod tables;

use std::hash::{Hash, Hasher};

use num_complex::Complex64;
use smallvec::SmallVec;

pub(crate) use bind::MAX_GAIN;
#[cfg(feature = "cuda")]
pub(crate) use geometry::GPU_REGISTER_BITS;
pub(crate) use geometry::{GPU_TILE_BYTES, Geometry, MAX_REGISTER_BITS, MAX_TABLES};
pub(crate) use layout::Layout;
use layout::Positions;
pub(crate) use reverse::reverse;
pub(crate) use schedule::Planner;

use crate::bits::{Condition, Parity, bit, low, mask_of, subsets};
use crate::lower::{Op, Overlap, Phase};
use crate::matrix::Matrix4;

#[derive(Clone, Debug)]
pub(crate) enum Stage<S = Sweep> {
    Pass(Pass<S>),
    Exchange(Exchange),
}

impl Stage {
    fn probes(&self) -> bool {
        matches!(self, Self::Pass(pass) if pass.sweeps.iter().any(|sweep| matches!(sweep.action, Action::Probe(_))))
    }

    /// A rough measure of the time that the stage takes.
    pub fn work(&self) -> f64 {
        // Moving the state through memory takes about as long as four sweeps, and through messages four times that.
        let (stored, sweeps) = match self {
            Self::Pass(pass) => (pass.stored | pass.tile, pass.sweeps.len() + 4),
            Self::Exchange(exchange) => (exchange.stored, 16),
        };
        (1_u64 << stored.count_ones()) as f64 * sweeps as f64
    }
}

/// Covers where amplitudes go, and leaves out the numbers, in which rounding may differ.
impl Hash for Stage {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Pass(pass) => (pass.tile, pass.stored, &pass.destinations, pass.sweeps.len()).hash(hasher),
            Self::Exchange(exchange) => (&exchange.pairs, exchange.stored).hash(hasher),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Pass<S = Sweep> {
    /// The positions that vary within a tile.
    pub tile: u64,
    /// [`Layout::stored`] before the pass. The rest of a tile starts as zero.
    pub stored: u64,
    pub sweeps: Vec<S>,
    /// For each of the tile's positions, ascending, the position that it is written back to.
    pub destinations: Vec<u32>,
    /// A backward pass reads from the destinations, keeps only what is `stored`, and applies tables after mixing.
    pub backward: bool,
}

impl<S> Pass<S> {
    /// The positions that tell tiles apart.
    pub fn outer(&self) -> u64 {
        self.stored & !self.tile
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    /// The positions to swap: a near one, then a far one.
    pub pairs: Vec<(u32, u32)>,
    /// [`Layout::stored`] before the exchange.
    pub stored: u64,
}

impl Exchange {
    /// The positions of all the pairs.
    pub fn moved(&self) -> u64 {
        mask_of(self.pairs.iter().flat_map(|&(near, far)| [near, far]))
    }

    /// `index` with the bits of each pair swapped.
    pub fn swapped(&self, index: u64) -> u64 {
        let differing = self.pairs.iter().filter(|&&(near, far)| (index >> near ^ index >> far) & 1 != 0);
        differing.fold(index, |index, &(near, far)| index ^ bit(near) ^ bit(far))
    }
}

/// One load and one store of every vector in a tile. Its masks and numbers are positions.
#[derive(Clone, Debug)]
pub(crate) struct Sweep {
    /// The tile's positions, above the lanes, that can be 1 in an amplitude that is not zero.
    pub span: u64,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// Where `when` holds: multiplies by `scale` and by every table, then mixes. `scale` is 1 if there is no table.
    Mix { when: Condition, scale: f64, tables: Vec<Table>, mixing: Mixing },
    /// Multiplies by a phase where a parity holds.
    Parity(Parity, Complex64),
    /// Flips and phases, in order, that involve no lane.
    Permute(Vec<Op>),
    /// Swaps positions: a lane, then one above the lanes.
    Transpose(Vec<(u32, u32)>),
    /// Read by a backward pass, and skipped by a forward one.
    Probe(Vec<Overlap>),
}

#[derive(Clone, Debug)]
pub(crate) enum Mixing {
    /// `[[1, -tan], [tan, 1]]` at each position. That lengthens the state, which a later `scale` undoes.
    Rotations(SmallVec<(u32, f64), 4>),
    Dense([u32; 2], Box<Matrix4>),
}

/// Phases whose product is looked up by the values at the positions `keys`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    pub keys: u64,
    pub phases: Vec<Phase>,
    pub parities: Vec<(Parity, Complex64)>,
}

impl Table {
    /// The keys on which the product depends.
    #[cfg(feature = "cuda")]
    pub fn reads(&self) -> u64 {
        let masks = self.phases.iter().map(|phase| phase.when.mask);
        masks.chain(self.parities.iter().map(|(parity, _)| parity.mask)).fold(0, |all, mask| all | mask)
    }

    /// The product, times `scale`, for each of 2^`bits` entries. `digits` turns positions into bits of an entry's number.
    pub fn entries(&self, scale: f64, bits: u32, digits: impl Fn(u64) -> u64) -> Vec<Complex64> {
        let mut phases: Vec<_> = self.phases.iter().map(|phase| (phase.when.map(&digits), phase.factor)).collect();
        phases.sort_unstable_by_key(|(when, _)| when.mask);
        let mut entries = Vec::with_capacity(1 << bits);
        entries.push(Complex64::from(scale));
        // Doubling applies each phase while the table is only as large as the phase's highest key makes it.
        for (when, factor) in phases {
            while entries.len() as u64 <= when.mask {
                entries.extend_from_within(..);
            }
            for rest in subsets((entries.len() as u64 - 1) & !when.mask) {
                entries[(rest | when.value) as usize] *= factor;
            }
        }
        while entries.len() < 1 << bits {
            entries.extend_from_within(..);
        }
        for (parity, factor) in &self.parities {
            let parity = parity.map(&digits);
            for (index, entry) in (0..).zip(&mut entries) {
                *entry *= if parity.holds(index) { *factor } else { Complex64::ONE };
            }
        }
        entries
    }
}

/// What a run of flips and phases does to 2^`bits` places: for each, the place whose amplitude comes to be there; and,
/// if there are phases, the factor of the amplitude that starts there. `digits` turns positions into bits of a place.
pub(crate) fn permutation(ops: &[Op], bits: u32, digits: impl Fn(u64) -> u64) -> (Vec<u32>, Vec<Complex64>) {
    let all = low(bits);
    let mut sources: Vec<u32> = (0..=all as u32).collect();
    let mut factors = Vec::new();
    for op in ops {
        match op.clone().map(&digits) {
            Op::Flip { slot, when } => {
                for place in subsets(all & !(when.mask | bit(slot))).map(|rest| (rest | when.value) as usize) {
                    sources.swap(place, place | 1 << slot);
                }
            }
            Op::Phase(Phase { when, factor }) => {
                factors.resize(sources.len(), Complex64::ONE);
                subsets(all & !when.mask)
                    .for_each(|rest| factors[sources[(rest | when.value) as usize] as usize] *= factor);
            }
            _ => unreachable!("a permutation holds only flips and phases"),
        }
    }
    (sources, factors)
}
