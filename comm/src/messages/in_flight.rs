//! Non-blocking messages, which own their buffers.

use std::sync::Arc;

use allhands_transports::lock;

use super::batch::{Batch, Label, Stage};
use super::engine::{Engine, Orphan};
use super::{Message, Messenger};
use crate::base::Key;
use crate::{Call, Result};

/// Boxed buffers that the engine points into. Moving a `Box` would assert that nothing does.
struct Lent<B>(*mut B);

// SAFETY: it owns the box.
unsafe impl<B: Send> Send for Lent<B> {}

impl<B> Lent<B> {
    fn take(self) -> B {
        // SAFETY: it came from a box, and `self` is not dropped.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0) }
    }
}

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Non-blocking messages and the buffers that they use.
pub(crate) struct InFlight<B: Send + 'static> {
    messenger: Arc<Messenger>,
    batch: Batch,
    labels: Vec<Label>,
    buffers: Option<Lent<B>>,
}

impl<B: Send + 'static> InFlight<B> {
    pub fn begin(
        messenger: &Arc<Messenger>,
        key: Option<&Key>,
        call: Call,
        buffers: B,
        describe: impl FnOnce(&mut B) -> Vec<Message<'_>>,
    ) -> Self {
        let (group, buffers) = (&messenger.group, Lent(Box::into_raw(Box::new(buffers))));
        // SAFETY: nothing else uses the box until the messages have ended.
        let mut messages = describe(unsafe { &mut *buffers.0 });
        // Peers get the sends of a dropped exchange, so its receives must take their answers.
        let only_receives = messages.iter().all(|Message { label, .. }| !label.notice.is_send || label.peer.is_none());
        for Message { label, .. } in &mut messages {
            label.set_key(key);
            label.notice.invalid = label.notice.on_device;
            label.stage = if only_receives && !label.notice.is_send { Stage::Cancellable } else { Stage::Fresh };
        }
        let _probe = group.tracer.probe(call);
        if group.tracer.is_enabled() {
            messenger.note_messages(&messages, None, None, "started, ");
        }
        let mut engine = lock(&messenger.engine);
        // SAFETY: the box is freed only after `complete`, or as an orphan whose messages have ended.
        let batch = unsafe { messenger.begin(&mut engine, call, &mut messages) };
        for peer in messages.iter().filter_map(|message| message.label.peer).filter(|_| batch.refusal.is_none()) {
            if let Err(fault) = engine.flush(peer) {
                engine.abandon(&fault);
            }
        }
        drop(engine);
        messenger.wake_progress_thread();
        let labels = messages.iter().map(|message| message.label).collect();
        Self { messenger: messenger.clone(), batch, labels, buffers: Some(buffers) }
    }

    pub fn is_finished(&self) -> bool {
        if self.messenger.group.links.is_forked_child() {
            return true;
        }
        let mut engine = lock(&self.messenger.engine);
        // A peer that did its part and then left is no fault, so it is checked for first.
        let verdict = engine.check_peers(self.batch.ids.clone(), |_| true);
        let is_stuck =
            |engine: &Engine, moved: bool| !moved && engine.unfinished(self.batch.ids.clone()).next().is_some();
        if let Err(fault) = engine.progress().and_then(|moved| if is_stuck(&engine, moved) { verdict } else { Ok(()) })
        {
            engine.abandon(&fault);
        }
        engine.unfinished(self.batch.ids.clone()).next().is_none()
    }

    /// Cancels all the messages and gives the buffers back, or else does nothing.
    pub fn cancel(&mut self) -> Option<B> {
        let ids = self.batch.ids.clone();
        if ids.is_empty() || self.messenger.group.links.is_forked_child() {
            return None;
        }
        // The lock keeps a send from meeting a receive between the count and the cancelling.
        let mut engine = lock(&self.messenger.engine);
        if engine.cancellable(ids.clone()).count() < ids.clone().count() {
            return None;
        }
        engine.cancel(ids);
        self.buffers.take().map(Lent::take)
    }

    #[track_caller]
    pub fn wait(mut self) -> (B, Result<()>) {
        let outcome = match self.messenger.group.ensure_not_forked(self.batch.call) {
            Ok(()) => self.complete(),
            Err(error) => Err(error),
        };
        (self.buffers.take().expect("a request ends once they are taken").take(), outcome.map(|_| ()))
    }

    #[track_caller]
    fn complete(&self) -> Result<usize> {
        let _probe = self.messenger.group.tracer.probe_wait();
        self.messenger.group.tracer.note_whole(None, 0, || format!("for {}", self.batch.call));
        let mut engine = lock(&self.messenger.engine);
        if engine.unfinished(self.batch.ids.clone()).any(|(_, half)| !half.is_posted)
            && let Err(fault) = engine.release(self.batch.ids.clone())
        {
            engine.abandon(&fault);
        }
        self.messenger
            .complete(engine, &self.batch, &self.labels)
            .map_err(|error| self.messenger.group.tracer.note_error(error))
    }
}

impl<B: Send + 'static> Drop for InFlight<B> {
    fn drop(&mut self) {
        // In a forked child the engine never runs.
        if let Some(buffers) = self.buffers.take().filter(|_| !self.messenger.group.links.is_forked_child()) {
            let mut engine = lock(&self.messenger.engine);
            engine.cancel(self.batch.ids.clone());
            engine.orphans.push(Orphan { ids: self.batch.ids.clone(), _buffers: Box::new(buffers) });
            // The progress thread frees orphans only once nothing is unfinished, which may be never.
            let finished = engine.finished_orphans();
            drop(engine);
            drop(finished);
            self.messenger.wake_progress_thread();
        }
    }
}
