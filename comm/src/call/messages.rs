//! The one way through for point-to-point calls: add the key, observe, and pass them to the host's or the device's layer.

use super::{Communicator, Request};
use crate::base::{DataType, Output};
use crate::messages::{InFlight, Message};
use crate::{Call, Operation, Path, Result, Transport};

impl Communicator {
    /// Runs `messages` to their end. It gives the first error, or else the count of a last receive that may be shorter.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn run_messages(&self, operation: Operation, messages: &mut [Message<'_>]) -> Result<usize> {
        let call = Call::new(operation);
        if let Some(key) = self.key() {
            messages.iter_mut().for_each(|message| message.label.set_key(Some(key)));
        }
        if self.group().tracer.is_enabled() { self.run_observed(call, messages) } else { self.dispatch(call, messages) }
    }

    #[cold]
    fn run_observed(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        let (tracer, messenger) = (&self.group().tracer, self.messenger());
        let _probe = tracer.probe(call);
        // Until the ranks have connected their GPUs, messages go through pinned memory.
        let pinned = || Path { transport: Transport::Pinned, ..messenger.message_path(std::iter::empty(), 0) };
        let device_path = Some(self.device().path(Operation::SendRecv, 0).unwrap_or_else(pinned));
        messenger.note_messages(messages, None, device_path, "");
        let count = self.dispatch(call, messages).map_err(|error| tracer.note_error(error))?;
        if messages.iter().any(|message| message.label.notice.at_most) {
            messenger.note_messages(messages, Some(count), device_path, "");
        }
        Ok(count)
    }

    #[inline(always)]
    fn dispatch(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        self.group().ensure_not_forked(call)?;
        if messages.iter().all(|message| message.device.0.is_none()) {
            return self.state.messenger.exchange(call, messages);
        }
        // A started collective may be setting the connection up, and its kernels must come first on all ranks.
        self.finish_started();
        self.device().exchange(call, messages)
    }

    /// Receives a message of any length from one rank, or from any, and returns the sender. `allocate` is given the
    /// count, or 0 if the message does not fit `data_type`, and gives host memory for that many elements.
    #[track_caller]
    pub(crate) fn run_probed<'a>(
        &self,
        data_type: DataType,
        from: Option<usize>,
        tag: u32,
        allocate: impl FnOnce(usize) -> Output<'a>,
    ) -> Result<usize> {
        let (call, messenger, tracer) = (Call::new(Operation::Recv), self.messenger(), &self.group().tracer);
        from.map_or(Ok(()), |from| messenger.validate_peer(call, from))?;
        let _probe = tracer.probe(call);
        let (engine, from, notice) =
            messenger.await_send(call, from.map_or(0..self.size(), |from| from..from + 1), tag)?;
        let fits = notice.element == data_type.id ^ self.key().map_or(0, |key| key.digest);
        let mut messages = [Message::recv_raw(allocate(if fits { notice.count } else { 0 }), from, tag)];
        messages[0].label.set_key(self.key());
        messages[0].label.notice.invalid = messages[0].label.notice.on_device;
        if tracer.is_enabled() {
            messenger.note_messages(&messages, None, None, "");
        }
        messenger.transfer(engine, call, &mut messages).map(|_| from).map_err(|error| tracer.note_error(error))
    }

    /// Starts the messages that `describe` makes from `buffers`. Those on a GPU are refused.
    #[track_caller]
    pub(crate) fn start_messages<B: Send + 'static>(
        &self,
        operation: Operation,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Vec<Message<'_>>,
    ) -> Request<B> {
        Request::of_messages(
            self,
            InFlight::begin(&self.state.messenger, self.key(), Call::new(operation), buffers, describe),
        )
    }
}
