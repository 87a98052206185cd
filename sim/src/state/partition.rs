//! How a state is partitioned among the ranks.
//!
//! Ranks that work on each other's memory form a *group*, normally a host. The global positions cut the state into
//! *slabs*, which go to the groups in proportion to their ranks. The highest local positions cut each slab into
//! *blocks*, which go to the group's ranks. Each cut is as coarse as an even load allows.

use std::ops::Range;

use crate::bits::{deposit, low};
use crate::plan::Geometry;

/// With 2^this blocks or more for each rank, loads are even to within a few per cent.
const FAIR_BITS: u32 = 5;

#[derive(Clone, Debug)]
pub(crate) struct Partition {
    /// The number of positions.
    pub width: u32,
    pub global_bits: u32,
    /// The positions below this are within a block.
    pub block_bits: u32,
    /// Each group's ranks and slabs.
    groups: Vec<(Vec<usize>, Range<u64>)>,
    group_of: Vec<usize>,
    /// Each rank's blocks.
    pub blocks: Vec<Range<u64>>,
    /// The ranks that have blocks, in the order of their blocks.
    owners: Vec<usize>,
}

/// The `index`th of `parts` nearly equal parts of `0..total`.
pub(crate) fn share(total: u64, index: usize, parts: usize) -> Range<u64> {
    let edge = |index: usize| (u128::from(total) * index as u128).div_ceil(parts as u128) as u64;
    edge(index)..edge(index + 1)
}

impl Partition {
    /// `group_of` numbers each rank's group, from 0 without gaps.
    pub fn new(width: u32, group_of: &[usize], geometry: &Geometry) -> Self {
        let ranks = group_of.len();
        let mut members = vec![Vec::new(); group_of.iter().max().map_or(0, |last| last + 1)];
        group_of.iter().enumerate().for_each(|(rank, &group)| members[group].push(rank));

        // Every global position means more exchanges, so a group may get up to an eighth more than its share.
        let slabs = |bits: u32| {
            members.iter().scan(0, move |before, group| {
                let start = share(1 << bits, *before, ranks).start;
                *before += group.len();
                Some(start..share(1 << bits, *before, ranks).start)
            })
        };
        let fair = |&bits: &u32| {
            let mut loads = slabs(bits).zip(&members);
            loads.all(|(slabs, group)| 8 * (slabs.end - slabs.start) * ranks as u64 <= (9 * group.len() as u64) << bits)
        };
        let most = width - geometry.min_width();
        let global_bits = (0..most).find(fair).unwrap_or(most);
        let groups: Vec<_> = members.iter().cloned().zip(slabs(global_bits)).collect();

        let even = |&bits: &u32| {
            groups.iter().all(|(ranks, slabs)| {
                let (blocks, ranks) = ((slabs.end - slabs.start) << bits, ranks.len() as u64);
                blocks % ranks == 0 || blocks >= ranks << FAIR_BITS
            })
        };
        let most = width - global_bits - geometry.run_bits;
        let cut_bits = (0..most).find(even).unwrap_or(most);

        let mut blocks = vec![0..0; ranks];
        for (ranks, slabs) in &groups {
            for (index, &rank) in ranks.iter().enumerate() {
                let part = share((slabs.end - slabs.start) << cut_bits, index, ranks.len());
                blocks[rank] = (slabs.start << cut_bits) + part.start..(slabs.start << cut_bits) + part.end;
            }
        }
        let owners = members.into_iter().flatten().filter(|&rank| !blocks[rank].is_empty()).collect();
        Self {
            width,
            global_bits,
            block_bits: width - global_bits - cut_bits,
            groups,
            group_of: group_of.to_vec(),
            blocks,
            owners,
        }
    }

    /// The ranks, ascending, of the group that `rank` is in.
    pub fn group(&self, rank: usize) -> &[usize] {
        &self.groups[self.group_of[rank]].0
    }

    pub fn region(&self, rank: usize) -> Region {
        let (ranks, slabs) = &self.groups[self.group_of[rank]];
        let member = ranks.partition_point(|&other| other < rank);
        Region { slabs: slabs.clone(), local_bits: self.width - self.global_bits, member, members: ranks.len() }
    }

    /// How many amplitudes a rank holds.
    pub fn amplitudes(&self, rank: usize) -> u64 {
        (self.blocks[rank].end - self.blocks[rank].start) << self.block_bits
    }

    /// The rank that holds the amplitude at `index`, and how many come before it there.
    pub fn locate(&self, index: u64) -> (usize, u64) {
        let block = index >> self.block_bits;
        let rank = self.owners[self.owners.partition_point(|&rank| self.blocks[rank].end <= block)];
        (rank, (block - self.blocks[rank].start) << self.block_bits | index & low(self.block_bits))
    }
}

/// The slabs that a rank's group holds.
pub(crate) struct Region {
    slabs: Range<u64>,
    local_bits: u32,
    /// The rank's number within the group, and the size of the group.
    pub member: usize,
    pub members: usize,
}

impl Region {
    /// That of a rank that holds its states whole.
    pub const WHOLE: Self = Self { slabs: 0..1, local_bits: 63, member: 0, members: 1 };

    /// The positions within a slab.
    pub fn local(&self) -> u64 {
        low(self.local_bits)
    }

    pub fn holds(&self, index: u64) -> bool {
        self.slabs.contains(&(index >> self.local_bits))
    }

    /// The first index of each slab that has no bit outside `mask`.
    pub fn slabs(&self, mask: u64) -> impl Iterator<Item = u64> {
        self.slabs.clone().map(|slab| slab << self.local_bits).filter(move |slab| slab & !mask == 0)
    }

    /// How many of the region's indices have no bit outside `mask`, and a function that gives the nth, ascending.
    pub fn indices(&self, mask: u64) -> (u64, impl Fn(u64) -> u64 + use<>) {
        let (slabs, local) = (self.slabs(mask).collect::<Vec<_>>(), mask & self.local());
        let bits = local.count_ones();
        ((slabs.len() as u64) << bits, move |number: u64| slabs[(number >> bits) as usize] | deposit(number, local))
    }
}
