//! Ranks that are copies of the test's own program.
//!
//! The test starts its program once for each rank, with only itself selected. A copy runs the test up to the same call,
//! joins the others, runs the closure and exits. Its standard input brings the results of the earlier calls, and then
//! ends it if the test's process dies. Its output goes to the test, with [`MARK`] before what is meant for that.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::panic::Location;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use allhands_transports::processes::random_word;

use super::inquest::{Ending, Inquest, POLL};
use super::{Failure, Outcome, play};
use crate::agreement::digest;
use crate::deadlock::threads::Role;
use crate::{Builder, Communicator};

/// The job's name, the rank, how many calls come before the one that it is a rank of, that call's [`identity`], and the
/// name of the test's thread.
const SEAT: &str = "ALLHANDS_TEST_SEAT";
const MARK: &str = "\x1dallhands ";
/// Stands for a line break, so that a message is one line.
const BREAK: &str = "\x1e";
const FIELD: char = '\x1f';
/// How long the output of a rank that has exited may stay open, as it does if the rank has left a child behind.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// This process has become a rank.
static IS_SEATED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The results of this test's calls so far.
    static RESULTS: RefCell<Vec<Result<(), Failure>>> = const { RefCell::new(Vec::new()) };
}

/// What a call is to do in this process.
pub(super) enum Turn {
    Test,
    Rank(Seat),
}

pub(super) struct Seat {
    job: u64,
    rank: usize,
    /// How many of the test's calls come before the one that it is a rank of.
    earlier: usize,
    /// The [`identity`] of that one.
    call: u64,
}

/// Tells a call of `size` ranks from the test's other calls.
#[track_caller]
pub(super) fn identity(size: usize) -> u64 {
    digest(format!("{} {size}", Location::caller()).as_bytes())
}

/// Makes the test's next call, unless this process is a rank of a later one.
pub(super) fn in_turn(call: impl FnOnce(Turn) -> Result<(), Failure>) -> Result<(), Failure> {
    let result = match Seat::offered() {
        Some(seat) if RESULTS.with_borrow(Vec::len) < seat.earlier => {
            decode(io::stdin().lines().next().and_then(Result::ok).unwrap_or_default())
        }
        Some(seat) => call(Turn::Rank(seat)),
        None => call(Turn::Test),
    };
    RESULTS.with_borrow_mut(|results| results.push(result.clone()));
    result
}

fn encode(result: &Result<(), Failure>) -> String {
    let fields = |Failure { rank, message, report }: &Failure| format!("{rank}{FIELD}{message}{FIELD}{report}");
    result.as_ref().err().map(fields).unwrap_or_default().replace('\n', BREAK) + "\n"
}

fn decode(line: String) -> Result<(), Failure> {
    match line.replace(BREAK, "\n").splitn(3, FIELD).collect::<Vec<_>>()[..] {
        [rank, message, report] => {
            Err(Failure { rank: rank.parse().unwrap_or(0), message: message.into(), report: report.into() })
        }
        _ => Ok(()),
    }
}

fn tell(kind: &str, message: &str) {
    let _test_has_ended = writeln!(io::stdout(), "{MARK}{kind} {}", message.replace('\n', BREAK));
}

impl Seat {
    /// The seat that this process has yet to take, if the caller is the test's thread.
    fn offered() -> Option<Self> {
        let text = std::env::var(SEAT).ok().filter(|_| !IS_SEATED.load(Ordering::Relaxed))?;
        let [job, rank, earlier, call, thread] = text.splitn(5, ' ').collect::<Vec<_>>()[..] else { return None };
        (std::thread::current().name() == Some(thread)).then_some(())?;
        let (job, call) = (job.parse().ok()?, call.parse().ok()?);
        Some(Self { job, rank: rank.parse().ok()?, earlier: earlier.parse().ok()?, call })
    }

    /// Is this rank of the call with the [`identity`] `call`, and exits.
    pub fn take(self, call: u64, size: usize, builder: &Builder, rank: impl Fn(&Communicator) -> Outcome) -> ! {
        IS_SEATED.store(true, Ordering::Relaxed);
        // It would run another closure, and might pass in place of one that fails.
        if call != self.call {
            tell("failed", "ran the test again and came to another call; the test must make the same calls each time");
            std::process::exit(0);
        }
        std::thread::spawn(|| {
            let _enrolment = Role::Bystander.assume();
            let _until_closed = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(1);
        });
        tell("begins", "");
        let comm = builder.init_among(self.job, self.rank, size);
        match comm
            .as_ref()
            .map_or_else(|error| Ending::Failed(format!("could not start: {error}")), |comm| play(comm, rank))
        {
            Ending::Passed => tell("passed", ""),
            Ending::Failed(message) => tell("failed", &message),
            Ending::Echo(message) => tell("echo", &message),
        }
        drop(comm);
        std::process::exit(0)
    }
}

/// A rank, as the test sees it. Dropping it kills it.
struct Copy {
    child: Child,
    has_begun: bool,
    /// Its closure has, but it may still crash on its way out.
    has_passed: bool,
    is_open: bool,
    exited_at: Option<Instant>,
    is_done: bool,
    /// What it printed before it began, which matters only if it never does. Afterwards, its last line.
    output: String,
}

impl Drop for Copy {
    fn drop(&mut self) {
        let _unless_it_has_ended = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Copy {
    /// Each line of its output is sent to `lines`, and then `None`.
    fn start(job: u64, rank: usize, call: u64, lines: Sender<(usize, Option<String>)>) -> io::Result<Self> {
        if IS_SEATED.load(Ordering::Relaxed) {
            return Err(io::Error::other("a process rank cannot start process ranks"));
        }
        let (mut command, (output, output_end)) = (Command::new(std::env::current_exe()?), io::pipe()?);
        // The harness names a test's thread after the test. A doctest, or a test without a harness, is a whole program.
        let thread = std::thread::current();
        let test =
            thread.name().ok_or_else(|| io::Error::other("process ranks must be started on the test's own thread"))?;
        match test {
            "main" => command.args(std::env::args_os().skip(1)),
            _ => command.args([test, "--exact", "--nocapture", "--include-ignored", "--test-threads=1"]),
        };
        let (count, earlier): (_, String) =
            RESULTS.with_borrow(|results| (results.len(), results.iter().map(encode).collect()));
        command.env(SEAT, format!("{job} {rank} {count} {call} {test}")).stdin(Stdio::piped());
        let mut child = command.stdout(output_end.try_clone()?).stderr(output_end).spawn()?;
        let mut input = child.stdin.take().expect("it is piped");
        let relay = move || {
            // The input stays open for as long as the output.
            let _rank_has_ended = input.write_all(earlier.as_bytes());
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while output.by_ref().read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
                let _test_has_ended =
                    lines.send((rank, Some(String::from_utf8_lossy(&line).trim_end_matches('\n').into())));
                line.clear();
            }
            let _test_has_ended = lines.send((rank, None));
        };
        let copy = Self {
            child,
            has_begun: false,
            has_passed: false,
            is_open: true,
            exited_at: None,
            is_done: false,
            output: String::new(),
        };
        std::thread::Builder::new().spawn(relay).map(|_| copy)
    }

    fn hear(&mut self, rank: usize, line: &str) -> Option<Ending> {
        let (text, news) = line.split_once(MARK).unwrap_or((line, ""));
        if !self.has_begun {
            self.output += &format!("\n    {text}");
        } else if !text.is_empty() {
            // The harness captures this, and shows it if the test fails.
            println!("[rank {rank}] {text}");
            text.clone_into(&mut self.output);
        }
        match news.split_once(' ')? {
            ("begins", _) => {
                (self.has_begun, self.output) = (true, String::new());
                None
            }
            ("passed", _) => {
                self.has_passed = true;
                None
            }
            ("echo", message) => Some(Ending::Echo(message.replace(BREAK, "\n"))),
            (_, message) => Some(Ending::Failed(message.replace(BREAK, "\n"))),
        }
    }

    /// How it ended, once it has and all its output has been read. That counts only if it has reported no failure.
    fn reap(&mut self) -> Option<Ending> {
        let status = self.child.try_wait().ok()?.filter(|_| !self.is_done)?;
        self.is_done = !self.is_open || self.exited_at.get_or_insert_with(Instant::now).elapsed() > LAST_OUTPUT;
        if self.has_passed && status.success() {
            return self.is_done.then_some(Ending::Passed);
        }
        let when = if self.has_passed { " after its closure had returned" } else { "" };
        let message = match (self.has_begun, &*self.output) {
            (false, output) => {
                format!("ended with {status} before the test came to this call again; it printed:{output}")
            }
            (true, "") => format!("ended with {status}{when}"),
            (true, line) => format!("ended with {status}{when}; its last line was: {line}"),
        };
        self.is_done.then_some(Ending::Failed(message))
    }
}

pub(super) fn run(mut inquest: Inquest, call: u64) -> Result<(), Failure> {
    let (size, (sender, lines)) = (inquest.size(), mpsc::channel());
    let start =
        |job| (0..size).map(|rank| Copy::start(job, rank, call, sender.clone())).collect::<io::Result<Vec<_>>>();
    let mut copies =
        random_word().map_err(|fault| io::Error::other(fault.to_string())).and_then(start).unwrap_or_else(|error| {
            (0..size).for_each(|rank| inquest.hear(rank, Ending::Failed(format!("could not start: {error}"))));
            Vec::new()
        });
    while copies.iter().any(|copy| !copy.is_done) && inquest.has_time_left() {
        match lines.recv_timeout(POLL) {
            Ok((rank, Some(line))) => {
                copies[rank].hear(rank, &line).into_iter().for_each(|ending| inquest.hear(rank, ending))
            }
            Ok((rank, None)) => copies[rank].is_open = false,
            Err(_) => {}
        }
        for (rank, copy) in copies.iter_mut().enumerate() {
            copy.reap().into_iter().for_each(|ending| inquest.hear(rank, ending));
        }
    }
    inquest.verdict()
}
