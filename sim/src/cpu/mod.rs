//! States in the hosts' memory, worked on by their cores.

mod exchange;
mod kernels;
mod marginals;
mod pass;
mod pauli;
mod pool;
#[cfg(test)]
mod tests;
mod transfer;
mod view;

use std::io;
use std::sync::atomic::AtomicU64;

use allhands::Shared;
use num_complex::Complex64;

pub(crate) use kernels::Kernels;
pub(crate) use pool::ThreadPool;
use view::View;

use crate::Error;
use crate::bits::Condition;
use crate::lower::Op;
use crate::plan::{Exchange, Layout, Pass};
use crate::precision::Line;
use crate::state::{Engine, Environment, Order, Partition, Question, Read, Team, Term, Write};

/// Waking threads pays from about this many positions.
const THREADED_BITS: u32 = 18;
/// In a state of up to 2^this vectors, an operation takes less time than planning it would save.
const DIRECT_VECTOR_BITS: u32 = 8;

pub(crate) enum Memory {
    /// The whole state, which grows as qubits join.
    Private(Vec<Line>),
    /// This rank's blocks, and then a line for [`View::claims`]; and the value of that between passes.
    Partitioned(Shared<Line>, u64),
}

impl Memory {
    fn lines(&self) -> &[Line] {
        match self {
            Self::Private(lines) => lines,
            Self::Partitioned(lines, _) => lines,
        }
    }

    fn lines_mut(&mut self) -> &mut [Line] {
        match self {
            Self::Private(lines) => lines,
            Self::Partitioned(lines, _) => lines,
        }
    }
}

pub(crate) struct Cpu<'a> {
    pub env: &'a Environment<'a>,
    pub kernels: Kernels,
    pub thread_pool: &'a ThreadPool,
}

impl Cpu<'_> {
    fn lines(&self, amplitudes: u64) -> usize {
        self.kernels.precision.lines(amplitudes)
    }

    /// The length of the [`Memory::Partitioned`] of `rank`.
    fn part_lines(&self, partition: &Partition, rank: usize) -> usize {
        self.lines(partition.amplitudes(rank)) + 1
    }

    /// Lends `work` the group's memory. No rank of the group is in an earlier or later visit meanwhile.
    fn visit<R>(&self, memory: &mut Memory, work: impl FnOnce(&View) -> R) -> Result<R, Error> {
        let bytes = self.kernels.precision.amplitude_bytes();
        let (Memory::Partitioned(shared, _), Some(Team { comm, partition })) = (&mut *memory, self.env.team) else {
            return Ok(work(&View::whole(memory.lines_mut().as_mut_ptr().cast(), bytes, &AtomicU64::new(0))));
        };
        comm.window_raw(shared, |window| {
            // All addresses are computed from this rank's partition, while each peer sized its buffer by its own.
            let group = &partition.group(comm.rank()).0;
            let has_expected_length =
                |&rank: &usize| window.part(rank).is_some_and(|part| part.len() == self.part_lines(partition, rank));
            if !group.iter().all(has_expected_length) {
                return Err(Error::DifferentPlans);
            }
            let part = |rank| window.part(rank).expect("the group's parts were checked").cast::<Line>();
            let leader = group[0];
            // SAFETY: the leader's part ends in a line that the group uses only as this atomic while the window is open.
            let claims =
                unsafe { part(leader).add(self.lines(partition.amplitudes(leader))).cast::<AtomicU64>().as_ref() };
            Ok(work(&View::partitioned(partition, comm.rank(), |rank| part(rank).as_ptr().cast(), bytes, claims)))
        })?
    }
}

impl Engine for Cpu<'_> {
    type Memory = Memory;

    fn env(&self) -> &Environment<'_> {
        self.env
    }

    fn allocate(&self, width: u32) -> Result<Memory, Error> {
        Ok(match self.env.team {
            Some(Team { comm, partition }) => {
                Memory::Partitioned(comm.alloc(self.part_lines(partition, comm.rank()))?, 0)
            }
            None => Memory::Private(vec![Line::ZERO; self.lines(1 << width)]),
        })
    }

    fn widen(&self, memory: &mut Memory, width: u32) -> Result<(), Error> {
        if let Memory::Private(lines) = memory {
            lines.resize(self.lines(1 << width), Line::ZERO);
        }
        Ok(())
    }

    fn write_ground_state(&self, memory: &mut Memory) -> Result<(), Error> {
        self.kernels.write_ground_state(&mut memory.lines_mut()[..self.lines(1 << self.env.geometry.run_bits)]);
        Ok(())
    }

    fn copy(&self, from: &Memory, to: &mut Memory) -> Result<(), Error> {
        match (from, to) {
            (Memory::Partitioned(source, known), Memory::Partitioned(lines, claimed)) => {
                lines.copy_from_slice(source);
                *claimed = *known;
            }
            (_, Memory::Private(lines)) => from.lines().clone_into(lines),
            _ => unreachable!("an engine's states are all partitioned or all private"),
        }
        Ok(())
    }

    fn interpret(&self, memory: &mut Memory, ops: &[Op], layout: &mut Layout, gain: &mut f64) -> bool {
        let is_small = layout.width <= self.env.geometry.tile_bits.min(self.kernels.lane_bits + DIRECT_VECTOR_BITS);
        let (Memory::Private(lines), true) = (memory, is_small) else { return false };
        self.kernels.interpret(lines, ops, layout, gain);
        true
    }

    fn pass(&self, memory: &mut Memory, pass: &Pass) -> Result<(), Error> {
        let sweeping = self.sweeping(pass);
        self.claim(memory, |view, first| Ok(sweeping.run(view, Condition::default(), first)))
    }

    fn exchange(&self, memory: &mut Memory, exchange: &Exchange) -> Result<(), Error> {
        self.visit(memory, |view| self.swap(view, exchange, Condition::default()))?
    }

    fn exchange_beside_pass(
        &self,
        memory: &mut Memory,
        exchange: &Exchange,
        pass: &Pass,
        slicing: u64,
    ) -> Result<(), Error> {
        let sweeping = self.sweeping(pass);
        self.claim(memory, |view, first| self.swap_beside(view, exchange, &sweeping, slicing, first))
    }

    fn weigh(&self, memory: &mut Memory, stored: u64, question: &Question) -> Result<Vec<f64>, Error> {
        self.visit(memory, |view| marginals::marginals(&self.kernels, self.thread_pool, view, stored, question))
    }

    fn expect(&self, memory: &mut Memory, layout: &Layout, terms: &[Term]) -> Result<Vec<f64>, Error> {
        self.sum_terms(memory, layout, terms)
    }

    fn image(
        &self,
        memory: &mut Memory,
        layout: &Layout,
        terms: &[Term],
        coefficients: &[f64],
    ) -> Result<Memory, Error> {
        // Fresh memory holds zeros.
        let mut image = self.allocate(layout.width)?;
        self.visit(&mut image, |view| self.add_terms(memory, layout, terms, coefficients, view))??;
        Ok(image)
    }

    fn undo(&self, [state, image]: [&mut Memory; 2], pass: &Pass, gradient: &mut [f64]) -> Result<(), Error> {
        let sweeping = self.sweeping(pass);
        self.visit(image, |second| self.visit(state, |view| sweeping.undo(view, second, gradient)))?
    }

    fn pick(&self, memory: &Memory, offsets: &[u64]) -> Result<Vec<Complex64>, Error> {
        let Kernels { precision, lane_bits, .. } = self.kernels;
        Ok(offsets.iter().map(|&offset| precision.read(memory.lines(), lane_bits, offset as usize)).collect())
    }

    fn load(&self, memory: &mut Memory, stored: u64, qubits: u32, read: Read) -> Result<io::Result<()>, Error> {
        self.visit(memory, |view| self.read_spans(view, stored, qubits, read))
    }

    fn store(&self, memory: &mut Memory, order: &Order, write: Write) -> Result<io::Result<()>, Error> {
        self.visit(memory, |view| self.write_spans(view, order, write))
    }
}
