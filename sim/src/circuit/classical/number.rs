//! The three kinds of real number: integers, floats that carry derivatives, and fixed-point angles.

use std::f64::consts::TAU;
use std::sync::Arc;

/// Derivatives by free parameters, sorted by parameter. `None` keeps constants free of allocation.
type Slopes = Option<Arc<Vec<(usize, f64)>>>;

/// A dual number: a float and its derivatives.
#[derive(Clone, Debug)]
pub(crate) struct Real {
    pub value: f64,
    slopes: Slopes,
}

impl From<f64> for Real {
    fn from(value: f64) -> Self {
        Self { value, slopes: None }
    }
}

impl Real {
    pub fn parameter(index: usize, value: f64) -> Self {
        Self { value, slopes: Some(Arc::new(vec![(index, 1.0)])) }
    }

    pub fn slopes(&self) -> &[(usize, f64)] {
        self.slopes.as_ref().map_or(&[], |slopes| slopes)
    }

    pub fn is_constant_integer(&self) -> bool {
        self.value.fract() == 0.0 && self.slopes().is_empty()
    }

    /// A function of `self` that has this value and this derivative here.
    pub fn chain(&self, value: f64, derivative: f64) -> Self {
        Self::chain_many(value, &[(self, derivative)])
    }

    /// A function of several numbers that has this value and these partial derivatives here.
    pub fn chain_many(value: f64, inputs: &[(&Self, f64)]) -> Self {
        if inputs.iter().all(|(input, _)| input.slopes.is_none()) {
            return value.into();
        }
        let mut terms = Vec::new();
        for (input, partial) in inputs {
            terms.extend(input.slopes().iter().map(|&(index, slope)| (index, slope * partial)));
        }
        terms.sort_by_key(|&(index, _)| index);
        let sums = terms.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, same.iter().map(|term| term.1).sum()));
        Self { value, slopes: Some(Arc::new(sums.collect())) }
    }

    pub fn scaled(&self, factor: f64) -> Self {
        self.chain(self.value * factor, factor)
    }
}

/// An integer and its type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Int {
    pub value: i128,
    /// 0 for literals and the results of arithmetic, which do not wrap.
    pub width: u8,
    pub signed: bool,
    /// For a result of arithmetic on registers and `uint`s, the width of the widest, which `~` goes by. Otherwise 0.
    pub operand_width: u8,
    pub mistake: Option<LikelyMistake>,
}

/// An operation that went into an integer, and that is taken for a mistake if the integer is used as a real number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LikelyMistake {
    /// A division dropped a remainder. Storing the quotient as an integer shows that this was meant.
    Division,
    /// A `^`, which was probably meant as a power. Only a cast shows otherwise.
    Xor,
}

impl Int {
    pub const MAX_WIDTH: usize = 128;

    pub const fn zero(width: u8, signed: bool) -> Self {
        Self { value: 0, width, signed, operand_width: 0, mistake: None }
    }

    /// `value`, wrapped into the type of `self`.
    pub fn with(self, value: i128) -> Self {
        let spare = (Self::MAX_WIDTH - self.width as usize) % Self::MAX_WIDTH;
        let value = if self.signed { (value << spare) >> spare } else { ((value as u128) << spare >> spare) as i128 };
        Self { value, mistake: None, ..self }
    }
}

/// An angle of `bits / 2^width` full turns. Derivatives pass through as if it were not rounded.
#[derive(Clone, Debug)]
pub(crate) struct FixedAngle {
    pub bits: u64,
    pub width: u8,
    slopes: Slopes,
}

impl FixedAngle {
    pub const MAX_WIDTH: usize = 64;

    pub fn zero(width: u8) -> Self {
        Self { bits: 0, width, slopes: None }
    }

    /// The low bits of `bits`, in the width of `self`.
    pub fn with(&self, bits: i128) -> Self {
        Self { bits: bits as u64 & (u64::MAX >> (64 - self.width)), width: self.width, slopes: None }
    }

    pub fn with_slopes_of(self, real: &Real) -> Self {
        Self { slopes: real.slopes.clone(), ..self }
    }

    /// The angle of this width that is nearest to `radians`.
    pub fn nearest(&self, radians: &Real) -> Self {
        let units = (radians.value / TAU).fract() * self.units_per_turn();
        self.with(units.round_ties_even() as i128).with_slopes_of(radians)
    }

    pub fn radians(&self) -> Real {
        Real { value: self.bits as f64 / self.units_per_turn() * TAU, slopes: self.slopes.clone() }
    }

    fn units_per_turn(&self) -> f64 {
        (1u128 << self.width) as f64
    }
}
