//! Finds reversible logic that was decomposed into rotations, as a Toffoli gate is by a transpiler.
//!
//! A *stretch* is the operations on one slot from a rotation to a later one, while the few other slots that they
//! involve, its *selectors*, are only read. For each value of the selectors, a *case*, it is one 2×2 matrix. If all of
//! those are diagonal or antidiagonal, perhaps but for one common gate at the end, flips and phases can replace the
//! stretch.

use num_complex::Complex64;
use smallvec::SmallVec;

use super::decompose::Euler;
use super::op::{MAX_FLIP_CONTROLS, Op, Phase};
use super::phases::merge_phases;
use super::tolerance::Tolerance;
use crate::bits::{Condition, bit, mask_of, ones};
use crate::matrix::{IDENTITY, Matrix2, NOT, ONE, adjoint, diagonal, nearest_unitary, product, unit};

/// A Toffoli gate takes about ten operations on its target, and two of them fit in this.
const MAX_STRETCH: usize = 24;
/// Where selectors change too soon for one stretch, it may be cut into a chain of stretches, this many times.
const MAX_CUTS: usize = 4;

enum Item {
    Op(Op),
    /// The common gate that a replaced stretch left over on this slot.
    Single(u32, Matrix2),
    /// Part of a stretch that has been replaced. No other stretch may cross it.
    Replaced,
}

#[derive(Clone, Default)]
struct Stretch {
    selectors: SmallVec<u32, MAX_FLIP_CONTROLS>,
    /// The matrix for each value of the selectors, the first being the lowest bit.
    cases: SmallVec<Matrix2, { 1 << MAX_FLIP_CONTROLS }>,
    /// No selector changes between the items at these indices, so the replacement can stand right after `earliest`.
    earliest: usize,
    deadline: usize,
    /// The common gate at its end, if it needs one.
    left_over: Option<Matrix2>,
}

/// What the search for the stretches of one slot looks at.
struct Search<'a> {
    slot: u32,
    items: &'a [Item],
    /// For each slot, the indices of the items that mix it.
    mixes: &'a [Vec<usize>],
    tolerance: &'a Tolerance,
}

/// Replaces all such stretches. Also returns the global phase that the new operations lack.
pub(super) fn find_flips(ops: Vec<Op>, tolerance: &mut Tolerance) -> (Vec<Op>, Complex64) {
    // Per slot, the indices of the operations that touch it and of those that mix it.
    let (mut touches, mut mixes) = (vec![Vec::new(); 64], vec![Vec::new(); 64]);
    for (index, op) in ops.iter().enumerate() {
        ones(op.mixes() | op.reads()).for_each(|slot| touches[slot as usize].push(index));
        ones(op.mixes()).for_each(|slot| mixes[slot as usize].push(index));
    }
    let mut items: Vec<_> = ops.into_iter().map(Item::Op).collect();
    let mut replacements: Vec<Vec<Op>> = vec![Vec::new(); items.len()];
    let mut recovered = Vec::with_capacity(items.len());
    let mut has_replaced = false;
    for start in 0..items.len() {
        if let Item::Op(Op::Rotate { slot, .. }) | Item::Single(slot, _) = items[start] {
            let wire = &touches[slot as usize];
            let mut ahead = &wire[wire.partition_point(|&index| index < start)..];
            let mut last = None;
            for (stretch, length) in stretches(&Search { slot, items: &items, mixes: &mixes, tolerance }, ahead) {
                let covered;
                (covered, ahead) = ahead.split_at(length);
                covered.iter().for_each(|&index| items[index] = Item::Replaced);
                tolerance.charge(stretch.replace(slot, &mut replacements[stretch.earliest]));
                last = Some((covered[length - 1], stretch.left_over));
            }
            has_replaced |= last.is_some();
            // Within a chain, each stretch has taken in what the one before left over, so only the last gate remains.
            if let Some((index, Some(left_over))) = last {
                items[index] = Item::Single(slot, left_over);
            }
        }
        match &items[start] {
            Item::Op(op) => recovered.push(op.clone()),
            Item::Single(slot, gate) => {
                let Euler { before, tan, after } = Euler::new(gate);
                Stretch::new(start, diagonal(ONE, before)).replace(*slot, &mut recovered);
                recovered.push(Op::Rotate { slot: *slot, tan });
                Stretch::new(start, after).replace(*slot, &mut recovered);
            }
            Item::Replaced => {}
        }
        recovered.append(&mut replacements[start]);
    }
    if has_replaced { merge_phases(recovered, tolerance) } else { (recovered, ONE) }
}

/// The best chain of stretches over `ahead`, the indices of the next items on `slot`, each with how many it covers.
fn stretches(search: &Search, mut ahead: &[usize]) -> Vec<(Stretch, usize)> {
    let mut reach = grow(search, Stretch::new(ahead[0], IDENTITY), ahead);
    let (partial, mut chain) = (reach.partial.take(), Vec::new());
    // A cut saves no rotation, so a chain is worth it only if its last stretch leaves nothing over.
    while reach.whole.is_none() {
        let Some((cut, length)) = reach.cut.filter(|_| chain.len() < MAX_CUTS) else { return Vec::from_iter(partial) };
        let next = Stretch::new(ahead[length - 1], cut.left_over.unwrap_or(IDENTITY));
        chain.push((cut, length));
        ahead = &ahead[length..];
        reach = grow(search, next, ahead);
    }
    chain.extend(reach.whole);
    chain
}

/// Where a stretch can end, each with how many items it then covers.
#[derive(Default)]
struct Reach {
    /// At a rotation, with no gate left over.
    whole: Option<(Stretch, usize)>,
    /// At a rotation, with a gate left over that still makes it cheaper.
    partial: Option<(Stretch, usize)>,
    /// The last place of any kind, with a gate left over.
    cut: Option<(Stretch, usize)>,
}

/// Extends `stretch` over the items `ahead` for as long as that is possible, and notes where it could end.
fn grow(&Search { slot, items, mixes, tolerance }: &Search, mut stretch: Stretch, ahead: &[usize]) -> Reach {
    let permutes = |gate: &Matrix2| tolerance.allows(gate[1][0]) || tolerance.allows(gate[0][0]);
    let mut reach = Reach::default();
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
                let gate = if when.value & bit(slot) == 0 { diagonal(factor, ONE) } else { diagonal(ONE, factor) };
                (when.within(!bit(slot)), gate)
            }
            _ => break,
        };
        if !stretch.extend(index, when, &gate, mixes) {
            break;
        }
        let rotates = when.mask == 0 && !permutes(&gate);
        if rotates && stretch.cases.iter().all(permutes) {
            return Reach { whole: Some((stretch, length)), ..reach };
        }
        let undo = adjoint(&stretch.cases[0]);
        if !stretch.selectors.is_empty() && stretch.cases[1..].iter().all(|case| permutes(&product(&undo, case))) {
            // The adjoint of the gate left over serves as its inverse, and the next stretch may start with it.
            let left_over = Some(stretch.cases[0]).filter(|gate| !permutes(gate)).as_ref().map(nearest_unitary);
            reach.cut = Some((Stretch { left_over, ..stretch.clone() }, length));
            // With one selector and a gate left over, the flip would cost more than the one rotation that it saves.
            if rotates && stretch.selectors.len() > 1 {
                reach.partial.clone_from(&reach.cut);
            }
        }
    }
    reach
}

impl Stretch {
    fn new(start: usize, gate: Matrix2) -> Self {
        Self { cases: SmallVec::from([gate]), earliest: start, deadline: usize::MAX, ..Self::default() }
    }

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

    /// Appends the flips and phases that come before the gate left over. Returns the largest entry that they omit.
    fn replace(&self, slot: u32, ops: &mut Vec<Op>) -> Complex64 {
        let (undo, mut omitted) = (adjoint(&self.left_over.unwrap_or(IDENTITY)), 0.0_f64);
        let mut flipped = SmallVec::<bool, { 1 << MAX_FLIP_CONTROLS }>::new();
        for (number, case) in self.cases.iter().enumerate() {
            let gate = product(&undo, case);
            let [stays, moves] = gate.map(|row| row[0].norm_sqr());
            flipped.push(moves > stays);
            omitted = omitted.max(moves.min(stays));
            for from in [false, true] {
                let factor = unit(gate[usize::from(from ^ flipped[number])][usize::from(from)]);
                ops.push(Op::Phase(Phase { when: self.case(number).and(slot, from), factor }));
            }
        }
        // Each flip also acts in the cases with further 1s, so that it has no more controls than it needs.
        for number in 0..flipped.len() {
            if flipped[number] {
                (number..flipped.len()).for_each(|other| flipped[other] ^= other & number == number);
                let set = self.case(number).value;
                ops.push(Op::Flip { slot, when: Condition { mask: set, value: set } });
            }
        }
        omitted.sqrt().into()
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::FRAC_PI_4;

    use rand::prelude::*;

    use super::*;

    const SLOTS: u32 = 5;

    fn allowance() -> Tolerance {
        let mut tolerance = Tolerance::default();
        (0..30).for_each(|_| tolerance.credit(&diagonal(ONE, -ONE)));
        tolerance
    }

    /// The state after `ops`, and how many of them are rotations.
    fn run(ops: &[Op]) -> (Vec<Complex64>, usize) {
        let mut state: Vec<_> = (0..1 << SLOTS).map(|index| Complex64::cis(f64::from(index * index))).collect();
        for op in ops {
            let after = |index: u64| {
                let (own, partner) = (state[index as usize], state[(index ^ op.mixes()) as usize]);
                match *op {
                    Op::Phase(Phase { when, factor }) if when.holds(index) => own * factor,
                    Op::Flip { when, .. } if when.holds(index) => partner,
                    Op::Rotate { tan, .. } => {
                        (own + partner * if index & op.mixes() == 0 { -tan } else { tan }) / tan.hypot(1.0)
                    }
                    _ => own,
                }
            };
            state = (0..1 << SLOTS).map(after).collect();
        }
        (state, ops.iter().filter(|op| matches!(op, Op::Rotate { .. })).count())
    }

    #[test]
    fn flips_are_found_where_their_controls_change_in_between() {
        let rotate = |tan| Op::Rotate { slot: 0, tan };
        let cz = Op::Phase(Phase { when: Condition { mask: 0b11, value: 0b11 }, factor: -ONE });
        let cx = Op::Flip { slot: 1, when: Condition::default().and(2, true) };
        assert_eq!(run(&find_flips(vec![rotate(1.0), cz.clone(), cx, cz, rotate(-1.0)], &mut allowance()).0).1, 0);
    }

    #[test]
    fn recovery_keeps_the_state_and_adds_no_rotation() {
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..5000 {
            let (mut slots, kinds) = (Vec::from_iter(0..rng.random_range(3..=SLOTS)), rng.random_range(3..=7));
            let op = |_| {
                slots.shuffle(&mut rng);
                let controls = &slots[1..rng.random_range(2..=3)];
                let when = controls.iter().fold(Condition::default(), |when, &slot| when.and(slot, rng.random()));
                let (slot, factor) = (slots[0], Complex64::cis(FRAC_PI_4 * f64::from(rng.random_range(0..8))));
                match rng.random_range(0..kinds) {
                    0 if rng.random_bool(0.1) => Op::Rotate { slot, tan: 1e-15 },
                    0 => Op::Rotate { slot, tan: if rng.random() { 1.0 } else { -1.0 } },
                    1..3 => Op::Phase(Phase { when: when.and(slot, true), factor: -ONE }),
                    3..5 => Op::Flip { slot, when },
                    5 => Op::Phase(Phase { when: Condition::default().and(slot, true), factor }),
                    _ => Op::Phase(Phase { when, factor }),
                }
            };
            let ops: Vec<_> = (0..30).map(op).collect();
            let (recovered, factor) = find_flips(ops.clone(), &mut allowance());
            let [(expected, before), (state, after)] = [&ops, &recovered].map(|ops| run(ops));
            assert!(expected.iter().zip(state).all(|(a, b)| (a - b * factor).norm() < 1e-12), "{ops:?}");
            assert!(after <= before, "{ops:?}");
        }
    }
}
