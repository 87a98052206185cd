//! The collectives that move data. Each checks its own arguments, and gives its signature and its work.

use allhands_transports::{Buffers, Fold};

use super::layout::{Extent, Layout};
use super::{DataType, Input, Output, Reducer};
use crate::algorithms::{Parts, Pattern};
use crate::base::expect_len;
use crate::call::{Counts, PerRank, Signature};
use crate::{Call, Communicator, Error, Operation, Result, device};

/// A collective, with all its arguments but the buffers. Each does what the communicator's method of its name does.
///
/// A [`Layout`] divides the buffer that has a part for every rank. If only the root has such a buffer, the others ignore
/// the numbers in theirs, but it must be [`Even`](Layout::Even) on all ranks or on none.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Collective<'a> {
    /// From this root. It is always in place.
    Broadcast(usize),
    /// To this root.
    Reduce(Reducer<'a>, usize),
    /// For all ranks.
    AllReduce(Reducer<'a>),
    /// With the layout of what is sent, which has no displacements.
    ReduceScatter(Reducer<'a>, Layout<'a>),
    /// Over the ranks up to and including this one.
    Scan(Reducer<'a>),
    /// Over the ranks before this one.
    ExclusiveScan(Reducer<'a>),
    /// To this root, which alone can work in place.
    Gather(Layout<'a>, usize),
    /// With the layout of what is received.
    AllGather(Layout<'a>),
    /// From this root, which alone can work in place.
    Scatter(Layout<'a>, usize),
    /// With the layouts of what is sent and of what is received. Both are even or neither is, and then it cannot be in place.
    AllToAll(Layout<'a>, Layout<'a>),
}

/// Makes a collective call, which reads `send` and writes `recv`. Both have one type, even if this rank ignores one.
///
/// Without `send` it works in place: `recv` is then the larger of the two buffers, and the smaller is this rank's part of
/// it. Whatever is wrong with the arguments is an error on all ranks.
// Where `collective` is a constant, as in every typed call, inlining leaves only the few checks that apply to it.
#[cfg_attr(not(debug_assertions), inline(always))]
#[track_caller]
pub fn collective(
    comm: &Communicator,
    collective: Collective<'_>,
    send: Option<Input<'_>>,
    mut recv: Output<'_>,
) -> Result<()> {
    let (data_type, is_in_place) = (recv.data_type, send.is_none());
    let extent = |name, count, is_written| Extent { name, count, element_size: data_type.size, is_written };
    let arguments = Arguments {
        rank: comm.rank(),
        ranks: comm.size(),
        data_type,
        send: send.as_ref().map(|send| extent("send", send.count, false)),
        recv: extent(if is_in_place { "data" } else { "recv" }, recv.count, true),
    };
    if matches!(collective, Collective::Reduce(_, root) if root != comm.rank() && !is_in_place) {
        // All ranks must choose the path by the same length.
        recv = Output::empty(data_type);
    }
    let (buffers, send_view, send_type) = match send {
        Some(send) => (Buffers::Separate(send.host, recv.host), send.device, send.data_type),
        None => (Buffers::InPlace(recv.host), None, data_type),
    };
    let mut signature = Signature::new(data_type, Counts::Same(arguments.source().count));
    let (operation, pattern) = arguments.validate(collective, &mut signature);
    let mut work = pattern.map(|pattern| pattern.on(buffers));
    if (send_type.id, send_type.size) != (data_type.id, data_type.size) {
        work = Err(format!("`send` holds {}, but `recv` holds {}", send_type.name, data_type.name));
    }
    match (send_view, recv.device) {
        (None, None) => comm.run_collective(operation, &signature, &mut work),
        views => comm.run_on_device(operation, signature, work, views.into()),
    }
}

/// What the checks need to know of one rank's call.
struct Arguments {
    rank: usize,
    ranks: usize,
    data_type: DataType,
    /// Absent in a call in place.
    send: Option<Extent>,
    recv: Extent,
}

impl Arguments {
    /// The buffer that is read.
    #[inline]
    fn source(&self) -> Extent {
        self.send.unwrap_or(self.recv)
    }

    /// Checks the arguments of `collective`, and gives its operation and its pattern. It completes the `signature`, which so far
    /// says that all ranks pass as many elements as this one reads.
    #[inline(always)]
    fn validate<'a>(
        &self,
        collective: Collective<'a>,
        signature: &mut Signature<'a>,
    ) -> (Operation, Result<Pattern<'a>, String>) {
        use Operation::*;
        let Self { rank, ranks, .. } = *self;
        let same_lengths = || self.recv.expect(self.source().count);
        match collective {
            Collective::Broadcast(root) => {
                signature.root = Some(root);
                (
                    Broadcast,
                    self.send.map_or(Ok(Pattern::Broadcast { root }), |_| Err("a broadcast takes one buffer".into())),
                )
            }
            Collective::AllReduce(reducer) => {
                let reducer = self.prepare(reducer, signature, same_lengths());
                (AllReduce, reducer.map(|reducer| Pattern::Reduce { reducer, root: None }))
            }
            Collective::Reduce(reducer, root) => {
                let reducer = self.prepare(reducer, signature, if rank == root { same_lengths() } else { Ok(()) });
                signature.root = Some(root);
                (Reduce, reducer.map(|reducer| Pattern::Reduce { reducer, root: Some(root) }))
            }
            Collective::Scan(reducer) | Collective::ExclusiveScan(reducer) => {
                let inclusive = matches!(collective, Collective::Scan(_));
                let reducer = self.prepare(reducer, signature, same_lengths());
                (
                    if inclusive { Scan } else { ExclusiveScan },
                    reducer.map(|reducer| Pattern::Scan { reducer, inclusive }),
                )
            }
            Collective::ReduceScatter(reducer, layout) => {
                let is_displaced = matches!(layout, Layout::Displaced { .. });
                let valid = if is_displaced { Err("a reduce-scatter takes no displacements".into()) } else { Ok(()) };
                let reducer = self.prepare(reducer, signature, valid);
                let (own, parts) = self.divide(layout, self.source(), self.send.map(|_| self.recv), None);
                if let Some(counts) = layout.counts() {
                    signature.counts = Counts::Pairs { sends: PerRank::Each(counts), expects: PerRank::All(own) };
                }
                let pattern = parts.and_then(|parts| Ok(Pattern::ReduceScatter { reducer: reducer?, parts }));
                (layout.counts().map_or(ReduceScatter, |_| ReduceScatterV), pattern)
            }
            Collective::AllGather(layout) => {
                let (own, parts) = self.divide(layout, self.recv, self.send, None);
                let pairs = |counts| Counts::Pairs { sends: PerRank::All(own), expects: PerRank::Each(counts) };
                signature.counts = layout.counts().map_or(Counts::Same(own), pairs);
                let pattern = parts.map(|parts| Pattern::Gather { parts, root: None });
                (layout.counts().map_or(AllGather, |_| AllGatherV), pattern)
            }
            Collective::Gather(layout, root) => {
                let (own, parts) = self.divide(layout, self.recv, self.send, Some(root));
                let pairs =
                    |counts| Counts::Pairs { sends: PerRank::Only(root, own), expects: self.on_root(root, counts) };
                (signature.root, signature.counts) = (Some(root), layout.counts().map_or(Counts::Same(own), pairs));
                let pattern = parts.map(|parts| Pattern::Gather { parts, root: Some(root) });
                (layout.counts().map_or(Gather, |_| GatherV), pattern)
            }
            Collective::Scatter(layout, root) => {
                let (own, parts) = self.divide(layout, self.source(), self.send.map(|_| self.recv), Some(root));
                let pairs =
                    |counts| Counts::Pairs { sends: self.on_root(root, counts), expects: PerRank::Only(root, own) };
                (signature.root, signature.counts) = (Some(root), layout.counts().map_or(Counts::Same(own), pairs));
                let pattern = parts.map(|parts| Pattern::Scatter { parts, root });
                (layout.counts().map_or(Scatter, |_| ScatterV), pattern)
            }
            Collective::AllToAll(Layout::Even, Layout::Even) => {
                let parts = Layout::Even.divide(self.source(), None, rank, ranks);
                let pattern = |parts| same_lengths().map(|()| Pattern::AllToAll { sends: parts, receives: parts });
                (AllToAll, parts.and_then(pattern))
            }
            Collective::AllToAll(sends, receives) => {
                let (Some(send), Some(sent), Some(expected)) = (self.send, sends.counts(), receives.counts()) else {
                    signature.counts = Counts::Pairs { sends: PerRank::Each(&[]), expects: PerRank::Each(&[]) };
                    return (AllToAllV, Err("an all-to-all with counts takes two buffers, and counts for both".into()));
                };
                signature.counts = Counts::Pairs { sends: PerRank::Each(sent), expects: PerRank::Each(expected) };
                let pattern = || {
                    let (sends, receives) =
                        (sends.divide(send, None, rank, ranks)?, receives.divide(self.recv, None, rank, ranks)?);
                    expect_len("this rank's own part of recv", expected[rank], sent[rank], 1)?;
                    Ok(Pattern::AllToAll { sends, receives })
                };
                (AllToAllV, pattern())
            }
        }
    }

    /// Adds `reducer` to the `signature`, and makes it ready for the call if the `lengths` of the buffers are right.
    #[inline(always)]
    fn prepare<'a>(
        &self,
        reducer: Reducer<'a>,
        signature: &mut Signature<'_>,
        lengths: Result<(), String>,
    ) -> Result<Reducer<'a>, String> {
        signature.reduction = Some(reducer.name());
        lengths?;
        reducer.prepare(self.data_type, self.ranks)
    }

    /// Gives the length of this rank's part, and all parts of `whole`. Unless the call is in place, `own` is the buffer
    /// for this rank's part. If there is a `root`, only that has a `whole`.
    #[inline(always)]
    fn divide<'a>(
        &self,
        layout: Layout<'a>,
        whole: Extent,
        own: Option<Extent>,
        root: Option<usize>,
    ) -> (usize, Result<Parts<'a>, String>) {
        let count = own.map_or_else(|| layout.count(whole, self.rank, self.ranks), |own| own.count);
        let parts = match (root.is_none_or(|root| root == self.rank), own, layout) {
            (true, ..) => layout.divide(whole, own, self.rank, self.ranks),
            (false, None, _) => Err("only the root can work in place".into()),
            (false, _, Layout::Even) => Ok(Parts::Even(count * whole.element_size)),
            (false, ..) => Ok(Parts::Counts(&[], 0)),
        };
        (count, parts)
    }

    /// The `counts` on the root, and none on the other ranks.
    #[inline]
    fn on_root<'a>(&self, root: usize, counts: &'a [usize]) -> PerRank<'a> {
        if self.rank == root { PerRank::Each(counts) } else { PerRank::NONE }
    }
}

/// As [`reduce_local`](crate::reduce_local), on raw buffers.
#[cfg_attr(not(debug_assertions), inline(always))]
#[track_caller]
pub fn reduce_local(operand: Input<'_>, accumulator: Output<'_>, reducer: Reducer<'_>) -> Result<()> {
    let checked = expect_len("accumulator", accumulator.count, operand.count, 1);
    if let Err(detail) = checked.and(reducer.check(operand.data_type)).and(reducer.check(accumulator.data_type)) {
        return Err(Error::InvalidArgument { call: Call::new(Operation::ReduceLocal), rank: 0, detail });
    }
    let on_host = |operand: &[u8], accumulator: &mut [u8]| {
        let target = accumulator.as_mut_ptr();
        // SAFETY: both buffers have this length, and a shared and a mutable slice do not overlap.
        unsafe { reducer.apply(target, &[target, operand.as_ptr()], operand.len()) };
    };
    if operand.device.is_some() || accumulator.device.is_some() {
        let views = [operand.device, accumulator.device];
        return device::reduce_local(Call::new(Operation::ReduceLocal), views, reducer, on_host);
    }
    on_host(operand.host, accumulator.host);
    Ok(())
}
