//! A part from every rank to every rank.

use bytemuck::Pod;

use super::{join, unjoin};
use crate::algorithms::{Parts, Pattern};
use crate::base::{apart, expect_len};
use crate::call::Signature;
use crate::raw::{Collective, Layout, collective};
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
        collective(self, Collective::AllToAll(Layout::Even, Layout::Even), Some(send.input()), recv.output())
    }

    /// [`all_to_all`](Self::all_to_all), with each part received replacing the part sent.
    #[track_caller]
    pub fn all_to_all_in_place<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        collective(self, Collective::AllToAll(Layout::Even, Layout::Even), None, data.output())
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
        let call = Collective::AllToAll(Layout::Counts(send_counts), Layout::Counts(recv_counts));
        collective(self, call, Some(send.input()), recv.output())
    }

    /// Sends `parts[r]` to rank `r`, and returns what each rank sent to this one. Nobody has to know the lengths.
    #[track_caller]
    pub fn all_to_all_vecs<T: Pod>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let (joined, send_counts) = join(parts);
        let mut guard = self.begin_call(Operation::AllToAllV)?;
        let mut recv_counts = vec![0; self.size()];
        let each = Parts::Even(size_of::<usize>());
        let work = expect_len("parts", parts.len(), self.size(), 1)
            .map(|()| Pattern::AllToAll { sends: each, receives: each }.on(apart(&send_counts, &mut recv_counts)));
        guard.run(Signature::inferred::<T>(), work)?;
        let mut received = bytemuck::zeroed_vec(recv_counts.iter().sum());
        let [sends, receives] = [&send_counts, &recv_counts].map(|counts| Parts::Counts(counts, size_of::<T>()));
        let work = Pattern::AllToAll { sends, receives }.on(apart(&joined, &mut received));
        guard.run_unchecked(Operation::AllToAllV, work)?;
        Ok(unjoin(&received, &recv_counts))
    }
}
