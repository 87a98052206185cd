//! Matching sends with receives.
//!
//! Both ends post a *notice* of what they send or expect, and each pairs the peer's notices with its own, in order
//! per tag. So both reach the same verdict after one trip, and neither waits for an acknowledgement. A short message
//! rides with its notice; a longer one is transferred once it has been matched.

use std::collections::VecDeque;

use allhands_transports::{Event, Fault, Mailbox, Note, Route, Ticket, Transport as _};

use crate::communicator::Links;
use crate::path::Tables;
use crate::topology::Topology;
use crate::{Operation, Transport};

/// What one end says about a message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Notice {
    pub is_send: bool,
    /// A receive that takes a shorter message too.
    pub at_most: bool,
    /// The call that this belongs to has bad arguments.
    pub invalid: bool,
    pub tag: u32,
    pub element: u64,
    pub count: usize,
}

impl Notice {
    fn encode(self) -> Note {
        let flags = u64::from(self.is_send) | u64::from(self.at_most) << 1 | u64::from(self.invalid) << 2;
        [u64::from(self.tag) << 32 | flags, self.element, self.count as u64]
    }

    fn decode([first, element, count]: Note) -> Self {
        let flag = |bit: u32| first >> bit & 1 == 1;
        Self {
            is_send: flag(0),
            at_most: flag(1),
            invalid: flag(2),
            tag: (first >> 32) as u32,
            element,
            count: count as usize,
        }
    }

    fn pairs_with(self, other: Self) -> bool {
        self.is_send != other.is_send && self.tag == other.tag
    }

    /// Whether a paired send and receive agree.
    pub fn fits(self, other: Self) -> bool {
        let (send, receive) = if self.is_send { (self, other) } else { (other, self) };
        let count_fits = send.count == receive.count || (receive.at_most && send.count < receive.count);
        count_fits && send.element == receive.element && !send.invalid && !receive.invalid
    }
}

/// One end of one message.
pub(super) struct Half {
    pub peer: usize,
    pub notice: Notice,
    pub data: *mut u8,
    /// The size of an element.
    pub unit: usize,
    pub route: Route,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unmatched,
    Moving,
    /// It is done once what this rank posted is on its way.
    Settled,
    Finished,
}

struct Entry {
    id: u64,
    half: Half,
    stage: Stage,
    ticket: Ticket,
    theirs: Option<Notice>,
}

/// The mailbox that reaches a rank, and the rank's number there.
#[derive(Clone, Copy)]
struct Address {
    mailbox: usize,
    number: usize,
}

/// Buffers of a request that was dropped, kept until its messages, `ids`, have finished.
pub(super) struct Orphan {
    pub ids: std::ops::Range<u64>,
    pub _buffers: Box<dyn Send>,
}

pub(crate) struct Engine {
    mailboxes: Vec<Box<dyn Mailbox>>,
    addresses: Vec<Address>,
    /// In the order begun.
    entries: Vec<Entry>,
    /// For each peer, the notices that came before their counterparts were begun, with their payloads.
    early: Vec<VecDeque<(Notice, Vec<u8>)>>,
    spare_payloads: Vec<Vec<u8>>,
    /// For each peer, how many receives and how many sends have been begun.
    sequences: Vec<[u64; 2]>,
    pub(super) next_id: u64,
    pub(super) orphans: Vec<Orphan>,
    pub(super) fault: Option<Fault>,
}

// SAFETY: the entries' buffers are lent to the engine, whichever thread drives it, and hold plain data.
unsafe impl Send for Engine {}

impl Entry {
    /// Takes the peer's notice. Returns whether a transfer has to be started.
    #[inline(always)]
    fn settle(&mut self, theirs: Notice, payload: &[u8], payload_limit: usize) -> bool {
        let own = self.half.notice;
        self.theirs = Some(theirs);
        self.stage = Stage::Settled;
        if !own.fits(theirs) {
            return false;
        }
        if self.len() > payload_limit {
            self.stage = Stage::Moving;
            if !own.is_send {
                self.ticket = bytemuck::pod_read_unaligned(payload);
            }
        } else if !own.is_send {
            // SAFETY: the buffer is lent to us, and holds at least the agreed length.
            unsafe { std::slice::from_raw_parts_mut(self.half.data, self.len()) }.copy_from_slice(payload);
        }
        self.stage == Stage::Moving
    }

    /// The bytes of the message, once it is known to fit.
    fn len(&self) -> usize {
        self.theirs.map_or(usize::MAX, |theirs| theirs.count).min(self.half.notice.count) * self.half.unit
    }

    fn transfer(&self, mailbox: &mut dyn Mailbox, number: usize) -> Result<(), Fault> {
        let data = std::ptr::slice_from_raw_parts_mut(self.half.data, self.len());
        // SAFETY: both ends found that the notices fit, and the buffer is lent until the entry ends or all are abandoned.
        unsafe {
            match self.half.notice.is_send {
                true => mailbox.send(number, self.ticket, data, self.half.route),
                false => mailbox.receive(number, self.ticket, data, self.half.route),
            }
        }
    }
}

impl Engine {
    pub fn new(rank: usize, topology: &Topology, links: &Links, tables: &Tables) -> Self {
        let size = topology.job_ranks.len();
        let all_over_network = tables.all.choose(Operation::SendRecv, 0).transport == Transport::Mpi;
        let address = |peer: usize| match peer == rank
            || (topology.host_of[peer] == topology.host_of[rank] && !all_over_network)
        {
            true => Address { mailbox: 0, number: topology.position[peer] },
            false => Address { mailbox: 1, number: peer },
        };
        Self {
            mailboxes: [links.local.mailbox()]
                .into_iter()
                .chain(links.network.as_ref().map(|link| link.mailbox()))
                .collect(),
            addresses: (0..size).map(address).collect(),
            entries: Vec::new(),
            early: vec![VecDeque::new(); size],
            spare_payloads: Vec::new(),
            sequences: vec![[0; 2]; size],
            next_id: 0,
            orphans: Vec::new(),
            fault: None,
        }
    }

    /// Counts a message on its directed pair, and returns its number there.
    pub(super) fn number(&mut self, peer: usize, is_send: bool) -> u64 {
        let sequence = &mut self.sequences[peer][usize::from(is_send)];
        *sequence += 1;
        *sequence
    }

    /// Posts the notice of `half`, which gets the id `next_id`.
    ///
    /// # Safety
    /// Its buffer is valid, and lent to the engine until [`Self::collect`] or [`Self::abandon`].
    #[inline(always)]
    pub(super) unsafe fn begin(&mut self, half: Half) -> Result<(), Fault> {
        let Address { mailbox, number } = self.addresses[half.peer];
        let mailbox = &mut *self.mailboxes[mailbox];
        let (notice, limit) = (half.notice, mailbox.payload_limit());
        let mut entry =
            Entry { id: self.next_id, half, stage: Stage::Unmatched, ticket: Ticket::default(), theirs: None };
        self.next_id += 1;
        let mut payload: &[u8] = &[];
        if notice.is_send {
            // SAFETY: the caller vouches for the buffer.
            payload = unsafe { std::slice::from_raw_parts(entry.half.data, entry.len()) };
            if payload.len() > limit {
                entry.ticket = mailbox.ticket(payload, entry.half.route);
                payload = bytemuck::bytes_of(&entry.ticket);
            }
        }
        mailbox.post(number, notice.encode(), payload)?;
        let early = &mut self.early[entry.half.peer];
        if let Some((theirs, payload)) =
            early.iter().position(|e| notice.pairs_with(e.0)).and_then(|at| early.remove(at))
        {
            if entry.settle(theirs, &payload, limit) {
                entry.transfer(mailbox, number)?;
            }
            self.spare_payloads.push(payload);
        }
        self.entries.push(entry);
        Ok(())
    }

    /// Handles one event with `peer`, and tells whether there was one.
    #[inline]
    pub(super) fn step(&mut self, peer: usize) -> Result<bool, Fault> {
        let Address { mailbox, number } = self.addresses[peer];
        let mailbox = &mut *self.mailboxes[mailbox];
        let limit = mailbox.payload_limit();
        let mut entries = self.entries.iter_mut().filter(|entry| entry.half.peer == peer);
        let (is_send, serial) = match mailbox.next(number)? {
            None => return Ok(false),
            Some(Event::Moved) => return Ok(true),
            Some(Event::Sent(serial)) => (true, serial),
            Some(Event::Received(serial)) => (false, serial),
            Some(Event::Note(note, payload)) => {
                let theirs = Notice::decode(note);
                if let Some(entry) = entries.find(|e| e.stage == Stage::Unmatched && e.half.notice.pairs_with(theirs)) {
                    if entry.settle(theirs, payload, limit) {
                        entry.transfer(mailbox, number)?;
                    }
                } else {
                    let mut kept = self.spare_payloads.pop().unwrap_or_default();
                    payload.clone_into(&mut kept);
                    self.early[peer].push_back((theirs, kept));
                }
                return Ok(true);
            }
        };
        let is_it =
            |e: &&mut Entry| e.stage == Stage::Moving && e.half.notice.is_send == is_send && e.ticket.serial == serial;
        entries.find(is_it).expect("only a started transfer ends").stage = Stage::Settled;
        Ok(true)
    }

    /// Wakes `peer` if it has news, and tells whether all that was posted to it is on its way.
    #[inline]
    pub(super) fn flush(&mut self, peer: usize) -> Result<bool, Fault> {
        let Address { mailbox, number } = self.addresses[peer];
        self.mailboxes[mailbox].flush(number)
    }

    pub(super) fn check(&mut self, peer: usize) -> Result<(), Fault> {
        let Address { mailbox, number } = self.addresses[peer];
        self.mailboxes[mailbox].check(number)
    }

    /// Fails if the peer of an unfinished message that is `awaited` is gone.
    pub(super) fn check_peers(&mut self, awaited: impl Fn(u64, &Half) -> bool) -> Result<(), Fault> {
        let entries =
            self.entries.iter().filter(|entry| entry.stage != Stage::Finished && awaited(entry.id, &entry.half));
        entries
            .map(|entry| self.addresses[entry.half.peer])
            .try_for_each(|to| self.mailboxes[to.mailbox].check(to.number))
    }

    /// Moves all messages on a little, and tells whether anything happened.
    #[inline]
    pub(super) fn progress(&mut self) -> Result<bool, Fault> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let mut moved = false;
        for index in 0..self.entries.len() {
            if matches!(self.entries[index].stage, Stage::Unmatched | Stage::Moving) {
                moved |= self.step(self.entries[index].half.peer)?;
            }
        }
        for index in 0..self.entries.len() {
            let (stage, peer) = (self.entries[index].stage, self.entries[index].half.peer);
            match (stage, stage != Stage::Finished && self.flush(peer)?) {
                (Stage::Settled, true) => (self.entries[index].stage, moved) = (Stage::Finished, true),
                (Stage::Settled, false) => moved |= self.step(peer)?,
                _ => {}
            }
        }
        Ok(moved)
    }

    /// The messages that have not finished, with their ids.
    #[inline]
    pub(super) fn unfinished(&self) -> impl Iterator<Item = (u64, &Half)> {
        self.entries.iter().filter(|entry| entry.stage != Stage::Finished).map(|entry| (entry.id, &entry.half))
    }

    /// Forgets the finished message `id`, and returns the peer's notice.
    #[inline]
    pub(super) fn collect(&mut self, id: u64) -> Option<Notice> {
        let index = self.entries.iter().position(|entry| entry.id == id)?;
        self.entries.remove(index).theirs
    }

    /// The oldest send of `peer` with `tag` that no receive has been begun for.
    pub(super) fn waiting_send(&self, peer: usize, tag: u32) -> Option<Notice> {
        self.early[peer].iter().map(|early| early.0).find(|notice| notice.is_send && notice.tag == tag)
    }

    /// Takes out the orphans whose messages have finished. They must be dropped with the engine unlocked.
    pub(super) fn finished_orphans(&mut self) -> Vec<Orphan> {
        let (finished, waiting): (Vec<_>, _) = std::mem::take(&mut self.orphans)
            .into_iter()
            .partition(|orphan| !self.unfinished().any(|(id, _)| orphan.ids.contains(&id)));
        self.orphans = waiting;
        self.entries.retain(|entry| !finished.iter().any(|orphan| orphan.ids.contains(&entry.id)));
        finished
    }

    /// Ends the engine as this rank leaves. Receives that nothing has matched can go quietly: no peer touches them.
    pub(super) fn withdraw(&mut self, fault: &Fault) {
        self.entries.retain(|entry| entry.stage != Stage::Unmatched || entry.half.notice.is_send);
        if self.unfinished().next().is_some() {
            self.abandon(fault);
        }
        self.fault.get_or_insert_with(|| fault.clone());
    }

    /// Lets go of the buffers of all unfinished messages, for good.
    #[cold]
    pub(super) fn abandon(&mut self, fault: &Fault) {
        if self.fault.is_none() {
            self.mailboxes.iter_mut().for_each(|mailbox| mailbox.abandon(fault));
            self.entries.retain(|entry| entry.stage == Stage::Finished);
            self.fault = Some(fault.clone());
        }
    }
}
