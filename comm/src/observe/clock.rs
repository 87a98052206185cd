//! One clock for all ranks.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use allhands_transports::{Fault, Link, Watch, all_gather};

use crate::links::Placement;

/// How often the ranks compare their clocks. The quickest round decides.
const ROUNDS: usize = 24;

/// A moment of this process on the clock that never jumps, and in nanoseconds on the one that its host shares.
static ANCHOR: LazyLock<(Instant, i64)> = LazyLock::new(|| {
    let read = |_| (Instant::now(), SystemTime::now(), Instant::now());
    let (before, wall, _) = (0..4).map(read).min_by_key(|read| read.2 - read.0).expect("there are readings");
    (before, wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO).as_nanos() as i64)
});

fn host_time() -> i64 {
    ANCHOR.1 + ANCHOR.0.elapsed().as_nanos() as i64
}

/// The nanoseconds since the process of rank 0 first read its clock.
pub(super) struct Clock {
    /// When that was, on this host's clock.
    zero: i64,
    /// How far this clock may have been from that of rank 0 when they were compared.
    pub tolerance: Duration,
}

impl Clock {
    /// Sets this rank's clock by that of rank 0. It is collective.
    pub fn agree(group: &dyn Link, placements: &[Placement], watch: &dyn Watch) -> Result<Self, Fault> {
        let zero = all_gather(group, ANCHOR.1, watch)?[0];
        let ranks_on = |host| (0..placements.len()).filter(move |&rank| placements[rank].host == host);
        let (hub, own) = (placements[0].host, placements[group.rank()].host);
        let rounds = if ranks_on(hub).count() == placements.len() { 0 } else { ROUNDS };
        let mut readings = Vec::new();
        for _ in 0..rounds {
            let times = all_gather(group, host_time(), watch)?;
            let extremes = |host| ranks_on(host).map(|rank| times[rank]).fold((i64::MAX, i64::MIN), widen);
            readings.push([extremes(hub), extremes(own)]);
        }
        let (lead, tolerance) = if own == hub { (0, 0) } else { lead_of_hub(&readings) };
        Ok(Self { zero: zero - lead, tolerance: Duration::from_nanos(tolerance) })
    }

    pub fn now(&self) -> u64 {
        (host_time() - self.zero).max(0) as u64
    }
}

fn widen((first, last): (i64, i64), time: i64) -> (i64, i64) {
    (first.min(time), last.max(time))
}

/// How far the clock of rank 0's host is ahead of ours, and by how much that may be wrong.
///
/// Each round has the first and the last time that were read on that host and on ours. No rank reads its time for a
/// round before all have read theirs for the one before, which bounds the lead from both sides. Clocks that are not
/// shown to differ are left alone, since a time service sets them better than we can.
fn lead_of_hub(readings: &[[(i64, i64); 2]]) -> (i64, u64) {
    let (mut least, mut most) = (i64::MIN, i64::MAX);
    for [[hub, own], [next_hub, next_own]] in readings.array_windows() {
        (least, most) = (least.max(hub.1 - next_own.0), most.min(next_hub.0 - own.1));
    }
    let lead = if (least..=most).contains(&0) { 0 } else { least.midpoint(most) };
    (lead, lead.abs_diff(least).max(lead.abs_diff(most)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lead_is_found_to_within_the_quickest_round() {
        for lead in [0, 7_000_000_000, -40_000] {
            let rounds =
                [0, 9000, 9100, 9200, 50_000].map(|time| [(time + lead, time + 10 + lead), (time + 30, time + 35)]);
            let (found, tolerance) = lead_of_hub(&rounds);
            assert!(found.abs_diff(lead) <= tolerance && tolerance <= 120, "{found} ± {tolerance} for {lead}");
            assert_eq!(found == 0, lead == 0);
        }
    }
}
