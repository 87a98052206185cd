//! Exact probabilities: of every outcome of a few qubits, and of the most likely outcomes of many.

use super::sample::{TABLE_BITS, placed};
use super::{Engine, Executor, Question, State};
use crate::bits::mask_of;
use crate::{Error, Precision};

/// The most qubits whose every outcome can be listed.
pub(crate) const MAX_MARGINAL: usize = TABLE_BITS as usize;
/// After its first step, which takes as many as it can, a search descends this many qubits at a time.
const STEP: usize = 10;

/// A prefix of outcomes: its bits, the same bits at their positions, and its weight.
type Prefix = (u64, u64, f64);

struct Search<'a, E: Engine> {
    executor: &'a Executor<E>,
    state: &'a mut State<E>,
    positions: Vec<u32>,
    wanted: usize,
    best: Vec<Prefix>,
    /// Nothing lighter than this can be among the best.
    floor: f64,
    total: f64,
}

impl<E: Engine> Executor<E> {
    /// The probability of each outcome of `slots`, the first of which is the most significant.
    pub fn probabilities(&self, state: &mut State<E>, slots: &[u32]) -> Result<Vec<f64>, Error> {
        let weights = self.weigh_all(state, slots)?;
        let total: f64 = weights.iter().sum();
        Ok(weights.into_iter().map(|weight| weight / total).collect())
    }

    /// Up to `wanted` outcomes of `slots` with their probabilities, descending. A prefix that weighs less than the
    /// outcomes already found is not looked into.
    pub fn most_likely(&self, state: &mut State<E>, slots: &[u32], wanted: usize) -> Result<Vec<(u64, f64)>, Error> {
        if wanted == 0 {
            return Ok(Vec::new());
        }
        let positions = slots.iter().map(|&slot| state.layout.position(slot)).collect();
        let mut search = Search { executor: self, state, positions, wanted, best: Vec::new(), floor: 0.0, total: 0.0 };
        search.descend(0, &[(0, 0, 1.0)])?;
        search.prune();
        let Search { best, total, .. } = search;
        // What is left of an impossible outcome is the square of the rounding in its amplitude.
        let rounding = if self.env().precision == Precision::F32 { 1e-12 } else { 1e-26 };
        let least = best.first().map_or(0.0, |first| first.2 * rounding);
        Ok(best
            .into_iter()
            .filter(|found| found.2 > least)
            .map(|(outcome, _, weight)| (outcome, weight / total))
            .collect())
    }
}

impl<E: Engine> Search<'_, E> {
    fn descend(&mut self, done: usize, prefixes: &[Prefix]) -> Result<(), Error> {
        let asked = self.positions[done..]
            .iter()
            .take(if done == 0 { MAX_MARGINAL - 4 } else { STEP })
            .copied()
            .collect::<Vec<_>>();
        let (given, last) =
            (mask_of(self.positions[..done].iter().copied()), done + asked.len() == self.positions.len());
        for batch in prefixes.chunks(1 << (MAX_MARGINAL - asked.len())) {
            let batch: Vec<_> = batch.iter().filter(|prefix| prefix.2 > self.floor).collect();
            if batch.is_empty() {
                continue;
            }
            let cases: Vec<_> = batch.iter().map(|prefix| prefix.1).collect();
            let weights = self.executor.weigh(self.state, &Question { given, cases: &cases, asked: &asked })?;
            self.total += if done == 0 { weights.iter().sum() } else { 0.0 };
            let mut children = Vec::new();
            for (&&(outcome, index, _), weights) in batch.iter().zip(weights.chunks(1 << asked.len())) {
                for (answer, &weight) in weights.iter().enumerate() {
                    if weight > self.floor {
                        let child = (outcome << asked.len() | answer as u64, index | placed(&asked, answer), weight);
                        if last { self.offer(child) } else { children.push(child) }
                    }
                }
            }
            if !last {
                self.descend(done + asked.len(), &children)?;
            }
        }
        Ok(())
    }

    fn offer(&mut self, outcome: Prefix) {
        self.best.push(outcome);
        if self.best.len() / 2 >= self.wanted {
            self.prune();
        }
    }

    fn prune(&mut self) {
        self.best.sort_by(|a, b| b.2.total_cmp(&a.2));
        self.best.truncate(self.wanted);
        self.floor = self.best.get(self.wanted - 1).map_or(0.0, |last| last.2);
    }
}
