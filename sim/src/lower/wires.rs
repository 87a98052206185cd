//! Turns controlled 2×2 gates into [`Op`]s, as late as possible.
//!
//! Each qubit's wire carries a *pending* one-qubit matrix: the product of its gates that no operation has applied yet.
//! A diagonal or antidiagonal one can stay pending while the qubit is a control. Any other is first factorised into a
//! phase and a real rotation, which are emitted as operations, and a diagonal or antidiagonal rest.
//!
//! A qubit in a basis state is *classical*: it takes no slot, and controls on it are decided here.

use num_complex::Complex64;
use smallvec::SmallVec;

use super::decompose::{Euler, eigenbasis};
use super::op::{Batch, MAX_FLIP_CONTROLS, Op, Phase};
use super::probe::{Generators, Overlap};
use super::tolerance::{Tolerance, rotates};
use crate::bits::{Condition, Parity, bit, ones};
use crate::circuit::{Gate, QubitValue};
use crate::matrix::{
    IDENTITY, Matrix2, Matrix4, NOT, ONE, ZERO, adjoint, apply, diagonal, flips, product, side_by_side, unit,
};

/// Masks have 64 bits, and byte counts must fit in them too.
pub(crate) const MAX_SLOTS: u32 = 56;
/// See [`Wires::is_narrow`].
const NARROW_QUBITS: usize = 11;
/// Each gate on a wire conjugates the generators that wait there, so their number is bounded.
const MAX_WAITING_GENERATORS: usize = 16;

type Controls = SmallVec<QubitValue, 4>;

/// Where a qubit's value is, once nothing is pending.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    Slot(u32),
    Classical(bool),
}

#[derive(Clone, Debug)]
struct Wire {
    /// It is only ever multiplied by gates, or replaced. Multiplying it by its own adjoint would compound its rounding.
    pending: Matrix2,
    /// Until it has a slot, `pending` acts on |0>.
    slot: Option<u32>,
    /// The index of the last operation on the wire, if it is dense and so can absorb `pending` for free.
    dense: Option<usize>,
    /// For a gradient, the generators of the one-qubit gates since the last operation, moved to after `pending`.
    generators: Generators<2>,
}

impl Wire {
    fn classical(&self) -> Option<bool> {
        // A qubit whose value depends on a parameter is not classical, even where it happens to be 0 or 1.
        if self.slot.is_none() && self.generators.is_empty() { flips(&self.pending) } else { None }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Wires {
    wires: Vec<Wire>,
    ops: Vec<Op>,
    slots: u32,
    /// The slots that measurements have emptied, which hold |0> and are used again first.
    freed: u64,
    /// Whether all qubits have been classical since the last batch, so that the earlier state no longer matters.
    restart: bool,
    /// The global phase, which no operation applies.
    global_phase: Complex64,
    /// Whether the operations will be planned however narrow the state is, as those of a gradient are.
    needs_plan: bool,
    pub(super) tolerance: Tolerance,
    /// Bounds on the squared norm, which only Kraus operators move away from 1.
    norm: [f64; 2],
}

impl Wires {
    /// The wires of |0…0>, or else of a state that is `loaded` from a file, in which qubit `q` has slot `q`.
    pub fn new(qubits: usize, loaded: bool, needs_plan: bool) -> Self {
        let wire = Wire { pending: IDENTITY, slot: None, dense: None, generators: Generators::default() };
        let mut wires =
            Self { wires: vec![wire; qubits], global_phase: ONE, needs_plan, norm: [1.0; 2], ..Self::default() };
        (0..qubits as u32).filter(|_| loaded).for_each(|qubit| _ = wires.use_slot(qubit));
        wires
    }

    pub fn qubits(&self) -> usize {
        self.wires.len()
    }

    /// Whether the state is sure to be so small that lowering a gate takes about as long as applying it.
    pub fn is_narrow(&self) -> bool {
        self.qubits() <= NARROW_QUBITS
    }

    /// Whether the operations are likely to be applied one by one, without a plan that would group them into sweeps.
    pub fn is_unplanned(&self) -> bool {
        self.is_narrow() && !self.needs_plan
    }

    /// The most qubits that have needed storage at once. Past [`MAX_SLOTS`] only this count is meaningful.
    pub fn slots(&self) -> u32 {
        self.slots
    }

    pub fn classical(&self, qubit: u32) -> Option<bool> {
        self.wires[qubit as usize].classical()
    }

    pub fn place(&self, qubit: u32) -> Place {
        let wire = &self.wires[qubit as usize];
        match (wire.classical(), wire.slot) {
            (None, Some(slot)) => Place::Slot(slot),
            (value, _) => Place::Classical(value == Some(true)),
        }
    }

    /// The slots of those `qubits` that are not classical.
    pub fn slots_of(&self, qubits: &[u32]) -> Vec<u32> {
        qubits.iter().filter_map(|&qubit| self.wires[qubit as usize].slot).collect()
    }

    /// The global phase that the stored amplitudes lack.
    pub fn global_phase(&self) -> Complex64 {
        let entry = |wire: &Wire| Some(wire.pending[usize::from(wire.classical()?)][0]);
        unit(self.global_phase * self.wires.iter().filter_map(entry).product::<Complex64>())
    }

    pub fn scale(&mut self, factor: Complex64) {
        self.global_phase *= factor;
    }

    pub fn one_qubit(&mut self, qubit: u32, gate: &Matrix2) {
        // Each gate conjugates all waiting generators, so a long list of them is turned into a probe first.
        if self.wires[qubit as usize].generators.0.len() > MAX_WAITING_GENERATORS {
            self.emit_rotation_and_probe(qubit);
        }
        let Wire { pending, generators, .. } = &mut self.wires[qubit as usize];
        *pending = product(gate, pending);
        self.tolerance.snap(pending);
        if !generators.is_empty() {
            *generators = std::mem::take(generators).after(gate);
        }
    }

    /// Notes the generators of a gate that has just been applied.
    pub(super) fn probe(&mut self, target: u32, controls: &[QubitValue], generators: Generators<2>) {
        match self.quantum_controls(controls).filter(|_| !generators.is_empty()).as_deref() {
            None => {}
            // They wait for the wire's rotation, so that all the gates that make it are read at once.
            Some([]) => self.wires[target as usize].generators.add(generators),
            Some(controls) => {
                let (when, slot) = (self.condition(controls), self.join(target));
                self.push_probe(generators.before(&self.wires[target as usize].pending).overlaps(&[slot], when));
            }
        }
    }

    /// Notes the generators of a pair that has just been applied.
    pub(super) fn probe_pair(&mut self, qubits: [u32; 2], generators: Generators<4>) {
        if !generators.is_empty() {
            let slots = qubits.map(|qubit| self.join(qubit));
            let [first, second] = qubits.map(|qubit| &self.wires[qubit as usize].pending);
            self.push_probe(generators.before(&side_by_side(first, second)).overlaps(&slots, Condition::default()));
        }
    }

    pub fn swap(&mut self, [first, second]: [u32; 2]) {
        self.wires.swap(first as usize, second as usize);
    }

    /// Applies `gate` to `target` where `controls` hold. `rotates_next` says that a rotation of the target follows.
    pub fn controlled(&mut self, target: u32, controls: &[QubitValue], gate: &Matrix2, rotates_next: bool) {
        let Some(controls) = self.quantum_controls(controls) else { return };
        if controls.is_empty() {
            return self.one_qubit(target, gate);
        }
        let (pending, mut gate) = (self.wires[target as usize].pending, *gate);
        self.tolerance.snap(&mut gate);
        // A controlled NOT is either a flip, or a controlled Z between two rotations of the target. Such a rotation is
        // free where the target is rotated anyway. With a plan, one free rotation makes Z cheaper; without, it takes
        // two.
        let free_rotations = usize::from(rotates(&pending)) + usize::from(rotates_next);
        let as_flip = free_rotations <= usize::from(self.is_unplanned()) && controls.len() <= MAX_FLIP_CONTROLS;
        match flips(&gate) {
            Some(false) => self.diagonal(target, &controls, [gate[0][0], gate[1][1]]),
            Some(true) if as_flip && gate == NOT => self.flip(target, &controls),
            Some(true) if as_flip => {
                self.diagonal(target, &controls, [gate[1][0], gate[0][1]]);
                self.flip(target, &controls);
            }
            // In its eigenbasis the gate is a phase, and the changes of basis merge with the neighbouring gates.
            _ => {
                let seen_from = |basis: &Matrix2| product(&adjoint(basis), &product(&gate, basis));
                // Rounding hides the axis of a small rotation, so the pending matrix is tried as its basis first.
                let seen = flips(&gate).is_none().then(|| seen_from(&pending));
                let (basis, eigenvalues) = match seen.filter(|seen| self.tolerance.discards(seen[1][0])) {
                    Some(eigenvalues) => {
                        let wire = &mut self.wires[target as usize];
                        wire.pending = IDENTITY;
                        wire.generators = std::mem::take(&mut wire.generators).before(&pending);
                        (pending, eigenvalues)
                    }
                    None => {
                        let basis = eigenbasis(&gate, &mut self.tolerance);
                        self.one_qubit(target, &adjoint(&basis));
                        (basis, seen_from(&basis))
                    }
                };
                self.diagonal(target, &controls, [unit(eigenvalues[0][0]), unit(eigenvalues[1][1])]);
                self.one_qubit(target, &basis);
            }
        }
    }

    /// Applies a diagonal gate to the parity of its qubits.
    pub(super) fn parity(&mut self, gate: &Gate) {
        let ([[even, _], [_, odd]], generators) = (gate.matrix, Generators::of(gate));
        let mut parity = Parity { mask: 0, is_odd: true };
        for qubit in gate.qubits() {
            parity.is_odd ^= self.classical(qubit).unwrap_or_else(|| {
                let zero = self.condition(&[QubitValue { qubit, value: false }]);
                parity.mask |= zero.mask;
                zero.value != 0
            });
        }
        let factor = unit(odd * even.conj());
        self.scale(even);
        match self.ops.last_mut() {
            _ if parity.mask == 0 => return self.scale(if parity.holds(0) { factor } else { ONE }),
            Some(Op::Parity(same, earlier)) if *same == parity => *earlier = unit(*earlier * factor),
            _ => self.ops.extend((!self.tolerance.discards_phase(factor)).then_some(Op::Parity(parity, factor))),
        }
        if !generators.is_empty() {
            self.push_probe(generators.on_parity(parity));
        }
    }

    /// Applies a general two-qubit matrix, into which the pending matrices of both qubits are multiplied.
    pub fn dense(&mut self, qubits: [u32; 2], matrix: &Matrix4) {
        for qubit in qubits {
            if !self.wires[qubit as usize].generators.is_empty() {
                self.emit_rotation_and_probe(qubit);
            }
        }
        let [first, second] = qubits.map(|qubit| std::mem::replace(&mut self.wires[qubit as usize].pending, IDENTITY));
        let slots = qubits.map(|qubit| self.use_slot(qubit));
        for qubit in qubits {
            self.wires[qubit as usize].dense = Some(self.ops.len());
        }
        self.ops.push(Op::Dense { slots, matrix: Box::new(product(matrix, &side_by_side(&first, &second))) });
    }

    /// Whether every qubit that has a slot is among `qubits`.
    pub fn all_slots_among(&self, qubits: &[u32]) -> bool {
        let with_slots = qubits.iter().filter(|&&qubit| self.wires[qubit as usize].slot.is_some()).count();
        with_slots as u32 + self.freed.count_ones() == self.slots
    }

    /// Keeps only the part of the state in which the qubits have these values, times `factor`, and makes them
    /// classical. Nothing may be pending on them.
    pub fn collapse(&mut self, outcomes: &[QubitValue], factor: f64) {
        for (index, &QubitValue { qubit, value }) in outcomes.iter().enumerate() {
            let slot = self.use_slot(qubit);
            let case = |value, factor| Op::Phase(Phase { when: Condition::default().and(slot, value), factor });
            self.ops.push(case(!value, ZERO));
            self.ops.extend((index == 0).then(|| case(value, factor.into())));
            self.ops.extend(value.then_some(Op::Flip { slot, when: Condition::default() }));
            self.freed |= bit(slot);
            let wire = &mut self.wires[qubit as usize];
            (wire.slot, wire.pending) = (None, if value { NOT } else { IDENTITY });
        }
        if !outcomes.is_empty() {
            self.norm = [1.0; 2];
        }
        if self.all_slots_among(&[]) {
            self.ops.clear();
            self.restart = true;
        }
    }

    /// Multiplies the amplitudes in which the qubit is 0, and 1, by real factors. For a classical qubit that would
    /// only change the norm, by which every reading is divided, so it is left out.
    pub(super) fn scale_by_value(&mut self, qubit: u32, factors: [f64; 2]) {
        if self.classical(qubit).is_none() {
            for (value, factor) in [false, true].into_iter().zip(factors) {
                let when = self.condition(&[QubitValue { qubit, value }]);
                self.ops.push(Op::Phase(Phase { when, factor: factor.into() }));
            }
            self.scale_norm_bounds([factors[0].min(factors[1]).powi(2), factors[0].max(factors[1]).powi(2)]);
        }
    }

    /// Notes that an operation multiplies the squared norm by a factor within `bounds`.
    pub fn scale_norm_bounds(&mut self, bounds: [f64; 2]) {
        self.norm = [self.norm[0] * bounds[0], self.norm[1] * bounds[1]];
    }

    /// Emits operations for the pending matrices of all qubits that are not classical.
    pub(super) fn emit_pending(&mut self) {
        for qubit in 0..self.wires.len() as u32 {
            if self.wires[qubit as usize].classical().is_none() {
                self.merge_into_dense(qubit);
                if self.emit_rotation_and_probe(qubit) {
                    let slot = self.use_slot(qubit);
                    self.ops.push(Op::Flip { slot, when: Condition::default() });
                    let pending = &mut self.wires[qubit as usize].pending;
                    *pending = product(pending, &NOT);
                }
                self.emit_phase(qubit);
            }
        }
    }

    /// Makes room for a few operations on each wire, which spares a short segment most of its allocations.
    pub(super) fn reserve(&mut self) {
        self.ops.reserve((8 * self.qubits().min(MAX_SLOTS as usize)).saturating_sub(self.ops.len()));
    }

    /// Hands over the operations so far.
    pub(super) fn batch(&mut self) -> Batch {
        self.wires.iter_mut().for_each(|wire| wire.dense = None);
        let error = self.tolerance.norm_error();
        Batch {
            restart: std::mem::take(&mut self.restart),
            ops: std::mem::take(&mut self.ops),
            slots: self.slots,
            freed: self.freed,
            norm: [self.norm[0] * (1.0 - error), self.norm[1] * (1.0 + error)],
        }
    }

    /// The controls that are not classical, or nothing if a classical one fails.
    #[inline(always)]
    fn quantum_controls(&self, controls: &[QubitValue]) -> Option<Controls> {
        let mut undecided = Controls::new();
        for control in controls {
            match self.wires[control.qubit as usize].classical() {
                Some(value) if value != control.value => return None,
                Some(_) => {}
                None => undecided.push(*control),
            }
        }
        Some(undecided)
    }

    fn diagonal(&mut self, target: u32, controls: &[QubitValue], [zero, one]: [Complex64; 2]) {
        self.phase(controls, zero);
        let mut with_target = Controls::from(controls);
        with_target.push(QubitValue { qubit: target, value: true });
        self.phase(&with_target, one * zero.conj());
    }

    fn phase(&mut self, controls: &[QubitValue], factor: Complex64) {
        if self.tolerance.discards_phase(factor) {
            return;
        }
        match self.quantum_controls(controls).as_deref() {
            None => {}
            Some([]) => self.scale(factor),
            Some([only]) => {
                self.one_qubit(only.qubit, &if only.value { diagonal(ONE, factor) } else { diagonal(factor, ONE) });
            }
            Some(several) => {
                let when = self.condition(several);
                self.ops.push(Op::Phase(Phase { when, factor: unit(factor) }));
            }
        }
    }

    fn flip(&mut self, target: u32, controls: &[QubitValue]) {
        let when = self.condition(controls);
        self.emit_rotation_and_probe(target);
        self.emit_phase(target);
        let slot = self.use_slot(target);
        self.ops.push(Op::Flip { slot, when });
    }

    /// States `controls` in terms of slots, after emitting any rotation that is pending on them.
    fn condition(&mut self, controls: &[QubitValue]) -> Condition {
        controls.iter().fold(Condition::default(), |when, control| {
            self.merge_into_dense(control.qubit);
            let flipped = self.emit_rotation_and_probe(control.qubit);
            when.and(self.use_slot(control.qubit), control.value ^ flipped)
        })
    }

    /// The slot of a qubit that an operation is about to act on. It gets one now if it has none.
    fn use_slot(&mut self, qubit: u32) -> u32 {
        let wire = &mut self.wires[qubit as usize];
        wire.dense = None;
        *wire.slot.get_or_insert_with(|| match ones(self.freed).next() {
            Some(slot) => {
                self.freed ^= bit(slot);
                slot
            }
            None => {
                self.slots += 1;
                self.slots.min(MAX_SLOTS) - 1
            }
        })
    }

    /// The slot of a qubit that a probe is about to read. A new slot is stored only once an operation has mixed it, so
    /// it gets a rotation, if only by 0.
    fn join(&mut self, qubit: u32) -> u32 {
        if self.wires[qubit as usize].slot.is_none() {
            self.emit_rotation(qubit);
        }
        let (joins, slot) = (self.wires[qubit as usize].slot.is_none(), self.use_slot(qubit));
        self.ops.extend(joins.then_some(Op::Rotate { slot, tan: 0.0 }));
        slot
    }

    fn push_probe(&mut self, overlaps: Vec<Overlap>) {
        self.ops.extend((!overlaps.is_empty()).then_some(Op::Probe(overlaps)));
    }

    /// Multiplies the pending matrix into the qubit's last operation, if that is dense.
    fn merge_into_dense(&mut self, qubit: u32) {
        let wire = &mut self.wires[qubit as usize];
        if let Some(Op::Dense { slots, matrix }) = wire.dense.map(|index| &mut self.ops[index]) {
            apply(matrix, usize::from(wire.slot == Some(slots[1])), &wire.pending, None);
            wire.pending = IDENTITY;
        }
    }

    /// Emits the pending rotation and the probe of the waiting generators. Returns whether what stays pending is
    /// antidiagonal, so that the slot holds the opposite of the qubit's value.
    fn emit_rotation_and_probe(&mut self, qubit: u32) -> bool {
        self.emit_rotation(qubit);
        let generators = std::mem::take(&mut self.wires[qubit as usize].generators);
        if !generators.is_empty() {
            let slot = self.join(qubit);
            let generators = generators.before(&self.wires[qubit as usize].pending);
            self.push_probe(generators.overlaps(&[slot], Condition::default()));
        }
        flips(&self.wires[qubit as usize].pending) == Some(true)
    }

    fn emit_rotation(&mut self, qubit: u32) {
        if flips(&self.wires[qubit as usize].pending).is_none() {
            let Euler { before, tan, after } = Euler::new(&self.wires[qubit as usize].pending);
            self.push_phase(qubit, before);
            let slot = self.use_slot(qubit);
            self.ops.push(Op::Rotate { slot, tan });
            self.wires[qubit as usize].pending = after;
        }
    }

    /// Emits the phase of a diagonal or antidiagonal pending matrix, which leaves the identity or a NOT.
    fn emit_phase(&mut self, qubit: u32) {
        let wire = &mut self.wires[qubit as usize];
        if wire.pending == IDENTITY {
            return;
        }
        let flipped = flips(&wire.pending) == Some(true);
        let [zero, one] = [0, 1].map(|from| unit(wire.pending[from ^ usize::from(flipped)][from]));
        wire.pending = if flipped { NOT } else { IDENTITY };
        self.global_phase *= zero;
        self.push_phase(qubit, one * zero.conj());
    }

    /// Multiplies the amplitudes in which the qubit's slot is 1. Without a slot there are none.
    #[inline]
    fn push_phase(&mut self, qubit: u32, factor: Complex64) {
        if self.wires[qubit as usize].slot.is_some() && !self.tolerance.discards_phase(factor) {
            let when = Condition::default().and(self.use_slot(qubit), true);
            self.ops.push(Op::Phase(Phase { when, factor }));
        }
    }
}
