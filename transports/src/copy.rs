//! The copy loops.

/// Copies `len` bytes, past the caches if asked.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub(crate) unsafe fn copy(source: *const u8, target: *mut u8, len: usize, bypass_cache: bool) {
    #[cfg(target_arch = "x86_64")]
    if bypass_cache && len >= 256 && is_x86_feature_detected!("avx2") {
        // SAFETY: AVX2 is present, and the caller vouches for the pointers.
        return unsafe { stream(source, target, len) };
    }
    let _ = bypass_cache;
    // SAFETY: the caller vouches for the pointers.
    unsafe { std::ptr::copy_nonoverlapping(source, target, len) }
}

/// Copies at least a cache line with non-temporal stores, which spare memory the reading of the target.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream(source: *const u8, target: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    let head = target.align_offset(64);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: all offsets are below `len`, and the streamed ones are aligned. The fence orders the streamed stores
    // before any later access.
    unsafe {
        std::ptr::copy_nonoverlapping(source, target, head);
        for at in (head..tail).step_by(32) {
            _mm256_stream_si256(target.add(at).cast(), _mm256_loadu_si256(source.add(at).cast()));
        }
        std::ptr::copy_nonoverlapping(source.add(tail), target.add(tail), len - tail);
        _mm_sfence();
    }
}
