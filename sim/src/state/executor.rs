//! Applies batches of operations to a state: plans each, and hands the stages to the engine.

use std::hash::{DefaultHasher, Hash, Hasher};

use allhands::{Communicator, Op as Reduction};

use super::engine::Engine;
use super::environment::{Environment, Team};
use super::norm::Norm;
use crate::Error;
use crate::lower::{Batch, Op};
use crate::plan::{Exchange, Layout, Pass, Stage};

pub(crate) struct State<E: Engine> {
    pub(super) layout: Layout,
    /// The stored amplitudes are this many times the true ones.
    pub(super) gain: f64,
    pub(super) norm: Norm,
    pub(super) memory: E::Memory,
}

/// Changes and reads states on one engine. With a team, all its ranks must make the same calls.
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

    /// A new state |0…0>.
    pub fn allocate(&self) -> Result<State<E>, Error> {
        let Environment { geometry, team, .. } = self.env();
        let width = team.map_or(geometry.min_width(), |team| team.partition.width);
        let memory = self.engine.allocate(width, false)?;
        let mut state = State { layout: Layout::new(width, geometry), gain: 1.0, norm: Norm::ONE, memory };
        self.reset(&mut state)?;
        Ok(state)
    }

    /// Makes `state` |0…0> again.
    pub fn reset(&self, state: &mut State<E>) -> Result<(), Error> {
        state.layout = Layout::new(state.layout.width, &self.env().geometry);
        (state.gain, state.norm) = (1.0, Norm::ONE);
        self.env().offset(0).map_or(Ok(()), |_| self.engine.write_ground_state(&mut state.memory))
    }

    pub fn copy(&self, from: &State<E>, to: &mut State<E>) -> Result<(), Error> {
        (to.layout, to.gain, to.norm) = (from.layout.clone(), from.gain, from.norm);
        self.engine.copy(&from.memory, &mut to.memory)
    }

    /// Makes room for `slots`. A team's states cannot grow, so its partition must be wide enough already.
    pub(super) fn widen(&self, state: &mut State<E>, slots: u32) -> Result<(), Error> {
        if self.comm().is_none() && slots > state.layout.width {
            state.layout.width = slots;
            self.engine.widen(&mut state.memory, slots)?;
        }
        Ok(())
    }

    /// Applies `batch`, and calls `progress` with the fraction done. Returns the plan, which a gradient needs.
    pub fn apply(&self, state: &mut State<E>, batch: &Batch, progress: &dyn Fn(f64)) -> Result<Vec<Stage>, Error> {
        if batch.restart {
            self.reset(state)?;
        }
        self.widen(state, batch.slots)?;
        let (env, State { layout, gain, norm, memory }) = (self.env(), state);
        *norm = Norm { bounds: batch.norm, ops: norm.ops + batch.ops.len(), checked: None };
        // Probes are read by running the plan backwards, so with any of them there must be a plan.
        let has_probe = batch.ops.iter().any(|op| matches!(op, Op::Probe(_)));
        if !has_probe && self.engine.apply_unplanned(memory, &batch.ops, layout, gain) {
            layout.release(batch.freed, &env.geometry);
            progress(1.0);
            return Ok(Vec::new());
        }
        let planning = env.all_ranks.span("plan");
        let stages = env.plan(batch, layout, gain);
        drop(planning);
        self.check_plans_agree(&stages)?;
        let work = |stages: &[Stage]| stages.iter().map(Stage::work).sum::<f64>();
        let (total, mut done, mut rest) = (work(&stages), 0.0, &stages[..]);
        while let [stage, after @ ..] = rest {
            let count = match stage {
                Stage::Pass(pass) => self.pass(memory, pass).map(|()| 1)?,
                Stage::Exchange(exchange) => self.exchange(memory, exchange, after.first())?,
            };
            (done, rest) = (done + work(&rest[..count]), &rest[count..]);
            progress(done / total);
        }
        Ok(stages)
    }

    fn pass(&self, memory: &mut E::Memory, pass: &Pass) -> Result<(), Error> {
        let (qubits, sweeps) = (pass.qubits(), pass.sweeps.len());
        let _span = self.env().all_ranks.span("pass").with("qubits", qubits).with("sweeps", sweeps);
        if let Some(Team { partition, .. }) = self.env().team.filter(|team| team.comm.rank() == 0) {
            let shared = partition.region(0).members > 1;
            let path = if shared { "in place, through the shared window" } else { "no communication" };
            tracing::info!(qubits, sweeps, "pass: {path}");
        }
        self.engine.pass(memory, pass)
    }

    /// Runs `exchange`, and the `next` stage too if that is a pass that can overlap it. Returns how many stages ran.
    fn exchange(&self, memory: &mut E::Memory, exchange: &Exchange, next: Option<&Stage>) -> Result<usize, Error> {
        let env = self.env();
        let next = match next {
            Some(Stage::Pass(pass)) => Some((pass, env.slicing(exchange, pass))).filter(|&(_, slicing)| slicing != 0),
            _ => None,
        };
        let (qubits, overlaps_next_pass) = (exchange.pairs.len(), next.is_some());
        let name = if overlaps_next_pass { "qubit exchange beside a pass" } else { "qubit exchange" };
        let _span = env.all_ranks.span(name).with("qubits", qubits);
        if self.comm().is_some_and(|comm| comm.rank() == 0) {
            let path = if qubits == 1 { "pairwise" } else { "all-to-all" };
            tracing::info!(qubits, bytes = env.bytes_to_exchange(exchange), overlaps_next_pass, "exchange: {path}");
        }
        self.engine.exchange(memory, exchange, next).map(|()| 1 + usize::from(overlaps_next_pass))
    }

    /// Ranks that planned differently, as different maths libraries could make them, would mix up their amplitudes.
    fn check_plans_agree(&self, stages: &[Stage]) -> Result<(), Error> {
        let Some(comm) = self.comm() else { return Ok(()) };
        let mut hasher = DefaultHasher::new();
        stages.hash(&mut hasher);
        let mut extremes = [hasher.finish(), !hasher.finish()];
        comm.all_reduce_in_place(&mut extremes, Reduction::Max)?;
        if extremes[0] == !extremes[1] { Ok(()) } else { Err(Error::DifferentPlans) }
    }

    /// Replaces each rank's `values` by their sums over the team.
    pub(super) fn sum_over_team(&self, mut values: Vec<f64>) -> Result<Vec<f64>, Error> {
        self.comm().map_or(Ok(()), |comm| comm.all_reduce_in_place(&mut values, Reduction::Sum))?;
        Ok(values)
    }
}
