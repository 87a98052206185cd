//! Collectives through pinned host memory.
//!
//! Each piece of the data is one host collective, on whatever path the host's table gives it, across hosts too. While
//! that runs, the GPU copies the next piece out and the last one in.

use allhands_transports::gpu::{Pinned, Region};
use allhands_transports::{Buffers, Fault, Shape};

use super::collective::{Outcome, Run, common};
use super::plan::Plan;
use crate::Operation;
use crate::algorithms::{Parts, Pattern, Work};

/// The bytes of each of the four blocks. A copy of that much takes many times as long as starting it.
const BLOCK: usize = 4 << 20;

/// The `index`th pieces of `regions`, each with its offset in a block that holds them with no gaps.
fn packed<'a>(regions: &[Region<'a>], index: usize, step: usize) -> Vec<(usize, Region<'a>)> {
    let pieces = regions.iter().map(|region| region.piece(index, step));
    pieces.scan(0, |end, piece| Some((std::mem::replace(end, *end + piece.len()), piece))).collect()
}

fn lens(pieces: &[(usize, Region<'_>)]) -> Vec<usize> {
    pieces.iter().map(|(_, piece)| piece.len()).collect()
}

impl Run<'_, '_> {
    pub fn through_pinned(&mut self, work: &Work<'_>, plan: &Plan<'_>) -> Outcome {
        let (queue, me, size) = (self.queue, plan.rank, plan.sends.len());
        let is_one_array =
            matches!(work.pattern, Pattern::Broadcast { .. } | Pattern::Reduce { .. } | Pattern::Scan { .. });
        let one = |regions| vec![common(regions)];
        let sources = if plan.shape == Shape::Broadcast { one(&plan.sends) } else { plan.sends.clone() };
        let targets = if is_one_array || plan.unit.is_some() { one(&plan.receives) } else { plan.receives.clone() };
        // What a rank merely copies to itself stays on the GPU, though it keeps its room in the blocks.
        let kept = (!is_one_array && plan.unit.is_none()).then_some(me);
        let not_sent = kept.filter(|_| plan.shape == Shape::Scatter);
        if kept.is_some() {
            queue.copy(plan.receives[me], plan.sends[me])?;
        }

        let regions = if is_one_array { 1 } else { size };
        let (step, longest) = (self.step(plan, BLOCK, regions), self.longest_anywhere(plan)?);
        let pieces = longest.div_ceil(step);
        let pair = || {
            (0..pieces.min(2)).map(|_| Pinned::new(queue, step.min(longest) * regions)).collect::<Result<Vec<_>, _>>()
        };
        let (mut outgoing, mut incoming) = (pair()?, pair()?);
        let download = |block: &mut Pinned<'_>, index| -> Result<(), Fault> {
            let mut sent =
                packed(&sources, index, step).into_iter().enumerate().filter(|(to, _)| Some(*to) != not_sent);
            sent.try_for_each(|(_, (offset, piece))| block.download(offset, piece))
        };
        outgoing.first_mut().map(|block| download(block, 0)).transpose()?;
        for index in 0..pieces {
            if index + 1 < pieces {
                download(&mut outgoing[(index + 1) % 2], index + 1)?;
            }
            let (source, target) = (&mut outgoing[index % 2], &mut incoming[index % 2]);
            [&*source, &*target]
                .iter()
                .try_for_each(|block| self.device.await_event(self.executor.call, block.copies()))?;
            let received = packed(&targets, index, step);
            self.on_host(work, source, &lens(&packed(&sources, index, step)), target, &lens(&received))?;
            for (_, &(offset, piece)) in received.iter().enumerate().filter(|(from, _)| Some(*from) != kept) {
                target.upload(offset, piece)?;
            }
        }
        incoming.iter().try_for_each(|block| self.device.await_event(self.executor.call, block.copies()))
    }

    /// Does `work` on blocks that hold pieces of the lengths `sent` and `received`.
    fn on_host(
        &mut self,
        work: &Work<'_>,
        source: &mut Pinned<'_>,
        sent: &[usize],
        target: &mut Pinned<'_>,
        received: &[usize],
    ) -> Outcome {
        let (mut source_len, mut target_len) = (sent.iter().sum::<usize>(), received.iter().sum::<usize>());
        if let Pattern::Scan { .. } = work.pattern {
            // The first rank of an exclusive scan receives nothing, and the last sends nothing.
            source_len = source_len.max(target_len);
            target_len = source_len;
        }
        let (source, target) = (source.bytes(source_len)?, target.bytes(target_len)?);
        let (sends, receives) = (Parts::Counts(sent, 1), Parts::Counts(received, 1));
        let (operation, pattern) = match work.pattern {
            Pattern::ReduceScatter { reducer, .. } => {
                (Operation::ReduceScatterV, Pattern::ReduceScatter { reducer, parts: sends })
            }
            Pattern::Gather { root: None, .. } => {
                (Operation::AllGatherV, Pattern::Gather { parts: receives, root: None })
            }
            Pattern::Gather { root, .. } => (Operation::GatherV, Pattern::Gather { parts: receives, root }),
            Pattern::Scatter { root, .. } => (Operation::ScatterV, Pattern::Scatter { parts: sends, root }),
            Pattern::AllToAll { .. } => (Operation::AllToAllV, Pattern::AllToAll { sends, receives }),
            one_array => (self.executor.call.operation, one_array),
        };
        let buffers = match pattern {
            Pattern::Broadcast { root } => {
                Buffers::InPlace(if root == self.executor.group.rank { source } else { target })
            }
            _ => Buffers::Separate(source, target),
        };
        Ok(self.executor.run_unchecked(operation, pattern.on(buffers))?)
    }
}
