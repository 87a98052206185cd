//! Turns a plan round, for the adjoint method. Qubits then leave the state where they joined it.

use super::{Action, Exchange, Mixing, Pass, Stage, Sweep, Table};
use crate::lower::Op;
use crate::matrix::adjoint;

/// The stages that undo `stages` as far back as the first probe, given the gain after them. Probes are scaled to cancel the
/// gain at their place.
pub(crate) fn reverse(stages: Vec<Stage>, mut gain: f64) -> impl Iterator<Item = Stage> {
    let first = stages.iter().position(Stage::probes).unwrap_or(stages.len());
    stages.into_iter().skip(first).rev().map(move |stage| match stage {
        Stage::Pass(pass) => {
            let mut sweeps = Vec::with_capacity(pass.sweeps.len());
            for Sweep { span, action } in pass.sweeps.into_iter().rev() {
                sweeps.extend(undo(action, &mut gain).into_iter().flatten().map(|action| Sweep { span, action }));
            }
            Stage::Pass(Pass { sweeps, backward: true, ..pass })
        }
        Stage::Exchange(exchange) => {
            Stage::Exchange(Exchange { stored: exchange.swapped(exchange.stored), ..exchange })
        }
    })
}

fn undo(mut action: Action, gain: &mut f64) -> [Option<Action>; 2] {
    let mut dense = None;
    match &mut action {
        Action::Mix { when, scale, tables, mixing } => {
            match std::mem::replace(mixing, Mixing::Rotations(Default::default())) {
                Mixing::Rotations(rotations) => {
                    *gain *= rotations.iter().map(|(_, tan)| (1.0 + tan * tan).sqrt()).product::<f64>();
                    *mixing =
                        Mixing::Rotations(rotations.into_iter().map(|(position, tan)| (position, -tan)).collect());
                }
                // The dense kernel has no registers left for tables after it.
                Mixing::Dense(positions, matrix) => {
                    let mixing = Mixing::Dense(positions, Box::new(adjoint(&matrix)));
                    dense = Some(Action::Mix { when: *when, scale: 1.0, tables: Vec::new(), mixing });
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
        Action::Probe(overlaps) => {
            overlaps
                .iter_mut()
                .flat_map(|overlap| &mut overlap.weights)
                .for_each(|(_, weight)| *weight /= *gain * *gain);
        }
        Action::Transpose(_) => {}
    }
    [dense, Some(action)]
}
