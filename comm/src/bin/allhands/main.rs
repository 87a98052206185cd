//! The `allhands` command.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::process::ExitCode;

use allhands::Launcher;
use clap::{Parser, Subcommand};

/// Starts and measures programs that use the allhands collectives.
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
        #[arg(short = 'n', long)]
        ranks: NonZeroUsize,
        /// Let the other ranks run on when one fails, so that they can shrink their communicator.
        #[arg(long)]
        keep_going: bool,
        /// Do not pin each rank to its share of the cores.
        #[arg(long)]
        no_pin: bool,
        /// The program and its arguments.
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run { ranks, keep_going, no_pin, command } => Launcher::new(ranks.get())
            .keep_going(keep_going)
            .pin(!no_pin)
            .kill_orphans(true)
            .run(&command[0], &command[1..]),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("allhands: {error}");
        ExitCode::FAILURE
    })
}
