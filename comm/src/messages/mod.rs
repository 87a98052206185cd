//! Point-to-point messages.
//!
//! Unlike in MPI, *both* ends of a message send the other an [`Envelope`], which says what they send or expect. Each
//! pairs the peer's envelopes with its own messages, so both learn in one trip whether type and count agree, and neither
//! waits for an acknowledgement. A short payload travels with the send's envelope (*eager*); a longer one is transferred
//! once the two ends have been paired (*rendezvous*).
//!
//! The [`matcher`] does that for one peer, the [`engine`] makes progress with all peers, and the [`Messenger`] starts
//! the messages of a call and waits for them. Blocking, non-blocking and device calls all take that one way.

pub(crate) mod engine;
mod envelope;
mod matcher;
mod messenger;
mod non_blocking;
mod observed;
mod queue;
mod waits;

use std::cell::Cell;
use std::marker::PhantomData;

use allhands_transports::{DeviceView, TransferId};

use envelope::Envelope;
pub(crate) use messenger::Messenger;
pub(crate) use non_blocking::InFlight;

use crate::Operation;
use crate::base::{DataType, Input, Key, Output, RawBuffer};
use crate::group::Group;

/// Whether a message of `bytes` with `peer` goes through shared memory. The peer finds the same.
pub(crate) fn goes_through_shared_memory(group: &Group, peer: usize, bytes: usize) -> bool {
    let (hosts, path) = (&group.topology.host_of, group.tables.all.choose(Operation::SendRecv, bytes));
    hosts.get(peer) == Some(&hosts[group.rank]) && !path.transport.is_network()
}

/// One send or receive of an [`exchange`](crate::Communicator::exchange). One with no peer does nothing.
pub struct Message<'a> {
    // The engine's queues point to the message itself, so that starting one allocates and copies nothing. From then
    // until it has finished, it must not move, and its cells are used only under the engine's lock.
    peer: Option<usize>,
    envelope: Cell<Envelope>,
    data_type: DataType,
    /// The buffer if it is in host memory, and else empty: the engine then only compares the envelopes.
    host: *mut [u8],
    device: Option<DeviceView<'a>>,
    state: Cell<State>,
    /// How many elements it moves, once it has been paired with an envelope that agrees.
    agreed_count: Cell<usize>,
    /// Its number, from 1, among this rank's sends to the peer or its receives from it. Errors show it.
    sequence: Cell<u64>,
    /// Its envelope's position in what the mailbox has queued for the peer. It cannot finish before that much has been
    /// flushed, since the peer needs the envelope too.
    flush_target: Cell<u64>,
    buffer: PhantomData<&'a mut [u8]>,
}

/// How far a message has come.
#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    NotStarted,
    /// A receive whose envelope has not been sent, so that the peer does not know of it.
    Withheld {
        is_cancellable: bool,
    },
    /// In the posted queue, with its envelope sent.
    Posted,
    /// The same for a rendezvous send, with the transfer's id that went in place of its payload.
    Offered(TransferId),
    /// Paired, and the rendezvous transfer is under way.
    Transferring,
    Delivered,
    /// Paired with this envelope, which does not agree with its own. No data is moved.
    Mismatched(Envelope),
}

impl<'a> Message<'a> {
    #[inline(always)]
    fn new<B>(is_send: bool, host: *mut [u8], buffer: RawBuffer<'a, B>, peer: Option<usize>, tag: u32) -> Self {
        let RawBuffer { data_type, count, device, .. } = buffer;
        let envelope = Envelope::new(is_send, tag, data_type, count).with(Envelope::ON_DEVICE, device.is_some()).into();
        let (state, agreed_count, sequence, flush_target, buffer) = Default::default();
        Self { peer, envelope, data_type, host, device, state, agreed_count, sequence, flush_target, buffer }
    }

    /// As [`send`](Self::send), for the [raw API](crate::raw).
    #[inline]
    pub fn send_raw(data: Input<'a>, to: impl Into<Option<usize>>, tag: u32) -> Self {
        Self::new(true, std::ptr::from_ref(data.host).cast_mut(), data, to.into(), tag)
    }

    /// As [`recv`](Self::recv), for the [raw API](crate::raw).
    #[inline]
    pub fn recv_raw(data: Output<'a>, from: impl Into<Option<usize>>, tag: u32) -> Self {
        Self::new(false, &raw mut *data.host, data, from.into(), tag)
    }

    /// Lets this receive take a shorter message too.
    pub(crate) fn at_most(self) -> Self {
        self.set_flag(Envelope::AT_MOST, true);
        self
    }

    /// Gives it the key of its call, or none.
    #[inline]
    pub(crate) fn set_key(&mut self, key: Option<&Key>) {
        self.envelope.update(|envelope| envelope.with_type(self.data_type, key));
    }

    /// Undoes what a call did to it, so that it can be part of another.
    #[inline]
    pub(crate) fn reset(&mut self) {
        self.set_key(None);
        self.set_flag(Envelope::INVALID, false);
        (self.state, self.agreed_count, self.sequence) = Default::default();
    }

    pub(crate) fn is_send(&self) -> bool {
        self.envelope.get().has(Envelope::SEND)
    }

    pub(crate) fn tag(&self) -> u64 {
        self.envelope.get().tag()
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.envelope.get().has(Envelope::ON_DEVICE)
    }

    fn is_valid(&self) -> bool {
        !self.envelope.get().has(Envelope::INVALID)
    }

    fn is_withheld(&self) -> bool {
        matches!(self.state.get(), State::Withheld { .. })
    }

    fn set_flag(&self, flag: u64, is_set: bool) {
        self.envelope.update(|envelope| envelope.with(flag, is_set));
    }

    /// A copy without the device buffer.
    ///
    /// # Safety
    /// The host buffer stays borrowed for as long as the copy is used, and only one of the two is started.
    unsafe fn host_part<'b>(&self) -> Message<'b> {
        let blank = Message::new(false, self.host, Input::empty(self.data_type), self.peer, 0);
        Message { envelope: self.envelope.clone(), ..blank }
    }
}

#[allow(dead_code, reason = "only builds for GPUs use these")]
impl<'a> Message<'a> {
    /// Gives it one of the library's own tags, which are above those of programs.
    pub(crate) fn with_tag(self, tag: u64) -> Self {
        self.envelope.update(|envelope| envelope.with_tag(tag));
        self
    }

    /// The part that the engine handles, and the peer and device buffer if it has both. A device buffer that is not
    /// `usable` makes the message invalid.
    pub(crate) fn split(
        &mut self,
        usable: impl Fn(&DeviceView<'a>) -> bool,
    ) -> (Message<'_>, Option<(usize, &mut DeviceView<'a>)>) {
        self.set_flag(Envelope::INVALID, !self.device.as_ref().is_none_or(usable));
        // SAFETY: the copy borrows `self`, and so its buffer.
        (unsafe { self.host_part() }, self.peer.zip(self.device.as_mut()))
    }
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct(if self.is_send() { "Message::send" } else { "Message::recv" });
        fields.field("peer", &self.peer).field("tag", &self.tag()).field("count", &self.envelope.get().count()).finish()
    }
}
