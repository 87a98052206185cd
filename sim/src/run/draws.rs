//! Random numbers that depend on the seed and on the outcomes so far, and never on the rank.

use std::collections::BTreeMap;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use rand_xoshiro::SplitMix64;

use crate::Error;
use crate::bits::low;
use crate::state::{Engine, Executor, Sample, State};

/// Shots are drawn in batches of this many, which bounds their memory.
const BATCH: u64 = 1 << 22;
/// A table of the outcomes of this many slots stays in cache. Where the shots outnumber it, that beats sorting them.
const TABULATED_SLOTS: usize = 13;

/// The peak memory of sampling `qubits` qubits: two arrays of draws, and for each distinct outcome its nodes in the
/// descent, its sample and two copies of its key.
pub(super) fn sampling_bytes(shots: u64, qubits: u32) -> u64 {
    let outcomes = shots.min(1 << qubits.min(48));
    16 * shots.min(BATCH) + 96 * outcomes.min(BATCH) + outcomes * (48 + 2 * u64::from(qubits))
}

/// The ChaCha stream of one branch. Its `n`th number is the draw of the branch's `n`th shot.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stream {
    seed: u64,
    number: u64,
}

impl Stream {
    pub fn new(seed: u64) -> Self {
        Self { seed, number: 0 }
    }

    fn generator(self) -> ChaCha8Rng {
        let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
        generator.set_stream(self.number);
        generator
    }

    /// The stream after `outcome`. Streams are independent if their numbers differ at all, so any good hash will do.
    pub fn child(self, outcome: u64) -> Self {
        let scramble = |word| SplitMix64::seed_from_u64(word).next_u64();
        Self { number: scramble(scramble(self.number) ^ outcome), ..self }
    }

    /// Measures `slots` in each of `shots`. The outcomes are distinct and ascending.
    pub fn sample<E: Engine>(
        self,
        executor: &Executor<E>,
        state: &mut State<E>,
        slots: &[u32],
        shots: u64,
    ) -> Result<Vec<Sample>, Error> {
        if slots.is_empty() {
            return Ok(Vec::from_iter((shots > 0).then_some(Sample { outcome: 0, shots, weight: 1.0 })));
        }
        let (mut generator, mut samples) = (self.generator(), Vec::new());
        if slots.len() <= TABULATED_SLOTS && shots >> slots.len() >= 4 {
            return executor.sample_unsorted(state, slots, (0..shots).map(|_| fraction(generator.next_u64())));
        }
        for first in (0..shots).step_by(BATCH as usize) {
            let draws = sorted_draws(&mut generator, BATCH.min(shots - first) as usize);
            samples.extend(executor.sample(state, slots, &draws)?);
            samples.sort_by_key(|sample| sample.outcome);
            samples.dedup_by(|later, kept| {
                kept.shots += if later.outcome == kept.outcome { later.shots } else { 0 };
                later.outcome == kept.outcome
            });
        }
        Ok(samples)
    }
}

/// The draws of one segment's noise. They come from the second quarter of its stream.
pub(super) struct Dice {
    stream: Stream,
    generator: Option<ChaCha8Rng>,
}

impl Dice {
    pub fn new(stream: Stream) -> Self {
        Self { stream, generator: None }
    }

    pub fn uniform(&mut self) -> f64 {
        let start = || {
            let mut generator = self.stream.generator();
            generator.set_word_pos(1 << 66);
            generator
        };
        fraction(self.generator.get_or_insert_with(start).next_u64())
    }

    /// How many trials fail before one succeeds.
    pub fn failures(&mut self, chance: f64) -> u64 {
        if chance > 0.0 { failures(self.uniform(), chance) } else { u64::MAX }
    }

    /// Gives each shot the outcome 0 or, with the probability `chance`, what `unusual` makes of a uniform draw.
    /// Returns nothing if all get 0. The time goes with the number of unusual shots.
    pub fn outcomes(&mut self, shots: u64, chance: f64, unusual: impl Fn(f64) -> u64) -> Option<Vec<Sample>> {
        // Most calls end at this bound, which takes no logarithm.
        let draw = Some(self.uniform()).filter(|&draw| draw < chance * shots as f64)?;
        let mut next = Some(failures(draw, chance)).filter(|&first| first < shots)?;
        let mut samples = tallied(std::iter::from_fn(|| {
            let outcome = (next < shots).then(|| unusual(self.uniform()))?;
            next = self.failures(chance).saturating_add(next + 1);
            Some(outcome)
        }));
        let usual = shots - samples.iter().map(|sample| sample.shots).sum::<u64>();
        samples.splice(..0, (usual > 0).then_some(Sample { outcome: 0, shots: usual, weight: 1.0 }));
        Some(samples)
    }
}

/// The geometric distribution at a uniform `draw`.
fn failures(draw: f64, chance: f64) -> u64 {
    ((-draw).ln_1p() / (-chance.min(1.0)).ln_1p()) as u64
}

/// The distinct outcomes, ascending, with how often each occurs.
pub(super) fn tallied(outcomes: impl Iterator<Item = u64>) -> Vec<Sample> {
    let mut counts = BTreeMap::new();
    outcomes.for_each(|outcome| *counts.entry(outcome).or_default() += 1);
    counts.into_iter().map(|(outcome, shots)| Sample { outcome, shots, weight: 1.0 }).collect()
}

/// A random word as a uniform number in [0, 1).
fn fraction(word: u64) -> f64 {
    (word >> 11) as i64 as f64 / (1_u64 << 53) as f64
}

/// Uniform numbers in [0, 1), ascending. Being uniform, they are nearly in order after a radix sort on leading bits.
fn sorted_draws(generator: &mut ChaCha8Rng, count: usize) -> Vec<f64> {
    const MAX_DIGIT_BITS: u32 = 12;
    let (mut draws, mut moved) = (vec![0_u64; count], vec![0_u64; count]);
    generator.fill_bytes(bytemuck::cast_slice_mut(&mut draws));
    let bits = count.ilog2() + 2;
    let digits = bits.div_ceil(MAX_DIGIT_BITS);
    let digit_bits = bits.div_ceil(digits);
    for place in (1..=digits).rev() {
        let digit = |draw: u64| (draw >> (64 - place * digit_bits) & low(digit_bits)) as usize;
        let mut ends = vec![0_u32; 1 << digit_bits];
        draws.iter().for_each(|&draw| ends[digit(draw)] += 1);
        ends.iter_mut().fold(0, |start, end| start + std::mem::replace(end, start));
        for &draw in &draws {
            moved[ends[digit(draw)] as usize] = draw;
            ends[digit(draw)] += 1;
        }
        std::mem::swap(&mut draws, &mut moved);
    }
    for mut index in 1..count {
        while index > 0 && draws[index - 1] > draws[index] {
            draws.swap(index - 1, index);
            index -= 1;
        }
    }
    draws.into_iter().map(fraction).collect()
}
