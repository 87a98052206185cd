//! The element types of the built-in reductions.

use std::convert::identity;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;

use super::Op;
use super::kernel::{Accumulate, Operands};

/// A type that an [`Op`] can reduce: any integer, `f16`, `bf16`, `f32`, `f64`, a `Complex` of the last two, or a
/// [`Located`] value.
pub trait Number: Pod + Sealed {}

impl<T: Pod + Sealed> Number for T {}

pub trait Sealed: Sized {
    fn supports(op: Op) -> bool;

    fn regroups(_op: Op) -> bool {
        true
    }

    /// Applies an `op` that this type supports.
    fn fold(op: Op, operands: Operands<'_, Self>);
}

/// Whether `value` is NaN, for any type.
#[inline(always)]
fn is_nan<T: PartialOrd>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}

#[inline(always)]
fn min<T: PartialOrd + Copy>(left: T, right: T) -> T {
    if (right < left) | is_nan(right) { right } else { left }
}

#[inline(always)]
fn max<T: PartialOrd + Copy>(left: T, right: T) -> T {
    if (right > left) | is_nan(right) { right } else { left }
}

/// `array::map`, but always inlined, so that it is vectorised for the kernel's instruction set.
#[inline(always)]
fn convert<T: Copy, U: Copy, const N: usize>(from: [T; N], each: impl Fn(T) -> U) -> [U; N] {
    let mut to = [each(from[0]); N];
    for lane in 1..N {
        to[lane] = each(from[lane]);
    }
    to
}

/// The accumulator of an integer average.
#[derive(Clone, Copy)]
pub struct Wide<W>(W);

macro_rules! integers {
    ($wide:ty, $add:expr; $($integer:ty)*) => {$(
        impl Accumulate<Wide<$wide>> for $integer {
            #[inline(always)]
            fn widen<const N: usize>(elements: [Self; N]) -> [Wide<$wide>; N] {
                convert(elements, |element| Wide(element as $wide))
            }

            #[inline(always)]
            fn narrow<const N: usize>(results: [Wide<$wide>; N]) -> [Self; N] {
                convert(results, |result| result.0 as Self)
            }
        }

        impl Sealed for $integer {
            fn supports(_op: Op) -> bool {
                true
            }

            fn regroups(op: Op) -> bool {
                op != Op::Average
            }

            #[inline]
            fn fold(op: Op, operands: Operands<'_, Self>) {
                let ranks = operands.divisor as $wide;
                match op {
                    Op::Sum => operands.fold(Self::wrapping_add, identity),
                    Op::Product => operands.fold(Self::wrapping_mul, identity),
                    Op::Min => operands.fold(<Self as Ord>::min, identity),
                    Op::Max => operands.fold(<Self as Ord>::max, identity),
                    Op::BitAnd => operands.fold(|a: Self, b| a & b, identity),
                    Op::BitOr => operands.fold(|a: Self, b| a | b, identity),
                    Op::BitXor => operands.fold(|a: Self, b| a ^ b, identity),
                    Op::Average => {
                        operands.fold(|a: Wide<$wide>, b| Wide($add(a.0, b.0)), |sum| Wide(sum.0 / ranks));
                    }
                }
            }
        }
    )*};
}

// Doubles divide in vectors, and give the exact quotient of 32-bit integers on up to a million ranks.
integers!(f64, std::ops::Add::add; i8 i16 i32 u8 u16 u32);
integers!(i128, i128::wrapping_add; i64 i128 isize);
integers!(u128, u128::wrapping_add; u64 u128 usize);

macro_rules! floats {
    ($($float:ty => $wide:ty),*) => {$(
        impl Sealed for $float {
            fn supports(op: Op) -> bool {
                !matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor)
            }

            fn regroups(op: Op) -> bool {
                size_of::<$float>() == size_of::<$wide>() || matches!(op, Op::Min | Op::Max)
            }

            #[inline]
            fn fold(op: Op, operands: Operands<'_, Self>) {
                let ranks = operands.divisor as $wide;
                match op {
                    Op::Sum => operands.fold(|a: $wide, b| a + b, identity),
                    Op::Product => operands.fold(|a: $wide, b| a * b, identity),
                    Op::Min => operands.fold(min::<$wide>, identity),
                    Op::Max => operands.fold(max::<$wide>, identity),
                    _ => operands.fold(|a: $wide, b| a + b, |sum| sum / ranks),
                }
            }
        }
    )*};
}

floats!(f16 => f32, bf16 => f32, f32 => f32, f64 => f64);

impl Accumulate<f32> for bf16 {
    #[inline(always)]
    fn widen<const N: usize>(elements: [Self; N]) -> [f32; N] {
        convert(elements, |element| f32::from_bits(u32::from(element.to_bits()) << 16))
    }

    #[inline(always)]
    fn narrow<const N: usize>(results: [f32; N]) -> [Self; N] {
        // Rounds to nearest, ties to even, without a branch. A NaN stays one.
        convert(results, |result| {
            let bits = result.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            Self::from_bits((if result.is_nan() { bits | 1 << 22 } else { rounded } >> 16) as u16)
        })
    }
}

/// The conversions of `half` do not inline into the kernels, which makes them many times slower than these.
impl Accumulate<f32> for f16 {
    #[inline(always)]
    fn widen<const N: usize>(elements: [Self; N]) -> [f32; N] {
        #[cfg(target_arch = "x86_64")]
        if N.is_multiple_of(8) && is_x86_feature_detected!("f16c") {
            let mut wide = [0.0; N];
            for (to, from) in wide.as_chunks_mut::<8>().0.iter_mut().zip(elements.as_chunks::<8>().0) {
                // SAFETY: the processor has the extension.
                *to = bytemuck::cast(unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*from)) });
            }
            return wide;
        }
        elements.map(Self::to_f32)
    }

    #[inline(always)]
    fn narrow<const N: usize>(results: [f32; N]) -> [Self; N] {
        #[cfg(target_arch = "x86_64")]
        if N.is_multiple_of(8) && is_x86_feature_detected!("f16c") {
            use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};
            let mut narrow = [Self::ZERO; N];
            for (to, from) in narrow.as_chunks_mut::<8>().0.iter_mut().zip(results.as_chunks::<8>().0) {
                // SAFETY: the processor has the extension.
                *to = bytemuck::cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(*from)) });
            }
            return narrow;
        }
        results.map(Self::from_f32)
    }
}

macro_rules! complexes {
    ($($real:ty)*) => {$(
        impl Sealed for Complex<$real> {
            fn supports(op: Op) -> bool {
                matches!(op, Op::Sum | Op::Product | Op::Average)
            }

            #[inline]
            fn fold(op: Op, operands: Operands<'_, Self>) {
                let ranks = operands.divisor as $real;
                match op {
                    Op::Sum => operands.fold(|a: Self, b| a + b, identity),
                    Op::Product => operands.fold(|a: Self, b| a * b, identity),
                    _ => operands.fold(|a: Self, b| a + b, |sum| sum / ranks),
                }
            }
        }
    )*};
}

complexes!(f32 f64);

/// A value and where it came from. [`Op::Min`] and [`Op::Max`] keep the location of the winning value, and of equal
/// values the lowest location.
///
/// ```
/// use allhands::{Located, Op};
///
/// allhands::spawn(3, |comm| {
///     let mut best = [Located::new([0.5, 0.9, 0.9][comm.rank()], comm.rank())];
///     comm.all_reduce_in_place(&mut best, Op::Max).unwrap();
///     assert_eq!((best[0].value(), best[0].location()), (0.9, 1));
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    location: usize,
}

impl<T: Copy> Located<T> {
    /// Pairs a value with any number, such as a rank or an index.
    pub fn new(value: T, location: usize) -> Self {
        Self { value, location }
    }

    /// The value.
    pub fn value(self) -> T {
        self.value
    }

    /// Where it came from.
    pub fn location(self) -> usize {
        self.location
    }
}

impl<T: Pod + PartialOrd> Sealed for Located<T> {
    fn supports(op: Op) -> bool {
        matches!(op, Op::Min | Op::Max)
    }

    fn fold(op: Op, operands: Operands<'_, Self>) {
        let beats = |a: T, b: T| (is_nan(a) && !is_nan(b)) || if op == Op::Min { a < b } else { a > b };
        let better = |left: Self, right: Self| {
            let is_tie = !beats(left.value, right.value) && right.location() < left.location();
            if beats(right.value, left.value) || is_tie { right } else { left }
        };
        operands.fold(better, identity);
    }
}
