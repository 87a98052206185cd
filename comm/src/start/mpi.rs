//! Connecting ranks through MPI.

use allhands_transports::Link as _;
use allhands_transports::mpi::{Group, library_version};

use super::Builder;
use super::launchers::{Foreign, OPEN_MPI};
use super::rendezvous::connect_over;
use super::world::{self, Connections, startup_error};
use crate::config::Settings;
use crate::group::deadlock::threads::starting_library;
use crate::{Communicator, Error, Result, Transport, mpi};

impl Builder {
    /// Makes a communicator of the ranks of `parent`, for a program that already uses MPI. It is collective.
    ///
    /// `parent` is duplicated, and MPI stays the program's to finalise. Unless it was initialised with
    /// `MPI_THREAD_MULTIPLE`, only the calling thread may use the result, non-blocking collectives run when they are
    /// started, and non-blocking messages move only while they are waited for.
    pub fn init_on(&self, parent: &mpi::topology::SimpleCommunicator) -> Result<Communicator> {
        let settings = self.settings()?;
        let connections =
            connect_hosts(Group::join(Some(parent), settings.timeout).map_err(startup_error)?, &settings)?;
        world::assemble(&settings, connections)
    }
}

/// Connects all processes of the job.
pub(super) fn connect(launcher: Option<&Foreign>, settings: &Settings) -> Result<Connections> {
    // MPICH aborts under that launcher unless it was built for PMIx, which cannot be asked.
    if launcher.is_some_and(|launcher| launcher.name == OPEN_MPI) && library_version().contains("MPICH") {
        allhands_transports::report(format_args!(
            "{OPEN_MPI} started a program that has loaded {}; it is not that library's launcher",
            library_version()
        ));
    }
    let world = starting_library(|| Group::join(None, settings.timeout)).map_err(startup_error)?;
    let misses =
        |launcher: &&Foreign| launcher.size.is_some_and(|size| size != world.size()) || launcher.rank >= world.size();
    if let Some(launcher) = launcher.filter(misses) {
        return Err(Error::Startup(format!(
            "{} started several ranks, but the MPI library sees {}, so it is not that library's launcher; this program \
             has loaded {}. Use the mpirun that came with it, or the `srun --mpi=` that it was built for",
            launcher.name,
            world.size(),
            library_version()
        )));
    }
    connect_hosts(world, settings)
}

fn connect_hosts(world: Group, settings: &Settings) -> Result<Connections> {
    if world.rank() == 0 {
        tracing::info!(target: "allhands", "the MPI library is {}", library_version());
    }
    connect_over(Transport::Mpi, Box::new(world), settings)
}
