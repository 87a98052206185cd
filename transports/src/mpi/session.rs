//! A process's use of MPI, from joining to exit. Ranks tell each other of departures, failures and long waits with
//! *control messages*, which have a tag of their own. A session is *tainted* once one of its groups has failed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use mpi::ffi::MPI_Comm;
use mpi::raw::AsRaw;

use super::closing;
use super::library::{Address, Comm, Library, Ownership, Request, abort};
use super::tags::{self, Tags};
use super::text::{Assembler, Statuses};
use crate::{Departure, Fault, Sink, lock};

const CONTROL_TAG: c_int = 0;
const MAX_CONTROL: usize = 2048;
/// The room for text in a control message, after the context id and the kind.
pub(super) const MAX_TEXT: usize = MAX_CONTROL - 9;
/// How many bytes of lines go to the sink at a time, if there are that many.
const SINK_BATCH: usize = 1 << 20;
/// A control message can overtake data, so a rank that has left is waited for half this much longer. Ranks get this
/// long to report an error before the job is aborted.
const GRACE: Duration = Duration::from_secs(1);
/// How long the launcher gets to pass on what the ranks have printed, before the job is aborted.
const OUTPUT_DELAY: Duration = Duration::from_millis(200);
/// MPI takes seconds to start on a busy machine although no rank is late, so a shorter timeout does not apply to that.
const LEAST_TIME_TO_START: Duration = Duration::from_secs(10);

/// The kinds of control message.
#[derive(Clone, Copy)]
pub(super) enum Control {
    Left,
    Panicked,
    Failed,
    Waiting,
    /// A request for the receiver's status, and a piece of the answer.
    StatusRequest,
    Status,
    /// A piece of the lines that go up the uplink.
    Lines,
    /// The process is ending.
    Exiting,
    /// It is ending, and will not finalise MPI.
    ExitingTainted,
}

/// What control messages have reported about one group.
#[derive(Default)]
struct GroupReports {
    fault: Option<Fault>,
    departures: HashMap<usize, (Departure, Instant)>,
    /// The tags that it has taken for transfers.
    leased: Vec<c_int>,
    /// How many other ranks it has, once this one has dropped it.
    others: Option<usize>,
}

#[derive(Default)]
pub(super) struct ControlState {
    /// By this rank's context id.
    groups: HashMap<u64, GroupReports>,
    announcements: HashMap<usize, (u64, String)>,
    pub statuses: Statuses,
    exits: HashMap<usize, (Departure, Instant)>,
    /// The control messages in flight. They are leaked with the session, since MPI may still be reading them.
    pub outbox: std::mem::ManuallyDrop<Vec<(Request, Vec<u8>)>>,
    pub sink: Option<Sink>,
    /// Whole lines that the uplink has brought and the sink has yet to get.
    lines: String,
    unfinished_lines: Assembler,
    /// Some group has failed, here or on a rank that is exiting, so MPI may hold requests that never complete.
    is_tainted: bool,
    /// What the first group that failed here failed with.
    first_fault: Option<Fault>,
    /// This rank has said that it is exiting. That is its last control message, so peers know when they have all.
    has_closed: bool,
}

/// Groups are told apart by tags, so making one needs no MPI call that could block. Control messages may come until
/// every rank has [closed](closing) the session, so the two communicators outlive its groups.
pub(super) struct Session {
    pub ownership: Ownership,
    pub comm: Comm,
    /// For point-to-point transfers, whose tags are in their serials.
    pub bulk: Comm,
    pub rank: usize,
    pub size: usize,
    pub tags: Tags,
    pub state: Mutex<ControlState>,
}

/// The session that finalises MPI when the process exits.
static OWNER: OnceLock<Arc<Session>> = OnceLock::new();

unsafe extern "C" {
    /// glibc's `atexit` that is told the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Running at exit, and not when a communicator is dropped, lets `main` print its error first.
extern "C" fn at_exit(status: c_int, process: *mut c_void) {
    // A forked child inherits the handler, but not the job.
    let session = OWNER.get().filter(|_| process.addr() == std::process::id() as usize);
    if session.is_some_and(|session| session.finish(status) != Ok(true)) {
        abort(status.max(1));
    }
}

/// Runs `start`, which blocks inside MPI until all processes have come, and ends this process if that outlasts
/// `timeout`. The launcher then ends the others.
pub(super) fn with_startup_timeout<T>(timeout: Duration, start: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    const TICKS: u32 = 16;
    let (limit, (running, ended)) = (timeout.max(LEAST_TIME_TO_START), mpsc::channel::<()>());
    let watchdog = move || {
        // A pause of the whole job, however long, costs one tick.
        if (0..TICKS).all(|_| ended.recv_timeout(limit / TICKS) == Err(RecvTimeoutError::Timeout)) {
            crate::report(format_args!(
                "MPI did not start within {:.1} s: a rank has not called `init`, or cannot be reached; MPI cannot be \
                 interrupted, so this process ends",
                limit.as_secs_f64()
            ));
            // SAFETY: it runs no handler, so nothing enters MPI beside the thread that is stuck in it.
            unsafe { libc::_exit(1) }
        }
    };
    let thread = std::thread::Builder::new().spawn(watchdog).map_err(Fault::no_thread)?;
    let outcome = start();
    drop(running);
    let _cannot_panic = thread.join();
    outcome
}

impl Session {
    pub fn open(parent: Option<&dyn AsRaw<Raw = MPI_Comm>>) -> Result<Arc<Self>, Fault> {
        let started = Library::start()?;
        let ownership = if OWNER.get().is_some() { Ownership::Own } else { started };
        let session = closing::keep(|| {
            let mpi = Library::enter(ownership)?;
            let (comm, bulk) = (mpi.duplicate(parent)?, mpi.duplicate(parent)?);
            let ((rank, size), tags) = (mpi.rank_and_size(comm)?, Tags::new(mpi.tag_limit()?));
            Ok(Self { ownership, comm, bulk, rank, size, tags, state: Mutex::default() })
        })?;
        if started == Ownership::Own && OWNER.set(session.clone()).is_ok() {
            // SAFETY: the handler is sound to call at any time.
            let refused =
                unsafe { on_exit(at_exit, std::ptr::without_provenance_mut(std::process::id() as usize)) } != 0;
            if refused {
                return Err(Fault::System("cannot register the end of MPI".into()));
            }
        }
        Ok(session)
    }

    #[inline]
    pub fn library(&self) -> Result<Library, Fault> {
        Library::enter(self.ownership)
    }

    /// Takes the tags of the group that this rank knows as `context`, and starts collecting reports about it.
    pub fn register_group(&self, context: u64) -> Result<(), Fault> {
        if !self.tags.contexts.hold(context) {
            return Err(tags::none_left("communicators"));
        }
        lock(&self.state).groups.entry(context).or_default();
        Ok(())
    }

    /// Gives a group one more tag for its transfers, if there is one.
    pub fn lease_tag(&self, context: u64) -> Option<c_int> {
        Some(*lock(&self.state).groups.get_mut(&context)?.leased.push_mut(self.tags.take_for_transfers()?))
    }

    /// Gives the group's tags back, now or once its `others` have left it too.
    pub fn unregister_group(&self, context: u64, others: usize) {
        let mut state = lock(&self.state);
        state.groups.entry(context).or_default().others = Some(others);
        self.retire_if_empty(&mut state, context);
    }

    fn retire_if_empty(&self, state: &mut ControlState, context: u64) {
        // A failed group keeps its tags, since MPI may still hold sends and receives with them.
        if let Entry::Occupied(group) = state.groups.entry(context)
            && group.get().others == Some(group.get().departures.len())
            && group.get().fault.is_none()
        {
            group.remove().leased.into_iter().for_each(|tag| self.tags.transfers.release(tag as u64));
            self.tags.contexts.release(context);
        }
    }

    /// Sends a control message to ranks, each given with its context id for the group that the message is about.
    pub fn send_control(&self, to: impl Iterator<Item = (usize, u64)>, kind: Control, text: &str) -> Result<(), Fault> {
        self.send_control_locked(&mut lock(&self.state), to, kind, text)
    }

    /// As [`Self::send_control`], for a caller that has locked the state.
    pub fn send_control_locked(
        &self,
        state: &mut ControlState,
        to: impl Iterator<Item = (usize, u64)>,
        control: Control,
        text: &str,
    ) -> Result<(), Fault> {
        let mpi = self.library()?;
        if state.has_closed {
            return Ok(());
        }
        state.has_closed = matches!(control, Control::Exiting | Control::ExitingTainted);
        for (rank, context) in to.filter(|to| to.0 != self.rank) {
            let mut message = [&context.to_le_bytes()[..], &[control as u8], text.as_bytes()].concat();
            message.truncate(MAX_CONTROL);
            // SAFETY: the outbox keeps the message until the request has completed, or for ever.
            let request = unsafe { mpi.send(Address { comm: self.comm, rank, tag: CONTROL_TAG }, &message[..]) }?;
            state.outbox.push((request, message));
        }
        Ok(())
    }

    pub fn everyone(&self) -> impl Iterator<Item = (usize, u64)> {
        (0..self.size).map(|rank| (rank, 0))
    }

    /// Lets MPI make progress, and handles the control messages that have come. Tells whether all ours have left.
    pub fn poll_control(&self) -> Result<bool, Fault> {
        let (mut state, mpi) = (lock(&self.state), self.library()?);
        for index in (0..state.outbox.len()).rev() {
            if mpi.test(&mut state.outbox[index].0)? {
                state.outbox.swap_remove(index);
            }
        }
        let mut message = [0; MAX_CONTROL];
        while let Some(from) = mpi.take_any(self.comm, CONTROL_TAG, &mut message)? {
            let context = state.handle_control(from, &std::mem::replace(&mut message, [0; MAX_CONTROL]));
            self.retire_if_empty(&mut state, context);
            state.pass_lines_on(SINK_BATCH);
        }
        drop(mpi);
        state.pass_lines_on(1);
        self.send_status(&mut state)?;
        Ok(state.outbox.is_empty())
    }

    /// Gives our control messages a moment to leave, since the program may make no further call.
    pub fn flush(&self) -> Result<(), Fault> {
        let start = Instant::now();
        while !self.poll_control()? && start.elapsed() < GRACE {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Fails if the group has failed, or if one of the ranks `needed` has been gone for a while.
    pub fn check(&self, context: u64, mut needed: impl Iterator<Item = usize>) -> Result<(), Fault> {
        self.poll_control()?;
        let state = lock(&self.state);
        let Some(reports) = state.groups.get(&context) else { return Ok(()) };
        reports.fault.clone().map_or(Ok(()), Err)?;
        let gone = |rank: usize| {
            let (how, when) = reports.departures.get(&rank).or(state.exits.get(&rank))?;
            (*how != Departure::Left || when.elapsed() > GRACE / 2).then_some(Fault::Gone { rank, how: *how })
        };
        needed.find_map(gone).map_or(Ok(()), Err)
    }

    /// Records that the group has failed. Returns the fault that it had failed with before, if any.
    pub fn record(&self, context: u64, fault: &Fault) -> Option<Fault> {
        let mut state = lock(&self.state);
        state.is_tainted = true;
        state.first_fault.get_or_insert_with(|| fault.clone());
        let known = &mut state.groups.get_mut(&context)?.fault;
        let earlier = known.clone();
        known.get_or_insert_with(|| fault.clone());
        earlier
    }

    pub fn is_gone(&self, context: u64, rank: usize) -> bool {
        let state = lock(&self.state);
        state.exits.contains_key(&rank)
            || state.groups.get(&context).is_some_and(|group| group.departures.contains_key(&rank))
    }

    pub fn last_announcement(&self, rank: usize) -> (u64, String) {
        lock(&self.state).announcements.get(&rank).cloned().unwrap_or_default()
    }

    pub fn is_tainted(&self) -> bool {
        lock(&self.state).is_tainted
    }

    /// Says that this rank is exiting, unless it has, and tells whether all control messages have left and arrived.
    pub fn close(&self) -> Result<bool, Fault> {
        self.send_control(self.everyone(), Control::Exiting, "")?;
        Ok(self.poll_control()? && lock(&self.state).exits.len() + 1 == self.size)
    }

    /// Finalises MPI once all ranks are exiting. After an error, tells instead that the job must be aborted.
    ///
    /// All ranks finalise or none does: Open MPI 4's mpirun may crash or hang if one aborts while another finalises.
    fn finish(&self, status: c_int) -> Result<bool, Fault> {
        lock(&crate::os::process::BEFORE_FINALIZE).iter().for_each(|hook| hook());
        // A program that exits with success has ignored the error or never got it. Peers may abort once they are told.
        if let Some(fault) = lock(&self.state).first_fault.as_ref().filter(|_| status == 0) {
            let rank = self.rank;
            let has_given_up = *fault == Fault::Gone { rank, how: Departure::Left };
            let cause = if has_given_up { "it left with a call unfinished".into() } else { fault.to_string() };
            crate::report(format_args!("rank {rank} cannot finalise MPI, so the job fails: {cause}"));
        }
        let control = if self.is_tainted() { Control::ExitingTainted } else { Control::Exiting };
        self.send_control(self.everyone(), control, if status == 0 { "" } else { "with an error" })?;
        // Counting sleeps, and not the clock, keeps a pause of the machine from using up the others' time to report.
        let mut slept = Duration::ZERO;
        loop {
            let all_sent = self.poll_control()?;
            let state = lock(&self.state);
            let (all_exiting, is_tainted) = (all_sent && state.exits.len() + 1 == self.size, state.is_tainted);
            drop(state);
            if all_exiting && !is_tainted {
                closing::close_all();
                return self.library()?.finalize().map(|()| true);
            }
            if all_exiting {
                std::thread::sleep(OUTPUT_DELAY);
                return Ok(false);
            }
            if (status != 0 || is_tainted) && slept > GRACE {
                return Ok(false);
            }
            closing::back_off(&mut slept);
        }
    }
}

impl ControlState {
    fn pass_lines_on(&mut self, least: usize) {
        if self.lines.len() >= least {
            self.sink.iter().for_each(|sink| sink(&self.lines));
            self.lines.clear();
        }
    }

    /// Returns the context id of the group that the message is about.
    fn handle_control(&mut self, from: usize, message: &[u8; MAX_CONTROL]) -> u64 {
        let context: u64 = u64::from_le(bytemuck::pod_read_unaligned(&message[..8]));
        let (is, text) = (|control: Control| message[8] == control as u8, String::from_utf8_lossy(&message[9..]));
        let (text, now) = (text.trim_end_matches('\0'), Instant::now());
        if is(Control::Waiting) {
            let last_announcement = self.announcements.entry(from).or_default();
            *last_announcement = (last_announcement.0 + 1, text.into());
        } else if is(Control::StatusRequest) {
            self.statuses.askers.push(from);
        } else if is(Control::Status) {
            self.statuses.take_piece(from, text);
        } else if is(Control::Lines) {
            self.lines.push_str(&self.unfinished_lines.add(from, text));
        } else if is(Control::Exiting) || is(Control::ExitingTainted) {
            self.is_tainted |= is(Control::ExitingTainted);
            self.exits.insert(from, (if text.is_empty() { Departure::Left } else { Departure::Died }, now));
        } else if is(Control::Failed) {
            // The sender may have made the group before this rank has.
            self.groups.entry(context).or_default().fault.get_or_insert_with(|| Fault::decode(text));
        } else {
            let how = if is(Control::Left) { Departure::Left } else { Departure::Panicked };
            self.groups.entry(context).or_default().departures.insert(from, (how, now));
        }
        context
    }
}
