//! The start of a run or a forecast: it checks what was asked for, and hands the circuit to a method.

use std::hash::{BuildHasher, RandomState};

use allhands::Communicator;

use super::branch::{Branch, Deferred, Fork};
use super::explore::Tree;
use super::random::Stream;
use super::settings::{Settings, refuse};
use super::{Outcome, Simulator};
use crate::agree::all_succeed;
use crate::method::{Compiler, Forecast, Sample, Workload};
use crate::{Circuit, Error};

/// A forecast follows a loop that repeats until some outcome for this many forks.
const MAX_FORKS: usize = 1000;
const MAX_RANKS: usize = 1 << 16;

impl Simulator<'_> {
    /// Simulates `circuit`. This is a collective call, whose messages cannot meet the caller's. It fails on all ranks
    /// unless all were given the same circuit and settings.
    pub fn run(&self, circuit: &Circuit) -> Result<Outcome, Error> {
        self.run_with_progress(circuit, &|_| {})
    }

    /// As [`run`](Self::run), calling `progress` now and then with the fraction that is done.
    pub fn run_with_progress(&self, circuit: &Circuit, progress: &(dyn Fn(f64) + Sync)) -> Result<Outcome, Error> {
        let (comm, settings) = (self.communicator(), &self.settings);
        let compiler = settings.method.compiler(circuit.qubits(), settings.gradient);
        let root = all_succeed(comm, Branch::root(settings, circuit, compiler))?;
        let rest = root.needed.map(|_| &circuit.program);
        let all = comm.all_gather_one([
            if comm.size() > 1 { settings.fingerprint(circuit.qubits(), &root.steps, rest) } else { 0 },
            // Fresh seeds stay below 2^53, so that any JSON reader returns them whole.
            settings.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 11),
        ])?;
        let [fingerprint, seed] = all[0];
        if let Some(rank) = all.iter().position(|other| other[0] != fingerprint) {
            return Err(Error::DifferentJobs { rank });
        }
        let (tree, workload) = all_succeed(comm, start(comm, root, seed, progress))?;
        let (results, bytes_exchanged) = settings.method.run(comm, workload, &tree.root.compiler, &tree)?;
        Ok(Outcome { seed, bytes_exchanged, ..results.into_outcome(settings, workload.forks || workload.noisy) })
    }

    /// What [`run`](Self::run) would take on `ranks` ranks spread evenly over `hosts` hosts like this one. This
    /// allocates no state and involves no other rank.
    pub fn forecast(&self, circuit: &Circuit, ranks: usize, hosts: usize) -> Result<Forecast, Error> {
        let (comm, settings) = (self.communicator(), &self.settings);
        if !(1..=ranks).contains(&hosts) || ranks > MAX_RANKS {
            return refuse(format!(
                "a plan takes 1 to {MAX_RANKS} ranks on 1 to as many hosts, not {ranks} on {hosts}"
            ));
        }
        let root = Branch::root(settings, circuit, settings.method.compiler(circuit.qubits(), settings.gradient))?;
        let (tree, workload) = start(comm, root, settings.seed.unwrap_or(0), &|_| {})?;
        let zeros = follow(&tree, false)?;
        // The branch in which every measurement gives 1 may be wider. It may also be impossible, and so fail.
        let ones = workload.forks.then(|| follow(&tree, true).ok()).flatten();
        let branches =
            Vec::from_iter([&zeros].into_iter().chain(&ones).map(|(batches, end)| (&batches[..], &end.compiler)));
        let terms = zeros.1.terms();
        settings.method.forecast(
            comm,
            workload,
            &branches,
            [&terms, &terms[settings.first_differentiated()..]],
            [ranks, hosts],
        )
    }
}

/// Compiles the first segment, which shows whether the circuit has the single final state that some requests need.
fn start<'a, C: Compiler>(
    comm: &'a Communicator,
    mut root: Branch<'a, C>,
    seed: u64,
    progress: &'a (dyn Fn(f64) + Sync),
) -> Result<(Tree<'a, C>, Workload), Error> {
    root.stream = Stream::new(seed);
    let (first, settings @ &Settings { shots, gradient, .. }) = (root.next_segment()?, root.settings);
    let (forks, noisy) = (first.fork.is_some(), settings.noise.named_gates().is_some());
    let cause = if noisy { "the run is noisy" } else { "the circuit measures or resets a qubit before its end" };
    let is_random = forks || noisy;
    if is_random && shots == 0 {
        return refuse(format!("{cause}, so it needs at least one shot"));
    }
    let is_mixed = is_random || root.deferred.contains(&Deferred::ThenRead);
    for (impossible, purpose) in [
        (is_mixed && !settings.amplitudes.is_empty(), "take amplitudes from"),
        (is_mixed && settings.method.save_state.is_some(), "save"),
        (is_random && gradient, "take a gradient of"),
        (is_random && settings.most_likely > 0, "find the most likely outcomes of"),
    ] {
        if impossible {
            return refuse(format!("{cause}, so there is no single state to {purpose}"));
        }
    }
    let workload = Workload { qubits: root.deferred.len(), shots, forks, noisy, gradient };
    Ok((Tree { comm, root, first, progress }, workload))
}

/// The batches and the end of the branch in which no noise occurs at a fork and every measurement gives `value`.
fn follow<'a, C: Compiler>(tree: &Tree<'a, C>, value: bool) -> Result<(Vec<C::Batch>, Branch<'a, C>), Error> {
    let (mut branch, mut segment, mut batches) = (tree.root.clone(), tree.first.clone(), Vec::new());
    loop {
        batches.push(segment.batch);
        let Some(fork) = segment.fork.filter(|_| batches.len() <= MAX_FORKS) else { return Ok((batches, branch)) };
        let outcome = if value && matches!(fork, Fork::Collapse(_)) { u64::MAX } else { 0 };
        branch.follow(&fork, Sample { outcome, shots: branch.shots, weight: 1.0 });
        segment = branch.next_segment()?;
    }
}
