//! Removes phases from a list of operations: those that cancel, and those that no measurement would see.

use std::collections::BTreeMap;

use num_complex::Complex64;

use super::op::{MAX_FLIP_CONTROLS, Op, Phase};
use super::tolerance::Tolerance;
use crate::bits::{Condition, subsets};
use crate::matrix::{ONE, unit};

/// Each operation looks through the phases that wait to be merged, so their number is bounded.
const MAX_WAITING: usize = 256;

/// Rewrites phases as factors on sets of slots that are all 1. That form is unique, so those that cancel vanish, such
/// as those that a decomposed Toffoli gate leaves on its controls. Also returns the empty set's factor, a global phase.
pub(super) fn merge_phases(ops: Vec<Op>, tolerance: &mut Tolerance) -> (Vec<Op>, Complex64) {
    let (mut merged, mut waiting) = (Vec::with_capacity(ops.len()), BTreeMap::from([(0, ONE)]));
    let mut phase = |(set, factor): (u64, Complex64)| {
        let phase = Phase { when: Condition { mask: set, value: set }, factor: unit(factor) };
        (!tolerance.discards_phase(factor)).then_some(Op::Phase(phase))
    };
    for op in ops {
        match op {
            Op::Phase(phase @ Phase { when, factor })
                if phase.is_unitary() && when.mask.count_ones() as usize <= MAX_FLIP_CONTROLS + 1 =>
            {
                for zeros in subsets(when.mask & !when.value) {
                    *waiting.entry(when.value | zeros).or_insert(ONE) *=
                        if zeros.count_ones() % 2 == 0 { factor } else { factor.conj() };
                }
            }
            _ => {
                let due = if waiting.len() > MAX_WAITING { !0 } else { op.mixes() };
                merged.extend(waiting.extract_if(.., |set, _| set & due != 0).filter_map(&mut phase));
                merged.push(op);
            }
        }
    }
    let global = waiting.remove(&0).map_or(ONE, unit);
    merged.extend(waiting.into_iter().filter_map(phase));
    (merged, global)
}

/// Removes the pure phases that nothing mixes afterwards. No probability depends on them.
pub(crate) fn drop_final_phases(ops: &mut Vec<Op>) {
    let mut mixed_later = 0;
    ops.reverse();
    ops.retain(|op| {
        mixed_later |= op.mixes();
        let is_pure = matches!(op, Op::Phase(phase) if phase.is_unitary()) || matches!(op, Op::Parity(..));
        !is_pure || op.reads() & mixed_later != 0
    });
    ops.reverse();
}
