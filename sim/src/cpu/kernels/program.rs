//! Compiles a [`Pass`] into the offsets and constants that the kernels run on.
//!
//! A tile is worked on in *scratch* memory that stays in the second-level cache, a *subtile* at a time, which stays in
//! the first. A sweep over a subtile is a loop. Each *iteration* loads the vectors that differ only in the sweep's
//! *register positions*, changes them and stores them. In the scratch and in every table, an address is a sum of one
//! *stride* for each position that is 1, so the offsets within one subtile serve for all.

use num_complex::Complex64;
use smallvec::SmallVec;

use super::moves::moves;
use super::{Kernels, Line};
use crate::bits::{Condition, Parity, bit, low, lowest, mask_of, ones, subset_sums, subsets};
use crate::lower::Overlap;
use crate::matrix::{ONE, ZERO, three_product_form};
use crate::plan::{Action, MAX_REGISTER_BITS, MAX_TABLES, Matrices, Pass, Sweep, Table};

/// A byte offset into each array that a sweep reads: the scratch, and then each table among the constants.
pub(super) type Offsets = [u32; 1 + MAX_TABLES];

/// The size of a subtile.
const SUBTILE_BYTES: usize = 16 << 10;
/// Addresses this far apart compete for one set of the first-level cache.
const WAY_BYTES: usize = 4 << 10;

/// A pass, ready to run on any of its tiles.
pub(crate) struct Program {
    /// The copies into the scratch before the sweeps. `scatter` has those back to the state.
    pub(super) gather: Copies,
    /// For each gathered vector, the vectors at these distances from it start as zero: their qubits join in this pass.
    pub(super) zeroed: Vec<usize>,
    pub(super) scatter: Copies,
    /// Enough for one tile, since each stride exceeds the sum of those below it.
    pub(super) scratch_bytes: usize,
    pub(super) groups: Vec<SweepGroup>,
    /// The tables and matrices, in the precision of the state.
    pub(super) constants: Vec<Line>,
    pub(super) backward: bool,
    overlaps: Vec<Overlap>,
    lane_bits: u32,
}

/// How a tile's runs lie in the state and in the scratch.
pub(super) struct Copies {
    /// For each run, its index within the tile and its offset in the scratch.
    pub runs: Vec<(u64, usize)>,
    /// The scratch offset of each vector of a run.
    pub vectors: Vec<usize>,
}

/// Consecutive sweeps that are all made on one subtile before the next is begun.
pub(super) struct SweepGroup {
    /// The positions that select a subtile.
    pub subtiles: u64,
    pub sweeps: Vec<CompiledSweep>,
}

/// A sweep over one subtile.
pub(super) struct CompiledSweep {
    /// Subtiles whose index fails this are left alone.
    pub when: Condition,
    /// What each position outside the subtile adds to the offsets.
    pub outside: SmallVec<(u32, Offsets), 4>,
    /// What each iteration adds to that.
    pub iterations: Vec<Offsets>,
    /// The scratch offsets of the vectors held in registers in each iteration.
    pub registers: [usize; 1 << MAX_REGISTER_BITS],
    pub register_bits: u32,
    pub lookups: [Lookup; MAX_TABLES],
    pub kernel: Kernel,
}

/// What an entry of a table is.
#[derive(Clone, Copy)]
pub(super) enum Lookup {
    /// There is no such table, nor any after it.
    None,
    /// One number for all lanes.
    Numbers,
    Vectors,
}

pub(super) enum Kernel {
    /// The tangent for each register position, and for each lane position in the mask `lanes`.
    Rotate { tans: [f64; MAX_REGISTER_BITS as usize], lane_tans: [f64; 4], lanes: u64 },
    /// The offset of the matrix, in its [`three_product_form`].
    Dense(usize),
    /// The lane position that each register position is swapped with.
    Transpose([u32; MAX_REGISTER_BITS as usize]),
    /// A list of moves for each value of the positions `selectors`.
    Permute { selectors: u64, lists: Vec<Moves> },
    /// Adds to the sums of the `number`th probe. A vector's partner is `distance` bytes on, in wrapping arithmetic,
    /// with the lane positions `flip_lanes` flipped. A table of 0s and 1s, if there is one, selects the terms.
    Probe { number: usize, distance: usize, flip_lanes: usize },
}

/// Each vector in the list is replaced by the one before it, times its own factor if there are any. `factors` is then
/// their byte offset in the program's constants.
pub(super) struct Moves {
    pub offsets: Vec<u32>,
    pub factors: Option<usize>,
}

/// The scratch stride of a tile's `nth` position above the lanes. Strides that are multiples of a cache way get a few
/// vectors of padding, or the vectors that a sweep holds at once would evict each other.
fn stride(nth: u32, vector_bytes: usize) -> usize {
    let way_bits = (WAY_BYTES / vector_bytes).ilog2();
    (0..=nth / way_bits).map(|folds| vector_bytes << (nth - folds * way_bits)).sum()
}

/// The offset of every subset of `positions`, ascending.
pub(super) fn offsets(strides: &[usize; 64], positions: u64) -> Vec<usize> {
    subset_sums(0, ones(positions).map(|position| strides[position as usize]), |sum, stride| sum + stride)
}

/// What a sweep multiplies amplitudes by.
enum Factors<'a> {
    /// Tables, and a scale for the first.
    Tables(&'a [Table], f64),
    /// One value where the parity fails, and one where it holds.
    Parity(Parity, [Complex64; 2]),
}

impl Factors<'_> {
    const NONE: Self = Self::Tables(&[], 1.0);
}

struct Compiler<'a> {
    kernels: &'a Kernels,
    tile: u64,
    /// The scratch stride of each position; zero outside the tile.
    strides: [usize; 64],
    constants: Vec<Line>,
    overlaps: Vec<Overlap>,
}

impl Program {
    /// `block_bits` is the number of positions within which the state is contiguous.
    pub fn new(pass: &Pass, kernels: &Kernels, block_bits: u32) -> Self {
        let lanes = low(kernels.lane_bits);
        // A position's data keeps its place in the scratch, so the stride by destination reorders it on the way out.
        let (mut strides, mut final_strides) = ([0; 64], [0; 64]);
        let sources = ones(pass.tile).zip(&pass.destinations).skip(kernels.lane_bits as usize);
        for (nth, (position, &destination)) in (0..).zip(sources) {
            strides[position as usize] = stride(nth, kernels.vector_bytes());
            final_strides[destination as usize] = strides[position as usize];
        }
        // The copies of the vectors that have no 1 outside `mask`.
        let copies = |strides: &[usize; 64], mask: u64| {
            // Short runs keep the lists short and let prefetching be spread evenly.
            let run = low(mask.trailing_ones().min(block_bits).min(kernels.lane_bits + 5));
            let runs = subsets(mask & !run).zip(offsets(strides, mask & !run)).collect();
            Copies { runs, vectors: offsets(strides, run & !lanes) }
        };
        let mut compiler = Compiler { kernels, tile: pass.tile, strides, constants: Vec::new(), overlaps: Vec::new() };
        let sweeps: Vec<_> =
            pass.sweeps.iter().filter(|sweep| pass.backward || !matches!(sweep.action, Action::Probe(_))).collect();
        let (before, after) = (copies(&strides, pass.tile & pass.stored), copies(&final_strides, pass.tile));
        let (gather, scatter, joining) =
            if pass.backward { (after, before, 0) } else { (before, after, pass.tile & !pass.stored) };
        Self {
            gather,
            zeroed: offsets(&strides, joining).split_off(1),
            scatter,
            scratch_bytes: stride(pass.tile.count_ones() - kernels.lane_bits, kernels.vector_bytes()),
            groups: compiler.groups(&sweeps),
            constants: compiler.constants,
            backward: pass.backward,
            overlaps: compiler.overlaps,
            lane_bits: kernels.lane_bits,
        }
    }

    /// The sums that the probes add to: for each, a real part per lane and then an imaginary part per lane.
    pub fn probe_sums(&self) -> Vec<f64> {
        vec![0.0; self.overlaps.len() << (self.lane_bits + 1)]
    }

    /// Adds up the lanes of `sums` that each probe concerns, and adds the result to `gradient`.
    pub fn add_derivatives(&self, sums: &[f64], gradient: &mut [f64]) {
        let lanes = low(self.lane_bits);
        for (overlap, sums) in self.overlaps.iter().zip(sums.chunks(2 << self.lane_bits)) {
            let counted =
                subsets(lanes).filter(|&lane| overlap.when.within(lanes).holds(lane)).map(|lane| lane as usize);
            let sum: Complex64 =
                counted.map(|lane| Complex64::new(sums[lane], sums[lane + (1 << self.lane_bits)])).sum();
            overlap.add_derivatives(sum, gradient);
        }
    }
}

impl Compiler<'_> {
    fn lanes(&self) -> u64 {
        low(self.kernels.lane_bits)
    }

    /// The positions that a sweep must have within a subtile.
    fn positions_needed(&self, sweep: &Sweep) -> u64 {
        let positions = match &sweep.action {
            Action::Multiply { matrices: Matrices::Rotations(rotations), .. } => mask_of(rotations.iter().map(|r| r.0)),
            Action::Multiply { matrices: Matrices::Dense(positions, _), .. } => mask_of(*positions),
            Action::Transpose(pairs) => mask_of(pairs.iter().map(|pair| pair.1)),
            Action::Permute(ops) => ops.iter().fold(0, |mask, op| mask | op.mixes() | op.reads()),
            Action::Probe(overlaps) => overlaps.iter().fold(0, |mask, overlap| mask | overlap.flip),
            Action::Parity(..) => 0,
        };
        positions & self.tile & !self.lanes()
    }

    /// Compiles `sweeps`, in groups of as many as fit one choice of the subtile's positions.
    fn groups(&mut self, mut sweeps: &[&Sweep]) -> Vec<SweepGroup> {
        let subtile_bits = (SUBTILE_BYTES / self.kernels.vector_bytes()).ilog2();
        let mut groups = Vec::new();
        while let Some(first) = sweeps.first() {
            let (mut subtile, mut count) = (self.positions_needed(first), 1);
            while let Some(next) = sweeps.get(count)
                && next.occupied == first.occupied
                && (subtile | self.positions_needed(next)).count_ones() <= subtile_bits
            {
                subtile |= self.positions_needed(next);
                count += 1;
            }
            subtile |= lowest(first.occupied & !subtile, subtile_bits.saturating_sub(subtile.count_ones()));
            let mut group = SweepGroup { subtiles: first.occupied & !subtile, sweeps: Vec::with_capacity(count) };
            sweeps[..count].iter().for_each(|sweep| self.compile(sweep, subtile, &mut group.sweeps));
            groups.push(group);
            sweeps = &sweeps[count..];
        }
        groups
    }

    /// Appends the loops of `sweep` to `compiled`: one, or one for each overlap of a probe.
    fn compile(&mut self, sweep: &Sweep, subtile: u64, compiled: &mut Vec<CompiledSweep>) {
        let (mut free, mut registers) = (subtile & !self.positions_needed(sweep), SmallVec::<u32, 4>::new());
        let (mut when, mut factors, precision) = (Condition::default(), Factors::NONE, self.kernels.precision);
        let kernel = match &sweep.action {
            Action::Multiply { when: condition, scale, tables, matrices } => {
                (when, factors) = (*condition, Factors::Tables(tables, *scale));
                match matrices {
                    Matrices::Rotations(rotations) => self.rotate(rotations, &mut registers),
                    Matrices::Dense(positions, matrix) => {
                        registers.extend(*positions);
                        Kernel::Dense(precision.append(&three_product_form(matrix), 0, &mut self.constants))
                    }
                }
            }
            &Action::Parity(parity, factor) => {
                // More vectors per iteration would make the table larger than what it saves.
                registers.extend(ones(free).take(2));
                (free, factors) = (free & !lowest(free, 2), Factors::Parity(parity, [ONE, factor]));
                self.rotate(&[], &mut registers)
            }
            Action::Transpose(pairs) => {
                registers.extend(pairs.iter().map(|pair| pair.1));
                Kernel::Transpose(std::array::from_fn(|index| pairs.get(index).map_or(0, |pair| pair.0)))
            }
            Action::Permute(ops) => {
                moves(ops, subtile & !free, &self.strides, |factors| precision.append(factors, 0, &mut self.constants))
            }
            Action::Probe(overlaps) => return compiled.extend(overlaps.iter().map(|each| self.probe(each, subtile))),
        };
        compiled.push(self.address_sweep(kernel, [subtile, free], when, &registers, factors));
    }

    fn probe(&mut self, overlap: &Overlap, subtile: u64) -> CompiledSweep {
        let Overlap { when, parity, flip, .. } = *overlap;
        let distance = self.offset(flip & !when.value).wrapping_sub(self.offset(flip & when.value));
        let kernel =
            Kernel::Probe { number: self.overlaps.len(), distance, flip_lanes: (flip & self.lanes()) as usize };
        self.overlaps.push(overlap.clone());
        let factors = if parity.mask == 0 { Factors::NONE } else { Factors::Parity(parity, [ZERO, ONE]) };
        self.address_sweep(kernel, [subtile, subtile], when.within(!self.lanes()), &[], factors)
    }

    /// The offset in the scratch of the vector that has 1 at these positions.
    fn offset(&self, positions: u64) -> usize {
        ones(positions).map(|position| self.strides[position as usize]).sum()
    }

    /// Builds a sweep's tables and offsets. It iterates over the `free` positions, apart from those that `when` fixes.
    /// `registers` lists its register positions.
    fn address_sweep(
        &mut self,
        kernel: Kernel,
        [subtile, free]: [u64; 2],
        when: Condition,
        registers: &[u32],
        factors: Factors,
    ) -> CompiledSweep {
        let (mut strides, mut start) = ([Offsets::default(); 64], Offsets::default());
        let mut keys = self.tile & !self.lanes();
        ones(keys).for_each(|position| strides[position as usize][0] = self.strides[position as usize] as u32);
        start[0] = self.offset(when.value & subtile) as u32;
        let mut lookups = [Lookup::None; MAX_TABLES];
        let mut set_stride =
            |array: usize, position: u32, stride: usize| strides[position as usize][array] = stride as u32;
        match factors {
            Factors::Tables(tables, scale) => {
                for (array, table) in (1..).zip(tables) {
                    let scale = if array == 1 { scale } else { 1.0 };
                    start[array] =
                        self.table(table, scale, registers, |at, stride| set_stride(array, at, stride)) as u32;
                    lookups[array - 1] = if table.keys & self.lanes() == 0 { Lookup::Numbers } else { Lookup::Vectors };
                    keys |= table.keys & !self.lanes();
                }
            }
            Factors::Parity(parity, values) => {
                start[1] = self.parity_table(parity, values, registers, |at, stride| set_stride(1, at, stride)) as u32;
                lookups[0] = Lookup::Vectors;
                keys |= parity.mask & !self.lanes();
            }
        }

        let iterated = ones(free & !when.mask).map(|position| strides[position as usize]);
        let iterations =
            subset_sums(start, iterated, |sum, step| std::array::from_fn(|array| sum[array] + step[array]));
        let in_registers = |number| ones(number as u64).filter_map(|nth| registers.get(nth as usize).copied());
        CompiledSweep {
            when: when.within(!subtile),
            outside: ones(keys & !subtile).map(|position| (position, strides[position as usize])).collect(),
            iterations,
            registers: std::array::from_fn(|number| self.offset(mask_of(in_registers(number)))),
            register_bits: registers.len() as u32,
            lookups,
            kernel,
        }
    }

    /// The kernel for `rotations`. Their positions above the lanes are added to `registers`.
    fn rotate(&self, rotations: &[(u32, f64)], registers: &mut SmallVec<u32, 4>) -> Kernel {
        let (mut tans, mut lane_tans, mut lanes) = ([0.0; MAX_REGISTER_BITS as usize], [0.0; 4], 0);
        for &(position, tan) in rotations {
            if position < self.kernels.lane_bits {
                lane_tans[position as usize] = tan;
                lanes |= bit(position);
            } else {
                tans[registers.len()] = tan;
                registers.push(position);
            }
        }
        Kernel::Rotate { tans, lane_tans, lanes }
    }

    /// Appends a table and returns its offset. Its keys are ordered so that an iteration's entries are contiguous, and
    /// so are a tile's.
    fn table(&mut self, table: &Table, scale: f64, registers: &[u32], mut set_stride: impl FnMut(u32, usize)) -> usize {
        let lane_bits = if table.keys & self.lanes() == 0 { 0 } else { self.kernels.lane_bits };
        let rest = table.keys & !self.lanes() & !mask_of(registers.iter().copied());
        let order = (0..lane_bits)
            .chain(registers.iter().copied())
            .chain(ones(rest & self.tile))
            .chain(ones(rest & !self.tile));
        let (mut index_bit_of, mut bits) = ([0_u8; 64], 0);
        for position in order {
            index_bit_of[position as usize] = bits;
            set_stride(position, self.kernels.precision.amplitude_bytes() << bits);
            bits += 1;
        }
        let entries =
            table.entries(scale, bits.into(), |mask| mask_of(ones(mask).map(|p| index_bit_of[p as usize].into())));
        self.kernels.precision.append(&entries, lane_bits, &mut self.constants)
    }

    /// As [`Self::table`], for a parity. Offsets add and do not XOR, so it repeats its entries for each count of 1s.
    fn parity_table(
        &mut self,
        parity: Parity,
        values: [Complex64; 2],
        registers: &[u32],
        mut set_stride: impl FnMut(u32, usize),
    ) -> usize {
        let in_iteration = self.lanes() | mask_of(registers.iter().copied());
        let counted = parity.mask & !in_iteration;
        ones(counted).for_each(|position| set_stride(position, self.kernels.vector_bytes() << registers.len()));
        let entries =
            |is_odd| subsets(in_iteration).map(move |index| values[usize::from(parity.holds(index) != is_odd)]);
        let even_then_odd: Vec<_> = entries(false).chain(entries(true)).collect();
        let repeated = even_then_odd.repeat(counted.count_ones() as usize / 2 + 1);
        self.kernels.precision.append(&repeated, self.kernels.lane_bits, &mut self.constants)
    }
}
