//! The sizes of vectors, runs, tiles and messages that a plan is made for.

use crate::bits::low;
use crate::{Device, Precision};

/// A sweep on a CPU holds at most 2^3 complex vectors in registers.
pub(crate) const MAX_REGISTER_BITS: u32 = 3;
/// A thread of a GPU holds 2^4 amplitudes in registers.
pub(crate) const GPU_REGISTER_BITS: u32 = 4;
/// Two tiles of this size fit a multiprocessor's shared memory, so that one computes while the other is in transit.
pub(crate) const GPU_TILE_BYTES: usize = 64 << 10;
/// A sweep looks up at most this many tables of phases.
pub(crate) const MAX_TABLES: usize = 3;

/// Each size is a number of positions, and so the log2 of a number of amplitudes. Runs and tiles include the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Geometry {
    pub lane_bits: u32,
    /// The most positions above the lanes that one sweep rotates. It holds 2^this vectors in registers.
    pub register_bits: u32,
    /// At least `lane_bits`.
    pub run_bits: u32,
    /// At least `run_bits + 2` and `lane_bits + 4`, so that any operation fits any tile.
    pub tile_bits: u32,
    /// The highest positions, which select the host or the GPU.
    pub global_bits: u32,
    /// The size of a chunk, the most that one message of an exchange holds.
    pub chunk_bits: u32,
    /// Whose costs the plan is made for.
    pub device: Device,
}

impl Geometry {
    /// The sizes that suit a GPU. Its threads work on single amplitudes, so there are no lanes.
    pub fn gpu(precision: Precision, tile_bytes: usize) -> Self {
        /// Two lines of the GPU's caches.
        const RUN_BYTES: usize = 256;
        /// At 400 GB/s this takes four times as long as the three launches that go with it.
        const CHUNK_BYTES: usize = 32 << 20;
        let geometry = Self {
            lane_bits: 0,
            register_bits: GPU_REGISTER_BITS,
            run_bits: precision.bits_within(RUN_BYTES),
            tile_bits: precision.bits_within(tile_bytes),
            global_bits: 0,
            chunk_bits: precision.bits_within(CHUNK_BYTES),
            device: Device::Gpu,
        };
        Self { tile_bits: geometry.tile_bits.max(geometry.min_width()), ..geometry }
    }

    /// The fewest positions that a state has. Narrower circuits leave some idle.
    pub fn min_width(&self) -> u32 {
        match self.device {
            Device::Cpu => (self.lane_bits + 4).max(self.run_bits + 2),
            // A tile keeps at least one warp busy.
            Device::Gpu => GPU_REGISTER_BITS + 5,
        }
    }

    /// The mask of the positions within a vector.
    pub fn lanes(&self) -> u64 {
        low(self.lane_bits)
    }

    /// The mask of the positions within a run.
    pub fn run(&self) -> u64 {
        low(self.run_bits)
    }
}
