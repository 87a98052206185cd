//! The forks and the exit of this process. A child is told from its parent without a system call.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// What must run when the process exits, before it waits for the other ranks to finalise MPI.
pub(crate) static BEFORE_FINALIZE: Mutex<Vec<Box<dyn Fn() + Send>>> = Mutex::new(Vec::new());

static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between this process and the one that first called `count_forks`.
#[inline]
pub(crate) fn fork_depth() -> u32 {
    FORK_DEPTH.load(Relaxed)
}

/// Has the children that are forked from now on find a greater [`fork_depth`] than this process, and returns its own.
#[cfg(target_os = "linux")]
pub(crate) fn count_forks() -> u32 {
    extern "C" fn in_child() {
        FORK_DEPTH.fetch_add(1, Relaxed);
    }
    static REGISTERED: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler only changes an atomic, which a child may do. The call fails only without memory.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    fork_depth()
}

/// Has `handler` run when the process exits, before the handlers that were registered earlier.
pub fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    let _fails_only_without_memory = atexit(handler);
}
