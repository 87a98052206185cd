//! A test double of the CUDA driver, NVRTC and NCCL. `tests/rigs/emulated-gpu.sh` puts it in their place.
//!
//! It is no GPU, and says nothing about speed. It follows the libraries' documentation, and gives no more than that
//! promises. What they refuse, it refuses with the same code; what they leave undefined aborts the process.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `GPU_DOUBLE_DEVICES` | How many GPUs there are; default 1 |
//! | `GPU_DOUBLE_MEMORY` | The bytes that a process can allocate on each; default 4 GiB |
//! | `GPU_DOUBLE_ORDER` | The order of blocks, warps and lanes: `forward`, `reverse`, or the seed of a shuffle; default 0 |
//! | `GPU_DOUBLE_LAG` | The microseconds after which work starts although nobody waits for it; default 5000 |
//! | `GPU_DOUBLE_LATE_COPIES` | If set, copies to and from pageable memory are as asynchronous as those of pinned memory |
//! | `GPU_DOUBLE_NO_IPC` | If set, memory of other processes cannot be opened |
//! | `GPU_DOUBLE_DRIVER_VERSION` | What the driver says that it is; default 13000 |
//! | `GPU_DOUBLE_NVRTC_VERSION` | NVRTC's, in the same form. A copy named `libnvrtc.so.12` is always a 12 |
//! | `GPU_DOUBLE_NCCL_VERSION` | What NCCL says that it is; default 22809 |
//! | `GPU_DOUBLE_NCCL_FAULT` | `error,N` or `stall,N`: the `N`th group of NCCL's rank 0 never ends, and says so or not. `freeze,N`: as a stall, while a free waits for it. `wrong,N`: it ends with garbage. `exit,N`: that rank exits as it begins the group, or for 0 as it joins. The set-up makes two groups |
//! | `GPU_DOUBLE_NCCL_TRACE` | If set, each group waits for a thread of its own as NCCL's do, and prints how often it was polled |
//! | `GPU_DOUBLE_DIRECTORY` | Where compiled kernels and NCCL's messages are kept |
//!
//! The exported functions have the contracts of the functions that they stand for. Trailing parameters that the
//! double ignores may be left out, as the C calling convention allows.

#![allow(non_snake_case, reason = "the functions have the libraries' names")]

mod block;
mod compiler;
mod device;
mod kernel;
mod memory;
mod nccl;
mod stream;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Mutex, MutexGuard};

/// A result code of any of the three libraries. 0 is success.
type Code = u32;

fn code(body: impl FnOnce() -> Result<(), Code>) -> Code {
    body().err().unwrap_or(0)
}

/// Ends the process over something that the real library leaves undefined.
fn violation(what: impl std::fmt::Display) -> ! {
    eprintln!("gpu double: {what}");
    std::process::abort()
}

fn setting<T: FromStr>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| violation(format!("{name}={text}"))))
}

fn directory() -> PathBuf {
    setting("GPU_DOUBLE_DIRECTORY", std::env::temp_dir())
}

/// Each host has GPUs of its own.
fn hostname() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic in the double aborts")
}
