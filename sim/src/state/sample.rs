//! Sampling. Each shot is a uniform draw against the cumulative distribution in a fixed order of the qubits, so the
//! outcome does not depend on where amplitudes are stored. The draws descend that order a few qubits at a time, and
//! each round sums only the parts of the state that some draw has landed in.

use std::ops::Range;

use super::{Engine, Executor, State};
use crate::Error;
use crate::bits::{mask_of, ones};

/// The most weights that are summed over the ranks at once.
pub(super) const TABLE_BITS: u32 = 20;
/// Later rounds ask for about this many weights in all, unless that leaves under [`MIN_STEP`] qubits a round.
const ROUND_BITS: u32 = 16;
const MIN_STEP: u32 = 6;

pub(crate) struct Question<'a> {
    /// The positions whose values are given.
    pub given: u64,
    /// The values that they are given, one case each.
    pub cases: &'a [u64],
    /// The positions asked about, most significant first.
    pub asked: &'a [u32],
}

impl Question<'_> {
    /// The values at the positions asked about.
    pub fn answer(&self, index: u64) -> usize {
        self.asked.iter().fold(0, |answer, position| answer << 1 | (index >> position & 1) as usize)
    }
}

/// An outcome that was drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample {
    /// One bit per sampled qubit, the first the most significant.
    pub outcome: u64,
    pub shots: u64,
    /// The squared length of the part of the state with this outcome.
    pub weight: f64,
}

/// The draws that agree on the qubits so far.
struct Node {
    outcome: u64,
    /// The same values, at their positions.
    index: u64,
    draws: Range<usize>,
    /// The weight of all earlier outcomes.
    before: f64,
    weight: f64,
}

impl<E: Engine> Executor<E> {
    /// The outcomes, ascending, of measuring `slots`, for `draws` that are sorted and in [0, 1).
    pub fn sample(&self, state: &mut State<E>, slots: &[u32], draws: &[f64]) -> Result<Vec<Sample>, Error> {
        let (stored, gain) = (state.layout.stored, state.gain);
        let positions: Vec<_> = slots.iter().map(|&slot| state.layout.position(slot)).collect();
        let mut samples =
            descend(&positions, self.env().geometry.lane_bits, stored, draws, |question| self.weigh(state, question))?;
        samples.iter_mut().for_each(|sample| sample.weight /= gain * gain);
        Ok(samples)
    }

    /// As [`Self::sample`], for draws in any order. It looks each up in a table of all outcomes, so those must be few.
    pub fn sample_unsorted(
        &self,
        state: &mut State<E>,
        slots: &[u32],
        draws: impl Iterator<Item = f64>,
    ) -> Result<Vec<Sample>, Error> {
        let weights = self.weigh_all(state, slots)?;
        let mut total = 0.0;
        let mut limits: Vec<f64> = weights
            .iter()
            .map(|weight| {
                total += weight;
                total
            })
            .collect();
        limits[last_possible(&weights)..].fill(f64::INFINITY);
        let search = |mut outcome: usize, draw: f64| {
            while draw * total >= limits[outcome] {
                outcome += 1;
            }
            outcome
        };
        // Most of the equal parts of [0, 1) lie within one outcome, so a search from the start of its part is short.
        let parts = 8 * weights.len();
        let starts: Vec<usize> = (0..parts)
            .scan(0, |outcome, part| {
                *outcome = search(*outcome, part as f64 / parts as f64);
                Some(*outcome)
            })
            .collect();
        let mut counts = vec![0; weights.len()];
        draws.for_each(|draw| counts[search(starts[(draw * parts as f64) as u32 as usize], draw)] += 1);
        let seen = (0..).zip(counts).zip(weights).filter(|((_, shots), _)| *shots > 0);
        Ok(seen
            .map(|((outcome, shots), weight)| Sample { outcome, shots, weight: weight / state.gain.powi(2) })
            .collect())
    }

    /// The weight of each outcome of `slots`, the first of which is the most significant.
    pub(super) fn weigh_all(&self, state: &mut State<E>, slots: &[u32]) -> Result<Vec<f64>, Error> {
        let asked: Vec<_> = slots.iter().map(|&slot| state.layout.position(slot)).collect();
        self.weigh(state, &Question { given: 0, cases: &[0], asked: &asked })
    }

    pub(super) fn weigh(&self, state: &mut State<E>, question: &Question) -> Result<Vec<f64>, Error> {
        let weights = self.add_up(self.engine.weigh(&mut state.memory, state.layout.stored, question)?)?;
        if question.given == 0 {
            self.check_norm(state, weights.iter().sum())?;
        }
        Ok(weights)
    }
}

/// The outcome of a draw that rounding has left past the end.
fn last_possible(weights: &[f64]) -> usize {
    weights.iter().rposition(|&weight| weight > 0.0).unwrap_or(0)
}

/// The index in which the positions `asked`, most significant first, have the value `answer`.
pub(super) fn placed(asked: &[u32], answer: usize) -> u64 {
    mask_of(ones(answer as u64).map(|digit| asked[asked.len() - 1 - digit as usize]))
}

pub(crate) fn descend(
    positions: &[u32],
    lane_bits: u32,
    stored: u64,
    draws: &[f64],
    mut weigh: impl FnMut(&Question) -> Result<Vec<f64>, Error>,
) -> Result<Vec<Sample>, Error> {
    if draws.is_empty() {
        return Ok(Vec::new());
    }
    let mut nodes = vec![Node { outcome: 0, index: 0, draws: 0..draws.len(), before: 0.0, weight: 1.0 }];
    let (mut done, mut total) = (0, None);
    while done < positions.len() {
        let step = match done {
            0 => first_step(positions, lane_bits, stored, draws.len()),
            _ => ROUND_BITS.saturating_sub(nodes.len().ilog2()).max(MIN_STEP) as usize,
        };
        let (given, asked) =
            (mask_of(positions[..done].iter().copied()), &positions[done..positions.len().min(done + step)]);
        let more = done + asked.len() < positions.len();
        let mut children = Vec::with_capacity(draws.len().min(nodes.len() << asked.len()));
        for batch in nodes.chunks(1 << (TABLE_BITS as usize - asked.len())) {
            let cases: Vec<_> = batch.iter().map(|node| node.index).collect();
            let weights = weigh(&Question { given, cases: &cases, asked })?;
            let total: f64 = *total.get_or_insert_with(|| weights.iter().sum());
            for (node, weights) in batch.iter().zip(weights.chunks(1 << asked.len())) {
                let last = last_possible(weights);
                let (mut before, mut next) = (node.before, node.draws.start);
                for (answer, &weight) in weights[..=last].iter().enumerate() {
                    let (first, limit) = (next, if answer == last { f64::INFINITY } else { before + weight });
                    while next < node.draws.end && draws[next] * total < limit {
                        next += 1;
                    }
                    if next > first {
                        let (outcome, index) = (
                            node.outcome << asked.len() | answer as u64,
                            node.index | if more { placed(asked, answer) } else { 0 },
                        );
                        children.push(Node { outcome, index, draws: first..next, before, weight });
                        if next == node.draws.end {
                            break;
                        }
                    }
                    before += weight;
                }
            }
        }
        (nodes, done) = (children, done + asked.len());
    }
    Ok(nodes
        .into_iter()
        .map(|Node { outcome, draws, weight, .. }| Sample { outcome, shots: draws.len() as u64, weight })
        .collect())
}

/// How many positions the first round asks about. Each one above the lanes doubles its table and halves the vectors
/// that the next round reads for each shot, and this balances the two.
fn first_step(positions: &[u32], lane_bits: u32, stored: u64, shots: usize) -> usize {
    // In a small state the tables cost more than the reading, and a second round as much as 2^7 entries.
    let even_tables = ((positions.len() as u32 + shots.ilog2()) / 2).max(if positions.len() > 7 { 0 } else { 7 });
    let wanted = ((stored.count_ones() - lane_bits + shots.ilog2()) / 2).max(even_tables.min(8));
    let above_lanes = positions.iter().scan(0, |count, &position| {
        *count += u32::from(position >= lane_bits);
        Some(*count)
    });
    above_lanes.take_while(|&count| count <= wanted).take(TABLE_BITS as usize).count()
}
