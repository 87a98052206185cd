//! Starting a job. This is the one place that names concrete transports.

mod builder;
#[cfg(all(feature = "cli", target_os = "linux"))]
pub mod inspect;
#[cfg(target_os = "linux")]
mod launcher;
#[cfg(target_os = "linux")]
mod launchers;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(target_os = "linux")]
mod processes;
#[cfg(target_os = "linux")]
mod rendezvous;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use allhands_transports::explain;
use allhands_transports::threads::{RankHandle, rank_handles};

pub use builder::Builder;
#[cfg(target_os = "linux")]
pub use launcher::Launcher;
use world::{Connections, startup_error};

use crate::config::Settings;
use crate::group::Deadline;
use crate::group::deadlock::threads::{Role, ThreadRanks};
use crate::{Communicator, Error, Result};

/// Joins the job that `allhands run`, mpirun or srun started this process in. Without a launcher, the job has one rank.
///
/// It is collective, and under a launcher can be called once.
pub fn init() -> Result<Communicator> {
    Builder::new().init()
}

/// Runs `rank` on each of `ranks` new threads, and returns their results in rank order.
///
/// If a rank panics, the others get an error from their next call that needs it, and the result is
/// [`Error::Panicked`].
pub fn spawn<R: Send>(ranks: usize, rank: impl Fn(Communicator) -> R + Sync) -> Result<Vec<R>> {
    Builder::new().spawn(ranks, rank)
}

/// Whether a launcher started this process as a rank.
pub fn launched() -> bool {
    #[cfg(target_os = "linux")]
    return allhands_transports::processes::is_launched() || launchers::Foreign::detect().is_some();
    #[cfg(not(target_os = "linux"))]
    false
}

impl Builder {
    /// [`init`] with these settings.
    pub fn init(&self) -> Result<Communicator> {
        let settings = self.settings()?;
        #[cfg(target_os = "linux")]
        if let Some(connections) = processes::connect(&settings)? {
            return world::assemble(&settings, connections);
        }
        join_threads(&rank_handles(1)[0], 1, &settings)
    }

    /// Joins the processes of this host that give the same `job`, as `rank` of `size`.
    #[cfg(target_os = "linux")]
    pub(crate) fn init_among(&self, job: u64, rank: usize, size: usize) -> Result<Communicator> {
        let settings = self.settings()?;
        let thread_ranks = Arc::new(ThreadRanks::default());
        let _enrolment = thread_ranks.enrol(rank);
        let sockets = processes::meet(job, rank, Some(size), settings.timeout, &settings).map_err(startup_error)?;
        let connections = processes::join(sockets, None, &settings)?;
        world::assemble(&settings, connections).inspect(|comm| thread_ranks.begin(&comm.group().job))
    }

    /// [`spawn`] with these settings.
    pub fn spawn<R: Send>(&self, ranks: usize, rank: impl Fn(Communicator) -> R + Sync) -> Result<Vec<R>> {
        let settings = self.settings()?;
        if ranks == 0 {
            return Err(Error::Config("a job needs at least one rank".into()));
        }
        let (first_panic, thread_ranks, _enrolment) =
            (OnceLock::new(), Arc::new(ThreadRanks::default()), Role::Rank.assume());
        let run = |number: usize, handle: RankHandle| {
            let _enrolment = thread_ranks.enrol(number);
            let comm = join_threads(&handle, ranks, &settings)?;
            let job = comm.group().job.clone();
            thread_ranks.begin(&job);
            catch_unwind(AssertUnwindSafe(|| rank(comm))).map_err(|panic| {
                let error = Error::Panicked { rank: number, message: panic_message(&*panic).into() };
                // A rank that unwraps the news of another's panic is not the cause.
                if !job.has_lost_a_peer.load(Ordering::Relaxed) {
                    first_panic.get_or_init(|| error.clone());
                }
                error
            })
        };
        let results: Vec<Result<R>> = std::thread::scope(|scope| {
            let start = |(number, handle)| {
                let thread = std::thread::Builder::new().name(format!("rank {number}"));
                thread.spawn_scoped(scope, move || run(number, handle)).map_err(|error| explain(&error))
            };
            let threads: Vec<_> = rank_handles(ranks).into_iter().enumerate().map(start).collect();
            let finish = |thread: Result<std::thread::ScopedJoinHandle<'_, _>, String>| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(reason) => Err(Error::Startup(format!("cannot start a thread: {reason}"))),
            };
            threads.into_iter().map(finish).collect()
        });
        first_panic.into_inner().map_or_else(|| results.into_iter().collect(), Err)
    }
}

pub(crate) fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("(no message)")
}

fn join_threads(handle: &RankHandle, ranks: usize, settings: &Settings) -> Result<Communicator> {
    let local = handle.join(&Deadline::new(settings)).map_err(startup_error)?;
    world::assemble(settings, Connections { local, local_ranks: (0..ranks).collect(), network: None })
}
