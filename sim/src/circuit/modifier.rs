//! `ctrl`, `negctrl`, `inv` and `pow`, as rewrites of a gate's expansion.

use super::classical::Real;
use super::limits::Budget;
use super::marks::{self, Mark};
use super::{Control, Fault, Gate, power};
use crate::matrix::{ONE, ZERO, adjoint, diagonal};

/// The target of a global phase while it is in an expansion, where it is a multiple of the identity. That keeps its
/// derivatives until a control makes it observable.
pub(super) const NO_TARGET: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Modifier {
    Control { count: usize, value: bool },
    Inverse,
    Power,
}

impl Modifier {
    /// How many operands it takes.
    pub fn controls(&self) -> usize {
        if let Self::Control { count, .. } = self { *count } else { 0 }
    }
}

/// Applies the modifiers, innermost first. They, their exponents and their control qubits are in source order.
pub(super) fn apply(
    gates: &mut Vec<Gate>,
    marks: &mut Vec<Mark>,
    modifiers: &[Modifier],
    exponents: &[Real],
    controls: &[u32],
    budget: &mut Budget,
) -> Result<(), Fault> {
    let (mut exponents, mut controls) = (exponents.iter().rev(), controls.iter().rev());
    for modifier in modifiers.iter().rev() {
        budget.work(gates.len().max(marks.len()).saturating_mul(modifier.controls().max(1)))?;
        match *modifier {
            Modifier::Control { count, value } => {
                for &qubit in controls.by_ref().take(count) {
                    gates.iter_mut().for_each(|gate| control(gate, Control { qubit, value }));
                }
            }
            Modifier::Inverse => {
                invert(gates);
                marks::reverse(marks, gates.len());
            }
            Modifier::Power => {
                if let Some(exponent) = exponents.next() {
                    raise(gates, marks, exponent, budget)?;
                }
            }
        }
    }
    Ok(())
}

fn raise(gates: &mut Vec<Gate>, marks: &mut Vec<Mark>, exponent: &Real, budget: &mut Budget) -> Result<(), Fault> {
    if !marks.is_empty() && exponent.value.fract() == 0.0 && exponent.slopes().is_empty() {
        // Noise comes between the gates, so they cannot be multiplied out.
        marks::repeat(marks, gates.len(), exponent.value, budget)?;
        return power::repeat(gates, exponent.value, budget);
    }
    power::raise(gates, exponent, budget)?;
    // The body's gates are no longer there, so their noise follows the whole power.
    marks.iter_mut().for_each(|mark| mark.gates = 0..gates.len());
    Ok(())
}

pub(super) fn invert(gates: &mut [Gate]) {
    gates.reverse();
    gates.iter_mut().for_each(|gate| gate.map(adjoint));
}

fn control(gate: &mut Gate, control: Control) {
    if gate.target != NO_TARGET {
        return gate.controls.push(control);
    }
    // A controlled global phase is a phase gate on the control.
    gate.target = control.qubit;
    gate.map(|matrix| if control.value { diagonal(ZERO, matrix[0][0]) } else { diagonal(matrix[0][0], ZERO) });
    let idle = usize::from(!control.value);
    gate.matrix[idle][idle] = ONE;
}
