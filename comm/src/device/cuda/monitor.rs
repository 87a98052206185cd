//! Waiting for a GPU, and ending NCCL's kernels when they cannot finish.
//!
//! A kernel that waits for a dead peer spins for ever, and so does a program that synchronises its stream. A monitor
//! thread therefore looks after the work that calls have left on streams, and on a fault aborts NCCL.
//!
//! Any CUDA call may block while a kernel is stuck, as when another thread frees memory and waits for that kernel inside
//! the driver. So the monitor makes none: a helper asks about events for it, and no answer counts as unfinished work.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allhands_transports::Worker;
use allhands_transports::gpu::{nccl, start_worker};
use allhands_transports::{Backoff, Departure, Fault, Progress, Watch, explain, lock, report};

use super::{Connection, Device};
use crate::base::IS_HELPER_THREAD;
use crate::group::{Waiting, Watchdog};
use crate::{Call, Error};
use allhands_transports::gpu::cudarc::driver::{CudaContext, CudaEvent, CudaStream};

/// How often the monitor looks.
const PERIOD: Duration = Duration::from_millis(50);
/// How long it waits for the driver to tell whether an event has completed.
const DRIVER_PATIENCE: Duration = Duration::from_millis(250);
/// How long work may take to end after a peer has gone. The peer may have done its part, and then exited.
const GRACE: Duration = Duration::from_millis(100);
/// How long a dropped communicator lets NCCL flush its sends. NCCL may also wait for peers that drop theirs later.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// What a wait for a GPU is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Awaited {
    /// Work that this library has enqueued.
    Work,
    /// A whole stream. The program's own kernels on it may take as long as they like.
    Stream,
    /// The thread that NCCL starts for a call. It inherits this thread's cores, of which there may be only one, so
    /// spinning would keep it from running.
    NcclThread,
}

/// The watchdog of a wait for a GPU, which has to be polled since it wakes nobody.
struct Polling<'a>(Watchdog<'a, OnGpu>, &'a Device, Awaited);

impl Watch for Polling<'_> {
    fn backoff(&self) -> Backoff {
        let Self(watchdog, device, awaited) = self;
        // With a network, the group's backoff is one for polling already.
        let backoff =
            if device.group.links.network.is_some() { watchdog.backoff() } else { watchdog.backoff().polling() };
        if *awaited == Awaited::NcclThread { Backoff { spins: 0, ..backoff } } else { backoff }
    }

    fn check(&self, mut waited: Duration) -> Result<(), Fault> {
        let Self(watchdog, device, awaited) = self;
        if *awaited == Awaited::Stream && device.connection.get().and_then(Connection::last_work).is_none() {
            waited = Duration::ZERO;
        }
        device.group.links.progress()?;
        if waited > GRACE {
            device.group.links.first_crash().map_or(Ok(()), Err)?;
        }
        device.nccl().map(nccl::Communicator::is_ready).transpose()?;
        watchdog.check(waited)
    }
}

/// A call whose work is on a GPU, for the report on a stall.
#[derive(derive_more::Display)]
#[display("{_0}, waiting for the GPU")]
struct OnGpu(Call);

impl Waiting for OnGpu {}

impl Device {
    fn poll(&self, call: Call, awaited: Awaited, is_done: impl Fn() -> Result<bool, Fault>) -> Result<(), Fault> {
        let poll = || Ok(if is_done()? { Progress::Done } else { Progress::Idle });
        self.group.links.wait(&self.watchdog(call, awaited), poll, || Ok(()))
    }

    pub(super) fn watchdog(&self, call: Call, awaited: Awaited) -> impl Watch {
        Polling(Watchdog { group: &self.group, call: OnGpu(call) }, self, awaited)
    }

    /// Waits until NCCL's last call has taken effect.
    pub(super) fn await_nccl(&self, call: Call, nccl: &nccl::Communicator) -> Result<(), Fault> {
        self.poll(call, Awaited::NcclThread, || nccl.is_ready())
    }

    /// Waits for `event`, or until a peer dies, NCCL fails or the timeout passes.
    pub(super) fn await_event(&self, call: Call, event: &CudaEvent) -> Result<(), Fault> {
        self.poll(call, Awaited::Work, || Ok(event.try_is_complete()?))
    }

    /// Waits for `stream`, with a deadline only for as long as a call of this communicator is unfinished.
    pub fn await_stream(&self, call: Call, stream: &CudaStream) -> Result<(), Error> {
        let wait = || {
            let end = stream.record_event(None)?;
            self.poll(call, Awaited::Stream, || Ok(end.try_is_complete()?))?;
            // A peer that gives up says so first, and only then aborts its kernels, which may let ours end on garbage.
            self.group.links.progress()
        };
        wait().map_err(|fault| self.give_up(call, fault))?;
        self.group.poison().cloned().map_or(Ok(()), Err)
    }

    /// Fails the communicator, and gives its first error. If the monitor was first, `fault` only says that it aborted.
    pub(super) fn give_up(&self, call: Call, fault: Fault) -> Error {
        let error = self.group.fail(call, fault);
        self.group.poison().cloned().unwrap_or(error)
    }

    pub fn abort(&self) {
        if let Some(nccl) = self.nccl() {
            nccl.abort();
        }
    }

    /// Sees this rank's part of all calls to its end, before the rank leaves. Peers' kernels need it.
    pub fn finish(&self) {
        let Some((call, work)) = self.connection.get().and_then(|connection| connection.last_work()) else { return };
        if std::thread::panicking() {
            self.group.fail(call, self.group.departure(Departure::Panicked));
        } else if self.group.poison().is_none()
            && let Err(fault) = self.await_event(call, &work)
        {
            report(format_args!("{}", self.group.fail(call, fault)));
        }
    }

    /// Ends NCCL, once the rank has left.
    pub fn close(&self) {
        let Some(nccl) = self.nccl() else { return };
        let (start, mut state) = (Instant::now(), nccl.finalize().and_then(|()| nccl.is_ready()));
        while state == Ok(false) && start.elapsed() < FLUSH_PATIENCE && !std::thread::panicking() {
            std::thread::sleep(Duration::from_millis(1));
            state = nccl.is_ready();
        }
        if state == Ok(true) { nccl.destroy() } else { nccl.abort() }
    }
}

impl Connection {
    /// The last call's work, unless that has ended.
    pub(super) fn last_work(&self) -> Option<(Call, Arc<CudaEvent>)> {
        let last = lock(&self.unfinished).clone();
        last.filter(|(_, work)| work.context().bind_to_thread().is_err() || !work.is_complete())
    }
}

/// Watches one call's work at a time, until the communicator has failed or is gone.
fn monitor(device: &Weak<Device>, worker: &Worker) -> Option<()> {
    IS_HELPER_THREAD.set(true);
    let mut watched: Option<(Call, Arc<CudaEvent>, Instant)> = None;
    loop {
        std::thread::sleep(PERIOD);
        let device = device.upgrade().filter(|device| device.group.poison().is_none())?;
        let Connection { unfinished, launching, .. } = device.connection.get()?;
        // The calling thread may itself be blocked in the driver, before there is an event to ask about.
        let launch = *lock(launching);
        if let Some((call, since)) = launch {
            device.supervise(call, since, || Ok(lock(launching).is_none_or(|latest| latest.1 != since)));
        }
        watched = watched.or_else(|| lock(unfinished).clone().map(|(call, work)| (call, work, Instant::now())));
        let Some((call, work, since)) = &watched else { continue };
        let has_ended = || {
            let work = work.clone();
            worker.call(DRIVER_PATIENCE, move || work.try_is_complete().map_err(Fault::from)).unwrap_or(Ok(false))
        };
        if device.supervise(*call, *since, has_ended) {
            lock(unfinished).take_if(|(_, last)| Arc::ptr_eq(last, work));
            // Destroying an event is a CUDA call too.
            let ended = watched.take();
            worker.run(move || drop(ended));
        }
    }
}

impl Device {
    pub(super) fn start_monitor(self: &Arc<Self>, context: &Arc<CudaContext>) -> Result<(), Fault> {
        let (device, worker) = (Arc::downgrade(self), start_worker("allhands/events", context)?);
        let thread =
            std::thread::Builder::new().name("allhands/monitor".into()).spawn(move || monitor(&device, &worker));
        thread.map(drop).map_err(|error| Fault::System(format!("cannot start a thread: {}", explain(&error))))
    }

    /// Tells whether the work of `call` has ended, and aborts NCCL if it never will.
    fn supervise(&self, call: Call, since: Instant, has_ended: impl Fn() -> Result<bool, Fault>) -> bool {
        let look = || {
            if has_ended()? {
                return Ok(true);
            }
            // Work that has ended meanwhile is not at fault, and NCCL may have been closed after it.
            let verdict = self.watchdog(call, Awaited::Work).check(since.elapsed());
            verdict.map(|()| false).or_else(|fault| if has_ended()? { Ok(true) } else { Err(fault) })
        };
        look().unwrap_or_else(|fault| {
            // The abort releases a program that may be about to exit, so this is said first.
            if self.group.poison().is_none() {
                let error = self.group.error(call, fault.clone());
                report(format_args!("{error}; NCCL is aborted, so the call's results are not valid"));
            }
            self.group.fail(call, fault);
            false
        })
    }
}
