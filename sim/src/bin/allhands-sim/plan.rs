//! `allhands-sim plan`.

use allhands::Communicator;
use allhands_sim::{Error, Forecast};
use anyhow::{Context, Result};
use bytesize::ByteSize;

use crate::input;
use crate::options::Job;
use crate::report::{plural, print};

#[derive(serde::Serialize)]
struct Report {
    qubits: usize,
    ranks: usize,
    hosts: usize,
    #[serde(flatten)]
    forecast: Forecast,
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
    let report = Report { qubits: circuit.qubits(), ranks, hosts, forecast: forecast(hosts)? };
    if comm.rank() != 0 {
        return Ok(());
    }
    let Forecast { stored_qubits, states, bytes_per_rank, passes, exchanges, bytes_exchanged, .. } = report.forecast;
    Ok(print(&report, job.json, |out| {
        let (qubits, ranks, hosts) = (plural(report.qubits, "qubit"), plural(ranks, "rank"), plural(hosts, "host"));
        writeln!(out, "{qubits}, {stored_qubits} of them stored, in {}; {ranks} on {hosts}", job.precision)?;
        writeln!(out, "memory per rank  {} for {}", ByteSize(bytes_per_rank), plural(states, "state"))?;
        writeln!(out, "passes           {passes}")?;
        writeln!(out, "exchanges        {exchanges}, and {} sent in all", ByteSize(bytes_exchanged))
    })?)
}
