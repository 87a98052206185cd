//! Deep and repetitive circuits, against the dense reference. In these, rounding errors can feed on themselves and
//! tiny angles add up, which random circuits do not show.

mod case;
mod motifs;
mod properties;

use std::panic::catch_unwind;

use allhands_sim::Precision;
use rand::prelude::*;

use crate::random::for_seeds;

#[test]
fn repeated_motifs_give_the_right_states() {
    for_seeds(600, |rng| _ = properties::state(rng.random_range(200..3000), rng));
}

#[test]
fn a_hundred_thousand_gates_give_the_right_states() {
    for_seeds(12, |rng| _ = properties::state(100_000, rng));
}

#[test]
fn tiny_angles_add_up() {
    for_seeds(40, |rng| _ = properties::tiny_angles(20_000, rng));
}

#[test]
fn repeated_motifs_give_the_right_gradients() {
    for_seeds(200, |rng| _ = properties::gradient(rng.random_range(10..1000), rng));
}

#[test]
fn repeated_motifs_between_measurements_give_the_right_branches() {
    for_seeds(150, |rng| _ = properties::branches(rng.random_range(200..2000), rng));
}

/// One circuit for each seed. It goes on after a failure, so that one run finds them all.
#[test]
#[ignore = "takes as long as ALLHANDS_TEST_SEEDS asks, such as 0..100000"]
fn soak() {
    let range = std::env::var("ALLHANDS_TEST_SEEDS").expect("ALLHANDS_TEST_SEEDS must be a range, such as 0..100000");
    let (start, end) = range.split_once("..").expect("ALLHANDS_TEST_SEEDS must be a range, such as 0..100000");
    let (mut reports, mut failures) = (Vec::new(), Vec::new());
    for seed in start.parse::<u64>().unwrap()..end.parse().unwrap() {
        let report = catch_unwind(|| {
            let rng = &mut StdRng::seed_from_u64(seed);
            let gates =
                if rng.random_ratio(1, 200) { 100_000 } else { 10_f64.powf(rng.random_range(2.0..3.5)) as usize };
            match seed % 20 {
                0..13 => properties::state(gates, rng),
                13 => properties::tiny_angles(gates.max(10_000), rng),
                14..17 => properties::gradient(gates, rng),
                _ => properties::branches(gates, rng),
            }
        });
        match report {
            Ok(report) => reports.push((seed, report)),
            Err(_) => {
                eprintln!("the property fails with seed {seed}");
                failures.push(seed);
            }
        }
    }
    for precision in [Precision::F64, Precision::F32] {
        let passed: Vec<_> = reports.iter().filter(|(_, report)| report.precision == precision).collect();
        let Some((seed, worst)) = passed.iter().max_by(|a, b| a.1.error.total_cmp(&b.1.error)) else { continue };
        let most = passed.iter().map(|(_, report)| report.gates).max().unwrap();
        println!(
            "{precision}: {} circuits passed, of up to {most} gates; the worst error is {:.1e}, with seed {seed}",
            passed.len(),
            worst.error
        );
    }
    assert!(failures.is_empty(), "{} circuits fail, with seeds {failures:?}", failures.len());
}
