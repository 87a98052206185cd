//! What the calls take as buffers: host memory and, with the feature `nccl`, device memory.

use std::borrow::Cow;
use std::cell::{Ref, RefMut};
use std::rc::Rc;
use std::sync::{Arc, MutexGuard, RwLockReadGuard, RwLockWriteGuard};

use bytemuck::Pod;

use crate::Shared;
use crate::raw::{Input, Output};

/// Elements of type `T` that a call reads.
///
/// These are buffers: a slice, an array, a `Vec` and a [`Shared`] buffer; a reference, box, counted pointer or guard
/// that holds a buffer; and, with the feature `nccl`, cudarc's `CudaSlice`, `CudaView` and `CudaViewMut`. Anything else
/// that derefs to a slice is passed as `&data[..]`.
#[diagnostic::on_unimplemented(note = "if it derefs to a slice, pass `&data[..]`")]
pub trait Buffer<T>: Readable<T> {}

/// A [`Buffer`] that a call may write.
#[diagnostic::on_unimplemented(note = "if it derefs to a slice, pass `&mut data[..]`")]
pub trait BufferMut<T>: Buffer<T> + Writable<T> {}

pub trait Readable<T> {
    fn input(&self) -> Input<'_>;
}

pub trait Writable<T> {
    fn output(&mut self) -> Output<'_>;
}

/// Implements the traits for types that deref or index to `$target`, which has them.
macro_rules! through {
    ($([$($generics:tt)*] $type:ty => $target:ty $(, $write:ident)?;)*) => {$(
        through!(@read [$($generics)*] $type => $target);
        through!(@write $($write)? [$($generics)*] $type => $target);
    )*};
    (@read [$($generics:tt)*] $type:ty => $target:ty) => {
        impl<T: Pod, $($generics)*> Buffer<T> for $type where $target: Buffer<T> {}

        impl<T: Pod, $($generics)*> Readable<T> for $type where $target: Buffer<T> {
            #[inline(always)]
            fn input(&self) -> Input<'_> {
                <$target>::input(self)
            }
        }
    };
    (@write [$($generics:tt)*] $type:ty => $target:ty) => {};
    (@write writable [$($generics:tt)*] $type:ty => $target:ty) => {
        impl<T: Pod, $($generics)*> BufferMut<T> for $type where $target: BufferMut<T> {}

        impl<T: Pod, $($generics)*> Writable<T> for $type where $target: BufferMut<T> {
            #[inline(always)]
            fn output(&mut self) -> Output<'_> {
                <$target>::output(self)
            }
        }
    };
}

through! {
    [const N: usize] [T; N] => [T], writable;
    [] Vec<T> => [T], writable;
    [] Shared<T> => [T], writable;
    [] Cow<'_, [T]> => [T];
    [B: ?Sized] &B => B;
    [B: ?Sized] &mut B => B, writable;
    [B: ?Sized] Box<B> => B, writable;
    [B: ?Sized] Rc<B> => B;
    [B: ?Sized] Arc<B> => B;
    [B: ?Sized] Ref<'_, B> => B;
    [B: ?Sized] RefMut<'_, B> => B, writable;
    [B: ?Sized] MutexGuard<'_, B> => B, writable;
    [B: ?Sized] RwLockReadGuard<'_, B> => B;
    [B: ?Sized] RwLockWriteGuard<'_, B> => B, writable;
}

impl<T: Pod> Buffer<T> for [T] {}
impl<T: Pod> BufferMut<T> for [T] {}

impl<T: Pod> Readable<T> for [T] {
    #[inline(always)]
    fn input(&self) -> Input<'_> {
        Input::of(self)
    }
}

impl<T: Pod> Writable<T> for [T] {
    #[inline(always)]
    fn output(&mut self) -> Output<'_> {
        Output::of(self)
    }
}
