//! The tags of groups and of transfers.
//!
//! MPI promises only 32,767 tags, and UCX has 2^23, which a long job uses up. So tags are recycled. A group keeps those
//! that it has taken until all of its ranks have left it, since any of them may still send or receive with one.

use std::collections::HashSet;
use std::ffi::c_int;
use std::sync::Mutex;

use super::TAGS_PER_GROUP;
use crate::{Fault, lock};

/// Gives out rising ids, each of which stands for the *slot* that is its remainder modulo `slots`.
pub(super) struct IdPool {
    slots: u64,
    /// The last number given, and the slots that are held.
    state: Mutex<(u64, HashSet<u64>)>,
}

impl IdPool {
    /// A number that has not been given before and is not 0. Its slot is free, unless none is.
    pub fn fresh(&self) -> u64 {
        let (last, held) = &mut *lock(&self.state);
        *last += 1;
        while held.contains(&(*last % self.slots)) && (held.len() as u64) < self.slots {
            *last += 1;
        }
        *last
    }

    /// Whether the slot of `number` is free, and may have been held before.
    pub fn is_recycled(&self, number: u64) -> bool {
        number >= self.slots && !lock(&self.state).1.contains(&(number % self.slots))
    }

    /// Keeps the slot of `number` from being given again, and tells whether it was free.
    pub fn hold(&self, number: u64) -> bool {
        lock(&self.state).1.insert(number % self.slots)
    }

    pub fn release(&self, number: u64) {
        lock(&self.state).1.remove(&(number % self.slots));
    }
}

pub(super) struct Tags {
    /// Of this rank's groups.
    pub contexts: IdPool,
    /// Of the transfers that this rank sends. A slot is a tag.
    pub transfers: IdPool,
}

impl Tags {
    /// For an MPI whose largest tag is `limit`.
    pub fn new(limit: u64) -> Self {
        let pool = |slots| IdPool { slots, state: Mutex::default() };
        Self { contexts: pool(limit / TAGS_PER_GROUP), transfers: pool(limit) }
    }

    /// The first of a group's tags. Tag 0 is that of control messages.
    pub fn first_of_group(&self, context: u64) -> c_int {
        (1 + context % self.contexts.slots * TAGS_PER_GROUP) as c_int
    }

    /// Holds a tag for transfers, if there is one.
    pub fn take_for_transfers(&self) -> Option<c_int> {
        let number = self.transfers.fresh();
        self.transfers.hold(number).then_some((number % self.transfers.slots) as c_int)
    }
}

pub(super) fn none_left(what: &str) -> Fault {
    Fault::System(format!("MPI has no tags left: there are too many {what}"))
}
