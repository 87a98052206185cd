//! Real sums of Pauli strings.

use std::path::Path;
use std::str::FromStr;

use super::{ObservableError, PauliString, columns, reader};
use crate::table::{RowError, normalised, starts_comment};

/// A sum of Pauli strings with real coefficients. Terms keep their order, and equal strings are not merged.
///
/// It is read from OpenFermion's text form, or from Qiskit's labels and coefficients, where qubit 0 is rightmost:
///
/// ```
/// use allhands_sim::observable::Hamiltonian;
///
/// let openfermion: Hamiltonian = "0.5 [X0 Z2] + -1.5 []".parse()?;
/// let qiskit: Hamiltonian = "[('ZIX', (0.5+0j)), ('III', (-1.5+0j))]".parse()?;
/// assert_eq!(openfermion, qiskit);
/// # Ok::<(), allhands_sim::observable::ObservableError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hamiltonian {
    terms: Vec<(f64, PauliString)>,
}

impl Hamiltonian {
    /// The sum of these terms, each a coefficient and its string.
    pub fn new(terms: impl IntoIterator<Item = (f64, PauliString)>) -> Self {
        Self { terms: terms.into_iter().collect() }
    }

    /// Reads a file in any of the forms that [`FromStr`] takes.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ObservableError> {
        let failed = |cause| ObservableError::File { path: path.as_ref().into(), cause };
        let bytes = std::fs::read(&path).map_err(|error| failed(error.into()))?;
        String::from_utf8_lossy(&bytes).parse().map_err(|error: ObservableError| failed(error.into()))
    }

    /// Each coefficient with its string.
    pub fn terms(&self) -> &[(f64, PauliString)] {
        &self.terms
    }
}

impl FromIterator<(f64, PauliString)> for Hamiltonian {
    fn from_iter<I: IntoIterator<Item = (f64, PauliString)>>(terms: I) -> Self {
        Self::new(terms)
    }
}

impl FromStr for Hamiltonian {
    type Err = ObservableError;

    fn from_str(text: &str) -> Result<Self, ObservableError> {
        let text: String = normalised(text).lines().flat_map(|line| [without_comment(line), "\n"]).collect();
        let table =
            columns::terms(&text).map_err(|RowError { line, message }| ObservableError::Line { line, message })?;
        let text = table.unwrap_or(text);
        let line = |offset: usize| text[..offset].matches('\n').count() + 1;
        reader::terms(&text).map(Self::new).map_err(|(at, message)| ObservableError::Line { line: line(at), message })
    }
}

/// A `#` inside a table's quoted cell starts no comment.
fn without_comment(line: &str) -> &str {
    let mut quoted = false;
    let start = line.char_indices().find(|&(at, character)| {
        quoted ^= character == '"';
        !quoted && starts_comment(&line[at..])
    });
    start.map_or(line, |(at, _)| &line[..at])
}
