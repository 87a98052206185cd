//! Circuits, built in code or read from OpenQASM.

// A circuit is a `program` for a small stack machine, so that it can hold loops, subroutines and decisions on
// measurement outcomes. The `builder` and the OpenQASM parser both write such programs. A `cursor` runs one: it does
// all the classical work, and hands out the quantum work as `step`s. Each `call` of a gate becomes an `expansion` into
// controlled 2×2 unitaries, from the gate's row in the `library` or from its definition.

mod angle;
mod builder;
mod call;
pub(crate) mod classical;
mod cursor;
mod error;
mod expansion;
pub(crate) mod library;
pub mod limits;
mod power;
pub(crate) mod program;
mod step;

pub use angle::{Angle, Parameter};
pub use builder::{Register, RegisterBit};
pub(crate) use cursor::Cursor;
pub use error::{CircuitError, Location};
pub(crate) use error::{Fallible, Fault, Source, Span, invalid, plural};
use program::Program;
pub(crate) use step::{Bit, Gate, QubitValue, Step};

pub use crate::matrix::Matrix2;

/// A quantum circuit, built in code or read from OpenQASM.
///
/// The building methods chain. The first mistake among them is kept, and [`check`](Self::check) and
/// [`Simulator::run`](crate::Simulator::run) return it.
///
/// ```
/// use allhands_sim::Circuit;
///
/// let mut circuit = Circuit::new(2);
/// let theta = circuit.parameter("theta");
/// circuit.h(0).cx(0, 1).rz(2.0 * theta, 1).measure_all();
/// circuit.check()?;
/// # Ok::<(), allhands_sim::circuit::CircuitError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Circuit {
    pub(crate) program: Program,
}

impl Circuit {
    /// The declared width. With physical qubits it is the highest `$k`, plus one.
    pub fn qubits(&self) -> usize {
        self.program.qubits
    }

    /// The names of the free parameters, in the order in which
    /// [`Simulator::parameters`](crate::Simulator::parameters) takes their values.
    pub fn parameters(&self) -> &[String] {
        &self.program.parameters
    }

    /// Places where the source may not mean what its author expects: the first of each kind.
    pub fn warnings(&self) -> &[CircuitError] {
        &self.program.warnings
    }

    /// Returns the first mistake made while building, if there was one.
    pub fn check(&self) -> Result<(), CircuitError> {
        self.program.mistake.clone().map_or(Ok(()), Err)
    }
}
