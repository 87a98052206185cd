//! Marginal probabilities of a few positions, given the values at others.
//!
//! Each thread sums for one outcome under one condition. If those are too few to keep the GPU busy, each value of some
//! *parallel* positions gets threads of its own, and a row of sums. The rows are added last.

use bytemuck::Zeroable;

use super::queue::{Buffer, Grid};
use super::{Gpu, abi};
use crate::Error;
use crate::bits::{bit, extract, low, lowest, mask_of, ones};
use crate::state::Marginals;

/// 2^this threads keep any GPU's memory busy.
const THREAD_BITS: u32 = 19;
/// A thread is not worth starting for fewer than 2^this amplitudes.
const WORK_BITS: u32 = 4;
/// The lowest positions go to neighbouring threads in any case, so that whole sectors of memory are read.
const SECTOR_BITS: u32 = 3;
/// There are at most 2^this partial sums.
const SUM_BITS: u32 = 23;

impl Gpu<'_> {
    pub(super) fn marginals(&self, memory: &Buffer, stored: u64, query: &Marginals) -> Result<Vec<f64>, Error> {
        let (&Marginals { given, conditions, measured }, local) = (query, self.region.local());
        let (free, columns) = (stored & local & !given, conditions.len() << measured.len());
        let summed = free & !mask_of(measured.iter().copied());
        let wanted = THREAD_BITS.saturating_sub(conditions.len().ilog2() + (free & !summed).count_ones());
        let wanted =
            wanted.min(summed.count_ones().saturating_sub(WORK_BITS)).max((summed & low(SECTOR_BITS)).count_ones());
        let parallel = lowest(summed, wanted.min(SUM_BITS.saturating_sub(columns.next_power_of_two().ilog2())));

        let mut described = abi::Marginals { inner: summed & !parallel, ..Zeroable::zeroed() };
        for (digit, position) in ones(free & !described.inner).map(bit).enumerate() {
            described.positions[digit] = position;
            described.strides[digit] = query.outcome(position) as u64 + extract(position, parallel) * columns as u64;
            described.digit_count += 1;
        }
        let sums = self.queue.zeros((columns * size_of::<f64>()) << parallel.count_ones())?;
        for slab in self.region.slabs(stored) {
            let starts: Vec<_> = (0..)
                .zip(conditions)
                .filter(|&(_, index)| index & !stored == 0 && index & !local == slab & given)
                .map(|(number, index)| [index & local, number << measured.len() | query.outcome(slab) as u64])
                .collect();
            if !starts.is_empty() {
                let (count, starts) = (starts.len() as u64, self.queue.upload(&starts)?);
                let words = [self.address(memory, slab), starts.address, count, sums.address];
                let grid = Grid::covering(count << described.digit_count);
                // SAFETY: the conditions and the free positions are within the slab, and each thread has its own sum.
                unsafe { self.queue.launch(&self.card.probabilities, grid, &described, &words) }?;
            }
        }
        self.totals(sums, columns)
    }
}
