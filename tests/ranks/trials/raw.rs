//! The raw API, beyond what the conformance and mistake suites have of it.

use libtest_mimic::Trial;

use super::trial;
use crate::job::{Job, this_program};
use crate::scenarios::raw::front;

fn foreign_sites_are_reported(job: Job) {
    let timeline = tempfile::NamedTempFile::new().unwrap();
    job.env("ALLHANDS_TRACE", timeline.path().to_str().unwrap()).passes("sites", "");
    let events = std::fs::read_to_string(timeline).unwrap();
    for line in [10, 11, 20, 21, 30, 39, 40, 41] {
        assert!(
            events.contains(&format!(r#""site":"my \u0022app\u0022\u005csolver.py:{line}""#)),
            "line {line}:\n{events}"
        );
    }
}

pub fn trials() -> Vec<Trial> {
    vec![
        trial("raw::relayed_through_domains", || {
            let job = Job::local(5).env("ALLHANDS_DOMAINS", "2");
            job.env("ALLHANDS_PATHS", "*=auto/split").passes("raw", "1");
        }),
        trial("raw::foreign_sites::threads", || foreign_sites_are_reported(Job::threads(2))),
        trial("raw::foreign_sites::processes", || foreign_sites_are_reported(Job::local(2))),
        trial("raw::hook::ends_every_kind_of_wait", front::a_hook_ends_every_kind_of_wait),
        trial("raw::hook::is_not_swallowed_by_progress", front::progress_does_not_swallow_an_interruption),
        trial("raw::hook::ends_init", || {
            let job = Job::local(2).wrapped(&[&this_program(), "interrupted-in-init"]);
            job.run("", "").failed().says("a wait was interrupted: Ctrl-C", 1);
        }),
        trial("raw::rendezvous::processes", || drop(Job::local(3).passes("rendezvous", "").says("the ranks met", 3))),
        trial("raw::rendezvous::threads_are_refused", || {
            Job::threads(2).passes("rendezvous", "").says("ranks 0-1 are in one process", 2);
        }),
    ]
}
