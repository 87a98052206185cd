//! The sizes of the levels that a plan is made for.

use crate::bits::low;

/// A sweep holds at most 2^3 complex vectors in registers.
pub(crate) const MAX_REGISTER_BITS: u32 = 3;
/// A sweep looks up at most this many tables of phases.
pub(crate) const MAX_TABLES: usize = 3;

/// Each size is a number of positions. Those of runs and tiles include the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Geometry {
    pub lane_bits: u32,
    /// Rotations that a sweep makes between registers, beside any number within lanes.
    pub register_bits: u32,
    /// At least `lane_bits`.
    pub run_bits: u32,
    /// At least `run_bits + 2` and `lane_bits + 4`, so that any operation fits any tile.
    pub tile_bits: u32,
    /// The highest positions, which select the host.
    pub far_bits: u32,
}

impl Geometry {
    /// The fewest positions that a state has. Narrower circuits leave some idle.
    pub fn min_width(&self) -> u32 {
        (self.lane_bits + 4).max(self.run_bits + 2)
    }

    pub fn lanes(&self) -> u64 {
        low(self.lane_bits)
    }

    pub fn run(&self) -> u64 {
        low(self.run_bits)
    }
}
