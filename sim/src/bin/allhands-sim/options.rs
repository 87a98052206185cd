//! The command line.

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use allhands_sim::{Circuit, Device, PauliString, Precision, Simulator};
use anyhow::{Context, Result, anyhow};
use clap::{Args, Parser, Subcommand};

use crate::sweep::{Assignment, check_not_bits};

/// A distributed quantum state-vector simulator.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Simulate an OpenQASM circuit and sample it.
    Run {
        #[command(flatten)]
        job: Job,
        /// Start this many local processes. Under a launcher, leave it out
        #[arg(long, value_name = "N")]
        ranks: Option<NonZeroUsize>,
        /// Run once per row of a CSV file whose header names inputs of the circuit
        #[arg(long, value_name = "FILE.csv", conflicts_with = "save_state")]
        sweep: Option<PathBuf>,
    },
    /// Work out the memory, passes and exchanges of a run without making it.
    Plan {
        #[command(flatten)]
        job: Job,
        /// The number of ranks to plan for
        #[arg(long, value_name = "N", default_value_t = NonZeroUsize::MIN)]
        ranks: NonZeroUsize,
        /// The hosts that they are spread over [default: 1 if the run fits this one, else one per rank]
        #[arg(long, value_name = "H")]
        hosts: Option<NonZeroUsize>,
    },
}

#[derive(Args)]
pub struct Job {
    /// An OpenQASM 2 or 3 file, or - for standard input
    pub file: PathBuf,
    /// Threads per rank [default: the rank's share of the cores]
    #[arg(long, value_name = "T")]
    pub threads: Option<NonZeroUsize>,
    /// How often to sample the circuit
    #[arg(long, value_name = "S", default_value_t = Simulator::DEFAULT_SHOTS, value_parser = shots)]
    pub shots: u64,
    /// Repeat the random numbers of an earlier run [default: a fresh one]
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    /// The type of the amplitudes
    #[arg(long, value_name = "f64|f32", default_value_t, value_parser = one_of("precisions", [Precision::F64, Precision::F32]))]
    pub precision: Precision,
    /// Where the state is kept
    #[arg(long, value_name = "cpu|gpu", default_value_t, value_parser = one_of("devices", [Device::Cpu, Device::Gpu]))]
    pub device: Device,
    /// Report the expectation value of a Pauli string, such as "X0 Z3"
    #[arg(long, value_name = "PAULIS", value_parser = observable)]
    pub observe: Vec<(String, PauliString)>,
    /// Report the energy under a sum of Pauli strings
    #[arg(long, value_name = "FILE")]
    pub hamiltonian: Option<PathBuf>,
    /// Give a value, such as 0.25 or pi/4, to an input of the circuit
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub param: Vec<Assignment>,
    /// Report the derivatives of the energy, or else of the sum of the observed strings, by every input
    #[arg(long)]
    pub gradient: bool,
    /// Report the probability of each value of these qubits; the first is the rightmost bit
    #[arg(long, value_name = "Q,Q,…", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<usize>())]
    pub marginal: Vec<usize>,
    /// Report the amplitude of a basis state, such as 0110; qubit 0 is rightmost
    #[arg(long, value_name = "BITS", value_parser = basis_state)]
    pub amplitude: Vec<(String, u64)>,
    /// Report the K most likely outcomes with their exact probabilities
    #[arg(long, value_name = "K", default_value_t = 0, hide_default_value = true)]
    pub most_likely: usize,
    /// Run each shot as a trajectory under the noise model in a TOML file
    #[arg(long, value_name = "FILE")]
    pub noise: Option<PathBuf>,
    /// Save the state before the final measurements
    #[arg(long, value_name = "FILE.npy")]
    pub save_state: Option<PathBuf>,
    /// Start from a saved state
    #[arg(long, value_name = "FILE.npy")]
    pub initial_state: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

/// A parser for the names of two values, in any letter case.
fn one_of<T: Copy + Display>(kind: &'static str, [a, b]: [T; 2]) -> impl Fn(&str) -> Result<T> + Clone {
    move |text| {
        let value = [a, b].into_iter().find(|value| text.trim().eq_ignore_ascii_case(&value.to_string()));
        value.with_context(|| format!("the {kind} are {a} and {b}"))
    }
}

fn shots(text: &str) -> Result<u64> {
    let whole = |number: &f64| number.fract() == 0.0 && (0.0..1e15).contains(number);
    let spelt = || Some(text.trim().parse().ok().filter(whole)? as u64);
    text.trim().parse().ok().or_else(spelt).context("give a whole number, such as 1000 or 1e6")
}

/// Keeps the text, because results are keyed as typed.
fn observable(text: &str) -> Result<(String, PauliString)> {
    Ok((text.to_owned(), text.parse()?))
}

fn basis_state(text: &str) -> Result<(String, u64)> {
    let index = u64::from_str_radix(text.trim(), 2);
    Ok((text.to_owned(), index.context("expected 0s and 1s, with no 1 beyond the 64th from the right")?))
}

fn assignment(text: &str) -> Result<Assignment> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE, such as theta=0.25")?;
    check_not_bits(value)?;
    let value = Circuit::evaluate(&value.replace('−', "-"))
        .map_err(|error| anyhow!("{}; write a value such as 0.25 or pi/4", error.message()))?;
    Ok((name.trim().to_owned(), value))
}
