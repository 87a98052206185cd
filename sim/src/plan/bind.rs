//! Fills a schedule with the numbers of its operations.

use super::schedule::{Draft, OpList, Task};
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
    let table = |(keys, phases): &(u64, OpList)| {
        let mut table = Table { keys: *keys, phases: Vec::with_capacity(phases.len()), parities: Vec::new() };
        for op in phases.iter().map(placed) {
            match op {
                Op::Phase(phase) => table.phases.push(phase),
                Op::Parity(parity, factor) => table.parities.push((parity, factor)),
                _ => unreachable!("the schedule is for operations of this shape"),
            }
        }
        table
    };
    match &draft.task {
        Task::Mix(tables, mixed) => {
            let mut tables: Vec<_> = tables.iter().map(table).collect();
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
                tables.push(Table { keys: positions & !lanes, ..Table::default() });
            }
            let scale = if tables.is_empty() { 1.0 } else { std::mem::replace(gain, 1.0).recip() };
            Action::Mix { when: Condition::default(), scale, tables, mixing }
        }
        Task::Permute(indices) => Action::Permute(indices.iter().map(placed).collect()),
        Task::Transpose(pairs) => Action::Transpose(pairs.clone()),
        Task::Sparse(index) | Task::Probe(index) => match placed(index) {
            Op::Phase(Phase { when, factor }) => {
                let phases = vec![Phase { when: when.within(lanes), factor }];
                Action::Mix {
                    when: when.within(!lanes),
                    scale: 1.0,
                    tables: vec![Table { keys: when.mask & lanes, phases, parities: Vec::new() }],
                    mixing: Mixing::Rotations(Default::default()),
                }
            }
            Op::Parity(parity, factor) => Action::Parity(parity, factor),
            Op::Probe(overlaps) => Action::Probe(overlaps),
            _ => unreachable!("the schedule is for operations of this shape"),
        },
    }
}
