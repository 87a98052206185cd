//! Collective rounds in shared memory.
//!
//! Ranks move in *beats*: each fills a slot, sets the slot's flag to the beat's number, and waits for the flags that
//! it needs. Slots take turns (see [`SLOTS`](crate::sync::protocol::SLOTS)), so no closing barrier guards them.
//!
//! The first beat of a round carries the header and says how the rank's data is offered. *Staged* data is copied
//! into the slots a *chunk* per beat, with a *lane* for each receiver, or one lane if all get the same. Other data is
//! read where it lies: the lanes then hold its spans, and one more beat tells the owner that all have finished.

mod phases;
mod push;

use std::mem::DropGuard;

use phases::Tally;

use super::pull::{Kept, Place, Remote};
use super::segment::{INLINE, Opening};
use super::{Domains, Endpoint};
use crate::copy::{copy, copy_unfenced, fence};
use crate::link::{RawBuffers, clip};
use crate::sync::staging::Spaces;
use crate::{Departure, Fault, Fold, Header, Lanes, Round, Route, Shape, Span, Watch};

/// How much of each foreign source a fold pulls at once: enough to hide the system call, little enough to stay in L2.
const PULL_PIECE: usize = 128 << 10;
/// From this length, a result that peers will read is worth writing in whole lines.
const PASSED_ON_FROM: usize = 32 << 10;

/// What a lane holds when the data is not staged: its place, and the span that the receiver gets.
type Directions = ([u64; 3], [usize; 2]);

/// The values of the low byte of a line's `kind`.
const KIND_MASK: u32 = 0xff;
const STAGED: u32 = 0;
const IN_PLACE: u32 = 1;
const INVITING: u32 = 2;
/// The bit of `kind` that says that a rank with data in place has also invited all to spread their folds.
const SPREADING: u32 = 1 << 16;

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
    /// How many meetings have gone through leaders.
    meetings: u32,
    is_new: bool,
    /// Of two ranks: this one's staging spaces.
    spaces: Spaces,
    sources: Vec<Source>,
    kept: Vec<Kept>,
    operands: Vec<*const u8>,
    targets: Vec<*mut u8>,
    scratch: Vec<u8>,
}

// SAFETY: the pointers are only followed during the round that stored them.
unsafe impl Send for State {}

fn domains(end: &Endpoint) -> &Domains {
    end.domains().expect("only a group with domains has lanes for them")
}

/// How much a fold that goes through scratch memory does at once. With short pieces, the reads of one overlap the
/// streamed writes of the last. A string copy takes longer ones to get going.
fn scratch_piece(route: Route) -> usize {
    if route.bypass_cache { 2 << 10 } else { 8 << 10 }
}

/// Shortens a `piece` for `target` so that the next starts on a cache line, where whole elements allow that.
#[inline]
fn to_line_end(target: *mut u8, piece: usize, unit: usize) -> usize {
    let excess = (target.addr() + piece) % 64;
    if excess.is_multiple_of(unit) { piece - excess } else { piece }
}

impl State {
    /// The scratch memory, which has 64 bytes to spare for this.
    #[inline]
    fn aligned_scratch(&mut self) -> *mut u8 {
        self.scratch.as_mut_ptr().map_addr(|address| address.next_multiple_of(64))
    }

    pub fn new(rank: usize, size: usize) -> Self {
        Self {
            beat: 0,
            common: 0,
            meetings: 0,
            // Two ranks swap their slots, so neither is at home in any.
            is_new: size > 2,
            spaces: Spaces::new(rank),
            sources: vec![Source::Nothing; size],
            kept: Vec::new(),
            operands: Vec::with_capacity(size),
            targets: Vec::with_capacity(size),
            scratch: Vec::new(),
        }
    }

    #[inline]
    pub fn run(&mut self, end: &Endpoint, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        if end.members.len() == 2 {
            self.run_as::<true>(end, round, watch)
        } else {
            self.run_as::<false>(end, round, watch)
        }
    }

    #[inline(never)]
    fn run_as<const PAIR: bool>(
        &mut self,
        end: &Endpoint,
        round: &mut Round<'_>,
        watch: &dyn Watch,
    ) -> Result<Header, Fault> {
        let size = if PAIR { 2 } else { end.members.len() };
        let raw = round.checked(end.rank, size);
        let lanes = match (round.shape, round.route.lanes) {
            _ if PAIR => 1,
            (Shape::Whole, _) => 1,
            (Shape::Pieces, Lanes::Ranks) => (size - 1).max(1),
            (Shape::Pieces, Lanes::Positions) => domains(end).largest(),
            (Shape::Pieces, Lanes::Domains) => domains(end).runs().len(),
        };
        let unit = round.fold.map_or(1, Fold::unit);
        let room = end.segment.layout.slot_len.min(round.route.chunk);
        let lane_len = if lanes == 1 { room } else { room / lanes };
        let lane_len = if lane_len >= 64 { lane_len & !63 } else { lane_len };
        let chunk = if unit.is_power_of_two() { lane_len & !(unit - 1) } else { lane_len / unit * unit }.max(unit);
        // If a fold panics, the group must fail before the unwinding frees memory that peers read.
        let guard = DropGuard::new(end, |end| _ = end.fail(end.site.host.gone(end.site.member, Departure::Panicked)));
        let target_len = round.buffers.target().len();
        let mut merged = Header::default();
        let run = &mut Run::<PAIR> { state: self, end, round, raw, target_len, lanes, chunk, invites: false, watch };
        let outcome = run.run(&mut merged);
        DropGuard::dismiss(guard);
        self.kept.clear();
        match outcome {
            Ok(()) => Ok(merged),
            Err(fault) => Err(end.fail(fault)),
        }
    }
}

/// One round in progress. It is compiled apart for a `PAIR` of ranks, where the loops over ranks and lanes vanish.
struct Run<'a, const PAIR: bool> {
    state: &'a mut State,
    end: &'a Endpoint,
    round: &'a Round<'a>,
    raw: RawBuffers,
    target_len: usize,
    lanes: usize,
    /// The bytes of one lane in one beat.
    chunk: usize,
    invites: bool,
    watch: &'a dyn Watch,
}

impl<'a, const PAIR: bool> Run<'a, PAIR> {
    #[inline(always)]
    fn size(&self) -> usize {
        if PAIR { 2 } else { self.end.members.len() }
    }

    /// The remainder changes nothing, but tells the compiler that indexing by it needs no check.
    #[inline(always)]
    fn rank(&self) -> usize {
        if PAIR { self.end.rank % 2 } else { self.end.rank }
    }

    #[inline(always)]
    fn lane_count(&self) -> usize {
        if PAIR { 1 } else { self.lanes }
    }

    #[inline(always)]
    fn sends(&self) -> &'a [Span] {
        &self.round.sends[..self.size()]
    }

    #[inline(always)]
    fn receives(&self) -> &'a [Span] {
        &self.round.receives[..self.size()]
    }

    #[inline(always)]
    fn run(&mut self, merged: &mut Header) -> Result<(), Fault> {
        let (end, header) = (self.end, self.round.header.unwrap_or_default());
        end.alarm()?;
        if std::mem::take(&mut self.state.is_new) {
            self.move_in()?;
        }
        let longest = self.lanes().fold(0, |longest, (_, span)| span.len().max(longest));
        let source = std::ptr::slice_from_raw_parts(self.raw.source, self.raw.source_len);
        let place = if self.round.route.spreads {
            end.shared(source).filter(|_| !self.raw.overwrites_sends).expect("only shared buffers are spread from")
        } else if self.raw.overwrites_sends {
            Place::Staged
        } else {
            end.place(source, longest * self.lane_count(), self.round.route)
        };
        let staging = if place == Place::Staged { longest } else { 0 };
        let first = self.claim_slot(staging * self.lane_count() > INLINE, 0)?;
        let line = end.segment.line(end.rank, first);
        if PAIR {
            // Writing the second cache line too, needed or not, makes it move to the peer as the first does.
            // SAFETY: the slot is ours to write until we set its flag.
            unsafe { line.inline.get().cast::<u8>().add(INLINE - 1).write_volatile(0) };
        }
        let kind = if place != Place::Staged {
            self.direct(first, place);
            if self.round.route.spreads {
                assert!(self.invite(first, self.sends()));
                // SAFETY: the slot is ours to write until we set its flag.
                unsafe { *line.kind.get() |= SPREADING };
            }
            IN_PLACE
        } else if longest == 0 && self.wants_help() && self.invite(first, self.receives()) {
            self.invites = true;
            INVITING
        } else {
            self.stage(first, 0, staging);
            STAGED
        };
        // SAFETY: the slot is ours to write until we set its flag.
        unsafe {
            *line.kind.get() |= kind;
            line.body.get().write(Opening { header, longest: longest as u64 });
        }
        let own = Tally { header, staged: staging, in_place: kind == IN_PLACE };
        let tally @ Tally { header, staged, in_place } = self.meet(Some(own))?;
        *merged = header;
        if !header.agrees() {
            return Ok(());
        }
        self.find_sources(first)?;
        if staged <= self.chunk && !in_place {
            return self.write(first, 0..usize::MAX);
        }
        self.go_on(first, kind, staging, tally)
    }

    /// The rest of a round in which this rank is `staging` so many bytes, and that takes more than its `first` beat.
    #[inline(never)]
    fn go_on(&mut self, first: u32, kind: u32, staging: usize, all: Tally) -> Result<(), Fault> {
        let Tally { staged, in_place, .. } = all;
        if kind == IN_PLACE && self.round.route.pushed > 0 {
            self.push(first)?;
        }

        let (mut beat, mut done) = (first, 0);
        while done + self.chunk < staged {
            // Staging ahead keeps peers busy while this rank reads.
            let next = self.claim_slot(done + self.chunk < staging, 1)?;
            self.stage(next, done + self.chunk, staging);
            self.publish();
            self.end.segment.commons().bell.ring();
            self.consume(beat, done..done + self.chunk, in_place)?;
            (beat, done) = (next, done + self.chunk);
            // A rank that only sends waits for nobody here, and may be gone before the others have read.
            let stages_more = |from: usize| {
                matches!(self.state.sources[from], Source::Staged { .. }) && self.receives()[from].len() > done
            };
            self.await_flags(beat, stages_more, false)?;
        }
        self.consume(beat, done..usize::MAX, in_place)?;
        if in_place {
            self.claim_slot(false, 0)?;
            self.meet(None)?;
        }
        Ok(())
    }

    /// The lanes that this rank fills, with the span of the source that each carries.
    #[inline]
    fn lanes(&self) -> impl Iterator<Item = (usize, Span)> {
        (0..self.lane_count()).map(|lane| match (self.round.shape, self.round.route.lanes) {
            _ if PAIR => (lane, self.sends()[1 - self.rank()].clone()),
            (Shape::Whole, _) => (lane, self.round.whole(self.rank())),
            (Shape::Pieces, Lanes::Ranks) => {
                (lane, self.sends().get(lane + usize::from(lane >= self.rank())).cloned().unwrap_or_default())
            }
            (Shape::Pieces, _) => (lane, self.common_lane(lane)),
        })
    }

    /// The span of a lane that several ranks may read.
    #[inline(never)]
    fn common_lane(&self, lane: usize) -> Span {
        let runs = domains(self.end).runs();
        let span = |to: usize| Some(self.sends()[to].clone()).filter(|span| to != self.rank() && !span.is_empty());
        match self.round.route.lanes {
            Lanes::Positions => runs.iter().find_map(|run| span(run.clone().nth(lane)?)),
            _ => runs[lane].clone().find_map(span),
        }
        .unwrap_or_default()
    }

    /// Where lane `lane` of `rank` starts in `beat`, when each lane holds up to `len` bytes.
    #[inline(always)]
    fn lane(&self, rank: usize, beat: u32, lane: usize, len: usize) -> *mut u8 {
        let packed = self.lane_count() * len <= INLINE;
        let stride = if packed { len } else { len.next_multiple_of(64).min(self.chunk.max(len)) };
        self.end.segment.payload(rank, beat, self.lane_count() * stride).wrapping_add(lane * stride)
    }

    /// This rank's lane among those of `from`.
    #[inline(always)]
    fn incoming(&self, from: usize, beat: u32, len: usize) -> *const u8 {
        let lane = match self.round.route.lanes {
            _ if self.lane_count() == 1 => 0,
            Lanes::Ranks => self.rank() - usize::from(self.rank() > from),
            Lanes::Positions => domains(self.end).place(self.rank()).1,
            Lanes::Domains => domains(self.end).place(self.rank()).0,
        };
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
            let lane = self.lane(self.rank(), beat, lane, longest.min(self.chunk));
            // SAFETY: the span was checked, the lane holds a chunk, and the slot is ours until we set its flag.
            unsafe { copy(self.raw.source.wrapping_add(part.start), lane, part.len(), false) };
        }
    }

    /// Tells each receiver where its data lies.
    fn direct(&self, beat: u32, place: Place) {
        for (lane, span) in self.lanes() {
            let lane = self.lane(self.rank(), beat, lane, size_of::<Directions>());
            // SAFETY: the lane has room, and the slot is ours until we set its flag.
            unsafe { lane.cast::<Directions>().write_unaligned((place.encode(), [span.start, span.len()])) };
        }
    }

    #[inline]
    fn opening(&self, rank: usize, beat: u32) -> (u32, Opening) {
        let line = self.end.segment.line(rank, beat);
        // SAFETY: the rank has published the beat, and reuses the slot only after this rank has moved on.
        unsafe { (line.kind.get().read() & KIND_MASK, line.body.get().read()) }
    }

    #[inline]
    fn find_sources(&mut self, beat: u32) -> Result<(), Fault> {
        for (from, span) in self.receives().iter().enumerate() {
            self.state.sources[from] = if span.is_empty() {
                Source::Nothing
            } else if from == self.rank() {
                Source::Remote(Remote::Mapped(self.raw.source.wrapping_add(self.sends()[from].start)))
            } else if let (STAGED | INVITING, opening) = self.opening(from, beat) {
                assert!(span.len() as u64 <= opening.longest, "a receive is longer than its send");
                Source::Staged { longest: opening.longest as usize }
            } else {
                let descriptor = self.incoming(from, beat, size_of::<Directions>()).cast();
                // SAFETY: the rank wrote the descriptor before it published the phase.
                Source::Remote(self.resolve(from, unsafe { std::ptr::read_unaligned(descriptor) }, span.len())?)
            };
        }
        Ok(())
    }

    /// Finds the span of `len` bytes that `peer` has described.
    #[inline]
    fn resolve(&mut self, peer: usize, (place, span): Directions, len: usize) -> Result<Remote, Fault> {
        assert_eq!(span[1], len, "a receive differs from its send");
        self.end.find(peer, Place::decode(place), span[0], &mut self.state.kept)
    }

    /// Writes the bytes at offsets `window` of each receive. Staged ones are in the slots of `beat`.
    #[inline(always)]
    fn consume(&mut self, beat: u32, window: Span, in_place: bool) -> Result<(), Fault> {
        let end = self.end;
        if !in_place {
            return self.write(beat, window);
        }
        end.reading(|| self.write(beat, window))?;
        end.check_kept(&self.state.kept)
    }

    #[inline(always)]
    fn write(&mut self, beat: u32, window: Span) -> Result<(), Fault> {
        match self.round.fold {
            Some(fold) if self.round.route.spreads => self.spread(fold, beat),
            Some(fold) => self.fold(fold, beat, window),
            None => self.copy(beat, window),
        }
    }

    #[inline(always)]
    fn copy(&self, beat: u32, window: Span) -> Result<(), Fault> {
        let (rank, size, route) = (self.rank(), self.size(), self.round.route);
        // Each rank starts with itself, so that no source is read by all at once.
        for turn in 0..size {
            let from = if rank + turn < size { rank + turn } else { rank + turn - size };
            let mut span = self.receives()[from].clone();
            if self.invites && from != rank && matches!(self.state.sources[from], Source::Remote(_)) {
                span.end = span.start + self.unpushed(span.len());
            }
            let part = clip(&span, &window);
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
        let via_scratch = route.bypass_cache || (route.passed_on && folded.len() >= PASSED_ON_FROM);
        if foreign > 0 || via_scratch {
            piece = if foreign > 0 { PULL_PIECE } else { scratch_piece(route) } / fold.unit() * fold.unit();
            self.state.scratch.resize(self.state.scratch.len().max((foreign + 1) * piece + 64), 0);
        }
        let (mut at, stop) = (window.start, window.end.min(folded.len()));
        while at < stop {
            let target = self.raw.target.wrapping_add(folded.start + at);
            let len = if via_scratch { to_line_end(target, piece, fold.unit()) } else { piece }.min(stop - at);
            let mut spare = self.state.aligned_scratch();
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
            // SAFETY: each operand holds `len` bytes, only our own can meet the target, and then it equals it. One
            // piece of the scratch is still spare.
            unsafe {
                if via_scratch {
                    fold.apply(spare, &self.state.operands, len);
                    copy_unfenced(spare, target, len, route.bypass_cache);
                } else {
                    fold.apply(target, &self.state.operands, len);
                }
            }
            at += len;
        }
        fence(route.bypass_cache);
        Ok(())
    }
}
