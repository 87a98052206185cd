//! From connected transports to the first communicator.

use std::sync::{Arc, Mutex, OnceLock};

use allhands_transports::{Cpus, Fault, Transport, all_gather, hostname, kernel_id, local};
use bytemuck::{Pod, Zeroable};

use super::Settings;
use crate::agreement::digest;
use crate::communicator::{Job, Links};
use crate::observe::Observer;
use crate::path::Rule;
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
        other => other.to_string(),
    })
}

/// The cores that this process may use, with its affinity and its cgroup's quota taken into account.
pub(crate) fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

pub(crate) fn unpadded(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

pub(super) fn assemble(settings: Settings, connections: Connections) -> Result<Communicator> {
    let Connections { local, local_ranks, network } = connections;
    let mut links = Links { local, network, leaders: None };
    let (watch, widest) = (&Deadline(settings.timeout), links.widest());
    let (rank, size, summary) = (widest.rank(), widest.size(), settings.listing());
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
    if topology.has_two_levels() && topology.position[rank] == 0 {
        let leaders: Vec<(usize, u64)> = topology.leaders().map(|leader| (leader, hellos[leader].reserved)).collect();
        links.leaders = Some(links.widest().subgroup(&leaders, watch).map_err(startup_error)?);
    }
    let (cores, crowded) = if size == 1 { (OnceLock::new(), false) } else { share_cores(&hellos, rank) };
    let obstacles = crate::Transport::ALL.iter().map(|&transport| obstacle(transport, &links, &hellos)).collect();
    let mut job = Job {
        settings,
        placements,
        obstacles,
        cores,
        crowded,
        roll_call: Mutex::default(),
        detector: Default::default(),
        observer: None,
        has_lost_a_peer: false.into(),
        pauses: Default::default(),
        #[cfg(feature = "nccl")]
        gpu: OnceLock::new(),
    };
    job.check_settings(topology.hosts.len())?;
    job.observer = Observer::start(&job.settings, &links, &job.placements, watch).map_err(startup_error)?;
    let rules = job.settings.paths.clone();
    let comm = Communicator::new(Arc::new(job), 0, None, rank, topology, links, rules);
    if rank == 0 && tracing::enabled!(tracing::Level::INFO) {
        log_world(&comm);
    }
    comm.ready()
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
fn obstacle(transport: crate::Transport, links: &Links, hellos: &[Hello]) -> Option<String> {
    use crate::Transport::{Cma, Mpi, Threads};
    match transport {
        _ if transport.is_for_gpus() && !cfg!(feature = "nccl") => {
            Some("this program was built without the `nccl` feature of allhands".into())
        }
        Mpi if !cfg!(feature = "mpi") => Some("this program was built without the `mpi` feature of allhands".into()),
        Mpi if links.network.is_none() => Some(
            "this job has not started MPI, which takes mpirun or srun and, on one host, a setting that names it at `init`"
                .into(),
        ),
        Cma => hellos.iter().position(|hello| hello.can_pull == 0).map(|rank| {
            links.local.pull_obstacle().map_or(format!("it fails on the host of rank {rank}"), String::from)
        }),
        Threads if !links.local.is_threads() => Some("the ranks are processes".into()),
        _ => None,
    }
}

impl Job {
    /// Fails if `rules`, which come from `source`, ask for a transport that cannot be had.
    pub fn check_rules(&self, source: &str, rules: &[Rule]) -> Result<()> {
        rules.iter().filter_map(|rule| rule.transport).try_for_each(|transport| {
            match &self.obstacles[transport as usize] {
                Some(reason) => Err(Error::Config(format!("{source} asks for {transport}, but {reason}"))),
                None => Ok(()),
            }
        })
    }

    fn check_settings(&self, hosts: usize) -> Result<()> {
        let forced = self.settings.transport;
        if let Some(transport) = forced.filter(|&forced| hosts > 1 && forced != crate::Transport::Mpi) {
            let reason = format!("the ranks are on {hosts} hosts; `auto` uses shared memory within each");
            return Err(Error::Config(format!("ALLHANDS_TRANSPORT asks for {transport}, but {reason}")));
        }
        self.check_rules("ALLHANDS_TRANSPORT", self.settings.forced().map(Rule::everything).as_slice())?;
        self.check_rules("ALLHANDS_PATHS", &self.settings.paths)
    }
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
    if let Some(gap) = core.job.settings.tuning.gap(comm.size(), comm.hosts()) {
        tracing::info!(target: "allhands", "{gap}");
    }
    for &operation in Operation::WITH_PATHS {
        tracing::info!(target: "allhands", "{operation}: {}", core.tables.all.describe(operation));
    }
}
