//! The settings of the state-vector method, and what follows from them alone.

use std::hash::{Hash, Hasher};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, OnceLock};

use allhands::Communicator;

use super::duplicate::Duplicate;
use crate::cpu::{Kernels, ThreadPool};
use crate::lower::{Lowering, Wires};
use crate::plan::{GPU_TILE_BYTES, Geometry};
use crate::{Device, Precision};

/// Choices that change how a circuit is run but not its results. The defaults are the fastest that are known.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The widest SIMD registers to use, in bits: 512, 256 or 128.
    pub register_width: u32,
    /// How much of the state is worked on at a time. The default is half the second-level cache. A GPU takes at
    /// most 64 KiB.
    pub tile_bytes: usize,
    /// States of up to this size are kept whole by every rank, which is quicker than sharing them. A circuit that
    /// branches may go to 16 times this, as the ranks then share out its branches, and so may a lone rank.
    pub replicate_bytes: usize,
    /// Whether the ranks of a host work in each other's memory. Otherwise they exchange messages, as hosts do.
    pub share_memory: bool,
    /// The most memory that states above `replicate_bytes` may take on each host, or on a GPU for each rank.
    pub memory_limit: u64,
}

/// Half the second-level cache. The other half holds the next tile as it is prefetched, and the tables of phases.
static TILE_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").unwrap_or_default();
    size.trim().trim_end_matches('K').parse::<usize>().map_or(256, |kibibytes| (kibibytes / 2).clamp(128, 1024)) << 10
});

impl Default for Tuning {
    fn default() -> Self {
        Self {
            register_width: 512,
            tile_bytes: *TILE_BYTES,
            replicate_bytes: 512 << 10,
            share_memory: true,
            memory_limit: u64::MAX,
        }
    }
}

/// The state-vector method, with its settings.
#[derive(Clone, Default)]
pub(crate) struct StateVector {
    pub precision: Precision,
    pub device: Device,
    pub threads: Option<usize>,
    pub tuning: Tuning,
    pub initial_state: Option<PathBuf>,
    pub save_state: Option<PathBuf>,
    /// These are slow to set up, so they last from one run to the next and are shared with clones.
    pub thread_pool: Arc<OnceLock<ThreadPool>>,
    pub(super) duplicate: Arc<Duplicate>,
    #[cfg(feature = "cuda")]
    pub(super) gpus: Arc<crate::gpu::Cards>,
}

/// Covers the settings that all ranks must share. Hosts may differ in their processors, and in their paths to a file.
impl Hash for StateVector {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Tuning { replicate_bytes, share_memory, memory_limit, .. } = self.tuning;
        let files = (self.initial_state.is_some(), self.save_state.is_some());
        (self.precision, self.device, replicate_bytes, share_memory, memory_limit, files).hash(hasher);
    }
}

impl StateVector {
    /// The compiler at the start of a circuit.
    pub fn compiler(&self, qubits: usize, gradient: bool) -> Lowering {
        Lowering::new(Wires::new(qubits, self.initial_state.is_some(), gradient))
    }

    pub(super) fn thread_pool(&self, comm: &Communicator) -> &ThreadPool {
        self.thread_pool.get_or_init(|| ThreadPool::new(self.threads.unwrap_or_else(|| comm.cores())))
    }

    /// Whether the ranks of a host work in each other's memory.
    pub(super) fn shares_memory(&self) -> bool {
        self.tuning.share_memory && self.device == Device::Cpu
    }

    /// The most slots of a state that every rank keeps whole; see [`Tuning::replicate_bytes`].
    pub(super) fn replicated_slots(&self, ranks: usize, forks: bool) -> Option<u32> {
        let bytes = self.tuning.replicate_bytes.saturating_mul(if forks || ranks == 1 { 16 } else { 1 });
        (bytes.min(1 << 32) / self.precision.amplitude_bytes()).checked_ilog2()
    }

    /// The widest SIMD register, in bits, and the largest tile, in bytes, on this host or on a GPU like an H100.
    pub(super) fn own_limits(&self) -> (u32, usize) {
        let tile_bytes =
            self.tuning.tile_bytes.min(if self.device == Device::Gpu { GPU_TILE_BYTES } else { usize::MAX });
        (Kernels::new(self.precision, self.tuning.register_width).register_width(), tile_bytes)
    }

    /// The sizes that plans are made for, within such limits.
    pub(super) fn geometry(&self, (register_width, tile_bytes): (u32, usize), gradient: bool) -> Geometry {
        // A gradient works on the tiles of two states at once.
        let tile_bytes = tile_bytes >> u32::from(gradient);
        match self.device {
            Device::Cpu => Kernels::new(self.precision, register_width).geometry(tile_bytes),
            Device::Gpu => Geometry::gpu(self.precision, tile_bytes),
        }
    }
}
