//! Folds ladders of CX into the diagonal gates that they enclose.
//!
//! The exponential of a Pauli string is spelt as CX gates that add its qubits onto one, a phase there, and the same CX
//! gates undone. That is a phase on the parity of those qubits, which moves no amplitude and needs no qubit to be local.

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::circuit::{Control, Gate, Step};
use crate::matrix::{IDENTITY, NOT};

/// A CX looks for its partner past this many gates on either wire, which keeps the time linear.
const LOOKBACK: usize = 256;

/// Steps in which some diagonal gates are *folded*: they act on the sum, modulo 2, of their target and their controls.
pub(crate) struct Script {
    pub steps: Vec<Step>,
    folded: FxHashSet<usize>,
}

/// How the step at an index uses a wire.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// As the target of a CX.
    Flip(usize),
    /// As the target of a CX that follows its mirror image. A swap is free if it is left whole.
    Swap(usize),
    /// In a diagonal gate, whose controls all come from folding.
    Sum(usize),
    /// In any other way that keeps the wire's value.
    Read(usize),
}

/// The uses of a wire since it was last mixed in another way.
type Trail = SmallVec<Use, 4>;

impl Script {
    pub fn new(mut steps: Vec<Step>, qubits: usize) -> Self {
        let (mut trails, mut folded) = (vec![Trail::new(); qubits], FxHashSet::default());
        for index in 0..steps.len() {
            match &steps[index] {
                Step::Gate(gate) => match gate.controls[..] {
                    [] if gate.is_diagonal() => trails[gate.target as usize].push(Use::Sum(index)),
                    [Control { qubit, value: true }] if gate.matrix == NOT && gate.derivatives.is_empty() => {
                        let [control, target] = trails
                            .get_disjoint_mut([qubit as usize, gate.target as usize])
                            .expect("a gate's qubits are distinct");
                        if let Some((partner, enclosed)) = take_partner(control, target) {
                            (steps[partner], steps[index]) = (identity(qubit), identity(gate.target));
                            folded.extend(enclosed.iter().filter_map(|&sum| toggle(&mut steps, sum, qubit, control)));
                        } else {
                            let follows_mirror = matches!((control.last(), target.last()),
                                (Some(Use::Flip(a) | Use::Swap(a)), Some(Use::Read(b))) if a == b);
                            control.push(Use::Read(index));
                            target.push(if follows_mirror { Use::Swap(index) } else { Use::Flip(index) });
                        }
                    }
                    _ => {
                        gate.controls.iter().for_each(|control| trails[control.qubit as usize].push(Use::Read(index)));
                        trails[gate.target as usize].clear();
                    }
                },
                Step::Measure { qubit, .. } | Step::Reset { qubit } => trails[*qubit as usize].clear(),
                Step::Applied { qubits, .. } => qubits.iter().for_each(|&qubit| trails[qubit as usize].clear()),
                Step::Phase(_) => {}
            }
        }
        Self { steps, folded }
    }

    pub fn is_folded(&self, index: usize) -> bool {
        self.folded.contains(&index)
    }
}

/// What a pair of CX leaves on each of its wires, so that a measurement before the pair does not pass for a final one.
fn identity(target: u32) -> Step {
    Step::Gate(Gate { matrix: IDENTITY, target, controls: SmallVec::new(), derivatives: Vec::new() })
}

/// Removes the earlier CX that one on these wires would undo, and gives its index and the gates between the two.
fn take_partner<'t>(control: &mut Trail, target: &'t mut Trail) -> Option<(usize, &'t [Use])> {
    let last = |trail: &Trail, wanted: &dyn Fn(Use) -> bool| {
        (0..trail.len()).rev().take(LOOKBACK).find(|&place| wanted(trail[place]))
    };
    let flip = last(target, &|other| !matches!(other, Use::Sum(_)))?;
    let Use::Flip(partner) = target[flip] else { return None };
    let read = last(control, &|other| matches!(other, Use::Flip(_) | Use::Swap(_)) || other == Use::Read(partner))?;
    if control[read] != Use::Read(partner) {
        return None;
    }
    control.remove(read);
    target.remove(flip);
    Some((partner, &target[flip..]))
}

/// Adds `qubit`, whose trail this is, to a sum that has another qubit. Returns the index of the sum's gate.
fn toggle(steps: &mut [Step], sum: Use, qubit: u32, trail: &mut Trail) -> Option<usize> {
    let Use::Sum(index) = sum else { return None };
    let Step::Gate(gate) = &mut steps[index] else { return None };
    if gate.target == qubit {
        std::mem::swap(&mut gate.target, &mut gate.controls[0].qubit);
    }
    if let Some(place) = gate.controls.iter().position(|control| control.qubit == qubit) {
        gate.controls.swap_remove(place);
        if let Some(place) = trail.iter().rposition(|&other| other == sum) {
            trail.remove(place);
        }
    } else {
        gate.controls.push(Control { qubit, value: true });
        trail.push(sum);
    }
    Some(index)
}
