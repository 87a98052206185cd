//! Inverts a plan, for the adjoint method of taking gradients. Qubits then leave the state where they joined it.

use super::stage::{Action, Exchange, Matrices, Pass, Stage, Sweep, Table};
use crate::lower::Op;
use crate::matrix::adjoint;

/// The stages that undo `stages` as far back as the first probe. `gain` is the state's after `stages`.
pub(crate) fn reverse(stages: Vec<Stage>, mut gain: f64) -> impl Iterator<Item = Stage> {
    let first = stages.iter().position(Stage::has_probe).unwrap_or(stages.len());
    stages.into_iter().skip(first).rev().map(move |stage| match stage {
        Stage::Pass(pass) => {
            let mut sweeps = Vec::with_capacity(pass.sweeps.len());
            for Sweep { occupied, action } in pass.sweeps.into_iter().rev() {
                sweeps.extend(invert(action, &mut gain).into_iter().flatten().map(|action| Sweep { occupied, action }));
            }
            Stage::Pass(Pass { sweeps, backward: true, ..pass })
        }
        Stage::Exchange(exchange) => {
            Stage::Exchange(Exchange { stored: exchange.swapped(exchange.stored), ..exchange })
        }
    })
}

/// The actions that undo `action`, in order. Inverse rotations add to the gain too, and the next table cancels it.
fn invert(mut action: Action, gain: &mut f64) -> [Option<Action>; 2] {
    let mut dense = None;
    match &mut action {
        Action::Multiply { when, scale, tables, matrices } => {
            match matrices {
                Matrices::Rotations(rotations) => {
                    *gain *= rotations.iter().map(|(_, tan)| (1.0 + tan * tan).sqrt()).product::<f64>();
                    rotations.iter_mut().for_each(|(_, tan)| *tan = -*tan);
                }
                // The dense kernel has no registers left to apply tables after the gate, so it gets a sweep of its own.
                Matrices::Dense(_, matrix) => {
                    **matrix = adjoint(matrix);
                    let matrices = std::mem::replace(matrices, Matrices::Rotations(Default::default()));
                    dense = Some(Action::Multiply { when: *when, scale: 1.0, tables: Vec::new(), matrices });
                    if tables.is_empty() {
                        return [dense, None];
                    }
                }
            }
            for Table { phases, parities, .. } in &mut *tables {
                phases.iter_mut().for_each(|phase| phase.factor = phase.factor.conj());
                parities.iter_mut().for_each(|(_, factor)| *factor = factor.conj());
            }
            if !tables.is_empty() && when.mask == 0 {
                *scale = std::mem::replace(gain, 1.0).recip();
            }
        }
        Action::Parity(_, factor) => *factor = factor.conj(),
        Action::Permute(ops) => {
            ops.reverse();
            for op in ops {
                if let Op::Phase(phase) = op {
                    phase.factor = phase.factor.conj();
                }
            }
        }
        // A probe multiplies two states, each of which carries the gain.
        Action::Probe(overlaps) => {
            let weights = overlaps.iter_mut().flat_map(|overlap| &mut overlap.weights);
            weights.for_each(|(_, weight)| *weight /= *gain * *gain);
        }
        Action::Transpose(_) => {}
    }
    [dense, Some(action)]
}
