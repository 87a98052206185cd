//! Running rounds in host memory, among the ranks of one link.

use allhands_transports::{Buffers, Fault, Fold, Header, Link, Round, Route, Shape, Span, Watch, lock};

use super::flat::SHARE_IN_CACHE;
use super::hierarchy::LeaderMemory;
use super::rounds::{Outcome, Rounds, Spans, Stop};
use crate::group::Group;

/// For each rank, what the current round sends it and where it puts its data.
#[derive(Default)]
pub(crate) struct SpanLists {
    sends: Vec<Span>,
    receives: Vec<Span>,
}

/// Memory that a communicator keeps, so that a call allocates nothing.
pub(crate) struct Workspace {
    pub(super) lists: SpanLists,
    /// For the flat algorithms.
    pub(super) scratch: Vec<u8>,
    /// For what passes between the levels of a hierarchy.
    pub(super) leader: LeaderMemory,
}

impl Workspace {
    pub fn new(size: usize) -> Self {
        let lists = SpanLists { sends: Vec::with_capacity(size), receives: Vec::with_capacity(size) };
        Self { lists, scratch: Vec::new(), leader: LeaderMemory::default() }
    }
}

/// The first `len` bytes of `scratch`, which grows to fit.
pub(super) fn grow_to(scratch: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if scratch.len() < len {
        scratch.resize(len, 0);
    }
    &mut scratch[..len]
}

/// The ranks that an algorithm runs on: those of this host, the hosts' leaders, or all. They are numbered within it.
pub(super) struct Team<'a> {
    pub group: &'a Group,
    link: &'a dyn Link,
    pub rank: usize,
    pub size: usize,
    pub is_network: bool,
    /// Copies between ranks of one host go through shared memory, and only the rest through `link`.
    is_mixed: bool,
    pub route: Route,
    /// The header that the next round is to carry, if any.
    header: Option<Header>,
    /// All ranks' headers merged into one, once a round has carried them.
    merged: Header,
    lists: &'a mut SpanLists,
    /// Ends a wait that cannot succeed, such as on a timeout.
    pub watch: &'a dyn Watch,
}

impl<'a> Team<'a> {
    /// The ranks of this host.
    #[inline]
    pub fn of_host(group: &'a Group, lists: &'a mut SpanLists, route: Route, watch: &'a dyn Watch) -> Self {
        let link = group.links.host();
        let (rank, size, merged) = (link.rank(), link.size(), Header::default());
        Self { group, link, rank, size, is_network: false, is_mixed: false, route, header: None, merged, lists, watch }
    }

    /// The leaders of all hosts, if this rank is one.
    pub fn of_leaders(group: &'a Group, lists: &'a mut SpanLists, route: Route, watch: &'a dyn Watch) -> Option<Self> {
        let mut team = Self::of_host(group, lists, route, watch);
        team.switch_to(group.links.leaders.as_deref()?);
        Some(team)
    }

    /// Makes it the team of the ranks of a network's `link`.
    fn switch_to(&mut self, link: &'a dyn Link) {
        (self.link, self.rank, self.size, self.is_network) = (link, link.rank(), link.size(), true);
    }

    /// Makes it the team of all ranks. If it `is_mixed`, copies within a host still go through shared memory.
    pub fn widen_to_all(&mut self, is_mixed: bool) {
        self.switch_to(self.group.links.widest());
        self.is_mixed = is_mixed;
    }

    /// Runs `algorithm` with `header` on its first round, or on an empty one if it has none. It gives the merged header,
    /// which tells whether the ranks agreed.
    #[inline]
    pub fn run_with_header(
        &mut self,
        header: Option<Header>,
        algorithm: impl FnOnce(&mut Self) -> Outcome,
    ) -> Result<Header, Fault> {
        (self.header, self.merged) = (header, Header::default());
        let mut outcome = algorithm(self);
        if self.header.is_some() {
            outcome = self.copy(Buffers::none(), Shape::Broadcast, |_| 0..0, |_| 0..0);
        }
        match outcome {
            Err(Stop::Failed(fault)) => Err(fault),
            _ => Ok(self.merged),
        }
    }

    /// Takes the spans of this host's ranks out of the lists, and copies them through shared memory.
    fn copy_within_host(&mut self, buffers: Buffers<'_>, shape: Shape) -> Outcome {
        let neighbours = self.group.topology.neighbours(self.rank);
        let take = |spans: &mut [Span]| neighbours.iter().map(|&rank| std::mem::take(&mut spans[rank])).collect();
        let (sends, receives) = (take(&mut self.lists.sends), take(&mut self.lists.receives));
        Team::of_host(self.group, &mut SpanLists { sends, receives }, self.route, self.watch).run(buffers, shape, None)
    }

    /// Has the link run the round whose spans are in the lists.
    #[inline(always)]
    fn run(&mut self, buffers: Buffers<'_>, shape: Shape, fold: Option<&dyn Fold>) -> Outcome {
        let SpanLists { sends, receives } = &mut *self.lists;
        let header = self.header.take();
        let round = &mut Round { header, buffers, shape, sends, receives, fold, route: self.route };
        // SAFETY: a call's header covers all that its algorithm, spans and route are computed from. The call's first
        // round carries it, and the others run only if it agreed.
        let merged = unsafe { self.link.round(round, self.watch) }.map_err(Stop::Failed)?;
        let traffic = self.group.traffic.get().inspect(|traffic| lock(traffic).steps += 1);
        if header.is_some() {
            self.merged = merged;
            if !merged.agrees() {
                return Err(Stop::Disagreed);
            }
        }
        let Some(traffic) = traffic else { return Ok(()) };
        let mut traffic = lock(traffic);
        let total = |spans: &[Span]| spans.iter().map(Span::len).sum::<usize>();
        let of_others = |spans: &[Span]| (total(spans) - spans[self.rank].len()) as u64;
        let (sent, received) = (of_others(sends), of_others(receives));
        // A fold whose result is written to all ranks sends as much as it has received.
        traffic.sent += sent + if self.route.push_result { received } else { 0 };
        traffic.received += received + if self.route.push_result { sent } else { 0 };
        if let Some(domains) = self.group.links.domains().filter(|_| !self.is_network) {
            let within_domain = &receives[domains.ranges()[domains.locate(self.rank).0].clone()];
            traffic.received_across_domains += (total(receives) - total(within_domain)) as u64;
        }
        traffic.sent_over_network += if self.is_network { sent } else { 0 };
        Ok(())
    }
}

/// Makes `list` the span of each of `size` ranks. It nearly always has that length already.
#[inline(always)]
fn list(list: &mut Vec<Span>, size: usize, mut spans: impl Spans) {
    if list.len() != size {
        list.resize(size, 0..0);
    }
    for (rank, span) in list.iter_mut().enumerate() {
        *span = spans(rank);
    }
}

impl Rounds for Team<'_> {
    #[inline(always)]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.size
    }

    fn segment_len(&self) -> usize {
        // Where each round has a high fixed cost, fewer and larger ones win.
        self.size * if self.is_network || self.group.job.is_oversubscribed { 1 << 20 } else { SHARE_IN_CACHE }
    }

    #[inline]
    fn with_route(&mut self, change: impl FnOnce(&mut Route), rounds: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        let route = self.route;
        change(&mut self.route);
        let outcome = rounds(self);
        self.route = route;
        outcome
    }

    #[inline(always)]
    fn lens(&self, buffers: &mut Buffers<'_>) -> (usize, usize) {
        (buffers.source().len(), buffers.target().len())
    }

    #[inline(always)]
    fn round(
        &mut self,
        mut buffers: Buffers<'_>,
        shape: Shape,
        sends: impl Spans,
        receives: impl Spans,
        fold: Option<&dyn Fold>,
    ) -> Outcome {
        list(&mut self.lists.sends, self.size, sends);
        list(&mut self.lists.receives, self.size, receives);
        if fold.is_none() && self.is_mixed {
            self.copy_within_host(buffers.reborrow(), shape)?;
        }
        self.run(buffers, shape, fold)
    }
}
