//! Random numbers that depend on the seed and on the outcomes so far, and never on the rank.

use std::collections::BTreeMap;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use rand_xoshiro::SplitMix64;

use crate::method::{Sample, uniform};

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

    pub fn generator(self) -> ChaCha8Rng {
        let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
        generator.set_stream(self.number);
        generator
    }

    /// The stream after `outcome`. Streams are independent if their numbers differ at all, so any good hash will do.
    pub fn child(self, outcome: u64) -> Self {
        let scramble = |word| SplitMix64::seed_from_u64(word).next_u64();
        Self { number: scramble(scramble(self.number) ^ outcome), ..self }
    }
}

/// The random numbers of one segment's noise. They come from far along the branch's stream, where no shot's draw is.
pub(super) struct NoiseRng {
    stream: Stream,
    /// Made at the first draw, since most runs have no noise.
    generator: Option<ChaCha8Rng>,
}

impl NoiseRng {
    pub fn new(stream: Stream) -> Self {
        Self { stream, generator: None }
    }

    pub fn uniform(&mut self) -> f64 {
        let start = || {
            let mut generator = self.stream.generator();
            generator.set_word_pos(1 << 66);
            generator
        };
        uniform(self.generator.get_or_insert_with(start).next_u64())
    }

    /// How many shots pass before the next has an error of this probability.
    pub fn shots_until_error(&mut self, probability: f64) -> u64 {
        if probability > 0.0 { geometric(self.uniform(), probability) } else { u64::MAX }
    }

    /// Gives each shot the outcome 0 or, with this `probability`, the `error` that a uniform draw selects. Returns
    /// nothing if all get 0. The time is proportional to the number of errors, and not of shots.
    pub fn errors(&mut self, shots: u64, probability: f64, error: impl Fn(f64) -> u64) -> Option<Vec<Sample>> {
        // The chance of any error is at most `probability × shots`, so most calls end here, without a logarithm.
        let draw = Some(self.uniform()).filter(|&draw| draw < probability * shots as f64)?;
        let mut next = Some(geometric(draw, probability)).filter(|&first| first < shots)?;
        let mut samples = histogram(std::iter::from_fn(|| {
            let outcome = (next < shots).then(|| error(self.uniform()))?;
            next = self.shots_until_error(probability).saturating_add(next + 1);
            Some(outcome)
        }));
        let unharmed = shots - samples.iter().map(|sample| sample.shots).sum::<u64>();
        samples.splice(..0, (unharmed > 0).then_some(Sample { outcome: 0, shots: unharmed, weight: 1.0 }));
        Some(samples)
    }
}

/// Turns a uniform `draw` into one from the geometric distribution.
fn geometric(draw: f64, probability: f64) -> u64 {
    ((-draw).ln_1p() / (-probability.min(1.0)).ln_1p()) as u64
}

/// The distinct outcomes, ascending, with how often each occurs.
pub(super) fn histogram(outcomes: impl Iterator<Item = u64>) -> Vec<Sample> {
    let mut counts = BTreeMap::new();
    outcomes.for_each(|outcome| *counts.entry(outcome).or_default() += 1);
    counts.into_iter().map(|(outcome, shots)| Sample { outcome, shots, weight: 1.0 }).collect()
}
