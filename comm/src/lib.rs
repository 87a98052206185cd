//! Collective communication that checks that all ranks agree.
//!
//! ```
//! use allhands::Op;
//!
//! let totals = allhands::spawn(4, |comm| {
//!     let mut total = [0.0];
//!     comm.all_reduce(&[comm.rank() as f64], &mut total, Op::Sum).map(|()| total[0])
//! })?;
//! assert_eq!(totals, vec![Ok(6.0); 4]);
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! [`spawn`] runs ranks as threads. [`init`] joins the processes that `allhands run`, mpirun or srun started. Either
//! gives each rank a [`Communicator`], whose methods are the collectives.
//!
//! Ranks that disagree on a count, a type, a reduction, a root or the call itself all get an [`Error`] that says who
//! differs and how. Their outputs are untouched, and the communicator works on. A rank that dies, leaves or stalls is
//! an error on the others too, never a hang.

pub mod adjoint;
pub mod exact;
#[cfg(feature = "nccl")]
pub mod gpu;
pub mod grid;
pub mod raw;
pub mod testing;

mod algorithms;
mod base;
mod call;
mod config;
mod device;
mod group;
mod links;
mod messages;
mod observe;
mod reduction;
mod start;
mod typed;

/// The `cudarc` crate, in the version whose slices and views the calls take.
#[cfg(feature = "nccl")]
pub use allhands_transports::gpu::cudarc;
/// The `mpi` crate, in the version that [`Builder::init_on`] takes communicators of.
#[cfg(feature = "mpi")]
pub use allhands_transports::mpi::rsmpi as mpi;
pub use allhands_transports::{Departure, available_memory};
pub use base::{Call, Disagreement, Error, Located, Operation, Result};
/// The crate that defines [`Pod`]. A program that does not depend on it names this path to derive that:
///
/// ```
/// #[derive(Clone, Copy, allhands::Pod, allhands::Zeroable)]
/// #[bytemuck(crate = "allhands::bytemuck")]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     id: u32,
/// }
/// ```
pub use bytemuck;
pub use bytemuck::{Pod, Zeroable};
pub use call::{Cancellation, Communicator, Failed, Request};
pub use config::{Algorithm, Path, Reason, Transport};
pub use half::{bf16, f16};
pub use messages::Message;
pub use num_complex::Complex;
pub use observe::{Counters, Span, Summary, Traffic};
pub use raw::keyed::Keyed;
pub use reduction::{Number, Op, Reduction};
#[cfg(target_os = "linux")]
pub use start::Launcher;
#[cfg(all(feature = "cli", target_os = "linux"))]
#[doc(hidden)]
pub use start::inspect;
pub use start::{Builder, init, launched, spawn};
pub use typed::{Buffer, BufferMut, RawWindow, Region, Shared, reduce_local};

#[cfg(doctest)]
#[doc = include_str!("unsound.md")]
struct UnsoundUsesDoNotCompile;
