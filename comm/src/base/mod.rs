//! The values that all layers share: calls, errors, data types and buffers.

mod buffer;
mod call;
mod data_type;
mod error;
mod operation;

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

pub use buffer::{Input, Output, RawBuffer};
pub(crate) use buffer::{apart, bytes_mut, expect_len, memory_kind};
pub use call::{Call, ForeignSite, with_call_site};
pub(crate) use call::{Key, reporting_as};
pub(crate) use data_type::with_numbers;
pub use data_type::{DataType, Located};
pub use error::{Disagreement, Error, Result};
pub use operation::Operation;
pub(crate) use operation::named_enum;

thread_local! {
    /// Whether the library started this thread to work in the background.
    pub(crate) static IS_HELPER_THREAD: Cell<bool> = const { Cell::new(false) };
    static THREAD_NUMBER: u64 = {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        NEXT.fetch_add(1, Ordering::Relaxed)
    };
}

/// A number above 0 that no other thread of this process has had. A `ThreadId` would cost two atomic operations.
#[inline]
pub(crate) fn this_thread() -> u64 {
    THREAD_NUMBER.with(|number| *number)
}

/// A 64-bit hash of `bytes` (FNV-1a) that is the same in every build.
#[inline]
pub(crate) fn digest(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

/// `text` in a field of fixed length, which ranks can gather before they have collectives for lists.
pub(crate) fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

pub(crate) fn unpadded(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}
