//! What the calls take as buffers: host memory and, with the feature `nccl`, device memory.

use std::borrow::Cow;
use std::cell::{Ref, RefMut};
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::{Arc, MutexGuard, RwLockReadGuard, RwLockWriteGuard};

use allhands_transports::Buffers;
#[cfg(feature = "nccl")]
use allhands_transports::gpu::View;
use bytemuck::Pod;

use crate::Shared;
use crate::turn::{bytes, bytes_mut};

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
    fn elements(&self) -> usize;
    fn input(&self) -> Lent<'_, &[u8]>;
}

pub trait Writable<T> {
    fn output(&mut self) -> Lent<'_, &mut [u8]>;
}

/// A buffer's bytes. On the host a device buffer has none.
#[derive(Default)]
pub struct Lent<'a, H> {
    pub(crate) host: H,
    pub(crate) device: OnDevice<'a>,
}

/// A buffer's device memory, if that is where it is.
#[derive(Default)]
pub(crate) struct OnDevice<'a> {
    #[cfg(feature = "nccl")]
    pub view: Option<View<'a>>,
    memory: PhantomData<&'a ()>,
}

impl OnDevice<'_> {
    /// Whether the buffer is device memory. It is a constant wherever the buffer's type is known.
    #[inline(always)]
    pub fn is_used(&self) -> bool {
        #[cfg(feature = "nccl")]
        return self.view.is_some();
        #[cfg(not(feature = "nccl"))]
        false
    }
}

/// The device memory of a call's source and target. An in-place buffer is the target.
pub(crate) type Place<'a> = [OnDevice<'a>; 2];

/// The buffers of a call that reads `send` and writes `recv`.
#[inline(always)]
pub(crate) fn lend<'a>(send: Lent<'a, &'a [u8]>, recv: Lent<'a, &'a mut [u8]>) -> (Buffers<'a>, Place<'a>) {
    (Buffers::Apart(send.host, recv.host), [send.device, recv.device])
}

/// The buffers of a call that works in place.
#[inline(always)]
pub(crate) fn lend_one<'a>(data: Lent<'a, &'a mut [u8]>) -> (Buffers<'a>, Place<'a>) {
    (Buffers::InPlace(data.host), [OnDevice::default(), data.device])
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
            fn elements(&self) -> usize {
                <$target>::elements(self)
            }

            #[inline(always)]
            fn input(&self) -> Lent<'_, &[u8]> {
                <$target>::input(self)
            }
        }
    };
    (@write [$($generics:tt)*] $type:ty => $target:ty) => {};
    (@write writable [$($generics:tt)*] $type:ty => $target:ty) => {
        impl<T: Pod, $($generics)*> BufferMut<T> for $type where $target: BufferMut<T> {}

        impl<T: Pod, $($generics)*> Writable<T> for $type where $target: BufferMut<T> {
            #[inline(always)]
            fn output(&mut self) -> Lent<'_, &mut [u8]> {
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
    fn elements(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn input(&self) -> Lent<'_, &[u8]> {
        Lent { host: bytes(self), device: OnDevice::default() }
    }
}

impl<T: Pod> Writable<T> for [T] {
    #[inline(always)]
    fn output(&mut self) -> Lent<'_, &mut [u8]> {
        Lent { host: bytes_mut(self), device: OnDevice::default() }
    }
}

#[cfg(feature = "nccl")]
mod device {
    use super::*;
    use crate::cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

    fn lent<H: Default>(view: Option<View<'_>>) -> Lent<'_, H> {
        Lent { host: H::default(), device: OnDevice { view, memory: PhantomData } }
    }

    macro_rules! buffers {
        ($($type:ty),*; $($writable:ty),*) => {
            $(impl<T: Pod> Buffer<T> for $type {}

            impl<T: Pod> Readable<T> for $type {
                fn elements(&self) -> usize {
                    self.len()
                }

                fn input(&self) -> Lent<'_, &[u8]> {
                    // SAFETY: these are all its bytes, and they are plain data.
                    lent(unsafe { self.transmute(self.len() * size_of::<T>()) }.map(View::Input))
                }
            })*

            $(impl<T: Pod> BufferMut<T> for $writable {}

            impl<T: Pod> Writable<T> for $writable {
                fn output(&mut self) -> Lent<'_, &mut [u8]> {
                    // SAFETY: as for an input.
                    lent(unsafe { self.transmute_mut(self.len() * size_of::<T>()) }.map(View::Output))
                }
            })*
        };
    }

    buffers!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; CudaSlice<T>, CudaViewMut<'_, T>);
}
