//! Marginal probabilities of a few positions, given the values at others.

use bytemuck::Zeroable;

use super::Gpu;
use super::abi::Weighing;
use super::queue::{Buffer, Grid};
use crate::Error;
use crate::bits::{bit, extract, low, lowest, mask_of, ones};
use crate::state::Question;

/// 2^this threads keep any GPU's memory busy.
const THREAD_BITS: u32 = 19;
/// A thread is not worth starting for fewer than 2^this amplitudes.
const WORK_BITS: u32 = 4;
/// The lowest positions go to neighbouring threads in any case, so that whole sectors of memory are read.
const SECTOR_BITS: u32 = 3;
/// There are at most 2^this partial sums.
const SUM_BITS: u32 = 23;

impl Gpu<'_> {
    /// Each thread adds up one answer of one case over some positions. The *split* positions are added afterwards.
    pub(super) fn marginals(&self, memory: &Buffer, stored: u64, question: &Question) -> Result<Vec<f64>, Error> {
        let Question { given, cases, asked } = *question;
        let (free, columns) = (stored & self.near() & !given, cases.len() << asked.len());
        let answering = free & mask_of(asked.iter().copied());
        let summed = free & !answering;
        let wanted = THREAD_BITS.saturating_sub(cases.len().ilog2() + answering.count_ones());
        let wanted =
            wanted.min(summed.count_ones().saturating_sub(WORK_BITS)).max((summed & low(SECTOR_BITS)).count_ones());
        let split = lowest(summed, wanted.min(SUM_BITS.saturating_sub(columns.next_power_of_two().ilog2())));

        let mut weighing = Weighing { inner: summed & !split, ..Weighing::zeroed() };
        for (digit, position) in ones(answering | split).map(bit).enumerate() {
            weighing.positions[digit] = position;
            weighing.strides[digit] = question.answer(position) as u64 + extract(position, split) * columns as u64;
            weighing.digit_count += 1;
        }
        let sums = self.queue.zeros((columns * size_of::<f64>()) << split.count_ones())?;
        for slab in self.slabs(stored) {
            let held = cases
                .iter()
                .enumerate()
                .filter(|&(_, &case)| case & !stored == 0 && case & !self.near() == slab & given);
            let held: Vec<_> = held
                .map(|(number, case)| [case & self.near(), (number << asked.len() | question.answer(slab)) as u64])
                .collect();
            if !held.is_empty() {
                let (count, held) = (held.len() as u64, self.queue.upload(&held)?);
                let words = [self.address(memory, slab), held.address, count, sums.address];
                // SAFETY: the cases and the free positions are within the slab, and each thread has its own sum.
                unsafe {
                    self.queue.launch(
                        &self.card.weigh,
                        Grid::covering(count << weighing.digit_count),
                        &weighing,
                        &words,
                    )
                }?;
            }
        }
        self.totals(sums, columns)
    }
}
