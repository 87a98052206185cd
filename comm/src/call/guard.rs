//! The one way through for a collective: wait for the earlier ones, agree on the signature, and run the work.

use std::sync::atomic::Ordering;

use allhands_transports::{Header, mix};
use bytemuck::Pod;

use super::callers::Callers;
use super::diagnosis::diagnose;
use super::{Communicator, Signature};
use crate::algorithms::{Executor, Work};
use crate::base::Key;
use crate::device::Views;
use crate::observe::Probe;
use crate::reduction::is_in_user_function;
use crate::{Call, Operation, Result};

/// A rank's work, or what is wrong with its arguments. A rank with bad arguments still takes part in the call, so that
/// all ranks get the error and none is left waiting.
pub(crate) type Validated<'a> = Result<Work<'a>, String>;

/// One collective call, from its start to its end. Once the ranks have agreed on it, further steps go through the
/// [`Executor`] that it derefs to.
#[derive(derive_more::DerefMut, derive_more::Deref)]
pub(crate) struct CallGuard<'a> {
    #[deref]
    #[deref_mut]
    executor: Executor<'a>,
    pub(super) callers: &'a Callers,
    pub(super) key: Option<&'a Key>,
    _probe: Probe,
}

impl Communicator {
    /// Waits for the collectives that were started earlier, and gives this one its sequence number.
    #[track_caller]
    pub(crate) fn begin_call(&self, operation: Operation) -> Result<CallGuard<'_>> {
        self.ensure_callable(operation)?;
        let guard = self.guard(operation);
        guard.group.ensure_healthy(guard.call).map(|()| guard)
    }

    /// Refuses a call that could never get the locks: in a forked child they may be held by threads that it does not have.
    #[inline(always)]
    #[track_caller]
    fn ensure_callable(&self, operation: Operation) -> Result<()> {
        if is_in_user_function() {
            return Err(self.group().invalid(Call::new(operation), "a reduction closure must not call a collective"));
        }
        if self.group().links.is_forked_child() { self.group().ensure_not_forked(Call::new(operation)) } else { Ok(()) }
    }

    #[inline(always)]
    #[track_caller]
    fn guard(&self, operation: Operation) -> CallGuard<'_> {
        let (state, group) = (&*self.state, self.group());
        self.wait_for_started();
        let workspace = state.callers.lock(&state.workspace);
        let call = Call { sequence: self.collectives_begun() + 1, ..Call::new(operation) };
        state.collectives_begun.store(call.sequence, Ordering::Relaxed);
        let (executor, _probe) = (Executor { group, call, workspace }, group.tracer.probe(call));
        CallGuard { executor, callers: &state.callers, key: self.key(), _probe }
    }

    /// Makes a collective call that is a single piece of `work` in host memory. It takes references and builds its guard in
    /// place, since moving them would cost a small collective a tenth of its time.
    #[track_caller]
    pub(crate) fn run_collective(
        &self,
        operation: Operation,
        signature: &Signature<'_>,
        work: &mut Validated<'_>,
    ) -> Result<()> {
        self.ensure_callable(operation)?;
        let mut guard = self.guard(operation);
        guard.group.ensure_healthy(guard.call)?;
        guard.run_as(operation, signature, work)
    }

    /// Makes a collective call that moves no data, and only checks that the signatures agree and all are `valid`.
    #[track_caller]
    pub(crate) fn agree(
        &self,
        operation: Operation,
        signature: Signature<'_>,
        valid: Result<(), String>,
    ) -> Result<()> {
        self.run_collective(operation, &signature, &mut valid.map(|()| Work::nothing()))
    }

    /// As [`Self::run_collective`], with `views` on a GPU in place of the buffers of `work`. Ranks agree on the host.
    #[track_caller]
    pub(crate) fn run_on_device(
        &self,
        operation: Operation,
        signature: Signature<'_>,
        mut work: Validated<'_>,
        views: Views<'_>,
    ) -> Result<()> {
        if work.as_mut().is_ok_and(|work| work.longest() > 0) {
            work = Err("one buffer is in device memory, but the other is in host memory".into());
        } else if !views.iter().flatten().all(|view| self.device().owns(view)) {
            work = Err("a buffer is not on this rank's GPU, which `gpu::context` gives".into());
        }
        let mut guard = self.begin_call(operation)?;
        guard.run(
            Signature { on_device: true, ..signature },
            work.as_ref().map(|_| Work::nothing()).map_err(String::clone),
        )?;
        self.device().collective(&mut guard, views, work.expect("ranks agree only on valid work"))
    }
}

impl CallGuard<'_> {
    /// Does `work` if all ranks' signatures agree.
    pub fn run(&mut self, signature: Signature<'_>, mut work: Validated<'_>) -> Result<()> {
        self.run_as(self.call.operation, &signature, &mut work)
    }

    /// Gathers a value from every rank if all ranks' signatures agree.
    pub fn gather<T: Pod>(&mut self, signature: Signature<'_>, own: Result<T, String>) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.group.size()];
        let mut work = own.as_ref().map_err(String::clone).map(|own| Work::all_gather(own, &mut all));
        self.run_as(Operation::AllGather, &signature, &mut work)?;
        Ok(all)
    }

    /// As [`Self::run`], on the path that the tables give for `path_of`.
    #[inline(always)]
    fn run_as(&mut self, path_of: Operation, signature: &Signature<'_>, work: &mut Validated<'_>) -> Result<()> {
        if let Some(root) = signature.root.filter(|&root| root >= self.group.size()) {
            *work = Err(format!("the root is {root}, but the last rank is {}", self.group.size() - 1));
        }
        let Some(valid) = work.as_mut().ok().filter(|_| !self.callers.needs_check()) else {
            return self.retry_or_explain(path_of, signature, work, false);
        };
        let header = self.header(signature, true);
        let agreed = self.run_if_agreed(path_of, header, valid)?;
        if agreed { Ok(()) } else { self.retry_or_explain(path_of, signature, work, true) }
    }

    #[inline(always)]
    fn header(&self, signature: &Signature<'_>, is_valid: bool) -> Header {
        let header =
            signature.header(self.call.operation, self.call.sequence, self.group.rank, self.group.size(), is_valid);
        self.key.map_or(header, |key| Header { same: mix(header.same) ^ key.digest, ..header })
    }

    /// The rest of a call whose headers have differed, or will. It is made again for as long as that is only because a
    /// rank wants to look for concurrent callers. Otherwise the ranks exchange their signatures as text, for the error.
    #[cold]
    fn retry_or_explain(
        &mut self,
        path_of: Operation,
        signature: &Signature<'_>,
        work: &mut Validated<'_>,
        has_differed: bool,
    ) -> Result<()> {
        let (work, problem) = match work {
            Ok(work) => (work, None),
            Err(problem) => (&mut Work::nothing(), Some(&**problem)),
        };
        let mut goes_on = !has_differed || self.end_callers_check(false)?;
        while goes_on {
            let checks_callers = self.callers.needs_check();
            if checks_callers {
                self.begin_callers_check()?;
            }
            let header = self.header(signature, problem.is_none() && !checks_callers);
            if self.run_if_agreed(path_of, header, work)? {
                return Ok(());
            }
            goes_on = self.end_callers_check(checks_callers)?;
        }
        let (group, call) = (self.group, self.call);
        let statement = signature.statement(call, self.key, group.size(), problem);
        let statements = group.tracer.unnoted(|| self.all_gather_text(&statement))?;
        Err(group.tracer.note_error(diagnose(group, call, &statements)))
    }
}
