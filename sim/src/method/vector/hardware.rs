//! The processors of a run, and the sizes that suit those of all its ranks.

use allhands::{Communicator, Op};

use super::settings::StateVector;
use crate::plan::Geometry;
use crate::{Device, Error};

pub(super) struct Hardware {
    pub geometry: Geometry,
    /// The most threads that any rank has.
    pub threads: u64,
    /// This rank's GPU, unless the run is on CPUs.
    #[cfg(feature = "cuda")]
    pub gpu: Option<std::sync::Arc<crate::gpu::Card>>,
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
}
