//! What the direct algorithm runs on: a team, which runs its round in host memory, or a plan of it for a GPU.

use allhands_transports::{Buffers, Fold, Shape, Span};

use super::team::{Step, Team};

pub(super) trait Rounds {
    fn rank(&self) -> usize;

    /// The bytes of the source and of the target.
    fn lens(&self, buffers: &mut Buffers<'_>) -> (usize, usize);

    /// See [`Team::copy`].
    fn copy(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl FnMut(usize) -> Span,
        receives: impl FnMut(usize) -> Span,
    ) -> Step;

    /// See [`Team::fold`].
    fn fold(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl FnMut(usize) -> Span,
        receives: impl FnMut(usize) -> Span,
        fold: &dyn Fold,
    ) -> Step;
}

impl Rounds for Team<'_> {
    #[inline(always)]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline(always)]
    fn lens(&self, buffers: &mut Buffers<'_>) -> (usize, usize) {
        (buffers.source().len(), buffers.target().len())
    }

    #[inline(always)]
    fn copy(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl FnMut(usize) -> Span,
        receives: impl FnMut(usize) -> Span,
    ) -> Step {
        Team::copy(self, buffers, shape, sends, receives)
    }

    #[inline(always)]
    fn fold(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl FnMut(usize) -> Span,
        receives: impl FnMut(usize) -> Span,
        fold: &dyn Fold,
    ) -> Step {
        Team::fold(self, buffers, shape, sends, receives, fold)
    }
}

#[cfg(feature = "nccl")]
pub(crate) use plan::Plan;

#[cfg(feature = "nccl")]
mod plan {
    use allhands_transports::gpu::Region;

    use super::*;
    use crate::algorithms::{Work, flat};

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

        fn copy(
            &mut self,
            _: Buffers<'_>,
            shape: Shape,
            mut sends: impl FnMut(usize) -> Span,
            mut receives: impl FnMut(usize) -> Span,
        ) -> Step {
            self.shape = shape;
            self.sends.iter_mut().enumerate().for_each(|(to, sent)| *sent = self.source.slice(sends(to)));
            self.receives.iter_mut().enumerate().for_each(|(from, got)| *got = self.target.slice(receives(from)));
            Ok(())
        }

        fn fold(
            &mut self,
            buffers: Buffers<'_>,
            shape: Shape,
            sends: impl FnMut(usize) -> Span,
            receives: impl FnMut(usize) -> Span,
            fold: &dyn Fold,
        ) -> Step {
            self.unit = Some(fold.unit());
            self.copy(buffers, shape, sends, receives)
        }
    }
}
