//! The *register layout*: which of a tile's positions select one of a thread's registers, and which select the thread.
//!
//! A gate needs its positions among the registers. To change the layout, the tile is *spilled* to shared memory and the
//! registers are *filled* again. The threads of a warp should then fall on different banks, which the *swizzle* of the
//! shared memory makes possible. And when a tile is loaded or stored, they should cover whole cache lines.

use smallvec::SmallVec;

use super::abi::{REGISTER_BITS, TileMasks, WARP_BITS};
use super::tasks::Task;
use crate::Precision;
use crate::bits::{Basis, bit, mask_of, ones};

/// A backward pass treats a state and its adjoint state as one tile, in which this position is 1 in the adjoint.
pub(super) const ADJOINT: u32 = 63;
/// The width of the shared memory's banks together, and of a line of the caches.
const LINE_BYTES: usize = 128;

/// For each of a tile's positions, the position in memory that holds it, unless it is absent there.
pub(super) type MemoryPositions = [Option<u32>; 64];

/// The position of each register digit, and of each thread digit, from the lowest.
#[derive(Clone, Default)]
pub(super) struct RegisterLayout {
    pub registers: SmallVec<u32, REGISTER_BITS>,
    pub threads: SmallVec<u32, 16>,
}

impl RegisterLayout {
    pub fn holds(&self, positions: u64) -> bool {
        positions & !mask_of(self.registers.iter().copied()) == 0
    }

    pub fn masks(&self, in_memory: &MemoryPositions) -> TileMasks {
        let mask = |&position: &u32| if position == ADJOINT { Some(0) } else { in_memory[position as usize].map(bit) };
        TileMasks::new(self.registers.iter().map(mask), self.threads.iter().map(mask))
    }
}

/// The bits of `mask` at `positions`, in that order.
pub(super) fn digits(positions: &[u32], mask: u64) -> u32 {
    positions.iter().rev().fold(0, |digits, position| digits << 1 | (mask >> position & 1) as u32)
}

/// Where the amplitudes of a tile are in shared memory.
pub(super) struct Swizzle {
    /// The tile's positions, with [`ADJOINT`] in a backward pass.
    pub tile: u64,
    /// The positions that one line spans.
    line_bits: u32,
    /// What each position XORs into an offset.
    offsets: [u32; 64],
}

impl Swizzle {
    /// Each position above a line also XORs a pattern into the bank, a different one as long as there are any.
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

    /// The positions that `in_memory` puts within one line.
    pub fn in_line(&self, in_memory: &MemoryPositions) -> u64 {
        mask_of(ones(self.tile).filter(|&position| in_memory[position as usize].is_some_and(|at| at < self.line_bits)))
    }

    /// Whether a warp reads or writes whole lines.
    pub fn coalesces(&self, layout: &RegisterLayout, in_memory: &MemoryPositions) -> bool {
        self.in_line(in_memory) & !mask_of(layout.threads.iter().copied().take(WARP_BITS)) == 0
    }

    /// The layout under which the most of `tasks` can run with no position of `avoided` among the registers. Its lowest
    /// threads take the lowest positions of the first of `in_memories`, and its spare registers the highest of both.
    pub fn choose_layout(&self, tasks: &[Task], avoided: u64, in_memories: [&MemoryPositions; 2]) -> RegisterLayout {
        let mut layout = RegisterLayout::default();
        // A permutation goes through shared memory, and so changes the layout at no cost.
        for needs in tasks.iter().take_while(|task| !matches!(task, Task::Permute(_))).map(Task::needs) {
            let more = needs & !mask_of(layout.registers.iter().copied());
            if needs & avoided != 0 || layout.registers.len() + more.count_ones() as usize > REGISTER_BITS {
                break;
            }
            layout.registers.extend(ones(more));
        }
        let height = |in_memory: &MemoryPositions, position: u32| in_memory[position as usize].unwrap_or(ADJOINT);
        let mut rest: SmallVec<u32, 16> =
            ones(self.tile & !bit(ADJOINT) & !mask_of(layout.registers.iter().copied())).collect();
        rest.sort_by_key(|&position| height(in_memories[0], position).min(height(in_memories[1], position)));
        layout.registers.extend(rest.drain(rest.len() + layout.registers.len() - REGISTER_BITS..));

        rest.sort_by_key(|&position| height(in_memories[0], position));
        let mut banks = Basis::default();
        let reaches_more_banks = |position: &mut u32| {
            let (known, bank) = (banks.0.len(), self.offset(bit(*position)) % LINE_BYTES as u32);
            banks.admit(bank.into(), usize::MAX) && banks.0.len() > known
        };
        let mut later = rest.to_vec();
        layout.threads.extend(later.extract_if(.., reaches_more_banks));
        layout.threads.extend(later.into_iter().chain(ones(self.tile & bit(ADJOINT))));
        layout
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
            let (swizzle, in_memory) = (Swizzle::new(low(bits), precision), std::array::from_fn(|at| Some(at as u32)));
            for registers in subsets(low(bits)).filter(|registers| registers.count_ones() == 4) {
                let tasks: Vec<_> = ones(registers).map(|position| Task::Rotate(position, 1.0)).collect();
                let layout = swizzle.choose_layout(&tasks, 0, [&in_memory; 2]);
                let together = mask_of(layout.threads[..swizzle.line_bits as usize].iter().copied());
                let banks: BTreeSet<_> = subsets(together).map(|lane| swizzle.offset(lane) % 128).collect();
                assert!(layout.holds(registers) && banks.len() == 128 / precision.amplitude_bytes(), "{registers:b}");
                assert_eq!(swizzle.coalesces(&layout, &in_memory), registers & low(swizzle.line_bits) == 0);
            }
        }
    }
}
