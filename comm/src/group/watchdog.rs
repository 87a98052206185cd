//! Ending a wait that takes too long, and finding out which ranks hold it up.
//!
//! A rank that has waited for a while sends *heartbeats*, each of which names its call. A rank whose heartbeats have
//! stopped, or never began, is in no call of this library, so it is the one that the others are missing.
//!
//! A rank measures another's silence in its own heartbeats, not in seconds. A suspended job silences all ranks alike,
//! and on waking the clock alone would blame those that had not yet been scheduled.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt::Display;
use std::time::{Duration, Instant};

use allhands_transports::{Backoff, Departure, Fault, Watch, lock};

use super::deadlock::{self, Need};
use super::{Group, Leaving};
use crate::Call;
use crate::config::Settings;
use crate::links::group_ranks;

/// When a wait that goes on is reported on standard error.
const REPORT_AFTER: Duration = Duration::from_secs(60);
/// How many heartbeats are sent before the report or the timeout, whichever is first.
const HEARTBEATS: u32 = 8;
/// A rank counts as missing once this rank has sent so many heartbeats and heard none from it.
const MISSED_HEARTBEATS: usize = 5;

/// The heartbeats that this rank has sent and heard, on all its communicators.
#[derive(Default)]
pub(crate) struct Heartbeats {
    sent: usize,
    /// When the latest were sent, newest first.
    sent_at: VecDeque<Instant>,
    /// When this rank last printed a report on a long wait.
    reported: Option<Instant>,
    /// By world rank: how many heartbeats it has sent, and how many this rank had sent when that last rose.
    heard: HashMap<usize, (u64, usize)>,
}

/// A call that a thread waits in. It prints as reports name it.
pub(crate) trait Waiting: Display {
    /// What other ranks must do before it can end. Without that, it is never taken for part of a deadlock.
    fn need(&self, _group: &Group) -> Option<Need> {
        None
    }
}

impl Waiting for &str {}

/// A wait in `call` whose [need](Waiting::need) is what a closure gives.
#[derive(derive_more::Display)]
#[display("{_0}")]
pub(crate) struct WaitIn<'a, N>(pub &'a Call, pub N);

impl<N: Fn(&Group) -> Option<Need>> Waiting for WaitIn<'_, N> {
    fn need(&self, group: &Group) -> Option<Need> {
        self.1(group)
    }
}

/// Watches the waits of one call, and ends them on a deadlock, a timeout or a failure of another link.
pub(crate) struct Watchdog<'a, D> {
    pub group: &'a Group,
    /// What this rank is waiting in.
    pub call: D,
}

impl<D> Drop for Watchdog<'_, D> {
    #[inline]
    fn drop(&mut self) {
        deadlock::end_stall(self.group);
    }
}

impl<D: Waiting> Watchdog<'_, D> {
    fn describe(&self) -> String {
        format!("{}, on {}", self.call, self.group.title())
    }

    fn patience(&self) -> Duration {
        self.group.job.settings.timeout.min(REPORT_AFTER)
    }

    /// Sends a heartbeat, and gives the call that each rank is waiting in, if any.
    fn exchange_heartbeats(&self, heartbeats: &mut Heartbeats) -> Vec<Option<String>> {
        let link = self.group.links.widest();
        let (now, call) = (heartbeats.sent, self.describe());
        link.announce(&call);
        heartbeats.sent += 1;
        heartbeats.sent_at.truncate(MISSED_HEARTBEATS);
        heartbeats.sent_at.push_front(Instant::now());
        let waits_in = |(rank, &job_rank)| {
            let (count, text) = link.last_announcement(rank);
            let last = heartbeats.heard.entry(job_rank).or_insert((count, now));
            if last.0 != count {
                *last = (count, now);
            }
            let is_waiting = count > 0 && now - last.1 < MISSED_HEARTBEATS;
            if rank == self.group.rank { Some(call.clone()) } else { is_waiting.then_some(text) }
        };
        self.group.topology.job_ranks.iter().enumerate().map(waits_in).collect()
    }

    /// The ranks that hold this call up, of those that are in no call. Ranks that have left hold nothing up.
    fn missing(&self, calls: &[Option<String>]) -> Vec<usize> {
        let (group, need) = (self.group, self.call.need(self.group));
        let silent = (0..calls.len()).filter(|&rank| calls[rank].is_none() && !group.links.widest().is_gone(rank));
        let needed: HashSet<usize> = need.iter().flat_map(Need::peers).map(|(job_rank, _)| job_rank).collect();
        let (direct, others): (Vec<_>, _) = silent.partition(|&rank| needed.contains(&group.topology.job_ranks[rank]));
        // If all that this rank waits for are waiting too, it may be for any of the others.
        if direct.is_empty() { others } else { direct }
    }

    /// The missing ranks, and a sentence on who is where.
    fn report(&self, calls: Vec<Option<String>>, waited: Duration) -> (Vec<usize>, String) {
        let missing = self.missing(&calls);
        let mut report = format!("no progress for {:.1} s: ", waited.as_secs_f64());
        report += &match missing.is_empty() {
            true => "all ranks that are left are waiting, in calls that do not match".into(),
            false => format!("{} did not arrive", self.group.name(&missing)),
        };
        for (call, ranks) in group_ranks(calls.into_iter().enumerate().filter_map(|(rank, call)| Some((rank, call?)))) {
            let verb = if ranks.len() == 1 { "is" } else { "are" };
            report += &format!("; {} {verb} in {call}", self.group.world_ranks(&ranks));
        }
        (missing, report)
    }
}

impl<D: Waiting> Watch for Watchdog<'_, D> {
    #[inline]
    fn backoff(&self) -> Backoff {
        self.group.backoff()
    }

    fn check(&self, waited: Duration) -> Result<(), Fault> {
        // A wait that makes progress just now ignores this verdict, and the hook may not repeat it, so the links keep it.
        let fail = |fault: &Fault| self.group.links.all().for_each(|link| _ = link.fail(fault.clone()));
        self.group.job.settings.poll_wait_hook().inspect_err(fail)?;
        // A rank that is on its way out needs nobody, since it gives up by itself.
        let need = || self.call.need(self.group).filter(|_| *lock(&self.group.leaving) == Leaving::No);
        deadlock::check(self.group, waited, || Some((need()?, self.describe())))?;
        // With two transports, a wait on one must keep the other moving, and end if that one fails.
        if self.group.links.network.is_some() {
            self.group.links.progress()?;
            self.group.owner.upgrade().inspect(|owner| owner.progress());
        }
        // A rank that is on its way out, perhaps with an error to print, must not wait for peers that wait for it.
        if lock(&self.group.leaving).gives_up(waited) {
            return Err(self.group.departure(Departure::Left));
        }
        let period = self.patience() / HEARTBEATS;
        if waited < period {
            return Ok(());
        }
        let mut heartbeats = lock(&self.group.job.heartbeats);
        let has_listened = heartbeats.sent_at.get(MISSED_HEARTBEATS).is_some_and(|first| first.elapsed() < waited);
        let timed_out = has_listened && waited >= self.group.job.settings.timeout;
        if !timed_out && heartbeats.sent_at.front().is_some_and(|last| last.elapsed() < period) {
            return Ok(());
        }
        let calls = self.exchange_heartbeats(&mut heartbeats);
        if timed_out {
            let (missing, report) = self.report(calls, waited);
            return Err(Fault::TimedOut { missing, report });
        }
        let is_first_waiter = calls.iter().position(Option::is_some) == Some(self.group.rank);
        let is_overdue = has_listened && waited >= REPORT_AFTER;
        if is_overdue && is_first_waiter && heartbeats.reported.is_none_or(|last| last.elapsed() > waited) {
            heartbeats.reported = Some(Instant::now());
            allhands_transports::report(format_args!("{}", self.report(calls, waited).1));
        }
        Ok(())
    }
}

/// Ends the waits of start-up, when there is no communicator yet, after a timeout.
pub(crate) struct Deadline<'a> {
    pub timeout: Duration,
    pub settings: &'a Settings,
}

impl<'a> Deadline<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { timeout: settings.timeout, settings }
    }
}

impl Watch for Deadline<'_> {
    fn backoff(&self) -> Backoff {
        Backoff { max_sleep: Duration::from_millis(2), ..Backoff::OVERSUBSCRIBED }
    }

    fn check(&self, waited: Duration) -> Result<(), Fault> {
        self.settings.poll_wait_hook()?;
        static REPORTED: std::sync::Once = std::sync::Once::new();
        if waited >= REPORT_AFTER {
            let text = "`init` has waited 60 s: a rank has not called it, or cannot be reached from this namespace";
            REPORTED.call_once(|| allhands_transports::report(format_args!("{text}")));
        }
        let report = || format!("the ranks did not all meet in `init` within {:.1} s", self.timeout.as_secs_f64());
        if waited < self.timeout { Ok(()) } else { Err(Fault::TimedOut { missing: Vec::new(), report: report() }) }
    }
}
