//! The check that a state is not broken. Every reading sums the probabilities anyway, so it costs nothing.

use crate::{Error, Precision};

/// The most that one operation changes the squared norm by, in units of the precision's epsilon.
const ROUNDING_PER_OP: f64 = 8.0;
/// A state whose squared norm has drifted further than this is no answer, even if rounding explains it.
const MAX_DRIFT: f64 = 0.1;
/// The most that is allowed for rounding in the sum of the probabilities, which grows with their number.
const MAX_SUM_ERROR: f64 = 1e-6;

/// What is known about the squared norm of a state.
#[derive(Clone, Copy, Debug)]
pub(super) struct Norm {
    /// The least and the most that it would be if the operations were applied without rounding.
    pub bounds: [f64; 2],
    /// The operations that have rounded the amplitudes.
    pub ops: usize,
    /// Its value, if it has been read and checked since the last operation.
    pub checked: Option<f64>,
}

impl Norm {
    pub const ONE: Self = Self { bounds: [1.0; 2], ops: 0, checked: None };

    /// Fails unless rounding explains `squared_norm`, a sum over 2^`qubits` amplitudes. All ranks of a team have the
    /// same sum, and so the same verdict.
    pub fn check(&mut self, squared_norm: f64, qubits: u32, precision: Precision) -> Result<f64, Error> {
        let epsilon = if precision == Precision::F32 { f32::EPSILON.into() } else { f64::EPSILON };
        let in_sum = (f64::from(qubits).exp2() * f64::EPSILON).min(MAX_SUM_ERROR);
        let drift = (ROUNDING_PER_OP * epsilon * (self.ops + 4) as f64 + in_sum).min(MAX_DRIFT);
        let [least, most] = self.bounds;
        if !squared_norm.is_normal() || !(least * (1.0 - drift)..=most * (1.0 + drift)).contains(&squared_norm) {
            return Err(Error::BrokenState { squared_norm, precision });
        }
        Ok(*self.checked.insert(squared_norm))
    }
}
