//! What becomes of unfinished calls when a communicator is dropped.
//!
//! The drop lets them go on until they stall, since the process may be about to end. They are given up only if no
//! request is left that could wait for them. A forgotten request looks like one that is still held.

use std::time::{Duration, Instant};

/// How long a drop lets an unfinished call go without progress.
pub(crate) const GRACE: Duration = Duration::from_millis(500);

/// How far a rank is on its way out of a communicator, and since when.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Leaving {
    #[default]
    No,
    /// The communicator is being dropped, and requests remain. Once a call stalls, they keep the rank in it.
    Lingering(Instant),
    /// The last of the communicator and its requests is being dropped.
    Ending(Instant),
}

impl Leaving {
    /// Tells whether a call that has `waited` so long without progress must be given up, because its rank is leaving.
    pub fn gives_up(&mut self, waited: Duration) -> bool {
        let is_overdue = |since: Instant| waited.min(since.elapsed()) > GRACE;
        if matches!(*self, Self::Lingering(since) if is_overdue(since)) {
            *self = Self::No;
        }
        matches!(*self, Self::Ending(since) if is_overdue(since))
    }
}
