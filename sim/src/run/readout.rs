//! What is read from the state: at the end of a branch, and to decide a split.

use std::path::PathBuf;

use num_complex::Complex64;

use super::Counts;
use super::branch::{Branch, Split, Watch};
use super::draws::{Dice, tallied};
use super::keys::KeyFormat;
use crate::Error;
use crate::bits::{bit, deposit, mask_of};
use crate::lower::Place;
use crate::noise::pick;
use crate::observable::{Hamiltonian, Pauli, PauliString};
use crate::state::{Engine, Executor, Sample, State, Term};

/// What is wanted besides counts.
#[derive(Clone, Debug, Default)]
pub(super) struct Requests {
    pub observables: Vec<PauliString>,
    pub hamiltonian: Option<Hamiltonian>,
    pub marginal: Vec<usize>,
    pub amplitudes: Vec<u64>,
    pub most_likely: usize,
    pub gradient: bool,
    pub save: Option<PathBuf>,
}

impl Requests {
    fn energy_terms(&self) -> &[(f64, PauliString)] {
        self.hamiltonian.as_ref().map_or(&[], Hamiltonian::terms)
    }

    /// The observed strings, and then the Hamiltonian's.
    pub fn strings(&self) -> impl Iterator<Item = &PauliString> {
        self.observables.iter().chain(self.energy_terms().iter().map(|term| &term.1))
    }

    /// Whether more than probabilities is read.
    pub fn need_phases(&self) -> bool {
        let coherent = |string: &PauliString| string.factors().iter().any(|factor| factor.1 != Pauli::Z);
        self.gradient || self.save.is_some() || !self.amplitudes.is_empty() || self.strings().any(coherent)
    }

    /// The strings on slots, and the factors that their other qubits contribute.
    pub fn terms(&self, branch: &Branch) -> (Vec<Term>, Vec<f64>) {
        self.strings().map(|string| placed(branch, string)).unzip()
    }

    /// The sum that a gradient is taken of, on slots.
    pub fn objective(&self, branch: &Branch) -> (Vec<Term>, Vec<f64>) {
        let observed = self.observables.iter().filter(|_| self.hamiltonian.is_none()).map(|string| (1.0, string));
        let weighted = observed.chain(self.energy_terms().iter().map(|(coefficient, string)| (*coefficient, string)));
        let on_slots = weighted.map(|(coefficient, string)| (coefficient, placed(branch, string)));
        on_slots.map(|(coefficient, (term, factor))| (term, coefficient * factor)).unzip()
    }
}

/// The results of the branches so far.
#[derive(Default)]
pub(super) struct Findings {
    pub counts: Counts,
    /// Means over the shots, to which each branch adds its share: of the expectations, the energy and the marginal
    /// probabilities, in that order; and of their squares.
    pub means: [Vec<f64>; 2],
    pub amplitudes: Vec<Complex64>,
    pub most_likely: Vec<(String, f64)>,
    pub gradient: Vec<f64>,
}

impl Findings {
    pub fn new(requests: &Requests) -> Self {
        let marginal = if requests.marginal.is_empty() { 0 } else { 1 << requests.marginal.len() };
        Self { means: std::array::from_fn(|_| vec![0.0; requests.observables.len() + 1 + marginal]), ..Self::default() }
    }

    /// Adds the findings of other branches.
    pub fn merge(&mut self, other: &Self) {
        self.counts.append(&other.counts);
        self.means.iter_mut().flatten().zip(other.means.iter().flatten()).for_each(|(sum, part)| *sum += part);
    }

    /// Reads a finished branch, which has `share` of the shots.
    pub fn read<E: Engine>(
        &mut self,
        executor: &Executor<E>,
        state: &mut State<E>,
        branch: &Branch,
        requests: &Requests,
        share: f64,
    ) -> Result<(), Error> {
        let _span = executor.env().job.span("read-out").with("shots", branch.shots);
        let [means, squares] = &mut self.means;
        let mut add = |index: usize, value: f64| {
            means[index] += share * value;
            squares[index] += share * value * value;
        };
        let (terms, factors) = requests.terms(branch);
        if !terms.is_empty() {
            let mut values: Vec<_> = executor
                .expect(state, &terms)?
                .0
                .into_iter()
                .zip(factors)
                .map(|(value, factor)| value * factor)
                .collect();
            let energy = values
                .drain(requests.observables.len()..)
                .zip(requests.energy_terms())
                .map(|(value, term)| value * term.0)
                .sum();
            values.into_iter().chain([energy]).enumerate().for_each(|(index, value)| add(index, value));
        }
        if !requests.marginal.is_empty() {
            let qubits: Vec<_> = requests.marginal.iter().map(|&qubit| qubit as u32).collect();
            let digits = |wanted: Option<bool>| {
                mask_of(
                    (0..)
                        .zip(&qubits)
                        .filter(|(_, qubit)| branch.wires().classical(**qubit) == wanted)
                        .map(|(digit, _)| digit),
                )
            };
            let (free, set) = (digits(None), digits(Some(true)));
            let slots: Vec<_> = branch.slots(&qubits).into_iter().rev().collect();
            for (outcome, probability) in (0..).zip(executor.probabilities(state, &slots)?) {
                add(requests.observables.len() + 1 + (deposit(outcome, free) | set) as usize, probability);
            }
        }
        let format = KeyFormat::new(branch);
        for (outcome, probability) in executor.most_likely(state, &format.slots, requests.most_likely)? {
            let mut key = Vec::new();
            format.key(outcome, &mut key);
            self.most_likely.push((String::from_utf8_lossy(&key).into_owned(), probability));
        }
        let samples = branch.stream.sample(executor, state, &format.slots, branch.shots)?;
        format.write(&samples, &mut Dice::new(branch.stream.child(0)), &mut self.counts);
        // Amplitudes come last, since they need the norm that any other reading has found.
        if !requests.amplitudes.is_empty() {
            let slots: Vec<_> = requests.amplitudes.iter().map(|&index| basis_state(branch, index)).collect();
            let stored =
                executor.amplitudes(state, &slots.iter().map(|slots| slots.unwrap_or(0)).collect::<Vec<_>>())?;
            let global = branch.wires().global();
            self.amplitudes = stored
                .into_iter()
                .zip(slots)
                .map(|(value, slots)| slots.map_or(Complex64::ZERO, |_| value * global))
                .collect();
        }
        Ok(())
    }
}

/// Divides a branch's shots among the outcomes of its split.
pub(super) fn divide<E: Engine>(
    executor: &Executor<E>,
    state: &mut State<E>,
    branch: &Branch,
    split: &Split,
) -> Result<Vec<Sample>, Error> {
    let _span = executor.env().job.span("measurement").with("shots", branch.shots);
    match split {
        Split::Measure(qubits) => branch.stream.sample(executor, state, &branch.slots(qubits), branch.shots),
        Split::Chance(outcomes) => Ok(outcomes.clone()),
        Split::Kraus(kraus, qubits) => {
            let string = |number: usize| {
                let paulis = [None, Some(Pauli::X), Some(Pauli::Y), Some(Pauli::Z)];
                term(
                    branch,
                    qubits
                        .iter()
                        .enumerate()
                        .filter_map(|(digit, &qubit)| Some((qubit, paulis[number >> (2 * digit) & 3]?))),
                )
            };
            let (terms, factors): (Vec<_>, Vec<_>) = (0..1 << (2 * qubits.len())).map(string).unzip();
            let (values, norm) = executor.expect(state, &terms)?;
            let chances =
                kraus.chances(&values.iter().zip(factors).map(|(value, factor)| value * factor).collect::<Vec<_>>());
            let mut dice = Dice::new(branch.stream.child(crate::noise::UNSURE));
            let mut samples =
                tallied((0..branch.shots).map(|_| pick(chances.iter().map(|chance| chance.1), dice.uniform()) as u64));
            samples.iter_mut().for_each(|sample| sample.weight = norm * chances[sample.outcome as usize].0);
            Ok(samples)
        }
    }
}

/// As [`term`], for a string whose qubits are known to exist.
fn placed(branch: &Branch, string: &PauliString) -> (Term, f64) {
    term(branch, string.factors().iter().map(|&(qubit, pauli)| (qubit as u32, pauli)))
}

/// A string on slots, and the factor that its other qubits contribute.
fn term(branch: &Branch, factors: impl Iterator<Item = (u32, Pauli)>) -> (Term, f64) {
    let (mut term, mut factor) = (Term::default(), 1.0);
    for (qubit, pauli) in factors {
        match branch.wires().place(qubit) {
            Place::Classical(value) if pauli == Pauli::Z => factor *= if value { -1.0 } else { 1.0 },
            Place::Slot(slot) if pauli == Pauli::Z => term.z |= bit(slot),
            Place::Slot(slot) if branch.watch[qubit as usize] != Watch::Read => {
                term.x |= bit(slot);
                term.z |= if pauli == Pauli::Y { bit(slot) } else { 0 };
            }
            // A qubit in a basis state, or one measured before its last gate, has no coherence.
            _ => return (Term::default(), 0.0),
        }
    }
    (term, factor)
}

/// The slots that are 1 in the basis state `index`, unless a classical qubit rules it out.
fn basis_state(branch: &Branch, index: u64) -> Option<u64> {
    (0..branch.wires().qubits() as u32).try_fold(0, |slots, qubit| {
        let value = index.checked_shr(qubit).is_some_and(|rest| rest & 1 == 1);
        match branch.wires().place(qubit) {
            Place::Slot(slot) => Some(slots | u64::from(value) << slot),
            Place::Classical(known) => (known == value).then_some(slots),
        }
    })
}
