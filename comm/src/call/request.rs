//! Non-blocking calls.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use allhands_transports::{Departure, lock};

use super::Communicator;
use super::callers::Ticket;
use super::communicator::{Membership, State};
use super::queue::Task;
use crate::base::{Key, reporting_as};
use crate::messages::InFlight;
use crate::{Call, Error, Operation, Result};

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
    call: Call,
    /// Whether its calls are reported as made where it was started.
    lends_site: bool,
    key: Option<Arc<Key>>,
    ticket: Option<Ticket>,
}

impl<B: Send, F: FnOnce(&Communicator, &mut B) -> Result<()> + Send> Task for Started<B, F> {
    fn run(&self, comm: &Communicator) {
        let mut stage = lock(&self.stage);
        let Some(Stage::Queued(mut buffers, calls)) = stage.take() else { return };
        self.ticket.inspect(|&ticket| comm.state.callers.note_due(ticket));
        let keyed = self.key.clone().map(|key| comm.with_key(key));
        let run = AssertUnwindSafe(|| calls(keyed.as_ref().unwrap_or(comm), &mut buffers));
        let result = reporting_as(self.lends_site.then_some(self.call), || catch_unwind(run));
        if result.is_err() {
            comm.group().fail(self.call, comm.group().departure(Departure::Panicked));
        }
        *stage = Some(Stage::Ended((buffers, result)));
        self.ticket.inspect(|&ticket| comm.state.callers.note_end(ticket));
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

enum Kind<B: Send + 'static> {
    Collective(Arc<State>, Arc<dyn Pending<B>>),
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
#[derive(derive_more::Debug)]
#[must_use = "only `wait` tells whether the call succeeded"]
#[debug("Request {{ .. }}")]
pub struct Request<B: Send + 'static> {
    kind: Kind<B>,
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
#[derive(derive_more::Debug, thiserror::Error)]
#[error("{error}")]
#[debug("{error}")]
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

impl<B: Send + 'static> Request<B> {
    fn new(comm: &Communicator, kind: Kind<B>) -> Self {
        Self { kind, _membership: comm.state.membership.get().and_then(Weak::upgrade) }
    }

    pub(super) fn of_messages(comm: &Communicator, messages: InFlight<B>) -> Self {
        Self::new(comm, Kind::Messages(messages))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&mut self) -> bool {
        match &self.kind {
            Kind::Collective(_, task) => task.has_ended(),
            Kind::Messages(messages) => messages.is_finished(),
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
        if let Kind::Messages(messages) = &mut self.kind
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
        let (buffers, outcome) = match self.kind {
            Kind::Collective(state, task) => {
                let _probe = state.group.tracer.probe_wait();
                state.queue.run_until(&state, &|_| task.has_ended());
                task.take().expect("the wait ends with an outcome")
            }
            Kind::Messages(messages) => {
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
        self.start_task(false, buffers, calls)
    }

    /// As [`Self::start`]. If `is_one_call`, what `calls` does is reported as done where this is called.
    #[track_caller]
    pub(crate) fn start_task<B: Send + 'static>(
        &self,
        is_one_call: bool,
        buffers: B,
        calls: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        let (call, stage) = (Call::new(Operation::Start), Mutex::new(Some(Stage::Queued(buffers, calls))));
        let (key, ticket, lends_site) =
            (self.key.clone(), self.note_start(&call), is_one_call || call.foreign_site.is_some());
        let task = Arc::new(Started { stage, has_ended: false.into(), call, lends_site, key, ticket });
        self.submit(task.clone());
        Request::new(self, Kind::Collective(self.state.clone(), task))
    }
}
