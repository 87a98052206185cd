//! Device buffers on NVIDIA GPUs, through NCCL, CUDA IPC or pinned host memory.

mod collective;
mod connection;
mod ipc;
mod joining;
mod local;
mod messages;
mod monitor;
mod nccl;
mod pinned;
mod plan;

use std::sync::{Arc, OnceLock};

use allhands_transports::gpu::cudarc::driver::{CudaContext, DriverError};
use allhands_transports::{DeviceView, Fault, gpu};

use connection::Connection;
pub(crate) use local::reduce_local;

use crate::group::Group;
use crate::messages::Messenger;
use crate::{Error, Operation, Path, Result};

/// The error for a `fault` of CUDA outside any collective.
pub(crate) fn refused(fault: Fault) -> Error {
    Error::Gpu(fault.to_string())
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        refused(error.into())
    }
}

/// One communicator's use of this rank's GPU.
pub(crate) struct Device {
    group: Arc<Group>,
    messenger: Arc<Messenger>,
    /// The GPU that falls to this rank, once it has been asked for. All the rank's communicators share it.
    context: Arc<OnceLock<Result<Arc<CudaContext>>>>,
    /// What carries device buffers, once the ranks have set that up together.
    connection: OnceLock<Connection>,
}

impl Device {
    pub fn new(messenger: &Arc<Messenger>, parent: Option<&Self>) -> Self {
        let context = parent.map(|parent| parent.context.clone()).unwrap_or_default();
        Self { group: messenger.group.clone(), messenger: messenger.clone(), context, connection: OnceLock::new() }
    }

    /// This rank's GPU, made current on the calling thread.
    pub fn context(&self) -> Result<Arc<CudaContext>> {
        let open = || {
            let earlier = &self.group.job.placements[..self.group.job_rank()];
            let machine = self.group.placement(self.group.rank).memory_pool;
            gpu::open(earlier.iter().filter(|other| other.memory_pool == machine).count()).map_err(refused)
        };
        let context = self.context.get_or_init(open).clone()?;
        context.bind_to_thread()?;
        Ok(context)
    }

    /// Whether `view` is on this rank's GPU.
    pub fn owns(&self, view: &DeviceView<'_>) -> bool {
        self.context().is_ok_and(|own| own == *view.stream().context())
    }

    /// The path of `operation` on device buffers of `bytes`, once the ranks have [connected](Self::connect).
    pub fn path(&self, operation: Operation, bytes: usize) -> Option<Path> {
        Some(self.connection.get()?.choose(operation.path_of(), bytes).path)
    }

    fn nccl(&self) -> Option<&gpu::nccl::Communicator> {
        self.connection.get()?.nccl.as_ref()
    }
}
