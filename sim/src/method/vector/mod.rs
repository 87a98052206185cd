//! The state-vector method: all 2ⁿ amplitudes of the n qubits that are in superposition, on CPUs or GPUs.

mod atomic_file;
mod backend;
mod capacity;
mod compiler;
mod duplicate;
mod files;
mod forecast;
mod hardware;
mod placement;
mod sampling;
mod settings;

pub use atomic_file::abandon_saves;
pub use forecast::Forecast;
pub(crate) use sampling::uniform;
pub(crate) use settings::StateVector;
pub use settings::Tuning;
