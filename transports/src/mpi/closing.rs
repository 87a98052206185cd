//! The end of sessions.
//!
//! MPI asks that every message is received before it is finalised, and may have as few as 2,048 communicators. But
//! freeing one is collective, and a rank that drops its last group cannot wait for those that drop theirs later. So
//! sessions are kept here until their ranks are together again: to open another, or to finalise MPI.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::library::Ownership;
use super::session::Session;
use crate::{Fault, lock};

/// In the order of their opening, which is the same on all ranks.
static SESSIONS: Mutex<Vec<Arc<Session>>> = Mutex::new(Vec::new());

/// Keeps the session that `open` gives, and frees the earlier ones of the same ranks that none of them uses any more.
pub(super) fn keep(open: impl FnOnce() -> Result<Session, Fault>) -> Result<Arc<Session>, Fault> {
    static HOOKED: OnceLock<Result<(), Fault>> = OnceLock::new();
    let mut sessions = lock(&SESSIONS);
    let new = Arc::new(open()?);
    if new.ownership != Ownership::Own {
        HOOKED.get_or_init(|| new.library()?.at_finalize(close_all)).clone()?;
    }
    let unused = take_unused(&mut sessions, &new)?;
    sessions.push(new.clone());
    close(&unused)?;
    for comm in unused.iter().flat_map(|session| [session.comm, session.bulk]) {
        // SAFETY: nothing else has the session, and it is dropped here.
        unsafe { new.library()?.free_comm(comm) }?;
    }
    Ok(new)
}

/// Closes all sessions, just before MPI is finalised. Like that, it waits for the other ranks.
pub(super) fn close_all() {
    let _finalising_goes_on = close(&std::mem::take(&mut *lock(&SESSIONS)));
}

/// It is collective among the ranks of `new`.
fn take_unused(sessions: &mut Vec<Arc<Session>>, new: &Session) -> Result<Vec<Arc<Session>>, Fault> {
    let (mut indices, mut are_unused) = (Vec::new(), Vec::new());
    for (index, session) in sessions.iter_mut().enumerate() {
        if new.library()?.have_same_ranks(session.comm, new.comm)? {
            // What a failed call left unreceived could match on a communicator that gets the freed one's id.
            let unused = Arc::get_mut(session).filter(|session| !session.is_tainted());
            // The thread that opened it may be another.
            are_unused.push(unused.map(|session| session.ownership = new.ownership).is_some());
            indices.push(index);
        }
    }
    let agreed = new.library()?.all_agree(new.comm, &are_unused)?;
    let unused = indices.into_iter().zip(agreed).rev().filter(|&(_, is_unused)| is_unused);
    Ok(unused.map(|(index, _)| sessions.remove(index)).collect())
}

/// Waits until the other ranks close `sessions` too, and receives all that they have sent in them.
fn close(sessions: &[Arc<Session>]) -> Result<(), Fault> {
    let mut slept = Duration::ZERO;
    while !sessions.iter().try_fold(true, |all, session| session.close().map(|is_closed| all && is_closed))? {
        back_off(&mut slept);
    }
    let mut healthy = sessions.iter().filter(|session| !session.is_tainted());
    healthy.try_for_each(|session| session.library()?.discard(session.comm, None))
}

/// Sleeps between two looks at the other ranks, the longer the more it has `slept`.
pub(super) fn back_off(slept: &mut Duration) {
    let back_off = (*slept / 10).clamp(Duration::from_micros(50), Duration::from_millis(20));
    std::thread::sleep(back_off);
    *slept += back_off;
}
