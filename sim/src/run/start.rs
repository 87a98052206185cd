//! The start of a run: checks of what was asked, and the circuit's first segment.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Simulator;
use super::branch::{Branch, Segment, Watch};
use super::draws::Stream;
use crate::Error;
use crate::circuit::{Circuit, Step, Wanted};
use crate::lower::Wires;
use crate::state::MAX_MARGINAL;

/// More threads than this on one rank are a mistake.
const MAX_THREADS: usize = 4096;

pub(super) struct Start<'c> {
    pub root: Branch<'c>,
    pub first: Segment<'c>,
}

fn refuse<T>(message: impl Into<String>) -> Result<T, Error> {
    Err(Error::Request(message.into()))
}

impl<'c> Start<'c> {
    /// The branch at the very start, if the settings suit the circuit.
    pub fn root(settings: &'c Simulator, circuit: &'c Circuit) -> Result<Branch<'c>, Error> {
        let (qubits, requests) = (circuit.qubits(), &settings.requests);
        let absent = |asker: String, qubit: usize| {
            refuse(format!("{asker} names qubit {qubit}, but the circuit has {qubits} qubits, counted from 0"))
        };
        if let Some(threads) = settings.threads.filter(|threads| !(1..=MAX_THREADS).contains(threads)) {
            return refuse(format!("{threads} threads were asked for, but a rank takes 1 to {MAX_THREADS}"));
        }
        for string in requests.strings() {
            if let Some(&(qubit, _)) = string.factors().iter().find(|factor| factor.0 >= qubits) {
                return absent(format!("\"{string}\""), qubit);
            }
        }
        if requests.marginal.len() > MAX_MARGINAL {
            return refuse(format!(
                "a marginal can be over {MAX_MARGINAL} qubits at most, not {}",
                requests.marginal.len()
            ));
        }
        for (index, &qubit) in requests.marginal.iter().enumerate() {
            if qubit >= qubits {
                return absent("the marginal".into(), qubit);
            } else if requests.marginal[..index].contains(&qubit) {
                return refuse(format!("the marginal names qubit {qubit} twice"));
            }
        }
        if let Some(index) =
            requests.amplitudes.iter().find(|index| index.checked_shr(qubits as u32).is_some_and(|rest| rest != 0))
        {
            return refuse(format!("there is no amplitude {index} in a state of {qubits} qubits"));
        }
        if requests.gradient && requests.hamiltonian.is_none() && requests.observables.is_empty() {
            return refuse("a gradient needs a Hamiltonian, or strings to observe");
        }
        if requests.gradient && circuit.parameters().is_empty() {
            return refuse("a gradient needs a circuit with inputs, and this one has none");
        }
        let wanted = Wanted { derivatives: requests.gradient, applied: settings.noise.has_channels() };
        let mut wires = if settings.initial_state.is_some() { Wires::loaded(qubits) } else { Wires::new(qubits) };
        wires.needs_plan = requests.gradient;
        Ok(Branch::root(circuit.cursor(&settings.parameters, wanted)?, &settings.noise, wires, settings.shots)?)
    }

    pub fn new(settings: &Simulator, mut root: Branch<'c>, seed: u64) -> Result<Self, Error> {
        root.stream = Stream::new(seed);
        let first = root.segment()?;
        let start = Self { root, first };
        let (requests, noisy) = (&settings.requests, settings.noise.has_channels());
        let cause = if noisy { "the run is noisy" } else { "the circuit measures or resets a qubit before its end" };
        if start.is_random() && settings.shots == 0 {
            return refuse(format!("{cause}, so it needs at least one shot"));
        }
        let mixed = start.is_random() || start.root.watch.contains(&Watch::Read);
        for (asked, possible, purpose) in [
            (!requests.amplitudes.is_empty(), !mixed, "take amplitudes from"),
            (requests.save.is_some(), !mixed, "save"),
            (requests.gradient, !start.is_random(), "take a gradient of"),
            (requests.most_likely > 0, !start.is_random(), "find the most likely outcomes of"),
        ] {
            if asked && !possible {
                return refuse(format!("{cause}, so there is no single state to {purpose}"));
            }
        }
        Ok(start)
    }

    /// Whether the final state depends on the shot.
    pub fn is_random(&self) -> bool {
        self.first.split.is_some() || self.root.noise.has_channels()
    }
}

/// Covers the settings and the start of the circuit. Matrices are rounded, since maths libraries differ in last bits.
pub(super) fn fingerprint(settings: &Simulator, root: &Branch) -> u64 {
    let mut hasher = DefaultHasher::new();
    let Simulator { precision, device, shots, seed, requests, tuning, parameters, noise, initial_state, .. } = settings;
    (root.wires().qubits(), precision, device, shots, seed, initial_state.is_some(), requests.save.is_some())
        .hash(&mut hasher);
    (tuning.replicate_bytes, tuning.share_memory, tuning.memory_limit, format!("{noise:?}")).hash(&mut hasher);
    (&requests.amplitudes, &requests.marginal, requests.most_likely, requests.gradient, requests.observables.len())
        .hash(&mut hasher);
    requests.strings().for_each(|string| string.factors().hash(&mut hasher));
    let coefficients = requests.hamiltonian.iter().flat_map(|hamiltonian| hamiltonian.terms()).map(|term| &term.0);
    parameters.iter().chain(coefficients).for_each(|value| value.to_bits().hash(&mut hasher));
    for step in root.steps() {
        std::mem::discriminant(step).hash(&mut hasher);
        match step {
            Step::Gate(gate) => {
                gate.controls.iter().for_each(|control| (control.qubit, control.value).hash(&mut hasher));
                let mixture =
                    gate.matrix.as_flattened().iter().fold(0.0, |sum, entry| (sum * 0.7 + entry.re) * 0.7 + entry.im);
                (gate.target, (mixture * 1e6 + 0.123) as i64).hash(&mut hasher);
            }
            Step::Measure { qubit, .. } | Step::Reset { qubit } => qubit.hash(&mut hasher),
            Step::Phase(_) | Step::Applied { .. } => {}
        }
    }
    hasher.finish()
}
