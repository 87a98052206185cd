//! Runs a program on one tile: gathers its runs into scratch memory, makes the sweeps there, and scatters the runs
//! back.

use fearless_simd::prelude::*;

use super::prefetch::{Prefetch, request};
use super::program::{Copies, Program};
use super::sweep::sweep;
use super::vector::{Real, Vector};
use super::{Blocks, Line};
use crate::bits::subsets;

/// One tile for a thread to run a pass on.
#[derive(Clone, Copy)]
pub(crate) struct TileJob<'a> {
    pub program: &'a Program,
    /// The state, and in a backward pass its adjoint state.
    pub states: &'a [&'a Blocks],
    /// The index of the tile's first amplitude.
    pub index: u64,
    /// The tile that this thread will update next, to be fetched meanwhile.
    pub next: Option<u64>,
}

/// # Safety
/// The program must be compiled for `T` and `S` and have made `sums`, there must be a scratch of its size for each
/// state, and the caller must have sole use of the tile's amplitudes.
#[inline(always)]
pub(super) unsafe fn run_tile<T: Real, S: Simd>(simd: S, tile: TileJob, scratches: &[*mut u8], sums: &mut [f64]) {
    let TileJob { program, states, index, next } = tile;
    let bytes = Vector::<T, S>::BYTES;
    // SAFETY: by the caller's promise; the copies and sweeps stay within the tile and its scratch.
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
                    program.zeroed.iter().for_each(|zeroed| scratch.add(offset + zeroed).write_bytes(0, bytes));
                },
            );
        }

        let mut prefetch = Prefetch::new(program, states, next, bytes);
        for group in &program.groups {
            for subtile in subsets(group.subtiles) {
                for compiled in &group.sweeps {
                    prefetch.advance();
                    sweep::<T, S>(simd, program, compiled, index | subtile, scratches, sums);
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
fn each_vector(copies: &Copies, blocks: &Blocks, tile_start: u64, vector_bytes: usize, copy: impl Fn(*mut u8, usize)) {
    const LEAD_BYTES: usize = 8 << 10;
    let lead = LEAD_BYTES / (copies.vectors.len() * vector_bytes);
    for (number, &(run, offset)) in copies.runs.iter().enumerate() {
        let [start, later] = [run, copies.runs.get(number + lead).map_or(run, |later| later.0)]
            .map(|run| blocks.address(tile_start | run));
        for (within, vector) in (0..).step_by(vector_bytes).zip(&copies.vectors) {
            (0..vector_bytes).step_by(Line::BYTES).for_each(|line| request(later.wrapping_add(within + line)));
            copy(start.wrapping_add(within), offset + vector);
        }
    }
}
