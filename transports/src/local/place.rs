//! Reading a peer's data where it lies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Endpoint, Reach};
use crate::copy::copy;
use crate::os::Mapping;
use crate::{Fault, Route};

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

impl Endpoint {
    /// Chooses how to offer the buffer `data`, of which `len` bytes would have to be staged.
    #[inline]
    pub(super) fn place(&self, data: *const [u8], len: usize, route: Route) -> Place {
        if len >= route.in_place_from
            && let Some((allocation, offset)) = self.site.heap.locate(data, &self.members)
        {
            return Place::Shared { allocation, offset };
        }
        let pull = route.pull && len > 0 && !matches!(self.site.host.reach(), Reach::None(_));
        if pull { Place::Private(data.expose_provenance()) } else { Place::Staged }
    }

    /// Finds the byte `start` of the data that a peer offers at `place`. It lasts as long as `kept`.
    pub(super) fn find(&self, place: Place, start: usize, kept: &mut Vec<Arc<Mapping>>) -> Result<Remote, Fault> {
        Ok(match (place, self.site.host.reach()) {
            (Place::Shared { allocation, offset }, _) => {
                // It can only be missing if its owner gave up and dropped it.
                let lost = || self.alarm().err().unwrap_or(Fault::System("a shared buffer is no longer mapped".into()));
                let mapping = self.site.heap.mapping(allocation).ok_or_else(lost)?;
                Remote::Mapped(kept.push_mut(mapping).base().wrapping_add(offset + start))
            }
            (Place::Private(address), Reach::SameProcess) => {
                Remote::Mapped(std::ptr::with_exposed_provenance(address + start))
            }
            (Place::Private(address), _) => Remote::Foreign(address + start),
            (Place::Staged, _) => unreachable!("staged data is in the segment"),
        })
    }

    /// Runs `read`, which reads peers' memory, and fails unless all owners kept it for us throughout.
    pub(super) fn reading(&self, read: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        let alarm = &self.segment.commons().alarm;
        // A process cannot harm its readers, and must not wait for one that may be dead.
        let permit = match self.site.host.reach() {
            Reach::SameProcess => match self.segment.seat(self.rank).readers.enter(alarm) {
                None => return self.alarm(),
                permit => permit,
            },
            _ => None,
        };
        read()?;
        drop(permit);
        if alarm.held() { Ok(()) } else { self.alarm() }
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
        match (remote, self.site.host.reach()) {
            (Remote::Mapped(data), _) => {
                // SAFETY: the caller vouches for both sides, and a peer's source is never our target.
                unsafe { copy(data.add(offset), target.cast(), target.len(), route.bypass_cache) };
                Ok(())
            }
            (Remote::Foreign(address), Reach::Kernel(kernel)) => {
                // SAFETY: the caller vouches for the target.
                let pulled = unsafe { kernel.pull(self.members[from], address + offset, target, route.split) };
                pulled.map_err(|error| self.explain(from, &error))
            }
            (Remote::Foreign(_), _) => unreachable!("all ranks agree on whether they can pull"),
        }
    }

    /// A dying process loses its memory before its sockets close, so give the real cause a moment to show.
    #[cold]
    fn explain(&self, from: usize, error: &std::io::Error) -> Fault {
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(700) {
            if let Err(cause) = self.check([from].into_iter(), true) {
                return cause;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Fault::system("reading a peer's memory with process_vm_readv (ALLHANDS_TRANSPORT=shm avoids it)", error)
    }
}
