//! Takes a pass's sweeps apart into *tasks*, each of which the kernel does with an instruction or a few.

use num_complex::Complex64;

use crate::bits::{Condition, Parity, bit, mask_of};
use crate::lower::{Op, Overlap};
use crate::matrix::Matrix4;
use crate::plan::{Action, Matrices, Pass, Table};

#[derive(Clone, Copy)]
pub(super) enum Task<'a> {
    /// A table, the scale to multiply it by, and the positions that its phases read.
    Table(&'a Table, f64, u64),
    /// A factor for the amplitudes that meet both the condition and the parity. One of the two is always trivial.
    Phase(Condition, Parity, Complex64),
    Rotate(u32, f64),
    Dense([u32; 2], &'a Matrix4),
    Permute(&'a [Op]),
    Probe(&'a Overlap),
}

impl Task<'_> {
    /// The positions that must be among a thread's registers.
    pub fn needs(&self) -> u64 {
        match *self {
            Self::Rotate(position, _) => bit(position),
            Self::Dense(positions, _) => mask_of(positions),
            _ => 0,
        }
    }
}

/// A sweep's `occupied` is ignored, since a thread that skipped its zeros would only wait for the others.
pub(super) fn tasks(pass: &Pass) -> Vec<Task<'_>> {
    let mut tasks = Vec::new();
    for sweep in &pass.sweeps {
        match &sweep.action {
            Action::Multiply { when, scale, tables, matrices } => {
                let phases = tables.iter().enumerate().map(|(number, table)| {
                    let scale = if number == 0 { *scale } else { 1.0 };
                    // Without lanes, a sweep that has a condition has one table without keys.
                    match table.reads() {
                        0 => Task::Phase(*when, Parity::default(), table.entries(scale, 0, |_| 0)[0]),
                        keys => Task::Table(table, scale, keys),
                    }
                });
                let mixes = match matrices {
                    Matrices::Rotations(rotations) => {
                        rotations.iter().map(|&(at, tan)| Task::Rotate(at, tan)).collect()
                    }
                    Matrices::Dense(positions, matrix) => vec![Task::Dense(*positions, matrix)],
                };
                if pass.backward {
                    tasks.extend(mixes.into_iter().chain(phases))
                } else {
                    tasks.extend(phases.chain(mixes))
                }
            }
            &Action::Parity(parity, factor) => tasks.push(Task::Phase(Condition::default(), parity, factor)),
            Action::Permute(ops) => tasks.push(Task::Permute(ops)),
            Action::Probe(overlaps) => tasks.extend(overlaps.iter().filter(|_| pass.backward).map(Task::Probe)),
            Action::Transpose(_) => unreachable!("a plan for a GPU has no lanes"),
        }
    }
    tasks
}
