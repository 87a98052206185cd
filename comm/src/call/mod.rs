//! The communicator, and the way that every call takes through it: wait for earlier calls, agree, run, and observe.

mod callers;
mod communicator;
mod diagnosis;
mod guard;
mod messages;
mod queue;
mod request;
mod signature;

pub use communicator::Communicator;
pub(crate) use guard::CallGuard;
pub use request::{Cancellation, Failed, Request};
pub(crate) use signature::{Counts, PerRank, Signature};
