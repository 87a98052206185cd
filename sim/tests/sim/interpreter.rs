//! Runs the steps that a cursor hands out on a dense state, so that the tests of OpenQASM, gates and the builder need
//! no simulator. Results of simulations are checked against `reference` instead, which uses no cursor.

use allhands_sim::circuit::{Bit, Circuit, Cursor, Gate, Step, Stop, Wanted};
use num_complex::Complex64;

pub use crate::reference::{Distribution, State, basis_state, expectation};

/// Less likely branches are dropped, which also ends loops that repeat until success.
const NEGLIGIBLE: f64 = 1e-14;

fn is_set(index: usize, qubit: u32) -> bool {
    index >> qubit & 1 == 1
}

fn apply(state: &mut State, gate: &Gate) {
    for low in (0..state.len()).filter(|&index| !is_set(index, gate.target)) {
        if gate.controls.iter().all(|control| is_set(low, control.qubit) == control.value) {
            let high = low | 1 << gate.target;
            let (a, b) = (state[low], state[high]);
            [state[low], state[high]] = gate.matrix.map(|row| row[0] * a + row[1] * b);
        }
    }
}

/// Applies gates and phases. Measurements must be final, and resets must find their qubit in |0⟩.
pub fn evolve(mut state: State, steps: &[Step]) -> State {
    for step in steps {
        match step {
            Step::Gate(gate) => apply(&mut state, gate),
            Step::Phase(angle) => state.iter_mut().for_each(|amplitude| *amplitude *= Complex64::cis(*angle)),
            Step::Reset { qubit } => assert!(weight(&project(&state, *qubit, true)) < NEGLIGIBLE, "a reset collapses"),
            Step::Measure { .. } | Step::Applied { .. } => {}
        }
    }
    state
}

/// All the steps of a circuit that needs no outcome.
pub fn steps(circuit: &Circuit, values: &[f64], wanted: Wanted) -> Vec<Step> {
    let mut steps = Vec::new();
    assert_eq!(circuit.cursor(values, wanted).unwrap().advance(&mut steps).unwrap(), Stop::End);
    steps
}

/// The state just before the final measurements.
pub fn final_state(circuit: &Circuit, values: &[f64]) -> State {
    evolve(basis_state(circuit.qubits(), 0), &steps(circuit, values, Wanted::default()))
}

/// The exact distribution of the circuit's bit registers.
pub fn distribution(circuit: &Circuit, values: &[f64]) -> Distribution {
    let mut distribution = Distribution::new();
    let cursor = circuit.cursor(values, Wanted::default()).unwrap();
    follow(cursor, basis_state(circuit.qubits(), 0), &[], &mut distribution);
    distribution
}

fn weight(state: &State) -> f64 {
    state.iter().map(Complex64::norm_sqr).sum()
}

fn project(state: &State, qubit: u32, outcome: bool) -> State {
    (0..state.len()).map(|index| if is_set(index, qubit) == outcome { state[index] } else { Complex64::ZERO }).collect()
}

/// Follows one branch, whose probability is the squared norm of `state`, and splits it wherever it collapses.
fn follow(mut cursor: Cursor<'_>, mut state: State, pending: &[Step], distribution: &mut Distribution) {
    if weight(&state) < NEGLIGIBLE {
        return;
    }
    let mut steps = pending.to_vec();
    let ended = cursor.advance(&mut steps).unwrap() == Stop::End;
    let mut rest = &steps[..];
    while !(ended && rest.iter().all(|step| matches!(step, Step::Measure { .. }))) {
        if let Step::Measure { qubit, .. } | Step::Reset { qubit } = rest[0] {
            for outcome in [false, true] {
                let (mut cursor, mut part) = (cursor.clone(), project(&state, qubit, outcome));
                match rest[0] {
                    Step::Measure { id, .. } => cursor.resolve(id, outcome),
                    _ => part = (0..part.len()).map(|index| part[index ^ usize::from(outcome) << qubit]).collect(),
                }
                follow(cursor, part, &rest[1..], distribution);
            }
            return;
        }
        state = evolve(state, &rest[..1]);
        rest = &rest[1..];
    }
    // Only measurements are left, so each amplitude is one outcome.
    let registers = cursor.registers();
    for (index, amplitude) in state.iter().enumerate().filter(|(_, amplitude)| amplitude.norm_sqr() > NEGLIGIBLE) {
        let is_one = |bit: &Bit| match *bit {
            Bit::Known(value) => value,
            Bit::Measured(id) => rest
                .iter()
                .any(|step| matches!(*step, Step::Measure { qubit, id: own } if own == id && is_set(index, qubit))),
        };
        let digits = |bits: &Vec<Bit>| bits.iter().rev().map(|bit| if is_one(bit) { '1' } else { '0' }).collect();
        let key: Vec<String> = registers.iter().rev().map(digits).collect();
        *distribution.entry(key.join(" ")).or_default() += amplitude.norm_sqr();
    }
}
