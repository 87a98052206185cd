//! `allhands tune`: measuring the candidates for each call, and writing the table of the winners.

use std::path::PathBuf;

use allhands::{Algorithm, Communicator, Operation, Result, Transport};

use crate::bench::{measure, parse_operation, parse_size};
use crate::workload::{Buffers, Workload};

/// A candidate must beat the one before it by this factor, so that noise does not decide.
const MARGIN: f64 = 1.05;
/// Candidates are measured in turn this often, since a machine's speed drifts.
const PASSES: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// Write the table to this file instead of standard output. Tables for other job sizes can be joined with `cat`.
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// The operations to tune.
    #[arg(long, value_delimiter = ',', value_parser = parse_operation, default_value = "all")]
    operations: Vec<&'static [Operation]>,
    /// The sizes to measure. Each decides the sizes nearest to it.
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "256,2K,8K,32K,128K,512K,2M,16M")]
    sizes: Vec<usize>,
}

/// A communicator for each transport and algorithm that can be had, the built-in choice first.
fn candidates(comm: &Communicator) -> Result<Vec<Communicator>> {
    let mut candidates = vec![comm.duplicate()?];
    for transport in Transport::ALL.iter().filter(|transport| !transport.is_for_gpus()) {
        for algorithm in [Algorithm::Direct, Algorithm::Split, Algorithm::Tree] {
            match comm.with_paths(&format!("*={transport}/{algorithm}")) {
                Err(unavailable) if unavailable.is_recoverable() => {}
                candidate => candidates.push(candidate?),
            }
        }
    }
    Ok(candidates)
}

/// The fastest path for one call, as a rule names it.
fn winner(candidates: &[Communicator], operation: Operation, bytes: usize, buffers: &mut Buffers) -> Result<String> {
    let mut distinct: Vec<(&Communicator, String, f64)> = Vec::new();
    for comm in candidates {
        let path = comm.path(operation, bytes);
        let name = format!("{}/{}", path.transport, path.algorithm);
        if distinct.iter().all(|known| known.1 != name) {
            distinct.push((comm, name, f64::INFINITY));
        }
    }
    for _ in 0..if distinct.len() > 1 { PASSES } else { 0 } {
        for (comm, _, best) in &mut distinct {
            *best = best.min(measure(Workload::new(comm, operation, bytes, buffers), Workload::call, bytes, 10)?);
        }
    }
    let fastest = distinct.into_iter().reduce(|best, next| if next.2 * MARGIN < best.2 { next } else { best });
    Ok(fastest.map(|(_, name, _)| name).unwrap_or_default())
}

pub fn run(comm: &Communicator, options: &Options) -> Result<()> {
    let mut sizes = options.sizes.clone();
    sizes.sort_unstable();
    sizes.dedup();
    // Finding out now that the file cannot be written saves the measuring, and leaves an old table as it is.
    let output = options.output.as_ref().filter(|_| comm.rank() == 0);
    let on_file = |action: &dyn Fn(&PathBuf) -> std::io::Result<()>| {
        comm.require(output.map_or(Ok(()), |file| action(file).map_err(|error| format!("{}: {error}", file.display()))))
    };
    on_file(&|file| std::fs::File::options().append(true).create(true).open(file).map(drop))?;

    let (candidates, mut buffers) = (candidates(comm)?, Buffers::new(comm, sizes[sizes.len() - 1], false)?);
    let mut table = format!("# Measured by `allhands tune`.\n[ranks={} hosts={}]\n", comm.size(), comm.hosts());
    for &operation in options.operations.iter().copied().flatten() {
        let mut steps = Vec::new();
        for (index, &bytes) in
            sizes.iter().enumerate().take(if operation == Operation::Barrier { 1 } else { usize::MAX })
        {
            let from = index.checked_sub(1).map_or(0, |before| sizes[before].saturating_mul(bytes).isqrt() + 1);
            steps.push((from, winner(&candidates, operation, bytes, &mut buffers)?));
        }
        steps.dedup_by(|next, last| next.1 == last.1);
        for (index, (from, path)) in steps.iter().enumerate() {
            let to = steps.get(index + 1).map_or(String::new(), |next| next.0.to_string());
            table += &format!("{operation}:{from}..{to}={path}\n");
        }
    }
    crate::print(comm, if output.is_none() { &table } else { "" })?;
    on_file(&|file| std::fs::write(file, &table))
}
