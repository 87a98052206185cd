//! `allhands doctor`.
//!
//! A *trial* starts the job, gathers each rank's [findings](facts) and runs the [exchanges](exchange). MPI may crash,
//! hang or exit in the middle of that. So under mpirun and srun each rank has a child run the trial, and keeps the last
//! report that the child sent: before each step, it sends the report that stands if the step never returns.

mod exchange;
mod facts;
#[cfg(feature = "nccl")]
mod gpu;
mod report;
mod trial;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use allhands::Launcher;
use allhands::inspect::Foreign;
use report::{Finding, Report, Status};

/// Starts the lines of a child's output that are reports. MPI libraries print there too.
const MARK: &str = "allhands-doctor-report ";
/// How long a rank that has nobody to tell gives rank 0 to report, before its exit makes the launcher end the job.
const DEFERENCE: Duration = Duration::from_secs(2);

/// The options of `allhands doctor`.
#[derive(clap::Args, Debug)]
pub struct Doctor {
    /// How many ranks to start, unless a launcher has started this command.
    #[arg(short = 'n', long, default_value = "2", value_parser = crate::parse_ranks)]
    ranks: std::num::NonZeroUsize,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// The seconds that a step may go without progress.
    #[arg(long, default_value = "30", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Be the child that runs this trial.
    #[arg(long, hide = true)]
    trial: Option<Trial>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Trial {
    /// Start as any program would.
    Usual,
    /// Start with MPI forced, which a job on one host otherwise does without.
    Mpi,
}

impl Doctor {
    /// Examines the job, prints the report on rank 0, and gives the code to exit with.
    pub fn run(&self) -> ExitCode {
        let timeout = Duration::from_secs(self.timeout.into());
        if let Some(trial) = self.trial {
            let send = |report: &Report| _ = writeln!(std::io::stdout(), "\n{MARK}{}", serde_json::json!(report));
            send(&trial::run(trial, timeout, &send));
            return ExitCode::SUCCESS;
        }
        let rank = facts::Start::detect().rank;
        let report = if allhands_transports::processes::is_launched() {
            trial::run(Trial::Usual, timeout, &|_| ())
        } else if Foreign::detect().is_some() {
            return self.under_a_launcher(rank, timeout);
        } else {
            match crate::this_program()
                .and_then(|this| Launcher::new(self.ranks.get()).run(this, std::env::args_os().skip(1)))
            {
                Ok(code) => return code,
                Err(error) => Report::alone().with(Finding::failed("start-up", error.to_string())),
            }
        };
        self.conclude(rank, &report)
    }

    fn under_a_launcher(&self, rank: usize, timeout: Duration) -> ExitCode {
        // The launcher asks all ranks to end when one has crashed, which is when there is most to report.
        let is_stopped = Arc::new(AtomicBool::new(false));
        let _best_effort = signal_hook::flag::register(signal_hook::consts::SIGTERM, is_stopped.clone());
        let (mut report, mut child) = self.supervise("usual", timeout, &is_stopped);
        if report.wants_mpi_trial {
            child.take().iter_mut().for_each(|child| _ = child.wait());
            let (second, second_child) = self.supervise("mpi", timeout, &is_stopped);
            report.is_shared = second.is_shared;
            report.findings.extend(second.findings.into_iter().filter(|finding| finding.topic == trial::MPI_EXCHANGE));
            child = second_child;
        }
        let code = self.conclude(rank, &report);
        // The child ends MPI, which a launcher insists on.
        child.iter_mut().for_each(|child| _ = child.wait());
        code
    }

    /// Has a child run `trial`. Gives its last report, and the child if that is on its way out.
    fn supervise(
        &self,
        trial: &str,
        timeout: Duration,
        is_stopped: &AtomicBool,
    ) -> (Report, Option<std::process::Child>) {
        let mut report = Report::alone().awaiting("start-up", "starting");
        let spawn = |this| {
            Command::new(this).args(std::env::args_os().skip(1)).args(["--trial", trial]).stdout(Stdio::piped()).spawn()
        };
        let mut child = match std::env::current_exe().and_then(spawn) {
            Ok(child) => child,
            Err(error) => return (report.interrupted(&error.to_string()), None),
        };
        let (output, (sender, reports)) = (BufReader::new(child.stdout.take().expect("it is piped")), mpsc::channel());
        std::thread::spawn(move || {
            for line in output.split(b'\n').map_while(Result::ok).filter(|line| !line.is_empty()) {
                let line = String::from_utf8_lossy(&line);
                match line.strip_prefix(MARK).and_then(|text| serde_json::from_str::<Report>(text).ok()) {
                    Some(report) => _ = sender.send(report),
                    None => _ = writeln!(std::io::stderr(), "{line}"),
                }
            }
        });
        // The child has deadlines of its own, which say more. This one is for a library that blocks.
        let (patience, mut heard) = (timeout + Duration::from_secs(15), Instant::now());
        let ending = loop {
            match reports.recv_timeout(Duration::from_millis(20)) {
                Ok(last) if last.pending.is_none() => return (last, Some(child)),
                Ok(next) => (report, heard) = (next, Instant::now()),
                Err(RecvTimeoutError::Disconnected) if !is_stopped.load(Ordering::Relaxed) => {
                    break child
                        .wait()
                        .map_or_else(|error| error.to_string(), |status| format!("the process ended with {status}"));
                }
                Err(_) if is_stopped.load(Ordering::Relaxed) => {
                    break "the launcher stopped the job, as it does when a rank fails".into();
                }
                Err(_) if heard.elapsed() > patience => break format!("nothing happened for {} s", patience.as_secs()),
                Err(_) => {}
            }
        };
        let _unless_it_has_ended = child.kill().and_then(|()| child.wait());
        (report.interrupted(&ending), None)
    }

    fn conclude(&self, rank: usize, report: &Report) -> ExitCode {
        let failure = report.findings.iter().rfind(|finding| finding.status == Status::Failed);
        if rank == 0 {
            let text = if self.json { format!("{:#}\n", report.to_json()) } else { report.to_string() };
            let _nobody_reads = std::io::stdout().write_all(text.as_bytes());
        } else if let Some(failure) = failure {
            // Rank 0 fails for all if it knows as much. If it does not, this may be the cause of what it sees.
            if report.is_shared {
                return ExitCode::SUCCESS;
            }
            std::thread::sleep(DEFERENCE);
            let host = allhands_transports::hostname();
            allhands_transports::report(format_args!(
                "rank {rank} (host {host}): {}: {}",
                failure.topic, failure.detail
            ));
        }
        if failure.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}
