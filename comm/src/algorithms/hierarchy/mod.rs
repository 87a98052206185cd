//! Algorithms for several hosts with several ranks each.
//!
//! Data takes three stages: *up* to each host's leader through shared memory, *across* between the leaders over the
//! network, and *down* through shared memory. So it crosses each link once per host, not once per rank. In between it
//! lies in a *relay*, a buffer of the leader.
//!
//! The header takes the same three stages. Only the second shows whether all ranks agree, so the first writes nothing
//! but the relay. Short data rides with the header. Longer data follows it in *segments*, as a pipeline: while one
//! segment crosses from one relay, the one before goes down from the other, and the next comes up into it.

mod stages;

use std::cell::RefCell;
use std::time::Duration;

use allhands_transports::{Backoff, Buffers, Fault, Fold, Header, Watch};

use super::rounds::Outcome;
use super::team::{SpanLists, Team};
use super::{Pattern, Work};
use crate::links::Topology;
use stages::{AllGather, Blocks, Broadcast, Nothing, Reduce, ReduceScatter, Stages};

/// Whether `work` gains from the three stages, and may be grouped by host.
pub(super) fn suits(work: &Work<'_>, topology: &Topology) -> bool {
    match work.pattern {
        Pattern::Barrier | Pattern::Broadcast { .. } | Pattern::Gather { root: None, .. } => true,
        Pattern::Reduce { reducer, .. } | Pattern::ReduceScatter { reducer, .. } => {
            reducer.regroups && (reducer.commutes || !topology.is_interleaved)
        }
        _ => false,
    }
}

/// The working memory of a host's leader.
#[derive(Default)]
pub(crate) struct LeaderMemory {
    relays: [Vec<u8>; 2],
    /// For the stage across, which is under way while the others use the communicator's own.
    scratch: Vec<u8>,
    lists: SpanLists,
}

pub(super) struct Hierarchy<'a, 'b> {
    /// The ranks of this host.
    pub team: &'a mut Team<'b>,
    /// What this rank knows of the headers, until all are known to agree.
    pub header: Option<Header>,
    pub scratch: &'a mut Vec<u8>,
    pub leader: &'a mut LeaderMemory,
}

impl Hierarchy<'_, '_> {
    /// Does work that [`suits`] if all ranks agree, and tells whether they did.
    pub fn run(&mut self, work: &mut Work<'_>) -> Result<bool, Fault> {
        let (group, len) = (self.team.group, work.buffers.source().len());
        let stages: &dyn Stages = match work.pattern {
            Pattern::Broadcast { root } => &Broadcast::new(group, len, root),
            Pattern::Reduce { reducer, root } => &Reduce::new(group, len, reducer, root),
            Pattern::ReduceScatter { reducer, parts } => {
                &ReduceScatter(Blocks::new(group, parts, reducer.unit()), reducer)
            }
            Pattern::Gather { parts, .. } => &AllGather(Blocks::new(group, parts, 1)),
            _ => &Nothing,
        };
        let buffers = work.buffers.reborrow();
        if stages.segments() <= 1 {
            return self.with_header(stages, buffers);
        }
        let agreed = self.with_header(&Nothing, Buffers::none())?;
        if agreed {
            self.pipeline(stages, buffers)?;
        }
        Ok(agreed)
    }

    /// Takes the header and one segment through the stages, and tells whether all ranks agree.
    fn with_header(&mut self, stages: &dyn Stages, mut buffers: Buffers<'_>) -> Result<bool, Fault> {
        let (header, LeaderMemory { relays: [relay, _], scratch, lists }) = (self.header.take(), &mut *self.leader);
        let mut merged =
            self.team.run_with_header(header, |team| stages.up(0, team, self.scratch, buffers.source(), relay))?;
        let is_leader = self.team.rank == 0;
        if let Some(mut leaders) = Team::of_leaders(self.team.group, lists, self.team.route, self.team.watch) {
            let across =
                |team: &mut Team<'_>| if merged.agrees() { stages.across(0, team, scratch, relay) } else { Ok(()) };
            merged = leaders.run_with_header(header.map(|_| merged), across)?;
        }
        // Only the leader knows the verdict.
        let verdict = Header { same: 0, sum: if is_leader { merged.sum } else { 0 } };
        let down = |team: &mut Team<'_>| {
            if verdict.agrees() { stages.down(0, team, relay, buffers.reborrow()) } else { Ok(()) }
        };
        Ok(self.team.run_with_header(header.map(|_| verdict), down)?.agrees())
    }

    /// All ranks of a host take its stages in the same order. The leader fits them into its waits for the network.
    fn pipeline(&mut self, stages: &dyn Stages, mut buffers: Buffers<'_>) -> Result<(), Fault> {
        let (count, LeaderMemory { relays: [on_network, on_host_side], scratch, lists }) =
            (stages.segments(), &mut *self.leader);
        let (group, route, watch) = (self.team.group, self.team.route, self.team.watch);
        let mut on_host = |stage: HostStage, relay: &mut Vec<u8>| {
            unchecked(self.team, |team| match stage {
                HostStage::Down(index) => stages.down(index, team, relay, buffers.reborrow()),
                HostStage::Up(index) => stages.up(index, team, self.scratch, buffers.source(), relay),
            })
        };
        on_host(HostStage::Up(0), on_network)?;
        for index in 0..count {
            let next = (index + 1 < count).then_some(HostStage::Up(index + 1));
            let mut host_stages = index.checked_sub(1).map(HostStage::Down).into_iter().chain(next);
            let mut next_host_stage =
                || host_stages.next().map_or(Ok(false), |stage| on_host(stage, on_host_side).map(|()| true));
            let overlapping = Overlapping { watch, next_host_stage: RefCell::new(&mut next_host_stage) };
            if let Some(mut leaders) = Team::of_leaders(group, lists, route, &overlapping) {
                unchecked(&mut leaders, |team| stages.across(index, team, scratch, on_network))?;
            }
            while next_host_stage()? {}
            std::mem::swap(on_network, on_host_side);
        }
        on_host(HostStage::Down(count - 1), on_host_side)?;
        Ok(())
    }
}

/// Runs a stage of a call that all ranks have agreed on.
fn unchecked<'a>(team: &mut Team<'a>, stage: impl FnOnce(&mut Team<'a>) -> Outcome) -> Result<(), Fault> {
    team.run_with_header(None, stage).map(drop)
}

/// A stage within the host, and its segment.
enum HostStage {
    Down(usize),
    Up(usize),
}

/// The watch of a leader that takes the stages within its host while it waits for the network.
struct Overlapping<'a> {
    watch: &'a dyn Watch,
    next_host_stage: RefCell<&'a mut dyn FnMut() -> Result<bool, Fault>>,
}

impl Watch for Overlapping<'_> {
    fn backoff(&self) -> Backoff {
        self.watch.backoff()
    }

    fn check(&self, waited: Duration) -> Result<(), Fault> {
        self.watch.check(waited)
    }

    fn overlap(&self) -> Result<bool, Fault> {
        self.next_host_stage.borrow_mut()()
    }
}
