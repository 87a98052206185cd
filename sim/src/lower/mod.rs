//! Lowering: from gates to the few [`Op`]s that the kernels run.
//!
//! Consecutive gates on one pair of qubits are multiplied into a block, and the block's matrix, not the names of its
//! gates, decides what it costs. So three CX become a relabelling, and a phase gate is still a phase after a
//! transpiler has spelt it in another basis.

mod decompose;
mod ladders;
mod op;
mod probe;
mod reversible;
mod structure;
mod tolerance;
mod wires;

use num_complex::Complex64;

pub(crate) use ladders::Script;
pub(crate) use op::{Batch, Op, Phase, drop_final_phases};
pub(crate) use wires::{MAX_SLOTS, Place, Wires};

use crate::circuit::{Control, Gate};
use crate::matrix::{IDENTITY, Matrix2, Matrix4, NOT, ONE, ZERO, adjoint, apply, diagonal, product, side_by_side};
use decompose::singular_values;
use probe::Generators;
pub(crate) use probe::Overlap;
use structure::recognise;
use tolerance::{ROUNDING, rotates};

/// In a narrower state, a rotation takes less time than finding out that it is not needed.
const RECOVERY_SLOTS: u32 = 14;

/// The gates on a pair of qubits since either last met a third.
#[derive(Clone)]
struct Block {
    /// The control, then the target, of the first gate.
    qubits: [u32; 2],
    first: (Matrix2, bool),
    /// The product from the first two-qubit gate to the last, once there are several.
    matrix: Option<Matrix4>,
    /// The one-qubit gates since the last two-qubit gate.
    tails: [Option<Matrix2>; 2],
    /// Of the gates in the product, as they are before it; and of each tail, as they are before the tail.
    generators: Generators<4>,
    tail_generators: [Generators<2>; 2],
}

impl Block {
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

/// Feeds gates to [`Wires`] in blocks.
#[derive(Clone)]
pub(crate) struct Lowering {
    pub wires: Wires,
    /// Open blocks, each under the number of its first qubit.
    blocks: Vec<Option<Box<Block>>>,
    /// For each qubit, the first qubit of its open block.
    open: Vec<Option<u32>>,
}

impl Lowering {
    pub fn new(wires: Wires) -> Self {
        let qubits = wires.qubits();
        Self { wires, blocks: (0..qubits).map(|_| None).collect(), open: vec![None; qubits] }
    }

    pub fn gate(&mut self, gate: &Gate) {
        let (target, generators) = (gate.target, Generators::of(gate));
        self.wires.tolerance.credit(&gate.matrix);
        match gate.controls[..] {
            [] => self.single(target, &gate.matrix),
            [control] => self.pair(control, target, &gate.matrix),
            _ => {
                gate.controls.iter().for_each(|control| self.close(control.qubit));
                self.close(target);
                self.wires.controlled(target, &gate.controls, &gate.matrix, false);
            }
        }
        match (self.block(target), &gate.controls[..]) {
            _ if generators.is_empty() => {}
            (Some(block), [control]) => block.probe(block.side(target), Some(control.value), generators),
            (Some(block), _) => {
                let side = block.side(target);
                block.tail_generators[side].add(generators.before(&block.tails[side].unwrap_or(IDENTITY)));
            }
            (None, controls) => self.wires.probe(target, controls, generators),
        }
    }

    /// Applies a gate that a [`Script`] has folded.
    pub fn folded(&mut self, gate: &Gate) {
        match gate.controls[..] {
            [] => self.gate(gate),
            // On two qubits, it may be part of a block.
            [control] if !self.wires.is_unplanned() => {
                self.pair(control, gate.target, &NOT);
                self.gate(&Gate { controls: Default::default(), ..gate.clone() });
                self.pair(control, gate.target, &NOT);
            }
            _ => {
                let qubits = gate.controls.iter().map(|control| control.qubit).chain([gate.target]);
                qubits.clone().for_each(|qubit| self.close(qubit));
                self.wires.tolerance.credit(&gate.matrix);
                self.wires.parity(qubits, [gate.matrix[0][0], gate.matrix[1][1]], &Generators::of(gate));
            }
        }
    }

    /// Applies a matrix that need not be unitary, and must not annihilate the state.
    pub fn filter(&mut self, qubit: u32, matrix: &Matrix2) {
        let (before, factors, after) = singular_values(matrix);
        self.wires.tolerance.credit(matrix);
        self.single(qubit, &before);
        if (factors[0] - factors[1]).abs() > 4.0 * ROUNDING * factors[0] {
            self.close(qubit);
            self.wires.weigh(qubit, factors);
        }
        self.single(qubit, &after);
    }

    /// As [`Self::filter`], on two qubits. It multiplies the squared norm by a factor within `bounds`.
    pub fn filter_pair(&mut self, qubits: [u32; 2], matrix: &Matrix4, bounds: [f64; 2]) {
        self.wires.stretch(bounds);
        qubits.into_iter().for_each(|qubit| self.close(qubit));
        self.wires.dense(qubits, matrix);
    }

    /// Multiplies the whole state by `factor`.
    pub fn scale(&mut self, factor: Complex64) {
        self.wires.scale(factor);
    }

    /// The value of a qubit that is known to be in a basis state.
    pub fn classical(&mut self, qubit: u32) -> Option<bool> {
        self.close(qubit);
        self.wires.classical(qubit)
    }

    /// The operations that bring the state up to date with all the gates so far.
    pub fn finish(&mut self) -> Batch {
        (0..self.open.len() as u32).for_each(|qubit| self.close(qubit));
        self.wires.pay_all();
        self.pause()
    }

    /// The operations so far. Open blocks and pending matrices stay, so a swap that is cut in two is still a swap.
    pub fn pause(&mut self) -> Batch {
        let batch = self.wires.batch();
        if batch.slots < RECOVERY_SLOTS {
            return batch;
        }
        let (ops, factor) = reversible::recover(batch.ops, &mut self.wires.tolerance);
        self.wires.scale(factor);
        Batch { ops, ..batch }
    }

    fn block(&mut self, qubit: u32) -> Option<&mut Block> {
        self.blocks[self.open[qubit as usize]? as usize].as_deref_mut()
    }

    pub fn single(&mut self, qubit: u32, gate: &Matrix2) {
        match self.block(qubit) {
            Some(block) => {
                let tail = &mut block.tails[block.side(qubit)];
                *tail = Some(tail.map_or(*gate, |earlier| product(gate, &earlier)));
            }
            None => self.wires.single(qubit, gate),
        }
    }

    fn pair(&mut self, control: Control, target: u32, gate: &Matrix2) {
        if let Some(block) = self.block(target).filter(|block| block.qubits.contains(&control.qubit)) {
            for side in 0..2 {
                if let Some(tail) = block.tails[side].take() {
                    let generators = std::mem::take(&mut block.tail_generators[side]);
                    block.probe(side, None, generators);
                    apply(block.product(), side, &tail, None);
                }
            }
            let side = block.side(target);
            return apply(block.product(), side, gate, Some(control.value));
        }
        let qubits = [control.qubit, target];
        for qubit in qubits {
            self.close(qubit);
        }
        for qubit in qubits {
            self.open[qubit as usize] = Some(control.qubit);
        }
        let block = Block {
            qubits,
            first: (*gate, control.value),
            matrix: None,
            tails: [None; 2],
            generators: Generators::default(),
            tail_generators: Default::default(),
        };
        self.blocks[control.qubit as usize] = Some(Box::new(block));
    }

    fn close(&mut self, qubit: u32) {
        let Some(block) = self.open[qubit as usize].and_then(|first| self.blocks[first as usize].take()) else {
            return;
        };
        let Block { qubits, first, matrix, tails, generators, tail_generators } = *block;
        let rotates_next = tails.map(|tail| tail.is_some_and(|tail| rotates(&tail)));
        let thorough = !self.wires.is_narrow();
        match matrix.as_ref().map(|matrix| (matrix, recognise(matrix, thorough, &mut self.wires.tolerance))) {
            None => {
                let control = Control { qubit: qubits[0], value: first.1 };
                self.wires.controlled(qubits[1], &[control], &first.0, rotates_next[1]);
            }
            Some((matrix, None)) => self.wires.dense(qubits, matrix),
            Some((_, Some(parts))) => {
                let (selector, other) = (qubits[parts.side], qubits[1 - parts.side]);
                let difference = product(&adjoint(&parts.cases[0]), &parts.cases[1]);
                let after = tails[(1 - parts.side) ^ usize::from(parts.swap)].unwrap_or(IDENTITY);
                let rotates_next = rotates(&product(&after, &parts.cases[0]));
                self.wires.single(selector, &parts.enter);
                self.wires.controlled(other, &[Control { qubit: selector, value: true }], &difference, rotates_next);
                self.wires.single(other, &parts.cases[0]);
                self.wires.single(selector, &parts.leave);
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
                self.wires.single(qubit, &tail);
            }
        }
    }
}
