//! The TOML form of a noise model.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use num_complex::Complex64;
use serde::Deserialize;
use toml::Spanned;

use super::channel::{Channel, Kraus, MAX_QUBITS};
use super::{Noise, NoiseError, Qubits, Rule, spellings};
use crate::matrix::{IDENTITY, Matrix4, side_by_side, tabulate};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    channel: Vec<Spanned<Entry>>,
    #[serde(default)]
    readout: Vec<Readout>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    r#type: String,
    gates: Option<Vec<String>>,
    qubits: Option<Vec<u32>>,
    probability: Option<Probability>,
    errors: Option<BTreeMap<String, Probability>>,
    operators: Option<Vec<Vec<Vec<Number>>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Readout {
    qubits: Option<Vec<u32>>,
    zero_to_one: Probability,
    one_to_zero: Probability,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
struct Probability(f64);

impl TryFrom<f64> for Probability {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        let probability = (0.0..=1.0).contains(&value).then_some(Self(value));
        probability.ok_or_else(|| format!("{value} is not a probability from 0 to 1"))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "a matrix entry is a number, or [real, imaginary]")]
enum Number {
    Real(f64),
    Complex(f64, f64),
}

impl FromStr for Noise {
    type Err = NoiseError;

    fn from_str(text: &str) -> Result<Self, NoiseError> {
        read(text).map_err(NoiseError)
    }
}

impl Noise {
    /// Reads a TOML file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, NoiseError> {
        let bytes = std::fs::read(&path).map_err(|error| error.to_string());
        let noise = bytes.and_then(|bytes| read(&String::from_utf8_lossy(&bytes)));
        noise.map_err(|cause| NoiseError(format!("{}: {cause}", path.as_ref().display())))
    }
}

fn read(text: &str) -> Result<Noise, String> {
    let file: File = toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())?;
    if file.channel.is_empty() && file.readout.is_empty() {
        return Err("a noise model needs at least one [[channel]] or [[readout]]".into());
    }
    let rules = file.channel.into_iter().map(|entry| {
        let start = entry.span().start;
        let entry = entry.into_inner();
        let channel =
            channel(&entry).map_err(|cause| format!("line {}: {cause}", text[..start].matches('\n').count() + 1))?;
        let gates: Option<Vec<String>> = entry.gates.map(|gates| gates.iter().map(|gate| gate.trim().into()).collect());
        let names = gates.iter().flatten().flat_map(|gate| spellings(gate)).map(String::from).collect();
        Ok(Rule { channel, gates, names, qubits: Qubits(entry.qubits) })
    });
    let readout =
        file.readout.into_iter().map(|entry| (Qubits(entry.qubits), [entry.zero_to_one.0, entry.one_to_zero.0]));
    Ok(Noise::new(rules.collect::<Result<_, String>>()?, readout.collect()))
}

fn channel(entry: &Entry) -> Result<Channel, String> {
    let not_a_gate =
        |name: &&String| ["measure", "reset", "barrier", "delay"].contains(&&name.trim().to_lowercase()[..]);
    if let Some(name) = entry.gates.iter().flatten().find(not_a_gate) {
        return Err(format!("channels follow gates, and `{name}` is none; errors of measurement go under [[readout]]"));
    }
    let kind = entry.r#type.trim().to_lowercase().replace([' ', '-'], "_").replace("depolarising", "depolarizing");
    let needs =
        |key: &str| Err(format!("a channel of type \"{kind}\" takes `{key}`, and otherwise only `gates` and `qubits`"));
    match (&kind[..], entry.probability, &entry.errors, &entry.operators) {
        ("depolarizing", Some(Probability(probability)), None, None) => Ok(Channel::Depolarizing(probability)),
        ("amplitude_damping", Some(Probability(probability)), None, None) => {
            Kraus::amplitude_damping(probability).map(Channel::Kraus)
        }
        // The same channel as a random Z, which needs no look at the state.
        ("phase_damping", Some(Probability(probability)), None, None) => {
            Ok(Channel::Pauli { qubits: 1, errors: vec![(3, (1.0 - (1.0 - probability).sqrt()) / 2.0)] })
        }
        ("pauli", None, Some(errors), None) => pauli(errors),
        ("kraus", None, None, Some(operators)) => kraus(operators),
        ("depolarizing" | "amplitude_damping" | "phase_damping", ..) => needs("probability"),
        ("pauli", ..) => needs("errors"),
        ("kraus", ..) => needs("operators"),
        _ => Err(format!(
            "the type \"{}\" is none of depolarizing, pauli, amplitude_damping, phase_damping and kraus",
            entry.r#type
        )),
    }
}

fn pauli(labelled: &BTreeMap<String, Probability>) -> Result<Channel, String> {
    let qubits = labelled.keys().next().map_or(1, String::len);
    let mut errors = Vec::new();
    for (label, &Probability(probability)) in labelled {
        let digits = label
            .chars()
            .rev()
            .try_fold(0, |code, letter| Some(code << 2 | "IXYZ".find(letter.to_ascii_uppercase())? as u64));
        let code = digits.filter(|_| label.len() == qubits && (1..=MAX_QUBITS).contains(&qubits));
        let code = code.ok_or_else(|| {
            format!("the label \"{label}\" must have one of I, X, Y and Z per qubit, as many as the others")
        })?;
        errors.extend((code != 0).then_some((code, probability)));
    }
    let total: f64 = labelled.values().map(|probability| probability.0).sum();
    let lists_identity = errors.len() < labelled.len();
    if total > 1.0 + 1e-9 || lists_identity && total < 1.0 - 1e-9 {
        return Err(format!(
            "the probabilities add up to {total}; leave out the identity, and it gets what is left of 1"
        ));
    }
    Ok(Channel::Pauli { qubits, errors })
}

fn kraus(operators: &[Vec<Vec<Number>>]) -> Result<Channel, String> {
    let size = operators.first().map_or(0, Vec::len);
    if !matches!(size, 2 | 4)
        || operators.iter().any(|rows| rows.len() != size || rows.iter().any(|row| row.len() != size))
    {
        return Err("the operators must be all 2 × 2 or all 4 × 4, each a list of rows".into());
    }
    let matrices = operators.iter().map(|rows| -> Matrix4 {
        let entry = |row: usize, column: usize| match rows[row][column] {
            Number::Real(re) => re.into(),
            Number::Complex(re, im) => Complex64::new(re, im),
        };
        if size == 2 { side_by_side(&tabulate(entry), &IDENTITY) } else { tabulate(entry) }
    });
    Kraus::new(size / 2, matrices).map(Channel::Kraus)
}
