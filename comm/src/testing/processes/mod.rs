//! Ranks that are processes.
//!
//! A closure cannot be sent to another process, and the test's own process cannot fork, since other tests' threads hold
//! locks in it. So at its first call the test starts its program again, with only itself selected. That *rerun* goes
//! through the whole test and forks the ranks of each call. The original run then gets the same results from its calls.
//!
//! The two runs can differ, as in their temporary folders, random seeds or the order of a `HashMap`. Only the rerun's
//! assertions are sure to be about what the ranks did, so the test fails unless the rerun has passed to its end.

mod child;
mod fork;

use std::cell::RefCell;
use std::io::{self, Write};
use std::panic::Location;
use std::process::Command;

use allhands_transports::processes::Subprocess;

use child::{Event, poll, tell_parent};

use super::failure::Deadline;
use super::{DEFAULT_DEADLINE, Failure, Outcome, Ranks};
use crate::Communicator;

type Closure<'a> = dyn Fn(&Communicator) -> Outcome + Sync + 'a;
/// The results of a test's calls in order, each after the call's place in the source and number of ranks.
type Results = Vec<(String, Result<(), Failure>)>;

/// Set in a rerun, to the name of the test's thread.
const RERUN_VARIABLE: &str = "ALLHANDS_TEST_RERUN";
/// Set in a rerun whose calls are to panic with [`RERUN_FAILED`], to see whether that fails the test.
const PROBE_VARIABLE: &str = "ALLHANDS_TEST_PROBE";
const RERUN_FAILED: &str = "the test failed in the process that forks its ranks, whose output is above";
/// Starts each line that a rank has printed.
const RANK_PREFIX: &str = "[rank ";

/// The kinds of a rerun's messages.
const CALL_BEGINS: &str = "begins";
const CALL_ENDS: &str = "ends";
const RESULT: &str = "result";

thread_local! {
    /// In the original run: the rerun's results that no call has taken yet. The harness gives each test its own thread.
    static RESULTS: RefCell<Option<Results>> = const { RefCell::new(None) };
}

/// Forks the ranks if this is the rerun, and otherwise returns the result that this call had there.
#[track_caller]
pub(super) fn run(ranks: &Ranks, closure: &Closure<'_>) -> Result<(), Failure> {
    let call = format!("{} with {} ranks", Location::caller(), ranks.size);
    if std::env::var_os(RERUN_VARIABLE).is_none() {
        return result_from_rerun(ranks, &call);
    }
    assert!(is_rerun_thread(), "process ranks must be started on the test's own thread, and not by a rank");
    assert!(std::env::var_os(PROBE_VARIABLE).is_none(), "{RERUN_FAILED}");
    let result = with_own_deadline(|| fork::run_ranks(ranks, closure));
    match &result {
        Ok(()) => tell_parent(&[RESULT, &call]),
        Err(Failure { rank, message, report }) => tell_parent(&[RESULT, &call, &rank.to_string(), message, report]),
    }
    result
}

/// Whether the caller is the test's own thread in a rerun.
fn is_rerun_thread() -> bool {
    std::env::var(RERUN_VARIABLE).is_ok_and(|test| std::thread::current().name() == Some(&test))
}

/// Runs a call that keeps its own deadline. In a rerun, the original run suspends its limit meanwhile.
pub(super) fn with_own_deadline<R>(call: impl FnOnce() -> R) -> R {
    if !is_rerun_thread() {
        return call();
    }
    tell_parent(&[CALL_BEGINS]);
    let result = call();
    tell_parent(&[CALL_ENDS]);
    result
}

#[track_caller]
fn result_from_rerun(ranks: &Ranks, call: &str) -> Result<(), Failure> {
    let mut results = match RESULTS.take().map_or_else(|| rerun(ranks, false), Ok) {
        Ok(results) => results,
        // Under `should_panic` or `catch_unwind` a panic would make the test pass, and only an exit can fail it.
        Err(output) if rerun(ranks, true).is_ok() => {
            let _exits_anyway = writeln!(io::stderr(), "{output}\nthe call at {call}: {RERUN_FAILED}");
            std::process::exit(101)
        }
        Err(output) => {
            println!("{output}");
            panic!("{RERUN_FAILED}")
        }
    };
    let result = results.extract_if(.., |(made, _)| made == call).next();
    RESULTS.set(Some(results));
    let Some((_, result)) = result else {
        panic!("the test ran again and did not make the call at {call}; it must make the same calls each time")
    };
    result
}

/// Runs the test in a process of its own. If it fails there, the error is its output.
fn rerun(ranks: &Ranks, is_probe: bool) -> Result<Results, String> {
    let mut children = [start_rerun(is_probe).map_err(|error| format!("cannot run the test again: {error}"))?.into()];
    // The test's own code gets this long between calls. It might wait for ever for a lock that the original run holds.
    let limit = ranks.deadline.max(DEFAULT_DEADLINE);
    let (mut results, mut output, mut deadline) = (Vec::new(), String::new(), Some(Deadline::after(limit)));
    while !deadline.as_mut().is_some_and(Deadline::has_passed) {
        for (_, event) in poll(&mut children) {
            match event {
                // The harness captures this, and shows it if the test fails.
                Event::Printed(line) if line.starts_with(RANK_PREFIX) => println!("{line}"),
                Event::Printed(line) => output += &format!("| {line}\n"),
                Event::Told(kind, fields) if kind == RESULT => results.extend(parse_result(&fields)),
                Event::Told(kind, _) => deadline = (kind == CALL_ENDS).then(|| Deadline::after(limit)),
                Event::Exited(status) if status.success() => {
                    // This is shown only if the test now fails, which would otherwise be a puzzle.
                    println!(
                        "the test has passed in the process that forks its ranks, which has its own temporary files"
                    );
                    return Ok(results);
                }
                Event::Exited(status) => return Err(format!("{output}it ended with {status}")),
            }
        }
    }
    Err(format!("{output}it spent more than the deadline of {limit:?} outside its calls on ranks"))
}

fn parse_result(fields: &[String]) -> Option<(String, Result<(), Failure>)> {
    match fields {
        [call] => Some((call.clone(), Ok(()))),
        [call, rank, message, report] => {
            let failure = Failure { rank: rank.parse().ok()?, message: message.clone(), report: report.clone() };
            Some((call.clone(), Err(failure)))
        }
        _ => None,
    }
}

fn start_rerun(is_probe: bool) -> io::Result<Subprocess> {
    let (mut command, thread) = (Command::new(std::env::current_exe()?), std::thread::current());
    // The harness names a test's thread after the test. A doctest, or a test without a harness, is a whole program.
    let test =
        thread.name().ok_or_else(|| io::Error::other("process ranks must be started on the test's own thread"))?;
    match test {
        "main" => command.args(std::env::args_os().skip(1)),
        _ => command.args([test, "--exact", "--nocapture", "--include-ignored", "--test-threads=1"]),
    };
    command.env(RERUN_VARIABLE, test).envs(is_probe.then_some((PROBE_VARIABLE, "1")));
    Subprocess::spawn(command)
}
