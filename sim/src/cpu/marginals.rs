//! Marginal probabilities of a few positions, given the values at others.
//!
//! Conditions that differ only in lanes form a *family*, which reads the same vectors. A *job* is one family and one
//! value of some of the free positions. It sums over the rest into bins, which it then adds up by outcome.

use super::kernels::{Kernels, Operands, ProductLoop};
use super::view::View;
use super::{THREADED_BITS, ThreadPool};
use crate::bits::{bit, deposit, extract, low, lowest, mask_of, subsets};
use crate::state::Marginals;

/// A job has bins for at most this many measured positions, so that its sums stay in the first-level cache.
const BIN_BITS: u32 = 5;
/// With 2^this jobs or more, fixed shares load the workers evenly.
const JOB_BITS: u32 = 9;

/// See [`Engine::probabilities`](crate::state::Engine::probabilities).
pub(super) fn probabilities(
    kernels: &Kernels,
    pool: &ThreadPool,
    view: &View,
    stored: u64,
    query: &Marginals,
) -> Vec<f64> {
    let Marginals { given, conditions, measured } = *query;
    let (lanes, lane_count) = (low(kernels.lane_bits), 1 << kernels.lane_bits);
    let (in_block, global) = (low(view.blocks.block_bits), stored & !view.region.local());

    // Sorting also puts together the families that are close in memory.
    let mut order: Vec<usize> = (0..conditions.len()).filter(|&number| conditions[number] & !stored == 0).collect();
    order.sort_unstable_by_key(|&number| conditions[number]);
    let families: Vec<_> = order.chunk_by(|&a, &b| conditions[a] & !lanes == conditions[b] & !lanes).collect();

    let (free, measured_mask) = (stored & !(given | lanes), mask_of(measured.iter().copied()));
    // In long sums the two lowest positions always get bins, so that consecutive additions go to different sums.
    let mut binned = lowest(free & in_block, if (free & !measured_mask).count_ones() > 4 { 2 } else { 0 });
    binned |= lowest(free & in_block & measured_mask & !binned, BIN_BITS);
    // The positions that select a job: the global ones, the measured ones without bins, and more if jobs are few.
    let mut outer = free & (measured_mask | global) & !binned;
    for position in (0..64).rev().filter(|&position| free & !binned & bit(position) != 0) {
        let large = (free & !outer).count_ones() > BIN_BITS + 4;
        outer |= if large && families.len() << outer.count_ones() < 1 << JOB_BITS { bit(position) } else { 0 };
    }
    let inner = free & !outer;
    let products = ProductLoop::new(kernels, inner & in_block, |position| extract(position, binned) as usize, 0, false);

    // A job's bins and lanes are added up into the few outcomes that they can tell apart.
    let in_job = (binned | lanes) & measured_mask;
    let outcomes: Vec<_> = subsets(in_job).map(|index| query.outcome(index)).collect();
    let [bin_outcomes, lane_outcomes] =
        [binned, lanes].map(|mask| subsets(mask).map(|index| extract(index, in_job) as usize).collect::<Vec<_>>());
    let free_lanes: Vec<_> = subsets(lanes & !given).collect();

    let family = |job: u64| families[(job >> outer.count_ones()) as usize];
    let first_index = |job: u64| conditions[family(job)[0]] & !lanes | deposit(job, outer);
    // If no global position is stored, one group has all the jobs, and they need not be listed.
    let jobs = (families.len() as u64) << outer.count_ones();
    let listed =
        (global != 0).then(|| (0..jobs).filter(|&job| view.region.holds(first_index(job))).collect::<Vec<_>>());
    let count = listed.as_ref().map_or(if view.region.holds(0) { jobs } else { 0 }, |listed| listed.len() as u64);
    let parts = pool.run((families.len() as u64) << (free | lanes).count_ones() >> THREADED_BITS != 0, |worker| {
        let (mut sums, mut totals) = (vec![0.0; lane_count << binned.count_ones()], vec![0.0; outcomes.len()]);
        let mut found = Vec::with_capacity(outcomes.len() * conditions.len());
        for job in view.share(count, &worker).map(|nth| listed.as_ref().map_or(nth, |listed| listed[nth as usize])) {
            let first = first_index(job);
            sums.fill(0.0);
            for block in subsets(inner & !in_block) {
                let amplitudes = view.blocks.address(first | block).cast_const();
                let from = Operands { amplitudes, partners: amplitudes, bin: 0 };
                // SAFETY: the amplitudes are stored and in this group, nobody writes while the group reads, and the
                // bins are those of `binned`.
                unsafe { kernels.sum_products(&products, from, &mut sums) };
            }
            let base = query.outcome(first);
            for &number in family(job) {
                for (bin, bin_outcome) in sums.chunks(lane_count).zip(&bin_outcomes) {
                    for lane in free_lanes.iter().map(|lane| (lane | conditions[number] & lanes) as usize) {
                        totals[bin_outcome | lane_outcomes[lane]] += bin[lane];
                    }
                }
                let entries = outcomes.iter().map(|outcome| number << measured.len() | base | outcome);
                found.extend(entries.zip(totals.iter_mut().map(std::mem::take)));
            }
        }
        found
    });
    let mut weights = vec![0.0; conditions.len() << measured.len()];
    parts.into_iter().flatten().for_each(|(entry, weight)| weights[entry] += weight);
    weights
}
