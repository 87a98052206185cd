//! Simulation methods: ways to represent a quantum state. The state vector is the only one so far.
//!
//! A method has two halves. Its [`Compiler`] takes the steps of a circuit and collects them into batches, without any
//! state, so a run can be checked and forecast before memory is allocated. Its [`Backend`] holds the state, applies the
//! batches and answers questions about the result. Both speak of the circuit's own qubits. When to measure, how shots
//! divide among outcomes and which noise occurs is decided above, in `run`, for all methods alike.

mod interface;
mod vector;

pub(crate) use interface::{Backend, Compiler, Halt, Readout, Share, Task, WeightedString, Workload};
pub use vector::{Forecast, Tuning, abandon_saves};
pub(crate) use vector::{StateVector, uniform};

pub(crate) use crate::state::{MAX_MARGINAL, Sample};
