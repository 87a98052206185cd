//! What each collective does with one segment in each stage.

use allhands_transports::{Buffers, Fold, Route, Shape, Span};

use crate::Operation;
use crate::algorithms::flat::{self, multicast, span_if};
use crate::algorithms::rounds::{Outcome, Rounds};
use crate::algorithms::team::{Team, grow_to};
use crate::algorithms::{Parts, Pattern, Work};
use crate::group::Group;
use crate::reduction::Reducer;

/// The bytes of a segment for each host. The first segment's way up and the last one's way down overlap with nothing,
/// which favours short segments, but each also costs a round on the network.
const SHARE: usize = 512 << 10;
/// It bounds a leader's relays, until the hosts are so many that shares would fall below [`SHORT_PART`].
const MAX_SEGMENT: usize = 8 << 20;
/// Less than this is not worth a round of its own.
const SHORT_PART: usize = 32 << 10;

/// Open MPI sends this much over TCP without a handshake. A handshake would queue behind the data that goes the other
/// way, and leave a slow link idle a quarter of the time.
const EAGER_PIECE: usize = 60_000;

/// The stages of a collective. Only the leader's `relay` holds anything.
pub(super) trait Stages {
    fn segments(&self) -> usize;

    /// Fills `relay` with the segment `index` of the sources of the ranks of this `host`.
    fn up(&self, _index: usize, _host: &mut Team<'_>, _: &mut Vec<u8>, _: &[u8], _relay: &mut Vec<u8>) -> Outcome {
        Ok(())
    }

    /// Does the collective on the relays of all `leaders`.
    fn across(&self, _index: usize, _leaders: &mut Team<'_>, _scratch: &mut Vec<u8>, _relay: &mut [u8]) -> Outcome {
        Ok(())
    }

    /// Writes the targets of the ranks of this `host` from `relay`.
    fn down(&self, _index: usize, _host: &mut Team<'_>, _relay: &[u8], _buffers: Buffers<'_>) -> Outcome {
        Ok(())
    }
}

/// A host's share of a segment, in whole elements.
fn share(group: &Group, unit: usize) -> usize {
    (MAX_SEGMENT / group.topology.hosts.len()).clamp(SHORT_PART, SHARE) / unit * unit
}

/// The first `len` bytes of the leader's relay, and nothing on the other ranks.
fn on_leader<'a>(host: &Team<'_>, relay: &'a mut Vec<u8>, len: usize) -> &'a mut [u8] {
    grow_to(relay, if host.rank == 0 { len } else { 0 })
}

/// Runs `work`, whose output is a relay, with the algorithm that suits the team's level.
fn on_level(team: &mut Team<'_>, scratch: &mut Vec<u8>, operation: Operation, mut work: Work<'_>) -> Outcome {
    let table = if team.is_network { &team.group.tables.leaders } else { &team.group.tables.host };
    let algorithm = table.choose(operation, work.bytes(team.size)).algorithm;
    let max_transfer = if team.is_network { team.route.max_transfer.min(EAGER_PIECE) } else { team.route.max_transfer };
    let change = |route: &mut Route| (route.bypass_cache, route.max_transfer) = (false, max_transfer);
    team.with_route(change, |team| flat::run(team, &mut work, algorithm, scratch))
}

/// Reduces the host's sources into its leader's `partial`.
fn reduce_up(
    host: &mut Team<'_>,
    scratch: &mut Vec<u8>,
    source: &[u8],
    partial: &mut [u8],
    reducer: Reducer<'_>,
) -> Outcome {
    let work = Pattern::Reduce { reducer: reducer.stage(false), root: Some(0) }.on(Buffers::Separate(source, partial));
    on_level(host, scratch, Operation::Reduce, work)
}

/// The stages of a header with no data.
pub(super) struct Nothing;

impl Stages for Nothing {
    fn segments(&self) -> usize {
        0
    }
}

/// The segments of a buffer that is the same on all ranks.
struct Segments {
    len: usize,
    step: usize,
}

impl Segments {
    fn new(group: &Group, len: usize, unit: usize) -> Self {
        Self { len, step: share(group, unit) * group.topology.hosts.len() }
    }

    fn count(&self) -> usize {
        self.len.div_ceil(self.step)
    }

    fn get(&self, index: usize) -> Span {
        index * self.step..self.len.min((index + 1) * self.step)
    }
}

pub(super) struct Broadcast {
    segments: Segments,
    root_host: usize,
    /// The root's number on this host, if it is here.
    local_root: Option<usize>,
}

impl Broadcast {
    pub fn new(group: &Group, len: usize, root: usize) -> Self {
        let root_host = group.topology.host_of[root];
        let local_root = (group.topology.host_of[group.rank] == root_host).then(|| group.topology.position[root]);
        Self { segments: Segments::new(group, len, 1), root_host, local_root }
    }
}

impl Stages for Broadcast {
    fn segments(&self) -> usize {
        self.segments.count()
    }

    fn up(&self, index: usize, host: &mut Team<'_>, _: &mut Vec<u8>, source: &[u8], relay: &mut Vec<u8>) -> Outcome {
        let source = &source[self.segments.get(index)];
        let buffers = Buffers::Separate(source, on_leader(host, relay, source.len()));
        self.local_root.map_or(Ok(()), |root| multicast(host, buffers, 0..source.len(), root, |to| to == 0))
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, relay: &mut [u8]) -> Outcome {
        let data = &mut relay[..self.segments.get(index).len()];
        on_level(
            leaders,
            scratch,
            Operation::Broadcast,
            Pattern::Broadcast { root: self.root_host }.on(Buffers::InPlace(data)),
        )
    }

    fn down(&self, index: usize, host: &mut Team<'_>, relay: &[u8], mut buffers: Buffers<'_>) -> Outcome {
        let target = &mut buffers.target()[self.segments.get(index)];
        let all = 0..target.len();
        multicast(host, Buffers::Separate(relay, target), all, 0, |to| Some(to) != self.local_root)
    }
}

pub(super) struct Reduce<'a> {
    segments: Segments,
    reducer: Reducer<'a>,
    root: Option<usize>,
}

impl<'a> Reduce<'a> {
    pub fn new(group: &Group, len: usize, reducer: Reducer<'a>, root: Option<usize>) -> Self {
        Self { segments: Segments::new(group, len, reducer.unit()), reducer, root }
    }
}

impl Stages for Reduce<'_> {
    fn segments(&self) -> usize {
        self.segments.count()
    }

    fn up(
        &self,
        index: usize,
        host: &mut Team<'_>,
        scratch: &mut Vec<u8>,
        source: &[u8],
        relay: &mut Vec<u8>,
    ) -> Outcome {
        let source = &source[self.segments.get(index)];
        let partial = on_leader(host, relay, source.len());
        reduce_up(host, scratch, source, partial, self.reducer)
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, relay: &mut [u8]) -> Outcome {
        let buffers = Buffers::InPlace(&mut relay[..self.segments.get(index).len()]);
        let root = self.root.map(|root| leaders.group.topology.host_of[root]);
        let operation = if root.is_some() { Operation::Reduce } else { Operation::AllReduce };
        on_level(leaders, scratch, operation, Pattern::Reduce { reducer: self.reducer.stage(true), root }.on(buffers))
    }

    fn down(&self, index: usize, host: &mut Team<'_>, relay: &[u8], mut buffers: Buffers<'_>) -> Outcome {
        let (segment, neighbours) = (self.segments.get(index), host.group.topology.neighbours(host.group.rank));
        let target = buffers.target().get_mut(segment.clone()).unwrap_or_default();
        let gets = |to: usize| self.root.is_none_or(|root| root == neighbours[to]);
        multicast(host, Buffers::Separate(relay, target), 0..segment.len(), 0, gets)
    }
}

/// The segments of a buffer that has a part for each rank. A host's *block* is its ranks' parts, one after the other.
/// A segment has a share of every block, so that all links work at once.
pub(super) struct Blocks<'a> {
    group: &'a Group,
    parts: Parts<'a>,
    share: usize,
    count: usize,
}

/// What a segment has of one rank's part: the span in the whole buffer, and that in the relay.
#[derive(Clone, Default)]
struct Piece {
    whole: Span,
    relay: Span,
}

/// One segment of [`Blocks`]. The relay holds it host by host.
struct Segment {
    /// By rank.
    pieces: Vec<Piece>,
    host_lens: Vec<usize>,
    len: usize,
}

impl<'a> Blocks<'a> {
    pub fn new(group: &'a Group, parts: Parts<'a>, unit: usize) -> Self {
        let block = |host| group.topology.ranks_on(host).iter().map(|&rank| parts.len(rank)).sum::<usize>();
        let blocks = (0..group.topology.hosts.len()).map(block);
        let (longest, total) = blocks.fold((1, 0), |(longest, total), len| (len.max(longest), total + len));
        // Where hosts' ranks interleave, each piece of a segment takes a round of its own within the host.
        let is_scattered = group.topology.is_interleaved && total / group.size() < SHORT_PART;
        let share = if is_scattered { longest } else { share(group, unit) };
        Self { group, parts, share, count: longest.div_ceil(share) }
    }

    fn segment(&self, index: usize) -> Segment {
        let piece = |whole| Piece { whole, relay: 0..0 };
        let pieces = (0..self.group.size()).map(self.parts.spans()).map(piece).collect();
        let mut segment = Segment { pieces, host_lens: vec![0; self.group.topology.hosts.len()], len: 0 };
        for (host, taken) in segment.host_lens.iter_mut().enumerate() {
            let mut to_skip = index * self.share;
            for &rank in self.group.topology.ranks_on(host) {
                let part = &segment.pieces[rank].whole;
                let skipped = to_skip.min(part.len());
                let (start, len) = (part.start + skipped, (part.len() - skipped).min(self.share - *taken));
                segment.pieces[rank] = Piece { whole: start..start + len, relay: segment.len..segment.len + len };
                (to_skip, *taken, segment.len) = (to_skip - skipped, *taken + len, segment.len + len);
            }
        }
        segment
    }

    /// Where this rank's piece is in the smaller buffer, which holds its part alone unless it is `in_place`.
    fn own(&self, segment: &Segment, in_place: bool) -> Span {
        let whole = &segment.pieces[self.group.rank].whole;
        let origin = if in_place { 0 } else { self.parts.span(self.group.rank).start };
        whole.start - origin..whole.end - origin
    }

    /// Where the piece of this host's rank `number` is in the relay, if this rank has one.
    fn in_relay(&self, segment: &Segment, number: usize) -> Span {
        let neighbours = self.group.topology.neighbours(self.group.rank);
        span_if(neighbours[0] == self.group.rank, &segment.pieces[neighbours[number]].relay)
    }
}

impl Segment {
    /// The longest spans of the whole buffer that the pieces cover, in order.
    fn runs(&self) -> impl Iterator<Item = Span> {
        let runs = self.pieces.chunk_by(|left, right| left.whole.end == right.whole.start);
        runs.map(|run| run[0].whole.start..run[run.len() - 1].whole.end).filter(|run| !run.is_empty())
    }
}

pub(super) struct AllGather<'a>(pub Blocks<'a>);

impl Stages for AllGather<'_> {
    fn segments(&self) -> usize {
        self.0.count
    }

    fn up(&self, index: usize, host: &mut Team<'_>, _: &mut Vec<u8>, source: &[u8], relay: &mut Vec<u8>) -> Outcome {
        let (blocks, segment) = (&self.0, self.0.segment(index));
        // A source that is as long as the part has it at its start, whether or not it is the target too.
        let own = blocks.own(&segment, source.len() != blocks.parts.len(blocks.group.rank));
        let buffers = Buffers::Separate(source, on_leader(host, relay, segment.len));
        host.copy(buffers, Shape::Broadcast, |to| span_if(to == 0, &own), |from| blocks.in_relay(&segment, from))
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, relay: &mut [u8]) -> Outcome {
        let segment = self.0.segment(index);
        let (buffers, parts) = (Buffers::InPlace(&mut relay[..segment.len]), Parts::Counts(&segment.host_lens, 1));
        on_level(leaders, scratch, Operation::AllGatherV, Pattern::Gather { parts, root: None }.on(buffers))
    }

    fn down(&self, index: usize, host: &mut Team<'_>, relay: &[u8], mut buffers: Buffers<'_>) -> Outcome {
        let (segment, target) = (self.0.segment(index), buffers.target());
        if host.rank == 0 {
            segment
                .pieces
                .iter()
                .for_each(|piece| target[piece.whole.clone()].copy_from_slice(&relay[piece.relay.clone()]));
        }
        segment.runs().try_for_each(|run| multicast(host, Buffers::InPlace(target), run, 0, |to| to != 0))
    }
}

pub(super) struct ReduceScatter<'a>(pub Blocks<'a>, pub Reducer<'a>);

impl Stages for ReduceScatter<'_> {
    fn segments(&self) -> usize {
        self.0.count
    }

    fn up(
        &self,
        index: usize,
        host: &mut Team<'_>,
        scratch: &mut Vec<u8>,
        source: &[u8],
        relay: &mut Vec<u8>,
    ) -> Outcome {
        let segment = self.0.segment(index);
        let mut rest = on_leader(host, relay, segment.len);
        for run in segment.runs() {
            let partial = rest.split_off_mut(..run.len()).unwrap_or_default();
            reduce_up(host, scratch, &source[run], partial, self.1)?;
        }
        if host.rank == 0 && !host.group.topology.by_host.is_sorted() {
            std::mem::swap(relay, scratch);
            let (mut by_rank, by_host) = (&scratch[..], grow_to(relay, segment.len));
            for piece in segment.pieces {
                let data;
                (data, by_rank) = by_rank.split_at(piece.relay.len());
                by_host[piece.relay].copy_from_slice(data);
            }
        }
        Ok(())
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, relay: &mut [u8]) -> Outcome {
        let segment = self.0.segment(index);
        let (buffers, parts) = (Buffers::InPlace(&mut relay[..segment.len]), Parts::Counts(&segment.host_lens, 1));
        let work = Pattern::ReduceScatter { reducer: self.1.stage(true), parts }.on(buffers);
        on_level(leaders, scratch, Operation::ReduceScatterV, work)
    }

    fn down(&self, index: usize, host: &mut Team<'_>, relay: &[u8], mut buffers: Buffers<'_>) -> Outcome {
        let (blocks, segment) = (&self.0, self.0.segment(index));
        let own = blocks.own(&segment, matches!(buffers, Buffers::InPlace(_)));
        let buffers = Buffers::Separate(relay, buffers.target());
        host.copy(buffers, Shape::Scatter, |to| blocks.in_relay(&segment, to), |from| span_if(from == 0, &own))
    }
}
