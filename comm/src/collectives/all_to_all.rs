//! A part from every rank to every rank.

use bytemuck::Pod;

use super::{counted, divided, expect_len, join, unjoin};
use crate::agreement::{PerRank, Terms};
use crate::algorithms::{Parts, Work};
use crate::turn::{apart, in_place};
use crate::{Communicator, Operation, Result};

impl Communicator {
    /// Sends the `r`th part of `send` to rank `r`, and puts what rank `r` sends in the `r`th part of `recv`. All
    /// buffers have one length, a multiple of `size`.
    #[track_caller]
    pub fn all_to_all<T: Pod>(&self, send: &[T], recv: &mut [T]) -> Result<()> {
        let work = divided::<T>("send", send.len(), self.size()).and_then(|parts| {
            expect_len("recv", recv.len(), send.len(), 1)?;
            Ok(Work::AllToAll { buffers: apart(send, recv), sends: parts, receives: parts })
        });
        self.collective(Operation::AllToAll, Terms::same::<T>(send.len()), work)
    }

    /// [`all_to_all`](Self::all_to_all), with each part received replacing the part sent.
    #[track_caller]
    pub fn all_to_all_in_place<T: Pod>(&self, data: &mut [T]) -> Result<()> {
        let terms = Terms::same::<T>(data.len());
        let parts = divided::<T>("data", data.len(), self.size());
        let work = parts.map(|parts| Work::AllToAll { buffers: in_place(data), sends: parts, receives: parts });
        self.collective(Operation::AllToAll, terms, work)
    }

    /// [`all_to_all`](Self::all_to_all) with a count for each part. The parts fill their buffers exactly.
    #[track_caller]
    pub fn all_to_all_v<T: Pod>(
        &self,
        send: &[T],
        send_counts: &[usize],
        recv: &mut [T],
        recv_counts: &[usize],
    ) -> Result<()> {
        let terms = Terms::pairs::<T>(PerRank::Each(send_counts), PerRank::Each(recv_counts));
        let work = counted::<T>("send", send.len(), send_counts, self.size()).and_then(|sends| {
            let receives = counted::<T>("recv", recv.len(), recv_counts, self.size())?;
            expect_len("this rank's own part of recv", recv_counts[self.rank()], send_counts[self.rank()], 1)?;
            Ok(Work::AllToAll { buffers: apart(send, recv), sends, receives })
        });
        self.collective(Operation::AllToAllV, terms, work)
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
