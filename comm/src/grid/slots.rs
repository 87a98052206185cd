//! Handing packed cells to a rank that shares this one's memory.
//!
//! For each plan and directed pair, the receiver's shared buffer has two *slots*. The sender packs its cells straight
//! into one, and posts them by writing the exchange's *ordinal* in front: its number among all exchanges of the pair,
//! whatever their plan. A message in its place would cost two more transfers of a cache line, which doubles the time
//! of a small update.
//!
//! - Having posted, the sender also raises a *counter* that all plans share. A receiver that finds the counter at its
//!   ordinal, and then not that ordinal in its slot, knows that the sender ran another plan. The sender finds the same.
//! - Otherwise the two have *met*, and both change slots. A rank therefore returns to a slot only after it has seen
//!   the peer's next post, which the peer made after it had emptied that slot.
//!
//! Ordinals and counters are stored with release and loaded with acquire ordering, which publishes the rest.

use std::cell::{Cell, RefCell};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use allhands_transports::{Fault, Progress, lock, prefetch};

use super::header::Header;
use crate::watch::Vigil;
use crate::{Call, Communicator, Operation, Result, Shared, Transport};

/// Keeps writers off each other's cache lines, and off the lines that are fetched with them.
const ALIGNMENT: usize = 128;
/// A slot opens with a cache line for the ordinal and the header.
const CELLS_START: usize = 64;
/// More would slow each poll down.
const PREFETCHED_BYTES: usize = 1024;

/// Whether this rank reaches `peer` through slots. The peer finds the same.
pub(super) fn is_near(comm: &Communicator, peer: usize) -> bool {
    comm.host_of(peer) == comm.host_of(comm.rank()) && comm.path(Operation::SendRecv, 0).transport != Transport::Mpi
}

/// The `len` bytes at `offset` in the part of `buffer` that belongs to `owner`.
fn locate(comm: &Communicator, buffer: &Shared<u8>, owner: usize, offset: usize, len: usize) -> *mut u8 {
    let part = comm.core.links.local.part(&buffer.buffer, comm.core.topology.position[owner]);
    let part = part.filter(|part| offset + len <= part.len()).expect("both ranks planned the same memory");
    part.cast::<u8>().as_ptr().wrapping_add(offset)
}

/// What the plans of a grid have in common.
pub(super) struct Counters {
    /// By rank, how many exchanges this rank has posted to it.
    posted: Mutex<Vec<u64>>,
    /// By position on the host, how many that rank has posted to this one.
    received: Shared<u8>,
}

impl Counters {
    #[track_caller]
    pub fn new(comm: &Communicator) -> Result<Self> {
        let received = comm.alloc(ALIGNMENT * comm.core.topology.neighbours(comm.rank()).len())?;
        Ok(Self { posted: Mutex::new(vec![0; comm.size()]), received })
    }
}

/// The slots and the counter of one direction.
struct Lane {
    slots: *mut u8,
    counter: *mut u8,
}

// SAFETY: it points into allocations that stay mapped while the plan lives, whichever thread has it.
unsafe impl Send for Lane {}

impl Lane {
    fn counter(&self) -> &AtomicU64 {
        // SAFETY: it is aligned and mapped, and used only as this atomic.
        unsafe { AtomicU64::from_ptr(self.counter.cast()) }
    }

    fn ordinal(&self, slot: usize) -> &AtomicU64 {
        // SAFETY: as for the counter.
        unsafe { AtomicU64::from_ptr(self.slots.add(slot).cast()) }
    }

    fn header(&self, slot: usize) -> *mut Header {
        self.slots.wrapping_add(slot + size_of::<u64>()).cast()
    }
}

pub(super) struct Pair {
    pub peer: usize,
    incoming: Lane,
    outgoing: Lane,
    slot_len: usize,
    /// The offset of the slots that the next exchange uses: 0 or `slot_len`.
    next: usize,
    /// The ordinal of the exchange that has been posted and has not ended.
    awaited: Option<u64>,
    /// What the peer said in the last exchange. It is all zeros if the two did not meet.
    pub theirs: Header,
}

impl Pair {
    /// Where to pack the cells of the next exchange, once the last has ended.
    pub fn outbox(&self) -> *mut u8 {
        self.outgoing.slots.wrapping_add(self.next + CELLS_START)
    }

    /// The cells of the exchange in which the two last met, until the next is posted.
    pub fn inbox(&self) -> *mut u8 {
        self.incoming.slots.wrapping_add((self.next ^ self.slot_len) + CELLS_START)
    }

    /// Tells whether the exchange has ended. Only a `thorough` look finds that the peer ran another plan.
    #[inline]
    fn poll(&mut self, thorough: bool) -> bool {
        let Some(ordinal) = self.awaited else { return true };
        // The first cells then arrive along with the ordinal, not one transfer later.
        (CELLS_START..self.slot_len.min(PREFETCHED_BYTES))
            .step_by(64)
            .for_each(|at| prefetch(self.incoming.slots.wrapping_add(self.next + at)));
        let has_posted = thorough && self.incoming.counter().load(Acquire) >= ordinal;
        if self.incoming.ordinal(self.next).load(Acquire) == ordinal {
            // SAFETY: the ordinal published the header, and the peer leaves the slot alone until our next post.
            self.theirs = unsafe { self.incoming.header(self.next).read() };
            (self.next, self.awaited) = (self.next ^ self.slot_len, None);
        } else if has_posted {
            (self.theirs, self.awaited) = (Header::default(), None);
        }
        self.awaited.is_none()
    }
}

/// One plan's pairs.
pub(super) struct Slots {
    pub pairs: Vec<Pair>,
    _buffer: Shared<u8>,
}

impl Slots {
    /// Makes slots for near `peers`, with room for so many bytes. It is collective. `counters` must outlive them.
    #[track_caller]
    pub fn new(comm: &Communicator, counters: &Counters, peers: &[(usize, usize)]) -> Result<Self> {
        let slot_len = |bytes: usize| (CELLS_START + bytes).next_multiple_of(ALIGNMENT);
        let (mut offsets, mut total) = (vec![0; comm.size()], 0usize);
        for &(peer, bytes) in peers {
            offsets[peer] = total;
            total = total.saturating_add(2 * slot_len(bytes));
        }
        let buffer = comm.alloc(total)?;
        let mut their_offsets = offsets.clone();
        comm.all_to_all_in_place(&mut their_offsets)?;
        let pair = |&(peer, bytes): &(usize, usize)| {
            let lane = |from: usize, to: usize, offset: usize| Lane {
                slots: locate(comm, &buffer, to, offset, 2 * slot_len(bytes)),
                counter: locate(comm, &counters.received, to, ALIGNMENT * comm.core.topology.position[from], ALIGNMENT),
            };
            let (incoming, outgoing) =
                (lane(peer, comm.rank(), offsets[peer]), lane(comm.rank(), peer, their_offsets[peer]));
            Pair {
                peer,
                incoming,
                outgoing,
                slot_len: slot_len(bytes),
                next: 0,
                awaited: None,
                theirs: Header::default(),
            }
        };
        Ok(Self { pairs: peers.iter().map(pair).collect(), _buffer: buffer })
    }

    /// Posts what is in the outboxes.
    ///
    /// # Safety
    /// The last exchange has ended.
    #[inline]
    pub unsafe fn post(&mut self, comm: &Communicator, counters: &Counters, header: Header) {
        let mut posted = lock(&counters.posted);
        for pair in &mut self.pairs {
            posted[pair.peer] += 1;
            let ordinal = *pair.awaited.insert(posted[pair.peer]);
            // SAFETY: the peer has emptied this slot, and reads the header only after the ordinal.
            unsafe { pair.outgoing.header(pair.next).write(header) };
            pair.outgoing.ordinal(pair.next).store(ordinal, Release);
            pair.outgoing.counter().store(ordinal, Release);
        }
        drop(posted);
        self.pairs.iter().for_each(|pair| comm.core.links.local.wake(comm.core.topology.position[pair.peer]));
    }

    /// Tells whether the exchange has ended with all peers.
    #[inline]
    pub fn poll(&mut self, thorough: bool) -> bool {
        self.pairs.iter_mut().fold(true, |all, pair| pair.poll(thorough) & all)
    }

    /// Waits until the exchange has ended with all peers.
    #[inline]
    pub fn wait(&mut self, comm: &Communicator, call: Call) -> Result<()> {
        let core = &*comm.core;
        // Counters are left alone until the wait is about to sleep, so that their writers keep them in cache.
        let (slots, is_late) = (RefCell::new(self), Cell::new(false));
        let poll = || Ok(if slots.borrow_mut().poll(is_late.get()) { Progress::Done } else { Progress::Idle });
        let check = || {
            is_late.set(true);
            slots.borrow_mut().check(comm)
        };
        core.links.local.wait_for_mail(&Vigil { core, call }, poll, check).map_err(|fault| core.fail(call, fault))
    }

    /// Fails if a peer is gone without having posted.
    pub fn check(&mut self, comm: &Communicator) -> Result<(), Fault> {
        self.pairs.iter_mut().filter(|pair| pair.awaited.is_some()).try_for_each(|pair| {
            let verdict = comm.core.links.local.check(comm.core.topology.position[pair.peer]);
            if pair.poll(true) { Ok(()) } else { verdict }
        })
    }
}
