//! One mapping with a part for each rank, and who frees which part's pages.
//!
//! A rank frees its own part when it drops its buffer. A part is *abandoned* when its owner has died, or has left it
//! to peers after a window failed. Any rank then frees it, unless a window is open: the last to close one does.
//!
//! All accesses to the flags are sequentially consistent, so of two ranks that each set one and then read the other's,
//! at least one sees both:
//!
//! - A rank says that it is in a window and then looks for abandoned parts, while another abandons a part and then
//!   looks for windows. So no window lends a part that is being freed.
//! - A rank that pulls a peer's data looks afterwards whether the part was abandoned, and so may have been zeros.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use crate::os::{Mapping, PAGE};

/// The states of a part. It leaves the first once, for one of the others.
const HELD: u8 = 0;
const DROPPED: u8 = 1;
const ABANDONED: u8 = 2;

/// Keeps the flag that a rank writes for each window off the cache lines that others use.
const FLAG_STRIDE: usize = 128;

pub(super) struct Allocation {
    pub id: u64,
    /// The parts, and then a trailer: a window flag for each rank, and the state of each rank's part.
    pub mapping: Arc<Mapping>,
    /// By rank.
    parts: Vec<Option<Range<usize>>>,
}

impl Allocation {
    /// The length of the mapping for `parts`.
    pub fn len_for(parts: &[Option<Range<usize>>]) -> usize {
        let end = parts.iter().flatten().map(|part| part.end).max().unwrap_or(0);
        end.next_multiple_of(PAGE) + (parts.len() * (FLAG_STRIDE + 1)).next_multiple_of(PAGE)
    }

    pub fn new(id: u64, mapping: Arc<Mapping>, parts: Vec<Option<Range<usize>>>) -> Self {
        assert_eq!(mapping.len(), Self::len_for(&parts));
        Self { id, mapping, parts }
    }

    /// The `index`th of the entries, one for each rank and `stride` bytes apart, that end `before` the mapping does.
    fn trailer(&self, before: usize, stride: usize, index: usize) -> *mut u8 {
        assert!(index < self.parts.len());
        self.mapping.base().wrapping_add(self.mapping.len() - before - (self.parts.len() - index) * stride)
    }

    fn state(&self, local_rank: usize) -> &AtomicU8 {
        // SAFETY: the byte is in the trailer, which is outside all parts, and is used only as this atomic.
        unsafe { AtomicU8::from_ptr(self.trailer(0, 1, local_rank)) }
    }

    fn is_in_window(&self, local_rank: usize) -> &AtomicBool {
        // SAFETY: as for `state`. It starts as zero.
        unsafe { AtomicBool::from_ptr(self.trailer(self.parts.len(), FLAG_STRIDE, local_rank).cast()) }
    }

    pub fn part(&self, local_rank: usize) -> Option<Range<usize>> {
        self.parts.get(local_rank).cloned().flatten()
    }

    pub fn is_mapped_by(&self, local_ranks: &[usize]) -> bool {
        local_ranks.iter().all(|&local_rank| self.part(local_rank).is_some())
    }

    fn is(&self, local_rank: usize, state: u8) -> bool {
        self.part(local_rank).is_some() && self.state(local_rank).load(SeqCst) == state
    }

    /// The ranks that may still use their parts.
    pub fn holders(&self) -> impl Iterator<Item = usize> {
        (0..self.parts.len()).filter(|&local_rank| self.is(local_rank, HELD))
    }

    pub fn is_abandoned_by(&self, local_rank: usize) -> bool {
        self.is(local_rank, ABANDONED)
    }

    /// # Safety
    /// Nobody relies on the contents of the part.
    unsafe fn free(&self, local_rank: usize) {
        // SAFETY: the part is inside the mapping, and the caller gives up its contents.
        self.part(local_rank).into_iter().for_each(|part| unsafe { self.mapping.release(part) });
    }

    /// Frees the part of `local_rank`, who is the caller.
    ///
    /// # Safety
    /// It is in no window, and uses the part no more.
    pub unsafe fn drop_part(&self, local_rank: usize) {
        // SAFETY: no window lends the part, and a peer that reads it after its owner gave up discards what it read.
        unsafe { self.free(local_rank) };
        self.state(local_rank).store(DROPPED, SeqCst);
    }

    /// Leaves the part of `local_rank` to [`Self::free_abandoned`].
    ///
    /// # Safety
    /// That rank uses no part any more.
    pub unsafe fn abandon(&self, local_rank: usize) {
        let _unless_dropped = self.state(local_rank).compare_exchange(HELD, ABANDONED, SeqCst, SeqCst);
    }

    /// Frees the abandoned parts unless a window is open. It does so each time, since a late reader brings pages back.
    pub fn free_abandoned(&self) {
        for local_rank in (0..self.parts.len()).filter(|&local_rank| self.is_abandoned_by(local_rank)) {
            // The windows are looked at after each part's state, as the module's comment requires.
            if self.holders().any(|holder| self.is_in_window(holder).load(SeqCst)) {
                return;
            }
            // SAFETY: its owner has finished with it, no window lends it, and readers discard what they read.
            unsafe { self.free(local_rank) };
        }
    }

    /// Says whether `local_rank`, who is the caller, is in a window.
    pub fn set_in_window(&self, local_rank: usize, is_inside: bool) {
        self.is_in_window(local_rank).store(is_inside, SeqCst);
    }
}
