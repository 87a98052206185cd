//! Running a closure on several ranks inside an ordinary `#[test]`.
//!
//! ```
//! use allhands::Op;
//! use allhands::testing::Ranks;
//!
//! Ranks::threads(3).run(|comm| {
//!     assert_eq!(comm.all_reduce_one(comm.rank(), Op::Sum)?, 3);
//!     Ok(())
//! });
//! ```

mod inquest;
#[cfg(target_os = "linux")]
mod processes;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use inquest::{Ending, Inquest, POLL};

use crate::group::deadlock::threads::Role;
use crate::start::panic_message;
use crate::{Builder, Communicator};

/// What a rank's closure returns. `?` converts any error to it.
type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The ranks of a test.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ranks {
    size: usize,
    #[cfg(target_os = "linux")]
    are_processes: bool,
    deadline: Duration,
    builder: Builder,
}

/// Why a test's ranks failed. It prints the first cause, and then in short how the other ranks ended.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The first rank to fail, other than for the loss of another.
    pub rank: usize,
    /// What it did, such as `panicked: …`, `returned an error: …` or `ended with signal: 6 (SIGABRT)`.
    pub message: String,
    report: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report)
    }
}

/// The report itself, since that is what `unwrap` prints.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report)
    }
}

impl std::error::Error for Failure {}

impl Ranks {
    /// Ranks that are threads of the test's process.
    pub fn threads(size: usize) -> Self {
        Self {
            size,
            #[cfg(target_os = "linux")]
            are_processes: false,
            deadline: Duration::from_secs(60),
            builder: Builder::new(),
        }
    }

    /// Ranks that are processes, for code that has global state or may crash.
    ///
    /// The test's program runs once more, with only this test, and forks the ranks at each call. So the test must come
    /// to the same calls each time, on the thread that the test harness gave it. Earlier calls on thread ranks run
    /// again there.
    #[cfg(target_os = "linux")]
    pub fn processes(size: usize) -> Self {
        Self { are_processes: true, ..Self::threads(size) }
    }

    /// How long the ranks may take. The default is 60 s.
    ///
    /// Unless the [settings](Self::settings) have a timeout, a call fails after half of this, and names who is missing.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// The settings that the ranks start with.
    pub fn settings(self, builder: Builder) -> Self {
        Self { builder, ..self }
    }

    /// Runs `rank` on all ranks.
    ///
    /// # Panics
    /// With the report of the [`Failure`], if there is one.
    #[track_caller]
    pub fn run(&self, rank: impl Fn(&Communicator) -> Outcome + Send + Sync + 'static) {
        if let Err(failure) = self.attempt(rank) {
            panic!("{failure}");
        }
        self.confirm();
    }

    /// Runs `rank` on all ranks, and fails if one of them panics, returns an error, crashes or misses the deadline.
    ///
    /// Ranks that are still running 2 s after a failure are killed. Threads cannot be, and are left behind, which is why
    /// the closure cannot borrow.
    ///
    /// # Panics
    /// If process ranks cannot vouch for the results of a loop: the test has threads running, or it fails in its
    /// second run.
    #[track_caller]
    pub fn try_run(&self, rank: impl Fn(&Communicator) -> Outcome + Send + Sync + 'static) -> Result<(), Failure> {
        let verdict = self.attempt(rank);
        self.confirm();
        verdict
    }

    #[track_caller]
    fn attempt(&self, rank: impl Fn(&Communicator) -> Outcome + Send + Sync + 'static) -> Result<(), Failure> {
        let builder = self.builder.clone().or_timeout(self.deadline / 2);
        let inquest = Inquest::new(self.size, self.deadline);
        #[cfg(target_os = "linux")]
        return processes::call(self.are_processes && self.size > 0, inquest, builder, rank);
        #[cfg(not(target_os = "linux"))]
        on_threads(inquest, builder, rank)
    }

    #[track_caller]
    fn confirm(&self) {
        #[cfg(target_os = "linux")]
        processes::confirm(Inquest::new(self.size, self.deadline));
    }
}

/// An error and its chain of causes, leaving out those that it quotes itself.
fn describe(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.ends_with(&cause) { text } else { format!("{text}: {cause}") })
}

/// Runs the closure. The caller reports the ending before it drops `comm`, and so before the others can fail of that.
fn play(comm: &Communicator, rank: impl Fn(&Communicator) -> Outcome) -> Ending {
    let message = match catch_unwind(AssertUnwindSafe(|| rank(comm).map_err(|error| describe(&*error)))) {
        Ok(Ok(())) => return Ending::Passed,
        Ok(Err(error)) => format!("returned an error: {error}"),
        Err(panic) => format!("panicked: {}", panic_message(&*panic)),
    };
    if comm.group().job.has_lost_a_peer.load(Ordering::Relaxed) {
        Ending::Echo(message)
    } else {
        Ending::Failed(message)
    }
}

fn on_threads(
    mut inquest: Inquest,
    builder: Builder,
    rank: impl Fn(&Communicator) -> Outcome + Send + Sync + 'static,
) -> Result<(), Failure> {
    let (size, (sender, endings)) = (inquest.size(), mpsc::channel());
    let host = std::thread::spawn(move || {
        let report = |number, ending| _ = sender.send((number, ending));
        if let Err(error) = builder.spawn(size, |comm| report(comm.rank(), play(&comm, &rank))) {
            (0..size.max(1)).for_each(|number| report(number, Ending::no_start(&error)));
        }
    });
    let _enrolment = Role::Bystander.assume();
    while inquest.has_time_left() {
        match endings.recv_timeout(POLL) {
            Ok((number, ending)) => inquest.hear(number, ending),
            Err(RecvTimeoutError::Timeout) => {}
            // All ranks have left, and so have written their timelines. Process ranks can be forked once no thread is left.
            Err(RecvTimeoutError::Disconnected) => {
                _ = host.join();
                break;
            }
        }
    }
    inquest.verdict()
}
