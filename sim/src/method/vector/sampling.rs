//! The uniform draws with which a state is sampled, one for each shot.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::Rng;

use crate::bits::low;

/// Shots are drawn this many at a time, which bounds their memory.
pub(super) const MAX_DRAWS: u64 = 1 << 22;

/// The peak memory of sampling `qubits` qubits: two arrays of draws, and for each distinct outcome its nodes in the
/// search, its sample and two copies of its count key.
pub(super) fn sampling_bytes(shots: u64, qubits: u32) -> u64 {
    let outcomes = shots.min(1 << qubits.min(48));
    16 * shots.min(MAX_DRAWS) + 96 * outcomes.min(MAX_DRAWS) + outcomes * (48 + 2 * u64::from(qubits))
}

/// A random word as a uniform number in [0, 1).
pub(crate) fn uniform(word: u64) -> f64 {
    (word >> 11) as i64 as f64 / (1_u64 << 53) as f64
}

/// Uniform numbers in [0, 1), ascending. A radix sort on their leading bits leaves them nearly in order, so an
/// insertion sort finishes in linear time.
pub(super) fn sorted_draws(generator: &mut ChaCha8Rng, count: usize) -> Vec<f64> {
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
    draws.into_iter().map(uniform).collect()
}
