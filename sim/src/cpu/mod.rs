//! States in the hosts' memory, worked on by their cores. The ranks of a group work directly in each other's blocks.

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
use crate::state::{Engine, Environment, FileOrder, Marginals, Partition, Read, Team, Traversal, Write};

/// Waking the threads pays for work on about 2^this amplitudes or more.
const THREADED_BITS: u32 = 18;
/// In a state of up to 2^this vectors, planning takes longer than it saves.
const UNPLANNED_VECTOR_BITS: u32 = 8;

pub(crate) enum Memory {
    /// The whole state, which grows as qubits join.
    Private(Vec<Line>),
    /// This rank's blocks followed by a line for [`View::tile_counter`], and that counter's value between passes.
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

    /// Lends `work` the group's memory. The ranks synchronise before and after, so none is in another call meanwhile.
    fn with_view<R>(&self, memory: &mut Memory, work: impl FnOnce(&View) -> R) -> Result<R, Error> {
        let bytes = self.kernels.precision.amplitude_bytes();
        let (Memory::Partitioned(shared, _), Some(Team { comm, partition })) = (&mut *memory, self.env.team) else {
            return Ok(work(&View::whole(memory.lines_mut().as_mut_ptr().cast(), bytes, &AtomicU64::new(0))));
        };
        comm.window_raw(shared, |window| {
            // All addresses are computed from this rank's partition, while each peer sized its buffer by its own.
            let group = partition.group(comm.rank());
            let length = |rank| window.part(rank).map(|part| part.len());
            if group.iter().any(|&rank| length(rank) != Some(self.part_lines(partition, rank))) {
                return Err(Error::DifferentPlans);
            }
            let part = |rank| window.part(rank).expect("the group's parts were checked").cast::<Line>();
            let last_line = self.part_lines(partition, group[0]) - 1;
            // SAFETY: the first part ends in a line that the group uses only as this atomic while the window is open.
            let counter = unsafe { part(group[0]).add(last_line).cast::<AtomicU64>().as_ref() };
            Ok(work(&View::partitioned(partition, comm.rank(), |rank| part(rank).as_ptr().cast(), bytes, counter)))
        })?
    }

    /// As [`Self::with_view`], for `work` that takes the tile counter's value and returns how far it advanced.
    fn with_tiles(
        &self,
        memory: &mut Memory,
        work: impl FnOnce(&View, u64) -> Result<u64, Error>,
    ) -> Result<(), Error> {
        let first = if let Memory::Partitioned(_, counter) = memory { *counter } else { 0 };
        let count = self.with_view(memory, |view| work(view, first))??;
        if let Memory::Partitioned(_, counter) = memory {
            *counter += count;
        }
        Ok(())
    }
}

impl Engine for Cpu<'_> {
    type Memory = Memory;

    fn env(&self) -> &Environment<'_> {
        self.env
    }

    /// Fresh memory is zeroed in any case.
    fn allocate(&self, width: u32, _zeroed: bool) -> Result<Memory, Error> {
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
        let run = &mut memory.lines_mut()[..self.lines(1 << self.env.geometry.run_bits)];
        run.fill(Line::ZERO);
        self.kernels.precision.write(&[Complex64::ONE], 0, run);
        Ok(())
    }

    fn copy(&self, from: &Memory, to: &mut Memory) -> Result<(), Error> {
        match (from, to) {
            (Memory::Partitioned(source, source_counter), Memory::Partitioned(lines, counter)) => {
                lines.copy_from_slice(source);
                *counter = *source_counter;
            }
            (_, Memory::Private(lines)) => from.lines().clone_into(lines),
            _ => unreachable!("an engine's states are all partitioned or all private"),
        }
        Ok(())
    }

    fn apply_unplanned(&self, memory: &mut Memory, ops: &[Op], layout: &mut Layout, gain: &mut f64) -> bool {
        let is_small = layout.width <= self.env.geometry.tile_bits.min(self.kernels.lane_bits + UNPLANNED_VECTOR_BITS);
        let (Memory::Private(lines), true) = (memory, is_small) else { return false };
        self.kernels.apply_unplanned(lines, ops, layout, gain);
        true
    }

    fn pass(&self, memory: &mut Memory, pass: &Pass) -> Result<(), Error> {
        let pass = self.compile(pass);
        self.with_tiles(memory, |view, first| Ok(pass.run(view, Condition::default(), first)))
    }

    fn exchange(&self, memory: &mut Memory, exchange: &Exchange, next: Option<(&Pass, u64)>) -> Result<(), Error> {
        let next = next.map(|(pass, slicing)| (self.compile(pass), slicing));
        self.with_tiles(memory, |view, first| match &next {
            Some((pass, slicing)) => self.exchange_beside(view, exchange, pass, *slicing, first),
            None => self.exchange_slice(view, exchange, Condition::default()).map(|()| 0),
        })
    }

    fn adjoint_pass(&self, [state, adjoint]: [&mut Memory; 2], pass: &Pass, gradient: &mut [f64]) -> Result<(), Error> {
        let pass = self.compile(pass);
        self.with_view(adjoint, |adjoint| self.with_view(state, |view| pass.run_adjoint(view, adjoint, gradient)))?
    }

    fn probabilities(&self, memory: &mut Memory, stored: u64, query: &Marginals) -> Result<Vec<f64>, Error> {
        self.with_view(memory, |view| marginals::probabilities(&self.kernels, self.thread_pool, view, stored, query))
    }

    fn traverse(&self, state: &mut Memory, terms: &Traversal, product: Option<&mut Memory>) -> Result<Vec<f64>, Error> {
        self.with_view(state, |view| match product {
            Some(product) => {
                self.with_view(product, |product| self.run_traversal(view, terms, Some(&product.blocks)))?
            }
            None => self.run_traversal(view, terms, None),
        })?
    }

    fn amplitudes(&self, memory: &Memory, offsets: &[u64]) -> Result<Vec<Complex64>, Error> {
        let Kernels { precision, lane_bits, .. } = self.kernels;
        Ok(offsets.iter().map(|&offset| precision.read(memory.lines(), lane_bits, offset as usize)).collect())
    }

    fn load(&self, memory: &mut Memory, stored: u64, qubits: u32, read: Read) -> Result<io::Result<()>, Error> {
        self.with_view(memory, |view| self.read_spans(view, stored, qubits, read))
    }

    fn store(&self, memory: &mut Memory, order: &FileOrder, write: Write) -> Result<io::Result<()>, Error> {
        self.with_view(memory, |view| self.write_spans(view, order, write))
    }
}
