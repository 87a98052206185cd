//! Sums, dot products and tallies that are correctly rounded, and so have the same bits however the data is split.
//!
//! ```
//! let values = [1e16, 1.0, 1.0, -1e16, 3.0, 1e17, 5.0, -1e17, 7.0, 1e15, 4.0, -1e15];
//! for ranks in 1..=4 {
//!     let sums = allhands::spawn(ranks, |comm| {
//!         allhands::exact::sum(&comm, values.chunks(12 / ranks).nth(comm.rank()).unwrap())
//!     })?;
//!     assert_eq!(sums, vec![Ok(21.0); ranks]);
//! }
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! The true sum is rounded once, to nearest with ties to even. Nothing overflows or underflows on the way. A sum of
//! exactly zero is +0. A NaN among the terms, or infinities of both signs, give NaN.

mod accumulator;
mod blocks;
mod limbs;
mod tally;

pub use accumulator::Accumulator;
pub use limbs::Float;
pub use tally::Tally;

use crate::{Communicator, Result};

/// The sum of all ranks' `values`, whose lengths may differ. It is collective.
#[track_caller]
pub fn sum<T: Float>(comm: &Communicator, values: &[T]) -> Result<T> {
    let mut own = Accumulator::new();
    own.add_slice(values);
    Ok(own.sum_over_ranks::<T>(comm, "an exact sum", Ok(()))?.round())
}

/// The sum over all ranks of `left[i] × right[i]`, with no product rounded. It is collective. Each rank's two slices
/// have one length.
#[track_caller]
pub fn dot<T: Float>(comm: &Communicator, left: &[T], right: &[T]) -> Result<T> {
    let mut own = Accumulator::new();
    let valid = crate::base::expect_len("right", right.len(), left.len(), 1);
    if valid.is_ok() {
        blocks::add_products(&mut own, left, right);
    }
    Ok(own.sum_over_ranks::<T>(comm, "an exact dot product", valid)?.round())
}
