//! Exact sums, dot products and tallies beside their plain, vectorised forms, on one core.
//!
//!     cargo bench -p allhands-benches --bench exact -- [FILTER]
//!
//! Target: on large arrays an exact sum takes at most 3 times as long as the plain one.

use std::hint::black_box;
use std::time::Duration;

use allhands::exact::{self, Accumulator, Tally};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use fearless_simd::{Level, dispatch};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// From the first-level cache to main memory.
const LENS: [usize; 4] = [1 << 10, 1 << 16, 1 << 20, 1 << 25];
/// How many decades the magnitudes are spread over.
const DECADES: [i32; 4] = [6, 30, 90, 600];
/// Enough independent sums to fill the widest vector units.
const LANES: usize = 32;

fn values(len: usize, decades: i32) -> Vec<f64> {
    let mut random = SmallRng::seed_from_u64(len as u64);
    let powers: Vec<f64> =
        (-decades / 2..decades / 2).flat_map(|power| [1.0, -1.0].map(|sign| sign * 10f64.powi(power))).collect();
    (0..len).map(|_| random.random_range(1.0..10.0) * powers[random.random_range(0..powers.len())]).collect()
}

/// Sums `term` over pairs of elements, in any order. The lengths are a multiple of [`LANES`].
fn plain<T: Copy + Default + std::ops::AddAssign>(left: &[T], right: &[T], term: impl Fn(T, T) -> T) -> [T; LANES] {
    dispatch!(Level::new(), _simd => {
        let mut sums = [T::default(); LANES];
        for (left, right) in left.as_chunks::<LANES>().0.iter().zip(right.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                sums[lane] += term(left[lane], right[lane]);
            }
        }
        sums
    })
}

fn exact_sum<T: exact::Float>(values: &[T]) -> T {
    let mut sum = Accumulator::new();
    sum.add_slice(values);
    sum.round()
}

fn measure<R>(criterion: &mut Criterion, group: &str, name: &str, len: usize, mut run: impl FnMut() -> R) {
    let mut group = criterion.benchmark_group(group);
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(len as u64));
    group.bench_function(BenchmarkId::new(name, len), |bencher| bencher.iter(&mut run));
}

fn sums(criterion: &mut Criterion) {
    let comm = allhands::init().unwrap();
    for len in LENS {
        let narrow = values(len, DECADES[0]);
        measure(criterion, "sum", "plain", len, || plain(black_box(&narrow), &narrow, |value, _| value));
        for decades in DECADES {
            let values = values(len, decades);
            measure(criterion, "sum", &format!("exact-{decades}-decades"), len, || exact_sum(black_box(&values)));
        }
        let singles: Vec<f32> = narrow.iter().map(|&value| value as f32).collect();
        measure(criterion, "sum-f32", "plain", len, || plain(black_box(&singles), &singles, |value, _| value));
        measure(criterion, "sum-f32", "exact", len, || exact_sum(black_box(&singles)));
        let other: Vec<f64> = narrow.iter().rev().copied().collect();
        measure(criterion, "dot", "plain", len, || plain(black_box(&narrow), &other, |left, right| left * right));
        measure(criterion, "dot", "exact", len, || exact::dot(&comm, black_box(&narrow), &other).unwrap());
    }
}

fn tallies(criterion: &mut Criterion) {
    let mut random = SmallRng::seed_from_u64(0);
    for bins in [1 << 8, 1 << 20] {
        let scores = values(1 << 20, DECADES[0]).into_iter().map(|score| (random.random_range(0..bins), score));
        let (scores, group) = (scores.collect::<Vec<(usize, f64)>>(), format!("tally-{bins}-bins"));
        let (mut sums, mut tally) = (vec![0.0; bins], Tally::new(bins));
        measure(criterion, &group, "plain", scores.len(), || {
            scores.iter().for_each(|&(bin, score)| sums[bin] += score);
            black_box(&mut sums);
        });
        measure(criterion, &group, "exact", scores.len(), || {
            scores.iter().for_each(|&(bin, score)| tally.add(bin, score))
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(300));
    targets = sums, tallies
}
criterion_main!(benches);
