//! Refusing collectives that two threads make on one communicator at once.
//!
//! Such calls may pair up differently on each rank, and their headers can be equal. That cannot begin unless the calling
//! thread changes on some rank, so only a call after such a *handover* pays for the check. Its rank first sends a header
//! that agrees with nobody. All ranks are then in the call, and tell each other whether a second thread has come. If
//! none has, they make the call again.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::{Duration, Instant};

use allhands_transports::lock;

use crate::communicator::Core;
use crate::request::is_inside_task;
use crate::turn::Turn;
use crate::{Communicator, Error, Result};

/// How long a handover leaves its core to a second thread, which may be ready to call and waiting for a time slice.
const PAUSE: Duration = Duration::from_millis(10);
/// A rank earns one pause in this time, and can save up so many. A program that changes threads often loses 1%.
const PAUSE_PERIOD: Duration = Duration::from_secs(1);
const SAVED_PAUSES: u32 = 10;

thread_local! {
    /// 0 until the thread needs a number. Reading a `ThreadId` would cost two atomic operations in each call.
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if THREAD.get() == 0 {
        THREAD.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    THREAD.get()
}

/// The threads that make one communicator's collectives on this rank.
pub(crate) struct Callers {
    /// The thread that called last outside any started collective, and the one inside the current one.
    last: [AtomicU64; 2],
    /// How many started collectives have not ended.
    started: AtomicUsize,
    /// The next collective has to check. It stays set once two threads have met.
    needs_check: AtomicBool,
    have_met: AtomicBool,
    /// The first rank on which two threads have met, once all ranks know.
    culprit: OnceLock<usize>,
}

impl Callers {
    pub fn new() -> Self {
        Self {
            last: [this_thread().into(), 0.into()],
            started: 0.into(),
            needs_check: false.into(),
            have_met: false.into(),
            culprit: OnceLock::new(),
        }
    }

    #[inline]
    pub fn needs_check(&self) -> bool {
        self.needs_check.load(Ordering::Relaxed)
    }

    fn note_meeting(&self) {
        self.have_met.store(true, Ordering::SeqCst);
        self.needs_check.store(true, Ordering::SeqCst);
    }

    /// Takes the lock of the collectives, which only a second thread can find taken.
    #[inline]
    pub fn lock<'a, T>(&self, collectives: &'a Mutex<T>) -> MutexGuard<'a, T> {
        match collectives.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.note_meeting();
                lock(collectives)
            }
        }
    }

    /// A started collective counts as a call of the thread that started it, until it has ended.
    pub fn note_start(&self) {
        self.started.fetch_add(1, Ordering::Relaxed);
    }

    /// The calling thread runs a started collective, which is no handover.
    pub fn note_run(&self) {
        self.last[1].store(this_thread(), Ordering::Relaxed);
    }

    pub fn note_end(&self) {
        self.started.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Communicator {
    /// Notes that this thread calls or starts a collective.
    #[inline]
    pub(crate) fn note_caller(&self) {
        let last = &self.core.callers.last[usize::from(self.membership.is_none())];
        if last.load(Ordering::Relaxed) != THREAD.get() {
            self.note_handover();
        }
    }

    #[cold]
    fn note_handover(&self) {
        let (callers, is_inside) = (&self.core.callers, is_inside_task(self));
        if callers.last[usize::from(is_inside)].swap(this_thread(), Ordering::Relaxed) == this_thread() {
            return;
        }
        callers.needs_check.store(true, Ordering::SeqCst);
        let is_in_call = matches!(self.core.collectives.try_lock(), Err(TryLockError::WouldBlock));
        if is_in_call || (!is_inside && callers.started.load(Ordering::Relaxed) > 0) {
            callers.note_meeting();
        }
    }
}

/// When a rank will have earned the pauses that it has taken.
#[derive(Default)]
pub(crate) struct PauseBudget(Mutex<Option<Instant>>);

impl PauseBudget {
    fn take_one(&self) -> bool {
        let (mut earned_at, now) = (lock(&self.0), Instant::now());
        let later = earned_at.unwrap_or(now).max(now) + PAUSE_PERIOD;
        (later <= now + PAUSE_PERIOD * SAVED_PAUSES).then(|| *earned_at = Some(later)).is_some()
    }
}

impl Turn<'_> {
    /// Begins the check that this rank [needs](Callers::needs_check). Its header must then agree with nobody.
    #[cold]
    pub fn begin_check(&self) -> Result<()> {
        let Core { callers, job, .. } = self.core;
        self.refuse_after_meeting()?;
        callers.needs_check.store(false, Ordering::SeqCst);
        if self.core.size() > 1 && !callers.have_met.load(Ordering::SeqCst) && job.pauses.take_one() {
            std::thread::sleep(PAUSE);
        }
        Ok(())
    }

    /// Follows headers that differed. Tells whether a rank's check is the reason, and fails if two threads have met.
    #[cold]
    pub fn end_check(&mut self, has_begun: bool) -> Result<bool> {
        let (core, callers) = (self.core, &self.core.callers);
        let all = core.unnoted(|| self.share([has_begun, callers.have_met.load(Ordering::SeqCst)].map(u8::from)))?;
        if let Some(rank) = all.iter().position(|&[_, have_met]| have_met == 1) {
            callers.culprit.get_or_init(|| rank);
            callers.needs_check.store(true, Ordering::SeqCst);
        }
        self.refuse_after_meeting()?;
        Ok(all.iter().any(|&[has_begun, _]| has_begun == 1))
    }

    /// The threads' calls are out of step from then on, even those that do not overlap.
    fn refuse_after_meeting(&self) -> Result<()> {
        let Some(&rank) = self.core.callers.culprit.get() else { return Ok(()) };
        let host = self.core.placement(rank).hostname.clone();
        Err(self.core.note_error(Error::ConcurrentCalls { call: self.call, rank, host }))
    }
}
