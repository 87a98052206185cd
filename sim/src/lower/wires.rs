//! Turns controlled 2×2 gates into [`Op`]s, as late as possible.
//!
//! Each qubit's wire carries a *pending* one-qubit matrix, which is owed to the state. Phases and NOTs commute past
//! controls, so only a pending matrix that makes superpositions has to be paid before the qubit is used, and what is
//! paid is a real rotation. A qubit in a basis state is a classical bit: it takes no slot, and its controls are decided
//! here.

use num_complex::Complex64;
use smallvec::SmallVec;

use super::decompose::{Euler, eigenbasis};
use super::op::{Batch, Op, Phase};
use super::probe::Generators;
use super::tolerance::{Tolerance, rotates};
use crate::bits::{Condition, Parity, bit, ones};
use crate::circuit::Control;
use crate::matrix::{
    IDENTITY, Matrix2, Matrix4, NOT, ONE, ZERO, adjoint, apply, diagonal, flips, product, side_by_side, unit,
};

/// Masks have 64 bits, and byte counts must fit in them too.
pub(crate) const MAX_SLOTS: u32 = 56;
/// A flip and its controls must all be outside the SIMD lanes at once; the smallest tile has four such bits.
pub(super) const MAX_FLIP_CONTROLS: usize = 3;
/// See [`Wires::is_narrow`].
const NARROW_QUBITS: usize = 11;
/// Each gate on a wire conjugates the generators that wait there, so their number is bounded.
const MAX_WAITING_GENERATORS: usize = 16;

type Controls = SmallVec<Control, 4>;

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
    /// Without one, `pending` acts on |0>.
    slot: Option<u32>,
    /// The last operation on the wire, if it is dense and so can absorb `pending` for free.
    dense: Option<usize>,
    /// Of the one-qubit gates since the last operation, as they are after `pending`.
    generators: Generators<2>,
}

impl Wire {
    fn classical(&self) -> Option<bool> {
        // A qubit whose value depends on a parameter is not classical, even where it happens to be 0 or 1.
        if self.slot.is_none() && self.generators.is_empty() { flips(&self.pending) } else { None }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Wires {
    wires: Vec<Wire>,
    ops: Vec<Op>,
    slots: u32,
    /// The slots that measurements have emptied, which hold |0> and are used again first.
    idle: u64,
    /// Whether all qubits have been classical since the last batch, so that the earlier state no longer matters.
    restart: bool,
    /// A factor that is owed to every amplitude.
    global: Complex64,
    /// Whether the operations will be planned however narrow the state is, as those of a gradient are.
    pub needs_plan: bool,
    pub(super) tolerance: Tolerance,
    /// Bounds on the squared norm, which only Kraus operators move away from 1.
    norm: [f64; 2],
}

impl Wires {
    pub fn new(qubits: usize) -> Self {
        let wire = Wire { pending: IDENTITY, slot: None, dense: None, generators: Generators::default() };
        Self {
            wires: vec![wire; qubits],
            ops: Vec::new(),
            slots: 0,
            idle: 0,
            restart: false,
            global: ONE,
            needs_plan: false,
            tolerance: Tolerance::default(),
            norm: [1.0; 2],
        }
    }

    /// The wires of a state that was loaded, in which qubit `q` has slot `q`.
    pub fn loaded(qubits: usize) -> Self {
        let mut wires = Self::new(qubits);
        (0..qubits as u32).for_each(|qubit| _ = wires.touch(qubit));
        wires
    }

    pub fn qubits(&self) -> usize {
        self.wires.len()
    }

    /// Whether the state is sure to be so small that lowering a gate takes about as long as applying it.
    pub fn is_narrow(&self) -> bool {
        self.qubits() <= NARROW_QUBITS
    }

    /// Whether the operations are likely to be applied one by one, so that each costs the same in any company.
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

    /// The factor that the stored amplitudes lack.
    pub fn global(&self) -> Complex64 {
        let entry = |wire: &Wire| Some(wire.pending[usize::from(wire.classical()?)][0]);
        unit(self.global * self.wires.iter().filter_map(entry).product::<Complex64>())
    }

    pub fn scale(&mut self, factor: Complex64) {
        self.global *= factor;
    }

    pub fn single(&mut self, qubit: u32, gate: &Matrix2) {
        // Each gate conjugates all that wait, so a long list, which a block's tail can hand over, is read at once.
        if self.wires[qubit as usize].generators.len() > MAX_WAITING_GENERATORS {
            self.rotate(qubit);
        }
        let Wire { pending, generators, .. } = &mut self.wires[qubit as usize];
        *pending = product(gate, pending);
        self.tolerance.snap(pending);
        if !generators.is_empty() {
            *generators = std::mem::take(generators).after(gate);
        }
    }

    /// Notes the generators of a gate that has just been applied.
    pub(super) fn probe(&mut self, target: u32, controls: &[Control], generators: Generators<2>) {
        match self.undecided(controls).filter(|_| !generators.is_empty()).as_deref() {
            None => {}
            // They wait for the wire's rotation, so that all the gates that make it are read at once.
            Some([]) => self.wires[target as usize].generators.add(generators),
            Some(controls) => {
                let (when, slot) = (self.condition(controls), self.join(target));
                self.push_probe(&generators.before(&self.wires[target as usize].pending), &[slot], when);
            }
        }
    }

    /// Notes the generators of a block that has just been applied.
    pub(super) fn probe_pair(&mut self, qubits: [u32; 2], generators: Generators<4>) {
        if !generators.is_empty() {
            let slots = qubits.map(|qubit| self.join(qubit));
            let [first, second] = qubits.map(|qubit| &self.wires[qubit as usize].pending);
            self.push_probe(&generators.before(&side_by_side(first, second)), &slots, Condition::default());
        }
    }

    pub fn swap(&mut self, [first, second]: [u32; 2]) {
        self.wires.swap(first as usize, second as usize);
    }

    /// Applies `gate` to `target` where `controls` hold. `rotates_next` says that a rotation of the target follows.
    pub fn controlled(&mut self, target: u32, controls: &[Control], gate: &Matrix2, rotates_next: bool) {
        let Some(controls) = self.undecided(controls) else { return };
        if controls.is_empty() {
            return self.single(target, gate);
        }
        let (pending, mut gate) = (self.wires[target as usize].pending, *gate);
        self.tolerance.snap(&mut gate);
        // As a phase, a flip needs a rotation on either side, which is free where there is one anyway. Without
        // a plan, a flip is quicker than even one.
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
                        self.single(target, &adjoint(&basis));
                        (basis, seen_from(&basis))
                    }
                };
                self.diagonal(target, &controls, [unit(eigenvalues[0][0]), unit(eigenvalues[1][1])]);
                self.single(target, &basis);
            }
        }
    }

    /// Applies a diagonal gate, which has these generators, to the sum of `qubits` modulo 2.
    pub(super) fn parity(
        &mut self,
        qubits: impl Iterator<Item = u32>,
        [even, odd]: [Complex64; 2],
        generators: &Generators<2>,
    ) {
        let mut parity = Parity { mask: 0, is_odd: true };
        for qubit in qubits {
            parity.is_odd ^= self.classical(qubit).unwrap_or_else(|| {
                let zero = self.condition(&[Control { qubit, value: false }]);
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
        let overlaps = if generators.is_empty() { Vec::new() } else { generators.on_parity(parity) };
        self.ops.extend((!overlaps.is_empty()).then_some(Op::Probe(overlaps)));
    }

    pub fn dense(&mut self, qubits: [u32; 2], matrix: &Matrix4) {
        for qubit in qubits {
            if !self.wires[qubit as usize].generators.is_empty() {
                self.rotate(qubit);
            }
        }
        let [first, second] = qubits.map(|qubit| std::mem::replace(&mut self.wires[qubit as usize].pending, IDENTITY));
        let slots = qubits.map(|qubit| self.touch(qubit));
        for qubit in qubits {
            self.wires[qubit as usize].dense = Some(self.ops.len());
        }
        self.ops.push(Op::Dense { slots, matrix: Box::new(product(matrix, &side_by_side(&first, &second))) });
    }

    /// Whether every qubit that has a slot is among `qubits`.
    pub fn all_stored_among(&self, qubits: &[u32]) -> bool {
        let stored = qubits.iter().filter(|&&qubit| self.wires[qubit as usize].slot.is_some()).count();
        stored as u32 + self.idle.count_ones() == self.slots
    }

    /// Keeps only the part of the state in which the qubits have these values, times `factor`, and makes them
    /// classical. Nothing may be pending on them.
    pub fn collapse(&mut self, outcomes: &[Control], factor: f64) {
        for (index, &Control { qubit, value }) in outcomes.iter().enumerate() {
            let slot = self.touch(qubit);
            let case = |value, factor| Op::Phase(Phase { when: Condition::default().and(slot, value), factor });
            self.ops.push(case(!value, ZERO));
            self.ops.extend((index == 0).then(|| case(value, factor.into())));
            self.ops.extend(value.then_some(Op::Flip { slot, when: Condition::default() }));
            self.idle |= bit(slot);
            let wire = &mut self.wires[qubit as usize];
            (wire.slot, wire.pending) = (None, if value { NOT } else { IDENTITY });
        }
        if !outcomes.is_empty() {
            self.norm = [1.0; 2];
        }
        if self.all_stored_among(&[]) {
            self.ops.clear();
            self.restart = true;
        }
    }

    /// Multiplies the amplitudes in which the qubit is 0, and 1, by real factors. For a classical qubit that would
    /// only change the norm, by which every reading is divided, so it is left out.
    pub(super) fn weigh(&mut self, qubit: u32, factors: [f64; 2]) {
        if self.classical(qubit).is_none() {
            for (value, factor) in [false, true].into_iter().zip(factors) {
                let when = self.condition(&[Control { qubit, value }]);
                self.ops.push(Op::Phase(Phase { when, factor: factor.into() }));
            }
            self.stretch([factors[0].min(factors[1]).powi(2), factors[0].max(factors[1]).powi(2)]);
        }
    }

    /// Notes that an operation multiplies the squared norm by a factor within `bounds`.
    pub(super) fn stretch(&mut self, bounds: [f64; 2]) {
        self.norm = [self.norm[0] * bounds[0], self.norm[1] * bounds[1]];
    }

    /// Pays everything that is pending.
    pub(super) fn pay_all(&mut self) {
        for qubit in 0..self.wires.len() as u32 {
            if self.wires[qubit as usize].classical().is_none() {
                self.absorb(qubit);
                if self.rotate(qubit) {
                    let slot = self.touch(qubit);
                    self.ops.push(Op::Flip { slot, when: Condition::default() });
                    let pending = &mut self.wires[qubit as usize].pending;
                    *pending = product(pending, &NOT);
                }
                self.pay_phase(qubit);
            }
        }
    }

    /// Makes room for a few operations on each wire, which spares a short segment most of its allocations.
    pub fn reserve(&mut self) {
        self.ops.reserve(8 * self.qubits().min(MAX_SLOTS as usize));
    }

    /// Hands over the operations so far.
    pub(super) fn batch(&mut self) -> Batch {
        self.wires.iter_mut().for_each(|wire| wire.dense = None);
        let error = self.tolerance.norm_error();
        Batch {
            restart: std::mem::take(&mut self.restart),
            ops: std::mem::take(&mut self.ops),
            slots: self.slots,
            idle: self.idle,
            norm: [self.norm[0] * (1.0 - error), self.norm[1] * (1.0 + error)],
        }
    }

    /// The controls that are not classical, or nothing if a classical one fails.
    #[inline(always)]
    fn undecided(&self, controls: &[Control]) -> Option<Controls> {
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

    fn diagonal(&mut self, target: u32, controls: &[Control], [zero, one]: [Complex64; 2]) {
        self.phase(controls, zero);
        let mut with_target = Controls::from(controls);
        with_target.push(Control { qubit: target, value: true });
        self.phase(&with_target, one * zero.conj());
    }

    fn phase(&mut self, controls: &[Control], factor: Complex64) {
        if self.tolerance.discards_phase(factor) {
            return;
        }
        match self.undecided(controls).as_deref() {
            None => {}
            Some([]) => self.scale(factor),
            Some([only]) => {
                self.single(only.qubit, &if only.value { diagonal(ONE, factor) } else { diagonal(factor, ONE) });
            }
            Some(several) => {
                let when = self.condition(several);
                self.ops.push(Op::Phase(Phase { when, factor: unit(factor) }));
            }
        }
    }

    fn flip(&mut self, target: u32, controls: &[Control]) {
        let when = self.condition(controls);
        self.rotate(target);
        self.pay_phase(target);
        let slot = self.touch(target);
        self.ops.push(Op::Flip { slot, when });
    }

    /// Pays the rotations that stand in the way of `controls`, and states them in terms of slots.
    fn condition(&mut self, controls: &[Control]) -> Condition {
        controls.iter().fold(Condition::default(), |when, control| {
            self.absorb(control.qubit);
            let flipped = self.rotate(control.qubit);
            when.and(self.touch(control.qubit), control.value ^ flipped)
        })
    }

    /// The slot of a qubit that an operation is about to act on.
    fn touch(&mut self, qubit: u32) -> u32 {
        let wire = &mut self.wires[qubit as usize];
        wire.dense = None;
        *wire.slot.get_or_insert_with(|| match ones(self.idle).next() {
            Some(slot) => {
                self.idle ^= bit(slot);
                slot
            }
            None => {
                self.slots += 1;
                self.slots.min(MAX_SLOTS) - 1
            }
        })
    }

    /// The slot of a qubit, which joins the state now if it has not yet.
    fn join(&mut self, qubit: u32) -> u32 {
        if self.wires[qubit as usize].slot.is_none() {
            self.pay_rotation(qubit);
        }
        let (joins, slot) = (self.wires[qubit as usize].slot.is_none(), self.touch(qubit));
        self.ops.extend(joins.then_some(Op::Rotate { slot, tan: 0.0 }));
        slot
    }

    fn push_probe<const N: usize>(&mut self, generators: &Generators<N>, slots: &[u32], controls: Condition) {
        let overlaps = generators.overlaps(slots, controls);
        self.ops.extend((!overlaps.is_empty()).then_some(Op::Probe(overlaps)));
    }

    /// Pays what is pending through the dense operation before it, if there is one.
    fn absorb(&mut self, qubit: u32) {
        let wire = &mut self.wires[qubit as usize];
        if let Some(Op::Dense { slots, matrix }) = wire.dense.map(|index| &mut self.ops[index]) {
            apply(matrix, usize::from(wire.slot == Some(slots[1])), &wire.pending, None);
            wire.pending = IDENTITY;
        }
    }

    /// Pays enough that the pending matrix maps basis states to basis states, and says whether it swaps them.
    fn rotate(&mut self, qubit: u32) -> bool {
        self.pay_rotation(qubit);
        let generators = std::mem::take(&mut self.wires[qubit as usize].generators);
        if !generators.is_empty() {
            let slot = self.join(qubit);
            self.push_probe(&generators.before(&self.wires[qubit as usize].pending), &[slot], Condition::default());
        }
        flips(&self.wires[qubit as usize].pending) == Some(true)
    }

    fn pay_rotation(&mut self, qubit: u32) {
        if flips(&self.wires[qubit as usize].pending).is_none() {
            let Euler { before, tan, after } = Euler::new(&self.wires[qubit as usize].pending);
            self.push_phase(qubit, before);
            let slot = self.touch(qubit);
            self.ops.push(Op::Rotate { slot, tan });
            self.wires[qubit as usize].pending = after;
        }
    }

    /// Reduces a pending matrix that maps basis states to basis states to the identity or a NOT.
    fn pay_phase(&mut self, qubit: u32) {
        let wire = &mut self.wires[qubit as usize];
        if wire.pending == IDENTITY {
            return;
        }
        let flipped = flips(&wire.pending) == Some(true);
        let [zero, one] = [0, 1].map(|from| unit(wire.pending[from ^ usize::from(flipped)][from]));
        wire.pending = if flipped { NOT } else { IDENTITY };
        self.global *= zero;
        self.push_phase(qubit, one * zero.conj());
    }

    /// Multiplies the amplitudes in which the qubit's slot is 1. Without a slot there are none.
    #[inline]
    fn push_phase(&mut self, qubit: u32, factor: Complex64) {
        if self.wires[qubit as usize].slot.is_some() && !self.tolerance.discards_phase(factor) {
            let when = Condition::default().and(self.touch(qubit), true);
            self.ops.push(Op::Phase(Phase { when, factor }));
        }
    }
}
