//! Reductions.

mod average;
mod halves;
mod kernel;
mod number;

use std::cell::Cell;
use std::marker::PhantomData;

use allhands_transports::{Fold, MAX_FOLD_UNIT};
use bytemuck::Pod;

use kernel::Operands;
pub use number::{Located, Number};

use crate::agreement::{Element, Terms};
use crate::operation::named_enum;
use crate::{Buffer, BufferMut, Call, Error, Operation, Result};

named_enum! {
    /// A built-in reduction. Every rank gets the same bits, and so does every run with the same ranks and paths.
    ///
    /// Integers wrap on overflow. `f16` and `bf16` accumulate in `f32` and are rounded once.
    "reduction" Op {
        Sum = "sum",
        Product = "product",
        /// NaN wins over any number. Of zeros with different signs, the lower rank's wins. On [`Located`] values it
        /// also finds the location.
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
        const IS_CLOSURE: bool;
        fn name(&self) -> &'static str;
        fn is_defined(&self) -> bool;
        /// Whether partial results can be stored as `T` and combined in another grouping.
        fn regroups(&self) -> bool;
        /// Whether two operands may change places.
        fn commutes(&self) -> bool;
        fn fold(&self, operands: super::Operands<'_, T>);
    }
}

impl<T: Number> sealed::Reduction<T> for Op {
    const IS_CLOSURE: bool = false;

    #[inline]
    fn name(&self) -> &'static str {
        Op::name(*self)
    }

    #[inline]
    fn is_defined(&self) -> bool {
        T::supports(*self)
    }

    #[inline]
    fn regroups(&self) -> bool {
        T::regroups(*self)
    }

    #[inline]
    fn commutes(&self) -> bool {
        T::commutes(*self)
    }

    #[inline]
    fn fold(&self, operands: Operands<'_, T>) {
        T::fold(*self, operands);
    }
}

thread_local! {
    static IN_CLOSURE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a reduction closure, where a collective would wait for the one that called it.
#[inline]
pub(crate) fn is_in_closure() -> bool {
    IN_CLOSURE.get()
}

impl<T: Pod, F: Fn(T, T) -> T> sealed::Reduction<T> for F {
    const IS_CLOSURE: bool = true;

    fn name(&self) -> &'static str {
        "a closure"
    }

    fn is_defined(&self) -> bool {
        true
    }

    fn regroups(&self) -> bool {
        false
    }

    fn commutes(&self) -> bool {
        false
    }

    fn fold(&self, operands: Operands<'_, T>) {
        struct Restore(bool);
        impl Drop for Restore {
            fn drop(&mut self) {
                IN_CLOSURE.set(self.0);
            }
        }
        let _restore = Restore(IN_CLOSURE.replace(true));
        operands.fold::<T>(self, |result| result);
    }
}

/// A reduction on bytes.
#[derive(Clone, Copy)]
pub(crate) struct Reducer<'a> {
    /// Reduces all operands at once.
    pub whole: &'a dyn Fold,
    /// If it can be done in stages: the fold for all stages but the last, and that for the last.
    pub regrouped: Option<[&'a dyn Fold; 2]>,
    /// Whether the operands may be taken out of rank order.
    pub commutes: bool,
    pub is_closure: bool,
}

impl Reducer<'_> {
    /// The reducer for one stage of a reduction that can be regrouped.
    pub fn stage(self, is_last: bool) -> Self {
        match self.regrouped {
            Some([_, last]) if is_last => Self { whole: last, ..self },
            Some([early, _]) => Self { whole: early, regrouped: Some([early; 2]), ..self },
            None => self,
        }
    }
}

struct Typed<'a, T, R> {
    reduction: &'a R,
    /// What an average divides by, if not by the number of operands.
    divisor: Option<usize>,
    element: PhantomData<T>,
}

impl<T: Pod, R: Reduction<T>> Fold for Typed<'_, T, R> {
    fn unit(&self) -> usize {
        size_of::<T>()
    }

    unsafe fn apply(&self, target: *mut u8, sources: &[*const u8], bytes: usize) {
        let divisor = self.divisor.unwrap_or(sources.len());
        // SAFETY: `Fold::apply` asks of its caller just what `Operands` needs.
        self.reduction.fold(unsafe { Operands::new(target, sources, bytes / size_of::<T>(), divisor) });
    }
}

/// A reduction made ready for so many ranks.
pub(crate) struct Prepared<'a, T, R>([Typed<'a, T, R>; 3]);

impl<'a, T: Pod, R: Reduction<T>> Prepared<'a, T, R> {
    #[inline]
    pub fn new(reduction: &'a R, ranks: usize) -> Self {
        Self([None, Some(1), Some(ranks)].map(|divisor| Typed { reduction, divisor, element: PhantomData }))
    }

    #[inline]
    pub fn add_to<'t>(&self, terms: Terms<'t>) -> Terms<'t> {
        Terms { reduction: Some(self.0[0].reduction.name()), ..terms }
    }

    #[inline]
    pub fn reducer(&self) -> Result<Reducer<'_>, String> {
        let [whole, early, last] = &self.0;
        let (reduction, element) = (whole.reduction, || Element::of::<T>().name);
        if !reduction.is_defined() {
            return Err(format!("{} is not defined for {}", reduction.name(), element()));
        }
        if !(1..=MAX_FOLD_UNIT).contains(&size_of::<T>()) {
            return Err(format!(
                "{} has {} bytes, but a reduction takes 1 to {MAX_FOLD_UNIT}",
                element(),
                size_of::<T>()
            ));
        }
        let regrouped = reduction.regroups().then_some([early as &dyn Fold, last]);
        Ok(Reducer { whole, regrouped, commutes: reduction.commutes(), is_closure: R::IS_CLOSURE })
    }
}

/// Combines two buffers on this rank: `accumulator[i] = accumulator[i] ∘ operand[i]`. Both are in host memory, or
/// both on one GPU.
///
/// ```
/// let mut highest = [1, 5];
/// allhands::reduce_local(&[3, 2], &mut highest, allhands::Op::Max)?;
/// assert_eq!(highest, [3, 5]);
/// # Ok::<(), allhands::Error>(())
/// ```
#[track_caller]
pub fn reduce_local<T: Pod>(
    operand: &(impl Buffer<T> + ?Sized),
    accumulator: &mut (impl BufferMut<T> + ?Sized),
    op: impl Reduction<T>,
) -> Result<()> {
    let call = Call { operation: Operation::ReduceLocal, sequence: 0, site: std::panic::Location::caller() };
    let invalid = |detail| Error::InvalidArgument { call, rank: 0, detail };
    crate::collectives::expect_len("accumulator", accumulator.elements(), operand.elements(), 1).map_err(invalid)?;
    let prepared = Prepared::new(&op, 2);
    let fold = prepared.reducer().map_err(invalid)?.whole;
    let on_host = |operand: &[u8], accumulator: &mut [u8]| {
        let target = accumulator.as_mut_ptr();
        // SAFETY: both buffers have this length, and a shared and a mutable slice do not overlap.
        unsafe { fold.apply(target, &[target, operand.as_ptr()], operand.len()) };
    };
    let (operand, accumulator) = (operand.input(), accumulator.output());
    match operand.device.is_used() || accumulator.device.is_used() {
        #[cfg(feature = "nccl")]
        true => {
            let terms = prepared.add_to(Terms::same::<T>(0));
            crate::gpu::reduce_local(call, [operand.device, accumulator.device], &terms, on_host)
        }
        _ => {
            on_host(operand.host, accumulator.host);
            Ok(())
        }
    }
}
