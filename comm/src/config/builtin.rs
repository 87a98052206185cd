//! The built-in table. `allhands tune` measures a better one for a given machine.

use allhands_transports::Route;

use super::{Algorithm, Path, Rule, Transport};
use crate::Operation::{self, AllGather, AllGatherV, AllReduce, Broadcast, Reduce};

/// Once a host's outputs are this large together, they leave the caches anyway.
const BYPASS_CACHE_FROM: usize = 32 << 20;

/// From this size, data that all ranks get is worth a second step, so that it enters each domain once.
const RELAY_FROM: usize = 32 << 10;

/// What a communicator's table depends on besides the settings.
#[derive(Clone, Copy)]
pub(crate) struct Situation {
    pub ranks: usize,
    pub hosts: usize,
    /// The transport that reads a peer's private memory, if there is one.
    pub pull: Option<Transport>,
    /// Some ranks have less than a core each.
    pub is_oversubscribed: bool,
    pub network: Option<Transport>,
    /// The ranks of this host fall into cache or NUMA domains.
    pub has_domains: bool,
}

/// How the rounds of a call of `bytes` move data among the `ranks` of a host, once its `path` has been chosen.
#[inline]
pub(crate) fn route(is_oversubscribed: bool, ranks: usize, operation: Operation, path: Path, bytes: usize) -> Route {
    Route {
        pull_private: matches!(path.transport, Transport::Cma | Transport::Threads),
        pull_shared_from: pull_shared_from(is_oversubscribed, ranks, operation),
        chunk: chunk(is_oversubscribed, ranks, operation, bytes),
        push_one_in: push_one_in(ranks, operation),
        bypass_cache: bytes.saturating_mul(ranks) >= BYPASS_CACHE_FROM,
        ..Route::STAGED
    }
}

/// The bytes that a rank stages at a time. It is the same on all ranks of a call.
#[inline]
fn chunk(is_oversubscribed: bool, ranks: usize, operation: Operation, bytes: usize) -> usize {
    match operation {
        // The barrier after every chunk costs a context switch.
        _ if is_oversubscribed => usize::MAX,
        // Small chunks let the receiver start sooner, but each costs a barrier.
        Broadcast | Reduce | Operation::ExclusiveScan if bytes <= 1 << 20 => (bytes / 2).clamp(32 << 10, 128 << 10),
        Broadcast | Reduce | Operation::ExclusiveScan => usize::MAX,
        _ => ranks * (64 << 10),
    }
}

/// The bytes from which reading data where it lies is worth the wait that tells its owner when all have finished.
#[inline]
fn pull_shared_from(is_oversubscribed: bool, ranks: usize, operation: Operation) -> usize {
    match operation {
        // Staging puts the root's core to work too, which pays for as long as the data is in cache.
        Broadcast if !is_oversubscribed => 8 << 20,
        // Both ranks would read the same lines at once, and take them from each other.
        AllReduce if !is_oversubscribed && ranks == 2 => 8 << 20,
        // A sender that receives nothing is free at once if all that it stages fits its slots.
        Broadcast | Reduce | Operation::ExclusiveScan => (256 << 10) + 1,
        _ if is_oversubscribed => 128 << 10,
        _ => 64 << 10,
    }
}

/// One in how many of its bytes a sender writes into a receiver's shared buffer, or 0. It evens out their work.
#[inline]
fn push_one_in(ranks: usize, operation: Operation) -> usize {
    match operation {
        Broadcast => ranks,
        Operation::Gather | Operation::GatherV => 1,
        _ => 0,
    }
}

/// The size from which a reduction is better split, and a broadcast too if it is ever.
fn split_from(situation: Situation, over_network: bool) -> usize {
    match (situation.ranks, over_network) {
        // Two ranks move the same bytes either way, and splitting only halves the arithmetic and the reads.
        (..=2, false) => 16 << 20,
        (..=2, true) => 256 << 10,
        (ranks, false) => (32 << 10) / ranks.min(32),
        (_, true) => 16 << 10,
    }
}

/// The algorithm that suits a flat team.
fn algorithm(situation: Situation, over_network: bool, operation: Operation, bytes: usize) -> Algorithm {
    match operation {
        Broadcast | AllGather | AllGatherV if situation.has_domains && !over_network && bytes >= RELAY_FROM => {
            Algorithm::Split
        }
        Broadcast if !over_network => Algorithm::Direct,
        Broadcast | Reduce if situation.ranks <= 2 => Algorithm::Direct,
        AllReduce | Reduce | Broadcast if situation.ranks > 1 && bytes >= split_from(situation, over_network) => {
            Algorithm::Split
        }
        AllReduce | Reduce | Broadcast if over_network && situation.ranks > 8 => Algorithm::Tree,
        _ => Algorithm::Direct,
    }
}

pub(super) fn rules(situation: Situation) -> Vec<Rule> {
    let from = |operation, bytes, transport| Rule { operation, bytes: bytes..usize::MAX, transport, algorithm: None };
    // A rule that chooses nothing still starts a range of sizes, for which `feasible` chooses the algorithm anew.
    let mut rules = [split_from(situation, false), split_from(situation, true), RELAY_FROM]
        .map(|bytes| from(None, bytes, None))
        .to_vec();
    match situation.pull {
        Some(Transport::Threads) => {
            let pulled = |&operation: &Operation| {
                from(
                    Some(operation),
                    pull_shared_from(situation.is_oversubscribed, situation.ranks / situation.hosts, operation),
                    situation.pull,
                )
            };
            rules.extend(Operation::WITH_PATHS.iter().map(pulled));
        }
        // Two copies through the caches beat the kernel's one, which pins each page, until there are so many ranks
        // that the staging space for each pair is small.
        Some(_) if situation.ranks / situation.hosts >= 16 => {
            let dealt = [Operation::AllToAll, Operation::AllToAllV, Operation::Scatter, Operation::ScatterV];
            rules.extend(dealt.map(|operation| from(Some(operation), 2 << 20, situation.pull)));
            rules.push(from(Some(Operation::SendRecv), 128 << 10, situation.pull));
        }
        _ => {}
    }
    rules
}

impl Situation {
    /// What comes closest to the wanted transport and algorithm on this team.
    pub fn feasible(
        self,
        operation: Operation,
        bytes: usize,
        wanted: (Transport, Option<Algorithm>),
    ) -> (Transport, Algorithm) {
        let transport = match wanted.0 {
            asked
                if let Some(network) = self.network
                    && (asked.is_network() || (self.hosts == self.ranks && self.hosts > 1)) =>
            {
                network
            }
            Transport::Cma | Transport::Threads => self.pull.unwrap_or(Transport::Shm),
            _ => Transport::Shm,
        };
        let over_network = transport.is_network();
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
