//! The layout of the memory that a group shares.
//!
//! A *cell* is two cache lines with a flag and the few bytes that the flag publishes. A *slot* is a cell followed by a
//! staging buffer; each rank has [`SLOTS`] of them for collectives. A *channel* is a ring of cells for the messages
//! from one rank to another, and *blocks* hold the payloads that do not fit those cells.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use crate::copy::prefetch;
use crate::os::{Mapping, PAGE};
use crate::sync::protocol::{AccessCount, EventCount, FailureFlag, Flag, SLOTS};
use crate::sync::staging::StagingBuffer;
use crate::{Envelope, Header, MAX_FOLD_UNIT};

/// The payload that fits in a cell: half of the flag's cache line, and the line after it.
pub(super) const INLINE: usize = 96;
const CELL_LEN: usize = 128;
/// How many envelopes can be under way from one rank to another.
pub(super) const CELLS: usize = 8;
/// How many blocks for longer payloads each rank starts with for each peer.
pub(super) const BLOCKS: usize = 4;

/// A flag and what it publishes. `kind` has bits that say where the payload is: `inline` or elsewhere.
#[repr(C, align(128))]
pub(super) struct Cell<T> {
    pub flag: Flag,
    pub kind: UnsafeCell<u32>,
    pub body: UnsafeCell<T>,
    pub inline: UnsafeCell<[u8; INLINE]>,
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Cell<RoundInfo>>() == CELL_LEN && size_of::<Cell<Envelope>>() == CELL_LEN);

/// The body of a rank's cell in the first phase of a round.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RoundInfo {
    pub header: Header,
    /// The length of its longest send to another rank.
    pub longest: u64,
}

/// Text that one rank writes and others read. A reader that races the writer gets garbled text and nothing worse.
#[repr(C)]
pub(super) struct Text<const N: usize> {
    /// How often it has been written.
    pub version: Flag,
    bytes: [AtomicU8; N],
}

impl<const N: usize> Text<N> {
    pub fn write(&self, text: &str) {
        self.bytes.iter().zip(text.bytes().chain([0])).for_each(|(stored, byte)| stored.store(byte, Relaxed));
        self.version.set(self.version.get().wrapping_add(1));
    }

    pub fn read(&self) -> String {
        let bytes: Vec<u8> = self.bytes.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// The part of the segment that all ranks write.
#[repr(C)]
pub(super) struct GroupState {
    /// Notified when a rank has published a phase that others may be waiting for.
    pub wakeup: CachePadded<EventCount>,
    pub failure: CachePadded<FailureFlag>,
}

/// The part of the segment that one rank writes, apart from `wakeup`.
#[repr(C)]
pub(super) struct RankState {
    /// Notified by peers when the rank's mailbox has changed.
    pub wakeup: CachePadded<EventCount>,
    pub accesses: CachePadded<AccessCount>,
    /// Zero, or one more than the rank's [`Departure`](crate::Departure).
    pub departure: Flag,
    /// How many attempts at shrinking the rank has joined.
    pub shrinks: Flag,
    /// Set once the rank has written its cells for the first time, which puts their pages on its NUMA node.
    pub has_touched_cells: Flag,
    pub announcement: Text<512>,
    pub fault: Text<2048>,
    /// It has room for a rank that talks to about 2,000 peers, summed over its communicators.
    pub status: Text<{ 16 << 10 }>,
}

/// What the leader of a domain publishes in a two-level barrier. Even and odd barriers use different cells.
#[repr(C)]
pub(super) struct LeaderCells {
    /// The summary of its domain, for the other leaders.
    pub partials: [Cell<RoundInfo>; 2],
    /// The summary of all ranks, for its domain.
    pub totals: [Cell<RoundInfo>; 2],
    /// Notified by each rank of the domain as it arrives.
    pub arrivals: CachePadded<EventCount>,
    /// Notified by the leader when there is a total.
    pub results: CachePadded<EventCount>,
}

/// The envelopes from one rank to another.
#[repr(C)]
pub(super) struct Channel {
    pub cells: [Cell<Envelope>; CELLS],
    /// How many cells the receiver has finished with.
    pub taken: CachePadded<Flag>,
}

/// Where things are in the segment of a group of a given size.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    size: usize,
    /// The length of a slot's staging buffer.
    pub slot_len: usize,
    /// The length of a payload block. It falls as ranks are added, which keeps the total about linear.
    pub block_len: usize,
    channels: usize,
    /// Where the *areas* start. Each rank has one, of whole pages, for its slots and its leader cells.
    areas: usize,
    area_len: usize,
    blocks: usize,
    pub len: usize,
}

impl Layout {
    pub fn new(size: usize) -> Self {
        let slot_len = (256 << 10).max(size * MAX_FOLD_UNIT);
        let block_len = ((512 << 10) / size.next_power_of_two()).clamp(1 << 10, 256 << 10);
        let channels = size_of::<GroupState>() + size * size_of::<RankState>();
        let areas = (channels + size * size * size_of::<Channel>()).next_multiple_of(PAGE);
        let area_len = (PAGE + SLOTS * (CELL_LEN + slot_len) + size_of::<LeaderCells>()).next_multiple_of(PAGE);
        let blocks = areas + size * area_len;
        let len = blocks + size * size * BLOCKS * block_len;
        Self { size, slot_len, block_len, channels, areas, area_len, blocks, len }
    }

    /// Where slot `index` of `rank` starts. Areas begin at different offsets in their first page, so that the cells of
    /// one phase fall into different sets of a cache.
    #[inline]
    fn slot(&self, rank: usize, index: usize) -> usize {
        self.areas + rank * self.area_len + rank * SLOTS * CELL_LEN % PAGE + index * (CELL_LEN + self.slot_len)
    }
}

/// A mapped segment. Pages that are never used take no memory.
pub(super) struct Segment {
    mapping: Arc<Mapping>,
    pub layout: Layout,
    /// For each rank, [`Self::slot`] by phase, which repeats after `2 * SLOTS` phases.
    slots: Box<[[usize; 2 * SLOTS]]>,
}

impl Segment {
    pub fn new(mapping: Arc<Mapping>, layout: Layout) -> Self {
        assert!(mapping.len() >= layout.len);
        let slot = |rank: usize, phase: usize| {
            layout.slot(if layout.size == 2 { rank ^ (phase / SLOTS) } else { rank }, phase % SLOTS)
        };
        let slots = (0..layout.size).map(|rank| std::array::from_fn(|phase| slot(rank, phase))).collect();
        Self { mapping, layout, slots }
    }

    /// The `index`th of `count` values of type `T` that start at `offset`.
    #[inline]
    fn entry<T>(&self, offset: usize, index: usize, count: usize) -> &T {
        assert!(index < count);
        // SAFETY: the layout leaves aligned room for them. The types above are valid when zeroed, and all their
        // bytes are atomics or cells.
        unsafe { &*self.mapping.base().add(offset).cast::<T>().add(index) }
    }

    #[inline]
    pub fn group_state(&self) -> &GroupState {
        self.entry(0, 0, 1)
    }

    #[inline]
    pub fn rank_state(&self, rank: usize) -> &RankState {
        self.entry(size_of::<GroupState>(), rank, self.layout.size)
    }

    #[inline]
    pub fn channel(&self, from: usize, to: usize) -> &Channel {
        self.entry(self.layout.channels, from * self.layout.size + to, self.layout.size * self.layout.size)
    }

    /// The offset of the slot that `rank` writes in `phase`. The staging buffers keep cells so far apart that the
    /// prefetcher never fetches one, which is about to be written, along with another.
    ///
    /// Reading a cache line that another core has written tends to move it into the reader's cache. So a group of two
    /// ranks swaps its cells after each use: each then writes lines that it already has, which nearly halves the time
    /// of a small exchange. They pass their staging buffers on [separately](crate::sync::staging).
    #[inline]
    fn slot(&self, rank: usize, phase: u32) -> usize {
        self.slots[rank][phase as usize % (2 * SLOTS)]
    }

    pub fn leader_cells(&self, leader: usize) -> &LeaderCells {
        assert!(leader < self.layout.size);
        self.entry(self.layout.slot(leader, SLOTS), 0, 1)
    }

    /// Writes all cells of `rank` before its first phase, so that their pages come from the caller's NUMA node.
    pub fn touch_cells(&self, rank: usize) {
        let leader_cells = self.leader_cells(rank);
        let slots = (0..SLOTS as u32).map(|phase| self.cell(rank, phase));
        slots.chain(&leader_cells.partials).chain(&leader_cells.totals).for_each(|cell| cell.flag.set(0));
    }

    #[inline]
    pub fn cell(&self, rank: usize, phase: u32) -> &Cell<RoundInfo> {
        self.entry(self.slot(rank, phase), 0, 1)
    }

    /// Where `rank` puts a payload of `len` bytes in `phase`.
    #[inline(always)]
    pub fn payload(&self, rank: usize, phase: u32, len: usize) -> *mut u8 {
        if len <= INLINE {
            return self.cell(rank, phase).inline.get().cast();
        }
        assert!(len <= self.layout.slot_len);
        let mut slot = self.slot(rank, phase);
        if self.layout.size == 2 {
            // SAFETY: the rank names its buffer before it fills it, and peers ask only about published phases.
            let buffer = StagingBuffer::of(unsafe { self.cell(rank, phase).kind.get().read() }).index();
            slot = self.layout.slot(buffer / SLOTS, buffer % SLOTS);
        }
        self.mapping.base().wrapping_add(slot + CELL_LEN)
    }

    /// One of the `2 * BLOCKS` payload blocks of two ranks. The lower rank starts with the first half.
    #[inline]
    pub fn block(&self, rank: usize, peer: usize, index: usize) -> *mut u8 {
        let (from, to) = if (index < BLOCKS) == (rank < peer) { (rank, peer) } else { (peer, rank) };
        let block = (from * self.layout.size + to) * BLOCKS + index % BLOCKS;
        self.mapping.base().wrapping_add(self.layout.blocks + block * self.layout.block_len)
    }
}

impl<T> Cell<T> {
    /// Reads the flag, and fetches the second cache line meanwhile.
    #[inline]
    pub fn poll(&self) -> u32 {
        prefetch(std::ptr::from_ref(self).wrapping_byte_add(64));
        self.flag.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_page_holds_the_slots_of_two_ranks() {
        for size in [3, 8, 129, 1000] {
            let layout = Layout::new(size);
            let pages = |rank| {
                layout.slot(rank, 0) / PAGE..(layout.slot(rank, SLOTS) + size_of::<LeaderCells>()).div_ceil(PAGE)
            };
            assert!((1..size).all(|rank| pages(rank - 1).end <= pages(rank).start));
            assert!(pages(size - 1).end * PAGE <= layout.blocks);
        }
    }
}
