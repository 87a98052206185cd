//! Reads a state: marginal weights, amplitudes, expectation values and gradients.

use num_complex::Complex64;

use super::engine::{Engine, Marginals};
use super::executor::{Executor, State};
use super::norm::Norm;
use super::pauli::Term;
use crate::Error;
use crate::plan::{Stage, reverse};

impl<E: Engine> Executor<E> {
    /// The weights that `query` asks for, over the whole team. If they cover the state, its norm is checked.
    pub(super) fn weights(&self, state: &mut State<E>, query: &Marginals) -> Result<Vec<f64>, Error> {
        let weights =
            self.sum_over_team(self.engine.probabilities(&mut state.memory, state.layout.stored, query)?)?;
        if query.given == 0 {
            self.check_norm(state, weights.iter().sum())?;
        }
        Ok(weights)
    }

    /// The weight of each outcome of `slots`, the first of which is the most significant.
    pub(super) fn outcome_weights(&self, state: &mut State<E>, slots: &[u32]) -> Result<Vec<f64>, Error> {
        self.weights(
            state,
            &Marginals { given: 0, conditions: &[0], measured: &state.layout.positions_in_order(slots) },
        )
    }

    /// The squared norm of a state whose total weight is `weight`, unless the state is broken.
    fn check_norm(&self, state: &mut State<E>, weight: f64) -> Result<f64, Error> {
        state.norm.check(weight / state.gain.powi(2), state.layout.stored.count_ones(), self.env().precision)
    }

    /// Checks the state's norm, and makes it count as 1. That takes a pass only if nothing has been read yet.
    pub fn normalise(&self, state: &mut State<E>) -> Result<(), Error> {
        let squared_norm = match state.norm.checked {
            Some(squared_norm) => squared_norm,
            None => self.outcome_weights(state, &[])?[0] / state.gain.powi(2),
        };
        state.gain *= squared_norm.sqrt();
        state.norm = Norm { checked: Some(1.0), ..Norm::ONE };
        Ok(())
    }

    /// The amplitudes of some basis states, each given as the mask of its slots that are 1.
    pub fn amplitudes(&self, state: &mut State<E>, basis_states: &[u64]) -> Result<Vec<Complex64>, Error> {
        self.normalise(state)?;
        let indices = basis_states.iter().map(|&slots| state.layout.positions(slots)).enumerate();
        let stored = indices.filter(|(_, index)| index & !state.layout.stored == 0);
        let (numbers, offsets): (Vec<_>, Vec<_>) =
            stored.filter_map(|(number, index)| Some((number, self.env().offset(index)?))).unzip();
        let mut parts = vec![0.0; 2 * basis_states.len()];
        for (number, amplitude) in numbers.into_iter().zip(self.engine.amplitudes(&state.memory, &offsets)?) {
            parts[2 * number..][..2].copy_from_slice(&[amplitude.re / state.gain, amplitude.im / state.gain]);
        }
        Ok(self.sum_over_team(parts)?.chunks(2).map(|parts| Complex64::new(parts[0], parts[1])).collect())
    }

    /// The expectation of each term, and the squared norm of the state, by which they have been divided.
    pub fn expect(&self, state: &mut State<E>, terms: &[Term]) -> Result<(Vec<f64>, f64), Error> {
        // The coefficients come in last, since their products with sums that are not yet normalised could overflow.
        let with_identity: Vec<_> =
            terms.iter().chain([&Term::default()]).map(|&term| Term { coefficient: 1.0, ..term }).collect();
        let mut results = vec![0.0; with_identity.len()];
        for traversal in self.env().traversals(&state.layout, &with_identity) {
            let members = traversal.groups().flat_map(|group| &group.members);
            let sums = self.engine.traverse(&mut state.memory, &traversal, None)?;
            members.zip(sums).for_each(|(member, sum)| results[member.number] = member.factor * sum);
        }
        let mut results = self.sum_over_team(results)?;
        let total = results.pop().unwrap_or(1.0);
        let expectations = results.into_iter().zip(terms).map(|(sum, term)| sum / total * term.coefficient);
        Ok((expectations.collect(), self.check_norm(state, total)?))
    }

    /// A new state in the same layout: the sum of the terms times `state`.
    fn apply_hamiltonian(&self, state: &mut State<E>, terms: &[Term]) -> Result<E::Memory, Error> {
        let mut product = self.engine.allocate(state.layout.width, true)?;
        for traversal in self.env().traversals(&state.layout, terms) {
            self.engine.traverse(&mut state.memory, &traversal, Some(&mut product))?;
        }
        Ok(product)
    }

    /// The derivatives of the expectation of the terms' sum, by the adjoint method: that sum times the state is taken
    /// back through the plan beside the state, and the plan's probes read the derivatives on the way.
    ///
    /// `state` must be what `stages` made of |0…0> or of a loaded state, and is used up.
    pub fn gradient(
        &self,
        state: &mut State<E>,
        stages: Vec<Stage>,
        terms: &[Term],
        parameters: usize,
    ) -> Result<Vec<f64>, Error> {
        self.normalise(state)?;
        // In units of the largest coefficient, the adjoint state stays within the range of f32.
        let unit = terms.iter().fold(f64::MIN_POSITIVE, |largest, term| largest.max(term.coefficient.abs()));
        let terms: Vec<_> = terms.iter().map(|&term| Term { coefficient: term.coefficient / unit, ..term }).collect();
        let (mut adjoint, mut gradient) = (self.apply_hamiltonian(state, &terms)?, vec![0.0; parameters]);
        for stage in reverse(stages, state.gain) {
            let both = [&mut state.memory, &mut adjoint];
            match &stage {
                Stage::Pass(pass) => self.engine.adjoint_pass(both, pass, &mut gradient)?,
                Stage::Exchange(exchange) => {
                    both.into_iter().try_for_each(|memory| self.engine.exchange(memory, exchange, None))?
                }
            }
        }
        self.sum_over_team(gradient.into_iter().map(|derivative| derivative * unit).collect())
    }
}
