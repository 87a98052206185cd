//! Multiplies consecutive gates on the same two qubits together. A *pair* is those qubits with that product.
//!
//! The pair's matrix, not the names of its gates, decides what it costs. So three CX become a relabelling, and a phase
//! gate is still a phase after a transpiler has written it in another basis.

use super::decompose::singular_values;
use super::multiplexed::recognise;
use super::op::Batch;
use super::probe::Generators;
use super::reversible;
use super::tolerance::{ROUNDING, rotates};
use super::wires::Wires;
use crate::circuit::{Gate, QubitValue};
use crate::matrix::{IDENTITY, Matrix2, Matrix4, NOT, ONE, ZERO, adjoint, apply, diagonal, product, side_by_side};

/// With fewer slots, a rotation takes less time than it takes `reversible` to find out that it is not needed.
const MIN_SLOTS_TO_FIND_FLIPS: u32 = 14;

/// The gates on a pair of qubits since either was last in a gate with a third.
#[derive(Clone, Default)]
struct Pair {
    /// The control, then the target, of the first gate.
    qubits: [u32; 2],
    /// The first gate's matrix, and the value that its control asks for.
    first: (Matrix2, bool),
    /// The product from the first two-qubit gate to the last, once there are several.
    matrix: Option<Matrix4>,
    /// The one-qubit gates since the last two-qubit gate.
    tails: [Option<Matrix2>; 2],
    /// For a gradient, the generators of the product's gates and of each tail's, moved to before that product or tail.
    generators: Generators<4>,
    tail_generators: [Generators<2>; 2],
}

impl Pair {
    /// The index of `qubit` in `qubits`.
    fn side(&self, qubit: u32) -> usize {
        usize::from(self.qubits[1] == qubit)
    }

    fn product(&mut self) -> &mut Matrix4 {
        self.matrix.get_or_insert_with(|| {
            let mut matrix = side_by_side(&IDENTITY, &IDENTITY);
            apply(&mut matrix, 1, &self.first.0, Some(self.first.1));
            matrix
        })
    }

    /// Notes generators that act on one side, under a control if there is one, at the end of the product.
    fn probe(&mut self, side: usize, control: Option<bool>, generators: Generators<2>) {
        if !generators.is_empty() {
            let acts = |value| if control.is_none_or(|control| control == value) { ONE } else { ZERO };
            let other = diagonal(acts(false), acts(true));
            let widened =
                generators.map(|own| if side == 0 { side_by_side(own, &other) } else { side_by_side(&other, own) });
            let moved = widened.before(self.product());
            self.generators.add(moved);
        }
    }
}

/// Takes gates, and makes batches of operations. A pair stays open until one of its qubits is used with a third.
#[derive(Clone)]
pub(crate) struct Lowering {
    pub wires: Wires,
    /// Open pairs, each under the number of its first qubit.
    pairs: Vec<Option<Box<Pair>>>,
    /// For each qubit, the first qubit of its open pair.
    open: Vec<Option<u32>>,
}

impl Lowering {
    pub fn new(wires: Wires) -> Self {
        let qubits = wires.qubits();
        Self { wires, pairs: vec![None; qubits], open: vec![None; qubits] }
    }

    /// Takes a gate with any number of controls, or none.
    pub fn controlled_gate(&mut self, gate: &Gate) {
        self.wires.reserve();
        let (target, generators) = (gate.target, Generators::of(gate));
        self.wires.tolerance.credit(&gate.matrix);
        match gate.controls[..] {
            [] => self.one_qubit(target, &gate.matrix),
            [control] => self.two_qubit(control, target, &gate.matrix),
            _ => {
                gate.qubits().for_each(|qubit| self.close_pair(qubit));
                self.wires.controlled(target, &gate.controls, &gate.matrix, false);
            }
        }
        // For a gradient, the gate's generators go wherever the gate went.
        match (self.pair(target), &gate.controls[..]) {
            _ if generators.is_empty() => {}
            (Some(pair), [control]) => pair.probe(pair.side(target), Some(control.value), generators),
            (Some(pair), _) => {
                let side = pair.side(target);
                pair.tail_generators[side].add(generators.before(&pair.tails[side].unwrap_or(IDENTITY)));
            }
            (None, controls) => self.wires.probe(target, controls, generators),
        }
    }

    /// Takes a diagonal gate [on a parity](Gate::on_parity) of several qubits.
    pub fn parity_gate(&mut self, gate: &Gate) {
        match gate.controls[..] {
            // On two qubits it is written out again, so that it can be part of a pair.
            [control] if !self.wires.is_unplanned() => {
                self.two_qubit(control, gate.target, &NOT);
                self.controlled_gate(&Gate { controls: Default::default(), ..gate.clone() });
                self.two_qubit(control, gate.target, &NOT);
            }
            _ => {
                gate.qubits().for_each(|qubit| self.close_pair(qubit));
                self.wires.tolerance.credit(&gate.matrix);
                self.wires.parity(gate);
            }
        }
    }

    /// Applies a matrix that need not be unitary, and must not annihilate the state.
    pub fn non_unitary(&mut self, qubit: u32, matrix: &Matrix2) {
        let (before, factors, after) = singular_values(matrix);
        self.wires.tolerance.credit(matrix);
        self.one_qubit(qubit, &before);
        if (factors[0] - factors[1]).abs() > 4.0 * ROUNDING * factors[0] {
            self.close_pair(qubit);
            self.wires.scale_by_value(qubit, factors);
        }
        self.one_qubit(qubit, &after);
    }

    /// Turns all open pairs and pending matrices into operations.
    pub fn flush(&mut self) {
        (0..self.open.len() as u32).for_each(|qubit| self.close_pair(qubit));
        self.wires.emit_pending();
    }

    /// The operations so far. Open pairs and pending matrices stay, so a swap that is cut in two is still a swap.
    pub fn take_ops(&mut self) -> Batch {
        let batch = self.wires.batch();
        if batch.slots < MIN_SLOTS_TO_FIND_FLIPS {
            return batch;
        }
        let (ops, factor) = reversible::find_flips(batch.ops, &mut self.wires.tolerance);
        self.wires.scale(factor);
        Batch { ops, ..batch }
    }

    fn pair(&mut self, qubit: u32) -> Option<&mut Pair> {
        self.pairs[self.open[qubit as usize]? as usize].as_deref_mut()
    }

    pub fn one_qubit(&mut self, qubit: u32, gate: &Matrix2) {
        match self.pair(qubit) {
            Some(pair) => {
                let tail = &mut pair.tails[pair.side(qubit)];
                *tail = Some(tail.map_or(*gate, |earlier| product(gate, &earlier)));
            }
            None => self.wires.one_qubit(qubit, gate),
        }
    }

    fn two_qubit(&mut self, control: QubitValue, target: u32, gate: &Matrix2) {
        if let Some(pair) = self.pair(target).filter(|pair| pair.qubits.contains(&control.qubit)) {
            for side in 0..2 {
                if let Some(tail) = pair.tails[side].take() {
                    let generators = std::mem::take(&mut pair.tail_generators[side]);
                    pair.probe(side, None, generators);
                    apply(pair.product(), side, &tail, None);
                }
            }
            let side = pair.side(target);
            return apply(pair.product(), side, gate, Some(control.value));
        }
        let qubits = [control.qubit, target];
        for qubit in qubits {
            self.close_pair(qubit);
            self.open[qubit as usize] = Some(control.qubit);
        }
        let pair = Pair { qubits, first: (*gate, control.value), ..Pair::default() };
        self.pairs[control.qubit as usize] = Some(Box::new(pair));
    }

    /// Hands the open pair of `qubit`, if it has one, to the wires in its cheapest form.
    pub fn close_pair(&mut self, qubit: u32) {
        let Some(pair) = self.open[qubit as usize].and_then(|first| self.pairs[first as usize].take()) else {
            return;
        };
        let Pair { qubits, first, matrix, tails, generators, tail_generators } = *pair;
        let rotates_next = tails.map(|tail| tail.is_some_and(|tail| rotates(&tail)));
        let thorough = !self.wires.is_narrow();
        match matrix.as_ref().map(|matrix| (matrix, recognise(matrix, thorough, &mut self.wires.tolerance))) {
            // The pair has only one two-qubit gate.
            None => {
                let control = QubitValue { qubit: qubits[0], value: first.1 };
                self.wires.controlled(qubits[1], &[control], &first.0, rotates_next[1]);
            }
            Some((matrix, None)) => self.wires.dense(qubits, matrix),
            Some((_, Some(parts))) => {
                // The two cases are a controlled `difference`, and then the first case without a control.
                let (selector, other) = (qubits[parts.side], qubits[1 - parts.side]);
                let difference = product(&adjoint(&parts.cases[0]), &parts.cases[1]);
                let after = tails[(1 - parts.side) ^ usize::from(parts.swap)].unwrap_or(IDENTITY);
                let rotates_next = rotates(&product(&after, &parts.cases[0]));
                self.wires.one_qubit(selector, &parts.before);
                self.wires.controlled(other, &[QubitValue { qubit: selector, value: true }], &difference, rotates_next);
                self.wires.one_qubit(other, &parts.cases[0]);
                self.wires.one_qubit(selector, &parts.after);
                if parts.swap {
                    self.wires.swap(qubits);
                }
            }
        }
        if let Some(matrix) = &matrix {
            self.wires.probe_pair(qubits, generators.after(matrix));
        }
        for ((qubit, tail), generators) in qubits.into_iter().zip(tails).zip(tail_generators) {
            self.open[qubit as usize] = None;
            if let Some(tail) = tail {
                self.wires.probe(qubit, &[], generators);
                self.wires.one_qubit(qubit, &tail);
            }
        }
    }
}
