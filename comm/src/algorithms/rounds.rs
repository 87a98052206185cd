//! What algorithms run on: a team, which runs rounds in host memory, or a plan of one for a GPU.

use allhands_transports::{Buffers, Fault, Fold, Route, Shape, Span};

/// Why an algorithm ended early.
pub(crate) enum Stop {
    Disagreed,
    Failed(Fault),
}

pub(crate) type Step = Result<(), Stop>;

/// Gives a span for each rank. It is asked for every rank, in order.
pub(crate) trait Spans: FnMut(usize) -> Span {}

impl<F: FnMut(usize) -> Span> Spans for F {}

pub(crate) trait Rounds {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// How many bytes of a buffer a split algorithm takes through all its rounds at a time.
    fn segment_len(&self) -> usize;

    /// Takes `steps` with a `change` to the hints on how data should move in host memory.
    fn with_route(&mut self, change: impl FnOnce(&mut Route), steps: impl FnOnce(&mut Self) -> Step) -> Step;

    /// The bytes of the source and of the target.
    fn lens(&self, buffers: &mut Buffers<'_>) -> (usize, usize);

    /// Takes a [`fold`](Self::fold) if there is one, and else a [`copy`](Self::copy).
    fn round(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl Spans,
        receives: impl Spans,
        fold: Option<&dyn Fold>,
    ) -> Step;

    /// Sends each rank the span that `sends` gives for it, and puts each rank's data where `receives` says.
    #[inline(always)]
    fn copy(&mut self, buffers: Buffers<'_>, shape: Shape, sends: impl Spans, receives: impl Spans) -> Step {
        self.round(buffers, shape, sends, receives, None)
    }

    /// As [`Self::copy`], but all that is received goes to one span and is folded in rank order.
    #[inline(always)]
    fn fold(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl Spans,
        receives: impl Spans,
        fold: &dyn Fold,
    ) -> Step {
        self.round(buffers, shape, sends, receives, Some(fold))
    }
}
