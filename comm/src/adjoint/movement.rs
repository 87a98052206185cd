//! Adjoints of the calls that move data. Each makes the call that moves data the opposite way, and sums the gradients
//! of all copies of an element.

use super::{Scalar, add, add_wide, agree_on_adjoint, clear};
use crate::base::expect_len;
use crate::call::Signature;
use crate::grid::{ArrayMut, Grid, Halo, Reshard};
use crate::reduction::scalar::widened;
use crate::{Communicator, Op, Operation, Result};

/// Checks that all ranks are in the adjoint of `operation`, and returns zeros to receive the term for `d_send` in.
#[track_caller]
fn begin<T: Scalar>(comm: &Communicator, operation: Operation, d_send: &[T]) -> Result<Vec<T>> {
    agree_on_adjoint(comm, operation, Signature::same::<T>(0), Ok(())).map(|()| bytemuck::zeroed_vec(d_send.len()))
}

/// Adds the `returned` term to the gradient of what the call read, and zeroes that of what it overwrote. A buffer that the
/// call ignored on this rank is `None`.
fn finish<T: Scalar>(returned: &[T], d_send: Option<&mut [T]>, d_recv: Option<&mut [T]>) -> Result<()> {
    d_send.into_iter().for_each(|d_send| add(d_send, returned));
    d_recv.into_iter().for_each(clear);
    Ok(())
}

/// The adjoint of [`Communicator::broadcast`]: the root gets the sum of all gradients, and the others zero.
#[track_caller]
pub fn broadcast<T: Scalar>(comm: &Communicator, d_data: &mut [T], root: usize) -> Result<()> {
    agree_on_adjoint(comm, Operation::Broadcast, Signature::same::<T>(d_data.len()).with_root(root), Ok(()))?;
    comm.reduce_in_place(d_data, Op::Sum, root)?;
    finish(&[], None, (comm.rank() != root).then_some(d_data))
}

/// The adjoint of [`Communicator::all_gather`].
#[track_caller]
pub fn all_gather<T: Scalar>(comm: &Communicator, d_send: &mut [T], d_recv: &mut [T]) -> Result<()> {
    let valid = expect_len("d_recv", d_recv.len(), d_send.len(), comm.size());
    agree_on_adjoint(comm, Operation::AllGather, Signature::same::<T>(d_send.len()), valid)?;
    let mut returned = bytemuck::zeroed_vec(d_send.len());
    comm.reduce_scatter(&*widened(d_recv), &mut returned, Op::Sum)?;
    add_wide(d_send, &returned);
    finish(&[], None, Some(d_recv))
}

/// The adjoint of [`Communicator::all_gather_in_place`].
#[track_caller]
pub fn all_gather_in_place<T: Scalar>(comm: &Communicator, d_data: &mut [T]) -> Result<()> {
    let each = d_data.len() / comm.size();
    agree_on_adjoint(comm, Operation::AllGather, Signature::same::<T>(each), Ok(()))?;
    comm.reduce_scatter_in_place(d_data, Op::Sum)?;
    let (before, rest) = d_data.split_at_mut(each * comm.rank());
    [before, &mut rest[each..]].into_iter().for_each(clear);
    Ok(())
}

/// The adjoint of [`Communicator::all_gather_v`].
#[track_caller]
pub fn all_gather_v<T: Scalar>(
    comm: &Communicator,
    d_send: &mut [T],
    d_recv: &mut [T],
    counts: &[usize],
) -> Result<()> {
    begin::<T>(comm, Operation::AllGatherV, &[])?;
    let mut returned = bytemuck::zeroed_vec(d_send.len());
    comm.reduce_scatter_v(&*widened(d_recv), counts, &mut returned, Op::Sum)?;
    add_wide(d_send, &returned);
    finish(&[], None, Some(d_recv))
}

/// The adjoint of [`Communicator::all_gather_v_in_place`].
#[track_caller]
pub fn all_gather_v_in_place<T: Scalar>(comm: &Communicator, d_data: &mut [T], counts: &[usize]) -> Result<()> {
    let own = counts.get(comm.rank()).map_or(0, |&own| own.min(d_data.len()));
    let mut d_own = bytemuck::zeroed_vec(own);
    all_gather_v(comm, &mut d_own, d_data, counts)?;
    d_data[counts[..comm.rank()].iter().sum()..][..own].copy_from_slice(&d_own);
    Ok(())
}

/// The adjoint of [`Communicator::gather`]. Only the root's `d_recv` is used.
#[track_caller]
pub fn gather<T: Scalar>(comm: &Communicator, d_send: &mut [T], d_recv: &mut [T], root: usize) -> Result<()> {
    let mut returned = begin(comm, Operation::Gather, d_send)?;
    comm.scatter(d_recv, &mut returned, root)?;
    finish(&returned, Some(d_send), (comm.rank() == root).then_some(d_recv))
}

/// The adjoint of [`Communicator::gather_v`]. Only the root's `d_recv` and `counts` are used.
#[track_caller]
pub fn gather_v<T: Scalar>(
    comm: &Communicator,
    d_send: &mut [T],
    d_recv: &mut [T],
    counts: &[usize],
    root: usize,
) -> Result<()> {
    let mut returned = begin(comm, Operation::GatherV, d_send)?;
    comm.scatter_v(d_recv, counts, &mut returned, root)?;
    finish(&returned, Some(d_send), (comm.rank() == root).then_some(d_recv))
}

/// The adjoint of [`Communicator::scatter`]. Only the root's `d_send` is used.
#[track_caller]
pub fn scatter<T: Scalar>(comm: &Communicator, d_send: &mut [T], d_recv: &mut [T], root: usize) -> Result<()> {
    let mut returned = begin(comm, Operation::Scatter, d_send)?;
    comm.gather(d_recv, &mut returned, root)?;
    finish(&returned, (comm.rank() == root).then_some(d_send), Some(d_recv))
}

/// The adjoint of [`Communicator::scatter_v`]. Only the root's `d_send` and `counts` are used.
#[track_caller]
pub fn scatter_v<T: Scalar>(
    comm: &Communicator,
    d_send: &mut [T],
    counts: &[usize],
    d_recv: &mut [T],
    root: usize,
) -> Result<()> {
    let mut returned = begin(comm, Operation::ScatterV, d_send)?;
    comm.gather_v(d_recv, &mut returned, counts, root)?;
    finish(&returned, (comm.rank() == root).then_some(d_send), Some(d_recv))
}

/// The adjoint of [`Communicator::all_to_all`].
#[track_caller]
pub fn all_to_all<T: Scalar>(comm: &Communicator, d_send: &mut [T], d_recv: &mut [T]) -> Result<()> {
    let mut returned = begin(comm, Operation::AllToAll, d_send)?;
    comm.all_to_all(d_recv, &mut returned)?;
    finish(&returned, Some(d_send), Some(d_recv))
}

/// The adjoint of [`Communicator::all_to_all_in_place`].
#[track_caller]
pub fn all_to_all_in_place<T: Scalar>(comm: &Communicator, d_data: &mut [T]) -> Result<()> {
    begin::<T>(comm, Operation::AllToAll, &[])?;
    comm.all_to_all_in_place(d_data)
}

/// The adjoint of [`Communicator::all_to_all_v`].
#[track_caller]
pub fn all_to_all_v<T: Scalar>(
    comm: &Communicator,
    d_send: &mut [T],
    send_counts: &[usize],
    d_recv: &mut [T],
    recv_counts: &[usize],
) -> Result<()> {
    let mut returned = begin(comm, Operation::AllToAllV, d_send)?;
    comm.all_to_all_v(d_recv, recv_counts, &mut returned, send_counts)?;
    finish(&returned, Some(d_send), Some(d_recv))
}

/// The element type of an adjoint's messages. Both ends compare types, so a gradient cannot match a forward receive.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Gradient<T>(T);

fn as_gradients<T: Scalar>(gradients: &mut [T]) -> &mut [Gradient<T>] {
    bytemuck::cast_slice_mut(gradients)
}

/// The adjoint of [`Communicator::send_recv`], with the peers of that call.
#[track_caller]
pub fn send_recv<T: Scalar>(
    comm: &Communicator,
    d_send: &mut [T],
    to: impl Into<Option<usize>>,
    d_recv: &mut [T],
    from: impl Into<Option<usize>>,
) -> Result<()> {
    let (to, from) = (to.into(), from.into());
    let mut returned = bytemuck::zeroed_vec(d_send.len());
    comm.send_recv(as_gradients(d_recv), from, as_gradients(&mut returned), to)?;
    finish(&returned, to.and(Some(d_send)), from.and(Some(d_recv)))
}

/// The adjoint of [`Communicator::send`]. It meets the peer's adjoint of [`recv`].
#[track_caller]
pub fn send<T: Scalar>(comm: &Communicator, d_data: &mut [T], to: usize, tag: u32) -> Result<()> {
    let mut returned = bytemuck::zeroed_vec(d_data.len());
    comm.recv(as_gradients(&mut returned), to, tag)?;
    finish(&returned, Some(d_data), None)
}

/// The adjoint of [`Communicator::recv`]. It meets the peer's adjoint of [`send`].
#[track_caller]
pub fn recv<T: Scalar>(comm: &Communicator, d_data: &mut [T], from: usize, tag: u32) -> Result<()> {
    comm.send(as_gradients(d_data), from, tag).map(|()| clear(d_data))
}

/// The adjoint of [`Grid::shift`], with the axis and the offset of that call.
#[track_caller]
pub fn shift<T: Scalar>(grid: &Grid, axis: usize, offset: isize, d_send: &mut [T], d_recv: &mut [T]) -> Result<()> {
    let (comm, to, from) = grid.agree_on_shift::<T>("the shift to reverse", axis, offset)?;
    send_recv(comm, d_send, to, d_recv, from)
}

/// The adjoint of [`Halo::update`]: each halo cell that it fills is added to its owner's cell, and zeroed.
///
/// That is also how particle and finite-element codes collect what they have deposited in their halos.
#[track_caller]
pub fn update_halo<T: Scalar>(halo: &Halo<T>, d_field: &mut (impl ArrayMut<T> + ?Sized)) -> Result<()> {
    halo.adjoint(d_field)
}

/// The adjoint of [`Reshard::run`].
#[track_caller]
pub fn reshard<T: Scalar>(
    reshard: &Reshard<T>,
    d_source: &mut (impl ArrayMut<T> + ?Sized),
    d_target: &mut (impl ArrayMut<T> + ?Sized),
) -> Result<()> {
    reshard.adjoint(d_source, d_target)
}
