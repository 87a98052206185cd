//! What must hold of a deep circuit. Each property makes a circuit of about `gates` gates, and panics if it fails.

use std::f64::consts::{FRAC_PI_2, PI};
use std::panic::{AssertUnwindSafe, catch_unwind};

use allhands_sim::{Hamiltonian, Outcome, Precision, Simulator};
use rand::prelude::*;

use super::case::Case;
use super::motifs::{self, motif};
use crate::branching::{SHOTS, assert_follows};
use crate::reference::{self, Angle, Condition, Gate, Statement};

/// A check that passed.
pub struct Report {
    pub gates: usize,
    pub precision: Precision,
    pub error: f64,
}

/// Runs the case with these parameters, and holds the `errors` of its outcome to the tolerance. If anything fails, the
/// message has the OpenQASM.
fn check(
    case: &Case,
    values: &[f64],
    configure: impl Fn(Simulator) -> Simulator + Sync,
    errors: impl Fn(&Outcome) -> Vec<f64>,
) -> Report {
    let (circuit, &Case { gates, precision, ref setup, .. }) = (case.circuit(), case);
    let error = catch_unwind(AssertUnwindSafe(|| {
        let configure: &(dyn Fn(Simulator) -> Simulator + Sync) =
            &|run| configure(run.precision(precision).parameters(values).seed(1).shots(SHOTS));
        let outcome = setup.run(&circuit.parsed(), configure);
        let (errors, tolerance) = (errors(&outcome), case.tolerance());
        assert!(errors.iter().all(|error| *error < tolerance), "off by {errors:?}, where {tolerance:.1e} is allowed");
        assert_eq!(outcome.counts.iter().map(|(_, shots)| shots).sum::<u64>(), SHOTS);
        errors.into_iter().fold(0.0, f64::max)
    }));
    let Ok(error) = error else { panic!("in {precision} with parameters {values:?} under {setup:?}:\n{circuit}") };
    Report { gates, precision, error }
}

/// Compares whole states, global phase included.
fn check_state(case: &Case) -> Report {
    let expected = case.state();
    check(
        case,
        &[],
        |run| run.amplitudes(case.indices()),
        |found| vec![reference::distance(&found.amplitudes, &expected)],
    )
}

pub fn state(gates: usize, rng: &mut StdRng) -> Report {
    let (mut case, motifs) = (Case::new(rng), rng.random_range(1..=2));
    (0..motifs).for_each(|_| case.repeat(motif(&case.wires(), rng), gates / motifs));
    check_state(&case)
}

pub fn tiny_angles(gates: usize, rng: &mut StdRng) -> Report {
    let mut case = Case::new(rng);
    case.precision = Precision::F64;
    case.repeat(motifs::tiny_rotations(&case.wires(), rng), gates);
    check_state(&case)
}

/// Makes about half of the angles depend on a parameter, whose slopes are all near its `scale`.
fn parametrise(motif: &mut [Gate], scales: &[f64], rng: &mut StdRng) {
    for angle in motif.iter_mut().flat_map(|gate| &mut gate.angles) {
        if rng.random() {
            let parameter = rng.random_range(0..scales.len());
            let slope = scales[parameter] * [1.0, -1.0, 2.0, 0.5].choose(rng).unwrap();
            // With its constant, and a parameter of 0, a gate still cancels its inverse but its derivative does not.
            *angle =
                Angle { constant: if rng.random() { angle.constant } else { 0.0 }, ..Angle::linear(slope, parameter) };
        }
    }
}

/// A derivative's error is taken relative to the sum of the parameter's slopes, which bounds the derivative.
pub fn gradient(gates: usize, rng: &mut StdRng) -> Report {
    let mut case = Case::new(rng);
    let scales = [1.0, *[1.0, 1e-20, 1e-14, 1e-7, 1e12].choose(rng).unwrap()];
    let values = scales.map(|scale| {
        [0.0, 0.0, PI, FRAC_PI_2, motifs::tiny_angle(rng), rng.random_range(-PI..PI)].choose(rng).unwrap() / scale
    });
    let mut motif = motif(&case.wires(), rng);
    parametrise(&mut motif, &scales, rng);
    // Many motifs have no angle of their own.
    let (name, target) = (*["rx", "ry", "rz"].choose(rng).unwrap(), rng.random_range(0..case.core.qubits()));
    let rotation = Gate { controls: vec![], name, angles: vec![Angle::linear(scales[1], 1)], targets: vec![target] };
    motif.insert(rng.random_range(0..=motif.len()), rotation);
    case.core.parameters = values.len();
    case.repeat(motif, gates);

    let (own, placed): (Vec<_>, Vec<_>) =
        (0..4).map(|_| case.pauli_string(rng)).map(|(own, placed)| ((0.25, own), (0.25, placed))).unzip();
    let (expected, hamiltonian) = (reference::gradient(&case.core, &values, &own), Hamiltonian::new(placed));
    let mut bounds = scales;
    for angle in case.core.gates().into_iter().flat_map(|gate| &gate.angles) {
        angle.parameter.inspect(|&parameter| bounds[parameter] += angle.slope.abs());
    }
    let errors = |found: &Outcome| [0, 1].map(|p| (found.gradient[p] - expected[p]).abs() / bounds[p]).to_vec();
    check(&case, &values, |run| run.hamiltonian(hamiltonian.clone()).gradient(true), errors)
}

/// Counts can be checked only statistically. But each key here names one branch, so the counts say how the branches
/// were weighted in the expectation values, and those are checked exactly.
pub fn branches(gates: usize, rng: &mut StdRng) -> Report {
    let (mut case, rounds) = (Case::new(rng), rng.random_range(1..=3));
    let wires = case.wires();
    case.core.registers = vec![rounds];
    for round in 0..rounds {
        let (qubit, bit) = (*wires.choose(rng).unwrap(), (0, round));
        case.repeat(motif(&wires, rng), gates / 4);
        case.core.measure(qubit, bit);
        match rng.random_range(0..3) {
            0 => _ = case.core.reset(qubit),
            1 => {
                _ = case
                    .core
                    .when(Condition::Bit(bit, true), |body| _ = body.push(Statement::Repeat(1, motif(&wires, rng))))
            }
            _ => {}
        }
    }
    case.repeat(motif(&wires, rng), gates / 4);
    // Expectation values are taken before final measurements, so none may be final.
    wires.iter().for_each(|&wire| _ = case.core.u(1.0, 2.0, 3.0, wire));

    let (own, placed): (Vec<_>, Vec<_>) = (0..4).map(|_| case.pauli_string(rng)).unzip();
    let branches = reference::branches(&case.core);
    let errors = |found: &Outcome| {
        assert_follows(&found.counts, &reference::distribution(&branches));
        let mean = |string| {
            let share = |branch: &reference::Branch| {
                let weight = found.counts.get(&branch.key()) as f64 / SHOTS as f64;
                weight * reference::expectation(&branch.state, string) / branch.probability()
            };
            branches.iter().map(share).sum::<f64>()
        };
        own.iter().zip(&found.expectations).map(|(string, value)| (value - mean(string)).abs()).collect()
    };
    check(&case, &[], |run| run.observe(placed.clone()), errors)
}
