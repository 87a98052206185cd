//! The algorithms. They work on bytes, in rounds, and so serve every element type and every transport.

mod flat;
mod hierarchy;
#[cfg(feature = "nccl")]
mod plan;
mod rounds;
mod team;

use allhands_transports::{Buffers, Fault, Header, Span, Watch};

#[cfg(feature = "nccl")]
pub(crate) use plan::Plan;
use team::Team;
pub use team::Traffic;
pub(crate) use team::Workspace;

use crate::communicator::Core;
use crate::reduction::Reducer;
use crate::{Algorithm, Operation, Transport};

/// How a buffer is divided among the ranks: in order, and with no gaps.
#[derive(Clone, Copy)]
pub(crate) enum Parts<'a> {
    /// This many bytes each.
    Even(usize),
    /// So many elements each, of this size.
    Counts(&'a [usize], usize),
}

impl Parts<'_> {
    #[inline]
    pub fn len(self, rank: usize) -> usize {
        match self {
            Self::Even(len) => len,
            Self::Counts(counts, unit) => counts[rank] * unit,
        }
    }

    /// Gives each rank's span. It must be asked for every rank, in order.
    #[inline]
    pub fn spans(self) -> impl FnMut(usize) -> Span {
        let mut end = 0;
        move |rank| {
            let start = end;
            end += self.len(rank);
            start..end
        }
    }

    #[inline]
    pub fn span(self, rank: usize) -> Span {
        let start = (0..rank).map(|earlier| self.len(earlier)).sum();
        start..start + self.len(rank)
    }
}

/// What a collective has to do on this rank. All lengths have been validated.
///
/// Where a root is optional, all ranks get the result if there is none. An in-place buffer is the larger of the two,
/// and holds this rank's part in its place.
pub(crate) enum Work<'a> {
    Nothing,
    Broadcast { data: &'a mut [u8], root: usize },
    Reduce { buffers: Buffers<'a>, reducer: Reducer<'a>, root: Option<usize> },
    ReduceScatter { buffers: Buffers<'a>, reducer: Reducer<'a>, parts: Parts<'a> },
    Scan { buffers: Buffers<'a>, reducer: Reducer<'a>, inclusive: bool },
    Gather { buffers: Buffers<'a>, parts: Parts<'a>, root: Option<usize> },
    Scatter { buffers: Buffers<'a>, parts: Parts<'a>, root: usize },
    AllToAll { buffers: Buffers<'a>, sends: Parts<'a>, receives: Parts<'a> },
}

impl Work<'_> {
    /// The bytes of this rank's larger buffer in host memory.
    #[inline]
    pub fn longest(&mut self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Broadcast { data, .. } => data.len(),
            Self::Reduce { buffers, .. }
            | Self::ReduceScatter { buffers, .. }
            | Self::Scan { buffers, .. }
            | Self::Gather { buffers, .. }
            | Self::Scatter { buffers, .. }
            | Self::AllToAll { buffers, .. } => buffers.source().len().max(buffers.target().len()),
        }
    }

    /// The size that paths are chosen by: that of the largest buffer on any rank, as far as this rank knows.
    #[inline]
    pub fn bytes(&mut self, size: usize) -> usize {
        match self {
            Self::Gather { parts: Parts::Even(len), .. } | Self::Scatter { parts: Parts::Even(len), .. } => {
                len.saturating_mul(size)
            }
            _ => self.longest(),
        }
    }
}

/// Does `work` if all ranks' headers agree, and tells whether they did.
///
/// Headers always take the same way, whatever path a rank picks: ranks that disagree may well pick different ones.
pub(crate) fn run(
    core: &Core,
    workspace: &mut Workspace,
    operation: Operation,
    header: Header,
    work: &mut Work<'_>,
    watch: &dyn Watch,
) -> Result<bool, Fault> {
    let bytes = work.bytes(core.size());
    let path = core.tables.all.choose(operation, bytes);
    tracing::debug!("rank {}: {operation} of {bytes} bytes takes {path}", core.rank);
    core.note_step(path, bytes);
    let route = core.route(operation, path, bytes);
    let Workspace { lists, scratch, spare } = workspace;
    let mut team = Team::local(core, lists, route, watch);
    let over_network = path.transport == Transport::Mpi;
    let mut header = Some(header);
    if core.topology.has_two_levels() {
        let mut levels = hierarchy::Levels { team: &mut team, header, scratch, spare };
        if path.algorithm == Algorithm::Hierarchical && hierarchy::suits(work, &core.topology) {
            return levels.run(work);
        }
        if !levels.run(&mut Work::Nothing)? {
            return Ok(false);
        }
        header = None;
        team.reach_all(!over_network);
    } else if over_network {
        if core.topology.hosts.len() == 1 && !team.agreed(header.take(), |_| Ok(()))?.agrees() {
            return Ok(false);
        }
        team.reach_all(false);
    }
    let algorithm = match path.algorithm {
        Algorithm::Hierarchical => core.tables.network.choose(operation, bytes).algorithm,
        flat => flat,
    };
    Ok(team.agreed(header, |team| flat::run(team, work, algorithm, scratch))?.agrees())
}
