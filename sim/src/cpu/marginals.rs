//! Marginal probabilities of a few positions, given the values at others.

use super::kernels::{Kernels, Operands, ProductLoop};
use super::view::View;
use super::{THREADED_BITS, ThreadPool};
use crate::bits::{bit, deposit, extract, low, lowest, mask_of, subsets};
use crate::state::Question;

/// A job keeps sums for at most this many positions above the lanes, so that they stay in the first-level cache.
const BIN_BITS: u32 = 5;
/// With this many jobs or more, a fixed split among the workers is even.
const JOB_BITS: u32 = 9;

/// This rank's part of the weight of each answer in each case, the answers varying fastest.
pub(super) fn marginals(
    kernels: &Kernels,
    thread_pool: &ThreadPool,
    view: &View,
    stored: u64,
    question: &Question,
) -> Vec<f64> {
    let Question { given, cases, asked } = *question;
    let (lanes, lane_count) = (low(kernels.lane_bits), 1 << kernels.lane_bits);
    let answer = |index: u64| question.answer(index);

    // Cases that differ only in lanes read the same vectors, and those that are near in memory are read together.
    let mut order: Vec<usize> = (0..cases.len()).filter(|&case| cases[case] & !stored == 0).collect();
    order.sort_unstable_by_key(|&case| cases[case]);
    let families: Vec<_> = order.chunk_by(|&a, &b| cases[a] & !lanes == cases[b] & !lanes).collect();

    let free = stored & !(given | lanes);
    let asked_mask = mask_of(asked.iter().copied());
    let in_block = low(view.blocks.block_bits);
    // In long sums the lowest two positions get bins in any case, so that consecutive additions do not wait.
    let mut binned = lowest(free & in_block, if (free & !asked_mask).count_ones() > 4 { 2 } else { 0 });
    binned |= lowest(free & in_block & asked_mask & !binned, BIN_BITS);
    let mut split = free & (asked_mask | view.far()) & !binned;
    for position in (0..64).rev().filter(|&position| free & !binned & bit(position) != 0) {
        let large = (free & !split).count_ones() > BIN_BITS + 4;
        split |= if large && families.len() << split.count_ones() < 1 << JOB_BITS { bit(position) } else { 0 };
    }
    let inner = free & !split;
    let tally =
        ProductLoop::new(kernels, inner & in_block, |position| extract(bit(position), binned) as usize, 0, false);

    // A job's sums are folded into the few answers that they can tell apart.
    let local = (binned | lanes) & asked_mask;
    let answers: Vec<_> = subsets(local).map(answer).collect();
    let bin_answers: Vec<_> = subsets(binned).map(|index| extract(index, local) as usize).collect();
    let lane_answers: Vec<_> = subsets(lanes).map(|lane| extract(lane, local) as usize).collect();
    let free_lanes: Vec<_> = subsets(lanes & !given).collect();

    let jobs = (families.len() as u64) << split.count_ones();
    let worthwhile = (families.len() as u64) << (free | lanes).count_ones() >> THREADED_BITS != 0;
    let parts = thread_pool.run(worthwhile, |worker| {
        let (mut sums, mut folded) = (vec![0.0; lane_count << binned.count_ones()], vec![0.0; answers.len()]);
        let mut found = Vec::with_capacity(answers.len() * cases.len());
        // Only the group's own jobs are shared out.
        let index = |job: u64| cases[families[(job >> split.count_ones()) as usize][0]] & !lanes | deposit(job, split);
        let own: Vec<_> = if view.far() & stored == 0 {
            Vec::new()
        } else {
            (0..jobs).filter(|&job| view.holds(index(job))).collect()
        };
        let count = if view.far() & stored != 0 {
            own.len() as u64
        } else if view.holds(0) {
            jobs
        } else {
            0
        };
        for job in view.share(count, &worker).map(|number| own.get(number as usize).copied().unwrap_or(number)) {
            let start = index(job);
            sums.fill(0.0);
            for block in subsets(inner & !in_block) {
                let amplitudes = view.blocks.address(start | block).cast_const();
                // SAFETY: the amplitudes are stored and in this group, nobody writes during a reading visit, and the
                // bins are those of `binned`.
                unsafe { kernels.tally(&tally, Operands { amplitudes, partners: amplitudes, bin: 0 }, &mut sums) };
            }
            let base = answer(start);
            for &case in families[(job >> split.count_ones()) as usize] {
                for (bin, bin_answer) in sums.chunks(lane_count).zip(&bin_answers) {
                    for lane in free_lanes.iter().map(|lane| (lane | cases[case] & lanes) as usize) {
                        folded[bin_answer | lane_answers[lane]] += bin[lane];
                    }
                }
                let entries = answers.iter().map(|answer| case << asked.len() | base | answer);
                found.extend(entries.zip(folded.iter_mut().map(std::mem::take)));
            }
        }
        found
    });
    let mut weights = vec![0.0; cases.len() << asked.len()];
    parts.into_iter().flatten().for_each(|(entry, weight)| weights[entry] += weight);
    weights
}
