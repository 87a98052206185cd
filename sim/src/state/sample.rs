//! Sampling, without gathering the state.
//!
//! Each shot is a uniform *draw* against the cumulative distribution in a fixed order of the qubits, so the outcome
//! does not depend on where amplitudes are stored. Each *round* settles a few more qubits for all draws, and sums only
//! the parts of the state that some draw has landed in.

use std::ops::Range;

use super::engine::{Engine, Marginals};
use super::executor::{Executor, State};
use crate::Error;
use crate::bits::mask_of;

/// At most 2^this weights are summed over the ranks at once.
pub(super) const TABLE_BITS: u32 = 20;
/// Later rounds ask for about 2^this weights in all, unless that leaves under [`MIN_STEP`] qubits a round.
const ROUND_BITS: u32 = 16;
const MIN_STEP: u32 = 6;

/// An outcome that was drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample {
    /// One bit per sampled qubit, the first the most significant.
    pub outcome: u64,
    pub shots: u64,
    /// The squared norm of the part of the state with this outcome.
    pub weight: f64,
}

/// An outcome of the first few qubits.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    pub outcome: u64,
    /// The same bits at their positions, unless the outcome is complete.
    pub index: u64,
    pub weight: f64,
}

impl Prefix {
    pub const EMPTY: Self = Self { outcome: 0, index: 0, weight: 1.0 };

    /// This prefix followed by an `outcome` of `query`.
    pub fn extended(self, query: &Marginals, outcome: usize, weight: f64, is_complete: bool) -> Self {
        let index = if is_complete { 0 } else { self.index | query.index(outcome) };
        Self { outcome: self.outcome << query.measured.len() | outcome as u64, index, weight }
    }
}

/// The draws that land in one prefix.
struct Node {
    prefix: Prefix,
    draws: Range<usize>,
    /// The weight of all earlier outcomes.
    before: f64,
}

impl<E: Engine> Executor<E> {
    /// The outcomes, ascending, of measuring `slots`, for at least one draw. `draws` are sorted and in [0, 1).
    pub fn sample(&self, state: &mut State<E>, slots: &[u32], draws: &[f64]) -> Result<Vec<Sample>, Error> {
        let (positions, lane_bits) = (state.layout.positions_in_order(slots), self.env().geometry.lane_bits);
        let mut samples =
            descend(&positions, lane_bits, state.layout.stored, draws, |query| self.weights(state, query))?;
        samples.iter_mut().for_each(|sample| sample.weight /= state.gain * state.gain);
        Ok(samples)
    }

    /// As [`Self::sample`], for draws in any order. It looks each up in a table of all outcomes, so those must be few.
    pub fn sample_unsorted(
        &self,
        state: &mut State<E>,
        slots: &[u32],
        draws: impl Iterator<Item = f64>,
    ) -> Result<Vec<Sample>, Error> {
        let weights = self.outcome_weights(state, slots)?;
        let mut cumulative = weights.clone();
        (1..weights.len()).for_each(|outcome| cumulative[outcome] += cumulative[outcome - 1]);
        let total = cumulative[weights.len() - 1];
        cumulative[last_possible(&weights)..].fill(f64::INFINITY);
        let search = |mut outcome: usize, draw: f64| {
            while draw * total >= cumulative[outcome] {
                outcome += 1;
            }
            outcome
        };
        // Most of the equal parts of [0, 1) lie within one outcome, so a search from the start of its part is short.
        let parts = 8 * weights.len();
        let mut starts = vec![search(0, 0.0); parts];
        (1..parts).for_each(|part| starts[part] = search(starts[part - 1], part as f64 / parts as f64));
        let mut counts = vec![0; weights.len()];
        draws.for_each(|draw| counts[search(starts[(draw * parts as f64) as u32 as usize], draw)] += 1);
        let seen = (0..).zip(counts).zip(weights).filter(|((_, shots), _)| *shots > 0);
        let squared_gain = state.gain.powi(2);
        Ok(seen.map(|((outcome, shots), weight)| Sample { outcome, shots, weight: weight / squared_gain }).collect())
    }
}

/// The outcome of a draw that rounding has left past the end.
fn last_possible(weights: &[f64]) -> usize {
    weights.iter().rposition(|&weight| weight > 0.0).unwrap_or(0)
}

/// Takes sorted `draws` down the tree of outcomes of `positions`, a round at a time, with the marginals from `weights`.
pub(crate) fn descend(
    positions: &[u32],
    lane_bits: u32,
    stored: u64,
    draws: &[f64],
    mut weights: impl FnMut(&Marginals) -> Result<Vec<f64>, Error>,
) -> Result<Vec<Sample>, Error> {
    let mut nodes = vec![Node { prefix: Prefix::EMPTY, draws: 0..draws.len(), before: 0.0 }];
    let (mut given, mut remaining, mut total) = (0, positions, None);
    while !remaining.is_empty() {
        let step = match given {
            0 => first_step(positions, lane_bits, stored, draws.len()),
            _ => ROUND_BITS.saturating_sub(nodes.len().ilog2()).max(MIN_STEP) as usize,
        };
        let (measured, later) = remaining.split_at(remaining.len().min(step));
        let mut children = Vec::with_capacity(draws.len().min(nodes.len() << measured.len()));
        for batch in nodes.chunks(1 << (TABLE_BITS as usize - measured.len())) {
            let conditions: Vec<_> = batch.iter().map(|node| node.prefix.index).collect();
            let query = Marginals { given, conditions: &conditions, measured };
            let weights = weights(&query)?;
            let total: f64 = *total.get_or_insert_with(|| weights.iter().sum());
            for (node, weights) in batch.iter().zip(weights.chunks(1 << measured.len())) {
                let last = last_possible(weights);
                let (mut before, mut next) = (node.before, node.draws.start);
                for (outcome, &weight) in weights[..=last].iter().enumerate() {
                    let (first, limit) = (next, if outcome == last { f64::INFINITY } else { before + weight });
                    while next < node.draws.end && draws[next] * total < limit {
                        next += 1;
                    }
                    if next > first {
                        let prefix = node.prefix.extended(&query, outcome, weight, later.is_empty());
                        children.push(Node { prefix, draws: first..next, before });
                        if next == node.draws.end {
                            break;
                        }
                    }
                    before += weight;
                }
            }
        }
        (nodes, given, remaining) = (children, given | mask_of(measured.iter().copied()), later);
    }
    let sample = |Node { prefix, draws, .. }| Sample {
        outcome: prefix.outcome,
        shots: draws.len() as u64,
        weight: prefix.weight,
    };
    Ok(nodes.into_iter().map(sample).collect())
}

/// How many positions the first round measures. Each one above the lanes doubles its table and halves the vectors that
/// the next round reads for each shot, and this balances the two.
fn first_step(positions: &[u32], lane_bits: u32, stored: u64, shots: usize) -> usize {
    // In a small state the tables cost more than the reading, and a second round as much as 2^7 entries.
    let even_tables = ((positions.len() as u32 + shots.ilog2()) / 2).max(if positions.len() > 7 { 0 } else { 7 });
    let wanted = ((stored.count_ones() - lane_bits + shots.ilog2()) / 2).max(even_tables.min(8));
    let mut above_lanes = (0..positions.len()).filter(|&number| positions[number] >= lane_bits);
    above_lanes.nth(wanted as usize).unwrap_or(positions.len()).min(TABLE_BITS as usize)
}
