//! The `allhands` command.

mod bench;
mod core_latency;
mod doctor;
mod tune;
mod workload;

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use allhands::inspect::Foreign;
use allhands::{Builder, Communicator, Error, Launcher, Result};
use clap::{Args, Parser, Subcommand};

/// Starts, examines and measures programs that use the allhands collectives.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a program as several ranks on this host.
    Run {
        /// How many ranks to start.
        #[arg(short = 'n', long, value_parser = parse_ranks)]
        ranks: NonZeroUsize,
        /// Let the other ranks run on when one fails, so that they can shrink their communicator.
        #[arg(long)]
        keep_going: bool,
        /// Do not pin each rank to its share of the cores.
        #[arg(long)]
        no_pin: bool,
        /// This is the copy that the command launches, so that the job ends whichever of the two is killed.
        #[arg(long, hide = true)]
        supervised: bool,
        /// The program and its arguments.
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// Shows the hosts, the transports and the paths, says what does not work and why, and verifies an exchange.
    Doctor(doctor::Doctor),
    /// Prints the latency and bandwidth of the collectives, and verifies their results.
    Bench {
        #[command(flatten)]
        ranks: Ranks,
        #[command(flatten)]
        options: bench::Options,
    },
    /// Measures the paths of each collective, and writes a table for ALLHANDS_TUNING.
    Tune {
        #[command(flatten)]
        ranks: Ranks,
        #[command(flatten)]
        options: tune::Options,
        /// Try MPI too where all ranks are on one host. It needs mpirun or srun.
        #[arg(long)]
        mpi: bool,
    },
}

#[derive(Args)]
struct Ranks {
    /// How many ranks to start, unless a launcher has started this command.
    #[arg(short = 'n', long, default_value = "2", value_parser = parse_ranks)]
    ranks: NonZeroUsize,
    /// Start the ranks as threads instead of processes.
    #[arg(long)]
    threads: bool,
}

impl Ranks {
    /// Runs `work` on all ranks, which this process starts unless it is one of them.
    fn run(&self, builder: Builder, work: impl Fn(&Communicator) -> Result<()> + Sync) -> Result<ExitCode> {
        // All ranks get the same error, and one of them saying so is enough.
        let rank = |comm: Communicator| match work(&comm) {
            Err(error) if comm.rank() > 0 && error.is_recoverable() => Ok(ExitCode::FAILURE),
            outcome => outcome.map(|()| ExitCode::SUCCESS),
        };
        if allhands::launched() {
            rank(builder.init()?)
        } else if self.threads {
            builder.spawn(self.ranks.get(), rank)?.swap_remove(0)
        } else {
            Launcher::new(self.ranks.get()).run(this_program()?, std::env::args_os().skip(1))
        }
    }
}

fn parse_ranks(text: &str) -> Result<NonZeroUsize, &'static str> {
    // mpirun's `-np 4` reads as `-n p 4`.
    text.parse().map_err(|_| if text == "p" { "write -n, not -np" } else { "it must be a whole number from 1" })
}

/// Several copies of `allhands run` make as many jobs, which is right for an ensemble but more often a mistake.
fn warn_if_one_of_many() {
    if let Some(Foreign { name, rank: 0, size: Some(size @ 2..), .. }) = Foreign::detect() {
        allhands_transports::report(format_args!(
            "{name} has started {size} processes, and each `allhands run` among them is a job of its own; for one job, \
             have it start the program itself"
        ));
    }
}

/// Prints `text` on rank 0, and fails on all ranks if that cannot be done. It is collective.
fn print(comm: &Communicator, text: &str) -> Result<()> {
    let printed = if comm.rank() == 0 { std::io::stdout().write_all(text.as_bytes()) } else { Ok(()) };
    comm.require(printed.map_err(|error| format!("standard output cannot be written: {error}")))
}

fn this_program() -> Result<PathBuf> {
    std::env::current_exe().map_err(|error| Error::Startup(error.to_string()))
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run { supervised: false, .. } => this_program().and_then(|this| {
            warn_if_one_of_many();
            let args = ["run", "--supervised"].map(OsString::from).into_iter().chain(std::env::args_os().skip(2));
            Launcher::outer().run(this, args)
        }),
        Command::Run { ranks, keep_going, no_pin, command, .. } => {
            Launcher::inner(ranks.get()).keep_going(keep_going).pin(!no_pin).run(&command[0], &command[1..])
        }
        Command::Doctor(doctor) => Ok(doctor.run()),
        Command::Bench { ranks, options } => ranks.run(Builder::new(), |comm| bench::run(comm, &options)),
        Command::Tune { mpi: true, .. } if !cfg!(feature = "mpi") || Foreign::detect().is_none() => {
            Err(Error::Config("--mpi needs a build with the `mpi` feature, started by mpirun or srun".into()))
        }
        Command::Tune { ranks, options, mpi } => {
            // A rule that names MPI starts it. This one matches no size that is measured.
            let builder = if mpi { Builder::new().paths("barrier:1G..=mpi") } else { Builder::new() };
            ranks.run(builder, |comm| tune::run(comm, &options))
        }
    };
    outcome.unwrap_or_else(|error| {
        allhands_transports::report(format_args!("{error}"));
        ExitCode::FAILURE
    })
}
