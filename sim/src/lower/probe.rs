//! A *probe* is a place among the operations at which the adjoint method reads a derivative.
//!
//! A gate `U` that depends on a parameter has the *generator* `G = dU · U†`. With `ψ` the state just after it and `λ`
//! the Hamiltonian times the final state, carried back to there, the gate adds `2 Re <λ|G|ψ>` to the derivative of the
//! energy. A generator can be read after later gates too, if it is conjugated by them.

use num_complex::Complex64;
use smallvec::SmallVec;

use super::tolerance::ROUNDING;
use crate::bits::{Condition, Parity, mask_of, ones};
use crate::circuit::Gate;
use crate::matrix::{Matrix, Matrix2, ZERO, add_scaled, adjoint, product};

/// The generators on one or two wires, by parameter.
#[derive(Clone, Debug, Default)]
pub(super) struct Generators<const N: usize>(pub Vec<(usize, Matrix<N>)>);

/// One entry of the generators: `Σ conj(λ[i]) · ψ[i ^ flip]` over the `i` that meet `when` and `parity`, and its
/// weight in the derivative by each parameter.
#[derive(Clone, Debug)]
pub(crate) struct Overlap {
    pub when: Condition,
    /// At most one of `when` and `parity` involves any slot.
    pub parity: Parity,
    /// Within the mask of `when`.
    pub flip: u64,
    pub weights: SmallVec<(usize, Complex64), 2>,
}

impl Overlap {
    pub fn add_derivatives(&self, sum: Complex64, gradient: &mut [f64]) {
        self.weights.iter().for_each(|&(parameter, weight)| gradient[parameter] += 2.0 * (weight * sum).re);
    }
}

impl Generators<2> {
    pub fn of(gate: &Gate) -> Self {
        let generator = |derivative: &Matrix2| product(derivative, &adjoint(&gate.matrix));
        Self(gate.derivatives.iter().map(|(parameter, derivative)| (*parameter, generator(derivative))).collect())
    }

    /// The entries of diagonal generators that act on a parity of slots.
    pub fn on_parity(&self, parity: Parity) -> Vec<Overlap> {
        let on_one_slot = self.overlaps(&[0], Condition::default()).into_iter();
        on_one_slot.map(|overlap| Overlap { when: Condition::default(), parity, ..overlap }).collect()
    }
}

impl<const N: usize> Generators<N> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A parameter may be listed twice, so only the latest few are searched for one to merge with.
    pub fn add(&mut self, other: Self) {
        for (parameter, generator) in other.0 {
            match self.0.iter_mut().rev().take(8).find(|own| own.0 == parameter) {
                Some((_, sum)) => add_scaled(sum, 1.0, &generator),
                None => self.0.push((parameter, generator)),
            }
        }
    }

    pub fn map<const M: usize>(self, change: impl Fn(&Matrix<N>) -> Matrix<M>) -> Generators<M> {
        Generators(self.0.iter().map(|(parameter, generator)| (*parameter, change(generator))).collect())
    }

    /// The generators as they are after `gate`.
    pub fn after(self, gate: &Matrix<N>) -> Self {
        self.map(|generator| product(gate, &product(generator, &adjoint(gate))))
    }

    /// The generators as they were before `gate`.
    pub fn before(self, gate: &Matrix<N>) -> Self {
        if self.is_empty() { self } else { self.after(&adjoint(gate)) }
    }

    /// The entries that are not zero, for generators that act on `slots` where `controls` hold.
    pub fn overlaps(&self, slots: &[u32], controls: Condition) -> Vec<Overlap> {
        let placed = |index: usize| mask_of(ones(index as u64).map(|digit| slots[digit as usize]));
        // A generator is as large as its parameter's slope, so rounding in it is measured against its largest entry.
        let rounding = |generator: &Matrix<N>| {
            let largest = generator.as_flattened().iter().map(|entry| entry.l1_norm()).fold(0.0, f64::max);
            8.0 * ROUNDING * largest
        };
        let roundings: SmallVec<f64, 4> = self.0.iter().map(|(_, generator)| rounding(generator)).collect();
        let entries = (0..N).flat_map(|row| (0..N).map(move |column| (row, column)));
        let overlaps = entries.map(|(row, column)| {
            // `<λ|ψ>` is the energy, which is real, so an imaginary multiple of the identity adds nothing.
            let shift =
                |generator: &Matrix<N>| if row == column && controls.mask == 0 { generator[0][0] } else { ZERO };
            let weights =
                self.0.iter().map(|(parameter, generator)| (*parameter, generator[row][column] - shift(generator)));
            let significant = weights.zip(&roundings).filter(|(weight, rounding)| weight.1.l1_norm() > **rounding);
            let when = Condition { mask: controls.mask | placed(N - 1), value: controls.value | placed(row) };
            let weights = significant.map(|(weight, _)| weight).collect();
            Overlap { when, parity: Parity::default(), flip: placed(row ^ column), weights }
        });
        overlaps.filter(|overlap| !overlap.weights.is_empty()).collect()
    }
}
