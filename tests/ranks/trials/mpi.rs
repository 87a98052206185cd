//! Under mpirun and srun, and on several hosts.
//!
//! `MPIRUN` is the launcher, with its options, of the MPI that this was built with; the default is Debian's Open MPI,
//! and only with that do the trials on several hosts and under Slurm run. `OTHER_MPIRUN` is that of another MPI.

use std::time::{Duration, Instant};

use libtest_mimic::Trial;

use super::conformance::{LOW_SPLIT, RANK_COUNTS};
use super::containers::is_allowed;
use super::faults::impatient;
use super::resources::{bounded, limits_are_named};
use super::trial;
use crate::job::{Job, this_program};

const HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/rigs/hosts.sh");
const SLURM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/rigs/slurm.sh");
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca btl self,vader";

fn under(launcher: &str, ranks: usize) -> Job {
    Job::under(&launcher.split_whitespace().collect::<Vec<_>>()).wrapped(&["-n", &ranks.to_string()])
}

fn mpirun(ranks: usize) -> Job {
    under(&std::env::var("MPIRUN").unwrap_or(OPEN_MPI.into()), ranks)
}

fn forced(ranks: usize) -> Job {
    mpirun(ranks).env("ALLHANDS_TRANSPORT", "mpi")
}

pub fn hosts(slots: &str) -> Job {
    Job::under(&[HOSTS, slots])
}

fn suites(job: &Job, description: &str) {
    job.passes("conformance", "").says(description, 1);
    job.passes("mistakes", "4");
}

/// However the last rank goes, and whatever the others do, the job ends promptly and not with success.
fn ends_promptly(job: &Job) {
    const REPORTED: [&str; 4] = ["returns", "panics", "exits", "exits-with-0"];
    for how in REPORTED.into_iter().chain(["aborts", "exits-while-others-compute", "panics-while-others-compute"]) {
        let start = Instant::now();
        let ended = job.run("leaver", how).failed();
        assert!(start.elapsed() < Duration::from_secs(30), "{how}");
        assert!(ended.status.code().is_some(), "{how}: the launcher crashed");
        let is_reported = ended.output.contains("all_reduce #2 at") && ended.output.contains(": rank 2 (host ");
        assert!(is_reported || !REPORTED.contains(&how), "{how}:\n{}", ended.output);
    }
}

fn stalls_are_named(job: &Job, ranks: usize) {
    for (how, reports) in [("absent", ranks - 1), ("unmatched", ranks)] {
        job.run("stall", how).failed().says("reported: ", reports);
    }
}

fn on_one_host() -> Vec<Trial> {
    let mut trials = vec![
        trial("mpi::auto_needs_no_mpi_on_one_host", || {
            mpirun(3)
                .env("ALLHANDS_LOG", "info")
                .passes("conformance", "")
                .says("3 ranks on 1 hosts", 1)
                .says("MPI library", 0);
        }),
        // Ranks that disagree on a size then also disagree on the transport.
        trial("mpi::a_path_per_operation_and_size", || {
            suites(&mpirun(3).env("ALLHANDS_PATHS", "barrier=shm,*:4K..=mpi"), "3 ranks on 1 hosts, ");
        }),
        trial("mpi::many_ranks_merge_headers_by_doubling", || drop(forced(11).passes("mistakes", "5"))),
        trial("mpi::a_dropped_update_reaches_late_peers", || drop(forced(2).passes("dropped-update", ""))),
        trial("mpi::a_dropped_update_that_nobody_meets_is_named", || {
            forced(2).run("unmet-update", "").failed().says("that was started and dropped has failed: ", 1);
        }),
        trial("mpi::a_dropped_send_that_nobody_receives_is_named", || {
            let ended = forced(2).run("unmet-send", "").failed();
            ended.says("dropped a send to rank 1 with tag 5", 1).says("rank 0 cannot finalise MPI", 1);
        }),
        trial("mpi::resources::a_forked_child_hides_no_death", || {
            bounded(mpirun(3)).passes("children", "forks").says("survived", 2);
        }),
        trial("mpi::resources::a_forked_child_leaves_its_parent_alone", || {
            bounded(mpirun(3)).passes("forks", "");
            bounded(forced(3)).passes("forks", "");
        }),
        trial("mpi::resources::memory_is_freed", || {
            drop(mpirun(3).passes("leaks", "between-calls").says("checked", 2))
        }),
        trial("mpi::resources::limits_are_named", || limits_are_named(&mpirun(2))),
        trial("mpi::past_the_caches", || drop(forced(2).passes("past-the-caches", ""))),
        trial("mpi::beyond_four_gib", || drop(forced(2).passes("huge", ""))).with_ignored_flag(true),
        trial("mpi::a_lost_rank_ends_the_job", || ends_promptly(&forced(3))),
        trial("mpi::stalls_are_named", || stalls_are_named(&impatient(forced(3)), 3)),
        trial("mpi::a_buffer_that_mpi_holds_is_not_handed_back", || {
            let ended = impatient(forced(2)).run("stall", "midway").failed();
            ended.says("rank 1 (host ", 1).says("so the job is aborted", 1).says("reported: ", 0);
        }),
        trial("mpi::a_rank_that_never_calls_init_ends_the_job", || {
            let script = r#"[ "$PMI_RANK$OMPI_COMM_WORLD_RANK" = 1 ] && exec sleep 600; exec "$@""#;
            let job = impatient(forced(2)).wrapped(&["sh", "-c", script, "sh"]);
            job.run("describe", "").failed().says("a rank has not called `init`", 1);
        }),
        trial("mpi::different_settings_are_named", || {
            let script = r#"[ "$PMI_RANK$OMPI_COMM_WORLD_RANK" = 1 ] && export ALLHANDS_TRANSPORT=mpi; exec "$@""#;
            let ended = mpirun(2).wrapped(&["sh", "-c", script, "sh"]).run("describe", "").failed();
            assert!(ended.output.contains("ALLHANDS_TRANSPORT=auto on rank 0, but ALLHANDS_TRANSPORT=mpi on rank 1"));
        }),
        trial("mpi::the_wrong_launcher_is_named", || {
            let job = under(&std::env::var("OTHER_MPIRUN").unwrap(), 2).env("ALLHANDS_TRANSPORT", "mpi");
            let ended = job.run("describe", "").failed().says("1 ranks", 0);
            assert!(ended.output.contains("it is not that library's launcher"), "{}", ended.output);
        })
        .with_ignored_flag(std::env::var_os("OTHER_MPIRUN").is_none()),
    ];
    trials.extend(super::deadlocks::on("mpi::deadlocks", &forced(4)));
    for scenario in ["ordering", "requests", "values"] {
        trials.push(trial(format!("mpi::{scenario}"), move || drop(forced(4).passes(scenario, ""))));
    }
    trials.push(trial("mpi::outlived", || drop(forced(2).run("outlived", "").says("nothing was sent", 1))));
    for threading in ["single", "multiple"] {
        trials.push(trial(format!("mpi::a_program_keeps_its_own_mpi::{threading}"), move || {
            forced(3)
                .wrapped(&[&this_program(), "with-own-mpi", threading])
                .passes("", "")
                .says("finalised by the program", 3);
        }));
    }
    for ranks in RANK_COUNTS {
        trials.push(trial(format!("mpi::conformance::{ranks}_ranks"), move || {
            let job = forced(ranks).env("ALLHANDS_SPLIT", if ranks % 2 == 1 { LOW_SPLIT } else { "" });
            job.passes("conformance", "").says(&format!("{ranks} ranks on {ranks} hosts"), 1).says("by mpi/", 1);
            if ranks > 1 {
                job.passes("mistakes", &ranks.to_string());
            }
        }));
    }
    for algorithm in ["split", "tree"] {
        trials.push(trial(format!("mpi::algorithms::{algorithm}"), move || {
            forced(5).env("ALLHANDS_PATHS", &format!("*=auto/{algorithm}")).passes("collectives", "");
        }));
    }
    trials
}

fn audited() -> Vec<Trial> {
    let run = |program: &str| forced(2).wrapped(&[&this_program(), "audited"]).passes(program, "").says("audited", 2);
    let programs =
        ["init_in_another_thread", "late_drop", "repeated_init_on", "group_tags", "late_sender", "transfer_tags"];
    let mut trials = Vec::from(programs.map(|name| trial(format!("mpi::audited::{name}"), move || drop(run(name)))));
    trials.push(trial("mpi::audited::too_many_communicators", move || {
        run("too_many_communicators").says("MPI has no tags left: there are too many communicators", 2);
    }));
    trials.push(trial("mpi::audited::thread_level", move || {
        let ended = run("thread_level");
        // Debian 12 has one of the releases that need it.
        ended.says("multiple: false, Open MPI v4.1.4", 0).says("multiple: true, MPICH", 0).says("multiple: ", 2);
    }));
    trials
}

fn on_several_hosts() -> Vec<Trial> {
    vec![
        trial("mpi::hosts::two_by_two", || suites(&hosts("2,2"), "4 ranks on 2 hosts")),
        trial("mpi::hosts::three_uneven_with_ranks_dealt_round", || {
            suites(&hosts("3,1,2").wrapped(&["--map-by", "node"]), "6 ranks on 3 hosts");
        }),
        trial("mpi::hosts::past_the_caches", || drop(hosts("2,1").passes("past-the-caches", ""))),
        trial("mpi::hosts::a_dropped_update_reaches_late_peers", || drop(hosts("2,1").passes("dropped-update", ""))),
        trial("mpi::hosts::ordering", || drop(hosts("2,2").passes("ordering", ""))),
        trial("mpi::hosts::requests", || drop(hosts("2,2").passes("requests", ""))),
        trial("mpi::hosts::pipelines", || drop(hosts("3,1,2").passes("pipelines", ""))),
        trial("mpi::hosts::each_link_is_crossed_once", || {
            drop(hosts("2,2").wrapped(&["--map-by", "node"]).passes("link", ""))
        }),
        trial("mpi::hosts::a_lost_rank_ends_the_job", || ends_promptly(&hosts("1,2"))),
        trial("mpi::hosts::stalls_are_named", || {
            stalls_are_named(&impatient(hosts("2,2").wrapped(&["-x", "ALLHANDS_TIMEOUT"])), 4)
        }),
        trial("mpi::hosts::shared_memory_cannot_be_forced", || {
            let ended = hosts("1,1").wrapped(&["-x", "ALLHANDS_TRANSPORT=shm"]).run("describe", "").failed();
            assert!(ended.output.contains("asks for shm, but the ranks are on 2 hosts"), "{}", ended.output);
        }),
    ]
}

fn under_slurm() {
    let srun = Job::under(&[SLURM, "srun", "--mpi=pmix", "-n", "3"]);
    srun.passes("conformance", "").says("3 ranks on 1 hosts", 1);
    srun.env("ALLHANDS_TRANSPORT", "mpi").passes("conformance", "").says("3 ranks on 3 hosts", 1);
}

pub fn trials() -> Vec<Trial> {
    let has_rigs = std::env::var_os("MPIRUN").is_none() && is_allowed(&["unshare", "--net"]);
    let has_slurm = std::path::Path::new("/usr/sbin/slurmd").exists();
    let mut trials = on_one_host();
    trials.extend(audited());
    trials.extend(on_several_hosts().into_iter().map(|trial| trial.with_ignored_flag(!has_rigs)));
    let across = super::deadlocks::on("mpi::hosts::deadlocks", &hosts("2,2").wrapped(&["-x", "ALLHANDS_TIMEOUT"]));
    trials.extend(across.into_iter().map(|trial| trial.with_ignored_flag(!has_rigs)));
    trials.push(trial("mpi::slurm", under_slurm).with_ignored_flag(!(has_rigs && has_slurm)));
    trials
}
