//! A reduction with its element type erased, which is a [`Fold`] over bytes for the transports.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::DropGuard;

use allhands_transports::{Fold, MAX_FOLD_UNIT};
use bytemuck::{Pod, TransparentWrapper};

use super::kernel::Operands;
use super::{Number, Op};
use crate::base::{DataType, with_numbers};

thread_local! {
    static IN_USER_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a reduction's closure or callback, where a collective would wait for the one that
/// called it.
#[inline]
pub(crate) fn is_in_user_function() -> bool {
    IN_USER_FUNCTION.get()
}

/// A function that does `accumulator[i] = accumulator[i] ∘ operand[i]` for all elements of its two arguments.
type Callback<'a> = &'a dyn Fn(&mut [u8], &[u8]);

/// [`Fold::apply`] for an [`Op`] on one type. The last argument is what an average divides by.
type BuiltInFold = unsafe fn(Op, *mut u8, &[*const u8], usize, usize);

#[derive(Clone, Copy)]
enum Kernel<'a> {
    /// The function is absent if the operation is not defined for the type.
    BuiltIn(Op, Option<BuiltInFold>),
    Closure(&'a dyn Fold),
    Callback(Callback<'a>),
}

/// How the elements of one [`DataType`] are combined: by an [`Op`] or by a callback.
#[derive(derive_more::Debug, Clone, Copy)]
#[debug("{}", self.name())]
pub struct Reducer<'a> {
    kernel: Kernel<'a>,
    pub(crate) type_id: u64,
    element_size: usize,
    /// What an average divides by, or 0 for the number of its operands.
    divisor: usize,
    /// What the last stage of an average divides by, if it is done in stages.
    final_divisor: usize,
    /// Whether it may be done in [stages](Self::stage): first among some ranks, and then among their partial results.
    pub(crate) regroups: bool,
    /// Whether the operands may be taken out of rank order.
    pub(crate) commutes: bool,
}

impl<'a> Reducer<'a> {
    #[inline]
    fn with(kernel: Kernel<'a>, DataType { id, size, .. }: DataType) -> Self {
        Self { kernel, type_id: id, element_size: size, divisor: 0, final_divisor: 0, regroups: false, commutes: false }
    }

    /// The built-in `op` on `data_type`. If it is not defined for that type, the call that uses it fails on all ranks.
    // Being inline, it has the kernels of all types compiled only into programs that call it.
    #[inline]
    pub fn new(op: Op, data_type: DataType) -> Self {
        macro_rules! by_id {
            ($($id:literal $constant:ident $name:literal $type:ty),*) => {
                match data_type.id {
                    $($id => Self::built_in::<$type>(op),)*
                    _ => Self::with(Kernel::BuiltIn(op, None), data_type),
                }
            };
        }
        with_numbers!(by_id)
    }

    /// A reduction by `combine(accumulator, operand)`, which does `accumulator[i] = accumulator[i] ∘ operand[i]`.
    ///
    /// Both slices hold the same number of whole elements, and start at a multiple of 64 bytes. Operands come in rank
    /// order, so `∘` need not be commutative or associative. To other ranks it is the same as a closure.
    pub fn callback(data_type: DataType, combine: Callback<'a>) -> Self {
        Self::with(Kernel::Callback(combine), data_type)
    }

    #[inline]
    pub(crate) fn built_in<T: Number>(op: Op) -> Self {
        /// # Safety
        /// As for [`Fold::apply`].
        unsafe fn fold<T: Number>(op: Op, target: *mut u8, sources: &[*const u8], bytes: usize, divisor: usize) {
            // SAFETY: `Fold::apply` asks of its caller just what `Operands` needs.
            T::fold(op, unsafe { Operands::new(target, sources, bytes / size_of::<T>(), divisor) });
        }
        let kernel = Kernel::BuiltIn(op, T::supports(op).then_some(fold::<T>));
        Self { regroups: T::regroups(op), commutes: T::commutes(op), ..Self::with(kernel, DataType::of::<T>()) }
    }

    #[inline]
    pub(super) fn closure<T: Pod, F: Fn(T, T) -> T>(combine: &'a F) -> Self {
        Self::with(Kernel::Closure(Closure::<T, F>::wrap_ref(combine)), DataType::of::<T>())
    }

    /// The operation, unless it is the program's own function.
    #[inline]
    pub(crate) fn op(&self) -> Option<Op> {
        if let Kernel::BuiltIn(op, _) = self.kernel { Some(op) } else { None }
    }

    /// What ranks compare, and what messages call it.
    #[inline]
    pub(crate) fn name(&self) -> &'static str {
        self.op().map_or("a closure", Op::name)
    }

    /// [Checks](Self::check) it, and makes it ready for a call among `ranks`.
    #[inline(always)]
    pub(crate) fn prepare(self, data_type: DataType, ranks: usize) -> Result<Self, String> {
        self.check(data_type).map(|()| Self { final_divisor: ranks, ..self })
    }

    /// Checks that it can reduce buffers of `data_type`.
    #[inline(always)]
    pub(crate) fn check(&self, data_type: DataType) -> Result<(), String> {
        let DataType { name, id, size } = data_type;
        if (id, size) != (self.type_id, self.element_size) {
            Err(format!("the reduction was made for another type than {name}"))
        } else if let Kernel::BuiltIn(op, None) = self.kernel {
            Err(format!("{op} is not defined for {name}"))
        } else if !(1..=MAX_FOLD_UNIT).contains(&size) {
            Err(format!("{name} has {size} bytes, but a reduction takes 1 to {MAX_FOLD_UNIT}"))
        } else {
            Ok(())
        }
    }

    /// The reducer for one stage of a reduction that [regroups](Self::regroups). An average divides only in the last.
    pub(crate) fn stage(self, is_last: bool) -> Self {
        let divisor = if is_last { self.final_divisor } else { 1 };
        Self { divisor, final_divisor: divisor, ..self }
    }
}

impl Fold for Reducer<'_> {
    fn unit(&self) -> usize {
        self.element_size
    }

    #[inline]
    unsafe fn apply(&self, target: *mut u8, sources: &[*const u8], bytes: usize) {
        if let Kernel::BuiltIn(op, Some(fold)) = self.kernel {
            let divisor = if self.divisor == 0 { sources.len() } else { self.divisor };
            // SAFETY: the kernel asks of its caller what this method does.
            return unsafe { fold(op, target, sources, bytes, divisor) };
        }
        let _restore = DropGuard::new(IN_USER_FUNCTION.replace(true), |earlier| IN_USER_FUNCTION.set(earlier));
        // SAFETY: as above.
        unsafe {
            match self.kernel {
                Kernel::BuiltIn(..) => unreachable!("`check` refuses an operation that is not defined"),
                Kernel::Closure(closure) => closure.apply(target, sources, bytes),
                Kernel::Callback(combine) => fold_by_callback(combine, self.element_size, target, sources, bytes),
            }
        }
    }
}

#[derive(TransparentWrapper)]
#[transparent(F)]
#[repr(transparent)]
struct Closure<T, F>(F, PhantomData<T>);

impl<T: Pod, F: Fn(T, T) -> T> Fold for Closure<T, F> {
    fn unit(&self) -> usize {
        size_of::<T>()
    }

    unsafe fn apply(&self, target: *mut u8, sources: &[*const u8], bytes: usize) {
        // SAFETY: this method asks of its caller just what `Operands` needs.
        unsafe { Operands::<T>::new(target, sources, bytes / size_of::<T>(), 1) }.fold::<T>(&self.0, |result| result);
    }
}

/// Passes the sources through two blocks on the stack, since they may be unaligned, in a peer's memory, or the target.
///
/// # Safety
/// As for [`Fold::apply`], with elements of `unit` bytes.
#[inline(never)]
unsafe fn fold_by_callback(combine: Callback<'_>, unit: usize, target: *mut u8, sources: &[*const u8], bytes: usize) {
    #[repr(align(64))]
    struct Block([u8; 4 * MAX_FOLD_UNIT]);
    let [mut accumulator, mut operand] = [const { Block([0; _]) }; 2];
    let step = size_of::<Block>() / unit * unit;
    for start in (0..bytes).step_by(step) {
        let len = step.min(bytes - start);
        // SAFETY: the `len` bytes from `start` are within every source, and a block holds that many.
        let load =
            |block: &mut Block, source: *const u8| unsafe { source.add(start).copy_to(block.0.as_mut_ptr(), len) };
        load(&mut accumulator, sources[0]);
        for &source in &sources[1..] {
            load(&mut operand, source);
            combine(&mut accumulator.0[..len], &operand.0[..len]);
        }
        // SAFETY: they are within the target too, and all sources have been read there.
        unsafe { target.add(start).copy_from(accumulator.0.as_ptr(), len) };
    }
}
