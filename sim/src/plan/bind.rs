//! Turns a schedule into a plan: fills in the operations' numbers, replaces slots by positions, and tracks the gain.

use super::schedule::{OpList, ScheduledAction, ScheduledSweep};
use super::stage::{Action, Matrices, Pass, Stage, Sweep, Table};
use crate::bits::{Condition, bit, mask_of};
use crate::lower::{Op, Phase};

/// Amplitudes are rescaled once the gain exceeds this, which keeps them well inside the range of `f32`.
pub(crate) const MAX_GAIN: f64 = 65536.0;

/// `gain` is updated from its value before the stage to that after it. `lanes` is the mask of the lane positions.
pub(super) fn bind(stage: &Stage<ScheduledSweep>, ops: &[Op], gain: &mut f64, lanes: u64) -> Stage {
    match stage {
        Stage::Exchange(exchange) => Stage::Exchange(exchange.clone()),
        &Stage::Pass(Pass { tile, stored, ref sweeps, ref destinations, backward }) => {
            let sweeps = sweeps.iter().map(|sweep| bind_sweep(sweep, ops, gain, lanes)).collect();
            Stage::Pass(Pass { tile, stored, sweeps, destinations: destinations.clone(), backward })
        }
    }
}

fn bind_sweep(sweep: &ScheduledSweep, ops: &[Op], gain: &mut f64, lanes: u64) -> Sweep {
    let placed = |&index: &u32| ops[index as usize].clone().map(|slots| sweep.positions.of(slots));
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
    let action = match &sweep.action {
        ScheduledAction::Multiply(tables, mixed) => {
            let mut tables: Vec<_> = tables.iter().map(table).collect();
            let mut matrices = Matrices::Rotations(Default::default());
            let mut positions = 0;
            for op in mixed.iter().map(placed) {
                match (op, &mut matrices) {
                    (Op::Rotate { slot: position, tan }, Matrices::Rotations(rotations)) => {
                        *gain *= (1.0 + tan * tan).sqrt();
                        positions |= bit(position);
                        rotations.push((position, tan));
                    }
                    (Op::Dense { slots: pair, matrix }, _) => {
                        (positions, matrices) = (mask_of(pair), Matrices::Dense(pair, matrix))
                    }
                    _ => unreachable!("the schedule is for operations of this shape"),
                }
            }
            // Any table cancels the gain at no cost. One is added for that alone only if the gain is too large.
            if tables.is_empty() && *gain > MAX_GAIN {
                tables.push(Table { keys: positions & !lanes, ..Table::default() });
            }
            let scale = if tables.is_empty() { 1.0 } else { std::mem::replace(gain, 1.0).recip() };
            Action::Multiply { when: Condition::default(), scale, tables, matrices }
        }
        ScheduledAction::Permute(indices) => Action::Permute(indices.iter().map(placed).collect()),
        ScheduledAction::Transpose(pairs) => Action::Transpose(pairs.clone()),
        ScheduledAction::WidePhase(index) | ScheduledAction::Probe(index) => match placed(index) {
            // The condition above the lanes selects the vectors to visit, and a table of one vector selects the lanes.
            Op::Phase(Phase { when, factor }) => {
                let phases = vec![Phase { when: when.within(lanes), factor }];
                Action::Multiply {
                    when: when.within(!lanes),
                    scale: 1.0,
                    tables: vec![Table { keys: when.mask & lanes, phases, parities: Vec::new() }],
                    matrices: Matrices::Rotations(Default::default()),
                }
            }
            Op::Parity(parity, factor) => Action::Parity(parity, factor),
            Op::Probe(overlaps) => Action::Probe(overlaps),
            _ => unreachable!("the schedule is for operations of this shape"),
        },
    };
    Sweep { occupied: sweep.occupied, action }
}
