//! Circuits, built in code or read from OpenQASM.

// A circuit is a program for a small stack machine, so that it can hold loops, subroutines and decisions on measurement
// outcomes. A cursor runs that program. It does all the classical work and hands out the quantum work as steps:
// controlled 2×2 unitaries, measurements and resets. Those are public only for the tests' reference simulator.

mod angle;
mod builder;
pub(crate) mod classical;
mod cursor;
mod error;
mod expand;
pub(crate) mod library;
pub mod limits;
mod marks;
mod matrix;
pub(crate) mod modifier;
pub(crate) mod names;
mod power;
pub(crate) mod program;
mod step;

pub use angle::{Angle, Parameter};
pub use builder::{Register, RegisterBit};
#[doc(hidden)]
pub use cursor::Cursor;
pub use error::{CircuitError, Location};
pub(crate) use error::{Fault, Source, Span, invalid, plural};
pub use step::Matrix2;
#[doc(hidden)]
pub use step::{Bit, Control, Gate, Step, Stop, Wanted};

use rustc_hash::FxHashMap;

use program::Program;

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
    mistake: Option<CircuitError>,
    parameter_numbers: FxHashMap<String, usize>,
}

impl Circuit {
    pub(crate) fn from_program(program: Program) -> Self {
        Self { program, mistake: None, parameter_numbers: FxHashMap::default() }
    }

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
        self.mistake.clone().map_or(Ok(()), Err)
    }

    /// Starts a walk through the circuit, with one value for each of its [`parameters`](Self::parameters).
    #[doc(hidden)]
    pub fn cursor(&self, values: &[f64], wanted: Wanted) -> Result<Cursor<'_>, CircuitError> {
        self.check()?;
        let names = self.parameters();
        if let Some(name) = names.get(values.len()) {
            return Err(CircuitError::new(format!("parameter `{name}` has no value")));
        }
        if values.len() > names.len() {
            let (has, given) = (plural(names.len(), "parameter"), plural(values.len(), "value"));
            return Err(CircuitError::new(format!("the circuit has {has}, but got {given}")));
        }
        if let Some((name, value)) = names.iter().zip(values).find(|(_, value)| !value.is_finite()) {
            return Err(CircuitError::new(format!("parameter `{name}` is {value}, not a finite number")));
        }
        Ok(Cursor::new(&self.program, values, wanted))
    }
}
