//! Non-blocking calls, and the helper threads that move them on.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::Duration;
use std::{fmt, io};

use allhands_transports::{Departure, Fault, Stopwatch, lock};

use crate::communicator::{Core, Membership};
use crate::messages::InFlight;
use crate::{Call, Communicator, Error, Operation, Result};

type Site = &'static Location<'static>;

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
    /// Where that collective was started.
    static STARTED_AT: Cell<Option<Site>> = const { Cell::new(None) };
}

#[inline]
pub(crate) fn is_helper_thread() -> bool {
    IS_HELPER.get()
}

/// Where the program made the current call.
#[inline]
#[track_caller]
pub(crate) fn call_site() -> Site {
    STARTED_AT.get().unwrap_or(Location::caller())
}

/// A thread that starts when it is first needed.
#[derive(Default)]
struct Helper(OnceLock<io::Result<Thread>>);

impl Helper {
    /// Has the thread do `work` soon, and tells whether there is such a thread.
    fn wake(&self, core: &Arc<Core>, work: fn(&Arc<Core>)) -> bool {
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
            Ok(std::thread::Builder::new().name("allhands-helper".into()).spawn(serve)?.thread().clone())
        };
        self.0.get_or_init(spawn).as_ref().map(Thread::unpark).is_ok()
    }
}

/// A collective that has been started.
trait Task: Send + Sync {
    /// Runs it. This is called once.
    fn run(&self, comm: &Communicator);
}

/// A task as its request sees it.
trait Pending<B>: Task {
    fn has_ended(&self) -> bool;
    /// Takes the outcome of a task that has ended.
    fn take(&self) -> Option<Outcome<B>>;
}

enum Stage<B, F> {
    Queued(B, F),
    Ended(Outcome<B>),
}

struct Started<B, F> {
    stage: Mutex<Option<Stage<B, F>>>,
    has_ended: AtomicBool,
    /// Where its calls are reported as made, if not where they are.
    site: Option<Site>,
    call: Call,
}

impl<B: Send, F: FnOnce(&Communicator, &mut B) -> Result<()> + Send> Task for Started<B, F> {
    fn run(&self, comm: &Communicator) {
        let mut stage = lock(&self.stage);
        let Some(Stage::Queued(mut buffers, calls)) = stage.take() else { return };
        let outer = STARTED_AT.replace(self.site);
        let result = catch_unwind(AssertUnwindSafe(|| calls(comm, &mut buffers)));
        STARTED_AT.set(outer);
        if result.is_err() {
            let rank = comm.core.topology.job_ranks[comm.rank()];
            comm.core.fail(self.call, Fault::Gone { rank, how: Departure::Panicked });
        }
        *stage = Some(Stage::Ended((buffers, result)));
        self.has_ended.store(true, Ordering::Release);
    }
}

impl<B: Send, F: FnOnce(&Communicator, &mut B) -> Result<()> + Send> Pending<B> for Started<B, F> {
    fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    fn take(&self) -> Option<Outcome<B>> {
        if let Some(Stage::Ended(outcome)) = lock(&self.stage).take() { Some(outcome) } else { None }
    }
}

/// Collectives that have been started. They run in order, each on whichever thread gets to it first.
#[derive(Default)]
struct Queue {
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
        let core = &comm.core;
        let is_idle = || self.unfinished.load(Ordering::Acquire) == 0;
        if !is_idle() && !is_inside_task(comm) {
            let _probe = core.probe_wait(Location::caller());
            self.run_until(core, &|_| is_idle());
        }
    }

    /// Runs tasks, or waits for the thread that runs one, until `is_done`.
    fn run_until(&self, core: &Arc<Core>, is_done: &dyn Fn(&Queue) -> bool) {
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
            task.run(&Communicator { core: core.clone(), membership: None });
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
    fn submit(&self, comm: &Communicator, task: Arc<dyn Task>) {
        if is_inside_task(comm) {
            return task.run(comm);
        }
        let mut queue = lock(&self.queue);
        queue.tasks.push_back(task);
        self.unfinished.store(queue.tasks.len() + usize::from(queue.is_running), Ordering::Relaxed);
        let was_watched = std::mem::replace(&mut queue.is_watched, true);
        drop(queue);
        if !was_watched && !self.worker.wake(&comm.core, |core| core.background.help(core)) {
            lock(&self.queue).is_watched = false;
            self.finish(comm);
        }
    }

    /// The worker's job. It takes over when tasks are queued and none has been taken since it last looked, and ends
    /// when there are none. So a program that soon waits for each never has to wake it, or wait for it.
    fn help(&self, core: &Arc<Core>) {
        let mut delay = HELPER_DELAY;
        loop {
            let mut queue = lock(&self.queue);
            let (was_busy, is_empty) = (std::mem::take(&mut queue.was_taken_from), queue.tasks.is_empty());
            if is_empty && !was_busy {
                queue.is_watched = false;
                return;
            }
            drop(queue);
            if !was_busy {
                self.run_until(core, &|queue| queue.is_running || queue.tasks.is_empty());
            }
            delay = if is_empty { LONGEST_DELAY.min(2 * delay) } else { HELPER_DELAY };
            std::thread::sleep(delay);
        }
    }

    /// Has the courier move the messages. If there is none, they move only while they are waited for.
    pub fn wake_courier(&self, core: &Arc<Core>) {
        self.courier.wake(core, |core| core.deliver_messages());
    }

    /// Lets the helpers end.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        [&self.worker, &self.courier].iter().filter_map(|helper| helper.0.get()).flatten().for_each(Thread::unpark);
    }
}

/// Whether a call on `comm` is part of a started collective: it is made on that one's thread, or through the handle
/// that was lent to it, which it may pass to other threads.
fn is_inside_task(comm: &Communicator) -> bool {
    comm.membership.is_none() || std::ptr::eq(SERVING.get(), Arc::as_ptr(&comm.core))
}

type Outcome<B> = (B, std::thread::Result<Result<()>>);

enum State<B: Send + 'static> {
    Collective(Arc<Core>, Arc<dyn Pending<B>>),
    Messages(InFlight<B>),
}

/// A call that runs on a helper thread while the program computes.
///
/// It owns its buffers, such as `Vec`s, `Box`es or [`Shared`](crate::Shared) buffers, and [`wait`](Self::wait) gives
/// them back. If the request is dropped or forgotten, the call goes on for as long as the communicator lives.
///
/// Collectives run in the order in which they were started or called, and the two forms match each other.
///
/// ```
/// allhands::spawn(2, |comm| {
///     let request = comm.start_all_reduce_in_place(vec![1.0f32; 1000], allhands::Op::Sum);
///     // … compute …
///     assert_eq!(request.wait().unwrap()[0], 2.0);
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[must_use = "only `wait` tells whether the call succeeded"]
pub struct Request<B: Send + 'static> {
    state: State<B>,
    _membership: Option<Arc<Membership>>,
}

/// The error of a non-blocking call, with its buffers.
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffers that the call was given.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B: Send + 'static> Request<B> {
    pub(crate) fn of_messages(comm: &Communicator, messages: InFlight<B>) -> Self {
        Self { state: State::Messages(messages), _membership: comm.membership.clone() }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&mut self) -> bool {
        match &self.state {
            State::Collective(_, task) => task.has_ended(),
            State::Messages(messages) => messages.is_finished(),
        }
    }

    /// Waits for the call to end, and gives its buffers back.
    ///
    /// # Panics
    /// If a closure given to the call panicked.
    #[track_caller]
    pub fn wait(self) -> Result<B, Failed<B>> {
        let (buffers, outcome) = match self.state {
            State::Collective(core, task) => {
                let _probe = core.probe_wait(Location::caller());
                core.background.run_until(&core, &|_| task.has_ended());
                task.take().expect("the wait ends with an outcome")
            }
            State::Messages(messages) => {
                let (buffers, outcome) = messages.wait();
                (buffers, Ok(outcome))
            }
        };
        match outcome.unwrap_or_else(|panic| resume_unwind(panic)) {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl Communicator {
    /// Starts any sequence of calls on `buffers`. It runs in the background, in order with all other collectives.
    ///
    /// ```
    /// allhands::spawn(2, |comm| {
    ///     let request = comm.start(vec![comm.rank()], |comm, list| {
    ///         *list = comm.all_gather_vec(list)?;
    ///         Ok(())
    ///     });
    ///     assert_eq!(request.wait().unwrap(), [0, 1]);
    /// })?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[track_caller]
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        calls: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        self.start_at(None, buffers, calls)
    }

    /// As [`Self::start`], with the calls reported as made at `site`.
    #[track_caller]
    pub(crate) fn start_at<B: Send + 'static>(
        &self,
        site: Option<Site>,
        buffers: B,
        calls: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        let call = Call { operation: Operation::Start, sequence: 0, site: Location::caller() };
        let stage = Mutex::new(Some(Stage::Queued(buffers, calls)));
        let task = Arc::new(Started { stage, has_ended: false.into(), site, call });
        self.core.background.submit(self, task.clone());
        Request { state: State::Collective(self.core.clone(), task), _membership: self.membership.clone() }
    }
}
