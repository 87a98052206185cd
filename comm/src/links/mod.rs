//! What connects the ranks of one communicator. Higher layers ask here what can be done, and name no transport.

mod topology;

use allhands_transports::local::{self, Domains};
use allhands_transports::{Fault, Link, Progress, Watch};

pub(crate) use topology::{Placement, Topology};
pub use topology::{group_ranks, list_ranks};

/// The link among the ranks of one host, which can also allocate memory that they all map. Start-up decides whether
/// those ranks are threads or processes.
pub(crate) type SharedMemory = local::Group;

/// What a rank has [reserved](Link::reserve) for the host, network and leaders' links of a new communicator.
pub(crate) type Reservation = [u64; 3];

/// A communicator's links. In each, ranks keep the order that they have in the communicator.
pub(crate) struct Links {
    host: SharedMemory,
    /// Among all ranks, if the job has a network.
    pub network: Option<Box<dyn Link>>,
    /// Among the leaders of all hosts, if this rank is one and the communicator has two levels.
    pub leaders: Option<Box<dyn Link>>,
}

impl Links {
    pub fn new(host: SharedMemory, network: Option<Box<dyn Link>>) -> Self {
        Self { host, network, leaders: None }
    }

    /// The link among the ranks of this host.
    #[inline]
    pub fn host(&self) -> &(impl Link + use<>) {
        &self.host
    }

    /// The same, for calls that work on memory which the ranks of this host share.
    #[inline]
    pub fn shared_memory(&self) -> &SharedMemory {
        &self.host
    }

    /// The link that reaches all ranks.
    pub fn widest(&self) -> &dyn Link {
        self.network.as_deref().unwrap_or(&self.host)
    }

    pub fn all(&self) -> impl Iterator<Item = &dyn Link> {
        [&self.host as &dyn Link].into_iter().chain(self.network.as_deref()).chain(self.leaders.as_deref())
    }

    /// Lets every link make progress, and fails if one has failed.
    pub fn progress(&self) -> Result<(), Fault> {
        self.all().try_for_each(Link::progress)
    }

    pub fn allow_helper_threads(&self) -> bool {
        self.all().all(Link::allows_helper_threads)
    }

    /// How this host's ranks share caches or NUMA nodes, if that matters to algorithms.
    #[inline]
    pub fn domains(&self) -> Option<&Domains> {
        self.host.domains()
    }

    /// Whether this host's ranks are threads of one process.
    pub fn ranks_are_threads(&self) -> bool {
        self.host.is_threads()
    }

    /// Why this host's ranks cannot read each other's private memory, if they cannot.
    pub fn pull_obstacle(&self) -> Option<&str> {
        self.host.pull_obstacle()
    }

    /// Whether this process is a forked child of the rank, which must do nothing that peers would see.
    #[inline]
    pub fn is_forked_child(&self) -> bool {
        self.host.is_inherited()
    }

    /// The first rank of this host that has panicked or died.
    pub fn first_crash(&self) -> Option<Fault> {
        self.host.crash()
    }

    /// Calls `poll` until it is done. A sleep in between ends when a rank of this host has news for this one, and
    /// `check` can end the wait before each.
    #[inline]
    pub fn wait(
        &self,
        watch: &dyn Watch,
        poll: impl FnMut() -> Result<Progress, Fault>,
        check: impl FnMut() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.host.wait_for_mail(watch, poll, check)
    }

    pub fn reserve_id(&self) -> Reservation {
        let on_network = || self.network.as_ref().map_or(0, |network| network.reserve_id());
        [self.host.reserve_id(), on_network(), on_network()]
    }

    /// The links of a new communicator with `topology`, in which this rank is number `rank`. `members` has the old
    /// rank of each new one, with its position on its host there and what it has reserved. Only they call.
    pub fn subset(
        &self,
        topology: &Topology,
        rank: usize,
        members: &[(usize, usize, Reservation)],
        watch: &dyn Watch,
    ) -> Result<Self, Fault> {
        let here: Vec<_> = topology.neighbours(rank).iter().map(|&new| (members[new].1, members[new].2[0])).collect();
        let mut links = Self::new(self.host.local_subgroup(&here, watch)?, None);
        if let Some(network) = &self.network {
            let all: Vec<_> = members.iter().map(|&(old, _, reserved)| (old, reserved[1])).collect();
            links.network = Some(network.subgroup(&all, watch)?);
            let leader = |new: usize| (members[new].0, members[new].2[2]);
            links.leaders = topology.link_leaders(rank, &**network, leader, watch)?;
        }
        Ok(links)
    }

    /// The links of the ranks that are not gone, with their old ranks and a number that all of them get. It needs a
    /// communicator with no network.
    pub fn shrink(&self, watch: &dyn Watch) -> Result<(Self, Vec<usize>, u64), Fault> {
        let (host, survivors) = self.host.shrink(watch)?;
        let id = host.id();
        Ok((Self::new(host, None), survivors, id))
    }
}

/// A way for ranks to exchange a few bytes before they have a communicator, such as a launcher's key-value store.
pub trait Rendezvous {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn size(&self) -> usize;

    /// Gives the `own` bytes of all ranks, joined in rank order. All pass the same length, and call it equally often.
    /// It is up to this method not to wait for ever.
    fn all_gather(&self, own: &[u8]) -> std::io::Result<Vec<u8>>;
}
