//! State vectors, and the execution of plans on them, whatever processor holds the amplitudes.
//!
//! The [`Executor`] decides what is computed and what moves between ranks. An [`Engine`] does it on one kind of
//! processor. The words slot, position, run, tile, local, global and gain are those of [`plan`](crate::plan). The
//! *weight* of some amplitudes is the sum of their squared moduli as stored, so a probability times the gain squared.

mod engine;
mod environment;
mod exchange;
mod executor;
mod likely;
mod norm;
mod observe;
mod partition;
mod pauli;
mod sample;
mod transfer;

pub(crate) use engine::*;
pub(crate) use environment::{Environment, Team};
pub(crate) use exchange::{ExchangeSchedule, Step};
pub(crate) use executor::{Executor, State};
pub(crate) use likely::MAX_MARGINAL;
pub(crate) use partition::{Partition, Region, share};
pub(crate) use pauli::*;
pub(crate) use sample::Sample;
#[cfg(test)]
pub(crate) use sample::descend;
