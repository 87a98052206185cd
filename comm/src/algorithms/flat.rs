//! Algorithms among ranks that are all equally near.
//!
//! - *Direct* sends everything straight to where it is needed, in one round.
//! - *Split* gives each rank a *share* of the data to reduce or pass on, so that no rank moves much more than the
//!   buffer, however many ranks there are. It works through the buffer a *segment* at a time, so that a share is
//!   still in cache when it is passed on.
//! - *Tree* is a binomial tree, for small data on many ranks of a network, where each message has a price.
//!
//! On a host with cache or NUMA domains, the split algorithms are those of [`domains`].

mod domains;

use allhands_transports::{Buffers, Fold, Route, Shape, Span};

use super::rounds::{Rounds, Step, Stop};
use super::team::{Team, room};
use super::{Parts, Work};
use crate::Algorithm;
use crate::reduction::Reducer;

/// A share of this many bytes stays in L2.
pub(super) const SHARE_IN_CACHE: usize = 128 << 10;

/// From a share of this many bytes, a step to find out whether all buffers are shared costs next to nothing.
const SPREAD_FROM: usize = 64 << 10;

/// `span` if `condition` holds, and else nothing.
#[inline]
pub(super) fn only(condition: bool, span: &Span) -> Span {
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

/// Where this rank's part is in the smaller buffer of a gather or a scatter, which has `len` bytes if it is apart.
#[inline]
pub(super) fn own_part(buffers: &Buffers<'_>, parts: Parts<'_>, rank: usize, len: usize) -> Span {
    match buffers {
        Buffers::Apart(..) => 0..len,
        Buffers::InPlace(_) => parts.span(rank),
    }
}

#[inline]
pub(super) fn run(team: &mut Team<'_>, work: &mut Work<'_>, algorithm: Algorithm, scratch: &mut Vec<u8>) -> Step {
    let group = team.group;
    if algorithm == Algorithm::Split
        && !team.is_network
        && let Some(domains) = group.links.domains()
    {
        match *work {
            Work::Broadcast { ref mut data, root } => return domains::broadcast(team, domains, data, root),
            Work::Gather { ref mut buffers, parts, root: None } => {
                return domains::all_gather(team, domains, buffers.lend(), parts);
            }
            Work::Reduce { ref mut buffers, reducer, root } if reducer.regroups => {
                return domains::reduce(team, domains, buffers.lend(), (reducer, root), scratch);
            }
            _ => {}
        }
    }
    if let Work::Reduce { ref mut buffers, reducer, root: None } = *work
        && buffers.source().len() >= team.size * SPREAD_FROM
        && algorithm != Algorithm::Tree
        && reduce_shared(team, buffers.lend(), reducer, scratch)?
    {
        return Ok(());
    }
    match *work {
        Work::Broadcast { ref mut data, root } if algorithm != Algorithm::Direct => {
            broadcast(team, data, root, algorithm)
        }
        Work::Reduce { ref mut buffers, reducer, root } if algorithm != Algorithm::Direct => {
            match (algorithm, reducer.regroups) {
                (Algorithm::Tree, true) => reduce_tree(team, buffers.lend(), reducer, root, scratch),
                _ => reduce_split(team, buffers.lend(), &reducer, root, scratch),
            }
        }
        _ => direct(team, work),
    }
}

/// The one round of the direct algorithm, in host memory or on a GPU.
#[inline(always)]
pub(crate) fn direct(team: &mut impl Rounds, work: &mut Work<'_>) -> Step {
    let me = team.rank();
    match *work {
        Work::Nothing => Ok(()),
        Work::Broadcast { ref mut data, root } => {
            let mut buffers = Buffers::InPlace(data);
            let all = 0..team.lens(&mut buffers).0;
            spread(team, buffers, all, root, |to| to != root)
        }
        Work::Reduce { ref mut buffers, reducer, root } => {
            let all = 0..team.lens(buffers).0;
            let to = |rank| only(root.is_none_or(|root| root == rank), &all);
            team.fold(buffers.lend(), Shape::Whole, to, |_| to(me), &reducer)
        }
        Work::ReduceScatter { ref mut buffers, reducer, parts } => {
            let own = own_part(buffers, parts, me, parts.len(me));
            team.fold(buffers.lend(), Shape::Pieces, parts.spans(), |_| own.clone(), &reducer)
        }
        Work::Scan { ref mut buffers, reducer, inclusive } => {
            let all = 0..team.lens(buffers).0;
            let feeds = |from: usize, to: usize| only(from < to || (inclusive && from == to), &all);
            team.fold(buffers.lend(), Shape::Whole, |to| feeds(me, to), |from| feeds(from, me), &reducer)
        }
        Work::Gather { ref mut buffers, parts, root } => {
            let len = team.lens(buffers).0;
            let own = own_part(buffers, parts, me, len);
            let gets = |rank| root.is_none_or(|root| root == rank);
            let mut spans = parts.spans();
            team.copy(
                buffers.lend(),
                Shape::Whole,
                |to| only(gets(to), &own),
                |from| if gets(me) { spans(from) } else { 0..0 },
            )
        }
        Work::Scatter { ref mut buffers, parts, root } => {
            let len = team.lens(buffers).1;
            let own = own_part(buffers, parts, me, len);
            let mut spans = parts.spans();
            team.copy(
                buffers.lend(),
                Shape::Pieces,
                |to| if me == root { spans(to) } else { 0..0 },
                |from| only(from == root, &own),
            )
        }
        Work::AllToAll { ref mut buffers, sends, receives } => {
            team.copy(buffers.lend(), Shape::Pieces, sends.spans(), receives.spans())
        }
    }
}

/// Sends `span` from one rank's source to the same span of the targets of the ranks that `gets` accepts.
#[inline]
pub(super) fn spread(
    team: &mut impl Rounds,
    buffers: Buffers<'_>,
    span: Span,
    root: usize,
    gets: impl Fn(usize) -> bool,
) -> Step {
    let me = team.rank();
    team.copy(
        buffers,
        Shape::Whole,
        |to| only(me == root && gets(to), &span),
        |from| only(from == root && gets(me), &span),
    )
}

fn broadcast(team: &mut Team<'_>, data: &mut [u8], root: usize, algorithm: Algorithm) -> Step {
    let (me, size, all) = (team.rank, team.size, 0..data.len());
    match algorithm {
        Algorithm::Tree => {
            let place = |rank: usize| (rank + size - root) % size;
            for reach in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
                let feeds = |from, to| only(place(from) < reach && place(from) + reach == place(to), &all);
                team.copy(Buffers::InPlace(data), Shape::Whole, |to| feeds(me, to), |from| feeds(from, me))?;
            }
            Ok(())
        }
        Algorithm::Split => segments(data.len(), team.segment_len(), 1).try_for_each(|segment| {
            let share = |rank| share(&segment, rank, size, 1);
            let dealt = |from, to| only(from == root && to != root, &share(to));
            team.copy(Buffers::InPlace(data), Shape::Pieces, |to| dealt(me, to), |from| dealt(from, me))?;
            let passed = |from, to| only(from != to && to != root, &share(from));
            team.copy(Buffers::InPlace(data), Shape::Whole, |to| passed(me, to), |from| passed(from, me))
        }),
        _ => spread(team, Buffers::InPlace(data), all, root, |to| to != root),
    }
}

/// If all ranks' buffers are shared, each reduces its share and writes it to all of them, so that memory is read once
/// and written once. Tells whether they are.
fn reduce_shared(
    team: &mut Team<'_>,
    mut buffers: Buffers<'_>,
    reducer: Reducer<'_>,
    scratch: &mut Vec<u8>,
) -> Result<bool, Stop> {
    let (me, size, local) = (team.rank, team.size, team.group.links.shared_memory());
    // A rank cannot give up while a peer writes its buffer, and a closure may take any time.
    if team.is_network || size == 1 || local.domains().is_some() || reducer.op().is_none() {
        return Ok(false);
    }
    let (own, shared) = ([u8::from(local.maps(buffers.source()) && local.maps(buffers.target()))], room(scratch, size));
    team.copy(Buffers::Apart(&own, shared), Shape::Whole, |_| 0..1, |from| from..from + 1)?;
    if shared.contains(&0) {
        return Ok(false);
    }
    let all = 0..buffers.source().len();
    let share = |rank| share(&all, rank, size, reducer.unit());
    let fold = |team: &mut Team<'_>| team.fold(buffers, Shape::Pieces, share, |_| share(me), &reducer);
    team.with_route(|route| route.spreads = true, fold).map(|()| true)
}

/// A reduce-scatter and then a gather of the shares, in host memory or on a GPU.
pub(crate) fn reduce_split(
    team: &mut impl Rounds,
    mut buffers: Buffers<'_>,
    fold: &dyn Fold,
    root: Option<usize>,
    scratch: &mut Vec<u8>,
) -> Step {
    let (me, size, unit) = (team.rank(), team.size(), fold.unit());
    let gets = |rank| root.is_none_or(|root| root == rank);
    for segment in segments(team.lens(&mut buffers).0, team.segment_len(), unit) {
        let share = |rank| share(&segment, rank, size, unit);
        // A rank that gets no result has no target to keep its share in.
        let own = if gets(me) { share(me) } else { 0..share(me).len() };
        let mut reducing = match gets(me) {
            true => buffers.lend(),
            false => Buffers::Apart(buffers.source(), room(scratch, own.len())),
        };
        let keep_in_cache = |route: &mut Route| (route.passed_on, route.bypass_cache) = (true, false);
        team.with_route(keep_in_cache, |team| team.fold(reducing.lend(), Shape::Pieces, share, |_| own.clone(), fold))?;
        let sends = |to| only(to != me && gets(to), &own);
        let receives = |from| only(from != me && gets(me), &share(from));
        team.copy(Buffers::InPlace(reducing.target()), Shape::Whole, sends, receives)?;
    }
    Ok(())
}

/// Each step joins neighbouring runs of ranks, so the order of the operands is kept. Rank 0 ends with the result.
fn reduce_tree(
    team: &mut Team<'_>,
    mut buffers: Buffers<'_>,
    reducer: Reducer<'_>,
    root: Option<usize>,
    scratch: &mut Vec<u8>,
) -> Step {
    let (me, all) = (team.rank, 0..buffers.source().len());
    let partial = room(scratch, all.len());
    partial.copy_from_slice(buffers.source());
    let levels = team.size.next_power_of_two().ilog2().max(1);
    for level in 0..levels {
        let reach = 1 << level;
        let feeds =
            |from: usize, to: usize| only(to.is_multiple_of(2 * reach) && (from == to || from == to + reach), &all);
        let fold = &reducer.stage(level + 1 == levels);
        team.fold(Buffers::InPlace(partial), Shape::Whole, |to| feeds(me, to), |from| feeds(from, me), fold)?;
    }
    match root {
        Some(root) => spread(team, Buffers::Apart(partial, buffers.target()), all, 0, |to| to == root),
        None => {
            broadcast(team, partial, 0, Algorithm::Tree)?;
            buffers.target().copy_from_slice(partial);
            Ok(())
        }
    }
}
