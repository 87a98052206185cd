//! `allhands-sim plan`.

use allhands::Communicator;
use allhands_sim::Error;
use anyhow::{Context, Result};
use bytesize::ByteSize;

use crate::input;
use crate::options::Job;
use crate::report::{plural, print};

#[derive(serde::Serialize)]
struct Report {
    qubits: usize,
    stored_qubits: u32,
    ranks: usize,
    hosts: usize,
    states: u32,
    bytes_per_rank: u64,
    passes: u64,
    exchanges: u64,
    bytes_exchanged: u64,
}

pub fn plan(comm: &Communicator, job: &Job, ranks: usize, hosts: Option<usize>) -> Result<()> {
    let circuit = input::circuit(comm, &job.file)?;
    // An input without a value gets one at which no gate is accidentally simple.
    let arbitrary = |index: usize| Some(0.1 + (index as f64 * 0.618).fract());
    let simulator = input::simulator(comm, job)?.0.parameters(&input::parameters(&circuit, &job.param, arbitrary)?);
    let forecast = |hosts| match simulator.forecast(&circuit, ranks, hosts) {
        Err(Error::Circuit(error)) if job.param.len() < circuit.parameters().len() => {
            Err(error).context("with arbitrary fractions for the inputs that have no --param")
        }
        forecast => Ok(forecast?),
    };
    let hosts = match hosts {
        Some(hosts) => hosts,
        None if forecast(1)?.bytes_per_rank <= allhands::available_memory() / ranks as u64 => 1,
        None => ranks,
    };
    let allhands_sim::Forecast { stored_qubits, states, bytes_per_rank, passes, exchanges, bytes_exchanged, .. } =
        forecast(hosts)?;
    if comm.rank() != 0 {
        return Ok(());
    }
    let report = Report {
        qubits: circuit.qubits(),
        stored_qubits,
        ranks,
        hosts,
        states,
        bytes_per_rank,
        passes,
        exchanges,
        bytes_exchanged,
    };
    Ok(print(&report, job.json, |out| {
        let place = format!("{} on {}", plural(ranks as u64, "rank"), plural(hosts as u64, "host"));
        writeln!(
            out,
            "{}, {stored_qubits} of them stored, in {}; {place}",
            plural(report.qubits as u64, "qubit"),
            job.precision
        )?;
        writeln!(out, "memory per rank  {} for {}", ByteSize(bytes_per_rank), plural(states.into(), "state"))?;
        writeln!(out, "passes           {passes}")?;
        writeln!(out, "exchanges        {exchanges}, and {} sent in all", ByteSize(bytes_exchanged))
    })?)
}
