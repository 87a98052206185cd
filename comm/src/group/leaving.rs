//! What becomes of unfinished calls when a communicator is dropped.
//!
//! The drop lets them go on until they stall, since the process may be about to end. They are given up only if no
//! request is left that could wait for them. A forgotten request looks like one that is still held.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use allhands_transports::lock;

/// How long a drop lets an unfinished call go without progress.
pub(crate) const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Staying,
    Lingering(Instant),
    Ending(Instant),
}

#[derive(Default)]
pub(crate) struct Leaving(Mutex<Stage>);

impl Leaving {
    pub fn has_begun(&self) -> bool {
        !matches!(*lock(&self.0), Stage::Staying)
    }

    /// The communicator is being dropped, and requests remain. This ends once a call has stalled for the grace period.
    pub fn linger(&self) {
        *lock(&self.0) = Stage::Lingering(Instant::now());
    }

    pub fn is_lingering(&self) -> bool {
        matches!(*lock(&self.0), Stage::Lingering(_))
    }

    /// The remaining requests keep the rank in the communicator.
    pub fn stay(&self) {
        *lock(&self.0) = Stage::Staying;
    }

    /// The last of the communicator and its requests is being dropped.
    pub fn end(&self) {
        *lock(&self.0) = Stage::Ending(Instant::now());
    }

    /// Tells whether a call that has `waited` so long without progress must be given up, because its rank is leaving.
    pub fn gives_up(&self, waited: Duration) -> bool {
        if waited <= GRACE {
            return false;
        }
        let mut stage = lock(&self.0);
        match *stage {
            Stage::Lingering(since) if since.elapsed() > GRACE => *stage = Stage::Staying,
            Stage::Ending(since) => return since.elapsed() > GRACE,
            _ => {}
        }
        false
    }
}
