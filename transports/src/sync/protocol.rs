//! The synchronisation of ranks that share memory. All of it is valid when zeroed, and checked by loom.
//!
//! In a collective, ranks go through numbered *phases*. In each, a rank fills the next of its *slots*, which it uses in
//! rotation, and *publishes* the phase by setting the slot's [`Flag`] to the phase's number.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

cfg_select! {
    all(loom, test) => { use {super::model::futex, loom::sync::atomic::{AtomicU32, AtomicU64, fence}}; }
    _ => { use {crate::os::futex, std::sync::atomic::{AtomicU32, AtomicU64, fence}}; }
}

/// How many slots a rank has. It divides 2^32, so the rotation survives the wrapping of the phase counter.
pub(crate) const SLOTS: usize = 4;
/// How many phases a rank may be ahead of the slowest when it starts to fill its next slot. A rank publishes phase `n`
/// before it reads its peers' phase `n - 1`, so their seeing `n` proves only that it has finished with `n - 2`.
pub(crate) const MAX_LEAD: u32 = SLOTS as u32 - 3;

/// A counter with one writer, which publishes all that the writer did before setting it.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Flag(AtomicU32);

impl Flag {
    #[inline]
    pub fn set(&self, value: u32) {
        self.0.store(value, Release);
    }

    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(Acquire)
    }
}

/// What ranks sleep on. Bit 0 says that someone may be asleep, and the rest counts the notifications that woke one.
///
/// A waiter sets bit 0 and then checks its condition; a notifier makes the condition true and then reads bit 0. The two
/// fences make at least one of them see the other.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct EventCount(AtomicU32);

impl EventCount {
    /// Declares the intent to sleep. Check the condition once more between this and [`Self::wait`].
    pub fn prepare_wait(&self) -> u32 {
        let epoch = self.0.fetch_or(1, Relaxed) | 1;
        fence(SeqCst);
        epoch
    }

    /// Sleeps for at most `max_sleep`, unless there has been a notification since `epoch` was returned.
    pub fn wait(&self, epoch: u32, max_sleep: Duration) {
        futex::wait(&self.0, epoch, max_sleep);
    }

    /// Wakes all sleepers. It writes nothing and makes no system call if there are none.
    #[inline]
    pub fn notify(&self) {
        fence(SeqCst);
        self.wake();
    }

    /// As [`Self::notify`], with a fence that holds back speculative loads too.
    ///
    /// A rank that polls its peer's cache line before the peer has written it takes the line away, and it must cross
    /// between the cores twice. Stalling here keeps two ranks in step, so that neither polls early.
    #[inline]
    pub fn serialize_and_notify(&self) {
        #[cfg(all(target_arch = "x86_64", not(loom)))]
        // SAFETY: every x86-64 processor has it. It orders all accesses, for the compiler too.
        unsafe {
            std::arch::asm!("mfence", options(nostack, preserves_flags));
        }
        #[cfg(not(all(target_arch = "x86_64", not(loom))))]
        fence(SeqCst);
        self.wake();
    }

    #[inline]
    fn wake(&self) {
        let state = self.0.load(Relaxed);
        if state & 1 == 1 && self.0.compare_exchange(state, state.wrapping_add(1), Relaxed, Relaxed).is_ok() {
            futex::wake(&self.0);
        }
    }
}

/// Says whether a group has failed: zero, or one more than the rank that said so first.
///
/// A rank raises it before it takes back a buffer that peers may be reading. A reader therefore trusts what it has read
/// only if the flag [is still clear](Self::is_clear) afterwards.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct FailureFlag(AtomicU32);

impl FailureFlag {
    /// Publishes what `rank` wrote about the failure, if it is the first.
    pub fn raise(&self, rank: usize) {
        let _first = self.0.compare_exchange(0, rank as u32 + 1, Release, Relaxed);
        fence(SeqCst);
    }

    #[inline]
    pub fn raised_by(&self) -> Option<usize> {
        (self.0.load(Acquire) as usize).checked_sub(1)
    }

    /// Whether no rank had raised the flag before this thread's reads so far.
    #[inline]
    pub fn is_clear(&self) -> bool {
        fence(SeqCst);
        self.raised_by().is_none()
    }
}

/// Counts a rank's threads that are using a peer's memory. A rank that fails keeps its buffers until all are zero.
///
/// An accessor counts itself and then reads the [`FailureFlag`]; an owner raises that flag and then waits for the
/// counts to fall. The flag's fences make at least one of them see the other.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct AccessCount(AtomicU32);

/// Permission to use peers' memory.
pub(crate) struct AccessGuard<'a>(&'a AccessCount);

impl AccessCount {
    /// Gives permission, unless the group has failed.
    pub fn enter(&self, failure: &FailureFlag) -> Option<AccessGuard<'_>> {
        self.0.fetch_add(1, Relaxed);
        let guard = AccessGuard(self);
        failure.is_clear().then_some(guard)
    }

    pub fn is_idle(&self) -> bool {
        self.0.load(Acquire) == 0
    }
}

impl Drop for AccessGuard<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}

/// The number, from 1, of an exchange among all those of two ranks, whatever their plan. It has one writer.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Sequence(AtomicU64);

/// How an exchange through a [`DoubleBuffer`] ended. Both ranks find the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The peer has filled the slot, which may be read until the next post.
    Matched,
    /// The peer posted this sequence number to another plan's slot.
    Mismatched,
}

/// One rank's side of a *plan*: an exchange with one peer that is set up once and repeated, as for a halo. Each
/// direction has two slots for each plan.
///
/// - A rank fills a slot and *posts* it, by writing the [`Sequence`] number in front. It then writes that number to a
///   *counter* that all plans share. A receiver that finds its number in the counter, and then not in its slot, knows
///   that the sender ran another plan.
/// - Otherwise the two match, and both change slots. A rank therefore returns to a slot only after it has seen the
///   peer's next post, which the peer made after it had emptied that slot.
#[derive(Default)]
pub(crate) struct DoubleBuffer {
    slot: usize,
    /// The sequence number of the exchange that has been posted and has not ended.
    awaited: Option<u64>,
}

impl DoubleBuffer {
    /// Which of the two slots the exchange under way uses, or else the next.
    #[inline]
    pub fn slot(&self) -> usize {
        self.slot
    }

    #[inline]
    pub fn awaited(&self) -> Option<u64> {
        self.awaited
    }

    /// Publishes what was written to the outgoing slot. The last exchange must have ended.
    #[inline]
    pub fn post(&mut self, sequence: u64, slot: &Sequence, counter: &Sequence) {
        self.awaited = Some(sequence);
        slot.0.store(sequence, Release);
        counter.0.store(sequence, Release);
    }

    /// Ends the exchange under way if the peer has posted. A mismatch is found only if the peer's `counter` is given.
    #[inline]
    pub fn poll(&mut self, slot: &Sequence, counter: Option<&Sequence>) -> Option<Outcome> {
        let sequence = self.awaited?;
        let has_posted = counter.is_some_and(|counter| counter.0.load(Acquire) >= sequence);
        if slot.0.load(Acquire) == sequence {
            *self = Self { slot: 1 - self.slot, awaited: None };
            Some(Outcome::Matched)
        } else {
            self.awaited.take_if(|_| has_posted).map(|_| Outcome::Mismatched)
        }
    }
}
