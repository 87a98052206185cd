//! Whether another thread of a rank could still make a call.
//!
//! A communicator can be lent to any thread, so any might, unless it sleeps until another thread wakes it. An idle
//! pool and a join do. A thread that computes, waits for input or sleeps for a set time does not.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use allhands_transports::{Sleep, Task, lock};

use crate::group::Job;

/// The library's own threads have names that start so, and of them only this one runs the program's closures. A thread
/// with no name has that of the program's file, in which there can be no slash.
const OWN_PREFIX: &str = "allhands/";
pub(crate) const WORKER_NAME: &str = "allhands/helper";

/// What is known of a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// It makes no calls.
    Bystander,
    /// It is a rank of a [`ThreadRanks`] or waits for one, and makes no calls for other ranks.
    Rank,
    /// It is in a long wait, from which it wakes now and then only to look. The wait is in the job of the [`ThreadRanks`]
    /// with this [id](ThreadRanks::id), if that job has one.
    Stalled(Option<usize>),
}

static ROLES: Mutex<Vec<(Task, Role)>> = Mutex::new(Vec::new());

/// Gives a thread a role until it is dropped.
pub(crate) struct Enrolment(pub Option<Task>, Role);

impl Role {
    /// Enrols the calling thread.
    pub fn assume(self) -> Enrolment {
        let task = Task::current();
        lock(&ROLES).extend(task.map(|task| (task, self)));
        Enrolment(task, self)
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        let mut roles = lock(&ROLES);
        if let Some(index) = roles.iter().position(|&(task, role)| (Some(task), role) == (self.0, self.1)) {
            roles.swap_remove(index);
        }
    }
}

/// Runs `start`, and takes the threads that appear meanwhile for those of the library that it starts.
#[cfg(feature = "mpi")]
pub(crate) fn starting_library<R>(start: impl FnOnce() -> R) -> R {
    let (before, outcome) = (Task::all(), start());
    if let (Some(before), Some(after)) = (before, Task::all()) {
        lock(&ROLES)
            .extend(after.into_iter().filter(|task| !before.contains(task)).map(|task| (task, Role::Bystander)));
    }
    outcome
}

/// The ranks of a job that are threads of this process, which may have other business too, such as a test harness.
#[derive(Default)]
pub(crate) struct ThreadRanks {
    ranks: Mutex<HashMap<Task, usize>>,
    /// The other threads that there were when the job began. For those that slept, how often they had run.
    earlier: OnceLock<HashMap<Task, Option<u64>>>,
}

impl ThreadRanks {
    /// Makes the calling thread that of `rank`. It must do so before the ranks meet.
    pub fn enrol(&self, rank: usize) -> Enrolment {
        let enrolment = Role::Rank.assume();
        lock(&self.ranks).extend(enrolment.0.map(|task| (task, rank)));
        enrolment
    }

    /// Makes these the ranks of `job`, and notes who sleeps, before any rank can have lent its communicator.
    pub fn begin(self: &Arc<Self>, job: &Job) {
        job.detector.thread_ranks.get_or_init(|| self.clone());
        self.earlier.get_or_init(|| {
            let ranks = lock(&self.ranks);
            let others = Task::all().into_iter().flatten().filter(|task| !ranks.contains_key(task));
            others.map(|task| (task, task.switches_while_asleep())).collect()
        });
    }

    /// Tells it from the other jobs of the process.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether `task` belongs to none of the ranks: it has slept since before the job, is a harness that waits, or is
    /// part of an earlier job. A rank may have spawned a later job, and lent its communicator to that one's ranks.
    fn is_outsider(&self, task: Task, is_rank: bool) -> bool {
        let has_slept = |before: Option<u64>| before.is_some() && task.switches_while_asleep() == before;
        let before = self.earlier.get().and_then(|earlier| earlier.get(&task));
        before.is_some_and(|&before| is_rank || has_slept(before))
            || (Task::main() == Some(task) && task.sleep().is_some())
    }
}

/// A look at a rank's other threads that found none able to make a call. It takes a while, so only two equal ones prove
/// that all slept at once.
#[derive(PartialEq, Eq)]
pub(super) struct ThreadCensus {
    /// Those that could make a call if they were woken, with how often they have run.
    sleepers: Vec<(Task, u64)>,
    /// The ranks that share the process and could wake them.
    pub wakers: Vec<usize>,
}

impl ThreadCensus {
    /// Looks at the threads of `rank`, apart from those that are `stalled` in its calls.
    pub fn take(thread_ranks: Option<&ThreadRanks>, rank: usize, stalled: &[Task]) -> Option<Self> {
        let (tasks, roles) = (Task::all()?, lock(&ROLES).clone());
        let ranks = thread_ranks.map(|thread_ranks| lock(&thread_ranks.ranks).clone()).unwrap_or_default();
        let is = |task, role| roles.contains(&(task, role));
        let (mut own, mut outsiders) = (Vec::new(), Vec::new());
        for &task in tasks.iter().filter(|task| !stalled.contains(task)) {
            let is_library = || task.name().is_some_and(|name| name.starts_with(OWN_PREFIX) && name != WORKER_NAME);
            match ranks.get(&task) {
                _ if is(task, Role::Bystander) || is_library() => {}
                Some(&owner) => own.extend((owner == rank).then_some(task)),
                None if thread_ranks.is_some_and(|ranks| ranks.is_outsider(task, is(task, Role::Rank))) => {
                    outsiders.push(task)
                }
                None => own.push(task),
            }
        }
        // An outsider makes no call, but could wake a thread that does.
        if !own.is_empty() {
            own.append(&mut outsiders);
        }
        let switches = |task: Task| match task.sleep() {
            // The wait of another rank of this job, whose status tells whether it can end.
            _ if thread_ranks.is_some()
                && is(task, Role::Stalled(thread_ranks.map(ThreadRanks::id)))
                && !is(task, Role::Rank) =>
            {
                Some(0)
            }
            Some(Sleep::Indefinite) => task.switches_while_asleep(),
            _ => None,
        };
        let sleepers: Vec<_> = own.into_iter().map(|task| Some((task, switches(task)?))).collect::<Option<_>>()?;
        let wakers = tasks.iter().filter(|_| !sleepers.is_empty()).filter_map(|task| ranks.get(task).copied());
        Some(Self { wakers: wakers.collect(), sleepers })
    }
}
