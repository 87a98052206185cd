//! What all point-to-point calls do: add the key, tell the tracer, and pass the messages to the host's or device's layer.

use super::{Communicator, Request};
use crate::messages::{InFlight, Message};
use crate::{Call, Operation, Path, Result, Transport};

impl Communicator {
    /// Runs `messages` to their end. It gives the first error, or else how many elements the last has moved.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn run_messages(&self, operation: Operation, messages: &mut [Message<'_>]) -> Result<usize> {
        let call = Call::new(operation);
        if let Some(key) = self.key() {
            messages.iter_mut().for_each(|message| message.set_key(Some(key)));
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
        if call.operation == Operation::Recv {
            messenger.note_messages(messages, Some(count), device_path, "");
        }
        Ok(count)
    }

    #[inline(always)]
    fn dispatch(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        self.group().ensure_not_forked(call)?;
        if messages.iter().all(|message| !message.is_on_device()) {
            return self.state.messenger.exchange(call, messages);
        }
        // A started collective may be setting the connection up, and its kernels must come first on all ranks.
        self.finish_started();
        self.device().exchange(call, messages)
    }

    /// Starts the messages that `describe` makes from `buffers`. Those on a GPU are refused.
    #[track_caller]
    pub(crate) fn start_messages<B: Send + 'static>(
        &self,
        operation: Operation,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Vec<Message<'_>>,
    ) -> Request<B> {
        let messages = InFlight::start(&self.state.messenger, self.key(), Call::new(operation), buffers, describe);
        Request::of_messages(self, messages)
    }
}
