//! The collective algorithms. They work on bytes, in rounds, and so serve every element type and every transport.
//!
//! In a *round*, each rank of a *team* sends spans of its source buffer to others, and copies or *folds* (reduces) what it
//! receives into spans of its target buffer. A call's first round carries its *header*, the hash of its signature, and
//! writes nothing unless the headers of all ranks agree.

mod executor;
pub(crate) mod flat;
mod hierarchy;
pub(crate) mod rounds;
mod team;

use allhands_transports::{Buffers, Fault, Header, Span, Watch};

pub(crate) use executor::Executor;
use team::Team;
pub(crate) use team::Workspace;

use crate::group::Group;
use crate::reduction::Reducer;
use crate::{Algorithm, Operation};

/// How a buffer is divided among the ranks.
#[derive(Clone, Copy)]
pub(crate) enum Parts<'a> {
    /// This many bytes each, in rank order.
    Even(usize),
    /// So many elements each, in rank order and with no gaps, of this size.
    Counts(&'a [usize], usize),
    /// So many elements each, from these indices on, of this size.
    Displaced(&'a [usize], &'a [usize], usize),
}

impl Parts<'_> {
    #[inline]
    pub fn len(self, rank: usize) -> usize {
        match self {
            Self::Even(len) => len,
            Self::Counts(counts, unit) | Self::Displaced(counts, _, unit) => counts[rank] * unit,
        }
    }

    /// Gives each rank's span. It must be asked for every rank, in order.
    #[inline]
    pub fn spans(self) -> impl FnMut(usize) -> Span {
        let mut end = 0;
        move |rank| {
            let start = self.displacement(rank).unwrap_or(end);
            end = start + self.len(rank);
            start..end
        }
    }

    #[inline]
    pub fn span(self, rank: usize) -> Span {
        let start = self.displacement(rank).unwrap_or_else(|| self.total(rank));
        start..start + self.len(rank)
    }

    /// The bytes of the first `ranks` parts together.
    #[inline]
    pub fn total(self, ranks: usize) -> usize {
        (0..ranks).map(|rank| self.len(rank)).sum()
    }

    /// Where the part of `rank` starts, if that is given. As in MPI, that of an empty part means nothing.
    #[inline]
    fn displacement(self, rank: usize) -> Option<usize> {
        let Self::Displaced(counts, starts, unit) = self else { return None };
        Some(if counts[rank] == 0 { 0 } else { starts[rank] * unit })
    }
}

/// What a collective has to do on this rank. All lengths have been validated.
pub(crate) struct Work<'a> {
    /// One that is in place is the larger of the two, and holds this rank's part in its place.
    pub buffers: Buffers<'a>,
    pub pattern: Pattern<'a>,
}

/// How data moves among the ranks. Where a root is optional, all ranks get the result if there is none. With `Barrier`,
/// they only compare their headers.
#[derive(Clone, Copy)]
pub(crate) enum Pattern<'a> {
    Barrier,
    Broadcast { root: usize },
    Reduce { reducer: Reducer<'a>, root: Option<usize> },
    ReduceScatter { reducer: Reducer<'a>, parts: Parts<'a> },
    Scan { reducer: Reducer<'a>, inclusive: bool },
    Gather { parts: Parts<'a>, root: Option<usize> },
    Scatter { parts: Parts<'a>, root: usize },
    AllToAll { sends: Parts<'a>, receives: Parts<'a> },
}

impl<'a> Pattern<'a> {
    #[inline]
    pub fn on(self, buffers: Buffers<'a>) -> Work<'a> {
        Work { buffers, pattern: self }
    }
}

impl Work<'_> {
    #[inline]
    pub fn nothing() -> Self {
        Pattern::Barrier.on(Buffers::none())
    }

    /// The bytes of this rank's larger buffer in host memory.
    #[inline]
    pub fn longest(&mut self) -> usize {
        self.buffers.source().len().max(self.buffers.target().len())
    }

    /// The size that paths are chosen by: that of the largest buffer on any rank, as far as this rank knows.
    #[inline]
    pub fn bytes(&mut self, size: usize) -> usize {
        self.bytes_known_to_all(size).unwrap_or_else(|| self.longest())
    }

    /// The same size, for the calls in which this rank's own buffers may be shorter or longer than that.
    #[inline]
    pub fn bytes_known_to_all(&self, size: usize) -> Option<usize> {
        match self.pattern {
            Pattern::Gather { parts: Parts::Even(len), .. } | Pattern::Scatter { parts: Parts::Even(len), .. } => {
                Some(len.saturating_mul(size))
            }
            Pattern::Gather { parts: parts @ Parts::Displaced(..), root: None } => Some(parts.total(size)),
            _ => None,
        }
    }
}

/// Picks a path for `work`, and does it if all ranks' headers agree. It tells whether they did.
///
/// Ranks that disagree may well pick different paths, so the header takes a way that does not depend on the path: through
/// shared memory within each host, and over the network only between hosts.
fn run(
    group: &Group,
    workspace: &mut Workspace,
    operation: Operation,
    header: Header,
    work: &mut Work<'_>,
    watch: &dyn Watch,
) -> Result<bool, Fault> {
    let bytes = work.bytes(group.size());
    let path = group.tables.all.choose(operation, bytes);
    tracing::debug!("rank {}: {operation} of {bytes} bytes takes {path}", group.rank);
    group.tracer.note_path(path, bytes);
    let Workspace { lists, scratch, leader } = workspace;
    let mut team = Team::of_host(group, lists, group.route(operation, path, bytes), watch);
    // This becomes `None` once a round has carried it. Otherwise the algorithm's first round does.
    let mut header = Some(header);
    if group.topology.has_two_levels() {
        let mut hierarchy = hierarchy::Hierarchy { team: &mut team, header: header.take(), scratch, leader };
        if path.algorithm == Algorithm::Hierarchical && hierarchy::suits(work, &group.topology) {
            return hierarchy.run(work);
        }
        if !hierarchy.run(&mut Work::nothing())? {
            return Ok(false);
        }
        team.widen_to_all(!path.transport.is_network());
    } else if path.transport.is_network() {
        if group.topology.hosts.len() == 1 && !team.run_with_header(header.take(), |_| Ok(()))?.agrees() {
            return Ok(false);
        }
        team.widen_to_all(false);
    }
    let algorithm = match path.algorithm {
        Algorithm::Hierarchical => group.tables.network.choose(operation, bytes).algorithm,
        flat => flat,
    };
    Ok(team.run_with_header(header, |team| flat::run(team, work, algorithm, scratch))?.agrees())
}
