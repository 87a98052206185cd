//! The rank processes of one call, as the fork server starts and watches them.

use std::io;
use std::process::ExitStatus;
use std::sync::atomic::Ordering;

use allhands_transports::processes::random_word;

use super::copy::{Copy, Line, never_arrived, tell};
use super::{IS_RANK, Verdict};
use crate::testing::inquest::{Ending, Inquest, POLL};
use crate::testing::{Outcome, play};
use crate::{Builder, Communicator};

/// That of a program's main thread on Linux.
const STACK: usize = 8 << 20;

/// Is `rank` of `size` in `job`. It runs on a new thread, whose random state and so the order of whose `HashMap`s are
/// not those of the other forks.
pub(super) fn join(
    (job, rank, size): (u64, usize, usize),
    builder: &Builder,
    body: &(impl Fn(&Communicator) -> Outcome + Sync),
) {
    IS_RANK.store(true, Ordering::Relaxed);
    tell("begins", "");
    let run = || {
        let comm = builder.init_among(job, rank, size);
        match comm.as_ref().map_or_else(Ending::no_start, |comm| play(comm, body)) {
            Ending::Passed => tell("passed", ""),
            Ending::Failed(message) => tell("failed", &message),
            Ending::Echo(message) => tell("echo", &message),
        }
    };
    let thread = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK);
    std::thread::scope(|scope| drop(thread.spawn_scoped(scope, run).expect("a rank needs a thread")));
}

struct Rank {
    copy: Copy,
    has_begun: bool,
    /// Its closure has, but it may still crash on its way out.
    has_passed: bool,
    is_done: bool,
    /// What it printed before it began, which matters only if it never does. Afterwards, its last line.
    printed: Vec<String>,
}

impl Rank {
    fn hear(&mut self, rank: usize, line: Line) -> Option<Ending> {
        match line {
            Line::Printed(text) if self.has_begun => {
                println!("[rank {rank}] {text}");
                self.printed = vec![text];
            }
            Line::Printed(text) => self.printed.push(text),
            Line::News { kind, message } => match &*kind {
                "begins" => (self.has_begun, self.printed) = (true, Vec::new()),
                "passed" => self.has_passed = true,
                "echo" => return Some(Ending::Echo(message)),
                "failed" => return Some(Ending::Failed(message)),
                _ => {}
            },
        }
        None
    }

    /// It counts only if the rank has reported no failure.
    fn end(&mut self, status: ExitStatus) -> Ending {
        self.is_done = true;
        let when = if self.has_passed { " after its closure had returned" } else { "" };
        Ending::Failed(match (self.has_begun, self.printed.last()) {
            _ if self.has_passed && status.success() => return Ending::Passed,
            (false, _) => never_arrived(status, &self.printed),
            (true, None) => format!("ended with {status}{when}"),
            (true, Some(line)) => format!("ended with {status}{when}; its last line was: {line}"),
        })
    }
}

/// Has `start` make each rank of a new job, and waits for their ends.
pub(super) fn run(mut inquest: Inquest, start: impl Fn(u64, usize) -> io::Result<Copy>) -> Verdict {
    let watch = |copy| Rank { copy, has_begun: false, has_passed: false, is_done: false, printed: Vec::new() };
    let start_all = |job| (0..inquest.size()).map(|rank| start(job, rank).map(watch)).collect();
    let job = random_word().map_err(|fault| io::Error::other(fault.to_string()));
    let mut ranks: Vec<Rank> = match job.and_then(start_all) {
        Ok(ranks) => ranks,
        Err(error) => return inquest.verdict_on_all(Ending::no_start(error)),
    };
    while ranks.iter().any(|rank| !rank.is_done) && inquest.has_time_left() {
        let mut is_quiet = true;
        for (number, rank) in ranks.iter_mut().enumerate().filter(|(_, rank)| !rank.is_done) {
            let (lines, status) = rank.copy.poll();
            is_quiet &= lines.is_empty();
            lines
                .into_iter()
                .filter_map(|line| rank.hear(number, line))
                .for_each(|ending| inquest.hear(number, ending));
            status.into_iter().for_each(|status| inquest.hear(number, rank.end(status)));
        }
        if is_quiet {
            std::thread::sleep(POLL);
        }
        if ranks.iter().any(|rank| rank.copy.is_off_the_clock) {
            inquest.excuse_delay();
        }
    }
    inquest.verdict()
}
