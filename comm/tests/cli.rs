//! The `allhands` command.
#![cfg(all(feature = "cli", target_os = "linux"))]

use std::time::Duration;

use assert_cmd::Command;

fn allhands(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    command.args(args).timeout(Duration::from_secs(120));
    command
}

/// The exit code, the sorted lines of standard output, and standard error.
fn outcome(command: &mut Command) -> (i32, Vec<String>, String) {
    let output = command.output().unwrap();
    let mut lines: Vec<String> = String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect();
    lines.sort();
    (output.status.code().unwrap(), lines, String::from_utf8(output.stderr).unwrap())
}

fn run_script(script: &str) -> (i32, Vec<String>, String) {
    outcome(allhands(&["run", "-n", "2", "sh", "-c", script]).write_stdin("input"))
}

#[test]
fn ranks_share_the_output_and_rank_0_gets_the_input() {
    let (code, lines, errors) = run_script(r#"echo "$ALLHANDS_RANK of $ALLHANDS_SIZE: $(cat)""#);
    assert_eq!((code, &lines[..], &*errors), (0, &["0 of 2: input".to_owned(), "1 of 2: ".into()][..], ""));
}

#[test]
fn one_failing_rank_fails_the_job_and_is_named() {
    let (code, _, errors) = run_script("exit $((ALLHANDS_RANK * 5))");
    assert_eq!((code, &*errors), (5, "allhands: rank 1 ended with exit status: 5\n"));
}

#[test]
fn ranks_that_fail_alike_speak_for_themselves() {
    assert_eq!(run_script("exit 2"), (2, Vec::new(), String::new()));
}

#[test]
fn what_a_rank_leaves_running_is_ended() {
    let (code, pids, _) = run_script("env -i sleep 100 >/dev/null 2>&1 & echo $!");
    assert!(code == 0 && pids.len() == 2 && pids.iter().all(|pid| !std::fs::exists(format!("/proc/{pid}")).unwrap()));
}

#[test]
fn nothing_survives_the_killing_of_the_launcher() {
    use std::io::{BufRead, BufReader};
    // Each rank names the process that launched it. Its child holds the output open for as long as it lives.
    let script = "env -i setsid sleep 100 & echo $PPID; wait";
    for kill_the_copy in [false, true] {
        let mut launcher = std::process::Command::new(env!("CARGO_BIN_EXE_allhands"));
        launcher.args(["run", "-n", "2", "sh", "-c", script]).stdout(std::process::Stdio::piped());
        let mut launcher = launcher.spawn().unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
        let (copy, start) = (lines.nth(1).unwrap().unwrap(), std::time::Instant::now());
        let victim = if kill_the_copy { copy } else { launcher.id().to_string() };
        Command::new("sh").args(["-c", "kill -KILL $0", &victim]).assert().success();
        assert!(lines.next().is_none() && start.elapsed() < Duration::from_secs(20));
        assert!(!launcher.wait().unwrap().success());
    }
}

#[test]
fn a_killed_second_process_is_named_and_cleaned_up_after_beside_other_children() {
    let rank = "setsid sleep 100 >/dev/null 2>&1 & echo $!; kill -KILL $PPID; wait";
    let mut shell = Command::new("bash");
    shell.args(["-c", r#"exec "$0" run -n 1 sh -c "$1" > >(cat)"#, env!("CARGO_BIN_EXE_allhands"), rank]);
    let (code, pids, errors) = outcome(shell.timeout(Duration::from_secs(120)));
    assert!(code == 128 + 9 && errors.contains("the launcher's second process ended with signal: 9"), "{errors}");
    assert!(!std::fs::exists(format!("/proc/{}", pids[0])).unwrap());
}

#[test]
fn ranks_survive_a_hang_up_under_nohup() {
    let mut nohup = Command::new("nohup");
    nohup.args([env!("CARGO_BIN_EXE_allhands"), "run", "-n", "2", "sh", "-c", "kill -HUP $$; echo alive"]);
    assert_eq!(outcome(nohup.timeout(Duration::from_secs(120))).1, ["alive"; 2]);
}

#[test]
fn a_child_that_is_not_of_the_job_is_spared() {
    let mut shell = Command::new("bash");
    shell.args(["-c", r#"exec "$0" run -n 2 echo line > >(sleep 0.3; sort)"#, env!("CARGO_BIN_EXE_allhands")]);
    assert_eq!(outcome(shell.timeout(Duration::from_secs(120))).1, ["line"; 2]);
}

#[test]
fn a_closed_error_stream_does_not_change_the_exit_code() {
    let script = r#""$0" run -n 2 sh -c 'sleep 0.3; exit $((ALLHANDS_RANK * 3))' 2>&1 | true; exit ${PIPESTATUS[0]}"#;
    let mut shell = Command::new("bash");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_allhands")]).timeout(Duration::from_secs(120)).assert().code(3);
}

#[test]
fn a_missing_program_is_named() {
    let (code, _, errors) = outcome(&mut allhands(&["run", "-n", "2", "/no/such/program"]));
    assert!(code == 1 && errors.starts_with("allhands: cannot run /no/such/program: No such file"), "{errors}");
}

#[test]
fn the_habits_of_mpirun_get_hints() {
    let says = |command: &mut Command, hint: &str| {
        let (_, _, errors) = outcome(command);
        assert!(errors.contains(hint), "{errors}");
    };
    says(&mut allhands(&["run", "-np", "2", "true"]), "write -n, not -np");
    says(allhands(&["run", "-n", "2", "Cargo.toml"]).current_dir(env!("CARGO_MANIFEST_DIR")), "write ./Cargo.toml");
    says(&mut allhands(&["tune", "--mpi"]), "started by mpirun or srun");
    let under_mpirun = [("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "3")];
    says(allhands(&["run", "-n", "2", "true"]).envs(under_mpirun), "is a job of its own");
}

#[test]
fn output_that_cannot_be_written_is_an_error_and_no_panic() {
    for measuring in ["bench", "tune"] {
        let (script, mut shell) = (r#"exec "$0" "$1" --operations=barrier --sizes=0 >/dev/full"#, Command::new("sh"));
        shell.args(["-c", script, env!("CARGO_BIN_EXE_allhands"), measuring]).timeout(Duration::from_secs(120));
        let (code, _, errors) = outcome(&mut shell);
        assert!(code == 1 && errors.contains("standard output cannot be written"), "{errors}");
    }
}

#[test]
fn bench_gives_a_row_for_each_cell() {
    for ranks in ["--shared", "--threads"] {
        let (code, lines, errors) =
            outcome(&mut allhands(&["bench", ranks, "--json", "--operations=all", "--sizes=300k"]));
        let rows: Vec<serde_json::Value> = lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!((code, rows.len()), (0, allhands::Operation::WITH_PATHS.len()), "{errors}");
        assert!(rows.iter().all(|row| row["ranks"] == 2 && row["microseconds"].as_f64().unwrap() > 0.0));
    }
}

#[test]
fn a_tuned_table_is_used() {
    let table = tempfile::NamedTempFile::new().unwrap();
    allhands(&["tune", "--operations=all_reduce", "--sizes=2k,300k", "--output"]).arg(table.path()).assert().success();
    let mut bench = allhands(&["bench", "--operations=all_reduce", "--sizes=300k"]);
    let (code, _, log) = outcome(bench.env("ALLHANDS_TUNING", table.path()).env("ALLHANDS_LOG", "info"));
    let tuned: Vec<&str> = log.lines().filter(|line| line.contains("by the table of ALLHANDS_TUNING")).collect();
    assert!(code == 0 && tuned.len() == 1 && tuned[0].contains(" all_reduce: "), "{log}");
}
