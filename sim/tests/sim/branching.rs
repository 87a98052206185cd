//! Circuits that measure, reset and decide as they go.

use allhands_sim::{Circuit, Counts, Simulator};
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};
use crate::reference::{self, Condition};

pub const SHOTS: u64 = 4000;

fn dynamic_circuit(qubits: usize, rng: &mut StdRng) -> reference::Circuit {
    let mut circuit = random::circuit(qubits, 20, rng);
    circuit.registers = vec![4, 2];
    for _ in 0..rng.random_range(1..7) {
        let (qubit, bit) = (rng.random_range(0..qubits), (0, rng.random_range(0..4)));
        match rng.random_range(0..5) {
            0 => circuit.reset(qubit),
            1 => circuit.when(Condition::Bit(bit, rng.random()), |body| random::add_gates(body, 6, rng)),
            2 => {
                circuit.measure(qubit, bit).when(Condition::Equals(0, rng.random_range(0..4)), |body| _ = body.h(qubit))
            }
            _ => circuit.measure(qubit, bit),
        };
        random::add_gates(&mut circuit, rng.random_range(0..12), rng);
    }
    circuit.measure(0, (1, 1)).measure(qubits - 1, (1, 0));
    circuit
}

pub fn assert_follows(counts: &Counts, distribution: &reference::Distribution) {
    assert_eq!(counts.iter().map(|(_, shots)| shots).sum::<u64>(), SHOTS);
    assert!(counts.iter().all(|(key, _)| distribution.contains_key(key)), "{counts:?} against {distribution:?}");
    for (key, probability) in distribution {
        let (seen, expected) = (counts.get(key) as f64, probability * SHOTS as f64);
        assert!((seen - expected).abs() < 5.0 * expected.sqrt() + 4.0, "{key}: {seen} shots, not about {expected}");
    }
}

#[test]
fn random_dynamic_circuits_follow_the_exact_distribution_with_the_same_counts_however_they_run() {
    for_seeds(120, |rng| {
        let qubits = rng.random_range(1..=12);
        let circuit = dynamic_circuit(qubits, rng);
        let (distribution, circuit) = (reference::distribution(&reference::branches(&circuit)), circuit.parsed());
        let expected = Setup::plain(1).run(&circuit, |run| run.seed(3).shots(SHOTS)).counts;
        assert_follows(&expected, &distribution);

        let mut setup = Setup::random(rng);
        if rng.random() {
            // Room for one to three states, so that some branches are rebuilt from the start or from an ancestor.
            setup.tuning.memory_limit = rng.random_range(1..=3) * (16 << qubits.max(setup.least_qubits()));
        }
        assert_eq!(setup.run(&circuit, |run| run.seed(3).shots(SHOTS)).counts, expected, "{setup:?}");
    });
}

#[test]
fn expectations_average_over_branches() {
    let source = "qubit[3] q; bit m; ry(1.0) q[0]; m = measure q[0]; if (m) x q[1]; h q[2];";
    let strings = ["Z1", "Z0 Z1", "X2", "X0"].map(|string| string.parse().unwrap());
    let outcome = Setup::plain(2).run(&Circuit::from_qasm(source).unwrap(), |run| run.seed(1).observe(strings.clone()));
    let z = (outcome.counts.get("0") as f64 - outcome.counts.get("1") as f64) / 1000.0;
    for (value, expected) in outcome.expectations.iter().zip([z, 1.0, 1.0, 0.0]) {
        assert!((value - expected).abs() < 1e-12, "{:?}", outcome.expectations);
    }
}

#[test]
fn a_measurement_before_a_control_destroys_coherence() {
    let circuit = Circuit::from_qasm("qubit[2] q; bit m; h q[0]; m = measure q[0]; cx q[0], q[1];").unwrap();
    let outcome = Setup::plain(1).run(&circuit, |run| run.observe(["X0 X1", "Z0 Z1"].map(|s| s.parse().unwrap())));
    assert!(outcome.expectations[0] == 0.0 && (outcome.expectations[1] - 1.0).abs() < 1e-12);
}

#[test]
fn a_measurement_before_gates_that_cancel_destroys_coherence() {
    for pair in ["cx q[0], q[1];", "cx q[1], q[0];"] {
        let circuit = Circuit::from_qasm(&format!("qubit[2] q; bit m; h q; m = measure q[0]; {pair} {pair}")).unwrap();
        let outcome = Setup::plain(1).run(&circuit, |run| run.observe(["X0", "X1"].map(|s| s.parse().unwrap())));
        assert!(outcome.expectations[0] == 0.0 && (outcome.expectations[1] - 1.0).abs() < 1e-12, "{pair}");
    }
}

#[test]
fn a_branch_may_be_much_wider_than_the_start() {
    let source = "qubit[20] q; bit m; bit[20] c; h q[0]; m = measure q[0];
        if (m) { h q[1]; for int i in [2:19] cx q[1], q[i]; } c = measure q;";
    let counts = Setup::plain(3).run(&Circuit::from_qasm(source).unwrap(), |run| run.seed(1)).counts;
    let keys = [format!("{:020} 0", 0), format!("{:020} 1", 1), format!("{} 1", "1".repeat(20))];
    assert_eq!(counts.iter().map(|(key, _)| key).collect::<Vec<_>>(), keys);
}

#[test]
fn thousands_of_measurements_in_a_row_keep_the_state_normalised() {
    let source = "qubit[2] q; bit m; h q[1]; for int i in [1:3000] { h q[0]; m = measure q[0]; }";
    let circuit = Circuit::from_qasm(source).unwrap();
    let configure = |run: Simulator<'_>| {
        run.precision(allhands_sim::Precision::F32).shots(3).observe(["X1".parse().unwrap()]).run(&circuit)
    };
    assert!((configure(Simulator::new(&allhands::init().unwrap())).unwrap().expectations[0] - 1.0).abs() < 1e-4);
}

#[test]
fn a_failure_in_one_branch_reaches_every_rank() {
    let source = "qubit[2] q; bit m; ry(0.3) q[0]; m = measure q[0]; int i = 0; if (m) i = 5; x q[i];";
    let circuit = Circuit::from_qasm(source).unwrap();
    for result in allhands::spawn(3, |comm| Simulator::new(&comm).seed(1).run(&circuit)).unwrap() {
        assert!(result.unwrap_err().to_string().contains("x q[i]"));
    }
}

#[test]
fn measured_qubits_give_their_storage_back() {
    // A state is teleported along 81 qubits, of which three at a time are in superposition.
    let source = "qubit[81] q; bit a; bit b; ry(1.0) q[0];
        for int i in [0:2:78] {
            h q[i + 1]; cx q[i + 1], q[i + 2]; cx q[i], q[i + 1]; h q[i];
            a = measure q[i]; b = measure q[i + 1];
            if (b) x q[i + 2];
            if (a) z q[i + 2];
        }";
    let circuit = Circuit::from_qasm(source).unwrap();
    let outcome = Setup::plain(2).run(&circuit, |run| run.shots(20).observe(["X80".parse().unwrap()]));
    assert!((outcome.expectations[0] - 1_f64.sin()).abs() < 1e-12);
    assert_eq!(Simulator::new(&allhands::init().unwrap()).forecast(&circuit, 1, 1).unwrap().stored_qubits, 3);
}

#[test]
fn measurements_that_no_register_keeps_leave_all_qubits_to_be_sampled() {
    let circuit = Circuit::from_qasm("qubit[2] q; x q[1]; measure q;").unwrap();
    assert_eq!(Setup::plain(1).run(&circuit, |run| run).counts.get("10"), 1000);
}

#[test]
fn strings_across_ranks_are_right_when_a_reset_leaves_a_gap_in_the_state() {
    for_seeds(12, |rng| {
        let (mut circuit, gone) = (Circuit::new(14), rng.random_range(0..14));
        (0..14).for_each(|qubit| _ = circuit.u(rng.random::<f64>(), 1.0, 2.0, qubit));
        (1..14).for_each(|qubit| _ = circuit.cry(1.0, qubit - 1, qubit));
        circuit.reset(gone).reset((gone + 3) % 14);
        let flipping = |rng: &mut StdRng| {
            let kept = (0..14).filter(|&qubit| qubit != gone && qubit != (gone + 3) % 14);
            let factors = kept.sample(rng, 3).into_iter().zip(["X", "Y", "X"]);
            factors.map(|(qubit, pauli)| format!("{pauli}{qubit} ")).collect::<String>().parse().unwrap()
        };
        let strings: Vec<_> = (0..30).map(|_| flipping(rng)).collect();
        let mut setup = Setup::random(rng);
        (setup.ranks, setup.tuning.share_memory, setup.tuning.replicate_bytes) = (4, false, 0);
        let [found, expected] = [setup, Setup::plain(1)]
            .map(|setup| setup.run(&circuit, |run| run.seed(1).observe(strings.clone())).expectations);
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-12), "{found:?}, not {expected:?}");
    });
}

#[test]
fn ancillas_that_are_reset_in_turn_share_their_memory() {
    let source =
        "qubit[14] data; qubit[40] ancilla; bit[40] syndrome; h data[0]; cx data[0], data[1:13]; ry(1.0) data[5];
        for int i in [0:39] {
            cx data[i % 13], ancilla[i]; cx data[i % 13 + 1], ancilla[i];
            syndrome[i] = measure ancilla[i]; reset ancilla[i];
        }";
    let counts = Setup::plain(2).run(&Circuit::from_qasm(source).unwrap(), |run| run.seed(1)).counts;
    let flipped: String = (0..40).rev().map(|i| if matches!(i % 13, 4 | 5) { '1' } else { '0' }).collect();
    assert_eq!(counts.get(&"0".repeat(40)) + counts.get(&flipped), 1000);
    assert!(counts.get(&flipped).abs_diff(230) < 70, "{counts:?}");
}
