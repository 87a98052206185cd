//! Which of a tile's positions select a register, and which a thread.
//!
//! Two things constrain the choice. The lanes of a warp must cover the lowest positions in memory when a tile is
//! loaded or stored, and they must fall on different banks of the shared memory when it is spilled or filled.

use smallvec::SmallVec;

use super::abi::{REGISTER_BITS, Spread, WARP_BITS};
use super::tasks::Task;
use crate::Precision;
use crate::bits::{bit, mask_of, ones};
use crate::state::Basis;

/// A backward pass treats the state and its image as one tile, in which this position tells them apart.
pub(super) const IMAGE: u32 = 63;
/// The width of the shared memory's banks together, and of a line of the caches.
const LINE_BYTES: usize = 128;

/// For each of a tile's positions, the position in memory that holds it, unless it is absent there.
pub(super) type Placing = [Option<u32>; 64];

#[derive(Clone, Default)]
pub(super) struct RegisterLayout {
    pub registers: SmallVec<u32, REGISTER_BITS>,
    pub threads: SmallVec<u32, 16>,
}

impl RegisterLayout {
    pub fn holds(&self, positions: u64) -> bool {
        positions & !mask_of(self.registers.iter().copied()) == 0
    }

    pub fn spread(&self, placing: &Placing) -> Spread {
        let mask = |&position: &u32| if position == IMAGE { Some(0) } else { placing[position as usize].map(bit) };
        Spread::new(self.registers.iter().map(mask), self.threads.iter().map(mask))
    }
}

/// The bits of `mask` at `positions`, in that order.
pub(super) fn digits(positions: &[u32], mask: u64) -> u32 {
    positions.iter().rev().fold(0, |digits, position| digits << 1 | (mask >> position & 1) as u32)
}

/// A tile in shared memory.
pub(super) struct Swizzle {
    /// Its positions, with [`IMAGE`] if it has that.
    pub tile: u64,
    /// The positions that one line spans.
    line_bits: u32,
    /// What each position XORs into an offset.
    offsets: [u32; 64],
}

impl Swizzle {
    /// Each position above a line also moves an amplitude to other banks, and each in another way as far as possible.
    /// Whichever four positions the registers take, the rest can then still reach all banks.
    pub fn new(tile: u64, precision: Precision) -> Self {
        let bytes = precision.amplitude_bytes() as u32;
        let line_bits = (LINE_BYTES as u32 / bytes).ilog2();
        let units = (0..line_bits).map(|digit| 1 << digit);
        let shifts = units.chain((1..1_u32 << line_bits).filter(|shift| !shift.is_power_of_two()));
        let mut offsets = [0; 64];
        for ((digit, position), shift) in (0..).zip(ones(tile)).zip(shifts.cycle()) {
            offsets[position as usize] = (1 << digit | shift) * bytes;
        }
        Self { tile, line_bits, offsets }
    }

    pub fn offset(&self, positions: u64) -> u32 {
        ones(positions & self.tile).fold(0, |offset, position| offset ^ self.offsets[position as usize])
    }

    /// The positions that `placing` puts within one line.
    pub fn in_line(&self, placing: &Placing) -> u64 {
        mask_of(ones(self.tile).filter(|&position| placing[position as usize].is_some_and(|at| at < self.line_bits)))
    }

    /// Whether a warp reads or writes whole lines.
    pub fn coalesces(&self, seating: &RegisterLayout, placing: &Placing) -> bool {
        self.in_line(placing) & !mask_of(seating.threads.iter().copied().take(WARP_BITS)) == 0
    }

    /// The seating under which the most of `tasks` can run with no position of `avoided` among the registers. Its lanes
    /// suit the first of `placings`, and its spare registers both.
    pub fn seat(&self, tasks: &[Task], avoided: u64, placings: [&Placing; 2]) -> RegisterLayout {
        let mut seating = RegisterLayout::default();
        // A permutation seats the tile anew in any case.
        for needs in tasks.iter().take_while(|task| !matches!(task, Task::Permute(_))).map(Task::needs) {
            let more = needs & !mask_of(seating.registers.iter().copied());
            if needs & avoided != 0 || seating.registers.len() + more.count_ones() as usize > REGISTER_BITS {
                break;
            }
            seating.registers.extend(ones(more));
        }
        let height = |placing: &Placing, position: u32| placing[position as usize].unwrap_or(IMAGE);
        let mut rest: SmallVec<u32, 16> =
            ones(self.tile & !bit(IMAGE) & !mask_of(seating.registers.iter().copied())).collect();
        rest.sort_by_key(|&position| height(placings[0], position).min(height(placings[1], position)));
        seating.registers.extend(rest.drain(rest.len() + seating.registers.len() - REGISTER_BITS..));

        rest.sort_by_key(|&position| height(placings[0], position));
        let mut banks = Basis::default();
        let reaches_more_banks = |position: &mut u32| {
            let (known, bank) = (banks.0.len(), self.offset(bit(*position)) % LINE_BYTES as u32);
            banks.admit(bank.into(), usize::MAX) && banks.0.len() > known
        };
        let mut later = rest.to_vec();
        seating.threads.extend(later.extract_if(.., reaches_more_banks));
        seating.threads.extend(later.into_iter().chain(ones(self.tile & bit(IMAGE))));
        seating
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::bits::{low, subsets};

    #[test]
    fn every_choice_of_registers_leaves_the_lanes_of_a_full_tile_on_different_banks() {
        for (precision, bits) in [(Precision::F32, 13), (Precision::F64, 12)] {
            let (swizzle, placing) = (Swizzle::new(low(bits), precision), std::array::from_fn(|at| Some(at as u32)));
            for registers in subsets(low(bits)).filter(|registers| registers.count_ones() == 4) {
                let tasks: Vec<_> = ones(registers).map(|position| Task::Rotate(position, 1.0)).collect();
                let seating = swizzle.seat(&tasks, 0, [&placing; 2]);
                let together = mask_of(seating.threads[..swizzle.line_bits as usize].iter().copied());
                let banks: BTreeSet<_> = subsets(together).map(|lane| swizzle.offset(lane) % 128).collect();
                assert!(seating.holds(registers) && banks.len() == 128 / precision.amplitude_bytes(), "{registers:b}");
                assert_eq!(swizzle.coalesces(&seating, &placing), registers & low(swizzle.line_bits) == 0);
            }
        }
    }
}
