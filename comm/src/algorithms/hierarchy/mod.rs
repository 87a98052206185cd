//! Algorithms for several hosts with several ranks each.
//!
//! Data takes three stages: *up* to each host's leader through shared memory, *across* between the leaders over the
//! network, and *down* through shared memory. So it crosses each link once per host, not once per rank. In between it
//! lies in a *slot* of the leader.
//!
//! The header takes the same three stages. Only the second shows whether all ranks agree, so the first writes nothing
//! but the slot. Short data rides with the header. Longer data follows it in *segments*, as a pipeline: while one
//! segment crosses from one slot, the one before goes down from the other, and the next comes up into it.

mod stages;

use std::cell::RefCell;
use std::time::Duration;

use allhands_transports::{Buffers, Fault, Header, Pace, Watch};

use super::Work;
use super::rounds::Step;
use super::team::{Lists, Team};
use crate::links::Topology;
use stages::{AllGather, Broadcast, Nothing, Reduce, ReduceScatter, Stages};

/// Whether `work` gains from the three stages, and may be grouped by host.
pub(super) fn suits(work: &Work<'_>, topology: &Topology) -> bool {
    match work {
        Work::Nothing | Work::Broadcast { .. } | Work::Gather { root: None, .. } => true,
        Work::Reduce { reducer, .. } | Work::ReduceScatter { reducer, .. } => {
            reducer.regroups && (reducer.commutes || !topology.is_interleaved)
        }
        _ => false,
    }
}

/// A leader's working memory.
#[derive(Default)]
pub(crate) struct Spare {
    slots: [Vec<u8>; 2],
    /// For the stage across, which is under way while the others use the communicator's own.
    scratch: Vec<u8>,
    lists: Lists,
}

pub(super) struct Levels<'a, 'b> {
    /// The ranks of this host.
    pub team: &'a mut Team<'b>,
    /// What this rank knows of the headers, until all are known to agree.
    pub header: Option<Header>,
    pub scratch: &'a mut Vec<u8>,
    pub spare: &'a mut Spare,
}

impl Levels<'_, '_> {
    /// Does work that [`suits`] if all ranks agree, and tells whether they did.
    pub fn run(&mut self, work: &mut Work<'_>) -> Result<bool, Fault> {
        let group = self.team.group;
        match *work {
            Work::Broadcast { ref mut data, root } => {
                self.take(&Broadcast::new(group, data.len(), root), Buffers::InPlace(data))
            }
            Work::Reduce { ref mut buffers, reducer, root } => {
                self.take(&Reduce::new(group, buffers.source().len(), reducer, root), buffers.lend())
            }
            Work::ReduceScatter { ref mut buffers, reducer, parts } => {
                self.take(&ReduceScatter::new(group, parts, reducer), buffers.lend())
            }
            Work::Gather { ref mut buffers, parts, .. } => self.take(&AllGather::new(group, parts), buffers.lend()),
            _ => self.with_header(&Nothing, Buffers::none()),
        }
    }

    fn take(&mut self, stages: &dyn Stages, buffers: Buffers<'_>) -> Result<bool, Fault> {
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
        let (header, Spare { slots: [slot, _], scratch, lists }) = (self.header.take(), &mut *self.spare);
        let mut merged = self.team.agreed(header, |team| stages.up(0, team, self.scratch, buffers.source(), slot))?;
        let is_leader = self.team.rank == 0;
        if let Some(mut leaders) = Team::leaders(self.team.group, lists, self.team.route, self.team.watch) {
            let across =
                |team: &mut Team<'_>| if merged.agrees() { stages.across(0, team, scratch, slot) } else { Ok(()) };
            merged = leaders.agreed(header.map(|_| merged), across)?;
        }
        // Only the leader knows the verdict.
        let verdict = Header { same: 0, sum: if is_leader { merged.sum } else { 0 } };
        let down =
            |team: &mut Team<'_>| if verdict.agrees() { stages.down(0, team, slot, buffers.lend()) } else { Ok(()) };
        Ok(self.team.agreed(header.map(|_| verdict), down)?.agrees())
    }

    /// All ranks of a host take its stages in the same order. The leader fits them into its waits for the network.
    fn pipeline(&mut self, stages: &dyn Stages, mut buffers: Buffers<'_>) -> Result<(), Fault> {
        let (count, Spare { slots: [crossing, resting], scratch, lists }) = (stages.segments(), &mut *self.spare);
        let (group, route, watch) = (self.team.group, self.team.route, self.team.watch);
        let mut on_host = |chore: Chore, slot: &mut Vec<u8>| {
            unchecked(self.team, |team| match chore {
                Chore::Down(index) => stages.down(index, team, slot, buffers.lend()),
                Chore::Up(index) => stages.up(index, team, self.scratch, buffers.source(), slot),
            })
        };
        on_host(Chore::Up(0), crossing)?;
        for index in 0..count {
            let next = (index + 1 < count).then_some(Chore::Up(index + 1));
            let mut chores = index.checked_sub(1).map(Chore::Down).into_iter().chain(next);
            let mut next_chore = || chores.next().map_or(Ok(false), |chore| on_host(chore, resting).map(|()| true));
            let busy = Busy { watch, next_chore: RefCell::new(&mut next_chore) };
            if let Some(mut leaders) = Team::leaders(group, lists, route, &busy) {
                unchecked(&mut leaders, |team| stages.across(index, team, scratch, crossing))?;
            }
            while next_chore()? {}
            std::mem::swap(crossing, resting);
        }
        on_host(Chore::Down(count - 1), resting)?;
        Ok(())
    }
}

/// Runs a stage of a call that all ranks have agreed on.
fn unchecked<'a>(team: &mut Team<'a>, stage: impl FnOnce(&mut Team<'a>) -> Step) -> Result<(), Fault> {
    team.agreed(None, stage).map(drop)
}

/// A stage within the host, and its segment.
enum Chore {
    Down(usize),
    Up(usize),
}

/// The watch of a leader that has chores to do while it waits for the network.
struct Busy<'a> {
    watch: &'a dyn Watch,
    next_chore: RefCell<&'a mut dyn FnMut() -> Result<bool, Fault>>,
}

impl Watch for Busy<'_> {
    fn pace(&self) -> Pace {
        self.watch.pace()
    }

    fn check(&self, waited: Duration) -> Result<(), Fault> {
        self.watch.check(waited)
    }

    fn meanwhile(&self) -> Result<bool, Fault> {
        self.next_chore.borrow_mut()()
    }
}
