//! On a network that is no part of the library.

use std::time::Duration;

use libtest_mimic::Trial;

use super::containers::is_allowed;
use super::faults::{hostname, impatient};
use super::{signal, trial};
use crate::job::{Ended, Job, Running, this_program};

/// Starts a scenario on the sockets, lets `meanwhile` at it, and waits for it. See [`crate::sockets::init`] for `hosts`.
fn run(job: &Job, hosts: &str, scenario: &str, argument: &str, meanwhile: impl FnOnce(&Running)) -> Ended {
    let folder = tempfile::tempdir().unwrap();
    let job = job.clone().wrapped(&[&this_program(), "on-sockets", folder.path().to_str().unwrap(), hosts]);
    let running = job.start(scenario, argument);
    meanwhile(&running);
    running.wait()
}

fn forced(job: Job) -> Job {
    job.env("ALLHANDS_TRANSPORT", "custom")
}

fn suites(job: &Job, hosts: &str, description: &str, path: &str) {
    run(job, hosts, "conformance", "", |_| ()).succeeded().says(description, 1).says(path, 1);
    run(job, hosts, "mistakes", "9", |_| ()).succeeded();
}

/// Of three ranks, each in turn is killed at a random moment.
fn a_killed_rank_is_named(job: &Job, hosts: &str) {
    for lost in 0..3 {
        let kill = |job: &Running| {
            let pid = job.pids(3)[lost];
            std::thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(lost as u64).u64(..200)));
            signal(pid, libc::SIGKILL);
        };
        let ended = run(job, hosts, "churn", &lost.to_string(), kill).failed();
        ended.says(&format!(": rank {lost} (host "), 2).says("was killed or exited", 2);
    }
}

pub fn trials() -> Vec<Trial> {
    let on_one_host = [
        trial("sockets::forced", || suites(&forced(Job::local(3)), "", "3 ranks on 3 hosts", "by custom/")),
        trial("sockets::algorithms", || {
            for algorithm in ["split", "tree"] {
                let job = forced(Job::local(5)).env("ALLHANDS_PATHS", &format!("*=auto/{algorithm}"));
                run(&job, "", "raw", "2", |_| ()).succeeded();
            }
        }),
        trial("sockets::for_long_data_only", || {
            let job = Job::local(2).env("ALLHANDS_PATHS", "barrier=shm,*:4K..=custom");
            suites(&job, "", "2 ranks on 1 hosts", "by custom/");
        }),
        trial("sockets::a_killed_rank_is_named", || a_killed_rank_is_named(&forced(Job::keeping_going(3)), "")),
        trial("sockets::a_rank_that_leaves_is_named", || {
            for (how, words) in [("returns", "left without making this call"), ("panics", "panicked")] {
                let ended = run(&forced(Job::keeping_going(3)), "", "leaver", how, |_| ());
                ended.says(&format!("rank 2 (host {}) {words}", hostname()), 2);
            }
        }),
        trial("sockets::a_summary_needs_an_uplink", || {
            let job = Job::keeping_going(2).env("ALLHANDS_SUMMARY", "on");
            run(&job, "", "describe", "", |_| ()).succeeded();
            run(&forced(job), "", "describe", "", |_| ()).failed().says("needs a network with an uplink", 2);
        }),
        trial("sockets::a_deadlock_ends_with_the_timeout", || {
            run(&impatient(forced(Job::local(3))), "", "stall", "unmatched", |_| ()).succeeded().says("reported: ", 3);
        }),
    ];
    let on_several_hosts = [
        trial("sockets::hosts::suites", || suites(&Job::local(4), "abab", "4 ranks on 2 hosts", "/hierarchical")),
        trial("sockets::hosts::a_killed_rank_is_named", || a_killed_rank_is_named(&Job::keeping_going(3), "aab")),
        trial("sockets::hosts::a_rendezvous_is_no_network", || {
            run(&Job::local(3), "aab", "rendezvous", "", |_| ()).succeeded().says("a rendezvous is no network", 3);
        }),
    ];
    let has_namespaces = is_allowed(&["unshare", "--net"]);
    on_one_host.into_iter().chain(on_several_hosts.map(|trial| trial.with_ignored_flag(!has_namespaces))).collect()
}
