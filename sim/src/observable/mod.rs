//! What can be measured on a state: Pauli strings, and real sums of them.

mod columns;
mod error;
mod hamiltonian;
mod pauli;
mod reader;

pub use error::ObservableError;
pub use hamiltonian::Hamiltonian;
pub use pauli::{Pauli, PauliString};
