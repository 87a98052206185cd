//! Every rank's data, joined in rank order.

use bytemuck::Pod;

use super::{counted, divided, even, expect_len, unjoin};
use crate::agreement::{PerRank, Terms};
use crate::algorithms::{Parts, Work};
use crate::turn::{apart, in_place};
use crate::{Communicator, Operation, Result};

impl Communicator {
    /// Joins all ranks' `send` in every rank's `recv`, which is `size` times as long.
    #[track_caller]
    pub fn all_gather<T: Pod>(&self, send: &[T], recv: &mut [T]) -> Result<()> {
        let parts = even::<T>("recv", recv.len(), send.len(), self.size());
        let work = parts.map(|parts| Work::Gather { buffers: apart(send, recv), parts, root: None });
        self.collective(Operation::AllGather, Terms::same::<T>(send.len()), work)
    }

    /// [`all_gather`](Self::all_gather), with each rank's data already in its own part of `data`.
    #[track_caller]
    pub fn all_gather_in_place<T: Pod>(&self, data: &mut [T]) -> Result<()> {
        let terms = Terms::same::<T>(data.len() / self.size());
        let parts = divided::<T>("data", data.len(), self.size());
        let work = parts.map(|parts| Work::Gather { buffers: in_place(data), parts, root: None });
        self.collective(Operation::AllGather, terms, work)
    }

    /// Returns every rank's `value`.
    #[track_caller]
    pub fn all_gather_one<T: Pod>(&self, value: T) -> Result<Vec<T>> {
        self.turn(Operation::AllGather)?.gather(Terms::same::<T>(1), Ok(value))
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` sends `counts[r]` elements. They fill `recv` exactly.
    #[track_caller]
    pub fn all_gather_v<T: Pod>(&self, send: &[T], recv: &mut [T], counts: &[usize]) -> Result<()> {
        let terms = Terms::pairs::<T>(PerRank::All(send.len()), PerRank::Each(counts));
        let work = counted::<T>("recv", recv.len(), counts, self.size()).and_then(|parts| {
            expect_len("send", send.len(), counts[self.rank()], 1)?;
            Ok(Work::Gather { buffers: apart(send, recv), parts, root: None })
        });
        self.collective(Operation::AllGatherV, terms, work)
    }

    /// [`all_gather_v`](Self::all_gather_v), with each rank's data already in its own part of `data`.
    #[track_caller]
    pub fn all_gather_v_in_place<T: Pod>(&self, data: &mut [T], counts: &[usize]) -> Result<()> {
        let own = counts.get(self.rank()).copied().unwrap_or_default();
        let parts = counted::<T>("data", data.len(), counts, self.size());
        let work = parts.map(|parts| Work::Gather { buffers: in_place(data), parts, root: None });
        self.collective(Operation::AllGatherV, Terms::pairs::<T>(PerRank::All(own), PerRank::Each(counts)), work)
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
    pub fn gather<T: Pod>(&self, send: &[T], recv: &mut [T], root: usize) -> Result<()> {
        let parts = match self.rank() == root {
            true => even::<T>("recv", recv.len(), send.len(), self.size()),
            false => Ok(Parts::Even(size_of_val(send))),
        };
        let work = parts.map(|parts| Work::Gather { buffers: apart(send, recv), parts, root: Some(root) });
        self.collective(Operation::Gather, Terms::same::<T>(send.len()).with_root(root), work)
    }

    /// [`all_gather_v`](Self::all_gather_v) for the root alone. The other ranks' `recv` and `counts` are ignored.
    #[track_caller]
    pub fn gather_v<T: Pod>(&self, send: &[T], recv: &mut [T], counts: &[usize], root: usize) -> Result<()> {
        let (expects, parts) = match self.rank() == root {
            true => (
                PerRank::Each(counts),
                counted::<T>("recv", recv.len(), counts, self.size())
                    .and_then(|parts| expect_len("send", send.len(), counts[root], 1).map(|()| parts)),
            ),
            false => (PerRank::NONE, Ok(Parts::Counts(&[], 0))),
        };
        let terms = Terms::pairs::<T>(PerRank::Only(root, send.len()), expects).with_root(root);
        let work = parts.map(|parts| Work::Gather { buffers: apart(send, recv), parts, root: Some(root) });
        self.collective(Operation::GatherV, terms, work)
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
