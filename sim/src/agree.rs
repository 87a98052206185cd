//! Small collective steps that keep the ranks of a run in step.

use allhands::{Communicator, Op};

use crate::Error;

/// The texts of all ranks, joined in the order of the ranks.
pub(crate) fn concatenate(comm: &Communicator, own: &str) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(&comm.all_gather_vec(own.as_bytes())?).into_owned())
}

/// Fails on every rank if `result` failed on any.
pub(crate) fn all_succeed<T>(comm: &Communicator, result: Result<T, Error>) -> Result<T, Error> {
    let rank = comm.all_reduce_one(if result.is_err() { comm.rank() as u64 } else { u64::MAX }, Op::Min)? as usize;
    if rank >= comm.size() {
        return result;
    }
    let own = result.as_ref().err().filter(|_| rank == comm.rank()).map(Error::to_string);
    let message = concatenate(comm, &own.unwrap_or_default())?;
    result.and(Err(Error::OnRank { rank, message }))
}
