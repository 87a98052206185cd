//! Kills, panics, early exits and stalls on one host.

use std::cell::Cell;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use allhands::{Builder, Departure, Error, Transport};
use libtest_mimic::Trial;

use super::trial;
use crate::job::{Job, eventually, this_program};
use crate::scenarios::faults::{STALL_SECONDS, churn, now_in_millis, stall, survive};

/// Signals a process that this trial has started.
pub fn signal(pid: i32, signal: i32) {
    // SAFETY: it touches no memory.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

pub fn is_running(pid: i32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn hostname() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().into()
}

fn killed_at_random_moments(transport: &str, domains: usize) {
    let mut rng = fastrand::Rng::with_seed(transport.len() as u64 + u64::from(transport.as_bytes()[0]));
    let mut delays = Vec::new();
    for seed in 0..6 {
        let ranks = rng.usize(2 * domains..=5);
        let lost = rng.usize(..ranks);
        let job = Job::keeping_going(ranks).env("ALLHANDS_TRANSPORT", transport);
        let job = job.env("ALLHANDS_DOMAINS", &domains.to_string()).start("victim", &format!("{seed},{lost}"));
        let pids = job.pids(ranks);
        std::thread::sleep(Duration::from_micros(rng.u64(..60_000)));
        signal(pids[lost], libc::SIGKILL);
        let killed = now_in_millis();
        let ended = job.wait().says("shrunk", ranks - 1).says(&format!("rank {lost} ended with signal: 9"), 1);
        assert_eq!(ended.status.code(), Some(128 + 9));
        let noticed = ended.output.lines().filter_map(|line| line.strip_prefix("noticed at ")?.parse::<u128>().ok());
        delays.push(noticed.max().unwrap().saturating_sub(killed));
    }
    // The machine may pause during one or two of them.
    delays.sort_unstable();
    assert!(delays[3] < 1000 && delays[5] < 30_000, "noticed after {delays:?} ms");
}

/// A job whose timeout is that of [`stall`].
pub fn impatient(job: Job) -> Job {
    job.env("ALLHANDS_TIMEOUT", &STALL_SECONDS.to_string())
}

/// The waiting ranks stop for longer than the timeout, and the last to have spoken is the first to go on.
fn a_pause_blames_no_waiting_rank() {
    let job = impatient(Job::local(3)).start("stall", "absent");
    let pids = job.pids(3);
    let pause = Duration::from_secs(STALL_SECONDS);
    let steps = [(1, libc::SIGSTOP, pause / 6), (0, libc::SIGSTOP, pause), (0, libc::SIGCONT, pause / 40)];
    for (rank, what, then) in steps {
        signal(pids[rank], what);
        std::thread::sleep(then);
    }
    signal(pids[1], libc::SIGCONT);
    job.wait().succeeded().says("reported: ", 2);
}

/// The panic comes between calls, inside a window, or inside a reduction while peers read the rank's memory.
fn threads_panic_at_random_moments() {
    for seed in 0..24 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (ranks, fuse) = (rng.usize(2..=4), rng.usize(1..25));
        let (lost, survivors) = (rng.usize(..ranks), AtomicUsize::new(0));
        let outcome = Builder::new().transport((seed % 2 == 0).then_some(Transport::Threads)).spawn(ranks, |comm| {
            let calls = Cell::new(0);
            let burn = || {
                if comm.rank() == lost && calls.replace(calls.get() + 1) == fuse {
                    resume_unwind(Box::new("as planned"));
                }
            };
            survive(&comm, &churn(&comm, seed, &burn), lost, Departure::Panicked);
            survivors.fetch_add(1, Ordering::Relaxed);
        });
        let Err(Error::Panicked { rank, message, .. }) = &outcome else { panic!("seed {seed}: {outcome:?}") };
        assert_eq!((*rank, &**message), (lost, "as planned"), "seed {seed}");
        assert_eq!(survivors.into_inner(), ranks - 1, "seed {seed}");
    }
}

/// Rank 0 ends while its helper, in the closure, is in the middle of reading rank 1's buffer.
fn a_buffer_is_not_handed_back_under_the_helper_of_an_ended_thread() {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    static IS_THROUGH: AtomicBool = AtomicBool::new(false);
    let slow = |left: u8, _: u8| {
        if !HAS_BEGUN.swap(true, Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(300));
            IS_THROUGH.store(true, Ordering::SeqCst);
        }
        left
    };
    let outcomes = Builder::new().transport(Transport::Threads).spawn(2, |comm| {
        let data = vec![1u8; 1000];
        if comm.rank() == 1 {
            let _lost_or_just_in_time = comm.reduce(&data, &mut [], slow, 0);
            return IS_THROUGH.load(Ordering::SeqCst);
        }
        let request = comm.start_reduce(data.clone(), data, slow, 0);
        eventually("the helper is reading", Duration::from_secs(60), || HAS_BEGUN.load(Ordering::SeqCst));
        std::mem::forget((request, comm));
        true
    });
    assert_eq!(outcomes.unwrap(), [true; 2]);
}

fn a_thread_that_leaves_is_named() {
    for forget in [false, true] {
        let outcome = allhands::spawn(3, |comm| match (comm.rank(), forget) {
            (1, false) => {}
            (1, true) => std::mem::forget(comm),
            (rank, _) => {
                let error = if rank == 0 { comm.recv(&mut [0u8], 1, 0) } else { comm.barrier() }.unwrap_err();
                survive(&comm, &error, 1, if forget { Departure::Died } else { Departure::Left });
            }
        });
        outcome.unwrap();
    }
}

/// The sender stays for half a second, so an attempt in which the machine held the receiver up for that long is void.
fn a_forgotten_send_is_still_delivered() {
    let attempt = || {
        let start = Instant::now();
        let received = allhands::spawn(2, |comm| {
            if comm.rank() == 0 {
                drop(comm.start_recv(vec![0u8; 9], 1, 7));
                std::mem::forget(comm.start_send(vec![5u8; 1 << 20], 1, 0));
                return None;
            }
            std::thread::sleep(Duration::from_millis(50));
            let received = comm.recv_vec::<u8>(0, 0);
            (received.is_ok() || start.elapsed() < Duration::from_millis(500)).then_some(received)
        });
        received.unwrap().swap_remove(1)
    };
    assert!((0..10).find_map(|_| attempt()).unwrap().unwrap() == vec![5; 1 << 20]);
}

/// Rank 1 bails out with a request pending, while rank 0 waits for it in a call of the other kind.
fn a_pending_request_does_not_hold_up_a_leaver() {
    fn bail<B: Send>(_pending: allhands::Request<B>) -> allhands::Result<()> {
        Err(Error::Config("the rank's own trouble".into()))
    }
    for is_message in [true, false] {
        let outcomes =
            Builder::new().timeout(Duration::from_secs(20)).spawn(2, |comm| match (comm.rank(), is_message) {
                (0, true) => comm.barrier(),
                (0, false) => comm.recv(&mut [0u8], 1, 0),
                (_, true) => bail(comm.start_send(vec![0u8], 0, 0)),
                (_, false) => bail(comm.start_barrier()),
            });
        assert!(matches!(outcomes.unwrap()[0], Err(Error::RankLost { rank: 1, how: Departure::Left, .. })));
    }
}

fn a_dropped_receive_does_not_need_its_peer() {
    let outcomes = allhands::spawn(3, |comm| {
        drop((comm.rank() == 0).then(|| comm.start_recv(vec![0u8], 2, 0)));
        let other = 1usize.checked_sub(comm.rank());
        std::thread::sleep(Duration::from_millis(if other.is_some() { 200 } else { 0 }));
        comm.send_recv(&[0u8], other, &mut [0], other)
    });
    assert_eq!(outcomes.unwrap(), [Ok(()), Ok(()), Ok(())]);
}

/// A rank behind a shell is no child of the launcher, and has to notice by itself.
fn nothing_outlives_the_launcher(wrapper: &[&str]) {
    let mut job = Job::local(3).wrapped(wrapper).start("victim", "1,0");
    let pids = job.pids(3);
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", pids[1])).unwrap();
    let shared: Vec<&str> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(!shared.is_empty() && shared.iter().all(|line| line.ends_with("/memfd:allhands (deleted)")), "{shared:?}");
    job.child.kill().unwrap();
    eventually("the ranks have ended", Duration::from_secs(30), || !pids.iter().copied().any(is_running));
}

/// The stop may fall between two writes, and then the call returns as usual.
fn a_buffer_that_a_stopped_peer_is_writing_is_not_handed_back() {
    let aborts = |_| {
        let job = Job::local(2).env("ALLHANDS_TIMEOUT", "2").start("writer", "");
        let pids = job.pids(2);
        std::thread::sleep(Duration::from_millis(50));
        signal(pids[1], libc::SIGSTOP);
        job.wait().failed().output.contains("aborting: local rank 1 is stuck writing a shared buffer")
    };
    assert!((0..20).any(aborts));
}

fn signals_reach_the_ranks() {
    let job = Job::local(2).start("victim", "1,0");
    let pids = job.pids(2);
    signal(job.child.id() as i32, libc::SIGTERM);
    assert_eq!(job.wait().status.code(), Some(128 + libc::SIGTERM));
    assert!(!pids.into_iter().any(is_running));
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("faults::threads_panic_at_random_moments", threads_panic_at_random_moments),
        trial("faults::killed_at_random_moments::in_domains", || killed_at_random_moments("shm", 2)),
        trial(
            "faults::the_helper_of_an_ended_thread_is_waited_for",
            a_buffer_is_not_handed_back_under_the_helper_of_an_ended_thread,
        ),
        trial("faults::a_thread_that_leaves_is_named", a_thread_that_leaves_is_named),
        trial("faults::a_forgotten_send_is_still_delivered", a_forgotten_send_is_still_delivered),
        trial("faults::nothing_outlives_the_launcher", || nothing_outlives_the_launcher(&[])),
        trial("faults::nothing_outlives_the_launcher_behind_a_shell", || {
            nothing_outlives_the_launcher(&["sh", "-c", r#""$@"; true"#, "sh"]);
        }),
        trial("faults::a_pending_request_does_not_hold_up_a_leaver", a_pending_request_does_not_hold_up_a_leaver),
        trial("faults::a_dropped_receive_does_not_need_its_peer", a_dropped_receive_does_not_need_its_peer),
        trial("faults::signals_work_again_after_a_launch", || {
            let ended = Job::under(&[&this_program(), "terminated-after-launching"]).run("", "");
            assert_eq!(std::os::unix::process::ExitStatusExt::signal(&ended.status), Some(libc::SIGTERM));
        }),
        trial("faults::a_rank_that_is_late_for_init_is_named", || {
            let job =
                Job::local(3).wrapped(&["sh", "-c", r#"[ $ALLHANDS_RANK = 1 ] && exec sleep 60; exec "$@""#, "sh"]);
            impatient(job).run("describe", "").failed().says("local rank 1 did not arrive", 2);
        }),
        trial("faults::stall::a_pause_blames_no_waiting_rank", a_pause_blames_no_waiting_rank),
        trial("faults::a_stopped_writer_is_waited_for", a_buffer_that_a_stopped_peer_is_writing_is_not_handed_back),
        trial("faults::signals_reach_the_ranks", signals_reach_the_ranks),
        trial("faults::ranks_that_do_not_notice_are_stopped", || {
            let ended = Job::local(3).run("leaver", "exits-while-others-compute").says("still running were stopped", 1);
            assert_eq!(ended.status.code(), Some(3));
        }),
        trial("faults::a_rank_that_never_joins_is_named", || {
            for lost in [0, 2] {
                let script = format!(r#"[ $ALLHANDS_RANK = {lost} ] || exec "$@""#);
                let job = Job::local(3).wrapped(&["sh", "-c", &script, "sh"]);
                job.run("describe", "").failed().says(&format!("rank {lost} ended before the job had started"), 2);
            }
        }),
    ];
    for transport in ["shm", "cma", "auto"] {
        trials.push(trial(format!("faults::killed_at_random_moments::{transport}"), || {
            killed_at_random_moments(transport, 1)
        }));
    }
    for (how, words, code) in
        [("returns", "left without", 0), ("panics", "panicked", 101), ("exits", "was killed or exited", 3)]
    {
        trials.push(trial(format!("faults::a_process_that_{how}_is_named"), move || {
            let ended = Job::local(3).run("leaver", how).says("all_reduce #2 at", 2).says(": rank 2 (host ", 2);
            assert_eq!(ended.says(&format!("(host {}) {words}", hostname()), 2).status.code(), Some(code));
        }));
    }
    for how in ["absent", "unmatched"] {
        trials.push(trial(format!("faults::stall::{how}::threads"), move || {
            Builder::new().timeout(Duration::from_secs(STALL_SECONDS)).spawn(3, |comm| stall(comm, how)).unwrap();
        }));
        trials.push(trial(format!("faults::stall::{how}::processes"), move || {
            impatient(Job::local(3)).passes("stall", how);
        }));
    }
    trials
}
