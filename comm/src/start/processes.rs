//! Connecting ranks that are processes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allhands_transports::processes::{self, SocketRendezvous, Sockets};
use allhands_transports::{Fault, Link};

use super::launchers::Foreign;
use super::world::{Connections, startup_error};
use crate::config::Settings;
use crate::group::Deadline;
use crate::{Error, Result, Transport};

/// How long ranks that should be on one host look for each other before they turn to MPI. They may be in containers
/// that keep them apart, or some may have been told to use MPI.
const MEETING_BEFORE_MPI: Duration = Duration::from_secs(3);

/// Connects this process to the rest of its job, unless it is alone.
pub(super) fn connect(settings: &Settings) -> Result<Option<Connections>> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let launcher = Foreign::detect();
    let size = launcher.as_ref().map_or(Some(1), |launcher| launcher.size);
    let tuned =
        settings.tuning.rules_for(size.unwrap_or(0), 1).iter().any(|rule| rule.transport == Some(Transport::Mpi));
    let wants_mpi = cfg!(feature = "mpi") && (settings.asks_for(Transport::Mpi) || tuned);
    if !processes::is_launched() && size == Some(1) && !wants_mpi {
        return Ok(None);
    }
    if JOINED.swap(true, Ordering::Relaxed) {
        return Err(Error::Startup(
            "this process has already joined its job; `duplicate` makes a second communicator".into(),
        ));
    }
    if processes::is_launched() {
        return join(processes::inherited().map_err(Error::Startup)?, None, settings).map(Some);
    }
    if let Some(Foreign { rank, local_job: Some(name), .. }) = launcher.as_ref().filter(|_| !wants_mpi) {
        let patience = if cfg!(feature = "mpi") { MEETING_BEFORE_MPI } else { settings.timeout };
        match meet(*name, *rank, size, patience, settings) {
            Ok(sockets) => return join(sockets, None, settings).map(Some),
            Err(fault) if !cfg!(feature = "mpi") => return Err(startup_error(fault)),
            Err(fault) => tracing::info!(target: "allhands", "rank {rank} turns to MPI: {fault}"),
        }
    }
    #[cfg(feature = "mpi")]
    return super::mpi::connect(launcher.as_ref(), settings).map(Some);
    #[cfg(not(feature = "mpi"))]
    Err(Error::Startup(format!(
        "{} started ranks that are not all known to be on this host; to reach them, build with the `mpi` feature",
        launcher.map_or("a launcher", |launcher| launcher.name)
    )))
}

/// Only the server gives up early, after `patience`, and the others with it, so either all meet or none does.
pub(super) fn meet(
    name: u64,
    rank: usize,
    size: Option<usize>,
    patience: Duration,
    settings: &Settings,
) -> Result<Sockets, Fault> {
    let local = SocketRendezvous::open(name, rank)?;
    let watch = &Deadline { timeout: if local.is_server { patience } else { settings.timeout }, settings };
    local.connect(watch)?;
    local.finish(size, watch)
}

pub(super) fn join(
    sockets: Sockets,
    network: Option<(Transport, Box<dyn Link>)>,
    settings: &Settings,
) -> Result<Connections> {
    let local_ranks = sockets.job_ranks.clone();
    let try_cma = settings.transport.is_none() || settings.asks_for(Transport::Cma);
    let local = sockets.join(try_cma, &Deadline::new(settings)).map_err(startup_error)?;
    Ok(Connections { local, local_ranks, network })
}
