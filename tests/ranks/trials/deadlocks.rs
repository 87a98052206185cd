//! Deadlocks. Even thread ranks get a process of their own, since another trial's threads might be theirs.

use std::time::Duration;

use libtest_mimic::Trial;

use super::faults::impatient;
use super::trial;
use crate::job::{Job, eventually};

fn a_likely_one_is_reported_and_may_still_end(job: &Job) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("go");
    let job = job.start("likely-deadlock", file.to_str().unwrap());
    eventually("it is reported", Duration::from_secs(55), || job.output().contains("likely deadlock"));
    std::fs::write(file, "").unwrap();
    job.wait().succeeded().says("world ranks 0 → 1 → 2 → 3 → 0", 1);
}

/// The trials for a `job` of four ranks. Under MPI a job in which a call has failed ends with an error.
pub fn on(name: &str, job: &Job) -> Vec<Trial> {
    let on_job = |case: &str, body: fn(&Job)| {
        let job = job.clone();
        trial(format!("{name}::{case}"), move || body(&job))
    };
    vec![
        on_job("certain_ones_are_errors", |job| drop(job.run("deadlocks", "").says("all were found", 4))),
        on_job("slow_ranks_are_none", |job| {
            job.run("slow-ranks", "").says("only the last was found", 4).says("likely deadlock", 0);
        }),
        on_job("a_rank_of_an_inner_job_may_end_one", |job| drop(job.passes("lent-to-inner-job", ""))),
        on_job("a_wait_in_an_outer_job_may_end_one", |job| drop(job.passes("waiting-for-outer-job", ""))),
        on_job("a_likely_one_is_reported", a_likely_one_is_reported_and_may_still_end),
        on_job("errors_blame_the_right_ranks", |job| {
            impatient(job.clone()).run("blame", "").says("the right ranks were blamed", 1).says("panicked", 0);
        }),
    ]
}

pub fn trials() -> Vec<Trial> {
    let mut trials = on("deadlocks::threads", &Job::threads(4));
    trials.extend(on("deadlocks::processes", &Job::local(4)));
    for (name, job, how) in [("threads", Job::threads(4), "end"), ("processes", Job::keeping_going(4), "exit")] {
        let twin = job.clone();
        trials.push(trial(format!("deadlocks::{name}::shrink_works_afterwards"), move || {
            twin.passes("shrink-after-deadlocks", "");
        }));
        trials.push(trial(format!("deadlocks::{name}::shrink_does_not_wait_for_rows"), move || {
            job.run("shrink-among-rows", how).says("shrunk after", 3);
        }));
    }
    trials
}
