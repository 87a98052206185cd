//! What is read from the state: the results at the end of a branch, and the outcomes of a fork.

use allhands::{Communicator, Op};

use super::branch::{Branch, Deferred, Fork};
use super::keys::KeyFormat;
use super::random::{NoiseRng, histogram};
use super::settings::Settings;
use super::{Counts, Outcome, StandardErrors};
use crate::agree::concatenate;
use crate::bits::{deposit, mask_of};
use crate::method::{Backend, Compiler, Sample, WeightedString};
use crate::noise::{DEPENDS_ON_STATE, pick};
use crate::{Error, Pauli, PauliString};

/// The results of the branches so far.
pub(super) struct Results {
    /// Its counts are not yet in order, and it has none of the means.
    outcome: Outcome,
    /// Means over all shots, to which each branch adds its part: first of the expectations, the energy and the marginal
    /// probabilities, in that order, and then of their squares.
    moments: [Vec<f64>; 2],
}

impl Results {
    pub fn new(settings: &Settings) -> Self {
        let marginal = if settings.marginal.is_empty() { 0 } else { 1 << settings.marginal.len() };
        let moments = std::array::from_fn(|_| vec![0.0; settings.observables.len() + 1 + marginal]);
        Self { outcome: Outcome::default(), moments }
    }

    /// Reads the final state of a branch, whose fraction of all shots is `weight`.
    pub fn read<C: Compiler>(
        &mut self,
        backend: &mut impl Backend<C>,
        branch: &Branch<C>,
        weight: f64,
    ) -> Result<(), Error> {
        let (Branch { settings, compiler, .. }, Self { outcome, moments: [means, squares] }) = (branch, self);
        let mut add = |index: usize, value: f64| {
            means[index] += weight * value;
            squares[index] += weight * value * value;
        };
        let (terms, observables) = (branch.terms(), settings.observables.len());
        if !terms.is_empty() {
            let (values, _) = backend.expectations(compiler, &terms)?;
            (0..observables).for_each(|index| add(index, values[index]));
            add(observables, values[observables..].iter().sum());
        }
        if !settings.marginal.is_empty() {
            let qubits = || settings.marginal.iter().map(|&qubit| qubit as u32);
            let values = || (0..).zip(qubits().map(|qubit| compiler.known_value(qubit)));
            let bits = |wanted| mask_of(values().filter_map(|(bit, value)| (value == wanted).then_some(bit)));
            let (uncertain, ones) = (bits(None), bits(Some(true)));
            let probabilities = backend.probabilities(compiler, &branch.uncertain(&Vec::from_iter(qubits().rev())))?;
            for (value, probability) in (0..).zip(probabilities) {
                add(observables + 1 + (deposit(value, uncertain) | ones) as usize, probability);
            }
        }
        let format = KeyFormat::new(branch);
        for (value, probability) in backend.most_likely(compiler, &format.qubits, settings.most_likely)? {
            let mut key = Vec::new();
            format.append_key(value, &mut key);
            outcome.most_likely.push((String::from_utf8_lossy(&key).into_owned(), probability));
        }
        let samples = branch.sample(backend, &format.qubits)?;
        format.count(&samples, &mut NoiseRng::new(branch.stream.child(0)), &mut outcome.counts);
        // These come last: they need the norm, which any other reading finds on the way.
        if !settings.amplitudes.is_empty() {
            outcome.amplitudes = backend.amplitudes(compiler, &settings.amplitudes)?;
        }
        backend.save(compiler)?;
        if settings.gradient {
            let terms = &terms[settings.first_differentiated()..];
            outcome.gradient = backend.gradient(compiler, terms, settings.parameters.len())?;
        }
        Ok(())
    }

    /// Adds up the `parts` of all ranks, which come from different branches. It is collective.
    pub fn combine(comm: &Communicator, mut parts: Vec<Self>) -> Result<Self, Error> {
        let mut total = parts.pop().expect("every rank has a worker");
        let Counts { keys, shots } = &mut total.outcome.counts;
        for part in parts {
            keys.push_str(&part.outcome.counts.keys);
            shots.extend(&part.outcome.counts.shots);
            total.moments.iter_mut().flatten().zip(part.moments.iter().flatten()).for_each(|(sum, part)| *sum += part);
        }
        (*keys, *shots) = (concatenate(comm, keys)?, comm.all_gather_vec(shots)?);
        total.moments.iter_mut().try_for_each(|sums| comm.all_reduce_in_place(sums, Op::Sum))?;
        Ok(total)
    }

    /// `is_random` says that the final state depends on the shot, so that the means are estimates.
    pub fn into_outcome(self, settings: &Settings, is_random: bool) -> Outcome {
        let Self { outcome, moments: [means, squares] } = self;
        let separate = |mut values: Vec<f64>| {
            let marginal = values.split_off(settings.observables.len() + 1);
            (values.pop().filter(|_| settings.hamiltonian.is_some()), values, marginal)
        };
        let standard_errors = (is_random && settings.shots > 1).then(|| {
            let variances = means.iter().zip(squares).map(|(mean, square)| (square - mean * mean).max(0.0));
            let errors = variances.map(|variance| (variance / (settings.shots - 1) as f64).sqrt());
            let (energy, expectations, marginal) = separate(errors.collect());
            StandardErrors { expectations, energy, marginal }
        });
        let (energy, expectations, marginal) = separate(means);
        Outcome { counts: outcome.counts.merged(), expectations, energy, standard_errors, marginal, ..outcome }
    }
}

impl<'a, C: Compiler> Branch<'a, C> {
    /// The [terms](Settings::terms) to measure at the end of the branch. A deferred measurement has not been made on
    /// the state, so the terms that it would have averaged to zero get the coefficient 0.
    pub fn terms(&self) -> Vec<WeightedString<'a>> {
        let vanishes =
            |&(qubit, pauli): &(usize, Pauli)| pauli != Pauli::Z && self.deferred[qubit] == Deferred::ThenRead;
        let terms = self.settings.terms();
        terms.map(|term| if term.1.factors().iter().any(vanishes) { (0.0, term.1) } else { term }).collect()
    }

    /// Measures uncertain `qubits` in each of the branch's shots.
    fn sample(&self, backend: &mut impl Backend<C>, qubits: &[u32]) -> Result<Vec<Sample>, Error> {
        match self.shots {
            0 => Ok(Vec::new()),
            shots if qubits.is_empty() => Ok(vec![Sample { outcome: 0, shots, weight: 1.0 }]),
            shots => backend.sample(&self.compiler, qubits, shots, self.stream.generator()),
        }
    }

    /// Divides the branch's shots among the outcomes of its fork.
    pub fn divide_shots(&self, backend: &mut impl Backend<C>, fork: &Fork) -> Result<Vec<Sample>, Error> {
        match fork {
            Fork::Collapse(qubits) => self.sample(backend, &self.uncertain(qubits)),
            Fork::Noise(outcomes) => Ok(outcomes.clone()),
            Fork::Kraus(kraus, qubits) => {
                // The expectations of all Pauli strings on the qubits make up their density matrix.
                let strings: Vec<_> =
                    (0..1 << (2 * qubits.len())).map(|number| PauliString::numbered(number, qubits)).collect();
                let terms: Vec<_> = strings.iter().map(|string| (1.0, string)).collect();
                let (expectations, squared_norm) = backend.expectations(&self.compiler, &terms)?;
                let probabilities = kraus.probabilities(&expectations);
                let mut rng = NoiseRng::new(self.stream.child(DEPENDS_ON_STATE));
                let above_floors = probabilities.iter().map(|&(_, above_floor)| above_floor);
                let mut samples = histogram((0..self.shots).map(|_| pick(above_floors.clone(), rng.uniform()) as u64));
                samples
                    .iter_mut()
                    .for_each(|sample| sample.weight = squared_norm * probabilities[sample.outcome as usize].0);
                Ok(samples)
            }
        }
    }
}
