//! The threads that move a communicator's non-blocking calls on while the program computes.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use super::Group;
use crate::base::IS_HELPER_THREAD;

/// A thread that starts when it is first needed, and sleeps until it is woken.
#[derive(Default)]
pub(crate) struct HelperThread {
    thread: OnceLock<io::Result<Thread>>,
    is_stopped: Arc<AtomicBool>,
}

impl HelperThread {
    /// How long it leaves new work alone. A program that waits sooner does the work itself, which spares it the waking
    /// of one thread by another, and back.
    pub const DELAY: Duration = Duration::from_micros(50);

    /// Has the thread do `work` on `state` soon, and tells whether there is such a thread. The arguments of the first
    /// call serve for all.
    pub fn wake<S: Send + Sync + 'static>(&self, group: &Group, name: &str, state: &Arc<S>, work: fn(&Arc<S>)) -> bool {
        let spawn = || {
            if !group.links.allow_helper_threads() {
                return Err(io::ErrorKind::Unsupported.into());
            }
            let (state, is_stopped) = (state.clone(), self.is_stopped.clone());
            let serve = move || {
                IS_HELPER_THREAD.set(true);
                while !is_stopped.load(Ordering::Acquire) {
                    std::thread::park();
                    std::thread::sleep(Self::DELAY);
                    work(&state);
                }
            };
            Ok(std::thread::Builder::new().name(name.into()).spawn(serve)?.thread().clone())
        };
        self.thread.get_or_init(spawn).as_ref().map(Thread::unpark).is_ok()
    }

    /// Whether it was needed, and could not be started.
    pub fn is_missing(&self) -> bool {
        self.thread.get().is_some_and(Result::is_err)
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Release);
        self.thread.get().into_iter().flatten().for_each(Thread::unpark);
    }
}
