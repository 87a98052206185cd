//! The ranks of a host that share a last-level cache or a NUMA node.
//!
//! A *domain* is a range of consecutive ranks, so that folding within domains and then across them keeps rank order.
//! Its first rank is its *leader*.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::os::topology;
use crate::{Cpus, Fault};

/// With fewer ranks, reading every rank's flag costs less than the two further steps through leaders.
const WORTHWHILE_FROM: usize = 16;
/// Splits the host's ranks into so many domains, for machines that hide their layout.
const VARIABLE: &str = "ALLHANDS_DOMAINS";

/// Where a rank runs.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Affinity {
    domain: u64,
    /// Empty if the domain was set by hand.
    cpus: Cpus,
}

impl Affinity {
    /// That of the calling thread, which is one of `size` on its host.
    pub fn find(rank: usize, size: usize) -> Result<Self, Fault> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        match text.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "auto" if size < WORTHWHILE_FROM => Ok(Self::default()),
            "" | "auto" => Ok(Self { domain: topology::domain(&topology::allowed()), cpus: Cpus::allowed() }),
            count => match count.parse::<usize>() {
                Ok(count @ 1..) => Ok(Self { domain: (rank * count.min(size) / size) as u64, ..Self::default() }),
                _ => Err(Fault::System(format!("{VARIABLE} is {text:?}; use `auto` or a number from 1"))),
            },
        }
    }
}

/// At least two domains of about the same size.
#[derive(Debug)]
pub struct Domains {
    ranges: Vec<Range<usize>>,
    /// By rank.
    domain_of: Vec<usize>,
}

impl Domains {
    /// The domains of ranks with these affinities, if a barrier through their leaders pays.
    pub(super) fn of(affinities: &[Affinity]) -> Option<Self> {
        let (mut ranges, mut domain_of) = (Vec::new(), Vec::new());
        for range in affinities.chunk_by(|a, b| a.domain == b.domain) {
            // Where ranks share cores, each further step of a barrier is a context switch.
            let cpus: std::collections::HashSet<usize> =
                range.iter().flat_map(|affinity| affinity.cpus.iter()).collect();
            (cpus.is_empty() || (cpus.len() >= range.len() && affinities.len() >= WORTHWHILE_FROM)).then_some(())?;
            domain_of.extend(std::iter::repeat_n(ranges.len(), range.len()));
            ranges.push(domain_of.len() - range.len()..domain_of.len());
        }
        let domains = Self { ranges, domain_of };
        (domains.ranges.len() > 1 && domains.smallest() >= domains.largest().div_ceil(2).max(2)).then_some(domains)
    }

    /// The ranks of each domain.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// The domain of `rank`, and its position there.
    #[inline]
    pub fn locate(&self, rank: usize) -> (usize, usize) {
        (self.domain_of[rank], rank - self.ranges[self.domain_of[rank]].start)
    }

    /// How many ranks the smallest domain has.
    pub fn smallest(&self) -> usize {
        self.ranges.iter().map(Range::len).min().unwrap_or(0)
    }

    pub(super) fn largest(&self) -> usize {
        self.ranges.iter().map(Range::len).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The domain sizes of ranks in the given domains, `per_cpu` of which share a CPU.
    fn sizes(domains: impl Iterator<Item = u64>, per_cpu: usize) -> Option<Vec<usize>> {
        let affinity = |(rank, domain)| Affinity { domain, cpus: [rank / per_cpu].into_iter().collect() };
        let affinities: Vec<Affinity> = domains.enumerate().map(affinity).collect();
        Domains::of(&affinities).map(|domains| domains.ranges.iter().map(Range::len).collect())
    }

    #[test]
    fn domains_are_used_only_where_they_pay() {
        assert_eq!(sizes((0..22).map(|rank| rank / 8), 1), Some(vec![8, 8, 6]));
        assert_eq!(sizes((0..8).map(|rank| rank / 4), 1), None, "few ranks");
        assert_eq!(sizes((0..32).map(|_| 7), 1), None, "one domain");
        assert_eq!(sizes((0..32).map(|rank| rank % 2), 1), None, "ranks that alternate between sockets");
        assert_eq!(sizes((0..18).map(|rank| rank / 16), 1), None, "lopsided");
        assert_eq!(sizes((0..32).map(|rank| rank / 8), 2), None, "oversubscribed");
    }
}
