//! Layouts far larger than any test could allocate, on a stand-in for the storage.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use super::marginals::marginals;
use super::view::View;
use super::{Cpu, Kernels, ThreadPool};
use crate::Error;
use crate::bits::{bit, low, mask_of, subsets};
use crate::precision::{Line, Precision};
use crate::state::{Engine, Environment, Partition, Question, Team, descend};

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
fn forty_qubits_are_dealt_fairly_and_each_amplitude_has_one_address() {
    for sizes in [&[1][..], &[3], &[6], &[2, 2], &[1, 1, 1], &[3, 1, 2], &[8; 64], &[1; 512], &[5; 7]] {
        let (partition, ranks) = (partition(sizes), sizes.iter().sum::<usize>());
        assert_eq!((0..ranks).map(|rank| partition.amplitudes(rank)).sum::<u64>(), 1 << WIDTH);
        for rank in 0..ranks {
            assert!(partition.amplitudes(rank) as f64 <= 1.17 * (1_u64 << WIDTH) as f64 / ranks as f64, "{sizes:?}");
            let first = partition.blocks[rank].start << partition.block_bits;
            // The addresses are only computed, so any start will do.
            let claims = AtomicU64::new(0);
            let view =
                View::partitioned(&partition, rank, |owner| std::ptr::without_provenance_mut(owner << 48), 16, &claims);
            for offset in [0, partition.amplitudes(rank) / 3, partition.amplitudes(rank) - 1] {
                assert_eq!(partition.locate(first + offset), (rank, offset));
                assert_eq!(view.blocks.address(first + offset).addr(), (rank << 48) + 16 * offset as usize);
                assert!(view.holds(first + offset));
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
    let weigh = |question: &Question| {
        let mut weights = vec![0.0; question.cases.len() << question.asked.len()];
        for (index, weight) in outcomes.iter().map(|(&outcome, &weight)| (index(outcome), weight)) {
            if let Some(case) = question.cases.iter().position(|&case| case == index & question.given) {
                weights[question.asked.iter().fold(case, |entry, at| entry << 1 | (index >> at & 1) as usize)] +=
                    weight as f64;
            }
        }
        Ok(weights)
    };
    let samples = descend(&positions, 3, low(WIDTH), &even_draws(16), weigh).unwrap();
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
    possible.iter().for_each(|index| kernels.write_ground_state(runs.get_mut(index).unwrap()));

    let weigh = |question: &Question| {
        let mut total = vec![0.0; question.cases.len() << question.asked.len()];
        for rank in 0..sizes.iter().sum() {
            let claims = AtomicU64::new(0);
            let mut view = View::partitioned(&partition, rank, |_| std::ptr::null_mut(), 16, &claims);
            for (&index, run) in &runs {
                if view.holds(index) {
                    view.blocks.starts[(index >> partition.block_bits) as usize] = run.as_ptr().cast_mut().cast();
                }
            }
            let own = marginals(&kernels, &ThreadPool::new(1), &view, stored, question);
            total.iter_mut().zip(own).for_each(|(sum, part)| *sum += part);
        }
        Ok(total)
    };
    let positions: Vec<u32> = (0..WIDTH).rev().collect();
    let samples = descend(&positions, kernels.lane_bits, stored, &even_draws(100), weigh).unwrap();
    let found: Vec<_> = samples.iter().map(|sample| (sample.outcome, sample.shots, sample.weight)).collect();
    assert_eq!(found, possible.map(|index| (index, 25, 1.0)));
}

#[test]
fn no_rank_works_in_buffers_of_other_lengths_than_it_has_dealt() {
    let refused = allhands::spawn(2, |comm| {
        let (kernels, thread_pool) = (kernels(), ThreadPool::new(1));
        let geometry = kernels.geometry(1 << 12);
        let partition = Partition::new(12 + comm.rank() as u32, &[0, 0], &geometry);
        let env = Environment::new(
            &comm,
            Precision::F64,
            geometry,
            &thread_pool.planner,
            Some(Team { comm: &comm, partition: &partition }),
        );
        let cpu = Cpu { env: &env, kernels, thread_pool: &thread_pool };
        matches!(cpu.visit(&mut cpu.allocate(partition.width).unwrap(), |_| ()), Err(Error::DifferentPlans))
    });
    assert_eq!(refused.unwrap(), [true; 2]);
}
