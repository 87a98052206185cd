//! A distributed quantum state-vector simulator.
//!
//! Build a [`Circuit`] or read one from OpenQASM, and run it with a [`Simulator`] on the ranks of an
//! [`allhands::Communicator`].
//!
//! ```
//! use allhands_sim::{Circuit, Simulator};
//!
//! let mut ghz = Circuit::new(18);
//! ghz.h(0);
//! for qubit in 1..18 {
//!     ghz.cx(0, qubit);
//! }
//! for outcome in allhands::spawn(2, |comm| Simulator::new(&comm).seed(7).run(&ghz))? {
//!     assert_eq!(outcome?.counts.len(), 2);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod agree;
mod bits;
pub mod circuit;
mod cpu;
mod device;
mod error;
#[cfg(feature = "cuda")]
mod gpu;
mod lower;
mod matrix;
mod method;
mod noise;
pub mod observable;
mod plan;
mod precision;
mod qasm;
mod run;
mod state;
pub mod table;

// These two appear in the interface, so a program need not match their versions.
pub use allhands;
pub use num_complex::Complex64;

pub use circuit::{Circuit, CircuitError};
pub use device::Device;
pub use error::{Error, TooLarge};
pub use method::{Forecast, Tuning, abandon_saves};
pub use noise::{Noise, NoiseError};
pub use observable::{Hamiltonian, ObservableError, Pauli, PauliString};
pub use precision::Precision;
pub use run::{Counts, Outcome, Simulator, StandardErrors};
