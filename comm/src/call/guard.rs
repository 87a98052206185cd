//! The one way through for a collective: validate, describe, agree, pick a path, run.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;

use allhands_transports::{Buffers, Fault, Header, mix};
use bytemuck::Pod;

use crate::agreement::{Terms, diagnose};
use crate::algorithms::{self, Parts, Work, Workspace};
use crate::buffer::{OnDevice, Place};
use crate::communicator::Core;
use crate::key::Key;
use crate::observe::Probe;
use crate::watch::{Collective, Vigil};
use crate::{Call, Communicator, Error, Operation, Result};

/// A rank's work, or what is wrong with its arguments.
pub(crate) type Validated<'a> = std::result::Result<Work<'a>, String>;

/// The right to run one collective call, which may take several exchanges.
pub(crate) struct Turn<'a> {
    pub core: &'a Core,
    pub call: Call,
    pub key: Option<&'a Key>,
    state: MutexGuard<'a, (u64, Workspace)>,
    _probe: Probe,
}

impl Communicator {
    /// Waits for the collectives that were called earlier.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn turn(&self, operation: Operation) -> Result<Turn<'_>> {
        let core = &*self.core;
        let mut call = Call { operation, sequence: 0, site: crate::request::call_site() };
        if crate::reduction::is_in_closure() {
            let detail = "a reduction closure must not call a collective".into();
            return Err(Error::InvalidArgument { call, rank: core.rank, detail });
        }
        // In a forked child, the locks below may be held by threads that it does not have.
        core.ensure_not_inherited(call)?;
        self.follow_started(call.site);
        let mut state = core.callers.lock(&core.collectives);
        state.0 += 1;
        call.sequence = state.0;
        core.collectives_begun.store(call.sequence, Ordering::Relaxed);
        let _probe = core.probe(|| call);
        core.ensure_healthy(call)?;
        Ok(Turn { core, call, key: self.key.as_deref(), state, _probe })
    }

    /// Makes a call that is a single piece of work.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn collective(&self, operation: Operation, terms: Terms<'_>, mut work: Validated<'_>) -> Result<()> {
        self.take_turn(operation, &terms, &mut work)
    }

    /// As [`Self::collective`], for a call whose buffers may be on a GPU. If they are, those of `work` are empty.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn collective_in(
        &self,
        place: Place<'_>,
        operation: Operation,
        terms: Terms<'_>,
        work: Validated<'_>,
    ) -> Result<()> {
        match place.iter().any(OnDevice::is_used) {
            #[cfg(feature = "nccl")]
            true => self.device_collective(place, operation, terms, work),
            _ => self.collective(operation, terms, work),
        }
    }

    /// Moving the terms and the work from call to call would cost more than a small collective.
    #[track_caller]
    fn take_turn(&self, operation: Operation, terms: &Terms<'_>, work: &mut Validated<'_>) -> Result<()> {
        self.turn(operation)?.run_as(operation, terms, work)
    }
}

impl<'a> Turn<'a> {
    /// The turn of a communicator that the program does not have yet. It takes no number from the program's calls.
    #[cfg(feature = "nccl")]
    #[track_caller]
    pub fn before_all(core: &'a Core, operation: Operation) -> Self {
        let call = Call { operation, sequence: 0, site: crate::request::call_site() };
        Self { core, call, key: None, state: core.callers.lock(&core.collectives), _probe: core.probe(|| call) }
    }

    #[inline]
    pub fn watch(&self) -> Vigil<'a, Collective> {
        Vigil { core: self.core, call: Collective(self.call) }
    }

    pub fn fail(&self, fault: Fault) -> Error {
        self.core.fail(self.call, fault)
    }

    /// Does `work` if all ranks' terms agree.
    pub fn run(&mut self, terms: Terms<'_>, mut work: Validated<'_>) -> Result<()> {
        self.run_as(self.call.operation, &terms, &mut work)
    }

    /// As [`Self::run`], on the path of another operation.
    #[inline(always)]
    fn run_as(&mut self, path: Operation, terms: &Terms<'_>, work: &mut Validated<'_>) -> Result<()> {
        let (core, call, key) = (self.core, self.call, self.key);
        if let Some(root) = terms.root.filter(|&root| root >= core.size()) {
            *work = Err(format!("the root is {root}, but the last rank is {}", core.size() - 1));
        }
        let header = |is_valid| {
            let header = terms.header(call.operation, call.sequence, core.rank, core.size(), is_valid);
            key.map_or(header, |key| Header { same: mix(header.same) ^ key.digest, ..header })
        };
        let (work, problem) = match work {
            Ok(work) => (work, None),
            Err(problem) => (&mut Work::Nothing, Some(&**problem)),
        };
        loop {
            let checks_callers = core.callers.needs_check();
            if checks_callers {
                self.begin_check()?;
            }
            if self.execute(path, header(problem.is_none() && !checks_callers), work)? {
                return Ok(());
            }
            if !self.end_check(checks_callers)? {
                return Err(self.explain(terms, problem)?);
            }
        }
    }

    #[inline(always)]
    fn execute(&mut self, operation: Operation, header: Header, work: &mut Work<'_>) -> Result<bool> {
        let watch = self.watch();
        algorithms::run(self.core, &mut self.state.1, operation, header, work, &watch).map_err(|fault| self.fail(fault))
    }

    #[cold]
    fn explain(&mut self, terms: &Terms<'_>, problem: Option<&str>) -> Result<Error> {
        self.core.note_disagreement();
        let statement = terms.statement(self.call, self.key, self.core.size(), problem);
        let lens = self.share(statement.len())?;
        let bytes = self.share_lists(statement.as_bytes(), &lens)?;
        let text = |span| String::from_utf8_lossy(&bytes[span]).into_owned();
        let statements: Vec<String> = (0..lens.len()).map(Parts::Counts(&lens, 1).spans()).map(text).collect();
        Ok(self.core.note_error(diagnose(self.core, self.call, &statements)))
    }

    /// Does further work of a call that all ranks have agreed on, on the path of `operation`.
    pub fn then(&mut self, operation: Operation, mut work: Work<'_>) -> Result<()> {
        self.execute(operation, Header::default(), &mut work).map(|_agreed| ())
    }

    /// Gathers a value from every rank if all ranks' terms agree.
    pub fn gather<T: Pod>(&mut self, terms: Terms<'_>, own: std::result::Result<T, String>) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.core.size()];
        let mut work = own.as_ref().map_err(String::clone).map(|own| gather_one(own, &mut all));
        self.run_as(Operation::AllGather, &terms, &mut work)?;
        Ok(all)
    }

    /// Gathers a value from every rank, once all have agreed on the call.
    pub fn share<T: Pod>(&mut self, own: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.core.size()];
        self.then(Operation::AllGather, gather_one(&own, &mut all))?;
        Ok(all)
    }

    /// Joins all ranks' lists, whose lengths all know, once all have agreed on the call.
    pub fn share_lists<T: Pod>(&mut self, own: &[T], lens: &[usize]) -> Result<Vec<T>> {
        let mut all = bytemuck::zeroed_vec(lens.iter().sum());
        let parts = Parts::Counts(lens, size_of::<T>());
        self.then(Operation::AllGatherV, Work::Gather { buffers: apart(own, &mut all), parts, root: None })?;
        Ok(all)
    }
}

fn gather_one<'a, T: Pod>(own: &'a T, all: &'a mut [T]) -> Work<'a> {
    Work::Gather { buffers: apart(std::slice::from_ref(own), all), parts: Parts::Even(size_of::<T>()), root: None }
}

/// The bytes of a slice. Unlike `cast_slice`, it takes elements of no size too.
#[inline]
pub(crate) fn bytes<T: Pod>(data: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(data).unwrap_or_default()
}

#[inline]
pub(crate) fn bytes_mut<T: Pod>(data: &mut [T]) -> &mut [u8] {
    bytemuck::try_cast_slice_mut(data).unwrap_or_default()
}

#[inline]
pub(crate) fn apart<'a, T: Pod>(send: &'a [T], recv: &'a mut [T]) -> Buffers<'a> {
    Buffers::Apart(bytes(send), bytes_mut(recv))
}

#[inline]
pub(crate) fn in_place<T: Pod>(data: &mut [T]) -> Buffers<'_> {
    Buffers::InPlace(bytes_mut(data))
}
