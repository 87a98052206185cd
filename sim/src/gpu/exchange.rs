//! Carries out trades, on a queue of their own so that passes can run beside them.

use num_complex::Complex64;

use super::Gpu;
use super::moves::Digits;
use super::queue::{Buffer, Queue};
use crate::Error;
use crate::bits::{Condition, bit, ones, subsets};
use crate::plan::Exchange;
use crate::state::{ExchangeSchedule, Step};

/// Lower numbers come first. Messages then get multiprocessors as a pass's blocks end, and not after the last of them.
const PRIORITY: i32 = -1;
/// The host waits after this many messages. With a full queue it would block in the driver, where no timeout reaches.
const MESSAGES_AHEAD: usize = 16;

/// The second queue. It starts after all that is in the first, and the first goes on after all that is in it.
pub(super) struct Courier<'a> {
    gpu: &'a Gpu<'a>,
    pub queue: Queue,
    buffers: [Buffer; 2],
    unconfirmed: usize,
}

impl Drop for Courier<'_> {
    fn drop(&mut self) {
        self.gpu.card.context.record_err(self.gpu.queue.stream.join(&self.queue.stream));
    }
}

impl<'a> Courier<'a> {
    /// For chunks with the positions `inside`.
    pub fn new(gpu: &'a Gpu<'a>, inside: u64) -> Result<Self, Error> {
        let queue = Queue::new(gpu.card.context.new_stream_with_priority(PRIORITY)?);
        let bytes = gpu.bytes(1 << inside.count_ones());
        let buffers = [queue.allocate(bytes)?, queue.allocate(bytes)?];
        queue.stream.join(&gpu.queue.stream)?;
        Ok(Self { gpu, queue, buffers, unconfirmed: 0 })
    }

    /// Calls `receive` with the queue, the index of each of this rank's chunks, and the address of its partner as that
    /// was before any call.
    pub fn trade(
        &mut self,
        memory: &Buffer,
        trade: &ExchangeSchedule<impl Fn(u64) -> u64>,
        mut receive: impl FnMut(&Queue, u64, u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (gpu, packing) = (self.gpu, packing(trade.inside));
        let Some(team) = gpu.env.team else { return Ok(()) };
        for step in gpu.env.steps(trade) {
            match step {
                Step::Pack { index, buffer } => {
                    let ends = [gpu.address(memory, index), self.buffers[buffer].address];
                    // SAFETY: the chunk is within a slab and fills the buffer. Passes meanwhile are at other slices.
                    unsafe { gpu.gather(&self.queue, &packing, ends, Complex64::ONE) }?;
                }
                Step::Swap { peer, sent, received } => {
                    let [outgoing, incoming] = &mut self.buffers;
                    let mut incoming = incoming.bytes.slice_mut(..gpu.bytes(received));
                    team.comm.send_recv(&outgoing.bytes.slice(..gpu.bytes(sent)), peer, &mut incoming, peer)?;
                    self.unconfirmed += 1;
                    if self.unconfirmed == MESSAGES_AHEAD {
                        self.confirm()?;
                    }
                }
                Step::Deliver { index, buffer } => receive(&self.queue, index, self.buffers[buffer].address)?,
            }
        }
        Ok(())
    }

    /// Waits for the messages so far, or for a peer's death or the timeout. Other waits then cannot hang.
    pub fn confirm(&mut self) -> Result<(), Error> {
        self.unconfirmed = 0;
        Ok(self.gpu.env.team.map_or(Ok(()), |team| allhands::gpu::wait(team.comm, &self.queue.stream))?)
    }
}

/// From the positions `inside` to a contiguous buffer.
fn packing(inside: u64) -> Digits {
    [ones(inside).map(bit).collect(), (0..inside.count_ones()).map(bit).collect()]
}

impl Gpu<'_> {
    /// Exchanges a slice at a time, and lets `arrived` queue work on each that runs while the next is in flight.
    pub(super) fn swap(
        &self,
        memory: &mut Buffer,
        exchange: &Exchange,
        mask: u64,
        arrived: impl Fn(&mut Buffer, Condition) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let inside = self.env.swapping(exchange, Condition { mask, value: 0 }).inside;
        let (mut courier, mut unpacking) = (Courier::new(self, inside)?, packing(inside));
        unpacking.reverse();
        for slice in subsets(mask).map(|value| Condition { mask, value }) {
            courier.trade(memory, &self.env.swapping(exchange, slice), |queue, index, chunk| {
                // SAFETY: the chunk is within a slab and fills the buffer. Passes meanwhile are at other slices.
                unsafe { self.gather(queue, &unpacking, [chunk, self.address(memory, index)], Complex64::ONE) }
            })?;
            self.queue.stream.join(&courier.queue.stream)?;
            arrived(memory, slice)?;
        }
        courier.confirm()
    }
}
