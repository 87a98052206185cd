//! Amplitudes, expectation values and gradients.

use num_complex::Complex64;

use super::{Engine, Executor, State, Term};
use crate::Error;
use crate::plan::{Stage, reverse};

impl<E: Engine> Executor<E> {
    /// The amplitudes of some basis states, each given as the mask of its slots that are 1.
    pub fn amplitudes(&self, state: &mut State<E>, basis_states: &[u64]) -> Result<Vec<Complex64>, Error> {
        self.normalise(state)?;
        let indices = basis_states.iter().map(|&slots| state.layout.positions(slots)).enumerate();
        let stored = indices.filter(|(_, index)| index & !state.layout.stored == 0);
        let (numbers, offsets): (Vec<_>, Vec<_>) =
            stored.filter_map(|(number, index)| Some((number, self.env().offset(index)?))).unzip();
        let mut parts = vec![0.0; 2 * basis_states.len()];
        for (number, amplitude) in numbers.into_iter().zip(self.engine.pick(&state.memory, &offsets)?) {
            parts[2 * number..][..2].copy_from_slice(&[amplitude.re / state.gain, amplitude.im / state.gain]);
        }
        Ok(self.add_up(parts)?.chunks(2).map(|parts| Complex64::new(parts[0], parts[1])).collect())
    }

    /// The expectation of each term, and the squared length of the state, by which they have been divided.
    pub fn expect(&self, state: &mut State<E>, terms: &[Term]) -> Result<(Vec<f64>, f64), Error> {
        let with_identity = [terms, &[Term::default()]].concat();
        let mut results = self.add_up(self.engine.expect(&mut state.memory, &state.layout, &with_identity)?)?;
        let total = results.pop().unwrap_or(1.0);
        Ok((results.into_iter().map(|sum| sum / total).collect(), self.check_norm(state, total)?))
    }

    /// The derivatives of `Σ coefficient · <term>`, by the adjoint method: a second state, that sum times the first, is
    /// taken back through the plan beside it, and the plan's probes read the derivatives on the way.
    ///
    /// `state` must be what `stages` made of |0…0> or of a loaded state, and is used up.
    pub fn gradient(
        &self,
        state: &mut State<E>,
        stages: Vec<Stage>,
        terms: &[Term],
        coefficients: &[f64],
        parameters: usize,
    ) -> Result<Vec<f64>, Error> {
        self.normalise(state)?;
        // In units of the largest coefficient, the second state stays within the range of f32.
        let unit = coefficients.iter().fold(f64::MIN_POSITIVE, |largest, coefficient| largest.max(coefficient.abs()));
        let coefficients: Vec<_> = coefficients.iter().map(|coefficient| coefficient / unit).collect();
        let mut image = self.engine.image(&mut state.memory, &state.layout, terms, &coefficients)?;
        let mut gradient = vec![0.0; parameters];
        for stage in reverse(stages, state.gain) {
            let both = [&mut state.memory, &mut image];
            match &stage {
                Stage::Pass(pass) => self.engine.undo(both, pass, &mut gradient)?,
                Stage::Exchange(exchange) => {
                    both.into_iter().try_for_each(|memory| self.engine.exchange(memory, exchange))?
                }
            }
        }
        self.add_up(gradient.into_iter().map(|derivative| derivative * unit).collect())
    }
}
