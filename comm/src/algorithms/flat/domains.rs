//! The split algorithms on a host whose ranks fall into cache or NUMA [`Domains`].
//!
//! The first ranks of each domain are its *holders*, as many as the smallest domain has ranks. Each holder looks after
//! one share of the data for its domain, and deals with the holders of the same share elsewhere. So data enters a
//! domain once, and all its holders share the work of fetching it.

use allhands_transports::local::Domains;
use allhands_transports::{Buffers, Fold, Multicast, Shape, Span};

use super::super::Parts;
use super::super::rounds::{Outcome, Rounds};
use super::super::team::{Team, grow_to};
use super::{SHARE_IN_CACHE, own_part, segments, share, span_if};
use crate::reduction::Reducer;

#[derive(Clone, Copy)]
struct Holders<'a> {
    domains: &'a Domains,
    count: usize,
}

impl<'a> Holders<'a> {
    fn new(domains: &'a Domains) -> Self {
        Self { domains, count: domains.smallest() }
    }

    fn domain(self, rank: usize) -> usize {
        self.domains.locate(rank).0
    }

    /// Which share `rank` holds, if any.
    fn held_by(self, rank: usize) -> Option<usize> {
        Some(self.domains.locate(rank).1).filter(|&position| position < self.count)
    }

    fn share(self, segment: &Span, rank: usize, unit: usize) -> Span {
        self.held_by(rank).map_or(0..0, |held| share(segment, held, self.count, unit))
    }

    /// Has each holder pass its `share` of `data` to the rest of its domain, except to a rank that `has_all`.
    fn pass_on(
        self,
        team: &mut Team<'_>,
        data: &mut [u8],
        share: impl Fn(usize) -> Span,
        has_all: Option<usize>,
    ) -> Outcome {
        let (me, own) = (team.rank, share(team.rank));
        let passes = |from, to| from != to && Some(to) != has_all && self.domain(from) == self.domain(to);
        let receives = |from| if passes(from, me) { share(from) } else { 0..0 };
        team.copy(Buffers::InPlace(data), Shape::Broadcast, |to| span_if(passes(me, to), &own), receives)
    }
}

/// Runs a round in which the staging space is divided among positions or domains, and not among all ranks.
fn with_multicast(multicast: Multicast, team: &mut Team<'_>, round: impl FnOnce(&mut Team<'_>) -> Outcome) -> Outcome {
    team.with_route(|route| route.multicast = multicast, round)
}

pub(super) fn broadcast(team: &mut Team<'_>, domains: &Domains, data: &mut [u8], root: usize) -> Outcome {
    let (me, holders) = (team.rank, Holders::new(domains));
    segments(data.len(), holders.count * SHARE_IN_CACHE, 1).try_for_each(|segment| {
        let share = |rank| holders.share(&segment, rank, 1);
        let scattered = |from, to| span_if(from == root && to != root, &share(to));
        with_multicast(Multicast::ByPosition, team, |team| {
            team.copy(Buffers::InPlace(data), Shape::Scatter, |to| scattered(me, to), |from| scattered(from, me))
        })?;
        holders.pass_on(team, data, share, Some(root))
    })
}

/// Each holder fetches the parts of a run of consecutive ranks, and passes them on within its domain.
pub(super) fn all_gather(
    team: &mut Team<'_>,
    domains: &Domains,
    mut buffers: Buffers<'_>,
    parts: Parts<'_>,
) -> Outcome {
    let (me, size, holders) = (team.rank, team.size, Holders::new(domains));
    let fetches = |holder, from: usize| holders.held_by(holder) == Some(from * holders.count / size);
    let (own, mut spans) = (own_part(&buffers, parts, me, buffers.source().len()), parts.spans());
    team.copy(
        buffers.reborrow(),
        Shape::Broadcast,
        |to| span_if(fetches(to, me), &own),
        |from| span_if(fetches(me, from), &spans(from)),
    )?;
    let first = |held: usize| (held * size).div_ceil(holders.count);
    let run = |held| parts.span(first(held)).start..parts.span(first(held + 1) - 1).end;
    holders.pass_on(team, buffers.target(), |rank| holders.held_by(rank).map_or(0..0, run), None)
}

/// Holders reduce their share within the domain. Those of one share split it again, reduce it across the domains and
/// exchange the results, which then go to the ranks that get them.
pub(super) fn reduce(
    team: &mut Team<'_>,
    domains: &Domains,
    mut buffers: Buffers<'_>,
    (reducer, root): (Reducer<'_>, Option<usize>),
    scratch: &mut Vec<u8>,
) -> Outcome {
    let (me, holders, unit) = (team.rank, Holders::new(domains), reducer.unit());
    let is_in_my_domain = |rank| holders.domain(rank) == holders.domain(me);
    let holds_same_share = |rank| holders.held_by(rank) == holders.held_by(me);
    let gets = |rank| root.is_none_or(|root| root == rank);
    let needs = |rank| root.is_none_or(|root| holders.domain(root) == holders.domain(rank));
    for segment in segments(buffers.source().len(), holders.count * SHARE_IN_CACHE, unit) {
        let held = |rank| span_if(is_in_my_domain(rank), &holders.share(&segment, rank, unit));
        let all = 0..held(me).len();
        let partial = grow_to(scratch, all.len());
        with_multicast(Multicast::ByPosition, team, |team| {
            let (buffers, fold) = (Buffers::Separate(buffers.source(), partial), &reducer.stage(false));
            team.round(buffers, Shape::Scatter, held, |from| span_if(is_in_my_domain(from), &all), Some(fold))
        })?;
        let piece =
            |rank| span_if(holds_same_share(rank), &share(&all, holders.domain(rank), domains.ranges().len(), unit));
        let (own, fold) = (piece(me), &reducer.stage(true));
        with_multicast(Multicast::ByDomain, team, |team| {
            team.round(
                Buffers::InPlace(partial),
                Shape::Scatter,
                piece,
                |from| span_if(holds_same_share(from), &own),
                Some(fold),
            )
        })?;
        let sends = |to| span_if(to != me && holds_same_share(to) && needs(to), &own);
        team.copy(Buffers::InPlace(partial), Shape::Broadcast, sends, |from| {
            span_if(from != me && needs(me), &piece(from))
        })?;
        let sends = |to| span_if(is_in_my_domain(to) && gets(to), &all);
        team.copy(Buffers::Separate(partial, buffers.target()), Shape::Broadcast, sends, |from| {
            span_if(gets(me), &held(from))
        })?;
    }
    Ok(())
}
