//! The program's access to the timeline and the counters.

use std::fmt::Display;

use crate::call::Signature;
use crate::{Communicator, Counters, Operation, Result, Span, Summary, Traffic};

impl Communicator {
    /// Begins a span on this rank's timeline. It is a local call, which does nothing unless `ALLHANDS_TRACE` is set.
    ///
    /// ```
    /// # let (comm, step) = (allhands::init()?, 7);
    /// let _solving = comm.span("solve").with("step", step);
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[inline]
    pub fn span(&self, name: impl Display) -> Span {
        self.group().tracer.span(name)
    }

    /// This rank's totals for `operation` so far, on all its communicators. It is a local call.
    ///
    /// There are none unless [`Builder::count`](crate::Builder::count), `ALLHANDS_SUMMARY` or `ALLHANDS_TRACE` asks
    /// for them.
    pub fn counters(&self, operation: Operation) -> Option<Counters> {
        Some(self.group().tracer.counters()?.counters(operation))
    }

    /// The [`counters`](Self::counters) of all ranks, if there are any. It is collective.
    #[track_caller]
    pub fn summary(&self) -> Result<Option<Summary>> {
        let Some(own) = self.group().tracer.counters() else { return Ok(None) };
        let all = self.begin_call(Operation::Agree)?.gather(Signature::NONE.with_form("the summary"), Ok(own))?;
        let hosts = (0..self.size()).map(|rank| self.group().placement(rank).hostname.clone());
        Ok(Some(Summary::new(all, hosts.collect())))
    }

    /// The rounds and bytes that this rank's collectives on this communicator have taken, which show what an algorithm
    /// costs on any machine. It is a local call. Counting begins with the first call of it.
    pub fn traffic(&self) -> Traffic {
        *allhands_transports::lock(self.group().traffic.get_or_init(Default::default))
    }
}
