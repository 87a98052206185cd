//! The data types that have gradients, which both the grid and the adjoints add up.

use std::borrow::Cow;
use std::fmt::Debug;
use std::ops::{Add, Mul};

use half::{bf16, f16};
use num_complex::Complex;

use super::{Number, Op};

/// `f16`, `bf16`, `f32`, `f64` or a `Complex` of the last two.
///
/// Gradients of `f16` and `bf16` are worked out in `f32` and rounded once, as their reductions are. The gradient of a
/// complex number holds the derivatives by its real and its imaginary part.
pub trait Scalar: Number + Add<Output = Self> + Mul<Output = Self> + Sealed {}

impl<T: Number + Add<Output = T> + Mul<Output = T> + Sealed> Scalar for T {}

/// The arithmetic of adjoints. Programs cannot name it, and so cannot add a [`Scalar`].
pub trait Sealed: Copy + PartialEq + Debug {
    /// What its arithmetic is done in: `f32` for the half floats, and else the type itself.
    type Wide: Scalar;

    const IS_HALF: bool = size_of::<Self>() < size_of::<Self::Wide>();
    /// The gradient of a loss with respect to itself.
    const UNIT_SEED: Self;

    fn to_wide(self) -> Self::Wide;

    fn from_wide(wide: Self::Wide) -> Self;

    fn divided_by(self, ranks: usize) -> Self;

    fn conjugate(self) -> Self {
        self
    }

    /// Whether it replaces `best`, the minimum or maximum of the lower ranks, in the reduction `op`.
    fn replaces(self, best: Self, op: Op) -> bool;
}

/// `values` in the type of their arithmetic. Only half floats are copied.
pub(crate) fn widened<T: Scalar>(values: &[T]) -> Cow<'_, [T::Wide]> {
    if T::IS_HALF { values.iter().map(|value| value.to_wide()).collect() } else { bytemuck::cast_slice(values).into() }
}

macro_rules! reals {
    ($($real:ty => $wide:ty: $narrow:expr, $one:expr;)*) => {$(
        impl Sealed for $real {
            type Wide = $wide;

            const UNIT_SEED: Self = $one;

            #[inline]
            fn to_wide(self) -> $wide {
                self.into()
            }

            #[inline]
            fn from_wide(wide: $wide) -> Self {
                $narrow(wide)
            }

            #[inline]
            fn divided_by(self, ranks: usize) -> Self {
                Self::from_wide(self.to_wide() / ranks as $wide)
            }

            #[inline]
            fn replaces(self, best: Self, op: Op) -> bool {
                (self.is_nan() && !best.is_nan()) || if op == Op::Min { self < best } else { self > best }
            }
        }
    )*};
}

reals! {
    f16 => f32: f16::from_f32, f16::ONE;
    bf16 => f32: bf16::from_f32, bf16::ONE;
    f32 => f32: f32::from, 1.0;
    f64 => f64: f64::from, 1.0;
}

macro_rules! complexes {
    ($($real:ty)*) => {$(
        impl Sealed for Complex<$real> {
            type Wide = Self;

            const UNIT_SEED: Self = Self::new(1.0, 0.0);

            #[inline]
            fn to_wide(self) -> Self {
                self
            }

            #[inline]
            fn from_wide(wide: Self) -> Self {
                wide
            }

            #[inline]
            fn divided_by(self, ranks: usize) -> Self {
                self / ranks as $real
            }

            #[inline]
            fn conjugate(self) -> Self {
                self.conj()
            }

            /// Complex numbers have no order, so their `Min` and `Max` are refused before this is called.
            fn replaces(self, _best: Self, _op: Op) -> bool {
                false
            }
        }
    )*};
}

complexes!(f32 f64);
