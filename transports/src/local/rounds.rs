//! Collective rounds in shared memory.
//!
//! Ranks move in *beats*: each fills a slot, sets the slot's flag to the beat's number, and waits for the flags that
//! it needs. Slots take turns (see [`SLOTS`](crate::protocol::SLOTS)), so no closing barrier guards them.
//!
//! The first beat of a round carries the header and says how the rank's data is offered. *Staged* data is copied
//! into the slots a *chunk* per beat, with a *lane* for each receiver, or one lane if all get the same. Other data is
//! read where it lies: the lanes then hold its spans, and one more beat tells the owner that all have finished.

use std::sync::Arc;
use std::time::Duration;

use super::Endpoint;
use super::place::{Place, Remote};
use super::segment::{INLINE, Opening};
use crate::copy::{copy, settle};
use crate::os::Mapping;
use crate::protocol::MAX_LEAD;
use crate::round::{RawBuffers, clip};
use crate::wait::wait;
use crate::{Departure, Fault, Fold, Header, Progress, Round, Shape, Span, Watch};

/// How much of each foreign source a fold pulls at once: enough to hide the system call, little enough to stay in L2.
const PULL_PIECE: usize = 128 << 10;
/// How much a fold that goes through scratch memory does at once, in L1.
const STREAM_PIECE: usize = 8 << 10;

/// What a lane holds when the data is not staged: its place, and the span that the receiver gets.
type Directions = ([u64; 3], [usize; 2]);

/// The values of a line's `kind`.
const STAGED: u32 = 0;
const IN_PLACE: u32 = 1;

/// Where one rank's data for this rank is.
#[derive(Clone, Copy)]
enum Source {
    Nothing,
    Staged { longest: usize },
    Remote(Remote),
}

/// What a rank keeps between rounds, so that a round allocates nothing.
pub(super) struct State {
    /// The last beat that this rank published.
    beat: u32,
    /// The last beat that all ranks are known to have published.
    common: u32,
    sources: Vec<Source>,
    kept: Vec<Arc<Mapping>>,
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
        Self {
            beat: 0,
            common: 0,
            sources: vec![Source::Nothing; size],
            kept: Vec::new(),
            operands: Vec::with_capacity(size),
            scratch: Vec::new(),
        }
    }

    pub fn run(&mut self, end: &Endpoint, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        let size = end.members.len();
        let raw = round.checked(end.rank, size);
        let lanes = if round.shape == Shape::Whole { 1 } else { (size - 1).max(1) };
        let unit = round.fold.map_or(1, Fold::unit);
        let room = end.segment.layout.slot_len.min(round.route.chunk);
        let lane_len = if lanes == 1 { room } else { room / lanes };
        let lane_len = if lane_len >= 64 { lane_len & !63 } else { lane_len };
        let chunk = if unit.is_power_of_two() { lane_len & !(unit - 1) } else { lane_len / unit * unit }.max(unit);
        let guard = FailOnUnwind(end);
        let outcome = end.alarm().and_then(|()| Run { state: self, end, round, raw, lanes, chunk, watch }.run());
        std::mem::forget(guard);
        self.kept.clear();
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
    fn run(&mut self) -> Result<Header, Fault> {
        let (end, header) = (self.end, self.round.header.unwrap_or_default());
        end.alarm()?;
        let longest = self.lanes().map(|(_, span)| span.len()).max().unwrap_or(0);
        let source = std::ptr::slice_from_raw_parts(self.raw.source, self.raw.source_len);
        let place = if self.raw.overwrites_sends {
            Place::Staged
        } else {
            end.place(source, longest * self.lanes, self.round.route)
        };
        let staging = if place == Place::Staged { longest } else { 0 };
        let first = self.claim_slot()?;
        let line = end.segment.line(end.rank, first);
        if end.members.len() == 2 {
            // Writing the second cache line too, needed or not, makes it move to the peer as the first does.
            // SAFETY: the slot is ours to write until we set its flag.
            unsafe { line.inline.get().cast::<u8>().add(INLINE - 1).write_volatile(0) };
        }
        if place == Place::Staged {
            self.stage(first, 0, staging);
        } else {
            self.direct(first, place);
        }
        // SAFETY: the slot is ours to write until we set its flag.
        unsafe {
            line.kind.get().write(if place == Place::Staged { STAGED } else { IN_PLACE });
            line.body.get().write(Opening { header, longest: longest as u64 });
        }
        self.meet()?;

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
            let next = self.claim_slot()?;
            self.stage(next, done + self.chunk, staging);
            self.publish();
            end.segment.commons().bell.ring();
            self.consume(beat, done..done + self.chunk, in_place)?;
            (beat, done) = (next, done + self.chunk);
            // A rank that only sends waits for nobody here, and may be gone before the others have read.
            let stages_more = |from: usize| {
                matches!(self.state.sources[from], Source::Staged { .. }) && self.round.receives[from].len() > done
            };
            self.await_flags(beat, stages_more, false)?;
        }
        self.consume(beat, done..usize::MAX, in_place)?;
        if in_place {
            self.claim_slot()?;
            self.meet()?;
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
    #[inline(always)]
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
    #[inline(always)]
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

    /// Waits until all have finished with the slot of this rank's next beat, and returns that beat.
    #[inline]
    fn claim_slot(&mut self) -> Result<u32, Fault> {
        if self.state.beat.wrapping_sub(self.state.common) > MAX_LEAD {
            self.state.common = self.state.beat.wrapping_sub(MAX_LEAD);
            self.await_flags(self.state.common, |_| true, false)?;
        }
        Ok(self.state.beat.wrapping_add(1))
    }

    /// Publishes a beat and waits until all have.
    #[inline(always)]
    fn meet(&mut self) -> Result<(), Fault> {
        let bell = &self.end.segment.commons().bell;
        self.publish();
        // Of many ranks only the last to arrive should wake the sleepers. One of two can ring at once.
        let is_pair = self.end.members.len() == 2;
        if is_pair {
            settle();
            bell.ring();
        }
        self.await_flags(self.state.beat, |_| true, true)?;
        if !is_pair {
            bell.ring();
        }
        self.state.common = self.state.beat;
        Ok(())
    }

    /// Waits until the `needed` ranks have published `beat`. If all `meet` there, any that is gone left too early.
    #[inline]
    fn await_flags(&self, beat: u32, needed: impl Fn(usize) -> bool, meet: bool) -> Result<(), Fault> {
        let (end, size) = (self.end, self.end.members.len());
        let is_missing = |rank: usize| rank != end.rank && needed(rank) && end.segment.line(rank, beat).poll() != beat;
        let mut arrived = 0;
        let poll = || {
            // Looking at all flags, not only up to the first that is missing, overlaps their cache misses.
            arrived = (arrived..size).rev().fold(size, |first, rank| if is_missing(rank) { rank } else { first });
            Ok(if arrived == size { Progress::Done } else { Progress::Idle })
        };
        let check = |waited| {
            let ask_host = waited > Duration::from_millis(10);
            // A rank that has gone can publish no more, so its flag is read after its departure.
            let went_early = |&rank: &usize| end.departure(rank, ask_host).is_some() && (meet || is_missing(rank));
            end.check((0..size).filter(went_early), ask_host)
        };
        wait(&end.segment.commons().bell, self.watch, poll, check)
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
            self.state.sources[from] = if span.is_empty() {
                Source::Nothing
            } else if from == self.end.rank {
                Source::Remote(Remote::Mapped(self.raw.source.wrapping_add(self.round.sends[from].start)))
            } else if let (STAGED, opening) = self.opening(from, beat) {
                assert!(span.len() as u64 <= opening.longest, "a receive is longer than its send");
                Source::Staged { longest: opening.longest as usize }
            } else {
                let lane = self.incoming(from, beat, size_of::<Directions>());
                // SAFETY: the rank wrote its directions there before it published the beat.
                let (place, [start, len]) = unsafe { lane.cast::<Directions>().read_unaligned() };
                assert_eq!(len, span.len(), "a receive differs from its send");
                Source::Remote(self.end.find(Place::decode(place), start, &mut self.state.kept)?)
            };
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
            match self.state.sources[from] {
                _ if part.is_empty() => {}
                Source::Nothing => {}
                Source::Remote(Remote::Mapped(own)) if own.wrapping_add(window.start) == target => {}
                // SAFETY: the span was checked, and the lane holds this chunk of it.
                Source::Staged { longest } => unsafe {
                    copy(self.incoming(from, beat, self.chunk.min(longest)), target, part.len(), route.bypass_cache);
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
        // Only the copy loops write whole lines without fetching them first.
        let via_scratch = route.bypass_cache || (route.passed_on && folded.len() >= 4 * STREAM_PIECE);
        if foreign > 0 || via_scratch {
            piece = if foreign > 0 { PULL_PIECE } else { STREAM_PIECE } / fold.unit() * fold.unit();
            self.state.scratch.resize(self.state.scratch.len().max((foreign + 1) * piece), 0);
        }
        let (mut at, stop) = (window.start, window.end.min(folded.len()));
        while at < stop {
            let len = piece.min(stop - at);
            let mut spare = self.state.scratch.as_mut_ptr();
            self.state.operands.clear();
            for (from, &source) in self.state.sources.iter().enumerate() {
                let operand = match source {
                    Source::Nothing => continue,
                    Source::Staged { longest } => {
                        self.incoming(from, beat, self.chunk.min(longest)).wrapping_add(at - window.start)
                    }
                    Source::Remote(Remote::Mapped(data)) => data.wrapping_add(at),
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
                if via_scratch {
                    fold.apply(spare, &self.state.operands, len);
                    copy(spare, target, len, route.bypass_cache);
                } else {
                    fold.apply(target, &self.state.operands, len);
                }
            }
            at += len;
        }
        Ok(())
    }
}
