//! Expectation values of Pauli strings.

use super::pauli::{Group, Term, Visitor};
use super::{Machine, State};
use crate::Error;
use crate::kernels::{Kernels, Operands, Tally};

struct Expecting<'a>(&'a Kernels);

impl Visitor for Expecting<'_> {
    /// One sum per lane for each bin.
    type Work = Vec<f64>;

    const SYMMETRIC: bool = true;

    fn prepare(&self, group: &Group) -> Vec<f64> {
        vec![0.0; group.entries(self.0)]
    }

    unsafe fn visit(&self, sums: &mut Vec<f64>, tally: &Tally, _: u64, operands: Operands) {
        // SAFETY: the caller's promise is passed on, and `sums` has all the group's bins.
        unsafe { self.0.tally(tally, operands, sums) }
    }
}

impl Machine<'_> {
    /// The expectation of each term, and the squared length of the state, by which they have been divided.
    pub fn expect(&self, state: &mut State, terms: &[Term]) -> Result<(Vec<f64>, f64), Error> {
        let mut results = vec![0.0; terms.len() + 1];
        let with_identity = terms.iter().copied().chain([Term::default()]);
        self.traverse(state, with_identity, &Expecting(&self.kernels), |group, sums, factor| {
            for (term, sign) in group.signs(&self.kernels) {
                results[term] += factor * sums.iter().enumerate().map(|(entry, sum)| sum * sign(entry)).sum::<f64>();
            }
        })?;
        let mut results = self.add_up(results)?;
        let norm = results.pop().unwrap_or(1.0);
        Ok((results.into_iter().map(|sum| sum / norm).collect(), norm / state.gain.powi(2)))
    }
}
