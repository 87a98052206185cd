//! The processors of a run, and the sizes that suit those of all its ranks.

use allhands::{Communicator, Op};

use super::backend::{Room, VectorBackend};
use super::files::StateFiles;
use super::settings::StateVector;
use crate::cpu::{Cpu, Kernels, ThreadPool};
use crate::lower::Lowering;
use crate::method::{Halt, Share, Task};
use crate::plan::Geometry;
use crate::state::Environment;
use crate::{Device, Error};

pub(super) struct Hardware {
    pub geometry: Geometry,
    /// The most threads that any rank has.
    pub threads: u64,
    /// This rank's GPU, unless the run is on CPUs.
    #[cfg(feature = "cuda")]
    gpu: Option<std::sync::Arc<crate::gpu::Card>>,
}

impl Hardware {
    /// It is collective, and fails on all ranks if it fails on one.
    pub fn open(settings: &StateVector, comm: &Communicator, gradient: bool) -> Result<Self, Error> {
        let on_gpu = settings.device == Device::Gpu;
        if on_gpu && !cfg!(feature = "cuda") {
            return Err(Error::NoGpu("this build cannot use a GPU; build it with the feature `cuda`".into()));
        }
        let (register_width, tile_bytes) = settings.own_limits();
        #[cfg(feature = "cuda")]
        let gpu = on_gpu.then(|| settings.gpus.open(comm, settings.precision)).transpose()?;
        #[cfg(feature = "cuda")]
        let tile_bytes = gpu.as_ref().map_or(tile_bytes, |gpu| tile_bytes.min(gpu.tile_bytes));
        // Ranks must make the same plans, so all take the smallest sizes. The least complement gives the most threads.
        let mut least = [register_width.into(), tile_bytes as u64, !(settings.thread_pool(comm).threads() as u64)];
        comm.all_reduce_in_place(&mut least, Op::Min)?;
        Ok(Self {
            geometry: settings.geometry((least[0] as u32, least[1] as usize), gradient),
            threads: !least[2],
            #[cfg(feature = "cuda")]
            gpu,
        })
    }

    /// For each rank, the number of the memory that its states are in: a host's, or the rank's own share of a GPU's.
    /// Then the bytes that this rank finds free in its own.
    pub fn memories(&self, comm: &Communicator) -> Result<(Vec<usize>, u64), Error> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return Ok(((0..comm.size()).collect(), gpu.available(comm)?));
        }
        Ok(((0..comm.size()).map(|rank| comm.host_of(rank)).collect(), allhands::available_memory()))
    }

    /// Runs `task` on a backend for this device.
    pub fn run<T: Task<Lowering>>(
        &self,
        task: &T,
        share: Share,
        env: &Environment,
        thread_pool: &ThreadPool,
        files: &StateFiles,
        room: Room,
    ) -> Result<T::Output, Halt> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return task.run(VectorBackend::new(crate::gpu::Gpu::new(env, gpu)?, files, room)?, share);
        }
        let register_width = (4 * env.precision.amplitude_bytes() as u32) << env.geometry.lane_bits;
        let engine = Cpu { env, kernels: Kernels::new(env.precision, register_width), thread_pool };
        task.run(VectorBackend::new(engine, files, room)?, share)
    }
}
