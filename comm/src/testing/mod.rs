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

mod failure;
#[cfg(target_os = "linux")]
mod processes;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use failure::Failure;
use failure::{Ending, FailureReport, POLL};

use crate::group::deadlock::threads::Role;
use crate::start::panic_message;
use crate::{Builder, Communicator};

/// What a rank's closure returns. `?` converts any error to it.
type Outcome = Result<(), Box<dyn std::error::Error>>;

const DEFAULT_DEADLINE: Duration = Duration::from_secs(60);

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

impl Ranks {
    /// Ranks that are threads of the test's process.
    pub fn threads(size: usize) -> Self {
        Self {
            size,
            #[cfg(target_os = "linux")]
            are_processes: false,
            deadline: DEFAULT_DEADLINE,
            builder: Builder::new(),
        }
    }

    /// Ranks that are processes, for code that has global state or may crash.
    ///
    /// At the first such call, the whole test runs once more in a process of its own, which forks the ranks of each
    /// call. The test must pass there too. So it must make the same calls each time, on the thread that the test
    /// harness gave it, and must not remove the ranks' files once it has checked them.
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
        if let Err(failure) = self.try_run(rank) {
            panic!("{failure}");
        }
    }

    /// Runs `rank` on all ranks, and fails if one of them panics, returns an error, crashes or misses the deadline.
    ///
    /// Ranks that are still running 2 s after a failure are killed. Threads cannot be, and are left behind, which is why
    /// the closure cannot borrow.
    ///
    /// # Panics
    /// If the ranks are [processes](Self::processes), and the test fails or makes other calls in its second run.
    #[track_caller]
    pub fn try_run(&self, rank: impl Fn(&Communicator) -> Outcome + Send + Sync + 'static) -> Result<(), Failure> {
        let ranks = self.clone().settings(self.builder.clone().or_timeout(self.deadline / 2));
        #[cfg(target_os = "linux")]
        return match self.are_processes && self.size > 0 {
            true => processes::run(&ranks, &rank),
            false => processes::with_own_deadline(|| run_threads(ranks, rank)),
        };
        #[cfg(not(target_os = "linux"))]
        run_threads(ranks, rank)
    }
}

/// An error and its chain of causes, leaving out those that it quotes itself.
fn describe(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.ends_with(&cause) { text } else { format!("{text}: {cause}") })
}

/// Runs one rank's closure. The caller must report the ending before it drops `comm`, since that makes the others fail.
fn run_closure(comm: &Communicator, rank: impl Fn(&Communicator) -> Outcome) -> Ending {
    let message = match catch_unwind(AssertUnwindSafe(|| rank(comm).map_err(|error| describe(&*error)))) {
        Ok(Ok(())) => return Ending::Passed,
        Ok(Err(error)) => format!("returned an error: {error}"),
        Err(panic) => format!("panicked: {}", panic_message(&*panic)),
    };
    let has_lost_a_peer = comm.group().job.has_lost_a_peer.load(Ordering::Relaxed);
    if has_lost_a_peer { Ending::LostPeer(message) } else { Ending::Failed(message) }
}

fn run_threads(
    Ranks { size, deadline, builder, .. }: Ranks,
    rank: impl Fn(&Communicator) -> Outcome + Send + Sync + 'static,
) -> Result<(), Failure> {
    let (mut report, (sender, endings)) = (FailureReport::new(size, deadline), mpsc::channel());
    // `spawn` waits for all ranks, so it gets a thread that can be left behind with them.
    let spawner = std::thread::spawn(move || {
        let send = |number, ending| _ = sender.send((number, ending));
        if let Err(error) = builder.spawn(size, |comm| send(comm.rank(), run_closure(&comm, &rank))) {
            (0..size.max(1)).for_each(|number| send(number, Ending::could_not_start(&error)));
        }
    });
    // This thread wakes to poll, and the deadlock detector would otherwise expect that it might make a call.
    let _enrolment = Role::Bystander.assume();
    while !report.deadline.has_passed() {
        match endings.recv_timeout(POLL) {
            Ok((number, ending)) => report.record(number, ending),
            Err(RecvTimeoutError::Timeout) => {}
            // All ranks have left, and so have written their timelines.
            Err(RecvTimeoutError::Disconnected) => {
                _ = spawner.join();
                break;
            }
        }
    }
    report.finish()
}
