//! Connecting ranks that are processes.

use std::sync::atomic::{AtomicBool, Ordering};

use allhands_transports::Fault;
use allhands_transports::processes::{self, Meeting, Sockets};

use super::Settings;
use super::launchers::Foreign;
use super::world::{Connections, startup_error};
use crate::watch::Deadline;
use crate::{Error, Result, Transport};

/// Connects this process to the rest of its job, unless it is alone.
pub(super) fn connect(settings: &Settings) -> Result<Option<Connections>> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let foreign = Foreign::detect();
    if !processes::is_launched() && foreign.as_ref().is_none_or(|launcher| launcher.size == Some(1)) {
        return Ok(None);
    }
    if JOINED.swap(true, Ordering::Relaxed) {
        return Err(Error::Startup(
            "this process has already joined its job; `duplicate` makes a second communicator".into(),
        ));
    }
    let sockets = match foreign.filter(|_| !processes::is_launched()) {
        None => processes::inherited().map_err(Error::Startup)?,
        Some(launcher @ Foreign { local_job: Some(name), .. }) => {
            meet(&launcher, name, &Deadline(settings.timeout)).map_err(startup_error)?
        }
        Some(launcher) => {
            return Err(Error::Startup(format!(
                "{} started ranks that are not all known to be on this host; to reach them, build with the `mpi` feature",
                launcher.name
            )));
        }
    };
    join(sockets, settings).map(Some).map_err(startup_error)
}

fn meet(launcher: &Foreign, name: u64, watch: &Deadline) -> Result<Sockets, Fault> {
    let meeting = Meeting::open(name, launcher.rank)?;
    meeting.knock(watch)?;
    meeting.close(launcher.size, watch)
}

fn join(sockets: Sockets, settings: &Settings) -> Result<Connections, Fault> {
    let local_ranks = sockets.job_ranks().to_vec();
    let try_cma = settings.transport != Some(Transport::Shm) || settings.demand_for(Transport::Cma).is_some();
    Ok(Connections { local: sockets.join(try_cma, &Deadline(settings.timeout))?, local_ranks, network: None })
}
