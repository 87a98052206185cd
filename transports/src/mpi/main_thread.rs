//! The thread that initialises MPI, and is kept to finalise it.
//!
//! MPI asks that one thread does both. A program may call `init` in one thread and exit from another, so it is ours.

use std::sync::{OnceLock, mpsc};

use crate::Fault;

type Task = Box<dyn FnOnce() + Send>;

/// As much as a process's first thread usually has, which is what MPI libraries are tested with.
const STACK: usize = 8 << 20;

static THREAD: OnceLock<Result<mpsc::Sender<Task>, Fault>> = OnceLock::new();

/// Runs `task` there, and waits for it.
pub(super) fn run<R: Send + 'static>(task: impl FnOnce() -> Result<R, Fault> + Send + 'static) -> Result<R, Fault> {
    let spawn = || {
        let (sender, tasks) = mpsc::channel::<Task>();
        let builder = std::thread::Builder::new().name("allhands/mpi".into()).stack_size(STACK);
        let thread = builder.spawn(move || tasks.into_iter().for_each(|task| task()));
        thread.map(|_| sender).map_err(|error| Fault::refused("starting a thread", error))
    };
    let (sender, outcome) = mpsc::channel();
    let thread = THREAD.get_or_init(spawn).as_ref().map_err(Fault::clone)?;
    let _or_no_outcome_comes = thread.send(Box::new(move || drop(sender.send(task()))));
    outcome.recv().map_err(|error| Fault::system("MPI's main thread has ended", error))?
}

/// As [`run`], for `MPI_Init`. Some libraries bind the thread that calls it to the rank's cores, so the calling thread
/// takes that binding over.
pub(super) fn start<R: Send + 'static>(init: fn() -> Result<R, Fault>) -> Result<R, Fault> {
    const LEN: usize = size_of::<libc::cpu_set_t>();
    let (outcome, cores) = run(move || {
        let outcome = init()?;
        // SAFETY: the set is plain data, and is as long as is said.
        unsafe {
            let mut cores: libc::cpu_set_t = std::mem::zeroed();
            Ok((outcome, (libc::sched_getaffinity(0, LEN, &mut cores) == 0).then_some(cores)))
        }
    })?;
    // SAFETY: as above.
    let _only_costs_speed = cores.map(|cores| unsafe { libc::sched_setaffinity(0, LEN, &cores) });
    Ok(outcome)
}
