//! Choosing a transport and an algorithm for each call.

mod builtin;
mod rules;

use std::fmt;

use allhands_transports::{Route, Transport as _};

use builtin::Shape;
pub(crate) use rules::{Rule, Tuning, parse_rules, parse_size};

use crate::Operation;
use crate::communicator::{Core, Job, Links};
use crate::operation::named_enum;
use crate::topology::Topology;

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
    }
}

impl Transport {
    /// Whether it carries device buffers and not host buffers.
    #[doc(hidden)]
    pub fn is_for_gpus(self) -> bool {
        matches!(self, Self::Nccl | Self::Ipc | Self::Pinned)
    }
}

named_enum! {
    /// A pattern of communication. An operation that has no such pattern uses the direct one.
    "algorithm" Algorithm {
        /// All data goes straight to where it is needed, in one step.
        Direct = "direct",
        /// Each rank reduces or passes on a share of the data.
        Split = "split",
        /// A binomial tree.
        Tree = "tree",
        /// The path's transport within each host, and MPI between hosts.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// What carries the data.
    pub transport: Transport,
    /// In which pattern.
    pub algorithm: Algorithm,
    /// Why.
    pub reason: Reason,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = self.reason.words();
        write!(f, "{}/{} ({reason})", self.transport, self.algorithm)
    }
}

/// For each operation, its paths and the sizes from which they apply, in rising order.
#[derive(Default)]
pub(crate) struct Table(Vec<Vec<(usize, Path)>>);

impl Table {
    /// Resolves `rules` for a team. For the transport and for the algorithm, the first rule that names one wins.
    fn new(shape: Shape, chosen: &[(Reason, &Rule)]) -> Self {
        let builtin = builtin::rules(shape);
        let rules: Vec<_> = chosen.iter().copied().chain(builtin.iter().map(|rule| (Reason::BuiltIn, rule))).collect();
        let steps = |&operation: &Operation| {
            let rules = || rules.iter().filter(|(_, rule)| rule.operation.is_none_or(|named| named == operation));
            let resolve = |bytes: usize| {
                let matching = || rules().filter(move |(_, rule)| rule.bytes.contains(&bytes));
                let transport = matching().find_map(|(_, rule)| rule.transport).unwrap_or(Transport::Shm);
                let algorithm = matching().find_map(|(_, rule)| rule.algorithm);
                let reason = matching().next().map_or(Reason::BuiltIn, |(reason, _)| *reason);
                let (transport, algorithm) = shape.feasible(operation, bytes, (transport, algorithm));
                Path { transport, algorithm, reason }
            };
            let mut starts: Vec<usize> = rules().flat_map(|(_, rule)| [rule.bytes.start, rule.bytes.end]).collect();
            starts.push(0);
            starts.retain(|&start| start != usize::MAX);
            starts.sort_unstable();
            let mut steps: Vec<(usize, Path)> = starts.into_iter().map(|start| (start, resolve(start))).collect();
            if operation.has_private_size() {
                // Ranks know different sizes, yet must all use MPI or all not.
                let last = steps[steps.len() - 1].1;
                let differs = |path: &Path| (path.transport == Transport::Mpi) != (last.transport == Transport::Mpi);
                steps.iter_mut().filter(|step| differs(&step.1)).for_each(|step| step.1 = last);
            }
            steps.dedup_by_key(|step| step.1);
            steps
        };
        Self(Operation::ALL.iter().map(steps).collect())
    }

    #[inline]
    pub fn choose(&self, operation: Operation, bytes: usize) -> Path {
        let steps = &self.0[operation as usize];
        steps.iter().rfind(|step| step.0 <= bytes).unwrap_or(&steps[0]).1
    }

    pub fn steps(&self, operation: Operation) -> &[(usize, Path)] {
        &self.0[operation as usize]
    }

    /// The paths of `operation` in one line.
    pub fn describe(&self, operation: Operation) -> String {
        let steps = self.steps(operation).iter().map(|(from, path)| format!("from {from} bytes {path}"));
        steps.collect::<Vec<_>>().join(", ")
    }
}

/// A communicator's tables. All but the first are filled only where it has two levels.
#[derive(Default)]
pub(crate) struct Tables {
    pub all: Table,
    /// For all ranks over the network.
    pub network: Table,
    pub host: Table,
    pub leaders: Table,
}

impl Tables {
    pub fn new(job: &Job, rules: &[Rule], topology: &Topology, links: &Links) -> Self {
        let (ranks, hosts, settings) = (topology.job_ranks.len(), topology.hosts.len(), &job.settings);
        let pull = match links.local.is_threads() {
            true => Some(Transport::Threads),
            false => links.local.pull_obstacle().is_none().then_some(Transport::Cma),
        };
        let shape = Shape {
            ranks,
            hosts,
            pull,
            crowded: job.crowded,
            has_network: links.network.is_some(),
            has_domains: links.local.domains().is_some(),
        };
        let forced = settings.transport.map(Rule::everything);
        let chosen = (rules.iter().map(|rule| (Reason::Rule, rule)))
            .chain(forced.iter().map(|rule| (Reason::Forced, rule)))
            .chain(settings.tuning.rules_for(ranks, hosts).iter().map(|rule| (Reason::Tuned, rule)))
            .filter(|(_, rule)| !rule.transport.is_some_and(Transport::is_for_gpus));
        let all = Table::new(shape, &chosen.collect::<Vec<_>>());
        if !topology.has_two_levels() {
            return Self { all, ..Self::default() };
        }
        let builtin = |ranks, hosts| Table::new(Shape { ranks, hosts, ..shape }, &[]);
        Self {
            all,
            network: builtin(ranks, ranks),
            host: builtin(links.local.size(), 1),
            leaders: builtin(hosts, hosts),
        }
    }
}

impl Core {
    /// The details of a path for a call of `bytes`.
    #[inline]
    pub(crate) fn route(&self, operation: Operation, path: Path, bytes: usize) -> Route {
        Route {
            pull: matches!(path.transport, Transport::Cma | Transport::Threads),
            in_place_from: builtin::in_place_from(self.job.crowded, self.links.local.size(), operation),
            chunk: builtin::chunk(self.job.crowded, self.links.local.size(), operation, bytes),
            split: self.job.settings.split,
            pushed: builtin::pushed(self.links.local.size(), operation),
            bypass_cache: bytes.saturating_mul(self.links.local.size()) >= builtin::BYPASS_CACHE_FROM,
            ..Route::STAGED
        }
    }
}
