//! `allhands::testing`.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allhands::Op;
use allhands::testing::Ranks;

const BOTH: [fn(usize) -> Ranks; 2] = [Ranks::threads, Ranks::processes];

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
fn a_panic_comes_before_its_echoes_even_from_a_sub_communicator() {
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
fn a_rank_never_passes_by_running_another_closure() {
    std::thread::spawn(|| Ranks::threads(2).run(|_| Ok(()))).join().unwrap();
    let outcome = Ranks::processes(2).try_run(|_| Err("as planned".into()));
    assert_eq!(outcome.unwrap_err().to_string(), "ranks 0-1 returned an error: as planned");
    // This takes the rank another way than the test.
    if std::env::var_os("ALLHANDS_TEST_SEAT").is_some() {
        Ranks::processes(1).run(|_| Ok(()));
    }
    let outcome = Ranks::processes(1).try_run(|_| Err("as planned".into()));
    assert!(outcome.unwrap_err().message.contains("came to another call"));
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

/// The idle thread makes each rank run the test again, as well as the process that starts them.
#[test]
fn thread_ranks_that_run_again_do_not_use_up_the_deadline() {
    let (_keep, idle) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || idle.recv());
    differ_from_thread_ranks(Duration::from_secs(5), Duration::from_secs(4));
}

/// `cases` in the test's own process, and in the opposite order where it is run again.
fn in_another_order<const N: usize>(mut cases: [usize; N]) -> [usize; N] {
    if std::env::var_os("ALLHANDS_TEST_SEAT").is_some() {
        cases.reverse();
    }
    cases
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
fn results_that_fit_only_in_the_wrong_order_are_no_pass() {
    let test = || {
        let run = |case| (case, Ranks::processes(1).try_run(move |_| if case == 0 { Err("0".into()) } else { Ok(()) }));
        assert!(in_another_order([0, 1]).map(run).iter().all(|(case, outcome)| outcome.is_ok() == (*case == 0)));
    };
    if std::env::var_os("ALLHANDS_TEST_SEAT").is_some() {
        return test();
    }
    assert!(std::panic::catch_unwind(test).is_err());
}

#[test]
fn forked_ranks_hash_differently() {
    let _seeded = RandomState::new();
    Ranks::processes(2).run(|comm| {
        let hashes = comm.all_gather_one(RandomState::new().hash_one(0))?;
        assert_ne!(hashes[0], hashes[1]);
        Ok(())
    });
}

#[test]
#[should_panic(expected = "is repeated in a test that has threads running")]
fn ranks_have_the_threads_of_the_test_but_then_no_loop() {
    let (pool, jobs) = std::sync::mpsc::channel::<std::sync::mpsc::Sender<()>>();
    std::thread::spawn(move || jobs.iter().for_each(|reply| reply.send(()).unwrap()));
    for _ in 0..2 {
        let pool = pool.clone();
        Ranks::processes(2).run(move |comm| {
            let (reply, replies) = std::sync::mpsc::channel();
            pool.send(reply)?;
            replies.recv()?;
            Ok(comm.barrier()?)
        });
    }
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
        assert!(Ranks::processes(1).try_run(|_| Ok(())).unwrap_err().message.contains("cannot start process ranks"));
        Ok(())
    });
}

#[test]
fn a_rank_that_never_ends_meets_the_deadline() {
    for ranks in BOTH {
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
