//! Visits the tree of a circuit's branches, depth first, simulating each segment once for all the shots that reach it.

use std::cmp::Reverse;

use allhands::Communicator;

use super::branch::{Branch, Fork, Segment};
use super::readout::Results;
use crate::Error;
use crate::method::{Backend, Compiler, Halt, Sample, Share, Task};

/// The tree of a circuit's branches, of which only the first segment has been compiled.
pub(super) struct Tree<'a, C: Compiler> {
    pub comm: &'a Communicator,
    /// The branch of all shots, after its `first` segment.
    pub root: Branch<'a, C>,
    pub first: Segment<'a, C>,
    /// Is told the fraction of the work that is done.
    pub progress: &'a (dyn Fn(f64) + Sync),
}

/// A fork with outcomes still to follow.
struct OpenFork<'a, C: Compiler, B: Backend<C>> {
    branch: Branch<'a, C>,
    fork: Fork<'a>,
    /// Each outcome, and whether this worker alone follows it. The one with the most shots is followed last, when the
    /// fork is closed, so at most log2(shots) forks are open at once.
    outcomes: Vec<(Sample, bool)>,
    /// Whether later batches build on the state at the fork, and a copy of that state if there was memory for one.
    needs_state: bool,
    checkpoint: Option<B::Checkpoint>,
    /// How many batches the log had at the fork.
    logged: usize,
}

impl<C: Compiler> Task<C> for Tree<'_, C> {
    type Output = Results;

    fn run(&self, mut backend: impl Backend<C>, share: Share) -> Result<Results, Halt> {
        let (mut branch, mut segment, shots) = (self.root.clone(), self.first.clone(), self.root.shots);
        // Without memory for all checkpoints, states are rebuilt from this log of the batches that led to the present.
        let (mut log, keeps_log) = (Vec::new(), backend.max_checkpoints() <= shots.max(1).ilog2() as usize);
        let (mut results, mut forks) = (Results::new(branch.settings), Vec::new());
        let mut next_is_own = (0..).map(|piece| piece % share.workers == share.worker);
        // The first workers are the calling threads of the ranks, and only they report progress.
        let progress = |done: f64| _ = (share.worker < self.comm.size() as u64).then(|| (self.progress)(done.min(1.0)));
        let (mut is_own_branch, mut done) = (false, 0.0);
        loop {
            let (Segment { batch, fork }, open_before) = (segment, forks.len());
            if let Some(fork) = fork {
                backend.apply(&batch, &|_| progress(done))?;
                log.extend(keeps_log.then_some(batch));
                let span = self.comm.span("measurement").with("shots", branch.shots);
                let outcomes = branch.divide_shots(&mut backend, &fork)?.into_iter().filter_map(|sample| {
                    let is_piece = !is_own_branch && sample.shots <= share.few_shots;
                    (!is_piece || next_is_own.next() == Some(true)).then_some((sample, is_own_branch || is_piece))
                });
                drop(span);
                let mut outcomes: Vec<_> = outcomes.collect();
                outcomes.sort_by_key(|(sample, _)| Reverse(sample.shots));
                let needs_state = !matches!(&fork, Fork::Collapse(qubits) if branch.compiler.collapses_fully(qubits));
                let checkpoint = if outcomes.len() > 1 && needs_state { backend.checkpoint()? } else { None };
                if !outcomes.is_empty() {
                    forks.push(OpenFork { branch, fork, outcomes, needs_state, checkpoint, logged: log.len() });
                }
            } else if is_own_branch || next_is_own.next() == Some(true) {
                let weight = if shots == 0 { 1.0 } else { branch.shots as f64 / shots as f64 };
                let part = weight * share.workers as f64;
                backend.apply(&batch, &|fraction| progress(done + fraction * part))?;
                let _span = self.comm.span("read-out").with("shots", branch.shots);
                results.read(&mut backend, &branch, weight)?;
                done += part;
            }
            if forks.len() == open_before {
                rewind(&mut backend, &mut forks, &mut log)?;
            }
            let Some(mut open) = forks.pop() else { return Ok(results) };
            let sample;
            (sample, is_own_branch) = open.outcomes.pop().expect("a fork is closed with its last outcome");
            if open.outcomes.is_empty() {
                branch = open.branch;
                branch.follow(&open.fork, sample);
            } else {
                branch = open.branch.clone();
                branch.follow(&open.fork, sample);
                forks.push(open);
            }
            segment = branch.next_segment()?;
        }
    }

    fn combine(&self, outputs: Vec<Results>) -> Result<Results, Error> {
        Results::combine(self.comm, outputs)
    }
}

/// Returns to the state at the latest open fork, from the nearest checkpoint or else from the start.
fn rewind<C: Compiler, B: Backend<C>>(
    backend: &mut B,
    forks: &mut [OpenFork<C, B>],
    log: &mut Vec<C::Batch>,
) -> Result<(), Halt> {
    let Some(latest) = forks.last_mut() else { return Ok(()) };
    log.truncate(latest.logged);
    if let Some(checkpoint) = latest.checkpoint.take_if(|_| latest.outcomes.len() == 1) {
        backend.restore_and_free(checkpoint);
    } else if latest.needs_state {
        let replay_from = match forks.iter().rev().find_map(|fork| Some((fork.checkpoint.as_ref()?, fork.logged))) {
            Some((checkpoint, logged)) => backend.restore(checkpoint).map(|()| logged)?,
            None => backend.reset().map(|()| 0)?,
        };
        log[replay_from..].iter().try_for_each(|batch| backend.apply(batch, &|_| {}))?;
    }
    Ok(())
}
