//! The part of a state that a rank can address, and its share of the work there.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::kernels::Blocks;
use super::pool::Worker;
use crate::state::{Partition, Region, share};

/// The amplitudes of a rank's whole group, in this process's address space.
pub(super) struct View<'a> {
    pub blocks: Blocks,
    pub region: Region,
    /// How many tiles the group's threads have taken, over all passes on this state.
    pub tile_counter: &'a AtomicU64,
}

impl<'a> View<'a> {
    /// A whole state in one piece.
    pub fn whole(start: *mut u8, amplitude_bytes: usize, tile_counter: &'a AtomicU64) -> Self {
        let blocks = Blocks { starts: vec![start], block_bits: 63, amplitude_bytes };
        Self { blocks, region: Region::WHOLE, tile_counter }
    }

    /// What `rank` sees of a partitioned state. `part` gives the memory of each rank in its group.
    pub fn partitioned(
        partition: &Partition,
        rank: usize,
        part: impl Fn(usize) -> *mut u8,
        amplitude_bytes: usize,
        tile_counter: &'a AtomicU64,
    ) -> Self {
        let block_bits = partition.block_bits;
        let mut starts = vec![std::ptr::null_mut(); 1 << (partition.width - block_bits)];
        for &owner in partition.group(rank) {
            for (number, block) in partition.blocks[owner].clone().enumerate() {
                starts[block as usize] = part(owner).wrapping_add((number << block_bits) * amplitude_bytes);
            }
        }
        Self { blocks: Blocks { starts, block_bits, amplitude_bytes }, region: partition.region(rank), tile_counter }
    }

    /// Which of the group's `total` jobs fall to `worker`. Fixed shares keep the rounding of sums repeatable.
    pub fn share(&self, total: u64, worker: &Worker) -> Range<u64> {
        let own = share(total, self.region.member, self.region.members);
        let part = share(own.end - own.start, worker.index, worker.count);
        own.start + part.start..own.start + part.end
    }
}
