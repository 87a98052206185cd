//! What is fixed for a run's states before any exists. Plans and forecasts need no more than this.

use std::cell::Cell;

use allhands::Communicator;

use super::partition::{Partition, Region};
use crate::bits::{low, lowest};
use crate::lower::Batch;
use crate::plan::{Exchange, Geometry, Layout, Pass, Planner, Stage};
use crate::{Device, Precision};

/// An exchange and the pass after it are cut into at most 2^this *slices*, so that messages overlap computing.
const SLICE_BITS: u32 = 3;
/// A slice keeps at least 2^this tiles.
const SLICE_TILE_BITS: u32 = 2;

/// The ranks that share a state.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub comm: &'a Communicator,
    pub partition: &'a Partition,
}

pub(crate) struct Environment<'a> {
    /// All ranks of the run, whether or not they share the states. Traces are recorded on it.
    pub all_ranks: &'a Communicator,
    pub precision: Precision,
    pub geometry: Geometry,
    planner: &'a Planner,
    /// Without one, each rank has its states whole.
    pub team: Option<Team<'a>>,
    /// The amplitude bytes that this rank has sent in messages.
    pub bytes_sent: Cell<u64>,
}

impl<'a> Environment<'a> {
    pub fn new(
        all_ranks: &'a Communicator,
        precision: Precision,
        geometry: Geometry,
        planner: &'a Planner,
        team: Option<Team<'a>>,
    ) -> Self {
        let global_bits = team.map_or(0, |team| team.partition.global_bits);
        Self {
            all_ranks,
            precision,
            geometry: Geometry { global_bits, ..geometry },
            planner,
            team,
            bytes_sent: Cell::new(0),
        }
    }

    /// The part of a state that this rank's group holds.
    pub fn region(&self) -> Region {
        self.team.map_or(Region::WHOLE, |team| team.partition.region(team.comm.rank()))
    }

    /// The memory of a rank's tiles and chunks. A GPU keeps its tiles on the chip.
    pub fn buffer_bytes(&self, threads: usize, gradient: bool) -> u64 {
        let Geometry { global_bits, chunk_bits, tile_bits, device, .. } = self.geometry;
        let width = self.team.map_or(0, |team| team.partition.width);
        let chunks = if global_bits > 0 { 2 << chunk_bits.min(width) } else { 0 };
        let tiles =
            if device == Device::Cpu { (threads as u64) << (tile_bits.min(width) + u32::from(gradient)) } else { 0 };
        (chunks + tiles) * self.precision.amplitude_bytes() as u64
    }

    /// The positions below this are contiguous in memory.
    pub fn block_bits(&self) -> u32 {
        self.team.map_or(63, |team| team.partition.block_bits)
    }

    /// The stored positions, from the lowest and at most `most`, that are contiguous in memory.
    pub fn contiguous(&self, stored: u64, most: u32) -> u64 {
        low(stored.trailing_ones().min(self.block_bits()).min(most))
    }

    /// How many amplitudes come before the one at `index` in this rank's memory, if it is there.
    pub fn offset(&self, index: u64) -> Option<u64> {
        let Some(Team { comm, partition }) = self.team else { return Some(index) };
        Some(partition.locate(index)).filter(|at| at.0 == comm.rank()).map(|at| at.1)
    }

    /// The stages that apply `batch`. `layout` and `gain` are updated to what they leave.
    pub fn plan(&self, batch: &Batch, layout: &mut Layout, gain: &mut f64) -> Vec<Stage> {
        let stages = self.planner.plan(&batch.ops, layout, gain, &self.geometry);
        layout.release(batch.freed, &self.geometry);
        stages
    }

    /// The positions whose values select a slice: a few across which neither stage moves any amplitude.
    pub fn slicing(&self, exchange: &Exchange, pass: &Pass) -> u64 {
        let unmoved = pass.outer() & exchange.stored & !exchange.moved() & low(self.block_bits());
        unmoved & !lowest(unmoved, unmoved.count_ones().saturating_sub(SLICE_BITS).max(SLICE_TILE_BITS))
    }
}
