//! Reading a peer's data where it lies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Endpoint;
use super::allocation::Allocation;
use crate::copy::copy;
use crate::{Departure, Fault, Route};

/// The bytes from which two cores at one copy beat one that stages while the other reads.
const PUSH_FROM: usize = 512 << 10;

/// Where a rank tells peers to find its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// It copies the data into the segment.
    Staged,
    /// At an address of its own process.
    Private(usize),
    /// At an offset in a shared allocation.
    Shared { allocation: u64, offset: usize },
}

impl Place {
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

/// Data that is not staged, as this rank can get at it.
#[derive(Clone, Copy)]
pub(super) enum Remote {
    /// In this address space.
    Mapped(*const u8),
    /// At an address of another process.
    Foreign(usize),
}

/// An allocation that stays mapped while a member's data in it is used.
pub(super) struct Kept {
    allocation: Arc<Allocation>,
    member: usize,
}

impl Endpoint {
    /// Chooses how to offer the buffer `data`, of which `len` bytes would have to be staged.
    #[inline]
    pub(super) fn place(&self, data: *const [u8], len: usize, route: Route) -> Place {
        if (len >= route.in_place_from || (route.pushed > 0 && len >= PUSH_FROM))
            && let Some(place) = self.shared(data)
        {
            return place;
        }
        let pull = route.pull && len > 0 && self.site.host.pull_obstacle().is_none();
        if pull { Place::Private(data.expose_provenance()) } else { Place::Staged }
    }

    /// Where `data` is, if it is in a buffer that all ranks of the group map.
    pub(super) fn shared(&self, data: *const [u8]) -> Option<Place> {
        self.site.heap.locate(data, &self.members).map(|(allocation, offset)| Place::Shared { allocation, offset })
    }

    /// Finds the byte `start` of the data that `rank` has at `place`. It lasts as long as `kept`.
    pub(super) fn find(&self, rank: usize, place: Place, start: usize, kept: &mut Vec<Kept>) -> Result<Remote, Fault> {
        Ok(match place {
            Place::Shared { allocation, offset } => {
                // It can only be missing if its owner died, or gave up and dropped it.
                let Some(allocation) = self.site.heap.find(allocation) else {
                    self.check([rank], true)?;
                    return Err(Fault::System("a shared buffer is no longer mapped".into()));
                };
                let kept = kept.push_mut(Kept { allocation, member: self.members[rank] });
                Remote::Mapped(kept.allocation.mapping.base().wrapping_add(offset + start))
            }
            Place::Private(address) if self.site.host.is_threads() => {
                Remote::Mapped(std::ptr::with_exposed_provenance(address + start))
            }
            Place::Private(address) => Remote::Foreign(address + start),
            Place::Staged => unreachable!("staged data is in the segment"),
        })
    }

    /// Runs `read`, which reads peers' memory, and fails unless all owners kept it for us throughout.
    pub(super) fn reading(&self, read: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        // A process cannot harm its readers, and so need not wait for one that may be stopped.
        if self.site.host.is_threads() { self.visiting(read) } else { read() }?;
        if self.segment.commons().alarm.held() { Ok(()) } else { self.alarm() }
    }

    /// Follows [`Self::reading`], and fails if what was read may have been freed because its owner died. Any group can
    /// have found that out, so this one's alarm does not tell.
    pub(super) fn check_kept(&self, kept: &[Kept]) -> Result<(), Fault> {
        let lost = kept.iter().find(|kept| kept.allocation.is_abandoned_by(kept.member));
        lost.map_or(Ok(()), |kept| self.alarm().and_then(|()| Err(self.site.host.gone(kept.member, Departure::Died))))
    }

    /// Runs `visit` unless the group has failed. No rank returns from a failure until it is over.
    pub(super) fn visiting(&self, visit: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        let _staying = self.site.host.stay();
        let permit = self.segment.seat(self.rank).visitors.enter(&self.segment.commons().alarm);
        if permit.is_some() { visit() } else { self.alarm() }
    }

    /// Fills `target` from `offset` bytes into `from`'s data.
    ///
    /// # Safety
    /// `target` is valid for writes, the data is that long, and the call is within [`Self::reading`].
    #[inline]
    pub(super) unsafe fn fetch(
        &self,
        from: usize,
        remote: Remote,
        offset: usize,
        target: *mut [u8],
        route: Route,
    ) -> Result<(), Fault> {
        match remote {
            Remote::Mapped(data) => {
                // SAFETY: the caller vouches for both sides, and a peer's source is never our target.
                unsafe { copy(data.add(offset), target.cast(), target.len(), route.bypass_cache) };
                Ok(())
            }
            Remote::Foreign(address) => {
                // SAFETY: the caller vouches for the target.
                let pulled = unsafe { self.site.host.pull(self.members[from], address + offset, target, route.split) };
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
