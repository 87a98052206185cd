//! What whole runs cannot reach: layouts far larger than any test could allocate, and faults that no circuit causes.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use allhands::Communicator;

use super::marginals::probabilities;
use super::view::View;
use super::{Cpu, Kernels, ThreadPool};
use crate::Error;
use crate::bits::{Condition, bit, low, mask_of, subsets};
use crate::lower::{Batch, Op, Phase};
use crate::precision::{Line, Precision};
use crate::state::{Engine, Environment, Executor, Marginals, Partition, Team, descend};

const WIDTH: u32 = 40;

fn kernels() -> Kernels {
    Kernels::new(Precision::F64, 512)
}

/// `sizes` ranks in each group, numbered round the groups, so that a group's ranks are not consecutive.
fn partition(sizes: &[usize]) -> Partition {
    let rounds = 0..sizes.iter().copied().max().unwrap();
    let group_of: Vec<_> =
        rounds.flat_map(|round| (0..sizes.len()).filter(move |&group| round < sizes[group])).collect();
    Partition::new(WIDTH, &group_of, &kernels().geometry(256 << 10))
}

#[test]
fn forty_qubits_are_partitioned_evenly_and_each_amplitude_has_one_address() {
    for sizes in [&[1][..], &[3], &[6], &[2, 2], &[1, 1, 1], &[3, 1, 2], &[8; 64], &[1; 512], &[5; 7]] {
        let (partition, ranks) = (partition(sizes), sizes.iter().sum::<usize>());
        assert_eq!((0..ranks).map(|rank| partition.amplitudes(rank)).sum::<u64>(), 1 << WIDTH);
        for rank in 0..ranks {
            assert!(partition.amplitudes(rank) as f64 <= 1.17 * (1_u64 << WIDTH) as f64 / ranks as f64, "{sizes:?}");
            let first = partition.blocks[rank].start << partition.block_bits;
            // The addresses are only computed, so any start will do.
            let tile_counter = AtomicU64::new(0);
            let view = View::partitioned(
                &partition,
                rank,
                |owner| std::ptr::without_provenance_mut(owner << 48),
                16,
                &tile_counter,
            );
            for offset in [0, partition.amplitudes(rank) / 3, partition.amplitudes(rank) - 1] {
                assert_eq!(partition.locate(first + offset), (rank, offset));
                assert_eq!(view.blocks.address(first + offset).addr(), (rank << 48) + 16 * offset as usize);
                assert!(view.region.holds(first + offset));
            }
        }
    }
}

/// The draws `(n + 0.5) / count`, which give each outcome exactly its share.
fn even_draws(count: u32) -> Vec<f64> {
    (0..count).map(|draw| (f64::from(draw) + 0.5) / f64::from(count)).collect()
}

#[test]
fn forty_qubits_are_sampled_in_logical_order_wherever_they_are_stored() {
    // Outcomes and their weights, in sixteenths.
    let outcomes = BTreeMap::from([(0, 4), (1 << 32, 1), (1 << 32 | 1, 2), (0xA5_0000_5A5A, 1), (low(WIDTH), 8)]);
    let positions: Vec<u32> = (0..WIDTH).map(|digit| (digit * 17 + 5) % WIDTH).collect();
    let index = |outcome: u64| {
        mask_of((0..WIDTH).filter(|digit| outcome >> (WIDTH - 1 - digit) & 1 == 1).map(|d| positions[d as usize]))
    };
    let weights = |query: &Marginals| {
        let mut weights = vec![0.0; query.conditions.len() << query.measured.len()];
        for (index, weight) in outcomes.iter().map(|(&outcome, &weight)| (index(outcome), weight)) {
            if let Some(condition) = query.conditions.iter().position(|&condition| condition == index & query.given) {
                weights[query.measured.iter().fold(condition, |entry, at| entry << 1 | (index >> at & 1) as usize)] +=
                    weight as f64;
            }
        }
        Ok(weights)
    };
    let samples = descend(&positions, 3, low(WIDTH), &even_draws(16), weights).unwrap();
    assert_eq!(samples.iter().map(|sample| (sample.outcome, sample.shots)).collect::<BTreeMap<_, _>>(), outcomes);
}

#[test]
fn ranks_together_read_each_amplitude_of_a_forty_qubit_layout_once() {
    // Only the first run of some blocks is stored, so one run stands in for each block.
    let (kernels, sizes) = (kernels(), [3, 1, 2]);
    let (partition, run_bits) = (partition(&sizes), kernels.geometry(256 << 10).run_bits);
    let high = low(WIDTH) & !low(partition.block_bits) & !bit(WIDTH - 2);
    let stored = high | low(run_bits);
    let mut runs: BTreeMap<u64, Vec<Line>> =
        subsets(high).map(|index| (index, vec![Line::ZERO; (16 << run_bits) / Line::BYTES])).collect();
    let possible = [0, bit(partition.block_bits), bit(WIDTH - 1), high];
    possible.iter().for_each(|index| kernels.precision.write(&[1.0.into()], 0, runs.get_mut(index).unwrap()));

    let weights = |query: &Marginals| {
        let mut total = vec![0.0; query.conditions.len() << query.measured.len()];
        for rank in 0..sizes.iter().sum() {
            let tile_counter = AtomicU64::new(0);
            let mut view = View::partitioned(&partition, rank, |_| std::ptr::null_mut(), 16, &tile_counter);
            for (&index, run) in &runs {
                if view.region.holds(index) {
                    view.blocks.starts[(index >> partition.block_bits) as usize] = run.as_ptr().cast_mut().cast();
                }
            }
            let own = probabilities(&kernels, &ThreadPool::new(1), &view, stored, query);
            total.iter_mut().zip(own).for_each(|(sum, part)| *sum += part);
        }
        Ok(total)
    };
    let positions: Vec<u32> = (0..WIDTH).rev().collect();
    let samples = descend(&positions, kernels.lane_bits, stored, &even_draws(100), weights).unwrap();
    let found: Vec<_> = samples.iter().map(|sample| (sample.outcome, sample.shots, sample.weight)).collect();
    assert_eq!(found, possible.map(|index| (index, 25, 1.0)));
}

#[test]
fn no_rank_works_in_buffers_of_other_lengths_than_its_partition_gives() {
    let refused = allhands::spawn(2, |comm| {
        on_cpu(&comm, Precision::F64, 12 + comm.rank() as u32, &[0, 0], |Executor { engine }| {
            matches!(engine.with_view(&mut engine.allocate(0, false).unwrap(), |_| ()), Err(Error::DifferentPlans))
        })
    });
    assert_eq!(refused.unwrap(), [true; 2]);
}

/// Calls `test` with an executor for states of `width` qubits, partitioned among groups of the ranks.
fn on_cpu<R>(
    comm: &Communicator,
    precision: Precision,
    width: u32,
    groups: &[usize],
    test: impl Fn(Executor<Cpu>) -> R,
) -> R {
    let (kernels, thread_pool) = (Kernels::new(precision, 512), &ThreadPool::new(1));
    let geometry = kernels.geometry(1 << 12);
    let partition = &Partition::new(width, groups, &geometry);
    let env = &Environment::new(comm, precision, geometry, &thread_pool.planner, Some(Team { comm, partition }));
    test(Executor { engine: Cpu { env, kernels, thread_pool } })
}

/// Whether each way of reading accepts a state of 12 qubits after a faulty operation has scaled it by `factor`.
fn verdicts(executor: Executor<Cpu>, factor: f64) -> [bool; 6] {
    let fault = Op::Phase(Phase { when: Condition::default().and(0, true), factor: factor.into() });
    let ops = (0..12).map(|slot| Op::Rotate { slot, tan: 0.7 }).chain([fault]).collect();
    let state = &mut executor.allocate().unwrap();
    executor.apply(state, &Batch { restart: false, ops, slots: 12, freed: 0, norm: [1.0; 2] }, &|_| {}).unwrap();
    let results = [
        executor.normalise(state),
        executor.sample(state, &[3, 1], &[0.5]).map(drop),
        executor.sample_unsorted(state, &[3, 1], [0.5].into_iter()).map(drop),
        executor.probabilities(state, &[2]).map(drop),
        executor.most_likely(state, &[2], 1).map(drop),
        executor.expect(state, &[]).map(drop),
    ];
    results.map(|result| !matches!(result, Err(Error::BrokenState { .. })))
}

#[test]
fn every_reading_refuses_a_broken_state_on_every_rank() {
    for (precision, unexplained) in [(Precision::F64, 1e-10), (Precision::F32, 1e-3)] {
        for factor in [1.0, 1.0 + unexplained, 1.0 - unexplained, 0.0, f64::NAN, f64::INFINITY] {
            let rank = |comm| on_cpu(&comm, precision, 12, &[0, 1, 2], |executor| verdicts(executor, factor));
            assert_eq!(allhands::spawn(3, rank).unwrap(), [[factor == 1.0; 6]; 3], "{precision}, scaled by {factor}");
        }
    }
}
