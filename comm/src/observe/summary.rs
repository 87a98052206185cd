//! Counters, and what all ranks' counters say together.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::event::CallRecord;
use crate::Operation;

/// What a rank's collectives have moved. Its own part of a buffer does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The rounds of communication that it took part in.
    pub steps: u64,
    /// The bytes that other ranks got from it.
    pub sent: u64,
    /// The bytes that it got from other ranks.
    pub received: u64,
    /// The part of `sent` that went through the network library.
    pub sent_over_network: u64,
    /// The part of `received` that came from another cache or NUMA domain of its host.
    pub received_across_domains: u64,
}

/// Totals over one rank's calls of one operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// How many have ended, with or without an error.
    pub calls: u64,
    /// For collectives, the sizes of their largest buffers. For messages and halos, what was sent and received.
    pub bytes: u64,
    /// The time in them.
    pub time: Duration,
    /// The part of that time in which the rank had nothing to do but wait: for peers, the network or a GPU.
    pub waiting: Duration,
}

/// One rank's counters. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RankCounters {
    /// In the order of the fields of [`Counters`].
    operations: [[u64; 4]; Operation::ALL.len()],
    /// When the rank joined, and when its last call ended. Nobody has waited for what it did after that.
    pub(super) active: [u64; 2],
    /// How long the program's threads waited. Calls within calls count once.
    waiting: u64,
}

impl RankCounters {
    pub fn starting_at(now: u64) -> Self {
        Self { active: [now; 2], ..Self::zeroed() }
    }

    pub(super) fn count(&mut self, observed: &CallRecord, time: Range<u64>, is_outermost: bool) {
        let waiting = observed.waiting.as_nanos() as u64;
        let more = [1, observed.bytes as u64, time.end - time.start, waiting];
        let totals = &mut self.operations[observed.call.operation as usize];
        totals.iter_mut().zip(more).for_each(|(total, more)| *total = total.saturating_add(more));
        self.active[1] = self.active[1].max(time.end);
        self.waiting += if is_outermost { waiting } else { 0 };
    }

    pub fn counters(&self, operation: Operation) -> Counters {
        let [calls, bytes, time, waiting] = self.operations[operation as usize];
        Counters { calls, bytes, time: Duration::from_nanos(time), waiting: Duration::from_nanos(waiting) }
    }

    fn busy(&self) -> Duration {
        Duration::from_nanos((self.active[1] - self.active[0]).saturating_sub(self.waiting))
    }
}

/// The counters of all ranks of a communicator. It prints as a table, with a sentence on the slowest rank.
#[derive(Clone, Debug)]
pub struct Summary {
    by_rank: Vec<RankCounters>,
    hosts: Vec<String>,
}

impl Summary {
    pub(crate) fn new(by_rank: Vec<RankCounters>, hosts: Vec<String>) -> Self {
        Self { by_rank, hosts }
    }

    /// The rank that the others waited for: the one that has spent the most time not waiting.
    pub fn slowest_rank(&self) -> usize {
        (0..self.by_rank.len()).max_by_key(|&rank| self.by_rank[rank].busy()).unwrap_or_default()
    }

    /// What [`counters`](crate::Communicator::counters) gave on `rank`, if there is such a rank.
    pub fn counters(&self, rank: usize, operation: Operation) -> Option<Counters> {
        Some(self.by_rank.get(rank)?.counters(operation))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = self.by_rank.len();
        writeln!(f, "summary of {ranks} rank{}", if ranks == 1 { "" } else { "s" })?;
        write!(
            f,
            "{:<18}{:>12}{:>16}{:>12}{:>14}{:>14}",
            "operation", "calls", "bytes", "mean time", "mean waiting", "most waiting"
        )?;
        for &operation in Operation::ALL {
            let all = || self.by_rank.iter().map(|totals| totals.counters(operation));
            let total = |part: fn(Counters) -> u64| all().map(part).fold(0, u64::saturating_add);
            let mean = |part: fn(Counters) -> Duration| all().map(part).sum::<Duration>() / ranks as u32;
            let (calls, bytes) = (total(|own| own.calls), total(|own| own.bytes));
            if calls > 0 {
                let (time, waiting) = (mean(|own| own.time), mean(|own| own.waiting));
                let most = all().map(|own| own.waiting).max().unwrap_or_default();
                write!(f, "\n{operation:<18}{calls:>12}{bytes:>16}{time:>12.1?}{waiting:>14.1?}{most:>14.1?}")?;
            }
        }
        if ranks == 1 {
            return Ok(());
        }
        let slowest = self.slowest_rank();
        let mean_of_others = |part: fn(&RankCounters) -> Duration| {
            (self.by_rank.iter().map(part).sum::<Duration>() - part(&self.by_rank[slowest])) / (ranks as u32 - 1)
        };
        write!(
            f,
            "\nThe slowest is rank {slowest} (host {}): it was busy for {:.1?}. On average, the others were busy for {:.1?} \
             and waited for {:.1?}.",
            self.hosts[slowest],
            self.by_rank[slowest].busy(),
            mean_of_others(RankCounters::busy),
            mean_of_others(|totals| Duration::from_nanos(totals.waiting)),
        )
    }
}
