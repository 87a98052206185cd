//! Adjoint gradients, against the exact ones of the dense reference.

use std::f64::consts::PI;

use allhands_sim::{Circuit, Hamiltonian, Precision, Simulator};
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};
use crate::reference::{self, Angle};

/// Random fixed gates, and among them `count` rotations by multiples of the parameters, under any controls.
fn circuit(qubits: usize, count: usize, parameters: usize, rng: &mut StdRng) -> reference::Circuit {
    let mut circuit = if rng.random() { random::circuit(qubits, 6, rng) } else { reference::Circuit::new(qubits) };
    circuit.parameters = parameters;
    let mut order: Vec<usize> = (0..qubits).collect();
    for index in 0..count {
        order[..rng.random_range(1..=qubits)].shuffle(rng);
        let name = ["rx", "ry", "rz", "p", "rzz", "rxx"][rng.random_range(0..if qubits > 1 { 6 } else { 4 })];
        let (targets, others) = order.split_at(name.len().max(2) - 1);
        let controls: Vec<_> = others
            .iter()
            .take([0, 0, 0, 1, 2, 5][rng.random_range(0..6)])
            .map(|&qubit| (qubit, rng.random()))
            .collect();
        let angle = Angle::linear([1.0, 2.0, -0.5][index % 3], index % parameters);
        let others = order[1..].iter().copied().sample(rng, qubits);
        let ladder = [&targets[..1], &others[..rng.random_range(0..2 * qubits).saturating_sub(qubits)]].concat();
        random::in_ladder(&mut circuit, &ladder, rng, |circuit| {
            _ = circuit.controlled(&controls, name, &[angle], targets)
        });
        random::add_gates(&mut circuit, rng.random_range(0..5), rng);
    }
    circuit
}

fn check(qubits: usize, count: usize, rng: &mut StdRng) {
    let values: Vec<f64> =
        (0..rng.random_range(1..=count)).map(|_| [0.0, PI, rng.random(), -2.0][rng.random_range(0..4)]).collect();
    let circuit = circuit(qubits, count, values.len(), rng);
    let terms: Vec<_> = (0..8).map(|_| (rng.random_range(-1.0..1.0), random::pauli_string(qubits, rng))).collect();
    let (expected, hamiltonian) = (reference::gradient(&circuit, &values, &terms), Hamiltonian::new(terms));

    let (setup, (precision, tolerance)) =
        (Setup::random(rng), *[(Precision::F64, 1e-10), (Precision::F32, 1e-4)].choose(rng).unwrap());
    let outcome = setup.run(&circuit.parsed(), |run| {
        run.precision(precision).parameters(&values).hamiltonian(hamiltonian.clone()).gradient(true)
    });
    assert_eq!(outcome.gradient.len(), expected.len());
    for (found, wanted) in outcome.gradient.iter().zip(&expected) {
        assert!(
            (found - wanted).abs() < tolerance,
            "{:?}, not {expected:?}, in {precision} under {setup:?}",
            outcome.gradient
        );
    }
}

#[test]
fn gradients_of_narrow_circuits_match_the_reference() {
    for_seeds(200, |rng| check(rng.random_range(1..=7), rng.random_range(1..25), rng));
}

#[test]
fn gradients_of_wide_circuits_match_the_reference() {
    for_seeds(10, |rng| check(rng.random_range(10..=14), 14, rng));
}

#[test]
fn without_a_hamiltonian_the_gradient_is_of_the_observed_sum() {
    let circuit = Circuit::from_qasm("input float t; qubit[2] q; ry(2 * t) q[0]; U(t * t, 0, t) q[1];").unwrap();
    let strings = ["Z0", "X1"].map(|string| string.parse().unwrap());
    let outcome = Setup::plain(2).run(&circuit, |run| run.parameters(&[0.3]).observe(strings.clone()).gradient(true));
    assert!((outcome.gradient[0] - (-2.0 * 0.6_f64.sin() + 0.6 * 0.09_f64.cos())).abs() < 1e-12);
}

#[test]
fn a_circuit_that_branches_has_no_gradient() {
    let circuit = Circuit::from_qasm("input float t; qubit q; ry(t) q; reset q;").unwrap();
    let comm = allhands::init().unwrap();
    let result = Simulator::new(&comm).parameters(&[1.0]).observe(["Z0".parse().unwrap()]).gradient(true).run(&circuit);
    assert!(result.unwrap_err().to_string().contains("no single state to take a gradient of"));
}
