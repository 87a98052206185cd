//! The transports that move bytes for `allhands`. Programs use that crate, not this one, whose interface may
//! change in any release.
//!
//! A [`Link`] is one rank's connection to a fixed group of ranks, like an MPI communicator. It offers two services:
//!
//! - a collective [`Round`], like an `MPI_Alltoallv` that can also reduce what it receives, and that writes nothing
//!   unless all ranks' [`Header`]s agree. Every collective algorithm is a sequence of rounds;
//! - a [`Mailbox`] for point-to-point messages.
//!
//! This layer knows nothing of element types, operations or error messages. It holds all calls to the operating
//! system and to foreign libraries.
//!
//! [`local::Group`] serves the ranks of one host through a shared segment, whether they are [`threads`] or
//! [`processes`]. They differ in how a segment is handed over and in how a peer's private memory is read: through
//! a pointer, or by cross-memory attach (CMA). `mpi::Group`, behind the feature `mpi`, serves ranks anywhere.

mod copy;
#[cfg(feature = "nccl")]
pub mod gpu;
mod link;
pub mod local;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg_attr(not(target_os = "linux"), allow(unused, reason = "only Linux needs all of it"))]
mod os;
#[cfg(target_os = "linux")]
pub mod processes;
mod sync;
pub mod threads;

pub use copy::{copy, prefetch};
#[cfg(feature = "nccl")]
pub use gpu::View as DeviceView;
pub use link::{
    Backoff, Buffers, Departure, Envelope, EnvelopeCounts, Event, Fault, Fold, Header, Link, MAX_FOLD_UNIT, Mailbox,
    Multicast, Progress, Round, Route, Shape, Sink, Span, StatusBoard, TransferId, Uplink, Watch, all_gather, mix,
};
pub use os::{
    Cpus, Sleep, Task, Worker, at_exit, available_memory, explain, hostname, kernel_id, lock, report, try_lock,
};
pub use sync::wait::{Stopwatch, poll_until_done};

/// A buffer in a GPU's memory, of which there can be none without the feature `nccl`.
#[cfg(not(feature = "nccl"))]
#[derive(Debug)]
pub struct DeviceView<'a>(std::marker::PhantomData<&'a ()>, std::convert::Infallible);
