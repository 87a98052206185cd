//! Circuits without mid-circuit measurement, against the dense reference.

use allhands_sim::{Circuit, Error, Precision, Simulator, Tuning};
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};
use crate::reference;

fn assert_matches_reference(circuit: &reference::Circuit, rng: &mut StdRng) {
    let (qubits, setup) = (circuit.qubits(), Setup::random(rng));
    let (precision, tolerance) = *[(Precision::F64, 1e-11), (Precision::F32, 2e-5)].choose(rng).unwrap();
    let strings: Vec<_> = (0..6).map(|_| random::pauli_string(qubits, rng)).collect();
    let outcome = setup.run(&circuit.parsed(), |run| {
        run.precision(precision).shots(50).amplitudes(0..1 << qubits).observe(strings.clone())
    });

    let state = reference::final_state(circuit, &[]);
    let distance = reference::distance(&state, &outcome.amplitudes);
    assert!(distance < tolerance, "off by {distance} in {precision} on {qubits} qubits under {setup:?}");
    for (string, value) in strings.iter().zip(&outcome.expectations) {
        let expected = reference::expectation(&state, string);
        assert!((value - expected).abs() < tolerance, "<{string}> is {value}, not {expected}, under {setup:?}");
    }
    for (key, _) in outcome.counts.iter() {
        assert!(state[usize::from_str_radix(key, 2).unwrap()].norm_sqr() > 1e-12, "{key} is impossible");
    }
}

#[test]
fn narrow_random_circuits_match_the_reference() {
    for_seeds(600, |rng| {
        let circuit = random::circuit(rng.random_range(1..=11), rng.random_range(0..150), rng);
        assert_matches_reference(&circuit, rng);
    });
}

#[test]
fn random_circuits_just_wide_enough_for_thorough_lowering_match_the_reference() {
    for_seeds(150, |rng| assert_matches_reference(&random::circuit(12, rng.random_range(0..100), rng), rng));
}

#[test]
fn wide_random_circuits_match_the_reference() {
    for_seeds(40, |rng| {
        let circuit = random::circuit(rng.random_range(12..=17), rng.random_range(0..160), rng);
        assert_matches_reference(&circuit, rng);
    });
}

#[test]
fn reversible_logic_spelt_with_rotations_matches_the_reference() {
    for_seeds(40, |rng| {
        let mut circuit = reference::Circuit::new(14);
        (0..14).for_each(|qubit| _ = circuit.u(rng.random::<f64>(), 1.0, 2.0, qubit));
        let mut order: Vec<usize> = (0..14).collect();
        for _ in 0..40 {
            order[..rng.random_range(3..=14)].shuffle(rng);
            let (a, b, c) = (order[0], order[1], order[2]);
            match rng.random_range(0..8) {
                0 => circuit.ry(rng.random::<f64>(), a).x(b),
                1 => circuit.ccx(a, b, c),
                2..4 => circuit.h(b).cz(a, b).h(b),
                // The target's Hadamard gates have cancelled between flips that cannot be moved together.
                4 => circuit.h(b).cz(a, b).cx(c, a).ccx(order[3], a, c).cz(c, b).cx(a, c).cz(a, b).h(b),
                _ => random::toffoli_in_clifford_and_t(&mut circuit, a, b, c),
            };
        }
        assert_matches_reference(&circuit, rng);
    });
}

#[test]
fn circuits_longer_than_the_planner_looks_ahead_match_the_reference() {
    for_seeds(3, |rng| {
        let mut circuit = random::circuit(10, 50, rng);
        for _ in 0..5000 {
            circuit.cp(rng.random::<f64>(), rng.random_range(0..5), rng.random_range(5..10));
        }
        (0..60).for_each(|_| random::add_gates(&mut circuit, 60, rng));
        assert_matches_reference(&circuit, rng);
    });
}

#[test]
fn many_strings_at_once_match_the_reference() {
    for_seeds(4, |rng| {
        let circuit = random::circuit(13, 80, rng);
        let strings: Vec<_> = (0..300).map(|_| random::pauli_string(13, rng)).collect();
        let outcome = Setup::random(rng).run(&circuit.parsed(), |run| run.shots(0).observe(strings.clone()));
        let state = reference::final_state(&circuit, &[]);
        for (string, value) in strings.iter().zip(outcome.expectations) {
            assert!((value - reference::expectation(&state, string)).abs() < 1e-11, "<{string}>");
        }
    });
}

#[test]
fn marginals_and_the_most_likely_outcomes_are_exact() {
    for_seeds(25, |rng| {
        let qubits = rng.random_range(1..=18);
        let (circuit, wanted) = (random::circuit(qubits, 40, rng), rng.random_range(1..40));
        let chosen = (0..qubits).sample(rng, 5);
        let outcome = Setup::random(rng).run(&circuit.parsed(), |run| run.marginal(chosen.clone()).most_likely(wanted));

        let mut exact: Vec<f64> =
            reference::final_state(&circuit, &[]).iter().map(|amplitude| amplitude.norm_sqr()).collect();
        let mut marginal = vec![0.0; 1 << chosen.len()];
        for (index, probability) in exact.iter().enumerate() {
            marginal[chosen.iter().rev().fold(0, |value, qubit| value << 1 | index >> qubit & 1)] += probability;
        }
        assert!(
            outcome.marginal.len() == marginal.len()
                && outcome.marginal.iter().zip(marginal).all(|(a, b)| (a - b).abs() < 1e-11)
        );
        assert!(
            outcome
                .most_likely
                .iter()
                .all(|(key, found)| (exact[usize::from_str_radix(key, 2).unwrap()] - found).abs() < 1e-12)
        );
        exact.sort_by(|a, b| b.total_cmp(a));
        let found = outcome.most_likely.iter().map(|found| found.1).chain(std::iter::repeat(0.0));
        assert!(
            outcome.most_likely.len() <= wanted
                && exact.iter().zip(found).take(wanted).all(|(a, b)| (a - b).abs() < 1e-12)
        );
    });
}

#[test]
fn ten_million_shots_of_a_deep_f32_circuit_show_no_bias_and_nothing_impossible() {
    // These gates keep the number of ones even, so half of the amplitudes are zero.
    let (mut circuit, rng, shots) = (reference::Circuit::new(8), &mut StdRng::seed_from_u64(1), 10_000_000);
    for step in 0..4000 {
        circuit.rxx(rng.random::<f64>(), step % 8, (step + 1 + step / 8 % 7) % 8).rz(rng.random::<f64>(), step % 8);
    }
    let counts =
        Setup::plain(1).run(&circuit.parsed(), |run| run.precision(Precision::F32).seed(1).shots(shots)).counts;
    let mut chi_squared = 0.0;
    for (index, amplitude) in reference::final_state(&circuit, &[]).iter().enumerate() {
        let (seen, expected) = (counts.get(&format!("{index:08b}")) as f64, amplitude.norm_sqr() * shots as f64);
        assert!(index.count_ones() % 2 == 0 || seen == 0.0);
        chi_squared += if index.count_ones() % 2 == 0 { (seen - expected).powi(2) / expected } else { 0.0 };
    }
    // There are 127 degrees of freedom, and a standard deviation is 16.
    assert!((63.0..191.0).contains(&chi_squared), "{chi_squared}");
}

#[test]
fn consecutive_seeds_are_uncorrelated() {
    let (mut circuit, comm) = (Circuit::new(1), allhands::init().unwrap());
    circuit.h(0);
    let simulator = Simulator::new(&comm).shots(1);
    let signs: Vec<f64> = (0..4000)
        .map(|seed| 2.0 * simulator.clone().seed(seed).run(&circuit).unwrap().counts.get("1") as f64 - 1.0)
        .collect();
    assert!(signs.iter().sum::<f64>().abs() < 4.0 * 4000_f64.sqrt());
    for lag in 1..=8 {
        assert!(
            signs.iter().zip(&signs[lag..]).map(|(a, b)| a * b).sum::<f64>().abs() < 4.0 * 4000_f64.sqrt(),
            "lag {lag}"
        );
    }
}

#[test]
fn one_seed_gives_the_same_counts_however_it_is_run() {
    for_seeds(20, |rng| {
        let circuit = random::circuit(rng.random_range(2..=18), 100, rng).parsed();
        let counts = |setup: Setup, seed| setup.run(&circuit, |run| run.seed(seed).shots(3000)).counts;
        let expected = counts(Setup::plain(1), 5);
        assert_eq!(expected.iter().map(|(_, shots)| shots).sum::<u64>(), 3000);
        for setup in [Setup::plain(3), Setup::random(rng), Setup::random(rng)] {
            assert!(counts(setup.clone(), 5) == expected, "{setup:?}");
        }
        assert!(expected.len() < 50 || counts(Setup::plain(1), 6) != expected);
    });
}

#[test]
fn each_qubit_is_sampled_with_its_own_probability() {
    let (mut circuit, shots) = (Circuit::new(19), 40_000);
    let angle = |qubit: usize| 0.15 * (qubit + 1) as f64;
    (0..19).for_each(|qubit| _ = circuit.ry(angle(qubit), qubit));
    let counts = Setup::plain(3).run(&circuit, |run| run.seed(1).shots(shots)).counts;
    for qubit in 0..19 {
        let ones: u64 =
            counts.iter().filter(|(key, _)| key.as_bytes()[18 - qubit] == b'1').map(|(_, shots)| shots).sum();
        assert!((ones as f64 / shots as f64 - (angle(qubit) / 2.0).sin().powi(2)).abs() < 0.0125, "qubit {qubit}");
    }
}

#[test]
fn only_messages_count_as_exchanged() {
    let mut circuit = Circuit::new(16);
    for _ in 0..3 {
        (0..16).for_each(|qubit| _ = circuit.ry(0.3, qubit).cz(qubit, (qubit + 1) % 16));
    }
    let mut setup = Setup::plain(2);
    assert_eq!(setup.run(&circuit, |run| run).bytes_exchanged, 0);
    setup.tuning.share_memory = false;
    assert!((1 << 18..=2 << 20).contains(&setup.run(&circuit, |run| run).bytes_exchanged));
}

#[test]
fn qubits_that_stay_classical_cost_nothing() {
    let mut circuit = Circuit::new(156);
    circuit.h(3).cx(3, 150).x(77).cx(77, 78);
    // Routing carries the state through more qubits than could be stored.
    (80..150).rev().for_each(|qubit| _ = circuit.cx(qubit, qubit + 1).cx(qubit + 1, qubit).cx(qubit, qubit + 1));
    let outcome = Setup::plain(2).run(&circuit, |run| run.observe(["X3 X80 Z78".parse().unwrap()]));
    let key =
        |ones: &[usize]| (0..156).rev().map(|qubit| if ones.contains(&qubit) { '1' } else { '0' }).collect::<String>();
    assert_eq!(outcome.counts.iter().map(|(key, _)| key).collect::<Vec<_>>(), [key(&[77, 78]), key(&[3, 77, 78, 80])]);
    assert!((outcome.expectations[0] + 1.0).abs() < 1e-12);
}

#[test]
fn a_state_that_does_not_fit_is_refused_on_every_rank() {
    for (qubits, needs) in [(21, "33554432 bytes (32.0 MiB)"), (45, "562949953421312 bytes"), (200, "2^204 bytes")] {
        let mut circuit = Circuit::new(qubits);
        (0..qubits).for_each(|qubit| _ = circuit.h(qubit));
        let mut tuning = Tuning::default();
        tuning.memory_limit = 20 << 20;
        for result in allhands::spawn(3, |comm| Simulator::new(&comm).tuning(tuning.clone()).run(&circuit)).unwrap() {
            let Err(Error::TooLarge(refusal)) = result else { panic!("{result:?}") };
            let message = refusal.to_string();
            assert!(message.contains(needs) && message.ends_with("20 qubits would fit, or 21 in f32"), "{message}");
        }
    }
}

#[test]
fn ranks_with_different_circuits_all_fail() {
    let results = allhands::spawn(3, |comm| {
        let mut circuit = Circuit::new(2);
        circuit.ry(if comm.rank() == 2 { 0.442 } else { 0.438 }, 0);
        Simulator::new(&comm).run(&circuit)
    });
    assert!(results.unwrap().iter().all(|result| matches!(result, Err(Error::DifferentJobs { rank: 2, .. }))));
}

#[test]
fn ranks_whose_circuits_differ_only_after_feedback_all_fail() {
    let run = |comm: &allhands::Communicator, gate: &str| {
        let source = format!("qubit[2] q; bit c; h q[0]; c = measure q[0]; if (c) {{ {gate} q[1]; }}");
        Simulator::new(comm).run(&Circuit::from_qasm(&format!("include \"stdgates.inc\"; {source}")).unwrap())
    };
    allhands::spawn(2, |comm| {
        for gates in [["rx(0.3)", "rx(0.31)"], ["rx(0.3)", "ry(0.3)"], ["inv @ s", "pow(3) @ t"]] {
            assert!(matches!(run(&comm, gates[comm.rank()]), Err(Error::DifferentJobs { rank: 1, .. })), "{gates:?}");
        }
        run(&comm, ["rx(0.3)", "/* alike */ rx(0.30000000000000004)"][comm.rank()]).unwrap();
    })
    .unwrap();
}

#[test]
fn a_mistake_on_one_rank_fails_all() {
    let run = |comm: allhands::Communicator| {
        let observed = format!("Z{}", comm.rank()).parse().unwrap();
        Simulator::new(&comm).observe([observed]).run(&Circuit::new(2)).unwrap_err().to_string()
    };
    for message in allhands::spawn(3, run).unwrap() {
        assert!(message.contains("names qubit 2, but the circuit has 2 qubits"), "{message}");
    }
}

#[test]
fn one_more_shot_adds_one_count_whether_or_not_the_draws_are_sorted() {
    for_seeds(30, |rng| {
        let qubits = rng.random_range(1..=9);
        let (circuit, setup) = (random::circuit(qubits, 30, rng).parsed(), Setup::random(rng));
        let [fewer, more] =
            [1, 0].map(|less| setup.run(&circuit, |run| run.seed(5).shots((4 << qubits) - less)).counts);
        assert_eq!(more.iter().map(|(key, shots)| shots.abs_diff(fewer.get(key))).sum::<u64>(), 1);
    });
}

#[test]
fn shots_of_several_sorted_batches_are_all_counted_without_bias() {
    let (mut circuit, shots) = (Circuit::new(14), 10_000_000);
    (0..14).for_each(|qubit| _ = circuit.ry(1.0, qubit));
    let counts = Setup::plain(1).run(&circuit, |run| run.precision(Precision::F32).seed(1).shots(shots)).counts;
    assert_eq!(counts.iter().map(|(_, shots)| shots).sum::<u64>(), shots);
    let expected = shots as f64 * 0.5_f64.sin().powi(2);
    for column in 0..14 {
        let ones: u64 = counts.iter().filter(|(key, _)| key.as_bytes()[column] == b'1').map(|(_, shots)| shots).sum();
        assert!((ones as f64 - expected).abs() < 5.0 * expected.sqrt(), "{ones} in column {column}");
    }
}
