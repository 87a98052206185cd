//! How the caller of a transport controls its waits.

use std::time::Duration;

use super::Fault;

/// How long each stage of a wait lasts: it spins, then yields the core between polls, and then sleeps.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// Polls before the core is first yielded.
    pub spins: u32,
    /// How long to poll between yields before sleeping.
    pub yield_for: Duration,
    /// The longest sleep, which bounds how late a death is noticed.
    pub max_sleep: Duration,
}

impl Backoff {
    /// For a rank with a core to itself. A wake-up costs tens of microseconds, so a millisecond hides it.
    pub const DEDICATED: Self =
        Self { spins: 1000, yield_for: Duration::from_millis(1), max_sleep: Duration::from_millis(50) };
    /// For ranks that share cores, where spinning only delays the awaited peer.
    pub const OVERSUBSCRIBED: Self = Self { spins: 0, ..Self::DEDICATED };
    /// For a helper thread, which must leave the core to the program.
    pub const BACKGROUND: Self = Self { yield_for: Duration::ZERO, ..Self::OVERSUBSCRIBED };

    /// This backoff for a network library, which moves data only while it is polled and cannot wake a sleeper.
    #[must_use]
    pub fn polling(self) -> Self {
        Self { yield_for: self.yield_for * 50, max_sleep: Duration::from_micros(200), ..self }
    }
}

/// The caller's control over a wait: how it backs off, and when it gives up.
pub trait Watch {
    /// How to wait.
    fn backoff(&self) -> Backoff;

    /// Called before each sleep with the time since the last progress. An error ends the wait.
    fn check(&self, waited: Duration) -> Result<(), Fault>;

    /// Does a piece of other work while a network moves a round's data, and tells whether there was any.
    fn overlap(&self) -> Result<bool, Fault> {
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

#[cfg(test)]
pub(crate) struct Deadline(pub Backoff);

#[cfg(test)]
impl Watch for Deadline {
    fn backoff(&self) -> Backoff {
        self.0
    }

    fn check(&self, waited: Duration) -> Result<(), Fault> {
        if waited < Duration::from_secs(60) { Ok(()) } else { Err(Fault::System("it hangs".into())) }
    }
}
