//! The queue of started collectives, and the helper threads that move non-blocking calls on.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use allhands_transports::{Stopwatch, lock};

use crate::Communicator;
use crate::communicator::Core;
use crate::deadlock::threads::{Role, WORKER_NAME};

/// How long a helper leaves new work alone. A program that waits sooner does the work itself, which spares it the
/// waking of one thread by another, and back.
const HELPER_DELAY: Duration = Duration::from_micros(50);
/// While the program does all the work itself, the worker looks ever less often, since each look takes the program's
/// core for some microseconds.
const LONGEST_DELAY: Duration = Duration::from_micros(400);

thread_local! {
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
    /// The communicator whose started collective this thread is running.
    static SERVING: Cell<*const Core> = const { Cell::new(std::ptr::null()) };
}

#[inline]
pub(crate) fn is_helper_thread() -> bool {
    IS_HELPER.get()
}

/// A thread that starts when it is first needed.
#[derive(Default)]
struct Helper(OnceLock<io::Result<Thread>>);

impl Helper {
    /// Has the thread do `work` soon, and tells whether there is such a thread.
    fn wake(&self, core: &Arc<Core>, name: &str, work: fn(&Arc<Core>)) -> bool {
        let spawn = || {
            if !core.links.all().all(|link| link.allows_helper_threads()) {
                return Err(io::ErrorKind::Unsupported.into());
            }
            let core = core.clone();
            let serve = move || {
                IS_HELPER.set(true);
                while !core.background.stopped.load(Ordering::Acquire) {
                    std::thread::park();
                    std::thread::sleep(HELPER_DELAY);
                    work(&core);
                }
            };
            Ok(std::thread::Builder::new().name(name.into()).spawn(serve)?.thread().clone())
        };
        self.0.get_or_init(spawn).as_ref().map(Thread::unpark).is_ok()
    }
}

/// A collective that has been started.
pub(super) trait Task: Send + Sync {
    /// Runs it. This is called once.
    fn run(&self, comm: &Communicator);
}

/// Collectives that have been started. They run in order, each on whichever thread gets to it first.
#[derive(Default)]
pub(super) struct Queue {
    tasks: VecDeque<Arc<dyn Task>>,
    is_running: bool,
    /// The program has taken a task since the worker last looked.
    was_taken_from: bool,
    /// The worker will look again without being woken.
    is_watched: bool,
    waiters: usize,
}

/// A communicator's non-blocking calls.
#[derive(Default)]
pub(crate) struct Background {
    queue: Mutex<Queue>,
    unfinished: AtomicUsize,
    finished_one: Condvar,
    worker: Helper,
    courier: Helper,
    stopped: AtomicBool,
}

impl Background {
    /// Sees the collectives that have been started to their end, unless the caller is inside one of them.
    #[inline]
    #[track_caller]
    pub fn finish(&self, comm: &Communicator) {
        if !self.is_idle() && comm.membership.is_some() {
            self.finish_unless_serving(&comm.core);
        }
    }

    /// As [`Self::finish`], for a caller that has no handle.
    #[track_caller]
    pub fn finish_unless_serving(&self, core: &Arc<Core>) {
        if !self.is_idle() && !is_serving(core) {
            let _probe = core.probe_wait(Location::caller());
            self.run_until(core, &|_| self.is_idle());
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }

    /// Runs tasks, or waits for the thread that runs one, until `is_done`.
    pub(super) fn run_until(&self, core: &Arc<Core>, is_done: &dyn Fn(&Queue) -> bool) {
        let mut queue = lock(&self.queue);
        while !is_done(&queue) {
            let Some(task) = (!queue.is_running).then(|| queue.tasks.pop_front()).flatten() else {
                queue.waiters += 1;
                queue = Stopwatch::during(|| self.finished_one.wait(queue)).unwrap_or_else(PoisonError::into_inner);
                queue.waiters -= 1;
                continue;
            };
            (queue.is_running, queue.was_taken_from) = (true, !is_helper_thread());
            drop(queue);
            let outer = SERVING.replace(Arc::as_ptr(core));
            core.callers.note_run();
            task.run(&Communicator { core: core.clone(), membership: None, key: None });
            // The request may have been dropped, and then dropping the buffers must not end this thread.
            let _dropped = catch_unwind(AssertUnwindSafe(|| drop(task)));
            SERVING.set(outer);
            queue = lock(&self.queue);
            queue.is_running = false;
            self.unfinished.store(queue.tasks.len(), Ordering::Release);
            if queue.waiters > 0 {
                self.finished_one.notify_all();
            }
        }
    }

    /// Queues `task`. One that is started by another, or that no helper could run, runs now.
    pub(super) fn submit(&self, comm: &Communicator, task: Arc<dyn Task>) {
        if is_inside_task(comm) {
            return task.run(comm);
        }
        let mut queue = lock(&self.queue);
        queue.tasks.push_back(task);
        self.unfinished.store(queue.tasks.len() + usize::from(queue.is_running), Ordering::Relaxed);
        let was_watched = std::mem::replace(&mut queue.is_watched, true);
        drop(queue);
        if !was_watched && !self.worker.wake(&comm.core, WORKER_NAME, |core| core.background.help(core)) {
            lock(&self.queue).is_watched = false;
            self.finish(comm);
        }
    }

    /// The worker's job. It takes over when tasks are queued and none has been taken since it last looked, and ends
    /// when there are none. So a program that soon waits for each never has to wake it, or wait for it.
    fn help(&self, core: &Arc<Core>) {
        let (mut delay, mut looking_on) = (HELPER_DELAY, None);
        loop {
            let mut queue = lock(&self.queue);
            let (was_busy, is_empty) = (std::mem::take(&mut queue.was_taken_from), queue.tasks.is_empty());
            if is_empty && !was_busy {
                queue.is_watched = false;
                return;
            }
            // While another thread runs one task for long, this one's looks must not pass for the program's work.
            let is_held_up = queue.is_running && !was_busy;
            drop(queue);
            looking_on = is_held_up.then(|| looking_on.take().unwrap_or_else(|| Role::Bystander.assume()));
            if !was_busy && !is_held_up {
                self.run_until(core, &|queue| queue.is_running || queue.tasks.is_empty());
            }
            delay = if is_empty { LONGEST_DELAY.min(2 * delay) } else { HELPER_DELAY };
            std::thread::sleep(delay);
        }
    }

    /// Whether a task is queued that no other is in the way of.
    pub fn is_about_to_run(&self) -> bool {
        let queue = lock(&self.queue);
        !queue.is_running && !queue.tasks.is_empty()
    }

    /// Has the courier move the messages. If there is none, they move only while they are waited for.
    pub fn wake_courier(&self, core: &Arc<Core>) {
        self.courier.wake(core, "allhands/courier", |core| core.deliver_messages());
    }

    /// Whether messages have been started, and no thread could be had to move them.
    pub fn lacks_courier(&self) -> bool {
        self.courier.0.get().is_some_and(Result::is_err)
    }

    /// Lets the helpers end.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        [&self.worker, &self.courier].iter().filter_map(|helper| helper.0.get()).flatten().for_each(Thread::unpark);
    }
}

/// Whether a call on `comm` is part of a started collective: it is made on that one's thread, or through the handle
/// that was lent to it, which it may pass to other threads.
pub(crate) fn is_inside_task(comm: &Communicator) -> bool {
    comm.membership.is_none() || is_serving(&comm.core)
}

fn is_serving(core: &Core) -> bool {
    std::ptr::eq(SERVING.get(), core)
}
