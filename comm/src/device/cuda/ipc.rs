//! Collectives through CUDA IPC.
//!
//! In each *phase* a rank copies a piece of what it sends to one half of its arena, waits for its stream, and takes part in a
//! barrier; then it reads their halves. That wait also covers its reads of the phase before, so the other half is free.
//!
//! Ranks wait on the host and not for each other's events, because a stream that waits for a dead process cannot be
//! released.

use allhands_transports::Shape;
use allhands_transports::gpu::{Arena, Kernel, Region};

use super::collective::{Outcome, Run, common, deliver};
use super::plan::Plan;

impl Run<'_, '_> {
    pub fn through_ipc(&mut self, plan: &Plan<'_>, kernel: Option<&Kernel>) -> Outcome {
        let (connection, queue, me, size) = (self.connection, self.queue, plan.rank, plan.sends.len());
        let step = self.step(plan, Arena::LEN / 2, if plan.shape == Shape::Broadcast { 1 } else { size });
        let phases = self.longest_anywhere(plan)?.div_ceil(step);
        // Where `from` puts a piece of `len` bytes for `to`.
        let slot = |phase: usize, from: usize, to: usize, len: usize| {
            let half = connection.arena_of(from).piece(phase % 2, Arena::LEN / 2);
            half.piece(if plan.shape == Shape::Broadcast { 0 } else { to }, step).slice(0..len)
        };
        let for_others = plan.sends.iter().enumerate().filter(|&(to, _)| to != me);
        let outgoing: Vec<(usize, Region<'_>)> = match plan.shape {
            Shape::Broadcast => vec![(0, common(for_others.map(|(_, sent)| sent)))],
            Shape::Scatter => for_others.map(|(to, sent)| (to, *sent)).collect(),
        };
        connection.with_arena(self.executor.call, queue, |_| {
            for phase in 0..phases {
                for &(to, sent) in &outgoing {
                    let piece = sent.piece(phase, step);
                    queue.copy(slot(phase, me, to, piece.len()), piece)?;
                }
                self.synchronise()?;
                deliver(queue, plan, kernel, (phase, step), |from, len| slot(phase, from, me, len))?;
            }
            // No rank may reuse its arena while another still reads it.
            if phases > 0 { self.synchronise() } else { Ok(()) }
        })?
    }

    /// Returns once all ranks' streams have done what they have been given.
    fn synchronise(&mut self) -> Outcome {
        self.device.await_event(self.executor.call, &self.queue.mark()?)?;
        Ok(self.executor.barrier()?)
    }
}
