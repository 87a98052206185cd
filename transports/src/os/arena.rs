//! An allocator whose large blocks lie in one memfd, the process's *arena*, which its peers map for reading.
//!
//! The arena is a row of *shelves*, one for each power of two, and a shelf is a row of equal blocks. Only addresses
//! are wasted, since pages that are never touched take no memory. Blocks are taken and given back by flipping a bit, so
//! the allocator holds no lock and needs no memory of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::{Mapping, PAGE, sealed_file};

/// Peers would not read less than this in place.
const SMALLEST: usize = 128 << 10;
const SHELF_LEN: usize = 1 << if usize::BITS >= 64 { 34 } else { 24 };
const SHELVES: usize = (SHELF_LEN / SMALLEST).ilog2() as usize + 1;
/// The most blocks of a shelf, in words of 64. Further ones come from the system's allocator.
const WORDS: usize = 16;
/// Freed blocks keep their pages up to this total, since faulting a page in costs more than filling it.
const KEPT_LIMIT: usize = 64 << 20;
pub(crate) const ARENA_LEN: usize = SHELVES * SHELF_LEN;

/// A bit for each block.
type Bits = [AtomicU64; WORDS];

struct Arena {
    file: OwnedFd,
    mapping: Mapping,
}

static ARENA: OnceLock<Option<Arena>> = OnceLock::new();
/// Blocks that are in use or kept. The others are all zeros.
static TAKEN: [Bits; SHELVES] = [const { [const { AtomicU64::new(0) }; WORDS] }; SHELVES];
/// Blocks that are free but still have pages.
static KEPT: [Bits; SHELVES] = [const { [const { AtomicU64::new(0) }; WORDS] }; SHELVES];
static KEPT_BYTES: AtomicUsize = AtomicUsize::new(0);
static IS_IN_USE: AtomicBool = AtomicBool::new(false);
/// The arena is the parent's, so this process takes no blocks and frees none.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// A global allocator that puts blocks of 128 KiB or more where the other ranks of the host can read them. Large `Vec`s
/// then take the same direct path as buffers from `alloc`. Smaller blocks come from the system's allocator.
///
/// ```
/// # use allhands_transports as allhands;
/// #[global_allocator]
/// static ALLOCATOR: allhands::SharedAllocator = allhands::SharedAllocator;
/// # fn main() { assert_eq!(vec![1u8; 1 << 20].len(), 1 << 20); }
/// ```
///
/// Peers can read all large blocks, and write none. Core dumps leave them out. The child of a `fork` that does not
/// `exec` cannot change its parent's blocks, but sees the parent's later writes to pages that it has not written itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedAllocator;

fn open() -> Option<&'static Arena> {
    let open = || {
        let file = sealed_file(ARENA_LEN).ok()?;
        let mapping = Mapping::sparse(file.as_fd(), ARENA_LEN, true).ok()?;
        // SAFETY: the handler makes only a system call.
        (unsafe { libc::pthread_atfork(None, None, Some(part_from_parent)) } == 0).then_some(Arena { file, mapping })
    };
    (!IS_FORKED.load(Relaxed)).then(|| ARENA.get_or_init(open).as_ref())?
}

extern "C" fn part_from_parent() {
    let Some(Some(Arena { file, mapping })) = ARENA.get().filter(|_| !IS_FORKED.swap(true, Relaxed)) else { return };
    let (access, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE);
    // SAFETY: the same bytes come to the same addresses, and the child has only this thread. If the system will not
    // commit to that, writing must fault instead of reaching the parent.
    unsafe {
        if mm::mmap(mapping.base().cast(), ARENA_LEN, access, flags, file, 0).is_err() {
            let _or_else_unmapped = mm::mmap(mapping.base().cast(), ARENA_LEN, ProtFlags::READ, flags, file, 0);
        }
        let _best_effort = mm::madvise(mapping.base().cast(), ARENA_LEN, mm::Advice::LinuxDontDump);
    }
}

/// The arena's file, if the program uses the allocator.
pub(crate) fn arena_file() -> Option<BorrowedFd<'static>> {
    IS_IN_USE.load(Relaxed).then(open)?.map(|arena| arena.file.as_fd())
}

/// Where `address` is in the arena, if it is.
#[inline]
pub(crate) fn arena_offset(address: *const u8) -> Option<usize> {
    let offset = address.addr().wrapping_sub(ARENA.get()?.as_ref()?.mapping.base().addr());
    (offset < ARENA_LEN).then_some(offset)
}

/// The shelf for `size` bytes.
fn shelf(size: usize) -> usize {
    (size.max(SMALLEST).next_power_of_two() / SMALLEST).ilog2() as usize
}

/// Flips the first of `count` bits that is `wanted`, and returns its index.
fn claim(bits: &Bits, count: usize, wanted: bool) -> Option<usize> {
    bits.iter().take(count.div_ceil(64)).enumerate().find_map(|(index, word)| {
        let first = |word: u64| if wanted { word.trailing_zeros() } else { word.trailing_ones() } as usize;
        let flip = |word: u64| (first(word) < count.min(64)).then(|| word ^ 1 << first(word));
        word.try_update(Acquire, Relaxed, flip).ok().map(|word| 64 * index + first(word))
    })
}

/// A block for `layout`, and whether it is all zeros.
#[inline]
fn take(layout: Layout) -> Option<(*mut u8, bool)> {
    if !IS_IN_USE.load(Relaxed) {
        IS_IN_USE.store(true, Relaxed);
    }
    ((SMALLEST..=SHELF_LEN).contains(&layout.size()) && layout.align() <= PAGE).then_some(())?;
    let (arena, shelf) = (open()?, shelf(layout.size()));
    let len = SMALLEST << shelf;
    let kept = claim(&KEPT[shelf], SHELF_LEN / len, true).inspect(|_| _ = KEPT_BYTES.fetch_sub(len, Relaxed));
    let block = kept.or_else(|| claim(&TAKEN[shelf], SHELF_LEN / len, false))?;
    Some((arena.mapping.base().wrapping_add(shelf * SHELF_LEN + block * len), kept.is_none()))
}

// SAFETY: a block's bit gives it to one owner at a time, and blocks are disjoint, aligned to a page and large enough.
// Peers map the arena for reading only. Every other block is the system allocator's, from start to end.
unsafe impl GlobalAlloc for SharedAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        take(layout).map_or_else(|| unsafe { System.alloc(layout) }, |(block, _)| block)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same, and a block is ours to fill.
        unsafe {
            let Some((block, is_zero)) = take(layout) else { return System.alloc_zeroed(layout) };
            if !is_zero {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: what is not in the arena came from the system.
        let Some(offset) = arena_offset(pointer) else { return unsafe { System.dealloc(pointer, layout) } };
        let Some(arena) = open() else { return };
        let (shelf, len) = (offset / SHELF_LEN, SMALLEST << (offset / SHELF_LEN));
        let (word, bit) = (offset % SHELF_LEN / len / 64, 1 << (offset % SHELF_LEN / len % 64));
        if KEPT_BYTES.try_update(Relaxed, Relaxed, |kept| Some(kept + len).filter(|&kept| kept <= KEPT_LIMIT)).is_ok() {
            KEPT[shelf][word].fetch_or(bit, Release);
        // SAFETY: the block is ours until its bit is cleared. One that could not be emptied is not given out again.
        } else if unsafe { arena.mapping.release(offset..offset + len) } {
            TAKEN[shelf][word].fetch_and(!bit, Release);
        }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block and for the new layout, and a new block is apart from the old.
        unsafe {
            match arena_offset(pointer) {
                None if size < SMALLEST => return System.realloc(pointer, layout, size),
                Some(offset) if offset / SHELF_LEN == shelf(size) && size >= SMALLEST => return pointer,
                _ => {}
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(pointer, size.min(layout.size()));
                self.dealloc(pointer, layout);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A zeroed block, which leaks unless it is freed.
    fn zeroed(len: usize) -> &'static mut [u8] {
        // SAFETY: the block has this many initialised bytes.
        unsafe { std::slice::from_raw_parts_mut(SharedAllocator.alloc_zeroed(layout(len)), len) }
    }

    fn layout(len: usize) -> Layout {
        Layout::array::<u8>(len).unwrap()
    }

    fn free(block: &'static mut [u8]) {
        // SAFETY: it came from `zeroed`.
        unsafe { SharedAllocator.dealloc(block.as_mut_ptr(), layout(block.len())) }
    }

    #[test]
    fn blocks_are_apart_and_zeroed_again_when_reused() {
        // These are more than a shelf holds, and more than are kept when freed.
        for _ in 0..2 {
            let mut blocks: Vec<_> = (0..64 * WORDS + 3).map(|_| zeroed(4 * SMALLEST - 1)).collect();
            assert_eq!(blocks.iter().filter(|block| arena_offset(block.as_ptr()).is_none()).count(), 3);
            for block in &mut blocks {
                assert_eq!([0, block.len() - 1].map(|at| std::mem::replace(&mut block[at], 1)), [0, 0]);
            }
            blocks.into_iter().for_each(free);
        }
    }

    #[test]
    fn a_block_keeps_its_bytes_as_it_grows_and_shrinks() {
        let block = zeroed(100);
        block.fill(7);
        let (mut pointer, mut len) = (block.as_mut_ptr(), block.len());
        for size in [200, SMALLEST, SMALLEST + 1, 2 * SMALLEST, 9 * SMALLEST, SMALLEST, 100] {
            // SAFETY: the block has `len` bytes, of which the first 100 are initialised.
            unsafe {
                (pointer, len) = (SharedAllocator.realloc(pointer, layout(len), size), size);
                assert_eq!(pointer.cast::<[u8; 100]>().read(), [7; 100]);
            }
            assert_eq!(arena_offset(pointer).is_some(), size >= SMALLEST);
        }
    }

    #[test]
    fn a_forked_child_cannot_change_or_free_its_parent_s_blocks() {
        let (block, mut status) = (zeroed(2 * KEPT_LIMIT), -1);
        block[0] = 7;
        // SAFETY: the child makes only system calls, and then exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let seen = std::mem::replace(std::hint::black_box(&mut block[0]), 8);
                free(block);
                libc::_exit(i32::from(seen) - 7);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, *std::hint::black_box(&block[0])), (0, 7));
    }
}
