//! States in the memory of GPUs, one for each rank. This has run only in emulation, never on a GPU.
//!
//! Each rank is a group of its own, so it holds whole slabs, one after another. Work is queued and the host goes on: it
//! prepares a pass while the one before runs, and waits only for sums, for files and for messages.

mod abi;
mod card;
mod exchange;
mod marginals;
mod moves;
mod pass;
mod pauli;
mod program;
mod queue;
mod registers;
mod tasks;

use std::io;

use allhands::cudarc::driver::DriverError;
use num_complex::Complex64;

use abi::WARP_BITS;
pub(crate) use card::{Card, Cards};
use queue::{Buffer, Grid, Queue};

use crate::Error;
use crate::agree::all_succeed;
use crate::bits::{Condition, low};
use crate::plan::{Exchange, Layout, Pass};
use crate::precision::Line;
use crate::state::{Engine, Environment, Order, Question, Read, Team, Term, Write};

/// From this many positions the host waits for a pass before it queues the next, so that progress is reported truly.
const PACED_BITS: u32 = 27;
/// One launch adds up at most this many rows of sums.
const FOLDED_ROWS: u64 = 64;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        allhands::Error::from(error).into()
    }
}

pub(crate) struct Gpu<'a> {
    env: &'a Environment<'a>,
    card: &'a Card,
    queue: Queue,
}

impl<'a> Gpu<'a> {
    pub fn new(env: &'a Environment<'a>, card: &'a Card) -> Result<Self, Error> {
        Ok(Self { env, card, queue: Queue::new(card.context.new_stream()?) })
    }

    fn bytes(&self, amplitudes: u64) -> usize {
        amplitudes as usize * self.env.precision.amplitude_bytes()
    }

    /// The positions within a slab.
    fn near(&self) -> u64 {
        low(self.env.block_bits())
    }

    /// The first index of each of this rank's slabs that has no bit outside `mask`.
    fn slabs(&self, mask: u64) -> impl Iterator<Item = u64> {
        let slabs = self.env.team.map_or(0..1, |Team { comm, partition }| partition.blocks[comm.rank()].clone());
        slabs.map(|slab| slab << self.env.block_bits()).filter(move |slab| slab & !mask == 0)
    }

    /// How many bytes into its memory this rank holds the amplitude at `index`.
    fn offset(&self, index: u64) -> usize {
        self.bytes(self.env.offset(index).expect("the index is in one of this rank's slabs"))
    }

    fn address(&self, memory: &Buffer, index: u64) -> u64 {
        memory.address + self.offset(index) as u64
    }

    /// Zeros: a row of `columns` sums for each warp of the largest grid that adds sums.
    fn warp_sums(&self, threads: u32, columns: usize) -> Result<Buffer, Error> {
        self.queue
            .zeros((self.card.resident_blocks as usize * (threads as usize >> WARP_BITS)) * columns * size_of::<f64>())
    }

    /// Adds up the rows of `sums`.
    fn totals(&self, sums: Buffer, columns: usize) -> Result<Vec<f64>, Error> {
        let (width, mut totals) = (columns as u64, vec![0.0; columns]);
        let mut rows = (sums.bytes.len() / size_of_val(&totals[..])) as u64;
        while rows > 1 {
            let (count, kept) = (rows * width, rows.div_ceil(FOLDED_ROWS) * width);
            // SAFETY: the kernel reads the `count` numbers that the buffer starts with, and writes fewer.
            unsafe { self.queue.launch(&self.card.fold, Grid::covering(kept), &sums.address, &[count, kept]) }?;
            rows = kept / width;
        }
        self.queue.read(&sums, &mut totals)?;
        Ok(totals)
    }
}

/// The driver takes back freed memory only when the host waits, and the next run must find it free.
impl Drop for Gpu<'_> {
    fn drop(&mut self) {
        self.card.context.record_err(self.queue.wait());
    }
}

impl Engine for Gpu<'_> {
    type Memory = Buffer;

    fn env(&self) -> &Environment<'_> {
        self.env
    }

    fn allocate(&self, width: u32) -> Result<Buffer, Error> {
        match self.env.team {
            // Another program may have taken the memory since it was counted.
            Some(Team { comm, partition }) => {
                all_succeed(comm, self.queue.allocate(self.bytes(partition.amplitudes(comm.rank()))))
            }
            None => self.queue.allocate(self.bytes(1 << width)),
        }
    }

    fn widen(&self, memory: &mut Buffer, width: u32) -> Result<(), Error> {
        if memory.bytes.len() < self.bytes(1 << width) {
            let narrow = std::mem::replace(memory, self.allocate(width)?);
            self.copy(&narrow, memory)?;
        }
        Ok(())
    }

    fn write_ground_state(&self, memory: &mut Buffer) -> Result<(), Error> {
        let mut run = vec![Line::ZERO; self.env.precision.lines(1 << self.env.geometry.run_bits)];
        self.env.precision.write(&[Complex64::ONE], 0, &mut run);
        self.queue.write(&run, memory, 0)
    }

    fn copy(&self, from: &Buffer, to: &mut Buffer) -> Result<(), Error> {
        if to.bytes.len() < from.bytes.len() {
            *to = self.queue.allocate(from.bytes.len())?;
        }
        Ok(self.queue.stream.memcpy_dtod(&from.bytes, &mut to.bytes)?)
    }

    fn pass(&self, memory: &mut Buffer, pass: &Pass) -> Result<(), Error> {
        let launches = self.prepare(pass)?;
        if (pass.stored | pass.tile).count_ones() >= PACED_BITS {
            self.queue.wait()?;
        }
        self.sweep(memory, pass, &launches, Condition::default())
    }

    fn exchange(&self, memory: &mut Buffer, exchange: &Exchange) -> Result<(), Error> {
        self.swap(memory, exchange, 0, |_, _| Ok(()))
    }

    fn exchange_beside_pass(
        &self,
        memory: &mut Buffer,
        exchange: &Exchange,
        pass: &Pass,
        slicing: u64,
    ) -> Result<(), Error> {
        let launches = self.prepare(pass)?;
        self.swap(memory, exchange, slicing, |memory, slice| self.sweep(memory, pass, &launches, slice))
    }

    fn weigh(&self, memory: &mut Buffer, stored: u64, question: &Question) -> Result<Vec<f64>, Error> {
        self.marginals(memory, stored, question)
    }

    fn expect(&self, memory: &mut Buffer, layout: &Layout, terms: &[Term]) -> Result<Vec<f64>, Error> {
        self.sum_terms(memory, layout, terms)
    }

    fn image(
        &self,
        memory: &mut Buffer,
        layout: &Layout,
        terms: &[Term],
        coefficients: &[f64],
    ) -> Result<Buffer, Error> {
        let mut image = self.allocate(layout.width)?;
        self.queue.stream.memset_zeros(&mut image.bytes)?;
        self.add_terms(memory, layout, terms, coefficients, &mut image)?;
        Ok(image)
    }

    fn undo(&self, [state, image]: [&mut Buffer; 2], pass: &Pass, gradient: &mut [f64]) -> Result<(), Error> {
        self.sweep_back(state, image, pass, gradient)
    }

    fn pick(&self, memory: &Buffer, offsets: &[u64]) -> Result<Vec<Complex64>, Error> {
        let mut parts = vec![[0.0; 2]; offsets.len()];
        if !offsets.is_empty() {
            let (count, indices) = (offsets.len() as u64, self.queue.upload(offsets)?);
            let found = self.queue.allocate(size_of_val(&parts[..]))?;
            let words = [indices.address, count, found.address];
            // SAFETY: the offsets are into `memory`, and there is room for two numbers for each.
            unsafe { self.queue.launch(&self.card.pick, Grid::covering(count), &memory.address, &words) }?;
            self.queue.read(&found, &mut parts)?;
        }
        Ok(parts.into_iter().map(|[re, im]| Complex64::new(re, im)).collect())
    }

    fn load(&self, memory: &mut Buffer, stored: u64, qubits: u32, read: Read) -> Result<io::Result<()>, Error> {
        self.read_spans(memory, stored, qubits, read)
    }

    fn store(&self, memory: &mut Buffer, order: &Order, write: Write) -> Result<io::Result<()>, Error> {
        self.write_spans(memory, order, write)
    }
}
