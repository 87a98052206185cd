//! The rounds of the host's algorithms, written down for a GPU to run.

use allhands_transports::gpu::Region;
use allhands_transports::{Buffers, Fold, Route, Shape};

use crate::Algorithm;
use crate::algorithms::rounds::{Outcome, Rounds, Spans};
use crate::algorithms::{Pattern, Work, flat};
use crate::group::Group;

/// A round on device memory, as [`Round`](allhands_transports::Round) describes one on the host.
pub(super) struct Plan<'a> {
    pub rank: usize,
    pub shape: Shape,
    /// What each rank gets.
    pub sends: Vec<Region<'a>>,
    /// Where each rank's data goes.
    pub receives: Vec<Region<'a>>,
    /// If the round folds, the size of an element.
    pub unit: Option<usize>,
    /// The whole buffers that it reads and writes, which may be one.
    pub source: Region<'a>,
    pub target: Region<'a>,
}

/// The rounds of `work`, with `source` and `target` in place of its buffers, which are empty. There is at least one.
pub(super) fn plan<'a>(
    group: &Group,
    work: &mut Work<'_>,
    algorithm: Algorithm,
    [source, target]: [Region<'a>; 2],
) -> Vec<Plan<'a>> {
    let mut planner = Planner { rank: group.rank, size: group.size(), source, target, rounds: Vec::new() };
    let _never_stops = match (algorithm, work.pattern) {
        (Algorithm::Split, Pattern::Reduce { reducer, root: None }) => {
            flat::reduce_split(&mut planner, work.buffers.reborrow(), &reducer, None, &mut Vec::new())
        }
        _ => flat::direct(&mut planner, work),
    };
    planner.rounds
}

struct Planner<'a> {
    rank: usize,
    size: usize,
    source: Region<'a>,
    target: Region<'a>,
    rounds: Vec<Plan<'a>>,
}

impl<'a> Planner<'a> {
    /// The region that a round on `buffers` reads.
    fn source(&self, buffers: &Buffers<'_>) -> Region<'a> {
        if matches!(buffers, Buffers::InPlace(_)) { self.target } else { self.source }
    }
}

impl Rounds for Planner<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    /// Each transport cuts a round into the pieces that suit it.
    fn segment_len(&self) -> usize {
        usize::MAX
    }

    fn with_route(&mut self, _: impl FnOnce(&mut Route), rounds: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        rounds(self)
    }

    fn lens(&self, buffers: &mut Buffers<'_>) -> (usize, usize) {
        (self.source(buffers).len(), self.target.len())
    }

    fn round(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl Spans,
        receives: impl Spans,
        fold: Option<&dyn Fold>,
    ) -> Outcome {
        let source = self.source(&buffers);
        self.rounds.push(Plan {
            rank: self.rank,
            shape,
            sends: (0..self.size).map(sends).map(|span| source.slice(span)).collect(),
            receives: (0..self.size).map(receives).map(|span| self.target.slice(span)).collect(),
            unit: fold.map(Fold::unit),
            source,
            target: self.target,
        });
        Ok(())
    }
}
