//! Buffers that all ranks of a host map.
//!
//! An [`Allocation`] is one mapping with a part for each rank. A rank that drops its buffer frees its part's pages at
//! once, but keeps the mapping while others hold theirs, since they may still send from them.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::allocation::Allocation;
use super::{Group, Session, share_memory};
use crate::os::{HUGE_PAGE, Mapping, PAGE};
use crate::{Departure, Fault, Link, Watch, lock};

impl Session {
    /// The allocation that holds `data`, and the offset in it, if all `local_ranks` map it.
    pub fn locate(&self, data: *const [u8], local_ranks: &[usize]) -> Option<(u64, usize)> {
        lock(&self.heap).iter().find_map(|allocation| {
            let offset = data.addr().checked_sub(allocation.mapping.base().addr())?;
            let inside = offset + data.len() <= allocation.mapping.len();
            (inside && allocation.is_mapped_by(local_ranks)).then_some((allocation.id, offset))
        })
    }

    pub fn allocation(&self, id: u64) -> Option<Arc<Allocation>> {
        lock(&self.heap).iter().find(|allocation| allocation.id == id).cloned()
    }

    fn sweep(&self) {
        lock(&self.heap).retain(|allocation| allocation.holders().next().is_some());
    }

    /// Frees the parts of the ranks that have died. It costs a system call for each rank that holds any.
    pub(super) fn reclaim(&self) {
        // Freeing is slow, and other threads need the list meanwhile.
        let (allocations, mut deaths) = (lock(&self.heap).clone(), HashMap::new());
        for allocation in allocations {
            for local_rank in allocation.holders() {
                if *deaths.entry(local_rank).or_insert_with(|| self.backend.has_died(local_rank)) {
                    // SAFETY: its process is gone.
                    unsafe { allocation.abandon(local_rank) };
                }
            }
            allocation.free_abandoned();
        }
        self.sweep();
    }
}

/// One rank's part of an allocation: zeroed at first, and aligned to a page.
pub struct Buffer {
    session: Arc<Session>,
    allocation: Arc<Allocation>,
    local_rank: usize,
    range: Range<usize>,
    /// Private memory that replaces the part once it has been left to peers that may still use it.
    detached: Option<Mapping>,
}

/// A time in which ranks use each other's parts, like an access epoch of MPI. No dead rank's part is freed during it.
pub struct Window {
    session: Arc<Session>,
    allocation: Arc<Allocation>,
    local_rank: usize,
    /// A rank of the group whose part had been abandoned before the window opened, and may be zeros.
    lost: Option<usize>,
}

impl Window {
    /// Fails unless the parts of all ranks of the group are intact. Ask once they have all entered the window: one may
    /// have entered and died before this rank came.
    pub fn check(&self) -> Result<(), Fault> {
        self.lost.map_or(Ok(()), |local_rank| Err(self.session.backend.gone(local_rank, Departure::Died)))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if !self.session.is_inherited() {
            self.allocation.set_in_window(self.local_rank, false);
            self.allocation.free_abandoned();
        }
    }
}

impl Group {
    /// Frees the buffers of the ranks of this host that have died, and unmaps the allocations that nobody holds.
    pub fn reclaim(&self) {
        self.end.session.reclaim();
    }

    /// Opens a window on the parts that this group's ranks have in the allocation of `buffer`.
    pub fn window(&self, buffer: &mut Buffer) -> Window {
        let Buffer { session, allocation, local_rank, .. } = buffer;
        allocation.set_in_window(*local_rank, true);
        let lost = self.end.local_ranks.iter().copied().find(|&local_rank| allocation.is_abandoned_by(local_rank));
        Window { session: session.clone(), allocation: allocation.clone(), local_rank: *local_rank, lost }
    }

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
        let (end, session) = (&self.end, &self.end.session);
        let mut parts = vec![None; end.local_ranks.iter().max().map_or(0, |last| last + 1)];
        let mut total: usize = 0;
        for (&local_rank, &len) in end.local_ranks.iter().zip(lens) {
            let start = total.next_multiple_of(if len >= HUGE_PAGE { HUGE_PAGE } else { PAGE });
            let fits = start.checked_add(len).filter(|&end| end < isize::MAX as usize / 2);
            total = fits.ok_or_else(|| Fault::System("the request exceeds the address space".into()))?;
            parts[local_rank] = Some(start..total);
        }
        let check = |waited| end.check(0..self.size(), true).and_then(|()| watch.check(waited));
        let mapping =
            share_memory(&*session.backend, (end.rank, &end.local_ranks), key, Allocation::len_for(&parts), check)?;
        let local_rank = end.local_ranks[end.rank];
        let range = parts[local_rank].clone().unwrap_or_default();
        populate(&mapping, range.clone(), threads);
        let allocation = Arc::new(Allocation::new(id, mapping, parts));
        lock(&session.heap).push(allocation.clone());
        Ok(Buffer { session: session.clone(), allocation, local_rank, range, detached: None })
    }

    /// Whether `data` lies in a buffer that all ranks of this group map.
    pub fn maps(&self, data: &[u8]) -> bool {
        self.end.shared(data).is_some()
    }

    /// Whether `buffer` belongs to this rank and is shared with all ranks of this group.
    pub fn shares(&self, buffer: &Buffer) -> bool {
        Arc::ptr_eq(&buffer.session, &self.end.session)
            && buffer.detached.is_none()
            && buffer.allocation.is_mapped_by(&self.end.local_ranks)
    }

    /// The part that `rank` has in the allocation of `buffer`, which this group [shares](Self::shares).
    pub fn part(&self, buffer: &Buffer, rank: usize) -> Option<NonNull<[u8]>> {
        let part = buffer.allocation.part(*self.end.local_ranks.get(rank)?)?;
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
        self.detached = Some(Mapping::private(self.range.len()).unwrap_or_else(|error| {
            crate::report(format_args!("aborting: {}", Fault::refused("replacing a shared buffer", error)));
            std::process::abort()
        }));
        if !self.session.is_inherited() {
            // SAFETY: this rank has left the window, and its bytes are elsewhere now.
            unsafe { self.allocation.abandon(self.local_rank) };
            self.session.reclaim();
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // A forked child's pages are its parent's.
        if self.session.is_inherited() {
            return;
        }
        if self.detached.is_none() {
            // SAFETY: a window that does not end on all ranks detaches the buffer.
            unsafe { self.allocation.drop_part(self.local_rank) };
        }
        self.session.sweep();
    }
}
