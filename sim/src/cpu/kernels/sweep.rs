//! The loops that change amplitudes. `program` defines their words.
//!
//! `T` is the precision and `S` the instruction set. An iteration holds `N` vectors in registers, and bit k of a
//! vector's number among them is its value at the sweep's kth register position.
//!
//! Every function here is unsafe for one reason: it follows the offsets of a [`CompiledSweep`] from an [`Origin`]. That
//! is sound if the sweep was compiled for `T` and `S`, and the origin points into a scratch that holds a whole tile and
//! into the constants of the sweep's program.

use fearless_simd::prelude::*;

use super::program::{CompiledSweep, Kernel, Lookup, Moves, Offsets, Program};
use super::vector::{Real, Vector, shuffle, splat};
use crate::bits::extract;
use crate::plan::MAX_TABLES;

/// Unrolls `$body` for each listed `$bit`, with the constant `$step` as 2^`$bit`, so that vectors stay in registers.
macro_rules! for_each_bit {
    ($bit:ident, $step:ident in [$($value:literal),*] $body:block) => {$({
        const $step: usize = 1 << $value;
        let $bit: usize = $value;
        $body
    })*};
}

/// The addresses, for one subtile, to which the offsets of a sweep's iterations are added.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    data: *mut u8,
    tables: [*const u8; MAX_TABLES],
    /// Whether the tables come after the mixing.
    backward: bool,
}

/// Runs a sweep on the subtile at `index` of each tile in `scratches`, or for a probe, on both tiles together.
///
/// # Safety
/// See the module. `sums` must be the program's.
#[inline(always)]
pub(super) unsafe fn sweep<T: Real, S: Simd>(
    simd: S,
    program: &Program,
    compiled: &CompiledSweep,
    index: u64,
    scratches: &[*mut u8],
    sums: &mut [f64],
) {
    if !compiled.when.holds(index) {
        return;
    }
    let mut start = Offsets::default();
    for (position, strides) in &compiled.outside {
        let selected = ((index >> position & 1) as u32).wrapping_neg();
        start = std::array::from_fn(|array| start[array] + (strides[array] & selected));
    }
    let constants = program.constants.as_ptr().cast::<u8>();
    let tables = std::array::from_fn(|table| constants.wrapping_add(start[table + 1] as usize));
    let origin =
        |scratch: *mut u8| Origin { data: scratch.wrapping_add(start[0] as usize), tables, backward: program.backward };
    // SAFETY: the caller's promise is passed on.
    unsafe {
        if let Kernel::Probe { number, distance, flip_lanes } = compiled.kernel {
            let sums = &mut sums[2 * number * Vector::<T, S>::LANES..][..2 * Vector::<T, S>::LANES];
            let (state, adjoint) = (origin(scratches[0]).data.wrapping_add(distance), origin(scratches[1]).data);
            let weights = matches!(compiled.lookups[0], Lookup::Vectors).then_some(tables[0]);
            return probe::<T, S>(simd, &compiled.iterations, [state, adjoint], flip_lanes, weights, sums);
        }
        for &scratch in scratches {
            run_kernel::<T, S>(simd, compiled, origin(scratch), index, constants);
        }
    }
}

/// Picks the instance of the sweep's kernel for its number of registers.
#[inline(always)]
unsafe fn run_kernel<T: Real, S: Simd>(
    simd: S,
    compiled: &CompiledSweep,
    at: Origin,
    index: u64,
    constants: *const u8,
) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match (&compiled.kernel, compiled.register_bits) {
            (Kernel::Rotate { .. }, 0) => rotate::<T, S, 1>(simd, compiled, at),
            (Kernel::Rotate { .. }, 1) => rotate::<T, S, 2>(simd, compiled, at),
            (Kernel::Rotate { .. }, 2) => rotate::<T, S, 4>(simd, compiled, at),
            (Kernel::Rotate { .. }, _) => rotate::<T, S, 8>(simd, compiled, at),
            (Kernel::Dense(matrix), _) if const { super::many_registers(Vector::<T, S>::BYTES) } => {
                dense::<T, S, 2>(simd, compiled, at, constants.add(*matrix))
            }
            (Kernel::Dense(matrix), _) => dense::<T, S, 1>(simd, compiled, at, constants.add(*matrix)),
            (Kernel::Transpose(lanes), 1) => transpose::<T, S, 2>(simd, compiled, at, lanes),
            (Kernel::Transpose(lanes), 2) => transpose::<T, S, 4>(simd, compiled, at, lanes),
            (Kernel::Transpose(lanes), _) => transpose::<T, S, 8>(simd, compiled, at, lanes),
            (Kernel::Permute { selectors, lists }, _) => {
                permute::<T, S>(simd, compiled, at, &lists[extract(index, *selectors) as usize], constants);
            }
            (Kernel::Probe { .. }, _) => {}
        }
    }
}

#[inline(always)]
unsafe fn load<T: Real, S: Simd, const N: usize>(simd: S, data: *mut u8, registers: &[usize]) -> [Vector<T, S>; N] {
    let mut vectors = [Vector::zero(simd); N];
    for (vector, offset) in vectors.iter_mut().zip(registers) {
        // SAFETY: an iteration's vectors are at `registers` from its start.
        *vector = unsafe { Vector::load(simd, data.add(*offset)) };
    }
    vectors
}

/// Multiplies the vectors of an iteration by their entries in each table.
#[inline(always)]
unsafe fn apply_tables<T: Real, S: Simd, const N: usize>(
    simd: S,
    vectors: &mut [Vector<T, S>; N],
    lookups: [Lookup; MAX_TABLES],
    at: &Origin,
    iteration: &Offsets,
) {
    'tables: {
        // SAFETY: each table has `N` entries for each iteration.
        unsafe {
            for_each_bit!(table, _STEP in [0, 1, 2] {
                let entries = at.tables[table].wrapping_add(iteration[table + 1] as usize);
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

/// In each iteration, loads `N` vectors, applies the tables and `change` to them, and stores them.
#[inline(always)]
unsafe fn for_each_iteration<T: Real, S: Simd, const N: usize>(
    simd: S,
    compiled: &CompiledSweep,
    at: Origin,
    change: impl Fn(&mut [Vector<T, S>; N]),
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            // The compiler can keep local copies in registers, since no store to the tile can alias them.
            let (at, registers) = (at, compiled.registers);
            for iteration in &compiled.iterations {
                let data = at.data.wrapping_add(iteration[0] as usize);
                // SAFETY: the caller's promise is passed on.
                unsafe {
                    let mut vectors = load::<T, S, N>(simd, data, &registers);
                    if !at.backward {
                        apply_tables(simd, &mut vectors, compiled.lookups, &at, iteration);
                    }
                    change(&mut vectors);
                    if at.backward {
                        apply_tables(simd, &mut vectors, compiled.lookups, &at, iteration);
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

/// Applies `[[1, -tan], [tan, 1]]` at each register position, between pairs of vectors, and then at each chosen lane
/// position, between a vector and a shuffle of it.
#[inline(never)]
unsafe fn rotate<T: Real, S: Simd, const N: usize>(simd: S, compiled: &CompiledSweep, at: Origin) {
    let Kernel::Rotate { tans, lane_tans, lanes } = compiled.kernel else { return };
    let (tans, lane_tans) = (tans.map(T::narrow), lane_tans.map(T::narrow));
    // SAFETY: the caller's promise is passed on.
    unsafe {
        for_each_iteration::<T, S, N>(
            simd,
            compiled,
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
/// so `BATCH` iterations share them where there are registers enough.
#[inline(never)]
unsafe fn dense<T: Real, S: Simd, const BATCH: usize>(
    simd: S,
    compiled: &CompiledSweep,
    at: Origin,
    matrix: *const u8,
) {
    simd.vectorize(
        // SAFETY: the caller's promise is passed on, and `matrix` has 48 numbers.
        #[inline(always)]
        move || unsafe {
            let (at, registers) = (at, compiled.registers);
            for iterations in compiled.iterations.chunks(BATCH) {
                let mut data = [at.data; BATCH];
                let mut inputs = [[Vector::<T, S>::zero(simd); 4]; BATCH];
                let mut sums = [[inputs[0][0].re; 4]; BATCH];
                for_each_bit!(index, _STEP in [0, 1] {
                    if index < BATCH {
                        // An iteration that is left over is done twice, with the same result.
                        let iteration = &iterations[index.min(iterations.len() - 1)];
                        data[index] = at.data.add(iteration[0] as usize);
                        inputs[index] = load(simd, data[index], &registers);
                        apply_tables(simd, &mut inputs[index], compiled.lookups, &at, iteration);
                        for (sum, input) in sums[index].iter_mut().zip(&inputs[index]) {
                            *sum = input.re + input.im;
                        }
                    }
                });
                for_each_bit!(row, _STEP in [0, 1, 2, 3] {
                    let mut outputs = [Vector::<T, S>::zero(simd); BATCH];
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

/// The shuffle that takes from two vectors the lanes whose bit `step` is `value`. In the result, that bit says which of
/// the two a lane came from.
#[inline(always)]
fn transposing_shuffle<T: Real, S: Simd>(simd: S, step: usize, value: usize) -> S::u8s {
    shuffle::<T, S>(
        simd,
        #[inline(always)]
        |lane| lane & !step | value | if lane & step == 0 { 0 } else { Vector::<T, S>::LANES },
    )
}

/// Swaps each register position with its lane position in `lanes`.
#[inline(never)]
unsafe fn transpose<T: Real, S: Simd, const N: usize>(simd: S, compiled: &CompiledSweep, at: Origin, lanes: &[u32; 3]) {
    let lanes = *lanes;
    // SAFETY: the caller's promise is passed on.
    unsafe {
        for_each_iteration::<T, S, N>(
            simd,
            compiled,
            at,
            #[inline(always)]
            move |vectors| {
                for_each_bit!(bit, STEP in [0, 1, 2] {
                    for_each_bit!(lane_bit, LANE in [0, 1, 2, 3] {
                        if STEP < N && LANE < Vector::<T, S>::LANES && lanes[bit] as usize == lane_bit {
                            let lower = transposing_shuffle::<T, S>(simd, LANE, 0);
                            let upper = transposing_shuffle::<T, S>(simd, LANE, LANE);
                            pairs::<_, N, STEP>(vectors, #[inline(always)] |a, b| (a.merged(b, lower), a.merged(b, upper)));
                        }
                    });
                });
            },
        );
    }
}

/// Moves whole vectors along the cycles of a permutation.
#[inline(never)]
unsafe fn permute<T: Real, S: Simd>(
    simd: S,
    compiled: &CompiledSweep,
    at: Origin,
    moves: &Moves,
    constants: *const u8,
) {
    let (offsets, factors) = (&moves.offsets[..], moves.factors.map(|offset| constants.wrapping_add(offset)));
    simd.vectorize(
        // SAFETY: the offsets are within the subtile, and there is a factor for each if there are any.
        #[inline(always)]
        move || unsafe {
            for data in compiled.iterations.iter().map(|iteration| at.data.add(iteration[0] as usize)) {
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

/// Adds `conj(adjoint) · state` over the iterations to `sums`, lane by lane.
#[inline(never)]
unsafe fn probe<T: Real, S: Simd>(
    simd: S,
    iterations: &[Offsets],
    [state, adjoint]: [*const u8; 2],
    flip_lanes: usize,
    weights: Option<*const u8>,
    sums: &mut [f64],
) {
    simd.vectorize(
        // SAFETY: the iterations are within both tiles and the table, and `sums` has two numbers per lane.
        #[inline(always)]
        move || unsafe {
            let flip = shuffle::<T, S>(simd, |lane| lane ^ flip_lanes);
            // Four separate products, for two iterations at a time, keep the additions from waiting for each other.
            let mut products = [[Vector::<T, S>::zero(simd); 2]; 2];
            for pair in iterations.chunks(2) {
                for ([by_re, by_im], iteration) in products.iter_mut().zip(pair) {
                    let left = Vector::<T, S>::load(simd, adjoint.add(iteration[0] as usize));
                    let mut right = Vector::<T, S>::load(simd, state.wrapping_add(iteration[0] as usize));
                    if flip_lanes != 0 {
                        right = right.shuffled(flip);
                    }
                    if let Some(weights) = weights {
                        right = right.times(Vector::load(simd, weights.add(iteration[1] as usize)));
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
