//! Pairing this rank's messages with the envelopes of one peer, in order per tag and direction.
//!
//! As in MPI, a message that is started before the peer's envelope has come waits in the *posted* queue, and an envelope
//! that comes before its message has been started waits in the *unexpected* queue.
//!
//! An envelope cannot be taken back, since the peer may have acted on it. So a receive that may be cancelled *withholds*
//! its envelope until the send's has come or it is waited for. So do later receives with its tag, to keep their order.

use std::collections::VecDeque;

use allhands_transports::{Event, Fault, Mailbox, Route, TransferId};

use super::queue::Queue;
use super::{Envelope, Message, State};
use crate::Operation;
use crate::group::Group;

/// The indices of a pair of queues, by the direction of this rank's message.
const RECEIVES: usize = 0;
pub(super) const SENDS: usize = 1;

/// An envelope of the peer's for which no message has been started.
pub(super) struct Unexpected {
    pub envelope: Envelope,
    payload: Vec<u8>,
    /// How often a receive from any rank has preferred another rank's send to this one.
    pub passed_over: u32,
}

/// The state of the messages between this rank and one other.
#[derive(Default)]
pub(super) struct Peer {
    /// Which of the engine's mailboxes reaches it, its rank there, and the longest eager payload there.
    pub mailbox: usize,
    pub address: usize,
    eager_limit: usize,
    /// It is keyed by tag, as is `withheld`.
    pub posted: [Queue; 2],
    /// The receives that withhold their envelopes. Each is younger than all posted receives with its tag.
    pub withheld: Queue,
    pub unexpected: [VecDeque<Unexpected>; 2],
    /// The rendezvous transfers under way, keyed by their serial numbers.
    pub transfers: [Queue; 2],
    /// How much the mailbox had [flushed](Mailbox::flush) when it was last asked, and the highest `flush_target` of a paired message.
    /// Envelopes of unpaired messages hold nothing up, since the peer need not take those before it has a use for them.
    pub flushed: u64,
    flush_target: u64,
    /// How many messages have been started, and how many with tag 0 have been paired.
    started: [u64; 2],
    pub paired_with_tag_zero: [u64; 2],
    /// Whether it is in the engine's list of peers to poll.
    pub is_active: bool,
}

impl Peer {
    pub fn new(mailbox: usize, address: usize, eager_limit: usize) -> Self {
        Self { mailbox, address, eager_limit, ..Self::default() }
    }

    /// Whether a message waits for an envelope or for the end of a transfer.
    #[inline]
    pub fn awaits_events(&self) -> bool {
        self.is_receiving() || !self.posted[SENDS].is_empty() || self.is_transferring()
    }

    /// Whether a receive has yet to meet its send.
    #[inline]
    pub fn is_receiving(&self) -> bool {
        !(self.posted[RECEIVES].is_empty() && self.withheld.is_empty())
    }

    #[inline]
    pub fn is_transferring(&self) -> bool {
        !self.transfers.iter().all(Queue::is_empty)
    }

    /// Whether a message waits only for the mailbox to flush.
    pub fn awaits_flush(&self) -> bool {
        self.flushed < self.flush_target
    }

    /// Its oldest send with `tag` for which no receive has been started.
    pub fn unexpected_send(&mut self, tag: u32) -> Option<&mut Unexpected> {
        self.unexpected[RECEIVES].iter_mut().find(|send| send.envelope.tag() == u64::from(tag))
    }

    /// Forgets a receive that withholds its envelope, as if it had never been started.
    pub fn cancel(&mut self, receive: &Message<'_>) {
        self.withheld.remove(receive);
        self.started[RECEIVES] -= 1;
        receive.state.set(State::NotStarted);
    }
}

/// A peer, with what it takes to move its messages.
pub(super) struct Matcher<'a> {
    pub peer: &'a mut Peer,
    pub mailbox: &'a mut dyn Mailbox,
    pub group: &'a Group,
    /// Buffers for the payloads of unexpected envelopes, kept to spare allocations.
    pub spare_payloads: &'a mut Vec<Vec<u8>>,
}

impl Matcher<'_> {
    /// Sends the envelope of `message` unless it is to be withheld, and pairs the message or queues it.
    ///
    /// # Safety
    /// Until it has finished or been cancelled, `message` is not moved, and its buffer stays borrowed.
    #[inline(always)]
    pub unsafe fn start(&mut self, message: &Message<'_>, is_cancellable: bool) -> Result<(), Fault> {
        let (peer, side, tag) = (&mut *self.peer, usize::from(message.is_send()), message.tag());
        peer.started[side] += 1;
        message.sequence.set(peer.started[side]);
        message.state.set(State::Posted);
        let unexpected = &mut peer.unexpected[side];
        if !unexpected.is_empty()
            && let Some(index) = unexpected.iter().position(|theirs| theirs.envelope.tag() == tag)
            && let Some(theirs) = unexpected.remove(index)
        {
            self.send_envelope(message)?;
            let transfer = accept(message, theirs.envelope, &theirs.payload, self.peer.eager_limit);
            self.spare_payloads.push(theirs.payload);
            return self.proceed(message, transfer);
        }
        if is_cancellable || (side == RECEIVES && peer.withheld.find(|other| other == tag).is_some()) {
            message.flush_target.set(u64::MAX);
            message.state.set(State::Withheld { is_cancellable });
            // SAFETY: the caller keeps the message in place.
            unsafe { peer.withheld.push(tag, message) };
            return Ok(());
        }
        // SAFETY: the caller keeps the message in place.
        unsafe { peer.posted[side].push(tag, message) };
        self.send_envelope(message)
    }

    /// Sends the envelope of `message`. That of a send takes the payload along if it is eager, and else the id of its transfer.
    #[inline(always)]
    fn send_envelope(&mut self, message: &Message<'_>) -> Result<(), Fault> {
        // SAFETY: the message borrows its buffer.
        let mut payload: &[u8] = if message.is_send() { unsafe { &*message.host } } else { &[] };
        let id;
        if payload.len() > self.peer.eager_limit {
            id = self.mailbox.prepare_transfer(payload, route(self.group, message));
            message.state.set(State::Offered(id));
            payload = bytemuck::bytes_of(&id);
        }
        self.mailbox.post(self.peer.address, message.envelope.get().encode(), payload)?;
        message.flush_target.set(self.mailbox.queued(self.peer.address));
        Ok(())
    }

    /// Handles one event of the mailbox, and tells whether there was one.
    #[inline(always)]
    pub fn step(&mut self) -> Result<bool, Fault> {
        let peer = &mut *self.peer;
        let (side, serial) = match self.mailbox.next(peer.address)? {
            None => return Ok(false),
            Some(Event::Moved) => return Ok(true),
            Some(Event::Sent(serial)) => (SENDS, serial),
            Some(Event::Received(serial)) => (RECEIVES, serial),
            Some(Event::Envelope(words, payload)) => {
                let envelope = Envelope::decode(words);
                let side = usize::from(!envelope.has(Envelope::SEND));
                let pairs = |&(tag, _): &(u64, _)| tag == envelope.tag();
                let withheld = || if side == RECEIVES { peer.withheld.take(pairs) } else { None };
                let Some(message) = peer.posted[side].take(pairs).or_else(withheld) else {
                    let mut kept = self.spare_payloads.pop().unwrap_or_default();
                    payload.clone_into(&mut kept);
                    peer.unexpected[side].push_back(Unexpected { envelope, payload: kept, passed_over: 0 });
                    return Ok(true);
                };
                let was_withheld = message.is_withheld();
                let transfer = accept(message, envelope, payload, peer.eager_limit);
                if was_withheld {
                    self.send_envelope(message)?;
                }
                return self.proceed(message, transfer).map(|()| true);
            }
        };
        let message = peer.transfers[side].take(|&(own, _)| own == serial).expect("only a started transfer ends");
        message.state.set(State::Delivered);
        peer.flush_target = peer.flush_target.max(message.flush_target.get());
        Ok(true)
    }

    /// Starts the `transfer` of a message that has just been paired, if it has one.
    #[inline(always)]
    fn proceed(&mut self, message: &Message<'_>, transfer: Option<(TransferId, *mut [u8])>) -> Result<(), Fault> {
        let (peer, mailbox, side) = (&mut *self.peer, &mut *self.mailbox, usize::from(message.is_send()));
        peer.paired_with_tag_zero[side] += u64::from(message.tag() == 0);
        let Some((id, data)) = transfer else {
            peer.flush_target = peer.flush_target.max(message.flush_target.get());
            return Ok(());
        };
        let (queued, route) = (mailbox.queued(peer.address), route(self.group, message));
        // SAFETY: both ends found that the envelopes agree, and the message and its buffer stay in place until the
        // transfer has ended or the mailbox has been abandoned.
        unsafe {
            peer.transfers[side].push(id.serial, message);
            match side {
                SENDS => mailbox.send(peer.address, id, data, route),
                _ => mailbox.receive(peer.address, id, data, route),
            }
        }?;
        // If that queued an acknowledgement, the peer cannot finish without it.
        if mailbox.queued(peer.address) > queued {
            message.flush_target.set(mailbox.queued(peer.address));
        }
        Ok(())
    }

    /// Posts `receive` if it is the oldest withheld one with its tag. An older one belongs to another request, which may
    /// still cancel it.
    pub fn reveal(&mut self, receive: &Message<'_>) -> Result<(), Fault> {
        let oldest = self.peer.withheld.find(|tag| tag == receive.tag());
        if !oldest.is_some_and(|oldest| std::ptr::addr_eq(oldest, receive)) {
            return Ok(());
        }
        self.peer.withheld.remove(receive);
        receive.state.set(State::Posted);
        // SAFETY: it has just left its queue, and whoever started it keeps it in place.
        unsafe { self.peer.posted[RECEIVES].push(receive.tag(), receive) };
        self.send_envelope(receive)
    }

    /// Has the mailbox send what is queued and wake the peer. Tells whether more is on its way than before.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<bool, Fault> {
        let flushed = self.mailbox.flush(self.peer.address)?;
        Ok(std::mem::replace(&mut self.peer.flushed, flushed) < flushed)
    }
}

/// Judges `message` by the envelope that it has been paired with, and copies an eager payload. For a rendezvous, it
/// gives the transfer's id and the part of the buffer to transfer.
#[inline(always)]
fn accept(
    message: &Message<'_>,
    theirs: Envelope,
    payload: &[u8],
    eager_limit: usize,
) -> Option<(TransferId, *mut [u8])> {
    let own = message.envelope.get();
    if !own.agrees_with(theirs) {
        message.state.set(State::Mismatched(theirs));
        return None;
    }
    let count = own.count().min(theirs.count());
    message.agreed_count.set(count);
    let len = message.host.len().min(count * message.data_type.size);
    let data = std::ptr::slice_from_raw_parts_mut(message.host.cast::<u8>(), len);
    if len > eager_limit {
        let id = match message.state.get() {
            State::Offered(id) => id,
            _ => bytemuck::pod_read_unaligned(payload),
        };
        message.state.set(State::Transferring);
        return Some((id, data));
    }
    if !message.is_send() {
        // SAFETY: a receive borrows its buffer mutably, and `data` is a part of it.
        unsafe { &mut *data }.copy_from_slice(payload);
    }
    message.state.set(State::Delivered);
    None
}

/// How the rendezvous transfer of `message` moves its data.
fn route(group: &Group, message: &Message<'_>) -> Route {
    let bytes = message.host.len();
    group.route(Operation::SendRecv, group.tables.all.choose(Operation::SendRecv, bytes), bytes)
}
