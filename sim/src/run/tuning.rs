//! How the work is laid out.

use std::sync::LazyLock;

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
    /// The most memory that states above `replicate_bytes` may take on each host, or on a GPU for each rank, if less than is available.
    pub memory_limit: u64,
}

/// The other half holds the next tile as it arrives, and the tables.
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
