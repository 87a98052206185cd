//! The memory of a planned exchange between two ranks of a host, such as a halo update.
//!
//! The sender packs its data straight into a *slot* in the receiver's shared memory. A message in its place would cost
//! two more transfers of a cache line, which doubles the time of a small update. `sync::protocol::DoubleBuffer` has the
//! protocol, and defines *plan*, *post* and *counter*.

use bytemuck::Pod;

use crate::prefetch;
use crate::sync::protocol::{DoubleBuffer, Outcome, Sequence};

/// Keeps writers off each other's cache lines, and off the lines that are fetched with them.
const ALIGNMENT: usize = 128;
/// A slot opens with a cache line for the sequence number and the header.
const DATA_START: usize = 64;
/// How much of a slot each poll prefetches. More would slow the poll down.
const PREFETCHED_BYTES: usize = 1024;

/// The memory of one direction.
pub struct Direction {
    /// The two slots of one plan.
    pub slots: *mut u8,
    /// The counter that all plans share.
    pub counter: *mut u8,
}

impl Direction {
    /// The room for a counter.
    pub const COUNTER_LEN: usize = ALIGNMENT;

    /// The room for two slots with so many `bytes` of data each.
    pub fn slots_len(bytes: usize) -> usize {
        2 * (DATA_START + bytes).next_multiple_of(ALIGNMENT)
    }
}

/// This rank's end of one plan's slots with one peer. A header of type `H` travels with the data.
pub struct Pair<H> {
    incoming: Direction,
    outgoing: Direction,
    slot_len: usize,
    buffers: DoubleBuffer,
    /// The peer's header in the last exchange that ended, unless the peer ran another plan.
    pub peer_header: Option<H>,
}

// SAFETY: it points into memory that stays mapped while it lives, whichever thread has it.
unsafe impl<H: Send> Send for Pair<H> {}

impl<H: Pod> Pair<H> {
    /// Joins two directions with room for so many `bytes` of data.
    ///
    /// # Safety
    /// Both directions have the room that [`Direction`] asks for, are aligned to 8 bytes, began zeroed, and stay mapped
    /// while the pair lives. The peer's pair has them the other way round. Nothing else uses the slots, and only other
    /// pairs of the same two ranks use the counters.
    pub unsafe fn new(incoming: Direction, outgoing: Direction, bytes: usize) -> Self {
        const { assert!(size_of::<u64>() + size_of::<H>() <= DATA_START && align_of::<H>() <= size_of::<u64>()) };
        let slot_len = Direction::slots_len(bytes) / 2;
        Self { incoming, outgoing, slot_len, buffers: DoubleBuffer::default(), peer_header: None }
    }

    #[inline]
    fn current_slot(&self, direction: &Direction) -> *mut u8 {
        direction.slots.wrapping_add(self.buffers.slot() * self.slot_len)
    }

    /// Where to pack the data of the next exchange, once the last has ended.
    #[inline]
    pub fn outbox(&self) -> *mut u8 {
        self.current_slot(&self.outgoing).wrapping_add(DATA_START)
    }

    /// The data of the last exchange in which the two matched, until the next is posted.
    #[inline]
    pub fn inbox(&self) -> *mut u8 {
        self.incoming.slots.wrapping_add((1 - self.buffers.slot()) * self.slot_len + DATA_START)
    }

    /// The sequence number of the exchange that has been posted and has not ended.
    #[inline]
    pub fn awaited(&self) -> Option<u64> {
        self.buffers.awaited()
    }

    /// Posts `header` and what is in the outbox. The peer may have to be [woken](super::Group::wake).
    ///
    /// # Safety
    /// The last exchange has ended. `sequence` is 1 in this rank's first post to the peer, through any plan, and one
    /// more in each that follows.
    #[inline]
    pub unsafe fn post(&mut self, sequence: u64, header: H) {
        let slot = self.current_slot(&self.outgoing);
        // SAFETY: the peer has emptied this slot, and reads the header only after the sequence number. That and the
        // counter are mapped and aligned, and used only as atomics.
        unsafe {
            slot.add(size_of::<u64>()).cast::<H>().write(header);
            self.buffers.post(sequence, &*slot.cast::<Sequence>(), &*self.outgoing.counter.cast::<Sequence>());
        }
    }

    /// Tells whether the exchange has ended. Only a `thorough` look finds that the peer ran another plan.
    #[inline]
    pub fn poll(&mut self, thorough: bool) -> bool {
        if self.awaited().is_none() {
            return true;
        }
        let slot = self.current_slot(&self.incoming);
        // The first data then arrive along with the sequence number, not one transfer later.
        (DATA_START..self.slot_len.min(PREFETCHED_BYTES)).step_by(64).for_each(|at| prefetch(slot.wrapping_add(at)));
        // SAFETY: both are mapped and aligned, and used only as atomics.
        let (posted, counter) = unsafe { (&*slot.cast::<Sequence>(), &*self.incoming.counter.cast::<Sequence>()) };
        let Some(outcome) = self.buffers.poll(posted, thorough.then_some(counter)) else { return false };
        // SAFETY: the sequence number published the header, and the peer leaves the slot alone until our next post.
        self.peer_header =
            (outcome == Outcome::Matched).then(|| unsafe { slot.add(size_of::<u64>()).cast::<H>().read() });
        true
    }
}
