//! The direct round of a collective, written down for a GPU to run.

use allhands_transports::gpu::Region;
use allhands_transports::{Buffers, Fold, Shape};

use super::rounds::{Rounds, Spans, Step};
use super::{Work, flat};

/// A round on device memory, as [`Round`](allhands_transports::Round) describes one on the host.
pub(crate) struct Plan<'a> {
    pub rank: usize,
    source: Region<'a>,
    target: Region<'a>,
    pub shape: Shape,
    /// What each rank gets.
    pub sends: Vec<Region<'a>>,
    /// Where each rank's data goes.
    pub receives: Vec<Region<'a>>,
    /// If the round folds, the size of an element.
    pub unit: Option<usize>,
}

impl<'a> Plan<'a> {
    /// The direct round of `work`, with `source` and `target` in place of its buffers.
    pub fn new(work: &mut Work<'_>, source: Region<'a>, target: Region<'a>, rank: usize, size: usize) -> Self {
        let (sends, receives) = (vec![Region::default(); size], vec![Region::default(); size]);
        let mut plan = Self { rank, source, target, shape: Shape::Whole, sends, receives, unit: None };
        let _never_stops = flat::direct(&mut plan, work);
        plan
    }

    /// Whether it is one buffer that is read and written.
    pub fn is_in_place(&self) -> bool {
        self.source == self.target
    }
}

impl Rounds for Plan<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn lens(&self, _: &mut Buffers<'_>) -> (usize, usize) {
        (self.source.len(), self.target.len())
    }

    fn round(
        &mut self,
        _: Buffers<'_>,
        shape: Shape,
        mut sends: impl Spans,
        mut receives: impl Spans,
        fold: Option<&dyn Fold>,
    ) -> Step {
        (self.shape, self.unit) = (shape, fold.map(Fold::unit));
        self.sends.iter_mut().enumerate().for_each(|(to, sent)| *sent = self.source.slice(sends(to)));
        self.receives.iter_mut().enumerate().for_each(|(from, got)| *got = self.target.slice(receives(from)));
        Ok(())
    }
}
