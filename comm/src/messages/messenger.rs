//! Starting the messages of a call, waiting for them, and turning their verdicts into a result.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use allhands_transports::{Fault, Progress, Watch, lock, report};

use super::engine::Engine;
use super::envelope::mismatch;
use super::waits::{Awaiting, Probing, Unlimited};
use super::{Envelope, Message, State};
use crate::base::{DataType, Key, Output};
use crate::group::{Group, HelperThread, Watchdog};
use crate::{Call, Departure, Result};

/// How often a wait polls before it first unlocks the engine. Other threads wait meanwhile, so this is only a few
/// trips between cores, which is enough for ranks that arrive together.
const POLLS_UNDER_LOCK: u32 = 64;

type Locked<'a> = MutexGuard<'a, Engine>;

/// The messages of one communicator on this rank.
pub(crate) struct Messenger {
    pub group: Arc<Group>,
    pub engine: Mutex<Engine>,
    /// Moves non-blocking messages on while the program computes.
    progress_thread: HelperThread,
}

impl Messenger {
    pub fn new(group: Arc<Group>) -> Self {
        Self { engine: Mutex::new(Engine::new(group.clone())), group, progress_thread: HelperThread::default() }
    }

    /// Runs `messages` in host memory to their end. See [`Self::complete`] for the result.
    #[inline(always)]
    pub fn exchange(&self, call: Call, messages: &[Message<'_>]) -> Result<usize> {
        self.run(lock(&self.engine), call, messages)
    }

    #[inline(always)]
    fn run<'a>(&'a self, mut engine: Locked<'a>, call: Call, messages: &[Message<'_>]) -> Result<usize> {
        // SAFETY: the messages are borrowed until after `complete`, which does not unwind.
        unsafe { self.start(&mut engine, messages, false) };
        self.complete(engine, call, messages)
    }

    fn validate_peer(&self, call: Call, peer: Option<usize>) -> Result<()> {
        let last = self.group.size() - 1;
        match peer.filter(|&peer| peer > last) {
            Some(peer) => Err(self.group.invalid(call, format!("the peer is {peer}, but the last rank is {last}"))),
            None => Ok(()),
        }
    }

    /// Starts `messages` unless the group has failed, and tells whether all is well. If one is not valid, the others are
    /// marked so that their peers fail too. [`Self::complete`] gives the error.
    ///
    /// # Safety
    /// Until they have finished, the messages are not moved, and their buffers stay borrowed.
    #[inline(always)]
    pub unsafe fn start(&self, engine: &mut Engine, messages: &[Message<'_>], is_cancellable: bool) -> bool {
        if self.group.poison().is_some() {
            return false;
        }
        let size = self.group.size();
        let is_valid = messages.iter().all(|message| message.peer.is_none_or(|peer| peer < size && message.is_valid()));
        for message in messages {
            let Some(peer) = message.peer.filter(|&peer| peer < size) else { continue };
            if !is_valid {
                message.set_flag(Envelope::INVALID, true);
            }
            // SAFETY: the caller vouches for the message.
            unsafe { engine.start(peer, message, is_cancellable) };
        }
        is_valid
    }

    /// Waits for `messages`. It gives the first error, or else how many elements the last message has moved.
    #[inline(always)]
    pub fn complete<'a>(&'a self, mut engine: Locked<'a>, call: Call, messages: &[Message<'_>]) -> Result<usize> {
        let (mut rest, mut polls) = (messages, 0);
        engine.progress();
        while !(engine.is_idle() || engine.skip_finished(&mut rest)) {
            if polls == self.group.backoff().spins.min(POLLS_UNDER_LOCK) {
                drop(engine);
                engine = self.await_messages(call, messages);
                break;
            }
            polls += 1;
            std::hint::spin_loop();
            engine.progress();
        }
        let is_delivered =
            |message: &Message<'_>| message.peer.is_none() || matches!(message.state.get(), State::Delivered);
        if !(messages.iter().all(is_delivered) && engine.fault().is_none() && self.group.poison().is_none()) {
            self.first_error(&engine, call, messages)?;
        }
        Ok(messages.last().map_or(0, |last| last.agreed_count.get()))
    }

    fn await_messages(&self, call: Call, messages: &[Message<'_>]) -> Locked<'_> {
        let (call, mut rest) = (Awaiting { messenger: self, call: numbered(call, messages), messages }, messages);
        let poll = |engine: Locked<'_>, _: &mut bool| Ok(engine.skip_finished(&mut rest));
        let check = |engine: &mut Engine| engine.check_messages(messages);
        // The engine keeps a fault, and `first_error` finds it there.
        _ = self.progress_until(&Watchdog { group: &self.group, call }, poll, check);
        lock(&self.engine)
    }

    /// The one loop in which threads wait for messages. It makes progress and calls `poll`, until that returns true.
    /// `poll` is told whether anything has moved, and can add that it has moved something itself, which puts off sleep.
    /// Other threads get the engine between polls. `check` looks for lost peers before each sleep.
    ///
    /// After an error, the engine has let go of all messages.
    pub fn progress_until<'a>(
        &'a self,
        watch: &dyn Watch,
        mut poll: impl FnMut(Locked<'a>, &mut bool) -> Result<bool, Fault>,
        mut check: impl FnMut(&mut Engine) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let poll = || {
            let mut engine = lock(&self.engine);
            let mut has_moved = engine.progress();
            engine.fault().cloned().map_or(Ok(()), Err)?;
            let is_done = poll(engine, &mut has_moved)?;
            Ok(if is_done {
                Progress::Done
            } else if has_moved {
                Progress::Moved
            } else {
                Progress::Idle
            })
        };
        let outcome = self.group.links.wait(watch, poll, || check(&mut lock(&self.engine)));
        outcome.inspect_err(|fault| lock(&self.engine).abandon(fault))
    }

    /// The error of finished `messages`, if they have one: a fault, or else a bad argument, or else a mismatch.
    #[cold]
    fn first_error(&self, engine: &Engine, call: Call, messages: &[Message<'_>]) -> Result<()> {
        if numbered(call, messages).sequence == 0 {
            self.group.ensure_healthy(call)?;
        }
        let mut ends = messages.iter().filter_map(|message| {
            let peer = message.peer.filter(|&peer| peer < self.group.size())?;
            Some((message, peer, Call { sequence: message.sequence.get(), ..call }))
        });
        if let Some((lost, peer, call)) = ends.clone().rfind(|end| !engine.has_verdict(end.0)) {
            let error = self.group.fail(call, engine.fault().expect("only a fault drops a message").clone());
            return Err(error.noting(self.other_tag(engine, peer, lost.is_send(), lost.tag())));
        }
        messages.iter().try_for_each(|message| self.validate_peer(call, message.peer))?;
        if ends.clone().any(|end| !end.0.is_valid()) {
            let detail = "a device buffer must be on this rank's GPU, and cannot be part of `start_exchange`";
            return Err(self.group.invalid(call, detail));
        }
        ends.try_for_each(|(message, peer, call)| match message.state.get() {
            State::Mismatched(theirs) => Err(mismatch(&self.group, call, message, peer, theirs)),
            _ => Ok(()),
        })
    }

    /// Receives a message of any length from one rank, or from any, and returns the sender. `allocate` is given the
    /// count, or 0 if the message has another type or key, and gives host memory for that many elements.
    pub fn probe_and_receive<'a>(
        &self,
        call: Call,
        (data_type, key): (DataType, Option<&Key>),
        (from, tag): (Option<usize>, u32),
        allocate: impl FnOnce(usize) -> Output<'a>,
    ) -> Result<usize> {
        self.validate_peer(call, from)?;
        let (tracer, _probe) = (&self.group.tracer, self.group.tracer.probe(call));
        let (engine, from, sent) = self.probe(call, from.map_or(0..self.group.size(), |from| from..from + 1), tag)?;
        let count = if sent.has_type(data_type, key) { sent.count() } else { 0 };
        let mut messages = [Message::recv_raw(allocate(count), from, tag)];
        self.prepare_for_host(&mut messages, key, "");
        self.run(engine, call, &messages).map(|_| from).map_err(|error| tracer.note_error(error))
    }

    /// Gives `messages` their key and describes them to the tracer, for a call that refuses device buffers.
    pub(super) fn prepare_for_host(&self, messages: &mut [Message<'_>], key: Option<&Key>, how: &str) {
        for message in &mut *messages {
            message.set_key(key);
            message.set_flag(Envelope::INVALID, message.is_on_device());
        }
        if self.group.tracer.is_enabled() {
            self.note_messages(messages, None, None, how);
        }
    }

    /// Waits for an unexpected send with `tag` from one of `peers`. The engine is returned locked, so that no other
    /// thread takes that message.
    fn probe<'a>(&'a self, call: Call, peers: Range<usize>, tag: u32) -> Result<(Locked<'a>, usize, Envelope)> {
        self.group.ensure_healthy(call)?;
        let watch = Watchdog { group: &self.group, call: Probing { messenger: self, call, peers: peers.clone(), tag } };
        // A rank that has merely left is a fault only if no other could still send.
        let check = |engine: &mut Engine| {
            let others = || peers.clone().filter(|&peer| peer != self.group.rank);
            let faults: Vec<Fault> = others().filter_map(|peer| engine.check_peer(peer).err()).collect();
            let is_fatal = |fault: &&Fault| {
                faults.len() == others().count() || !matches!(fault, Fault::Gone { how: Departure::Left, .. })
            };
            faults.iter().find(is_fatal).cloned().map_or(Ok(()), Err)
        };
        let mut found = None;
        let poll = |mut engine: Locked<'a>, has_moved: &mut bool| {
            // The engine polls only the peers that it has messages with.
            for peer in peers.clone() {
                *has_moved |= engine.with_peer(peer, |matcher| Ok(matcher.step()? | matcher.flush()?));
            }
            found = engine.choose_send(peers.clone(), tag).map(|(peer, envelope)| (engine, peer, envelope));
            Ok(found.is_some())
        };
        self.progress_until(&watch, poll, check).map_err(|fault| watch.call.explain(self.group.fail(call, fault)))?;
        Ok(found.expect("the wait ends with a message"))
    }

    /// Has the progress thread move the messages. If there is none, they move only during waits.
    pub(super) fn wake_progress_thread(self: &Arc<Self>) {
        self.progress_thread.wake(&self.group, "allhands/progress", self, |messenger| {
            // Lost peers and faults matter only to a thread that asks about a message, and that one will find them.
            let poll = |engine: Locked<'_>, _: &mut bool| Ok(engine.is_idle());
            _ = messenger.progress_until(&Unlimited(&messenger.group), poll, |_| Ok(()));
            let finished = lock(&messenger.engine).finished_orphans();
            drop(finished);
        });
    }

    /// Makes progress once. Tells whether anything happened, and whether a send is unfinished.
    pub fn poll_sends(&self) -> (bool, bool) {
        let mut engine = lock(&self.engine);
        (engine.progress(), engine.unfinished_sends().next().is_some())
    }

    /// Lets any wait make progress if there is no progress thread, since a peer's send waits for a withheld envelope.
    pub fn progress_unless_in_background(&self) {
        while self.progress_thread.is_missing() && self.poll_sends().0 {}
    }

    /// Waits for the sends whose requests were dropped.
    pub fn finish_sends(&self) {
        let watch = Watchdog { group: &self.group, call: "the drop of a communicator with unfinished sends" };
        // A fault empties the queues, so the send that was seen last is remembered.
        let mut stuck = None;
        let poll = |engine: Locked<'_>, _: &mut bool| {
            stuck = engine.unfinished_sends().next();
            Ok(stuck.is_none())
        };
        let check = |engine: &mut Engine| {
            let sends: Vec<_> = engine.unfinished_sends().collect();
            sends.into_iter().try_for_each(|(peer, _)| engine.check_peer(peer))
        };
        // Under MPI a fault here fails the job, and there is no call that could return the error.
        if self.progress_until(&watch, poll, check).is_err()
            && let Some((peer, Some(tag))) = stuck.filter(|_| self.group.links.network.is_some())
        {
            let (sender, receiver) = (self.group.name(&[self.group.rank]), self.group.world_ranks(&[peer]));
            report(format_args!("{sender} dropped a send to {receiver} with tag {tag}, which was never received"));
        }
    }

    /// Gives up what is still unfinished when this rank leaves, and refuses all later messages. A started closure may
    /// still be running, and nothing would keep a buffer whose address it had sent from being freed.
    pub fn close(&self) {
        self.progress_thread.stop();
        let how = if std::thread::panicking() { Departure::Panicked } else { Departure::Left };
        lock(&self.engine).close(&self.group.departure(how));
    }
}

/// `call` with the sequence number of the first of its `messages` that has been started.
pub(super) fn numbered(call: Call, messages: &[Message<'_>]) -> Call {
    let mut numbers = messages.iter().map(|message| message.sequence.get());
    Call { sequence: numbers.find(|&number| number > 0).unwrap_or(0), ..call }
}
