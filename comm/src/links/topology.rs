//! Where the ranks are.

use std::collections::HashMap;
use std::ops::Range;

use allhands_transports::{Fault, Link, Watch};

/// What a job knows about one of its ranks.
pub(crate) struct Placement {
    pub hostname: String,
    /// Equal for ranks that share memory.
    pub host: usize,
    /// Equal for ranks that draw on the same memory, whether or not they can share it.
    pub memory_pool: u64,
}

/// How a communicator's ranks are spread over hosts. Hosts are numbered by their lowest rank, their *leader*.
pub(crate) struct Topology {
    /// Each rank's number in the whole job.
    pub job_ranks: Vec<usize>,
    pub host_of: Vec<usize>,
    /// Each rank's number among those of its host.
    pub position: Vec<usize>,
    /// All ranks, ordered by host and then by rank.
    pub by_host: Vec<usize>,
    /// Each host's range of `by_host`.
    pub hosts: Vec<Range<usize>>,
    /// Some host's ranks are not consecutive, so `by_host` is not in rank order.
    pub is_interleaved: bool,
}

impl Topology {
    pub fn new(job_ranks: Vec<usize>, placements: &[Placement]) -> Self {
        let mut numbers = HashMap::new();
        let mut sizes = Vec::new();
        let (mut host_of, mut position) = (Vec::new(), Vec::new());
        for &job_rank in &job_ranks {
            let host = *numbers.entry(placements[job_rank].host).or_insert(sizes.len());
            sizes.resize(numbers.len(), 0);
            host_of.push(host);
            position.push(sizes[host]);
            sizes[host] += 1;
        }
        let mut by_host: Vec<usize> = (0..job_ranks.len()).collect();
        by_host.sort_by_key(|&rank| host_of[rank]);
        let hosts = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end)).collect();
        Self { is_interleaved: !by_host.is_sorted(), job_ranks, host_of, position, by_host, hosts }
    }

    pub fn ranks_on(&self, host: usize) -> &[usize] {
        &self.by_host[self.hosts[host].clone()]
    }

    /// The ranks on the host of `rank`.
    pub fn neighbours(&self, rank: usize) -> &[usize] {
        self.ranks_on(self.host_of[rank])
    }

    /// Makes the link among the leaders, if `rank` is one and there are two levels. `member` gives each leader's rank in
    /// `network` and what it has reserved.
    pub fn link_leaders(
        &self,
        rank: usize,
        network: &dyn Link,
        member: impl Fn(usize) -> (usize, u64),
        watch: &dyn Watch,
    ) -> Result<Option<Box<dyn Link>>, Fault> {
        let leaders: Vec<_> = self.hosts.iter().map(|ranks| member(self.by_host[ranks.start])).collect();
        (self.has_two_levels() && self.position[rank] == 0).then(|| network.subgroup(&leaders, watch)).transpose()
    }

    /// Whether there are several hosts, and one of them has several ranks.
    pub fn has_two_levels(&self) -> bool {
        1 < self.hosts.len() && self.hosts.len() < self.job_ranks.len()
    }
}

/// Rising ranks as in "rank 3" or "ranks 0-2, 5".
pub fn list_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs.collect::<Vec<_>>().join(", "))
}

/// The ranks that have each distinct value, in order of first appearance.
pub fn group_ranks<V: PartialEq>(values: impl IntoIterator<Item = (usize, V)>) -> Vec<(V, Vec<usize>)> {
    let mut groups: Vec<(V, Vec<usize>)> = Vec::new();
    for (rank, value) in values {
        match groups.iter_mut().find(|group| group.0 == value) {
            Some(group) => group.1.push(rank),
            None => groups.push((value, vec![rank])),
        }
    }
    groups
}
