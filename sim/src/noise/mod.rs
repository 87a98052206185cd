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
}

impl FromStr for Noise {
    type Err = NoiseError;

    fn from_str(text: &str) -> Result<Self, NoiseError> {
        file::read(text).map_err(NoiseError)
    }
}

impl Noise {
    /// The gates that a channel names but never follows in `circuit`, which may be misspelt or have another number of
    /// qubits. Nothing is said of a circuit whose gates depend on measurements.
    pub fn unused_gates(&self, circuit: &Circuit, parameters: &[f64]) -> Vec<&str> {
        if self.rules.iter().all(|rule| rule.gates.is_none()) {
            return Vec::new();
        }
        let mut steps = Vec::new();
        let wanted = Wanted { applied: true, ..Wanted::default() };
        if !matches!(
            circuit.cursor(parameters, wanted).and_then(|mut cursor| cursor.advance(&mut steps)),
            Ok(Stop::End)
        ) {
            return Vec::new();
        }
        let used = |rule: &Rule, gate: &str| {
            let fits = |count| rule.channel.qubits().is_none_or(|qubits| qubits == 1 || qubits == count);
            steps.iter().any(|step| matches!(step, Step::Applied { name, qubits } if name.eq_ignore_ascii_case(gate) && fits(qubits.len())))
        };
        let named = self.rules.iter().flat_map(|rule| rule.gates.iter().flatten().map(move |gate| (rule, gate)));
        named.filter(|(rule, gate)| !used(rule, gate)).map(|(_, gate)| &gate[..]).collect()
    }

    pub(crate) fn has_channels(&self) -> bool {
        !self.rules.is_empty()
    }

    /// The channels that follow a gate, in order, each with the qubits that it acts on.
    pub(crate) fn after<'n, 'q>(
        &'n self,
        gate: &str,
        qubits: &'q [u32],
    ) -> impl Iterator<Item = (&'n Channel, &'q [u32])> {
        self.rules.iter().filter(move |rule| rule.follows(gate)).flat_map(move |rule| {
            let together = rule.channel.qubits().unwrap_or(qubits.len().clamp(1, channel::MAX_QUBITS));
            let fits = rule.channel.qubits().is_none_or(|count| count == 1 || count == qubits.len());
            let chosen = qubits
                .chunks(together)
                .filter(move |qubits| fits && qubits.iter().all(|&qubit| rule.qubits.contains(qubit)));
            chosen.map(move |qubits| (&rule.channel, qubits))
        })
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
