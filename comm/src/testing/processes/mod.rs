//! Ranks that are processes.
//!
//! A closure cannot be sent to another process, and the test's own cannot fork, since other tests' threads hold locks.
//! So the test starts its program once more, with only itself selected. That copy, the *fork server*, runs the test
//! from call to call, and forks the ranks of each. Calls on thread ranks run in both. Its cases may come in another
//! order than the test's, as from a `HashMap`, but each is run once, and all ranks of a call have the same one.

mod copy;
mod ranks;
mod server;

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering};

use allhands_transports::processes::{Subprocess, has_further_threads};

use copy::{Copy, Order, TEST_NAME, encode, listen, off_the_clock, tell};
use server::{Absence, Server};

use super::inquest::{Ending, Inquest, POLL};
use super::{Failure, Outcome, on_threads};
use crate::base::digest;
use crate::{Builder, Communicator};

type Verdict = Result<(), Failure>;

/// How many polls a thread that has been joined gets to disappear.
const ENDING_POLLS: u32 = 200;

static IS_RANK: AtomicBool = AtomicBool::new(false);

/// An earlier call of the test.
struct Past {
    /// What tells it from calls at other places or of other sizes, if its ranks were processes.
    identity: Option<u64>,
    verdict: Verdict,
}

thread_local! {
    static PAST: RefCell<Vec<Past>> = const { RefCell::new(Vec::new()) };
    static SERVER: RefCell<Option<Server>> = const { RefCell::new(None) };
    /// In the server: the test has had threads of its own at a call.
    static HAD_THREADS: Cell<bool> = const { Cell::new(false) };
}

/// Makes the test's next call, or does what this copy of the test is told to do there.
#[track_caller]
pub(super) fn call(
    are_processes: bool,
    inquest: Inquest,
    builder: Builder,
    body: impl Fn(&Communicator) -> Outcome + Send + Sync + 'static,
) -> Verdict {
    let identity = digest(format!("{} {}", Location::caller(), inquest.size()).as_bytes());
    let verdict = match next_order() {
        None if are_processes => ask_server(identity, inquest),
        None => on_threads(inquest, builder, body),
        Some(Order::Replay(verdict)) if are_processes => verdict,
        // Later ranks may check against what these leave in memory, and would pass if that were missing.
        Some(Order::Replay(_)) => off_the_clock(|| on_threads(inquest, builder, body)),
        // It would run another closure, which might pass in place of one that fails.
        Some(Order::Serve { call } | Order::Join { call, .. }) if call != identity || !are_processes => exit_with(
            "failed",
            "ran the test again and came to another call; the test must make the same calls each time",
        ),
        Some(Order::Serve { .. }) => {
            let verdict = serve(identity, inquest, &builder, &body);
            tell("result", &encode(&verdict));
            // What follows the test's last call must not run twice.
            listen();
            verdict
        }
        Some(Order::Join { job, rank, .. }) => {
            ranks::join((job, rank, inquest.size()), &builder, &body);
            std::process::exit(0)
        }
    };
    PAST.with_borrow_mut(|past| {
        past.push(Past { identity: are_processes.then_some(identity), verdict: verdict.clone() })
    });
    verdict
}

fn exit_with(kind: &str, message: &str) -> ! {
    tell(kind, message);
    std::process::exit(0)
}

/// The order for this call, if the caller is the test's thread in a copy.
fn next_order() -> Option<Order> {
    let test = std::env::var(TEST_NAME).ok().filter(|_| !IS_RANK.load(Ordering::Relaxed))?;
    (std::thread::current().name() == Some(&test)).then_some(())?;
    tell("reached", "");
    Order::parse(&listen()).or_else(|| exit_with("failed", "lost its orders; the test must not read standard input"))
}

fn ask_server(identity: u64, inquest: Inquest) -> Verdict {
    if IS_RANK.load(Ordering::Relaxed) {
        return inquest.verdict_on_all(Ending::no_start("a process rank cannot start process ranks"));
    }
    let mut server = match SERVER.take().map_or_else(Server::start, Ok) {
        Ok(server) => server,
        Err(error) => return inquest.verdict_on_all(Ending::no_start(error)),
    };
    let answer = PAST.with_borrow(|past| server.ask(past, identity, inquest));
    SERVER.set(answer.is_ok().then_some(server));
    answer.unwrap_or_else(|verdict| verdict)
}

/// Forks the ranks. A fork would lack any threads that the test has started, such as a pool's, so then each rank runs
/// the test again. That is refused in a loop, where each might come to another case.
#[track_caller]
fn serve(call: u64, inquest: Inquest, builder: &Builder, body: &(impl Fn(&Communicator) -> Outcome + Sync)) -> Verdict {
    let size = inquest.size();
    let lasts = |_| has_further_threads().then(|| std::thread::sleep(POLL)).is_some();
    HAD_THREADS.set(HAD_THREADS.get() || (0..ENDING_POLLS).all(lasts));
    if !HAD_THREADS.get() {
        // SAFETY: the only other thread is the harness's, which waits for this test.
        let fork = |job, rank| unsafe { Subprocess::fork(|| ranks::join((job, rank, size), builder, body)) };
        return ranks::run(inquest, |job, rank| fork(job, rank).map(Copy::from));
    }
    if PAST.with_borrow(|past| past.iter().any(|earlier| earlier.identity == Some(call))) {
        let problem =
            "is repeated in a test that has threads running, so its ranks cannot be sure to get the same case";
        let cure = "start those threads inside the closure, or give each case a test of its own";
        exit_with("refused", &format!("the call of process ranks at {} {problem}; {cure}", Location::caller()));
    }
    ranks::run(inquest, |job, rank| {
        let mut copy = Copy::start()?;
        PAST.with_borrow(|past| {
            past.iter().for_each(|earlier| copy.send(&Order::Replay(earlier.verdict.clone()).line()))
        });
        copy.send(&Order::Join { call, job, rank }.line());
        Ok(copy)
    })
}

/// If the cases of a loop have had different results, only the server knows which is whose. It then runs on to its next
/// call or its end, so that the test's assertions are also made on the right results.
///
/// # Panics
/// If the test fails there.
#[track_caller]
pub(super) fn confirm(mut inquest: Inquest) {
    let differ = |a: &Past, b: &Past| a.identity.is_some() && a.identity == b.identity && a.verdict != b.verdict;
    let is_in_doubt =
        PAST.with_borrow(|past| past.iter().any(|a| a.verdict.is_err() && past.iter().any(|b| differ(a, b))));
    let Some(mut server) = SERVER.with_borrow_mut(|server| server.take_if(|_| is_in_doubt)) else { return };
    match PAST.with_borrow(|past| server.advance(past, &mut inquest)) {
        Ok(()) => SERVER.set(Some(server)),
        Err(Absence::Ended(status)) if status.success() => {}
        Err(_) => {
            panic!("the test did not pass in the process that ran its ranks; it printed:\n    {}", server.printed())
        }
    }
}
