//! Compiles a sequence of flips and phases into lists of moves, so that all of it costs one load and store per vector.
//!
//! Together they are a permutation, which is followed cycle by cycle. Controls outside the tile select one of the
//! lists.

use num_complex::Complex64;

use super::program::{Kernel, Moves, offsets};
use crate::bits::extract;
use crate::lower::Op;
use crate::plan::permutation;

/// `inside` holds the positions of `ops` that are in the tile, and `strides` their strides in the scratch. `keep` adds
/// factors to the program's constants, and returns their offset.
pub(super) fn moves(
    ops: &[Op],
    inside: u64,
    strides: &[usize; 64],
    mut keep: impl FnMut(&[Complex64]) -> usize,
) -> Kernel {
    let selectors = ops.iter().fold(0, |mask, op| mask | op.reads()) & !inside;
    let inside_bits = inside.count_ones();
    let renumber = |mask| extract(mask, inside) | extract(mask, selectors) << inside_bits;
    let (sources, factors) = permutation(ops, inside_bits + selectors.count_ones(), renumber);
    let mut targets = vec![0; sources.len()];
    sources.iter().enumerate().for_each(|(place, &source)| targets[source as usize] = place);

    let offset_of = offsets(strides, inside);
    let mut visited = vec![false; targets.len()];
    let lists = (0..targets.len()).step_by(offset_of.len()).map(|first| {
        let (mut offsets, mut carried) = (Vec::with_capacity(2 * offset_of.len()), Vec::new());
        for start in first..first + offset_of.len() {
            let unchanged = targets[start] == start && factors.get(start).is_none_or(|f| *f == Complex64::ONE);
            if visited[start] || unchanged {
                continue;
            }
            // A cycle visits its start twice: to pick it up, and last to fill it.
            offsets.push(offset_of[start - first] as u32);
            carried.extend(factors.first());
            let mut at = start;
            while !std::mem::replace(&mut visited[at], true) {
                carried.extend(factors.get(at));
                at = targets[at];
                offsets.push(offset_of[at - first] as u32);
            }
        }
        Moves { offsets, factors: (!factors.is_empty()).then(|| keep(&carried)) }
    });
    Kernel::Permute { selectors, lists: lists.collect() }
}
