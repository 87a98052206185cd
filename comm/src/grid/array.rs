//! The kinds of local array.

use crate::Shared;

/// A local array that can be read: a slice, array, `Vec`, boxed slice or [`Shared`] buffer in row-major order or,
/// with the feature `ndarray`, any of that crate's arrays and views, whatever its strides; or a reference to one.
pub trait Array<T>: Read<T> {}

/// An [`Array`] that can be written.
pub trait ArrayMut<T>: Array<T> + Write<T> {}

impl<T, A: Read<T> + ?Sized> Array<T> for A {}
impl<T, A: Write<T> + ?Sized> ArrayMut<T> for A {}

/// An array's memory, valid for as long as the array is borrowed.
pub struct View<'a, T> {
    pub(super) origin: *mut T,
    pub(super) len: usize,
    /// The shape and the strides, unless it is a slice.
    pub(super) layout: Option<(&'a [usize], &'a [isize])>,
}

/// What an [`Array`] does. It cannot be named outside this crate, and so not be implemented there.
pub trait Read<T> {
    fn cells(&self) -> View<'_, T>;
}

pub trait Write<T>: Read<T> {
    /// A view that may be written, in which no two cells share an address.
    fn cells_mut(&mut self) -> View<'_, T>;
}

macro_rules! slices {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Read<T> for $type {
            #[inline]
            fn cells(&self) -> View<'_, T> {
                View { origin: self[..].as_ptr().cast_mut(), len: self.len(), layout: None }
            }
        }

        impl<$($generics)*> Write<T> for $type {
            #[inline]
            fn cells_mut(&mut self) -> View<'_, T> {
                View { len: self.len(), origin: self[..].as_mut_ptr(), layout: None }
            }
        }
    )*};
}

slices!([T] [T], [T, const N: usize] [T; N], [T] Vec<T>, [T] Box<[T]>, [T] Shared<T>);

impl<T, A: Read<T> + ?Sized> Read<T> for &A {
    #[inline]
    fn cells(&self) -> View<'_, T> {
        A::cells(self)
    }
}

impl<T, A: Read<T> + ?Sized> Read<T> for &mut A {
    #[inline]
    fn cells(&self) -> View<'_, T> {
        A::cells(self)
    }
}

impl<T, A: Write<T> + ?Sized> Write<T> for &mut A {
    #[inline]
    fn cells_mut(&mut self) -> View<'_, T> {
        A::cells_mut(self)
    }
}

#[cfg(feature = "ndarray")]
mod strided {
    use ndarray::{ArrayBase, ArrayRef, Data, DataMut, Dimension};

    use super::{Read, View, Write};

    impl<T, D: Dimension> Read<T> for ArrayRef<T, D> {
        fn cells(&self) -> View<'_, T> {
            View { origin: self.as_ptr().cast_mut(), len: self.len(), layout: Some((self.shape(), self.strides())) }
        }
    }

    impl<T, D: Dimension> Write<T> for ArrayRef<T, D> {
        fn cells_mut(&mut self) -> View<'_, T> {
            View { origin: self.as_mut_ptr(), ..Read::cells(self) }
        }
    }

    impl<T, S: Data<Elem = T>, D: Dimension> Read<T> for ArrayBase<S, D> {
        fn cells(&self) -> View<'_, T> {
            Read::cells(&**self)
        }
    }

    impl<T, S: DataMut<Elem = T>, D: Dimension> Write<T> for ArrayBase<S, D> {
        fn cells_mut(&mut self) -> View<'_, T> {
            Write::cells_mut(&mut **self)
        }
    }
}
