//! Waiting for peers: spin, then yield the core, then sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::protocol::EventCount;
use crate::{Backoff, Fault, Progress, Watch};

/// A yield that takes longer than this gave the core to a task that keeps it for a whole time slice.
const SLOW_YIELD: Duration = Duration::from_micros(700);
/// How many waits sleep at once after a slow yield: the scheduler favours a woken thread over one that yielded.
const WAITS_WITHOUT_YIELD: u32 = 16;

thread_local! {
    static SKIP_YIELDS: Cell<u32> = const { Cell::new(0) };
    /// How long this thread has waited, while it has a [`Stopwatch`].
    static WAITED: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Adds up the time in which the calling thread waits. Without one, waits do not read the clock for that.
pub struct Stopwatch {
    /// The reading of the enclosing stopwatch, if any, when this one was started.
    outer: Option<Duration>,
    thread: std::marker::PhantomData<*const ()>,
}

impl Stopwatch {
    /// Starts at zero.
    pub fn start() -> Self {
        let outer = WAITED.get();
        WAITED.set(outer.or(Some(Duration::ZERO)));
        Self { outer, thread: std::marker::PhantomData }
    }

    /// The waiting time since the start.
    pub fn elapsed(&self) -> Duration {
        WAITED.get().unwrap_or_default().saturating_sub(self.outer.unwrap_or_default())
    }

    /// Runs `block`, which waits in some other way than by polling.
    pub fn during<R>(block: impl FnOnce() -> R) -> R {
        let Some(before) = WAITED.get() else { return block() };
        let (start, outcome) = (Instant::now(), block());
        WAITED.set(Some(before + start.elapsed()));
        outcome
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        WAITED.set(self.outer.and(WAITED.get()));
    }
}

/// Waits for a network, which cannot wake a sleeping thread, by calling `poll` until it is done.
///
/// Before each sleep, the `watch` and `check` can end the wait with a fault, unless the next poll makes progress.
pub fn poll_until_done(
    watch: &dyn Watch,
    poll: impl FnMut() -> Result<Progress, Fault>,
    mut check: impl FnMut() -> Result<(), Fault>,
) -> Result<(), Fault> {
    wait(&EventCount::default(), watch, poll, |_| check())
}

/// Polls until done. `check` looks for a reason to stop, given the time since the last progress.
#[inline(always)]
pub(crate) fn wait(
    wakeup: &EventCount,
    watch: &dyn Watch,
    mut poll: impl FnMut() -> Result<Progress, Fault>,
    mut check: impl FnMut(Duration) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let backoff = watch.backoff();
    let mut spins = 0;
    loop {
        // Matching on the call directly avoids moving a `Result` with room for a fault, which stalls the core.
        match poll() {
            Ok(Progress::Done) => return Ok(()),
            Ok(Progress::Moved) => spins = 0,
            Ok(Progress::Idle) if spins < backoff.spins && WAITED.get().is_none() => {
                spins += 1;
                std::hint::spin_loop();
            }
            Ok(Progress::Idle) => {
                // The watch's fault wins, since a peer may have left only because of the deadlock that it reports.
                let check = &mut |waited| {
                    let of_peers = check(waited);
                    watch.check(waited).and(of_peers)
                };
                if wait_slowly(wakeup, backoff, &mut poll, check)? == Progress::Done {
                    return Ok(());
                }
                spins = 0;
            }
            Err(fault) => return Err(fault),
        }
    }
}

type Poll<'a> = &'a mut dyn FnMut() -> Result<Progress, Fault>;
type Check<'a> = &'a mut dyn FnMut(Duration) -> Result<(), Fault>;

/// Waits until a poll achieves something. Under a [`Stopwatch`], the spinning is done here too, so that it is timed.
#[cold]
fn wait_slowly(wakeup: &EventCount, backoff: Backoff, poll: Poll, check: Check) -> Result<Progress, Fault> {
    if WAITED.get().is_none() {
        return yield_then_sleep(wakeup, backoff, poll, check);
    }
    // The poll that achieves something is work, and no part of the wait.
    let mut since = Instant::now();
    let mut timed_poll = || {
        let idle = std::mem::replace(&mut since, Instant::now());
        WAITED.set(WAITED.get().map(|waited| waited + (since - idle)));
        poll()
    };
    for _ in 0..backoff.spins {
        match timed_poll()? {
            Progress::Idle => std::hint::spin_loop(),
            progress => return Ok(progress),
        }
    }
    yield_then_sleep(wakeup, backoff, &mut timed_poll, check)
}

/// Yields and then sleeps until a poll achieves something.
fn yield_then_sleep(wakeup: &EventCount, backoff: Backoff, poll: Poll, check: Check) -> Result<Progress, Fault> {
    let start = Instant::now();
    let mut waited = Duration::ZERO;
    let mut yielding = SKIP_YIELDS.replace(SKIP_YIELDS.get().saturating_sub(1)) == 0;
    while yielding && waited < backoff.yield_for {
        std::thread::yield_now();
        let before = std::mem::replace(&mut waited, start.elapsed());
        if waited - before > SLOW_YIELD {
            SKIP_YIELDS.set(WAITS_WITHOUT_YIELD);
            yielding = false;
        }
        match poll()? {
            Progress::Idle => {}
            progress => return Ok(progress),
        }
    }
    loop {
        let epoch = wakeup.prepare_wait();
        // Checking first and polling second means that a peer which did its part and then left is no fault.
        let verdict = check(start.elapsed());
        match poll()? {
            Progress::Idle => verdict?,
            progress => return Ok(progress),
        }
        wakeup.wait(epoch, backoff.max_sleep);
        match poll()? {
            Progress::Idle => {}
            progress => return Ok(progress),
        }
    }
}
