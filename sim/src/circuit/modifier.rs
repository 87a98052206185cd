//! `ctrl`, `negctrl`, `inv` and `pow`, as rewrites of a gate's expansion.

use super::classical::Real;
use super::limits::Budget;
use super::noise_sites::{self, NoiseSite};
use super::program::Modifier;
use super::step::{NO_TARGET, invert};
use super::{Fault, Gate, QubitValue, power};
use crate::matrix::{ONE, ZERO, diagonal};

/// Applies the modifiers, innermost first. They, their exponents and their control qubits are in source order.
pub(super) fn apply(
    gates: &mut Vec<Gate>,
    sites: &mut Vec<NoiseSite>,
    modifiers: &[Modifier],
    exponents: &[Real],
    controls: &[u32],
    budget: &mut Budget,
) -> Result<(), Fault> {
    let (mut exponents, mut controls) = (exponents.iter().rev(), controls.iter().rev());
    for modifier in modifiers.iter().rev() {
        budget.work(gates.len().max(sites.len()).saturating_mul(modifier.controls().max(1)))?;
        match *modifier {
            Modifier::Control { count, value } => {
                for &qubit in controls.by_ref().take(count) {
                    gates.iter_mut().for_each(|gate| control(gate, QubitValue { qubit, value }));
                }
            }
            Modifier::Inverse => {
                invert(gates);
                noise_sites::reverse(sites, gates.len());
            }
            Modifier::Power => raise(gates, sites, exponents.next().expect("each power has an exponent"), budget)?,
        }
    }
    Ok(())
}

fn raise(gates: &mut Vec<Gate>, sites: &mut Vec<NoiseSite>, exponent: &Real, budget: &mut Budget) -> Result<(), Fault> {
    if !sites.is_empty() && exponent.value.fract() == 0.0 && exponent.slopes().is_empty() {
        // Noise comes between the gates, so they cannot be multiplied out.
        noise_sites::repeat(sites, gates.len(), exponent.value, budget)?;
        return power::repeat(gates, exponent.value, budget);
    }
    power::raise(gates, exponent, budget)?;
    // The body's gates are no longer there, so their noise follows the whole power.
    sites.iter_mut().for_each(|site| site.gates = 0..gates.len());
    Ok(())
}

fn control(gate: &mut Gate, control: QubitValue) {
    if gate.target != NO_TARGET {
        return gate.controls.push(control);
    }
    // A controlled global phase is a phase gate on the control.
    gate.target = control.qubit;
    gate.map(|matrix| if control.value { diagonal(ZERO, matrix[0][0]) } else { diagonal(matrix[0][0], ZERO) });
    let idle = usize::from(!control.value);
    gate.matrix[idle][idle] = ONE;
}
