//! A collective on device buffers: agree on the host, pick a path, and run the direct algorithm's rounds on it.

use allhands_transports::gpu::{Arithmetic, Kernel, Number, Queue, Region, View, on_stream};
use allhands_transports::{Buffers, Fault};

use super::connection::{Choice, Connection};
use crate::agreement::{Element, Terms};
use crate::algorithms::{Parts, Plan, Work};
use crate::buffer::Place;
use crate::turn::{Turn, Validated};
use crate::{Algorithm, Communicator, Complex, Error, Op, Operation, Result, Transport, bf16, f16};

/// What pieces of a buffer are multiples of, so that they stay as aligned as the buffer.
const GRANULE: usize = 256;

/// The element types that kernels reduce.
fn numbers() -> [(Element, Number); 18] {
    use Number::{Bf16, Float, Signed, Unsigned};
    macro_rules! numbers {
        ($($type:ty = $number:expr),*) => { [$((Element::of::<$type>(), $number)),*] };
    }
    let word = usize::BITS as usize;
    numbers! {
        f32 = Float(32), f64 = Float(64), f16 = Float(16), bf16 = Bf16,
        Complex<f32> = Number::Complex(32), Complex<f64> = Number::Complex(64),
        i8 = Signed(8), i16 = Signed(16), i32 = Signed(32), i64 = Signed(64), i128 = Signed(128), isize = Signed(word),
        u8 = Unsigned(8), u16 = Unsigned(16), u32 = Unsigned(32), u64 = Unsigned(64), u128 = Unsigned(128),
        usize = Unsigned(word)
    }
}

/// The reduction of `terms`, if kernels have it.
pub(super) fn arithmetic(terms: &Terms<'_>) -> Option<Arithmetic> {
    static NUMBERS: std::sync::LazyLock<[(Element, Number); 18]> = std::sync::LazyLock::new(numbers);
    let op = terms.reduction.filter(|&name| Op::ALL.iter().any(|op| op.name() == name))?;
    Some(Arithmetic { number: NUMBERS.iter().find(|known| known.0.id == terms.element.id)?.1, op })
}

/// Why a step on a GPU ended. An error has poisoned the communicator, and a fault has yet to.
pub(super) enum Stop {
    Fault(Fault),
    Error(Error),
}

pub(super) type Step = Result<(), Stop>;

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// A collective that all ranks have agreed on.
pub(super) struct Run<'a, 't> {
    pub turn: &'a mut Turn<'t>,
    pub connection: &'a Connection,
    pub queue: &'a Queue,
}

impl Communicator {
    #[track_caller]
    pub(crate) fn device_collective(
        &self,
        place: Place<'_>,
        operation: Operation,
        terms: Terms<'_>,
        mut work: Validated<'_>,
    ) -> Result<()> {
        let has_source = place[0].is_used();
        let mut views: Vec<View<'_>> = place.into_iter().filter_map(|buffer| buffer.view).collect();
        if work.as_mut().is_ok_and(|work| work.longest() > 0) {
            work = Err("one buffer is in device memory, but the other is in host memory".into());
        } else if !views.iter().all(|view| super::is_own(self, view)) {
            work = Err("a buffer is not on this rank's GPU, which `gpu::context` gives".into());
        }
        let mut turn = self.turn(operation)?;
        turn.run(Terms { on_device: true, ..terms }, work.as_ref().map(|_| Work::Nothing).map_err(String::clone))?;
        let mut work = work.expect("ranks agree only on valid work");
        let (connection, call) = (self.connection(&mut turn)?, turn.call);
        let has_target = matches!(views.last(), Some(View::Output(_)));
        let run = |queue: &Queue, regions: &[Region<'_>]| {
            let target = if has_target { regions[regions.len() - 1] } else { Region::default() };
            let source = match (has_source, is_in_place(&work)) {
                (true, _) => regions[0],
                (false, true) => target,
                (false, false) => Region::default(),
            };
            Run { turn: &mut turn, connection, queue }.work(&mut work, &terms, source, target).map_err(
                |stop| match stop {
                    Stop::Fault(fault) => self.core.give_up(call, fault),
                    Stop::Error(error) => error,
                },
            )
        };
        on_stream(&mut views, run).map_err(|fault| self.core.give_up(call, fault))?
    }
}

fn is_in_place(work: &Work<'_>) -> bool {
    match work {
        Work::Nothing | Work::Broadcast { .. } => true,
        Work::Reduce { buffers, .. }
        | Work::ReduceScatter { buffers, .. }
        | Work::Scan { buffers, .. }
        | Work::Gather { buffers, .. }
        | Work::Scatter { buffers, .. }
        | Work::AllToAll { buffers, .. } => matches!(buffers, Buffers::InPlace(_)),
    }
}

impl Run<'_, '_> {
    fn work(&mut self, work: &mut Work<'_>, terms: &Terms<'_>, source: Region<'_>, target: Region<'_>) -> Step {
        let (rank, size, operation) = (self.turn.core.rank, self.turn.core.size(), self.turn.call.operation);
        let bytes = work.bytes(size).max(source.len()).max(target.len());
        let Choice { path, names_algorithm } = self.connection.choose(operation, bytes);
        tracing::debug!("rank {rank}: {operation} of {bytes} bytes on a GPU takes {path}");
        self.turn.core.note_whole(Some(path), bytes, || "on a GPU".into());
        let (arithmetic, transport) = (arithmetic(terms), path.transport);
        let mut plan = Plan::new(work, source, target, rank, size);
        if transport == Transport::Nccl
            && !names_algorithm
            && let Some(call) = super::nccl::own_call(work, arithmetic, &plan, source, target)
        {
            return self.by_one_nccl_call(call);
        }
        let arithmetic = arithmetic.filter(|_| self.connection.has_kernels);
        if transport == Transport::Pinned || (plan.unit.is_some() && arithmetic.is_none()) {
            return self.through_pinned(work, &plan);
        }
        let kernel = arithmetic.map(|arithmetic| Kernel::new(self.queue.context(), arithmetic)).transpose()?;
        let mut round = |plan: &Plan<'_>, kernel: Option<&Kernel>| match transport {
            _ if size == 1 => Ok(self.queue.copy(plan.receives[0], plan.sends[0])?),
            Transport::Nccl => self.through_nccl(plan, kernel),
            _ => self.through_ipc(plan, kernel),
        };
        if let (&mut Work::Reduce { reducer, root: None, .. }, Algorithm::Split) = (work, path.algorithm) {
            // Each rank reduces a share, into its place in the target, and then all gather the shares.
            let share = source.len().div_ceil(size).next_multiple_of(GRANULE);
            let lens: Vec<usize> = (0..size).map(|rank| source.piece(rank, share).len()).collect();
            let parts = Parts::Counts(&lens, 1);
            let reduce = &mut Work::ReduceScatter { buffers: Buffers::none(), reducer, parts };
            round(&Plan::new(reduce, source, target, rank, size), kernel.as_ref())?;
            plan = Plan::new(
                &mut Work::Gather { buffers: Buffers::none(), parts, root: None },
                target,
                target,
                rank,
                size,
            );
            return round(&plan, None);
        }
        round(&plan, kernel.as_ref())
    }

    /// The bytes of each region of `plan` that move at a time, if `room` holds that much of `regions` of them. It is
    /// the same on all ranks.
    pub fn step(&self, plan: &Plan<'_>, room: usize, regions: usize) -> usize {
        let granule = plan.unit.filter(|&unit| !GRANULE.is_multiple_of(unit)).unwrap_or(GRANULE);
        ((room / regions).min(self.turn.core.job.settings.split) / granule).max(1) * granule
    }

    /// The bytes of the longest region that any rank has in this round.
    pub fn longest_anywhere(&mut self, plan: &Plan<'_>) -> Result<usize> {
        Ok(self.turn.share(longest(plan))?.into_iter().max().unwrap_or_default())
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
