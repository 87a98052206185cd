//! The one reduction loop, compiled for each instruction set and chosen at run time.

use std::marker::PhantomData;

use allhands_transports::prefetch;
use bytemuck::Pod;

/// The elements that are reduced at a time: a cache line of `f32`, in whatever registers hold it.
const BLOCK: usize = 16;
/// The bytes that cover the latency of another core's cache.
const PREFETCH_AHEAD: usize = 2048;

/// An element type whose reduction is carried out in `A`.
pub trait Accumulate<A>: Pod {
    fn widen<const N: usize>(elements: [Self; N]) -> [A; N];
    fn narrow<const N: usize>(results: [A; N]) -> [Self; N];
}

impl<T: Pod> Accumulate<T> for T {
    #[inline(always)]
    fn widen<const N: usize>(elements: [T; N]) -> [T; N] {
        elements
    }

    #[inline(always)]
    fn narrow<const N: usize>(results: [T; N]) -> [T; N] {
        results
    }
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
        self.run(combine, finish);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
    fn with_avx512<A: Copy>(self, combine: impl Fn(A, A) -> A, finish: impl Fn(A) -> A)
    where
        T: Accumulate<A>,
    {
        self.run(combine, finish);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c")]
    fn with_avx2<A: Copy>(self, combine: impl Fn(A, A) -> A, finish: impl Fn(A) -> A)
    where
        T: Accumulate<A>,
    {
        self.run(combine, finish);
    }

    #[inline(always)]
    fn run<A: Copy>(self, combine: impl Fn(A, A) -> A, finish: impl Fn(A) -> A)
    where
        T: Accumulate<A>,
    {
        let whole = if size_of::<T>() <= 16 { self.count / BLOCK * BLOCK } else { 0 };
        let mut at = 0;
        while size_of::<A>() == 1 && at + 4 * BLOCK <= whole {
            self.block::<A, { 4 * BLOCK }>(self.sources, at, &combine, &finish);
            at += 4 * BLOCK;
        }
        // With their number known, two sources stay in registers.
        if let &[first, second] = self.sources {
            while at < whole {
                self.block::<A, BLOCK>(&[first, second], at, &combine, &finish);
                at += BLOCK;
            }
        }
        while at < whole {
            self.block::<A, BLOCK>(self.sources, at, &combine, &finish);
            at += BLOCK;
        }
        while at < self.count {
            self.block::<A, 1>(self.sources, at, &combine, &finish);
            at += 1;
        }
    }

    /// Reduces the `N` elements from `at`, which `run` keeps within the count.
    #[inline(always)]
    fn block<A: Copy, const N: usize>(
        &self,
        sources: &[*const u8],
        at: usize,
        combine: &impl Fn(A, A) -> A,
        finish: &impl Fn(A) -> A,
    ) where
        T: Accumulate<A>,
    {
        let offset = at * size_of::<T>();
        let load = |source: *const u8| {
            // A long array is most likely followed by its next piece.
            if self.count * size_of::<T>() > 2 * PREFETCH_AHEAD {
                prefetch(source.wrapping_add(offset + PREFETCH_AHEAD));
            }
            // SAFETY: the elements are within the source, and any bits are a valid `T`.
            unsafe { source.add(offset).cast::<[T; N]>().read_unaligned() }
        };
        let mut results = T::widen(load(sources[0]));
        for &source in &sources[1..] {
            let operands = T::widen(load(source));
            for lane in 0..N {
                results[lane] = combine(results[lane], operands[lane]);
            }
        }
        for result in &mut results {
            *result = finish(*result);
        }
        // SAFETY: the elements are within the target, and all sources have been read here.
        unsafe { self.target.add(offset).cast::<[T; N]>().write_unaligned(T::narrow(results)) };
    }
}
