//! Runs a program on one tile: gather, sweep, scatter.

use fearless_simd::prelude::*;
use smallvec::SmallVec;

use super::Blocks;
use super::program::{Copies, Program};
use super::sweep::sweep;
use super::vector::{Real, Vector};
use crate::bits::subsets;

/// One tile to update.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a> {
    pub program: &'a Program,
    /// The state, and in a backward pass the Hamiltonian's image of it.
    pub states: &'a [&'a Blocks],
    pub index: u64,
    /// The tile that this thread will update next, to be fetched meanwhile.
    pub next: Option<u64>,
}

/// # Safety
/// The program must be compiled for `T` and `S` and have made `sums`, there must be a scratch of its size for each
/// state, and the caller must have sole use of the tile's amplitudes.
#[inline(always)]
pub(super) unsafe fn update<T: Real, S: Simd>(simd: S, tile: Tile, scratches: &[*mut u8], sums: &mut [f64]) {
    let Tile { program, states, index, next } = tile;
    let bytes = Vector::<T, S>::BYTES;
    // SAFETY: by the caller's promise; the copies and routines stay within the tile and its scratch.
    unsafe {
        for (blocks, scratch) in states.iter().zip(scratches) {
            for &(run, offset) in &program.gather.runs {
                let (from, to) = (blocks.address(index | run), scratch.add(offset));
                for (number, &vector) in program.gather.vectors.iter().enumerate() {
                    from.add(number * bytes).copy_to_nonoverlapping(to.add(vector), bytes);
                }
                for &cleared in &program.cleared {
                    for &vector in &program.gather.vectors {
                        to.add(cleared + vector).write_bytes(0, bytes);
                    }
                }
            }
        }

        let calls = program.groups.iter().map(|group| group.routines.len() << group.pieces.count_ones()).sum();
        let prefetch =
            |next| states.iter().map(move |blocks| Prefetch::new(&program.gather, blocks, next, bytes, calls));
        let mut prefetches: SmallVec<[_; 2]> = next.into_iter().flat_map(prefetch).collect();
        for group in &program.groups {
            for piece in subsets(group.pieces) {
                for routine in &group.routines {
                    prefetches.iter_mut().for_each(Prefetch::advance);
                    sweep::<T, S>(simd, program, routine, index | piece, scratches, sums);
                }
            }
        }

        for (blocks, scratch) in states.iter().zip(scratches) {
            for &(run, offset) in &program.scatter.runs {
                let (from, to) = (scratch.add(offset), blocks.address(index | run));
                for (number, &vector) in program.scatter.vectors.iter().enumerate() {
                    from.add(vector).copy_to_nonoverlapping(to.add(number * bytes), bytes);
                }
            }
        }
    }
}

/// Requests a tile from memory a few cache lines at a time, so that it arrives while the one before is computed.
struct Prefetch<'a> {
    runs: &'a [(u64, usize)],
    blocks: &'a Blocks,
    tile: u64,
    run_lines: usize,
    /// The next line of the first run.
    line: usize,
    lines_per_call: usize,
}

impl<'a> Prefetch<'a> {
    /// More requests than this at once would stall the computation that they should overlap.
    const MAX_LINES: usize = 48;

    fn new(copies: &'a Copies, blocks: &'a Blocks, tile: u64, vector_bytes: usize, calls: usize) -> Self {
        let run_lines = (copies.vectors.len() * vector_bytes).div_ceil(super::Line::BYTES);
        let lines_per_call = (copies.runs.len() * run_lines).div_ceil(calls.max(1)).min(Self::MAX_LINES);
        Self { runs: &copies.runs, blocks, tile, run_lines, line: 0, lines_per_call }
    }

    #[inline(always)]
    fn advance(&mut self) {
        let mut left = self.lines_per_call;
        while let Some(&(run, _)) = self.runs.first()
            && left > 0
        {
            let (start, end) = (self.blocks.address(self.tile | run), self.run_lines.min(self.line + left));
            (self.line..end).for_each(|line| prefetch(start.wrapping_add(line * super::Line::BYTES)));
            left -= end - self.line;
            self.line = end;
            if end == self.run_lines {
                (self.runs, self.line) = (&self.runs[1..], 0);
            }
        }
    }
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}
