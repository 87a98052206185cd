//! Stand-ins that let the threads transport work where Linux's calls are missing.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::io;
use std::ops::Range;

/// This host's name, for messages only.
pub fn hostname() -> String {
    "localhost".into()
}

/// Equal for processes that compete for one kernel's cores and memory.
pub fn kernel_id() -> String {
    hostname()
}

/// The bytes of memory that can still be used. This system does not say, so the allocator decides.
pub fn available_memory() -> u64 {
    u64::MAX
}

/// Describes `error`.
pub fn explain(error: &io::Error) -> String {
    error.to_string()
}

pub(crate) fn allowed_cpus() -> Vec<usize> {
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

pub(crate) fn own_domain() -> u64 {
    0
}

pub(crate) mod futex {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    pub fn wait(_word: &AtomicU32, _expected: u32, nap: Duration) {
        std::thread::sleep(nap.min(Duration::from_micros(200)));
    }

    pub fn wake(_word: &AtomicU32) {}
}

/// Memory that starts zeroed.
pub(crate) struct Mapping(*mut u8, Layout);

// SAFETY: a mapping only hands out raw pointers, and can be freed from any thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn private(len: usize) -> io::Result<Self> {
        let layout = Layout::from_size_align(len.max(1), super::PAGE).map_err(io::Error::other)?;
        // SAFETY: the layout is not empty.
        let base = unsafe { alloc_zeroed(layout) };
        if base.is_null() { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(Self(base, layout)) }
    }

    pub fn base(&self) -> *mut u8 {
        self.0
    }

    pub fn len(&self) -> usize {
        self.1.size()
    }

    pub unsafe fn populate(&self, _range: Range<usize>) {}

    pub unsafe fn release(&self, _range: Range<usize>) -> bool {
        false
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `private` allocated it with this layout.
        unsafe { dealloc(self.0, self.1) }
    }
}
