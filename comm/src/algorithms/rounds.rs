//! What algorithms run on: a team, which runs rounds in host memory, or a plan of one for a GPU.

use allhands_transports::{Buffers, Fault, Fold, Route, Shape, Span};

/// Why an algorithm ended early.
pub(crate) enum Stop {
    /// The headers on its first round differed, so nothing was written.
    Disagreed,
    Failed(Fault),
}

/// The outcome of some rounds.
pub(crate) type Outcome = Result<(), Stop>;

/// A function from a rank to a span of a buffer, which is empty if nothing moves. It is called for all ranks in order.
pub(crate) trait Spans: FnMut(usize) -> Span {}

impl<F: FnMut(usize) -> Span> Spans for F {}

/// Ranks that can run rounds together.
pub(crate) trait Rounds {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// How many bytes of a buffer a split algorithm takes through all its rounds at a time.
    fn segment_len(&self) -> usize;

    /// Runs `rounds` with a `change` to the hints on how data should move in host memory.
    fn with_route(&mut self, change: impl FnOnce(&mut Route), rounds: impl FnOnce(&mut Self) -> Outcome) -> Outcome;

    /// The bytes of the source and of the target.
    fn lens(&self, buffers: &mut Buffers<'_>) -> (usize, usize);

    /// Runs one round. It sends each rank the span of the source that `sends` gives for it, and puts each rank's data in
    /// the span of the target that `receives` gives. With a `fold`, those spans are all one, which gets the reduction of
    /// the data in rank order.
    fn round(
        &mut self,
        buffers: Buffers<'_>,
        shape: Shape,
        sends: impl Spans,
        receives: impl Spans,
        fold: Option<&dyn Fold>,
    ) -> Outcome;

    /// A round with no fold.
    #[inline(always)]
    fn copy(&mut self, buffers: Buffers<'_>, shape: Shape, sends: impl Spans, receives: impl Spans) -> Outcome {
        self.round(buffers, shape, sends, receives, None)
    }
}
