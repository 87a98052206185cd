//! Monte Carlo transport: a beam of particles scatters through a slab and deposits energy in its layers.
//!
//! It prints the same bits on any number of ranks: `allhands run -n 4 target/debug/examples/tally`. Each history has
//! its own random stream, and the tally adds without rounding.

use allhands::Result;
use allhands::exact::Tally;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const HISTORIES: usize = 100_000;
const LAYERS: usize = 10;
/// In mean free paths.
const THICKNESS: f64 = 5.0;
/// A particle enters with energy 1, and stops where it has less than this.
const CUTOFF: f64 = 1e-3;
/// The bins after those of the layers.
const REFLECTED: usize = LAYERS;
const TRANSMITTED: usize = LAYERS + 1;

/// Follows one particle, and returns the energy that it leaves in each bin.
fn follow(history: usize) -> [f64; LAYERS + 2] {
    let mut random = StdRng::seed_from_u64(history as u64);
    let mut scores = [0.0; LAYERS + 2];
    let (mut depth, mut cosine, mut energy) = (0.0, 1.0, 1.0);
    while energy > 0.0 {
        depth -= cosine * (1.0 - random.random::<f64>()).ln();
        let kept = energy * random.random_range(0.5..1.0);
        let (bin, kept) = match depth {
            ..0.0 => (REFLECTED, 0.0),
            THICKNESS.. => (TRANSMITTED, 0.0),
            _ => ((depth / THICKNESS * LAYERS as f64) as usize, if kept < CUTOFF { 0.0 } else { kept }),
        };
        scores[bin] += energy - kept;
        (energy, cosine) = (kept, random.random_range(-1.0..1.0));
    }
    scores
}

fn main() -> Result<()> {
    let comm = allhands::init()?;
    let (mut sums, mut squares) = (Tally::new(LAYERS + 2), Tally::new(LAYERS + 2));
    for history in (comm.rank()..HISTORIES).step_by(comm.size()) {
        for (bin, score) in follow(history).into_iter().enumerate() {
            sums.add(bin, score);
            squares.add(bin, score * score);
        }
    }
    let (sums, squares) = (sums.all_reduce::<f64>(&comm)?, squares.all_reduce::<f64>(&comm)?);
    if comm.rank() == 0 {
        let count = HISTORIES as f64;
        for (bin, (sum, square)) in sums.into_iter().zip(squares).enumerate() {
            let mean = sum / count;
            let error = ((square / count - mean * mean) / (count - 1.0)).sqrt();
            match bin {
                REFLECTED => println!("reflected: {mean:?} ± {error:?}"),
                TRANSMITTED => println!("transmitted: {mean:?} ± {error:?}"),
                _ => println!("layer {bin}: {mean:?} ± {error:?}"),
            }
        }
    }
    Ok(())
}
