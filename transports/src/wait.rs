//! Waiting for peers: spin, then yield the core, then sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::Fault;
use crate::protocol::Bell;

/// How long each stage of a wait lasts.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// Polls before the core is first yielded.
    pub spins: u32,
    /// How long to poll between yields before sleeping.
    pub yield_for: Duration,
    /// The longest sleep, which bounds how late a death is noticed.
    pub nap: Duration,
}

impl Pace {
    /// For a rank with a core to itself. A wake-up costs tens of microseconds, so a millisecond hides it.
    pub const ALONE: Self = Self { spins: 1000, yield_for: Duration::from_millis(1), nap: Duration::from_millis(50) };
    /// For ranks that share cores, where spinning only delays the awaited peer.
    pub const CROWDED: Self = Self { spins: 0, ..Self::ALONE };
    /// For a helper thread, which must leave the core to the program.
    pub const BACKGROUND: Self = Self { yield_for: Duration::ZERO, ..Self::CROWDED };

    /// This pace for a wait on a network library, which moves data only while it is polled and rings no bell.
    #[must_use]
    pub fn polling(self) -> Self {
        Self { yield_for: self.yield_for * 50, nap: Duration::from_micros(200), ..self }
    }
}

/// The caller's say in a wait.
pub trait Watch {
    /// How to wait.
    fn pace(&self) -> Pace;

    /// Called before each sleep with the time since the last progress. An error ends the wait.
    fn check(&self, waited: Duration) -> Result<(), Fault>;

    /// Does a piece of other work while a network moves a round's data, and tells whether there was any.
    fn meanwhile(&self) -> Result<bool, Fault> {
        Ok(false)
    }
}

/// What one poll achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The wait is over.
    Done,
    /// Something moved, so the wait starts afresh.
    Moved,
    /// Nothing.
    Idle,
}

/// A yield that takes longer than this gave the core to a task that keeps it for a whole time slice.
const SLOW_YIELD: Duration = Duration::from_micros(700);
/// How many waits sleep at once after a slow yield: the scheduler favours a woken thread over one that yielded.
const WAITS_WITHOUT_YIELD: u32 = 16;

thread_local! {
    static SKIP_YIELDS: Cell<u32> = const { Cell::new(0) };
}

/// Polls until done. `check` looks for a reason to stop, given the time since the last progress.
#[inline(always)]
pub(crate) fn wait(
    bell: &Bell,
    watch: &dyn Watch,
    mut poll: impl FnMut() -> Result<Progress, Fault>,
    mut check: impl FnMut(Duration) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let pace = watch.pace();
    let mut spins = 0;
    loop {
        // Each outcome is looked at where it lies: moving a result that might hold a fault stalls the core.
        match poll() {
            Ok(Progress::Done) => return Ok(()),
            Ok(Progress::Moved) => spins = 0,
            Ok(Progress::Idle) if spins < pace.spins => {
                spins += 1;
                std::hint::spin_loop();
            }
            Ok(Progress::Idle) => {
                let check = &mut |waited| check(waited).and_then(|()| watch.check(waited));
                if linger(bell, pace, &mut poll, check)? == Progress::Done {
                    return Ok(());
                }
                spins = 0;
            }
            Err(fault) => return Err(fault),
        }
    }
}

/// Yields and then sleeps until a poll achieves something.
#[cold]
fn linger(
    bell: &Bell,
    pace: Pace,
    poll: &mut dyn FnMut() -> Result<Progress, Fault>,
    check: &mut dyn FnMut(Duration) -> Result<(), Fault>,
) -> Result<Progress, Fault> {
    let start = Instant::now();
    let mut waited = Duration::ZERO;
    let mut yielding = SKIP_YIELDS.replace(SKIP_YIELDS.get().saturating_sub(1)) == 0;
    while yielding && waited < pace.yield_for {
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
        let armed = bell.arm();
        // Checking first and polling second means that a peer which did its part and then left is no fault.
        let verdict = check(start.elapsed());
        match poll()? {
            Progress::Idle => verdict?,
            progress => return Ok(progress),
        }
        bell.sleep(armed, pace.nap);
        match poll()? {
            Progress::Idle => {}
            progress => return Ok(progress),
        }
    }
}
