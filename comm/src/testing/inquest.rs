//! Telling the cause of a failed test from its echoes.

use std::time::{Duration, Instant};

use super::Failure;
use crate::links::{group_ranks, list_ranks};

/// How long the other ranks get to end after one has failed.
const GRACE: Duration = Duration::from_secs(2);
/// How often the caller asks whether time is left.
pub(super) const POLL: Duration = Duration::from_millis(5);
/// A longer gap between two such questions was a pause of the machine, in which the ranks did not run either.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// How a rank ended.
#[derive(Clone)]
pub(super) enum Ending {
    Passed,
    Failed(String),
    /// It failed after it had lost another rank.
    Echo(String),
}

impl Ending {
    pub fn no_start(error: impl std::fmt::Display) -> Self {
        Self::Failed(format!("could not start: {error}"))
    }
}

pub(super) struct Inquest {
    /// The time since the start without the pauses, and when that was last brought up to date.
    spent: Duration,
    asked_at: Instant,
    /// How long after the start it ends.
    limit: Duration,
    has_ended: Vec<bool>,
    /// In the order heard.
    causes: Vec<(usize, String)>,
    echoes: Vec<(usize, String)>,
}

impl Inquest {
    pub fn new(size: usize, limit: Duration) -> Self {
        Self {
            spent: Duration::ZERO,
            asked_at: Instant::now(),
            limit,
            has_ended: vec![false; size],
            causes: Vec::new(),
            echoes: Vec::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.has_ended.len()
    }

    pub fn has_time_left(&mut self) -> bool {
        let before = std::mem::replace(&mut self.asked_at, Instant::now());
        self.spent += (self.asked_at - before).min(LONGEST_GAP);
        self.spent < self.limit
    }

    /// Does not count the time since the last question.
    #[cfg(target_os = "linux")]
    pub fn excuse_delay(&mut self) {
        self.asked_at = Instant::now();
    }

    /// Only the first that is heard of a rank counts.
    pub fn hear(&mut self, rank: usize, ending: Ending) {
        if self.has_ended.get_mut(rank).is_some_and(|has_ended| std::mem::replace(has_ended, true)) {
            return;
        }
        match ending {
            Ending::Passed => {}
            Ending::Failed(message) => {
                self.limit = self.limit.min(self.spent + GRACE);
                self.causes.push((rank, message));
            }
            // It starts no grace: the rank that was lost may be slow to unwind, or to dump its core.
            Ending::Echo(message) => self.echoes.push((rank, message)),
        }
    }

    /// The verdict if all ranks have this `ending`.
    #[cfg(target_os = "linux")]
    pub fn verdict_on_all(mut self, ending: Ending) -> Result<(), Failure> {
        (0..self.size()).for_each(|rank| self.hear(rank, ending.clone()));
        self.verdict()
    }

    pub fn verdict(mut self) -> Result<(), Failure> {
        let late = match self.causes.is_empty() {
            true => format!("did not end within the deadline of {:?}", self.limit),
            false => "did not end".into(),
        };
        // A rank that returns too early does not fail itself, and then the others' errors are all that there is.
        if self.causes.is_empty() {
            self.causes = std::mem::take(&mut self.echoes);
        }
        self.causes.extend(
            (0..self.size()).filter(|&rank| !self.has_ended[rank]).map(|rank| (rank, late.clone())).collect::<Vec<_>>(),
        );
        let mut groups = group_ranks(self.causes);
        groups.iter_mut().for_each(|(_, ranks)| ranks.sort_unstable());
        let mut lines: Vec<String> =
            groups.iter().map(|(message, ranks)| format!("{} {message}", list_ranks(ranks))).collect();
        let mut echoes: Vec<usize> = self.echoes.iter().map(|echo| echo.0).collect();
        echoes.sort_unstable();
        lines.extend(
            (!echoes.is_empty()).then(|| format!("{} then failed for the loss of a rank", list_ranks(&echoes))),
        );
        let first = groups.into_iter().next();
        first.map_or(Ok(()), |(message, ranks)| Err(Failure { rank: ranks[0], message, report: lines.join("\n") }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_counts_as_one_gap() {
        let mut inquest = Inquest::new(1, 2 * LONGEST_GAP);
        for is_left in [true, false] {
            std::thread::sleep(2 * LONGEST_GAP);
            assert_eq!(inquest.has_time_left(), is_left);
        }
    }
}
