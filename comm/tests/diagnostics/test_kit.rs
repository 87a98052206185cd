//! `allhands::testing`.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allhands::Op;
use allhands::testing::Ranks;

const BOTH: [fn(usize) -> Ranks; 2] = [Ranks::threads, Ranks::processes];

/// Whether this is the second run of the test, which forks its process ranks.
fn is_rerun() -> bool {
    std::env::var_os("ALLHANDS_TEST_RERUN").is_some()
}

#[test]
fn each_call_of_a_test_runs_once_on_ranks_with_globals_of_their_own() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    for size in 1..=3 {
        Ranks::processes(size).run(move |comm| {
            assert_eq!(comm.all_reduce_one(RUNS.fetch_add(1, Ordering::Relaxed) + 1, Op::Sum)?, size);
            Ok(())
        });
    }
    assert_eq!(RUNS.load(Ordering::Relaxed), 0);
}

#[test]
fn a_panic_comes_before_the_failures_that_it_causes_even_from_a_sub_communicator() {
    struct SlowToUnwind;
    impl Drop for SlowToUnwind {
        fn drop(&mut self) {
            std::thread::sleep(Duration::from_millis(300));
        }
    }
    for ranks in BOTH {
        let outcome = ranks(4).try_run(|comm| {
            let (_slow, copy) = ((comm.rank() == 2).then(|| SlowToUnwind), comm.duplicate()?);
            assert!(comm.rank() != 2, "two\nlines");
            copy.barrier().unwrap();
            Ok(())
        });
        let report = "rank 2 panicked: two\nlines\nranks 0-1, 3 then failed for the loss of a rank";
        assert_eq!(outcome.unwrap_err().to_string(), report);
    }
}

#[test]
fn an_error_is_reported_with_its_rank() {
    for ranks in BOTH {
        let outcome =
            ranks(3).try_run(|comm| if comm.rank() == 1 { Err("no input".into()) } else { Ok(comm.barrier()?) });
        let failure = outcome.unwrap_err();
        assert_eq!((failure.rank, &*failure.message), (1, "returned an error: no input"));
    }
}

#[test]
fn a_mismatch_is_reported_once_and_a_rank_that_returns_early_is_named() {
    for ranks in BOTH {
        let outcome = ranks(3).try_run(|comm| Ok(comm.broadcast(&mut vec![0u8; 1 + comm.rank() / 2], 0)?));
        let report = outcome.unwrap_err().to_string();
        assert!(report.starts_with("ranks 0-2 returned an error: broadcast #1") && !report.contains('\n'), "{report}");
        let outcome = ranks(2).try_run(|comm| if comm.rank() == 1 { Ok(()) } else { Ok(comm.barrier()?) });
        assert!(outcome.unwrap_err().message.contains("rank 1 (host"));
    }
}

#[test]
fn crashes_and_exits_are_failures() {
    let abort: fn() = || {
        eprintln!("last words");
        std::process::abort()
    };
    for (end, words) in [(abort, ["SIGABRT", "last words"]), (|| std::process::exit(0), ["exit status", ": 0"])] {
        let outcome = Ranks::processes(3).try_run(move |comm| {
            (comm.rank() == 1).then(end);
            Ok(comm.barrier()?)
        });
        let failure = outcome.unwrap_err();
        assert!(failure.rank == 1 && words.iter().all(|word| failure.message.contains(word)), "{failure}");
    }
}

#[test]
fn a_crash_after_the_closure_is_a_failure() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn crash() {
        std::process::abort()
    }
    let outcome = Ranks::processes(2).try_run(|comm| {
        assert!(comm.rank() == 0 || atexit(crash) == 0);
        Ok(())
    });
    let failure = outcome.unwrap_err();
    assert!(failure.rank == 1 && failure.message.contains("after its closure had returned"), "{failure}");
}

#[test]
fn thread_ranks_of_another_thread_do_not_confuse_the_calls() {
    std::thread::spawn(|| Ranks::threads(2).run(|_| Ok(()))).join().unwrap();
    let outcome = Ranks::processes(2).try_run(|_| Err("as planned".into()));
    assert_eq!(outcome.unwrap_err().to_string(), "ranks 0-1 returned an error: as planned");
}

/// Collects a reference on thread ranks that take `time`, and has process ranks with this `deadline` differ from it.
fn differ_from_thread_ranks(time: Duration, deadline: Duration) {
    let sums = Arc::new(Mutex::new(Vec::new()));
    let collected = sums.clone();
    Ranks::threads(2).run(move |comm| {
        std::thread::sleep(time);
        let sum = comm.all_reduce_one(1, Op::Sum)?;
        collected.lock().unwrap().push(sum);
        Ok(())
    });
    let reference = Arc::into_inner(sums).unwrap().into_inner().unwrap();
    let outcome = Ranks::processes(2).deadline(deadline).try_run(move |comm| {
        let sum = comm.all_reduce_one(100, Op::Sum)?;
        if reference.iter().all(|&expected| expected == sum) { Ok(()) } else { Err(format!("{reference:?}").into()) }
    });
    assert_eq!(outcome.unwrap_err().to_string(), "ranks 0-1 returned an error: [2, 2]");
}

#[test]
fn process_ranks_see_what_thread_ranks_collected() {
    (0..3).for_each(|_| differ_from_thread_ranks(Duration::ZERO, Duration::from_secs(60)));
}

#[test]
fn thread_ranks_that_run_again_do_not_use_up_the_deadline() {
    differ_from_thread_ranks(Duration::from_secs(5), Duration::from_secs(4));
}

#[test]
fn each_case_of_a_hash_set_runs_once_and_on_all_ranks() {
    let mut reports = HashSet::new();
    for case in HashSet::<usize>::from_iter(0..6) {
        let outcome = Ranks::processes(2).try_run(move |_| Err(case.to_string().into()));
        reports.insert(outcome.unwrap_err().to_string());
    }
    assert_eq!(reports, (0..6).map(|case| format!("ranks 0-1 returned an error: {case}")).collect());
}

#[test]
fn calls_of_different_sizes_may_come_in_any_order() {
    for size in if is_rerun() { [1, 2] } else { [2, 1] } {
        let outcome = Ranks::processes(size).try_run(|comm| Err(comm.size().to_string().into()));
        assert_eq!(outcome.unwrap_err().message, format!("returned an error: {size}"));
    }
}

#[test]
#[should_panic(expected = "rank 0 returned an error: as planned")]
fn a_test_may_expect_the_panic_of_run() {
    Ranks::processes(1).run(|_| Err("as planned".into()));
}

#[test]
fn ranks_share_the_tests_random_values_and_draw_their_own_afterwards() {
    let drawn_before = RandomState::new().hash_one(0);
    Ranks::processes(2).run(move |comm| {
        comm.agree_on("the value drawn before the call", &drawn_before)?;
        let hashes = comm.all_gather_one(RandomState::new().hash_one(0))?;
        assert_ne!(hashes[0], hashes[1]);
        Ok(())
    });
}

#[test]
fn ranks_can_be_forked_beside_an_idle_thread() {
    let (_open, work) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || work.recv());
    (0..2).for_each(|_| Ranks::processes(2).run(|comm| Ok(comm.barrier()?)));
}

#[test]
fn an_error_keeps_its_causes() {
    #[derive(Debug, thiserror::Error)]
    #[error("{0}")]
    struct Context(&'static str, #[source] Box<dyn std::error::Error>);
    for ranks in BOTH {
        let outcome =
            ranks(1).try_run(|_| Err(Context("no model", Context("no file", "no disk".into()).into()).into()));
        assert_eq!(outcome.unwrap_err().message, "returned an error: no model: no file: no disk");
    }
}

#[test]
fn a_process_rank_can_start_threads_but_no_processes() {
    Ranks::processes(1).run(|_| {
        let threads = Ranks::threads(3).try_run(|comm| Err(format!("{} ranks", comm.size()).into()));
        assert_eq!(threads.unwrap_err().message, "returned an error: 3 ranks");
        let refusal = catch_unwind(|| Ranks::processes(1).try_run(|_| Ok(()))).unwrap_err();
        assert!(refusal.downcast_ref::<&str>().unwrap().contains("not by a rank"));
        Ok(())
    });
}

#[test]
fn a_rank_that_never_ends_meets_the_deadline() {
    // The thread rank is left running, so it comes last.
    for ranks in BOTH.into_iter().rev() {
        let outcome = ranks(1).deadline(Duration::from_millis(500)).try_run(|_| {
            loop {
                std::thread::park();
            }
        });
        assert_eq!(outcome.unwrap_err().to_string(), "rank 0 did not end within the deadline of 500ms");
    }
}

#[test]
#[should_panic(expected = "could not start: a job needs at least one rank")]
fn no_ranks_are_no_pass() {
    Ranks::processes(0).run(|_| Ok(()));
}

#[test]
fn wrong_tests_fail() {
    for (test, words) in [
        ("checks_bad_files_in_a_temporary_folder", "a bad file"),
        ("makes_a_further_call_for_each_file", "rank 0 returned an error: a bad file"),
        ("has_results_that_fit_only_in_the_wrong_order", "case 1 has the wrong result"),
        ("expects_a_panic_that_does_not_come", "did not panic"),
        ("catches_a_panic_that_does_not_come", "no panic came"),
        ("makes_a_call_that_its_rerun_lacks", "must make the same calls each time"),
        ("has_ranks_that_need_its_thread", "start them inside the closure"),
    ] {
        let mut command = assert_cmd::Command::new(std::env::current_exe().unwrap());
        command.args([&format!("test_kit::wrong::{test}"), "--exact", "--ignored"]).timeout(Duration::from_secs(120));
        let ended = command.output().unwrap();
        let output = String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap();
        assert!(ended.status.code() == Some(101) && output.contains(words), "{test}, {}:\n{output}", ended.status);
    }
}

/// Tests that must fail, although their original run alone could pass.
mod wrong {
    use super::*;

    /// Has process ranks write to a temporary folder, and returns what is then in it.
    fn files_of_ranks() -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().to_owned();
        Ranks::processes(2).run(move |comm| Ok(std::fs::write(path.join(comm.rank().to_string()), "a bad file")?));
        folder.path().read_dir().unwrap().map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect()
    }

    #[test]
    #[ignore = "run by wrong_tests_fail"]
    fn checks_bad_files_in_a_temporary_folder() {
        files_of_ranks().iter().for_each(|text| assert_eq!(text, "a good file"));
    }

    #[test]
    #[ignore = "run by wrong_tests_fail"]
    fn makes_a_further_call_for_each_file() {
        files_of_ranks().into_iter().for_each(|text| Ranks::processes(1).run(move |_| Err(text.clone().into())));
    }

    #[test]
    #[ignore = "run by wrong_tests_fail"]
    fn has_results_that_fit_only_in_the_wrong_order() {
        for case in if is_rerun() { [1, 0] } else { [0, 1] } {
            let outcome = Ranks::processes(1).try_run(move |_| if case == 0 { Err("0".into()) } else { Ok(()) });
            assert!(outcome.is_ok() == (case == 0), "case {case} has the wrong result");
        }
    }

    #[test]
    #[ignore = "run by wrong_tests_fail"]
    #[should_panic]
    fn expects_a_panic_that_does_not_come() {
        assert_eq!(files_of_ranks().len(), 2);
    }

    #[test]
    #[ignore = "run by wrong_tests_fail"]
    fn catches_a_panic_that_does_not_come() {
        assert!(catch_unwind(|| Ranks::processes(1).run(|_| Ok(()))).is_err(), "no panic came");
    }

    #[test]
    #[ignore = "run by wrong_tests_fail"]
    fn makes_a_call_that_its_rerun_lacks() {
        if is_rerun() {
            return Ranks::processes(1).run(|_| Ok(()));
        }
        assert!(Ranks::processes(1).try_run(|_| Ok(())).is_err());
    }

    #[test]
    #[ignore = "run by wrong_tests_fail"]
    fn has_ranks_that_need_its_thread() {
        let (pool, jobs) = std::sync::mpsc::channel::<std::sync::mpsc::Sender<()>>();
        std::thread::spawn(move || jobs.iter().for_each(|reply| reply.send(()).unwrap()));
        let outcome = Ranks::processes(1).deadline(Duration::from_secs(1)).try_run(move |_| {
            let (reply, replies) = std::sync::mpsc::channel();
            pool.send(reply)?;
            Ok(replies.recv()?)
        });
        assert!(outcome.is_err());
    }
}
