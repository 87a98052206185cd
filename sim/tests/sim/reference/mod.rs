//! A dense simulator that is slow, and simple enough to trust by reading. Qubit 0 is the lowest bit of an index.
//!
//! It has its own circuits and matrices, and reaches the product only as OpenQASM text, so that no mistake is common
//! to both.

mod circuit;
mod matrices;
mod qasm;

use std::collections::BTreeMap;
use std::fmt::Display;

use num_complex::Complex64;

pub use circuit::{Angle, Circuit, Condition, Gate, Statement};
pub use matrices::{Matrix, matrix};

pub type State = Vec<Complex64>;
/// Probabilities by count key.
pub type Distribution = BTreeMap<String, f64>;

/// Less likely branches are dropped.
const NEGLIGIBLE: f64 = 1e-14;

pub fn basis_state(qubits: usize, index: usize) -> State {
    let mut state = vec![Complex64::ZERO; 1 << qubits];
    state[index] = Complex64::ONE;
    state
}

/// The index in which bit `n` of `value` is on `qubits[n]`.
pub fn scatter(value: usize, qubits: &[usize]) -> usize {
    qubits.iter().enumerate().map(|(digit, qubit)| (value >> digit & 1) << qubit).sum()
}

/// Applies `matrix` to `targets` where every control has its value.
pub fn apply(state: &mut State, matrix: &Matrix, targets: &[usize], controls: &[(usize, bool)]) {
    let offsets: Vec<usize> = (0..matrix.len()).map(|value| scatter(value, targets)).collect();
    let mask: usize = targets.iter().chain(controls.iter().map(|(qubit, _)| qubit)).map(|qubit| 1 << qubit).sum();
    let wanted: usize = controls.iter().map(|&(qubit, value)| usize::from(value) << qubit).sum();
    let mut before = vec![Complex64::ZERO; matrix.len()];
    for base in (0..state.len()).filter(|base| base & mask == wanted) {
        for (amplitude, offset) in before.iter_mut().zip(&offsets) {
            *amplitude = state[base | offset];
        }
        for (row, offset) in matrix.iter().zip(&offsets) {
            state[base | offset] = row.iter().zip(&before).map(|(entry, amplitude)| entry * amplitude).sum();
        }
    }
}

/// Sets to zero the amplitudes in which a qubit does not have its value.
fn project(mut state: State, values: &[(usize, bool)]) -> State {
    for (index, amplitude) in state.iter_mut().enumerate() {
        if values.iter().any(|&(qubit, value)| index >> qubit & 1 != usize::from(value)) {
            *amplitude = Complex64::ZERO;
        }
    }
    state
}

pub fn distance(a: &[Complex64], b: &[Complex64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).norm_sqr()).sum::<f64>().sqrt()
}

/// The real part of ⟨bra|P|ket⟩, for a Pauli string P that prints like `X0 Z3`.
fn matrix_element(bra: &State, string: &impl Display, ket: &State) -> f64 {
    let mut ket = ket.clone();
    for factor in string.to_string().to_lowercase().split_whitespace().filter(|factor| *factor != "i") {
        let (letter, qubit) = factor.split_at(1);
        apply(&mut ket, &matrix(letter, 0.0), &[qubit.parse().unwrap()], &[]);
    }
    bra.iter().zip(ket).map(|(bra, ket)| (bra.conj() * ket).re).sum()
}

pub fn expectation(state: &State, string: &impl Display) -> f64 {
    matrix_element(state, string, state)
}

fn apply_gate(state: &mut State, gate: &Gate, values: &[f64]) {
    for (name, angle) in gate.factors() {
        apply(state, &matrix(name, angle.value(values)), &gate.targets, &gate.controls);
    }
}

/// Runs a circuit that has only gates.
pub fn evolve(mut state: State, circuit: &Circuit, values: &[f64]) -> State {
    circuit.gates().into_iter().for_each(|gate| apply_gate(&mut state, gate, values));
    state
}

pub fn final_state(circuit: &Circuit, values: &[f64]) -> State {
    evolve(basis_state(circuit.qubits(), 0), circuit, values)
}

/// The exact derivatives of a sum of Pauli strings, by carrying the state's derivative along with the state.
pub fn gradient(circuit: &Circuit, values: &[f64], terms: &[(f64, impl Display)]) -> Vec<f64> {
    let by = |parameter: usize| {
        let mut state = basis_state(circuit.qubits(), 0);
        let mut derivative = vec![Complex64::ZERO; state.len()];
        for gate @ Gate { targets, controls, .. } in circuit.gates() {
            for (name, angle) in gate.factors() {
                let unitary = matrix(name, angle.value(values));
                apply(&mut state, &unitary, targets, controls);
                apply(&mut derivative, &unitary, targets, controls);
                // The product rule: (Uψ)′ = Uψ′ + slope · GUψ, where the generator G is zero unless the controls hold.
                if angle.parameter == Some(parameter) {
                    let mut change = project(state.clone(), controls);
                    apply(&mut change, &matrices::generator(name), targets, controls);
                    derivative.iter_mut().zip(change).for_each(|(sum, change)| *sum += angle.slope * change);
                }
            }
        }
        terms.iter().map(|(coefficient, string)| 2.0 * coefficient * matrix_element(&state, string, &derivative)).sum()
    };
    (0..values.len()).map(by).collect()
}

/// One sequence of outcomes of a circuit's measurements and resets.
pub struct Branch {
    registers: Vec<Vec<bool>>,
    /// Its squared norm is the probability of the branch.
    pub state: State,
}

impl Branch {
    pub fn probability(&self) -> f64 {
        self.state.iter().map(Complex64::norm_sqr).sum()
    }

    /// The last register is leftmost, and so is the last bit of each.
    pub fn key(&self) -> String {
        let digits = |bits: &Vec<bool>| bits.iter().rev().map(|&bit| if bit { '1' } else { '0' }).collect();
        self.registers.iter().rev().map(digits).collect::<Vec<String>>().join(" ")
    }

    fn meets(&self, condition: Condition) -> bool {
        match condition {
            Condition::Bit((register, index), value) => self.registers[register][index] == value,
            Condition::Equals(register, value) => {
                self.registers[register].iter().rev().fold(0, |number, &bit| 2 * number + u64::from(bit)) == value
            }
        }
    }

    /// Splits the branch by the value of `qubit`, and calls `then` on each part with that value.
    fn split(self, qubit: usize, then: impl Fn(&mut Self, bool)) -> Vec<Self> {
        let parts = [false, true].map(|outcome| {
            let state = project(self.state.clone(), &[(qubit, outcome)]);
            let mut part = Self { registers: self.registers.clone(), state };
            then(&mut part, outcome);
            part
        });
        parts.into_iter().filter(|part| part.probability() > NEGLIGIBLE).collect()
    }

    fn run(self, statements: &[Statement]) -> Vec<Self> {
        statements.iter().fold(vec![self], |branches, statement| {
            branches.into_iter().flat_map(|branch| branch.step(statement)).collect()
        })
    }

    fn step(mut self, statement: &Statement) -> Vec<Self> {
        match *statement {
            Statement::Gate(ref gate) => apply_gate(&mut self.state, gate, &[]),
            Statement::Repeat(times, ref motif) => {
                (0..times).flat_map(|_| motif).for_each(|gate| apply_gate(&mut self.state, gate, &[]));
            }
            Statement::Measure(qubit, (register, index)) => {
                return self.split(qubit, |part, outcome| part.registers[register][index] = outcome);
            }
            Statement::Reset(qubit) => {
                return self.split(qubit, |part, outcome| {
                    if outcome {
                        apply(&mut part.state, &matrix("x", 0.0), &[qubit], &[]);
                    }
                });
            }
            Statement::If(condition, ref body) if self.meets(condition) => return self.run(body),
            Statement::If(..) => {}
        }
        vec![self]
    }
}

/// Every branch of a circuit that has no parameters.
pub fn branches(circuit: &Circuit) -> Vec<Branch> {
    let registers = circuit.registers.iter().map(|&bits| vec![false; bits]).collect();
    Branch { registers, state: basis_state(circuit.qubits(), 0) }.run(&circuit.statements)
}

/// The exact distribution of the bit registers.
pub fn distribution(branches: &[Branch]) -> Distribution {
    let mut distribution = Distribution::new();
    branches.iter().for_each(|branch| *distribution.entry(branch.key()).or_default() += branch.probability());
    distribution
}
