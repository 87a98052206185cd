//! States, and the execution of plans on them, whatever processor holds the amplitudes.

mod engine;
mod environment;
mod exchange;
mod likely;
mod norm;
mod observe;
mod partition;
mod pauli;
mod sample;
mod transfer;

use std::hash::{DefaultHasher, Hash, Hasher};

use allhands::{Communicator, Op as Reduction};

pub(crate) use engine::Engine;
pub(crate) use environment::{Environment, Team};
pub(crate) use exchange::{ExchangeSchedule, Step};
pub(crate) use likely::MAX_MARGINAL;
use norm::Norm;
pub(crate) use partition::{Partition, share};
pub(crate) use pauli::{Basis, Group, TRIP_GROUPS, TRIP_WINDOW, Term};
#[cfg(test)]
pub(crate) use sample::descend;
pub(crate) use sample::{Question, Sample};
pub(crate) use transfer::{Order, Read, SPAN_BITS, Write};

use crate::Error;
use crate::lower::{Batch, Op};
use crate::plan::{Layout, Stage};

pub(crate) struct State<E: Engine> {
    layout: Layout,
    /// The stored amplitudes are this many times the true ones.
    gain: f64,
    norm: Norm,
    memory: E::Memory,
}

/// Everything that works on states. With a team, all its ranks must make the same calls.
pub(crate) struct Executor<E> {
    pub engine: E,
}

impl<E: Engine> Executor<E> {
    pub fn env(&self) -> &Environment<'_> {
        self.engine.env()
    }

    /// The ranks that share the states, unless each has its own.
    pub fn comm(&self) -> Option<&Communicator> {
        self.env().team.map(|team| team.comm)
    }

    /// The state |0…0>.
    pub fn allocate(&self) -> Result<State<E>, Error> {
        let Environment { geometry, team, .. } = self.env();
        let width = team.map_or(geometry.min_width(), |team| team.partition.width);
        let mut state = State {
            layout: Layout::new(width, geometry),
            gain: 1.0,
            norm: Norm::ONE,
            memory: self.engine.allocate(width)?,
        };
        self.reset(&mut state)?;
        Ok(state)
    }

    pub fn reset(&self, state: &mut State<E>) -> Result<(), Error> {
        state.layout = Layout::new(state.layout.width, &self.env().geometry);
        (state.gain, state.norm) = (1.0, Norm::ONE);
        self.env().offset(0).map_or(Ok(()), |_| self.engine.write_ground_state(&mut state.memory))
    }

    pub fn copy(&self, from: &State<E>, to: &mut State<E>) -> Result<(), Error> {
        (to.layout, to.gain, to.norm) = (from.layout.clone(), from.gain, from.norm);
        self.engine.copy(&from.memory, &mut to.memory)
    }

    fn widen(&self, state: &mut State<E>, slots: u32) -> Result<(), Error> {
        if self.comm().is_none() && slots > state.layout.width {
            state.layout.width = slots;
            self.engine.widen(&mut state.memory, slots)?;
        }
        Ok(())
    }

    /// Applies a batch, for whose slots a team must have been partitioned room. `progress` hears the fraction done. Returns
    /// the plan.
    pub fn apply(&self, state: &mut State<E>, batch: &Batch, progress: &dyn Fn(f64)) -> Result<Vec<Stage>, Error> {
        if batch.restart {
            self.reset(state)?;
        }
        self.widen(state, batch.slots)?;
        state.norm = Norm { bounds: batch.norm, ops: state.norm.ops + batch.ops.len(), checked: None };
        // A gradient takes the plan backwards.
        if !batch.ops.iter().any(|op| matches!(op, Op::Probe(_)))
            && self.engine.interpret(&mut state.memory, &batch.ops, &mut state.layout, &mut state.gain)
        {
            state.layout.release(batch.idle, &self.env().geometry);
            progress(1.0);
            return Ok(Vec::new());
        }
        let planning = self.env().job.span("plan");
        let stages = self.env().plan(batch, &mut state.layout, &mut state.gain);
        drop(planning);
        self.confirm(&stages)?;
        let (total, mut done) = (stages.iter().map(Stage::work).sum::<f64>(), 0.0);
        let mut rest = &stages[..];
        while !rest.is_empty() {
            let count = self.execute(state, rest)?;
            done += rest[..count].iter().map(Stage::work).sum::<f64>();
            progress(done / total);
            rest = &rest[count..];
        }
        Ok(stages)
    }

    /// Picks a path for the first of `stages`, runs it, and says how many stages that covered.
    fn execute(&self, state: &mut State<E>, stages: &[Stage]) -> Result<usize, Error> {
        let (env, memory) = (self.env(), &mut state.memory);
        let speaker = env.team.filter(|team| team.comm.rank() == 0);
        match stages {
            [Stage::Pass(pass), ..] => {
                let stored = pass.stored | pass.tile;
                let _span = env.job.span("pass").with("qubits", stored.count_ones()).with("sweeps", pass.sweeps.len());
                if let Some(Team { partition, .. }) = speaker {
                    let shared = partition.group(0).0.len() > 1 && stored >> partition.block_bits != 0;
                    let path = if shared { "in place, through the shared window" } else { "no communication" };
                    tracing::info!(qubits = stored.count_ones(), sweeps = pass.sweeps.len(), "pass: {path}");
                }
                self.engine.pass(memory, pass).map(|()| 1)
            }
            [Stage::Exchange(exchange), after @ ..] => {
                let beside = match after {
                    [Stage::Pass(pass), ..] => Some((pass, env.slicing(exchange, pass))).filter(|both| both.1 != 0),
                    _ => None,
                };
                let name = if beside.is_some() { "qubit exchange beside a pass" } else { "qubit exchange" };
                let _span = env.job.span(name).with("qubits", exchange.pairs.len());
                if speaker.is_some() {
                    let (qubits, overlaps_next_pass) = (exchange.pairs.len(), beside.is_some());
                    let path = if qubits == 1 { "pairwise" } else { "all-to-all" };
                    tracing::info!(
                        qubits,
                        bytes = env.bytes_to_exchange(exchange),
                        overlaps_next_pass,
                        "exchange: {path}"
                    );
                }
                match beside {
                    Some((pass, slicing)) => {
                        self.engine.exchange_beside_pass(memory, exchange, pass, slicing).map(|()| 2)
                    }
                    None => self.engine.exchange(memory, exchange).map(|()| 1),
                }
            }
            [] => Ok(0),
        }
    }

    /// Ranks that planned differently, as different maths libraries could make them, would mix up their amplitudes.
    fn confirm(&self, stages: &[Stage]) -> Result<(), Error> {
        let Some(comm) = self.comm() else { return Ok(()) };
        let mut hasher = DefaultHasher::new();
        stages.hash(&mut hasher);
        let mut extremes = [hasher.finish(), !hasher.finish()];
        comm.all_reduce_in_place(&mut extremes, Reduction::Max)?;
        if extremes[0] == !extremes[1] { Ok(()) } else { Err(Error::DifferentPlans) }
    }

    /// Replaces each rank's `values` by their sums over the team.
    fn add_up(&self, mut values: Vec<f64>) -> Result<Vec<f64>, Error> {
        if let Some(comm) = self.comm() {
            comm.all_reduce_in_place(&mut values, Reduction::Sum)?;
        }
        Ok(values)
    }
}
