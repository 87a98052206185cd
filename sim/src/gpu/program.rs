//! Compiles a [`Pass`] into programs for the kernel: one, unless the pass is too long for it. `registers` defines the
//! words layout, spill, fill and swizzle.

use bytemuck::{Pod, Zeroable};
use num_complex::Complex64;

use super::abi::{
    Instruction, Kind, MAX_INSTRUCTIONS, NUMBER_BYTES, OffsetMap, Program, REGISTER_BITS, Selector, WARP_BITS,
};
use super::registers::{ADJOINT, MemoryPositions, RegisterLayout, Swizzle, digits};
use super::tasks::{Task, tasks};
use crate::bits::{Condition, Parity, bit, mask_of, ones, subset_sums};
use crate::lower::{Op, Overlap};
use crate::matrix::three_product_form;
use crate::plan::{Pass, permutation};
use crate::precision::{Line, Precision};

/// The most instructions and pairs of numbers that one task and the end of a program add.
const TASK_INSTRUCTIONS: usize = 7;
const TASK_NUMBERS: usize = 24;

pub(super) struct Compiled<'a> {
    pub program: Box<Program>,
    /// Its tables, maps and selectors.
    pub data: Vec<Line>,
    pub threads: u32,
    /// What each pair of its sums is.
    pub overlaps: Vec<&'a Overlap>,
}

pub(super) fn compile(pass: &Pass, precision: Precision) -> Vec<Compiled<'_>> {
    let (mut in_place, mut before, mut after) = ([None; 64], [None; 64], [None; 64]);
    for (position, &destination) in ones(pass.tile).zip(&pass.destinations) {
        in_place[position as usize] = Some(position);
        before[position as usize] = (pass.stored & bit(position) != 0).then_some(position);
        after[position as usize] = Some(destination);
    }
    let (mut from, to) = if pass.backward { (&after, &before) } else { (&before, &after) };
    let (swizzle, tasks) = (Swizzle::new(pass.tile | u64::from(pass.backward) << ADJOINT, precision), tasks(pass));
    let (mut rest, mut programs) = (&tasks[..], Vec::new());
    loop {
        let mut compiler = Compiler::new(&swizzle, precision, rest, [from, to]);
        while !rest.is_empty() && compiler.has_room() {
            compiler.add(rest);
            rest = &rest[1..];
        }
        programs.push(compiler.finish(if rest.is_empty() { to } else { &in_place }));
        if rest.is_empty() {
            return programs;
        }
        from = &in_place;
    }
}

struct Compiler<'r, 'a> {
    swizzle: &'r Swizzle,
    precision: Precision,
    /// Where the pass leaves the tile.
    to: &'r MemoryPositions,
    layout: RegisterLayout,
    shared: SharedMemory,
    selectors: Vec<Selector>,
    numbers: Vec<Complex64>,
    out: Compiled<'a>,
}

/// What is known about the shared memory after the instructions so far.
#[derive(Default)]
struct SharedMemory {
    /// Its map under the current layout, once that has been made.
    place: Option<OffsetMap>,
    /// It holds what the registers do. Between tasks that is so only after a probe.
    spilled: bool,
    /// Since the last barrier, threads may have read places that others spill to.
    needs_barrier: bool,
}

impl<'r, 'a> Compiler<'r, 'a> {
    fn new(swizzle: &'r Swizzle, precision: Precision, tasks: &[Task], [from, to]: [&'r MemoryPositions; 2]) -> Self {
        let layout = swizzle.choose_layout(tasks, swizzle.in_line(from), [from, to]);
        let mut program: Box<Program> = Box::new(Zeroable::zeroed());
        program.load = layout.masks(from);
        program.adjoint_threads = digits(&layout.threads, bit(ADJOINT));
        program.selected = (precision.amplitude_bytes() as u32) << swizzle.tile.count_ones();
        let (shared, selectors, numbers, data, overlaps) = Default::default();
        let out = Compiled { program, data, threads: 1 << layout.threads.len(), overlaps };
        Self { swizzle, precision, to, layout, shared, selectors, numbers, out }
    }

    fn has_room(&self) -> bool {
        self.selectors.len() + TASK_INSTRUCTIONS <= MAX_INSTRUCTIONS
            && (self.numbers.len() + TASK_NUMBERS) * self.precision.amplitude_bytes() <= NUMBER_BYTES
    }

    /// Adds the first of `tasks`. The later ones guide the choice of a new layout.
    fn add(&mut self, tasks: &[Task<'a>]) {
        if !self.layout.holds(tasks[0].needs()) {
            self.change_layout(self.swizzle.choose_layout(tasks, 0, [self.to; 2]));
        }
        match tasks[0] {
            Task::Table(table, scale, keys) => {
                let keys = self.order_keys(keys);
                self.table(&keys, &table.entries(scale, keys.len() as u32, |mask| digits(&keys, mask).into()));
            }
            Task::Phase(when, parity, factor) => {
                let number = self.add_numbers(&[factor]);
                self.emit_where(Kind::Phase, when, parity).number = number;
            }
            Task::Rotate(position, tan) => self.rotate(digits(&self.layout.registers, bit(position)), tan),
            Task::Dense(positions, matrix) => {
                let [first, second] = positions.map(|position| digits(&self.layout.registers, bit(position)));
                let order = if first < second { [0, 1, 2, 3] } else { [0, 2, 1, 3] };
                let matrix = order.map(|row| order.map(|column| matrix[row][column]));
                let (number, dense) = (self.add_numbers(&three_product_form(&matrix)), self.emit(Kind::Dense).0);
                (dense.registers, dense.number) = (first | second, number);
            }
            Task::Permute(ops) => self.permute(ops, &tasks[1..]),
            Task::Probe(overlap) => {
                self.spill();
                let (place, partner) = (self.place(), self.swizzle.offset(overlap.flip | bit(ADJOINT)));
                let number = self.out.overlaps.len() as u32;
                let probe = self.emit_where(Kind::Probe, overlap.when.and(ADJOINT, true), overlap.parity);
                (probe.place, probe.number, probe.partner) = (place, number, partner);
                self.out.overlaps.push(overlap);
                self.shared.needs_barrier = true;
            }
        }
        self.shared.spilled &= matches!(tasks[0], Task::Probe(_));
    }

    fn finish(mut self, to: &MemoryPositions) -> Compiled<'a> {
        if !self.swizzle.coalesces(&self.layout, to) {
            self.change_layout(self.swizzle.choose_layout(&[], 0, [to; 2]));
        }
        let Compiled { program, data, overlaps, .. } = &mut self.out;
        program.selectors = append(&self.selectors, data);
        program.instruction_count = self.selectors.len() as u32;
        program.sum_count = 2 * overlaps.len() as u32;
        program.store = self.layout.masks(to);
        self.precision.write(&self.numbers, 0, &mut program.numbers);
        self.out
    }

    /// Adds an instruction and its selector, whose other fields are zero for the caller to set.
    fn emit(&mut self, kind: Kind) -> (&mut Instruction, &mut Selector) {
        let instruction = &mut self.out.program.instructions[self.selectors.len()];
        instruction.kind = kind as u32;
        (instruction, self.selectors.push_mut(Zeroable::zeroed()))
    }

    /// Adds an instruction for the amplitudes that meet `when` and `parity`. If `parity` has any position, `when` must
    /// have none among the registers.
    fn emit_where(&mut self, kind: Kind, when: Condition, parity: Parity) -> &mut Instruction {
        let (RegisterLayout { registers, threads }, outside) = (&self.layout.clone(), !self.swizzle.tile);
        let in_registers = |mask| digits(registers, mask).into();
        let is_chosen = |&register: &u32| {
            when.map(in_registers).holds(register.into()) && parity.map(in_registers).holds(register.into())
        };
        let (instruction, selector) = self.emit(kind);
        instruction.registers = mask_of((0..1 << REGISTER_BITS).filter(is_chosen)) as u32;
        let masks = [when.mask, when.value, parity.mask];
        [instruction.thread_mask, instruction.thread_value, instruction.counted_threads] =
            masks.map(|mask| digits(threads, mask));
        [selector.mask, selector.value, selector.counted] = masks.map(|mask| mask & outside);
        instruction
    }

    /// Adds an instruction that looks up entries of `bytes` each, by `keys`, in a table at `start` in the data.
    fn emit_lookup(&mut self, kind: Kind, keys: &[u32], bytes: usize, start: u32) -> &mut Instruction {
        let outside = mask_of(keys.iter().copied()) & !self.swizzle.tile;
        let stride = (bytes as u32) << (keys.len() as u32 - outside.count_ones());
        let (entry, (instruction, selector)) = (self.map(|mask| digits(keys, mask) * bytes as u32), self.emit(kind));
        (instruction.entry, selector.keys, selector.start, selector.stride) = (entry, outside, start, stride);
        instruction
    }

    /// Returns the index of the first.
    fn add_numbers(&mut self, pairs: &[Complex64]) -> u32 {
        self.numbers.extend(pairs);
        (self.numbers.len() - pairs.len()) as u32
    }

    /// The map in which each position XORs in its `offset`.
    fn map(&mut self, offset: impl Fn(u64) -> u32) -> OffsetMap {
        let (lanes, warps) = self.layout.threads.split_at(WARP_BITS);
        let words = [lanes, warps].map(|positions| xor_offsets(positions, &offset));
        let registers = std::array::from_fn(|digit| offset(bit(self.layout.registers[digit])));
        OffsetMap { threads: append(&words.concat(), &mut self.out.data), registers }
    }

    /// The map of the shared memory under the current layout.
    fn place(&mut self) -> OffsetMap {
        let swizzle = self.swizzle;
        let place = self.shared.place.unwrap_or_else(|| self.map(|position| swizzle.offset(position)));
        *self.shared.place.insert(place)
    }

    fn spill(&mut self) {
        if !std::mem::replace(&mut self.shared.spilled, true) {
            if std::mem::take(&mut self.shared.needs_barrier) {
                self.emit(Kind::Barrier);
            }
            self.emit(Kind::Spill).0.place = self.place();
        }
    }

    /// Spills the registers, which are then to be filled under `layout`. Returns its map of the shared memory.
    fn spill_for(&mut self, layout: RegisterLayout) -> OffsetMap {
        self.spill();
        (self.layout, self.shared.place) = (layout, None);
        self.place()
    }

    fn change_layout(&mut self, layout: RegisterLayout) {
        let place = self.spill_for(layout);
        self.emit(Kind::Fill).0.place = place;
    }

    /// The rotation joins the instruction before it, if that rotates only other register digits.
    fn rotate(&mut self, digit: u32, tan: f64) {
        let last = self.out.program.instructions[..self.selectors.len()].last();
        if !last.is_some_and(|last| last.kind == Kind::Rotate as u32 && last.registers & digit == 0) {
            self.emit(Kind::Rotate).0.number = self.add_numbers(&[Complex64::ZERO; REGISTER_BITS / 2]);
        }
        let instruction = &mut self.out.program.instructions[self.selectors.len() - 1];
        instruction.registers |= digit;
        let pair = &mut self.numbers[(instruction.number + digit.ilog2() / 2) as usize];
        *(if digit.ilog2().is_multiple_of(2) { &mut pair.re } else { &mut pair.im }) = tan;
    }

    /// The positions `keys` as the bits of a table's index, from the lowest. A warp then reads neighbouring entries,
    /// and a tile's entries are contiguous.
    fn order_keys(&self, keys: u64) -> Vec<u32> {
        let in_tile = self.layout.threads.iter().chain(&self.layout.registers).copied();
        in_tile.chain(ones(keys & !self.swizzle.tile)).filter(|&position| keys & bit(position) != 0).collect()
    }

    fn table(&mut self, keys: &[u32], entries: &[Complex64]) {
        let start = self.precision.append(entries, 0, &mut self.out.data);
        self.emit_lookup(Kind::Table, keys, self.precision.amplitude_bytes(), start as u32);
    }

    /// Moves the amplitudes on their way through shared memory to the layout for the tasks `after`.
    fn permute(&mut self, ops: &[Op], after: &[Task]) {
        let place = self.spill_for(self.swizzle.choose_layout(after, 0, [self.to; 2]));
        let keys = self.order_keys(ops.iter().fold(0, |involved, op| involved | op.mixes() | op.reads()));
        let (sources, factors) = permutation(ops, keys.len() as u32, |mask| digits(&keys, mask).into());
        let offsets = xor_offsets(&keys, |position| self.swizzle.offset(position));
        let moves: Vec<_> =
            (0..).zip(&sources).map(|(place, source)| offsets[(place ^ source) as usize] as u16).collect();
        let start = append(&moves, &mut self.out.data);
        self.emit_lookup(Kind::FillMoved, &keys, size_of::<u16>(), start).place = place;
        self.shared.needs_barrier = true;
        if !factors.is_empty() {
            self.table(&keys, &sources.iter().map(|&source| factors[source as usize]).collect::<Vec<_>>());
        }
    }
}

/// Appends `values` to `data`, on a new line. Returns their offset in bytes.
fn append<T: Pod>(values: &[T], data: &mut Vec<Line>) -> u32 {
    let (bytes, start) = (bytemuck::cast_slice::<_, u8>(values), size_of_val(&data[..]));
    data.resize(data.len() + bytes.len().div_ceil(Line::BYTES), Line::ZERO);
    bytemuck::cast_slice_mut(data)[start..][..bytes.len()].copy_from_slice(bytes);
    start as u32
}

/// For every subset of `positions`, the XOR of their offsets.
fn xor_offsets(positions: &[u32], offset: impl Fn(u64) -> u32) -> Vec<u32> {
    subset_sums(0, positions.iter().map(|&position| offset(bit(position))), |sum, offset| sum ^ offset)
}
