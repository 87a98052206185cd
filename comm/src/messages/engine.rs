//! The progress engine: the messages of one communicator with all its peers. No method waits.
//!
//! The first fault ends the engine for good. It lets go of all messages, which then count as finished.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use allhands_transports::{EnvelopeCounts, Fault, Link as _, Mailbox};

use super::matcher::{Matcher, Peer, SENDS};
use super::{Envelope, Message, State};
use crate::group::Group;

/// How many events of one peer are handled before the others get their turn. Those of a transfer copy a lot of data.
const EVENTS_PER_POLL: usize = 8;
const EVENTS_PER_POLL_IN_TRANSFER: usize = 2;

/// The messages of a request that was dropped, and the buffers that must outlive them.
pub(super) type Orphan = (Vec<Message<'static>>, Box<dyn Send>);

pub(crate) struct Engine {
    /// That of this host, and that of the network if there is one.
    mailboxes: Vec<Box<dyn Mailbox>>,
    peers: Vec<Peer>,
    /// The peers that have unfinished messages. Only they are polled.
    active: Vec<usize>,
    spare_payloads: Vec<Vec<u8>>,
    pub(super) orphans: Vec<Orphan>,
    fault: Option<Fault>,
    group: Arc<Group>,
}

// SAFETY: the queued messages and their buffers, which hold plain data, are used only under the engine's lock.
unsafe impl Send for Engine {}

impl Engine {
    pub(super) fn new(group: Arc<Group>) -> Self {
        let network = group.links.network.as_ref().map(|link| link.mailbox());
        let mailboxes: Vec<_> = [group.links.host().mailbox()].into_iter().chain(network).collect();
        let peers = (0..group.size()).map(|rank| {
            let is_on_host = rank == group.rank || super::goes_through_shared_memory(&group, rank, 0);
            let (mailbox, address) = if is_on_host { (0, group.topology.position[rank]) } else { (1, rank) };
            Peer::new(mailbox, address, mailboxes[mailbox].payload_limit())
        });
        let (peers, active, spare_payloads, orphans) = (peers.collect(), Vec::new(), Vec::new(), Vec::new());
        Self { mailboxes, peers, active, spare_payloads, orphans, fault: None, group }
    }

    /// Does `action` with the matcher for `rank`, unless the engine has failed. A fault of `action` fails it.
    #[inline(always)]
    pub(super) fn with_peer<T: Default>(
        &mut self,
        rank: usize,
        action: impl FnOnce(&mut Matcher) -> Result<T, Fault>,
    ) -> T {
        if self.fault.is_some() {
            return T::default();
        }
        let (peer, spare_payloads) = (&mut self.peers[rank], &mut self.spare_payloads);
        let mailbox = &mut *self.mailboxes[peer.mailbox];
        action(&mut Matcher { peer, mailbox, group: &self.group, spare_payloads }).unwrap_or_else(|fault| {
            self.abandon(&fault);
            T::default()
        })
    }

    /// Starts `message` with the peer `rank`.
    ///
    /// # Safety
    /// As for [`Matcher::start`].
    #[inline(always)]
    pub(super) unsafe fn start(&mut self, rank: usize, message: &Message<'_>, is_cancellable: bool) {
        if !std::mem::replace(&mut self.peers[rank].is_active, true) {
            self.active.push(rank);
        }
        // SAFETY: the caller vouches for the message.
        self.with_peer(
            rank,
            #[inline(always)]
            |matcher| unsafe { matcher.start(message, is_cancellable) },
        );
    }

    /// Does a bounded amount of work with each active peer, and tells whether anything happened.
    #[inline]
    pub(super) fn progress(&mut self) -> bool {
        let mut has_moved = false;
        for index in (0..self.active.len()).rev() {
            let rank = self.active[index];
            let is_over = self.with_peer(rank, |matcher| {
                let mut events = 0;
                while events < EVENTS_PER_POLL && matcher.peer.awaits_events() && matcher.step()? {
                    events += 1;
                    if events >= EVENTS_PER_POLL_IN_TRANSFER && matcher.peer.is_transferring() {
                        break;
                    }
                }
                has_moved |= matcher.flush()? || events > 0;
                match (matcher.peer.awaits_events(), matcher.peer.awaits_flush()) {
                    (true, _) => {}
                    // What found no room in the mailbox is moved on only by asking for an event.
                    (false, true) => has_moved |= matcher.step()?,
                    (false, false) => matcher.peer.is_active = false,
                }
                Ok(!matcher.peer.is_active)
            });
            if is_over {
                self.active.swap_remove(index);
            }
        }
        has_moved
    }

    pub(super) fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Whether all messages have finished, as of the last [`Self::progress`].
    pub(super) fn is_idle(&self) -> bool {
        self.active.is_empty() || self.fault.is_some()
    }

    /// Whether `message` has been delivered or found not to agree, and its peer is sure to learn the same.
    #[inline]
    pub(super) fn has_verdict(&self, message: &Message<'_>) -> bool {
        matches!(message.state.get(), State::Delivered | State::Mismatched(_))
            && message.peer.is_some_and(|rank| message.flush_target.get() <= self.peers[rank].flushed)
    }

    /// Whether the engine has let go of `message`.
    #[inline]
    fn is_finished(&self, message: &Message<'_>) -> bool {
        self.has_verdict(message) || matches!(message.state.get(), State::NotStarted) || self.fault.is_some()
    }

    /// Removes the finished messages from the front of `rest`, and tells whether that was all of them.
    #[inline]
    pub fn skip_finished(&self, rest: &mut &[Message<'_>]) -> bool {
        *rest = &rest[rest.iter().take_while(|message| self.is_finished(message)).count()..];
        rest.is_empty()
    }

    /// Those of `messages` that have not finished, with their peers.
    pub fn unfinished<'a>(&self, messages: &'a [Message<'a>]) -> impl Iterator<Item = (usize, &'a Message<'a>)> {
        messages.iter().filter_map(|message| Some((message.peer.filter(|_| !self.is_finished(message))?, message)))
    }

    /// Fails if one of `messages` is unfinished and its peer is gone.
    pub fn check_messages(&mut self, messages: &[Message<'_>]) -> Result<(), Fault> {
        (0..self.active.len()).try_for_each(|index| {
            let is_awaited = self.unfinished(messages).any(|(peer, _)| peer == self.active[index]);
            if is_awaited { self.check_peer(self.active[index]) } else { Ok(()) }
        })
    }

    /// The peers with an unfinished send or an unflushed envelope, each with the tag of a send that is still queued.
    pub(super) fn unfinished_sends(&self) -> impl Iterator<Item = (usize, Option<u64>)> {
        self.active.iter().filter(|_| self.fault.is_none()).filter_map(|&rank| {
            let peer = &self.peers[rank];
            let send = [&peer.transfers, &peer.posted].iter().find_map(|queues| queues[SENDS].find(|_| true));
            (send.is_some() || peer.awaits_flush()).then(|| (rank, send.map(Message::tag)))
        })
    }

    /// Fails if `rank` is gone. It may cost a system call.
    pub fn check_peer(&mut self, rank: usize) -> Result<(), Fault> {
        self.mailboxes[self.peers[rank].mailbox].check(self.peers[rank].address)
    }

    /// How many bytes `message` moves, once it has been paired. It is 0 if the two ends do not agree.
    pub fn agreed_len(&self, message: &Message<'_>) -> Option<usize> {
        let is_paired = matches!(message.state.get(), State::Transferring | State::Delivered | State::Mismatched(_));
        is_paired.then(|| message.agreed_count.get() * message.data_type.size)
    }

    /// Chooses an unexpected send with `tag` from one of `ranks`. It is the one that has been passed over most often,
    /// so no peer is served twice while another waits.
    pub(super) fn choose_send(&mut self, ranks: Range<usize>, tag: u32) -> Option<(usize, Envelope)> {
        let waiting = ranks.clone().zip(&mut self.peers[ranks]).filter_map(|(rank, peer)| {
            let send = peer.unexpected_send(tag)?;
            send.passed_over += 1;
            Some((send.passed_over, rank, send.envelope))
        });
        waiting.min_by_key(|send| Reverse(send.0)).map(|(_, rank, envelope)| (rank, envelope))
    }

    pub(super) fn peer(&mut self, rank: usize) -> &mut Peer {
        &mut self.peers[rank]
    }

    /// The tag of the oldest unexpected envelope of `rank` that would pair with a message but for its `tag`. The
    /// library's own tags do not count.
    pub(super) fn other_tag(&self, rank: usize, is_send: bool, tag: u64) -> Option<u32> {
        let tags = self.peers[rank].unexpected[usize::from(is_send)].iter().map(|theirs| theirs.envelope.tag());
        tags.filter(|&other| other != tag).find_map(|other| other.try_into().ok())
    }

    /// How many sends to `rank`, or receives from it, with tag 0 have been paired. Both ends give a message the same
    /// number by this count. They need not by its `sequence`, since messages with different tags overtake each other.
    pub fn count_with_tag_zero(&self, rank: usize, is_send: bool) -> u64 {
        self.peers[rank].paired_with_tag_zero[usize::from(is_send)]
    }

    /// Whether a receive from `rank` has yet to meet its send.
    pub fn is_receiving(&self, rank: usize) -> bool {
        self.peers[rank].is_receiving()
    }

    /// How many envelopes have been sent to `rank` and taken from it. Deadlocks are found by these counts.
    pub fn envelope_counts(&self, rank: usize) -> EnvelopeCounts {
        self.mailboxes[self.peers[rank].mailbox].envelope_counts(self.peers[rank].address)
    }

    /// Takes out the orphans that have finished. The caller unlocks the engine before it drops them, since the drop
    /// of a buffer is the program's code.
    pub(super) fn finished_orphans(&mut self) -> Vec<Orphan> {
        let mut orphans = std::mem::take(&mut self.orphans);
        let finished = orphans.extract_if(.., |orphan| self.skip_finished(&mut &orphan.0[..])).collect();
        self.orphans = orphans;
        finished
    }

    /// Ends the engine as this rank leaves. Unpaired receives need not fail the group, since no peer touches them.
    pub(super) fn close(&mut self, fault: &Fault) {
        if self.unfinished_sends().next().is_some() || self.peers.iter().any(Peer::is_transferring) {
            self.abandon(fault);
        }
        self.forget_messages(fault);
    }

    /// Fails the mailboxes, so that no peer touches this rank's buffers any more, and ends the engine.
    #[cold]
    pub fn abandon(&mut self, fault: &Fault) {
        if self.fault.is_none() {
            self.mailboxes.iter_mut().for_each(|mailbox| mailbox.abandon(fault));
            self.forget_messages(fault);
        }
    }

    fn forget_messages(&mut self, fault: &Fault) {
        self.peers.iter_mut().for_each(|peer| (peer.posted, peer.withheld, peer.transfers) = Default::default());
        self.fault.get_or_insert_with(|| fault.clone());
    }
}
