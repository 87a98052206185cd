//! Complex SIMD vectors, generic over precision and instruction set.
//!
//! In memory a vector is one register of real parts followed by one of imaginary parts.

use fearless_simd::prelude::*;
use num_complex::Complex64;

/// A precision of amplitudes.
pub(super) trait Real: SimdFloatElement + Copy + Send + Sync + 'static {
    /// One register of numbers.
    type Lanes<S: Simd>: SimdFloat<S, Element = Self, ByteVector = S::u8s>;

    /// Rounds to this precision.
    fn narrow(value: f64) -> Self;

    /// Adds each lane to its own sum.
    ///
    /// # Safety
    /// `sums` must be valid for reading and writing one `f64` per lane.
    unsafe fn accumulate<S: Simd>(simd: S, lanes: Self::Lanes<S>, sums: *mut f64);
}

impl Real for f64 {
    type Lanes<S: Simd> = S::f64s;

    #[inline(always)]
    fn narrow(value: f64) -> Self {
        value
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(simd: S, lanes: S::f64s, sums: *mut f64) {
        // SAFETY: the caller provides one sum per lane.
        unsafe { store(load::<S, S::f64s>(simd, sums.cast()) + lanes, sums.cast()) }
    }
}

impl Real for f32 {
    type Lanes<S: Simd> = S::f32s;

    #[inline(always)]
    fn narrow(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(simd: S, lanes: S::f32s, sums: *mut f64) {
        let (low, high) = lanes.widen();
        // SAFETY: the two halves together have as many lanes as the caller provides sums.
        unsafe {
            f64::accumulate(simd, low, sums);
            f64::accumulate(simd, high, sums.add(S::f64s::LEN));
        }
    }
}

/// # Safety
/// `from` must be aligned for the elements and valid for reading one register.
#[inline(always)]
unsafe fn load<S: Simd, V: SimdBase<S>>(simd: S, from: *const u8) -> V {
    // SAFETY: by the caller's promise; every bit pattern is a number.
    V::load_array(simd, unsafe { from.cast::<V::Array>().read() })
}

/// # Safety
/// `to` must be aligned for the elements and valid for writing one register.
#[inline(always)]
unsafe fn store<S: Simd, V: SimdBase<S>>(lanes: V, to: *mut u8) {
    // SAFETY: by the caller's promise.
    unsafe { to.cast::<V::Array>().write(lanes.to_array()) }
}

/// The register whose every lane is the `index`th number at `from`.
///
/// # Safety
/// That number must be readable.
#[inline(always)]
pub(super) unsafe fn splat<T: Real, S: Simd>(simd: S, from: *const u8, index: usize) -> T::Lanes<S> {
    // SAFETY: by the caller's promise.
    T::Lanes::<S>::splat(simd, unsafe { from.cast::<T>().add(index).read() })
}

/// The byte shuffle that takes lane `source(i)` to lane `i`. With a constant `source` it compiles to one instruction.
#[inline(always)]
pub(super) fn shuffle<T: Real, S: Simd>(simd: S, source: impl Fn(usize) -> usize) -> S::u8s {
    S::u8s::from_fn(
        simd,
        #[inline(always)]
        |byte| (source(byte / size_of::<T>()) * size_of::<T>() + byte % size_of::<T>()) as u8,
    )
}

#[derive(Clone, Copy)]
pub(super) struct Vector<T: Real, S: Simd> {
    pub re: T::Lanes<S>,
    pub im: T::Lanes<S>,
}

impl<T: Real, S: Simd> Vector<T, S> {
    pub const LANES: usize = T::Lanes::<S>::LEN;
    pub const BYTES: usize = 2 * Self::LANES * size_of::<T>();

    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        let zero = T::Lanes::<S>::splat(simd, T::narrow(0.0));
        Self { re: zero, im: zero }
    }

    #[inline(always)]
    pub fn from_fn(simd: S, entry: impl Fn(u64) -> Complex64) -> Self {
        Self {
            re: T::Lanes::<S>::from_fn(
                simd,
                #[inline(always)]
                |lane| T::narrow(entry(lane as u64).re),
            ),
            im: T::Lanes::<S>::from_fn(
                simd,
                #[inline(always)]
                |lane| T::narrow(entry(lane as u64).im),
            ),
        }
    }

    /// # Safety
    /// `from` must be aligned for `T` and valid for reading [`Self::BYTES`].
    #[inline(always)]
    pub unsafe fn load(simd: S, from: *const u8) -> Self {
        // SAFETY: by the caller's promise.
        unsafe { Self { re: load(simd, from), im: load(simd, from.add(Self::BYTES / 2)) } }
    }

    /// The vector whose every lane is the `index`th complex number at `from`.
    ///
    /// # Safety
    /// That number must be readable.
    #[inline(always)]
    pub unsafe fn splat(simd: S, from: *const u8, index: usize) -> Self {
        // SAFETY: by the caller's promise.
        unsafe { Self { re: splat::<T, S>(simd, from, 2 * index), im: splat::<T, S>(simd, from, 2 * index + 1) } }
    }

    /// # Safety
    /// `to` must be aligned for `T` and valid for writing [`Self::BYTES`].
    #[inline(always)]
    pub unsafe fn store(self, to: *mut u8) {
        // SAFETY: by the caller's promise.
        unsafe {
            store(self.re, to);
            store(self.im, to.add(Self::BYTES / 2));
        }
    }

    #[inline(always)]
    pub fn times(self, other: Self) -> Self {
        Self { re: self.re.mul_sub(other.re, self.im * other.im), im: self.re.mul_add(other.im, self.im * other.re) }
    }

    /// `self + factor · other`, for a real factor.
    #[inline(always)]
    pub fn plus_scaled(self, factor: T::Lanes<S>, other: Self) -> Self {
        Self { re: other.re.mul_add(factor, self.re), im: other.im.mul_add(factor, self.im) }
    }

    /// `self + factor · other`.
    #[inline(always)]
    pub fn plus_product(self, factor: Self, other: Self) -> Self {
        self.plus_scaled(factor.re, other).plus_scaled(factor.im, Self { re: -other.im, im: other.re })
    }

    #[inline(always)]
    pub fn shuffled(self, shuffle: S::u8s) -> Self {
        Self { re: self.re.swizzle_dyn(shuffle), im: self.im.swizzle_dyn(shuffle) }
    }

    /// Lanes of `self` and then of `other`, chosen by one shuffle.
    #[inline(always)]
    pub fn merged(self, other: Self, shuffle: S::u8s) -> Self {
        Self { re: self.re.concat_swizzle_dyn(other.re, shuffle), im: self.im.concat_swizzle_dyn(other.im, shuffle) }
    }
}
