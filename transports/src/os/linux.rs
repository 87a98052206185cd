//! Mappings, futexes and identity on Linux.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, SealFlags};

/// This host's name, for messages only.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub(crate) fn allowed_cpus() -> Vec<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    sched_getaffinity(None).map_or(Vec::new(), |set| (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// A nameless file of `len` zeros, which nobody can shrink under those who map it.
pub(crate) fn sealed_file(len: usize) -> io::Result<OwnedFd> {
    // Beyond this limit, the signal SIGXFSZ would end the process.
    if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(rustix::io::Errno::FBIG.into());
    }
    let file = rustix::fs::memfd_create(c"allhands", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Futexes without the private flag, which work between processes.
#[cfg(not(all(loom, test)))]
pub(crate) mod futex {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use rustix::thread::futex::{self, Flags};

    pub fn wait(word: &AtomicU32, expected: u32, timeout: Duration) {
        // Every error is a reason to look again: a changed word, a signal, or the timeout.
        let _woken = futex::wait(word, Flags::empty(), expected, timeout.try_into().ok().as_ref());
    }

    pub fn wake(word: &AtomicU32) {
        let _woken = futex::wake(word, Flags::empty(), i32::MAX as u32);
    }
}
