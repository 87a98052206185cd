//! The cost model by which `search` compares schedules.

use super::geometry::Geometry;
use super::schedule::{Kind, ScheduledAction, ScheduledSweep, Shape};
use super::stage::Stage;
use crate::Device;

/// Times for each vector of the state, in units of one multiply-add on it.
pub(super) struct Costs {
    /// Reading and writing main memory, which is the least that a pass takes.
    memory: f64,
    /// Gathering and scattering tiles, which a pass does in addition to its sweeps.
    copies: f64,
    messages: f64,
    /// The least that a sweep takes.
    load_and_store: f64,
    table: f64,
    rotation: f64,
    dense: f64,
    permutation: f64,
    /// The time, not per vector, to schedule one operation for one stage.
    pub scheduling: f64,
}

impl Costs {
    pub fn of(device: Device) -> Self {
        match device {
            // Measured with AVX-512.
            Device::Cpu => Self {
                memory: 110.0,
                copies: 45.0,
                messages: 1000.0,
                load_and_store: 7.0,
                table: 5.5,
                rotation: 2.7,
                dense: 17.0,
                permutation: 14.0,
                scheduling: 1000.0,
            },
            // Not measured: the kernel's instruction counts for sm_90, and an H100's published rates.
            Device::Gpu => Self {
                memory: 160.0,
                copies: 30.0,
                messages: 1500.0,
                load_and_store: 9.0,
                table: 11.0,
                rotation: 4.5,
                dense: 21.0,
                permutation: 15.0,
                scheduling: 4e6,
            },
        }
    }

    /// The estimated time of `stage`. An exchange of k pairs sends all but 2^-k of the state.
    pub fn stage(&self, stage: &Stage<ScheduledSweep>, ops: &[Shape], geometry: &Geometry) -> f64 {
        let vectors = |positions: u64| (1_u64 << (positions & !geometry.lanes()).count_ones()) as f64;
        match stage {
            Stage::Exchange(exchange) => {
                vectors(exchange.stored) * self.messages * (1.0 - 0.5_f64.powi(exchange.pairs.len() as i32))
            }
            Stage::Pass(pass) => {
                let sweeps = pass.sweeps.iter().map(|sweep| {
                    let arithmetic = match &sweep.action {
                        ScheduledAction::Multiply(tables, mixed) => {
                            let mixing = mixed.iter().map(|&op| {
                                if ops[op as usize].kind == Kind::Dense { self.dense } else { self.rotation }
                            });
                            self.table * tables.len() as f64 + mixing.sum::<f64>()
                        }
                        ScheduledAction::Permute(_) => self.permutation,
                        ScheduledAction::WidePhase(_) | ScheduledAction::Transpose(_) | ScheduledAction::Probe(_) => {
                            0.0
                        }
                    };
                    vectors(sweep.occupied | pass.outer()) * arithmetic.max(self.load_and_store)
                });
                let size = vectors(pass.stored | pass.tile);
                f64::max(size * self.memory, size * self.copies + sweeps.sum::<f64>())
            }
        }
    }
}
