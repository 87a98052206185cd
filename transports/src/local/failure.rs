//! Finding out that a group has failed, and failing it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Domains, Endpoint};
use crate::{Departure, Fault, lock};

impl Endpoint {
    /// How `rank` went, if it has. Asking the host, which also finds ranks that died, may cost a system call.
    pub(super) fn departure(&self, rank: usize, ask_host: bool) -> Option<Departure> {
        let ended = ask_host && rank != self.rank && self.site.host.has_ended(self.members[rank]);
        let said = self.segment.seat(rank).departure.get().checked_sub(1);
        said.map(|how| Departure::ALL[how as usize]).or(ended.then_some(Departure::Died))
    }

    #[inline]
    pub(super) fn alarm(&self) -> Result<(), Fault> {
        self.segment.commons().alarm.raised_by().map_or(Ok(()), |rank| Err(self.fault_of(rank)))
    }

    #[cold]
    fn fault_of(&self, rank: usize) -> Fault {
        Fault::decode(&self.segment.seat(rank).fault.read())
    }

    /// Fails if the group has failed or one of `needed` is gone.
    pub(super) fn check(&self, needed: impl IntoIterator<Item = usize>, ask_host: bool) -> Result<(), Fault> {
        self.alarm()?;
        let gone = |rank| self.departure(rank, ask_host).map(|how| (rank, how));
        let Some((rank, how)) = needed.into_iter().find_map(gone) else { return Ok(()) };
        // A rank that merely left may have done so because another crashed.
        let crash = [rank].into_iter().chain(0..self.members.len()).find_map(|rank| self.crash(rank));
        Err(crash.unwrap_or_else(|| self.site.host.gone(self.members[rank], how)))
    }

    /// The fault for `rank`, if it has gone otherwise than by leaving.
    pub(super) fn crash(&self, rank: usize) -> Option<Fault> {
        let how = self.departure(rank, true).filter(|&how| how != Departure::Left)?;
        Some(self.site.host.gone(self.members[rank], how))
    }

    pub(super) fn ring_all(&self) {
        self.segment.commons().bell.ring();
        (0..self.members.len()).for_each(|rank| self.segment.seat(rank).bell.ring());
        for relay in self.domains().into_iter().flat_map(Domains::runs).map(|run| self.segment.relay(run.start)) {
            relay.arrivals.ring();
            relay.results.ring();
        }
    }

    /// Waits until no rank uses another's memory. A process that is stopped while it writes a peer's may go on at any
    /// time, and then the buffer cannot be given back.
    fn await_visitors(&self, fault: &Fault) {
        const PATIENCE: Duration = Duration::from_secs(10);
        let (host, start, is_threads) = (&self.site.host, Instant::now(), self.site.host.is_threads());
        for (rank, &member) in self.members.iter().enumerate() {
            // A process takes its visitors with it, but the helpers of a thread that has ended run on.
            while !self.segment.seat(rank).visitors.is_idle() && (is_threads || !host.has_ended(member)) {
                if start.elapsed() > PATIENCE && !is_threads {
                    crate::report(format_args!(
                        "{fault}; aborting: local rank {member} is stuck writing a shared buffer"
                    ));
                    std::process::abort();
                }
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Raises the alarm, and returns the first fault once no rank uses another's memory.
    #[cold]
    pub(super) fn fail(&self, fault: Fault) -> Fault {
        /// Two threads of a rank may fail at once, and must not mix their texts.
        static WRITING: Mutex<()> = Mutex::new(());
        if self.site.is_inherited() {
            return fault;
        }
        let writing = lock(&WRITING);
        if self.alarm().is_ok() {
            self.segment.seat(self.rank).fault.write(&fault.encode());
        }
        self.segment.commons().alarm.raise(self.rank);
        drop(writing);
        self.ring_all();
        self.await_visitors(&fault);
        self.site.reclaim();
        match self.alarm() {
            Err(first) if self.segment.commons().alarm.raised_by() != Some(self.rank) => first,
            _ => fault,
        }
    }
}
