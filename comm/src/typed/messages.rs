//! Point-to-point calls.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::raw::{self, DataType, Output};
use crate::{Buffer, BufferMut, Communicator, Message, Operation, Request, Result};

impl<'a> Message<'a> {
    /// Sends `data`.
    #[inline]
    pub fn send<T: Pod>(data: &'a (impl Buffer<T> + ?Sized), to: impl Into<Option<usize>>, tag: u32) -> Self {
        Self::send_raw(data.input(), to, tag)
    }

    /// Receives a message of exactly the length of `data`.
    #[inline]
    pub fn recv<T: Pod>(data: &'a mut (impl BufferMut<T> + ?Sized), from: impl Into<Option<usize>>, tag: u32) -> Self {
        Self::recv_raw(data.output(), from, tag)
    }
}

/// # Point-to-point calls
///
/// Sends and receives between two ranks pair up in order, per tag. Both ends learn whether the type and the count
/// fit; if not, both get the error and the message is dropped. A send therefore returns only once its receive has
/// been called, whatever its size: ranks that send to each other use [`send_recv`](Self::send_recv),
/// [`exchange`](Self::exchange) or the non-blocking forms.
impl Communicator {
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
        let outcome = self.run_messages(Operation::Exchange, messages).map(|_| ());
        messages.iter_mut().for_each(Message::reset);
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
        self.run_messages(Operation::SendRecv, &mut messages).map(|_| ())
    }

    /// Sends `data`, and returns once the receiver has called for it.
    #[track_caller]
    pub fn send<T: Pod>(&self, data: &(impl Buffer<T> + ?Sized), to: usize, tag: u32) -> Result<()> {
        self.run_messages(Operation::Send, &mut [Message::send(data, to, tag)]).map(|_| ())
    }

    /// Receives a message of exactly the length of `data`.
    #[track_caller]
    pub fn recv<T: Pod>(&self, data: &mut (impl BufferMut<T> + ?Sized), from: usize, tag: u32) -> Result<()> {
        self.run_messages(Operation::Recv, &mut [Message::recv(data, from, tag)]).map(|_| ())
    }

    /// Receives a message that may be shorter than `data`, and returns its length.
    #[track_caller]
    pub fn recv_at_most<T: Pod>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        from: usize,
        tag: u32,
    ) -> Result<usize> {
        raw::recv_at_most(self, data.output(), from, tag)
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<T: Pod>(&self, from: usize, tag: u32) -> Result<Vec<T>> {
        Ok(self.recv_new(Some(from), tag)?.1)
    }

    /// Receives a message of any length from any rank, and returns the sender with it. Ranks that are waiting with
    /// this tag are served in turn.
    #[track_caller]
    pub fn recv_any<T: Pod>(&self, tag: u32) -> Result<(usize, Vec<T>)> {
        self.recv_new(None, tag)
    }

    #[track_caller]
    fn recv_new<T: Pod>(&self, from: Option<usize>, tag: u32) -> Result<(usize, Vec<T>)> {
        let mut data = None;
        let from = raw::recv_any(self, DataType::of::<T>(), from, tag, |count| {
            Output::of(data.insert(bytemuck::zeroed_vec(count)))
        })?;
        Ok((from, data.unwrap_or_default()))
    }

    /// Starts an [`exchange`](Self::exchange) of the messages that `describe` makes from `buffers`, which are in host
    /// memory. See [`Request`].
    #[track_caller]
    pub fn start_exchange<B: Send + 'static>(
        &self,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Vec<Message<'_>>,
    ) -> Request<B> {
        self.start_messages(Operation::Exchange, buffers, describe)
    }

    /// Starts a [`send`](Self::send). See [`Request`].
    #[track_caller]
    pub fn start_send<T: Pod, B: Deref<Target = [T]> + Send + 'static>(
        &self,
        data: B,
        to: usize,
        tag: u32,
    ) -> Request<B> {
        self.start_messages(Operation::Send, data, |data| vec![Message::send(&data[..], to, tag)])
    }

    /// Starts a [`recv`](Self::recv). See [`Request`].
    #[track_caller]
    pub fn start_recv<T: Pod, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        data: B,
        from: usize,
        tag: u32,
    ) -> Request<B> {
        self.start_messages(Operation::Recv, data, |data| vec![Message::recv(&mut data[..], from, tag)])
    }
}
