//! One rank's data to all.

use allhands_transports::Buffers;
use bytemuck::Pod;

use crate::algorithms::Pattern;
use crate::base::bytes_mut;
use crate::call::Signature;
use crate::raw::{Collective, collective};
use crate::{BufferMut, Communicator, Operation, Result};

impl Communicator {
    /// Copies the root's `data` into every other rank's. All have the same length.
    #[track_caller]
    pub fn broadcast<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized), root: usize) -> Result<()> {
        collective(self, Collective::Broadcast(root), None, data.output())
    }

    /// Returns the root's `data`, whose length the others need not know. Their `data` is ignored.
    #[track_caller]
    pub fn broadcast_vec<T: Pod>(&self, data: &[T], root: usize) -> Result<Vec<T>> {
        self.broadcast_inferred(Signature::inferred::<T>(), Ok(data), root)
    }

    #[track_caller]
    pub(super) fn broadcast_inferred<T: Pod>(
        &self,
        signature: Signature<'_>,
        data: Result<&[T], String>,
        root: usize,
    ) -> Result<Vec<T>> {
        let mut guard = self.begin_call(Operation::Broadcast)?;
        let len = guard.gather(signature.with_root(root), data.clone().map(<[T]>::len))?[root];
        let mut copy = if self.rank() == root { data.unwrap_or_default().to_vec() } else { bytemuck::zeroed_vec(len) };
        let work = Pattern::Broadcast { root }.on(Buffers::InPlace(bytes_mut(&mut copy)));
        guard.run_unchecked(Operation::Broadcast, work)?;
        Ok(copy)
    }
}
