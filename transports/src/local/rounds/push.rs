//! Writing peers' shared buffers.
//!
//! A rank *invites* others by putting a span of its target for each into the second half of its slot. They write it
//! between the first beat and the closing one.

use super::{Directions, INVITING, Run, SPREADING, Source, scratch_piece, to_line_end};
use crate::copy::{copy, copy_unfenced, fence};
use crate::local::pull::Remote;
use crate::{Fault, Fold, Span};

/// No sender leaves less than this where it lies.
const INVITE_FROM: usize = 64 << 10;
/// How much a rank writes before it looks again whether the group has failed.
const VISIT: usize = 1 << 20;

impl<const PAIR: bool> Run<'_, PAIR> {
    /// Where `rank` invites `guest` in `beat`.
    fn invitation(&self, rank: usize, beat: u32, guest: usize) -> *mut Directions {
        let len = self.end.segment.layout.slot_len;
        self.end.segment.payload(rank, beat, len).wrapping_add(len / 2).cast::<Directions>().wrapping_add(guest)
    }

    /// Whether a rank that sends nothing should invite its senders.
    #[inline]
    pub(super) fn wants_help(&self) -> bool {
        let is_long = |span: &Span| span.len() >= INVITE_FROM;
        self.round.route.pushed > 0 && self.round.fold.is_none() && self.receives().iter().any(is_long)
    }

    /// Invites each rank to its span, if the target is a shared buffer.
    pub(super) fn invite(&self, beat: u32, spans: &[Span]) -> bool {
        let target = std::ptr::slice_from_raw_parts(self.raw.target, self.target_len);
        let Some(place) = self.end.shared(target) else { return false };
        for (guest, span) in spans.iter().enumerate() {
            assert!(span.is_empty() || span.end <= self.target_len);
            let invitation = self.invitation(self.rank(), beat, guest);
            // SAFETY: the slot has room, and is ours until we set its flag.
            unsafe { invitation.write_unaligned((place.encode(), [span.start, span.len()])) };
        }
        true
    }

    /// Finds the `len` bytes that `host` has invited this rank to write.
    fn accept(&mut self, host: usize, beat: u32, len: usize) -> Result<*mut u8, Fault> {
        // SAFETY: the rank wrote its invitations before it published the beat.
        let descriptor = unsafe { self.invitation(host, beat, self.rank()).read_unaligned() };
        match self.resolve(host, descriptor, len)? {
            Remote::Mapped(target) => Ok(target.cast_mut()),
            Remote::Foreign(_) => unreachable!("only shared buffers are written"),
        }
    }

    /// How much of `len` bytes a receiver that invites still reads itself.
    pub(super) fn unpushed(&self, len: usize) -> usize {
        (len - len / self.round.route.pushed) & !63
    }

    /// Writes the ends of this rank's sends to the ranks that invite it.
    pub(super) fn push(&mut self, beat: u32) -> Result<(), Fault> {
        for (to, span) in self.sends().iter().enumerate() {
            if span.is_empty() || self.opening(to, beat).0 != INVITING {
                continue;
            }
            let (source, target) = (self.raw.source.wrapping_add(span.start), self.accept(to, beat, span.len())?);
            for at in (self.unpushed(span.len())..span.len()).step_by(VISIT) {
                let (len, bypass_cache) = (VISIT.min(span.len() - at), self.round.route.bypass_cache);
                self.end.visiting(|| {
                    // SAFETY: both spans were checked. The receiver leaves this part alone until the closing beat,
                    // or until it has failed the group and the visit has ended.
                    unsafe { copy(source.add(at), target.add(at), len, bypass_cache) };
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Folds this rank's span, and writes the result to that span of every rank's target.
    pub(super) fn spread(&mut self, fold: &dyn Fold, beat: u32) -> Result<(), Fault> {
        let (folded, route, end) = (self.round.folded(), self.round.route, self.end);
        self.state.targets.clear();
        for rank in (end.rank..self.size()).chain(0..end.rank) {
            // SAFETY: the rank has published the beat, and reuses the slot only after this rank has moved on.
            if unsafe { end.segment.line(rank, beat).kind.get().read() } & SPREADING == 0 {
                // Its slot holds old data where the invitations would be.
                return Err(Fault::System("only some ranks spread their folds".into()));
            }
            let target = self.accept(rank, beat, folded.len())?;
            self.state.targets.push(target);
        }
        let (state, piece) = (&mut *self.state, scratch_piece(route) / fold.unit() * fold.unit());
        state.scratch.resize(state.scratch.len().max(piece + 64), 0);
        let mut at = 0;
        while at < folded.len() {
            end.visiting(|| {
                let (stop, result) = (folded.len().min(at + VISIT), state.aligned_scratch());
                while at < stop {
                    let len = to_line_end(state.targets[0].wrapping_add(at), piece, fold.unit()).min(folded.len() - at);
                    state.operands.clear();
                    state.operands.extend(state.sources.iter().map(|source| match source {
                        Source::Remote(Remote::Mapped(data)) => data.wrapping_add(at),
                        _ => unreachable!("all ranks spread from shared buffers"),
                    }));
                    // SAFETY: the scratch holds a piece, and each operand and target `len` more bytes. No other rank
                    // uses this span of any buffer until the closing beat, or until the visit has ended.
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
