//! Point-to-point messages in shared memory.
//!
//! Each directed pair has a *channel*, a ring of cells. A payload that does not fit its cell goes in a *block*. The
//! block is *given* to the receiver, whose cache now has it, for its own next payload; a sender that is short of blocks
//! only *lends* it. A transfer is either pulled and acknowledged with a cell, or *streamed* through blocks.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Endpoint;
use super::pull::{Held, Location};
use super::segment::{self, BLOCKS, CELLS, Cell};
use crate::copy::{copy, prefetch};
use crate::{Envelope, EnvelopeCounts, Event, Fault, Mailbox, Route, TransferId};

/// The payload that fits in a cell, beside its acknowledgement.
const INLINE: usize = segment::INLINE - size_of::<u32>();

/// Where a cell with a payload of `len` says how many cells its sender has taken. Ranks that answer each other then
/// need not read the channel's own count, a cache miss. It is in the flag's cache line if there is room.
#[inline]
fn acknowledgement(cell: &Cell<Envelope>, len: usize) -> *mut u32 {
    const BESIDE_FLAG: usize = INLINE - 64;
    cell.inline
        .get()
        .wrapping_byte_add(if (BESIDE_FLAG + 1..=INLINE).contains(&len) { INLINE } else { BESIDE_FLAG })
        .cast()
}

/// The low bits of a cell's `kind`. Those above have its payload's block, whether that is given, and its length.
const ENVELOPE: u32 = 0;
const DATA: u32 = 1;
const PULL_DONE: u32 = 2;
const KIND_MASK: u32 = 3;
const BLOCK_SHIFT: u32 = 2;
const GIVEN: u32 = 1 << 7;
const LEN_SHIFT: u32 = 8;

/// How many blocks a rank does not give away, so that it can always keep a stream going.
const KEPT_BLOCKS: usize = 2;

/// The first piece of a stream whose receiver has nothing else to do. Each later one is as long as all before it.
const FIRST_PIECE: usize = 32 << 10;

/// A streamed transfer, of which `done` bytes have been copied.
struct Stream {
    serial: u64,
    data: *mut [u8],
    done: usize,
    bypass_cache: bool,
}

/// This rank's side of the channels to and from one peer.
#[derive(Default)]
struct Pair {
    posted: u32,
    /// How many of our cells the peer was last seen to have taken.
    freed: u32,
    /// Our blocks that are not in use, the most recently read last.
    blocks: Vec<u8>,
    /// The block that each cell under way has lent.
    lent_blocks: [Option<u8>; CELLS],
    queued: u64,
    /// Cells that found no room.
    backlog: VecDeque<(u32, Envelope, Vec<u8>)>,
    sending: VecDeque<Stream>,

    taken: u32,
    /// How many cells the peer has been told that we took.
    released: u32,
    /// The block of the last cell taken, if it is ours once that is released.
    given_block: Option<u8>,
    receiving: Vec<Stream>,
    pulled: Vec<u64>,

    envelopes: EnvelopeCounts,
    needs_notify: bool,
}

impl Pair {
    /// Takes back what the peer has finished with, now that it is known to have `taken` so many cells, or more.
    #[inline]
    fn free(&mut self, taken: u32) {
        while taken.wrapping_sub(self.freed).cast_signed() > 0 && self.freed != self.posted {
            self.blocks.extend(self.lent_blocks[self.freed as usize % CELLS].take());
            self.freed = self.freed.wrapping_add(1);
        }
    }
}

pub(super) struct LocalMailbox {
    end: Arc<Endpoint>,
    pairs: Vec<Pair>,
    serial: u64,
    held: Held,
}

// SAFETY: the streams' buffers are lent to the mailbox, whichever thread drives it.
unsafe impl Send for LocalMailbox {}

impl LocalMailbox {
    pub fn new(end: Arc<Endpoint>) -> Self {
        let pair = |peer| {
            let mut blocks: Vec<u8> = (0..2 * BLOCKS as u8).collect();
            blocks.retain(|&block| (usize::from(block) < BLOCKS) == (end.rank < peer));
            Pair { blocks, ..Pair::default() }
        };
        Self { pairs: (0..end.local_ranks.len()).map(pair).collect(), end, serial: 0, held: Vec::new() }
    }

    /// Writes a cell if there is room.
    #[inline(always)]
    fn try_post(&mut self, to: usize, mut kind: u32, envelope: Envelope, payload: &[u8]) -> bool {
        let (rank, segment, pair) = (self.end.rank, &self.end.segment, &mut self.pairs[to]);
        let channel = segment.channel(rank, to);
        let is_full = |pair: &Pair| {
            pair.posted.wrapping_sub(pair.freed) as usize == CELLS || (payload.len() > INLINE && pair.blocks.is_empty())
        };
        if is_full(pair) {
            pair.free(channel.taken.get());
            if is_full(pair) {
                return false;
            }
        }
        let cell = &channel.cells[pair.posted as usize % CELLS];
        let mut target = cell.inline.get().cast();
        if let Some(block) = pair.blocks.pop_if(|_| payload.len() > INLINE) {
            let is_given = pair.blocks.len() + pair.lent_blocks.iter().flatten().count() >= KEPT_BLOCKS;
            pair.lent_blocks[pair.posted as usize % CELLS] = (!is_given).then_some(block);
            kind |= u32::from(block) << BLOCK_SHIFT | if is_given { GIVEN } else { 0 };
            target = segment.block(rank, to, block.into());
        }
        // SAFETY: the peer has finished with the cell and the block, and waits for the flag.
        unsafe {
            copy(payload.as_ptr(), target, payload.len(), false);
            cell.kind.get().write(kind | (payload.len() as u32) << LEN_SHIFT);
            // A vector load of the envelope would stall until all earlier stores are done, the last cell's among them.
            (0..envelope.len()).for_each(|word| cell.body.get().cast::<u64>().add(word).write_volatile(envelope[word]));
            acknowledgement(cell, payload.len()).write(pair.released);
        }
        pair.posted = pair.posted.wrapping_add(1);
        cell.flag.set(pair.posted);
        pair.needs_notify = true;
        true
    }

    #[inline(always)]
    fn queue(&mut self, to: usize, kind: u32, envelope: Envelope, payload: &[u8]) {
        self.pairs[to].queued += 1;
        if !(self.pairs[to].backlog.is_empty() && self.try_post(to, kind, envelope, payload)) {
            self.pairs[to].backlog.push_back((kind, envelope, payload.to_vec()));
        }
    }

    /// Tells `from` that we have finished with the cells taken so far.
    #[inline]
    fn release(&mut self, from: usize) {
        let pair = &mut self.pairs[from];
        if pair.released != pair.taken {
            self.end.segment.channel(from, self.end.rank).taken.set(pair.taken);
            (pair.released, pair.needs_notify) = (pair.taken, true);
            pair.blocks.extend(pair.given_block.take());
        }
    }

    /// Posts the oldest cell of the backlog, or else one chunk of a stream.
    fn push(&mut self, to: usize) -> Option<Event<'static>> {
        if let Some((kind, envelope, payload)) = self.pairs[to].backlog.pop_front() {
            let posted = self.try_post(to, kind, envelope, &payload);
            if !posted {
                self.pairs[to].backlog.push_front((kind, envelope, payload));
            }
            return posted.then_some(Event::Moved);
        }
        let &Stream { serial, data, done, .. } = self.pairs[to].sending.front()?;
        let left = data.len() - done;
        // In an exchange all ranks stage and then read, and fewer pieces are faster.
        let is_exchange = left > FIRST_PIECE && self.pairs.iter().any(|pair| !pair.receiving.is_empty());
        let len =
            left.min(self.end.segment.layout.block_len).min(if is_exchange { left } else { done.max(FIRST_PIECE) });
        // SAFETY: the sender lends us the data until we report it sent.
        let chunk = unsafe { std::slice::from_raw_parts(data.cast::<u8>().add(done), len) };
        self.try_post(to, DATA, [serial, 0, 0], chunk).then_some(())?;
        if len == left {
            self.pairs[to].sending.pop_front();
            return Some(Event::Sent(serial));
        }
        self.pairs[to].sending[0].done += len;
        Some(Event::Moved)
    }

    /// Takes the next cell from `from`, if it has been posted.
    #[inline]
    fn take(&mut self, from: usize) -> Option<Event<'_>> {
        let (segment, pair) = (&self.end.segment, &mut self.pairs[from]);
        let cells = &segment.channel(from, self.end.rank).cells;
        let cell = &cells[pair.taken as usize % CELLS];
        // An exchange posts two cells at once.
        prefetch(&cells[(pair.taken as usize + 1) % CELLS]);
        (cell.poll() == pair.taken.wrapping_add(1)).then_some(())?;
        pair.taken = pair.taken.wrapping_add(1);
        // SAFETY: the flag published the cell and its payload, and both stay until `release`, which needs `&mut self`.
        let (kind, envelope, payload) = unsafe {
            let (kind, envelope) = (cell.kind.get().read(), cell.body.get().read());
            let len = (kind >> LEN_SHIFT) as usize;
            pair.free(acknowledgement(cell, len).read());
            let mut data = cell.inline.get().cast::<u8>();
            if len > INLINE {
                let block = ((kind & (GIVEN - 1)) >> BLOCK_SHIFT) as u8;
                (data, pair.given_block) =
                    (segment.block(self.end.rank, from, block.into()), (kind & GIVEN != 0).then_some(block));
            }
            (kind & KIND_MASK, envelope, std::slice::from_raw_parts(data, len))
        };
        Some(match kind {
            ENVELOPE => {
                pair.envelopes.taken += 1;
                Event::Envelope(envelope, payload)
            }
            PULL_DONE => Event::Sent(envelope[0]),
            _ => {
                let index = pair.receiving.iter().position(|stream| stream.serial == envelope[0]);
                let index = index.expect("data is sent only to a receive that has started");
                let stream = &mut pair.receiving[index];
                let next = stream.data.cast::<u8>().wrapping_add(stream.done);
                stream.done += payload.len();
                let left = stream.data.len().checked_sub(stream.done).expect("both sides agreed on the length");
                // SAFETY: the receiver lends us the buffer, and this much of it was left.
                unsafe { copy(payload.as_ptr(), next, payload.len(), stream.bypass_cache) };
                if left == 0 { Event::Received(pair.receiving.swap_remove(index).serial) } else { Event::Moved }
            }
        })
    }
}

impl Mailbox for LocalMailbox {
    fn payload_limit(&self) -> usize {
        self.end.segment.layout.block_len.min(32 << 10)
    }

    fn post(&mut self, to: usize, envelope: Envelope, payload: &[u8]) -> Result<(), Fault> {
        assert!(payload.len() <= self.payload_limit());
        self.end.check_failure()?;
        self.pairs[to].envelopes.posted += 1;
        self.queue(to, ENVELOPE, envelope, payload);
        Ok(())
    }

    fn prepare_transfer(&mut self, data: &[u8], route: Route) -> TransferId {
        self.serial += 1;
        TransferId { serial: self.serial, location: self.end.location(data, data.len(), route).encode() }
    }

    unsafe fn send(&mut self, to: usize, id: TransferId, data: *const [u8], _: Route) -> Result<(), Fault> {
        if Location::decode(id.location) == Location::Staged {
            let stream = Stream { serial: id.serial, data: data.cast_mut(), done: 0, bypass_cache: false };
            self.pairs[to].sending.push_back(stream);
        }
        Ok(())
    }

    unsafe fn receive(&mut self, from: usize, id: TransferId, data: *mut [u8], route: Route) -> Result<(), Fault> {
        let (serial, location) = (id.serial, Location::decode(id.location));
        if location == Location::Staged {
            self.pairs[from].receiving.push(Stream { serial, data, done: 0, bypass_cache: route.bypass_cache });
            return Ok(());
        }
        // The peer may have its own copying to do, and must not sleep through ours.
        self.flush(from)?;
        let remote = self.end.find(from, location, 0, &mut self.held)?;
        // SAFETY: the caller vouches for the buffer and the length, and `read_peers` guards the peer's memory.
        let read = self.end.read_peers(|| unsafe { self.end.fetch(from, remote, 0, data, route) });
        let read = read.and_then(|()| self.end.check_held(&self.held));
        self.held.clear();
        read?;
        self.queue(from, PULL_DONE, [serial, 0, 0], &[]);
        self.pairs[from].pulled.push(serial);
        Ok(())
    }

    #[inline]
    fn next(&mut self, peer: usize) -> Result<Option<Event<'_>>, Fault> {
        self.release(peer);
        let pair = &mut self.pairs[peer];
        if let Some(serial) = pair.pulled.pop() {
            return Ok(Some(Event::Received(serial)));
        }
        let posted = if pair.backlog.is_empty() && pair.sending.is_empty() { None } else { self.push(peer) };
        Ok(match posted {
            Some(Event::Sent(_)) => posted,
            _ => self.take(peer).or(posted),
        })
    }

    fn queued(&self, peer: usize) -> u64 {
        self.pairs[peer].queued
    }

    fn envelope_counts(&self, peer: usize) -> EnvelopeCounts {
        self.pairs[peer].envelopes
    }

    #[inline]
    fn flush(&mut self, peer: usize) -> Result<u64, Fault> {
        self.release(peer);
        if std::mem::take(&mut self.pairs[peer].needs_notify) {
            self.end.segment.rank_state(peer).wakeup.notify();
        }
        Ok(self.pairs[peer].queued - self.pairs[peer].backlog.len() as u64)
    }

    fn check(&mut self, peer: usize) -> Result<(), Fault> {
        self.end.check([peer], true)
    }

    fn abandon(&mut self, fault: &Fault) {
        self.end.fail(fault.clone());
        self.pairs.fill_with(Pair::default);
    }
}
