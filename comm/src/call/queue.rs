//! The queue of a communicator's started collectives, and the helper thread that runs them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use allhands_transports::{Stopwatch, lock};

use super::Communicator;
use super::communicator::State;
use crate::base::IS_HELPER_THREAD;
use crate::group::HelperThread;
use crate::group::deadlock::threads::{Role, WORKER_NAME};
use crate::{Call, Operation};

/// While the program runs all tasks itself, the helper looks ever less often, up to this delay, since each look takes the
/// program's core for some microseconds.
const LONGEST_DELAY: Duration = Duration::from_micros(400);

thread_local! {
    /// The communicator whose task this thread is running.
    static RUNNING_FOR: Cell<*const State> = const { Cell::new(std::ptr::null()) };
}

/// A collective that has been started.
pub(super) trait Task: Send + Sync {
    /// Runs it. This is called once.
    fn run(&self, comm: &Communicator);
}

#[derive(Default)]
pub(super) struct Tasks {
    waiting: VecDeque<Arc<dyn Task>>,
    is_running: bool,
    /// A thread of the program has taken a task since the helper last looked.
    was_taken_from: bool,
    /// The helper will look again without being woken.
    is_watched: bool,
    /// How many threads sleep until the running task has ended.
    sleepers: usize,
}

/// Collectives that have been started. They run in order, each on whichever thread gets to it first.
#[derive(Default)]
pub(super) struct Queue {
    tasks: Mutex<Tasks>,
    /// How many tasks wait or run, which a blocking call must learn without a lock.
    unfinished: AtomicUsize,
    finished_one: Condvar,
    helper: HelperThread,
}

impl Communicator {
    /// Sees the collectives that have been started to their end, unless the caller is inside one of them.
    #[inline]
    #[track_caller]
    pub(super) fn finish_started(&self) {
        if !self.state.queue.is_idle() && self.membership.is_some() {
            self.state.queue.finish_unless_running_one(&self.state);
        }
    }

    /// Whether a call on this handle is part of a started collective: it is made on that one's thread, or through the
    /// handle that was lent to it, which it may pass to other threads.
    pub(super) fn is_inside_task(&self) -> bool {
        self.membership.is_none() || RUNNING_FOR.get() == Arc::as_ptr(&self.state)
    }

    /// Queues `task`. One that is started by another, or that no helper could run, runs now.
    pub(super) fn submit(&self, task: Arc<dyn Task>) {
        if self.is_inside_task() {
            return task.run(self);
        }
        let queue = &self.state.queue;
        let mut tasks = lock(&queue.tasks);
        tasks.waiting.push_back(task);
        queue.unfinished.store(tasks.waiting.len() + usize::from(tasks.is_running), Ordering::Relaxed);
        let was_watched = std::mem::replace(&mut tasks.is_watched, true);
        drop(tasks);
        if !was_watched && !queue.helper.wake(self.group(), WORKER_NAME, &self.state, |state| state.queue.help(state)) {
            lock(&queue.tasks).is_watched = false;
            self.finish_started();
        }
    }
}

impl Queue {
    /// As [`Communicator::finish_started`], for a caller that has no handle.
    #[track_caller]
    pub fn finish_unless_running_one(&self, state: &Arc<State>) {
        if !self.is_idle() && RUNNING_FOR.get() != Arc::as_ptr(state) {
            let _probe = state.group.tracer.probe_wait();
            self.run_until(state, &|_| self.is_idle());
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }

    /// Runs tasks, or waits for the thread that runs one, until `is_done`.
    #[track_caller]
    pub fn run_until(&self, state: &Arc<State>, is_done: &dyn Fn(&Tasks) -> bool) {
        let mut tasks = lock(&self.tasks);
        while !is_done(&tasks) {
            let Some(task) = (!tasks.is_running).then(|| tasks.waiting.pop_front()).flatten() else {
                let settings = &state.group.job.settings;
                let period = settings.wait_hook.as_ref().map_or(Duration::MAX, |hook| hook.period);
                tasks.sleepers += 1;
                let woken = Stopwatch::during(|| self.finished_one.wait_timeout(tasks, period));
                woken.unwrap_or_else(PoisonError::into_inner).0.sleepers -= 1;
                // Failing the group ends the wait of the thread that runs the task.
                if let Err(fault) = settings.poll_wait_hook() {
                    state.group.fail(Call::new(Operation::Wait), fault);
                }
                tasks = lock(&self.tasks);
                continue;
            };
            (tasks.is_running, tasks.was_taken_from) = (true, !IS_HELPER_THREAD.get());
            drop(tasks);
            let outer = RUNNING_FOR.replace(Arc::as_ptr(state));
            state.callers.note_run();
            task.run(&Communicator { state: state.clone(), membership: None, key: None });
            // The request may have been dropped, and then a panic in the drop of its buffers must not end this thread.
            let _dropped = catch_unwind(AssertUnwindSafe(|| drop(task)));
            RUNNING_FOR.set(outer);
            tasks = lock(&self.tasks);
            tasks.is_running = false;
            self.unfinished.store(tasks.waiting.len(), Ordering::Release);
            if tasks.sleepers > 0 {
                self.finished_one.notify_all();
            }
        }
    }

    /// The helper's job. It takes over when tasks are queued and none has been taken since it last looked, and ends
    /// when there are none. So a program that soon waits for each never has to wake it, or wait for it.
    fn help(&self, state: &Arc<State>) {
        let (mut delay, mut as_bystander) = (HelperThread::DELAY, None);
        loop {
            let mut tasks = lock(&self.tasks);
            let (was_busy, is_empty) = (std::mem::take(&mut tasks.was_taken_from), tasks.waiting.is_empty());
            if is_empty && !was_busy {
                tasks.is_watched = false;
                return;
            }
            // While another thread is long in one task, this thread's waking must not hide a deadlock of that one.
            let is_held_up = tasks.is_running && !was_busy;
            drop(tasks);
            as_bystander = is_held_up.then(|| as_bystander.take().unwrap_or_else(|| Role::Bystander.assume()));
            if !was_busy && !is_held_up {
                self.run_until(state, &|tasks| tasks.is_running || tasks.waiting.is_empty());
            }
            delay = if is_empty { LONGEST_DELAY.min(2 * delay) } else { HelperThread::DELAY };
            std::thread::sleep(delay);
        }
    }

    /// Whether a task is queued that no other is in the way of.
    pub fn is_about_to_run(&self) -> bool {
        let tasks = lock(&self.tasks);
        !tasks.is_running && !tasks.waiting.is_empty()
    }

    /// Lets the helper thread end.
    pub fn stop(&self) {
        self.helper.stop();
    }
}
