//! Talking to a copy of the test's program.
//!
//! Its standard input brings one [`Order`] for each call that it comes to. Its output has [`MARK`] before each piece
//! of news.

use std::io::{self, Read, Write};
use std::process::{Command, ExitStatus};

use allhands_transports::processes::Subprocess;

use super::Verdict;
use crate::testing::Failure;

/// Set in a copy, to the name of the test's thread.
pub(super) const TEST_NAME: &str = "ALLHANDS_TEST_SEAT";
const MARK: &str = "\x1dallhands ";
const CLOCK: &str = "clock";
/// Stands for a line break, so that a message is one line.
const BREAK: &str = "\x1e";
const FIELD: char = '\x1f';
/// More than a pipe holds. A rank that never stops printing must not hold up the deadline.
const MOST_READ: u64 = 2 << 20;

/// What a copy does at a call. `call` is the call's identity in the process that gives the order.
pub(super) enum Order {
    /// Skip it and give this result, or run it again if its ranks are threads.
    Replay(Verdict),
    /// Run its ranks, and report the result.
    Serve { call: u64 },
    /// Be one of its ranks.
    Join { call: u64, job: u64, rank: usize },
}

impl Order {
    pub fn line(&self) -> String {
        match self {
            Self::Replay(verdict) => format!("replay {}", encode(verdict)),
            Self::Serve { call } => format!("serve {call}"),
            Self::Join { call, job, rank } => format!("join {call} {job} {rank}"),
        }
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (kind, rest) = line.split_once(' ')?;
        Some(match (kind, &rest.split(' ').collect::<Vec<_>>()[..]) {
            ("replay", _) => Self::Replay(decode(rest)),
            ("serve", [call]) => Self::Serve { call: call.parse().ok()? },
            ("join", [call, job, rank]) => {
                Self::Join { call: call.parse().ok()?, job: job.parse().ok()?, rank: rank.parse().ok()? }
            }
            _ => return None,
        })
    }
}

pub(super) fn encode(verdict: &Verdict) -> String {
    let fields = |Failure { rank, message, report }: &Failure| format!("{rank}{FIELD}{message}{FIELD}{report}");
    verdict.as_ref().err().map(fields).unwrap_or_default()
}

pub(super) fn decode(text: &str) -> Verdict {
    match text.splitn(3, FIELD).collect::<Vec<_>>()[..] {
        [rank, message, report] => {
            Err(Failure { rank: rank.parse().unwrap_or(0), message: message.into(), report: report.into() })
        }
        _ => Ok(()),
    }
}

/// In a copy: gives news to the process that started it.
pub(super) fn tell(kind: &str, message: &str) {
    let _test_has_ended = writeln!(io::stdout(), "{MARK}{kind} {}", message.replace('\n', BREAK));
}

/// In a copy: runs a call that keeps its own deadline, and so must not use up that of the call which is waited for.
pub(super) fn off_the_clock(call: impl FnOnce() -> Verdict) -> Verdict {
    tell(CLOCK, "stop");
    let verdict = call();
    tell(CLOCK, "go");
    verdict
}

/// In a copy: waits for a line from the process that started it.
pub(super) fn listen() -> String {
    io::stdin().lines().next().and_then(Result::ok).unwrap_or_else(|| std::process::exit(1)).replace(BREAK, "\n")
}

/// What a copy has written.
pub(super) enum Line {
    Printed(String),
    News { kind: String, message: String },
}

pub(super) struct Copy {
    process: Subprocess,
    unsent: Vec<u8>,
    /// The start of a line.
    unread: Vec<u8>,
    /// It was in [`off_the_clock`] at the last poll.
    pub is_off_the_clock: bool,
}

impl From<Subprocess> for Copy {
    fn from(process: Subprocess) -> Self {
        Self { process, unsent: Vec::new(), unread: Vec::new(), is_off_the_clock: false }
    }
}

impl Copy {
    /// Starts the test's program again, with only this test selected.
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // The harness names a test's thread after the test. A doctest, or a test without a harness, is a whole program.
        let thread = std::thread::current();
        let test =
            thread.name().ok_or_else(|| io::Error::other("process ranks must be started on the test's own thread"))?;
        match test {
            "main" => command.args(std::env::args_os().skip(1)),
            _ => command.args([test, "--exact", "--nocapture", "--include-ignored", "--test-threads=1"]),
        };
        command.env(TEST_NAME, test);
        Subprocess::spawn(command).map(Self::from)
    }

    /// Queues a line for its [`listen`].
    pub fn send(&mut self, line: &str) {
        self.unsent.extend(line.replace('\n', BREAK).bytes().chain(*b"\n"));
    }

    /// Its new lines, and how it ended if they are its last.
    pub fn poll(&mut self) -> (Vec<Line>, Option<ExitStatus>) {
        let sent = self.process.input.as_mut().and_then(|input| input.write(&self.unsent).ok());
        self.unsent.drain(..sent.unwrap_or(0));
        let status = self.process.status();
        let _until_empty = self.process.output.by_ref().take(MOST_READ).read_to_end(&mut self.unread);
        let whole = match status {
            Some(_) => self.unread.len(),
            None => self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1),
        };
        let parse = |line: &str| {
            let (text, news) = line.split_once(MARK).unwrap_or((line, ""));
            let news = news.split_once(' ');
            let news =
                news.map(|(kind, message)| Line::News { kind: kind.into(), message: message.replace(BREAK, "\n") });
            (!text.is_empty()).then(|| Line::Printed(text.into())).into_iter().chain(news)
        };
        let mut lines = Vec::new();
        for line in String::from_utf8_lossy(self.unread.drain(..whole).as_slice()).lines().flat_map(parse) {
            match line {
                Line::News { kind, message } if kind == CLOCK => self.is_off_the_clock = message == "stop",
                line => lines.push(line),
            }
        }
        self.is_off_the_clock &= status.is_none();
        (lines, status)
    }
}

/// Describes a copy that ended too early, having `printed` these lines.
pub(super) fn never_arrived(status: ExitStatus, printed: &[String]) -> String {
    format!("ended with {status} before the test came to this call again; it printed:\n    {}", printed.join("\n    "))
}
