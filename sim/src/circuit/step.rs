//! What a cursor hands to a simulator.

use std::sync::Arc;

use num_complex::Complex64;
use smallvec::SmallVec;

/// A 2×2 matrix, indexed `[row][column]`.
pub type Matrix2 = [[Complex64; 2]; 2];

/// A condition on one qubit, under which a gate acts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Control {
    /// The qubit that is tested.
    pub qubit: u32,
    /// The value that it must have.
    pub value: bool,
}

/// A one-qubit unitary with any number of controls. All its qubits are distinct.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    /// What happens to the target where all controls hold.
    pub matrix: Matrix2,
    /// The qubit that the matrix acts on.
    pub target: u32,
    /// The conditions, in no particular order.
    pub controls: SmallVec<Control, 2>,
    /// The derivative of `matrix` by each free parameter that it depends on. Empty unless [`Wanted::derivatives`].
    pub derivatives: Vec<(usize, Matrix2)>,
}

/// One piece of quantum work.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Apply a gate.
    Gate(Gate),
    /// Multiply the state by `exp(i × angle)`.
    Phase(f64),
    /// Measure a qubit in the computational basis.
    Measure {
        /// The qubit.
        qubit: u32,
        /// Counts up from 0 along one cursor's history.
        id: usize,
    },
    /// Put a qubit into |0⟩.
    Reset {
        /// The qubit.
        qubit: u32,
    },
    /// Follows the steps of each gate that noise can follow. Only with [`Wanted::applied`].
    Applied {
        /// The name that noise models know it by.
        name: Arc<str>,
        /// Its operands, those of control modifiers first.
        qubits: SmallVec<u32, 3>,
    },
}

/// Why a cursor stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It cannot go on without the outcome of the measurement with this id.
    Needs(usize),
    /// The circuit is finished.
    End,
}

/// The content of a classical bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bit {
    /// A definite value.
    Known(bool),
    /// The outcome of the measurement with this id, which has not been resolved.
    Measured(usize),
}

/// The extras that a cursor should produce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// Fill in [`Gate::derivatives`].
    pub derivatives: bool,
    /// Emit [`Step::Applied`].
    pub applied: bool,
}
