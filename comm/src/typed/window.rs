//! Working directly on the other ranks' shared buffers.

use std::mem::DropGuard;
use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::Pod;

use crate::algorithms::Work;
use crate::call::CallGuard;
use crate::call::Signature;
use crate::{Communicator, Error, Operation, Result, Shared};

/// Some elements of one rank's [`Shared`] buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// The rank whose buffer it is.
    pub owner: usize,
    /// The indices in that buffer.
    pub range: Range<usize>,
}

/// The buffers of this host's ranks, during [`Communicator::window_raw`].
#[derive(Debug)]
pub struct RawWindow<T> {
    parts: Vec<Option<NonNull<[T]>>>,
}

// SAFETY: it only hands out raw pointers.
unsafe impl<T: Send> Send for RawWindow<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for RawWindow<T> {}

impl<T> RawWindow<T> {
    /// The whole buffer of `rank`, if that rank is on this host.
    ///
    /// The pointer is valid for reads and writes until the window closes. Keeping ranks from racing is up to the
    /// caller: any collective orders the accesses before it on all ranks against those after it.
    pub fn part(&self, rank: usize) -> Option<NonNull<[T]>> {
        *self.parts.get(rank)?
    }
}

impl Communicator {
    /// Lends this rank `regions` of the buffers that one [`alloc`](Self::alloc) gave the ranks of its host, its own
    /// included, for the duration of `body`. It is collective, on entry and on exit.
    ///
    /// All ranks fail if any two regions overlap, whoever asks for them. If a rank is lost or panics while the window
    /// is open, `shared` is left zeroed and private.
    ///
    /// ```
    /// use allhands::Region;
    ///
    /// allhands::spawn(2, |comm| {
    ///     let mut shared = comm.alloc::<usize>(4).unwrap();
    ///     let theirs = Region { owner: 1 - comm.rank(), range: 0..4 };
    ///     comm.window(&mut shared, &[theirs], |lent| lent[0].fill(comm.rank())).unwrap();
    ///     assert_eq!(shared[0], 1 - comm.rank());
    /// })?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[track_caller]
    pub fn window<T: Pod, R>(
        &self,
        shared: &mut Shared<T>,
        regions: &[Region],
        body: impl FnOnce(&mut [&mut [T]]) -> R,
    ) -> Result<R> {
        self.open_window(shared, Some(regions), |window| {
            let lend = |region: &Region| {
                let part = window.part(region.owner).expect("the regions were validated").cast::<T>();
                // SAFETY: the region is inside its buffer, no rank has another that overlaps it, and its owner has
                // given up the buffer until all have left the window.
                unsafe { NonNull::slice_from_raw_parts(part.add(region.range.start), region.range.len()).as_mut() }
            };
            body(&mut regions.iter().map(lend).collect::<Vec<_>>())
        })
    }

    /// As [`window`](Self::window), but `body` gets pointers to the whole buffers and keeps ranks apart itself.
    ///
    /// Entry and exit are barriers. `body` may call collectives.
    #[track_caller]
    pub fn window_raw<T: Pod, R>(&self, shared: &mut Shared<T>, body: impl FnOnce(&RawWindow<T>) -> R) -> Result<R> {
        self.open_window(shared, None, body)
    }

    #[track_caller]
    fn open_window<T: Pod, R>(
        &self,
        shared: &mut Shared<T>,
        regions: Option<&[Region]>,
        body: impl FnOnce(&RawWindow<T>) -> R,
    ) -> Result<R> {
        let window = self.parts_of(shared);
        let form = if regions.is_some() { "" } else { " (raw)" };
        let allocation = format!("{:016x}{form}", shared.buffer.id());
        let signature = Signature::same::<T>(0).with_value("the allocation", &allocation);
        let mut guard = self.begin_call(Operation::Window)?;
        let open = self.group().links.shared_memory().window(&mut shared.buffer);
        // The buffer is detached unless it is known that no peer can write it any more.
        let exposed = DropGuard::new(shared, Shared::detach);
        let entered = match regions {
            None => guard.run(signature, window.as_ref().map(|_| Work::nothing()).map_err(String::clone)),
            Some(regions) => guard.claim(signature, regions, window.as_ref().map_err(String::clone)),
        };
        let entered = entered.and_then(|()| open.check().map_err(|fault| guard.fail(fault)));
        drop(guard);
        let (Ok(()), Ok(window)) = (&entered, &window) else {
            let error = entered.expect_err("a rank with no window does not enter");
            if error.is_recoverable() {
                DropGuard::dismiss(exposed);
            }
            return Err(error);
        };
        let result = body(window);
        drop(open);
        // A rank that is still inside may meet this exit with a collective of its own, and must be waited for.
        let mut outcome = Ok(result);
        loop {
            match self.agree(Operation::WindowExit, signature, Ok(())) {
                Ok(()) => break,
                Err(error @ Error::Mismatch { .. }) => outcome = outcome.and(Err(error)),
                Err(error) => return Err(error),
            }
        }
        DropGuard::dismiss(exposed);
        outcome
    }

    fn parts_of<T>(&self, shared: &Shared<T>) -> Result<RawWindow<T>, String> {
        let (topology, local) = (&self.group().topology, self.group().links.shared_memory());
        if !local.shares(&shared.buffer) {
            return Err("the buffer is not shared with all ranks of this communicator".into());
        }
        let mut parts = vec![None; self.size()];
        for (position, &rank) in topology.neighbours(self.rank()).iter().enumerate() {
            let typed =
                |bytes: NonNull<[u8]>| NonNull::slice_from_raw_parts(bytes.cast(), bytes.len() / size_of::<T>().max(1));
            parts[rank] = local.part(&shared.buffer, position).map(typed);
        }
        Ok(RawWindow { parts })
    }
}

impl CallGuard<'_> {
    /// Enters a window if all ranks' regions are valid and none overlap.
    fn claim<T>(
        &mut self,
        signature: Signature<'_>,
        regions: &[Region],
        window: Result<&RawWindow<T>, String>,
    ) -> Result<()> {
        let validate = |window: &RawWindow<T>| {
            regions.iter().try_for_each(|Region { owner, range }| match window.part(*owner) {
                None => Err(format!("a region belongs to rank {owner}, which is not on this host")),
                Some(part) if range.start <= range.end && range.end <= part.len() => Ok(()),
                Some(part) => {
                    Err(format!("the region {range:?} is not within the {} elements of rank {owner}", part.len()))
                }
            })
        };
        let counts = self.gather(signature, window.and_then(validate).map(|()| regions.len()))?;
        let own: Vec<[usize; 4]> =
            regions.iter().map(|r| [r.owner, r.range.start, r.range.end, self.group.rank]).collect();
        let mut claims = self.all_gather_v(&own, &counts)?;
        claims.retain(|[_, start, end, _]| start < end);
        claims.sort_unstable();
        let Some(&[[owner, start, end, rank], [_, other_start, other_end, other]]) =
            claims.array_windows().find(|[a, b]| a[0] == b[0] && b[1] < a[2])
        else {
            return Ok(());
        };
        let detail = format!(
            "rank {rank} asks for {start}..{end} of rank {owner}'s buffer, and rank {other} for {other_start}..{other_end}"
        );
        Err(Error::InvalidArgument { call: self.call, rank: rank.min(other), detail })
    }
}
