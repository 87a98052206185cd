//! States in the memory of GPUs, one for each rank. This has run only in emulation, never on a GPU.
//!
//! Each rank is a group of its own, so it holds whole slabs, one after another. Work is queued and the host goes on: it
//! prepares a pass while the one before runs, and waits only for sums, for files and for messages.

mod abi;
mod card;
mod exchange;
mod marginals;
mod pass;
mod pauli;
mod program;
mod queue;
mod registers;
mod tasks;
mod transfer;

use std::io;

use allhands::cudarc::driver::DriverError;
use num_complex::Complex64;

use abi::WARP_BITS;
pub(crate) use card::{Card, Cards};
use queue::{Buffer, Grid, Queue};

use crate::Error;
use crate::agree::all_succeed;
use crate::bits::Condition;
use crate::plan::{Exchange, Pass};
use crate::precision::Line;
use crate::state::{Engine, Environment, FileOrder, Marginals, Read, Region, Traversal, Write};

/// From this many positions the host waits for a pass before it queues the next, so that progress is reported truly.
const PACED_BITS: u32 = 27;
/// One launch adds up at most this many rows of sums.
const ROWS_PER_SUM: u64 = 64;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        allhands::Error::from(error).into()
    }
}

pub(crate) struct Gpu<'a> {
    env: &'a Environment<'a>,
    card: &'a Card,
    region: Region,
    queue: Queue,
}

impl<'a> Gpu<'a> {
    pub fn new(env: &'a Environment<'a>, card: &'a Card) -> Result<Self, Error> {
        Ok(Self { env, card, region: env.region(), queue: Queue::new(card.context.new_stream()?) })
    }

    fn bytes(&self, amplitudes: u64) -> usize {
        amplitudes as usize * self.env.precision.amplitude_bytes()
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
            let (count, kept) = (rows * width, rows.div_ceil(ROWS_PER_SUM) * width);
            // SAFETY: the kernel reads the `count` numbers that the buffer starts with, and writes fewer.
            unsafe { self.queue.launch(&self.card.sum_rows, Grid::covering(kept), &sums.address, &[count, kept]) }?;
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

    fn allocate(&self, width: u32, zeroed: bool) -> Result<Buffer, Error> {
        let amplitudes = self.env.team.map_or(1 << width, |team| team.partition.amplitudes(team.comm.rank()));
        let memory = (if zeroed { Queue::zeros } else { Queue::allocate })(&self.queue, self.bytes(amplitudes));
        // Another program may have taken one rank's memory since it was counted.
        if let Some(team) = self.env.team { all_succeed(team.comm, memory) } else { memory }
    }

    fn widen(&self, memory: &mut Buffer, width: u32) -> Result<(), Error> {
        if memory.bytes.len() < self.bytes(1 << width) {
            let narrow = std::mem::replace(memory, self.allocate(width, false)?);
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
        let compiled = self.compile(pass)?;
        if pass.qubits() >= PACED_BITS {
            self.queue.wait()?;
        }
        self.run_pass(&compiled, [memory; 2], Condition::default(), &mut [])
    }

    fn exchange(&self, memory: &mut Buffer, exchange: &Exchange, next: Option<(&Pass, u64)>) -> Result<(), Error> {
        self.exchange_slices(memory, exchange, next)
    }

    fn adjoint_pass(&self, [state, adjoint]: [&mut Buffer; 2], pass: &Pass, gradient: &mut [f64]) -> Result<(), Error> {
        self.run_pass(&self.compile(pass)?, [state, adjoint], Condition::default(), gradient)
    }

    fn probabilities(&self, memory: &mut Buffer, stored: u64, query: &Marginals) -> Result<Vec<f64>, Error> {
        self.marginals(memory, stored, query)
    }

    fn traverse(&self, state: &mut Buffer, terms: &Traversal, product: Option<&mut Buffer>) -> Result<Vec<f64>, Error> {
        self.run_traversal(state, terms, product.as_deref())
    }

    fn amplitudes(&self, memory: &Buffer, offsets: &[u64]) -> Result<Vec<Complex64>, Error> {
        let mut parts = vec![[0.0; 2]; offsets.len()];
        if !offsets.is_empty() {
            let (count, indices) = (offsets.len() as u64, self.queue.upload(offsets)?);
            let found = self.queue.allocate(size_of_val(&parts[..]))?;
            let words = [indices.address, count, found.address];
            // SAFETY: the offsets are into `memory`, and there is room for two numbers for each.
            unsafe { self.queue.launch(&self.card.read_amplitudes, Grid::covering(count), &memory.address, &words) }?;
            self.queue.read(&found, &mut parts)?;
        }
        Ok(parts.into_iter().map(|[re, im]| Complex64::new(re, im)).collect())
    }

    fn load(&self, memory: &mut Buffer, stored: u64, qubits: u32, read: Read) -> Result<io::Result<()>, Error> {
        self.read_spans(memory, stored, qubits, read)
    }

    fn store(&self, memory: &mut Buffer, order: &FileOrder, write: Write) -> Result<io::Result<()>, Error> {
        self.write_spans(memory, order, write)
    }
}
