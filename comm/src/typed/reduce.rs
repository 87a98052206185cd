//! Reductions across ranks.

use allhands_transports::Buffers;
use bytemuck::Pod;

use super::{counted, divided, even, expect_len};
use crate::agreement::{PerRank, Terms};
use crate::algorithms::{Parts, Work};
use crate::buffer::{Lent, Place, lend, lend_one};
use crate::reduction::{Prepared, Reducer};
use crate::{Buffer, BufferMut, Communicator, Operation, Reduction, Result};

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
        (buffers, place): (Buffers<'_>, Place<'_>),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let prepared = Prepared::new(&op, self.size());
        let work = form.and_then(|form| Ok(form.work(buffers, prepared.reducer()?)));
        self.collective_in(place, operation, prepared.add_to(terms), work)
    }

    /// Combines all ranks' `send` element by element, and gives every rank the result. All buffers have one length.
    #[track_caller]
    pub fn all_reduce<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let form = expect_len("recv", recv.elements(), send.elements(), 1).map(|()| Form::To(None));
        self.reduction(
            Operation::AllReduce,
            Terms::same::<T>(send.elements()),
            form,
            lend(send.input(), recv.output()),
            op,
        )
    }

    /// [`all_reduce`](Self::all_reduce), with the result replacing the input.
    #[track_caller]
    pub fn all_reduce_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.reduction(
            Operation::AllReduce,
            Terms::same::<T>(data.elements()),
            Ok(Form::To(None)),
            lend_one(data.output()),
            op,
        )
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
        let terms = Terms::same::<T>(send.elements()).with_root(root);
        let (fits, recv) = match self.rank() == root {
            true => (expect_len("recv", recv.elements(), send.elements(), 1), recv.output()),
            false => (Ok(()), Lent::default()),
        };
        self.reduction(Operation::Reduce, terms, fits.map(|()| Form::To(Some(root))), lend(send.input(), recv), op)
    }

    /// [`reduce`](Self::reduce), with the result replacing the root's input. The others' stays as it is.
    #[track_caller]
    pub fn reduce_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        let terms = Terms::same::<T>(data.elements()).with_root(root);
        self.reduction(Operation::Reduce, terms, Ok(Form::To(Some(root))), lend_one(data.output()), op)
    }

    /// Combines all ranks' `send`, and gives rank `r` the `r`th part of the result. `send` is `size` times `recv`.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let form = even::<T>("send", send.elements(), recv.elements(), self.size()).map(Form::Scattered);
        self.reduction(
            Operation::ReduceScatter,
            Terms::same::<T>(send.elements()),
            form,
            lend(send.input(), recv.output()),
            op,
        )
    }

    /// [`reduce_scatter`](Self::reduce_scatter), with this rank's result replacing its own part of `data`.
    #[track_caller]
    pub fn reduce_scatter_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let form = divided::<T>("data", data.elements(), self.size()).map(Form::Scattered);
        self.reduction(Operation::ReduceScatter, Terms::same::<T>(data.elements()), form, lend_one(data.output()), op)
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
        let terms = Terms::pairs::<T>(PerRank::Each(counts), PerRank::All(recv.elements()));
        let form = counted::<T>("send", send.elements(), counts, self.size()).and_then(|parts| {
            expect_len("recv", recv.elements(), counts[self.rank()], 1).map(|()| Form::Scattered(parts))
        });
        self.reduction(Operation::ReduceScatterV, terms, form, lend(send.input(), recv.output()), op)
    }

    /// Gives rank `r` the reduction of the `send` of ranks 0 to `r`.
    #[track_caller]
    pub fn scan<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let form = expect_len("recv", recv.elements(), send.elements(), 1).map(|()| Form::Prefix { inclusive: true });
        self.reduction(Operation::Scan, Terms::same::<T>(send.elements()), form, lend(send.input(), recv.output()), op)
    }

    /// [`scan`](Self::scan), with the result replacing the input.
    #[track_caller]
    pub fn scan_in_place<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized), op: impl Reduction<T>) -> Result<()> {
        let form = Ok(Form::Prefix { inclusive: true });
        self.reduction(Operation::Scan, Terms::same::<T>(data.elements()), form, lend_one(data.output()), op)
    }

    /// Gives rank `r` the reduction of the `send` of the ranks before it. Rank 0's `recv` stays as it is.
    #[track_caller]
    pub fn exclusive_scan<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let form = expect_len("recv", recv.elements(), send.elements(), 1).map(|()| Form::Prefix { inclusive: false });
        self.reduction(
            Operation::ExclusiveScan,
            Terms::same::<T>(send.elements()),
            form,
            lend(send.input(), recv.output()),
            op,
        )
    }

    /// [`exclusive_scan`](Self::exclusive_scan), with the result replacing the input on all ranks but rank 0.
    #[track_caller]
    pub fn exclusive_scan_in_place<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let form = Ok(Form::Prefix { inclusive: false });
        self.reduction(Operation::ExclusiveScan, Terms::same::<T>(data.elements()), form, lend_one(data.output()), op)
    }
}
