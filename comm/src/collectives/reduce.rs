//! Reductions across ranks.

use allhands_transports::Buffers;
use bytemuck::Pod;

use super::{counted, divided, even, expect_len};
use crate::agreement::{PerRank, Terms};
use crate::algorithms::{Parts, Work};
use crate::reduction::{Prepared, Reducer};
use crate::turn::{apart, in_place};
use crate::{Communicator, Operation, Reduction, Result};

/// Which work a reduction is, short of its buffers and its reducer.
#[derive(Clone, Copy)]
enum Form<'a> {
    To(Option<usize>),
    Scattered(Parts<'a>),
    Prefix { inclusive: bool },
}

impl<'a> Form<'a> {
    #[inline]
    fn work(self, buffers: Buffers<'a>, reducer: Reducer<'a>) -> Work<'a> {
        match self {
            Self::To(root) => Work::Reduce { buffers, reducer, root },
            Self::Scattered(parts) => Work::ReduceScatter { buffers, reducer, parts },
            Self::Prefix { inclusive } => Work::Scan { buffers, reducer, inclusive },
        }
    }
}

impl Communicator {
    #[inline(always)]
    #[track_caller]
    fn reduction<T: Pod>(
        &self,
        operation: Operation,
        terms: Terms<'_>,
        form: Result<Form<'_>, String>,
        buffers: Buffers<'_>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let prepared = Prepared::new(&op, self.size());
        let work = form.and_then(|form| Ok(form.work(buffers, prepared.reducer()?)));
        self.collective(operation, prepared.add_to(terms), work)
    }

    /// Combines all ranks' `send` element by element, and gives every rank the result. All buffers have one length.
    #[track_caller]
    pub fn all_reduce<T: Pod>(&self, send: &[T], recv: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let form = expect_len("recv", recv.len(), send.len(), 1).map(|()| Form::To(None));
        self.reduction(Operation::AllReduce, Terms::same::<T>(send.len()), form, apart(send, recv), op)
    }

    /// [`all_reduce`](Self::all_reduce), with the result replacing the input.
    #[track_caller]
    pub fn all_reduce_in_place<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        self.reduction(Operation::AllReduce, Terms::same::<T>(data.len()), Ok(Form::To(None)), in_place(data), op)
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
    pub fn reduce<T: Pod>(&self, send: &[T], recv: &mut [T], op: impl Reduction<T>, root: usize) -> Result<()> {
        let (recv, needed) = if self.rank() == root { (recv, send.len()) } else { (&mut [][..], 0) };
        let form = expect_len("recv", recv.len(), needed, 1).map(|()| Form::To(Some(root)));
        self.reduction(Operation::Reduce, Terms::same::<T>(send.len()).with_root(root), form, apart(send, recv), op)
    }

    /// [`reduce`](Self::reduce), with the result replacing the root's input. The others' stays as it is.
    #[track_caller]
    pub fn reduce_in_place<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>, root: usize) -> Result<()> {
        let terms = Terms::same::<T>(data.len()).with_root(root);
        self.reduction(Operation::Reduce, terms, Ok(Form::To(Some(root))), in_place(data), op)
    }

    /// Combines all ranks' `send`, and gives rank `r` the `r`th part of the result. `send` is `size` times `recv`.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(&self, send: &[T], recv: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let form = even::<T>("send", send.len(), recv.len(), self.size()).map(Form::Scattered);
        self.reduction(Operation::ReduceScatter, Terms::same::<T>(send.len()), form, apart(send, recv), op)
    }

    /// [`reduce_scatter`](Self::reduce_scatter), with this rank's result replacing its own part of `data`.
    #[track_caller]
    pub fn reduce_scatter_in_place<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let form = divided::<T>("data", data.len(), self.size()).map(Form::Scattered);
        self.reduction(Operation::ReduceScatter, Terms::same::<T>(data.len()), form, in_place(data), op)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in which rank `r` gets `counts[r]` elements.
    #[track_caller]
    pub fn reduce_scatter_v<T: Pod>(
        &self,
        send: &[T],
        counts: &[usize],
        recv: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let terms = Terms::pairs::<T>(PerRank::Each(counts), PerRank::All(recv.len()));
        let form = counted::<T>("send", send.len(), counts, self.size())
            .and_then(|parts| expect_len("recv", recv.len(), counts[self.rank()], 1).map(|()| Form::Scattered(parts)));
        self.reduction(Operation::ReduceScatterV, terms, form, apart(send, recv), op)
    }

    /// Gives rank `r` the reduction of the `send` of ranks 0 to `r`.
    #[track_caller]
    pub fn scan<T: Pod>(&self, send: &[T], recv: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let form = expect_len("recv", recv.len(), send.len(), 1).map(|()| Form::Prefix { inclusive: true });
        self.reduction(Operation::Scan, Terms::same::<T>(send.len()), form, apart(send, recv), op)
    }

    /// [`scan`](Self::scan), with the result replacing the input.
    #[track_caller]
    pub fn scan_in_place<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let form = Ok(Form::Prefix { inclusive: true });
        self.reduction(Operation::Scan, Terms::same::<T>(data.len()), form, in_place(data), op)
    }

    /// Gives rank `r` the reduction of the `send` of the ranks before it. Rank 0's `recv` stays as it is.
    #[track_caller]
    pub fn exclusive_scan<T: Pod>(&self, send: &[T], recv: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let form = expect_len("recv", recv.len(), send.len(), 1).map(|()| Form::Prefix { inclusive: false });
        self.reduction(Operation::ExclusiveScan, Terms::same::<T>(send.len()), form, apart(send, recv), op)
    }

    /// [`exclusive_scan`](Self::exclusive_scan), with the result replacing the input on all ranks but rank 0.
    #[track_caller]
    pub fn exclusive_scan_in_place<T: Pod>(&self, data: &mut [T], op: impl Reduction<T>) -> Result<()> {
        let form = Ok(Form::Prefix { inclusive: false });
        self.reduction(Operation::ExclusiveScan, Terms::same::<T>(data.len()), form, in_place(data), op)
    }
}
