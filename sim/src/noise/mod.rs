//! Noise models: channels that follow gates, and errors in reading qubits.

mod channel;
mod file;

use std::str::FromStr;

pub(crate) use channel::{Channel, Kraus, UNSURE, pick};

use crate::circuit::{Circuit, Step, Stop, Wanted};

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
    /// A later entry overrides an earlier one.
    readout: Vec<(Qubits, [f64; 2])>,
}

/// What is wrong with the text of a noise model, and on which line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NoiseError(String);

/// Some qubits, or else all.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
struct Qubits(Option<Vec<u32>>);

impl Qubits {
    fn contains(&self, qubit: u32) -> bool {
        self.0.as_ref().is_none_or(|qubits| qubits.contains(&qubit))
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Rule {
    channel: Channel,
    gates: Option<Vec<String>>,
    qubits: Qubits,
}

impl Rule {
    fn follows(&self, gate: &str) -> bool {
        self.gates.as_ref().is_none_or(|gates| gates.iter().any(|name| name.eq_ignore_ascii_case(gate)))
    }

    /// Each set of a gate's qubits that the channel acts on.
    fn sets<'q>(&self, qubits: &'q [u32]) -> impl Iterator<Item = &'q [u32]> {
        let fits = self.channel.qubits().is_none_or(|count| count == 1 || count == qubits.len());
        let together = self.channel.qubits().unwrap_or(qubits.len().clamp(1, channel::MAX_QUBITS));
        qubits.chunks(together).filter(move |qubits| fits && qubits.iter().all(|&qubit| self.qubits.contains(qubit)))
    }
}

impl FromStr for Noise {
    type Err = NoiseError;

    fn from_str(text: &str) -> Result<Self, NoiseError> {
        file::read(text).map_err(NoiseError)
    }
}

impl Noise {
    /// A sentence for each part of the model that never acts on `circuit`, as happens when a gate is misspelt or a
    /// channel has another number of qubits. Where gates depend on measurements, those of all 0s and all 1s are seen.
    pub fn warnings(&self, circuit: &Circuit, parameters: &[f64]) -> Vec<String> {
        const MAX_OUTCOMES: usize = 1000;
        let mut steps = Vec::new();
        for outcome in [false, true].into_iter().filter(|_| self.has_channels()) {
            let Ok(mut cursor) = circuit.cursor(parameters, Wanted { applied: true, ..Wanted::default() }) else {
                return Vec::new();
            };
            for _ in 0..MAX_OUTCOMES {
                let Ok(Stop::Needs(id)) = cursor.advance(&mut steps) else { break };
                cursor.resolve(id, outcome);
            }
        }
        let mut warnings = Vec::new();
        for (number, rule) in (1..).zip(&self.rules) {
            let acts = |wanted: Option<&str>| {
                steps.iter().any(|step| {
                    matches!(step, Step::Applied { name, qubits }
                        if wanted.is_none_or(|wanted| name.eq_ignore_ascii_case(wanted)) && rule.follows(name) && rule.sets(qubits).next().is_some())
                })
            };
            match &rule.gates {
                Some(gates) if acts(None) => {
                    let unused = gates.iter().filter(|gate| !acts(Some(gate)));
                    warnings.extend(
                        unused.map(|gate| format!("noise channel {number} follows no `{gate}` of the circuit")),
                    );
                }
                _ if acts(None) => {}
                _ => warnings.push(format!(
                    "noise channel {number} never acts: no gate of the circuit has its names and qubits"
                )),
            }
        }
        let absent = |qubits: &Qubits| !(0..circuit.qubits() as u32).any(|qubit| qubits.contains(qubit));
        let idle = (1..).zip(&self.readout).filter(|(_, entry)| absent(&entry.0));
        warnings.extend(
            idle.map(|(number, _)| format!("readout error {number} never acts: the circuit has none of its qubits")),
        );
        warnings
    }

    pub(crate) fn has_channels(&self) -> bool {
        !self.rules.is_empty()
    }

    /// Visits the channels that follow a gate, in order, each with the qubits that it acts on.
    pub(crate) fn try_each_after<'n, E>(
        &'n self,
        gate: &str,
        qubits: &[u32],
        mut visit: impl FnMut(&'n Channel, &[u32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut rules = self.rules.iter().filter(|rule| rule.follows(gate));
        rules.try_for_each(|rule| rule.sets(qubits).try_for_each(|qubits| visit(&rule.channel, qubits)))
    }

    /// The probabilities that a 0, and a 1, in this qubit are read as the other, unless both are zero.
    pub(crate) fn misreading(&self, qubit: u32) -> Option<[f64; 2]> {
        self.readout
            .iter()
            .rfind(|(qubits, _)| qubits.contains(qubit))
            .map(|entry| entry.1)
            .filter(|chances| *chances != [0.0; 2])
    }
}
