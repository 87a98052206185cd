//! The thread that initialises MPI, and is kept to finalise it.
//!
//! MPI asks that one thread does both. A program may call `init` in one thread and exit from another, so it is ours.

use std::sync::LazyLock;
use std::time::Duration;

use rustix::thread::{sched_getaffinity, sched_setaffinity};

use crate::{Fault, Worker};

/// As much as a process's first thread usually has, which is what MPI libraries are tested with.
const STACK: usize = 8 << 20;

static THREAD: LazyLock<Result<Worker, Fault>> = LazyLock::new(|| {
    Worker::spawn(std::thread::Builder::new().name("allhands/mpi".into()).stack_size(STACK)).map_err(Fault::no_thread)
});

/// Runs `task` there, and waits for it.
pub(super) fn run<R: Send + 'static>(task: impl FnOnce() -> Result<R, Fault> + Send + 'static) -> Result<R, Fault> {
    let outcome = THREAD.as_ref().map_err(Fault::clone)?.call(Duration::MAX, task);
    outcome.ok_or_else(|| Fault::System("MPI's main thread has ended".into()))?
}

/// As [`run`], for `MPI_Init`. Some libraries bind the thread that calls it to the rank's cores, so the calling thread
/// takes that binding over.
pub(super) fn start<R: Send + 'static>(init: fn() -> Result<R, Fault>) -> Result<R, Fault> {
    let (outcome, cores) = run(move || Ok((init()?, sched_getaffinity(None))))?;
    let _only_costs_speed = cores.and_then(|cores| sched_setaffinity(None, &cores));
    Ok(outcome)
}
