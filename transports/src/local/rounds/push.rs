//! Pushing data into peers' shared buffers.
//!
//! As in MPI's one-sided calls, a rank first *exposes* its target: it puts a descriptor of a span for each writer into
//! the second half of its slot. They write it between the first phase and the closing barrier.

use super::{ActiveRound, EXPOSED, PUSHES_RESULT, Source, SpanDescriptor, scratch_piece, to_line_end};
use crate::copy::{copy, copy_unfenced, fence};
use crate::local::pull::PeerData;
use crate::{Fault, Fold, Span};

/// Shorter spans are always staged, so exposing a target for them would be wasted.
const EXPOSE_FROM: usize = 64 << 10;
/// How much a rank writes before it looks again whether the group has failed.
const PUSH_PIECE: usize = 1 << 20;

impl<const PAIR: bool> ActiveRound<'_, PAIR> {
    /// Where `rank` describes the span that it exposes to `writer` in `phase`.
    fn exposed_span(&self, rank: usize, phase: u32, writer: usize) -> *mut SpanDescriptor {
        let len = self.end.segment.layout.slot_len;
        self.end.segment.payload(rank, phase, len).wrapping_add(len / 2).cast::<SpanDescriptor>().wrapping_add(writer)
    }

    /// Whether a rank that sends nothing should expose its target, so that its senders share the copying.
    #[inline]
    pub(super) fn wants_pushes(&self) -> bool {
        let is_long = |span: &Span| span.len() >= EXPOSE_FROM;
        self.round.route.push_one_in > 0 && self.round.fold.is_none() && self.receives().iter().any(is_long)
    }

    /// Exposes a span to each rank, and tells whether it could: the target must be a shared buffer.
    pub(super) fn expose(&self, phase: u32, spans: &[Span]) -> bool {
        let target = std::ptr::slice_from_raw_parts(self.raw.target, self.raw.target_len);
        let Some(location) = self.end.shared(target) else { return false };
        for (writer, span) in spans.iter().enumerate() {
            assert!(span.is_empty() || span.end <= self.raw.target_len);
            let exposed_span = self.exposed_span(self.rank(), phase, writer);
            // SAFETY: the slot has room, and is ours until we set its flag.
            unsafe { exposed_span.write_unaligned((location.encode(), [span.start, span.len()])) };
        }
        true
    }

    /// Finds the `len` bytes that `owner` has exposed to this rank.
    fn exposed_target(&mut self, owner: usize, phase: u32, len: usize) -> Result<*mut u8, Fault> {
        // SAFETY: the rank wrote its descriptors before it published the phase.
        let descriptor = unsafe { self.exposed_span(owner, phase, self.rank()).read_unaligned() };
        match self.resolve(owner, descriptor, len)? {
            PeerData::Mapped(target) => Ok(target.cast_mut()),
            PeerData::OtherProcess(_) => unreachable!("only shared buffers are written"),
        }
    }

    /// How much of a span of `len` bytes a receiver that has exposed it still pulls itself.
    pub(super) fn pulled_len(&self, len: usize) -> usize {
        (len - len / self.round.route.push_one_in) & !63
    }

    /// Pushes the ends of this rank's sends to the ranks that have exposed their targets.
    pub(super) fn push(&mut self, phase: u32) -> Result<(), Fault> {
        for (to, span) in self.sends().iter().enumerate() {
            if span.is_empty() || self.round_info(to, phase).0 != EXPOSED {
                continue;
            }
            let (source, target) =
                (self.raw.source.wrapping_add(span.start), self.exposed_target(to, phase, span.len())?);
            for at in (self.pulled_len(span.len())..span.len()).step_by(PUSH_PIECE) {
                let (len, bypass_cache) = (PUSH_PIECE.min(span.len() - at), self.round.route.bypass_cache);
                self.end.with_peer_access(|| {
                    // SAFETY: both spans were checked. The receiver leaves this part alone until the closing barrier,
                    // or until it has failed the group and this access has ended.
                    unsafe { copy(source.add(at), target.add(at), len, bypass_cache) };
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Folds this rank's span, and writes the result to that span of every rank's target.
    pub(super) fn fold_and_push(&mut self, fold: &dyn Fold, phase: u32) -> Result<(), Fault> {
        let (folded, route, end) = (self.round.folded(), self.round.route, self.end);
        self.state.targets.clear();
        for rank in (end.rank..self.size()).chain(0..end.rank) {
            // SAFETY: the rank has published the phase, and reuses the slot only after this rank has moved on.
            if unsafe { end.segment.cell(rank, phase).kind.get().read() } & PUSHES_RESULT == 0 {
                // Its slot holds old data where the descriptors would be.
                return Err(Fault::System("only some ranks push their results".into()));
            }
            let target = self.exposed_target(rank, phase, folded.len())?;
            self.state.targets.push(target);
        }
        let (state, piece) = (&mut *self.state, scratch_piece(route) / fold.unit() * fold.unit());
        state.scratch.resize(state.scratch.len().max(piece + 64), 0);
        let mut at = 0;
        while at < folded.len() {
            end.with_peer_access(|| {
                let (stop, result) = (folded.len().min(at + PUSH_PIECE), state.aligned_scratch());
                while at < stop {
                    let len = to_line_end(state.targets[0].wrapping_add(at), piece, fold.unit()).min(folded.len() - at);
                    state.operands.clear();
                    state.operands.extend(state.sources.iter().map(|source| match source {
                        Source::Pulled(PeerData::Mapped(data)) => data.wrapping_add(at),
                        _ => unreachable!("all ranks that push results have shared buffers"),
                    }));
                    // SAFETY: the scratch holds a piece, and each operand and target `len` more bytes. No other rank
                    // uses this span of any buffer until the closing barrier, or until this access has ended.
                    unsafe {
                        fold.apply(result, &state.operands, len);
                        state.targets.iter().for_each(|to| copy_unfenced(result, to.add(at), len, route.bypass_cache));
                    }
                    at += len;
                }
                fence(route.bypass_cache);
                Ok(())
            })?;
        }
        Ok(())
    }
}
