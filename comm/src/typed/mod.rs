//! The typed API. Each call turns its buffers into raw ones and passes them on, apart from those that return a `Vec`,
//! which first exchange the counts.

mod all_to_all;
mod broadcast;
pub(crate) mod buffer;
mod gather;
mod messages;
mod non_blocking;
mod reduce;
mod scatter;
mod shared;
#[cfg(feature = "serde")]
mod values;
mod window;

pub use buffer::{Buffer, BufferMut};
pub use reduce::reduce_local;
pub use shared::Shared;
pub use window::{RawWindow, Region};

use crate::algorithms::Parts;

/// Cuts `joined` into one `Vec` per count.
fn unjoin<T: Clone>(joined: &[T], counts: &[usize]) -> Vec<Vec<T>> {
    (0..counts.len()).map(Parts::Counts(counts, 1).spans()).map(|span| joined[span].to_vec()).collect()
}

/// Joins one part per rank, and gives their lengths.
fn join<T: Clone>(parts: &[impl AsRef<[T]>]) -> (Vec<T>, Vec<usize>) {
    let parts: Vec<&[T]> = parts.iter().map(AsRef::as_ref).collect();
    (parts.concat(), parts.iter().map(|part| part.len()).collect())
}
