//! The started collectives that have not ended, and the blocking calls that wait behind them.
//!
//! Calls of different threads that are here together are *contested*: other ranks may have them in another order.

use std::collections::VecDeque;
use std::panic::Location;

use allhands_transports::mix;

use crate::base::{Call, ForeignSite, Key, digest};

/// Where in the source a call was made, and its key. Ranks tell contested calls apart by it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Origin {
    key: u64,
    site: &'static Location<'static>,
    foreign_site: Option<ForeignSite>,
}

impl Origin {
    pub fn new(call: &Call, key: Option<&Key>) -> Self {
        Self { key: key.map_or(0, |key| key.digest), site: call.site, foreign_site: call.foreign_site }
    }

    pub fn digest(self) -> u64 {
        let place = self.foreign_site.map_or_else(|| self.site.to_string(), |site| site.to_string());
        mix(digest(place.as_bytes())) ^ self.key
    }
}

/// Names one unfinished call.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Ticket(u64);

/// How a new call stands to those of other threads.
pub(super) enum Overlap {
    None,
    /// Other threads have unfinished calls, so the ranks must compare the order of all of them.
    Contest,
    /// One of them has not returned, or has the same origin, so that a swap would go unnoticed.
    Collision,
}

struct Entry {
    ticket: Ticket,
    thread: u64,
    origin: Origin,
    is_blocking: bool,
    is_contested: bool,
    is_running: bool,
}

#[derive(Default)]
pub(super) struct Unfinished {
    entries: VecDeque<Entry>,
    last: Ticket,
}

impl Unfinished {
    pub fn add(&mut self, thread: u64, origin: Origin, is_blocking: bool) -> (Ticket, Overlap) {
        // If the last is this thread's and is not contested, all are this thread's.
        let is_contested = self.entries.back().is_some_and(|last| last.thread != thread || last.is_contested)
            && self.entries.iter().any(|entry| entry.thread != thread);
        let mut overlap = Overlap::None;
        if is_contested {
            self.entries.iter_mut().for_each(|entry| entry.is_contested = true);
            let collides = |entry: &Entry| entry.thread != thread && (entry.is_blocking || entry.origin == origin);
            overlap = if self.entries.iter().any(collides) { Overlap::Collision } else { Overlap::Contest };
        }
        self.last.0 += 1;
        let ticket = self.last;
        self.entries.push_back(Entry { ticket, thread, origin, is_blocking, is_contested, is_running: false });
        (ticket, overlap)
    }

    /// Notes that a call runs, and tells whether it is contested.
    pub fn run(&mut self, ticket: Ticket) -> bool {
        self.entries.iter_mut().find(|entry| entry.ticket == ticket).is_some_and(|entry| {
            entry.is_running = true;
            entry.is_contested
        })
    }

    pub fn running(&self) -> Option<Origin> {
        self.entries.iter().find(|entry| entry.is_running).map(|entry| entry.origin)
    }

    pub fn remove(&mut self, ticket: Ticket) {
        if let Some(index) = self.entries.iter().position(|entry| entry.ticket == ticket) {
            self.entries.remove(index);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
