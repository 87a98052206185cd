//! Publishing phases, and waiting for them.
//!
//! In a *barrier*, each rank learns that all have published a phase, and gets the [`Summary`] of their cells. In the
//! flat barrier, each rank reads all cells. The two-level barrier serves ranks in several [`Domains`]: each leader
//! summarises its domain, reads the other leaders' *partial* summaries, and publishes the *total* for its domain.

use std::ops::Range;
use std::time::Duration;

use super::{ActiveRound, KIND_MASK, PULLED, STAGED};
use crate::local::Domains;
use crate::local::segment::{Cell, RoundInfo};
use crate::sync::protocol::{EventCount, MAX_LEAD};
use crate::sync::wait::wait;
use crate::{Fault, Header, Progress};

/// What several ranks published in the first phase of a round, combined.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    pub header: Header,
    /// The longest send that is staged.
    pub staged: usize,
    /// Some rank's data is pulled, so the round needs a closing barrier.
    pub any_pulled: bool,
}

/// The bit of a leader's `kind` for [`Summary::any_pulled`]. Otherwise its cell looks like that of a rank that stages.
const ANY_PULLED: u32 = 1 << 31;

impl Summary {
    #[inline(always)]
    fn add(self, cell: &Cell<RoundInfo>) -> Self {
        // SAFETY: the cell has been published, and is reused only after this rank has moved on.
        let (kind, round_info) = unsafe { (cell.kind.get().read(), cell.body.get().read()) };
        let staged = if kind & KIND_MASK == STAGED { round_info.longest as usize } else { 0 };
        Self {
            header: self.header.merge(round_info.header),
            staged: self.staged.max(staged),
            any_pulled: self.any_pulled | (kind & KIND_MASK == PULLED) | (kind & ANY_PULLED != 0),
        }
    }

    fn publish(self, cell: &Cell<RoundInfo>, barrier: u32) {
        // SAFETY: the cell is this leader's. It was last read two barriers ago, and all have entered one since.
        unsafe {
            cell.kind.get().write(STAGED | if self.any_pulled { ANY_PULLED } else { 0 });
            cell.body.get().write(RoundInfo { header: self.header, longest: self.staged as u64 });
        }
        cell.flag.set(barrier);
    }
}

impl<const PAIR: bool> ActiveRound<'_, PAIR> {
    #[inline]
    pub(super) fn publish(&mut self) {
        self.state.phase = self.state.phase.wrapping_add(1);
        self.end.segment.cell(self.rank(), self.state.phase).flag.set(self.state.phase);
    }

    /// Waits until all have finished with the slot of this rank's next phase, and returns that phase. It is told
    /// whether the slot's staging buffer will be `filled`, and how many of the last phases this rank has left `unread`.
    #[inline(always)]
    pub(super) fn claim_slot(&mut self, filled: bool, unread: u32) -> Result<u32, Fault> {
        let (end, next) = (self.end, self.state.phase.wrapping_add(1));
        if self.state.phase.wrapping_sub(self.state.published_by_all) > MAX_LEAD {
            self.catch_up()?;
        }
        let (state, mut kind) = (&mut *self.state, 0);
        if PAIR {
            // SAFETY: the peer has published the phase, and the next to write its cell is this rank.
            let kind_of = |phase| unsafe { end.segment.cell(1 - end.rank, phase).kind.get().read() };
            kind = state.pool.pass([state.phase, state.published_by_all, unread], filled, kind_of).bits();
        }
        // SAFETY: the slot is ours to write until we set its flag.
        unsafe { end.segment.cell(end.rank, next).kind.get().write(kind) };
        Ok(next)
    }

    #[inline(never)]
    fn catch_up(&mut self) -> Result<(), Fault> {
        self.state.published_by_all = self.state.phase.wrapping_sub(MAX_LEAD);
        self.await_flags(self.state.published_by_all, |_| true, false)
    }

    /// Touches this rank's cells, and waits until all have. A page comes from the NUMA node that touches it first,
    /// which would otherwise be that of a peer that polls the cell early.
    #[cold]
    pub(super) fn first_touch(&mut self) -> Result<(), Fault> {
        let (segment, size) = (&self.end.segment, self.size());
        segment.touch_cells(self.rank());
        segment.rank_state(self.rank()).has_touched_cells.set(1);
        let is_missing = |rank| segment.rank_state(rank).has_touched_cells.get() == 0;
        let is_incomplete = |_| (0..size).any(is_missing);
        self.await_ranks(&segment.group_state().wakeup, 0..size, is_missing, is_incomplete)?;
        segment.group_state().wakeup.notify();
        Ok(())
    }

    /// Publishes a phase and waits until all have. If this rank gives its `own` summary, returns that of all.
    #[inline(always)]
    pub(super) fn barrier(&mut self, own: Option<Summary>) -> Result<Summary, Fault> {
        let (end, wakeup) = (self.end, &self.end.segment.group_state().wakeup);
        self.publish();
        let phase = self.state.phase;
        self.state.published_by_all = phase;
        if PAIR {
            wakeup.serialize_and_notify();
            let cell = end.segment.cell(1 - end.rank, phase);
            self.await_ranks(wakeup, 0..1, |_| cell.poll() != phase, |_| true)?;
            return Ok(if let Some(own) = own { own.add(cell) } else { Summary::default() });
        }
        if let Some(domains) = end.domains() {
            return self.two_level_barrier(domains, own);
        }
        self.flat_barrier(own)
    }

    #[inline(never)]
    fn flat_barrier(&self, own: Option<Summary>) -> Result<Summary, Fault> {
        let (end, phase) = (self.end, self.state.phase);
        self.await_flags(phase, |_| true, true)?;
        // Notifying only after all have arrived spares sleepers a wake-up for each rank.
        end.segment.group_state().wakeup.notify();
        let peers = (0..self.size()).filter(|&peer| peer != end.rank);
        Ok(self.summarise(own, peers))
    }

    /// Adds the cells of `ranks` in the current phase to `own`. Without that, the barrier carries no summary.
    #[inline(always)]
    fn summarise(&self, own: Option<Summary>, ranks: impl Iterator<Item = usize>) -> Summary {
        let add = |summary: Summary, rank| summary.add(self.end.segment.cell(rank, self.state.phase));
        own.map_or(Summary::default(), |own| ranks.fold(own, add))
    }

    #[inline(never)]
    fn two_level_barrier(&mut self, domains: &Domains, own: Option<Summary>) -> Result<Summary, Fault> {
        self.state.barriers = self.state.barriers.wrapping_add(1);
        let (rank, segment, phase, barrier) = (self.rank(), &self.end.segment, self.state.phase, self.state.barriers);
        let (ranges, domain) = (domains.ranges(), domains.locate(rank).0);
        let (leader, turn) = (ranges[domain].start, barrier as usize % 2);
        let cells = segment.leader_cells(leader);
        let partial_of = |domain: usize| &segment.leader_cells(ranges[domain].start).partials[turn];
        let is_missing = |rank: usize| segment.cell(rank, phase).flag.get() != phase;
        // A rank of another domain may pass the barrier and leave before this domain has its total. That is no fault.
        let left_too_early = |gone: usize| {
            let owes_partial =
                || matches!(domains.locate(gone), (domain, 0) if partial_of(domain).flag.get() != barrier);
            (0..self.size()).any(is_missing)
                || owes_partial()
                || (gone == leader && cells.totals[turn].flag.get() != barrier)
        };
        if rank != leader {
            cells.arrivals.notify();
            let total = &cells.totals[turn];
            self.await_ranks(&cells.results, 0..1, |_| total.flag.get() != barrier, left_too_early)?;
            // SAFETY: the leader has published the cell, and reuses it only after this rank's next barrier.
            let header = unsafe { total.body.get().read() }.header;
            return Ok(Summary { header, ..Summary::default().add(total) });
        }
        let followers = leader + 1..ranges[domain].end;
        self.await_ranks(&cells.arrivals, followers.clone(), is_missing, left_too_early)?;
        let partial = self.summarise(own, followers);
        partial.publish(partial_of(domain), barrier);
        let wakeup = &segment.group_state().wakeup;
        self.await_ranks(wakeup, 0..ranges.len(), |domain| partial_of(domain).flag.get() != barrier, left_too_early)?;
        wakeup.notify();
        let other_domains = (0..ranges.len()).filter(|&other| other != domain);
        let total = other_domains.fold(partial, |total, other| total.add(partial_of(other)));
        total.publish(&cells.totals[turn], barrier);
        cells.results.notify();
        Ok(total)
    }

    /// Waits until the `needed` ranks have published `phase`. It fails if one of them is gone without having done so,
    /// or if any rank is gone and the wait `needs_all`.
    #[inline]
    pub(super) fn await_flags(&self, phase: u32, needed: impl Fn(usize) -> bool, needs_all: bool) -> Result<(), Fault> {
        let (end, wakeup) = (self.end, &self.end.segment.group_state().wakeup);
        let is_missing = |rank| rank != end.rank && needed(rank) && end.segment.cell(rank, phase).poll() != phase;
        self.await_ranks(wakeup, 0..self.size(), is_missing, |gone| needs_all || is_missing(gone))
    }

    /// Waits until no index in `all` is missing. It fails if a rank is gone and has `left_too_early`.
    #[inline(always)]
    fn await_ranks(
        &self,
        wakeup: &EventCount,
        mut all: Range<usize>,
        is_missing: impl Fn(usize) -> bool,
        left_too_early: impl Fn(usize) -> bool,
    ) -> Result<(), Fault> {
        let poll = || {
            // Looking at all flags, not only up to the first that is missing, overlaps their cache misses.
            all.start = all.clone().rev().fold(all.end, |first, next| if is_missing(next) { next } else { first });
            Ok(if all.is_empty() { Progress::Done } else { Progress::Idle })
        };
        let check = |waited| {
            let (end, detect_deaths) = (self.end, waited > Duration::from_millis(10));
            // A rank that has gone can publish no more, so its flag is read after its departure.
            let gone = (0..self.size()).filter(|&rank| end.departure(rank, detect_deaths).is_some());
            end.check(gone.filter(|&rank| left_too_early(rank)), detect_deaths)
        };
        wait(wakeup, self.watch, poll, check)
    }
}
