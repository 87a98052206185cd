//! A collective on device buffers that all ranks have agreed on: pick a path, and run the host's algorithm on it.

use std::sync::Arc;

use allhands_transports::Fault;
use allhands_transports::gpu::{Arithmetic, Kernel, Number, Queue, Region, View, on_stream};

use super::Device;
use super::connection::{Choice, Connection};
use super::plan::{Plan, plan};
use crate::algorithms::{Executor, Pattern, Work};
use crate::base::DataType;
use crate::device::Views;
use crate::reduction::Reducer;
use crate::{Algorithm, Error, Op, Result, Transport};

/// What pieces of a buffer are multiples of, so that they stay as aligned as the buffer.
const GRANULE: usize = 256;

/// What a kernel would compute for `reducer`, if there is such a kernel.
pub(super) fn arithmetic(reducer: &Reducer<'_>) -> Option<Arithmetic> {
    let data_type = DataType::from_id(reducer.type_id)?;
    let bits = 8 * data_type.size;
    let number = match data_type {
        DataType::BF16 => Number::Bf16,
        DataType::F16 | DataType::F32 | DataType::F64 => Number::Float(bits),
        DataType::COMPLEX_F32 | DataType::COMPLEX_F64 => Number::Complex(bits / 2),
        _ if data_type.name.starts_with('i') => Number::Signed(bits),
        _ if data_type.name.starts_with('u') => Number::Unsigned(bits),
        _ => return None,
    };
    Some(Arithmetic { number, op: reducer.op()?.name() })
}

pub(super) type Outcome = Result<(), Fault>;

// Lets a failed step on the host end a step on the GPU. It has poisoned the communicator, so the caller still gets its own error.
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::System(error.to_string())
    }
}

/// A collective that all ranks have agreed on.
pub(super) struct Run<'a, 't> {
    pub executor: &'a mut Executor<'t>,
    pub device: &'a Device,
    pub connection: &'a Connection,
    pub queue: &'a Queue,
}

impl Device {
    /// Enqueues `work`, with `views` in place of its buffers.
    pub fn collective(
        self: &Arc<Self>,
        executor: &mut Executor<'_>,
        views: Views<'_>,
        mut work: Work<'_>,
    ) -> Result<()> {
        let (connection, call, has_source) = (self.connect(executor)?, executor.call, views[0].is_some());
        let mut views: Vec<View<'_>> = views.into_iter().flatten().collect();
        let has_target = matches!(views.last(), Some(View::Output(_)));
        let run = |queue: &Queue, regions: &[Region<'_>]| {
            let source = regions.first().filter(|_| has_source).copied().unwrap_or_default();
            let target = regions.last().filter(|_| has_target).copied().unwrap_or_default();
            Run { executor, device: self, connection, queue }.work(&mut work, source, target)
        };
        on_stream(&mut views, run).flatten().map_err(|fault| self.give_up(call, fault))
    }
}

impl Run<'_, '_> {
    fn work(&mut self, work: &mut Work<'_>, source: Region<'_>, target: Region<'_>) -> Outcome {
        let (group, operation) = (self.executor.group, self.executor.call.operation);
        let bytes = work.bytes_known_to_all(group.size()).unwrap_or(source.len().max(target.len()));
        let Choice { path, names_algorithm } = self.connection.choose(operation, bytes);
        tracing::debug!("rank {}: {operation} of {bytes} bytes on a GPU takes {path}", group.rank);
        group.tracer.note_whole(Some(path), bytes, || "on a GPU".into());
        let reducer = match work.pattern {
            Pattern::Reduce { reducer, .. }
            | Pattern::ReduceScatter { reducer, .. }
            | Pattern::Scan { reducer, .. } => Some(reducer),
            _ => None,
        };
        let (arithmetic, transport) = (reducer.as_ref().and_then(arithmetic), path.transport);
        let direct = plan(group, work, Algorithm::Direct, [source, target]);
        if transport == Transport::Nccl
            && !names_algorithm
            && let Some(call) = super::nccl::own_call(work, arithmetic, &direct[0])
        {
            return self.by_one_nccl_call(call);
        }
        let arithmetic = arithmetic.filter(|_| self.connection.has_kernels);
        if transport == Transport::Pinned || (reducer.is_some() && arithmetic.is_none()) {
            return self.through_pinned(work, &direct[0]);
        }
        let kernel = arithmetic.map(|arithmetic| Kernel::new(self.queue.context(), arithmetic)).transpose()?;
        // The other reductions of a single operand are copies.
        let is_logical =
            matches!(reducer.and_then(|reducer| reducer.op()), Some(Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor));
        let rounds = if path.algorithm == Algorithm::Direct {
            direct
        } else {
            plan(group, work, path.algorithm, [source, target])
        };
        rounds.iter().try_for_each(|round| {
            let kernel = kernel.as_ref().filter(|_| round.unit.is_some());
            match transport {
                _ if group.size() == 1 => {
                    Ok(deliver(self.queue, round, kernel.filter(|_| is_logical), (0, usize::MAX), |_, _| {
                        Region::default()
                    })?)
                }
                Transport::Nccl => self.through_nccl(round, kernel),
                _ => self.through_ipc(round, kernel),
            }
        })
    }

    /// The bytes of each region of `plan` that move at a time, if `capacity` bytes must hold that much of `regions` of them. It is
    /// the same on all ranks.
    pub fn step(&self, plan: &Plan<'_>, capacity: usize, regions: usize) -> usize {
        let granule = plan.unit.filter(|&unit| !GRANULE.is_multiple_of(unit)).unwrap_or(GRANULE);
        ((capacity / regions).min(self.executor.group.job.settings.max_transfer) / granule).max(1) * granule
    }

    /// The bytes of the longest region that any rank has in this round.
    pub fn longest_anywhere(&mut self, plan: &Plan<'_>) -> Result<usize> {
        Ok(self.executor.all_gather(longest(plan))?.into_iter().max().unwrap_or_default())
    }
}

/// The bytes of this rank's longest region.
pub(super) fn longest(plan: &Plan<'_>) -> usize {
    plan.sends.iter().chain(&plan.receives).map(|region| region.len()).max().unwrap_or_default()
}

/// The region that all of `regions` are, unless they are empty.
pub(super) fn common<'a>(regions: impl IntoIterator<Item = &'a Region<'a>>) -> Region<'a> {
    regions.into_iter().copied().find(|region| !region.is_empty()).unwrap_or_default()
}

/// Enqueues the `index`th piece of what this rank receives: a copy of each rank's data, or the fold of them all.
/// `arrived` gives where another rank's piece of so many bytes lies.
pub(super) fn deliver<'a>(
    queue: &Queue,
    plan: &Plan<'a>,
    kernel: Option<&Kernel>,
    (index, step): (usize, usize),
    arrived: impl Fn(usize, usize) -> Region<'a>,
) -> Result<(), Fault> {
    let targets = plan.receives.iter().map(|region| region.piece(index, step)).enumerate();
    let mut pairs = targets.filter(|(_, target)| !target.is_empty()).map(|(from, target)| match from == plan.rank {
        true => (target, plan.sends[from].piece(index, step)),
        false => (target, arrived(from, target.len())),
    });
    match kernel {
        Some(kernel) => {
            let sources: Vec<Region<'_>> = pairs.map(|(_, source)| source).collect();
            kernel.launch(queue, common(&plan.receives).piece(index, step), &sources)
        }
        None => pairs.try_for_each(|(target, source)| queue.copy(target, source)),
    }
}
