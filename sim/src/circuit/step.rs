//! Steps: the quantum work of a circuit, which a cursor hands out in order.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::matrix::{Matrix2, ZERO, add_scaled, adjoint};

/// The target of a global phase while modifiers may still apply to it. Until then it is a gate whose matrix is a
/// multiple of the identity, which keeps its derivatives in case a control makes it observable.
pub(super) const NO_TARGET: u32 = u32::MAX;

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Gate(Gate),
    /// Multiplies the state by `exp(i × angle)`.
    GlobalPhase(f64),
    /// A measurement in the computational basis. Ids count up from 0 along one path through the circuit.
    Measure {
        qubit: u32,
        id: usize,
    },
    Reset {
        qubit: u32,
    },
    /// Where noise can act: after all the steps of one gate of the source. It has the name by which noise models know
    /// that gate, and its operands, those of control modifiers first.
    NoiseSite {
        gate: Arc<str>,
        qubits: SmallVec<u32, 3>,
    },
}

/// The content of a classical bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bit {
    Known(bool),
    /// The outcome of the measurement with this id, which the cursor has not been told.
    Measured(usize),
}

/// A qubit with a value: a control and the value under which its gate acts, or the outcome of a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct QubitValue {
    pub qubit: u32,
    pub value: bool,
}

/// A one-qubit unitary with any number of controls. All its qubits are distinct.
#[derive(Clone, Debug)]
pub(crate) struct Gate {
    /// What happens to the target where all controls hold.
    pub matrix: Matrix2,
    pub target: u32,
    pub controls: SmallVec<QubitValue, 2>,
    /// If set, `controls` are no conditions: `matrix` is diagonal, and acts on the parity of them and the target. A
    /// cursor never sets it, but a method may when it simplifies steps.
    pub on_parity: bool,
    /// For a gradient, the derivative of `matrix` by each parameter that it depends on, ascending.
    pub derivatives: Vec<(usize, Matrix2)>,
}

impl Gate {
    pub fn uncontrolled(matrix: Matrix2, target: u32) -> Self {
        Self { matrix, target, controls: SmallVec::new(), on_parity: false, derivatives: Vec::new() }
    }

    /// The controls, then the target.
    pub fn qubits(&self) -> impl Iterator<Item = u32> + Clone {
        self.controls.iter().map(|control| control.qubit).chain([self.target])
    }

    /// A gate that is diagonal only for the present values of its parameters does not count.
    pub fn is_diagonal(&self) -> bool {
        let is_diagonal = |matrix: &Matrix2| matrix[0][1] == ZERO && matrix[1][0] == ZERO;
        is_diagonal(&self.matrix) && self.derivatives.iter().all(|(_, derivative)| is_diagonal(derivative))
    }

    /// Adds `factor × matrix` to the derivative by `parameter`.
    pub(super) fn add_derivative(&mut self, parameter: usize, factor: f64, matrix: &Matrix2) {
        let position = self.derivatives.binary_search_by_key(&parameter, |entry| entry.0).unwrap_or_else(|position| {
            self.derivatives.insert(position, (parameter, [[ZERO; 2]; 2]));
            position
        });
        add_scaled(&mut self.derivatives[position].1, factor, matrix);
    }

    /// Applies a real-linear map to the matrix, and so also to its derivatives.
    pub(super) fn map(&mut self, map: impl Fn(&Matrix2) -> Matrix2) {
        self.matrix = map(&self.matrix);
        self.derivatives.iter_mut().for_each(|(_, derivative)| *derivative = map(derivative));
    }
}

/// Replaces a sequence of gates by its inverse.
pub(super) fn invert(gates: &mut [Gate]) {
    gates.reverse();
    gates.iter_mut().for_each(|gate| gate.map(adjoint));
}
