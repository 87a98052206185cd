//! `allhands-sim run`, on one of its ranks.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use allhands::Communicator;
use allhands_sim::Error;
use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::options::Job;
use crate::report::{Report, Run, print};
use crate::{input, signals, sweep};

/// Runs shorter than this show no progress bar.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);
const PROGRESS_STEPS: f64 = 1000.0;

pub fn run(comm: &Communicator, job: &Job, sweep: Option<&Path>) -> Result<()> {
    let (started, reports) = (Instant::now(), comm.rank() == 0);
    let circuit = input::circuit(comm, &job.file)?;
    if let Some((bits, _)) = job.amplitude.iter().find(|(bits, _)| bits.trim().len() != circuit.qubits()) {
        bail!("--amplitude {bits} must have one digit for each of the circuit's {} qubits", circuit.qubits());
    }
    let warn = |warning: &str| _ = reports.then(|| eprintln!("warning: {warning}"));
    let rows = match sweep {
        Some(path) => sweep::rows(&input::text(comm, path)?, circuit.parameters(), warn)
            .with_context(|| path.display().to_string())?,
        None => vec![Vec::new()],
    };
    let values = rows.iter().map(|row| input::parameters(&circuit, &[row, &job.param[..]].concat(), |_| None));
    let values = values.collect::<Result<Vec<_>>>()?;
    let (mut simulator, noise) = input::simulator(comm, job)?;
    if reports {
        noise.warnings(&circuit, &values[0]).iter().for_each(|warning| warn(warning));
    }
    if job.save_state.is_some() {
        signals::abandon_saves_when_stopped()?;
    }

    let (bar, mut runs) = (OnceLock::new(), Vec::new());
    for (number, (row, values)) in rows.iter().zip(&values).enumerate() {
        let show = |fraction: f64| {
            if reports && started.elapsed() > PROGRESS_DELAY {
                let done = (number as f64 + fraction) / rows.len() as f64;
                bar.get_or_init(|| progress_bar(started)).set_position((done * PROGRESS_STEPS) as u64);
            }
        };
        simulator = simulator.parameters(values);
        if let Some(seed) = job.seed.filter(|_| sweep.is_some()) {
            simulator = simulator.seed(sweep::row_seed(seed, number));
        }
        let outcome = match simulator.run_with_progress(&circuit, &show) {
            Err(Error::Circuit(error)) if sweep.is_some() => {
                bail!("in row {number} of the sweep, counted from 0: {error}")
            }
            outcome => outcome?,
        };
        runs.extend(reports.then(|| Run::new(job, &circuit, row, outcome)));
    }
    drop(bar);

    if !reports {
        return Ok(());
    }
    let (only, seconds) = (runs.pop_if(|_| sweep.is_none()), started.elapsed().as_secs_f64());
    let report = Report { qubits: circuit.qubits(), ranks: comm.size(), only, runs, seconds };
    Ok(print(&report, job.json, |out| report.write_text(out, io::stdout().is_terminal()))?)
}

/// A bar on standard error, if that is a terminal.
fn progress_bar(started: Instant) -> ProgressBar {
    let style =
        ProgressStyle::with_template("simulating {bar:40} {percent:>3}%  {elapsed}").expect("the template is valid");
    ProgressBar::new(PROGRESS_STEPS as u64)
        .with_style(style)
        .with_elapsed(started.elapsed())
        .with_finish(ProgressFinish::AndClear)
}
