//! A part from every rank to every rank.

use bytemuck::Pod;

use super::{counted, divided, expect_len, join, unjoin};
use crate::agreement::{PerRank, Terms};
use crate::algorithms::{Parts, Work};
use crate::buffer::{lend, lend_one};
use crate::turn::apart;
use crate::{Buffer, BufferMut, Communicator, Operation, Result};

impl Communicator {
    /// Sends the `r`th part of `send` to rank `r`, and puts what rank `r` sends in the `r`th part of `recv`. All
    /// buffers have one length, a multiple of `size`.
    #[track_caller]
    pub fn all_to_all<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        let parts = divided::<T>("send", send.elements(), self.size())
            .and_then(|parts| expect_len("recv", recv.elements(), send.elements(), 1).map(|()| parts));
        let (buffers, place) = lend(send.input(), recv.output());
        let work = parts.map(|parts| Work::AllToAll { buffers, sends: parts, receives: parts });
        self.collective_in(place, Operation::AllToAll, Terms::same::<T>(send.elements()), work)
    }

    /// [`all_to_all`](Self::all_to_all), with each part received replacing the part sent.
    #[track_caller]
    pub fn all_to_all_in_place<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        let terms = Terms::same::<T>(data.elements());
        let parts = divided::<T>("data", data.elements(), self.size());
        let (buffers, place) = lend_one(data.output());
        let work = parts.map(|parts| Work::AllToAll { buffers, sends: parts, receives: parts });
        self.collective_in(place, Operation::AllToAll, terms, work)
    }

    /// [`all_to_all`](Self::all_to_all) with a count for each part. The parts fill their buffers exactly.
    #[track_caller]
    pub fn all_to_all_v<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        send_counts: &[usize],
        recv: &mut (impl BufferMut<T> + ?Sized),
        recv_counts: &[usize],
    ) -> Result<()> {
        let terms = Terms::pairs::<T>(PerRank::Each(send_counts), PerRank::Each(recv_counts));
        let parts = counted::<T>("send", send.elements(), send_counts, self.size()).and_then(|sends| {
            let receives = counted::<T>("recv", recv.elements(), recv_counts, self.size())?;
            expect_len("this rank's own part of recv", recv_counts[self.rank()], send_counts[self.rank()], 1)?;
            Ok((sends, receives))
        });
        let (buffers, place) = lend(send.input(), recv.output());
        let work = parts.map(|(sends, receives)| Work::AllToAll { buffers, sends, receives });
        self.collective_in(place, Operation::AllToAllV, terms, work)
    }

    /// Sends `parts[r]` to rank `r`, and returns what each rank sent to this one. Nobody has to know the lengths.
    #[track_caller]
    pub fn all_to_all_vecs<T: Pod>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let (joined, send_counts) = join(parts);
        let mut turn = self.turn(Operation::AllToAllV)?;
        let mut recv_counts = vec![0; self.size()];
        let each = Parts::Even(size_of::<usize>());
        let work = expect_len("parts", parts.len(), self.size(), 1).map(|()| Work::AllToAll {
            buffers: apart(&send_counts, &mut recv_counts),
            sends: each,
            receives: each,
        });
        turn.run(Terms::inferred::<T>(), work)?;
        let mut received = bytemuck::zeroed_vec(recv_counts.iter().sum());
        let [sends, receives] = [&send_counts, &recv_counts].map(|counts| Parts::Counts(counts, size_of::<T>()));
        turn.then(Operation::AllToAllV, Work::AllToAll { buffers: apart(&joined, &mut received), sends, receives })?;
        Ok(unjoin(&received, &recv_counts))
    }
}
