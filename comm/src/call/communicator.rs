//! The communicator, and the state behind it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allhands_transports::{Departure, Fault, Transport, local, lock};

use crate::algorithms::{Traffic, Workspace};
use crate::callers::{Callers, PauseBudget};
use crate::deadlock::Detector;
use crate::key::Key;
use crate::leaving::Leaving;
use crate::messages::Engine;
use crate::observe::Observer;
use crate::path::{Rule, Tables};
use crate::request::Background;
use crate::start::Settings;
use crate::topology::{Placement, Topology, list_ranks};
use crate::watch::RollCall;
use crate::{Call, Error, Operation, Path, Result};

/// What all communicators of one rank have in common.
pub(crate) struct Job {
    pub settings: Settings,
    pub placements: Vec<Placement>,
    /// For each transport, why it cannot be had.
    pub obstacles: Vec<Option<String>>,
    pub cores: OnceLock<usize>,
    /// Some ranks of the job have less than a core each. It is the same on all ranks.
    pub crowded: bool,
    pub roll_call: Mutex<RollCall>,
    pub detector: Detector,
    pub observer: Option<Arc<Observer>>,
    /// Set once one of this rank's calls has failed because another rank was gone.
    pub has_lost_a_peer: AtomicBool,
    pub pauses: PauseBudget,
    /// The GPU that falls to this rank, once it has been asked for.
    #[cfg(feature = "nccl")]
    pub gpu: OnceLock<Result<Arc<crate::cudarc::driver::CudaContext>>>,
}

impl Job {
    /// In words, a rank that has crashed out of one of this rank's communicators on its host.
    fn first_crash(&self) -> Option<String> {
        let crash = self.detector.communicators().iter().find_map(|core| core.links.local.crash())?;
        Some(format!("before that, world {crash}"))
    }
}

/// A communicator's transports. On each host its ranks keep their order.
pub(crate) struct Links {
    /// The ranks of this host.
    pub local: local::Group,
    /// All ranks, if the job has a network library.
    pub network: Option<Box<dyn Transport>>,
    /// The leaders of all hosts, if this rank is one and the communicator has two levels.
    pub leaders: Option<Box<dyn Transport>>,
}

impl Links {
    pub fn all(&self) -> impl Iterator<Item = &dyn Transport> {
        [&self.local as &dyn Transport].into_iter().chain(self.network.as_deref()).chain(self.leaders.as_deref())
    }

    /// The transport that reaches all ranks.
    pub fn widest(&self) -> &dyn Transport {
        self.network.as_deref().unwrap_or(&self.local)
    }
}

/// One rank's state of one communicator, shared with its helper threads.
pub(crate) struct Core {
    pub job: Arc<Job>,
    /// The job's, where a call finds it with one load.
    pub observer: Option<Arc<Observer>>,
    /// The same on all ranks, and different for each communicator of the job.
    pub id: u64,
    /// The call that made it, unless it is the world.
    pub origin: Option<Call>,
    pub rank: usize,
    pub topology: Topology,
    pub links: Links,
    /// The path rules that were given for it, which its children inherit.
    pub rules: Vec<Rule>,
    pub tables: Tables,
    /// How many collectives have been called, and their working memory. Only a collective may lock it: one that finds
    /// it locked takes the holder for a second caller.
    pub collectives: Mutex<(u64, Workspace)>,
    /// What this rank has begun, where any thread can read it. Only a grid's communicator has halo exchanges, by peer.
    pub collectives_begun: AtomicU64,
    pub shrinks_begun: AtomicU64,
    pub halo_posts: OnceLock<Arc<Mutex<Vec<u64>>>>,
    pub callers: Callers,
    pub messages: Mutex<Engine>,
    pub background: Background,
    /// For requests to share, even those that a started collective makes.
    pub membership: OnceLock<Weak<Membership>>,
    pub leaving: Leaving,
    pub poison: OnceLock<Error>,
    /// Present once a test has asked for it, since it is not worth counting otherwise.
    pub traffic: OnceLock<Mutex<Traffic>>,
    /// What carries device buffers, once the ranks have set that up together.
    #[cfg(feature = "nccl")]
    pub gpus: OnceLock<crate::gpu::Connection>,
}

impl Core {
    pub fn size(&self) -> usize {
        self.topology.job_ranks.len()
    }

    pub fn placement(&self, rank: usize) -> &Placement {
        &self.job.placements[self.topology.job_ranks[rank]]
    }

    pub fn job_rank(&self) -> usize {
        self.topology.job_ranks[self.rank]
    }

    /// Ranks for a message that ranks of other communicators may read, by their numbers in the job.
    pub fn world_ranks(&self, ranks: &[usize]) -> String {
        let mut ranks: Vec<usize> = ranks.iter().map(|&rank| self.topology.job_ranks[rank]).collect();
        ranks.sort_unstable();
        format!("{}{}", if self.origin.is_some() { "world " } else { "" }, list_ranks(&ranks))
    }

    /// The communicator, for a message.
    pub fn title(&self) -> String {
        let made = |Call { site, .. }: Call| format!("the communicator made at {}:{}", site.file(), site.line());
        self.origin.map_or("the world communicator".into(), made)
    }

    /// Rising ranks that a message is about, with their host if they have only one. Outside the world, it also gives
    /// the communicator and their world ranks.
    pub fn name(&self, ranks: &[usize]) -> String {
        let host = &self.placement(ranks[0]).hostname;
        let one_host = ranks.iter().all(|&rank| self.placement(rank).hostname == *host);
        match (self.origin, one_host) {
            (None, false) => list_ranks(ranks),
            (None, true) => format!("{} (host {host})", list_ranks(ranks)),
            (Some(_), _) => {
                let host = if one_host { format!(", host {host}") } else { String::new() };
                format!("{} ({}{host}) of {}", list_ranks(ranks), self.world_ranks(ranks), self.title())
            }
        }
    }

    /// Whether this process is a forked child of the rank, which must do nothing that peers would see.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.links.local.is_inherited()
    }

    #[inline]
    pub fn ensure_not_inherited(&self, call: Call) -> Result<()> {
        if !self.is_inherited() {
            return Ok(());
        }
        let detail = "the child of a fork cannot use its parent's communicator".into();
        Err(Error::InvalidArgument { call, rank: self.rank, detail })
    }

    #[inline]
    pub fn ensure_healthy(&self, call: Call) -> Result<()> {
        self.ensure_not_inherited(call)?;
        self.poison
            .get()
            .map_or(Ok(()), |cause| Err(self.note_error(Error::Poisoned { call, cause: Box::new(cause.clone()) })))
    }

    /// Gives the communicator up, on all its transports.
    #[cold]
    pub fn fail(&self, call: Call, fault: Fault) -> Error {
        let error = self.error(call, self.links.all().fold(fault, |fault, link| link.fail(fault)));
        self.poison.get_or_init(|| error.clone());
        #[cfg(feature = "nccl")]
        self.abort_nccl();
        if matches!(error, Error::RankLost { rank, .. } if rank != self.rank) {
            self.job.has_lost_a_peer.store(true, Ordering::Relaxed);
        }
        self.note_error(error)
    }

    pub fn error(&self, call: Call, fault: Fault) -> Error {
        match fault {
            Fault::Gone { rank: job_rank, how } => match self.topology.job_ranks.iter().position(|&r| r == job_rank) {
                Some(rank) => {
                    let (host, detail) =
                        (self.placement(rank).hostname.clone(), format!("{} {how}", self.name(&[rank])));
                    let error = Error::RankLost { call, rank, host, how, detail };
                    if how == Departure::Shrinking { error.noting(self.job.first_crash()) } else { error }
                }
                None => Error::System { call, detail: format!("world rank {job_rank} {how}") },
            },
            Fault::TimedOut { missing, report } => Error::Timeout { call, missing, report },
            Fault::System(detail) => Error::System { call, detail },
        }
    }
}

/// Keeps this rank in the communicator. The communicator and its unfinished requests share it.
pub(crate) struct Membership(Arc<Core>);

impl Drop for Membership {
    fn drop(&mut self) {
        if self.0.is_inherited() {
            // Dropping the transports would call MPI and NCCL in the parent's name.
            return std::mem::forget(self.0.clone());
        }
        if !std::thread::panicking() {
            self.0.finish_calls();
        }
        self.0.background.stop();
        self.0.abandon_messages();
        #[cfg(feature = "nccl")]
        self.0.finish_device_work();
        self.0.links.all().for_each(Transport::leave);
        #[cfg(feature = "nccl")]
        self.0.close_nccl();
        self.0.observer.iter().for_each(|observer| observer.leave());
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        match (&self.membership, &self.key) {
            (None, _) | (_, Some(_)) => {}
            _ if self.core.is_inherited() => {}
            _ if std::thread::panicking() => self.core.links.all().for_each(Transport::leave),
            (Some(membership), None) if Arc::strong_count(membership) > 1 => self.linger(),
            (Some(_), None) => {}
        }
    }
}

/// One rank's handle on a group of ranks that make collective calls together.
///
/// Every rank must make the same collective calls in the same order. Each call checks that they do.
///
/// Any threads may send and receive at once, but they must take turns with collectives. Otherwise all ranks get
/// [`Error::ConcurrentCalls`], so threads that work independently each use a [`duplicate`](Self::duplicate). A thread
/// may follow another's unfinished, started collective if the two differ in their place in the source or in their
/// [key](Self::keyed), and all ranks make them from the same places.
///
/// Once it and all its requests have been dropped, the other ranks learn that this one has left. Non-blocking
/// collectives and sends that nobody waited for go on first, until they have made no progress for half a second; peers
/// that come later get an error.
pub struct Communicator {
    pub(crate) core: Arc<Core>,
    /// Absent in the handle that a helper thread lends to a non-blocking call.
    pub(crate) membership: Option<Arc<Membership>>,
    /// Present only in a further handle, whose drop means nothing.
    pub(crate) key: Option<Arc<Key>>,
}

impl Communicator {
    pub(crate) fn new(
        job: Arc<Job>,
        id: u64,
        origin: Option<Call>,
        rank: usize,
        topology: Topology,
        links: Links,
        rules: Vec<Rule>,
    ) -> Self {
        let tables = Tables::new(&job, &rules, &topology, &links);
        job.observer.iter().for_each(|observer| observer.join());
        let core = Arc::new(Core {
            observer: job.observer.clone(),
            messages: Mutex::new(Engine::new(rank, &topology, &links, &tables)),
            collectives: Mutex::new((0, Workspace::new(topology.job_ranks.len()))),
            collectives_begun: 0.into(),
            shrinks_begun: 0.into(),
            halo_posts: OnceLock::new(),
            background: Background::default(),
            callers: Callers::new(),
            membership: OnceLock::new(),
            leaving: Leaving::default(),
            poison: OnceLock::new(),
            traffic: OnceLock::new(),
            #[cfg(feature = "nccl")]
            gpus: OnceLock::new(),
            job,
            id,
            origin,
            rank,
            topology,
            links,
            rules,
            tables,
        });
        core.job.detector.add(&core);
        let membership = Arc::new(Membership(core.clone()));
        core.membership.get_or_init(|| Arc::downgrade(&membership));
        Self { core, membership: Some(membership), key: None }
    }

    /// Sets a new communicator up for device buffers if its settings name a transport for them, so that one which
    /// cannot be had is an error at once. It is collective.
    #[track_caller]
    pub(crate) fn ready(self) -> Result<Self> {
        #[cfg(feature = "nccl")]
        self.connect_if_asked()?;
        Ok(self)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.core.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.core.size()
    }

    /// How many hosts the ranks are on. Ranks are on one host if they have proven that they can share memory.
    pub fn hosts(&self) -> usize {
        self.core.topology.hosts.len()
    }

    /// The host of `rank`. Hosts are numbered from 0 in the order of their lowest ranks.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn host_of(&self, rank: usize) -> usize {
        self.core.topology.host_of[rank]
    }

    /// This rank's share of its host's cores: how many threads it should compute with. It is at least 1.
    pub fn cores(&self) -> usize {
        *self.core.job.cores.get_or_init(crate::start::usable_cores)
    }

    /// The path that `operation` takes when a rank's largest buffer has `bytes` of host memory, and why.
    pub fn path(&self, operation: Operation, bytes: usize) -> Path {
        self.core.tables.all.choose(operation.routed_as(), bytes)
    }

    /// For the tests of the algorithms' costs: what this rank's collectives on this communicator have moved since
    /// the first call of this.
    #[doc(hidden)]
    pub fn traffic(&self) -> Traffic {
        *lock(self.core.traffic.get_or_init(Mutex::default))
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
