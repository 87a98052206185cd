//! Data-parallel logistic regression: `allhands run -n 4 target/debug/examples/training`.
//!
//! Rank 0 holds the weights and broadcasts them, each rank computes the loss of its share of the samples, and the
//! losses are summed. Playing that backwards brings rank 0 the gradient of the whole batch, so the weights match
//! those of one rank to within rounding, even where the shares are uneven.

use allhands::adjoint::Tape;
use allhands::{Op, Result};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const SAMPLES: usize = 1001;
const EPOCHS: usize = 200;
const RATE: f64 = 4.0;
const TRUE_WEIGHTS: [f64; 4] = [3.0, -2.0, 0.5, 1.0];

struct Sample {
    features: [f64; 4],
    label: f64,
}

impl Sample {
    /// It depends on its number alone, not on the rank that makes it.
    fn new(number: usize) -> Self {
        let mut random = StdRng::seed_from_u64(number as u64);
        let mut sample = Self { features: std::array::from_fn(|_| random.random_range(-1.0..1.0)), label: 0.0 };
        sample.label = random.random_bool(sample.predict(&TRUE_WEIGHTS)).into();
        sample
    }

    fn predict(&self, weights: &[f64]) -> f64 {
        let score: f64 = self.features.iter().zip(weights).map(|(feature, weight)| feature * weight).sum();
        1.0 / (1.0 + (-score).exp())
    }

    fn loss(&self, weights: &[f64]) -> f64 {
        -(1.0 - (self.predict(weights) - self.label).abs()).ln()
    }
}

fn main() -> Result<()> {
    let comm = allhands::init()?;
    let samples: Vec<Sample> = (comm.rank()..SAMPLES).step_by(comm.size()).map(Sample::new).collect();
    let mut weights = vec![0.0; TRUE_WEIGHTS.len()];
    for epoch in 0..=EPOCHS {
        let mut tape = Tape::new(&comm);
        let master = tape.input(weights.clone());
        let copy = tape.broadcast(master, 0)?;
        let own_loss = tape.local(
            [copy],
            |[weights]| vec![samples.iter().map(|sample| sample.loss(weights)).sum::<f64>() / SAMPLES as f64],
            |[weights], d_loss, [d_weights]| {
                for sample in &samples {
                    let error = d_loss[0] * (sample.predict(weights) - sample.label) / SAMPLES as f64;
                    d_weights.iter_mut().zip(sample.features).for_each(|(d, feature)| *d += error * feature);
                }
            },
        );
        let loss = tape.all_reduce(own_loss, Op::Sum)?;
        let gradients = tape.backward_replicated(loss)?;
        weights.iter_mut().zip(&gradients[master]).for_each(|(weight, gradient)| *weight -= RATE * gradient);
        if comm.rank() == 0 && epoch % 50 == 0 {
            println!("loss after {epoch} epochs: {:.10}", tape[loss][0]);
        }
    }
    if comm.rank() == 0 {
        weights.iter().enumerate().for_each(|(index, weight)| println!("weight {index}: {weight:.10}"));
    }
    Ok(())
}
