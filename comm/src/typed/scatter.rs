//! One rank's data, dealt out in rank order.

use bytemuck::Pod;

use super::join;
use crate::algorithms::{Parts, Pattern};
use crate::base::{apart, expect_len};
use crate::call::Signature;
use crate::raw::{Collective, Layout, collective};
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
        collective(self, Collective::Scatter(Layout::Even, root), Some(send.input()), recv.output())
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
        collective(self, Collective::Scatter(Layout::Counts(counts), root), Some(send.input()), recv.output())
    }

    /// Returns this rank's one of the root's `parts`, which may differ in length. The others' `parts` are ignored.
    #[track_caller]
    pub fn scatter_vec<T: Pod>(&self, parts: &[impl AsRef<[T]>], root: usize) -> Result<Vec<T>> {
        let is_root = self.rank() == root;
        let (joined, counts) = join(if is_root { parts } else { &[] });
        let mut guard = self.begin_call(Operation::ScatterV)?;
        let mut count = [0];
        let valid = if is_root { expect_len("parts", parts.len(), self.size(), 1) } else { Ok(()) };
        let each = Parts::Even(size_of::<usize>());
        let work = valid.map(|()| Pattern::Scatter { parts: each, root }.on(apart(&counts, &mut count)));
        guard.run(Signature::inferred::<T>().with_root(root), work)?;
        let mut own = bytemuck::zeroed_vec(count[0]);
        let parts = Parts::Counts(&counts, size_of::<T>());
        guard.run_unchecked(Operation::ScatterV, Pattern::Scatter { parts, root }.on(apart(&joined, &mut own)))?;
        Ok(own)
    }
}
