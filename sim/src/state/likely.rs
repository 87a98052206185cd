//! Exact probabilities: of every outcome of a few qubits, and of the most likely outcomes of many.
//!
//! The most likely are found by branch and bound. A *prefix*, an outcome of the first few qubits, is extended only if
//! its weight exceeds that of the lightest outcome that is kept so far.

use super::engine::{Engine, Marginals};
use super::executor::{Executor, State};
use super::sample::{Prefix, TABLE_BITS};
use crate::bits::mask_of;
use crate::{Error, Precision};

/// The most qubits whose every outcome can be listed.
pub(crate) const MAX_MARGINAL: usize = TABLE_BITS as usize;
/// After its first step, which takes as many as it can, a search extends prefixes by this many qubits at a time.
const STEP: usize = 10;

struct Search<'a, E: Engine> {
    executor: &'a Executor<E>,
    state: &'a mut State<E>,
    wanted: usize,
    best: Vec<Prefix>,
    /// Nothing lighter than this can be among the best.
    floor: f64,
    /// The weight of the whole state.
    total: f64,
}

impl<E: Engine> Executor<E> {
    /// The probability of each outcome of `slots`, the first of which is the most significant.
    pub fn probabilities(&self, state: &mut State<E>, slots: &[u32]) -> Result<Vec<f64>, Error> {
        let weights = self.outcome_weights(state, slots)?;
        let total: f64 = weights.iter().sum();
        Ok(weights.into_iter().map(|weight| weight / total).collect())
    }

    /// Up to `wanted` outcomes of `slots` with their probabilities, descending.
    pub fn most_likely(&self, state: &mut State<E>, slots: &[u32], wanted: usize) -> Result<Vec<(u64, f64)>, Error> {
        if wanted == 0 {
            return Ok(Vec::new());
        }
        let positions = state.layout.positions_in_order(slots);
        let mut search = Search { executor: self, state, wanted, best: Vec::new(), floor: 0.0, total: 0.0 };
        search.extend(&[Prefix::EMPTY], 0, &positions)?;
        search.prune();
        // What is left of an impossible outcome is the square of the rounding in its amplitude.
        let rounding = if self.env().precision == Precision::F32 { 1e-12 } else { 1e-26 };
        let least = search.best.first().map_or(0.0, |first| first.weight * rounding);
        let possible = search.best.iter().filter(|found| found.weight > least);
        Ok(possible.map(|found| (found.outcome, found.weight / search.total)).collect())
    }
}

impl<E: Engine> Search<'_, E> {
    /// Extends `prefixes`, which fix the positions `given`, to outcomes of the `remaining` positions too.
    fn extend(&mut self, prefixes: &[Prefix], given: u64, remaining: &[u32]) -> Result<(), Error> {
        let (measured, later) =
            remaining.split_at(remaining.len().min(if given == 0 { MAX_MARGINAL - 4 } else { STEP }));
        for batch in prefixes.chunks(1 << (MAX_MARGINAL - measured.len())) {
            let batch: Vec<_> = batch.iter().filter(|prefix| prefix.weight > self.floor).collect();
            if batch.is_empty() {
                continue;
            }
            let conditions: Vec<_> = batch.iter().map(|prefix| prefix.index).collect();
            let query = Marginals { given, conditions: &conditions, measured };
            let weights = self.executor.weights(self.state, &query)?;
            self.total += if given == 0 { weights.iter().sum() } else { 0.0 };
            let mut children = Vec::new();
            for (prefix, weights) in batch.iter().zip(weights.chunks(1 << measured.len())) {
                for (outcome, &weight) in weights.iter().enumerate() {
                    if weight > self.floor {
                        let child = prefix.extended(&query, outcome, weight, later.is_empty());
                        if later.is_empty() { self.keep(child) } else { children.push(child) }
                    }
                }
            }
            self.extend(&children, given | mask_of(measured.iter().copied()), later)?;
        }
        Ok(())
    }

    fn keep(&mut self, outcome: Prefix) {
        self.best.push(outcome);
        if self.best.len() / 2 >= self.wanted {
            self.prune();
        }
    }

    fn prune(&mut self) {
        self.best.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        self.best.truncate(self.wanted);
        self.floor = self.best.get(self.wanted - 1).map_or(0.0, |last| last.weight);
    }
}
