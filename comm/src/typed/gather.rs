//! Every rank's data, joined in rank order.

use bytemuck::Pod;

use super::{counted, divided, even, expect_len, unjoin};
use crate::agreement::{PerRank, Terms};
use crate::algorithms::{Parts, Work};
use crate::buffer::{lend, lend_one};
use crate::turn::apart;
use crate::{Buffer, BufferMut, Communicator, Operation, Result};

impl Communicator {
    /// Joins all ranks' `send` in every rank's `recv`, which is `size` times as long.
    #[track_caller]
    pub fn all_gather<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        let parts = even::<T>("recv", recv.elements(), send.elements(), self.size());
        let (buffers, place) = lend(send.input(), recv.output());
        let work = parts.map(|parts| Work::Gather { buffers, parts, root: None });
        self.collective_in(place, Operation::AllGather, Terms::same::<T>(send.elements()), work)
    }

    /// [`all_gather`](Self::all_gather), with each rank's data already in its own part of `data`.
    #[track_caller]
    pub fn all_gather_in_place<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        let terms = Terms::same::<T>(data.elements() / self.size());
        let parts = divided::<T>("data", data.elements(), self.size());
        let (buffers, place) = lend_one(data.output());
        let work = parts.map(|parts| Work::Gather { buffers, parts, root: None });
        self.collective_in(place, Operation::AllGather, terms, work)
    }

    /// Returns every rank's `value`.
    #[track_caller]
    pub fn all_gather_one<T: Pod>(&self, value: T) -> Result<Vec<T>> {
        self.turn(Operation::AllGather)?.gather(Terms::same::<T>(1), Ok(value))
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` sends `counts[r]` elements. They fill `recv` exactly.
    #[track_caller]
    pub fn all_gather_v<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        let terms = Terms::pairs::<T>(PerRank::All(send.elements()), PerRank::Each(counts));
        let parts = counted::<T>("recv", recv.elements(), counts, self.size())
            .and_then(|parts| expect_len("send", send.elements(), counts[self.rank()], 1).map(|()| parts));
        let (buffers, place) = lend(send.input(), recv.output());
        let work = parts.map(|parts| Work::Gather { buffers, parts, root: None });
        self.collective_in(place, Operation::AllGatherV, terms, work)
    }

    /// [`all_gather_v`](Self::all_gather_v), with each rank's data already in its own part of `data`.
    #[track_caller]
    pub fn all_gather_v_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        let own = counts.get(self.rank()).copied().unwrap_or_default();
        let parts = counted::<T>("data", data.elements(), counts, self.size());
        let (buffers, place) = lend_one(data.output());
        let work = parts.map(|parts| Work::Gather { buffers, parts, root: None });
        self.collective_in(
            place,
            Operation::AllGatherV,
            Terms::pairs::<T>(PerRank::All(own), PerRank::Each(counts)),
            work,
        )
    }

    /// Returns all ranks' `send`, joined. Their lengths may differ, and nobody has to know them.
    #[track_caller]
    pub fn all_gather_vec<T: Pod>(&self, send: &[T]) -> Result<Vec<T>> {
        Ok(self.gather_inferred(Terms::inferred::<T>(), Ok(send), None)?.0)
    }

    /// As [`all_gather_vec`](Self::all_gather_vec), with one `Vec` for each rank.
    #[track_caller]
    pub fn all_gather_vecs<T: Pod>(&self, send: &[T]) -> Result<Vec<Vec<T>>> {
        self.gather_inferred(Terms::inferred::<T>(), Ok(send), None).map(|(joined, counts)| unjoin(&joined, &counts))
    }

    /// [`all_gather`](Self::all_gather) for the root alone. The other ranks' `recv` is ignored, and may be empty.
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let parts = match self.rank() == root {
            true => even::<T>("recv", recv.elements(), send.elements(), self.size()),
            false => Ok(Parts::Even(send.elements() * size_of::<T>())),
        };
        let (buffers, place) = lend(send.input(), recv.output());
        let work = parts.map(|parts| Work::Gather { buffers, parts, root: Some(root) });
        self.collective_in(place, Operation::Gather, Terms::same::<T>(send.elements()).with_root(root), work)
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
        let (expects, parts) = match self.rank() == root {
            true => (
                PerRank::Each(counts),
                counted::<T>("recv", recv.elements(), counts, self.size())
                    .and_then(|parts| expect_len("send", send.elements(), counts[root], 1).map(|()| parts)),
            ),
            false => (PerRank::NONE, Ok(Parts::Counts(&[], 0))),
        };
        let terms = Terms::pairs::<T>(PerRank::Only(root, send.elements()), expects).with_root(root);
        let (buffers, place) = lend(send.input(), recv.output());
        let work = parts.map(|parts| Work::Gather { buffers, parts, root: Some(root) });
        self.collective_in(place, Operation::GatherV, terms, work)
    }

    /// [`all_gather_vec`](Self::all_gather_vec) for the root alone. The other ranks get an empty `Vec`.
    #[track_caller]
    pub fn gather_vec<T: Pod>(&self, send: &[T], root: usize) -> Result<Vec<T>> {
        Ok(self.gather_inferred(Terms::inferred::<T>(), Ok(send), Some(root))?.0)
    }

    /// Returns the joined data and its counts, both empty on a rank that is not the root.
    #[track_caller]
    pub(super) fn gather_inferred<T: Pod>(
        &self,
        terms: Terms<'_>,
        send: Result<&[T], String>,
        root: Option<usize>,
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let operation = if root.is_some() { Operation::GatherV } else { Operation::AllGatherV };
        let mut turn = self.turn(operation)?;
        let mut counts = turn.gather(Terms { root, ..terms }, send.clone().map(<[T]>::len))?;
        if root.is_some_and(|root| root != self.rank()) {
            counts.clear();
        }
        let mut joined = bytemuck::zeroed_vec(counts.iter().sum());
        let buffers = apart(send.unwrap_or_default(), &mut joined);
        turn.then(operation, Work::Gather { buffers, parts: Parts::Counts(&counts, size_of::<T>()), root })?;
        Ok((joined, counts))
    }
}
