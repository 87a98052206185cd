//! Buffers that the other ranks of a host can read where they lie.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use allhands_transports::local::Buffer;
use allhands_transports::{Link, available_memory, mix};
use bytemuck::Pod;

use crate::call::CallGuard;
use crate::call::Signature;
use crate::links::group_ranks;
use crate::{Communicator, Error, Operation, Result};

/// Asking the system how much memory it has costs more than taking this much.
const UNCHECKED_BYTES: u64 = 1 << 20;
/// The alignment of every buffer.
const ALIGNMENT: usize = 4096;

/// A rank's buffer from [`Communicator::alloc`]. It derefs to a slice.
///
/// Collectives and messages recognise slices of it, and peers on the host then read them in place. Dropping it frees
/// its memory and involves no other rank. If its rank dies, the others of the host free it.
///
/// The child of a `fork` gets no copy of the elements: it sees and changes its parent's. Dropping it there does nothing.
pub struct Shared<T> {
    pub(crate) buffer: Buffer,
    start: NonNull<T>,
    len: usize,
    element: PhantomData<T>,
}

// SAFETY: it owns its elements as a `Vec` does. Peers touch them only during calls that borrow them.
unsafe impl<T: Send> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// Takes fresh private memory, and leaves the old to peers that may still be writing it.
    pub(crate) fn detach(&mut self) {
        self.buffer.detach();
        self.start = self.buffer.bytes().cast();
    }
}

impl<T> Deref for Shared<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the buffer holds `len` aligned elements of plain data. Peers write it only in a window, or as the
        // output of a collective, and both borrow `self` mutably.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_ref() }
    }
}

impl<T> DerefMut for Shared<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and peers read it only during calls that borrow it.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_mut() }
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.deref().fmt(f)
    }
}

impl CallGuard<'_> {
    /// Fails on all ranks if the ranks of one host ask for more than it has.
    fn check_memory(&mut self, requests: impl Fn(usize) -> u64) -> Result<()> {
        let group = self.group;
        let pools = group_ranks((0..group.size()).map(|rank| (rank, group.placement(rank).memory_pool)));
        let total = |ranks: &[usize]| ranks.iter().map(|&rank| requests(rank)).fold(0, u64::saturating_add);
        let large: Vec<(usize, u64)> =
            pools.iter().map(|(_, ranks)| (ranks[0], total(ranks))).filter(|pool| pool.1 > UNCHECKED_BYTES).collect();
        if large.is_empty() {
            return Ok(());
        }
        let asks = large.iter().any(|&(first, _)| first == group.rank);
        let available = self.all_gather(if asks { available_memory().min(isize::MAX as u64 / 4) } else { 0 })?;
        large.into_iter().find(|&(first, requested)| requested > available[first]).map_or(
            Ok(()),
            |(first, requested)| {
                let host = group.placement(first).hostname.clone();
                Err(Error::OutOfMemory { call: self.call, host, requested, available: available[first] })
            },
        )
    }
}

impl Communicator {
    /// Gives each rank a zeroed buffer of its own `len` that the other ranks of its host map too. It is collective.
    ///
    /// The buffer is aligned to 4096 bytes and backed at once, by huge pages where they can be had. If a host's ranks
    /// together ask for more than [`available_memory`], all ranks get [`Error::OutOfMemory`].
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Shared<T>> {
        let (group, local) = (self.group(), self.group().links.shared_memory());
        let mut guard = self.begin_call(Operation::Alloc)?;
        // What dead ranks have left must not count against the request.
        local.reclaim();
        let request = match align_of::<T>() <= ALIGNMENT {
            true => Ok([len.saturating_mul(size_of::<T>()) as u64, local.reserve_id()]),
            false => Err(format!("the element type needs an alignment above {ALIGNMENT}")),
        };
        let requests = guard.gather(Signature::same::<T>(0), request)?;
        guard.check_memory(|rank| requests[rank][0])?;
        let neighbours = group.topology.neighbours(group.rank);
        let lens: Vec<usize> = neighbours.iter().map(|&rank| requests[rank][0] as usize).collect();
        let (id, key) = (mix(mix(group.id) ^ guard.call.sequence), requests[neighbours[0]][1]);
        let threads = if lens[local.rank()] as u64 > UNCHECKED_BYTES { self.cores() } else { 1 };
        let buffer = local.allocate(id, key, &lens, threads, &guard.watchdog()).map_err(|fault| guard.fail(fault))?;
        // No rank may send from its buffer before all have mapped it.
        guard.barrier()?;
        Ok(Shared { start: buffer.bytes().cast(), buffer, len, element: PhantomData })
    }
}
