//! One rank's data, dealt out in rank order.

use bytemuck::Pod;

use super::{counted, even, expect_len, join};
use crate::agreement::{PerRank, Terms};
use crate::algorithms::{Parts, Work};
use crate::buffer::lend;
use crate::turn::apart;
use crate::{Buffer, BufferMut, Communicator, Operation, Result};

impl Communicator {
    /// Gives rank `r` the `r`th part of the root's `send`, which is `size` times `recv`. The other ranks' `send` is
    /// ignored, and may be empty.
    #[track_caller]
    pub fn scatter<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let terms = Terms::same::<T>(recv.elements()).with_root(root);
        let parts = match self.rank() == root {
            true => even::<T>("send", send.elements(), recv.elements(), self.size()),
            false => Ok(Parts::Even(recv.elements() * size_of::<T>())),
        };
        let (buffers, place) = lend(send.input(), recv.output());
        self.collective_in(place, Operation::Scatter, terms, parts.map(|parts| Work::Scatter { buffers, parts, root }))
    }

    /// [`scatter`](Self::scatter) in which rank `r` gets `counts[r]` elements. Only the root's `counts` are used.
    #[track_caller]
    pub fn scatter_v<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        counts: &[usize],
        recv: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let (sends, parts) = match self.rank() == root {
            true => (
                PerRank::Each(counts),
                counted::<T>("send", send.elements(), counts, self.size())
                    .and_then(|parts| expect_len("recv", recv.elements(), counts[root], 1).map(|()| parts)),
            ),
            false => (PerRank::NONE, Ok(Parts::Counts(&[], 0))),
        };
        let terms = Terms::pairs::<T>(sends, PerRank::Only(root, recv.elements())).with_root(root);
        let (buffers, place) = lend(send.input(), recv.output());
        self.collective_in(place, Operation::ScatterV, terms, parts.map(|parts| Work::Scatter { buffers, parts, root }))
    }

    /// Returns this rank's one of the root's `parts`, which may differ in length. The others' `parts` are ignored.
    #[track_caller]
    pub fn scatter_vec<T: Pod>(&self, parts: &[impl AsRef<[T]>], root: usize) -> Result<Vec<T>> {
        let is_root = self.rank() == root;
        let (joined, counts) = join(if is_root { parts } else { &[] });
        let mut turn = self.turn(Operation::ScatterV)?;
        let mut count = [0];
        let valid = if is_root { expect_len("parts", parts.len(), self.size(), 1) } else { Ok(()) };
        let each = Parts::Even(size_of::<usize>());
        let work = valid.map(|()| Work::Scatter { buffers: apart(&counts, &mut count), parts: each, root });
        turn.run(Terms::inferred::<T>().with_root(root), work)?;
        let mut own = bytemuck::zeroed_vec(count[0]);
        let parts = Parts::Counts(&counts, size_of::<T>());
        turn.then(Operation::ScatterV, Work::Scatter { buffers: apart(&joined, &mut own), parts, root })?;
        Ok(own)
    }
}
