//! The life of a group of messages: begun together, driven, and judged.

use std::cell::Cell;
use std::ops::Range;
use std::sync::MutexGuard;
use std::time::Duration;

use allhands_transports::{Backoff, Fault, Progress, Watch, lock, report};

use super::engine::{ALL, Engine, Half, Notice};
use super::waits::{Awaiting, Probing};
use super::{Message, Messenger};
use crate::base::{DataType, IS_HELPER_THREAD, Key, memory_kind};
use crate::group::{Group, Watchdog};
use crate::{Call, Departure, Disagreement, Error, Operation, Result};

/// What is kept of a [`Message`] to judge it by.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub peer: Option<usize>,
    pub notice: Notice,
    pub element: DataType,
    /// Its number on its directed pair.
    pub sequence: u64,
    pub stage: Stage,
}

/// How far a message has come in the current call, before the engine gets it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Fresh,
    /// It is a receive that its request may cancel.
    Cancellable,
    /// It has been numbered, and its notice posted.
    Posted,
    Delivered,
}

impl Label {
    /// The peer, unless the message has been delivered.
    #[inline]
    pub fn open_peer(&self) -> Option<usize> {
        self.peer.filter(|_| self.stage != Stage::Delivered)
    }

    /// Gives it the key of its call, or none.
    #[inline]
    pub fn set_key(&mut self, key: Option<&Key>) {
        self.notice.element = self.element.id ^ key.map_or(0, |key| key.digest);
        self.notice.has_key = key.is_some();
    }

    /// Forgets what a call has noted, so that the message can be part of another.
    #[inline]
    pub fn reset(&mut self) {
        (self.stage, self.notice.invalid) = (Stage::Fresh, false);
        self.set_key(None);
    }
}

pub(crate) trait Labelled {
    fn label(&self) -> &Label;
}

impl Labelled for Label {
    fn label(&self) -> &Label {
        self
    }
}

/// Messages that have been begun.
pub(crate) struct Batch {
    pub call: Call,
    pub ids: Range<u64>,
    /// What was wrong before anything was matched.
    pub refusal: Option<Error>,
}

/// The watch of the progress thread, which waits for as long as the program takes.
struct Patient<'a>(&'a Group);

impl Watch for Patient<'_> {
    fn backoff(&self) -> Backoff {
        self.0.backoff()
    }

    fn check(&self, _waited: Duration) -> Result<(), Fault> {
        Ok(())
    }
}

impl Messenger {
    #[inline]
    pub(crate) fn validate_peer(&self, call: Call, peer: usize) -> Result<()> {
        let last = self.group.size() - 1;
        if peer <= last {
            Ok(())
        } else {
            Err(self.group.invalid(call, format!("the peer is {peer}, but the last rank is {last}")))
        }
    }

    #[inline]
    pub(crate) fn validate(&self, call: Call, label: &Label) -> Result<()> {
        let Some(peer) = label.peer else { return Ok(()) };
        if label.notice.invalid {
            let detail = "a device buffer must be on this rank's GPU, and cannot be part of `start_exchange`";
            return Err(self.group.invalid(call, detail));
        }
        self.validate_peer(call, peer)
    }

    /// Begins `messages`. If one is not valid, the others are marked invalid, so that their peers fail too.
    ///
    /// # Safety
    /// Their buffers stay borrowed until [`Self::complete`] has returned for the batch, or for ever.
    #[inline]
    pub(crate) unsafe fn begin(&self, engine: &mut Engine, call: Call, messages: &mut [Message<'_>]) -> Batch {
        let mut batch =
            Batch { call, ids: engine.next_id..engine.next_id, refusal: self.group.ensure_healthy(call).err() };
        if batch.refusal.is_some() {
            return batch;
        }
        batch.refusal = messages.iter().try_for_each(|message| self.validate(call, &message.label)).err();
        for Message { label, data, .. } in messages {
            let Some(peer) = label.open_peer().filter(|&peer| peer < self.group.size() && engine.fault.is_none())
            else {
                continue;
            };
            label.notice.invalid = batch.refusal.is_some();
            let is_posted = label.stage == Stage::Posted;
            if !is_posted {
                label.sequence = engine.number(peer, label.notice.is_send);
            }
            if batch.call.sequence == 0 {
                batch.call.sequence = label.sequence;
            }
            let bytes = label.notice.count * label.element.size;
            let route =
                self.group.route(Operation::SendRecv, self.group.tables.all.choose(Operation::SendRecv, bytes), bytes);
            let (notice, unit, is_cancellable) = (label.notice, label.element.size, label.stage == Stage::Cancellable);
            let half = Half { peer, notice, data: *data, unit, route, is_posted, is_cancellable };
            // SAFETY: the caller vouches for the buffer.
            if let Err(fault) = unsafe { engine.begin(half) } {
                engine.abandon(&fault);
            }
        }
        batch.ids.end = engine.next_id;
        batch
    }

    /// Moves all messages on until none of `ids` that is `awaited` is unfinished. After a fault none is.
    #[inline]
    fn drive<'a>(
        &'a self,
        engine: MutexGuard<'a, Engine>,
        watch: &dyn Watch,
        ids: Range<u64>,
        awaited: impl Fn(&Half) -> bool,
    ) -> MutexGuard<'a, Engine> {
        // Other threads get the engine between polls.
        let (mut held, mut rest) = (Some(engine), ids.clone());
        let poll = || {
            let mut engine = held.take().unwrap_or_else(|| lock(&self.engine));
            let moved = engine.progress().inspect_err(|fault| engine.abandon(fault))?;
            let first = engine.unfinished(rest.clone()).find(|(_, half)| awaited(half)).map(|(id, _)| id);
            let Some(first) = first else {
                held = Some(engine);
                return Ok(Progress::Done);
            };
            rest.start = first;
            Ok(if moved { Progress::Moved } else { Progress::Idle })
        };
        // A lost peer matters only to those who ask about a message, and the progress thread moves dropped ones too.
        let is_background = ids == ALL && IS_HELPER_THREAD.get();
        let check = || if is_background { Ok(()) } else { lock(&self.engine).check_peers(ids.clone(), &awaited) };
        let outcome = self.group.links.wait(watch, poll, check);
        let mut engine = held.unwrap_or_else(|| lock(&self.engine));
        if let Err(fault) = outcome {
            engine.abandon(&fault);
        }
        engine
    }

    /// Waits for a batch and gives the first of its errors, or else the count of its last message.
    #[inline]
    pub(crate) fn complete<'a>(
        &'a self,
        engine: MutexGuard<'a, Engine>,
        batch: &Batch,
        labels: &[impl Labelled],
    ) -> Result<usize> {
        if batch.ids.is_empty() && batch.refusal.is_some() {
            return batch.refusal.clone().map_or(Ok(0), Err);
        }
        let watch = Watchdog { group: &self.group, call: Awaiting(self, batch) };
        let mut engine = self.drive(engine, &watch, batch.ids.clone(), |_| true);
        let mut outcome = batch.refusal.clone().map_or(Ok(0), Err);
        let mut ids = batch.ids.clone();
        for label in labels.iter().map(Labelled::label) {
            let Some(peer) = label.open_peer().filter(|&peer| peer < self.group.size()) else { continue };
            let call = Call { sequence: label.sequence, ..batch.call };
            outcome = match ids.next().and_then(|id| engine.collect(id)) {
                Some(theirs) if label.notice.fits(theirs) => outcome.map(|_| theirs.count.min(label.notice.count)),
                Some(theirs) => outcome.and(Err(self.mismatch(call, label, peer, theirs))),
                None => {
                    let error = self.group.fail(call, engine.fault.clone().expect("only a fault drops a message"));
                    Err(error.noting(self.other_tag(&engine, peer, label.notice.is_send, label.notice.tag)))
                }
            };
        }
        outcome
    }

    #[cold]
    fn mismatch(&self, call: Call, own: &Label, peer: usize, theirs: Notice) -> Error {
        if theirs.invalid {
            let detail = format!("{} has a bad peer or buffer in the same call", self.group.name(&[peer]));
            return Error::InvalidArgument { call, rank: peer, detail };
        }
        let mut ends = [(self.group.rank, own.notice), (peer, theirs)];
        ends.sort_by_key(|end| !end.1.is_send);
        let [(sender, sent), (receiver, expected)] = ends;
        let name = |notice: Notice| {
            let known = if notice.element == own.notice.element {
                Some(own.element)
            } else {
                DataType::from_id(notice.element)
            };
            known.map_or("another type", DataType::name)
        };
        if sent.on_device != expected.on_device {
            let [sent, expected] = [sent, expected].map(|notice| memory_kind(notice.on_device));
            let detail =
                format!("{} sends {sent}, but rank {receiver} expects {expected} from it", self.group.name(&[sender]));
            return Error::Mismatch { call, what: Disagreement::Memory, ranks: vec![sender], detail };
        }
        if sent.element != expected.element && (sent.has_key || expected.has_key) {
            let keys = match (sent.has_key, expected.has_key) {
                (true, true) => ["one key", "another key or another element type"],
                (true, false) => ["a key", "none"],
                _ => ["no key", "one"],
            };
            let detail = format!(
                "{} sends with {}, but rank {receiver} expects {}",
                self.group.name(&[sender]),
                keys[0],
                keys[1]
            );
            return Error::Mismatch { call, what: Disagreement::Key, ranks: vec![sender], detail };
        }
        let (what, expected_type) = match sent.element == expected.element {
            true => (Disagreement::Count, String::new()),
            false => (Disagreement::ElementType, format!(" × {}", name(expected))),
        };
        let detail = format!(
            "{} sends {} × {}, but rank {receiver} expects {}{}{expected_type} from it",
            self.group.name(&[sender]),
            sent.count,
            name(sent),
            if expected.at_most { "at most " } else { "" },
            expected.count,
        );
        Error::Mismatch { call, what, ranks: vec![sender], detail }
    }

    /// Waits until one of `peers` sends a message with `tag` that no receive has been begun for. The engine is
    /// returned locked, so that no other thread takes that message.
    pub(crate) fn await_send(
        &self,
        call: Call,
        peers: Range<usize>,
        tag: u32,
    ) -> Result<(MutexGuard<'_, Engine>, usize, Notice)> {
        self.group.ensure_healthy(call)?;
        let mut found = None;
        let poll = || {
            let mut engine = lock(&self.engine);
            let mut step = || {
                let moved = engine.progress()?;
                peers
                    .clone()
                    .try_fold(moved, |moved, peer| Ok(engine.step(peer)? | (engine.flush(peer).map(|_| moved)?)))
            };
            let moved = step().inspect_err(|fault| engine.abandon(fault))?;
            let Some((peer, notice)) = engine.choose_send(peers.clone(), tag) else {
                return Ok(if moved { Progress::Moved } else { Progress::Idle });
            };
            found = Some((engine, peer, notice));
            Ok(Progress::Done)
        };
        // A rank that has merely left is a fault only if no other could still send.
        let check = || {
            let mut engine = lock(&self.engine);
            let others = || peers.clone().filter(|&peer| peer != self.group.rank);
            let faults: Vec<Fault> = others().filter_map(|peer| engine.check(peer).err()).collect();
            let is_fatal = |fault: &&Fault| {
                faults.len() == others().count() || !matches!(fault, Fault::Gone { how: Departure::Left, .. })
            };
            faults.iter().find(is_fatal).cloned().map_or(Ok(()), Err)
        };
        let watch = Watchdog { group: &self.group, call: Probing { messenger: self, call, peers: peers.clone(), tag } };
        match self.group.links.wait(&watch, poll, check) {
            Ok(()) => Ok(found.expect("the wait ends with a message")),
            Err(fault) => {
                lock(&self.engine).abandon(&fault);
                Err(watch.call.explain(self.group.fail(call, fault)))
            }
        }
    }

    /// The work of the progress thread.
    pub(super) fn deliver_in_background(&self) {
        let finished = self.drive(lock(&self.engine), &Patient(&self.group), ALL, |_| true).finished_orphans();
        drop(finished);
    }

    /// Moves all messages on a little. Tells whether anything happened, and whether a send is unfinished.
    pub(crate) fn poll_sends(&self) -> (bool, bool) {
        let mut engine = lock(&self.engine);
        let has_moved = engine.progress().inspect_err(|fault| engine.abandon(fault)).unwrap_or(false);
        (has_moved, engine.unfinished(ALL).any(|(_, half)| half.notice.is_send))
    }

    /// Lets any wait move the messages if there is no progress thread, since a peer's send waits for a held notice.
    pub(crate) fn progress_unless_in_background(&self) {
        while self.progress_thread.is_missing() && self.poll_sends().0 {}
    }

    /// Waits for the sends whose requests were dropped.
    pub(crate) fn finish_sends(&self) {
        if lock(&self.engine).unfinished(ALL).next().is_some() {
            let watch = Watchdog { group: &self.group, call: "the drop of a communicator with unfinished sends" };
            // A fault removes the unfinished messages, so the send that was seen last is remembered.
            let stuck = Cell::new(None);
            let is_send =
                |half: &Half| half.notice.is_send.then(|| stuck.set(Some((half.peer, half.notice.tag)))).is_some();
            let has_failed = self.drive(lock(&self.engine), &watch, ALL, is_send).fault.is_some();
            // Under MPI this fails the job, and there is no call that could return the error.
            if let Some((peer, tag)) = stuck.get().filter(|_| has_failed && self.group.links.network.is_some()) {
                let (sender, receiver) = (self.group.name(&[self.group.rank]), self.group.world_ranks(&[peer]));
                report(format_args!("{sender} dropped a send to {receiver} with tag {tag}, which was never received"));
            }
        }
    }

    /// Gives up what is still unfinished when this rank leaves, and refuses all later messages. A started closure may
    /// still be running, and nothing would keep a buffer whose address it had posted from being freed.
    pub(crate) fn close(&self) {
        self.progress_thread.stop();
        let how = if std::thread::panicking() { Departure::Panicked } else { Departure::Left };
        lock(&self.engine).withdraw(&self.group.departure(how));
    }
}
