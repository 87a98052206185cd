//! Finding out that a group has failed, and failing it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Domains, Endpoint};
use crate::{Departure, Fault, lock};

impl Endpoint {
    /// How `rank` went, if it has. To `detect_deaths`, which no rank announces, may cost a system call.
    pub(super) fn departure(&self, rank: usize, detect_deaths: bool) -> Option<Departure> {
        let ended = detect_deaths && rank != self.rank && self.session.backend.has_ended(self.local_ranks[rank]);
        let said = self.segment.rank_state(rank).departure.get().checked_sub(1);
        said.map(|how| Departure::ALL[how as usize]).or(ended.then_some(Departure::Died))
    }

    #[inline]
    pub(super) fn check_failure(&self) -> Result<(), Fault> {
        self.segment.group_state().failure.raised_by().map_or(Ok(()), |rank| Err(self.fault_of(rank)))
    }

    #[cold]
    fn fault_of(&self, rank: usize) -> Fault {
        Fault::decode(&self.segment.rank_state(rank).fault.read())
    }

    /// Fails if the group has failed or one of `needed` is gone.
    pub(super) fn check(&self, needed: impl IntoIterator<Item = usize>, detect_deaths: bool) -> Result<(), Fault> {
        self.check_failure()?;
        let gone = |rank| self.departure(rank, detect_deaths).map(|how| (rank, how));
        let Some((rank, how)) = needed.into_iter().find_map(gone) else { return Ok(()) };
        // A rank that merely left may have done so because another crashed.
        let crash = [rank].into_iter().chain(0..self.local_ranks.len()).find_map(|rank| self.crash(rank));
        Err(crash.unwrap_or_else(|| self.session.backend.gone(self.local_ranks[rank], how)))
    }

    /// The fault for `rank`, if it has panicked or died.
    pub(super) fn crash(&self, rank: usize) -> Option<Fault> {
        let how = self.departure(rank, true).filter(|&how| how != Departure::Left)?;
        Some(self.session.backend.gone(self.local_ranks[rank], how))
    }

    pub(super) fn notify_all(&self) {
        self.segment.group_state().wakeup.notify();
        (0..self.local_ranks.len()).for_each(|rank| self.segment.rank_state(rank).wakeup.notify());
        for domain in self.domains().into_iter().flat_map(Domains::ranges) {
            self.segment.leader_cells(domain.start).arrivals.notify();
            self.segment.leader_cells(domain.start).results.notify();
        }
    }

    /// Waits until no rank uses another's memory. A process that is stopped while it writes a peer's may go on at any
    /// time, and then the buffer cannot be given back.
    fn await_peer_accesses(&self, fault: &Fault) {
        const PATIENCE: Duration = Duration::from_secs(10);
        let (backend, start, is_threads) = (&self.session.backend, Instant::now(), self.session.backend.is_threads());
        for (rank, &local_rank) in self.local_ranks.iter().enumerate() {
            // The accesses of a process end with it, but the helper threads of a rank that was a thread run on.
            while !self.segment.rank_state(rank).accesses.is_idle() && (is_threads || !backend.has_ended(local_rank)) {
                if start.elapsed() > PATIENCE && !is_threads {
                    crate::report(format_args!(
                        "{fault}; aborting: local rank {local_rank} is stuck writing a shared buffer"
                    ));
                    std::process::abort();
                }
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Raises the failure flag, and returns the first fault once no rank uses another's memory.
    #[cold]
    pub(super) fn fail(&self, fault: Fault) -> Fault {
        /// Two threads of a rank may fail at once, and must not mix their texts.
        static WRITING: Mutex<()> = Mutex::new(());
        if self.session.is_inherited() {
            return fault;
        }
        let writing = lock(&WRITING);
        if self.check_failure().is_ok() {
            self.segment.rank_state(self.rank).fault.write(&fault.encode());
        }
        self.segment.group_state().failure.raise(self.rank);
        drop(writing);
        self.notify_all();
        self.await_peer_accesses(&fault);
        self.session.reclaim();
        match self.check_failure() {
            Err(first) if self.segment.group_state().failure.raised_by() != Some(self.rank) => first,
            _ => fault,
        }
    }
}
