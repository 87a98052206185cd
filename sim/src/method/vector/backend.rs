//! The state vector's backend. It restates questions about qubits in terms of the slots in which they are stored.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use num_complex::Complex64;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::Rng;

use super::files::{HEADER_BYTES, StateFiles};
use super::sampling::{MAX_DRAWS, sorted_draws, uniform};
use crate::agree::all_succeed;
use crate::bits::bit;
use crate::lower::{Batch, Lowering, Place, Wires};
use crate::method::{Backend, Halt, WeightedString};
use crate::plan::Stage;
use crate::state::{Engine, Executor, Sample, State, Term};
use crate::{Error, Pauli};

/// A table of the outcomes of this many slots stays in cache. Where the shots outnumber it, that beats sorting them.
const TABULATED_SLOTS: usize = 13;

/// How much memory a backend may take.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// The most slots that a state may have.
    pub slots: u32,
    /// How many states may exist beside the one in use.
    pub checkpoints: usize,
}

pub(super) struct VectorBackend<'a, E: Engine> {
    executor: Executor<E>,
    files: &'a StateFiles,
    room: Room,
    state: State<E>,
    /// How many checkpoints have been allocated, and those of them that are free to be used again.
    allocated: usize,
    free: Vec<State<E>>,
    /// The stages of the latest batch, which a gradient runs backwards.
    plan: Vec<Stage>,
}

impl<'a, E: Engine> VectorBackend<'a, E> {
    pub fn new(engine: E, files: &'a StateFiles, room: Room) -> Result<Self, Error> {
        let executor = Executor { engine };
        let state = executor.allocate()?;
        let mut backend = Self { executor, files, room, state, allocated: 0, free: Vec::new(), plan: Vec::new() };
        backend.load().map(|()| backend)
    }

    /// Replaces |0…0> by the state in the input file, if there is one.
    fn load(&mut self) -> Result<(), Error> {
        let Some(input) = &self.files.input else { return Ok(()) };
        let read = |first, amplitudes: &mut [_], bytes: &mut _| input.read(first, amplitudes, bytes);
        let loaded = self.executor.load(&mut self.state, input.qubits, input.norm_tolerance, &read)?;
        self.fail_together(&input.path, loaded)?;
        self.executor.normalise(&mut self.state).map_err(|error| {
            let Error::BrokenState { squared_norm: sum, .. } = error else { return error };
            Error::state_file(&input.path, format!("the state is not normalised: its probabilities add up to {sum}"))
        })
    }

    /// Fails on all ranks that share the state, if `result` is a failure on any.
    fn fail_together(&self, path: &Path, result: io::Result<()>) -> Result<(), Error> {
        let result = result.map_err(|cause| Error::state_file(path, cause));
        if let Some(comm) = self.executor.comm() { all_succeed(comm, result) } else { result }
    }
}

impl<E: Engine> Backend<Lowering> for VectorBackend<'_, E> {
    type Checkpoint = State<E>;

    fn reset(&mut self) -> Result<(), Error> {
        self.executor.reset(&mut self.state)?;
        self.load()
    }

    fn apply(&mut self, batch: &Batch, progress: &dyn Fn(f64)) -> Result<(), Halt> {
        if batch.slots > self.room.slots {
            return Err(Halt::TooNarrow(batch.slots));
        }
        self.plan = self.executor.apply(&mut self.state, batch, progress)?;
        Ok(())
    }

    fn max_checkpoints(&self) -> usize {
        self.room.checkpoints
    }

    fn checkpoint(&mut self) -> Result<Option<State<E>>, Error> {
        if self.free.is_empty() && self.allocated < self.room.checkpoints {
            self.allocated += 1;
            self.free.push(self.executor.allocate()?);
        }
        self.free.pop().map(|mut copy| self.executor.copy(&self.state, &mut copy).map(|()| copy)).transpose()
    }

    fn restore(&mut self, checkpoint: &State<E>) -> Result<(), Error> {
        self.executor.copy(checkpoint, &mut self.state)
    }

    fn restore_and_free(&mut self, checkpoint: State<E>) {
        self.free.push(std::mem::replace(&mut self.state, checkpoint));
    }

    fn sample(&mut self, from: &Lowering, qubits: &[u32], shots: u64, rng: ChaCha8Rng) -> Result<Vec<Sample>, Error> {
        let (slots, mut rng, mut samples) = (from.wires.slots_of(qubits), rng, Vec::new());
        if slots.len() <= TABULATED_SLOTS && shots >> slots.len() >= 4 {
            return self.executor.sample_unsorted(&mut self.state, &slots, (0..shots).map(|_| uniform(rng.next_u64())));
        }
        for first in (0..shots).step_by(MAX_DRAWS as usize) {
            let draws = sorted_draws(&mut rng, MAX_DRAWS.min(shots - first) as usize);
            samples.extend(self.executor.sample(&mut self.state, &slots, &draws)?);
            samples.sort_by_key(|sample| sample.outcome);
            samples.dedup_by(|later, kept| {
                kept.shots += if later.outcome == kept.outcome { later.shots } else { 0 };
                later.outcome == kept.outcome
            });
        }
        Ok(samples)
    }

    fn probabilities(&mut self, from: &Lowering, qubits: &[u32]) -> Result<Vec<f64>, Error> {
        self.executor.probabilities(&mut self.state, &from.wires.slots_of(qubits))
    }

    fn most_likely(&mut self, from: &Lowering, qubits: &[u32], count: usize) -> Result<Vec<(u64, f64)>, Error> {
        self.executor.most_likely(&mut self.state, &from.wires.slots_of(qubits), count)
    }

    fn expectations(&mut self, from: &Lowering, terms: &[WeightedString]) -> Result<(Vec<f64>, f64), Error> {
        self.executor.expect(&mut self.state, &on_slots(&from.wires, terms))
    }

    fn amplitudes(&mut self, from: &Lowering, indices: &[u64]) -> Result<Vec<Complex64>, Error> {
        let masks: Vec<_> = indices.iter().map(|&index| basis_state_on_slots(&from.wires, index)).collect();
        let possible: Vec<_> = masks.iter().flatten().copied().collect();
        let (mut stored, phase) =
            (self.executor.amplitudes(&mut self.state, &possible)?.into_iter(), from.wires.global_phase());
        Ok(masks.iter().map(|mask| mask.and_then(|_| stored.next()).map_or(Complex64::ZERO, |x| x * phase)).collect())
    }

    fn save(&mut self, from: &Lowering) -> Result<(), Error> {
        // Where every rank has the whole state, rank 0 writes it.
        let is_shared = self.executor.comm().is_some();
        let Some(output) = self.files.output.as_ref().filter(|file| is_shared || file.is_owner) else { return Ok(()) };
        let size = self.executor.env().precision.amplitude_bytes() as u64;
        let write = |first, bytes: &[u8]| output.file.write_all_at(bytes, HEADER_BYTES as u64 + first * size);
        let (exchange, stored) = self.executor.store(&mut self.state, &from.wires, &write)?;
        self.plan.extend(exchange);
        self.fail_together(&output.path, stored.and_then(|()| output.file.sync_data()))
    }

    fn gradient(&mut self, from: &Lowering, terms: &[WeightedString], parameters: usize) -> Result<Vec<f64>, Error> {
        let stages = std::mem::take(&mut self.plan);
        self.executor.gradient(&mut self.state, stages, &on_slots(&from.wires, terms), parameters)
    }
}

/// Each string as it acts on the slots. Its factors on classical qubits go into the coefficient, as their expectations.
pub(super) fn on_slots(wires: &Wires, terms: &[WeightedString]) -> Vec<Term> {
    let translate = |&(coefficient, string): &WeightedString| {
        let mut term = Term { x: 0, z: 0, coefficient };
        for &(qubit, pauli) in string.factors() {
            match wires.place(qubit as u32) {
                Place::Classical(value) if pauli == Pauli::Z => term.coefficient *= if value { -1.0 } else { 1.0 },
                Place::Classical(_) => term.coefficient = 0.0,
                Place::Slot(slot) => {
                    term.x |= if pauli == Pauli::Z { 0 } else { bit(slot) };
                    term.z |= if pauli == Pauli::X { 0 } else { bit(slot) };
                }
            }
        }
        // The identity costs nothing to evaluate.
        if term.coefficient == 0.0 { Term::default() } else { term }
    };
    terms.iter().map(translate).collect()
}

/// The slots that are 1 in the basis state `index`, unless a classical qubit has another value than it has there.
fn basis_state_on_slots(wires: &Wires, index: u64) -> Option<u64> {
    (0..wires.qubits() as u32).try_fold(0, |slots, qubit| {
        let value = index.unbounded_shr(qubit) & 1 == 1;
        match wires.place(qubit) {
            Place::Slot(slot) => Some(slots | u64::from(value) << slot),
            Place::Classical(known) => (known == value).then_some(slots),
        }
    })
}
