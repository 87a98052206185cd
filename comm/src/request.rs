//! Non-blocking calls, and the helper threads that move them on.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::Thread;
use std::{fmt, io};

use allhands_transports::{Departure, Fault, lock};

use crate::communicator::{Core, Membership};
use crate::messages::InFlight;
use crate::{Call, Communicator, Error, Operation, Result};

type Site = &'static Location<'static>;
type Task = Box<dyn FnOnce(&Communicator) + Send>;

thread_local! {
    /// On a helper thread, the communicator that it serves.
    static SERVING: Cell<*const Core> = const { Cell::new(std::ptr::null()) };
    /// Where the collective that this thread runs was started.
    static STARTED_AT: Cell<Option<Site>> = const { Cell::new(None) };
}

#[inline]
pub(crate) fn is_helper_thread() -> bool {
    !SERVING.get().is_null()
}

/// Where the program made the current call.
#[inline]
#[track_caller]
pub(crate) fn call_site() -> Site {
    STARTED_AT.get().unwrap_or(Location::caller())
}

/// A communicator's helper threads, which start when they are first needed.
#[derive(Default)]
pub(crate) struct Background {
    /// The queue of the thread that runs collectives.
    queue: Mutex<Option<Sender<Task>>>,
    unfinished: AtomicUsize,
    finished: Condvar,
    /// The thread that moves point-to-point messages.
    courier: OnceLock<io::Result<Thread>>,
    stopped: AtomicBool,
}

fn spawn_helper(core: &Arc<Core>, work: impl FnOnce(Arc<Core>) + Send + 'static) -> io::Result<Thread> {
    if !core.links.all().all(|link| link.allows_helper_threads()) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let core = core.clone();
    let helper = std::thread::Builder::new().name("allhands-helper".into()).spawn(move || {
        SERVING.set(Arc::as_ptr(&core));
        work(core);
    });
    Ok(helper?.thread().clone())
}

impl Background {
    /// Waits for the collectives that have been started, unless this is the thread that runs them.
    #[inline]
    pub fn finish(&self, core: &Core) {
        let is_busy = || self.unfinished.load(Ordering::Acquire) > 0;
        if is_busy() && !std::ptr::eq(SERVING.get(), core) {
            drop(self.finished.wait_while(lock(&self.queue), |_| is_busy()).unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Lets the threads end.
    pub fn stop(&self) {
        lock(&self.queue).take();
        self.stopped.store(true, Ordering::Release);
        self.courier.get().into_iter().flatten().for_each(Thread::unpark);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    /// Has the courier look at the messages. If it cannot be started, they move only while they are waited for.
    pub fn wake_courier(&self, core: &Arc<Core>) {
        self.courier.get_or_init(|| spawn_helper(core, |core| core.deliver_messages())).iter().for_each(Thread::unpark);
    }

    /// Queues `task`, or gives it back if it has to run on this thread.
    fn submit(&self, core: &Arc<Core>, task: Task) -> Result<(), Task> {
        let mut queue = lock(&self.queue);
        if queue.is_none() && !self.is_stopped() {
            let (sender, tasks) = mpsc::channel::<Task>();
            let serve = move |core: Arc<Core>| {
                let comm = Communicator { core, membership: None };
                for task in tasks {
                    task(&comm);
                    let background = &comm.core.background;
                    let _queue = lock(&background.queue);
                    background.unfinished.fetch_sub(1, Ordering::Release);
                    background.finished.notify_all();
                }
            };
            *queue = spawn_helper(core, serve).ok().map(|_| sender);
        }
        match &*queue {
            Some(sender) if !std::ptr::eq(SERVING.get(), &**core) => sender.send(task).map_err(|unsent| unsent.0)?,
            _ => return Err(task),
        }
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

type Outcome<B> = (B, std::thread::Result<Result<()>>);

enum State<B: Send + 'static> {
    Running(Receiver<Outcome<B>>),
    Finished(Outcome<B>),
    Messages(InFlight<B>),
}

/// A call that runs on a helper thread while the program computes.
///
/// It owns its buffers, such as `Vec`s, `Box`es or [`Shared`](crate::Shared) buffers, and [`wait`](Self::wait) gives
/// them back. If the request is dropped or forgotten, the call still runs to its end.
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
        match &mut self.state {
            State::Running(outcome) => outcome.try_recv().map(|outcome| self.state = State::Finished(outcome)).is_ok(),
            State::Finished(_) => true,
            State::Messages(messages) => messages.is_finished(),
        }
    }

    /// Waits for the call to end, and gives its buffers back.
    ///
    /// # Panics
    /// If a closure given to the call panicked.
    pub fn wait(self) -> Result<B, Failed<B>> {
        let (buffers, outcome) = match self.state {
            State::Running(outcome) => outcome.recv().expect("every task runs and reports"),
            State::Finished(outcome) => outcome,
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
    /// Starts any sequence of calls on `buffers`. It runs on the helper thread, in order with all other collectives.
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
        let (report, outcome) = mpsc::sync_channel(1);
        let call = Call { operation: Operation::Start, sequence: 0, site: Location::caller() };
        let task = Box::new(move |comm: &Communicator| {
            let outer = STARTED_AT.replace(site);
            let result = catch_unwind(AssertUnwindSafe(|| calls(comm, &mut buffers)));
            STARTED_AT.set(outer);
            if result.is_err() {
                let rank = comm.core.topology.job_ranks[comm.rank()];
                comm.core.fail(call, Fault::Gone { rank, how: Departure::Panicked });
            }
            // The request may have been dropped, and then dropping the buffers must not end the helper.
            let _reported = catch_unwind(AssertUnwindSafe(|| drop(report.send((buffers, result)))));
        });
        if let Err(task) = self.core.background.submit(&self.core, task) {
            task(self);
        }
        Request { state: State::Running(outcome), _membership: self.membership.clone() }
    }
}
