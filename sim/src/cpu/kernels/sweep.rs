//! The loops that change amplitudes.
//!
//! Every function here is unsafe for one reason: it follows the offsets of a [`Routine`] from a [`Cursor`]. They are
//! sound if the routine was compiled for `T` and `S`, and the cursor points into a scratch that holds a whole tile and
//! into the routine's own numbers.

use fearless_simd::prelude::*;

use super::program::{Lookup, Moves, Offsets, Program, Routine, Work};
use super::vector::{Real, Vector, shuffle, splat};
use crate::bits::extract;
use crate::plan::MAX_TABLES;

/// Expands `$body` once for each value of the constant `$step`, with `$bit` as its logarithm.
macro_rules! for_each_bit {
    ($bit:ident, $step:ident in [$($value:literal),*] $body:block) => {$({
        const $step: usize = 1 << $value;
        let $bit: usize = $value;
        $body
    })*};
}

/// What a routine's turns are relative to.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    data: *mut u8,
    tables: [*const u8; MAX_TABLES],
    /// Whether the tables come after the mixing.
    backward: bool,
}

/// Runs `routine` on the piece at `index` of each tile in `scratches`, or for a probe, on the first and second together.
///
/// # Safety
/// See the module. `sums` must be the program's.
#[inline(always)]
pub(super) unsafe fn sweep<T: Real, S: Simd>(
    simd: S,
    program: &Program,
    routine: &Routine,
    index: u64,
    scratches: &[*mut u8],
    sums: &mut [f64],
) {
    if !routine.when.holds(index) {
        return;
    }
    let mut start = Offsets::default();
    for (position, strides) in &routine.outside {
        let selected = ((index >> position & 1) as u32).wrapping_neg();
        start = std::array::from_fn(|channel| start[channel] + (strides[channel] & selected));
    }
    let numbers = program.numbers.lines.as_ptr().cast::<u8>();
    let tables = std::array::from_fn(|table| numbers.wrapping_add(start[table + 1] as usize));
    let cursor =
        |scratch: *mut u8| Cursor { data: scratch.wrapping_add(start[0] as usize), tables, backward: program.backward };
    // SAFETY: the caller's promise is passed on.
    unsafe {
        if let Work::Probe { number, distance, flip_lanes } = routine.work {
            let sums = &mut sums[2 * number * Vector::<T, S>::LANES..][..2 * Vector::<T, S>::LANES];
            let (state, image) = (cursor(scratches[0]).data.wrapping_add(distance), cursor(scratches[1]).data);
            let weights = matches!(routine.lookups[0], Lookup::Vectors).then_some(tables[0]);
            return probe::<T, S>(simd, &routine.turns, [state, image], flip_lanes, weights, sums);
        }
        for &scratch in scratches {
            change::<T, S>(simd, routine, cursor(scratch), index, numbers);
        }
    }
}

#[inline(always)]
unsafe fn change<T: Real, S: Simd>(simd: S, routine: &Routine, at: Cursor, index: u64, numbers: *const u8) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match (&routine.work, routine.register_bits) {
            (Work::Rotate { .. }, 0) => rotate::<T, S, 1>(simd, routine, at),
            (Work::Rotate { .. }, 1) => rotate::<T, S, 2>(simd, routine, at),
            (Work::Rotate { .. }, 2) => rotate::<T, S, 4>(simd, routine, at),
            (Work::Rotate { .. }, _) => rotate::<T, S, 8>(simd, routine, at),
            (Work::Dense(matrix), _) if const { super::many_registers(Vector::<T, S>::BYTES) } => {
                dense::<T, S, 2>(simd, routine, at, numbers.add(*matrix))
            }
            (Work::Dense(matrix), _) => dense::<T, S, 1>(simd, routine, at, numbers.add(*matrix)),
            (Work::Transpose(lanes), 1) => transpose::<T, S, 2>(simd, routine, at, lanes),
            (Work::Transpose(lanes), 2) => transpose::<T, S, 4>(simd, routine, at, lanes),
            (Work::Transpose(lanes), _) => transpose::<T, S, 8>(simd, routine, at, lanes),
            (Work::Permute { selectors, lists }, _) => {
                permute::<T, S>(simd, routine, at, &lists[extract(index, *selectors) as usize], numbers);
            }
            (Work::Probe { .. }, _) => {}
        }
    }
}

#[inline(always)]
unsafe fn load<T: Real, S: Simd, const N: usize>(simd: S, data: *mut u8, registers: &[usize]) -> [Vector<T, S>; N] {
    let mut vectors = [Vector::zero(simd); N];
    for (vector, offset) in vectors.iter_mut().zip(registers) {
        // SAFETY: a turn's vectors are at `registers` from its start.
        *vector = unsafe { Vector::load(simd, data.add(*offset)) };
    }
    vectors
}

/// Multiplies the vectors of a turn by the tables.
#[inline(always)]
unsafe fn look_up<T: Real, S: Simd, const N: usize>(
    simd: S,
    vectors: &mut [Vector<T, S>; N],
    lookups: [Lookup; MAX_TABLES],
    at: &Cursor,
    turn: &Offsets,
) {
    'tables: {
        // SAFETY: each table has `N` entries for each turn.
        unsafe {
            for_each_bit!(table, _STEP in [0, 1, 2] {
                let entries = at.tables[table].wrapping_add(turn[table + 1] as usize);
                match lookups[table] {
                    Lookup::None => break 'tables,
                    Lookup::Vectors => {
                        for (index, vector) in vectors.iter_mut().enumerate() {
                            *vector = vector.times(Vector::load(simd, entries.add(index * Vector::<T, S>::BYTES)));
                        }
                    }
                    Lookup::Numbers => {
                        for (index, vector) in vectors.iter_mut().enumerate() {
                            *vector = vector.times(Vector::splat(simd, entries, index));
                        }
                    }
                }
            });
        }
    }
}

/// At each turn, loads `N` vectors, lets `change` change them and stores them.
#[inline(always)]
unsafe fn update<T: Real, S: Simd, const N: usize>(
    simd: S,
    routine: &Routine,
    at: Cursor,
    change: impl Fn(&mut [Vector<T, S>; N]),
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            // Copies that no store can change stay in registers.
            let (at, registers) = (at, routine.registers);
            for turn in &routine.turns {
                let data = at.data.wrapping_add(turn[0] as usize);
                // SAFETY: the caller's promise is passed on.
                unsafe {
                    let mut vectors = load::<T, S, N>(simd, data, &registers);
                    if !at.backward {
                        look_up(simd, &mut vectors, routine.lookups, &at, turn);
                    }
                    change(&mut vectors);
                    if at.backward {
                        look_up(simd, &mut vectors, routine.lookups, &at, turn);
                    }
                    for (vector, offset) in vectors.iter().zip(&registers) {
                        vector.store(data.add(*offset));
                    }
                }
            }
        },
    );
}

/// Replaces each pair of vectors whose numbers differ in the bit `STEP`, if `N` has that bit, by `combine` of them.
#[inline(always)]
fn pairs<V: Copy, const N: usize, const STEP: usize>(vectors: &mut [V; N], combine: impl Fn(V, V) -> (V, V)) {
    for first in 0..N {
        if STEP < N && first & STEP == 0 {
            (vectors[first], vectors[first | STEP]) = combine(vectors[first], vectors[first | STEP]);
        }
    }
}

#[inline(never)]
unsafe fn rotate<T: Real, S: Simd, const N: usize>(simd: S, routine: &Routine, at: Cursor) {
    let Work::Rotate { tans, lane_tans, lanes } = routine.work else { return };
    let (tans, lane_tans) = (tans.map(T::narrow), lane_tans.map(T::narrow));
    // SAFETY: the caller's promise is passed on.
    unsafe {
        update::<T, S, N>(
            simd,
            routine,
            at,
            #[inline(always)]
            move |vectors| {
                for_each_bit!(bit, STEP in [0, 1, 2] {
                    let tan = T::Lanes::<S>::splat(simd, tans[bit]);
                    pairs::<_, N, STEP>(vectors, #[inline(always)] |a, b| (a.plus_scaled(-tan, b), b.plus_scaled(tan, a)));
                });
                for_each_bit!(bit, STEP in [0, 1, 2, 3] {
                    if STEP < Vector::<T, S>::LANES && lanes >> bit & 1 != 0 {
                        let sign = T::Lanes::<S>::from_fn(simd, #[inline(always)] |lane| T::narrow(if lane & STEP == 0 { -1.0 } else { 1.0 }));
                        let (tan, partner) = (sign * lane_tans[bit], shuffle::<T, S>(simd, #[inline(always)] |lane| lane ^ STEP));
                        for vector in vectors.iter_mut() {
                            *vector = vector.plus_scaled(tan, vector.shuffled(partner));
                        }
                    }
                });
            },
        );
    }
}

/// A 4×4 matrix, with three real products for each complex one. Loading its entries takes as long as using them once,
/// so `TURNS` turns share them where there are registers enough.
#[inline(never)]
unsafe fn dense<T: Real, S: Simd, const TURNS: usize>(simd: S, routine: &Routine, at: Cursor, matrix: *const u8) {
    simd.vectorize(
        // SAFETY: the caller's promise is passed on, and `matrix` has 48 numbers.
        #[inline(always)]
        move || unsafe {
            let (at, registers) = (at, routine.registers);
            for turns in routine.turns.chunks(TURNS) {
                let mut data = [at.data; TURNS];
                let mut inputs = [[Vector::<T, S>::zero(simd); 4]; TURNS];
                let mut sums = [[inputs[0][0].re; 4]; TURNS];
                for_each_bit!(index, _STEP in [0, 1] {
                    if index < TURNS {
                        // A lone turn is done twice, with the same result.
                        let turn = &turns[index.min(turns.len() - 1)];
                        data[index] = at.data.add(turn[0] as usize);
                        inputs[index] = load(simd, data[index], &registers);
                        look_up(simd, &mut inputs[index], routine.lookups, &at, turn);
                        for (sum, input) in sums[index].iter_mut().zip(&inputs[index]) {
                            *sum = input.re + input.im;
                        }
                    }
                });
                for_each_bit!(row, _STEP in [0, 1, 2, 3] {
                    let mut outputs = [Vector::<T, S>::zero(simd); TURNS];
                    for column in 0..4 {
                        let entry = splat::<T, S>(simd, matrix, 12 * row + 3 * column);
                        for (output, sums) in outputs.iter_mut().zip(&sums) {
                            output.re = if column == 0 { sums[0] * entry } else { sums[column].mul_add(entry, output.re) };
                            output.im = output.re;
                        }
                    }
                    for column in 0..4 {
                        let for_re = splat::<T, S>(simd, matrix, 12 * row + 3 * column + 1);
                        let for_im = splat::<T, S>(simd, matrix, 12 * row + 3 * column + 2);
                        for (output, inputs) in outputs.iter_mut().zip(&inputs) {
                            output.re = inputs[column].im.mul_add(for_re, output.re);
                            output.im = inputs[column].re.mul_add(for_im, output.im);
                        }
                    }
                    for (output, data) in outputs.iter().zip(&data) {
                        output.store(data.add(registers[row]));
                    }
                });
            }
        },
    );
}

/// The shuffle that takes from two vectors the lanes whose bit `step` is `value`, and lets that bit name the vector.
#[inline(always)]
fn half<T: Real, S: Simd>(simd: S, step: usize, value: usize) -> S::u8s {
    shuffle::<T, S>(
        simd,
        #[inline(always)]
        |lane| lane & !step | value | if lane & step == 0 { 0 } else { Vector::<T, S>::LANES },
    )
}

#[inline(never)]
unsafe fn transpose<T: Real, S: Simd, const N: usize>(simd: S, routine: &Routine, at: Cursor, lanes: &[u32; 3]) {
    let lanes = *lanes;
    // SAFETY: the caller's promise is passed on.
    unsafe {
        update::<T, S, N>(
            simd,
            routine,
            at,
            #[inline(always)]
            move |vectors| {
                for_each_bit!(bit, STEP in [0, 1, 2] {
                    for_each_bit!(lane_bit, LANE in [0, 1, 2, 3] {
                        if STEP < N && LANE < Vector::<T, S>::LANES && lanes[bit] as usize == lane_bit {
                            let (lower, upper) = (half::<T, S>(simd, LANE, 0), half::<T, S>(simd, LANE, LANE));
                            pairs::<_, N, STEP>(vectors, #[inline(always)] |a, b| (a.merged(b, lower), a.merged(b, upper)));
                        }
                    });
                });
            },
        );
    }
}

#[inline(never)]
unsafe fn permute<T: Real, S: Simd>(simd: S, routine: &Routine, at: Cursor, moves: &Moves, numbers: *const u8) {
    let (offsets, factors) = (&moves.offsets[..], moves.factors.map(|offset| numbers.wrapping_add(offset)));
    simd.vectorize(
        // SAFETY: the offsets are within the piece, and there is a factor for each if there are any.
        #[inline(always)]
        move || unsafe {
            for data in routine.turns.iter().map(|turn| at.data.add(turn[0] as usize)) {
                let mut carried = Vector::<T, S>::zero(simd);
                for (index, &offset) in offsets.iter().enumerate() {
                    if let Some(factors) = factors {
                        carried = carried.times(Vector::splat(simd, factors, index));
                    }
                    let displaced = Vector::load(simd, data.add(offset as usize));
                    carried.store(data.add(offset as usize));
                    carried = displaced;
                }
            }
        },
    );
}

/// Adds `conj(image) · state` over the turns to `sums`, lane by lane.
#[inline(never)]
unsafe fn probe<T: Real, S: Simd>(
    simd: S,
    turns: &[Offsets],
    [state, image]: [*const u8; 2],
    flip_lanes: usize,
    weights: Option<*const u8>,
    sums: &mut [f64],
) {
    simd.vectorize(
        // SAFETY: the turns are within both tiles and the table, and `sums` has two numbers per lane.
        #[inline(always)]
        move || unsafe {
            let flip = shuffle::<T, S>(simd, |lane| lane ^ flip_lanes);
            // Four separate products, for two turns at a time, keep the additions from waiting for each other.
            let mut products = [[Vector::<T, S>::zero(simd); 2]; 2];
            for pair in turns.chunks(2) {
                for ([by_re, by_im], turn) in products.iter_mut().zip(pair) {
                    let left = Vector::<T, S>::load(simd, image.add(turn[0] as usize));
                    let mut right = Vector::<T, S>::load(simd, state.wrapping_add(turn[0] as usize));
                    if flip_lanes != 0 {
                        right = right.shuffled(flip);
                    }
                    if let Some(weights) = weights {
                        right = right.times(Vector::load(simd, weights.add(turn[1] as usize)));
                    }
                    (*by_re, *by_im) = (by_re.plus_scaled(left.re, right), by_im.plus_scaled(left.im, right));
                }
            }
            let [[a, b], [c, d]] = products;
            T::accumulate(simd, a.re + b.im + c.re + d.im, sums.as_mut_ptr());
            T::accumulate(simd, a.im - b.re + c.im - d.re, sums.as_mut_ptr().add(Vector::<T, S>::LANES));
        },
    );
}
