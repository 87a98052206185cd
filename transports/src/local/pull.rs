//! Pulling: reading a peer's data straight from its buffer, through a mapping or by cross-memory attach.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Endpoint;
use super::allocation::Allocation;
use crate::copy::copy;
use crate::{Departure, Fault, Route};

/// The length from which a copy that sender and receiver share is faster than staging, if the route allows pushes.
const PUSH_FROM: usize = 512 << 10;

/// Where a rank tells peers to find its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Location {
    /// It copies the data into the segment.
    Staged,
    /// At an address of its own process.
    Private(usize),
    /// At an offset in a shared allocation.
    Shared { allocation: u64, offset: usize },
}

impl Location {
    pub fn encode(self) -> [u64; 3] {
        match self {
            Self::Staged => [0, 0, 0],
            Self::Private(address) => [1, 0, address as u64],
            Self::Shared { allocation, offset } => [2, allocation, offset as u64],
        }
    }

    pub fn decode([kind, allocation, offset]: [u64; 3]) -> Self {
        match kind {
            0 => Self::Staged,
            1 => Self::Private(offset as usize),
            _ => Self::Shared { allocation, offset: offset as usize },
        }
    }
}

/// A peer's data that is to be pulled, as this rank can reach it.
#[derive(Clone, Copy)]
pub(super) enum PeerData {
    /// In this process's address space.
    Mapped(*const u8),
    /// At an address of another process.
    OtherProcess(usize),
}

/// The allocations that must stay mapped while peers' data in them is used, each with the local rank of that peer.
pub(super) type Held = Vec<(Arc<Allocation>, usize)>;

impl Endpoint {
    /// Chooses how to offer the buffer `data`, of which `len` bytes would have to be staged.
    #[inline]
    pub(super) fn location(&self, data: *const [u8], len: usize, route: Route) -> Location {
        if (len >= route.pull_shared_from || (route.push_one_in > 0 && len >= PUSH_FROM))
            && let Some(location) = self.shared(data)
        {
            return location;
        }
        let pull = route.pull_private && len > 0 && self.session.backend.pull_obstacle().is_none();
        if pull { Location::Private(data.expose_provenance()) } else { Location::Staged }
    }

    /// Where `data` is, if it is in a buffer that all ranks of the group map.
    pub(super) fn shared(&self, data: *const [u8]) -> Option<Location> {
        let (allocation, offset) = self.session.locate(data, &self.local_ranks)?;
        Some(Location::Shared { allocation, offset })
    }

    /// Finds byte `start` of the data that `rank` has `at` a location. It lasts as long as `held`.
    pub(super) fn find(&self, rank: usize, at: Location, start: usize, held: &mut Held) -> Result<PeerData, Fault> {
        Ok(match at {
            Location::Shared { allocation, offset } => {
                // It can only be missing if its owner died, or gave up and dropped it.
                let Some(allocation) = self.session.allocation(allocation) else {
                    self.check([rank], true)?;
                    return Err(Fault::System("a shared buffer is no longer mapped".into()));
                };
                let (allocation, _) = held.push_mut((allocation, self.local_ranks[rank]));
                PeerData::Mapped(allocation.mapping.base().wrapping_add(offset + start))
            }
            Location::Private(address) if self.session.backend.is_threads() => {
                PeerData::Mapped(std::ptr::with_exposed_provenance(address + start))
            }
            Location::Private(address) => PeerData::OtherProcess(address + start),
            Location::Staged => unreachable!("staged data is in the segment"),
        })
    }

    /// Runs `read`, which reads peers' memory, and fails unless all owners kept it for us throughout.
    pub(super) fn read_peers(&self, read: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        // A process that frees its buffer cannot crash a reader, and so need not wait for one that may be stopped.
        if self.session.backend.is_threads() { self.with_peer_access(read) } else { read() }?;
        if self.segment.group_state().failure.is_clear() { Ok(()) } else { self.check_failure() }
    }

    /// Follows [`Self::read_peers`], and fails if what was read may have been freed because its owner died. Any group
    /// can have found that out, so this one's failure flag does not tell.
    pub(super) fn check_held(&self, held: &Held) -> Result<(), Fault> {
        let lost = held.iter().find(|(allocation, owner)| allocation.is_abandoned_by(*owner));
        let Some(&(_, owner)) = lost else { return Ok(()) };
        self.check_failure().and_then(|()| Err(self.session.backend.gone(owner, Departure::Died)))
    }

    /// Runs `access`, which uses peers' memory, unless the group has failed. A rank that fails waits for it to end.
    pub(super) fn with_peer_access(&self, access: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        let _exit_guard = self.session.backend.guard_exit();
        let permit = self.segment.rank_state(self.rank).accesses.enter(&self.segment.group_state().failure);
        if permit.is_some() { access() } else { self.check_failure() }
    }

    /// Fills `target` from `offset` bytes into `from`'s data.
    ///
    /// # Safety
    /// `target` is valid for writes, the data is that long, and the call is within [`Self::read_peers`].
    #[inline]
    pub(super) unsafe fn fetch(
        &self,
        from: usize,
        remote: PeerData,
        offset: usize,
        target: *mut [u8],
        route: Route,
    ) -> Result<(), Fault> {
        match remote {
            PeerData::Mapped(data) => {
                // SAFETY: the caller vouches for both sides, and a peer's source is never our target.
                unsafe { copy(data.add(offset), target.cast(), target.len(), route.bypass_cache) };
                Ok(())
            }
            PeerData::OtherProcess(address) => {
                let (backend, owner) = (&self.session.backend, self.local_ranks[from]);
                // SAFETY: the caller vouches for the target.
                let pulled = unsafe { backend.pull(owner, address + offset, target, route.max_transfer) };
                pulled.map_err(|error| self.explain(from, &error))
            }
        }
    }

    /// A dying process loses its memory before its sockets close, so give the real cause a moment to show.
    #[cold]
    fn explain(&self, from: usize, error: &std::io::Error) -> Fault {
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(700) {
            if let Err(cause) = self.check([from], true) {
                return cause;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Fault::system("reading a peer's memory with process_vm_readv (ALLHANDS_TRANSPORT=shm avoids it)", error)
    }
}
