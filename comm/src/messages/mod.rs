//! Point-to-point messages.

mod batch;
#[cfg(feature = "nccl")]
mod device;
mod engine;
mod in_flight;
mod observed;
mod waits;

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::MutexGuard;

use allhands_transports::lock;
use bytemuck::Pod;

use batch::{Label, Stage};
pub(crate) use engine::Engine;
use engine::Notice;
pub(crate) use in_flight::InFlight;

use crate::agreement::Element;
use crate::buffer::{Lent, OnDevice};
use crate::request::call_site;
use crate::{Buffer, BufferMut, Call, Communicator, Error, Operation, Request, Result};

/// One send or receive of an [`exchange`](Communicator::exchange). One with no peer does nothing.
pub struct Message<'a> {
    label: Label,
    data: *mut u8,
    /// A device buffer, and the size of its elements. The label then describes a message of elements with no size.
    device: (OnDevice<'a>, usize),
    buffer: PhantomData<&'a mut [u8]>,
}

impl<'a> Message<'a> {
    #[inline]
    fn new<T>(is_send: bool, count: usize, data: Lent<'a, *mut u8>, peer: Option<usize>, tag: u32) -> Self {
        let on_device = data.device.is_used();
        let element = Element { size: if on_device { 0 } else { size_of::<T>() }, ..Element::of::<T>() };
        let notice = Notice {
            is_send,
            at_most: false,
            invalid: false,
            on_device,
            has_key: false,
            tag: tag.into(),
            element: element.id,
            count,
        };
        let label = Label { peer, notice, element, sequence: 0, stage: Stage::Fresh };
        Self { label, data: data.host, device: (data.device, size_of::<T>()), buffer: PhantomData }
    }

    /// Sends `data`.
    #[inline]
    pub fn send<T: Pod>(data: &'a (impl Buffer<T> + ?Sized), to: impl Into<Option<usize>>, tag: u32) -> Self {
        let Lent { host, device } = data.input();
        Self::new::<T>(true, data.elements(), Lent { host: host.as_ptr().cast_mut(), device }, to.into(), tag)
    }

    /// Receives a message of exactly the length of `data`.
    #[inline]
    pub fn recv<T: Pod>(data: &'a mut (impl BufferMut<T> + ?Sized), from: impl Into<Option<usize>>, tag: u32) -> Self {
        let (count, Lent { host, device }) = (data.elements(), data.output());
        Self::new::<T>(false, count, Lent { host: host.as_mut_ptr(), device }, from.into(), tag)
    }
}

impl batch::Labelled for Message<'_> {
    fn label(&self) -> &Label {
        &self.label
    }
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Message").field("peer", &self.label.peer).field("notice", &self.label.notice).finish()
    }
}

#[inline]
#[track_caller]
fn call(operation: Operation) -> Call {
    Call { operation, sequence: 0, site: call_site() }
}

/// # Point-to-point calls
///
/// Sends and receives between two ranks pair up in order, per tag. Both ends learn whether the type and the count
/// fit; if not, both get the error and the message is dropped. A send therefore returns only once its receive has
/// been called, whatever its size: ranks that send to each other use [`send_recv`](Self::send_recv),
/// [`exchange`](Self::exchange) or the non-blocking forms.
impl Communicator {
    fn transfer<'a>(
        &'a self,
        mut engine: MutexGuard<'a, Engine>,
        call: Call,
        messages: &mut [Message<'_>],
    ) -> Result<usize> {
        // SAFETY: the messages borrow their buffers until after `complete`, and no user code runs in between.
        let batch = unsafe { self.core.begin(&mut engine, call, messages) };
        self.core.complete(engine, &batch, messages)
    }

    #[inline(always)]
    fn deliver(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        if let Some(key) = &self.key {
            messages.iter_mut().for_each(|message| message.label.set_key(Some(key)));
        }
        if self.core.observer.is_some() { self.deliver_observed(call, messages) } else { self.dispatch(call, messages) }
    }

    #[cold]
    fn deliver_observed(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        let _probe = self.core.probe(|| call);
        self.core.note_messages(messages, None, "");
        let count = self.dispatch(call, messages).map_err(|error| self.core.note_error(error))?;
        if messages.iter().any(|message| message.label.notice.at_most) {
            self.core.note_messages(messages, Some(count), "");
        }
        Ok(count)
    }

    #[inline(always)]
    fn dispatch(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        self.core.ensure_not_inherited(call)?;
        match messages.iter().any(|message| message.device.0.is_used()) {
            #[cfg(feature = "nccl")]
            true => self.deliver_with_devices(call, messages),
            _ => {
                let (core, mut engine) = (&*self.core, lock(&self.core.messages));
                let polls = core.pace().spins;
                // Only `recv_at_most` asks for the count, and it takes no shortcut.
                match polls > 0 && core.poison.get().is_none() && engine.shortcut(messages, polls) {
                    true => Ok(0),
                    false => self.transfer(engine, call, messages),
                }
            }
        }
    }

    /// Runs all `messages` at once, so that their order cannot deadlock, and returns the first error among them.
    /// Those that fit are delivered even if others do not. Messages passed by `&mut` can be run again.
    ///
    /// ```
    /// use allhands::Message;
    ///
    /// allhands::spawn(3, |comm| {
    ///     let (left, right) = ((comm.rank() + 2) % 3, (comm.rank() + 1) % 3);
    ///     let (own, mut from_left, mut from_right) = ([comm.rank()], [0], [0]);
    ///     comm.exchange([
    ///         Message::send(&own, left, 0),
    ///         Message::send(&own, right, 1),
    ///         Message::recv(&mut from_right, right, 0),
    ///         Message::recv(&mut from_left, left, 1),
    ///     ])
    ///     .unwrap();
    ///     assert_eq!((from_left, from_right), ([left], [right]));
    /// })?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[track_caller]
    pub fn exchange<'a>(&self, mut messages: impl AsMut<[Message<'a>]>) -> Result<()> {
        let messages = messages.as_mut();
        let outcome = self.deliver(call(Operation::Exchange), messages).map(|_| ());
        messages.iter_mut().for_each(|message| message.label.reset());
        outcome
    }

    /// Sends and receives at once, with tag 0. Either peer may be `None`, and then that half is left out.
    #[track_caller]
    pub fn send_recv<T: Pod>(
        &self,
        send: &(impl Buffer<T> + ?Sized),
        to: impl Into<Option<usize>>,
        recv: &mut (impl BufferMut<T> + ?Sized),
        from: impl Into<Option<usize>>,
    ) -> Result<()> {
        let mut messages = [Message::send(send, to, 0), Message::recv(recv, from, 0)];
        self.deliver(call(Operation::SendRecv), &mut messages).map(|_| ())
    }

    /// Sends `data`, and returns once the receiver has called for it.
    #[track_caller]
    pub fn send<T: Pod>(&self, data: &(impl Buffer<T> + ?Sized), to: usize, tag: u32) -> Result<()> {
        self.deliver(call(Operation::Send), &mut [Message::send(data, to, tag)]).map(|_| ())
    }

    /// Receives a message of exactly the length of `data`.
    #[track_caller]
    pub fn recv<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized), from: usize, tag: u32) -> Result<()> {
        self.deliver(call(Operation::Recv), &mut [Message::recv(data, from, tag)]).map(|_| ())
    }

    /// Receives a message that may be shorter than `data`, and returns its length.
    #[track_caller]
    pub fn recv_at_most<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        from: usize,
        tag: u32,
    ) -> Result<usize> {
        let mut message = Message::recv(data, from, tag);
        message.label.notice.at_most = true;
        self.deliver(call(Operation::Recv), &mut [message])
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<T: Pod>(&self, from: usize, tag: u32) -> Result<Vec<T>> {
        let call = call(Operation::Recv);
        self.core.validate_peer(call, from)?;
        Ok(self.recv_sized(call, from..from + 1, tag)?.1)
    }

    /// Receives a message of any length from any rank, and returns the sender with it. Ranks that are waiting with
    /// this tag are served in turn.
    #[track_caller]
    pub fn recv_any<T: Pod>(&self, tag: u32) -> Result<(usize, Vec<T>)> {
        self.recv_sized(call(Operation::Recv), 0..self.size(), tag)
    }

    fn recv_sized<T: Pod>(&self, call: Call, peers: Range<usize>, tag: u32) -> Result<(usize, Vec<T>), Error> {
        let _probe = self.core.probe(|| call);
        let (engine, from, notice) = self.core.await_send(call, peers, tag)?;
        let element = Element::of::<T>().id ^ self.key.as_ref().map_or(0, |key| key.digest);
        let mut data = bytemuck::zeroed_vec(if notice.element == element { notice.count } else { 0 });
        let mut messages = [Message::recv(&mut data, from, tag)];
        messages[0].label.set_key(self.key.as_deref());
        if self.core.observer.is_some() {
            self.core.note_messages(&messages, None, "");
        }
        self.transfer(engine, call, &mut messages).map_err(|error| self.core.note_error(error))?;
        Ok((from, data))
    }

    /// Starts an [`exchange`](Self::exchange) of the messages that `describe` makes from `buffers`, which are in host
    /// memory. See [`Request`].
    #[track_caller]
    pub fn start_exchange<B: Send + 'static>(
        &self,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Vec<Message<'_>>,
    ) -> Request<B> {
        let exchanging = InFlight::begin(self, call(Operation::Exchange), buffers, |buffers| {
            let mut messages = describe(buffers);
            messages.iter_mut().for_each(|message| message.label.notice.invalid = message.label.notice.on_device);
            messages
        });
        Request::of_messages(self, exchanging)
    }

    /// Starts a [`send`](Self::send). See [`Request`].
    #[track_caller]
    pub fn start_send<T: Pod, B: Deref<Target = [T]> + Send + 'static>(
        &self,
        data: B,
        to: usize,
        tag: u32,
    ) -> Request<B> {
        let sending =
            InFlight::begin(self, call(Operation::Send), data, |data| vec![Message::send(&data[..], to, tag)]);
        Request::of_messages(self, sending)
    }

    /// Starts a [`recv`](Self::recv). See [`Request`].
    #[track_caller]
    pub fn start_recv<T: Pod, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        data: B,
        from: usize,
        tag: u32,
    ) -> Request<B> {
        let receiving =
            InFlight::begin(self, call(Operation::Recv), data, |data| vec![Message::recv(&mut data[..], from, tag)]);
        Request::of_messages(self, receiving)
    }
}
