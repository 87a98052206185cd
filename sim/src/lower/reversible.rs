//! Finds reversible logic that was spelt with rotations, as a Toffoli gate is after transpiling.
//!
//! A *stretch* runs along one wire from a rotation to a later one, while the few other slots that it meets, its
//! *selectors*, are only read. For each value of the selectors it is one 2×2 matrix. If all of those map basis states
//! to basis states, perhaps but for one common gate at the end, the stretch is only flips and phases.

use smallvec::{SmallVec, smallvec};

use super::decompose::Euler;
use super::op::{Op, Phase};
use super::wires::MAX_FLIP_CONTROLS;
use crate::bits::{Condition, bit, mask_of, ones};
use crate::matrix::{IDENTITY, Matrix2, NOT, ONE, adjoint, diagonal, flips, negligible, product, unit};

/// A Toffoli gate takes about ten operations on its target, and two of them fit in this.
const MAX_STRETCH: usize = 24;

enum Item {
    Op(Op),
    /// What a stretch left over.
    Single(u32, Matrix2),
    /// Part of a stretch that has been replaced. No other stretch may cross it.
    Replaced,
}

#[derive(Clone)]
struct Stretch {
    selectors: SmallVec<[u32; MAX_FLIP_CONTROLS]>,
    /// The matrix for each value of the selectors, the first being the lowest bit.
    cases: SmallVec<[Matrix2; 1 << MAX_FLIP_CONTROLS]>,
    /// The replacement can follow the item at this index, and must precede the one at `deadline`.
    earliest: usize,
    deadline: usize,
}

pub(super) fn recover(ops: Vec<Op>) -> Vec<Op> {
    // Per slot, the indices of the operations that touch it and of those that mix it.
    let (mut touches, mut mixes) = (vec![Vec::new(); 64], vec![Vec::new(); 64]);
    for (index, op) in ops.iter().enumerate() {
        ones(op.mixes() | op.reads()).for_each(|slot| touches[slot as usize].push(index));
        ones(op.mixes()).for_each(|slot| mixes[slot as usize].push(index));
    }
    let mut items: Vec<_> = ops.into_iter().map(Item::Op).collect();
    let mut replacements: Vec<Vec<Op>> = vec![Vec::new(); items.len()];
    let mut recovered = Vec::with_capacity(items.len());
    for start in 0..items.len() {
        if let Item::Op(Op::Rotate { slot, .. }) | Item::Single(slot, _) = items[start] {
            let wire = &touches[slot as usize];
            let ahead = &wire[wire.partition_point(|&index| index < start)..];
            if let Some((stretch, length)) = longest(&items, slot, ahead, &mixes) {
                ahead[..length].iter().for_each(|&index| items[index] = Item::Replaced);
                let left_over = stretch.replace(slot, &mut replacements[stretch.earliest]);
                items[ahead[length - 1]] = left_over.map_or(Item::Replaced, |gate| Item::Single(slot, gate));
            }
        }
        match &items[start] {
            Item::Op(op) => recovered.push(op.clone()),
            Item::Single(slot, gate) => {
                let Euler { before, tan, after } = Euler::new(gate);
                permutation(*slot, Condition::default(), &diagonal(ONE, before), &mut recovered);
                recovered.push(Op::Rotate { slot: *slot, tan });
                permutation(*slot, Condition::default(), &after, &mut recovered);
            }
            Item::Replaced => {}
        }
        recovered.append(&mut replacements[start]);
    }
    recovered
}

/// The best stretch of `slot` that starts at `ahead[0]`, and how many of `ahead` it covers.
fn longest(items: &[Item], slot: u32, ahead: &[usize], mixes: &[Vec<usize>]) -> Option<(Stretch, usize)> {
    let mut stretch =
        Stretch { selectors: smallvec![], cases: smallvec![IDENTITY], earliest: ahead[0], deadline: usize::MAX };
    let mut best = None;
    for (length, &index) in (1..).zip(ahead.iter().take(MAX_STRETCH)) {
        let (when, gate) = match &items[index] {
            Item::Single(_, gate) => (Condition::default(), *gate),
            Item::Op(Op::Rotate { tan, .. }) => {
                let cos = (1.0 + tan * tan).sqrt().recip();
                (Condition::default(), [[cos, -tan * cos], [tan * cos, cos]].map(|row| row.map(Into::into)))
            }
            Item::Op(Op::Flip { slot: target, when }) if *target == slot => (*when, NOT),
            Item::Op(Op::Phase(phase)) if phase.is_unitary() => {
                let Phase { when, factor } = *phase;
                (
                    when.within(!bit(slot)),
                    if when.value & bit(slot) == 0 { diagonal(factor, ONE) } else { diagonal(ONE, factor) },
                )
            }
            _ => break,
        };
        if !stretch.extend(index, when, &gate, mixes) {
            break;
        }
        if length > 1 && when.mask == 0 && flips(&gate).is_none() {
            if stretch.is_reversible_after(&IDENTITY) {
                return Some((stretch, length));
            }
            // With one selector and a gate left over, the flip would cost more than the one rotation that it saves.
            if stretch.selectors.len() > 1 && stretch.is_reversible_after(&adjoint(&stretch.cases[0])) {
                best = Some((stretch.clone(), length));
            }
        }
    }
    best
}

impl Stretch {
    /// The values of the selectors in one case.
    fn case(&self, number: usize) -> Condition {
        Condition {
            mask: mask_of(self.selectors.iter().copied()),
            value: mask_of(ones(number as u64).map(|digit| self.selectors[digit as usize])),
        }
    }

    /// Appends the item at `index`, unless its selectors are too many or change during the stretch.
    fn extend(&mut self, index: usize, when: Condition, gate: &Matrix2, mixes: &[Vec<usize>]) -> bool {
        for selector in ones(when.mask) {
            let mixes = &mixes[selector as usize];
            let (earlier, later) = mixes.split_at(mixes.partition_point(|&mix| mix < index));
            self.earliest = self.earliest.max(earlier.last().copied().unwrap_or(0));
            self.deadline = self.deadline.min(later.first().copied().unwrap_or(usize::MAX));
            let new = !self.selectors.contains(&selector);
            if self.earliest >= self.deadline || new && self.selectors.len() == MAX_FLIP_CONTROLS {
                return false;
            }
            if new {
                self.selectors.push(selector);
                (0..self.cases.len()).for_each(|number| self.cases.push(self.cases[number]));
            }
        }
        for number in 0..self.cases.len() {
            if when.holds(self.case(number).value) {
                self.cases[number] = product(gate, &self.cases[number]);
            }
        }
        true
    }

    fn is_reversible_after(&self, gate: &Matrix2) -> bool {
        self.cases.iter().all(|case| flips(&product(gate, case)).is_some())
    }

    /// Appends the flips and phases, and returns the gate that must follow them, if any.
    fn replace(&self, slot: u32, ops: &mut Vec<Op>) -> Option<Matrix2> {
        let left_over = (!self.is_reversible_after(&IDENTITY)).then_some(self.cases[0]);
        let undo = adjoint(&left_over.unwrap_or(IDENTITY));
        for (number, case) in self.cases.iter().enumerate() {
            permutation(slot, self.case(number), &product(&undo, case), ops);
        }
        left_over
    }
}

/// Appends the operations for a gate that maps basis states to basis states, applied where `when` holds.
fn permutation(slot: u32, when: Condition, gate: &Matrix2, ops: &mut Vec<Op>) {
    let flipped = flips(gate) == Some(true);
    for from in [false, true] {
        let factor = unit(gate[usize::from(from ^ flipped)][usize::from(from)]);
        ops.extend((!negligible(factor - ONE)).then(|| Op::Phase(Phase { when: when.and(slot, from), factor })));
    }
    ops.extend(flipped.then_some(Op::Flip { slot, when }));
}
