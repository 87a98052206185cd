//! Algorithms for several hosts with several ranks each.
//!
//! Data takes three stages: *up* to each host's leader through shared memory, *across* between the leaders over the
//! network, and *down* through shared memory. So it crosses each link once per host, not once per rank. The header
//! takes the same three stages with the first segment. Only the second stage shows whether all ranks agree, so the
//! first writes nothing but scratch memory.

use allhands_transports::{Buffers, Fault, Header, Shape, Span};

use super::flat::{self, only, own_part, segments, spread};
use super::team::{Step, Team, room};
use super::{Parts, Work};
use crate::Operation;
use crate::reduction::Reducer;

/// While leaders exchange one segment, the network's buffers still carry the one before.
const SEGMENT: usize = 2 << 20;

/// Open MPI sends this much over TCP without a handshake. A handshake would queue behind the data that goes the other
/// way, and leave a slow link idle a quarter of the time.
const EAGER_PIECE: usize = 60_000;

/// Whether `work` gains from the three stages, and may be grouped by host.
pub(super) fn suits(work: &Work<'_>) -> bool {
    match work {
        Work::Nothing | Work::Broadcast { .. } | Work::Gather { root: None, .. } => true,
        Work::Reduce { reducer, .. } | Work::ReduceScatter { reducer, .. } => reducer.regrouped.is_some(),
        _ => false,
    }
}

pub(super) struct Levels<'a, 'b> {
    /// The ranks of this host.
    pub team: &'a mut Team<'b>,
    /// What this rank knows of the headers, until all are known to agree.
    pub header: Option<Header>,
    pub scratch: &'a mut Vec<u8>,
    pub spare: &'a mut [Vec<u8>; 2],
}

/// The three stages of one segment, which must be taken in order.
struct Stages<'a, 'b> {
    team: &'a mut Team<'b>,
    header: Option<Header>,
    scratch: &'a mut Vec<u8>,
}

impl<'b> Stages<'_, 'b> {
    fn stage(&mut self, skip: bool, step: impl FnOnce(&mut Team<'b>, &mut Vec<u8>) -> Step) -> Result<(), Fault> {
        let merged = self.team.agreed(self.header, |team| if skip { Ok(()) } else { step(team, self.scratch) })?;
        self.header = self.header.map(|_| merged);
        Ok(())
    }

    fn agrees(&self) -> bool {
        self.header.is_none_or(Header::agrees)
    }

    fn up(&mut self, step: impl FnOnce(&mut Team<'b>, &mut Vec<u8>) -> Step) -> Result<(), Fault> {
        self.stage(false, step)
    }

    fn across(&mut self, step: impl FnOnce(&mut Team<'b>, &mut Vec<u8>) -> Step) -> Result<(), Fault> {
        let links = &self.team.core.links;
        if let Some(leaders) = &links.leaders {
            self.team.reach(&**leaders, true);
            self.stage(!self.agrees(), step)?;
            self.team.reach(&links.local, false);
        }
        Ok(())
    }

    /// Tells whether all ranks agree.
    fn down(&mut self, step: impl FnOnce(&mut Team<'b>) -> Step) -> Result<bool, Fault> {
        let skip = !self.agrees();
        let is_leader = self.team.rank == 0;
        self.header = self.header.map(|merged| Header { same: 0, sum: if is_leader { merged.sum } else { 0 } });
        self.stage(skip && is_leader, |team, _| step(team))?;
        Ok(self.agrees())
    }
}

/// Runs `work` on a team with the algorithm that suits its level.
fn on_level(team: &mut Team<'_>, scratch: &mut Vec<u8>, operation: Operation, mut work: Work<'_>) -> Step {
    let table = if team.is_network { &team.core.tables.leaders } else { &team.core.tables.host };
    let algorithm = table.choose(operation, work.bytes(team.size)).algorithm;
    let route = team.route;
    // An all_gather is one long exchange, which needs only one handshake.
    if team.is_network && operation != Operation::AllGatherV {
        team.route.split = route.split.min(EAGER_PIECE);
    }
    let outcome = flat::run(team, &mut work, algorithm, scratch);
    team.route = route;
    outcome
}

/// Reduces the host's sources into its leader's `partial`.
fn reduce_up<'a>(
    stages: &mut Stages<'_, '_>,
    source: &[u8],
    partial: &'a mut Vec<u8>,
    reducer: Reducer<'_>,
) -> Result<&'a mut [u8], Fault> {
    let partial = room(partial, if stages.team.rank == 0 { source.len() } else { 0 });
    let work = Work::Reduce { buffers: Buffers::Apart(source, partial), reducer: reducer.stage(false), root: Some(0) };
    stages.up(|team, scratch| on_level(team, scratch, Operation::Reduce, work))?;
    Ok(partial)
}

impl<'b> Levels<'_, 'b> {
    /// Does work that [`suits`] if all ranks agree, and tells whether they did.
    pub fn run(&mut self, work: &mut Work<'_>) -> Result<bool, Fault> {
        match *work {
            Work::Broadcast { ref mut data, root } => {
                self.by_segments(data.len(), 1, |levels, segment| levels.broadcast(&mut data[segment], root))
            }
            Work::Reduce { ref mut buffers, reducer, root } => {
                let (len, unit) = (buffers.source().len(), reducer.whole.unit());
                self.by_segments(len, unit, |levels, segment| levels.reduce(buffers.lend(), segment, reducer, root))
            }
            Work::ReduceScatter { ref mut buffers, reducer, parts } => {
                self.reduce_scatter(buffers.lend(), reducer, parts)
            }
            Work::Gather { ref mut buffers, parts, .. } => self.all_gather(buffers.lend(), parts),
            _ => {
                let (mut stages, _) = self.stages();
                stages.up(|_, _| Ok(()))?;
                stages.across(|_, _| Ok(()))?;
                stages.down(|_| Ok(()))
            }
        }
    }

    fn stages(&mut self) -> (Stages<'_, 'b>, &mut [Vec<u8>; 2]) {
        (Stages { team: self.team, header: self.header.take(), scratch: self.scratch }, self.spare)
    }

    fn by_segments(
        &mut self,
        len: usize,
        unit: usize,
        mut each: impl FnMut(&mut Self, Span) -> Result<bool, Fault>,
    ) -> Result<bool, Fault> {
        segments(len, SEGMENT, unit).try_fold(true, |agreed, segment| Ok(agreed && each(self, segment)?))
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<bool, Fault> {
        let (core, all) = (self.team.core, 0..data.len());
        let (root_host, is_here) = (core.topology.host_of[root], core.topology.neighbours(core.rank).contains(&root));
        let (mut stages, [relay, _]) = self.stages();
        let relay = room(relay, if stages.team.rank == 0 { all.len() } else { 0 });
        let source = core.topology.position[root];
        stages.up(|team, _| match is_here {
            true => spread(team, Buffers::Apart(data, relay), all.clone(), source, |to| to == 0),
            false => Ok(()),
        })?;
        let work = Work::Broadcast { data: relay, root: root_host };
        stages.across(|team, scratch| on_level(team, scratch, Operation::Broadcast, work))?;
        stages.down(|team| spread(team, Buffers::Apart(relay, data), all, 0, |to| !is_here || to != source))
    }

    fn reduce(
        &mut self,
        mut buffers: Buffers<'_>,
        segment: Span,
        reducer: Reducer<'_>,
        root: Option<usize>,
    ) -> Result<bool, Fault> {
        let core = self.team.core;
        let (mut stages, [partial, _]) = self.stages();
        let partial = reduce_up(&mut stages, &buffers.source()[segment.clone()], partial, reducer)?;
        let root_host = root.map(|root| core.topology.host_of[root]);
        let operation = if root.is_some() { Operation::Reduce } else { Operation::AllReduce };
        let work = Work::Reduce { buffers: Buffers::InPlace(partial), reducer: reducer.stage(true), root: root_host };
        stages.across(|team, scratch| on_level(team, scratch, operation, work))?;
        let neighbours = core.topology.neighbours(core.rank);
        let target = buffers.target().get_mut(segment.clone()).unwrap_or_default();
        let gets = |to: usize| root.is_none_or(|root| root == neighbours[to]);
        stages.down(|team| spread(team, Buffers::Apart(partial, target), 0..segment.len(), 0, gets))
    }

    fn reduce_scatter(
        &mut self,
        mut buffers: Buffers<'_>,
        reducer: Reducer<'_>,
        parts: Parts<'_>,
    ) -> Result<bool, Fault> {
        let core = self.team.core;
        let order = HostOrder::new(self.team, parts);
        let (mut stages, [partial, ordered]) = self.stages();
        let mut partial = reduce_up(&mut stages, buffers.source(), partial, reducer)?;
        if stages.team.rank == 0 && !order.is_rank_order {
            let ordered = room(ordered, partial.len());
            order.moves().for_each(|(by_rank, by_host)| ordered[by_host].copy_from_slice(&partial[by_rank]));
            partial = ordered;
        }
        let hosts = Parts::Counts(&order.host_lens, 1);
        let work =
            Work::ReduceScatter { buffers: Buffers::InPlace(partial), reducer: reducer.stage(true), parts: hosts };
        stages.across(|team, scratch| on_level(team, scratch, Operation::ReduceScatterV, work))?;
        let own = own_part(&buffers, parts, core.rank, parts.len(core.rank));
        stages.down(|team| {
            let (is_leader, neighbours) = (team.rank == 0, core.topology.neighbours(core.rank));
            let sends = |to: usize| only(is_leader, &order.by_host[neighbours[to]]);
            team.copy(Buffers::Apart(partial, buffers.target()), Shape::Pieces, sends, |from| only(from == 0, &own))
        })
    }

    fn all_gather(&mut self, mut buffers: Buffers<'_>, parts: Parts<'_>) -> Result<bool, Fault> {
        let core = self.team.core;
        let (order, all) = (HostOrder::new(self.team, parts), 0..buffers.target().len());
        let (is_leader, neighbours) = (self.team.rank == 0, core.topology.neighbours(core.rank));
        let (mut stages, [block, ordered]) = self.stages();
        let hosts = Parts::Counts(&order.host_lens, 1);
        let host_span = hosts.span(core.topology.host_of[core.rank]);
        let block = room(block, if is_leader { host_span.len() } else { 0 });
        let own = own_part(&buffers, parts, core.rank, buffers.source().len());
        stages.up(|team, _| {
            let within = |span: &Span| span.start - host_span.start..span.end - host_span.start;
            let receives = |from: usize| only(is_leader, &within(&order.by_host[neighbours[from]]));
            team.copy(Buffers::Apart(buffers.source(), block), Shape::Whole, |to| only(to == 0, &own), receives)
        })?;
        let target = buffers.target();
        stages.across(|team, scratch| {
            let joined = if order.is_rank_order { &mut *target } else { room(ordered, all.len()) };
            let work = Work::Gather { buffers: Buffers::Apart(block, joined), parts: hosts, root: None };
            on_level(team, scratch, Operation::AllGatherV, work)?;
            if !order.is_rank_order {
                order.moves().for_each(|(by_rank, by_host)| target[by_rank].copy_from_slice(&ordered[by_host]));
            }
            Ok(())
        })?;
        stages.down(|team| spread(team, Buffers::InPlace(target), all, 0, |to| to != 0))
    }
}

/// The ranks' parts of a buffer, rearranged so that each host's are together.
struct HostOrder<'a> {
    parts: Parts<'a>,
    /// Each rank's span in that arrangement.
    by_host: Vec<Span>,
    host_lens: Vec<usize>,
    is_rank_order: bool,
}

impl<'a> HostOrder<'a> {
    fn new(team: &Team<'_>, parts: Parts<'a>) -> Self {
        let topology = &team.core.topology;
        let (mut by_host, mut host_lens) = (vec![0..0; team.core.size()], vec![0; topology.hosts.len()]);
        let mut end = 0;
        for &rank in &topology.by_host {
            by_host[rank] = end..end + parts.len(rank);
            host_lens[topology.host_of[rank]] += parts.len(rank);
            end += parts.len(rank);
        }
        Self { parts, by_host, host_lens, is_rank_order: topology.by_host.is_sorted() }
    }

    /// Each part's span in rank order and in host order.
    fn moves(&self) -> impl Iterator<Item = (Span, Span)> {
        (0..self.by_host.len()).map(self.parts.spans()).zip(self.by_host.iter().cloned())
    }
}
