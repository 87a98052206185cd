//! What becomes of unfinished calls when a communicator is dropped.
//!
//! The drop lets them go on until they stall, since the process may be about to end. They are given up only if no
//! request is left that could wait for them. A forgotten request looks like one that is still held.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use allhands_transports::lock;

use crate::Communicator;
use crate::communicator::Core;
use crate::request::is_inside_task;

/// How long a drop lets an unfinished call go without progress.
const GRACE: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Staying,
    /// The communicator is being dropped, and requests remain.
    Lingering(Instant),
    /// The last of the communicator and its requests is being dropped.
    Ending(Instant),
}

#[derive(Default)]
pub(crate) struct Leaving(Mutex<Stage>);

impl Leaving {
    pub fn has_begun(&self) -> bool {
        !matches!(*lock(&self.0), Stage::Staying)
    }

    /// Hears that a call has `waited` so long without progress, and tells whether it must be given up.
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

impl Communicator {
    /// Waits while sends and started collectives make progress. The helper runs the latter, since a thread that has
    /// entered a collective cannot leave it unfinished.
    pub(crate) fn linger(&self) {
        let (core, mut moved_at) = (&*self.core, Instant::now());
        *lock(&core.leaving.0) = Stage::Lingering(moved_at);
        let is_task_moving = || !core.background.is_idle() && matches!(*lock(&core.leaving.0), Stage::Lingering(_));
        loop {
            let (has_moved, has_sends) = core.poll_sends();
            if has_moved {
                moved_at = Instant::now();
            }
            if !((has_sends && moved_at.elapsed() < GRACE) || (is_task_moving() && !is_inside_task(self))) {
                break;
            }
            if !has_moved {
                std::thread::sleep(NAP);
            }
        }
        *lock(&core.leaving.0) = Stage::Staying;
    }
}

impl Core {
    /// Sees sends and started collectives to their end, or gives them up.
    pub(crate) fn finish_calls(self: &std::sync::Arc<Self>) {
        *lock(&self.leaving.0) = Stage::Ending(Instant::now());
        self.background.finish_unless_serving(self);
        self.finish_sends();
    }
}
