//! A first-in, first-out list that is linked through the messages themselves, and so never allocates.

use std::cell::Cell;
use std::ptr::NonNull;

use super::Message;

pub(super) type Link = Option<NonNull<Message<'static>>>;

#[derive(Default)]
pub(super) struct Queue {
    first: Cell<Link>,
    last: Link,
}

/// The message that `link` points to. It stays in place until it has finished, which its owner can learn only once the
/// engine is unlocked. So the reference must not be kept longer than the lock.
fn follow<'a>(link: Link) -> Option<&'a Message<'a>> {
    // SAFETY: the caller of `push` keeps the message in place while it is in the queue.
    link.map(|message| unsafe { message.cast().as_ref() })
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.last.is_none()
    }

    /// The messages from the oldest on.
    pub fn iter<'a>(&self) -> impl Iterator<Item = &'a Message<'a>> + use<'a> {
        std::iter::successors(follow(self.first.get()), |message| follow(message.next.get()))
    }

    /// # Safety
    /// `message` is in no queue, and is not moved or dropped until it has been taken out or the queue is dropped.
    #[inline]
    pub unsafe fn push(&mut self, message: &Message<'_>) {
        message.next.set(None);
        let link = Some(NonNull::from(message).cast());
        follow(std::mem::replace(&mut self.last, link)).map_or(&self.first, |last| &last.next).set(link);
    }

    /// Takes out the oldest message that `is_wanted`, which is nearly always the first.
    #[inline]
    pub fn take<'a>(&mut self, is_wanted: impl Fn(&Message<'_>) -> bool) -> Option<&'a Message<'a>> {
        let (mut previous, mut link): (Link, _) = (None, &self.first);
        loop {
            let message = follow(link.get())?;
            if is_wanted(message) {
                link.set(message.next.get());
                self.last = link.get().and(self.last).or(previous);
                return Some(message);
            }
            (previous, link) = (link.get(), &message.next);
        }
    }
}
