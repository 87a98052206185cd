//! Settings, and start-up under other launchers, whose variables the trials set themselves.

use std::process::Command;

use allhands::{Algorithm, Builder, Operation, Reason, Transport};
use libtest_mimic::Trial;

use super::containers::is_allowed;
use super::trial;
use crate::job::Job;

fn precedence() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[ranks=2 hosts=1]\r\nall_reduce=threads/tree\r\n[ranks=3 hosts=1]\r\n*=shm/split").unwrap();
    let paths = |builder: Builder| {
        let asked = |comm: allhands::Communicator| {
            [(Operation::AllReduce, 1023), (Operation::AllReduce, 1024), (Operation::Barrier, 0)]
                .map(|(operation, bytes)| comm.path(operation, bytes))
                .map(|path| (path.transport, path.algorithm, path.reason))
        };
        builder.tuning(file.path()).paths("ALL_REDUCE: ..1k = shm/split").spawn(2, asked).unwrap()[1]
    };
    let by_rule = (Transport::Shm, Algorithm::Split, Reason::Rule);
    let tuned = (Transport::Threads, Algorithm::Tree, Reason::Tuned);
    assert_eq!(paths(Builder::new()), [by_rule, tuned, (Transport::Shm, Algorithm::Direct, Reason::BuiltIn)]);
    assert_eq!(paths(Builder::new().transport(Transport::Shm))[1], (Transport::Shm, Algorithm::Tree, Reason::Forced));
}

fn messages_have_the_path_of_send_recv() {
    let asked = |comm: allhands::Communicator| {
        [Operation::Send, Operation::Recv, Operation::Exchange].map(|operation| comm.path(operation, 8).transport)
    };
    assert_eq!(Builder::new().paths("send_recv=threads").spawn(2, asked).unwrap()[0], [Transport::Threads; 3]);
}

fn bad_values_are_explained() {
    for (name, value, hint) in [
        ("ALLHANDS_TRANSPORT", "shmem", "use one of shm, cma, threads, mpi, nccl, ipc, pinned, custom, auto"),
        ("ALLHANDS_TRANSPORT", "mpi", "ALLHANDS_TRANSPORT asks for mpi, but"),
        ("ALLHANDS_TRANSPORT", "threads", "the ranks are processes"),
        ("ALLHANDS_PATHS", "alltoall=shm", "all_to_all, all_to_all_v"),
        ("ALLHANDS_TIMEOUT", "soon", "no number of seconds"),
        ("ALLHANDS_TUNING", "/no/such/file", "ALLHANDS_TUNING: /no/such/file: No such file"),
        ("ALLHANDS_LOG", "loud", "use one of off, error"),
    ] {
        Job::local(2).env(name, value).run("describe", "").failed().says(hint, 2).says("allhands: rank", 0);
    }
    for (builder, hint) in [
        (Builder::new().paths("alltoall=shm"), "Builder::paths: in `alltoall=shm`"),
        (Builder::new().split(1), "Builder::split: it must be from 1K"),
        (Builder::new().timeout(std::time::Duration::ZERO), "Builder::timeout: it must be above 0"),
    ] {
        let error = builder.spawn(1, drop).unwrap_err().to_string();
        assert!(error.starts_with(hint), "{error}");
    }
    let job = Job::local(2).env("ALLHANDS_TRANSPORT", " SHM ").env("ALLHANDS_LOG", "Info");
    job.passes("describe", "")
        .says("has ranks 0-1", 1)
        .says("all_gather: from 0 bytes shm/direct (by ALLHANDS_TRANSPORT)", 1);
}

fn different_settings_are_named() {
    let job = Job::local(3).wrapped(&[
        "sh",
        "-c",
        r#"[ $ALLHANDS_RANK = 1 ] && export ALLHANDS_TRANSPORT=shm; exec "$@""#,
        "sh",
    ]);
    job.run("describe", "")
        .failed()
        .says("ALLHANDS_TRANSPORT=auto on ranks 0, 2, but ALLHANDS_TRANSPORT=shm on rank 1", 3);
}

/// One task of a step of a Slurm job that only this test process uses.
fn task(step: usize, rank: usize, tasks: usize, nodes: usize) -> Job {
    let variables = [("JOB_ID", std::process::id() as usize), ("STEP_ID", step), ("PROCID", rank)];
    let variables = variables.into_iter().chain([("STEP_NUM_TASKS", tasks), ("STEP_NUM_NODES", nodes)]);
    variables.fold(Job::under(&["env"]), |job, (name, value)| job.env(&format!("SLURM_{name}"), &value.to_string()))
}

fn two_jobs_never_cross() {
    let tasks: Vec<_> = [(1, 1, 2), (2, 2, 3), (2, 0, 3), (1, 0, 2), (2, 1, 3)]
        .map(|(step, rank, tasks)| (rank, tasks, task(step, rank, tasks, 1).start("describe", "")))
        .into();
    for (rank, size, running) in tasks {
        running.wait().succeeded().says(&format!("{size} ranks on 1 hosts"), usize::from(rank == 0));
    }
}

const NOBODY: &[&str] = &[
    "setpriv",
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
    "--inh-caps=+dac_read_search",
    "--ambient-caps=+dac_read_search",
];

/// A process of another user has all the job's variables. Its capability only lets it reach this test program.
fn another_user_cannot_join() {
    let first = task(3, 0, 2, 1).start("describe", "");
    let is_listening = || {
        let sockets = Command::new("ls").arg("-l").arg(format!("/proc/{}/fd", first.child.id())).output().unwrap();
        String::from_utf8_lossy(&sockets.stdout).matches("socket:").count() >= 3
    };
    crate::job::eventually("rank 0 waits", std::time::Duration::from_secs(30), is_listening);
    task(3, 1, 2, 1).wrapped(NOBODY).run("describe", "").failed().says("another user holds this job's socket", 1);
    task(3, 1, 2, 1).passes("describe", "");
    first.wait().succeeded().says("2 ranks on 1 hosts", 1);
}

fn cores_are_shared_out() {
    let cores = std::thread::available_parallelism().unwrap().get();
    for ranks in [1, 2, 3] {
        let expected = (cores / ranks).max(1);
        assert_eq!(allhands::spawn(ranks, |comm| comm.cores()).unwrap(), vec![expected; ranks]);
        Job::local(ranks).passes("describe", "").says(&format!(" {expected} cores each"), 1);
    }
}

pub fn trials() -> Vec<Trial> {
    vec![
        trial("settings::precedence", precedence),
        trial("settings::messages_have_the_path_of_send_recv", messages_have_the_path_of_send_recv),
        trial("settings::bad_values_are_explained", bad_values_are_explained),
        trial("settings::different_settings_are_named", different_settings_are_named),
        trial("start::two_jobs_never_cross", two_jobs_never_cross),
        trial("start::another_user_cannot_join", another_user_cannot_join)
            .with_ignored_flag(cfg!(feature = "mpi") || !is_allowed(NOBODY)),
        trial("start::cores_are_shared_out", cores_are_shared_out),
        trial("start::several_hosts_need_mpi", || {
            task(4, 0, 2, 2).run("describe", "").failed().says("build with the `mpi` feature", 1);
        })
        .with_ignored_flag(cfg!(feature = "mpi")),
    ]
}
