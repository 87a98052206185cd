//! The processors of a run, and the sizes that suit those of all its ranks.

use allhands::Communicator;

use super::Simulator;
use super::explore::{Halt, Walk};
use super::readout::Findings;
use crate::cpu::{Cpu, Kernels, ThreadPool};
#[cfg(feature = "cuda")]
use crate::gpu::{Card, Gpu};
use crate::plan::{GPU_TILE_BYTES, Geometry};
use crate::state::{Environment, Executor};
use crate::{Device, Error};

pub(super) enum Hardware {
    Cpu,
    #[cfg(feature = "cuda")]
    Gpu(std::sync::Arc<Card>),
}

/// What the ranks' machines may differ in. They all work to the least.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Limits {
    register_width: u64,
    tile_bytes: u64,
}

impl Limits {
    /// Those of this host, or of a GPU like an H100.
    pub fn of(settings: &Simulator) -> Self {
        let Simulator { precision, device, ref tuning, .. } = *settings;
        Self {
            register_width: Kernels::new(precision, tuning.register_width).register_width().into(),
            tile_bytes: tuning.tile_bytes.min(if device == Device::Gpu { GPU_TILE_BYTES } else { usize::MAX }) as u64,
        }
    }

    fn min(self, other: Self) -> Self {
        Self {
            register_width: self.register_width.min(other.register_width),
            tile_bytes: self.tile_bytes.min(other.tile_bytes),
        }
    }

    pub fn geometry(self, settings: &Simulator) -> Geometry {
        // A gradient works on two tiles at once.
        let tile_bytes = self.tile_bytes as usize >> u32::from(settings.requests.gradient);
        match settings.device {
            Device::Cpu => Kernels::new(settings.precision, self.register_width as u32).geometry(tile_bytes),
            Device::Gpu => Geometry::gpu(settings.precision, tile_bytes),
        }
    }
}

impl Hardware {
    /// It is collective, and fails on all ranks if it fails on one.
    pub fn open(settings: &Simulator) -> Result<(Self, Geometry), Error> {
        let own = Limits::of(settings);
        let (hardware, own) = match settings.device {
            Device::Cpu => (Self::Cpu, own),
            #[cfg(feature = "cuda")]
            Device::Gpu => {
                let card = settings.cards.open(settings.comm, settings.precision)?;
                let tile_bytes = own.tile_bytes.min(card.tile_bytes as u64);
                (Self::Gpu(card), Limits { tile_bytes, ..own })
            }
            #[cfg(not(feature = "cuda"))]
            Device::Gpu => {
                return Err(Error::NoGpu("this build cannot use a GPU; build it with the feature `cuda`".into()));
            }
        };
        Ok((hardware, settings.comm.all_gather_one(own)?.into_iter().fold(own, Limits::min).geometry(settings)))
    }

    /// For each rank, the number of the pool of memory that its states are in, and the bytes that it finds free there.
    pub fn pools(&self, comm: &Communicator) -> Result<(Vec<usize>, Vec<u64>), Error> {
        let ranks = 0..comm.size();
        let (pool_of, available) = match self {
            Self::Cpu => (ranks.map(|rank| comm.host_of(rank)).collect(), allhands::available_memory()),
            #[cfg(feature = "cuda")]
            Self::Gpu(card) => (ranks.collect(), card.available(comm)?),
        };
        Ok((pool_of, comm.all_gather_one(available)?))
    }

    pub fn explore(&self, env: &Environment, thread_pool: &ThreadPool, walk: Walk) -> Result<Findings, Halt> {
        match self {
            Self::Cpu => {
                let register_width = (4 * env.precision.amplitude_bytes() as u32) << env.geometry.lane_bits;
                walk.explore(&Executor {
                    engine: Cpu { env, kernels: Kernels::new(env.precision, register_width), thread_pool },
                })
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(card) => walk.explore(&Executor { engine: Gpu::new(env, card)? }),
        }
    }
}
