//! One exact sum.

use bytemuck::{Pod, Zeroable};

use super::blocks;
use super::limbs::{self, Float, LIMBS, NEGATIVE_INFINITY, POSITIVE_INFINITY, Term, decompose, infinities_of};
use crate::algorithms::Pattern;
use crate::call::Signature;
use crate::raw::{DataType, Reducer};
use crate::{Communicator, Op, Operation, Result};
use allhands_transports::Buffers;

/// A sum of up to 2^63 numbers and products, with no rounding. It is plain data of about 1 KiB, so any call can send it.
///
/// ```
/// use allhands::exact::Accumulator;
///
/// let mut sum: Accumulator = [f64::MAX, f64::MAX, 1.0].into_iter().collect();
/// let mut other = Accumulator::new();
/// other.add_product(f64::MAX, -2.0);
/// sum.merge(&other);
/// assert_eq!(sum.round::<f64>(), 1.0);
/// ```
#[derive(derive_more::Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[debug("Accumulator(about {:?})", self.round::<f64>())]
pub struct Accumulator {
    limbs: [i128; LIMBS],
    /// Whether +∞ and −∞ have been added, as counts, so that one sum over the ranks merges them along with the limbs.
    infinities: [i128; 2],
}

const INFINITIES: [u8; 2] = [POSITIVE_INFINITY, NEGATIVE_INFINITY];

impl Accumulator {
    /// An empty sum.
    pub fn new() -> Self {
        Self::zeroed()
    }

    /// Adds one number.
    #[inline]
    pub fn add(&mut self, value: impl Float) {
        let value = value.into();
        if value.is_finite() { self.add_scaled(decompose(value)) } else { self.add_non_finite(value) }
    }

    /// Adds many numbers, far faster than one at a time.
    pub fn add_slice(&mut self, values: &[impl Float]) {
        blocks::add_values(self, values);
    }

    /// Adds `left` × `right`, unrounded.
    #[inline]
    pub fn add_product<T: Float>(&mut self, left: T, right: T) {
        let (left, right): (f64, f64) = (left.into(), right.into());
        if !(left.is_finite() && right.is_finite()) {
            return self.add_non_finite(left * right);
        }
        let (left, right) = (decompose(left), decompose(right));
        let (product, exponent) = (left.0 * right.0, left.1 + right.1);
        self.add_scaled(((product as u64).into(), exponent));
        self.add_scaled((product >> 64, exponent + 64));
    }

    /// Adds all that `other` holds.
    pub fn merge(&mut self, other: &Self) {
        limbs::add(&mut self.limbs, &other.limbs);
        limbs::carry(&mut self.limbs);
        self.infinities = [0, 1].map(|sign| self.infinities[sign].max(other.infinities[sign]));
    }

    /// The merge of all ranks' accumulators. It is collective.
    #[track_caller]
    pub fn all_reduce(&self, comm: &Communicator) -> Result<Self> {
        let mut total = Self::new();
        total.merge(&self.sum_over_ranks::<Self>(comm, "an exact sum", Ok(()))?);
        Ok(total)
    }

    /// The nearest `f64` or `f32`.
    pub fn round<T: Float>(&self) -> T {
        let infinities = (0..2).filter(|&sign| self.infinities[sign] != 0).map(|sign| INFINITIES[sign]).sum();
        limbs::round(&mut { self.limbs }, 0, infinities)
    }

    /// Adds up all ranks' limbs. The ranks check that all compute `what` on elements of type `T`, and have `valid` arguments.
    #[track_caller]
    pub(super) fn sum_over_ranks<T: 'static>(
        mut self,
        comm: &Communicator,
        what: &str,
        valid: Result<(), String>,
    ) -> Result<Self> {
        let signature = Signature { reduction: Some(Op::Sum.name()), ..Signature::same::<T>(0).with_form(what) };
        let reducer = valid.and_then(|()| Reducer::built_in::<i128>(Op::Sum).prepare(DataType::I128, comm.size()));
        let buffers = Buffers::InPlace(bytemuck::bytes_of_mut(&mut self));
        comm.run_collective(
            Operation::AllReduce,
            &signature,
            &mut reducer.map(|reducer| Pattern::Reduce { reducer, root: None }.on(buffers)),
        )?;
        Ok(self)
    }

    /// Adds a significand of less than 2^64 times a power of two.
    #[inline]
    pub(super) fn add_scaled(&mut self, scaled: (i128, i32)) {
        Term::new(scaled).add_to(&mut self.limbs, 0);
    }

    #[cold]
    fn add_non_finite(&mut self, value: f64) {
        for (seen, infinity) in self.infinities.iter_mut().zip(INFINITIES) {
            *seen |= i128::from(infinities_of(value) & infinity != 0);
        }
    }
}

impl Default for Accumulator {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Float> Extend<T> for Accumulator {
    fn extend<I: IntoIterator<Item = T>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.add(value));
    }
}

impl<T: Float> FromIterator<T> for Accumulator {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut sum = Self::new();
        sum.extend(values);
        sum
    }
}
