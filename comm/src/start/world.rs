//! From connected transports to the first communicator.

use std::sync::{Arc, OnceLock};

use allhands_transports::{Cpus, Fault, Link, all_gather, hostname, kernel_id, local};
use bytemuck::{Pod, Zeroable};

use crate::base::{digest, padded, unpadded};
use crate::config::{Rule, Settings};
use crate::group::{Deadline, Job, Members};
use crate::links::{Links, Placement, Topology, group_ranks, list_ranks};
use crate::observe::Observer;
use crate::{Communicator, Error, Operation, Result, Transport, device};

/// What a rank is connected by.
pub(super) struct Connections {
    pub local: local::Group,
    /// The ranks in the job of the ranks of `local`.
    pub local_ranks: Vec<usize>,
    /// The link among all ranks, with the name that settings and paths give it.
    pub network: Option<(Transport, Box<dyn Link>)>,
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
        other => other.to_string(),
    })
}

pub(super) fn assemble(settings: &Settings, connections: Connections) -> Result<Communicator> {
    let Connections { local, local_ranks, network } = connections;
    let (network, link) = network.unzip();
    let mut links = Links::new(local, link);
    let (watch, widest) = (&Deadline::new(settings), links.widest());
    let (rank, size, summary) = (widest.rank(), widest.size(), settings.listing());
    let own = Hello {
        settings: digest(summary.as_bytes()),
        host: local_ranks[0],
        kernel: if links.network.is_some() { digest(kernel_id().as_bytes()) } else { 0 },
        reserved: widest.reserve_id(),
        can_pull: links.pull_obstacle().is_none().into(),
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
    links.leaders = topology
        .link_leaders(rank, links.widest(), |leader| (leader, hellos[leader].reserved), watch)
        .map_err(startup_error)?;
    let (cores, is_oversubscribed) = if size == 1 { (OnceLock::new(), false) } else { share_cores(&hellos, rank) };
    let obstacles = Transport::ALL.iter().map(|&transport| obstacle(transport, network, &links, &hellos)).collect();
    let pull = match links.ranks_are_threads() {
        true => Some(Transport::Threads),
        false => links.pull_obstacle().is_none().then_some(Transport::Cma),
    };
    let mut job = Job {
        settings: settings.clone(),
        placements,
        network,
        pull,
        obstacles,
        cores,
        is_oversubscribed,
        ..Job::default()
    };
    check_settings(&job, topology.hosts.len())?;
    job.observer = Observer::start(settings, &links, &job.placements, watch).map_err(startup_error)?;
    let members = Members { id: 0, origin: None, rank, topology, links, rules: settings.paths.clone() };
    let comm = Communicator::new(Arc::new(job), members, None);
    if rank == 0 && tracing::enabled!(tracing::Level::INFO) {
        log_world(&comm);
    }
    comm.connect_devices().map(|()| comm)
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

/// Why `transport` cannot be had, if it cannot. All ranks come to the same verdict.
fn obstacle(transport: Transport, network: Option<Transport>, links: &Links, hellos: &[Hello]) -> Option<String> {
    let reason = match transport {
        _ if transport.is_for_gpus() => device::OBSTACLE?,
        _ if Some(transport) == network => return None,
        Transport::Mpi if !cfg!(feature = "mpi") => "this program was built without the `mpi` feature of allhands",
        Transport::Mpi => {
            "this job has not started MPI, which takes mpirun or srun and, on one host, a setting that names it at `init`"
        }
        Transport::Custom => "this job was not started by `Builder::init_over`",
        Transport::Cma => {
            let rank = hellos.iter().position(|hello| hello.can_pull == 0)?;
            return Some(links.pull_obstacle().map_or(format!("it fails on the host of rank {rank}"), String::from));
        }
        Transport::Threads if !links.ranks_are_threads() => "the ranks are processes",
        _ => return None,
    };
    Some(reason.into())
}

fn check_settings(job: &Job, hosts: usize) -> Result<()> {
    if let Some(transport) = job.settings.transport.filter(|forced| hosts > 1 && !forced.is_network()) {
        let reason = format!("the ranks are on {hosts} hosts; `auto` uses shared memory within each");
        return Err(Error::Config(format!("ALLHANDS_TRANSPORT asks for {transport}, but {reason}")));
    }
    job.check_rules("ALLHANDS_TRANSPORT", job.settings.forced().map(Rule::everything).as_slice())?;
    job.check_rules("ALLHANDS_PATHS", &job.settings.paths)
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
        if ranks.contains(&rank) && Job::usable_cores() < hellos[rank].cpus.iter().count() {
            fair_quota = Job::usable_cores() / ranks.len();
        }
    }
    ((shares[rank] as usize).min(fair_quota).max(1).into(), shares.iter().any(|&share| share < 1.0))
}

fn log_world(comm: &Communicator) {
    let group = comm.group();
    for host in 0..comm.hosts() {
        let ranks = group.topology.ranks_on(host);
        tracing::info!(target: "allhands", "host {host} ({}) has {}", group.placement(ranks[0]).hostname, list_ranks(ranks));
    }
    if let Some(reason) = group.links.pull_obstacle() {
        tracing::info!(target: "allhands", "cma is not used: {reason}");
    }
    if let Some(gap) = group.job.settings.tuning.gap(comm.size(), comm.hosts()) {
        tracing::info!(target: "allhands", "{gap}");
    }
    for &operation in Operation::WITH_PATHS {
        tracing::info!(target: "allhands", "{operation}: {}", group.tables.all.describe(operation));
    }
}
