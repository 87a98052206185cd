//! The part of a state that a rank can reach, and its share of the work there.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::kernels::Blocks;
use super::pool::Worker;
use crate::bits::{deposit, low};
use crate::state::{Partition, share};

pub(super) struct View<'a> {
    pub blocks: Blocks,
    slabs: Range<u64>,
    local_bits: u32,
    /// This rank's number within its group, and the size of the group.
    member: (usize, usize),
    /// How many tiles the group has ever claimed.
    pub claims: &'a AtomicU64,
}

/// The indices within a mask that a group holds, numbered in ascending order.
pub(super) struct Indices {
    slabs: Vec<u64>,
    near: u64,
}

impl Indices {
    pub fn count(&self) -> u64 {
        (self.slabs.len() as u64) << self.near.count_ones()
    }

    pub fn get(&self, number: u64) -> u64 {
        self.slabs[(number >> self.near.count_ones()) as usize] | deposit(number, self.near)
    }
}

impl<'a> View<'a> {
    /// A whole state in one piece.
    pub fn whole(start: *mut u8, amplitude_bytes: usize, claims: &'a AtomicU64) -> Self {
        let blocks = Blocks { starts: vec![start], block_bits: 63, amplitude_bytes };
        Self { blocks, slabs: 0..1, local_bits: 63, member: (0, 1), claims }
    }

    /// What `rank` sees of a partitioned state. `part` gives the memory of each rank in its group.
    pub fn partitioned(
        partition: &Partition,
        rank: usize,
        part: impl Fn(usize) -> *mut u8,
        amplitude_bytes: usize,
        claims: &'a AtomicU64,
    ) -> Self {
        let (ranks, slabs) = partition.group(rank);
        let mut starts = vec![std::ptr::null_mut(); 1 << (partition.width - partition.block_bits)];
        for &owner in ranks {
            for (number, block) in partition.blocks[owner].clone().enumerate() {
                starts[block as usize] = part(owner).wrapping_add((number << partition.block_bits) * amplitude_bytes);
            }
        }
        Self {
            blocks: Blocks { starts, block_bits: partition.block_bits, amplitude_bytes },
            slabs: slabs.clone(),
            local_bits: partition.width - partition.global_bits,
            member: (ranks.partition_point(|&other| other < rank), ranks.len()),
            claims,
        }
    }

    /// How many ranks the group has.
    pub fn members(&self) -> usize {
        self.member.1
    }

    /// The far positions.
    pub fn far(&self) -> u64 {
        !low(self.local_bits)
    }

    pub fn holds(&self, index: u64) -> bool {
        self.slabs.contains(&(index >> self.local_bits))
    }

    pub fn indices(&self, mask: u64) -> Indices {
        let slabs = self.slabs.clone().map(|slab| slab << self.local_bits).filter(|slab| slab & !mask == 0).collect();
        Indices { slabs, near: mask & !self.far() }
    }

    /// Which of the group's `total` jobs fall to `worker`. A fixed split keeps sums repeatable.
    pub fn share(&self, total: u64, worker: &Worker) -> Range<u64> {
        let own = share(total, self.member.0, self.member.1);
        let part = share(own.end - own.start, worker.index, worker.count);
        own.start + part.start..own.start + part.end
    }
}
