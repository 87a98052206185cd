//! Non-blocking calls, and the helper threads that move them on.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::Duration;
use std::{fmt, io};

use allhands_transports::{Departure, Fault, lock};

use crate::communicator::{Core, Membership};
use crate::messages::InFlight;
use crate::{Call, Communicator, Error, Operation, Result};

type Site = &'static Location<'static>;
type Task = Box<dyn FnOnce(&Communicator) + Send>;

/// How long a helper leaves new work alone. A program that waits sooner does the work itself, which spares it the
/// waking of one thread by another, and back.
const HELPER_DELAY: Duration = Duration::from_micros(50);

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

/// Collectives that have been started. They run in order, each on whichever thread gets to it first.
#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    is_running: bool,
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
    /// Sees the collectives that have been started to their end, unless this thread is inside one of them.
    #[inline]
    pub fn finish(&self, core: &Arc<Core>) {
        let is_idle = || self.unfinished.load(Ordering::Acquire) == 0;
        if !is_idle() && !is_serving(core) {
            self.run_until(core, &|_| is_idle());
        }
    }

    /// Runs tasks, or waits for the thread that runs one, until `is_done`.
    fn run_until(&self, core: &Arc<Core>, is_done: &dyn Fn(&Queue) -> bool) {
        let mut queue = lock(&self.queue);
        while !is_done(&queue) {
            let Some(task) = (!queue.is_running).then(|| queue.tasks.pop_front()).flatten() else {
                queue.waiters += 1;
                queue = self.finished_one.wait(queue).unwrap_or_else(PoisonError::into_inner);
                queue.waiters -= 1;
                continue;
            };
            queue.is_running = true;
            drop(queue);
            let outer = SERVING.replace(Arc::as_ptr(core));
            task(&Communicator { core: core.clone(), membership: None });
            SERVING.set(outer);
            queue = lock(&self.queue);
            queue.is_running = false;
            self.unfinished.fetch_sub(1, Ordering::Release);
            if queue.waiters > 0 {
                self.finished_one.notify_all();
            }
        }
    }

    /// Queues `task`. One that is started by another, or that no helper could run, runs now.
    fn submit(&self, comm: &Communicator, task: Task) {
        if is_serving(&comm.core) {
            return task(comm);
        }
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        lock(&self.queue).tasks.push_back(task);
        if !self.worker.wake(&comm.core, |core| core.background.help(core)) {
            self.finish(&comm.core);
        }
    }

    /// The worker's job. While another thread runs a task it naps, so that that thread need not wake it.
    fn help(&self, core: &Arc<Core>) {
        while !lock(&self.queue).tasks.is_empty() {
            self.run_until(core, &|queue| queue.is_running || queue.tasks.is_empty());
            std::thread::sleep(HELPER_DELAY);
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

fn is_serving(core: &Arc<Core>) -> bool {
    std::ptr::eq(SERVING.get(), Arc::as_ptr(core))
}

type Outcome<B> = (B, std::thread::Result<Result<()>>);

enum State<B: Send + 'static> {
    Collective(Arc<Core>, Arc<Mutex<Option<Outcome<B>>>>),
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
            State::Collective(_, outcome) => lock(outcome).is_some(),
            State::Messages(messages) => messages.is_finished(),
        }
    }

    /// Waits for the call to end, and gives its buffers back.
    ///
    /// # Panics
    /// If a closure given to the call panicked.
    pub fn wait(self) -> Result<B, Failed<B>> {
        let (buffers, outcome) = match self.state {
            State::Collective(core, outcome) => {
                core.background.run_until(&core, &|_| lock(&outcome).is_some());
                lock(&outcome).take().expect("the wait ends with an outcome")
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
        mut buffers: B,
        calls: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        let outcome = Arc::new(Mutex::new(None));
        let report = outcome.clone();
        let call = Call { operation: Operation::Start, sequence: 0, site: Location::caller() };
        let task = Box::new(move |comm: &Communicator| {
            let outer = STARTED_AT.replace(site);
            let result = catch_unwind(AssertUnwindSafe(|| calls(comm, &mut buffers)));
            STARTED_AT.set(outer);
            if result.is_err() {
                let rank = comm.core.topology.job_ranks[comm.rank()];
                comm.core.fail(call, Fault::Gone { rank, how: Departure::Panicked });
            }
            // The request may have been dropped, and then dropping the buffers must not end this thread.
            *lock(&report) = Some((buffers, result));
            let _dropped = catch_unwind(AssertUnwindSafe(|| drop(report)));
        });
        self.core.background.submit(self, task);
        Request { state: State::Collective(self.core.clone(), outcome), _membership: self.membership.clone() }
    }
}
