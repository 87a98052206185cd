//! Carries out exchange schedules through buffers in host memory.

use super::Cpu;
use super::view::View;
use crate::Error;
use crate::bits::{Condition, low, subsets};
use crate::plan::Exchange;
use crate::precision::Line;
use crate::state::{ExchangeSchedule, Step};

impl Cpu<'_> {
    /// Exchanges the amplitudes that meet `slice`, which nothing else may use meanwhile.
    pub(super) fn exchange_slice(&self, view: &View, exchange: &Exchange, slice: Condition) -> Result<(), Error> {
        let schedule = self.env.exchange_schedule(exchange, slice);
        self.run_schedule(view, &schedule, |index, partner| {
            let (starts, length) = self.stretches(view, schedule.inside, index);
            for (start, stretch) in starts.zip(partner.chunks(length)) {
                // SAFETY: the stretch is in one of this rank's blocks, and in the slice.
                unsafe { start.copy_from_nonoverlapping(stretch.as_ptr(), length) };
            }
        })
    }

    /// The starts of the contiguous parts of the chunk at `index`, and their length in lines.
    fn stretches(&self, view: &View, inside: u64, index: u64) -> (impl Iterator<Item = *mut Line>, usize) {
        let contiguous = inside.trailing_ones();
        let starts = subsets(inside & !low(contiguous)).map(move |part| view.blocks.address(index | part).cast());
        (starts, self.lines(1 << contiguous))
    }

    /// Calls `deliver` with the index of each of this rank's chunks, and the contents of its partner as they were
    /// before any call. Nothing else may write the chunks meanwhile.
    pub(super) fn run_schedule(
        &self,
        view: &View,
        schedule: &ExchangeSchedule,
        mut deliver: impl FnMut(u64, &[Line]),
    ) -> Result<(), Error> {
        let Some(team) = self.env.team else { return Ok(()) };
        let mut buffers = [Vec::new(), Vec::new()];
        for step in self.env.steps(schedule) {
            match step {
                Step::Pack { index, buffer } => {
                    let (starts, length) = self.stretches(view, schedule.inside, index);
                    buffers[buffer].clear();
                    for start in starts {
                        // SAFETY: the stretch is in one of this rank's blocks, and nothing writes it meanwhile.
                        buffers[buffer].extend_from_slice(unsafe { std::slice::from_raw_parts(start, length) });
                    }
                }
                Step::SendRecv { peer, sent, received } => {
                    let [outgoing, incoming] = &mut buffers;
                    incoming.resize(self.lines(received), Line::ZERO);
                    team.comm.send_recv(&outgoing[..self.lines(sent)], peer, &mut incoming[..], peer)?;
                }
                Step::Deliver { index, buffer } => deliver(index, &buffers[buffer]),
            }
        }
        Ok(())
    }
}
