//! The point-to-point service of a transport. A short message is one *envelope* with its data as the payload. A long
//! one is a *transfer*: an envelope carries its id, and the data moves once both ends have agreed, as in MPI's
//! rendezvous protocol.

use crate::{Fault, Route};

/// Three words that describe a message, such as by its tag, type and count. Only the layer above reads them.
pub type Envelope = [u64; 3];

/// How many envelopes have passed between this rank and a peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct EnvelopeCounts {
    /// To the peer, whether or not they have arrived.
    pub posted: u64,
    /// From the peer.
    pub taken: u64,
}

/// Names one transfer, and says where its data is to be found. The sender makes it and posts it to the receiver.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TransferId {
    /// Tells this transfer from the sender's others.
    pub serial: u64,
    pub(crate) location: [u64; 3],
}

/// Something that happened between this rank and a peer.
#[derive(Debug)]
pub enum Event<'a> {
    /// The peer posted this envelope and payload.
    Envelope(Envelope, &'a [u8]),
    /// The transfer to the peer with this serial no longer needs its buffer.
    Sent(u64),
    /// The transfer from the peer with this serial has arrived.
    Received(u64),
    /// A transfer made progress.
    Moved,
}

/// Ordered envelopes and unordered transfers between pairs of ranks. No method waits.
pub trait Mailbox: Send {
    /// The longest payload of an envelope. It is the same on all ranks, and holds a [`TransferId`].
    ///
    /// By default there is no limit, and so no transfer. A mailbox that sets one implements [`Self::prepare_transfer`],
    /// [`Self::send`] and [`Self::receive`], and spares long messages a copy.
    fn payload_limit(&self) -> usize {
        usize::MAX
    }

    /// Queues an envelope. Envelopes to one rank arrive in order.
    fn post(&mut self, to: usize, envelope: Envelope, payload: &[u8]) -> Result<(), Fault>;

    /// Prepares a transfer of `data`.
    fn prepare_transfer(&mut self, _data: &[u8], _route: Route) -> TransferId {
        TransferId::default()
    }

    /// Starts the sending side of a transfer, once the receiver is known to start its side with the same length.
    ///
    /// # Safety
    /// `data` is what the id was made for. From when the id is posted, it stays valid and unchanged until
    /// [`Event::Sent`], until the receiver is known to decline, or until this mailbox has been
    /// [abandoned](Self::abandon).
    unsafe fn send(&mut self, _to: usize, _id: TransferId, _data: *const [u8], _route: Route) -> Result<(), Fault> {
        Err(Fault::System("this transport cannot send a message above its payload limit".into()))
    }

    /// Starts the receiving side of a transfer, before any further call of [`Self::next`].
    ///
    /// # Safety
    /// `from` posted the id for data of this length. Nothing else uses `data` until [`Event::Received`] or
    /// [`Self::abandon`].
    unsafe fn receive(&mut self, _from: usize, _id: TransferId, _data: *mut [u8], _route: Route) -> Result<(), Fault> {
        Err(Fault::System("this transport cannot receive a message above its payload limit".into()))
    }

    /// Does a bounded amount of work with `peer`, and returns the next event if there is one.
    fn next(&mut self, peer: usize) -> Result<Option<Event<'_>>, Fault>;

    /// How much has been queued for `peer` so far: envelopes, and whatever else it needs to end a transfer.
    fn queued(&self, peer: usize) -> u64 {
        self.envelope_counts(peer).posted
    }

    /// How many envelopes have been posted to `peer` and taken from it.
    fn envelope_counts(&self, peer: usize) -> EnvelopeCounts;

    /// Wakes `peer` if something has changed for it, and tells how much of what was [queued](Self::queued) has left.
    fn flush(&mut self, peer: usize) -> Result<u64, Fault>;

    /// Fails if `peer` is gone or the group has failed. It may cost a system call.
    fn check(&mut self, peer: usize) -> Result<(), Fault>;

    /// Lets go of all buffers after `fault`. The mailbox is not used again.
    fn abandon(&mut self, fault: &Fault);
}
