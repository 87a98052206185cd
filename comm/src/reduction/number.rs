//! The element types of the built-in reductions.

use std::convert::identity;

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;

use super::Op;
use super::average::average;
use super::kernel::Operands;
use crate::Located;

/// A type that an [`Op`] can reduce: any integer, `f16`, `bf16`, `f32`, `f64`, a `Complex` of the last two, or a
/// [`Located`] value.
pub trait Number: Pod + Sealed {}

impl<T: Pod + Sealed> Number for T {}

pub trait Sealed: Sized {
    fn supports(op: Op) -> bool;

    /// Whether partial results fit the element type, so that ranks can be reduced in groups. Rounding may then differ.
    fn regroups(_op: Op) -> bool {
        true
    }

    /// A minimum or maximum keeps the first of equal values, and those can differ, as +0 and −0 do.
    fn commutes(op: Op) -> bool {
        !matches!(op, Op::Min | Op::Max)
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

/// An average is summed in the type `$few` on up to 32 ranks, and in `$many` on more.
macro_rules! integers {
    ($few:ty, $many:ty; $($integer:ty)*) => {$(
        impl Sealed for $integer {
            fn supports(_op: Op) -> bool {
                true
            }

            fn regroups(op: Op) -> bool {
                op != Op::Average
            }

            fn commutes(_op: Op) -> bool {
                true
            }

            #[inline]
            fn fold(op: Op, operands: Operands<'_, Self>) {
                let truth = |result: Self| Self::from(result != 0);
                match op {
                    Op::Sum => operands.fold(Self::wrapping_add, identity),
                    Op::Product => operands.fold(Self::wrapping_mul, identity),
                    Op::Min => operands.fold(<Self as Ord>::min, identity),
                    Op::Max => operands.fold(<Self as Ord>::max, identity),
                    Op::BitAnd => operands.fold(|a: Self, b| a & b, identity),
                    Op::BitOr => operands.fold(|a: Self, b| a | b, identity),
                    Op::BitXor => operands.fold(|a: Self, b| a ^ b, identity),
                    Op::LogicalAnd => operands.fold(|a: Self, b| Self::from((a != 0) & (b != 0)), truth),
                    Op::LogicalOr => operands.fold(|a: Self, b| a | b, truth),
                    Op::LogicalXor => operands.fold(|a: Self, b| Self::from((a != 0) ^ (b != 0)), truth),
                    Op::Average if operands.divisor <= 32 => average::<Self, $few>(operands),
                    Op::Average => average::<Self, $many>(operands),
                }
            }
        }
    )*};
}

integers!(f32, f64; i8 i16 u8 u16);
integers!(f64, f64; i32 u32);
integers!(i128, i128; i64 i128 isize);
integers!(u128, u128; u64 u128 usize);

macro_rules! floats {
    ($($float:ty => $wide:ty),*) => {$(
        impl Sealed for $float {
            fn supports(op: Op) -> bool {
                matches!(op, Op::Sum | Op::Product | Op::Min | Op::Max | Op::Average)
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

impl<T: Pod + PartialOrd> Sealed for Located<T> {
    fn supports(op: Op) -> bool {
        matches!(op, Op::Min | Op::Max)
    }

    fn fold(op: Op, operands: Operands<'_, Self>) {
        if op == Op::Min {
            operands.fold(better(|a: T, b| a < b), identity);
        } else {
            operands.fold(better(|a: T, b| a > b), identity);
        }
    }
}

/// Picks the value that `beats` the other. NaN beats any number.
#[inline(always)]
fn better<T: Copy + PartialOrd>(beats: impl Fn(T, T) -> bool) -> impl Fn(Located<T>, Located<T>) -> Located<T> {
    move |left, right| {
        let (ours, theirs) = (left.value(), right.value());
        let (right_wins, is_lower) = (beats(theirs, ours), right.location() < left.location());
        let take_right = match is_nan(ours) || is_nan(theirs) {
            false => right_wins | (!beats(ours, theirs) & is_lower),
            true => is_nan(theirs) && (!is_nan(ours) || is_lower),
        };
        std::hint::select_unpredictable(take_right, right, left)
    }
}
