//! Compiles a [`Pass`] into the offsets and numbers that the kernels run on.
//!
//! A tile is worked on in scratch memory. There, and in every table, an address is a sum of one stride per position,
//! so the offsets within one piece of a tile serve for all pieces.

use num_complex::Complex64;
use smallvec::SmallVec;

use super::moves::moves;
use super::{Kernels, Line, Precision};
use crate::bits::{Condition, Parity, bit, low, lowest, mask_of, ones, subsets};
use crate::lower::Overlap;
use crate::matrix::{Matrix4, ONE, ZERO, three_product_form};
use crate::plan::{Action, MAX_REGISTER_BITS, MAX_TABLES, Mixing, Pass, Sweep, Table};

/// Byte offsets into the scratch, and then into the numbers for each table.
pub(super) type Offsets = [u32; 1 + MAX_TABLES];

/// Sweeps take turns on pieces of a tile of this many bytes, which stay in the first-level cache.
const PIECE_BYTES: usize = 16 << 10;
/// Addresses this far apart compete for one set of the first-level cache.
const WAY_BYTES: usize = 4 << 10;

/// A pass, ready to run on any of its tiles.
pub(crate) struct Program {
    pub(super) gather: Copies,
    /// Offsets of the vectors that start as zero, in the form of `gather`.
    pub(super) cleared: Vec<usize>,
    pub(super) scatter: Copies,
    /// Enough for one tile, since each stride exceeds the sum of those below it.
    pub(super) scratch_bytes: usize,
    pub(super) groups: Vec<Group>,
    pub(super) numbers: Numbers,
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

/// Consecutive sweeps that stay within the same pieces.
pub(super) struct Group {
    /// The positions that tell pieces apart.
    pub pieces: u64,
    pub routines: Vec<Routine>,
}

/// A sweep over one piece.
pub(super) struct Routine {
    /// Pieces whose index fails this are left alone.
    pub when: Condition,
    /// What each position outside the piece adds to the offsets.
    pub outside: SmallVec<(u32, Offsets), 4>,
    /// What each turn adds to that.
    pub turns: Vec<Offsets>,
    /// The scratch offsets of the vectors held in registers in each turn.
    pub registers: [usize; 1 << MAX_REGISTER_BITS],
    pub register_bits: u32,
    pub lookups: [Lookup; MAX_TABLES],
    pub work: Work,
}

/// What a table holds.
#[derive(Clone, Copy)]
pub(super) enum Lookup {
    /// There is no such table, nor any after it.
    None,
    /// One number for all lanes.
    Numbers,
    Vectors,
}

pub(super) enum Work {
    /// The tangent for each register bit and for each lane bit in the mask `lanes`.
    Rotate { tans: [f64; MAX_REGISTER_BITS as usize], lane_tans: [f64; 4], lanes: u64 },
    /// The offset of the matrix, in its [`three_product_form`].
    Dense(usize),
    /// The lane bit that each register bit trades with.
    Transpose([u32; MAX_REGISTER_BITS as usize]),
    /// A list of moves for each value of the positions `selectors`.
    Permute { selectors: u64, lists: Vec<Moves> },
    /// Adds to the `number`th pair of registers of sums. The partner of a vector is `distance` bytes on, wrapping. A
    /// table, if there is one, weighs the terms.
    Probe { number: usize, distance: usize, flip_lanes: usize },
}

/// Each vector in turn is replaced by the one before it in the list, times a factor if there are any.
pub(super) struct Moves {
    pub offsets: Vec<u32>,
    pub factors: Option<usize>,
}

/// The tables and matrices of a program, in the precision of the state.
pub(super) struct Numbers {
    precision: Precision,
    pub lines: Vec<Line>,
}

impl Numbers {
    /// Appends complex numbers, as vectors of 2^`lane_bits` lanes, on a new cache line. Returns their offset in bytes.
    pub fn push(&mut self, entries: &[Complex64], lane_bits: u32) -> usize {
        let first = self.lines.len();
        self.lines.resize(first + (entries.len() * self.precision.amplitude_bytes()).div_ceil(Line::BYTES), Line::ZERO);
        self.precision.write(entries, lane_bits, &mut self.lines[first..]);
        first * Line::BYTES
    }
}

/// The scratch stride of a tile's `digit`th position above the lanes. Strides that are multiples of a cache way get a
/// few vectors of padding, or the vectors that a sweep holds at once would evict each other.
pub(super) fn stride(digit: u32, vector_bytes: usize) -> usize {
    let way_bits = (WAY_BYTES / vector_bytes).ilog2();
    (0..=digit / way_bits).map(|folds| vector_bytes << (digit - folds * way_bits)).sum()
}

/// The offset of every subset of `strides`.
pub(super) fn subset_sums(strides: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut sums = vec![0];
    for stride in strides {
        let half = sums.len();
        sums.extend_from_within(..);
        sums[half..].iter_mut().for_each(|sum| *sum += stride);
    }
    sums
}

/// What a routine looks up.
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
    numbers: Numbers,
    overlaps: Vec<Overlap>,
}

impl Program {
    /// `block_bits` is the number of positions within which the state is contiguous.
    pub fn new(pass: &Pass, kernels: &Kernels, block_bits: u32) -> Self {
        let lanes = low(kernels.lane_bits);
        let (mut strides, mut final_strides) = ([0; 64], [0; 64]);
        let sources = ones(pass.tile).zip(&pass.destinations).skip(kernels.lane_bits as usize);
        for (digit, (position, &destination)) in (0..).zip(sources) {
            strides[position as usize] = stride(digit, kernels.vector_bytes());
            final_strides[destination as usize] = strides[position as usize];
        }
        let sums = |strides: &[usize; 64], mask| subset_sums(ones(mask).map(|position| strides[position as usize]));
        let copies = |strides: &[usize; 64], mask: u64| {
            // Short runs keep the lists short and let prefetching be spread evenly.
            let run = low(mask.trailing_ones().min(block_bits).min(kernels.lane_bits + 5));
            Copies {
                runs: subsets(mask & !run).zip(sums(strides, mask & !run)).collect(),
                vectors: sums(strides, run & !lanes),
            }
        };
        let numbers = Numbers { precision: kernels.precision, lines: Vec::new() };
        let mut compiler = Compiler { kernels, tile: pass.tile, strides, numbers, overlaps: Vec::new() };
        let sweeps: Vec<_> =
            pass.sweeps.iter().filter(|sweep| pass.backward || !matches!(sweep.action, Action::Probe(_))).collect();
        let (before, after) = (copies(&strides, pass.tile & pass.stored), copies(&final_strides, pass.tile));
        let (gather, scatter, joining) =
            if pass.backward { (after, before, 0) } else { (before, after, pass.tile & !pass.stored) };
        Self {
            gather,
            cleared: sums(&strides, joining).split_off(1),
            scatter,
            scratch_bytes: stride(pass.tile.count_ones() - kernels.lane_bits, kernels.vector_bytes()),
            groups: compiler.groups(&sweeps),
            numbers: compiler.numbers,
            backward: pass.backward,
            overlaps: compiler.overlaps,
            lane_bits: kernels.lane_bits,
        }
    }

    /// The sums that the probes add to: for each, a real part per lane and then an imaginary part per lane.
    pub fn probe_sums(&self) -> Vec<f64> {
        vec![0.0; self.overlaps.len() << (self.lane_bits + 1)]
    }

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

    /// The positions that a sweep must have within a piece.
    fn reach(&self, sweep: &Sweep) -> u64 {
        let positions = match &sweep.action {
            Action::Mix { mixing: Mixing::Rotations(rotations), .. } => mask_of(rotations.iter().map(|r| r.0)),
            Action::Mix { mixing: Mixing::Dense(positions, _), .. } => mask_of(*positions),
            Action::Transpose(pairs) => mask_of(pairs.iter().map(|pair| pair.1)),
            Action::Permute(ops) => ops.iter().fold(0, |mask, op| mask | op.mixes() | op.reads()),
            Action::Probe(overlaps) => overlaps.iter().fold(0, |mask, overlap| mask | overlap.flip),
            Action::Parity(..) => 0,
        };
        positions & self.tile & !self.lanes()
    }

    fn groups(&mut self, mut sweeps: &[&Sweep]) -> Vec<Group> {
        let piece_bits = (PIECE_BYTES / self.kernels.vector_bytes()).ilog2();
        let mut groups = Vec::new();
        while let Some(first) = sweeps.first() {
            let (mut piece, mut count) = (self.reach(first), 1);
            while let Some(next) = sweeps.get(count)
                && next.span == first.span
                && (piece | self.reach(next)).count_ones() <= piece_bits
            {
                piece |= self.reach(next);
                count += 1;
            }
            piece |= lowest(first.span & !piece, piece_bits.saturating_sub(piece.count_ones()));
            let members;
            (members, sweeps) = sweeps.split_at(count);
            let mut routines = Vec::with_capacity(count);
            members.iter().for_each(|sweep| self.compile(sweep, piece, &mut routines));
            groups.push(Group { pieces: first.span & !piece, routines });
        }
        groups
    }

    fn compile(&mut self, sweep: &Sweep, piece: u64, routines: &mut Vec<Routine>) {
        let (free, everywhere) = (piece & !self.reach(sweep), Condition::default());
        let mut registers: SmallVec<u32, 4> = SmallVec::new();
        match &sweep.action {
            Action::Mix { when, scale, tables, mixing } => {
                let work = match mixing {
                    Mixing::Rotations(rotations) => self.rotate(rotations, &mut registers),
                    Mixing::Dense(positions, matrix) => {
                        registers.extend(*positions);
                        self.dense(matrix)
                    }
                };
                routines.push(self.routine(work, [piece, free], *when, &registers, Factors::Tables(tables, *scale)));
            }
            &Action::Parity(parity, factor) => {
                // More vectors per turn would make the table larger than what it saves.
                registers.extend(ones(free).take(2));
                let (work, free) = (self.rotate(&[], &mut registers), free & !lowest(free, 2));
                let factors = Factors::Parity(parity, [ONE, factor]);
                routines.push(self.routine(work, [piece, free], everywhere, &registers, factors));
            }
            Action::Transpose(pairs) => {
                registers.extend(pairs.iter().map(|pair| pair.1));
                let work = Work::Transpose(std::array::from_fn(|index| pairs.get(index).map_or(0, |pair| pair.0)));
                routines.push(self.routine(work, [piece, free], everywhere, &registers, Factors::NONE));
            }
            Action::Permute(ops) => {
                let work = moves(ops, piece & !free, &self.strides, &mut self.numbers);
                routines.push(self.routine(work, [piece, free], everywhere, &[], Factors::NONE));
            }
            Action::Probe(overlaps) => {
                for overlap @ &Overlap { when, parity, flip, .. } in overlaps {
                    let offset =
                        |index: u64| ones(index & flip).map(|position| self.strides[position as usize]).sum::<usize>();
                    let (distance, flip_lanes) =
                        (offset(!when.value).wrapping_sub(offset(when.value)), (flip & self.lanes()) as usize);
                    let work = Work::Probe { number: self.overlaps.len(), distance, flip_lanes };
                    self.overlaps.push(overlap.clone());
                    let factors = if parity.mask == 0 { Factors::NONE } else { Factors::Parity(parity, [ZERO, ONE]) };
                    routines.push(self.routine(work, [piece, piece], when.within(!self.lanes()), &[], factors));
                }
            }
        }
    }

    /// The turns go through the `free` positions of the piece, apart from those that `when` fixes.
    fn routine(
        &mut self,
        work: Work,
        [piece, free]: [u64; 2],
        when: Condition,
        registers: &[u32],
        factors: Factors,
    ) -> Routine {
        let mut strides = [Offsets::default(); 64];
        let mut start = Offsets::default();
        let mut keys = self.tile & !self.lanes();
        for position in ones(keys) {
            strides[position as usize][0] = self.strides[position as usize] as u32;
        }
        start[0] = ones(when.value & piece).map(|position| self.strides[position as usize] as u32).sum();
        let mut lookups = [Lookup::None; MAX_TABLES];
        let mut note =
            |channel: usize, position: u32, stride: usize| strides[position as usize][channel] = stride as u32;
        match factors {
            Factors::Tables(tables, scale) => {
                for (channel, table) in (1..).zip(tables) {
                    let scale = if channel == 1 { scale } else { 1.0 };
                    start[channel] = self.table(table, scale, registers, |at, stride| note(channel, at, stride)) as u32;
                    lookups[channel - 1] =
                        if table.keys & self.lanes() == 0 { Lookup::Numbers } else { Lookup::Vectors };
                    keys |= table.keys & !self.lanes();
                }
            }
            Factors::Parity(parity, values) => {
                start[1] = self.parity_table(parity, values, registers, |at, stride| note(1, at, stride)) as u32;
                lookups[0] = Lookup::Vectors;
                keys |= parity.mask & !self.lanes();
            }
        }

        let walked = free & !when.mask;
        let mut turns = Vec::with_capacity(1 << walked.count_ones());
        turns.push(start);
        for stride in ones(walked).map(|position| strides[position as usize]) {
            let half = turns.len();
            turns.extend_from_within(..);
            turns[half..]
                .iter_mut()
                .for_each(|turn| *turn = std::array::from_fn(|channel| turn[channel] + stride[channel]));
        }
        let offset = |index: usize| {
            ones(index as u64)
                .filter_map(|digit| registers.get(digit as usize))
                .map(|&p| self.strides[p as usize])
                .sum()
        };
        Routine {
            when: when.within(!piece),
            outside: ones(keys & !piece).map(|position| (position, strides[position as usize])).collect(),
            turns,
            registers: std::array::from_fn(offset),
            register_bits: registers.len() as u32,
            lookups,
            work,
        }
    }

    fn rotate(&self, rotations: &[(u32, f64)], registers: &mut SmallVec<u32, 4>) -> Work {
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
        Work::Rotate { tans, lane_tans, lanes }
    }

    fn dense(&mut self, matrix: &Matrix4) -> Work {
        Work::Dense(self.numbers.push(&three_product_form(matrix), 0))
    }

    /// Appends a table and returns its offset. A turn's entries are contiguous, and so are a tile's.
    fn table(&mut self, table: &Table, scale: f64, registers: &[u32], mut report: impl FnMut(u32, usize)) -> usize {
        let lane_bits = if table.keys & self.lanes() == 0 { 0 } else { self.kernels.lane_bits };
        let rest = table.keys & !self.lanes() & !mask_of(registers.iter().copied());
        let order = (0..lane_bits)
            .chain(registers.iter().copied())
            .chain(ones(rest & self.tile))
            .chain(ones(rest & !self.tile));
        let (mut digit_of, mut digits) = ([0_u8; 64], 0);
        for position in order {
            digit_of[position as usize] = digits;
            report(position, self.kernels.precision.amplitude_bytes() << digits);
            digits += 1;
        }
        let entries =
            table.entries(scale, digits.into(), |mask| mask_of(ones(mask).map(|p| digit_of[p as usize].into())));
        self.numbers.push(&entries, lane_bits)
    }

    /// As [`Self::table`]. Offsets can only add up, so this one has a turn's entries for each count of 1s.
    fn parity_table(
        &mut self,
        parity: Parity,
        values: [Complex64; 2],
        registers: &[u32],
        mut report: impl FnMut(u32, usize),
    ) -> usize {
        let in_turn = self.lanes() | mask_of(registers.iter().copied());
        let counted = parity.mask & !in_turn;
        ones(counted).for_each(|position| report(position, self.kernels.vector_bytes() << registers.len()));
        let entries = |is_odd| subsets(in_turn).map(move |index| values[usize::from(parity.holds(index) != is_odd)]);
        let even_then_odd: Vec<_> = entries(false).chain(entries(true)).collect();
        self.numbers.push(&even_then_odd.repeat(counted.count_ones() as usize / 2 + 1), self.kernels.lane_bits)
    }
}
