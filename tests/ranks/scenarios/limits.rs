//! Ranks that run into a limit of the system.

use allhands::{Communicator, Error};

use crate::job::say;

const PAGE: usize = 4096;

/// The kernel's limit on a process's mappings.
pub fn max_mappings() -> usize {
    std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap()
}

/// Runs `work` with as many mappings as the kernel allows.
fn without_mappings<R>(work: impl FnOnce() -> R) -> R {
    let (len, flags) = (2 * PAGE * max_mappings(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: it maps, cuts up and unmaps a range that nothing else uses.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        let is_refused = |at| libc::mprotect(start.byte_add(at), PAGE, libc::PROT_READ) != 0;
        assert!(start != libc::MAP_FAILED && (0..len).step_by(2 * PAGE).any(is_refused));
        let outcome = work();
        libc::munmap(start, len);
        outcome
    }
}

/// Runs `work` with the soft limit that `ulimit` calls `option` at almost nothing.
fn under_limit<R>(option: &str, work: impl FnOnce() -> R) -> R {
    let resource = match option {
        "-n" => libc::RLIMIT_NOFILE,
        "-f" => libc::RLIMIT_FSIZE,
        _ => libc::RLIMIT_AS,
    };
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the calls use only the structs that they are given.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &mut old), 0);
        assert_eq!(libc::setrlimit(resource, &libc::rlimit { rlim_cur: 3, ..old }), 0);
        let outcome = work();
        libc::setrlimit(resource, &old);
        outcome
    }
}

/// One rank runs into a limit in `alloc`, and all are told its name. `argument` is `rank,name`.
pub fn are_named(comm: Communicator, argument: &str) {
    let (limited, name) = argument.split_once(',').unwrap();
    let alloc = || comm.alloc::<u8>(1000);
    let outcome = match name.strip_prefix("ulimit ") {
        _ if comm.rank().to_string() != limited => alloc(),
        Some(option) => under_limit(option, alloc),
        None => without_mappings(alloc),
    };
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::System { .. }) && error.to_string().contains(name), "{error}");
    say(error);
}
