//! The state vector's compiler is the lowering of gates to the kernels' operations.

use num_complex::Complex64;

use crate::circuit::{Gate, QubitValue, Step};
use crate::lower::{Batch, Lowering, Place, drop_final_phases, fold_ladders};
use crate::matrix::{Matrix2, Matrix4, tabulate};
use crate::method::{Compiler, Readout};

/// From this many stored qubits, doubling the state costs more than an extra batch does. A new qubit then waits for
/// the slot that a collapse frees, so the ancillas of a round of syndrome measurements all use the same slot.
const COSTLY_SLOTS: u32 = 12;

impl Compiler for Lowering {
    type Batch = Batch;

    fn simplify(&self, steps: &mut [Step]) {
        fold_ladders(steps, self.wires.qubits());
    }

    fn gate(&mut self, gate: &Gate) {
        if gate.on_parity { self.parity_gate(gate) } else { self.controlled_gate(gate) }
    }

    fn unitary(&mut self, qubit: u32, matrix: &Matrix2) {
        self.one_qubit(qubit, matrix);
    }

    fn kraus(&mut self, qubits: &[u32], operator: &Matrix4, bounds: [f64; 2]) {
        let &[first, second] = qubits else {
            return self.non_unitary(qubits[0], &tabulate(|row, column| operator[row][column]));
        };
        self.wires.scale_norm_bounds(bounds);
        qubits.iter().for_each(|&qubit| self.close_pair(qubit));
        self.wires.dense([first, second], operator);
    }

    fn global_phase(&mut self, angle: f64) {
        self.wires.scale(Complex64::cis(angle));
    }

    fn prepare_measurement(&mut self, qubit: u32) -> Option<bool> {
        self.close_pair(qubit);
        self.known_value(qubit)
    }

    fn known_value(&self, qubit: u32) -> Option<bool> {
        self.wires.classical(qubit)
    }

    fn collapse(&mut self, outcomes: &[QubitValue], squared_norm: f64) {
        self.wires.collapse(outcomes, squared_norm.sqrt().recip());
    }

    fn collapses_fully(&self, qubits: &[u32]) -> bool {
        self.wires.all_slots_among(qubits)
    }

    fn is_costly_before_collapse(&self, gate: &Gate) -> bool {
        let needs_slot = |qubit| matches!(self.wires.place(qubit), Place::Classical(_));
        !gate.controls.is_empty() && self.wires.slots() >= COSTLY_SLOTS && gate.qubits().any(needs_slot)
    }

    fn take_batch(&mut self, readout: Readout) -> Batch {
        if readout != Readout::Nothing {
            self.flush();
        }
        let mut batch = self.take_ops();
        if readout == Readout::Probabilities {
            drop_final_phases(&mut batch.ops);
        }
        batch
    }
}
