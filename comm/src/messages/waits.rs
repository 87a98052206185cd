//! What a wait for messages is for, in words and as a need.

use std::fmt;
use std::ops::Range;

use allhands_transports::lock;

use super::Messenger;
use super::batch::Batch;
use super::engine::Engine;
use crate::group::deadlock::{Kind, Need};
use crate::group::{Group, Waiting};
use crate::{Call, Departure, Error};

/// How many messages of a call are put into words.
const MOST_SHOWN: usize = 3;

impl Messenger {
    /// A clause on a pending end of `peer` that would match ours but for its tag, if there is one.
    pub(super) fn other_tag(&self, engine: &Engine, peer: usize, is_send: bool, tag: u64) -> Option<String> {
        let (other, end) = (engine.other_tag(peer, is_send, tag)?, if is_send { "receive" } else { "send" });
        Some(format!("{} has a pending {end} with tag {other}", self.group.world_ranks(&[peer])))
    }
}

/// A wait for the end of a batch.
pub(super) struct Awaiting<'a>(pub &'a Messenger, pub &'a Batch);

impl fmt::Display for Awaiting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (group, engine) = (&self.0.group, lock(&self.0.engine));
        write!(f, "{}", self.1.call)?;
        engine.unfinished(self.1.ids.clone()).take(MOST_SHOWN).try_for_each(|(_, half)| {
            let (is_send, tag) = (half.notice.is_send, half.notice.tag);
            let action = if is_send { "sending to" } else { "receiving from" };
            write!(f, ", {action} {} with tag {tag}", group.world_ranks(&[half.peer]))?;
            self.0.other_tag(&engine, half.peer, is_send, tag).map_or(Ok(()), |clause| write!(f, " ({clause})"))
        })
    }
}

impl Waiting for Awaiting<'_> {
    fn need(&self, group: &Group) -> Option<Need> {
        let engine = lock(&self.0.engine);
        let halves: Vec<_> = engine.unmatched(self.1.ids.clone()).collect();
        let kind =
            if halves.iter().any(|half| engine.other_tag(half.peer, half.notice.is_send, half.notice.tag).is_some()) {
                Kind::OtherTag
            } else if halves.iter().all(|half| half.notice.is_send) {
                Kind::Send
            } else {
                Kind::Receive
            };
        Some(group.need(kind, halves.iter().map(|half| (half.peer, engine.notices(half.peer).taken))))
    }
}

/// A wait for one of `peers` to send a message of any length.
pub(super) struct Probing<'a> {
    pub messenger: &'a Messenger,
    pub call: Call,
    pub peers: Range<usize>,
    pub tag: u32,
}

impl Probing<'_> {
    /// Adds what this wait knows to its `error`. A receive from any rank fails for want of all, and is no one's fault.
    pub fn explain(&self, mut error: Error) -> Error {
        if let Error::RankLost { how: Departure::Left, detail, .. } = &mut error
            && self.peers.len() > 2
            && self.gone().len() + 1 == self.peers.len()
        {
            *detail = format!("no rank can send any more, since all others have left {}", self.messenger.group.title());
        }
        error.noting(self.other_tag(&lock(&self.messenger.engine)))
    }

    fn other_tag(&self, engine: &Engine) -> Option<String> {
        self.peers.clone().find_map(|peer| self.messenger.other_tag(engine, peer, false, self.tag.into()))
    }

    fn gone(&self) -> Vec<usize> {
        self.peers.clone().filter(|&peer| self.messenger.group.links.widest().is_gone(peer)).collect()
    }
}

impl fmt::Display for Probing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (group, gone) = (&self.messenger.group, self.gone());
        let source = if self.peers.len() == 1 { group.world_ranks(&[self.peers.start]) } else { "any rank".into() };
        write!(f, "{}, receiving from {source} with tag {}", self.call, self.tag)?;
        if !gone.is_empty() {
            write!(f, " ({} {} left)", group.world_ranks(&gone), if gone.len() == 1 { "has" } else { "have" })?;
        }
        self.other_tag(&lock(&self.messenger.engine)).map_or(Ok(()), |clause| write!(f, " ({clause})"))
    }
}

impl Waiting for Probing<'_> {
    fn need(&self, group: &Group) -> Option<Need> {
        let (gone, mut engine) = (self.gone(), lock(&self.messenger.engine));
        let peers: Vec<usize> = self.peers.clone().filter(|peer| !gone.contains(peer)).collect();
        // The wait is about to end if there is a message, and to fail if all the others have left.
        let is_deserted = !gone.is_empty() && peers.iter().all(|&peer| peer == group.rank);
        if is_deserted || peers.iter().any(|&peer| engine.has_waiting_send(peer, self.tag)) {
            return None;
        }
        let kind = match self.peers.len() {
            1 if self.other_tag(&engine).is_some() => Kind::OtherTag,
            1 => Kind::Receive,
            _ => Kind::AnySender,
        };
        Some(group.need(kind, peers.into_iter().map(|peer| (peer, engine.notices(peer).taken))))
    }
}
