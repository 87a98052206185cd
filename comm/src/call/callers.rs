//! Refusing collectives that two threads make on one communicator at once.
//!
//! When two threads *collide* so, their calls may pair up differently on each rank, and the headers can still be equal.
//! That cannot begin unless the calling thread changes on some rank, so only a call after such a *handover* pays for a
//! check. Its rank first sends a header that agrees with nobody. All ranks are then inside the call, and tell each other
//! whether a second thread has arrived. If none has, they make the call again.
//!
//! A thread that calls while another's started collective is unfinished may be following it in a definite order, or
//! racing with it. One rank cannot tell which, so such calls are [contested](unfinished), and their checks also compare
//! where in the source the ranks have made them.

mod unfinished;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use allhands_transports::{lock, try_lock};

use super::{CallGuard, Communicator};
use crate::base::this_thread;
use crate::group::Job;
use crate::{Call, Error, Operation, Result};
pub(crate) use unfinished::Ticket;
use unfinished::{Origin, Overlap, Unfinished};

/// How long a check sleeps, so that a second thread which is ready to call, and waiting for a core, can show itself.
const PAUSE: Duration = Duration::from_millis(10);
/// A rank earns one pause in this time, and can save up so many. A program that changes threads often loses 1%.
const PAUSE_PERIOD: Duration = Duration::from_secs(1);
const SAVED_PAUSES: u32 = 10;

/// The threads that make one communicator's collectives on this rank.
pub(crate) struct Callers {
    /// The thread that called last outside any started collective, and the one inside the current one.
    last: [AtomicU64; 2],
    unfinished: Mutex<Unfinished>,
    /// Whether there are any, which a blocking call must learn without a lock.
    has_unfinished: AtomicBool,
    /// The next check has to compare the calls' origins.
    is_contested: AtomicBool,
    /// The next collective has to check. It stays set once two threads have collided.
    needs_check: AtomicBool,
    have_collided: AtomicBool,
    /// The first rank on which two threads have collided, once all ranks know.
    colliding_rank: OnceLock<usize>,
}

impl Callers {
    pub fn new() -> Self {
        Self {
            last: [this_thread().into(), 0.into()],
            unfinished: Mutex::default(),
            has_unfinished: false.into(),
            is_contested: false.into(),
            needs_check: false.into(),
            have_collided: false.into(),
            colliding_rank: OnceLock::new(),
        }
    }

    #[inline]
    pub fn needs_check(&self) -> bool {
        self.needs_check.load(Ordering::Relaxed)
    }

    fn note_collision(&self) {
        self.have_collided.store(true, Ordering::SeqCst);
        self.needs_check.store(true, Ordering::SeqCst);
    }

    fn note_contest(&self) {
        self.is_contested.store(true, Ordering::SeqCst);
        self.needs_check.store(true, Ordering::SeqCst);
    }

    /// Takes the lock of the collectives, which only a second thread can find taken.
    #[inline]
    pub fn lock<'a, T>(&self, collectives: &'a Mutex<T>) -> MutexGuard<'a, T> {
        try_lock(collectives).unwrap_or_else(|| {
            self.note_collision();
            lock(collectives)
        })
    }

    /// The calling thread runs a started collective, which is no handover.
    pub fn note_run(&self) {
        self.last[1].store(this_thread(), Ordering::Relaxed);
    }

    /// The call with `ticket` is the next to run.
    pub fn note_due(&self, ticket: Ticket) {
        if lock(&self.unfinished).run(ticket) {
            self.note_contest();
        }
    }

    pub fn note_end(&self, ticket: Ticket) {
        let mut unfinished = lock(&self.unfinished);
        unfinished.remove(ticket);
        self.has_unfinished.store(!unfinished.is_empty(), Ordering::Relaxed);
    }
}

impl Communicator {
    /// Notes that this thread starts the collective `call`. One that is part of another gets no ticket.
    pub(super) fn note_start(&self, call: &Call) -> Option<Ticket> {
        self.note_caller();
        self.note_unfinished(call, false)
    }

    /// Notes that this thread calls a collective, and sees the started ones to their end.
    #[inline(always)]
    #[track_caller]
    pub(super) fn wait_for_started(&self) {
        let callers = &self.state.callers;
        self.note_caller();
        let ticket = match callers.has_unfinished.load(Ordering::Relaxed) {
            true => self.note_unfinished(&Call::new(Operation::Wait), true),
            false => None,
        };
        self.finish_started();
        if let Some(ticket) = ticket {
            callers.note_due(ticket);
            callers.note_end(ticket);
        }
    }

    fn note_unfinished(&self, call: &Call, is_blocking: bool) -> Option<Ticket> {
        if self.is_inside_task() {
            return None;
        }
        let (callers, origin) = (&self.state.callers, Origin::new(call, self.key.as_deref()));
        let mut unfinished = lock(&callers.unfinished);
        let (ticket, overlap) = unfinished.add(this_thread(), origin, is_blocking);
        callers.has_unfinished.store(true, Ordering::Relaxed);
        match overlap {
            Overlap::None => {}
            Overlap::Contest => callers.note_contest(),
            Overlap::Collision => callers.note_collision(),
        }
        Some(ticket)
    }

    #[inline]
    fn note_caller(&self) {
        let last = &self.state.callers.last[usize::from(self.membership.is_none())];
        if last.load(Ordering::Relaxed) != this_thread() {
            self.note_handover();
        }
    }

    #[cold]
    fn note_handover(&self) {
        let (callers, is_inside) = (&self.state.callers, self.is_inside_task());
        if callers.last[usize::from(is_inside)].swap(this_thread(), Ordering::Relaxed) == this_thread() {
            return;
        }
        callers.needs_check.store(true, Ordering::SeqCst);
        // A started collective may rightly hold the lock, or need it. None can be added while the list is locked.
        let unfinished = lock(&callers.unfinished);
        let must_be_free = is_inside || unfinished.is_empty();
        if must_be_free && try_lock(&self.state.workspace).is_none() {
            callers.note_collision();
        }
    }
}

/// Takes one of the pauses that the rank has earned, if there is one.
fn may_pause(job: &Job) -> bool {
    let (mut earned_at, now) = (lock(&job.pauses_earned_at), Instant::now());
    let later = earned_at.unwrap_or(now).max(now) + PAUSE_PERIOD;
    (later <= now + PAUSE_PERIOD * SAVED_PAUSES).then(|| *earned_at = Some(later)).is_some()
}

impl CallGuard<'_> {
    /// Begins the check that this rank [needs](Callers::needs_check). Its header must then agree with nobody.
    #[cold]
    pub fn begin_callers_check(&self) -> Result<()> {
        let callers = self.callers;
        self.refuse_after_collision()?;
        callers.needs_check.store(false, Ordering::SeqCst);
        if self.group.size() > 1 && !callers.have_collided.load(Ordering::SeqCst) && may_pause(&self.group.job) {
            std::thread::sleep(PAUSE);
        }
        Ok(())
    }

    /// Runs on all ranks after headers have differed. It tells whether some rank's check was the reason, in which case
    /// the call is to be made again, and fails if two threads have collided.
    #[cold]
    pub fn end_callers_check(&mut self, has_begun: bool) -> Result<bool> {
        let (group, callers) = (self.group, self.callers);
        let origin = lock(&callers.unfinished).running().unwrap_or(Origin::new(&self.call, self.key)).digest();
        let is_contested = callers.is_contested.swap(false, Ordering::SeqCst);
        let own = [has_begun.into(), callers.have_collided.load(Ordering::SeqCst).into(), is_contested.into(), origin];
        let all = group.tracer.unnoted(|| self.all_gather(own))?;
        let origins_differ = all.iter().any(|&[.., theirs]| theirs != origin);
        let has_collision = |&[_, have_collided, is_contested, _]: &[u64; 4]| {
            have_collided == 1 || (is_contested == 1 && origins_differ)
        };
        if let Some(rank) = all.iter().position(has_collision) {
            callers.colliding_rank.get_or_init(|| rank);
            callers.needs_check.store(true, Ordering::SeqCst);
        }
        self.refuse_after_collision()?;
        Ok(all.iter().any(|&[has_begun, ..]| has_begun == 1))
    }

    /// The threads' calls are out of step from then on, even those that do not overlap.
    fn refuse_after_collision(&self) -> Result<()> {
        let Some(&rank) = self.callers.colliding_rank.get() else { return Ok(()) };
        let host = self.group.placement(rank).hostname.clone();
        Err(self.group.tracer.note_error(Error::ConcurrentCalls { call: self.call, rank, host }))
    }
}
