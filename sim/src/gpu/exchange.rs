//! Carries out exchange schedules, on a queue of their own so that passes can run beside them.

use num_complex::Complex64;

use super::Gpu;
use super::queue::{Buffer, Queue};
use super::transfer::Digits;
use crate::Error;
use crate::bits::{Condition, bit, ones, subsets};
use crate::plan::{Exchange, Pass};
use crate::state::{ExchangeSchedule, Step};

/// A higher priority than the passes'. Messages then get multiprocessors as soon as some blocks of a pass have ended.
const PRIORITY: i32 = -1;
/// The host waits after this many messages. With a full queue it would block in the driver, where no timeout reaches.
const MESSAGES_AHEAD: usize = 16;

/// A second queue, with two buffers. It starts after the engine's queue, which in turn waits for it once it is dropped.
pub(super) struct Exchanger<'a> {
    gpu: &'a Gpu<'a>,
    pub queue: Queue,
    buffers: [Buffer; 2],
    in_flight: usize,
}

impl Drop for Exchanger<'_> {
    fn drop(&mut self) {
        self.gpu.card.context.record_err(self.gpu.queue.stream.join(&self.queue.stream));
    }
}

impl<'a> Exchanger<'a> {
    /// For chunks with the positions `inside`.
    pub fn new(gpu: &'a Gpu<'a>, inside: u64) -> Result<Self, Error> {
        let queue = Queue::new(gpu.card.context.new_stream_with_priority(PRIORITY)?);
        let bytes = gpu.bytes(1 << inside.count_ones());
        let buffers = [queue.allocate(bytes)?, queue.allocate(bytes)?];
        queue.stream.join(&gpu.queue.stream)?;
        Ok(Self { gpu, queue, buffers, in_flight: 0 })
    }

    /// Calls `deliver` with the queue, the index of each of this rank's chunks, and the address of its partner as that
    /// was before any call.
    pub fn run_schedule(
        &mut self,
        memory: &Buffer,
        schedule: &ExchangeSchedule,
        mut deliver: impl FnMut(&Queue, u64, u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (gpu, packing) = (self.gpu, packing(schedule.inside));
        let Some(team) = gpu.env.team else { return Ok(()) };
        for step in gpu.env.steps(schedule) {
            match step {
                Step::Pack { index, buffer } => {
                    let ends = [gpu.address(memory, index), self.buffers[buffer].address];
                    // SAFETY: the chunk is within a slab and fills the buffer. Passes meanwhile are at other slices.
                    unsafe { gpu.copy_permuted(&self.queue, &packing, ends, Complex64::ONE) }?;
                }
                Step::SendRecv { peer, sent, received } => {
                    let [outgoing, incoming] = &mut self.buffers;
                    let mut incoming = incoming.bytes.slice_mut(..gpu.bytes(received));
                    team.comm.send_recv(&outgoing.bytes.slice(..gpu.bytes(sent)), peer, &mut incoming, peer)?;
                    self.in_flight += 1;
                    if self.in_flight == MESSAGES_AHEAD {
                        self.wait()?;
                    }
                }
                Step::Deliver { index, buffer } => deliver(&self.queue, index, self.buffers[buffer].address)?,
            }
        }
        Ok(())
    }

    /// Waits for the messages so far, unless a peer dies or times out. A later wait for the GPU then cannot hang.
    pub fn wait(&mut self) -> Result<(), Error> {
        self.in_flight = 0;
        Ok(self.gpu.env.team.map_or(Ok(()), |team| allhands::gpu::wait(team.comm, &self.queue.stream))?)
    }
}

/// From the positions `inside` to a contiguous buffer.
fn packing(inside: u64) -> Digits {
    [ones(inside).map(bit).collect(), (0..inside.count_ones()).map(bit).collect()]
}

impl Gpu<'_> {
    /// See [`Engine::exchange`](crate::state::Engine::exchange).
    pub(super) fn exchange_slices(
        &self,
        memory: &Buffer,
        exchange: &Exchange,
        next: Option<(&Pass, u64)>,
    ) -> Result<(), Error> {
        let (pass, mask) = (next.map(|next| self.compile(next.0)).transpose()?, next.map_or(0, |next| next.1));
        let inside = self.env.exchange_schedule(exchange, Condition { mask, value: 0 }).inside;
        let (mut exchanger, mut unpacking) = (Exchanger::new(self, inside)?, packing(inside));
        unpacking.reverse();
        for slice in subsets(mask).map(|value| Condition { mask, value }) {
            exchanger.run_schedule(memory, &self.env.exchange_schedule(exchange, slice), |queue, index, partner| {
                // SAFETY: the chunk is within a slab and fills the buffer. Passes meanwhile are at other slices.
                unsafe { self.copy_permuted(queue, &unpacking, [partner, self.address(memory, index)], Complex64::ONE) }
            })?;
            self.queue.stream.join(&exchanger.queue.stream)?;
            pass.iter().try_for_each(|pass| self.run_pass(pass, [memory; 2], slice, &mut []))?;
        }
        exchanger.wait()
    }
}
