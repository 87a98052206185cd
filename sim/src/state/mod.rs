//! The state vector in memory, and the execution of plans on it.

mod adjoint;
mod crew;
mod deal;
mod exchange;
mod expect;
mod likely;
mod marginals;
mod pass;
mod pauli;
mod sample;
#[cfg(test)]
mod tests;
mod transfer;
mod view;

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU64;

use allhands::{Communicator, Op as Reduction, Shared};
use num_complex::Complex64;

pub(crate) use crew::Crew;
pub(crate) use deal::{Deal, share};
pub(crate) use likely::MAX_MARGINAL;
pub(crate) use pauli::Term;
pub(crate) use sample::Sample;

use crate::Error;
use crate::kernels::{Kernels, Line};
use crate::lower::Batch;
use crate::plan::{Geometry, Layout, Stage};
use view::View;

/// Waking threads pays from about this many positions.
const THREADED_BITS: u32 = 18;

pub(crate) struct State {
    layout: Layout,
    /// The stored amplitudes are this many times the true ones.
    gain: f64,
    memory: Memory,
    /// The value of [`View::claims`] between passes.
    claimed: u64,
}

impl State {
    /// Makes a state whose squared length is `norm` count as one of length 1.
    pub fn normalise(&mut self, norm: f64) {
        self.gain *= norm.sqrt();
    }
}

enum Memory {
    /// The whole state, which grows as qubits join.
    Private(Vec<Line>),
    /// This rank's blocks, and then a line for [`View::claims`].
    Dealt(Shared<Line>),
}

impl Memory {
    fn lines(&mut self) -> &mut [Line] {
        match self {
            Self::Private(lines) => lines,
            Self::Dealt(lines) => lines,
        }
    }
}

/// The ranks that share a state.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub comm: &'a Communicator,
    pub deal: &'a Deal,
}

/// Everything that works on states. With a team, all its ranks must make the same calls.
pub(crate) struct Machine<'a> {
    kernels: Kernels,
    geometry: Geometry,
    crew: &'a Crew,
    team: Option<Team<'a>>,
    bytes_sent: Cell<u64>,
}

impl<'a> Machine<'a> {
    pub fn new(kernels: Kernels, geometry: Geometry, crew: &'a Crew, team: Option<Team<'a>>) -> Self {
        let far_bits = team.map_or(0, |team| team.deal.far_bits);
        Self { kernels, geometry: Geometry { far_bits, ..geometry }, crew, team, bytes_sent: Cell::new(0) }
    }

    /// The amplitude bytes that this rank has sent in messages.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.get()
    }

    /// The ranks that share the states, unless each has its own.
    pub fn comm(&self) -> Option<&Communicator> {
        self.team.map(|team| team.comm)
    }

    /// The memory of a rank's tiles and parcels.
    pub fn buffer_bytes(&self, threads: usize, gradient: bool) -> u64 {
        let width = self.team.map_or(0, |team| team.deal.width);
        let parcels = if self.geometry.far_bits > 0 { 2 << self.parcel_bits().min(width) } else { 0 };
        let tiles = (threads as u64) << (self.geometry.tile_bits.min(width) + u32::from(gradient));
        (parcels + tiles) * self.kernels.precision.amplitude_bytes() as u64
    }

    fn lines(&self, amplitudes: u64) -> usize {
        amplitudes as usize * self.kernels.precision.amplitude_bytes() / Line::BYTES
    }

    /// The positions below this are contiguous in memory.
    fn block_bits(&self) -> u32 {
        self.team.map_or(63, |team| team.deal.block_bits)
    }

    /// A state of zeros.
    fn blank(&self, layout: Layout) -> Result<State, Error> {
        let memory = match self.team {
            Some(Team { comm, deal }) => Memory::Dealt(comm.alloc(self.lines(deal.amplitudes(comm.rank())) + 1)?),
            None => Memory::Private(vec![Line::ZERO; self.lines(1 << layout.width)]),
        };
        Ok(State { layout, gain: 1.0, memory, claimed: 0 })
    }

    /// The state |0…0>.
    pub fn allocate(&self) -> Result<State, Error> {
        let width = self.team.map_or(self.geometry.min_width(), |team| team.deal.width);
        let mut state = self.blank(Layout::new(width, &self.geometry))?;
        self.reset(&mut state);
        Ok(state)
    }

    pub fn reset(&self, state: &mut State) {
        (state.layout, state.gain) = (Layout::new(state.layout.width, &self.geometry), 1.0);
        if self.team.is_none_or(|team| team.deal.locate(0).0 == team.comm.rank()) {
            self.kernels.write_ground_state(&mut state.memory.lines()[..self.lines(1 << self.geometry.run_bits)]);
        }
    }

    pub fn copy(&self, from: &mut State, to: &mut State) {
        (to.layout, to.gain, to.claimed) = (from.layout.clone(), from.gain, from.claimed);
        match &mut to.memory {
            Memory::Private(lines) => from.memory.lines()[..].clone_into(lines),
            Memory::Dealt(lines) => lines.copy_from_slice(from.memory.lines()),
        }
    }

    fn widen(&self, state: &mut State, slots: u32) {
        if let Memory::Private(lines) = &mut state.memory {
            state.layout.width = state.layout.width.max(slots);
            lines.resize(self.lines(1 << state.layout.width), Line::ZERO);
        }
    }

    /// Applies a batch, for whose slots a team must have been dealt room. `progress` hears the fraction done. Returns
    /// the plan.
    pub fn apply(&self, state: &mut State, batch: &Batch, progress: &dyn Fn(f64)) -> Result<Vec<Stage>, Error> {
        if batch.restart {
            self.reset(state);
        }
        self.widen(state, batch.slots);
        let stages = self.plan(batch, &mut state.layout, &mut state.gain);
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

    pub fn plan(&self, batch: &Batch, layout: &mut Layout, gain: &mut f64) -> Vec<Stage> {
        let stages = self.crew.planner.plan(&batch.ops, layout, gain, &self.geometry);
        layout.release(batch.idle, &self.geometry);
        stages
    }

    /// Picks a path for the first of `stages`, runs it, and says how many stages that covered.
    fn execute(&self, state: &mut State, stages: &[Stage]) -> Result<usize, Error> {
        let speaker = self.team.filter(|team| team.comm.rank() == 0);
        match stages {
            [Stage::Pass(pass), ..] => {
                if let Some(Team { deal, .. }) = speaker {
                    let stored = pass.stored | pass.tile;
                    let shared = deal.group(0).0.len() > 1 && stored >> deal.block_bits != 0;
                    let path = if shared { "in place, through the shared window" } else { "no communication" };
                    tracing::info!(qubits = stored.count_ones(), sweeps = pass.sweeps.len(), "pass: {path}");
                }
                self.pass(state, pass).map(|()| 1)
            }
            [Stage::Exchange(exchange), after @ ..] => {
                let beside = match (after, self.team) {
                    ([Stage::Pass(pass), ..], Some(team)) if self.slicing(exchange, pass) != 0 => Some((pass, team)),
                    _ => None,
                };
                if speaker.is_some() {
                    let (qubits, overlaps_next_pass) = (exchange.pairs.len(), beside.is_some());
                    let path = if qubits == 1 { "pairwise" } else { "all-to-all" };
                    tracing::info!(
                        qubits,
                        bytes = self.bytes_to_exchange(exchange),
                        overlaps_next_pass,
                        "exchange: {path}"
                    );
                }
                match beside {
                    Some((pass, team)) => self.exchange_beside_pass(team, state, exchange, pass).map(|()| 2),
                    None => self.exchange(state, exchange).map(|()| 1),
                }
            }
            [] => Ok(0),
        }
    }

    /// Ranks that planned differently, as different maths libraries could make them, would mix up their amplitudes.
    fn confirm(&self, stages: &[Stage]) -> Result<(), Error> {
        let Some(Team { comm, .. }) = self.team else { return Ok(()) };
        let mut hasher = DefaultHasher::new();
        stages.hash(&mut hasher);
        let mut extremes = [hasher.finish(), !hasher.finish()];
        comm.all_reduce_in_place(&mut extremes, Reduction::Max)?;
        if extremes[0] == !extremes[1] { Ok(()) } else { Err(Error::DifferentPlans) }
    }

    /// Lends `work` the group's memory. No rank of the group is in an earlier or later visit meanwhile.
    fn visit<R>(&self, memory: &mut Memory, claimed: u64, work: impl FnOnce(&View) -> R) -> Result<R, Error> {
        let bytes = self.kernels.precision.amplitude_bytes();
        let (Memory::Dealt(shared), Some(Team { comm, deal })) = (&mut *memory, self.team) else {
            return Ok(work(&View::whole(memory.lines().as_mut_ptr().cast(), bytes, &AtomicU64::new(claimed))));
        };
        Ok(comm.window_raw(shared, |window| {
            let part = |rank| window.part(rank).expect("groups are formed from what the window shows").cast::<Line>();
            let leader = deal.group(comm.rank()).0[0];
            // SAFETY: the leader's part ends in a line that the group uses only as this atomic while the window is open.
            let claims = unsafe { part(leader).add(self.lines(deal.amplitudes(leader))).cast::<AtomicU64>().as_ref() };
            work(&View::dealt(deal, comm.rank(), |rank| part(rank).as_ptr().cast(), bytes, claims))
        })?)
    }

    /// Replaces each rank's `values` by their sums over the team.
    fn add_up(&self, mut values: Vec<f64>) -> Result<Vec<f64>, Error> {
        if let Some(comm) = self.comm() {
            comm.all_reduce_in_place(&mut values, Reduction::Sum)?;
        }
        Ok(values)
    }

    /// The amplitudes of some basis states, each given as the mask of its slots that are 1.
    pub fn amplitudes(&self, state: &mut State, basis_states: &[u64]) -> Result<Vec<Complex64>, Error> {
        let (Kernels { precision, lane_bits, .. }, layout, memory) =
            (self.kernels, &state.layout, &*state.memory.lines());
        let held = basis_states.iter().flat_map(|&slots| {
            let index = layout.positions(slots);
            let offset = match self.team {
                _ if index & !layout.stored != 0 => None,
                Some(Team { comm, deal }) => Some(deal.locate(index)).filter(|at| at.0 == comm.rank()).map(|at| at.1),
                None => Some(index),
            };
            let amplitude = offset
                .map_or(Complex64::ZERO, |offset| precision.read(memory, lane_bits, offset as usize) / state.gain);
            [amplitude.re, amplitude.im]
        });
        Ok(self.add_up(held.collect())?.chunks(2).map(|parts| Complex64::new(parts[0], parts[1])).collect())
    }
}
