//! Running the algorithms of one call, of which there may be several.

use std::sync::MutexGuard;

use allhands_transports::{Buffers, Fault, Header, Watch};
use bytemuck::Pod;

use super::{Parts, Pattern, Work, Workspace};
use crate::base::apart;
use crate::group::deadlock::Kind;
use crate::group::{Group, WaitIn, Watchdog};
use crate::{Algorithm, Call, Error, Operation, Result};

/// Runs algorithms for one collective call. While it lives, no other collective runs on its communicator.
pub(crate) struct Executor<'a> {
    pub group: &'a Group,
    pub call: Call,
    pub workspace: MutexGuard<'a, Workspace>,
}

/// The watchdog of the collective `call`, which cannot end before all ranks have begun it.
#[inline]
fn watchdog<'a>(group: &'a Group, call: &'a Call) -> impl Watch {
    let all_ranks = |group: &Group| {
        let earlier = call.sequence.checked_sub(1)?;
        Some(group.need(Kind::Collective, (0..group.size()).map(|rank| (rank, earlier))))
    };
    Watchdog { group, call: WaitIn(call, all_ranks) }
}

impl Executor<'_> {
    pub fn watchdog(&self) -> impl Watch {
        watchdog(self.group, &self.call)
    }

    pub fn fail(&self, fault: Fault) -> Error {
        self.group.fail(self.call, fault)
    }

    /// Does `work` on the path of `operation` if all ranks' headers agree, and tells whether they did.
    #[inline(always)]
    pub fn run_if_agreed(&mut self, operation: Operation, header: Header, work: &mut Work<'_>) -> Result<bool> {
        if let Pattern::Gather { parts: parts @ Parts::Displaced(..), root: None } = work.pattern
            && self.group.tables.all.choose(operation, parts.total(self.group.size())).algorithm != Algorithm::Direct
        {
            return self.gather_packed(operation, header, work.buffers.reborrow(), parts);
        }
        let watchdog = watchdog(self.group, &self.call);
        super::run(self.group, &mut self.workspace, operation, header, work, &watchdog)
            .map_err(|fault| self.fail(fault))
    }

    /// An all-gather through a buffer with no gaps, for the algorithms that pass several ranks' parts on as one span.
    #[cold]
    fn gather_packed(
        &mut self,
        operation: Operation,
        header: Header,
        mut buffers: Buffers<'_>,
        parts: Parts<'_>,
    ) -> Result<bool> {
        let (rank, size) = (self.group.rank, self.group.size());
        let lens: Vec<usize> = (0..size).map(|rank| parts.len(rank)).collect();
        let (packed_parts, mut packed) = (Parts::Counts(&lens, 1), vec![0; parts.total(size)]);
        let own = &buffers.source()[super::flat::own_part(&buffers, parts, rank, lens[rank])];
        let mut work = Pattern::Gather { parts: packed_parts, root: None }.on(Buffers::Separate(own, &mut packed));
        let agreed = self.run_if_agreed(operation, header, &mut work)?;
        for (rank, span) in (0..size).map(packed_parts.spans()).enumerate().filter(|_| agreed) {
            buffers.target()[parts.span(rank)].copy_from_slice(&packed[span]);
        }
        Ok(agreed)
    }

    /// Does further `work` on the path of `operation`, and compares no signatures. Here and in the methods below, all ranks
    /// must be known to be at the same point of the same call.
    pub fn run_unchecked(&mut self, operation: Operation, mut work: Work<'_>) -> Result<()> {
        self.run_if_agreed(operation, Header::default(), &mut work).map(|_agreed| ())
    }

    /// Waits for all ranks.
    pub fn barrier(&mut self) -> Result<()> {
        self.run_unchecked(Operation::Barrier, Work::nothing())
    }

    /// Gathers a value from every rank.
    pub fn all_gather<T: Pod>(&mut self, own: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.group.size()];
        self.run_unchecked(Operation::AllGather, Work::all_gather(&own, &mut all))?;
        Ok(all)
    }

    /// Joins all ranks' lists, whose lengths all know.
    pub fn all_gather_v<T: Pod>(&mut self, own: &[T], lens: &[usize]) -> Result<Vec<T>> {
        let mut all = bytemuck::zeroed_vec(lens.iter().sum());
        let parts = Parts::Counts(lens, size_of::<T>());
        self.run_unchecked(Operation::AllGatherV, Pattern::Gather { parts, root: None }.on(apart(own, &mut all)))?;
        Ok(all)
    }

    /// Gathers a text from every rank.
    pub fn all_gather_text(&mut self, own: &str) -> Result<Vec<String>> {
        let lens = self.all_gather(own.len())?;
        let bytes =
            if lens.iter().all(|&len| len == 0) { Vec::new() } else { self.all_gather_v(own.as_bytes(), &lens)? };
        let spans = (0..lens.len()).map(Parts::Counts(&lens, 1).spans());
        Ok(spans.map(|span| String::from_utf8_lossy(&bytes[span]).into_owned()).collect())
    }
}

impl<'a> Work<'a> {
    /// Gathers one value from every rank in `all`.
    pub fn all_gather<T: Pod>(own: &'a T, all: &'a mut [T]) -> Self {
        Pattern::Gather { parts: Parts::Even(size_of::<T>()), root: None }.on(apart(std::slice::from_ref(own), all))
    }
}
