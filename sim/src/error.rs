//! Why a simulation could not be run.

use std::fmt;

use bytesize::ByteSize;

use crate::circuit::CircuitError;
use crate::{Device, Precision};

/// A failed simulation. Unless communication itself failed, every rank gets an error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The circuit is malformed, or failed while it ran.
    #[error(transparent)]
    Circuit(#[from] CircuitError),
    /// A rank died, stalled or disagreed, or this rank's GPU failed.
    #[error(transparent)]
    Communication(#[from] allhands::Error),
    /// There is no GPU to use: a driver, a library or the feature `cuda` is missing, or the kernels do not compile.
    #[error("{0}")]
    NoGpu(String),
    /// The state does not fit in memory. It was not allocated.
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    /// The probabilities no longer add up to 1, so no result is given.
    #[error(
        "the state's probabilities add up to {squared_norm}, so it gives no result; {}",
        if *precision == Precision::F32 { "run the circuit in f64" } else { "the fault is in the simulator or the hardware" }
    )]
    #[non_exhaustive]
    BrokenState {
        /// Their sum.
        squared_norm: f64,
        /// The precision of the run.
        precision: Precision,
    },
    /// Something was asked that the circuit cannot answer.
    #[error("{0}")]
    Request(String),
    /// A state could not be loaded or saved. No existing file was changed.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    StateFile {
        /// The file.
        path: std::path::PathBuf,
        /// What is wrong.
        cause: String,
    },
    /// The ranks were not all given the same circuit and settings.
    #[error("rank {rank} was given another circuit, or other settings, than rank 0")]
    #[non_exhaustive]
    DifferentJobs {
        /// The first rank that differs.
        rank: usize,
    },
    /// The ranks made different plans from one circuit.
    #[error(
        "the ranks made different plans for the circuit; run the same build with the same maths library on all hosts"
    )]
    DifferentPlans,
    /// Another rank failed where this one did not.
    #[error("{message}")]
    #[non_exhaustive]
    OnRank {
        /// The first rank that failed.
        rank: usize,
        /// Its error.
        message: String,
    },
}

impl Error {
    pub(crate) fn state_file(path: &std::path::Path, cause: impl ToString) -> Self {
        Self::StateFile { path: path.into(), cause: cause.to_string() }
    }
}

/// The size of a state that does not fit, and what would.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct TooLarge {
    /// The qubits that need storage: those that are ever in a superposition.
    pub qubits: u32,
    /// The precision that was asked for.
    pub precision: Precision,
    /// Whose memory it is.
    pub device: Device,
    /// How many states are needed at once: two for a gradient.
    pub states: u32,
    /// The bytes available on all hosts, or all GPUs, together.
    pub available: u64,
    /// The most qubits that fit in that precision.
    pub fitting: u32,
}

impl fmt::Display for TooLarge {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { qubits, precision, device, states, available, fitting } = *self;
        let exponent = qubits + precision.amplitude_bytes().ilog2();
        write!(formatter, "a state of {qubits} qubits in {precision} needs ")?;
        match 1_u64.checked_shl(exponent) {
            Some(bytes) => write!(formatter, "{bytes} bytes ({})", ByteSize(bytes))?,
            None => write!(formatter, "2^{exponent} bytes")?,
        }
        if states > 1 {
            write!(formatter, ", and a gradient needs {states} of them")?;
        }
        let memory = if device == Device::Gpu { "GPU memory" } else { "memory" };
        write!(formatter, ", but the {memory} available is {}: {fitting} qubits would fit", ByteSize(available))?;
        if precision == Precision::F64 {
            write!(formatter, ", or {} in f32", fitting + 1)?;
        }
        Ok(())
    }
}
