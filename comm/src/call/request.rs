//! Non-blocking calls.

mod background;

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use allhands_transports::{Departure, Fault, lock};

use background::Task;
pub(crate) use background::{Background, is_helper_thread, is_inside_task};

use crate::callers::Ticket;
use crate::communicator::{Core, Membership};
use crate::key::Key;
use crate::messages::InFlight;
use crate::{Call, Communicator, Error, Operation, Result};

type Site = &'static Location<'static>;

thread_local! {
    /// Where the collective that this thread is running was started.
    static STARTED_AT: Cell<Option<Site>> = const { Cell::new(None) };
}

/// Where the program made the current call.
#[inline]
#[track_caller]
pub(crate) fn call_site() -> Site {
    STARTED_AT.get().unwrap_or(Location::caller())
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
    key: Option<Arc<Key>>,
    ticket: Option<Ticket>,
}

impl<B: Send, F: FnOnce(&Communicator, &mut B) -> Result<()> + Send> Task for Started<B, F> {
    fn run(&self, comm: &Communicator) {
        let mut stage = lock(&self.stage);
        let Some(Stage::Queued(mut buffers, calls)) = stage.take() else { return };
        self.ticket.inspect(|&ticket| comm.core.callers.note_due(ticket));
        let outer = STARTED_AT.replace(self.site);
        let keyed = self.key.clone().map(|key| comm.with_key(key));
        let result = catch_unwind(AssertUnwindSafe(|| calls(keyed.as_ref().unwrap_or(comm), &mut buffers)));
        STARTED_AT.set(outer);
        if result.is_err() {
            let rank = comm.core.topology.job_ranks[comm.rank()];
            comm.core.fail(self.call, Fault::Gone { rank, how: Departure::Panicked });
        }
        *stage = Some(Stage::Ended((buffers, result)));
        self.ticket.inspect(|&ticket| comm.core.callers.note_end(ticket));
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

type Outcome<B> = (B, std::thread::Result<Result<()>>);

enum State<B: Send + 'static> {
    Collective(Arc<Core>, Arc<dyn Pending<B>>),
    Messages(InFlight<B>),
}

/// A call that runs on a helper thread while the program computes.
///
/// It owns its buffers, such as `Vec`s, `Box`es or [`Shared`](crate::Shared) buffers, and [`wait`](Self::wait) gives
/// them back, even after the communicator has been dropped.
///
/// Dropping a request that only receives cancels each receive that has not met its send, and leaves that send to the
/// next receive. One that has met its send, as it may at any moment, discards the message; [`cancel`](Self::cancel) loses
/// none. Any other call goes on after its request is dropped or forgotten, for as long as the communicator lives, since
/// peers count on it.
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

/// What became of a call that was to be [cancelled](Request::cancel), with its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a call that has completed may have received a message"]
pub enum Cancellation<B> {
    /// It was cancelled. The buffers are untouched, and its peers never knew of it.
    Cancelled(B),
    /// It could not be cancelled, and has completed.
    Completed(B),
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
    fn new(comm: &Communicator, state: State<B>) -> Self {
        Self { state, _membership: comm.core.membership.get().and_then(Weak::upgrade) }
    }

    pub(crate) fn of_messages(comm: &Communicator, messages: InFlight<B>) -> Self {
        Self::new(comm, State::Messages(messages))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&mut self) -> bool {
        match &self.state {
            State::Collective(_, task) => task.has_ended(),
            State::Messages(messages) => messages.is_finished(),
        }
    }

    /// Cancels a call that only receives, if none of its receives has met its send. Otherwise it [waits](Self::wait) for
    /// the whole call, so no message is lost. Sends and collectives are always waited for, since peers count on them.
    ///
    /// ```
    /// use allhands::Cancellation;
    ///
    /// allhands::spawn(2, |comm| {
    ///     if comm.rank() == 0 {
    ///         return comm.send(&[7], 1, 0).unwrap();
    ///     }
    ///     let received = match comm.start_recv(vec![0], 0, 0).cancel().unwrap() {
    ///         Cancellation::Completed(buffer) => buffer,
    ///         Cancellation::Cancelled(buffer) => comm.start_recv(buffer, 0, 0).wait().unwrap(),
    ///     };
    ///     assert_eq!(received, [7]);
    /// })?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    ///
    /// # Panics
    /// If a closure given to the call panicked.
    #[track_caller]
    pub fn cancel(mut self) -> Result<Cancellation<B>, Failed<B>> {
        if let State::Messages(messages) = &mut self.state
            && let Some(buffers) = messages.cancel()
        {
            return Ok(Cancellation::Cancelled(buffers));
        }
        self.wait().map(Cancellation::Completed)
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
        let (key, ticket) = (self.key.clone(), self.note_start(call.site));
        let task = Arc::new(Started { stage, has_ended: false.into(), site, call, key, ticket });
        self.core.background.submit(self, task.clone());
        Request::new(self, State::Collective(self.core.clone(), task))
    }
}
