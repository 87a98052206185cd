//! The flat algorithms, which treat all ranks of a team alike.
//!
//! - *Direct* sends everything straight to where it is needed, in one round.
//! - *Split* gives each rank a *share* of the data, so that no rank moves much more than the buffer however many there
//!   are. A reduction is a reduce-scatter and a gather (Rabenseifner), and a broadcast is a scatter and an all-gather
//!   (van de Geijn). It works through the buffer a *segment* at a time, so that a share is still in cache when it is sent on.
//! - *Tree* is a binomial tree, for small data on many ranks of a network, where each message has a fixed cost.
//!
//! On a host with cache or NUMA domains, the split algorithms are those of [`domains`].

mod domains;

use allhands_transports::{Buffers, Fold, Route, Shape, Span};

use super::rounds::{Outcome, Rounds, Stop};
use super::team::{Team, grow_to};
use super::{Parts, Pattern, Work};
use crate::Algorithm;
use crate::reduction::Reducer;

/// A share of this many bytes stays in L2.
pub(super) const SHARE_IN_CACHE: usize = 128 << 10;

/// From a share of this many bytes, an all-reduce can afford a round to find out whether [`try_reduce_in_one_pass`] applies.
const ONE_PASS_FROM: usize = 64 << 10;

/// `span` if `condition` holds, and else nothing.
#[inline]
pub(super) fn span_if(condition: bool, span: &Span) -> Span {
    if condition { span.clone() } else { 0..0 }
}

/// Divides `0..len` into segments of about `target` bytes and whole elements. There is at least one.
pub(super) fn segments(len: usize, target: usize, unit: usize) -> impl Iterator<Item = Span> {
    let step = (target / unit).max(1) * unit;
    (0..len.max(1)).step_by(step).map(move |start| start..len.min(start + step))
}

/// The share of `segment` that falls to `rank`: whole elements, and whole cache lines where those are small.
fn share(segment: &Span, rank: usize, size: usize, unit: usize) -> Span {
    let len = (segment.len() / unit).div_ceil(size).next_multiple_of((64 / unit).max(1)) * unit;
    segment.end.min(segment.start + rank * len)..segment.end.min(segment.start + (rank + 1) * len)
}

/// Where this rank's part of a gather or a scatter is: in a buffer of its own, of `len` bytes, or among all the parts.
#[inline]
pub(super) fn own_part(buffers: &Buffers<'_>, parts: Parts<'_>, rank: usize, len: usize) -> Span {
    match buffers {
        Buffers::Separate(..) => 0..len,
        Buffers::InPlace(_) => parts.span(rank),
    }
}

/// Does `work` with `algorithm`, or with the direct one if it has no such form.
#[inline]
pub(super) fn run(team: &mut Team<'_>, work: &mut Work<'_>, algorithm: Algorithm, scratch: &mut Vec<u8>) -> Outcome {
    let (group, buffers) = (team.group, &mut work.buffers);
    if let Pattern::Reduce { reducer, root: None } = &work.pattern
        && buffers.source().len() >= team.size * ONE_PASS_FROM
        && algorithm != Algorithm::Tree
        && try_reduce_in_one_pass(team, buffers.reborrow(), *reducer, scratch)?
    {
        return Ok(());
    }
    let mut buffers = buffers.reborrow();
    let domains = (algorithm == Algorithm::Split && !team.is_network).then(|| group.links.domains()).flatten();
    match (&work.pattern, algorithm, domains) {
        (&Pattern::Broadcast { root }, _, Some(domains)) => domains::broadcast(team, domains, buffers.target(), root),
        (&Pattern::Broadcast { root }, Algorithm::Split | Algorithm::Tree, _) => {
            broadcast(team, buffers.target(), root, algorithm)
        }
        (&Pattern::Gather { parts, root: None }, _, Some(domains)) => {
            domains::all_gather(team, domains, buffers, parts)
        }
        (&Pattern::Reduce { reducer, root }, _, Some(domains)) if reducer.regroups => {
            domains::reduce(team, domains, buffers, (reducer, root), scratch)
        }
        (&Pattern::Reduce { reducer, root }, Algorithm::Tree, _) if reducer.regroups => {
            reduce_tree(team, buffers, reducer, root, scratch)
        }
        (&Pattern::Reduce { reducer, root }, Algorithm::Split | Algorithm::Tree, _) => {
            reduce_split(team, buffers, &reducer, root, scratch)
        }
        _ => direct(team, work),
    }
}

/// The one round of the direct algorithm, in host memory or on a GPU.
#[inline(always)]
pub(crate) fn direct(team: &mut impl Rounds, work: &mut Work<'_>) -> Outcome {
    let (me, mut buffers) = (team.rank(), work.buffers.reborrow());
    let (source_len, target_len) = team.lens(&mut buffers);
    let all = 0..source_len;
    match work.pattern {
        Pattern::Barrier => Ok(()),
        Pattern::Broadcast { root } => multicast(team, buffers, all, root, |to| to != root),
        Pattern::Reduce { ref reducer, root } => {
            let to = |rank| span_if(root.is_none_or(|root| root == rank), &all);
            team.round(buffers, Shape::Broadcast, to, |_| to(me), Some(reducer))
        }
        Pattern::ReduceScatter { ref reducer, parts } => {
            let own = own_part(&buffers, parts, me, parts.len(me));
            team.round(buffers, Shape::Scatter, parts.spans(), |_| own.clone(), Some(reducer))
        }
        Pattern::Scan { ref reducer, inclusive } => {
            let flows = |from: usize, to: usize| span_if(from < to || (inclusive && from == to), &all);
            team.round(buffers, Shape::Broadcast, |to| flows(me, to), |from| flows(from, me), Some(reducer))
        }
        Pattern::Gather { parts, root } => {
            let (own, mut spans) = (own_part(&buffers, parts, me, source_len), parts.spans());
            let gets = |rank| root.is_none_or(|root| root == rank);
            let receives = |from| if gets(me) { spans(from) } else { 0..0 };
            team.copy(buffers, Shape::Broadcast, |to| span_if(gets(to), &own), receives)
        }
        Pattern::Scatter { parts, root } => {
            let (own, mut spans) = (own_part(&buffers, parts, me, target_len), parts.spans());
            let sends = |to| if me == root { spans(to) } else { 0..0 };
            team.copy(buffers, Shape::Scatter, sends, |from| span_if(from == root, &own))
        }
        Pattern::AllToAll { sends, receives } => team.copy(buffers, Shape::Scatter, sends.spans(), receives.spans()),
    }
}

/// Sends `span` from one rank's source to the same span of the targets of the ranks that `gets` accepts.
#[inline]
pub(super) fn multicast(
    team: &mut impl Rounds,
    buffers: Buffers<'_>,
    span: Span,
    root: usize,
    gets: impl Fn(usize) -> bool,
) -> Outcome {
    let me = team.rank();
    team.copy(
        buffers,
        Shape::Broadcast,
        |to| span_if(me == root && gets(to), &span),
        |from| span_if(from == root && gets(me), &span),
    )
}

fn broadcast(team: &mut Team<'_>, data: &mut [u8], root: usize, algorithm: Algorithm) -> Outcome {
    let (me, size, all) = (team.rank, team.size, 0..data.len());
    match algorithm {
        Algorithm::Tree => {
            let from_root = |rank: usize| (rank + size - root) % size;
            for stride in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
                let flows =
                    |from, to| span_if(from_root(from) < stride && from_root(from) + stride == from_root(to), &all);
                team.copy(Buffers::InPlace(data), Shape::Broadcast, |to| flows(me, to), |from| flows(from, me))?;
            }
            Ok(())
        }
        _ => segments(data.len(), team.segment_len(), 1).try_for_each(|segment| {
            let share = |rank| share(&segment, rank, size, 1);
            let scattered = |from, to| span_if(from == root && to != root, &share(to));
            team.copy(Buffers::InPlace(data), Shape::Scatter, |to| scattered(me, to), |from| scattered(from, me))?;
            let passed = |from, to| span_if(from != to && to != root, &share(from));
            team.copy(Buffers::InPlace(data), Shape::Broadcast, |to| passed(me, to), |from| passed(from, me))
        }),
    }
}

/// Spends a round on asking whether all ranks' buffers come from `Communicator::alloc`, and returns false if not. If they
/// do, each rank reduces its share and writes it straight into all targets, so memory is read once and written once.
fn try_reduce_in_one_pass(
    team: &mut Team<'_>,
    mut buffers: Buffers<'_>,
    reducer: Reducer<'_>,
    scratch: &mut Vec<u8>,
) -> Result<bool, Stop> {
    let (me, size, memory) = (team.rank, team.size, team.group.links.shared_memory());
    // A rank cannot time out while a peer writes its buffer, so a closure, which may take any time, is ruled out.
    if team.is_network || size == 1 || memory.domains().is_some() || reducer.op().is_none() {
        return Ok(false);
    }
    let (is_shared, are_shared) =
        ([u8::from(memory.maps(buffers.source()) && memory.maps(buffers.target()))], grow_to(scratch, size));
    team.copy(Buffers::Separate(&is_shared, are_shared), Shape::Broadcast, |_| 0..1, |from| from..from + 1)?;
    if are_shared.contains(&0) {
        return Ok(false);
    }
    let all = 0..buffers.source().len();
    let share = |rank| share(&all, rank, size, reducer.unit());
    let fold = |team: &mut Team<'_>| team.round(buffers, Shape::Scatter, share, |_| share(me), Some(&reducer));
    team.with_route(|route| route.push_result = true, fold).map(|()| true)
}

/// A reduce-scatter and then a gather of the shares, in host memory or on a GPU.
pub(crate) fn reduce_split(
    team: &mut impl Rounds,
    mut buffers: Buffers<'_>,
    fold: &dyn Fold,
    root: Option<usize>,
    scratch: &mut Vec<u8>,
) -> Outcome {
    let (me, size, unit) = (team.rank(), team.size(), fold.unit());
    let gets = |rank| root.is_none_or(|root| root == rank);
    for segment in segments(team.lens(&mut buffers).0, team.segment_len(), unit) {
        let share = |rank| share(&segment, rank, size, unit);
        // A rank that gets no result has no target to keep its share in.
        let own = if gets(me) { share(me) } else { 0..share(me).len() };
        let mut reducing = match gets(me) {
            true => buffers.reborrow(),
            false => Buffers::Separate(buffers.source(), grow_to(scratch, own.len())),
        };
        let keep_in_cache = |route: &mut Route| (route.peers_read_output, route.bypass_cache) = (true, false);
        team.with_route(keep_in_cache, |team| {
            team.round(reducing.reborrow(), Shape::Scatter, share, |_| own.clone(), Some(fold))
        })?;
        let sends = |to| span_if(to != me && gets(to), &own);
        let receives = |from| span_if(from != me && gets(me), &share(from));
        team.copy(Buffers::InPlace(reducing.target()), Shape::Broadcast, sends, receives)?;
    }
    Ok(())
}

/// Each round joins neighbouring runs of ranks, so the order of the operands is kept. Rank 0 ends with the result.
fn reduce_tree(
    team: &mut Team<'_>,
    mut buffers: Buffers<'_>,
    reducer: Reducer<'_>,
    root: Option<usize>,
    scratch: &mut Vec<u8>,
) -> Outcome {
    let (me, all) = (team.rank, 0..buffers.source().len());
    let partial = grow_to(scratch, all.len());
    partial.copy_from_slice(buffers.source());
    let levels = team.size.next_power_of_two().ilog2().max(1);
    for level in 0..levels {
        let stride = 1 << level;
        let flows = |from: usize, to: usize| {
            span_if(to.is_multiple_of(2 * stride) && (from == to || from == to + stride), &all)
        };
        let fold = &reducer.stage(level + 1 == levels);
        team.round(
            Buffers::InPlace(partial),
            Shape::Broadcast,
            |to| flows(me, to),
            |from| flows(from, me),
            Some(fold),
        )?;
    }
    match root {
        Some(root) => multicast(team, Buffers::Separate(partial, buffers.target()), all, 0, |to| to == root),
        None => {
            broadcast(team, partial, 0, Algorithm::Tree)?;
            buffers.target().copy_from_slice(partial);
            Ok(())
        }
    }
}
