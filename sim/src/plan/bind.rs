//! Fills a schedule with the numbers of its operations.

use super::schedule::{Draft, Task};
use super::{Action, Mixing, Pass, Stage, Sweep, Table};
use crate::bits::{Condition, bit, mask_of};
use crate::lower::{Op, Phase};

/// Stored amplitudes are rescaled before they outgrow the true ones by this much, far inside the range of f32.
pub(crate) const MAX_GAIN: f64 = 65536.0;

/// `gain` is how many times the stored amplitudes exceed the true ones, before the stage and then after it.
pub(super) fn bind(stage: &Stage<Draft>, ops: &[Op], gain: &mut f64, lanes: u64) -> Stage {
    match stage {
        Stage::Exchange(exchange) => Stage::Exchange(exchange.clone()),
        &Stage::Pass(Pass { tile, stored, ref sweeps, ref destinations, backward }) => {
            let sweeps = sweeps
                .iter()
                .map(|draft| Sweep { span: draft.span, action: action(draft, ops, gain, lanes) })
                .collect();
            Stage::Pass(Pass { tile, stored, sweeps, destinations: destinations.clone(), backward })
        }
    }
}

fn action(draft: &Draft, ops: &[Op], gain: &mut f64, lanes: u64) -> Action {
    let placed = |&index: &u32| ops[index as usize].clone().map(|slots| draft.positions.of(slots));
    let phase = |&index: &u32| match ops[index as usize] {
        Op::Phase(Phase { when, factor }) => Phase { when: when.map(|slots| draft.positions.of(slots)), factor },
        _ => unreachable!("the schedule is for operations of this shape"),
    };
    match &draft.task {
        Task::Mix(tables, mixed) => {
            let mut tables: Vec<_> = tables
                .iter()
                .map(|(keys, phases)| Table { keys: *keys, phases: phases.iter().map(phase).collect() })
                .collect();
            let mut mixing = Mixing::Rotations(Default::default());
            let mut positions = 0;
            for op in mixed.iter().map(placed) {
                match (op, &mut mixing) {
                    (Op::Rotate { slot, tan }, Mixing::Rotations(rotations)) => {
                        *gain *= (1.0 + tan * tan).sqrt();
                        positions |= bit(slot);
                        rotations.push((slot, tan));
                    }
                    (Op::Dense { slots, matrix }, _) => {
                        (positions, mixing) = (mask_of(slots), Mixing::Dense(slots, matrix))
                    }
                    _ => unreachable!("the schedule is for operations of this shape"),
                }
            }
            if tables.is_empty() && *gain > MAX_GAIN {
                tables.push(Table { keys: positions & !lanes, phases: Vec::new() });
            }
            let scale = if tables.is_empty() { 1.0 } else { std::mem::replace(gain, 1.0).recip() };
            Action::Mix { when: Condition::default(), scale, tables, mixing }
        }
        Task::Sparse(index) => {
            let Phase { when, factor } = phase(index);
            let table = Table { keys: when.mask & lanes, phases: vec![Phase { when: when.within(lanes), factor }] };
            Action::Mix {
                when: when.within(!lanes),
                scale: 1.0,
                tables: vec![table],
                mixing: Mixing::Rotations(Default::default()),
            }
        }
        Task::Permute(indices) => Action::Permute(indices.iter().map(placed).collect()),
        Task::Transpose(pairs) => Action::Transpose(pairs.clone()),
        Task::Parity(index) | Task::Probe(index) => match placed(index) {
            Op::Parity(parity, factor) => Action::Parity(parity, factor),
            Op::Probe(overlaps) => Action::Probe(overlaps),
            _ => unreachable!("the schedule is for operations of this shape"),
        },
    }
}
