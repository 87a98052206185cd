//! Collectives through NCCL: one of its own where it has the call, and else grouped sends and receives.

use allhands_transports::gpu::nccl::{Call, Reduction};
use allhands_transports::gpu::{Arena, Arithmetic, Kernel, Region};

use super::collective::{Outcome, Run, deliver, longest};
use super::plan::Plan;
use crate::Operation;
use crate::algorithms::{Parts, Pattern, Work};

/// The call that does all of `work`, if NCCL has one.
pub(super) fn own_call<'a>(work: &Work<'_>, arithmetic: Option<Arithmetic>, plan: &Plan<'a>) -> Option<Call<'a>> {
    let Plan { source, target, .. } = *plan;
    let reduction = || Reduction::of(arithmetic?);
    Some(match work.pattern {
        Pattern::Broadcast { root, .. } => Call::Broadcast { data: target, root },
        Pattern::Gather { parts: Parts::Even(_), root: None, .. } => {
            Call::AllGather { source: plan.sends[plan.rank], target }
        }
        Pattern::Reduce { root, .. } => Call::Reduce { source, target, reduction: reduction()?, root },
        Pattern::ReduceScatter { parts: Parts::Even(_), .. } => {
            Call::ReduceScatter { source, target: plan.receives[plan.rank], reduction: reduction()? }
        }
        _ => return None,
    })
}

impl Run<'_, '_> {
    /// Puts `calls` on the stream. All ranks start the same number of groups.
    fn start<'a>(&mut self, calls: impl IntoIterator<Item = Call<'a>>) -> Outcome {
        self.barrier_among_threads()?;
        self.device.start_nccl(self.executor.call, self.queue, calls)?;
        self.barrier_among_threads()
    }

    /// Thread ranks take a barrier before and after a launch. Allocating, freeing or loading a module can wait for the kernels on
    /// all GPUs of the process and keep other threads from launching, so none may do that while only some have launched.
    fn barrier_among_threads(&mut self) -> Outcome {
        if self.executor.group.links.ranks_are_threads() {
            self.executor.barrier()?;
        }
        Ok(())
    }

    pub fn by_one_nccl_call(&mut self, call: Call<'_>) -> Outcome {
        let (connection, queue) = (self.connection, self.queue);
        connection.with_arena(self.executor.call, queue, |_| self.start([call]))?
    }

    /// Data that is folded, or that would overwrite what is being sent, arrives in the arena, a piece at a time.
    pub fn through_nccl(&mut self, plan: &Plan<'_>, kernel: Option<&Kernel>) -> Outcome {
        let (connection, queue, call, size) = (self.connection, self.queue, self.executor.call, plan.sends.len());
        let others = || (0..size).filter(|&rank| rank != plan.rank);
        let step = self.step(plan, Arena::LEN, size);
        let goes_in_pieces = match self.executor.call.operation {
            // Both ends must cut a part alike, and only one of them may be working in place.
            Operation::AllToAll if longest(plan) > step => {
                self.executor.all_gather(u8::from(plan.source == plan.target))?.contains(&1)
            }
            Operation::AllToAll => plan.source == plan.target,
            _ => kernel.is_some(),
        };
        let round = |arena: Region<'_>| -> Outcome {
            if !goes_in_pieces {
                let sends = others().map(|to| Call::Send { data: plan.sends[to], to });
                self.start(sends.chain(others().map(|from| Call::Receive { data: plan.receives[from], from })))?;
                return queue.copy(plan.receives[plan.rank], plan.sends[plan.rank]);
            }
            let slot = |from: usize, len: usize| arena.piece(from, step).slice(0..len);
            (0..longest(plan).div_ceil(step).max(1)).try_for_each(|index| {
                let send = |to: usize| Call::Send { data: plan.sends[to].piece(index, step), to };
                let receive = |from: usize| Call::Receive {
                    data: slot(from, plan.receives[from].piece(index, step).len()),
                    from,
                };
                self.start(others().map(send).chain(others().map(receive)))?;
                deliver(queue, plan, kernel, (index, step), slot)
            })
        };
        connection.with_arena(call, queue, round)?
    }
}
