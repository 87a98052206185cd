//! Checking that the ranks' tapes hold the same calls before a backward pass.
//!
//! The adjoints of two different calls of one shape would pass each other's checks, so the sequence numbers of the
//! forward calls are compared. Each call *links* pairs of ranks, and both ranks of a link know it by the same number.
//! One *end* of the link keeps a hash of that number and the other its negative. So the ends on all tapes sum to zero,
//! unless a call is on one rank's tape and not on its peer's.

use std::collections::HashSet;
use std::panic::Location;

use allhands_transports::{lock, mix};

use crate::call::CallGuard;
use crate::call::Signature;
use crate::{Communicator, Disagreement, Error, Operation, Result};

/// The kinds of call that are numbered separately.
#[derive(Clone, Copy)]
enum Series {
    Collectives = 1,
    Messages,
    GridExchanges,
}

/// This rank's end of a link.
struct End {
    hash: u64,
    peer: usize,
    site: &'static Location<'static>,
}

/// The ends of the calls on one tape. Each call is noted just after it has been made.
#[derive(Default)]
pub(super) struct Pairing(Vec<End>);

impl Pairing {
    /// Notes a collective. Linking its ranks in a ring is enough to show that one of them lacks it.
    #[track_caller]
    pub fn note_collective(&mut self, comm: &Communicator) {
        let (number, rank, size) = (comm.collectives_begun(), comm.rank(), comm.size());
        self.note(comm, Series::Collectives, (rank + 1) % size, true, number);
        self.note(comm, Series::Collectives, (rank + size - 1) % size, false, number);
    }

    #[track_caller]
    pub fn note_send_recv(&mut self, comm: &Communicator, to: Option<usize>, from: Option<usize>) {
        for (peer, is_send) in [(to, true), (from, false)] {
            if let Some(peer) = peer {
                let number = lock(&comm.messenger().engine).count_with_tag_zero(peer, is_send);
                self.note(comm, Series::Messages, peer, is_send, number);
            }
        }
    }

    /// Notes a halo update or a reshard, given each peer and the exchange's sequence number with that peer.
    #[track_caller]
    pub fn note_exchange(&mut self, (comm, peers): (&Communicator, Vec<(usize, u64)>)) {
        for (peer, number) in peers {
            self.note(comm, Series::GridExchanges, peer, comm.rank() < peer, number);
        }
    }

    #[track_caller]
    fn note(&mut self, comm: &Communicator, series: Series, peer: usize, is_outgoing: bool, number: u64) {
        let [from, to] = if is_outgoing { [comm.rank(), peer] } else { [peer, comm.rank()] };
        let words = [series as u64, from as u64, to as u64, number];
        let hash = words.into_iter().fold(mix(comm.group().id), |hash, word| mix(hash ^ word));
        self.0.push(End { hash: if is_outgoing { hash } else { hash.wrapping_neg() }, peer, site: Location::caller() });
    }

    /// Fails on all ranks unless their `terms` agree, all are `valid`, and every end has its partner.
    #[track_caller]
    pub fn check(&self, comm: &Communicator, signature: Signature<'_>, valid: Result<(), String>) -> Result<()> {
        let mut guard = comm.begin_call(Operation::Agree)?;
        let own = self.0.iter().map(|end| end.hash).fold(0, u64::wrapping_add);
        let total = guard.gather(signature, valid.map(|()| own))?.into_iter().fold(0, u64::wrapping_add);
        if total == 0 { Ok(()) } else { Err(self.explain(&mut guard)?) }
    }

    /// Names the ranks that have an end with no partner, and the first such call of the lowest of them.
    #[cold]
    fn explain(&self, guard: &mut CallGuard<'_>) -> Result<Error> {
        let (group, lens) = (guard.group, guard.all_gather(self.0.len())?);
        let own: Vec<u64> = self.0.iter().map(|end| end.hash).collect();
        let all: HashSet<u64> = guard.all_gather_v(&own, &lens)?.into_iter().collect();
        let describe = |End { peer, site, .. }: &End| {
            let (who, file, line) = (group.name(&[group.rank]), site.file(), site.line());
            format!("the tapes differ: that of {who} holds a call at {file}:{line}, which that of rank {peer} does not")
        };
        let own = self.0.iter().find(|end| !all.contains(&end.hash.wrapping_neg())).map(describe).unwrap_or_default();
        let texts = guard.all_gather_text(&own)?;
        let ranks: Vec<usize> = (0..texts.len()).filter(|&rank| !texts[rank].is_empty()).collect();
        let detail = ranks.first().map(|&rank| texts[rank].clone()).unwrap_or_default();
        Ok(group.tracer.note_error(Error::Mismatch { call: guard.call, what: Disagreement::Operation, ranks, detail }))
    }
}
