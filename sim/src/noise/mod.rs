//! Noise models: channels that follow gates, and errors in reading qubits.

mod channel;
mod file;

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

pub(crate) use channel::{Channel, DEPENDS_ON_STATE, Kraus, PAULIS, pick};

use crate::circuit::{Circuit, Cursor, Step, library};

/// Up to this many rules are quicker to try than to look up.
const FEW_RULES: usize = 4;

/// Which errors follow which gates, and how measurements are misread. It is read from TOML:
///
/// ```
/// let noise: allhands_sim::Noise = r#"
///     [[channel]]
///     type = "depolarizing"
///     probability = 0.01
///     gates = ["cx"]
///
///     [[readout]]
///     zero_to_one = 0.01
///     one_to_zero = 0.03
/// "#
/// .parse()?;
/// # Ok::<(), allhands_sim::NoiseError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Noise {
    rules: Vec<Rule>,
    /// The numbers of the rules that name each qubit, and under `None` of those for all qubits. A device's model has
    /// rules for each of its qubits, and trying them all after each gate would be slow.
    index: BTreeMap<Option<u32>, Vec<usize>>,
    /// The gates that some rule names, as written and by their standard names.
    named_gates: Vec<String>,
    /// The probabilities that a 0 and a 1 are read as the other. A later entry overrides an earlier one.
    readout: Vec<(Qubits, [f64; 2])>,
}

/// What is wrong with the text of a noise model, and on which line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NoiseError(String);

/// Some qubits, or else all.
#[derive(Clone, Debug, Default, PartialEq)]
struct Qubits(Option<Vec<u32>>);

impl Qubits {
    fn contains(&self, qubit: u32) -> bool {
        self.0.as_ref().is_none_or(|qubits| qubits.contains(&qubit))
    }
}

/// The names that an entry of `gates` stands for: the standard one, and the one written, which a program's own gate may
/// have.
fn spellings(written: &str) -> impl Iterator<Item = &str> {
    [written].into_iter().chain(library::noise_name(written))
}

/// A channel, and the gates and qubits that it follows. Without `gates` it follows all.
#[derive(Clone, Debug, PartialEq)]
struct Rule {
    channel: Channel,
    gates: Option<Vec<String>>,
    /// The [`spellings`] of all its gates.
    names: Vec<String>,
    qubits: Qubits,
}

impl Rule {
    fn follows(&self, gate: &str) -> bool {
        self.gates.is_none() || self.names.iter().any(|name| name.eq_ignore_ascii_case(gate))
    }

    /// Each set of a gate's qubits that the channel acts on.
    fn sets<'q>(&self, qubits: &'q [u32]) -> impl Iterator<Item = &'q [u32]> {
        let fits = self.channel.qubits().is_none_or(|count| count == 1 || count == qubits.len());
        let together = self.channel.qubits().unwrap_or(qubits.len().clamp(1, channel::MAX_QUBITS));
        qubits.chunks(together).filter(move |qubits| fits && qubits.iter().all(|&qubit| self.qubits.contains(qubit)))
    }
}

impl Noise {
    fn new(rules: Vec<Rule>, readout: Vec<(Qubits, [f64; 2])>) -> Self {
        let mut index = BTreeMap::<_, Vec<_>>::new();
        for (number, rule) in rules.iter().enumerate() {
            let keys = rule.qubits.0.as_ref().map_or(vec![None], |qubits| qubits.iter().copied().map(Some).collect());
            keys.into_iter().for_each(|key| index.entry(key).or_default().push(number));
        }
        let named_gates = BTreeSet::from_iter(rules.iter().flat_map(|rule| &rule.names)).into_iter().cloned().collect();
        Self { rules, index, named_gates, readout }
    }

    /// The numbers, ascending, of the rules that may follow a gate on `qubits`.
    fn candidates(&self, qubits: &[u32]) -> SmallVec<usize, 16> {
        let mut numbers = SmallVec::new();
        for key in qubits.iter().copied().map(Some).chain([None]) {
            numbers.extend(self.index.get(&key).into_iter().flatten());
        }
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// A sentence for each part of the model that never acts on `circuit`, as happens when a gate is misspelt or a
    /// channel has another number of qubits. Where gates depend on measurements, those of all 0s and all 1s are seen.
    pub fn warnings(&self, circuit: &Circuit, parameters: &[f64]) -> Vec<String> {
        const MAX_OUTCOMES: usize = 1000;
        let (mut steps, mut caveat) = (Vec::new(), "");
        for outcome in [false, true].into_iter().filter(|_| !self.rules.is_empty()) {
            let Ok(mut cursor) = Cursor::new(circuit, parameters, false, self.named_gates()) else {
                return Vec::new();
            };
            for _ in 0..MAX_OUTCOMES {
                let Ok(Some(id)) = cursor.advance() else { break };
                cursor.resolve(id, outcome);
                caveat = " (on the paths where all measurements give 0, or all give 1)";
            }
            steps.append(&mut cursor.steps);
        }
        let mut followed = vec![FxHashSet::<&str>::default(); self.rules.len()];
        for step in &steps {
            let Step::NoiseSite { gate: name, qubits } = step else { continue };
            for number in self.candidates(qubits) {
                let rule = &self.rules[number];
                followed[number].extend((rule.follows(name) && rule.sets(qubits).next().is_some()).then_some(&**name));
            }
        }
        let mut warnings = Vec::new();
        for ((number, rule), names) in (1..).zip(&self.rules).zip(followed) {
            if names.is_empty() {
                let cause = "no gate of the circuit has its names and qubits";
                warnings.push(format!("noise channel {number} never acts: {cause}{caveat}"));
                continue;
            }
            let is_followed = |spelling: &str| names.iter().any(|name| name.eq_ignore_ascii_case(spelling));
            for gate in rule.gates.iter().flatten().filter(|gate| !spellings(gate).any(is_followed)) {
                warnings.push(format!("noise channel {number} follows no `{gate}` of the circuit{caveat}"));
            }
        }
        let absent = |qubits: &Qubits| !(0..circuit.qubits() as u32).any(|qubit| qubits.contains(qubit));
        for (number, _) in (1..).zip(&self.readout).filter(|(_, entry)| absent(&entry.0)) {
            warnings.push(format!("readout error {number} never acts: the circuit has none of its qubits"));
        }
        warnings
    }

    /// The gates that channels name, unless there are no channels.
    pub(crate) fn named_gates(&self) -> Option<&[String]> {
        (!self.rules.is_empty()).then_some(&self.named_gates)
    }

    /// Visits the channels that follow a gate, in order, each with the qubits that it acts on.
    pub(crate) fn try_each_after<'n, E>(
        &'n self,
        gate: &str,
        qubits: &[u32],
        mut visit: impl FnMut(&'n Channel, &[u32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut apply = |rule: &'n Rule| match rule.follows(gate) {
            true => rule.sets(qubits).try_for_each(|qubits| visit(&rule.channel, qubits)),
            false => Ok(()),
        };
        if self.rules.len() <= FEW_RULES {
            return self.rules.iter().try_for_each(apply);
        }
        self.candidates(qubits).iter().try_for_each(|&number| apply(&self.rules[number]))
    }

    /// The probabilities that a 0, and a 1, in this qubit are read as the other, unless both are zero.
    pub(crate) fn readout_error(&self, qubit: u32) -> Option<[f64; 2]> {
        let (_, flips) = self.readout.iter().rfind(|(qubits, _)| qubits.contains(qubit))?;
        (*flips != [0.0; 2]).then_some(*flips)
    }
}
