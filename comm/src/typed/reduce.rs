//! Reductions across ranks.

use bytemuck::Pod;

use crate::raw::{self, Collective, Layout, collective};
use crate::{Buffer, BufferMut, Communicator, Reduction, Result};

impl Communicator {
    /// Combines all ranks' `send` element by element, and gives every rank the result. All buffers have one length.
    #[track_caller]
    pub fn all_reduce<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(self, Collective::AllReduce(op.reducer()), Some(send.input()), recv.output())
    }

    /// [`all_reduce`](Self::all_reduce), with the result replacing the input.
    #[track_caller]
    pub fn all_reduce_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(self, Collective::AllReduce(op.reducer()), None, data.output())
    }

    /// [`all_reduce`](Self::all_reduce) of one value.
    #[track_caller]
    pub fn all_reduce_one<T: Pod>(&self, mut value: T, op: impl Reduction<T>) -> Result<T> {
        self.all_reduce_in_place(std::slice::from_mut(&mut value), op).map(|()| value)
    }

    /// [`all_reduce`](Self::all_reduce) into a new `Vec`.
    #[track_caller]
    pub fn all_reduce_vec<T: Pod>(&self, send: &[T], op: impl Reduction<T>) -> Result<Vec<T>> {
        let mut recv = bytemuck::zeroed_vec(send.len());
        self.all_reduce(send, &mut recv, op).map(|()| recv)
    }

    /// [`all_reduce`](Self::all_reduce) for the root alone. The other ranks' `recv` is ignored, and may be empty.
    #[track_caller]
    pub fn reduce<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Reduce(op.reducer(), root), Some(send.input()), recv.output())
    }

    /// [`reduce`](Self::reduce), with the result replacing the root's input. The others' stays as it is.
    #[track_caller]
    pub fn reduce_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Reduce(op.reducer(), root), None, data.output())
    }

    /// Combines all ranks' `send`, and gives rank `r` the `r`th part of the result. `send` is `size` times `recv`.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(self, Collective::ReduceScatter(op.reducer(), Layout::Even), Some(send.input()), recv.output())
    }

    /// [`reduce_scatter`](Self::reduce_scatter), with this rank's result replacing its own part of `data`.
    #[track_caller]
    pub fn reduce_scatter_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(self, Collective::ReduceScatter(op.reducer(), Layout::Even), None, data.output())
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in which rank `r` gets `counts[r]` elements.
    #[track_caller]
    pub fn reduce_scatter_v<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        counts: &[usize],
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(
            self,
            Collective::ReduceScatter(op.reducer(), Layout::Counts(counts)),
            Some(send.input()),
            recv.output(),
        )
    }

    /// Gives rank `r` the reduction of the `send` of ranks 0 to `r`.
    #[track_caller]
    pub fn scan<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(self, Collective::Scan(op.reducer()), Some(send.input()), recv.output())
    }

    /// [`scan`](Self::scan), with the result replacing the input.
    #[track_caller]
    pub fn scan_in_place<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized), op: impl Reduction<T>) -> Result<()> {
        collective(self, Collective::Scan(op.reducer()), None, data.output())
    }

    /// Gives rank `r` the reduction of the `send` of the ranks before it. Rank 0's `recv` stays as it is.
    #[track_caller]
    pub fn exclusive_scan<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(self, Collective::ExclusiveScan(op.reducer()), Some(send.input()), recv.output())
    }

    /// [`exclusive_scan`](Self::exclusive_scan), with the result replacing the input on all ranks but rank 0.
    #[track_caller]
    pub fn exclusive_scan_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        collective(self, Collective::ExclusiveScan(op.reducer()), None, data.output())
    }
}

/// Combines two buffers on this rank: `accumulator[i] = accumulator[i] ∘ operand[i]`. Both are in host memory, or
/// both on one GPU.
///
/// ```
/// let mut highest = [1, 5];
/// allhands::reduce_local(&[3, 2], &mut highest, allhands::Op::Max)?;
/// assert_eq!(highest, [3, 5]);
/// # Ok::<(), allhands::Error>(())
/// ```
#[track_caller]
pub fn reduce_local<T: Pod>(
    operand: &(impl Buffer<T> + ?Sized),
    accumulator: &mut (impl BufferMut<T> + ?Sized),
    op: impl Reduction<T>,
) -> Result<()> {
    raw::reduce_local(operand.input(), accumulator.output(), op.reducer())
}
