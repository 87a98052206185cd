//! The report on a failed test, which tells the first cause from the failures that followed from it.

use std::fmt;
use std::time::{Duration, Instant};

use crate::links::{group_ranks, list_ranks};

/// How long the other ranks get to end after one has failed.
const GRACE: Duration = Duration::from_secs(2);
/// How often a thread that waits for ranks looks at them and at its [`Deadline`].
pub(super) const POLL: Duration = Duration::from_millis(5);
/// A longer gap between two such looks means that the whole test was paused, and that the ranks did not run either.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// Why a test's ranks failed. It prints the first cause, and then in short how the other ranks ended.
#[derive(derive_more::Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
// The report itself, since that is what `unwrap` prints.
#[derive(derive_more::Display)]
#[debug("{report}")]
#[display("{report}")]
pub struct Failure {
    /// The first rank to fail, other than for the loss of another.
    pub rank: usize,
    /// What it did, such as `panicked: …`, `returned an error: …` or `ended with signal: 6 (SIGABRT)`.
    pub message: String,
    pub(super) report: String,
}

impl std::error::Error for Failure {}

/// How a rank ended.
pub(super) enum Ending {
    Passed,
    Failed(String),
    /// It failed after it had lost another rank, so the cause probably lies with that one.
    LostPeer(String),
}

impl Ending {
    pub fn could_not_start(error: impl fmt::Display) -> Self {
        Self::Failed(format!("could not start: {error}"))
    }
}

/// A time limit to which pauses of the whole test, as in a debugger, do not count. It must be polled every [`POLL`].
pub(super) struct Deadline {
    limit: Duration,
    spent: Duration,
    polled_at: Instant,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { limit, spent: Duration::ZERO, polled_at: Instant::now() }
    }

    pub fn has_passed(&mut self) -> bool {
        let before = std::mem::replace(&mut self.polled_at, Instant::now());
        self.spent += (self.polled_at - before).min(LONGEST_GAP);
        self.spent >= self.limit
    }
}

/// Collects the endings of one call's ranks, from which it makes a [`Failure`] unless all have passed.
pub(super) struct FailureReport {
    pub deadline: Deadline,
    has_ended: Vec<bool>,
    /// The ranks that [failed](Ending::Failed) with their messages, in the order in which they did.
    causes: Vec<(usize, String)>,
    /// The same for those that [lost a peer](Ending::LostPeer).
    consequences: Vec<(usize, String)>,
}

impl FailureReport {
    pub fn new(size: usize, limit: Duration) -> Self {
        let deadline = Deadline::after(limit);
        Self { deadline, has_ended: vec![false; size], causes: Vec::new(), consequences: Vec::new() }
    }

    /// Only a rank's first ending counts, since a process that has reported a failure exits afterwards.
    pub fn record(&mut self, rank: usize, ending: Ending) {
        if self.has_ended.get_mut(rank).is_some_and(|has_ended| std::mem::replace(has_ended, true)) {
            return;
        }
        match ending {
            Ending::Passed => {}
            Ending::Failed(message) => {
                self.deadline.limit = self.deadline.limit.min(self.deadline.spent + GRACE);
                self.causes.push((rank, message));
            }
            // This does not shorten the deadline: the rank that was lost may be slow to unwind, or to dump its core.
            Ending::LostPeer(message) => self.consequences.push((rank, message)),
        }
    }

    /// Ranks that have not ended by now have failed.
    pub fn finish(mut self) -> Result<(), Failure> {
        let mut late = "did not end".to_owned();
        if self.causes.is_empty() {
            late += &format!(" within the deadline of {:?}", self.deadline.limit);
            // A rank that returns too early does not fail itself, and then the others' errors are all that there is.
            self.causes = std::mem::take(&mut self.consequences);
        }
        let running = (0..self.has_ended.len()).filter(|&rank| !self.has_ended[rank]);
        let mut groups = group_ranks(self.causes.into_iter().chain(running.map(|rank| (rank, late.clone()))));
        let followers: Vec<usize> = self.consequences.iter().map(|&(rank, _)| rank).collect();
        groups.extend((!followers.is_empty()).then(|| ("then failed for the loss of a rank".into(), followers)));
        groups.iter_mut().for_each(|(_, ranks)| ranks.sort_unstable());
        let Some((message, ranks)) = groups.first() else { return Ok(()) };
        let lines: Vec<_> = groups.iter().map(|(message, ranks)| format!("{} {message}", list_ranks(ranks))).collect();
        Err(Failure { rank: ranks[0], message: message.clone(), report: lines.join("\n") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_counts_as_one_gap() {
        let mut deadline = Deadline::after(2 * LONGEST_GAP);
        for has_passed in [false, true] {
            std::thread::sleep(2 * LONGEST_GAP);
            assert_eq!(deadline.has_passed(), has_passed);
        }
    }
}
