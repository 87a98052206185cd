//! Finding deadlocks.
//!
//! A thread that has waited for a while is *stalled*. Its rank then publishes a [status]: what each stalled thread needs
//! of which peers, what the rank has done on each communicator, and whether any other of its [threads] could still make
//! a call. Ranks look for a deadlock in the [graph] of the statuses that they know. One that is certain publishes a
//! verdict, on which all the communicators involved fail. A rank that is merely slow publishes nothing, and so is part of none.

mod graph;
mod report;
mod status;
pub(crate) mod threads;

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use allhands_transports::{Departure, Fault, StatusBoard, lock};

use graph::Graph;
pub(crate) use status::{Counts, Kind, Need};
use status::{Status, Verdict, Wait};
use threads::{Enrolment, Role, ThreadCensus, ThreadRanks};

use super::{Group, Owner};
use crate::base::IS_HELPER_THREAD;

/// How long a wait lasts before it is a stall, and how often a stalled rank then publishes its status.
const PERIOD: Duration = Duration::from_millis(200);
/// The age at which a status is asked for again, and that at which it is forgotten, since its wait may have failed.
const ASK_AGAIN: Duration = Duration::from_millis(300);
const FORGET: Duration = Duration::from_millis(1200);
/// How long a deadlock must have been likely before it is reported. It has by then lasted about 5 s.
const REPORT_AFTER: Duration = Duration::from_millis(4700);

thread_local! {
    static IS_STALLED: Cell<bool> = const { Cell::new(false) };
}

/// A stalled thread of this rank.
struct Stall {
    thread: ThreadId,
    is_helper: bool,
    enrolment: Enrolment,
    wait: Wait,
    updated: Instant,
    /// What the wait is to fail with, once it has been found to be in the way of `shrink`.
    fault: Option<Fault>,
}

#[derive(Default)]
struct State {
    stalls: Vec<Stall>,
    /// When this rank last published its status, and what its other threads were doing then.
    published_at: Option<Instant>,
    census: Option<ThreadCensus>,
    own: Status,
    others: HashMap<usize, (Status, Instant)>,
    /// Since when a deadlock has been likely, and whether that has been reported.
    likely_since: Option<(Instant, bool)>,
}

/// One rank's part in finding deadlocks, for all of its communicators.
#[derive(Default)]
pub(crate) struct Detector {
    communicators: Mutex<Vec<Weak<dyn Owner>>>,
    /// Set if the ranks are threads, or share their processes with a test harness.
    thread_ranks: OnceLock<Arc<ThreadRanks>>,
    state: Mutex<State>,
}

impl Detector {
    pub fn add(&self, comm: Weak<dyn Owner>) {
        let mut comms = lock(&self.communicators);
        if comms.len() == comms.capacity() {
            comms.retain(|comm| comm.strong_count() > 0);
        }
        comms.push(comm);
    }

    pub fn communicators(&self) -> Vec<Arc<dyn Owner>> {
        lock(&self.communicators).iter().filter_map(Weak::upgrade).collect()
    }

    /// Fails all of this rank's communicators that a verdict names, before the rank can leave one and be blamed for that.
    fn enforce(&self, Verdict { comms, report }: &Verdict) {
        for group in self.communicators().iter().map(|comm| comm.group()).filter(|group| comms.contains(&group.id)) {
            group.links.all().filter(|link| link.progress().is_ok()).for_each(|link| _ = link.fail(deadlock(report)));
        }
    }
}

/// Fails if the calling thread is in a deadlock. It has `waited` so long on `group`, in the call that `describe` gives.
pub(crate) fn check(
    group: &Group,
    waited: Duration,
    describe: impl FnOnce() -> Option<(Need, String)>,
) -> Result<(), Fault> {
    if waited < PERIOD {
        end_stall(group);
        return Ok(());
    }
    let (detector, thread) = (&group.job.detector, std::thread::current().id());
    let is_current = |stall: &Stall| stall.thread == thread && stall.updated.elapsed() < PERIOD;
    if !lock(&detector.state).stalls.iter().any(is_current) {
        let Some((need, text)) = describe() else {
            end_stall(group);
            return Ok(());
        };
        lock(&detector.state).update_stall(thread, detector.thread_ranks.get(), Wait { need, text });
        IS_STALLED.set(true);
    }
    // This may become the last reference to a communicator, whose drop must not happen under the lock.
    let comms;
    let mut state = lock(&detector.state);
    let (has_news, mut verdicts) = state.listen(group);
    if state.published_at.is_none_or(|last| last.elapsed() >= PERIOD) {
        comms = detector.communicators();
        // A communicator that is in use is asked again after the next sleep.
        if let Some(counts) = comms.iter().map(|comm| comm.counts()).collect() {
            state.publish_status(group, counts);
            verdicts.extend(state.detect(group));
            state.ask(group);
        }
    } else if has_news {
        state.ask(group);
    }
    let own = state.stalls.iter().find(|stall| stall.thread == thread).expect("only its own thread ends a stall");
    // `shrink` is the way on from a communicator that has failed, so no verdict on that ends it.
    let verdict =
        verdicts.iter().find(|verdict| verdict.comms.contains(&group.id) && own.wait.need.kind != Kind::Shrink);
    let fault = verdict.map(|verdict| deadlock(&verdict.report)).or(own.fault.clone());
    drop(state);
    verdicts.iter().for_each(|verdict| detector.enforce(verdict));
    fault.map_or(Ok(()), Err)
}

fn deadlock(report: &str) -> Fault {
    Fault::TimedOut { missing: Vec::new(), report: format!("deadlock: {report}") }
}

/// Notes that the calling thread, which has waited on `group`, goes on.
#[inline]
pub(crate) fn end_stall(group: &Group) {
    if IS_STALLED.get() {
        withdraw(group);
    }
}

#[cold]
fn withdraw(group: &Group) {
    IS_STALLED.set(false);
    let mut state = lock(&group.job.detector.state);
    state.stalls.retain(|stall| stall.thread != std::thread::current().id());
    state.own = Status { verdict: state.own.verdict.take(), ..Status::default() };
    (state.census, state.likely_since) = (None, None);
    status_board(group).set(&state.own.encode());
}

impl State {
    fn update_stall(&mut self, thread: ThreadId, thread_ranks: Option<&Arc<ThreadRanks>>, wait: Wait) {
        let (updated, is_helper) = (Instant::now(), IS_HELPER_THREAD.get());
        match self.stalls.iter_mut().find(|stall| stall.thread == thread) {
            Some(stall) => (stall.wait, stall.updated) = (wait, updated),
            None => self.stalls.push(Stall {
                thread,
                is_helper,
                enrolment: Role::Stalled(thread_ranks.map(|ranks| ranks.id())).assume(),
                wait,
                updated,
                fault: None,
            }),
        }
    }

    /// Takes in the statuses that have come. Tells whether there were any, and gives their new verdicts.
    fn listen(&mut self, group: &Group) -> (bool, Vec<Verdict>) {
        let (news, mut verdicts) = (status_board(group).take(), Vec::new());
        for (rank, line) in &news {
            let status = Status::decode(line).unwrap_or_default();
            let known = self.others.get(rank).and_then(|(earlier, _)| earlier.verdict.as_ref());
            verdicts.extend(status.verdict.as_ref().filter(|&verdict| Some(verdict) != known).cloned());
            self.others.insert(*rank, (status, Instant::now()));
        }
        (!news.is_empty(), verdicts)
    }

    /// Publishes this rank's status. Its other threads slept while the `counts` were read if they have slept since the
    /// last census.
    fn publish_status(&mut self, group: &Group, counts: Vec<Counts>) {
        let stalled: Vec<_> = self.stalls.iter().filter_map(|stall| stall.enrolment.0).collect();
        let census =
            ThreadCensus::take(group.job.detector.thread_ranks.get().map(Arc::as_ref), group.job_rank(), &stalled);
        self.own.wakers = census.as_ref().filter(|_| census == self.census).map(|census| census.wakers.clone());
        // A rank goes on if a wait is about to fail, and is merely slow if it computes while its helpers wait.
        let is_stuck = self.stalls.iter().all(|stall| stall.fault.is_none())
            && (census.is_some() || self.stalls.iter().any(|stall| !stall.is_helper));
        self.own.waits = self.stalls.iter().filter(|_| is_stuck).map(|stall| stall.wait.clone()).collect();
        (self.own.counts, self.census, self.published_at) = (counts, census, Some(Instant::now()));
        self.others.retain(|_, (_, heard)| heard.elapsed() < FORGET);
        status_board(group).set(&self.own.encode());
    }

    fn graph(&self, group: &Group) -> Graph<'_> {
        let others = self.others.iter().map(|(&rank, (status, _))| (rank, status));
        Graph(others.chain([(group.job_rank(), &self.own)]).collect())
    }

    fn ask(&self, group: &Group) {
        if group.links.network.is_some() {
            let is_due = |rank: &usize| self.others.get(rank).is_none_or(|(_, heard)| heard.elapsed() >= ASK_AGAIN);
            let ranks = self.graph(group).to_ask(group.job_rank());
            ranks.into_iter().filter(is_due).for_each(|rank| status_board(group).ask(rank));
        }
    }

    /// Acts on a deadlock that this rank is in or waits for. If that is certain, it publishes and returns a verdict.
    fn detect(&mut self, group: &Group) -> Option<Verdict> {
        let (rank, likely) = (group.job_rank(), self.graph(group).likely());
        if !likely.contains(rank) {
            self.likely_since = None;
            return None;
        }
        let (since, mut is_reported) = self.likely_since.unwrap_or((Instant::now(), false));
        let (certain, is_overdue) = (likely.certain(), since.elapsed() >= REPORT_AFTER);
        let [likely_anyway, certain_anyway] = [&likely, &certain].map(Graph::apart_from_shrink);
        if certain_anyway.contains(rank) {
            let (verdict, ranks) = verdict_on(&certain_anyway, rank);
            self.own.verdict = Some(verdict.clone());
            status_board(group).set(&self.own.encode());
            ranks.into_iter().for_each(|rank| status_board(group).show(rank));
            return Some(verdict);
        }
        if likely_anyway.contains(rank) && is_overdue && !is_reported {
            is_reported = true;
            let cycle = likely_anyway.cycle(rank);
            // Over a network, the others have left the search to this rank.
            if cycle[0].0 == rank || group.links.network.is_some() {
                allhands_transports::report(format_args!(
                    "likely deadlock, which only a call from another thread could end: {}",
                    report::describe(&cycle)
                ));
            }
        }
        let stuck = if is_overdue { &likely } else { &certain };
        let faults: Vec<_> = self.own.waits.iter().map(|wait| yield_to_shrink(stuck, rank, &wait.need)).collect();
        self.stalls.iter_mut().zip(faults).for_each(|(stall, fault)| stall.fault = fault);
        self.likely_since = Some((since, is_reported));
        None
    }
}

/// The fault with which a wait of `rank` ends if it needs a rank that is `stuck` in `shrink`. It can then call that too.
fn yield_to_shrink(stuck: &Graph<'_>, rank: usize, need: &Need) -> Option<Fault> {
    let is_shrinking = |rank: &usize| stuck.0[rank].is_shrinking();
    let shrinker = stuck.blockers(rank, need).find(is_shrinking)?;
    match need.kind {
        // The ranks shrink different communicators, and there is no other wait that could give way.
        Kind::Shrink => {
            stuck.involved(rank).iter().all(is_shrinking).then(|| deadlock(&report::describe(&stuck.cycle(rank))))
        }
        _ => Some(Fault::Gone { rank: shrinker, how: Departure::Shrinking }),
    }
}

/// Names the communicators that are to fail: those of the cycle that `rank` leads to, and of all that hold it up. Also
/// gives the ranks that wait on those. Ranks that wait for them on other communicators may then get through.
fn verdict_on(deadlocked: &Graph<'_>, rank: usize) -> (Verdict, Vec<usize>) {
    let comms_of = |rank: usize| deadlocked.0[&rank].waits.iter().map(|wait| wait.need.comm);
    let cycle = deadlocked.cycle(rank);
    let comms: BTreeSet<u64> = deadlocked.involved(cycle[0].0).into_iter().flat_map(comms_of).collect();
    let ranks = deadlocked.0.keys().copied().filter(|&rank| comms_of(rank).any(|comm| comms.contains(&comm))).collect();
    (Verdict { comms: comms.into_iter().collect(), report: report::describe(&cycle) }, ranks)
}

fn status_board(group: &Group) -> &dyn StatusBoard {
    group.links.widest().status_board()
}
