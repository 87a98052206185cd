//! The layout of the memory that a group shares.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use crate::copy::prefetch;
use crate::os::{Mapping, PAGE};
use crate::protocol::{Alarm, Bell, Flag, Readers, SLOTS};
use crate::{Header, MAX_FOLD_UNIT, Note};

/// The payload that fits beside a flag: half of the flag's cache line, and the line after it.
pub(super) const INLINE: usize = 96;
const LINE: usize = 128;
/// How many notes can be under way from one rank to another.
pub(super) const CELLS: usize = 8;
/// How many blocks for longer payloads each rank starts with for each peer.
pub(super) const BLOCKS: usize = 4;

/// A flag, what it publishes, and a small payload, in two adjacent cache lines.
#[repr(C, align(128))]
pub(super) struct Line<T> {
    pub flag: Flag,
    pub kind: UnsafeCell<u32>,
    pub body: UnsafeCell<T>,
    pub inline: UnsafeCell<[u8; INLINE]>,
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Line<Opening>>() == LINE && size_of::<Line<Note>>() == LINE);

/// What a rank says in the first beat of a round.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Opening {
    pub header: Header,
    /// The length of its longest send to another rank.
    pub longest: u64,
}

/// Text that one rank writes and others read. A reader that races the writer gets garbled text and nothing worse.
pub(super) struct Text<const N: usize>([AtomicU8; N]);

impl<const N: usize> Text<N> {
    pub fn write(&self, text: &str) {
        self.0.iter().zip(text.bytes().chain([0])).for_each(|(cell, byte)| cell.store(byte, Relaxed));
    }

    pub fn read(&self) -> String {
        let bytes: Vec<u8> = self.0.iter().map(|cell| cell.load(Relaxed)).take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// What concerns all ranks.
#[repr(C)]
pub(super) struct Commons {
    /// Rung when a beat is complete.
    pub bell: CachePadded<Bell>,
    pub alarm: CachePadded<Alarm>,
}

/// What one rank writes, apart from its bell.
#[repr(C)]
pub(super) struct Seat {
    /// Rung when there is news in the rank's mailbox.
    pub bell: CachePadded<Bell>,
    pub readers: CachePadded<Readers>,
    /// Zero, or one more than the rank's [`Departure`](crate::Departure).
    pub departure: Flag,
    /// How many attempts at shrinking the rank has joined.
    pub shrinks: Flag,
    pub announcements: Flag,
    pub announcement: Text<256>,
    pub fault: Text<2048>,
}

/// The notes from one rank to another.
#[repr(C)]
pub(super) struct Channel {
    pub cells: [Line<Note>; CELLS],
    /// How many cells the receiver has finished with.
    pub taken: CachePadded<Flag>,
}

/// Where things are in the segment of a group of a given size.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    size: usize,
    /// The staging space of a rank for one beat.
    pub slot_len: usize,
    /// The length of a payload block. It falls as ranks are added, which keeps the total about linear.
    pub block_len: usize,
    channels: usize,
    slots: usize,
    blocks: usize,
    pub len: usize,
}

impl Layout {
    pub fn new(size: usize) -> Self {
        let slot_len = (256 << 10).max(size * MAX_FOLD_UNIT);
        let block_len = ((256 << 10) / size.next_power_of_two()).clamp(1 << 10, 64 << 10);
        let channels = size_of::<Commons>() + size * size_of::<Seat>();
        let slots = (channels + size * size * size_of::<Channel>()).next_multiple_of(PAGE);
        let blocks = (slots + size * SLOTS * (LINE + slot_len)).next_multiple_of(PAGE);
        Self { size, slot_len, block_len, channels, slots, blocks, len: blocks + size * size * BLOCKS * block_len }
    }
}

/// A mapped segment. Pages that are never used take no memory.
pub(super) struct Segment {
    mapping: Arc<Mapping>,
    pub layout: Layout,
}

impl Segment {
    pub fn new(mapping: Arc<Mapping>, layout: Layout) -> Self {
        assert!(mapping.len() >= layout.len);
        Self { mapping, layout }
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
    pub fn commons(&self) -> &Commons {
        self.entry(0, 0, 1)
    }

    #[inline]
    pub fn seat(&self, rank: usize) -> &Seat {
        self.entry(size_of::<Commons>(), rank, self.layout.size)
    }

    #[inline]
    pub fn channel(&self, from: usize, to: usize) -> &Channel {
        self.entry(self.layout.channels, from * self.layout.size + to, self.layout.size * self.layout.size)
    }

    /// The offset of the slot that `rank` writes in `beat`: a line, and then the staging space. Lines are this far apart
    /// so that fetching one never fetches another, which is about to be written, with it.
    ///
    /// Reading a line that another core has written tends to move it into the reader's cache. So two ranks swap their
    /// slots after each use: each then writes lines that it already has, which nearly halves a small exchange.
    #[inline]
    fn slot(&self, rank: usize, beat: u32) -> usize {
        assert!(rank < self.layout.size);
        let holder = if self.layout.size == 2 { rank ^ (beat as usize / SLOTS % 2) } else { rank };
        self.layout.slots + (holder * SLOTS + beat as usize % SLOTS) * (LINE + self.layout.slot_len)
    }

    #[inline]
    pub fn line(&self, rank: usize, beat: u32) -> &Line<Opening> {
        self.entry(self.slot(rank, beat), 0, 1)
    }

    /// Where `rank` puts a payload of `len` bytes in `beat`.
    #[inline]
    pub fn payload(&self, rank: usize, beat: u32, len: usize) -> *mut u8 {
        if len <= INLINE {
            return self.line(rank, beat).inline.get().cast();
        }
        assert!(len <= self.layout.slot_len);
        self.mapping.base().wrapping_add(self.slot(rank, beat) + LINE)
    }

    /// One of the `2 * BLOCKS` payload blocks of two ranks. The lower rank starts with the first half.
    #[inline]
    pub fn block(&self, rank: usize, peer: usize, index: usize) -> *mut u8 {
        let (from, to) = if (index < BLOCKS) == (rank < peer) { (rank, peer) } else { (peer, rank) };
        let block = (from * self.layout.size + to) * BLOCKS + index % BLOCKS;
        self.mapping.base().wrapping_add(self.layout.blocks + block * self.layout.block_len)
    }
}

impl<T> Line<T> {
    /// Reads the flag, and fetches the second cache line meanwhile.
    #[inline]
    pub fn poll(&self) -> u32 {
        prefetch(std::ptr::from_ref(self).wrapping_byte_add(64));
        self.flag.get()
    }
}
