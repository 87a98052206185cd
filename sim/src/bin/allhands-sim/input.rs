//! The files of a run. Rank 0 reads them for all, so pipes work and other hosts need no copy.

use std::path::Path;
use std::str::FromStr;

use allhands::Communicator;
use allhands_sim::circuit::limits::read_text;
use allhands_sim::{Circuit, Noise, Simulator};
use anyhow::{Context, Result, anyhow, bail, ensure};
use indexmap::IndexMap;

use crate::options::Job;
use crate::sweep::Assignment;

pub fn circuit(comm: &Communicator, path: &Path) -> Result<Circuit> {
    let name = if path == "-" { "<stdin>".into() } else { path.to_string_lossy() };
    let circuit = Circuit::from_qasm_named(&text(comm, path)?, &name, path.parent().unwrap_or(path))?;
    if comm.rank() == 0 {
        circuit.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    }
    Ok(circuit)
}

/// The simulator for a job, and the noise model that it was given.
pub fn simulator<'a>(comm: &'a Communicator, job: &Job) -> Result<(Simulator<'a>, Noise)> {
    let noise: Noise = job.noise.as_deref().map_or(Ok(Noise::default()), |path| parse(comm, path))?;
    let hamiltonian = job.hamiltonian.as_deref().map(|path| parse(comm, path)).transpose()?;
    let simulator = Simulator::new(comm)
        .precision(job.precision)
        .device(job.device)
        .shots(job.shots)
        .observe(job.observe.iter().map(|(_, string)| string.clone()))
        .gradient(job.gradient)
        .marginal(job.marginal.iter().copied())
        .amplitudes(job.amplitude.iter().map(|&(_, index)| index))
        .most_likely(job.most_likely)
        .noise(noise.clone());
    // Each of these is set only if its option was given.
    let simulator = hamiltonian.into_iter().fold(simulator, Simulator::hamiltonian);
    let simulator = job.seed.into_iter().fold(simulator, Simulator::seed);
    let simulator = job.threads.map(usize::from).into_iter().fold(simulator, Simulator::threads);
    let simulator = job.initial_state.iter().fold(simulator, Simulator::initial_state);
    let simulator = job.save_state.iter().fold(simulator, Simulator::save_state);
    Ok((simulator, noise))
}

fn parse<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(comm: &Communicator, path: &Path) -> Result<T> {
    text(comm, path)?.parse().with_context(|| path.display().to_string())
}

/// The values of the circuit's parameters, in its order. `default` can give one by the parameter's number.
pub fn parameters(circuit: &Circuit, given: &[Assignment], default: impl Fn(usize) -> Option<f64>) -> Result<Vec<f64>> {
    let mut values: IndexMap<&str, Option<f64>> = circuit.parameters().iter().map(|name| (&name[..], None)).collect();
    for (name, value) in given {
        let Some(slot) = values.get_mut(&name[..]) else {
            let known = if values.is_empty() { "none".into() } else { circuit.parameters().join(", ") };
            bail!("the circuit has no input `{name}`; it has {known}");
        };
        ensure!(slot.replace(*value).is_none(), "`{name}` is given a value twice");
    }
    let value = |(number, (name, value)): (usize, (&str, Option<f64>))| {
        value
            .or_else(|| default(number))
            .with_context(|| format!("the input `{name}` needs a value: add --param {name}=VALUE"))
    };
    values.into_iter().enumerate().map(value).collect()
}

/// The text of a file, or of standard input for `-`, as rank 0 finds it. It is collective.
pub fn text(comm: &Communicator, path: &Path) -> Result<String> {
    let read = || if path == "-" { read_text(std::io::stdin()) } else { read_text(std::fs::File::open(path)?) };
    let outcome = if comm.rank() == 0 { read() } else { Ok(String::new()) };
    let failed = outcome.is_err();
    let text = outcome.unwrap_or_else(|error| format!("cannot read {}: {error}", path.display()));
    let text = String::from_utf8(comm.broadcast_vec(text.as_bytes(), 0)?)?;
    if comm.all_reduce_one(u8::from(failed), allhands::Op::Max)? == 0 { Ok(text) } else { Err(anyhow!(text)) }
}
