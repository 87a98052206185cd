//! Publishing beats, and waiting for them.
//!
//! In a *meeting*, each rank learns that all have published a beat, and the sum of what they said in it. Ranks that
//! are all near each other look at each other's lines. Where there are [`Domains`], each leader sums up its domain,
//! reads the other leaders' sums, and hands the total down, so that one line per domain crosses to the others.

use std::ops::Range;
use std::time::Duration;

use super::{IN_PLACE, KIND_MASK, Run, STAGED};
use crate::local::Domains;
use crate::local::segment::{Line, Opening};
use crate::sync::protocol::{Bell, MAX_LEAD};
use crate::sync::wait::wait;
use crate::{Fault, Header, Progress};

/// What some ranks said in the first beat of a round.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub header: Header,
    /// The longest send that is staged.
    pub staged: usize,
    /// Some data is read where it lies.
    pub in_place: bool,
}

/// The bit of a leader's `kind` that stands for [`Tally::in_place`]. The rest of its line reads as staged data.
const SOME_IN_PLACE: u32 = 1 << 31;

impl Tally {
    #[inline(always)]
    fn add(self, line: &Line<Opening>) -> Self {
        // SAFETY: the line has been published, and is reused only after this rank has moved on.
        let (kind, opening) = unsafe { (line.kind.get().read(), line.body.get().read()) };
        let staged = if kind & KIND_MASK == STAGED { opening.longest as usize } else { 0 };
        Self {
            header: self.header.merge(opening.header),
            staged: self.staged.max(staged),
            in_place: self.in_place | (kind & KIND_MASK == IN_PLACE) | (kind & SOME_IN_PLACE != 0),
        }
    }

    fn publish(self, line: &Line<Opening>, meeting: u32) {
        // SAFETY: the line is this leader's, and all have come to the meeting after the one in which they read it.
        unsafe {
            line.kind.get().write(STAGED | if self.in_place { SOME_IN_PLACE } else { 0 });
            line.body.get().write(Opening { header: self.header, longest: self.staged as u64 });
        }
        line.flag.set(meeting);
    }
}

impl<const PAIR: bool> Run<'_, PAIR> {
    #[inline]
    pub(super) fn publish(&mut self) {
        self.state.beat = self.state.beat.wrapping_add(1);
        self.end.segment.line(self.rank(), self.state.beat).flag.set(self.state.beat);
    }

    /// Waits until all have finished with the slot of this rank's next beat, and returns that beat. It is told whether
    /// the slot's staging space will be `filled`, and how many of the last beats this rank has left `unread`.
    #[inline(always)]
    pub(super) fn claim_slot(&mut self, filled: bool, unread: u32) -> Result<u32, Fault> {
        let (end, next) = (self.end, self.state.beat.wrapping_add(1));
        if self.state.beat.wrapping_sub(self.state.common) > MAX_LEAD {
            self.catch_up()?;
        }
        let (state, mut kind) = (&mut *self.state, 0);
        if PAIR {
            // SAFETY: the peer has published the beat, and the next to write its line is this rank.
            let kind_of = |beat| unsafe { end.segment.line(1 - end.rank, beat).kind.get().read() };
            kind = state.spaces.pass([state.beat, state.common, unread], filled, kind_of).bits();
        }
        // SAFETY: the slot is ours to write until we set its flag.
        unsafe { end.segment.line(end.rank, next).kind.get().write(kind) };
        Ok(next)
    }

    #[inline(never)]
    fn catch_up(&mut self) -> Result<(), Fault> {
        self.state.common = self.state.beat.wrapping_sub(MAX_LEAD);
        self.await_flags(self.state.common, |_| true, false)
    }

    /// Touches this rank's lines, and waits until all have. A page comes from the NUMA node that touches it first, and
    /// a peer that polled a line early would be that one.
    #[cold]
    pub(super) fn move_in(&mut self) -> Result<(), Fault> {
        let (segment, size) = (&self.end.segment, self.size());
        segment.touch_lines(self.rank());
        segment.seat(self.rank()).moved_in.set(1);
        let is_missing = |rank| segment.seat(rank).moved_in.get() == 0;
        let is_incomplete = |_| (0..size).any(is_missing);
        self.await_ranks(&segment.commons().bell, 0..size, is_missing, is_incomplete)?;
        segment.commons().bell.ring();
        Ok(())
    }

    /// Publishes a beat and waits until all have. If this rank gives its `own` tally, returns that of all.
    #[inline(always)]
    pub(super) fn meet(&mut self, own: Option<Tally>) -> Result<Tally, Fault> {
        let (end, bell) = (self.end, &self.end.segment.commons().bell);
        self.publish();
        let beat = self.state.beat;
        self.state.common = beat;
        if PAIR {
            bell.settle_and_ring();
            let line = end.segment.line(1 - end.rank, beat);
            self.await_ranks(bell, 0..1, |_| line.poll() != beat, |_| true)?;
            return Ok(if let Some(own) = own { own.add(line) } else { Tally::default() });
        }
        if let Some(domains) = end.domains() {
            return self.meet_through_leaders(domains, own);
        }
        self.meet_all(own)
    }

    #[inline(never)]
    fn meet_all(&self, own: Option<Tally>) -> Result<Tally, Fault> {
        let (end, beat) = (self.end, self.state.beat);
        self.await_flags(beat, |_| true, true)?;
        // Only the last to arrive should wake the sleepers.
        end.segment.commons().bell.ring();
        let peers = (0..self.size()).filter(|&peer| peer != end.rank);
        Ok(own.map_or(Tally::default(), |own| peers.fold(own, |tally, peer| tally.add(end.segment.line(peer, beat)))))
    }

    #[inline(never)]
    fn meet_through_leaders(&mut self, domains: &Domains, own: Option<Tally>) -> Result<Tally, Fault> {
        self.state.meetings = self.state.meetings.wrapping_add(1);
        let (rank, segment, beat, meeting) = (self.rank(), &self.end.segment, self.state.beat, self.state.meetings);
        let (runs, domain) = (domains.runs(), domains.place(rank).0);
        let (leader, turn) = (runs[domain].start, meeting as usize % 2);
        let (relay, sum_of) = (segment.relay(leader), |domain: usize| &segment.relay(runs[domain].start).sums[turn]);
        let is_missing = |rank: usize| segment.line(rank, beat).flag.get() != beat;
        // A rank of another domain may be through, and gone, before the total has come down here.
        let went_early = |gone: usize| {
            let owes_sum = || matches!(domains.place(gone), (domain, 0) if sum_of(domain).flag.get() != meeting);
            (0..self.size()).any(is_missing)
                || owes_sum()
                || (gone == leader && relay.totals[turn].flag.get() != meeting)
        };
        if rank != leader {
            relay.arrivals.ring();
            let total = &relay.totals[turn];
            self.await_ranks(&relay.results, 0..1, |_| total.flag.get() != meeting, went_early)?;
            // SAFETY: the leader has published the line, and reuses it only after this rank's next meeting.
            let header = unsafe { total.body.get().read() }.header;
            return Ok(Tally { header, ..Tally::default().add(total) });
        }
        let members = leader + 1..runs[domain].end;
        self.await_ranks(&relay.arrivals, members.clone(), is_missing, went_early)?;
        let sum = own.map_or(Tally::default(), |own| members.fold(own, |sum, rank| sum.add(segment.line(rank, beat))));
        sum.publish(sum_of(domain), meeting);
        let bell = &segment.commons().bell;
        self.await_ranks(bell, 0..runs.len(), |domain| sum_of(domain).flag.get() != meeting, went_early)?;
        bell.ring();
        let total = (0..runs.len()).filter(|&other| other != domain).fold(sum, |total, other| total.add(sum_of(other)));
        total.publish(&relay.totals[turn], meeting);
        relay.results.ring();
        Ok(total)
    }

    /// Waits until the `needed` ranks have published `beat`. If all `meet` there, any that is gone left too early.
    #[inline]
    pub(super) fn await_flags(&self, beat: u32, needed: impl Fn(usize) -> bool, meet: bool) -> Result<(), Fault> {
        let end = self.end;
        let is_missing = |rank: usize| rank != end.rank && needed(rank) && end.segment.line(rank, beat).poll() != beat;
        self.await_ranks(&end.segment.commons().bell, 0..self.size(), is_missing, |gone| meet || is_missing(gone))
    }

    /// Waits until none of `all` is missing. A rank that is gone ends the wait if it `went_early`.
    #[inline(always)]
    fn await_ranks(
        &self,
        bell: &Bell,
        mut all: Range<usize>,
        is_missing: impl Fn(usize) -> bool,
        went_early: impl Fn(usize) -> bool,
    ) -> Result<(), Fault> {
        let poll = || {
            // Looking at all flags, not only up to the first that is missing, overlaps their cache misses.
            all.start = all.clone().rev().fold(all.end, |first, next| if is_missing(next) { next } else { first });
            Ok(if all.is_empty() { Progress::Done } else { Progress::Idle })
        };
        let check = |waited| {
            let (end, ask_host) = (self.end, waited > Duration::from_millis(10));
            // A rank that has gone can publish no more, so its flag is read after its departure.
            let gone = (0..self.size()).filter(|&rank| end.departure(rank, ask_host).is_some());
            end.check(gone.filter(|&rank| went_early(rank)), ask_host)
        };
        wait(bell, self.watch, poll, check)
    }
}
