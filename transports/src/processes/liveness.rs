//! Telling whether a rank's own process lives, whoever else has its descriptors.
//!
//! An inbox hangs up only when the last process that holds it ends, and a rank's children and wrapper scripts hold it
//! too. So a rank also takes a POSIX record lock on its inbox's writing end, which all ranks have. No child inherits
//! such a lock, and the kernel releases it when the process ends or execs. It also does when the process closes any
//! descriptor of that socket, so a rank keeps exactly one.

use std::os::fd::OwnedFd;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Flock, FlockType, fcntl_getlk};

use super::socket;
use crate::Fault;

/// Locks `inbox` for this process. Tells whether the system allows that; a security policy may not.
pub(super) fn take(inbox: &OwnedFd) -> Result<bool, Fault> {
    match fcntl_lock(inbox, FlockOperation::NonBlockingLockExclusive) {
        outcome if outcome != Err(Errno::AGAIN) && !socket::has_hung_up(inbox) => Ok(outcome.is_ok()),
        _ => Err(Fault::System("another process of this rank has joined the job, or has ended before it did".into())),
    }
}

/// Whether no other process holds the lock on `inbox`.
pub(super) fn is_released(inbox: &OwnedFd) -> bool {
    // Only an exclusive lock is in the way of a shared one, so the launcher's does not count.
    matches!(fcntl_getlk(inbox, &Flock::from(FlockType::ReadLock)), Ok(None))
}

/// Hangs up the inbox of a rank whose first process has ended, unless another of its processes has the lock. This is
/// how ranks learn of one that ended before they had all joined.
pub(super) fn hang_up_if_unlocked(inbox: &OwnedFd) {
    // This shared lock keeps a process from taking the exclusive one between the check and the hang-up.
    if fcntl_lock(inbox, FlockOperation::NonBlockingLockShared).is_ok() {
        let _best_effort = shutdown(inbox, Shutdown::Both);
    }
}
