//! Timelines, counters and summaries.

use std::path::{Path, PathBuf};
use std::time::Duration;

use allhands::grid::{Corners, Grid, Halo, Sharding, Split};
use allhands::testing::Ranks;
use allhands::{Builder, Communicator, Op, Operation};
use assert_cmd::Command;
use serde_json::Value;

const LATE: Duration = Duration::from_millis(300);
const AWKWARD: &str = "\"quoted\" \\ \n\t\0 }\n] é";

/// A fixed path, since a temporary folder would differ between a test and its process ranks.
fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("timeline-{name}.json"))
}

/// The slices of `rank` called `name`. One that was published in two events is joined, and lacks `dur` if it never ended.
fn slices(file: &Path, rank: usize, name: &str) -> Vec<Value> {
    let events: Vec<Value> = serde_json::from_str(&std::fs::read_to_string(file).unwrap()).unwrap();
    let mut slices: Vec<Value> = Vec::new();
    for event in events.into_iter().filter(|event| event["pid"] == rank + 1 && event["name"] == name) {
        if event["ph"] == "E" {
            let begun = slices.iter_mut().rfind(|slice| slice["ph"] == "B" && slice["tid"] == event["tid"]).unwrap();
            begun["dur"] = (number(&event["ts"]) - number(&begun["ts"])).into();
            (begun["args"], begun["ph"]) = (event["args"].clone(), "X".into());
        } else {
            slices.push(event);
        }
    }
    slices
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn every_kind_of_call(comm: &Communicator) -> allhands::Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let _whole = comm.span(AWKWARD).with(AWKWARD, AWKWARD);
    if rank == 1 {
        std::thread::sleep(LATE);
    }
    comm.all_reduce_in_place(&mut [1u32; 25], Op::Sum)?;
    comm.send_recv(&[0u8; 10], next, &mut [0u8; 10], previous)?;
    let sending = comm.start_send(vec![0u16; 4], next, 7);
    comm.recv_at_most(&mut [0u16; 100], previous, 7)?;
    sending.wait()?;
    comm.start_broadcast(vec![0u8; 33], 0).wait()?;
    comm.split(rank % 2, 0)?.scan_in_place(&mut [1u8], Op::Sum)?;
    let sharding = Sharding::new(&Grid::balanced(comm, &[true])?, &[30], &[Split::over([0]).halo(1, 1)])?;
    Halo::new(&sharding, Corners::Without)?.update(&mut vec![0u64; sharding.local_len()])?;
    assert!(comm.gather(&vec![0u8; rank], &mut [0u8; 0], 0).is_err());
    Ok(())
}

fn assert_every_kind_of_call(file: &Path, size: usize) {
    let last_arrival = number(&slices(file, 1, "all_reduce")[0]["ts"]);
    for rank in 0..size {
        let first = |name| slices(file, rank, name).into_iter().next().unwrap_or_else(|| panic!("no {name} on {rank}"));
        for (name, bytes) in
            [("all_reduce", 100), ("send_recv", 20), ("send", 8), ("recv", 8), ("broadcast", 33), ("halo", 32)]
        {
            let args = &first(name)["args"];
            assert!(
                args["bytes"] == bytes && args["site"].as_str().unwrap().contains("timelines.rs:"),
                "{name}: {args}"
            );
            assert!(args["path"].as_str().unwrap().contains('/') && args["waiting_us"].is_number(), "{name}: {args}");
        }
        assert_eq!(first(AWKWARD)["args"][AWKWARD], AWKWARD);
        assert!(first("wait")["args"]["detail"].as_str().unwrap().starts_with("for send"));
        assert!(first("scan")["args"]["communicator"].as_str().unwrap().ends_with(&format!("from rank {}", rank % 2)));
        assert!(first("gather")["args"]["error"].as_str().unwrap().starts_with("gather #"));
        let (call, tolerance) = (first("all_reduce"), number(&first("joined")["args"]["clock_tolerance_us"]));
        let (start, waiting) = (number(&call["ts"]), number(&call["args"]["waiting_us"]));
        assert!(waiting <= number(&call["dur"]) + 1.0 && (rank == 1 || waiting > 0.0), "{call}");
        assert!(start + number(&call["dur"]) + tolerance >= last_arrival && start < 100e6, "{call}");
        assert_eq!(first("left")["args"]["events_left_out"], 0);
    }
}

#[test]
fn one_timeline_has_every_kind_of_call_of_every_rank() {
    Ranks::processes(3).settings(Builder::new().trace(file("processes"))).run(|comm| Ok(every_kind_of_call(comm)?));
    assert_every_kind_of_call(&file("processes"), 3);
}

#[test]
fn a_later_job_of_the_process_adds_to_the_timeline() {
    let file = file("threads");
    std::fs::write(&file, "an old file").unwrap();
    Builder::new().trace(&file).spawn(3, |comm| every_kind_of_call(&comm).unwrap()).unwrap();
    assert_every_kind_of_call(&file, 3);
    Builder::new().trace(&file).spawn(2, |comm| (0..10_000).for_each(|_| comm.barrier().unwrap())).unwrap();
    assert_eq!([slices(&file, 1, "halo").len(), slices(&file, 1, "barrier").len()], [1, 10_000]);
}

#[test]
fn the_timeline_outlives_rank_0_and_shows_where_it_was() {
    let file = file("death");
    let outcome = Ranks::processes(2).settings(Builder::new().trace(&file)).try_run(|comm| {
        let _span = comm.span("doomed");
        while comm.rank() == 0 {
            if std::fs::read_to_string(self::file("death"))?
                .lines()
                .any(|line| line.contains("doomed") && line.contains(r#""pid":1,"#))
            {
                std::process::abort();
            }
        }
        Ok(comm.barrier()?)
    });
    assert_eq!(outcome.unwrap_err().rank, 0);
    assert_eq!(slices(&file, 0, "doomed")[0]["ph"], "B");
    assert!(slices(&file, 1, "barrier")[0]["args"]["error"].as_str().unwrap().contains("rank 0"));
}

#[test]
fn spans_that_replace_each_other_do_not_overlap() {
    let (file, names) = (file("phases"), ["read", "solve", "write"]);
    let phases = |comm: Communicator| {
        let mut _span = comm.span(names[0]);
        for name in &names[1..] {
            _span = comm.span(name);
        }
    };
    Builder::new().trace(&file).spawn(1, phases).unwrap();
    let nanoseconds = |value: &Value| (number(value) * 1000.0).round();
    for [earlier, later] in names.map(|name| slices(&file, 0, name).remove(0)).array_windows() {
        let end = nanoseconds(&earlier["ts"]) + nanoseconds(&earlier["dur"]);
        assert!(end <= nanoseconds(&later["ts"]), "{earlier} {later}");
    }
}

#[test]
fn a_file_that_cannot_be_written_fails_the_start() {
    for file in ["/nowhere/timeline.json", "/dev/null"] {
        let error = Builder::new().trace(file).spawn(2, drop).unwrap_err().to_string();
        assert!(error.starts_with(&format!("ALLHANDS_TRACE: rank 0 cannot write {file}: ")), "{error}");
    }
}

#[test]
fn counters_add_up_and_the_summary_names_the_rank_that_was_waited_for() {
    Ranks::threads(3).settings(Builder::new().count(true)).run(|comm| {
        let inside = |a: u64, _| a + comm.counters(Operation::Barrier).unwrap().calls;
        comm.all_reduce_in_place(&mut [0u64; 4], inside)?;
        std::thread::sleep(if comm.rank() == 2 { LATE } else { Duration::ZERO });
        comm.duplicate()?.start_all_reduce_in_place(vec![0u8; 10], Op::Max).wait()?;
        let (counters, summary) = (comm.counters(Operation::AllReduce).unwrap(), comm.summary()?.unwrap());
        assert!((counters.calls, counters.bytes) == (2, 42) && counters.waiting <= counters.time, "{counters:?}");
        let [own, nobodys] = [comm.rank(), 3].map(|rank| summary.counters(rank, Operation::AllReduce));
        assert_eq!((summary.slowest_rank(), own, nobodys), (2, Some(counters), None));
        assert!(summary.counters(0, Operation::Split).unwrap().waiting > LATE / 3, "{summary}");
        Ok(())
    });
    Ranks::threads(2).run(|comm| {
        assert!(comm.counters(Operation::Barrier).is_none() && comm.summary()?.is_none());
        Ok(())
    });
}

/// The program of the tests below. It exits without dropping its communicator, and rank 0 does so long before rank 2.
#[test]
#[ignore = "launchers run it"]
fn program() {
    let comm = allhands::init().unwrap();
    every_kind_of_call(&comm).unwrap();
    std::thread::sleep(if comm.rank() == 2 { LATE } else { Duration::ZERO });
    if comm.rank() == 2 && std::env::var_os("FAILS").is_some() {
        std::process::exit(3);
    }
    if std::env::var_os("FAILS").is_some() {
        comm.barrier().unwrap_err();
    }
    std::process::exit(0);
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "launchers run it"]
fn program_with_its_own_mpi() {
    let universe = allhands::mpi::initialize().unwrap();
    let comm = Builder::new().init_on(&universe.world()).unwrap();
    every_kind_of_call(&comm).unwrap();
}

#[cfg(feature = "mpi")]
#[test]
fn a_single_threaded_mpi_of_the_program_carries_the_timeline_too() {
    let (succeeded, errors) = run_program(&mut crate::on_hosts("1,2"), "program_with_its_own_mpi", &file("borrowed"));
    assert!(succeeded, "{errors}");
    assert_every_kind_of_call(&file("borrowed"), 3);
}

fn run_program(launcher: &mut Command, program: &str, file: &Path) -> (bool, String) {
    launcher.arg(std::env::current_exe().unwrap()).args([&format!("timelines::{program}"), "--exact", "--ignored"]);
    let output = launcher.env("ALLHANDS_TRACE", file).env("ALLHANDS_SUMMARY", " On ").output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[cfg(feature = "cli")]
#[test]
fn the_last_rank_to_exit_prints_the_summary() {
    let mut launcher = Command::new(env!("CARGO_BIN_EXE_allhands"));
    let (succeeded, errors) =
        run_program(launcher.args(["run", "-n", "3"]).timeout(Duration::from_secs(60)), "program", &file("exit"));
    assert!(succeeded && errors.matches("The slowest is rank 1 ").count() == 1, "{errors}");
    assert_every_kind_of_call(&file("exit"), 3);
}

#[cfg(feature = "mpi")]
#[test]
fn other_hosts_need_no_shared_file_system_even_if_the_job_fails() {
    const ELSEWHERE: &str = r#"[ "$(hostname)" = node1 ] || export ALLHANDS_TRACE=/nowhere/file; exec "$0" "$@""#;
    let (succeeded, errors) =
        run_program(crate::on_hosts("2,2,1").args(["sh", "-c", ELSEWHERE]), "program", &file("hosts"));
    assert!(succeeded && errors.matches("summary of 5 ranks").count() == 1, "{errors}");
    assert_every_kind_of_call(&file("hosts"), 5);

    let (succeeded, errors) = run_program(crate::on_hosts("2,2").env("FAILS", "1"), "program", &file("hosts"));
    assert!(!succeeded, "{errors}");
    assert_every_kind_of_call(&file("hosts"), 4);
    assert!(slices(&file("hosts"), 3, "barrier")[0]["args"]["error"].as_str().unwrap().contains("rank 2"));
}
