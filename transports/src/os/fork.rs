//! Telling a process from its forked children, without a system call.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static DEPTH: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between this process and the one that first called `count`.
#[inline]
pub(crate) fn depth() -> u32 {
    DEPTH.load(Relaxed)
}

/// Has the children that are forked from now on find a greater [`depth`] than this process, and returns its own.
#[cfg(target_os = "linux")]
pub(crate) fn count() -> u32 {
    extern "C" fn in_child() {
        DEPTH.fetch_add(1, Relaxed);
    }
    static REGISTERED: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler only changes an atomic, which a child may do. The call fails only without memory.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    depth()
}
