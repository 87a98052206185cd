//! The one reduction loop, compiled for each instruction set and chosen at run time.

use std::marker::PhantomData;

use allhands_transports::prefetch;
use bytemuck::Pod;

/// The bytes that cover the latency of another core's cache.
const PREFETCH_AHEAD: usize = 2048;

/// The widest x86-64 vectors that the processor is known to have. It is a constant in each copy of the loop.
#[derive(Clone, Copy)]
pub struct Vectors(usize);

impl Vectors {
    /// 512 with AVX-512, 256 with AVX2 and F16C, and else 0.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub fn bits(self) -> usize {
        self.0
    }
}

/// An element type whose reduction is carried out in `A`. Widening may shuffle the elements if narrowing undoes that.
pub trait Accumulate<A>: Pod {
    fn widen<const N: usize>(elements: [Self; N], vectors: Vectors) -> [A; N];
    fn narrow<const N: usize>(results: [A; N], vectors: Vectors) -> [Self; N];
}

impl<T: Pod> Accumulate<T> for T {
    #[inline(always)]
    fn widen<const N: usize>(elements: [T; N], _: Vectors) -> [T; N] {
        elements
    }

    #[inline(always)]
    fn narrow<const N: usize>(results: [T; N], _: Vectors) -> [T; N] {
        results
    }
}

/// `array::map`, but always inlined, so that it is vectorised for the kernel's instruction set.
#[inline(always)]
pub(super) fn convert<T: Copy, U: Copy, const N: usize>(from: [T; N], each: impl Fn(T) -> U) -> [U; N] {
    let mut to = [each(from[0]); N];
    for lane in 1..N {
        to[lane] = each(from[lane]);
    }
    to
}

/// Arrays to reduce, and where the result goes. Sources may be peers' memory, so no reference to them is made.
pub struct Operands<'a, T> {
    target: *mut u8,
    sources: &'a [*const u8],
    count: usize,
    /// What an average divides by.
    pub divisor: usize,
    element: PhantomData<T>,
}

impl<'a, T> Operands<'a, T> {
    /// # Safety
    /// There is at least one source. While this value lives, all pointers are valid for `count` elements, aligned or
    /// not, and each source either equals the target or does not overlap it.
    pub(super) unsafe fn new(target: *mut u8, sources: &'a [*const u8], count: usize, divisor: usize) -> Self {
        Self { target, sources, count, divisor, element: PhantomData }
    }

    /// Combines the sources from left to right, and applies `finish` to each result.
    #[inline]
    pub fn fold<A: Copy>(self, combine: impl Fn(A, A) -> A, finish: impl Fn(A) -> A)
    where
        T: Accumulate<A>,
    {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            if is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl")
            {
                // SAFETY: the processor has these extensions.
                return unsafe { self.with_avx512(combine, finish) };
            }
            // SAFETY: as above.
            return unsafe { self.with_avx2(combine, finish) };
        }
        self.run(Vectors(0), combine, finish);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
    fn with_avx512<A: Copy>(self, combine: impl Fn(A, A) -> A, finish: impl Fn(A) -> A)
    where
        T: Accumulate<A>,
    {
        self.run(Vectors(512), combine, finish);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c")]
    fn with_avx2<A: Copy>(self, combine: impl Fn(A, A) -> A, finish: impl Fn(A) -> A)
    where
        T: Accumulate<A>,
    {
        self.run(Vectors(256), combine, finish);
    }

    /// Takes at least a cache line at a time, where that helps.
    #[inline(always)]
    fn run<A: Copy>(self, vectors: Vectors, combine: impl Fn(A, A) -> A, finish: impl Fn(A) -> A)
    where
        T: Accumulate<A>,
    {
        let mut at = 0;
        if const { size_of::<A>() == 1 } {
            at = self.blocks::<A, 64>(at, vectors, &combine, &finish);
        } else if const { size_of::<T>() == 2 && size_of::<A>() <= 4 } {
            at = self.blocks::<A, 32>(at, vectors, &combine, &finish);
        }
        if const { size_of::<A>() <= 8 && size_of::<T>() <= 4 } {
            at = self.blocks::<A, 16>(at, vectors, &combine, &finish);
        } else if const { size_of::<A>() <= 16 && align_of::<A>() > 1 } {
            at = self.blocks::<A, 8>(at, vectors, &combine, &finish);
        }
        self.blocks::<A, 1>(at, vectors, &combine, &finish);
    }

    /// Reduces as many blocks of `N` elements as there are from `at`, and tells where they end.
    #[inline(always)]
    fn blocks<A: Copy, const N: usize>(
        &self,
        mut at: usize,
        vectors: Vectors,
        combine: &impl Fn(A, A) -> A,
        finish: &impl Fn(A) -> A,
    ) -> usize
    where
        T: Accumulate<A>,
    {
        // With their number known, two sources stay in registers.
        if let &[first, second] = self.sources {
            while at + N <= self.count {
                self.block::<A, N>(&[first, second], at, vectors, combine, finish);
                at += N;
            }
        }
        while at + N <= self.count {
            self.block::<A, N>(self.sources, at, vectors, combine, finish);
            at += N;
        }
        at
    }

    /// Reduces the `N` elements from `at`, which are within the count.
    #[inline(always)]
    fn block<A: Copy, const N: usize>(
        &self,
        sources: &[*const u8],
        at: usize,
        vectors: Vectors,
        combine: &impl Fn(A, A) -> A,
        finish: &impl Fn(A) -> A,
    ) where
        T: Accumulate<A>,
    {
        // The compiler would otherwise vectorise across blocks too, with gathers that are many times slower.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it is no instruction at all.
        unsafe {
            std::arch::asm!("", options(nomem, nostack, preserves_flags));
        }
        let offset = at * size_of::<T>();
        let load = |source: *const u8| {
            // This prefetches past the end too, since the next call usually goes on there.
            if N > 1 && self.count * size_of::<T>() >= PREFETCH_AHEAD {
                prefetch(source.wrapping_add(offset + PREFETCH_AHEAD));
            }
            // SAFETY: the elements are within the source, and any bits are a valid `T`.
            unsafe { source.add(offset).cast::<[T; N]>().read_unaligned() }
        };
        let mut results = T::widen(load(sources[0]), vectors);
        for &source in &sources[1..] {
            let operands = T::widen(load(source), vectors);
            for lane in 0..N {
                results[lane] = combine(results[lane], operands[lane]);
            }
        }
        for result in &mut results {
            *result = finish(*result);
        }
        // SAFETY: the elements are within the target, and all sources have been read here.
        unsafe { self.target.add(offset).cast::<[T; N]>().write_unaligned(T::narrow(results, vectors)) };
    }
}
