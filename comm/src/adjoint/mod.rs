//! The reverse rule of every call, for automatic differentiation.
//!
//! **The convention.** A call is one function from all ranks' buffers before it to all ranks' buffers after it, and
//! its adjoint is the transpose of that function's derivative. So the objective is the sum of what all ranks seed.
//!
//! Each function here has the name of its call, and takes a gradient `d_x` in place of each buffer `x`. On entry these
//! are gradients with respect to the buffers after the call, and on return with respect to the buffers before it:
//! the gradient of what the call read is added to, and that of what it overwrote is zeroed.
//!
//! ```
//! use allhands::{Op, adjoint};
//!
//! allhands::spawn(3, |comm| {
//!     let x = [[2.0], [0.0], [5.0]][comm.rank()];
//!     // Rank 0 alone counts the product in the objective.
//!     let (mut d_x, mut d_product) = ([0.0], [f64::from(comm.rank() == 0)]);
//!     adjoint::all_reduce(&comm, &x, &mut d_x, &mut d_product, Op::Product).unwrap();
//!     assert_eq!(d_x, [[0.0], [10.0], [0.0]][comm.rank()]);
//! })?;
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! An adjoint involves the same ranks as its call, and checks them as strictly. After a mismatch no gradient has
//! changed. A [`Tape`] records calls and runs their adjoints in reverse order.

mod movement;
mod pairing;
mod reduce;
mod tape;

use bytemuck::Pod;
pub use movement::{
    all_gather, all_gather_in_place, all_gather_v, all_gather_v_in_place, all_to_all, all_to_all_in_place,
    all_to_all_v, broadcast, gather, gather_v, recv, reshard, scatter, scatter_v, send, send_recv, shift, update_halo,
};
pub use reduce::{
    all_reduce, all_reduce_in_place, exclusive_scan, exclusive_scan_in_place, reduce, reduce_in_place, reduce_scatter,
    reduce_scatter_in_place, reduce_scatter_v, scan, scan_in_place,
};
pub use tape::{Gradients, Tape, Var};

use crate::call::Signature;
pub use crate::reduction::scalar::Scalar;
use crate::{Communicator, Operation, Result};

/// Checks that all ranks are in the adjoint of `operation`, with this `signature`. An adjoint is made of ordinary calls, so
/// without this check the adjoint of a gather could match a peer's forward scatter.
#[track_caller]
fn agree_on_adjoint(
    comm: &Communicator,
    operation: Operation,
    signature: Signature<'_>,
    valid: Result<(), String>,
) -> Result<()> {
    comm.agree(operation, signature.with_form("its adjoint"), valid)
}

fn add<T: Scalar>(sum: &mut [T], addend: &[T]) {
    sum.iter_mut().zip(addend).for_each(|(sum, &addend)| *sum = *sum + addend);
}

/// As [`add`], for an addend in the type of `T`'s arithmetic, so that the sum is rounded only once.
fn add_wide<T: Scalar>(sum: &mut [T], addend: &[T::Wide]) {
    sum.iter_mut().zip(addend).for_each(|(sum, &addend)| *sum = T::from_wide(sum.to_wide() + addend));
}

fn clear<T: Pod>(gradient: &mut [T]) {
    bytemuck::fill_zeroes(gradient);
}
