//! The copy loops.

/// Copies `len` bytes, past the caches if asked.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub unsafe fn copy(source: *const u8, target: *mut u8, len: usize, bypass_cache: bool) {
    // SAFETY: the caller vouches for the pointers, and the fence follows.
    unsafe { copy_unfenced(source, target, len, bypass_cache) };
    fence(bypass_cache);
}

/// Orders the stores of earlier copies that went past the caches, if any did, before all later accesses.
#[inline]
pub(crate) fn fence(bypass_cache: bool) {
    #[cfg(target_arch = "x86_64")]
    if bypass_cache {
        // SAFETY: every x86-64 processor has it, and it only orders accesses.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
    let _ = bypass_cache;
}

/// As [`copy`], for many short pieces: a fence after each would stall them.
///
/// # Safety
/// As for [`copy`]. Nothing uses the target until [`fence`] has been called.
#[inline]
pub(crate) unsafe fn copy_unfenced(source: *const u8, target: *mut u8, len: usize, bypass_cache: bool) {
    #[cfg(target_arch = "x86_64")]
    if bypass_cache && len >= 256 && is_x86_feature_detected!("avx2") {
        // SAFETY: AVX2 is present, and the caller vouches for the pointers.
        return unsafe { stream(source, target, len) };
    }
    // A string copy writes whole lines without first fetching them from the core that last read them. Zen 3 is slow
    // at it when the target is just past the source within a page.
    #[cfg(target_arch = "x86_64")]
    if len >= 2048
        && is_x86_feature_detected!("ermsb")
        && !(1..32).contains(&(target.addr().wrapping_sub(source.addr()) % 4096))
    {
        // SAFETY: the caller vouches for the pointers, and the direction flag is clear.
        return unsafe {
            std::arch::asm!("rep movsb", inout("rsi") source => _, inout("rdi") target => _, inout("rcx") len => _, options(nostack, preserves_flags));
        };
    }
    let _ = bypass_cache;
    // SAFETY: the caller vouches for the pointers.
    unsafe { std::ptr::copy_nonoverlapping(source, target, len) }
}

/// Starts fetching the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that the program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Copies at least a cache line with non-temporal stores, which spare memory the reading of the target.
///
/// # Safety
/// The CPU has AVX2, `len` is at least 64, and the two ranges are valid and apart.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream(source: *const u8, target: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};
    let head = target.align_offset(64);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: all offsets are below `len`, and the streamed ones are aligned.
    unsafe {
        std::ptr::copy_nonoverlapping(source, target, head);
        for at in (head..tail).step_by(32) {
            _mm256_stream_si256(target.add(at).cast(), _mm256_loadu_si256(source.add(at).cast()));
        }
        std::ptr::copy_nonoverlapping(source.add(tail), target.add(tail), len - tail);
    }
}
