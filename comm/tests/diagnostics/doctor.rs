//! `allhands doctor`.

use std::time::Duration;

use assert_cmd::Command;
use serde_json::{Value, json};

const ALLHANDS: &str = env!("CARGO_BIN_EXE_allhands");

fn command(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(args).timeout(Duration::from_secs(120));
    command
}

/// The report of the doctor that `command` is given. The exit status must agree with it.
fn examine(command: &mut Command) -> Value {
    let output = command.args([ALLHANDS, "doctor", "--json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(report["ok"], output.status.success(), "{report:#}");
    report
}

#[track_caller]
fn assert_found(report: &Value, topic: &str, status: &str, words: &str) {
    let fits = |one: &Value| {
        one["topic"] == topic && one["status"] == status && one["detail"].as_str().unwrap().contains(words)
    };
    assert!(report["findings"].as_array().unwrap().iter().any(fits), "{report:#}");
}

#[test]
fn alone_it_starts_ranks_and_verifies_all_pairs() {
    let finished = command(ALLHANDS, &["doctor", "-n", "4"]).assert().success();
    let text = String::from_utf8_lossy(&finished.get_output().stdout);
    assert!(
        ["4 ranks on 1 host", "in 6 pairs of ranks", "all_reduce"].iter().all(|words| text.contains(words)),
        "{text}"
    );
}

#[test]
fn json_has_the_hosts_and_the_paths_of_the_settings() {
    let report = examine(command(ALLHANDS, &["run", "-n", "3"]).env("ALLHANDS_PATHS", "broadcast=shm/tree"));
    assert_eq!((&report["ranks"], &report["hosts"][0]["ranks"]), (&json!(3), &json!([0, 1, 2])));
    assert_eq!(report["paths"]["broadcast"][0]["path"], "shm/tree");
    assert_found(&report, "over shm", "ok", "3 pairs");
}

#[test]
fn it_reports_when_start_up_fails() {
    let differing = r#"ALLHANDS_SPLIT=$((ALLHANDS_RANK + 1))M exec "$0" "$@""#;
    let missing = r#"[ $ALLHANDS_RANK = 1 ] || exec "$0" "$@""#;
    // The doctor has a timeout of its own, but must see what the program's would do.
    let timeouts = r#"ALLHANDS_TIMEOUT=$((ALLHANDS_RANK + 1)) exec "$0" "$@""#;
    let malformed = r#"ALLHANDS_TIMEOUT=soon exec "$0" "$@""#;
    for (script, words) in [
        (differing, "settings differ"),
        (missing, "rank 1 ended"),
        (timeouts, "ALLHANDS_TIMEOUT=2 on rank 1"),
        (malformed, "`soon`"),
    ] {
        assert_found(
            &examine(&mut command(ALLHANDS, &["run", "-n", "2", "sh", "-c", script])),
            "start-up",
            "failed",
            words,
        );
    }
}

#[test]
fn it_warns_of_settings_that_have_no_effect() {
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, "[ranks=3 hosts=1]\n*=shm").unwrap();
    let report =
        examine(command("env", &["ALLHANDS_TIMOUT=5"]).arg(format!("ALLHANDS_TUNING={}", table.path().display())));
    assert_found(&report, "settings", "warning", "no section [ranks=2 hosts=1]");
    assert_found(&report, "settings", "warning", "ALLHANDS_TIMOUT");
    let names_a_known_one = |one: &Value| {
        let detail = one["detail"].as_str().unwrap();
        detail.contains("does not read")
            && ["_TUNING", "_RANK", "_DESCRIPTORS"].iter().any(|name| detail.contains(name))
    };
    assert!(!report["findings"].as_array().unwrap().iter().any(names_a_known_one), "{report:#}");
}

#[cfg(feature = "nccl")]
#[test]
#[ignore = "it needs tests/rigs/emulated-gpu.sh"]
fn emulated_gpus_are_tried_on_each_transport_and_their_calls_are_on_the_timeline() {
    let timeline = tempfile::NamedTempFile::new().unwrap();
    let report = examine(
        command("env", &["GPU_DOUBLE_DEVICES=2", "GPU_DOUBLE_LATE_COPIES=1"]).env("ALLHANDS_TRACE", timeline.path()),
    );
    assert_found(&report, "nccl library", "ok", "2.");
    let events: Vec<Value> = serde_json::from_reader(timeline).unwrap();
    for transport in ["nccl", "ipc", "pinned"] {
        assert_found(&report, &format!("over {transport}"), "ok", "1 pair");
        let fits = |args: &Value| args["path"] == format!("{transport}/direct") && args["bytes"] == 1 << 20;
        assert!(events.iter().any(|event| fits(&event["args"])), "{transport}");
    }
    assert_found(&examine(&mut command("env", &["GPU_DOUBLE_DEVICES=1"])), "over nccl", "absent", "share a GPU");
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;

    fn mpirun() -> Command {
        command("mpirun.openmpi", &["--allow-run-as-root", "--oversubscribe", "-n", "2"])
    }

    #[test]
    fn mpi_is_tried_although_one_host_does_not_need_it() {
        let report = examine(&mut mpirun());
        assert_found(&report, "mpi", "ok", "/libmpi.so");
        assert_found(&report, "over mpi", "ok", "1 pair");
    }

    #[test]
    fn it_sees_several_hosts() {
        let report = examine(&mut crate::on_hosts("2,1"));
        assert_eq!(report["hosts"], json!([{"name": "node1", "ranks": [0, 1]}, {"name": "node2", "ranks": [2]}]));
        assert_found(&report, "over mpi", "ok", "3 pairs");
    }

    #[test]
    fn it_reports_when_mpi_ends_the_process() {
        let report = examine(mpirun().env("OMPI_MCA_pml", "nonexistent"));
        assert_found(&report, "over shm", "ok", "1 pair");
        assert_found(&report, "over mpi", "failed", "while starting MPI");
    }

    #[test]
    fn it_names_the_namespaces_that_stop_cma_and_a_launcher_of_another_mpi() {
        let report = examine(&mut command("mpiexec.mpich", &["-n", "2", "unshare", "--user", "--map-root-user"]));
        assert_found(&report, "cma", "warning", "user namespaces");
        assert_found(&report, "launcher", "failed", "does not belong to Open MPI");
    }
}
