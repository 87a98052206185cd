//! What a run is asked to do, and the checks of that.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::circuit::program::{Body, Program};
use crate::circuit::{Circuit, Step};
use crate::method::{MAX_MARGINAL, StateVector, WeightedString};
use crate::{Error, Hamiltonian, Noise, Pauli, PauliString};

/// More threads than this on one rank are a mistake.
const MAX_THREADS: usize = 4096;

/// The methods of [`Simulator`](super::Simulator) explain these.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub method: StateVector,
    pub shots: u64,
    pub seed: Option<u64>,
    pub parameters: Vec<f64>,
    pub noise: Noise,
    pub observables: Vec<PauliString>,
    pub hamiltonian: Option<Hamiltonian>,
    pub marginal: Vec<usize>,
    pub amplitudes: Vec<u64>,
    pub most_likely: usize,
    pub gradient: bool,
}

pub(super) fn refuse<T>(message: impl Into<String>) -> Result<T, Error> {
    Err(Error::Request(message.into()))
}

impl Settings {
    /// The observed strings, each with the coefficient 1, and then the Hamiltonian's terms.
    pub fn terms(&self) -> impl Iterator<Item = WeightedString<'_>> {
        let hamiltonian = self.hamiltonian.iter().flat_map(Hamiltonian::terms).map(|term| (term.0, &term.1));
        self.observables.iter().map(|string| (1.0, string)).chain(hamiltonian)
    }

    /// A gradient is that of the sum of the [`terms`](Self::terms) from this one on.
    pub fn first_differentiated(&self) -> usize {
        if self.hamiltonian.is_some() { self.observables.len() } else { 0 }
    }

    /// Whether more is read from the final state than its probabilities in the computational basis.
    pub fn needs_phases(&self) -> bool {
        let off_diagonal = || self.terms().flat_map(|term| term.1.factors()).any(|factor| factor.1 != Pauli::Z);
        self.gradient || self.method.save_state.is_some() || !self.amplitudes.is_empty() || off_diagonal()
    }

    /// Refuses what does not suit `circuit`.
    pub fn check(&self, circuit: &Circuit) -> Result<(), Error> {
        let (qubits, marginal) = (circuit.qubits(), &self.marginal);
        let absent = |asker: &str, qubit: usize| {
            refuse(format!("{asker} names qubit {qubit}, but the circuit has {qubits} qubits, counted from 0"))
        };
        if let Some(threads) = self.method.threads.filter(|threads| !(1..=MAX_THREADS).contains(threads)) {
            return refuse(format!("{threads} threads were asked for, but a rank takes 1 to {MAX_THREADS}"));
        }
        for (_, string) in self.terms() {
            if let Some(&(qubit, _)) = string.factors().iter().find(|factor| factor.0 >= qubits) {
                return absent(&format!("\"{string}\""), qubit);
            }
        }
        if marginal.len() > MAX_MARGINAL {
            return refuse(format!("a marginal can be over {MAX_MARGINAL} qubits at most, not {}", marginal.len()));
        }
        for (index, &qubit) in marginal.iter().enumerate() {
            if qubit >= qubits {
                return absent("the marginal", qubit);
            } else if marginal[..index].contains(&qubit) {
                return refuse(format!("the marginal names qubit {qubit} twice"));
            }
        }
        if let Some(index) = self.amplitudes.iter().find(|index| index.unbounded_shr(qubits as u32) != 0) {
            return refuse(format!("there is no amplitude {index} in a state of {qubits} qubits"));
        }
        if self.gradient && self.hamiltonian.is_none() && self.observables.is_empty() {
            return refuse("a gradient needs a Hamiltonian, or strings to observe");
        }
        if self.gradient && circuit.parameters().is_empty() {
            return refuse("a gradient needs a circuit with inputs, and this one has none");
        }
        Ok(())
    }

    /// A hash of the settings and of a circuit's first steps, by which ranks find out that they were given the same.
    /// If later steps depend on outcomes, the program stands for them as the `rest`.
    pub fn fingerprint(&self, qubits: usize, steps: &[Step], rest: Option<&Program>) -> u64 {
        let hasher = &mut DefaultHasher::new();
        (qubits, &self.method, self.shots, self.seed, format!("{:?}", self.noise)).hash(hasher);
        (&self.amplitudes, &self.marginal, self.most_likely, self.gradient, self.observables.len()).hash(hasher);
        self.terms().for_each(|(coefficient, string)| (coefficient.to_bits(), string).hash(hasher));
        self.parameters.iter().for_each(|value| value.to_bits().hash(hasher));
        // Numbers are rounded, since maths libraries differ in their last bits.
        let rounded = |number: f64| (number * 1e6 + 0.123) as i64;
        for step in steps {
            std::mem::discriminant(step).hash(hasher);
            match step {
                Step::Gate(gate) => {
                    let parts = gate.matrix.as_flattened().iter().flat_map(|entry| [entry.re, entry.im]);
                    // A factor above the range of the rounded parts keeps them from cancelling.
                    let matrix = parts
                        .fold(0, |sum: i64, part| sum.wrapping_mul(0x2545_f491_4f6c_dd1d).wrapping_add(rounded(part)));
                    (&gate.controls[..], gate.target, gate.on_parity, matrix).hash(hasher);
                }
                Step::GlobalPhase(angle) => rounded(*angle).hash(hasher),
                Step::Measure { qubit, .. } | Step::Reset { qubit } => qubit.hash(hasher),
                Step::NoiseSite { gate, qubits } => (gate, &qubits[..]).hash(hasher),
            }
        }
        if let Some(Program { code, gates, subroutines, angle_pool, qubit_pool, globals, .. }) = rest {
            let bodies = Vec::from_iter(
                gates
                    .iter()
                    .map(|gate| (&gate.name, if let Body::Library(_) = gate.body { None } else { Some(&gate.body) })),
            );
            format!("{:.6?}", (code, bodies, subroutines, angle_pool, qubit_pool, globals)).hash(hasher);
        }
        hasher.finish()
    }
}
