//! The built-in table. `allhands tune` measures a better one for a given machine.

use super::{Algorithm, Rule, Transport};
use crate::Operation::{self, AllReduce, Broadcast, Reduce, ReduceScatter, ReduceScatterV, Scan};

/// Outputs this large leave the caches anyway.
pub(super) const BYPASS_CACHE_FROM: usize = 16 << 20;

/// What a table depends on besides the settings.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub ranks: usize,
    pub hosts: usize,
    /// The transport that reads a peer's private memory, if there is one.
    pub pull: Option<Transport>,
    pub crowded: bool,
    pub has_network: bool,
}

/// The bytes that a rank stages at a time.
#[inline]
pub(super) fn chunk(crowded: bool, ranks: usize, _bytes: Option<usize>) -> usize {
    // With a core each, small chunks overlap the two copies. Otherwise every beat costs a context switch.
    if crowded { usize::MAX } else { ranks * (16 << 10) }
}

/// The size from which a reduction is better split, and a broadcast too if it is ever.
fn split_from(shape: Shape, over_network: bool) -> usize {
    match (shape.ranks, over_network) {
        (..=2, _) => 256 << 10,
        (ranks, false) => (32 << 10) / ranks.min(32),
        (_, true) => 16 << 10,
    }
}

/// The algorithm that suits a flat team.
fn algorithm(shape: Shape, over_network: bool, operation: Operation, bytes: usize) -> Algorithm {
    match operation {
        Broadcast if !over_network => Algorithm::Direct,
        Broadcast | Reduce if shape.ranks <= 2 => Algorithm::Direct,
        AllReduce | Reduce | Broadcast if shape.ranks > 1 && bytes >= split_from(shape, over_network) => {
            Algorithm::Split
        }
        AllReduce | Reduce | Broadcast if over_network && shape.ranks > 8 => Algorithm::Tree,
        _ => Algorithm::Direct,
    }
}

pub(super) fn rules(shape: Shape) -> Vec<Rule> {
    let from = |operation, bytes, transport| Rule { operation, bytes: bytes..usize::MAX, transport, algorithm: None };
    // A rule that chooses nothing still starts a step, at which `feasible` chooses the algorithm anew.
    let mut rules = vec![from(None, split_from(shape, false), None), from(None, split_from(shape, true), None)];
    match shape.pull {
        Some(Transport::Threads) => rules.push(from(None, 4 << 10, shape.pull)),
        // A reduction has to copy what it pulls before it can use it, which staging does more cheaply.
        Some(_) => {
            let reductions = [AllReduce, Reduce, ReduceScatter, ReduceScatterV, Scan, Operation::ExclusiveScan];
            rules.extend(reductions.map(|operation| from(Some(operation), 0, Some(Transport::Shm))));
            rules.push(from(None, if shape.crowded { 256 << 10 } else { 1 << 20 }, shape.pull));
        }
        None => {}
    }
    rules
}

impl Shape {
    /// What comes closest to the wanted transport and algorithm on this team.
    pub fn feasible(
        self,
        operation: Operation,
        bytes: usize,
        wanted: (Transport, Option<Algorithm>),
    ) -> (Transport, Algorithm) {
        let transport = match wanted.0 {
            _ if self.hosts == self.ranks && self.hosts > 1 => Transport::Mpi,
            Transport::Mpi if self.has_network => Transport::Mpi,
            Transport::Cma | Transport::Threads => self.pull.unwrap_or(Transport::Shm),
            _ => Transport::Shm,
        };
        let over_network = transport == Transport::Mpi;
        let algorithm = match wanted.1 {
            _ if self.hosts > 1 && !over_network => Algorithm::Hierarchical,
            Some(flat) if flat != Algorithm::Hierarchical && matches!(operation, AllReduce | Reduce | Broadcast) => {
                flat
            }
            _ => algorithm(self, over_network, operation, bytes),
        };
        (transport, algorithm)
    }
}
