//! One rank's data to all.

use bytemuck::Pod;

use crate::agreement::Terms;
use crate::algorithms::Work;
use crate::buffer::{Lent, OnDevice};
use crate::turn::bytes_mut;
use crate::{BufferMut, Communicator, Operation, Result};

impl Communicator {
    /// Copies the root's `data` into every other rank's. All have the same length.
    #[track_caller]
    pub fn broadcast<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized), root: usize) -> Result<()> {
        let terms = Terms::same::<T>(data.elements()).with_root(root);
        let Lent { host: data, device } = data.output();
        self.collective_in(
            [OnDevice::default(), device],
            Operation::Broadcast,
            terms,
            Ok(Work::Broadcast { data, root }),
        )
    }

    /// Returns the root's `data`, whose length the others need not know. Their `data` is ignored.
    #[track_caller]
    pub fn broadcast_vec<T: Pod>(&self, data: &[T], root: usize) -> Result<Vec<T>> {
        self.broadcast_inferred(Terms::inferred::<T>(), Ok(data), root)
    }

    #[track_caller]
    pub(super) fn broadcast_inferred<T: Pod>(
        &self,
        terms: Terms<'_>,
        data: Result<&[T], String>,
        root: usize,
    ) -> Result<Vec<T>> {
        let mut turn = self.turn(Operation::Broadcast)?;
        let len = turn.gather(terms.with_root(root), data.clone().map(<[T]>::len))?[root];
        let mut copy = if self.rank() == root { data.unwrap_or_default().to_vec() } else { bytemuck::zeroed_vec(len) };
        turn.then(Operation::Broadcast, Work::Broadcast { data: bytes_mut(&mut copy), root })?;
        Ok(copy)
    }
}
