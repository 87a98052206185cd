//! What a wait for messages is waiting for: in words for a timeout's report, and as a [`Need`] to find deadlocks by.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use allhands_transports::{Backoff, Fault, Watch, lock};

use super::engine::Engine;
use super::{Message, Messenger};
use crate::group::deadlock::{Kind, Need};
use crate::group::{Group, Waiting};
use crate::{Call, Departure, Error};

/// How many messages of a call are put into words.
const MOST_SHOWN: usize = 3;

impl Messenger {
    /// A clause for an error, if `peer` has a message that would pair with this rank's but for its tag.
    pub(super) fn other_tag(&self, engine: &Engine, peer: usize, is_send: bool, tag: u64) -> Option<String> {
        let (other, end) = (engine.other_tag(peer, is_send, tag)?, if is_send { "receive" } else { "send" });
        Some(format!("{} has a pending {end} with tag {other}", self.group.world_ranks(&[peer])))
    }
}

/// The watch of the progress thread, which waits for as long as the program takes.
pub(super) struct Unlimited<'a>(pub &'a Group);

impl Watch for Unlimited<'_> {
    fn backoff(&self) -> Backoff {
        self.0.backoff()
    }

    fn check(&self, _waited: Duration) -> Result<(), Fault> {
        Ok(())
    }
}

/// A wait for the messages of a call.
pub(super) struct Awaiting<'a> {
    pub messenger: &'a Messenger,
    pub call: Call,
    pub messages: &'a [Message<'a>],
}

impl fmt::Display for Awaiting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (messenger, engine) = (self.messenger, lock(&self.messenger.engine));
        write!(f, "{}", self.call)?;
        engine.unfinished(self.messages).take(MOST_SHOWN).try_for_each(|(peer, message)| {
            let (is_send, tag) = (message.is_send(), message.tag());
            let action = if is_send { "sending to" } else { "receiving from" };
            write!(f, ", {action} {} with tag {tag}", messenger.group.world_ranks(&[peer]))?;
            messenger.other_tag(&engine, peer, is_send, tag).map_or(Ok(()), |clause| write!(f, " ({clause})"))
        })
    }
}

impl Waiting for Awaiting<'_> {
    fn need(&self, group: &Group) -> Option<Need> {
        let engine = lock(&self.messenger.engine);
        let unpaired = || engine.unfinished(self.messages).filter(|(_, message)| engine.agreed_len(message).is_none());
        let kind = if unpaired().any(|(peer, own)| engine.other_tag(peer, own.is_send(), own.tag()).is_some()) {
            Kind::OtherTag
        } else if unpaired().all(|(_, message)| message.is_send()) {
            Kind::Send
        } else {
            Kind::Receive
        };
        Some(group.need(kind, unpaired().map(|(peer, _)| (peer, engine.envelope_counts(peer).taken))))
    }
}

/// A blocking probe: a wait for one of `peers` to send a message of any length.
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
        if is_deserted || peers.iter().any(|&peer| engine.peer(peer).unexpected_send(self.tag).is_some()) {
            return None;
        }
        let kind = match self.peers.len() {
            1 if self.other_tag(&engine).is_some() => Kind::OtherTag,
            1 => Kind::Receive,
            _ => Kind::AnySender,
        };
        Some(group.need(kind, peers.into_iter().map(|peer| (peer, engine.envelope_counts(peer).taken))))
    }
}
