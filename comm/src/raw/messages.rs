//! Receives whose length is not known beforehand.

use super::{DataType, Output};
use crate::{Call, Communicator, Message, Operation, Result};

/// Receives a message that may be shorter than `data`, and returns its count.
#[track_caller]
pub fn recv_at_most(comm: &Communicator, data: Output<'_>, from: usize, tag: u32) -> Result<usize> {
    comm.run_messages(Operation::Recv, &mut [Message::recv_raw(data, from, tag).at_most()])
}

/// Receives a message of any length from the rank `from`, or with `None` from any rank, and returns the sender.
///
/// `allocate` is given a count, and gives that many elements of `data_type` in host memory. It must not call this library.
#[track_caller]
pub fn recv_any<'a>(
    comm: &Communicator,
    data_type: DataType,
    from: Option<usize>,
    tag: u32,
    allocate: impl FnOnce(usize) -> Output<'a>,
) -> Result<usize> {
    comm.messenger().probe_and_receive(Call::new(Operation::Recv), (data_type, comm.key()), (from, tag), allocate)
}
