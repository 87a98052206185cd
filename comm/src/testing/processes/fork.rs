//! Forking the ranks of one call, and waiting for them. This happens in the rerun of the test.

use std::fmt::Display;

use allhands_transports::processes::{Subprocess, has_further_threads, random_word};

use super::child::{Child, Event, poll, tell_parent};
use super::{Closure, RANK_PREFIX};
use crate::testing::failure::{Ending, FailureReport, POLL};
use crate::testing::{Failure, Ranks, run_closure};

/// The stack size of a program's main thread on Linux.
const STACK: usize = 8 << 20;
/// How many polls the threads of earlier calls get to disappear. Even a thread that has been joined lingers briefly.
const POLLS_FOR_THREADS: u32 = 200;

/// The kinds of a rank's message, one for each [`Ending`].
const PASSED: &str = "passed";
const FAILED: &str = "failed";
const LOST_PEER: &str = "lost peer";

/// The life of a forked rank. The closure runs on a new thread, so that the ranks' `HashMap`s get different seeds, as
/// they would in separate programs.
fn be_rank(ranks: &Ranks, job: u64, rank: usize, closure: &Closure<'_>) {
    let run = || {
        let comm = ranks.builder.init_among(job, rank, ranks.size);
        match comm.as_ref().map_or_else(Ending::could_not_start, |comm| run_closure(comm, closure)) {
            Ending::Passed => tell_parent(&[PASSED]),
            Ending::Failed(message) => tell_parent(&[FAILED, &message]),
            Ending::LostPeer(message) => tell_parent(&[LOST_PEER, &message]),
        }
    };
    let thread = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK);
    std::thread::scope(|scope| drop(thread.spawn_scoped(scope, run).expect("a rank needs a thread")));
}

/// Fails the test for a problem that is not the ranks' own. A test might take a panic or a [`Failure`] for the one that
/// it expects.
fn give_up(problem: impl Display) -> ! {
    eprintln!("cannot run process ranks: {problem}");
    std::process::exit(1)
}

pub(super) fn run_ranks(ranks: &Ranks, closure: &Closure<'_>) -> Result<(), Failure> {
    let has_threads = (0..POLLS_FOR_THREADS).all(|_| has_further_threads().then(|| std::thread::sleep(POLL)).is_some());
    let job = random_word().unwrap_or_else(|fault| give_up(fault));
    // SAFETY: the closure can reach what another thread is changing only through a lock or through atomics. A lock
    // that is held stays so in the fork, where the rank then waits until the deadline.
    let fork = |rank| unsafe { Subprocess::fork(|| be_rank(ranks, job, rank, closure)) };
    let mut children: Vec<Child> =
        (0..ranks.size).map(|rank| fork(rank).unwrap_or_else(|error| give_up(error)).into()).collect();

    let mut report = FailureReport::new(ranks.size, ranks.deadline);
    let (mut has_returned, mut last_lines) = (vec![false; ranks.size], vec![String::new(); ranks.size]);
    let is_running = |children: &[Child]| children.iter().any(|child| !child.has_exited);
    while is_running(&children) && !report.deadline.has_passed() {
        for (rank, event) in poll(&mut children) {
            match event {
                Event::Printed(line) => {
                    println!("{RANK_PREFIX}{rank}] {line}");
                    last_lines[rank] = format!("; its last line was: {line}");
                }
                // The rank may still crash on its way out.
                Event::Told(kind, _) if kind == PASSED => has_returned[rank] = true,
                Event::Told(kind, text) if kind == LOST_PEER => report.record(rank, Ending::LostPeer(text.concat())),
                Event::Told(_, text) => report.record(rank, Ending::Failed(text.concat())),
                Event::Exited(status) if has_returned[rank] && status.success() => report.record(rank, Ending::Passed),
                Event::Exited(status) => {
                    let when = if has_returned[rank] { " after its closure had returned" } else { "" };
                    report.record(rank, Ending::Failed(format!("ended with {status}{when}{}", last_lines[rank])));
                }
            }
        }
    }
    match report.finish() {
        Err(failure) if has_threads && is_running(&children) => give_up(format_args!(
            "{failure}\nThe test has other threads, such as a pool's. A forked rank lacks them and may be waiting for \
             them, so start them inside the closure."
        )),
        result => result,
    }
}
