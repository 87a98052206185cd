//! Exact averages of integers.

use super::kernel::{Accumulate, Operands, Vectors, convert};

/// The accumulator of an integer average.
#[derive(Clone, Copy)]
pub struct Wide<W>(W);

/// A type that holds the sums of an integer average exactly.
pub(super) trait Total: Copy {
    fn plus(self, other: Self) -> Self;
    /// Divides by `ranks` and rounds towards zero. The result is only good for `low_bits`.
    fn divider(ranks: usize) -> impl Fn(Self) -> Self;
    fn low_bits(self) -> u128;
}

/// Floats multiply in vectors, where integers do not divide. Taking half a step off the sum makes rounding to nearest
/// truncate, and adding 1.5 × 2^mantissa rounds and leaves the integer in the low bits. The quotient is exact while
/// ranks × the largest element is below 2^21 in `f32`, and 2^50 in `f64`.
macro_rules! float_totals {
    ($($float:ty)*) => {$(
        impl Total for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn divider(ranks: usize) -> impl Fn(Self) -> Self {
                let (reciprocal, half_step) = (1.0 / ranks as Self, (ranks - 1) as Self / 2.0);
                move |sum| (sum - half_step.copysign(sum)) * reciprocal + 1.5 / Self::EPSILON
            }

            #[inline(always)]
            fn low_bits(self) -> u128 {
                self.to_bits().into()
            }
        }
    )*};
}

float_totals!(f32 f64);

macro_rules! integer_totals {
    ($($integer:ty)*) => {$(
        impl Total for $integer {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn divider(ranks: usize) -> impl Fn(Self) -> Self {
                let shift = ranks.is_power_of_two().then_some(ranks.trailing_zeros() % 64);
                move |sum| match shift {
                    Some(shift) if sum.leading_zeros() > 0 => sum >> shift,
                    _ => sum / ranks as Self,
                }
            }

            #[inline(always)]
            fn low_bits(self) -> u128 {
                self as u128
            }
        }
    )*};
}

integer_totals!(i128 u128);

#[inline]
pub(super) fn average<T: Accumulate<Wide<W>>, W: Total>(operands: Operands<'_, T>) {
    let divide = W::divider(operands.divisor);
    operands.fold(|a: Wide<W>, b| Wide(a.0.plus(b.0)), |sum| Wide(divide(sum.0)));
}

macro_rules! totals {
    ($total:ty: $($integer:ty)*) => {$(
        impl Accumulate<Wide<$total>> for $integer {
            #[inline(always)]
            fn widen<const N: usize>(elements: [Self; N], _: Vectors) -> [Wide<$total>; N] {
                convert(elements, |element| Wide(element as $total))
            }

            #[inline(always)]
            fn narrow<const N: usize>(results: [Wide<$total>; N], _: Vectors) -> [Self; N] {
                convert(results, |result| result.0.low_bits() as Self)
            }
        }
    )*};
}

totals!(f32: i8 i16 u8 u16);
totals!(f64: i8 i16 i32 u8 u16 u32);
totals!(i128: i64 i128 isize);
totals!(u128: u64 u128 usize);

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries the sums on both sides of the quotients nearest to zero and to the ends of the range.
    fn divides<W: Total>(to_total: fn(i64) -> W, largest: i64, rank_counts: impl Iterator<Item = i64>) {
        for ranks in rank_counts {
            let quotients = (0..300).chain(largest - 300..largest);
            for sum in quotients.flat_map(|q| [q * ranks, (q + 1) * ranks - 1]).flat_map(|sum| [sum, -sum]) {
                let quotient = W::divider(ranks as usize)(to_total(sum)).low_bits();
                assert_eq!(quotient as i64 & largest, (sum / ranks) & largest, "{sum} / {ranks}");
            }
        }
    }

    #[test]
    fn floats_give_exact_quotients() {
        divides(|sum| sum as f32, u16::MAX.into(), 1..=32);
        divides(|sum| sum as f64, u32::MAX.into(), (1..100).chain(262_000..262_144));
    }
}
