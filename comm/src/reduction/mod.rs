//! Reductions: the built-in operations, closures and callbacks, and the one form in which algorithms take them all.

mod average;
mod halves;
mod kernel;
mod number;
mod reducer;
pub(crate) mod scalar;

use bytemuck::Pod;

pub use number::Number;
pub use reducer::Reducer;
pub(crate) use reducer::is_in_user_function;

use crate::base::named_enum;

named_enum! {
    /// A built-in reduction. Every rank gets the same bits, and so does every run with the same ranks and paths.
    ///
    /// Integers wrap on overflow. `f16` and `bf16` accumulate in `f32` and are rounded once.
    "reduction" Op {
        Sum = "sum",
        Product = "product",
        /// NaN wins over any number. Of zeros with different signs, the lower rank's wins. On [`Located`](crate::Located)
        /// values it also finds the location.
        Min = "min",
        /// As for [`Min`](Self::Min).
        Max = "max",
        /// The sum divided by the number of ranks. Integers are rounded towards zero, and only sums of 128-bit ones wrap.
        Average = "average",
        /// For integers only.
        BitAnd = "bit_and",
        /// For integers only.
        BitOr = "bit_or",
        /// For integers only.
        BitXor = "bit_xor",
        /// For integers only: 1 if no operand is 0, and else 0.
        LogicalAnd = "logical_and",
        /// For integers only: 1 if any operand is not 0, and else 0.
        LogicalOr = "logical_or",
        /// For integers only: 1 if an odd number of operands are not 0, and else 0.
        LogicalXor = "logical_xor",
    }
}

/// How elements of type `T` are combined: an [`Op`], or a closure `Fn(T, T) -> T`.
///
/// A closure is applied from left to right in rank order, so it need not be commutative or associative. Its element
/// may have up to 1024 bytes. Ranks check that all use a closure, but cannot compare closures.
pub trait Reduction<T>: sealed::Reduction<T> {}

impl<T, R: sealed::Reduction<T>> Reduction<T> for R {}

mod sealed {
    pub trait Reduction<T> {
        fn reducer(&self) -> super::Reducer<'_>;
    }
}

impl<T: Number> sealed::Reduction<T> for Op {
    #[inline]
    fn reducer(&self) -> Reducer<'_> {
        Reducer::built_in::<T>(*self)
    }
}

impl<T: Pod, F: Fn(T, T) -> T> sealed::Reduction<T> for F {
    #[inline]
    fn reducer(&self) -> Reducer<'_> {
        Reducer::closure(self)
    }
}
