//! Adjoint gradients, against the parameter-shift rule on the dense reference.

use std::f64::consts::{FRAC_PI_2, PI};

use allhands_sim::circuit::Angle;
use allhands_sim::{Circuit, Hamiltonian, Precision, Simulator};
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};
use crate::reference;

/// A rotation by `factor` times a parameter, under any controls.
struct Rotation {
    name: &'static str,
    controls: Vec<(usize, bool)>,
    targets: Vec<usize>,
    parameter: usize,
    factor: f64,
}

/// Random fixed gates, each time the same, with the rotations among them.
fn build(qubits: usize, seed: u64, rotations: &[Rotation], angle: impl Fn(&mut Circuit, usize) -> Angle) -> Circuit {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut circuit = if rng.random() { random::circuit(qubits, 6, rng) } else { Circuit::new(qubits) };
    for (index, rotation) in rotations.iter().enumerate() {
        let angle = angle(&mut circuit, index);
        let others = (0..qubits).filter(|qubit| *qubit != rotation.targets[0]).sample(rng, qubits);
        let ladder =
            [&rotation.targets[..1], &others[..rng.random_range(0..2 * qubits).saturating_sub(qubits)]].concat();
        random::in_ladder(&mut circuit, &ladder, rng, |circuit| {
            circuit.controlled(&rotation.controls, rotation.name, &[angle], &rotation.targets);
        });
        random::add_gates(&mut circuit, rng.random_range(0..5), rng);
    }
    circuit
}

fn check(qubits: usize, count: usize, rng: &mut StdRng) {
    let values: Vec<f64> =
        (0..rng.random_range(1..=count)).map(|_| [0.0, PI, rng.random(), -2.0][rng.random_range(0..4)]).collect();
    let mut order: Vec<usize> = (0..qubits).collect();
    let rotation = |index| {
        order[..rng.random_range(1..=qubits)].shuffle(rng);
        let name = ["rx", "ry", "rz", "p", "rzz", "rxx"][rng.random_range(0..if qubits > 1 { 6 } else { 4 })];
        let (targets, others) = order.split_at(name.len().max(2) - 1);
        let controls = others
            .iter()
            .take([0, 0, 0, 1, 2, 5][rng.random_range(0..6)])
            .map(|&qubit| (qubit, rng.random()))
            .collect();
        Rotation {
            name,
            controls,
            targets: targets.to_vec(),
            parameter: index % values.len(),
            factor: [1.0, 2.0, -0.5][index % 3],
        }
    };
    let rotations: Vec<_> = (0..count).map(rotation).collect();
    let hamiltonian: Hamiltonian =
        (0..8).map(|_| (rng.random_range(-1.0..1.0), random::pauli_string(qubits, rng))).collect();
    let seed = rng.random();

    let mut expected = vec![0.0; values.len()];
    for (shifted, rotation) in rotations.iter().enumerate() {
        let energy = |shift: f64| {
            let angle = |index: usize| {
                rotations[index].factor * values[rotations[index].parameter]
                    + if index == shifted { shift } else { 0.0 }
            };
            let state = reference::final_state(&build(qubits, seed, &rotations, |_, index| angle(index).into()), &[]);
            hamiltonian
                .terms()
                .iter()
                .map(|(coefficient, string)| coefficient * reference::expectation(&state, string))
                .sum::<f64>()
        };
        // The four-term rule, which is exact for controlled rotations too.
        let (near, far) = ((2_f64.sqrt() + 1.0) / 32_f64.sqrt(), (2_f64.sqrt() - 1.0) / 32_f64.sqrt());
        let difference = |shift: f64| energy(shift) - energy(-shift);
        expected[rotation.parameter] +=
            rotation.factor * (near * difference(FRAC_PI_2) - far * difference(3.0 * FRAC_PI_2));
    }

    let circuit = build(qubits, seed, &rotations, |circuit, index| {
        rotations[index].factor * circuit.parameter(&format!("p{}", rotations[index].parameter))
    });
    let (setup, (precision, tolerance)) =
        (Setup::random(rng), *[(Precision::F64, 1e-10), (Precision::F32, 1e-4)].choose(rng).unwrap());
    let outcome = setup.run(&circuit, |run| {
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
fn gradients_of_narrow_circuits_match_the_parameter_shift_rule() {
    for_seeds(200, |rng| check(rng.random_range(1..=7), rng.random_range(1..25), rng));
}

#[test]
fn gradients_of_wide_circuits_match_the_parameter_shift_rule() {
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
