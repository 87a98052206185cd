//! A few short messages between ranks that arrive together, without the engine's queues.
//!
//! The notices are the usual ones. Whatever is not over after a brief spin, or does not fit, is left to the engine.

use allhands_transports::{Event, Fault};

use super::{Engine, Notice};
use crate::messages::Message;
use crate::messages::batch::Stage;

/// Matching looks at all pairs of messages.
const MOST_MESSAGES: usize = 8;
/// Other threads wait for the engine meanwhile, so this is only a few trips between cores.
const MOST_POLLS: u32 = 64;

impl Engine {
    /// Tells whether all `messages` have been delivered. Otherwise their [`Stage`]s tell what is left to do.
    #[inline(always)]
    pub(in crate::messages) fn shortcut(&mut self, messages: &mut [Message<'_>], polls: u32) -> bool {
        let limit = self.mailboxes[0].payload_limit();
        let is_plain = |Message { label, .. }: &Message<'_>| {
            let is_near = |rank: usize| {
                self.peers
                    .get(rank)
                    .is_some_and(|peer| peer.mailbox == 0 && peer.early.iter().all(|early| early.is_empty()))
            };
            label.peer.is_none_or(is_near) && label.notice.count * label.element.size <= limit && !label.notice.at_most
        };
        let is_idle = self.entries.0.is_empty() && self.fault.is_none();
        if !(is_idle && messages.len() <= MOST_MESSAGES && messages.iter().all(is_plain)) {
            return false;
        }
        match self.post_and_match(messages, polls.min(MOST_POLLS)) {
            Ok(is_over) => is_over,
            Err(fault) => {
                self.abandon(&fault);
                false
            }
        }
    }

    #[inline(always)]
    fn post_and_match(&mut self, messages: &mut [Message<'_>], polls: u32) -> Result<bool, Fault> {
        let is_last_with =
            |rank: usize, rest: &[Message<'_>]| rest.iter().all(|other| other.label.open_peer() != Some(rank));
        let (mut open, mut is_on_its_way) = (0, true);
        for index in 0..messages.len() {
            let Message { label, data, .. } = &mut messages[index];
            let Some(rank) = label.peer else { continue };
            (label.sequence, label.stage) = (self.number(rank, label.notice.is_send), Stage::Posted);
            self.peers[rank].count(label.notice, true);
            let len = if label.notice.is_send { label.notice.count * label.element.size } else { 0 };
            let (mailbox, number) = (&mut *self.mailboxes[0], self.peers[rank].number);
            // SAFETY: the message borrows its buffer.
            mailbox.post(number, label.notice.encode(), unsafe { std::slice::from_raw_parts(*data, len) })?;
            if is_last_with(rank, &messages[index + 1..]) {
                is_on_its_way &= mailbox.flush(number)? == mailbox.queued(number);
            }
            open += 1;
        }
        for _ in 0..if is_on_its_way { polls } else { 0 } {
            for index in 0..messages.len() {
                let Some(rank) = messages[index].label.open_peer() else { continue };
                let (mailbox, peer) = (&mut *self.mailboxes[0], &mut self.peers[rank]);
                // With no entries and no backlog, there are no other events.
                let Some(Event::Envelope(note, payload)) = mailbox.next(peer.number)? else { break };
                let theirs = Notice::decode(note);
                peer.count(theirs, false);
                let is_other_end = |Message { label, .. }: &&mut Message<'_>| {
                    (label.open_peer(), label.notice.tag, label.notice.is_send)
                        == (Some(rank), theirs.tag, !theirs.is_send)
                };
                let Some(own) = messages.iter_mut().find(is_other_end).filter(|own| own.label.notice.fits(theirs))
                else {
                    peer.keep(theirs, payload, &mut self.spare_payloads);
                    return Ok(false);
                };
                if theirs.is_send {
                    let len = own.label.notice.count * own.label.element.size;
                    // SAFETY: a receive borrows its buffer mutably.
                    unsafe { std::slice::from_raw_parts_mut(own.data, len) }.copy_from_slice(payload);
                }
                (own.label.stage, open) = (Stage::Delivered, open - 1);
                if is_last_with(rank, messages) {
                    mailbox.flush(peer.number)?;
                }
            }
            if open == 0 {
                break;
            }
            std::hint::spin_loop();
        }
        Ok(open == 0)
    }
}
