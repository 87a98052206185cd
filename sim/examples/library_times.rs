//! Prints the best time, in seconds, of repeated runs of a parsed circuit through the library, planning included.
//! It takes the arguments of `allhands-sim`, whose code for reading them it borrows.

#![expect(dead_code, reason = "the command uses the rest of its modules")]

#[path = "../src/bin/allhands-sim/input.rs"]
mod input;
#[path = "../src/bin/allhands-sim/options.rs"]
mod options;
#[path = "../src/bin/allhands-sim/sweep.rs"]
mod sweep;

use std::time::{Duration, Instant};

use clap::Parser;
use options::{Command, Options};

const TIME: Duration = Duration::from_millis(200);

fn main() -> anyhow::Result<()> {
    let (Command::Run { job, .. } | Command::Plan { job, .. }) = Options::parse().command;
    let comm = allhands::init()?;
    let circuit = input::circuit(&comm, &job.file)?;
    let parameters = input::parameters(&circuit, &job.param, |_| None)?;
    // The first run on a GPU starts the driver, which takes longer than all that is timed.
    input::simulator(&comm, &job)?.0.parameters(&parameters).run(&circuit)?;
    let (first, mut best) = (Instant::now(), Duration::MAX);
    while first.elapsed() < TIME {
        // A fresh simulator has no threads and remembers no schedule.
        let simulator = input::simulator(&comm, &job)?.0.parameters(&parameters);
        let start = Instant::now();
        simulator.run(&circuit)?;
        best = best.min(start.elapsed());
    }
    println!("{:.7}", best.as_secs_f64());
    Ok(())
}
