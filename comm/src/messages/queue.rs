//! A first-in, first-out list of messages, which stay where their callers have them.

use std::collections::VecDeque;
use std::ptr::NonNull;

use super::Message;

/// A message and the key by which it is found. With the key here, a long search reads only adjacent memory.
type Entry = (u64, NonNull<Message<'static>>);

#[derive(Default)]
pub(super) struct Queue {
    /// Most queues hold at most one message, and keeping that out of the deque saves some nanoseconds in each call.
    first: Option<Entry>,
    rest: VecDeque<Entry>,
}

/// The message of `entry`. It stays in place until it has finished, which its owner can learn only once the engine is
/// unlocked. So the reference must not be kept longer than the lock.
fn follow<'a>(entry: Entry) -> &'a Message<'a> {
    // SAFETY: the caller of `push` keeps the message in place.
    unsafe { entry.1.cast().as_ref() }
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// # Safety
    /// `message` is not moved or dropped until it has been taken out or the queue is dropped.
    #[inline(always)]
    pub unsafe fn push(&mut self, key: u64, message: &Message<'_>) {
        let entry = (key, NonNull::from(message).cast());
        if self.is_empty() { self.first = Some(entry) } else { self.rest.push_back(entry) }
    }

    /// The oldest message whose key `is_wanted`.
    #[inline(always)]
    pub fn find<'a>(&self, is_wanted: impl Fn(u64) -> bool) -> Option<&'a Message<'a>> {
        [self.first?].into_iter().chain(self.rest.iter().copied()).find(|entry| is_wanted(entry.0)).map(follow)
    }

    /// Takes out the oldest message that `is_wanted`, given its key and address. That is nearly always the first.
    #[inline(always)]
    pub fn take<'a>(&mut self, is_wanted: impl Fn(&Entry) -> bool) -> Option<&'a Message<'a>> {
        if is_wanted(self.first.as_ref()?) {
            return std::mem::replace(&mut self.first, self.rest.pop_front()).map(follow);
        }
        self.rest.remove(self.rest.iter().position(is_wanted)?).map(follow)
    }

    pub fn remove(&mut self, message: &Message<'_>) {
        self.take(|entry| std::ptr::addr_eq(entry.1.as_ptr(), message));
    }
}
