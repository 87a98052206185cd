//! Handing packed cells to the ranks that share this one's memory.
//!
//! This file lays the [slots](allhands_transports::local::slots) out, numbers the exchanges, and waits for them.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::{Arc, Mutex};

use allhands_transports::local::slots::{Direction, Pair};
use allhands_transports::{Fault, Progress, lock};

use super::header::Header;
use crate::group::Group;
use crate::group::deadlock::{Kind, Need};
use crate::group::{Waiting, Watchdog};
use crate::{Call, Communicator, Operation, Result, Shared};

/// Whether this rank reaches `peer` through slots. The peer finds the same.
pub(super) fn is_near(comm: &Communicator, peer: usize) -> bool {
    comm.host_of(peer) == comm.host_of(comm.rank()) && !comm.path(Operation::SendRecv, 0).transport.is_network()
}

/// The `len` bytes at `offset` in the part of `buffer` that belongs to `owner`.
fn locate(comm: &Communicator, buffer: &Shared<u8>, owner: usize, offset: usize, len: usize) -> *mut u8 {
    let part = comm.group().links.shared_memory().part(&buffer.buffer, comm.group().topology.position[owner]);
    let part = part.filter(|part| offset + len <= part.len()).expect("both ranks planned the same memory");
    part.cast::<u8>().as_ptr().wrapping_add(offset)
}

/// What the plans of a grid have in common.
pub(super) struct Counters {
    /// By rank, near or far, how many exchanges this rank has posted to it.
    pub posted: Arc<Mutex<Vec<u64>>>,
    /// By position on the host, how many that rank has posted to this one.
    received: Shared<u8>,
}

impl Counters {
    #[track_caller]
    pub fn new(comm: &Communicator) -> Result<Self> {
        let received = comm.alloc(Direction::COUNTER_LEN * comm.group().topology.neighbours(comm.rank()).len())?;
        let posted = comm.halo_posts();
        Ok(Self { posted, received })
    }
}

/// One plan's pairs.
pub(super) struct Slots {
    /// Each with its peer.
    pub pairs: Vec<(usize, Pair<Header>)>,
    _buffer: Shared<u8>,
}

impl Slots {
    /// Makes slots for near `peers`, with room for so many bytes. It is collective. `counters` must outlive them.
    #[track_caller]
    pub fn new(comm: &Communicator, counters: &Counters, peers: &[(usize, usize)]) -> Result<Self> {
        let (mut offsets, mut total) = (vec![0; comm.size()], 0usize);
        for &(peer, bytes) in peers {
            offsets[peer] = total;
            total = total.saturating_add(Direction::slots_len(bytes));
        }
        let buffer = comm.alloc(total)?;
        let mut their_offsets = offsets.clone();
        comm.all_to_all_in_place(&mut their_offsets)?;
        let pair = |&(peer, bytes): &(usize, usize)| {
            let lane = |from: usize, to: usize, offset: usize| {
                let counter = Direction::COUNTER_LEN * comm.group().topology.position[from];
                Direction {
                    slots: locate(comm, &buffer, to, offset, Direction::slots_len(bytes)),
                    counter: locate(comm, &counters.received, to, counter, Direction::COUNTER_LEN),
                }
            };
            let (incoming, outgoing) =
                (lane(peer, comm.rank(), offsets[peer]), lane(comm.rank(), peer, their_offsets[peer]));
            // SAFETY: `alloc` gives zeroed and aligned memory, which `_buffer` and the counters keep mapped. The peer
            // works out the same two directions, and those of different pairs do not overlap.
            (peer, unsafe { Pair::new(incoming, outgoing, bytes) })
        };
        Ok(Self { pairs: peers.iter().map(pair).collect(), _buffer: buffer })
    }

    /// Posts what is in the outboxes.
    ///
    /// # Safety
    /// The last exchange has ended.
    #[inline]
    pub unsafe fn post(&mut self, comm: &Communicator, counters: &Counters, header: Header) {
        let mut posted = lock(&counters.posted);
        for (peer, pair) in &mut self.pairs {
            posted[*peer] += 1;
            // SAFETY: the caller has ended the last exchange, and the lock keeps all plans' posts in order.
            unsafe { pair.post(posted[*peer], header) };
        }
        drop(posted);
        self.pairs
            .iter()
            .for_each(|(peer, _)| comm.group().links.shared_memory().wake(comm.group().topology.position[*peer]));
    }

    /// Tells whether the exchange has ended with all peers.
    #[inline]
    pub fn poll(&mut self, thorough: bool) -> bool {
        self.pairs.iter_mut().fold(true, |all, (_, pair)| pair.poll(thorough) & all)
    }

    /// Waits until the exchange has ended with all peers.
    #[inline]
    pub fn wait(&mut self, comm: &Communicator, call: Call) -> Result<()> {
        let group = comm.group();
        // Counters are left alone until the wait is about to sleep, so that their writers keep them in cache.
        let (slots, is_late) = (RefCell::new(self), Cell::new(false));
        let poll = || Ok(if slots.borrow_mut().poll(is_late.get()) { Progress::Done } else { Progress::Idle });
        let check = || {
            is_late.set(true);
            slots.borrow_mut().check(comm)
        };
        let watch = Watchdog { group, call: Exchanging(call, &slots) };
        group.links.wait(&watch, poll, check).map_err(|fault| group.fail(call, fault))
    }

    /// Fails if a peer is gone without having posted.
    pub fn check(&mut self, comm: &Communicator) -> Result<(), Fault> {
        self.pairs.iter_mut().filter(|(_, pair)| pair.awaited().is_some()).try_for_each(|(peer, pair)| {
            let verdict = comm.group().links.shared_memory().check(comm.group().topology.position[*peer]);
            if pair.poll(true) { Ok(()) } else { verdict }
        })
    }
}

/// A wait for the peers' posts.
struct Exchanging<'a, 'b>(Call, &'a RefCell<&'b mut Slots>);

impl fmt::Display for Exchanging<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Waiting for Exchanging<'_, '_> {
    fn need(&self, group: &Group) -> Option<Need> {
        let slots = self.1.borrow();
        Some(group.need(Kind::Halo, slots.pairs.iter().filter_map(|(peer, pair)| Some((*peer, pair.awaited()? - 1)))))
    }
}
