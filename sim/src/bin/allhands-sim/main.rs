//! The `allhands-sim` command.

mod input;
mod options;
mod plan;
mod report;
mod run;
mod signals;
mod sweep;

use std::process::ExitCode;

use allhands::{Communicator, Launcher};
use allhands_sim::Error;
use anyhow::{Result, bail};
use clap::Parser;

use options::{Command, Options};

fn main() -> ExitCode {
    start(&Options::parse().command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn start(command: &Command) -> Result<ExitCode> {
    if let Command::Run { ranks: Some(ranks), .. } = command
        && ranks.get() > 1
        && !allhands::launched()
    {
        return Ok(Launcher::new(ranks.get()).run(std::env::current_exe()?, std::env::args_os().skip(1))?);
    }
    let comm = allhands::init()?;
    let outcome = work(&comm, command);
    let is_local = |error: &anyhow::Error| {
        error.is::<allhands::Error>() || matches!(error.downcast_ref(), Some(Error::Communication(_)))
    };
    match outcome {
        // Other ranks may be waiting for this one, and learn of the failure when it leaves.
        Err(error) if is_local(&error) => return Err(error),
        // All ranks get the same other errors, and rank 0 reports them.
        Err(ref error) if comm.rank() == 0 => eprintln!("error: {error:#}"),
        _ => {}
    }
    // A launcher may end the job at the first failure, which must not come before the message. If this barrier fails,
    // the cause has just been reported, or the results are already out.
    _ = comm.barrier();
    Ok(if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn work(comm: &Communicator, command: &Command) -> Result<()> {
    match command {
        Command::Run { ranks: Some(ranks), .. } if ranks.get() != comm.size() => {
            bail!("--ranks is {ranks}, but the launcher started {}; leave it out", comm.size())
        }
        Command::Run { job, sweep, .. } => run::run(comm, job, sweep.as_deref()),
        Command::Plan { job, ranks, hosts } => plan::plan(comm, job, ranks.get(), hosts.map(usize::from)),
    }
}
