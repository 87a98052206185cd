//! What a stalled rank tells the others. Ranks are numbered as in the job.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::base::digest;

/// What a wait is for. It says which of a peer's [`Counts`] must rise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Kind {
    Collective,
    Shrink,
    Halo,
    /// Sends, and no receives.
    Send,
    Receive,
    /// Messages for which the peer has begun an end with another tag.
    OtherTag,
    /// The one kind that a single peer can end. The others need all of theirs.
    AnySender,
}

/// What must happen before a wait can end: the count of each peer must exceed what this rank has *seen* of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Need {
    pub comm: u64,
    pub kind: Kind,
    /// Consecutive peers of which the same has been seen, which keeps the need of a large collective short.
    runs: Vec<(Range<usize>, u64)>,
}

impl Need {
    pub fn new(comm: u64, kind: Kind, peers: impl Iterator<Item = (usize, u64)>) -> Self {
        let mut peers: Vec<_> = peers.collect();
        peers.sort_unstable();
        peers.dedup();
        let runs = peers.chunk_by(|a, b| (a.0 + 1, a.1) == *b).map(|run| (run[0].0..run[0].0 + run.len(), run[0].1));
        Self { comm, kind, runs: runs.collect() }
    }

    /// Each with what has been seen of it.
    pub fn peers(&self) -> impl Iterator<Item = (usize, u64)> {
        self.runs.iter().flat_map(|(ranks, seen)| ranks.clone().map(move |rank| (rank, *seen)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Wait {
    pub need: Need,
    /// The call, in words.
    pub text: String,
}

/// What a rank has done on one communicator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub comm: u64,
    pub has_failed: bool,
    pub collectives: u64,
    pub shrinks: u64,
    /// How many envelopes of messages, and halo exchanges, it has posted to each peer. Zeros are left out.
    pub envelopes: Vec<(usize, u64)>,
    pub halos: Vec<(usize, u64)>,
    /// How many envelopes it has taken from each peer for which it has an unmatched receive.
    pub taken: Vec<(usize, u64)>,
}

/// A deadlock that is certain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Verdict {
    /// The communicators that are to fail.
    pub comms: Vec<u64>,
    pub report: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Status {
    /// One for each stalled thread.
    pub waits: Vec<Wait>,
    pub counts: Vec<Counts>,
    /// None if another of its threads could make a call. Otherwise the ranks that could wake such a thread.
    pub wakers: Option<Vec<usize>>,
    /// The last that it has reached. It stays, since a rank may look late.
    pub verdict: Option<Verdict>,
}

fn look_up(list: &[(usize, u64)], rank: usize) -> Option<u64> {
    list.iter().find(|entry| entry.0 == rank).map(|entry| entry.1)
}

impl Status {
    fn counts_on(&self, comm: u64) -> Option<&Counts> {
        self.counts.iter().find(|counts| counts.comm == comm)
    }

    /// Whether `peer` has yet to do what `waiter` needs of it. A failed communicator holds nobody up.
    pub fn holds_up((peer, status): (usize, &Self), (waiter, own): (usize, &Self), need: &Need, seen: u64) -> bool {
        let Some(counts) = status.counts_on(need.comm) else { return false };
        match need.kind {
            Kind::Shrink => counts.shrinks <= seen,
            _ if counts.has_failed => false,
            Kind::Collective => counts.collectives <= seen,
            Kind::Halo => look_up(&counts.halos, waiter).unwrap_or(0) <= seen,
            Kind::Send | Kind::Receive | Kind::OtherTag | Kind::AnySender => {
                let posted = own.counts_on(need.comm).and_then(|own| look_up(&own.envelopes, peer)).unwrap_or(0);
                // A receive that the peer has begun may yet answer an envelope that is on its way there.
                let has_read_all = look_up(&counts.taken, waiter).is_none_or(|taken| taken >= posted);
                has_read_all && look_up(&counts.envelopes, waiter).unwrap_or(0) <= seen
            }
        }
    }

    pub fn is_shrinking(&self) -> bool {
        self.waits.iter().any(|wait| wait.need.kind == Kind::Shrink)
    }

    /// One line of text. It holds a checksum, since a reader may see it cut short or half replaced.
    pub fn encode(&self) -> String {
        let bytes = postcard::to_vec(self).unwrap_or_default();
        BASE64_STANDARD.encode([&digest(&bytes).to_le_bytes(), &bytes[..]].concat())
    }

    /// None if the line is garbled.
    pub fn decode(line: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(line).ok()?;
        let (sum, bytes) = bytes.split_first_chunk()?;
        (*sum == digest(bytes).to_le_bytes()).then(|| postcard::from_bytes(bytes).ok())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_comes_back_whole_or_not_at_all() {
        let wait = |kind| Wait {
            need: Need::new(u64::MAX, kind, [(5, 1), (0, 1), (1, 1), (2, 9)].into_iter()),
            text: "recv at größe|1.rs:4".into(),
        };
        let (envelopes, halos, taken) = (vec![(1, 2), (3, 4)], vec![(5, 6)], vec![(7, 0)]);
        let status = Status {
            waits: [Kind::Collective, Kind::AnySender].map(wait).into(),
            counts: vec![Counts { comm: 1, has_failed: true, collectives: 2, shrinks: 3, envelopes, halos, taken }],
            wakers: Some(Vec::new()),
            verdict: Some(Verdict { comms: vec![0, 7], report: "deadlock".into() }),
        };
        let line = status.encode();
        assert_eq!(Status::decode(&line), Some(status));
        assert!(line.char_indices().all(|(end, _)| Status::decode(&line[..end]).is_none()));
    }
}
