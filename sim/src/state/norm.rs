//! The check that a state is not broken. Every reading sums the probabilities anyway, so it costs nothing.

use super::{Engine, Executor, State};
use crate::{Error, Precision};

/// The most that one operation changes the squared norm by, in units of the precision's epsilon.
const ROUNDING_PER_OP: f64 = 8.0;
/// A state whose squared norm has drifted further than this is no answer, even if rounding explains it.
const MAX_DRIFT: f64 = 0.1;
/// The most that is allowed for rounding in the sum of the probabilities, which grows with their number.
const MAX_SUM_ERROR: f64 = 1e-6;

/// What is known about the squared norm of a state.
#[derive(Clone, Copy, Debug)]
pub(super) struct Norm {
    /// The least and the most that it would be if the operations were applied without rounding.
    pub bounds: [f64; 2],
    /// The operations that have rounded the amplitudes.
    pub ops: usize,
    /// Its value, if it has been read and checked since the last operation.
    pub checked: Option<f64>,
}

impl Norm {
    pub const ONE: Self = Self { bounds: [1.0; 2], ops: 0, checked: None };
}

impl<E: Engine> Executor<E> {
    /// Fails unless rounding explains `total`, the sum of the squares of the stored amplitudes. All ranks of a team
    /// have the same total, and so the same verdict.
    pub(super) fn check_norm(&self, state: &mut State<E>, total: f64) -> Result<f64, Error> {
        let (precision, squared_norm) = (self.env().precision, total / state.gain.powi(2));
        let epsilon = if precision == Precision::F32 { f32::EPSILON.into() } else { f64::EPSILON };
        let in_sum = (f64::from(state.layout.stored.count_ones()).exp2() * f64::EPSILON).min(MAX_SUM_ERROR);
        let drift = (ROUNDING_PER_OP * epsilon * (state.norm.ops + 4) as f64 + in_sum).min(MAX_DRIFT);
        let [least, most] = state.norm.bounds;
        if !squared_norm.is_normal() || !(least * (1.0 - drift)..=most * (1.0 + drift)).contains(&squared_norm) {
            return Err(Error::BrokenState { squared_norm, precision });
        }
        state.norm.checked = Some(squared_norm);
        Ok(squared_norm)
    }

    /// Checks the state's norm, and makes it count as 1. That takes a pass only if nothing has been read yet.
    pub fn normalise(&self, state: &mut State<E>) -> Result<(), Error> {
        let squared_norm = match state.norm.checked {
            Some(squared_norm) => squared_norm,
            None => self.weigh_all(state, &[])?[0] / state.gain.powi(2),
        };
        state.gain *= squared_norm.sqrt();
        state.norm = Norm { checked: Some(1.0), ..Norm::ONE };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use num_complex::Complex64;

    use super::*;
    use crate::bits::Condition;
    use crate::cpu::{Cpu, Kernels, ThreadPool};
    use crate::lower::{Batch, Op, Phase};
    use crate::state::{Environment, Partition, Team};

    /// Whether each way of reading accepts a state of 12 qubits after a faulty operation has scaled it by `factor`.
    fn verdicts(comm: &allhands::Communicator, precision: Precision, factor: f64) -> [bool; 6] {
        let (kernels, thread_pool) = (Kernels::new(precision, 512), ThreadPool::new(1));
        let geometry = kernels.geometry(1 << 12);
        let partition = Partition::new(12, &[0, 1, 2], &geometry);
        let env = Environment::new(
            comm,
            precision,
            geometry,
            &thread_pool.planner,
            Some(Team { comm, partition: &partition }),
        );
        let executor = Executor { engine: Cpu { env: &env, kernels, thread_pool: &thread_pool } };
        let fault = Op::Phase(Phase { when: Condition::default().and(0, true), factor: Complex64::from(factor) });
        let ops = (0..12).map(|slot| Op::Rotate { slot, tan: 0.7 }).chain([fault]).collect();
        let state = &mut executor.allocate().unwrap();
        executor.apply(state, &Batch { restart: false, ops, slots: 12, idle: 0, norm: [1.0; 2] }, &|_| {}).unwrap();
        let results = [
            executor.normalise(state),
            executor.sample(state, &[3, 1], &[0.5]).map(drop),
            executor.sample_unsorted(state, &[3, 1], [0.5].into_iter()).map(drop),
            executor.probabilities(state, &[2]).map(drop),
            executor.most_likely(state, &[2], 1).map(drop),
            executor.expect(state, &[]).map(drop),
        ];
        results.map(|result| !matches!(result, Err(Error::BrokenState { .. })))
    }

    #[test]
    fn every_reading_refuses_a_broken_state_on_every_rank() {
        for (precision, unexplained) in [(Precision::F64, 1e-10), (Precision::F32, 1e-3)] {
            for factor in [1.0, 1.0 + unexplained, 1.0 - unexplained, 0.0, f64::NAN, f64::INFINITY] {
                let verdicts = allhands::spawn(3, |comm| verdicts(&comm, precision, factor)).unwrap();
                assert_eq!(verdicts, [[factor == 1.0; 6]; 3], "{precision}, scaled by {factor}");
            }
        }
    }
}
