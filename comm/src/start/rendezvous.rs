//! Connecting processes that can already exchange a few bytes, through a network or through a [`Rendezvous`].

use std::sync::LazyLock;

use allhands_transports::processes::{SocketRendezvous, Sockets, random_word};
use allhands_transports::{Fault, Link, all_gather};

use super::world::{self, Connections, startup_error};
use super::{Builder, processes};
use crate::base::{padded, unpadded};
use crate::config::Settings;
use crate::group::Deadline;
use crate::links::{Rendezvous, group_ranks, list_ranks};
use crate::{Communicator, Error, Result, Transport};

/// What each rank contributes to an all-gather while the ranks meet.
type Word = [u8; 32];

impl Builder {
    /// Makes a communicator of the processes that meet through `rendezvous`, whatever has started them. It is
    /// collective. They must all be able to share memory.
    pub fn init_with(&self, rendezvous: &dyn Rendezvous) -> Result<Communicator> {
        let (settings, rank, size) = (self.settings()?, rendezvous.rank(), rendezvous.size());
        let gather = |own: Word| match rendezvous.all_gather(&own) {
            Ok(all) if rank < size && size.checked_mul(own.len()) == Some(all.len()) => Ok(all.as_chunks().0.to_vec()),
            Ok(all) => Err(Fault::System(format!(
                "the rendezvous gave rank {rank} of {size} {} bytes for {}",
                all.len(),
                own.len()
            ))),
            Err(error) => Err(Fault::System(format!("the rendezvous failed: {error}"))),
        };
        let sockets = find_host(rank, &gather, true, &settings)?;
        if sockets.job_ranks.len() != size {
            let here = list_ranks(&sockets.job_ranks);
            return Err(Error::Startup(format!(
                "only {here} of {size} can share memory here, and a rendezvous is no network"
            )));
        }
        world::assemble(&settings, processes::join(sockets, None, &settings)?)
    }

    /// Makes a communicator of the processes that `network` links. It is collective.
    ///
    /// Those of one host share memory, and the network carries the rest. Settings and paths call it `custom`.
    ///
    /// # Safety
    /// On all ranks, `network` and the links and mailboxes that it makes do what their traits say. Ranks read each
    /// other's memory once a round has reported that their calls agree.
    pub unsafe fn init_over(&self, network: Box<dyn Link>) -> Result<Communicator> {
        let settings = self.settings()?;
        let (size, lacks_uplink) = (network.size(), network.uplink().is_none());
        let connections = connect_over(Transport::Custom, network, &settings)?;
        if (settings.trace.is_some() || settings.summary) && lacks_uplink && connections.local_ranks.len() < size {
            return Err(Error::Config(
                "a timeline or a summary of several hosts needs a network with an uplink".into(),
            ));
        }
        world::assemble(&settings, connections)
    }
}

/// Connects the ranks of `network`, which paths call `name`.
pub(super) fn connect_over(name: Transport, network: Box<dyn Link>, settings: &Settings) -> Result<Connections> {
    // With a network forced, each rank counts as a host of its own.
    let shares_memory = !settings.transport.is_some_and(Transport::is_network);
    let gather = |own| all_gather(&*network, own, &Deadline::new(settings));
    let sockets = find_host(network.rank(), &gather, shares_memory, settings)?;
    processes::join(sockets, Some((name, network)), settings)
}

/// Finds the ranks that share memory with `rank`, which are no others unless it `shares_memory`.
fn find_host(
    rank: usize,
    all_gather: &dyn Fn(Word) -> Result<Vec<Word>, Fault>,
    shares_memory: bool,
    settings: &Settings,
) -> Result<Sockets> {
    let versions = all_gather(padded(env!("CARGO_PKG_VERSION"))).map_err(startup_error)?;
    if let [(first, ranks), (second, others), ..] =
        &group_ranks(versions.iter().map(|text| unpadded(text)).enumerate())[..]
    {
        let (ranks, others) = (list_ranks(ranks), list_ranks(others));
        return Err(Error::Config(format!(
            "the ranks' versions differ: allhands {first} on {ranks}, but {second} on {others}"
        )));
    }
    let meet = || {
        let (watch, barrier) = (&Deadline::new(settings), || all_gather(Word::default()).map(drop));
        // Process ids repeat across hosts, and a fork copies the random number, so it takes both to name a process.
        static PROCESS: LazyLock<Result<u64, Fault>> = LazyLock::new(random_word);
        let own = [random_word()?, PROCESS.clone()?, std::process::id().into(), 0];
        let all: Vec<[u64; 4]> = bytemuck::pod_collect_to_vec(&all_gather(bytemuck::cast(own))?);
        let processes = group_ranks(all.iter().map(|[_, process @ ..]| process).enumerate());
        // A process cannot see its own locks, so two ranks in one would take each other for dead.
        if let Some((_, ranks)) = processes.iter().find(|(_, ranks)| shares_memory && ranks.len() > 1) {
            return Err(Fault::System(format!("{} are in one process; `spawn` starts threads", list_ranks(ranks))));
        }
        // Rank 0 has drawn the name of the socket at which each host's ranks meet.
        let local = shares_memory.then(|| SocketRendezvous::open(all[0][0], rank)).transpose()?;
        barrier()?;
        local.iter().try_for_each(|local| local.connect(watch))?;
        barrier()?;
        local.map_or_else(|| Sockets::alone(rank), |local| local.finish(None, watch))
    };
    meet().map_err(startup_error)
}
