//! One suite on every transport of one host.

use allhands::{Algorithm, Builder, Transport};
use libtest_mimic::Trial;

use super::trial;
use crate::job::Job;
use crate::scenarios::{self, costs};

pub const RANK_COUNTS: [usize; 5] = [1, 2, 3, 5, 8];
/// Low enough for every large transfer to be split, as those above 1 GiB are.
pub const LOW_SPLIT: &str = "50000";

/// Runs a scenario on threads with the built-in paths, or on processes with a transport.
fn run(transport: &str, ranks: usize, paths: &str, scenario: &str, argument: &str) {
    if transport == "threads" {
        Builder::new().paths(paths).spawn(ranks, |comm| scenarios::find(scenario)(comm, argument)).unwrap();
        return;
    }
    let job = Job::local(ranks).env("ALLHANDS_TRANSPORT", transport).env("ALLHANDS_PATHS", paths);
    let ended = job.env("ALLHANDS_SPLIT", if transport == "cma" { LOW_SPLIT } else { "" }).passes(scenario, argument);
    if scenario == "conformance" && transport != "auto" {
        ended.says(&format!("{ranks} ranks on 1 hosts"), 1).says(&format!("by {transport}/"), 1);
    }
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (seed, transport) in ["threads", "shm", "cma", "auto"].into_iter().enumerate() {
        let mut add = |name: String, ranks: usize, paths: String, scenario: &'static str| {
            let seed = (100 * seed + ranks).to_string();
            trials.push(trial(format!("{name}::{transport}::{ranks}_ranks"), move || {
                run(transport, ranks, &paths, scenario, &seed)
            }));
        };
        for ranks in RANK_COUNTS {
            add("conformance".into(), ranks, String::new(), "conformance");
            if ranks > 1 {
                add("mistakes".into(), ranks, String::new(), "mistakes");
            }
        }
        if matches!(transport, "threads" | "shm" | "cma") {
            for scenario in ["ordering", "requests", "outlived", "values"] {
                add(scenario.into(), 4, String::new(), scenario);
            }
        }
        if transport == "auto" {
            add("many".into(), 17, String::new(), "messages");
            add("backlog".into(), 1, String::new(), "backlog");
        }
        add("past_the_caches".into(), 2, String::new(), "past-the-caches");
        add("steady_calls_allocate_nothing".into(), 3, String::new(), "steady");
        if matches!(transport, "threads" | "auto") {
            add("a_waiting_rank_sleeps".into(), 2, String::new(), "idle");
        }
        if matches!(transport, "threads" | "cma") {
            for algorithm in ["direct", "split", "tree"] {
                add(
                    format!("algorithms::{algorithm}"),
                    3 + 2 * (seed / 2),
                    format!("*=auto/{algorithm}"),
                    "collectives",
                );
            }
        }
        trials.push(
            trial(format!("beyond_four_gib::{transport}"), move || run(transport, 2, "", "huge", ""))
                .with_ignored_flag(true),
        );
    }
    for algorithm in [Algorithm::Direct, Algorithm::Split, Algorithm::Tree] {
        trials.push(trial(format!("costs_are_as_stated::{algorithm}"), move || {
            let builder = Builder::new().transport(Transport::Shm).paths(format!("*=auto/{algorithm}"));
            for ranks in [2, 3, 8, 33, 128] {
                builder.spawn(ranks, |comm| costs::are_as_stated(&comm, algorithm)).unwrap();
            }
        }));
    }
    // Three domains of eight ranks are uneven, so that some ranks hold no share.
    for (ranks, domains, scenario) in [(8, "3", "conformance"), (5, "2", "mistakes"), (4, "2", "past-the-caches")] {
        trials.push(trial(format!("domains::{scenario}"), move || {
            Job::local(ranks).env("ALLHANDS_DOMAINS", domains).passes(scenario, "7");
        }));
    }
    trials.push(trial("costs_are_as_stated::domains", || {
        for (ranks, domains) in [(4, "2"), (24, "3"), (128, "8")] {
            Job::local(ranks).env("ALLHANDS_DOMAINS", domains).passes("domains", domains);
        }
        Job::local(2).env("ALLHANDS_DOMAINS", "0").run("describe", "").failed().says("a number from 1", 2);
    }));
    trials.push(trial("costs_are_as_stated::shared", || {
        allhands::spawn(3, |comm| costs::shared_buffers_are_reduced_in_one_pass(&comm)).unwrap();
    }));
    trials
}
