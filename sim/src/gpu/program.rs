//! Compiles a [`Pass`] into programs for the kernel: one, unless the pass is too long for it.

use bytemuck::{Pod, Zeroable};
use num_complex::Complex64;

use super::abi::{Kind, MAX_STEPS, Map, NUMBER_BYTES, Program, REGISTER_BITS, Selector, Step, WARP_BITS};
use super::registers::{IMAGE, Placing, RegisterLayout, Swizzle, digits};
use super::tasks::{Task, tasks};
use crate::bits::{Condition, Parity, bit, mask_of, ones};
use crate::lower::{Op, Overlap};
use crate::matrix::three_product_form;
use crate::plan::{Pass, permutation};
use crate::precision::{Line, Precision};

/// The most steps and pairs of numbers that one task and the end of a program add.
const TASK_STEPS: usize = 7;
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
    let (swizzle, tasks) = (Swizzle::new(pass.tile | u64::from(pass.backward) << IMAGE, precision), tasks(pass));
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
    to: &'r Placing,
    seating: RegisterLayout,
    /// The seating's map of the shared memory, once it has been made.
    place: Option<Map>,
    /// The shared memory holds what the registers do. Between tasks that is so only after a probe.
    spilled: bool,
    /// Since the last barrier, threads may have read shared memory that others spill to.
    borrowed: bool,
    program: Box<Program>,
    selectors: Vec<Selector>,
    numbers: Vec<Complex64>,
    data: Vec<Line>,
    overlaps: Vec<&'a Overlap>,
}

/// How a table is indexed: by these positions, from the lowest digit up.
struct Keys(Vec<u32>);

impl Keys {
    fn bits(&self) -> u32 {
        self.0.len() as u32
    }

    fn digits(&self, positions: u64) -> u64 {
        digits(&self.0, positions).into()
    }
}

impl<'r, 'a> Compiler<'r, 'a> {
    fn new(swizzle: &'r Swizzle, precision: Precision, tasks: &[Task], [from, to]: [&'r Placing; 2]) -> Self {
        let seating = swizzle.seat(tasks, swizzle.in_line(from), [from, to]);
        let mut program: Box<Program> = Box::new(Zeroable::zeroed());
        program.load = seating.spread(from);
        program.image_threads = digits(&seating.threads, bit(IMAGE));
        program.selected = (precision.amplitude_bytes() as u32) << swizzle.tile.count_ones();
        let (selectors, numbers, data, overlaps) = Default::default();
        Self {
            swizzle,
            precision,
            to,
            seating,
            place: None,
            spilled: false,
            borrowed: false,
            program,
            selectors,
            numbers,
            data,
            overlaps,
        }
    }

    fn has_room(&self) -> bool {
        self.selectors.len() + TASK_STEPS <= MAX_STEPS
            && (self.numbers.len() + TASK_NUMBERS) * self.precision.amplitude_bytes() <= NUMBER_BYTES
    }

    /// Adds the first of `tasks`.
    fn add(&mut self, tasks: &[Task<'a>]) {
        if !self.seating.holds(tasks[0].needs()) {
            self.reseat(self.swizzle.seat(tasks, 0, [self.to; 2]));
        }
        match tasks[0] {
            Task::Table(table, scale, keys) => {
                let keys = self.keys(keys);
                self.table(&keys, &table.entries(scale, keys.bits(), |positions| keys.digits(positions)));
            }
            Task::Phase(when, parity, factor) => {
                let (step, selector) = self.conditional(when, parity);
                let number = self.number(&[factor]);
                self.push(Kind::Phase, Step { number, ..step }, selector);
            }
            Task::Rotate(position, tan) => self.rotate(digits(&self.seating.registers, bit(position)), tan),
            Task::Dense(positions, matrix) => {
                let [first, second] = positions.map(|position| digits(&self.seating.registers, bit(position)));
                let order = if first < second { [0, 1, 2, 3] } else { [0, 2, 1, 3] };
                let number =
                    self.number(&three_product_form(&order.map(|row| order.map(|column| matrix[row][column]))));
                self.push(
                    Kind::Dense,
                    Step { registers: first | second, number, ..Step::default() },
                    Selector::default(),
                );
            }
            Task::Permute(ops) => self.permute(ops, &tasks[1..]),
            Task::Probe(overlap) => {
                self.spill();
                let (step, selector) = self.conditional(overlap.when.and(IMAGE, true), overlap.parity);
                let (number, partner) = (self.overlaps.len() as u32, self.swizzle.offset(overlap.flip | bit(IMAGE)));
                let step = Step { place: self.place(), number, partner, ..step };
                self.push(Kind::Probe, step, selector);
                self.overlaps.push(overlap);
                self.borrowed = true;
            }
        }
        self.spilled &= matches!(tasks[0], Task::Probe(_));
    }

    fn finish(mut self, to: &Placing) -> Compiled<'a> {
        if !self.swizzle.coalesces(&self.seating, to) {
            self.reseat(self.swizzle.seat(&[], 0, [to; 2]));
        }
        let selectors = std::mem::take(&mut self.selectors);
        self.program.selectors = self.append(&selectors);
        self.program.step_count = selectors.len() as u32;
        self.program.sum_count = 2 * self.overlaps.len() as u32;
        self.program.store = self.seating.spread(to);
        self.precision.write(&self.numbers, 0, &mut self.program.numbers);
        Compiled {
            program: self.program,
            data: self.data,
            threads: 1 << self.seating.threads.len(),
            overlaps: self.overlaps,
        }
    }

    fn push(&mut self, kind: Kind, step: Step, selector: Selector) {
        self.program.steps[self.selectors.len()] = Step { kind: kind as u32, ..step };
        self.selectors.push(selector);
    }

    fn number(&mut self, pairs: &[Complex64]) -> u32 {
        self.numbers.extend(pairs);
        (self.numbers.len() - pairs.len()) as u32
    }

    /// Adds lines for `bytes` to the data. Returns their offset too.
    fn extend(&mut self, bytes: usize) -> (u32, &mut [Line]) {
        let first = self.data.len();
        self.data.resize(first + bytes.div_ceil(Line::BYTES), Line::ZERO);
        ((first * Line::BYTES) as u32, &mut self.data[first..])
    }

    fn append<T: Pod>(&mut self, values: &[T]) -> u32 {
        let (offset, lines) = self.extend(size_of_val(values));
        bytemuck::cast_slice_mut(lines)[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice::<_, u8>(values));
        offset
    }

    /// The map in which each position adds its `offset`.
    fn map(&mut self, offset: impl Fn(u64) -> u32) -> Map {
        let (lanes, warps) = self.seating.threads.split_at(WARP_BITS);
        let words =
            [lanes, warps].map(|positions| combinations(positions.iter().map(|&position| offset(bit(position)))));
        let registers = std::array::from_fn(|digit| offset(bit(self.seating.registers[digit])));
        Map { threads: self.append(&words.concat()), registers }
    }

    fn place(&mut self) -> Map {
        let swizzle = self.swizzle;
        let place = self.place.unwrap_or_else(|| self.map(|position| swizzle.offset(position)));
        *self.place.insert(place)
    }

    fn spill(&mut self) {
        if !std::mem::replace(&mut self.spilled, true) {
            if std::mem::take(&mut self.borrowed) {
                self.push(Kind::Barrier, Step::default(), Selector::default());
            }
            let place = self.place();
            self.push(Kind::Spill, Step { place, ..Step::default() }, Selector::default());
        }
    }

    /// Spills the registers, which are then to be filled under `seating`. Returns its map.
    fn vacate(&mut self, seating: RegisterLayout) -> Map {
        self.spill();
        (self.seating, self.place) = (seating, None);
        self.place()
    }

    fn reseat(&mut self, seating: RegisterLayout) {
        let place = self.vacate(seating);
        self.push(Kind::Fill, Step { place, ..Step::default() }, Selector::default());
    }

    /// A step and a selector that pick out the amplitudes that meet `when` and `parity`. If `parity` has any position,
    /// `when` must have none among the registers.
    fn conditional(&self, when: Condition, parity: Parity) -> (Step, Selector) {
        let RegisterLayout { registers, threads } = &self.seating;
        let in_registers = |mask| digits(registers, mask).into();
        let is_chosen = |&register: &u32| {
            when.map(in_registers).holds(register.into()) && parity.map(in_registers).holds(register.into())
        };
        let step = Step {
            thread_mask: digits(threads, when.mask),
            thread_value: digits(threads, when.value),
            registers: mask_of((0..1 << REGISTER_BITS).filter(is_chosen)) as u32,
            counted_threads: digits(threads, parity.mask),
            ..Step::default()
        };
        let Condition { mask, value } = when.within(!self.swizzle.tile);
        (step, Selector { mask, value, counted: parity.mask & !self.swizzle.tile, ..Selector::default() })
    }

    /// Joins the step before, if that rotates only other register digits.
    fn rotate(&mut self, digit: u32, tan: f64) {
        let last = self.program.steps[..self.selectors.len()].last();
        if !last.is_some_and(|step| step.kind == Kind::Rotate as u32 && step.registers & digit == 0) {
            let number = self.number(&[Complex64::ZERO; REGISTER_BITS / 2]);
            self.push(Kind::Rotate, Step { number, ..Step::default() }, Selector::default());
        }
        let step = &mut self.program.steps[self.selectors.len() - 1];
        step.registers |= digit;
        let pair = &mut self.numbers[(step.number + digit.ilog2() / 2) as usize];
        *(if digit.ilog2().is_multiple_of(2) { &mut pair.re } else { &mut pair.im }) = tan;
    }

    /// The lanes' keys come first, so that a warp reads neighbouring entries, and a tile's entries are contiguous.
    fn keys(&self, keys: u64) -> Keys {
        let seated = self.seating.threads.iter().chain(&self.seating.registers).copied();
        Keys(seated.chain(ones(keys & !self.swizzle.tile)).filter(|&position| keys & bit(position) != 0).collect())
    }

    /// How a step finds its entries of `bytes` each in a table at `start`.
    fn look_up(&mut self, keys: &Keys, bytes: usize, start: u32) -> (Map, Selector) {
        let outside = mask_of(keys.0.iter().copied()) & !self.swizzle.tile;
        let stride = (bytes as u32) << (keys.bits() - outside.count_ones());
        let entry = self.map(|position| keys.digits(position) as u32 * bytes as u32);
        (entry, Selector { keys: outside, start, stride, ..Selector::default() })
    }

    fn table(&mut self, keys: &Keys, entries: &[Complex64]) {
        let precision = self.precision;
        let (start, lines) = self.extend(entries.len() * precision.amplitude_bytes());
        precision.write(entries, 0, lines);
        let (entry, selector) = self.look_up(keys, precision.amplitude_bytes(), start);
        self.push(Kind::Table, Step { entry, ..Step::default() }, selector);
    }

    /// Moves the amplitudes on their way through shared memory to the seating for the tasks `after`.
    fn permute(&mut self, ops: &[Op], after: &[Task]) {
        let place = self.vacate(self.swizzle.seat(after, 0, [self.to; 2]));
        let keys = self.keys(ops.iter().fold(0, |involved, op| involved | op.mixes() | op.reads()));
        let (sources, factors) = permutation(ops, keys.bits(), |positions| keys.digits(positions));
        let offsets = combinations(keys.0.iter().map(|&position| self.swizzle.offset(bit(position))));
        let moves: Vec<_> =
            (0..).zip(&sources).map(|(place, source)| offsets[(place ^ source) as usize] as u16).collect();
        let start = self.append(&moves);
        let (entry, selector) = self.look_up(&keys, size_of::<u16>(), start);
        self.push(Kind::FillMoved, Step { place, entry, ..Step::default() }, selector);
        self.borrowed = true;
        if !factors.is_empty() {
            self.table(&keys, &sources.iter().map(|&source| factors[source as usize]).collect::<Vec<_>>());
        }
    }
}

/// The XOR of every subset of `masks`.
fn combinations(masks: impl Iterator<Item = u32>) -> Vec<u32> {
    masks.fold(vec![0], |mut sums, mask| {
        let half = sums.len();
        sums.extend_from_within(..);
        sums[half..].iter_mut().for_each(|sum| *sum ^= mask);
        sums
    })
}
