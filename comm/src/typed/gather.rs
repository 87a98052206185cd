//! Every rank's data, joined in rank order.

use bytemuck::Pod;

use super::unjoin;
use crate::algorithms::{Parts, Pattern};
use crate::base::apart;
use crate::call::Signature;
use crate::raw::{Collective, Layout, collective};
use crate::{Buffer, BufferMut, Communicator, Operation, Result};

impl Communicator {
    /// Joins all ranks' `send` in every rank's `recv`, which is `size` times as long.
    #[track_caller]
    pub fn all_gather<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        collective(self, Collective::AllGather(Layout::Even), Some(send.input()), recv.output())
    }

    /// [`all_gather`](Self::all_gather), with each rank's data already in its own part of `data`.
    #[track_caller]
    pub fn all_gather_in_place<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        collective(self, Collective::AllGather(Layout::Even), None, data.output())
    }

    /// Returns every rank's `value`.
    #[track_caller]
    pub fn all_gather_one<T: Pod>(&self, value: T) -> Result<Vec<T>> {
        self.begin_call(Operation::AllGather)?.gather(Signature::same::<T>(1), Ok(value))
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` sends `counts[r]` elements. They fill `recv` exactly.
    #[track_caller]
    pub fn all_gather_v<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        collective(self, Collective::AllGather(Layout::Counts(counts)), Some(send.input()), recv.output())
    }

    /// [`all_gather_v`](Self::all_gather_v), with each rank's data already in its own part of `data`.
    #[track_caller]
    pub fn all_gather_v_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        collective(self, Collective::AllGather(Layout::Counts(counts)), None, data.output())
    }

    /// Returns all ranks' `send`, joined. Their lengths may differ, and nobody has to know them.
    #[track_caller]
    pub fn all_gather_vec<T: Pod>(&self, send: &[T]) -> Result<Vec<T>> {
        Ok(self.gather_inferred(Signature::inferred::<T>(), Ok(send), None)?.0)
    }

    /// As [`all_gather_vec`](Self::all_gather_vec), with one `Vec` for each rank.
    #[track_caller]
    pub fn all_gather_vecs<T: Pod>(&self, send: &[T]) -> Result<Vec<Vec<T>>> {
        self.gather_inferred(Signature::inferred::<T>(), Ok(send), None)
            .map(|(joined, counts)| unjoin(&joined, &counts))
    }

    /// [`all_gather`](Self::all_gather) for the root alone. The other ranks' `recv` is ignored, and may be empty.
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Gather(Layout::Even, root), Some(send.input()), recv.output())
    }

    /// [`all_gather_v`](Self::all_gather_v) for the root alone. The other ranks' `recv` and `counts` are ignored.
    #[track_caller]
    pub fn gather_v<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Gather(Layout::Counts(counts), root), Some(send.input()), recv.output())
    }

    /// [`all_gather_vec`](Self::all_gather_vec) for the root alone. The other ranks get an empty `Vec`.
    #[track_caller]
    pub fn gather_vec<T: Pod>(&self, send: &[T], root: usize) -> Result<Vec<T>> {
        Ok(self.gather_inferred(Signature::inferred::<T>(), Ok(send), Some(root))?.0)
    }

    /// Returns the joined data and its counts, both empty on a rank that is not the root.
    #[track_caller]
    pub(super) fn gather_inferred<T: Pod>(
        &self,
        signature: Signature<'_>,
        send: Result<&[T], String>,
        root: Option<usize>,
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let operation = if root.is_some() { Operation::GatherV } else { Operation::AllGatherV };
        let mut guard = self.begin_call(operation)?;
        let mut counts = guard.gather(Signature { root, ..signature }, send.clone().map(<[T]>::len))?;
        if root.is_some_and(|root| root != self.rank()) {
            counts.clear();
        }
        let mut joined = bytemuck::zeroed_vec(counts.iter().sum());
        let buffers = apart(send.unwrap_or_default(), &mut joined);
        let work = Pattern::Gather { parts: Parts::Counts(&counts, size_of::<T>()), root }.on(buffers);
        guard.run_unchecked(operation, work)?;
        Ok((joined, counts))
    }
}
