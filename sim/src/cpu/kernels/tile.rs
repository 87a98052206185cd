//! Runs a program on one tile: gather, sweep, scatter.

use fearless_simd::prelude::*;

use super::prefetch::{Prefetch, request};
use super::program::{Copies, Program};
use super::sweep::sweep;
use super::vector::{Real, Vector};
use super::{Blocks, Line};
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
            each_vector(
                &program.gather,
                blocks,
                index,
                bytes,
                #[inline(always)]
                |vector, offset| {
                    vector.copy_to_nonoverlapping(scratch.add(offset), bytes);
                    program.cleared.iter().for_each(|cleared| scratch.add(offset + cleared).write_bytes(0, bytes));
                },
            );
        }

        let mut prefetch = Prefetch::new(program, states, next, bytes);
        for group in &program.groups {
            for piece in subsets(group.pieces) {
                for routine in &group.routines {
                    prefetch.advance();
                    sweep::<T, S>(simd, program, routine, index | piece, scratches, sums);
                }
            }
        }

        for (blocks, scratch) in states.iter().zip(scratches) {
            each_vector(
                &program.scatter,
                blocks,
                index,
                bytes,
                #[inline(always)]
                |vector, offset| {
                    vector.copy_from_nonoverlapping(scratch.add(offset), bytes);
                },
            );
        }
    }
}

/// Calls `copy` with the address of each vector of a tile and its offset in the scratch. The processor cannot foresee
/// the jumps between runs, so later runs are requested on the way.
#[inline(always)]
fn each_vector(copies: &Copies, blocks: &Blocks, tile: u64, vector_bytes: usize, copy: impl Fn(*mut u8, usize)) {
    const LEAD_BYTES: usize = 8 << 10;
    let lead = LEAD_BYTES / (copies.vectors.len() * vector_bytes);
    for (number, &(run, offset)) in copies.runs.iter().enumerate() {
        let [start, later] =
            [run, copies.runs.get(number + lead).map_or(run, |later| later.0)].map(|run| blocks.address(tile | run));
        for (within, vector) in (0..).step_by(vector_bytes).zip(&copies.vectors) {
            (0..vector_bytes).step_by(Line::BYTES).for_each(|line| request(later.wrapping_add(within + line)));
            copy(start.wrapping_add(within), offset + vector);
        }
    }
}
