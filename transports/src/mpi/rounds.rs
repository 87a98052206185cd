//! Collective rounds over MPI.
//!
//! A round first merges the headers. They follow a pattern that depends on the group's size alone, and go into buffers
//! of a fixed size, so their sends and receives match even if the ranks disagree on everything else. In a small group
//! each rank sends every other a *packet*: its header, and its data for that rank if that is short enough to be
//! *eager*. A large group uses recursive doubling. Other data is sent only once the headers agree.

use std::mem::DropGuard;
use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use super::library::{Library, PersistentReceive, Request, pieces};
use super::{Endpoint, Purpose};
use crate::link::{RawBuffers, clip};
use crate::{Departure, Fault, Fold, Header, Progress, Round, Shape, Span, Watch, poll_until_done};

/// The largest group in which all send packets to all.
const SMALL_GROUP: usize = 8;
const HEADER: usize = size_of::<Header>();
/// The length of a packet. Up to 4 KiB, Open MPI sends through shared memory without a handshake.
const PACKET: usize = 4000;

/// A short exchange ends within this many polls, and then takes the library's lock only once.
const POLLS_UNDER_LOCK: u32 = 32;

/// Requests in flight, with their peers.
#[derive(Default)]
struct Pending(Vec<(usize, Request)>);

impl Pending {
    /// Pops the requests that have completed. Testing one lets MPI make progress on all of them.
    #[inline]
    fn poll(&mut self, mpi: &Library) -> Result<Progress, Fault> {
        let before = self.0.len();
        while let Some((_, request)) = self.0.last_mut() {
            if !mpi.test(request)? {
                return Ok(if self.0.len() < before { Progress::Moved } else { Progress::Idle });
            }
            self.0.pop();
        }
        Ok(Progress::Done)
    }

    #[inline]
    fn finish(&mut self, end: &Endpoint, mpi: Library, watch: &dyn Watch) -> Result<(), Fault> {
        for _ in 0..watch.backoff().spins.min(POLLS_UNDER_LOCK) {
            if self.poll(&mpi)? == Progress::Done {
                return Ok(());
            }
        }
        drop(mpi);
        let pending = std::cell::RefCell::new(self);
        let poll = || {
            let progress = pending.borrow_mut().poll(&end.session.library()?)?;
            Ok(if progress == Progress::Idle && watch.overlap()? { Progress::Moved } else { progress })
        };
        // A peer that has done its part is free to leave.
        let check = || {
            let (mpi, mut needed) = (end.session.library()?, Vec::new());
            for (peer, request) in &mut pending.borrow_mut().0 {
                needed.extend((!mpi.test(request)?).then_some(*peer));
            }
            drop(mpi);
            end.check(needed.into_iter())
        };
        poll_until_done(watch, poll, check)
    }
}

#[derive(Default)]
pub(super) struct State {
    /// For the chunk that is being folded and the one after it.
    pending: [Pending; 2],
    /// An incoming and an outgoing packet for each rank.
    packets: Vec<u8>,
    /// In a small group, the receive of each rank's packet.
    persistent: [Option<PersistentReceive>; SMALL_GROUP],
    scratch: Vec<u8>,
    operands: Vec<*const u8>,
}

// SAFETY: the pointers are only followed during the round that stored them.
unsafe impl Send for State {}

impl State {
    pub fn run(&mut self, end: &Endpoint, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        let (size, raw) = (end.members.len(), round.checked(end.rank, end.members.len()));
        self.packets.resize(2 * size.min(SMALL_GROUP) * PACKET, 0);
        let eager_limit = if round.header.is_some() && size <= SMALL_GROUP { PACKET - HEADER } else { 0 };
        let mut run = ActiveRound { state: self, end, round, raw, eager_limit, watch };
        let merged = match round.header {
            None => Ok(Header::default()),
            Some(header) if size <= SMALL_GROUP => run.exchange_packets(header),
            Some(header) => run.merge_by_doubling(header),
        };
        let merged = merged.map_err(|fault| {
            // MPI may still use the packets, so they are leaked.
            std::mem::forget(std::mem::take(run.state));
            end.fail(fault)
        })?;
        if merged.agrees() {
            // If a fold panics, MPI may hold the caller's buffers.
            let panicked = Fault::Gone { rank: end.session.rank, how: Departure::Panicked };
            let guard = DropGuard::new(&panicked, |fault| end.abort(fault));
            let outcome = match round.fold {
                Some(fold) => run.fold(fold),
                None => run.copy(),
            };
            outcome.unwrap_or_else(|fault| end.abort(&end.fail(fault)));
            DropGuard::dismiss(guard);
        }
        Ok(merged)
    }

    /// Frees the group's persistent requests.
    pub fn release(&mut self, end: &Endpoint) {
        if let Ok(mpi) = end.session.library() {
            // SAFETY: a round completes its requests, or forgets this state.
            self.persistent.iter_mut().filter_map(Option::take).for_each(|persistent| unsafe { mpi.free(persistent) });
        }
    }
}

/// One round in progress.
struct ActiveRound<'a> {
    state: &'a mut State,
    end: &'a Endpoint,
    round: &'a Round<'a>,
    raw: RawBuffers,
    /// Spans of up to this length have come in the packets.
    eager_limit: usize,
    watch: &'a dyn Watch,
}

impl ActiveRound<'_> {
    /// The other ranks, starting after this one so that no rank is everybody's first.
    fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.end.rank + 1..self.end.members.len()).chain(0..self.end.rank)
    }

    fn packet(&mut self, index: usize, outgoing: bool) -> *mut u8 {
        self.state.packets.as_mut_ptr().wrapping_add((2 * index + usize::from(outgoing)) * PACKET)
    }

    /// Starts to send packet `index` to `peer`. It already holds the header and so many bytes of `data`.
    fn send_packet(&mut self, mpi: &Library, peer: usize, index: usize, data: usize) -> Result<(), Fault> {
        let packet = slice_from_raw_parts(self.packet(index, true), HEADER + data);
        // SAFETY: packets are left alone until their requests have completed, and are leaked if they never do.
        let request = unsafe { mpi.send(self.end.to(peer, Purpose::Headers), packet) }?;
        self.state.pending[0].0.push((peer, request));
        Ok(())
    }

    fn receive_packet(&mut self, mpi: &Library, peer: usize, index: usize) -> Result<(), Fault> {
        let packet = slice_from_raw_parts_mut(self.packet(index, false), PACKET);
        let from = self.end.from(peer, Purpose::Headers);
        // SAFETY: as in `send_packet`. In a small group, each peer always has the same packet.
        let request = unsafe {
            match self.end.members.len() <= SMALL_GROUP {
                true => mpi.start_persistent(&mut self.state.persistent[peer], from, packet),
                false => mpi.receive(from, packet),
            }
        }?;
        self.state.pending[0].0.push((peer, request));
        Ok(())
    }

    /// Fills the outgoing packet `index`, which is not in flight, with `header` and `span` of the source.
    fn pack(&mut self, index: usize, header: Header, span: &Span) {
        let packet = self.packet(index, true);
        // SAFETY: the span was checked, and callers pass only one that is within the eager limit.
        unsafe {
            packet.cast::<Header>().write_unaligned(header);
            packet.add(HEADER).copy_from_nonoverlapping(self.raw.source.wrapping_add(span.start), span.len());
        }
    }

    fn received_header(&mut self, index: usize) -> Header {
        // SAFETY: the packet is not in flight.
        unsafe { self.packet(index, false).cast::<Header>().read_unaligned() }
    }

    /// Exchanges packets with all other ranks, and returns the merged header.
    fn exchange_packets(&mut self, header: Header) -> Result<Header, Fault> {
        let (round, eager_limit) = (self.round, self.eager_limit);
        let if_eager = |span: Span| if span.len() <= eager_limit { span } else { 0..0 };
        if round.shape == Shape::Broadcast {
            self.pack(0, header, &if_eager(round.broadcast_span(self.end.rank)));
        }
        let mpi = self.end.session.library()?;
        for peer in self.peers() {
            let span = if_eager(round.sends[peer].clone());
            let index = if round.shape == Shape::Broadcast { 0 } else { peer };
            if round.shape == Shape::Scatter {
                self.pack(index, header, &span);
            }
            self.send_packet(&mpi, peer, index, span.len())?;
        }
        self.peers().try_for_each(|peer| self.receive_packet(&mpi, peer, peer))?;
        self.state.pending[0].finish(self.end, mpi, self.watch)?;
        Ok(self.peers().fold(header, |merged, peer| merged.merge(self.received_header(peer))))
    }

    /// Merges the headers by recursive doubling. Each rank beyond the largest power of two is the `extra` of a partner,
    /// to which it hands its header first, and from which it gets the result.
    fn merge_by_doubling(&mut self, mut merged: Header) -> Result<Header, Fault> {
        let (rank, size) = (self.end.rank, self.end.members.len());
        let power_of_two = 1 << size.ilog2();
        let mut step = |own: Header, to: Option<usize>, from: Option<usize>| -> Result<Header, Fault> {
            self.pack(0, own, &(0..0));
            let mpi = self.end.session.library()?;
            to.map_or(Ok(()), |to| self.send_packet(&mpi, to, 0, 0))?;
            from.map_or(Ok(()), |from| self.receive_packet(&mpi, from, 0))?;
            self.state.pending[0].finish(self.end, mpi, self.watch)?;
            Ok(self.received_header(0))
        };
        if rank >= power_of_two {
            return step(merged, Some(rank - power_of_two), Some(rank - power_of_two));
        }
        let extra = Some(rank + power_of_two).filter(|&extra| extra < size);
        if extra.is_some() {
            merged = merged.merge(step(merged, None, extra)?);
        }
        for partner in (0..size.ilog2()).map(|level| rank ^ 1 << level) {
            merged = merged.merge(step(merged, Some(partner), Some(partner))?);
        }
        step(merged, extra, None).map(|_| merged)
    }

    /// Starts the receives and sends of the bytes at offsets `window` of all spans that were not eager. `target` says
    /// where a peer's bytes go, and `set` which of the two lists of pending requests gets them.
    ///
    /// # Safety
    /// `source` holds the sends, and `target` gives room for each part. Both last until `pending[set]` has finished.
    unsafe fn post(
        &mut self,
        set: usize,
        window: &Span,
        source: *const u8,
        target: impl Fn(usize) -> *mut u8,
    ) -> Result<(), Fault> {
        let (end, round, eager_limit) = (self.end, self.round, self.eager_limit);
        let part = |span: &Span| if span.len() > eager_limit { clip(span, window) } else { 0..0 };
        let (mpi, max_transfer, peers) = (end.session.library()?, round.route.max_transfer, self.peers());
        let pending = &mut self.state.pending[set].0;
        for peer in peers.clone() {
            for piece in pieces(target(peer), part(&round.receives[peer]).len(), max_transfer) {
                // SAFETY: the caller vouches for the room.
                pending.push((peer, unsafe { mpi.receive(end.from(peer, Purpose::Data), piece) }?));
            }
        }
        for (peer, span) in peers.map(|peer| (peer, part(&round.sends[peer]))) {
            for piece in pieces(source.wrapping_add(span.start).cast_mut(), span.len(), max_transfer) {
                // SAFETY: the caller vouches for the source.
                pending.push((peer, unsafe { mpi.send(end.to(peer, Purpose::Data), piece) }?));
            }
        }
        Ok(())
    }

    /// The length of the longest span that was not eager.
    fn longest(&self) -> usize {
        let lens = self.peers().map(|peer| self.round.sends[peer].len().max(self.round.receives[peer].len()));
        lens.filter(|&len| len > self.eager_limit).max().unwrap_or(0)
    }

    /// Moves the data of a round without a fold. The local and eager spans are copied while the others travel.
    fn copy(&mut self) -> Result<(), Fault> {
        let (round, raw, rank, longest) = (self.round, self.raw, self.end.rank, self.longest());
        // SAFETY: the source is this long, and nothing is in flight yet.
        let copy_source = || unsafe { std::slice::from_raw_parts(raw.source, raw.source_len) }.to_vec();
        let source_copy = (raw.overwrites_sends && longest > 0).then(copy_source);
        let source = source_copy.as_ref().map_or(raw.source, Vec::as_ptr);
        if longest > 0 {
            // SAFETY: the spans were checked, and we wait for the requests below or abort.
            unsafe { self.post(0, &(0..longest), source, |peer| raw.target.wrapping_add(round.receives[peer].start)) }?;
        }
        for (from, span) in round.receives.iter().enumerate().filter(|(_, span)| !span.is_empty()) {
            let target = raw.target.wrapping_add(span.start);
            let data = match from == rank {
                true => raw.source.wrapping_add(round.sends[rank].start),
                false if span.len() <= self.eager_limit => self.packet(from, false).wrapping_add(HEADER),
                false => continue,
            };
            if data != target {
                // SAFETY: the spans were checked, and MPI has no part of this one.
                unsafe { crate::copy::copy(data, target, span.len(), round.route.bypass_cache) };
            }
        }
        if longest > 0 {
            self.state.pending[0].finish(self.end, self.end.session.library()?, self.watch)?;
        }
        Ok(())
    }

    /// Receives a chunk from each peer while it folds the chunk before. A chunk is written once it has been sent.
    fn fold(&mut self, fold: &dyn Fold) -> Result<(), Fault> {
        let (round, raw, rank, size) = (self.round, self.raw, self.end.rank, self.end.members.len());
        let (folded, longest) = (round.folded(), self.longest());
        let chunk = ((4 << 20) / size).clamp(16 << 10, 256 << 10) / fold.unit() * fold.unit();
        let (room, is_eager) = (chunk.min(folded.len()), folded.len() <= self.eager_limit);
        if longest > 0 && self.state.scratch.len() < 2 * size * room {
            self.state.scratch.resize(2 * size * room, 0);
        }
        let scratch = self.state.scratch.as_mut_ptr();
        // One peer's data is received straight into the target, unless that is the source too. This spares the caches a
        // buffer, and MPI's copy gets the target's cache lines faster than the fold would.
        let direct = self.peers().find(|&peer| raw.source != raw.target && !round.receives[peer].is_empty());
        let landing = |index: usize, peer: usize| match direct == Some(peer) {
            true => raw.target.wrapping_add(folded.start + index * chunk),
            false => scratch.wrapping_add((index % 2 * size + peer) * room),
        };
        let window = |index: usize| index * chunk..(index + 1) * chunk;
        for index in 0..longest.max(folded.len()).div_ceil(chunk) {
            if longest > 0 {
                for next in if index == 0 { 0 } else { index + 1 }..=index + 1 {
                    // SAFETY: each place has room for a chunk, and we wait for the requests or abort.
                    unsafe { self.post(next % 2, &window(next), raw.source, |peer| landing(next, peer)) }?;
                }
                self.state.pending[index % 2].finish(self.end, self.end.session.library()?, self.watch)?;
            }
            let part = clip(&folded, &window(index));
            if part.is_empty() {
                continue;
            }
            self.state.operands.clear();
            for from in (0..size).filter(|&from| !round.receives[from].is_empty()) {
                let operand = match from == rank {
                    true => raw.source.wrapping_add(round.sends[rank].start + index * chunk),
                    false if is_eager => self.packet(from, false).wrapping_add(HEADER + index * chunk),
                    false => landing(index, from),
                };
                self.state.operands.push(operand);
            }
            // SAFETY: each operand holds the part, and one that meets the target equals it.
            unsafe { fold.apply(raw.target.wrapping_add(part.start), &self.state.operands, part.len()) };
        }
        Ok(())
    }
}
