//! The *expansion* of a gate is its sequence of controlled 2×2 unitaries. `ctrl`, `negctrl`, `inv` and `pow` rewrite
//! it.

use std::ops::Range;

use super::classical::Real;
use super::limits::Budget;
use super::program::Modifier;
use super::step::{NO_TARGET, invert};
use super::{Fallible, Gate, QubitValue, Step, power};
use crate::matrix::{ONE, ZERO, diagonal};

#[derive(Clone, Debug, Default)]
pub(super) struct Expansion {
    pub gates: Vec<Gate>,
    /// Each [`Step::NoiseSite`], in order, with the range of `gates` that its call became. It follows the last of them.
    pub sites: Vec<(Range<usize>, Step)>,
}

impl Expansion {
    pub fn append(&mut self, Self { gates, sites }: Self) {
        let offset = self.gates.len();
        self.sites.extend(sites.into_iter().map(|(range, site)| (range.start + offset..range.end + offset, site)));
        self.gates.extend(gates);
    }

    /// Moves the gates and the noise sites to `steps`.
    pub fn flush(&mut self, steps: &mut Vec<Step>) {
        let mut gates = self.gates.drain(..).map(|gate| match gate.target {
            NO_TARGET => Step::GlobalPhase(gate.matrix[0][0].arg()),
            _ => Step::Gate(gate),
        });
        let mut done = 0;
        for (Range { end, .. }, site) in self.sites.drain(..) {
            steps.extend(gates.by_ref().take(end - done));
            steps.push(site);
            done = end;
        }
        steps.extend(gates);
    }

    /// Applies the modifiers, innermost first. They, their exponents and their control qubits are in source order.
    pub fn modify(
        &mut self,
        modifiers: &[Modifier],
        powers: &[Real],
        controls: &[u32],
        budget: &mut Budget,
    ) -> Fallible {
        let (mut powers, mut controls) = (powers.iter().rev(), controls.iter().rev());
        for modifier in modifiers.iter().rev() {
            budget.work(self.gates.len().max(self.sites.len()).saturating_mul(modifier.controls().max(1)))?;
            match *modifier {
                Modifier::Control { count, value } => {
                    for &qubit in controls.by_ref().take(count) {
                        self.gates.iter_mut().for_each(|gate| add_control(gate, QubitValue { qubit, value }));
                    }
                }
                Modifier::Inverse => self.invert(),
                Modifier::Power => self.raise(powers.next().expect("each power has an exponent"), budget)?,
            }
        }
        Ok(())
    }

    fn invert(&mut self) {
        let length = self.gates.len();
        invert(&mut self.gates);
        self.sites.reverse();
        self.sites.iter_mut().for_each(|(range, _)| *range = length - range.end..length - range.start);
    }

    fn raise(&mut self, exponent: &Real, budget: &mut Budget) -> Fallible {
        // Noise comes between the gates of an integer power, so they cannot be multiplied together.
        let must_repeat = !self.sites.is_empty() && exponent.is_constant_integer();
        if !must_repeat && power::raise_as_matrix(&mut self.gates, exponent, budget)? {
            // The body's gates are no longer there, so their noise follows the whole power.
            self.sites.iter_mut().for_each(|(range, _)| *range = 0..self.gates.len());
            return Ok(());
        }
        if exponent.value < 0.0 {
            self.invert();
        }
        // Noise sites take memory as gates do, and so do the operands and derivatives of both.
        let (once, times) = (std::mem::take(self), exponent.value.abs() as usize);
        let operands = |site: &Step| if let Step::NoiseSite { qubits, .. } = site { qubits.len() } else { 0 };
        let attached = once.gates.iter().map(|gate| gate.controls.len() + 16 * gate.derivatives.len());
        let attached: usize = attached.chain(once.sites.iter().map(|(_, site)| operands(site))).sum();
        budget.steps((once.gates.len() + once.sites.len()).saturating_mul(times.saturating_sub(1)))?;
        budget.work(attached.saturating_mul(times))?;
        std::iter::repeat_n(once, times).for_each(|copy| self.append(copy));
        Ok(())
    }
}

fn add_control(gate: &mut Gate, control: QubitValue) {
    if gate.target != NO_TARGET {
        return gate.controls.push(control);
    }
    // A controlled global phase is a phase gate on the control.
    gate.target = control.qubit;
    gate.map(|matrix| if control.value { diagonal(ZERO, matrix[0][0]) } else { diagonal(matrix[0][0], ZERO) });
    let idle = usize::from(!control.value);
    gate.matrix[idle][idle] = ONE;
}
