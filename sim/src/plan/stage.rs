//! The stages of a plan, as the engines get them. All their masks are of positions.

use std::hash::{Hash, Hasher};

use num_complex::Complex64;
use smallvec::SmallVec;

use crate::bits::{Condition, Parity, bit, low, mask_of, subsets};
use crate::lower::{Op, Overlap, Phase};
use crate::matrix::Matrix4;

/// `S` is the type of a pass's sweeps, which have no numbers yet while they are in a schedule.
#[derive(Clone, Debug)]
pub(crate) enum Stage<S = Sweep> {
    Pass(Pass<S>),
    Exchange(Exchange),
}

impl Stage {
    pub(super) fn has_probe(&self) -> bool {
        matches!(self, Self::Pass(pass) if pass.sweeps.iter().any(|sweep| matches!(sweep.action, Action::Probe(_))))
    }

    /// A rough measure of the time that the stage takes, for reporting progress.
    pub fn work(&self) -> f64 {
        // Moving the state through memory takes about as long as four sweeps, and through messages four times that.
        let (qubits, sweeps) = match self {
            Self::Pass(pass) => (pass.qubits(), pass.sweeps.len() + 4),
            Self::Exchange(exchange) => (exchange.stored.count_ones(), 16),
        };
        (1_u64 << qubits) as f64 * sweeps as f64
    }
}

/// Ranks compare plans by this hash. It covers where amplitudes go, but not the numbers, whose rounding may differ.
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
    /// The stored positions before the pass. Amplitudes with a 1 at any other position of the tile start as zero.
    pub stored: u64,
    pub sweeps: Vec<S>,
    /// For each of the tile's positions, ascending, the position that it is written back to.
    pub destinations: Vec<u32>,
    /// Whether this undoes a pass: it reads from the destinations, applies tables after matrices, and keeps what is
    /// `stored`.
    pub backward: bool,
}

impl<S> Pass<S> {
    /// The positions whose values select a tile.
    pub fn outer(&self) -> u64 {
        self.stored & !self.tile
    }

    /// The pass visits 2^this amplitudes.
    pub fn qubits(&self) -> u32 {
        (self.stored | self.tile).count_ones()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    /// The positions to swap: a local one, then a global one.
    pub pairs: Vec<(u32, u32)>,
    /// The stored positions before the exchange.
    pub stored: u64,
}

impl Exchange {
    /// The positions of all the pairs.
    pub fn moved(&self) -> u64 {
        mask_of(self.pairs.iter().flat_map(|&(local, global)| [local, global]))
    }

    /// `index` with the bits of each pair swapped.
    pub fn swapped(&self, index: u64) -> u64 {
        let differing = self.pairs.iter().filter(|&&(local, global)| (index >> local ^ index >> global) & 1 != 0);
        differing.fold(index, |index, &(local, global)| index ^ bit(local) ^ bit(global))
    }
}

/// The work that is done with one load and one store of every SIMD vector in a tile.
#[derive(Clone, Debug)]
pub(crate) struct Sweep {
    /// The tile's positions above the lanes whose qubits have joined. Vectors with a 1 at any other are skipped as
    /// zero.
    pub occupied: u64,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// Where `when` holds: multiplies by `scale` and by each table, then mixes. `scale` cancels the gain, and is 1 if
    /// there is no table to fold it into.
    Multiply { when: Condition, scale: f64, tables: Vec<Table>, matrices: Matrices },
    /// Multiplies by a phase where a parity holds.
    Parity(Parity, Complex64),
    /// Flips and phases, in order, that involve no lane.
    Permute(Vec<Op>),
    /// Swaps pairs of positions, each a lane position and then one above the lanes.
    Transpose(Vec<(u32, u32)>),
    /// Sums for a gradient, which a backward pass takes and a forward one skips.
    Probe(Vec<Overlap>),
}

#[derive(Clone, Debug)]
pub(crate) enum Matrices {
    /// A position and a `tan` for each rotation `[[1, -tan], [tan, 1]]`.
    Rotations(SmallVec<(u32, f64), 4>),
    Dense([u32; 2], Box<Matrix4>),
}

/// Phases that are multiplied together beforehand, into one entry for each value of the positions `keys`.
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

    /// The 2^`bits` entries, times `scale`. `renumber` turns a mask of positions into bits of an entry's index.
    pub fn entries(&self, scale: f64, bits: u32, renumber: impl Fn(u64) -> u64) -> Vec<Complex64> {
        let mut phases: Vec<_> = self.phases.iter().map(|phase| (phase.when.map(&renumber), phase.factor)).collect();
        phases.sort_unstable_by_key(|(when, _)| when.mask);
        let mut entries = Vec::with_capacity(1 << bits);
        entries.push(Complex64::from(scale));
        // Each phase is applied as soon as the table has grown to its highest key. Doubling then copies the result.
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
            let parity = parity.map(&renumber);
            for (index, entry) in (0..).zip(&mut entries) {
                *entry *= if parity.holds(index) { *factor } else { Complex64::ONE };
            }
        }
        entries
    }
}

/// Composes flips and phases into one permutation of 2^`bits` places. Returns the source of each place's amplitude and,
/// if there are phases, a factor for each source. `renumber` turns a mask of positions into bits of a place's index.
pub(crate) fn permutation(ops: &[Op], bits: u32, renumber: impl Fn(u64) -> u64) -> (Vec<u32>, Vec<Complex64>) {
    let all = low(bits);
    let mut sources: Vec<u32> = (0..=all as u32).collect();
    let mut factors = Vec::new();
    for op in ops {
        match op.clone().map(&renumber) {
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
