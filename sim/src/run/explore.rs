//! Walks the tree of a circuit's branches, depth first, simulating each segment once for all the shots that reach it.

use std::cmp::Reverse;

use super::branch::{Branch, Segment, Split};
use super::files::Files;
use super::readout::{Findings, Requests, divide};
use super::start::Start;
use crate::Error;
use crate::lower::{Batch, drop_final_phases};
use crate::state::{Engine, Executor, Sample, State};

/// Why a walk ended early.
pub(super) enum Halt {
    /// A branch needs this many slots, which is more than the walk was given.
    Wider(u32),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// One of several walks that divide a tree among them without talking. All follow the branches with many shots, in
/// the same order, and take turns at the branches with few and at reading the ends of the others.
#[derive(Clone, Copy)]
pub(super) struct Turns {
    /// This walk's turns are those that leave `own` when divided by `period`.
    pub own: u64,
    pub period: u64,
    /// The most shots of a branch that only one walk follows.
    pub few: u64,
}

impl Turns {
    pub const ALL: Self = Self { own: 0, period: 1, few: 0 };
}

/// What all walks of a run have in common.
pub(super) struct Task<'a> {
    pub start: Start<'a>,
    pub requests: &'a Requests,
    pub files: Files,
    pub parameters: usize,
}

/// One walk through the tree.
#[derive(Clone, Copy)]
pub(super) struct Walk<'a> {
    pub task: &'a Task<'a>,
    /// The most slots that a state may have.
    pub width: u32,
    /// How many states there is memory for beside the one in use.
    pub copies: usize,
    pub turns: Turns,
    /// Hears the fraction of the work that is done.
    pub progress: &'a dyn Fn(f64),
}

impl Walk<'_> {
    pub fn explore<E: Engine>(self, executor: &Executor<E>) -> Result<Findings, Halt> {
        Explorer { task: self.task, executor }.explore(self)
    }
}

struct Explorer<'a, E> {
    task: &'a Task<'a>,
    executor: &'a Executor<E>,
}

/// A split with ways still to take.
struct Fork<'c, E: Engine> {
    branch: Branch<'c>,
    split: Split<'c>,
    /// Each way, and whether this walk alone follows it. The way with the most shots is taken last, and needs no copy
    /// of the state while it is explored, so at most log2(shots) forks are open at once.
    ways: Vec<(Sample, bool)>,
    /// The state at the split, if there was memory for it.
    saved: Option<State<E>>,
    /// The length of the log at the split.
    depth: usize,
}

/// The states of a walk.
struct Stock<E: Engine> {
    current: State<E>,
    spare: Vec<State<E>>,
    /// How many more may be allocated.
    credit: usize,
    /// The batches from the start to `current`, for rebuilding a state that was not saved.
    log: Option<Vec<Batch>>,
}

impl<E: Engine> Explorer<'_, E> {
    fn explore(&self, Walk { width, copies, turns, progress, .. }: Walk) -> Result<Findings, Halt> {
        let (mut branch, mut segment) = (self.task.start.root.clone(), self.task.start.first.clone());
        let (executor, total) = (self.executor, branch.shots);
        let scarce = segment.split.is_some() && copies <= total.max(1).ilog2() as usize;
        let mut stock =
            Stock { current: executor.allocate()?, spare: Vec::new(), credit: copies, log: scarce.then(Vec::new) };
        self.task.files.load(executor, &mut stock.current)?;
        let (mut findings, mut forks) = (Findings::new(self.task.requests), Vec::<Fork<E>>::new());
        let mut turn = (0..).map(|turn| turn % turns.period == turns.own);
        let (mut alone, mut done) = (false, 0.0);
        loop {
            let Segment { batch, split } = segment;
            if batch.slots > width {
                return Err(Halt::Wider(batch.slots));
            }
            let open = forks.len();
            if let Some(split) = split {
                executor.apply(&mut stock.current, &batch, &|_| progress(f64::min(done, 1.0)))?;
                if let Some(log) = &mut stock.log {
                    log.push(batch);
                }
                let ways = divide(executor, &mut stock.current, &branch, &split)?.into_iter().filter_map(|way| {
                    let handed_out = !alone && way.shots <= turns.few;
                    (!handed_out || turn.next() == Some(true)).then_some((way, alone || handed_out))
                });
                let mut ways: Vec<_> = ways.collect();
                ways.sort_by_key(|(way, _)| Reverse(way.shots));
                let saved = if ways.len() > 1 && !branch.restarts_at(&split) { self.save(&mut stock)? } else { None };
                let depth = stock.log.as_ref().map_or(0, Vec::len);
                forks.extend((!ways.is_empty()).then_some(Fork { branch, split, ways, saved, depth }));
            } else if alone || turn.next() == Some(true) {
                let share = if total == 0 { 1.0 } else { branch.shots as f64 / total as f64 };
                let part = share * turns.period as f64;
                let progress = |fraction: f64| progress(f64::min(done + fraction * part, 1.0));
                self.finish(&branch, batch, &mut stock.current, share, &mut findings, &progress)?;
                done += part;
            }
            if forks.len() == open {
                self.restore(&mut forks, &mut stock)?;
            }
            let Some(mut fork) = forks.pop() else { return Ok(findings) };
            let way;
            (way, alone) = fork.ways.pop().expect("a fork is dropped with its last way");
            if fork.ways.is_empty() {
                stock.spare.extend(fork.saved);
                branch = fork.branch;
                branch.follow(&fork.split, way);
            } else {
                branch = fork.branch.clone();
                branch.follow(&fork.split, way);
                forks.push(fork);
            }
            segment = branch.segment()?;
        }
    }

    /// Runs the last segment of a branch and reads the result.
    fn finish(
        &self,
        branch: &Branch,
        mut batch: Batch,
        state: &mut State<E>,
        share: f64,
        findings: &mut Findings,
        progress: &dyn Fn(f64),
    ) -> Result<(), Error> {
        let (executor, requests) = (self.executor, self.task.requests);
        if !requests.need_phases() {
            drop_final_phases(&mut batch.ops);
        }
        let mut stages = executor.apply(state, &batch, progress)?;
        findings.read(executor, state, branch, requests, share)?;
        stages.extend(self.task.files.save(executor, state, branch.wires())?);
        if requests.gradient {
            let (terms, coefficients) = requests.objective(branch);
            findings.gradient = executor.gradient(state, stages, &terms, &coefficients, self.task.parameters)?;
        }
        Ok(())
    }

    fn save(&self, stock: &mut Stock<E>) -> Result<Option<State<E>>, Error> {
        if stock.spare.is_empty() && stock.credit > 0 {
            stock.credit -= 1;
            stock.spare.push(self.executor.allocate()?);
        }
        let mut saved = stock.spare.pop();
        saved.iter_mut().try_for_each(|saved| self.executor.copy(&stock.current, saved))?;
        Ok(saved)
    }

    /// Makes the state of the latest fork the current one, from the nearest copy or else from the start.
    fn restore(&self, forks: &mut [Fork<E>], stock: &mut Stock<E>) -> Result<(), Error> {
        let Some(Fork { branch, split, ways, saved, depth }) = forks.last_mut() else { return Ok(()) };
        stock.log.iter_mut().for_each(|log| log.truncate(*depth));
        if branch.restarts_at(split) {
            return Ok(());
        }
        if let Some(saved) = saved.as_mut().filter(|_| ways.len() == 1) {
            std::mem::swap(saved, &mut stock.current);
            return Ok(());
        }
        let mut from = 0;
        if let Some((saved, depth)) = forks.iter().rev().find_map(|fork| Some((fork.saved.as_ref()?, fork.depth))) {
            self.executor.copy(saved, &mut stock.current)?;
            from = depth;
        } else {
            self.executor.reset(&mut stock.current)?;
            self.task.files.load(self.executor, &mut stock.current)?;
        }
        if let Some(log) = &stock.log {
            for batch in &log[from..] {
                self.executor.apply(&mut stock.current, batch, &|_| {})?;
            }
        }
        Ok(())
    }
}
