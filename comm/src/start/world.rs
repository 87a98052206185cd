//! From connected transports to the first communicator.

use std::sync::{Arc, Mutex, OnceLock};

use allhands_transports::{Cpus, Fault, Transport, all_gather, hostname, kernel_id, local};
use bytemuck::{Pod, Zeroable};

use super::Settings;
use crate::agreement::digest;
use crate::communicator::{Job, Links};
use crate::topology::{Placement, Topology, group_ranks, list_ranks};
use crate::watch::Deadline;
use crate::{Communicator, Error, Operation, Result};

/// What a rank is connected by.
pub(super) struct Connections {
    pub local: local::Group,
    /// The ranks in the job of the ranks of `local`.
    pub local_ranks: Vec<usize>,
    pub network: Option<Box<dyn Transport>>,
}

/// What each rank tells all others at the start.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    settings: u64,
    /// The first rank that it shares memory with.
    host: usize,
    kernel: u64,
    /// What it reserved for the leaders' group.
    reserved: u64,
    can_pull: u64,
    cpus: Cpus,
    hostname: [u8; 64],
}

pub(super) fn startup_error(fault: Fault) -> Error {
    Error::Startup(match fault {
        Fault::Gone { rank, .. } => format!("rank {rank} ended before the job had started"),
        Fault::TimedOut { report: text, .. } | Fault::System(text) => text,
    })
}

/// The cores that this process may use, with its affinity and its cgroup's quota taken into account.
pub(crate) fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn unpadded(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

pub(super) fn assemble(settings: Settings, connections: Connections) -> Result<Communicator> {
    let Connections { local, local_ranks, network } = connections;
    let mut links = Links { local, network, leaders: None };
    let (watch, widest) = (&Deadline(settings.timeout), links.widest());
    let (rank, size, summary) = (widest.rank(), widest.size(), settings.summary());
    let own = Hello {
        settings: digest(summary.as_bytes()),
        host: local_ranks[0],
        kernel: if links.network.is_some() { digest(kernel_id().as_bytes()) } else { 0 },
        reserved: widest.reserve(),
        can_pull: links.local.pull_obstacle().is_none().into(),
        cpus: if size > 1 { Cpus::allowed() } else { Cpus::default() },
        hostname: padded(&hostname()),
    };
    let hellos = all_gather(widest, own, watch).map_err(startup_error)?;
    if hellos.iter().any(|hello| hello.settings != own.settings) {
        let summaries = all_gather(widest, padded::<2048>(&summary), watch).map_err(startup_error)?;
        return Err(settings_differ(&summaries.iter().map(|summary| unpadded(summary)).collect::<Vec<_>>()));
    }
    let place = |hello: &Hello| Placement {
        hostname: unpadded(&hello.hostname),
        host: hello.host,
        memory_pool: hello.kernel ^ if links.network.is_some() { digest(&hello.hostname) } else { 0 },
    };
    let placements: Vec<Placement> = hellos.iter().map(place).collect();
    let topology = Topology::new((0..size).collect(), &placements);
    check_demands(&settings, &links, &hellos, topology.hosts.len())?;
    if topology.has_two_levels() && topology.position[rank] == 0 {
        let leaders: Vec<(usize, u64)> = topology.leaders().map(|leader| (leader, hellos[leader].reserved)).collect();
        links.leaders = Some(links.widest().subgroup(&leaders, watch).map_err(startup_error)?);
    }
    let (cores, crowded) = if size == 1 { (OnceLock::new(), false) } else { share_cores(&hellos, rank) };
    let job = Job { settings, placements, cores, crowded, roll_call: Mutex::default() };
    let comm = Communicator::new(Arc::new(job), 0, rank, topology, links);
    if rank == 0 && tracing::enabled!(tracing::Level::INFO) {
        log_world(&comm);
    }
    Ok(comm)
}

fn settings_differ(summaries: &[String]) -> Error {
    let line =
        |index| group_ranks(summaries.iter().map(|summary| summary.lines().nth(index).unwrap_or("")).enumerate());
    let groups = (0..summaries[0].lines().count()).map(line).find(|groups| groups.len() > 1).unwrap_or_default();
    let sides: Vec<String> =
        groups.iter().map(|(setting, ranks)| format!("{setting} on {}", list_ranks(ranks))).collect();
    let difference = if sides.is_empty() { "the later rules of ALLHANDS_PATHS".into() } else { sides.join(", but ") };
    Error::Config(format!("the ranks' settings differ: {difference}"))
}

/// Fails, on all ranks alike, if the settings ask for a transport that cannot be had.
fn check_demands(settings: &Settings, links: &Links, hellos: &[Hello], hosts: usize) -> Result<()> {
    use crate::Transport::{Cma, Mpi, Shm, Threads};
    let unable = hellos.iter().position(|hello| hello.can_pull == 0);
    let obstacle = |transport| match transport {
        Mpi if links.network.is_none() => Some(super::MPI_OBSTACLE.into()),
        Shm | Cma if hosts > 1 && settings.transport == Some(transport) => {
            Some(format!("the ranks are on {hosts} hosts; `auto` uses it within each"))
        }
        Cma => unable.map(|rank| {
            links.local.pull_obstacle().map_or(format!("it fails on the host of rank {rank}"), String::from)
        }),
        Threads if !links.local.is_threads() => Some("the ranks are processes".into()),
        _ => None,
    };
    crate::Transport::ALL.iter().try_for_each(|&transport| {
        match settings.demand_for(transport).zip(obstacle(transport)) {
            Some((setting, reason)) => Err(Error::Config(format!("{setting} asks for {transport}, but {reason}"))),
            None => Ok(()),
        }
    })
}

/// The cores that fall to `rank`, and whether any rank has less than one. Each CPU is shared by those allowed on it.
fn share_cores(hellos: &[Hello], rank: usize) -> (OnceLock<usize>, bool) {
    let mut shares = vec![0.0; hellos.len()];
    let mut fair_quota = usize::MAX;
    for (_, ranks) in group_ranks(hellos.iter().map(|hello| hello.kernel).enumerate()) {
        let mut users = Vec::new();
        for cpu in ranks.iter().flat_map(|&rank| hellos[rank].cpus.iter()) {
            users.resize(users.len().max(cpu + 1), 0.0);
            users[cpu] += 1.0;
        }
        ranks
            .iter()
            .for_each(|&rank| shares[rank] = hellos[rank].cpus.iter().map(|cpu| 1.0 / users[cpu]).sum::<f64>() + 1e-6);
        if ranks.contains(&rank) && usable_cores() < hellos[rank].cpus.iter().count() {
            fair_quota = usable_cores() / ranks.len();
        }
    }
    ((shares[rank] as usize).min(fair_quota).max(1).into(), shares.iter().any(|&share| share < 1.0))
}

fn log_world(comm: &Communicator) {
    let core = &comm.core;
    for host in 0..comm.hosts() {
        let ranks = core.topology.ranks_on(host);
        tracing::info!(target: "allhands", "host {host} ({}) has {}", core.placement(ranks[0]).hostname, list_ranks(ranks));
    }
    if let Some(reason) = core.links.local.pull_obstacle() {
        tracing::info!(target: "allhands", "cma is not used: {reason}");
    }
    for &operation in Operation::WITH_PATHS {
        tracing::info!(target: "allhands", "{operation}: {}", core.tables.all.describe(operation));
    }
}
