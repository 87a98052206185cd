//! The element types that have gradients.

use std::ops::{Add, Mul};

use crate::{Complex, Number, Op, bf16, f16};

/// `f16`, `bf16`, `f32`, `f64` or a `Complex` of the last two.
///
/// The gradient of a complex number holds the derivatives by its real and its imaginary part.
pub trait Scalar: Number + Add<Output = Self> + Mul<Output = Self> + Sealed {}

impl<T: Number + Add<Output = T> + Mul<Output = T> + Sealed> Scalar for T {}

pub trait Sealed: Copy {
    fn divided(self, ranks: usize) -> Self;

    fn conjugate(self) -> Self {
        self
    }

    /// Whether it takes the minimum or maximum, as `op` says, from the lower ranks' `best`.
    fn beats(self, best: Self, op: Op) -> bool;
}

macro_rules! reals {
    ($($real:ty: $narrow:expr),*) => {$(
        impl Sealed for $real {
            #[inline]
            fn divided(self, ranks: usize) -> Self {
                $narrow(f64::from(self) / ranks as f64)
            }

            #[inline]
            fn beats(self, best: Self, op: Op) -> bool {
                (self.is_nan() && !best.is_nan()) || if op == Op::Min { self < best } else { self > best }
            }
        }
    )*};
}

reals!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |wide| wide as f32, f64: f64::from);

impl<R: Sealed + std::ops::Neg<Output = R>> Sealed for Complex<R> {
    fn divided(self, ranks: usize) -> Self {
        Self::new(self.re.divided(ranks), self.im.divided(ranks))
    }

    fn conjugate(self) -> Self {
        Self::new(self.re, -self.im)
    }

    /// Complex numbers have no order, and are refused before this is asked.
    fn beats(self, _best: Self, _op: Op) -> bool {
        false
    }
}
