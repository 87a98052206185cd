//! Handing packed cells to the peers that share this rank's memory, through [slots](allhands_transports::local::slots).
//!
//! These are not messages, and nothing is matched: there are no tags and no queues. A plan fixes each pair's memory when
//! it is made, and the nth exchange that a rank posts to a peer belongs to the nth that the peer posts to it.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex};

use allhands_transports::local::slots::{Direction, Pair};
use allhands_transports::{Fault, Progress, lock};

use super::header::Header;
use crate::group::deadlock::Kind;
use crate::group::{Group, WaitIn, Watchdog};
use crate::{Call, Communicator, Result, Shared};

/// The `len` bytes at `offset` in the part of `buffer` that belongs to `owner`.
fn locate(comm: &Communicator, buffer: &Shared<u8>, owner: usize, offset: usize, len: usize) -> *mut u8 {
    let part = comm.group().links.shared_memory().part(&buffer.buffer, comm.group().topology.position[owner]);
    let part = part.filter(|part| offset + len <= part.len()).expect("both ranks planned the same memory");
    part.cast::<u8>().as_ptr().wrapping_add(offset)
}

/// How many exchanges each pair of ranks has begun, in all plans of a grid. They show a peer that runs another plan.
pub(super) struct ExchangeCounters {
    /// By rank, how many this rank has posted to it, through slots or in messages.
    pub posted: Arc<Mutex<Vec<u64>>>,
    /// By position on the host, how many that rank has posted to this one.
    received: Shared<u8>,
}

impl ExchangeCounters {
    #[track_caller]
    pub fn new(comm: &Communicator) -> Result<Self> {
        let received = comm.alloc(Direction::COUNTER_LEN * comm.group().topology.neighbours(comm.rank()).len())?;
        Ok(Self { posted: comm.halo_posts(), received })
    }
}

/// The slots of one plan.
pub(super) struct Slots {
    /// Each peer, with the slots to and from it.
    pub pairs: Vec<(usize, Pair<Header>)>,
    _buffer: Shared<u8>,
}

impl Slots {
    /// Makes slots for `peers`, each given with its bytes of cells. It is collective. `counters` must outlive them.
    #[track_caller]
    pub fn new(comm: &Communicator, counters: &ExchangeCounters, peers: &[(usize, usize)]) -> Result<Self> {
        let (mut offsets, mut total) = (vec![0; comm.size()], 0usize);
        for &(peer, bytes) in peers {
            offsets[peer] = total;
            total = total.saturating_add(Direction::slots_len(bytes));
        }
        let buffer = comm.alloc(total)?;
        let mut their_offsets = offsets.clone();
        comm.all_to_all_in_place(&mut their_offsets)?;
        let pair = |&(peer, bytes): &(usize, usize)| {
            let direction = |from: usize, to: usize, offset: usize| {
                let counter = Direction::COUNTER_LEN * comm.group().topology.position[from];
                Direction {
                    slots: locate(comm, &buffer, to, offset, Direction::slots_len(bytes)),
                    counter: locate(comm, &counters.received, to, counter, Direction::COUNTER_LEN),
                }
            };
            let (incoming, outgoing) =
                (direction(peer, comm.rank(), offsets[peer]), direction(comm.rank(), peer, their_offsets[peer]));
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
    pub unsafe fn post(&mut self, comm: &Communicator, counters: &ExchangeCounters, header: Header) {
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

    /// Tells whether the exchange has ended with all peers. Only a poll that `reads_counters` notices one in another plan.
    #[inline]
    pub fn poll(&mut self, reads_counters: bool) -> bool {
        self.pairs.iter_mut().fold(true, |all, (_, pair)| pair.poll(reads_counters) & all)
    }

    /// Waits until the exchange has ended with all peers.
    #[inline]
    pub fn wait(&mut self, comm: &Communicator, call: Call) -> Result<()> {
        let group = comm.group();
        // ExchangeCounters are left alone until the wait is about to sleep, so that their writers keep them in cache.
        let (slots, is_slow) = (RefCell::new(self), Cell::new(false));
        let poll = || Ok(if slots.borrow_mut().poll(is_slow.get()) { Progress::Done } else { Progress::Idle });
        let check = || {
            is_slow.set(true);
            slots.borrow_mut().check(comm)
        };
        let need = |group: &Group| {
            let pairs = &slots.borrow().pairs;
            Some(group.need(Kind::Halo, pairs.iter().filter_map(|(peer, pair)| Some((*peer, pair.awaited()? - 1)))))
        };
        let watch = Watchdog { group, call: WaitIn(&call, need) };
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
