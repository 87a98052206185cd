//! Collective rounds in shared memory.
//!
//! Ranks move in *beats*: each fills a slot, sets the slot's flag to the beat's number, and waits for all flags. Slots
//! take turns (see [`SLOTS`](crate::protocol::SLOTS)), so no closing barrier guards them.
//!
//! The first beat of a round carries the header and says how the rank's data is offered. *Staged* data is copied
//! into the slots a *chunk* per beat, with a *lane* for each receiver, or one lane if all get the same. Other data is
//! read where it lies: the lanes then hold its spans, and one more beat tells the owner that all have finished.

use std::time::Duration;

use super::Endpoint;
use super::place::{Place, Remote};
use super::segment::{INLINE, Opening};
use crate::copy::copy;
use crate::round::{RawBuffers, clip};
use crate::wait::wait;
use crate::{Departure, Fault, Fold, Header, Progress, Round, Shape, Span, Watch};

/// How much of each foreign source a fold pulls at once: enough to hide the system call, little enough to stay in L2.
const PULL_PIECE: usize = 128 << 10;
/// How much a fold that writes past the caches does at once, in L1.
const STREAM_PIECE: usize = 8 << 10;

/// What a lane holds when the data is not staged: its place, and the span that the receiver gets.
type Directions = ([u64; 3], [usize; 2]);

/// The values of a line's `kind`.
const STAGED: u32 = 0;
const IN_PLACE: u32 = 1;

/// Where one rank's data for this rank is.
enum Source {
    Nothing,
    Staged { longest: usize },
    Remote(Remote),
}

/// What a rank keeps between rounds, so that a round allocates nothing.
pub(super) struct State {
    /// The last beat that this rank published.
    beat: u32,
    sources: Vec<Source>,
    operands: Vec<*const u8>,
    scratch: Vec<u8>,
}

// SAFETY: the pointers are only followed during the round that stored them.
unsafe impl Send for State {}

/// Fails the group if a fold panics, before the unwinding frees memory that peers read.
struct FailOnUnwind<'a>(&'a Endpoint);

impl Drop for FailOnUnwind<'_> {
    fn drop(&mut self) {
        self.0.fail(self.0.site.host.gone(self.0.members[self.0.rank], Departure::Panicked));
    }
}

impl State {
    pub fn new(size: usize) -> Self {
        Self { beat: 0, sources: Vec::with_capacity(size), operands: Vec::with_capacity(size), scratch: Vec::new() }
    }

    pub fn run(&mut self, end: &Endpoint, mut round: Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        let size = end.members.len();
        let raw = round.checked(end.rank, size);
        let lanes = if round.shape == Shape::Whole { 1 } else { (size - 1).max(1) };
        let unit = round.fold.map_or(1, Fold::unit);
        let room = end.segment.layout.slot_len.min(round.route.chunk);
        let lane_len = if lanes == 1 { room } else { room / lanes };
        let lane_len = if lane_len >= 64 { lane_len & !63 } else { lane_len };
        let chunk = if unit.is_power_of_two() { lane_len & !(unit - 1) } else { lane_len / unit * unit }.max(unit);
        let guard = FailOnUnwind(end);
        let outcome =
            end.alarm().and_then(|()| Run { state: self, end, round: &round, raw, lanes, chunk, watch }.run());
        std::mem::forget(guard);
        self.sources.clear();
        outcome.map_err(|fault| end.fail(fault))
    }
}

/// One round in progress.
struct Run<'a> {
    state: &'a mut State,
    end: &'a Endpoint,
    round: &'a Round<'a>,
    raw: RawBuffers,
    lanes: usize,
    /// The bytes of one lane in one beat.
    chunk: usize,
    watch: &'a dyn Watch,
}

impl Run<'_> {
    #[inline]
    fn run(mut self) -> Result<Header, Fault> {
        let (end, header) = (self.end, self.round.header.unwrap_or_default());
        let longest = self.lanes().map(|(_, span)| span.len()).max().unwrap_or(0);
        let source = std::ptr::slice_from_raw_parts(self.raw.source, self.raw.source_len);
        let place =
            if self.raw.overwrites_sends { Place::Staged } else { end.place(source, longest, self.round.route) };
        let staging = if place == Place::Staged { longest } else { 0 };
        let first = self.state.beat.wrapping_add(1);
        if place == Place::Staged {
            self.stage(first, 0, staging);
        } else {
            self.direct(first, place);
        }
        let line = end.segment.line(end.rank, first);
        // SAFETY: the slot is ours to write until we set its flag.
        unsafe {
            line.kind.get().write(if place == Place::Staged { STAGED } else { IN_PLACE });
            line.body.get().write(Opening { header, longest: longest as u64 });
        }
        self.publish();
        self.await_all(first)?;

        let (mut merged, mut staged, mut in_place) = (header, staging, place != Place::Staged);
        for peer in (0..end.members.len()).filter(|&peer| peer != end.rank) {
            let (kind, opening) = self.opening(peer, first);
            merged = merged.merge(opening.header);
            in_place |= kind == IN_PLACE;
            staged = staged.max(if kind == STAGED { opening.longest as usize } else { 0 });
        }
        if !merged.agrees() {
            return Ok(merged);
        }
        self.find_sources(first)?;

        let (mut beat, mut done) = (first, 0);
        while done + self.chunk < staged {
            // Staging ahead keeps peers busy while this rank reads.
            self.stage(beat.wrapping_add(1), done + self.chunk, staging);
            self.publish();
            self.consume(beat, done..done + self.chunk, in_place)?;
            (beat, done) = (beat.wrapping_add(1), done + self.chunk);
            self.await_all(beat)?;
        }
        self.consume(beat, done..usize::MAX, in_place)?;
        if in_place {
            self.publish();
            self.await_all(beat.wrapping_add(1))?;
        }
        Ok(merged)
    }

    /// The lanes that this rank fills, with the span of the source that each carries.
    #[inline]
    fn lanes(&self) -> impl Iterator<Item = (usize, Span)> {
        (0..self.lanes).map(|lane| match self.round.shape {
            Shape::Whole => (lane, self.round.whole(self.end.rank)),
            Shape::Pieces => {
                (lane, self.round.sends.get(lane + usize::from(lane >= self.end.rank)).cloned().unwrap_or_default())
            }
        })
    }

    /// Where lane `lane` of `rank` starts in `beat`, when each lane holds up to `len` bytes.
    #[inline]
    fn lane(&self, rank: usize, beat: u32, lane: usize, len: usize) -> *mut u8 {
        let packed = self.lanes * len <= INLINE;
        let stride = if packed { len } else { len.next_multiple_of(64).min(self.chunk.max(len)) };
        self.end.segment.payload(rank, beat, self.lanes * stride).wrapping_add(lane * stride)
    }

    /// This rank's lane among those of `from`.
    #[inline]
    fn incoming(&self, from: usize, beat: u32, len: usize) -> *const u8 {
        let lane = if self.lanes == 1 { 0 } else { self.end.rank - usize::from(self.end.rank > from) };
        self.lane(from, beat, lane, len)
    }

    /// Copies the chunk at `offset` of each send into the slot of `beat`.
    #[inline]
    fn stage(&self, beat: u32, offset: usize, longest: usize) {
        if offset >= longest {
            return;
        }
        for (lane, span) in self.lanes() {
            let part = clip(&span, &(offset..offset + self.chunk));
            let lane = self.lane(self.end.rank, beat, lane, longest.min(self.chunk));
            // SAFETY: the span was checked, the lane holds a chunk, and the slot is ours until we set its flag.
            unsafe { copy(self.raw.source.wrapping_add(part.start), lane, part.len(), false) };
        }
    }

    /// Tells each receiver where its data lies.
    fn direct(&self, beat: u32, place: Place) {
        for (lane, span) in self.lanes() {
            let lane = self.lane(self.end.rank, beat, lane, size_of::<Directions>());
            // SAFETY: the lane has room, and the slot is ours until we set its flag.
            unsafe { lane.cast::<Directions>().write_unaligned((place.encode(), [span.start, span.len()])) };
        }
    }

    #[inline]
    fn publish(&mut self) {
        self.state.beat = self.state.beat.wrapping_add(1);
        self.end.segment.line(self.end.rank, self.state.beat).flag.set(self.state.beat);
    }

    /// Waits until all ranks have published `beat`. Whoever sees that wakes those that sleep.
    #[inline]
    fn await_all(&self, beat: u32) -> Result<(), Fault> {
        let (end, size) = (self.end, self.end.members.len());
        let bell = &end.segment.commons().bell;
        let mut arrived = 0;
        let poll = || {
            // Looking at all flags, not only up to the first that is missing, overlaps their cache misses.
            let mut missing = size;
            for rank in (arrived..size).rev() {
                if rank != end.rank && end.segment.line(rank, beat).flag.get() != beat {
                    missing = rank;
                }
            }
            arrived = missing;
            Ok(if missing == size { Progress::Done } else { Progress::Idle })
        };
        // No rank can finish a round while a flag is missing, so any that is gone has left too early.
        wait(bell, self.watch, poll, |waited| end.check(0..size, waited > Duration::from_millis(10)))?;
        bell.ring();
        Ok(())
    }

    #[inline]
    fn opening(&self, rank: usize, beat: u32) -> (u32, Opening) {
        let line = self.end.segment.line(rank, beat);
        // SAFETY: the rank has published the beat, and reuses the slot only after this rank has moved on.
        unsafe { (line.kind.get().read(), line.body.get().read()) }
    }

    #[inline]
    fn find_sources(&mut self, beat: u32) -> Result<(), Fault> {
        for (from, span) in self.round.receives.iter().enumerate() {
            let source = if span.is_empty() {
                Source::Nothing
            } else if from == self.end.rank {
                Source::Remote(Remote::Mapped(self.raw.source.wrapping_add(self.round.sends[from].start), None))
            } else if let (STAGED, opening) = self.opening(from, beat) {
                assert!(span.len() as u64 <= opening.longest, "a receive is longer than its send");
                Source::Staged { longest: opening.longest as usize }
            } else {
                let lane = self.incoming(from, beat, size_of::<Directions>());
                // SAFETY: the rank wrote its directions there before it published the beat.
                let (place, [start, len]) = unsafe { lane.cast::<Directions>().read_unaligned() };
                assert_eq!(len, span.len(), "a receive differs from its send");
                Source::Remote(self.end.find(Place::decode(place), start)?)
            };
            self.state.sources.push(source);
        }
        Ok(())
    }

    /// Writes the bytes at offsets `window` of each receive. Staged ones are in the slots of `beat`.
    #[inline]
    fn consume(&mut self, beat: u32, window: Span, in_place: bool) -> Result<(), Fault> {
        let end = self.end;
        let mut consume = || match self.round.fold {
            Some(fold) => self.fold(fold, beat, window.clone()),
            None => self.copy(beat, window.clone()),
        };
        if in_place { end.reading(consume) } else { consume() }
    }

    #[inline]
    fn copy(&self, beat: u32, window: Span) -> Result<(), Fault> {
        let (rank, size, route) = (self.end.rank, self.end.members.len(), self.round.route);
        // Each rank starts with itself, so that no source is read by all at once.
        for from in (rank..size).chain(0..rank) {
            let part = clip(&self.round.receives[from], &window);
            let target = self.raw.target.wrapping_add(part.start);
            match &self.state.sources[from] {
                _ if part.is_empty() => {}
                Source::Nothing => {}
                Source::Remote(Remote::Mapped(own, _)) if own.wrapping_add(window.start) == target => {}
                // SAFETY: the span was checked, and the lane holds this chunk of it.
                Source::Staged { longest } => unsafe {
                    copy(self.incoming(from, beat, self.chunk.min(*longest)), target, part.len(), route.bypass_cache);
                },
                Source::Remote(remote) => {
                    let target = std::ptr::slice_from_raw_parts_mut(target, part.len());
                    // SAFETY: the span was checked, the data is as long, and `consume` guards peers' memory.
                    unsafe { self.end.fetch(from, remote, window.start, target, route) }?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn fold(&mut self, fold: &dyn Fold, beat: u32, window: Span) -> Result<(), Fault> {
        let (folded, route) = (self.round.folded(), self.round.route);
        let is_foreign = |source: &&Source| matches!(source, Source::Remote(Remote::Foreign(_)));
        let foreign = self.state.sources.iter().filter(is_foreign).count();
        let mut piece = usize::MAX;
        if foreign > 0 || route.bypass_cache {
            piece = if foreign > 0 { PULL_PIECE } else { STREAM_PIECE } / fold.unit() * fold.unit();
            self.state.scratch.resize(self.state.scratch.len().max((foreign + 1) * piece), 0);
        }
        let (mut at, stop) = (window.start, window.end.min(folded.len()));
        while at < stop {
            let len = piece.min(stop - at);
            let mut spare = self.state.scratch.as_mut_ptr();
            self.state.operands.clear();
            for (from, source) in self.state.sources.iter().enumerate() {
                let operand = match source {
                    Source::Nothing => continue,
                    Source::Staged { longest } => {
                        self.incoming(from, beat, self.chunk.min(*longest)).wrapping_add(at - window.start)
                    }
                    Source::Remote(Remote::Mapped(data, _)) => data.wrapping_add(at),
                    Source::Remote(foreign) => {
                        let pulled = std::ptr::slice_from_raw_parts_mut(spare, len);
                        spare = spare.wrapping_add(piece);
                        // SAFETY: the scratch has a piece for each foreign source, and `consume` guards peers' memory.
                        unsafe { self.end.fetch(from, foreign, at, pulled, route) }?;
                        pulled.cast_const().cast()
                    }
                };
                self.state.operands.push(operand);
            }
            let target = self.raw.target.wrapping_add(folded.start + at);
            // SAFETY: each operand holds `len` bytes, only our own can meet the target, and then it equals it. One
            // piece of the scratch is still spare.
            unsafe {
                if route.bypass_cache {
                    fold.apply(spare, &self.state.operands, len);
                    copy(spare, target, len, true);
                } else {
                    fold.apply(target, &self.state.operands, len);
                }
            }
            at += len;
        }
        Ok(())
    }
}
