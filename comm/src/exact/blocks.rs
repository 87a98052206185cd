//! Adding arrays at the speed of memory, one *block* at a time.
//!
//! A scan finds the powers of two that a block spans. If they are few, each value is cut into *slices* of 52 bits on
//! a grid common to the block, by adding and subtracting a large constant (Rump, Ogita and Oishi's extraction), and
//! the slices are summed as integers. Otherwise each significand goes to a counter for its sign and exponent (Neal's
//! large superaccumulator). Integer sums, minima and maxima are associative, so the compiler vectorises the loops.

use allhands_transports::prefetch;
use fearless_simd::{Level, dispatch};

use super::Accumulator;
use super::limbs::{FRACTION_BITS, FRACTION_MASK, Float, Format, unit_exponent};

/// A block stays in the first-level cache between its two passes, and its slices' sum fits 63 bits.
const BLOCK: usize = 1024;
const SLICE_BITS: i32 = 52;
/// For fewer values than this, clearing and reading the counters costs more than they save.
const COUNTERS_FROM: usize = 2048;
/// The rounding error of a smaller product may underflow, and then cannot be held in a double.
const SMALLEST_SAFE_PRODUCT: f64 = f64::MIN_POSITIVE * (1u64 << 54) as f64;

/// One counter for each sign and exponent field.
type Counters = [u64; 1 << 12];

/// Adds the blocks of one array to `sum`.
struct Adder<'a> {
    sum: &'a mut Accumulator,
    counters: Option<Box<Counters>>,
    /// How many values there are in all.
    len: usize,
}

pub(super) fn add_values<T: Float>(sum: &mut Accumulator, values: &[T]) {
    let mut adder = Adder { sum, counters: None, len: values.len() };
    dispatch!(Level::new(), _simd => for block in values.chunks(BLOCK) {
        adder.add_block(block);
    });
    adder.finish();
}

/// Adds the products of two slices of one length.
pub(super) fn add_products<T: Float>(sum: &mut Accumulator, left: &[T], right: &[T]) {
    let mut adder = Adder { sum, counters: None, len: 2 * left.len() };
    let mut scratch = [[0.0; BLOCK]; 2];
    dispatch!(Level::new(), _simd => for (left, right) in left.chunks(BLOCK).zip(right.chunks(BLOCK)) {
        adder.add_product_block(left, right, &mut scratch);
    });
    adder.finish();
}

/// The rounded product, its error, and whether they add up to the true product.
#[inline(always)]
fn two_product(left: f64, right: f64) -> (f64, f64, bool) {
    let product = left * right;
    let is_safe = (product.abs() >= SMALLEST_SAFE_PRODUCT) | (left == 0.0) | (right == 0.0);
    (product, left.mul_add(right, -product), is_safe & (product.abs() < f64::INFINITY))
}

impl Adder<'_> {
    #[inline(always)]
    fn add_product_block<T: Float>(&mut self, left: &[T], right: &[T], [products, errors]: &mut [[f64; BLOCK]; 2]) {
        let (products, errors, right) = (&mut products[..left.len()], &mut errors[..left.len()], &right[..left.len()]);
        let mut all_exact = true;
        for index in 0..left.len() {
            let is_exact;
            (products[index], errors[index], is_exact) = two_product(left[index].into(), right[index].into());
            all_exact &= is_exact;
        }
        if !all_exact {
            for index in 0..left.len() {
                if !two_product(left[index].into(), right[index].into()).2 {
                    self.sum.add_product(left[index], right[index]);
                    (products[index], errors[index]) = (0.0, 0.0);
                }
            }
        }
        for block in [products, errors] {
            self.add_block(block);
        }
    }

    #[inline(always)]
    fn add_block<T: Float>(&mut self, block: &[T]) {
        // Without the sign, the bits order as the magnitudes do. Subtracting one wraps zero round to the top, so that
        // `smallest` is found among the other values.
        let (mut largest, mut smallest) = (0u64, u64::MAX);
        for &value in block {
            let magnitude = value.into().to_bits() << 1;
            (largest, smallest) = (largest.max(magnitude), smallest.min(magnitude.wrapping_sub(1)));
        }
        if largest == 0 {
            return;
        }
        let [top_field, bottom_field] = [largest, smallest + 1].map(|magnitude| magnitude >> (FRACTION_BITS + 1));
        let top = unit_exponent(top_field) + f64::PRECISION;
        let bottom = unit_exponent(bottom_field) + f64::PRECISION - T::PRECISION;
        let slices = (top - bottom) / SLICE_BITS + 1;
        // The extraction constant of the top slice must not overflow, which also rules out values that are not finite.
        match if bottom + slices * SLICE_BITS < f64::MAX_EXP - 1 { slices } else { 0 } {
            1 => self.add_sliced::<T, 1>(block, bottom),
            2 => self.add_sliced::<T, 2>(block, bottom),
            3 => self.add_sliced::<T, 3>(block, bottom),
            4 => self.add_sliced::<T, 4>(block, bottom),
            5 => self.add_sliced::<T, 5>(block, bottom),
            6 => self.add_sliced::<T, 6>(block, bottom),
            _ => self.add_counted(block, bottom_field == 0 || top_field == 0x7ff),
        }
    }

    /// Adds multiples of 2^`bottom` that have at most 52 × `SLICES` - 1 bits.
    #[inline(always)]
    fn add_sliced<T: Float, const SLICES: usize>(&mut self, block: &[T], bottom: i32) {
        let unit = |slice: usize| bottom + slice as i32 * SLICE_BITS;
        // Each constant is 1.5 × 2^52 units of its slice. Doubles near it are one unit apart, so adding it rounds a value
        // to whole units, and the bits of the sum count them.
        let constants: [f64; SLICES] = std::array::from_fn(|slice| {
            f64::from_bits(((unit(slice) - f64::LEAST_EXPONENT + 1) as u64) << FRACTION_BITS | 1 << (FRACTION_BITS - 1))
        });
        let mut sums = [0u64; SLICES];
        for &value in block {
            let mut rest: f64 = value.into();
            for slice in (0..SLICES).rev() {
                let shifted = rest + constants[slice];
                sums[slice] = sums[slice].wrapping_add(shifted.to_bits());
                rest -= shifted - constants[slice];
            }
        }
        for slice in 0..SLICES {
            let units = sums[slice].wrapping_sub(constants[slice].to_bits().wrapping_mul(block.len() as u64)) as i64;
            self.sum.add_scaled((units.into(), unit(slice)));
        }
    }

    /// Adds values of any range through the counters. Subnormal and non-finite values are added one by one instead: the
    /// loop counts them too, to avoid a branch, but their counters are never read.
    #[inline(never)]
    fn add_counted<T: Float>(&mut self, block: &[T], has_non_normal: bool) {
        let values = block.iter().map(|&value| -> f64 { value.into() });
        if self.len < COUNTERS_FROM {
            return self.sum.extend(values);
        }
        let counters = &mut **self.counters.get_or_insert_with(bytemuck::zeroed_box);
        let mut count = |value: T| {
            let bits = value.into().to_bits();
            let index = (bits >> FRACTION_BITS) as usize;
            let overflowed;
            (counters[index], overflowed) = counters[index].overflowing_add(bits & FRACTION_MASK | 1 << FRACTION_BITS);
            if overflowed {
                add_overflow(self.sum, index);
            }
        };
        let (groups, rest) = block.as_chunks::<8>();
        for group in groups {
            // This loop reads only the cache, and is long enough to hide the fetching of the next block.
            prefetch(group.as_ptr().wrapping_add(BLOCK));
            group.iter().copied().for_each(&mut count);
        }
        rest.iter().copied().for_each(count);
        if has_non_normal {
            self.sum.extend(values.filter(|value| !value.is_normal()));
        }
    }

    fn finish(self) {
        let counters = self.counters.iter().flat_map(|counters| counters.iter().enumerate());
        counters.filter(|counter| *counter.1 != 0).for_each(|(index, &count)| add_counter(self.sum, index, count, 0));
    }
}

#[cold]
#[inline(never)]
fn add_overflow(sum: &mut Accumulator, index: usize) {
    add_counter(sum, index, 1, 64);
}

/// Adds `count` × 2^`shift` units of the counter `index`.
#[inline]
fn add_counter(sum: &mut Accumulator, index: usize, count: u64, shift: i32) {
    if !matches!(index & 0x7ff, 0 | 0x7ff) {
        let count = i128::from(count);
        sum.add_scaled((if index > 0x7ff { -count } else { count }, unit_exponent(index as u64) + shift));
    }
}
