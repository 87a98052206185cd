//! GPUs: picking one, waiting for it, and compiling kernels for it.
//!
//! **Nothing here has run on a GPU.** It has been tested against a double of CUDA and NCCL.
//!
//! The collectives, the point-to-point calls and [`reduce_local`](crate::reduce_local) take cudarc's slices and views
//! as they take host buffers. Ranks agree on the host first, and then the work goes on a stream: that of the receive
//! buffer, or without one that of the send buffer. It comes after what was enqueued earlier on the stream of every
//! buffer of the call, and before what is enqueued there later, whether or not cudarc tracks events.
//!
//! ```no_run
//! use allhands::{Op, gpu};
//!
//! let comm = allhands::init()?;
//! let stream = gpu::context(&comm)?.new_stream()?;
//! let mut data = stream.clone_htod(&[1.0f32; 1024])?;
//! comm.all_reduce_in_place(&mut data, Op::Sum)?;
//! gpu::wait(&comm, &stream)?;
//! let sums = stream.clone_dtoh(&data)?;
//! stream.synchronize()?;
//! assert_eq!(sums[0], comm.size() as f32);
//! # Ok::<(), allhands::Error>(())
//! ```

mod collective;
mod connection;
mod ipc;
mod joining;
mod local;
mod nccl;
mod pinned;
mod watch;

use std::sync::Arc;

use allhands_transports::{Fault, gpu};

pub(crate) use connection::Connection;
pub(crate) use local::reduce_local;
pub(crate) use watch::Polling;

use crate::agreement::Terms;
use crate::algorithms::Work;
use crate::cudarc::driver::{CudaContext, CudaModule, CudaStream, DriverError};
use crate::{Call, Communicator, Error, Operation, Path, Result};

fn refused(fault: Fault) -> Error {
    Error::Gpu(fault.to_string())
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        refused(error.into())
    }
}

/// This rank's GPU, made current on the calling thread. The ranks of a machine take the GPUs that they see in turn.
///
/// It is a local call, and gives the same context for all communicators of a rank. Without a driver or a GPU it is an
/// [`Error::Gpu`].
pub fn context(comm: &Communicator) -> Result<Arc<CudaContext>> {
    let core = &comm.core;
    let open = || {
        let earlier = &core.job.placements[..core.topology.job_ranks[core.rank]];
        let machine = core.placement(core.rank).memory_pool;
        gpu::open(earlier.iter().filter(|other| other.memory_pool == machine).count()).map_err(refused)
    };
    let context = core.job.gpu.get_or_init(open).clone()?;
    context.bind_to_thread()?;
    Ok(context)
}

/// How many ranks of `comm`, this one included, have this rank's GPU as their [`context`].
///
/// It is collective, since ranks may see different GPUs. If one rank has no GPU, all get an error that says why.
#[track_caller]
pub fn ranks_sharing(comm: &Communicator) -> Result<usize> {
    let own = context(comm).and_then(|context| gpu::identity(&context).map_err(refused));
    let terms = Terms::NONE.with_form("gpu::ranks_sharing");
    let all = comm.turn(Operation::Agree)?.gather(terms, own.map_err(|error| error.to_string()))?;
    Ok(all.iter().filter(|&&other| other == all[comm.rank()]).count())
}

/// Sets up NCCL or CUDA IPC for `comm`, unless that has been done. It is collective.
///
/// The first collective on device buffers does so too. Point-to-point calls cannot, and go through pinned host memory
/// until then.
#[track_caller]
pub fn connect(comm: &Communicator) -> Result<()> {
    let mut turn = comm.turn(Operation::Connect)?;
    turn.run(Terms::NONE, Ok(Work::Nothing))?;
    comm.connection(&mut turn).map(drop)
}

/// The path that `operation` takes when a rank's largest device buffer has `bytes`, once `comm` is [connected](connect).
///
/// A reduction that no kernel has, such as a closure, goes through pinned host memory whatever this says.
pub fn path(comm: &Communicator, operation: Operation, bytes: usize) -> Option<Path> {
    Some(comm.core.gpus.get()?.choose(operation.routed_as(), bytes).path)
}

/// Waits for the work on `stream`, and tells whether the calls of `comm` among it succeeded.
///
/// Use it instead of `stream.synchronize()`, which also returns after a peer has died or the timeout has passed, but
/// does not say so. It is a local call.
#[track_caller]
pub fn wait(comm: &Communicator, stream: &CudaStream) -> Result<()> {
    let (core, call) =
        (&comm.core, Call { operation: Operation::Wait, sequence: 0, site: crate::request::call_site() });
    let _probe = core.probe(|| call);
    core.note_whole(None, 0, || "for a stream".into());
    let wait = || {
        core.await_stream(call, stream)?;
        // A peer that gives up says so first, and only then aborts its kernels, which may let ours end on garbage.
        core.links.all().try_for_each(|link| link.tend())
    };
    wait().map_err(|fault| core.give_up(call, fault))?;
    core.poison.get().cloned().map_or(Ok(()), Err)
}

/// Whether `view` is on the GPU of [`context`].
pub(crate) fn is_own(comm: &Communicator, view: &gpu::View<'_>) -> bool {
    context(comm).is_ok_and(|own| own == *view.stream().context())
}

/// Compiles the CUDA C++ in `source` with NVRTC for the GPU of `context`, and loads it.
///
/// The result is kept, in this process and under `allhands/kernels` in the user's cache directory, by source, options,
/// architecture and version of NVRTC. Files that the source includes are no part of that key.
pub fn load_kernels(context: &Arc<CudaContext>, source: &str, options: &[String]) -> Result<Arc<CudaModule>> {
    gpu::load_kernels(context, source, options).map_err(refused)
}

/// Compiles `source` to a cubin for an `architecture` such as `sm_90`. It needs NVRTC, but no GPU and no driver.
pub fn compile(source: &str, options: &[String], architecture: &str) -> Result<Vec<u8>> {
    gpu::compile(source, options, architecture).map_err(refused)
}
