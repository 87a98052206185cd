//! Non-blocking messages, which own their buffers.

use std::sync::Arc;

use allhands_transports::lock;

use super::engine::Engine;
use super::messenger::numbered;
use super::{Message, Messenger, State};
use crate::base::Key;
use crate::{Call, Result};

/// Boxed buffers that the engine points into. Moving a `Box` would assert that nothing does.
struct AliasedBox<B>(*mut B);

// SAFETY: it owns the box.
unsafe impl<B: Send> Send for AliasedBox<B> {}

impl<B> AliasedBox<B> {
    fn take(self) -> B {
        // SAFETY: it came from a box, and `self` is not dropped.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0) }
    }
}

impl<B> Drop for AliasedBox<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Non-blocking messages and the buffers that they use.
pub(crate) struct InFlight<B: Send + 'static> {
    messenger: Arc<Messenger>,
    call: Call,
    /// On the heap, where they stay in place when the request moves.
    messages: Vec<Message<'static>>,
    buffers: Option<AliasedBox<B>>,
}

// SAFETY: the messages point only into the buffers, and the engine's lock guards their cells.
unsafe impl<B: Send> Send for InFlight<B> {}

impl<B: Send + 'static> InFlight<B> {
    pub fn start(
        messenger: &Arc<Messenger>,
        key: Option<&Key>,
        call: Call,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Vec<Message<'_>>,
    ) -> Self {
        let buffers = AliasedBox(Box::into_raw(Box::new(buffers)));
        // SAFETY: the box is neither used nor freed until the messages have finished, and only the copies are started.
        let mut messages: Vec<_> =
            unsafe { describe(&mut *buffers.0).into_iter().map(|message| message.host_part()).collect() };
        let _probe = messenger.group.tracer.probe(call);
        messenger.prepare_for_host(&mut messages, key, "started, ");
        // Peers get the sends of a dropped exchange, so its receives must stay to take their answers.
        let is_cancellable = messages.iter().all(|message| !message.is_send() || message.peer.is_none());
        // In a forked child the engine never runs, and a thread that was not copied may hold its lock.
        if !messenger.group.links.is_forked_child() {
            let mut engine = lock(&messenger.engine);
            // SAFETY: the messages and the box are freed only after `complete`, or as an orphan that has finished.
            if unsafe { messenger.start(&mut engine, &messages, is_cancellable) } {
                for peer in messages.iter().filter_map(|message| message.peer) {
                    engine.with_peer(peer, |matcher| matcher.flush());
                }
            }
            drop(engine);
            messenger.wake_progress_thread();
        }
        Self { messenger: messenger.clone(), call, messages, buffers: Some(buffers) }
    }

    pub fn is_finished(&self) -> bool {
        if self.messenger.group.links.is_forked_child() {
            return true;
        }
        let (mut engine, mut rest) = (lock(&self.messenger.engine), &self.messages[..]);
        // Checking first and polling second means that a peer which did its part and then left is no fault.
        let (verdict, has_moved) = (engine.check_messages(rest), engine.progress());
        if let Err(fault) = verdict
            && !(has_moved || engine.skip_finished(&mut rest))
        {
            engine.abandon(&fault);
        }
        engine.skip_finished(&mut rest)
    }

    /// Cancels all the messages and gives the buffers back, or else does nothing.
    pub fn cancel(&mut self) -> Option<B> {
        let started = self.messages.iter().filter(|message| message.sequence.get() > 0).count();
        if started == 0 || self.messenger.group.links.is_forked_child() {
            return None;
        }
        // The lock keeps a send from meeting a receive between the count and the cancelling.
        let mut engine = lock(&self.messenger.engine);
        if engine.unfinished(&self.messages).filter(|(_, message)| is_cancellable(message)).count() < started {
            return None;
        }
        self.cancel_unpaired(&mut engine);
        self.buffers.take().map(AliasedBox::take)
    }

    fn cancel_unpaired(&self, engine: &mut Engine) {
        for message in self.messages.iter().filter(|message| is_cancellable(message)) {
            message.peer.inspect(|&peer| engine.peer(peer).cancel(message));
        }
    }

    #[track_caller]
    pub fn wait(mut self) -> (B, Result<()>) {
        let outcome = self.complete();
        (self.buffers.take().expect("a request ends once they are taken").take(), outcome.map(drop))
    }

    #[track_caller]
    fn complete(&self) -> Result<usize> {
        let (Self { messenger, messages, .. }, call) = (self, numbered(self.call, &self.messages));
        messenger.group.ensure_not_forked(call)?;
        let (tracer, _probe) = (&messenger.group.tracer, messenger.group.tracer.probe_wait());
        tracer.note_whole(None, 0, || format!("for {call}"));
        let mut engine = lock(&messenger.engine);
        // A receive that is waited for can no longer be cancelled.
        for receive in messages.iter().filter(|message| message.is_withheld()) {
            receive.peer.inspect(|&peer| engine.with_peer(peer, |matcher| matcher.reveal(receive)));
        }
        messenger.complete(engine, call, messages).map_err(|error| tracer.note_error(error))
    }
}

fn is_cancellable(message: &Message<'_>) -> bool {
    matches!(message.state.get(), State::Withheld { is_cancellable: true })
}

impl<B: Send + 'static> Drop for InFlight<B> {
    fn drop(&mut self) {
        // In a forked child the engine never runs.
        if let Some(buffers) = self.buffers.take().filter(|_| !self.messenger.group.links.is_forked_child()) {
            let mut engine = lock(&self.messenger.engine);
            self.cancel_unpaired(&mut engine);
            engine.orphans.push((std::mem::take(&mut self.messages), Box::new(buffers)));
            // The progress thread frees orphans only once nothing is unfinished, which may be never.
            let finished = engine.finished_orphans();
            drop(engine);
            drop(finished);
            self.messenger.wake_progress_thread();
        }
    }
}
