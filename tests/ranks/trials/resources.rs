//! Descriptors and shared memory: who inherits them, who frees them, and running out of them.

use std::time::Duration;

use libtest_mimic::Trial;

use super::{signal, trial};
use crate::job::{Job, eventually};
use crate::scenarios;
use crate::scenarios::limits::max_mappings;

/// Without a timeout, a death that stays hidden would look like a slow machine.
pub fn bounded(job: Job) -> Job {
    job.env("ALLHANDS_TIMEOUT", "30")
}

/// Runs each rank through `script`, which has its command line in `$@`.
fn behind(script: &str) -> Job {
    bounded(Job::local(3)).wrapped(&["sh", "-c", script, "sh"])
}

fn a_wrapper_that_lingers_hides_no_death() {
    let job = behind(r#""$@"; echo ended; exec sleep 600"#).start("children", "");
    eventually("all ranks have ended", Duration::from_secs(120), || job.output().matches("ended\n").count() == 3);
    signal(job.child.id() as i32, libc::SIGTERM);
    job.wait().says("survived", 2);
}

fn a_child_does_not_hide_that_its_rank_never_joins() {
    for lost in [0, 2] {
        let job = behind(&format!(r#"sleep 600 & [ $ALLHANDS_RANK = {lost} ] || exec "$@""#));
        job.run("describe", "").failed().says(&format!("rank {lost} ended before the job had started"), 2);
    }
}

/// The first rank makes the memory, and the others are sent it.
pub fn limits_are_named(job: &Job) {
    for argument in ["0,ulimit -n", "1,ulimit -n", "0,ulimit -v", "1,ulimit -v", "0,ulimit -f"] {
        job.passes("limited", argument).says("raise", 2);
    }
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("resources::a_child_from_before_init_hides_no_death", || {
            behind(r#"sleep 600 & exec "$@""#).passes("children", "").says("survived", 2);
        }),
        trial("resources::a_forked_child_hides_no_death", || {
            bounded(Job::local(3)).passes("children", "forks").says("survived", 2);
        }),
        trial("resources::a_wrapper_that_lingers_hides_no_death", a_wrapper_that_lingers_hides_no_death),
        trial("resources::a_child_does_not_hide_that_its_rank_never_joins", {
            a_child_does_not_hide_that_its_rank_never_joins
        }),
        trial("resources::a_forked_child_leaves_its_parent_alone", || drop(bounded(Job::local(3)).passes("forks", ""))),
        trial("resources::memory_is_freed::a_thread_panics_in_a_window", || {
            allhands::spawn(3, |comm| scenarios::find("leaks")(comm, "panics-in-a-window")).unwrap();
        }),
        trial("resources::memory_is_freed::a_process_panics_in_a_window", || {
            Job::local(3).passes("leaks", "panics-in-a-window").says("checked", 3);
        }),
        trial("resources::limits::of_ulimit_are_named", || limits_are_named(&Job::local(2))),
        // Using up the default of some distributions, 2^31 mappings, would take all memory.
        trial("resources::limits::of_mappings_are_named", || {
            for rank in 0..2 {
                Job::local(2).passes("limited", &format!("{rank},vm.max_map_count")).says("raise", 2);
            }
        })
        .with_ignored_flag(max_mappings() > 1 << 20),
        trial("resources::limits::of_the_launcher_are_named", || {
            let job = Job::local(30).inside(&["sh", "-c", r#"ulimit -n 40 && exec "$@""#, "sh"]);
            job.run("describe", "").failed().says("`ulimit -n`", 1);
        }),
    ];
    for when in ["between-calls", "unnoticed", "in-a-window", "while-sending"] {
        trials.push(trial(format!("resources::memory_is_freed::a_rank_dies::{when}"), move || {
            Job::local(3).passes("leaks", when).says("checked", 2);
        }));
    }
    trials
}
