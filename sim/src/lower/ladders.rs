//! Folds ladders of CX into the diagonal gates that they enclose.
//!
//! The exponential of a Pauli string is written as CX gates that add its qubits onto one, a phase there, and the same
//! CX gates undone. That is a phase on the parity of those qubits, which moves no amplitude and needs no qubit local.

use smallvec::SmallVec;

use crate::circuit::{Gate, QubitValue, Step};
use crate::matrix::{IDENTITY, NOT};

/// A CX looks for its partner past this many gates on either qubit, which keeps the time linear.
const LOOKBACK: usize = 256;

/// How the step at an index uses a qubit.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// As the target of a CX.
    Flip(usize),
    /// As the target of a CX that follows one in the other direction. It is never folded, as a whole swap costs
    /// nothing.
    Swap(usize),
    /// In a diagonal gate on this qubit alone, or on a parity that includes it.
    Diagonal(usize),
    /// In any other way that keeps the qubit's value.
    Read(usize),
}

/// The uses of a qubit since the last step that changed it in any other way.
type History = SmallVec<Use, 4>;

/// Removes each pair of equal CX that has only diagonal gates between it on its target, and makes those gates act
/// [on the parity](Gate::on_parity) of that target and the control. Nested pairs go from the inside out.
pub(crate) fn fold_ladders(steps: &mut [Step], qubits: usize) {
    let mut histories = vec![History::new(); qubits];
    for index in 0..steps.len() {
        match &steps[index] {
            Step::Gate(gate) => match gate.controls[..] {
                [] if gate.is_diagonal() => histories[gate.target as usize].push(Use::Diagonal(index)),
                [QubitValue { qubit, value: true }] if gate.matrix == NOT && gate.derivatives.is_empty() => {
                    let both = [qubit as usize, gate.target as usize];
                    let [control, target] = histories.get_disjoint_mut(both).expect("a gate's qubits are distinct");
                    if let Some((partner, enclosed)) = take_partner(control, target) {
                        // Identities stay, so that a measurement before the pair does not pass for a final one.
                        let identity = |qubit| Step::Gate(Gate::uncontrolled(IDENTITY, qubit));
                        (steps[partner], steps[index]) = (identity(qubit), identity(gate.target));
                        enclosed.iter().for_each(|&diagonal| toggle(steps, diagonal, qubit, control));
                    } else {
                        let follows_reverse = matches!((control.last(), target.last()),
                            (Some(Use::Flip(a) | Use::Swap(a)), Some(Use::Read(b))) if a == b);
                        control.push(Use::Read(index));
                        target.push(if follows_reverse { Use::Swap(index) } else { Use::Flip(index) });
                    }
                }
                _ => {
                    gate.controls.iter().for_each(|control| histories[control.qubit as usize].push(Use::Read(index)));
                    histories[gate.target as usize].clear();
                }
            },
            Step::Measure { qubit, .. } | Step::Reset { qubit } => histories[*qubit as usize].clear(),
            Step::NoiseSite { qubits, .. } => qubits.iter().for_each(|&qubit| histories[qubit as usize].clear()),
            Step::GlobalPhase(_) => {}
        }
    }
}

/// Removes the earlier CX that one on these qubits would undo, and gives its index and the gates between the two.
fn take_partner<'t>(control: &mut History, target: &'t mut History) -> Option<(usize, &'t [Use])> {
    let last = |history: &History, wanted: &dyn Fn(Use) -> bool| {
        (0..history.len()).rev().take(LOOKBACK).find(|&place| wanted(history[place]))
    };
    let flip = last(target, &|other| !matches!(other, Use::Diagonal(_)))?;
    let Use::Flip(partner) = target[flip] else { return None };
    let read = last(control, &|other| matches!(other, Use::Flip(_) | Use::Swap(_)) || other == Use::Read(partner))?;
    if control[read] != Use::Read(partner) {
        return None;
    }
    control.remove(read);
    target.remove(flip);
    Some((partner, &target[flip..]))
}

/// Adds `qubit`, whose history this is, to the parity that a diagonal gate acts on, or removes it if it is there.
fn toggle(steps: &mut [Step], diagonal: Use, qubit: u32, history: &mut History) {
    let Use::Diagonal(index) = diagonal else { return };
    let Step::Gate(gate) = &mut steps[index] else { return };
    if gate.target == qubit {
        std::mem::swap(&mut gate.target, &mut gate.controls[0].qubit);
    }
    if let Some(place) = gate.controls.iter().position(|control| control.qubit == qubit) {
        gate.controls.swap_remove(place);
        if let Some(place) = history.iter().rposition(|&other| other == diagonal) {
            history.remove(place);
        }
    } else {
        gate.controls.push(QubitValue { qubit, value: true });
        history.push(diagonal);
    }
    gate.on_parity = !gate.controls.is_empty();
}
