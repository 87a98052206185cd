//! Products of Pauli operators.

use std::fmt;
use std::str::FromStr;

use super::ObservableError;

/// A Pauli operator on one qubit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pauli {
    /// The bit flip.
    X,
    /// `iXZ`.
    Y,
    /// The phase flip.
    Z,
}

impl Pauli {
    const ALL: [Self; 3] = [Self::X, Self::Y, Self::Z];

    /// `None` for anything but X, Y and Z, in either case.
    pub(super) fn from_letter(letter: char) -> Option<Self> {
        "XYZ".find(letter.to_ascii_uppercase()).map(|index| Self::ALL[index])
    }
}

/// A product of Pauli operators on distinct qubits. The default, with no factors, is the identity.
///
/// ```
/// use allhands_sim::observable::{Pauli, PauliString};
///
/// let string: PauliString = "z3 X0".parse()?;
/// assert_eq!(string.factors(), [(0, Pauli::X), (3, Pauli::Z)]);
/// assert_eq!(string.to_string(), "X0 Z3");
/// # Ok::<(), allhands_sim::observable::ObservableError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PauliString {
    factors: Vec<(usize, Pauli)>,
}

impl PauliString {
    /// The product of these factors, each a qubit and its operator.
    pub fn new(factors: impl IntoIterator<Item = (usize, Pauli)>) -> Result<Self, ObservableError> {
        Self::with_identities(factors.into_iter().map(|(qubit, pauli)| (qubit, Some(pauli))).collect())
    }

    pub(super) fn with_identities(mut factors: Vec<(usize, Option<Pauli>)>) -> Result<Self, ObservableError> {
        factors.sort_unstable();
        if let Some(pair) = factors.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(ObservableError::RepeatedQubit(pair[0].0));
        }
        Ok(Self { factors: factors.into_iter().filter_map(|(qubit, pauli)| Some((qubit, pauli?))).collect() })
    }

    /// The string with one base-4 digit of `number` on each of these distinct qubits, the first's the lowest. The
    /// digits stand for I, X, Y and Z.
    pub(crate) fn numbered(number: usize, qubits: &[u32]) -> Self {
        let pauli = |digit: usize| (number >> (2 * digit) & 3).checked_sub(1).map(|index| Pauli::ALL[index]);
        let factors = qubits.iter().enumerate().map(|(digit, &qubit)| (qubit as usize, pauli(digit)));
        Self::with_identities(factors.collect()).expect("the qubits are distinct")
    }

    /// The factors other than the identity, by rising qubit.
    pub fn factors(&self) -> &[(usize, Pauli)] {
        &self.factors
    }
}

impl FromStr for PauliString {
    type Err = ObservableError;

    /// Reads `X0 Z3 Y5`, in any letter case, with any spaces, commas or `*` between factors, or none, and PennyLane's
    /// `X(0) @ Z(3)`. `I`, `I2` and the empty string are the identity.
    fn from_str(text: &str) -> Result<Self, ObservableError> {
        let is_gap = |c: char| c.is_whitespace() || ",*@()[]".contains(c);
        let mut rest = text.trim_matches(is_gap);
        let mut factors = Vec::new();
        if rest.eq_ignore_ascii_case("I") {
            return Ok(Self::default());
        }
        while let Some(letter) = rest.chars().next() {
            let number = rest[letter.len_utf8()..].trim_start().trim_start_matches(['(', '[']);
            let after = number.trim_start_matches(|c: char| c.is_ascii_digit());
            let pauli = Pauli::from_letter(letter);
            match number[..number.len() - after.len()].parse() {
                Ok(qubit) if pauli.is_some() || letter.eq_ignore_ascii_case(&'I') => factors.push((qubit, pauli)),
                _ => return Err(ObservableError::Factor(rest.chars().take_while(|&c| !is_gap(c)).take(40).collect())),
            }
            rest = after.trim_start_matches(is_gap);
        }
        Self::with_identities(factors)
    }
}

impl fmt::Display for PauliString {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let factors: Vec<_> = self.factors.iter().map(|(qubit, pauli)| format!("{pauli:?}{qubit}")).collect();
        formatter.pad(&if factors.is_empty() { "I".into() } else { factors.join(" ") })
    }
}
