//! Choosing a transport and an algorithm for each call.

use super::builtin::{self, Situation};
use super::{Rule, Settings};
use crate::base::{Operation, named_enum};

named_enum! {
    /// A way of moving data. Whatever the transport within a host, peers read [`Shared`](crate::Shared) buffers where
    /// they lie.
    "transport" Transport {
        /// Two copies, through slots in shared memory.
        Shm = "shm",
        /// One copy, from the other process's memory, by cross-memory attach.
        Cma = "cma",
        /// One copy, from the other thread's memory. Among threads it stands in for `cma`.
        Threads = "threads",
        /// The MPI library, for all pairs of ranks.
        Mpi = "mpi",
        /// For device buffers: NCCL.
        Nccl = "nccl",
        /// For device buffers: through device memory that the ranks of a host map by CUDA IPC.
        Ipc = "ipc",
        /// For device buffers: through pinned host memory, and from there on the path of host buffers.
        Pinned = "pinned",
        /// The network that the program gave to `Builder::init_over`, for all pairs of ranks.
        Custom = "custom",
    }
}

impl Transport {
    /// Whether it carries device buffers and not host buffers.
    pub fn is_for_gpus(self) -> bool {
        matches!(self, Self::Nccl | Self::Ipc | Self::Pinned)
    }

    /// Whether it carries host buffers between ranks that need not share memory.
    #[inline]
    pub fn is_network(self) -> bool {
        matches!(self, Self::Mpi | Self::Custom)
    }
}

named_enum! {
    /// A pattern of communication. An operation that has no such pattern uses the direct one.
    "algorithm" Algorithm {
        /// All data goes straight to where it is needed, in one round.
        Direct = "direct",
        /// Each rank reduces or passes on a share of the data.
        Split = "split",
        /// A binomial tree.
        Tree = "tree",
        /// The path's transport within each host, and the network between hosts.
        Hierarchical = "hierarchical",
    }
}

/// Who chose a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// A rule of `ALLHANDS_PATHS` or [`Builder::paths`](crate::Builder::paths).
    Rule,
    /// `ALLHANDS_TRANSPORT` or [`Builder::transport`](crate::Builder::transport).
    Forced,
    /// The table of `ALLHANDS_TUNING` or [`Builder::tuning`](crate::Builder::tuning).
    Tuned,
    /// The built-in table.
    BuiltIn,
}

impl Reason {
    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::Rule => "by a rule of ALLHANDS_PATHS",
            Self::Forced => "by ALLHANDS_TRANSPORT",
            Self::Tuned => "by the table of ALLHANDS_TUNING",
            Self::BuiltIn => "built in",
        }
    }
}

/// How a call moves its data. It prints as a rule would name it, with the reason.
#[derive(derive_more::Display, Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[display("{transport}/{algorithm} ({})", reason.words())]
pub struct Path {
    /// What carries the data.
    pub transport: Transport,
    /// In which pattern.
    pub algorithm: Algorithm,
    /// Why.
    pub reason: Reason,
}

/// For each operation, its paths and the sizes from which they apply, in rising order.
#[derive(Default)]
pub(crate) struct Table(Vec<Vec<(usize, Path)>>);

impl Table {
    /// Resolves `rules` for a team. For the transport and for the algorithm, the first rule that names one wins.
    fn new(situation: Situation, chosen: &[(Reason, &Rule)]) -> Self {
        let builtin = builtin::rules(situation);
        let rules: Vec<_> = chosen.iter().copied().chain(builtin.iter().map(|rule| (Reason::BuiltIn, rule))).collect();
        let ranges = |&operation: &Operation| {
            let rules = || rules.iter().filter(|(_, rule)| rule.operation.is_none_or(|named| named == operation));
            let resolve = |bytes: usize| {
                let matching = || rules().filter(move |(_, rule)| rule.bytes.contains(&bytes));
                let transport = matching().find_map(|(_, rule)| rule.transport).unwrap_or(Transport::Shm);
                let algorithm = matching().find_map(|(_, rule)| rule.algorithm);
                let reason = matching().next().map_or(Reason::BuiltIn, |(reason, _)| *reason);
                let (transport, algorithm) = situation.feasible(operation, bytes, (transport, algorithm));
                Path { transport, algorithm, reason }
            };
            let mut starts: Vec<usize> = rules().flat_map(|(_, rule)| [rule.bytes.start, rule.bytes.end]).collect();
            starts.push(0);
            starts.retain(|&start| start != usize::MAX);
            starts.sort_unstable();
            let mut ranges: Vec<(usize, Path)> = starts.into_iter().map(|start| (start, resolve(start))).collect();
            if operation.has_private_size() {
                // Ranks know different sizes, yet must all use the network or all not.
                let last = ranges[ranges.len() - 1].1;
                let differs = |path: &Path| path.transport.is_network() != last.transport.is_network();
                ranges.iter_mut().filter(|range| differs(&range.1)).for_each(|range| range.1 = last);
            }
            ranges.dedup_by_key(|range| range.1);
            ranges
        };
        Self(Operation::ALL.iter().map(ranges).collect())
    }

    #[inline]
    pub fn choose(&self, operation: Operation, bytes: usize) -> Path {
        let ranges = &self.0[operation as usize];
        ranges.iter().rfind(|range| range.0 <= bytes).unwrap_or(&ranges[0]).1
    }

    pub fn ranges(&self, operation: Operation) -> &[(usize, Path)] {
        &self.0[operation as usize]
    }

    /// The paths of `operation` in one line.
    pub fn describe(&self, operation: Operation) -> String {
        let ranges = self.ranges(operation).iter().map(|(from, path)| format!("from {from} bytes {path}"));
        ranges.collect::<Vec<_>>().join(", ")
    }
}

/// A communicator's tables. All but the first are filled only if it has several hosts, and one has several ranks.
#[derive(Default)]
pub(crate) struct Tables {
    /// For a call as a whole.
    pub all: Table,
    /// For all ranks over the network, where a call cannot use the hierarchy.
    pub network: Table,
    /// For the stages of the hierarchy within this host, and among the hosts' leaders.
    pub host: Table,
    pub leaders: Table,
}

impl Tables {
    /// The tables of a communicator with its own `rules`, of whose ranks `ranks_here` are on this host.
    pub fn new(settings: &Settings, rules: &[Rule], situation: Situation, ranks_here: usize) -> Self {
        let Situation { ranks, hosts, .. } = situation;
        let forced = settings.transport.map(Rule::everything);
        let chosen = (rules.iter().map(|rule| (Reason::Rule, rule)))
            .chain(forced.iter().map(|rule| (Reason::Forced, rule)))
            .chain(settings.tuning.rules_for(ranks, hosts).iter().map(|rule| (Reason::Tuned, rule)))
            .filter(|(_, rule)| !rule.transport.is_some_and(Transport::is_for_gpus));
        let all = Table::new(situation, &chosen.collect::<Vec<_>>());
        if hosts == 1 || hosts == ranks {
            return Self { all, ..Self::default() };
        }
        let builtin = |ranks, hosts| Table::new(Situation { ranks, hosts, ..situation }, &[]);
        Self { all, network: builtin(ranks, ranks), host: builtin(ranks_here, 1), leaders: builtin(hosts, hosts) }
    }
}
