//! Deadlines, and finding out who holds a wait up.
//!
//! A rank that has waited for a while keeps announcing its call. A rank whose announcements have stopped, or never
//! began, is in no call of this library: it is the one that the others are missing.
//!
//! Silence is counted in the listener's own *rolls*, not in seconds. A machine that pauses, or a job that is suspended,
//! silences all ranks alike, and on waking the clock alone would blame those that had not yet had a turn to speak.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use allhands_transports::{Departure, Fault, Pace, Transport as _, Watch, lock};

use crate::Call;
use crate::communicator::Core;
use crate::deadlock::{self, Kind, Need};
use crate::topology::group_ranks;

/// When a wait that goes on is reported on standard error.
const REPORT_AFTER: Duration = Duration::from_secs(60);
/// How many announcements fit before the report or the timeout, whichever is first.
const ANNOUNCEMENTS: u32 = 8;
/// A rank is missing once it has been silent for so many rolls. A verdict needs one roll more than that.
const SILENT_ROLLS: usize = 5;

/// What a rank has said and heard.
#[derive(Default)]
pub(crate) struct RollCall {
    /// How many rolls have been taken, and when the latest were, newest first.
    rolls: usize,
    taken: VecDeque<Instant>,
    reported: Option<Instant>,
    /// By rank in the job: how many announcements have been heard, and the roll at which that last rose.
    heard: HashMap<usize, (u64, usize)>,
}

/// What a thread waits in.
pub(crate) trait Waiting: Display {
    /// What it waits for, if that is known to be up to other ranks' calls.
    fn need(&self, _core: &Core) -> Option<Need> {
        None
    }
}

impl Waiting for Call {}
impl Waiting for &str {}

/// No collective ends before all ranks have begun it.
pub(crate) struct Collective(pub Call);

impl Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Waiting for Collective {
    fn need(&self, core: &Core) -> Option<Need> {
        let earlier = self.0.sequence.checked_sub(1)?;
        Some(core.need(Kind::Collective, (0..core.size()).map(|rank| (rank, earlier))))
    }
}

/// A call of `shrink`, after so many `earlier` ones on its communicator.
pub(crate) struct Shrinking {
    pub call: Call,
    pub earlier: u64,
}

impl Display for Shrinking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.call.fmt(f)
    }
}

impl Waiting for Shrinking {
    fn need(&self, core: &Core) -> Option<Need> {
        let survivors = (0..core.size()).filter(|&rank| !core.links.local.is_gone(rank));
        Some(core.need(Kind::Shrink, survivors.map(|rank| (rank, self.earlier))))
    }
}

/// The watch over the waits of one call.
pub(crate) struct Vigil<'a, D> {
    pub core: &'a Core,
    /// What this rank is waiting in.
    pub call: D,
}

impl<D> Drop for Vigil<'_, D> {
    #[inline]
    fn drop(&mut self) {
        deadlock::end_stall(self.core);
    }
}

impl<D: Waiting> Vigil<'_, D> {
    fn describe(&self) -> String {
        format!("{}, on {}", self.call, self.core.title())
    }

    fn horizon(&self) -> Duration {
        self.core.job.settings.timeout.min(REPORT_AFTER)
    }

    /// The call that each rank is waiting in, if any.
    fn take_roll(&self, roll: &mut RollCall) -> Vec<Option<String>> {
        let link = self.core.links.widest();
        let (now, call) = (roll.rolls, self.describe());
        link.announce(&call);
        roll.rolls += 1;
        roll.taken.truncate(SILENT_ROLLS);
        roll.taken.push_front(Instant::now());
        let waits_in = |(rank, &job_rank)| {
            let (count, text) = link.heard(rank);
            let last = roll.heard.entry(job_rank).or_insert((count, now));
            if last.0 != count {
                *last = (count, now);
            }
            let is_waiting = count > 0 && now - last.1 < SILENT_ROLLS;
            if rank == self.core.rank { Some(call.clone()) } else { is_waiting.then_some(text) }
        };
        self.core.topology.job_ranks.iter().enumerate().map(waits_in).collect()
    }

    /// The ranks that hold this call up, of those that are in no call. Ranks that have left hold nothing up.
    fn missing(&self, calls: &[Option<String>]) -> Vec<usize> {
        let (core, need) = (self.core, self.call.need(self.core));
        let silent = (0..calls.len()).filter(|&rank| calls[rank].is_none() && !core.links.widest().is_gone(rank));
        let needed: HashSet<usize> = need.iter().flat_map(Need::peers).map(|(job_rank, _)| job_rank).collect();
        let (direct, others): (Vec<_>, _) = silent.partition(|&rank| needed.contains(&core.topology.job_ranks[rank]));
        // If all that this rank waits for are waiting too, it may be for any of the others.
        if direct.is_empty() { others } else { direct }
    }

    /// The missing ranks, and a sentence on who is where.
    fn report(&self, calls: Vec<Option<String>>, waited: Duration) -> (Vec<usize>, String) {
        let missing = self.missing(&calls);
        let mut report = format!("no progress for {:.1} s: ", waited.as_secs_f64());
        report += &match missing.is_empty() {
            true => "all ranks that are left are waiting, in calls that do not match".into(),
            false => format!("{} did not arrive", self.core.name(&missing)),
        };
        for (call, ranks) in group_ranks(calls.into_iter().enumerate().filter_map(|(rank, call)| Some((rank, call?)))) {
            let verb = if ranks.len() == 1 { "is" } else { "are" };
            report += &format!("; {} {verb} in {call}", self.core.world_ranks(&ranks));
        }
        (missing, report)
    }
}

impl<D: Waiting> Watch for Vigil<'_, D> {
    #[inline]
    fn pace(&self) -> Pace {
        self.core.pace()
    }

    fn check(&self, waited: Duration) -> Result<(), Fault> {
        // A rank that is on its way out needs nobody, since it gives up by itself.
        let need = || self.call.need(self.core).filter(|_| !self.core.leaving.has_begun());
        deadlock::check(self.core, waited, || Some((need()?, self.describe())))?;
        // With two transports, a wait on one must keep the other moving, and end if that one fails.
        if self.core.links.network.is_some() {
            self.core.links.all().try_for_each(|link| link.tend())?;
            self.core.stand_in_for_courier();
        }
        // A rank that is on its way out, perhaps with an error to print, must not wait for peers that wait for it.
        if self.core.leaving.gives_up(waited) {
            return Err(Fault::Gone { rank: self.core.topology.job_ranks[self.core.rank], how: Departure::Left });
        }
        let period = self.horizon() / ANNOUNCEMENTS;
        if waited < period {
            return Ok(());
        }
        let mut roll = lock(&self.core.job.roll_call);
        let has_listened = roll.taken.get(SILENT_ROLLS).is_some_and(|first| first.elapsed() < waited);
        let timed_out = has_listened && waited >= self.core.job.settings.timeout;
        if !timed_out && roll.taken.front().is_some_and(|last| last.elapsed() < period) {
            return Ok(());
        }
        let calls = self.take_roll(&mut roll);
        if timed_out {
            let (missing, report) = self.report(calls, waited);
            return Err(Fault::TimedOut { missing, report });
        }
        let speaks_for_all = calls.iter().position(Option::is_some) == Some(self.core.rank);
        let is_overdue = has_listened && waited >= REPORT_AFTER;
        if is_overdue && speaks_for_all && roll.reported.is_none_or(|last| last.elapsed() > waited) {
            roll.reported = Some(Instant::now());
            allhands_transports::report(format_args!("{}", self.report(calls, waited).1));
        }
        Ok(())
    }
}

impl Core {
    #[inline]
    pub(crate) fn pace(&self) -> Pace {
        let pace = match (crate::request::is_helper_thread(), self.job.crowded) {
            (true, _) => Pace::BACKGROUND,
            (false, true) => Pace::CROWDED,
            (false, false) => Pace::ALONE,
        };
        if self.links.network.is_some() { pace.polling() } else { pace }
    }
}

/// The watch over start-up, when there is no communicator yet.
pub(crate) struct Deadline(pub Duration);

impl Watch for Deadline {
    fn pace(&self) -> Pace {
        Pace { nap: Duration::from_millis(2), ..Pace::CROWDED }
    }

    fn check(&self, waited: Duration) -> Result<(), Fault> {
        static REPORTED: std::sync::Once = std::sync::Once::new();
        if waited >= REPORT_AFTER {
            let text = "`init` has waited 60 s: a rank has not called it, or cannot be reached from this namespace";
            REPORTED.call_once(|| allhands_transports::report(format_args!("{text}")));
        }
        let report = || format!("the ranks did not all meet in `init` within {:.1} s", self.0.as_secs_f64());
        if waited < self.0 { Ok(()) } else { Err(Fault::TimedOut { missing: Vec::new(), report: report() }) }
    }
}
