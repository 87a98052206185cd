//! GPUs: picking one, and compiling kernels for it.

use std::sync::Arc;

use allhands_transports::{Fault, gpu};

use crate::agreement::Terms;
use crate::cudarc::driver::{CudaContext, CudaModule, DriverError};
use crate::{Communicator, Error, Operation, Result};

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
    let terms = Terms::NONE.with_value("the question", "which GPU each rank has");
    let all = comm.turn(Operation::Agree)?.gather(terms, own.map_err(|error| error.to_string()))?;
    Ok(all.iter().filter(|&&other| other == all[comm.rank()]).count())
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
