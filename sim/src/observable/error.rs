//! Errors in the text of observables.

/// A Pauli string or Hamiltonian that could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ObservableError {
    /// A factor is not a letter and a qubit.
    #[error("`{0}` is not a Pauli factor; write a letter and a qubit, as in `X0 Z3`")]
    Factor(String),
    /// Two factors act on one qubit.
    #[error("qubit {0} appears twice in one Pauli string")]
    RepeatedQubit(usize),
    /// The text of a Hamiltonian is wrong.
    #[error("line {line}: {message}")]
    #[non_exhaustive]
    Line {
        /// Counted from 1.
        line: usize,
        /// What is wrong there.
        message: String,
    },
    /// A file could not be read, or its text is wrong.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: std::path::PathBuf,
        /// An I/O error, or [`ObservableError::Line`].
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}
