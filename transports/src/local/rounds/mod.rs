//! Collective rounds in shared memory. [`Route`] defines *stage*, *pull* and *push*; `segment` defines *cell* and
//! *slot*.
//!
//! A round is one or more *phases*. In each, a rank fills its next slot and *publishes* it, by setting the flag of the
//! slot's cell to the phase's number. A slot's payload has a *section* for each receiver, or one if all get the same.
//!
//! 1. In the first phase, a rank publishes its header, and either the first *chunk* of its data, or descriptors that
//!    tell the receivers where to pull it from. A barrier merges the headers. If they disagree, the round ends.
//! 2. Each rank copies or folds what it was sent. If all data was staged and fits one chunk, that is all: slots are
//!    used in rotation, so no closing barrier has to guard them.
//! 3. Longer staged data takes one more phase per chunk. If any data was pulled, a closing barrier tells its owner
//!    that the buffer is free again.

mod phases;
mod push;

use std::mem::DropGuard;

use phases::Summary;

use super::pull::{Held, Location, PeerData};
use super::segment::{INLINE, RoundInfo};
use super::{Domains, Endpoint};
use crate::copy::{copy, copy_unfenced, fence};
use crate::link::{RawBuffers, clip};
use crate::sync::staging::StagingPool;
use crate::{Departure, Fault, Fold, Header, Multicast, Round, Route, Shape, Span, Watch};

/// How much a fold pulls from another process at once: enough to hide the system call, little enough to stay in L2.
const PULL_PIECE: usize = 128 << 10;
/// The length of a result from which [`Route::peers_read_output`] pays.
const WHOLE_LINES_FROM: usize = 32 << 10;

/// An encoded [`Location`] of a buffer, and the start and length of a span in it.
type SpanDescriptor = ([u64; 3], [usize; 2]);

/// The low byte of a cell's `kind` says how the rank offers its data: staged or to be pulled. A rank that sends nothing
/// may instead have exposed its target to [pushes](push).
const KIND_MASK: u32 = 0xff;
const STAGED: u32 = 0;
const PULLED: u32 = 1;
const EXPOSED: u32 = 2;
/// The bit of `kind` that says that a rank follows [`Route::push_result`], and has exposed its target for that.
const PUSHES_RESULT: u32 = 1 << 16;

/// Where one rank's data for this rank is. If it is staged, the sender's `longest` send gives the sections' length.
#[derive(Clone, Copy)]
enum Source {
    Nothing,
    Staged { longest: usize },
    Pulled(PeerData),
}

/// What a rank keeps between rounds, so that a round allocates nothing.
pub(super) struct State {
    /// The last phase that this rank published.
    phase: u32,
    /// The last phase that all ranks are known to have published.
    published_by_all: u32,
    /// How many two-level barriers there have been.
    barriers: u32,
    needs_first_touch: bool,
    /// In a group of two ranks, the staging buffers that this one owns.
    pool: StagingPool,
    /// By sender. This and the fields below serve only the current round.
    sources: Vec<Source>,
    held: Held,
    operands: Vec<*const u8>,
    targets: Vec<*mut u8>,
    scratch: Vec<u8>,
}

// SAFETY: the pointers are only followed during the round that stored them.
unsafe impl Send for State {}

fn domains(end: &Endpoint) -> &Domains {
    end.domains().expect("only a group with domains multicasts by them")
}

/// How much a fold that goes through scratch memory does at once. With short pieces, the reads of one overlap the
/// non-temporal writes of the last. The other copy loop, `rep movsb`, needs longer ones to reach its speed.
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
    /// The first cache line in the scratch memory, which is allocated 64 bytes longer for this.
    #[inline]
    fn aligned_scratch(&mut self) -> *mut u8 {
        self.scratch.as_mut_ptr().map_addr(|address| address.next_multiple_of(64))
    }

    pub fn new(rank: usize, size: usize) -> Self {
        Self {
            phase: 0,
            published_by_all: 0,
            barriers: 0,
            // Two ranks swap their slots, so it does not matter whose NUMA node those are on.
            needs_first_touch: size > 2,
            pool: StagingPool::new(rank),
            sources: vec![Source::Nothing; size],
            held: Vec::new(),
            operands: Vec::with_capacity(size),
            targets: Vec::with_capacity(size),
            scratch: Vec::new(),
        }
    }

    #[inline]
    pub fn run(&mut self, end: &Endpoint, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        if end.local_ranks.len() == 2 {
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
        let size = if PAIR { 2 } else { end.local_ranks.len() };
        let raw = round.checked(end.rank, size);
        let sections = match (round.shape, round.route.multicast) {
            _ if PAIR => 1,
            (Shape::Broadcast, _) => 1,
            (Shape::Scatter, Multicast::None) => (size - 1).max(1),
            (Shape::Scatter, Multicast::ByPosition) => domains(end).largest(),
            (Shape::Scatter, Multicast::ByDomain) => domains(end).ranges().len(),
        };
        // A chunk is the section's share of a slot, rounded down to whole cache lines and whole elements.
        let unit = round.fold.map_or(1, Fold::unit);
        let room = end.segment.layout.slot_len.min(round.route.chunk);
        let room = if sections == 1 { room } else { room / sections };
        let room = if room >= 64 { room & !63 } else { room };
        let chunk = if unit.is_power_of_two() { room & !(unit - 1) } else { room / unit * unit }.max(unit);
        // If a fold panics, the group must fail before the unwinding frees memory that peers read.
        let panicked = || end.session.backend.gone(end.session.local_rank, Departure::Panicked);
        let guard = DropGuard::new((), |()| _ = end.fail(panicked()));
        let mut merged = Header::default();
        let run = &mut ActiveRound::<PAIR> { state: self, end, round, raw, sections, chunk, is_exposed: false, watch };
        let outcome = run.run(&mut merged);
        DropGuard::dismiss(guard);
        self.held.clear();
        match outcome {
            Ok(()) => Ok(merged),
            Err(fault) => Err(end.fail(fault)),
        }
    }
}

/// One round in progress. It is compiled separately for a `PAIR` of ranks, where the loops over ranks vanish.
struct ActiveRound<'a, const PAIR: bool> {
    state: &'a mut State,
    end: &'a Endpoint,
    round: &'a Round<'a>,
    raw: RawBuffers,
    sections: usize,
    /// The most bytes of one section in one phase.
    chunk: usize,
    /// This rank has asked its senders to push the ends of their spans.
    is_exposed: bool,
    watch: &'a dyn Watch,
}

impl<'a, const PAIR: bool> ActiveRound<'a, PAIR> {
    #[inline(always)]
    fn size(&self) -> usize {
        if PAIR { 2 } else { self.end.local_ranks.len() }
    }

    /// The remainder changes nothing, but tells the compiler that indexing by it needs no check.
    #[inline(always)]
    fn rank(&self) -> usize {
        if PAIR { self.end.rank % 2 } else { self.end.rank }
    }

    #[inline(always)]
    fn section_count(&self) -> usize {
        if PAIR { 1 } else { self.sections }
    }

    #[inline(always)]
    fn sends(&self) -> &'a [Span] {
        &self.round.sends[..self.size()]
    }

    #[inline(always)]
    fn receives(&self) -> &'a [Span] {
        &self.round.receives[..self.size()]
    }

    /// Runs the first phase, and the others if there are any. `merged` gets the header of all ranks.
    #[inline(always)]
    fn run(&mut self, merged: &mut Header) -> Result<(), Fault> {
        let (end, header) = (self.end, self.round.header.unwrap_or_default());
        end.check_failure()?;
        if std::mem::take(&mut self.state.needs_first_touch) {
            self.first_touch()?;
        }
        let longest = self.sections().fold(0, |longest, (_, span)| span.len().max(longest));
        let source = std::ptr::slice_from_raw_parts(self.raw.source, self.raw.source_len);
        let location = if self.round.route.push_result {
            end.shared(source).filter(|_| !self.raw.overwrites_sends).expect("`push_result` needs shared buffers")
        } else if self.raw.overwrites_sends {
            Location::Staged
        } else {
            end.location(source, longest * self.section_count(), self.round.route)
        };
        let staging = if location == Location::Staged { longest } else { 0 };
        let first = self.claim_slot(staging * self.section_count() > INLINE, 0)?;
        let cell = end.segment.cell(end.rank, first);
        if PAIR {
            // Writing the cell's second cache line, even if unused, makes it move between the cores as the first does.
            // SAFETY: the slot is ours to write until we set its flag.
            unsafe { cell.inline.get().cast::<u8>().add(INLINE - 1).write_volatile(0) };
        }
        let kind = if location != Location::Staged {
            self.describe_sends(first, location);
            if self.round.route.push_result {
                assert!(self.expose(first, self.sends()));
                // SAFETY: the slot is ours to write until we set its flag.
                unsafe { *cell.kind.get() |= PUSHES_RESULT };
            }
            PULLED
        } else if longest == 0 && self.wants_pushes() && self.expose(first, self.receives()) {
            self.is_exposed = true;
            EXPOSED
        } else {
            self.stage(first, 0, staging);
            STAGED
        };
        // SAFETY: the slot is ours to write until we set its flag.
        unsafe {
            *cell.kind.get() |= kind;
            cell.body.get().write(RoundInfo { header, longest: longest as u64 });
        }
        let own = Summary { header, staged: staging, any_pulled: kind == PULLED };
        let summary @ Summary { header, staged, any_pulled } = self.barrier(Some(own))?;
        *merged = header;
        if !header.agrees() {
            return Ok(());
        }
        self.find_sources(first)?;
        if staged <= self.chunk && !any_pulled {
            return self.write(first, 0..usize::MAX);
        }
        self.run_later_phases(first, kind, staging, summary)
    }

    /// The rest of a round that takes more than its `first` phase. This rank's longest staged send has `staging` bytes.
    #[inline(never)]
    fn run_later_phases(&mut self, first: u32, kind: u32, staging: usize, all: Summary) -> Result<(), Fault> {
        let Summary { staged, any_pulled, .. } = all;
        if kind == PULLED && self.round.route.push_one_in > 0 {
            self.push(first)?;
        }

        let (mut phase, mut done) = (first, 0);
        while done + self.chunk < staged {
            // Publishing the next chunk before reading this one keeps peers busy meanwhile.
            let next = self.claim_slot(done + self.chunk < staging, 1)?;
            self.stage(next, done + self.chunk, staging);
            self.publish();
            self.end.segment.group_state().wakeup.notify();
            self.consume(phase, done..done + self.chunk, any_pulled)?;
            (phase, done) = (next, done + self.chunk);
            // A rank that only sends waits for nobody here, and may be gone before the others have read.
            let stages_more = |from: usize| {
                matches!(self.state.sources[from], Source::Staged { .. }) && self.receives()[from].len() > done
            };
            self.await_flags(phase, stages_more, false)?;
        }
        self.consume(phase, done..usize::MAX, any_pulled)?;
        if any_pulled {
            self.claim_slot(false, 0)?;
            self.barrier(None)?;
        }
        Ok(())
    }

    /// The sections that this rank fills, with the span of the source that each carries.
    #[inline]
    fn sections(&self) -> impl Iterator<Item = (usize, Span)> {
        (0..self.section_count()).map(|section| match (self.round.shape, self.round.route.multicast) {
            _ if PAIR => (section, self.sends()[1 - self.rank()].clone()),
            (Shape::Broadcast, _) => (section, self.round.broadcast_span(self.rank())),
            (Shape::Scatter, Multicast::None) => {
                (section, self.sends().get(section + usize::from(section >= self.rank())).cloned().unwrap_or_default())
            }
            (Shape::Scatter, _) => (section, self.multicast_span(section)),
        })
    }

    /// The span of a section that several ranks may read.
    #[inline(never)]
    fn multicast_span(&self, section: usize) -> Span {
        let ranges = domains(self.end).ranges();
        let span = |to: usize| Some(self.sends()[to].clone()).filter(|span| to != self.rank() && !span.is_empty());
        match self.round.route.multicast {
            Multicast::ByPosition => ranges.iter().find_map(|run| span(run.clone().nth(section)?)),
            _ => ranges[section].clone().find_map(span),
        }
        .unwrap_or_default()
    }

    /// Where section `section` of `rank` starts in `phase`, when each section holds up to `len` bytes.
    #[inline(always)]
    fn section(&self, rank: usize, phase: u32, section: usize, len: usize) -> *mut u8 {
        let packed = self.section_count() * len <= INLINE;
        let stride = if packed { len } else { len.next_multiple_of(64).min(self.chunk.max(len)) };
        self.end.segment.payload(rank, phase, self.section_count() * stride).wrapping_add(section * stride)
    }

    /// This rank's section among those of `from`.
    #[inline(always)]
    fn incoming(&self, from: usize, phase: u32, len: usize) -> *const u8 {
        let section = match self.round.route.multicast {
            _ if self.section_count() == 1 => 0,
            Multicast::None => self.rank() - usize::from(self.rank() > from),
            Multicast::ByPosition => domains(self.end).locate(self.rank()).1,
            Multicast::ByDomain => domains(self.end).locate(self.rank()).0,
        };
        self.section(from, phase, section, len)
    }

    /// Copies the chunk at `offset` of each send into the slot of `phase`.
    #[inline(always)]
    fn stage(&self, phase: u32, offset: usize, longest: usize) {
        if offset >= longest {
            return;
        }
        for (section, span) in self.sections() {
            let part = clip(&span, &(offset..offset + self.chunk));
            let section = self.section(self.rank(), phase, section, longest.min(self.chunk));
            // SAFETY: the span was checked, the section holds a chunk, and the slot is ours until we set its flag.
            unsafe { copy(self.raw.source.wrapping_add(part.start), section, part.len(), false) };
        }
    }

    /// Writes a descriptor for each receiver, which tells it where to pull its data from.
    fn describe_sends(&self, phase: u32, location: Location) {
        for (section, span) in self.sections() {
            let section = self.section(self.rank(), phase, section, size_of::<SpanDescriptor>());
            // SAFETY: the section has room, and the slot is ours until we set its flag.
            unsafe { section.cast::<SpanDescriptor>().write_unaligned((location.encode(), [span.start, span.len()])) };
        }
    }

    #[inline]
    fn round_info(&self, rank: usize, phase: u32) -> (u32, RoundInfo) {
        let cell = self.end.segment.cell(rank, phase);
        // SAFETY: the rank has published the phase, and reuses the slot only after this rank has moved on.
        unsafe { (cell.kind.get().read() & KIND_MASK, cell.body.get().read()) }
    }

    /// Learns from the senders' cells of the first `phase` where this rank's data is.
    #[inline]
    fn find_sources(&mut self, phase: u32) -> Result<(), Fault> {
        for (from, span) in self.receives().iter().enumerate() {
            self.state.sources[from] = if span.is_empty() {
                Source::Nothing
            } else if from == self.rank() {
                Source::Pulled(PeerData::Mapped(self.raw.source.wrapping_add(self.sends()[from].start)))
            } else if let (STAGED | EXPOSED, round_info) = self.round_info(from, phase) {
                assert!(span.len() as u64 <= round_info.longest, "a receive is longer than its send");
                Source::Staged { longest: round_info.longest as usize }
            } else {
                let descriptor = self.incoming(from, phase, size_of::<SpanDescriptor>()).cast();
                // SAFETY: the rank wrote the descriptor before it published the phase.
                Source::Pulled(self.resolve(from, unsafe { std::ptr::read_unaligned(descriptor) }, span.len())?)
            };
        }
        Ok(())
    }

    /// Finds the span of `len` bytes that `peer` has described.
    #[inline]
    fn resolve(&mut self, peer: usize, (location, span): SpanDescriptor, len: usize) -> Result<PeerData, Fault> {
        assert_eq!(span[1], len, "a receive differs from its send");
        self.end.find(peer, Location::decode(location), span[0], &mut self.state.held)
    }

    /// Runs [`Self::write`]. If data is pulled, it also fails unless the owners kept their buffers throughout.
    #[inline(always)]
    fn consume(&mut self, phase: u32, window: Span, any_pulled: bool) -> Result<(), Fault> {
        let end = self.end;
        if !any_pulled {
            return self.write(phase, window);
        }
        end.read_peers(|| self.write(phase, window))?;
        end.check_held(&self.state.held)
    }

    /// Copies or folds the bytes at offsets `window` of each receive. Staged ones are in the slots of `phase`.
    #[inline(always)]
    fn write(&mut self, phase: u32, window: Span) -> Result<(), Fault> {
        match self.round.fold {
            Some(fold) if self.round.route.push_result => self.fold_and_push(fold, phase),
            Some(fold) => self.fold(fold, phase, window),
            None => self.copy(phase, window),
        }
    }

    #[inline(always)]
    fn copy(&self, phase: u32, window: Span) -> Result<(), Fault> {
        let (rank, size, route) = (self.rank(), self.size(), self.round.route);
        // Each rank starts with itself, so that no source is read by all at once.
        for turn in 0..size {
            let from = if rank + turn < size { rank + turn } else { rank + turn - size };
            let mut span = self.receives()[from].clone();
            if self.is_exposed && from != rank && matches!(self.state.sources[from], Source::Pulled(_)) {
                span.end = span.start + self.pulled_len(span.len());
            }
            let part = clip(&span, &window);
            let target = self.raw.target.wrapping_add(part.start);
            match self.state.sources[from] {
                _ if part.is_empty() => {}
                Source::Nothing => {}
                Source::Pulled(PeerData::Mapped(own)) if own.wrapping_add(window.start) == target => {}
                // SAFETY: the span was checked, and the section holds this chunk of it.
                Source::Staged { longest } => unsafe {
                    copy(self.incoming(from, phase, self.chunk.min(longest)), target, part.len(), route.bypass_cache);
                },
                Source::Pulled(remote) => {
                    let target = std::ptr::slice_from_raw_parts_mut(target, part.len());
                    // SAFETY: the span was checked, the data is as long, and `consume` guards peers' memory.
                    unsafe { self.end.fetch(from, remote, window.start, target, route) }?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn fold(&mut self, fold: &dyn Fold, phase: u32, window: Span) -> Result<(), Fault> {
        let (folded, route) = (self.round.folded(), self.round.route);
        let is_unmapped = |source: &&Source| matches!(source, Source::Pulled(PeerData::OtherProcess(_)));
        let unmapped = self.state.sources.iter().filter(is_unmapped).count();
        let mut piece = usize::MAX;
        // The copy loops overwrite cache lines without fetching them first, and a fold's own stores do not.
        let via_scratch = route.bypass_cache || (route.peers_read_output && folded.len() >= WHOLE_LINES_FROM);
        if unmapped > 0 || via_scratch {
            piece = if unmapped > 0 { PULL_PIECE } else { scratch_piece(route) } / fold.unit() * fold.unit();
            self.state.scratch.resize(self.state.scratch.len().max((unmapped + 1) * piece + 64), 0);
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
                        self.incoming(from, phase, self.chunk.min(longest)).wrapping_add(at - window.start)
                    }
                    Source::Pulled(PeerData::Mapped(data)) => data.wrapping_add(at),
                    Source::Pulled(unmapped) => {
                        let pulled = std::ptr::slice_from_raw_parts_mut(spare, len);
                        spare = spare.wrapping_add(piece);
                        // SAFETY: the scratch has a piece for each unmapped source, and `consume` guards peers' memory.
                        unsafe { self.end.fetch(from, unmapped, at, pulled, route) }?;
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
