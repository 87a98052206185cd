//! What each collective does with one segment in each stage.

use allhands_transports::{Buffers, Fold, Route, Shape, Span};

use crate::Operation;
use crate::algorithms::flat::{self, only, spread};
use crate::algorithms::rounds::{Rounds, Step};
use crate::algorithms::team::{Team, room};
use crate::algorithms::{Parts, Work};
use crate::group::Group;
use crate::reduction::Reducer;

/// Each host's share of a segment. Nothing hides the way up of the first segment and the way down of the last, so
/// they are short, but each costs a trip over the network.
const SHARE: usize = 512 << 10;
/// It bounds a leader's slots, until the hosts are so many that shares would fall below [`SHORT_PART`].
const MAX_SEGMENT: usize = 8 << 20;
/// Less than this is not worth a round of its own.
const SHORT_PART: usize = 32 << 10;

/// Open MPI sends this much over TCP without a handshake. A handshake would queue behind the data that goes the other
/// way, and leave a slow link idle a quarter of the time.
const EAGER_PIECE: usize = 60_000;

/// The stages of a collective. Only the leader's `slot` holds anything.
pub(super) trait Stages {
    fn segments(&self) -> usize;

    /// Fills `slot` from the sources of the ranks of this `host`.
    fn up(&self, index: usize, host: &mut Team<'_>, scratch: &mut Vec<u8>, source: &[u8], slot: &mut Vec<u8>) -> Step;

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, slot: &mut [u8]) -> Step;

    /// Writes the targets of the ranks of this `host` from `slot`.
    fn down(&self, index: usize, host: &mut Team<'_>, slot: &[u8], buffers: Buffers<'_>) -> Step;
}

/// A host's share of a segment, in whole elements.
fn share(group: &Group, unit: usize) -> usize {
    (MAX_SEGMENT / group.topology.hosts.len()).clamp(SHORT_PART, SHARE) / unit * unit
}

/// The first `len` bytes of the leader's slot, and nothing on the other ranks.
fn leaders_room<'a>(host: &Team<'_>, slot: &'a mut Vec<u8>, len: usize) -> &'a mut [u8] {
    room(slot, if host.rank == 0 { len } else { 0 })
}

/// Runs `work`, whose output is a slot, with the algorithm that suits the team's level.
fn on_level(team: &mut Team<'_>, scratch: &mut Vec<u8>, operation: Operation, mut work: Work<'_>) -> Step {
    let table = if team.is_network { &team.group.tables.leaders } else { &team.group.tables.host };
    let algorithm = table.choose(operation, work.bytes(team.size)).algorithm;
    let max_transfer = if team.is_network { team.route.split.min(EAGER_PIECE) } else { team.route.split };
    let change = |route: &mut Route| (route.bypass_cache, route.split) = (false, max_transfer);
    team.with_route(change, |team| flat::run(team, &mut work, algorithm, scratch))
}

/// Reduces the host's sources into its leader's `partial`.
fn reduce_up(
    host: &mut Team<'_>,
    scratch: &mut Vec<u8>,
    source: &[u8],
    partial: &mut [u8],
    reducer: Reducer<'_>,
) -> Step {
    let work = Work::Reduce { buffers: Buffers::Apart(source, partial), reducer: reducer.stage(false), root: Some(0) };
    on_level(host, scratch, Operation::Reduce, work)
}

/// The stages of a header with no data.
pub(super) struct Nothing;

impl Stages for Nothing {
    fn segments(&self) -> usize {
        0
    }

    fn up(&self, _: usize, _: &mut Team<'_>, _: &mut Vec<u8>, _: &[u8], _: &mut Vec<u8>) -> Step {
        Ok(())
    }

    fn across(&self, _: usize, _: &mut Team<'_>, _: &mut Vec<u8>, _: &mut [u8]) -> Step {
        Ok(())
    }

    fn down(&self, _: usize, _: &mut Team<'_>, _: &[u8], _: Buffers<'_>) -> Step {
        Ok(())
    }
}

/// The segments of a buffer that is the same on all ranks.
struct Slices {
    len: usize,
    step: usize,
}

impl Slices {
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
    slices: Slices,
    root_host: usize,
    /// The root's number on this host, if it is here.
    local_root: Option<usize>,
}

impl Broadcast {
    pub fn new(group: &Group, len: usize, root: usize) -> Self {
        let root_host = group.topology.host_of[root];
        let local_root = (group.topology.host_of[group.rank] == root_host).then(|| group.topology.position[root]);
        Self { slices: Slices::new(group, len, 1), root_host, local_root }
    }
}

impl Stages for Broadcast {
    fn segments(&self) -> usize {
        self.slices.count()
    }

    fn up(&self, index: usize, host: &mut Team<'_>, _: &mut Vec<u8>, source: &[u8], slot: &mut Vec<u8>) -> Step {
        let source = &source[self.slices.get(index)];
        let buffers = Buffers::Apart(source, leaders_room(host, slot, source.len()));
        self.local_root.map_or(Ok(()), |root| spread(host, buffers, 0..source.len(), root, |to| to == 0))
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, slot: &mut [u8]) -> Step {
        let data = &mut slot[..self.slices.get(index).len()];
        on_level(leaders, scratch, Operation::Broadcast, Work::Broadcast { data, root: self.root_host })
    }

    fn down(&self, index: usize, host: &mut Team<'_>, slot: &[u8], mut buffers: Buffers<'_>) -> Step {
        let target = &mut buffers.target()[self.slices.get(index)];
        let all = 0..target.len();
        spread(host, Buffers::Apart(slot, target), all, 0, |to| Some(to) != self.local_root)
    }
}

pub(super) struct Reduce<'a> {
    slices: Slices,
    reducer: Reducer<'a>,
    root: Option<usize>,
}

impl<'a> Reduce<'a> {
    pub fn new(group: &Group, len: usize, reducer: Reducer<'a>, root: Option<usize>) -> Self {
        Self { slices: Slices::new(group, len, reducer.unit()), reducer, root }
    }
}

impl Stages for Reduce<'_> {
    fn segments(&self) -> usize {
        self.slices.count()
    }

    fn up(&self, index: usize, host: &mut Team<'_>, scratch: &mut Vec<u8>, source: &[u8], slot: &mut Vec<u8>) -> Step {
        let source = &source[self.slices.get(index)];
        let partial = leaders_room(host, slot, source.len());
        reduce_up(host, scratch, source, partial, self.reducer)
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, slot: &mut [u8]) -> Step {
        let buffers = Buffers::InPlace(&mut slot[..self.slices.get(index).len()]);
        let root = self.root.map(|root| leaders.group.topology.host_of[root]);
        let operation = if root.is_some() { Operation::Reduce } else { Operation::AllReduce };
        on_level(leaders, scratch, operation, Work::Reduce { buffers, reducer: self.reducer.stage(true), root })
    }

    fn down(&self, index: usize, host: &mut Team<'_>, slot: &[u8], mut buffers: Buffers<'_>) -> Step {
        let (segment, neighbours) = (self.slices.get(index), host.group.topology.neighbours(host.group.rank));
        let target = buffers.target().get_mut(segment.clone()).unwrap_or_default();
        let gets = |to: usize| self.root.is_none_or(|root| root == neighbours[to]);
        spread(host, Buffers::Apart(slot, target), 0..segment.len(), 0, gets)
    }
}

/// The segments of a buffer that has a part for each rank. A host's *block* is its ranks' parts, one after the other.
/// A segment has a share of every block, so that all links work at once.
struct Blocks<'a> {
    group: &'a Group,
    parts: Parts<'a>,
    share: usize,
    count: usize,
}

/// What a segment has of one rank's part: the span in the whole buffer, and that in the slot.
#[derive(Clone, Default)]
struct Piece {
    whole: Span,
    slot: Span,
}

/// One segment of [`Blocks`]. The slot holds it host by host.
struct Cut {
    /// By rank.
    pieces: Vec<Piece>,
    host_lens: Vec<usize>,
    len: usize,
}

impl<'a> Blocks<'a> {
    fn new(group: &'a Group, parts: Parts<'a>, unit: usize) -> Self {
        let block = |host| group.topology.ranks_on(host).iter().map(|&rank| parts.len(rank)).sum::<usize>();
        let blocks = (0..group.topology.hosts.len()).map(block);
        let (longest, total) = blocks.fold((1, 0), |(longest, total), len| (len.max(longest), total + len));
        // Where hosts' ranks interleave, each piece of a segment takes a round of its own within the host.
        let is_scattered = group.topology.is_interleaved && total / group.size() < SHORT_PART;
        let share = if is_scattered { longest } else { share(group, unit) };
        Self { group, parts, share, count: longest.div_ceil(share) }
    }

    fn cut(&self, index: usize) -> Cut {
        let piece = |whole| Piece { whole, slot: 0..0 };
        let pieces = (0..self.group.size()).map(self.parts.spans()).map(piece).collect();
        let mut cut = Cut { pieces, host_lens: vec![0; self.group.topology.hosts.len()], len: 0 };
        for (host, taken) in cut.host_lens.iter_mut().enumerate() {
            let mut to_skip = index * self.share;
            for &rank in self.group.topology.ranks_on(host) {
                let part = &cut.pieces[rank].whole;
                let skipped = to_skip.min(part.len());
                let (start, len) = (part.start + skipped, (part.len() - skipped).min(self.share - *taken));
                cut.pieces[rank] = Piece { whole: start..start + len, slot: cut.len..cut.len + len };
                (to_skip, *taken, cut.len) = (to_skip - skipped, *taken + len, cut.len + len);
            }
        }
        cut
    }

    /// Where this rank's piece is in the smaller buffer, which holds its part alone unless it is `in_place`.
    fn own(&self, cut: &Cut, in_place: bool) -> Span {
        let whole = &cut.pieces[self.group.rank].whole;
        let origin = if in_place { 0 } else { self.parts.span(self.group.rank).start };
        whole.start - origin..whole.end - origin
    }

    /// Where the piece of this host's rank `number` is in the slot, if this rank has one.
    fn in_slot(&self, cut: &Cut, number: usize) -> Span {
        let neighbours = self.group.topology.neighbours(self.group.rank);
        only(neighbours[0] == self.group.rank, &cut.pieces[neighbours[number]].slot)
    }
}

impl Cut {
    /// The longest spans of the whole buffer that the pieces cover, in order.
    fn runs(&self) -> impl Iterator<Item = Span> {
        let runs = self.pieces.chunk_by(|left, right| left.whole.end == right.whole.start);
        runs.map(|run| run[0].whole.start..run[run.len() - 1].whole.end).filter(|run| !run.is_empty())
    }
}

pub(super) struct AllGather<'a> {
    blocks: Blocks<'a>,
}

impl<'a> AllGather<'a> {
    pub fn new(group: &'a Group, parts: Parts<'a>) -> Self {
        Self { blocks: Blocks::new(group, parts, 1) }
    }
}

impl Stages for AllGather<'_> {
    fn segments(&self) -> usize {
        self.blocks.count
    }

    fn up(&self, index: usize, host: &mut Team<'_>, _: &mut Vec<u8>, source: &[u8], slot: &mut Vec<u8>) -> Step {
        let (blocks, cut) = (&self.blocks, self.blocks.cut(index));
        // A source that is as long as the part has it at its start, whether or not it is the target too.
        let own = blocks.own(&cut, source.len() != blocks.parts.len(blocks.group.rank));
        let buffers = Buffers::Apart(source, leaders_room(host, slot, cut.len));
        host.copy(buffers, Shape::Whole, |to| only(to == 0, &own), |from| blocks.in_slot(&cut, from))
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, slot: &mut [u8]) -> Step {
        let cut = self.blocks.cut(index);
        let (buffers, parts) = (Buffers::InPlace(&mut slot[..cut.len]), Parts::Counts(&cut.host_lens, 1));
        on_level(leaders, scratch, Operation::AllGatherV, Work::Gather { buffers, parts, root: None })
    }

    fn down(&self, index: usize, host: &mut Team<'_>, slot: &[u8], mut buffers: Buffers<'_>) -> Step {
        let (cut, target) = (self.blocks.cut(index), buffers.target());
        if host.rank == 0 {
            cut.pieces.iter().for_each(|piece| target[piece.whole.clone()].copy_from_slice(&slot[piece.slot.clone()]));
        }
        cut.runs().try_for_each(|run| spread(host, Buffers::InPlace(target), run, 0, |to| to != 0))
    }
}

pub(super) struct ReduceScatter<'a> {
    blocks: Blocks<'a>,
    reducer: Reducer<'a>,
}

impl<'a> ReduceScatter<'a> {
    pub fn new(group: &'a Group, parts: Parts<'a>, reducer: Reducer<'a>) -> Self {
        Self { blocks: Blocks::new(group, parts, reducer.unit()), reducer }
    }
}

impl Stages for ReduceScatter<'_> {
    fn segments(&self) -> usize {
        self.blocks.count
    }

    fn up(&self, index: usize, host: &mut Team<'_>, scratch: &mut Vec<u8>, source: &[u8], slot: &mut Vec<u8>) -> Step {
        let cut = self.blocks.cut(index);
        let mut rest = leaders_room(host, slot, cut.len);
        for run in cut.runs() {
            let partial = rest.split_off_mut(..run.len()).unwrap_or_default();
            reduce_up(host, scratch, &source[run], partial, self.reducer)?;
        }
        if host.rank == 0 && !host.group.topology.by_host.is_sorted() {
            std::mem::swap(slot, scratch);
            let (mut by_rank, by_host) = (&scratch[..], room(slot, cut.len));
            for piece in cut.pieces {
                let data;
                (data, by_rank) = by_rank.split_at(piece.slot.len());
                by_host[piece.slot].copy_from_slice(data);
            }
        }
        Ok(())
    }

    fn across(&self, index: usize, leaders: &mut Team<'_>, scratch: &mut Vec<u8>, slot: &mut [u8]) -> Step {
        let cut = self.blocks.cut(index);
        let (buffers, parts) = (Buffers::InPlace(&mut slot[..cut.len]), Parts::Counts(&cut.host_lens, 1));
        let work = Work::ReduceScatter { buffers, reducer: self.reducer.stage(true), parts };
        on_level(leaders, scratch, Operation::ReduceScatterV, work)
    }

    fn down(&self, index: usize, host: &mut Team<'_>, slot: &[u8], mut buffers: Buffers<'_>) -> Step {
        let (blocks, cut) = (&self.blocks, self.blocks.cut(index));
        let own = blocks.own(&cut, matches!(buffers, Buffers::InPlace(_)));
        let buffers = Buffers::Apart(slot, buffers.target());
        host.copy(buffers, Shape::Pieces, |to| blocks.in_slot(&cut, to), |from| only(from == 0, &own))
    }
}
