//! Buffers that all ranks of a host map.
//!
//! An allocation is one mapping with a part for each rank. A rank that drops its buffer frees its part's pages at
//! once, but keeps the mapping until all have dropped theirs, since they may still send from them.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::{Group, Site, hand_round};
use crate::os::{HUGE_PAGE, Mapping, PAGE};
use crate::{Fault, Transport, Watch, lock};

struct Allocation {
    id: u64,
    mapping: Arc<Mapping>,
    /// By member.
    parts: Vec<Option<Range<usize>>>,
}

impl Allocation {
    /// How many ranks have dropped their buffers. It is kept in the last bytes of the mapping.
    fn dropped(&self) -> &AtomicUsize {
        // SAFETY: `allocate` leaves these aligned bytes out of all parts, and they are only used as this atomic.
        unsafe { AtomicUsize::from_ptr(self.mapping.base().add(self.mapping.len() - size_of::<usize>()).cast()) }
    }

    fn part(&self, member: usize) -> Option<Range<usize>> {
        self.parts.get(member).cloned().flatten()
    }

    fn is_mapped_by(&self, members: &[usize]) -> bool {
        members.iter().all(|&member| self.part(member).is_some())
    }
}

/// The allocations that one rank maps.
#[derive(Default)]
pub(super) struct Heap(Mutex<Vec<Arc<Allocation>>>);

impl Heap {
    /// The allocation that holds `data`, and the offset in it, if all `members` map it.
    pub fn locate(&self, data: *const [u8], members: &[usize]) -> Option<(u64, usize)> {
        lock(&self.0).iter().find_map(|allocation| {
            let offset = data.addr().checked_sub(allocation.mapping.base().addr())?;
            let inside = offset + data.len() <= allocation.mapping.len();
            (inside && allocation.is_mapped_by(members)).then_some((allocation.id, offset))
        })
    }

    pub fn mapping(&self, id: u64) -> Option<Arc<Mapping>> {
        lock(&self.0).iter().find(|allocation| allocation.id == id).map(|allocation| allocation.mapping.clone())
    }

    fn sweep(&self) {
        let in_use = |a: &Arc<Allocation>| a.dropped().load(Ordering::Relaxed) < a.parts.iter().flatten().count();
        lock(&self.0).retain(in_use);
    }
}

/// One rank's part of an allocation: zeroed at first, and aligned to a page.
pub struct Buffer {
    site: Arc<Site>,
    allocation: Arc<Allocation>,
    range: Range<usize>,
    /// What stands in for the part once it has been given up to peers that may still use it.
    detached: Option<Mapping>,
}

impl Group {
    /// Makes an allocation in which rank `r` has `lens[r]` bytes, and backs this rank's part using `threads`.
    ///
    /// All ranks call with the same `lens`, the same new `id`, and the `key` that rank 0 reserved.
    pub fn allocate(
        &self,
        id: u64,
        key: u64,
        lens: &[usize],
        threads: usize,
        watch: &dyn Watch,
    ) -> Result<Buffer, Fault> {
        let (end, site) = (&self.end, &self.end.site);
        site.heap.sweep();
        let mut parts = vec![None; end.members.iter().max().map_or(0, |last| last + 1)];
        let mut total: usize = 0;
        for (&member, &len) in end.members.iter().zip(lens) {
            let start = total.next_multiple_of(if len >= HUGE_PAGE { HUGE_PAGE } else { PAGE });
            let fits = start.checked_add(len).filter(|&end| end < isize::MAX as usize / 2);
            total = fits.ok_or_else(|| Fault::System("the request exceeds the address space".into()))?;
            parts[member] = Some(start..total);
        }
        let check = |waited| end.check(0..self.size(), true).and_then(|()| watch.check(waited));
        let mapping =
            hand_round(&*site.host, (end.rank, &end.members), key, total.next_multiple_of(PAGE) + PAGE, check)?;
        let range = parts[end.members[end.rank]].clone().unwrap_or_default();
        populate(&mapping, range.clone(), threads);
        let allocation = Arc::new(Allocation { id, mapping, parts });
        lock(&site.heap.0).push(allocation.clone());
        Ok(Buffer { site: site.clone(), allocation, range, detached: None })
    }

    /// Whether `data` lies in a buffer that all ranks of this group map.
    pub fn maps(&self, data: &[u8]) -> bool {
        self.end.shared(data).is_some()
    }

    /// Whether `buffer` belongs to this rank and is shared with all ranks of this group.
    pub fn shares(&self, buffer: &Buffer) -> bool {
        Arc::ptr_eq(&buffer.site, &self.end.site)
            && buffer.detached.is_none()
            && buffer.allocation.is_mapped_by(&self.end.members)
    }

    /// The part that `rank` has in the allocation of `buffer`, which this group [shares](Self::shares).
    pub fn part(&self, buffer: &Buffer, rank: usize) -> Option<NonNull<[u8]>> {
        let part = buffer.allocation.part(*self.end.members.get(rank)?)?;
        Some(bytes_at(&buffer.allocation.mapping, part))
    }
}

/// Takes the pages now, so that a lack of memory shows in the check before the next allocation.
fn populate(mapping: &Mapping, range: Range<usize>, threads: usize) {
    let share = range.len().div_ceil(threads.max(1)).next_multiple_of(8 * HUGE_PAGE).max(1);
    // SAFETY: the shares are disjoint parts of this rank's fresh part.
    let fill = |start: usize| unsafe { mapping.populate(start..range.end.min(start + share)) };
    std::thread::scope(|scope| {
        for start in range.clone().step_by(share).skip(1) {
            if std::thread::Builder::new().spawn_scoped(scope, move || fill(start)).is_err() {
                fill(start);
            }
        }
        fill(range.start);
    });
}

fn bytes_at(mapping: &Mapping, range: Range<usize>) -> NonNull<[u8]> {
    let start = NonNull::new(mapping.base().wrapping_add(range.start)).expect("mappings are not at null");
    NonNull::slice_from_raw_parts(start, range.len())
}

impl Buffer {
    /// The allocation's id.
    pub fn id(&self) -> u64 {
        self.allocation.id
    }

    /// This rank's bytes, which stay where they are until the buffer is dropped or detached.
    pub fn bytes(&self) -> NonNull<[u8]> {
        match &self.detached {
            Some(private) => bytes_at(private, 0..self.range.len()),
            None => bytes_at(&self.allocation.mapping, self.range.clone()),
        }
    }

    /// Leaves the part to peers that may still be writing it, and takes private zeroed memory instead.
    pub fn detach(&mut self) {
        // Going on with memory that a peer can write would be unsound, and this only reserves addresses.
        self.detached = Some(Mapping::private(self.range.len()).unwrap_or_else(|_| std::process::abort()));
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.detached.is_none() {
            // SAFETY: no window is open on the part, and a peer that reads it after we gave up discards what it read.
            unsafe { self.allocation.mapping.release(self.range.clone()) };
        }
        self.allocation.dropped().fetch_add(1, Ordering::Relaxed);
        self.site.heap.sweep();
    }
}
