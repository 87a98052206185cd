//! The error budget of lowering.
//!
//! A product of gates is diagonal, or the identity, only to within rounding, so finding such structure means treating
//! small entries as zero. A fixed threshold would also swallow small angles, however often they were repeated. Here
//! every discarded entry above the rounding of one product is charged to an allowance that only gates with
//! rounding of their own add to. When the allowance is spent, small entries are simulated like any other.

use num_complex::Complex64;

use crate::matrix::{Matrix2, NOT, ONE, ZERO, flips, modulus};

/// An entry up to this size is lost anyway when it is added to an amplitude of ordinary size. It costs nothing.
pub(super) const ROUNDING: f64 = f64::EPSILON;
/// No entry above this is ever discarded.
const MAX_DISCARDED: f64 = 1e-13;
/// The first gates each allow for an angle that was exported with 14 digits, and later ones only for their rounding.
const FIRST_GATES: u64 = 1000;
const FIRST_ALLOWANCE: f64 = 1e-14;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tolerance {
    /// All gates so far, and those that have added to the allowance.
    gates: u64,
    credited: u64,
    /// What is left of the allowance. `reversible` charges after it has decided, so this may be a little below zero.
    allowance: f64,
}

impl Tolerance {
    /// Adds a gate's share to the allowance. A NOT causes no rounding, and a tiny rotation must not allow its own
    /// removal, so neither has one.
    pub(super) fn credit(&mut self, gate: &Matrix2) {
        let is_tiny = is_small(gate[1][0]) && is_small(gate[0][0] - ONE) && is_small(gate[1][1] - ONE);
        self.gates += 1;
        if !is_tiny && *gate != NOT {
            self.credited += 1;
            self.allowance += if self.credited <= FIRST_GATES { FIRST_ALLOWANCE } else { ROUNDING };
        }
    }

    /// Whether `error` could be discarded now.
    pub(super) fn allows(&self, error: Complex64) -> bool {
        error.norm_sqr() <= self.allowance.clamp(ROUNDING, MAX_DISCARDED).powi(2)
    }

    pub(super) fn charge(&mut self, error: Complex64) {
        if error.norm_sqr() > ROUNDING * ROUNDING {
            self.allowance -= modulus(error);
        }
    }

    /// Whether `error` may be treated as zero. If so, it is charged.
    #[inline]
    pub(super) fn discards(&mut self, error: Complex64) -> bool {
        let allowed = self.allows(error);
        if allowed {
            self.charge(error);
        }
        allowed
    }

    /// As [`Self::discards`], for the angle of a pure phase.
    #[inline]
    pub(super) fn discards_phase(&mut self, factor: Complex64) -> bool {
        factor.re > 0.0 && self.discards(factor.im.into())
    }

    /// Makes a unitary exactly diagonal or antidiagonal, if it nearly is and the difference may be discarded.
    #[inline]
    pub(super) fn snap(&mut self, unitary: &mut Matrix2) {
        if flips(unitary).is_some() {
            return;
        }
        if self.discards(unitary[1][0]) {
            (unitary[0][1], unitary[1][0]) = (ZERO, ZERO);
        } else if self.discards(unitary[0][0]) {
            (unitary[0][0], unitary[1][1]) = (ZERO, ZERO);
        }
    }

    /// A bound on the relative change that rounding and discarding have made to the squared norm of the state.
    pub(super) fn norm_error(&self) -> f64 {
        16.0 * (self.credited.min(FIRST_GATES) as f64 * FIRST_ALLOWANCE + self.gates as f64 * ROUNDING)
    }
}

fn is_small(entry: Complex64) -> bool {
    entry.norm_sqr() <= MAX_DISCARDED * MAX_DISCARDED
}

/// Whether a unitary is too far from diagonal and from antidiagonal for any allowance. This is for choosing
/// between forms that are both exact.
pub(super) fn rotates(unitary: &Matrix2) -> bool {
    !is_small(unitary[1][0]) && !is_small(unitary[0][0])
}
