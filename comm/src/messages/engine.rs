//! Matching sends with receives.
//!
//! Both ends post a *notice* of what they send or expect, and each pairs the peer's notices with its own, in order
//! per tag. So both reach the same verdict after one trip, and neither waits for an acknowledgement. A short message
//! rides with its notice; a longer one is transferred once it has been matched.
//!
//! A notice cannot be taken back, since the peer may have acted on it. So a receive that may be cancelled *holds* its
//! notice back until the send's has come or it is waited for. So do later ones with its peer and tag, to keep their order.

mod shortcut;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;

use allhands_transports::{Envelope, EnvelopeCounts, Event, Fault, Link as _, Mailbox, Route, TransferId};

use crate::Operation;
use crate::group::Group;

/// The ids of all messages.
pub(crate) const ALL: Range<u64> = 0..u64::MAX;

/// What one end says about a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Notice {
    pub is_send: bool,
    /// A receive that takes a shorter message too.
    pub at_most: bool,
    /// The call that this belongs to has bad arguments.
    pub invalid: bool,
    /// Its buffer is on a GPU, so the data does not travel with this message.
    pub on_device: bool,
    /// The digest of its call's key has been mixed into `element`.
    pub has_key: bool,
    /// A program's tags have 32 bits. Those above, of up to 59 bits, are the library's own.
    pub tag: u64,
    pub element: u64,
    pub count: usize,
}

impl Notice {
    fn encode(self) -> Envelope {
        let flags = u64::from(self.is_send) | u64::from(self.at_most) << 1 | u64::from(self.invalid) << 2;
        let flags = flags | u64::from(self.on_device) << 3 | u64::from(self.has_key) << 4;
        [self.tag << 5 | flags, self.element, self.count as u64]
    }

    fn decode([first, element, count]: Envelope) -> Self {
        let flag = |bit: u32| first >> bit & 1 == 1;
        Self {
            is_send: flag(0),
            at_most: flag(1),
            invalid: flag(2),
            on_device: flag(3),
            has_key: flag(4),
            tag: first >> 5,
            element,
            count: count as usize,
        }
    }

    /// Whether a paired send and receive agree.
    pub fn fits(self, other: Self) -> bool {
        let (send, receive) = if self.is_send { (self, other) } else { (other, self) };
        let count_fits = send.count == receive.count || (receive.at_most && send.count < receive.count);
        count_fits
            && (send.element, send.on_device) == (receive.element, receive.on_device)
            && !send.invalid
            && !receive.invalid
    }
}

/// One end of one message.
pub(crate) struct Half {
    pub peer: usize,
    pub notice: Notice,
    pub data: *mut u8,
    /// The size of an element.
    pub unit: usize,
    pub route: Route,
    /// Its notice has been posted, perhaps by the shortcut.
    pub is_posted: bool,
    pub is_cancellable: bool,
}

struct Entry {
    id: u64,
    half: Half,
    transfer: TransferId,
    /// How much had been queued for the peer with this end's notice.
    mark: u64,
    theirs: Option<Notice>,
    is_finished: bool,
}

/// A peer's notice that came before our end was begun.
struct Early {
    notice: Notice,
    payload: Vec<u8>,
    /// How often a receive from any rank has preferred another rank's send to this one.
    passed_over: u32,
}

/// The messages between this rank and one other. Each pair of queues is for receives and for sends.
#[derive(Default)]
struct Peer {
    /// The mailbox that reaches it, and its number there.
    mailbox: usize,
    number: usize,
    /// The ids and tags of our entries that wait for its notices.
    unmatched: [VecDeque<(u64, u64)>; 2],
    /// How many of those hold their own notices back.
    holding: usize,
    /// By our side.
    early: [VecDeque<Early>; 2],
    /// The ids and serials of the transfers under way.
    moving: [VecDeque<(u64, u64)>; 2],
    /// The marks and ids of entries that end once so much is on its way. What was queued later must not hold them
    /// up, since the peer may not take it before it has a use for it.
    settled: BinaryHeap<Reverse<(u64, u64)>>,
    /// How many messages have been begun.
    sequences: [u64; 2],
    /// How many sends with tag 0 it has told this rank of, and how many this rank has begun.
    sends_with_tag_zero: [u64; 2],
    is_active: bool,
}

impl Peer {
    /// Counts a notice, its own or ours, if it is of a send with tag 0.
    #[inline(always)]
    fn count(&mut self, notice: Notice, is_ours: bool) {
        self.sends_with_tag_zero[usize::from(is_ours)] += u64::from(notice.is_send && notice.tag == 0);
    }

    /// Keeps a notice that has come before our end was begun.
    fn keep(&mut self, theirs: Notice, payload: &[u8], spares: &mut Vec<Vec<u8>>) {
        let mut kept = spares.pop().unwrap_or_default();
        payload.clone_into(&mut kept);
        self.early[usize::from(!theirs.is_send)].push_back(Early { notice: theirs, payload: kept, passed_over: 0 });
    }

    /// Its oldest send with `tag` that no receive has been begun for.
    fn waiting_send(&mut self, tag: u32) -> Option<&mut Early> {
        self.early[0].iter_mut().find(|early| early.notice.tag == u64::from(tag))
    }

    #[inline]
    fn awaits_events(&self) -> bool {
        self.unmatched.iter().any(|queue| !queue.is_empty()) || self.moving.iter().any(|queue| !queue.is_empty())
    }
}

/// Takes the first item that `is_it`, which is nearly always the front one.
#[inline]
fn take_first<T>(queue: &mut VecDeque<T>, is_it: impl Fn(&T) -> bool) -> Option<T> {
    let index = queue.iter().position(is_it)?;
    if index == 0 { queue.pop_front() } else { queue.remove(index) }
}

/// Buffers of a request that was dropped, kept until its messages, `ids`, have finished.
pub(crate) struct Orphan {
    pub ids: Range<u64>,
    pub _buffers: Box<dyn Send>,
}

/// In the order begun, and so of rising ids.
#[derive(Default)]
struct Entries(VecDeque<Entry>);

impl Entries {
    /// The index of the first entry from `id` on.
    #[inline]
    fn index(&self, id: u64) -> usize {
        // Unless some in between have been collected, the id tells.
        let guess = id.saturating_sub(self.0.front().map_or(0, |first| first.id)) as usize;
        if self.0.get(guess).is_some_and(|entry| entry.id == id) {
            guess
        } else {
            self.0.partition_point(|entry| entry.id < id)
        }
    }

    #[inline]
    fn get(&mut self, id: u64) -> &mut Entry {
        let index = self.index(id);
        &mut self.0[index]
    }
}

pub(crate) struct Engine {
    mailboxes: Vec<Box<dyn Mailbox>>,
    peers: Vec<Peer>,
    /// The peers that have unfinished entries.
    active: Vec<usize>,
    entries: Entries,
    spare_payloads: Vec<Vec<u8>>,
    pub(crate) next_id: u64,
    pub(crate) orphans: Vec<Orphan>,
    pub(crate) fault: Option<Fault>,
}

// SAFETY: the entries' buffers are lent to the engine, whichever thread drives it, and hold plain data.
unsafe impl Send for Engine {}

impl Entry {
    /// Takes the peer's notice. Returns whether the message has to be transferred.
    #[inline(always)]
    fn settle(&mut self, theirs: Notice, payload: &[u8], payload_limit: usize) -> bool {
        self.theirs = Some(theirs);
        let (fits, is_long) = (self.half.notice.fits(theirs), self.len() > payload_limit);
        match (fits && !self.half.notice.is_send, is_long) {
            (true, true) => self.transfer = bytemuck::pod_read_unaligned(payload),
            (true, false) => {
                // SAFETY: the buffer is lent to us, and holds at least the agreed length.
                unsafe { std::slice::from_raw_parts_mut(self.half.data, self.len()) }.copy_from_slice(payload)
            }
            (false, _) => {}
        }
        fits && is_long
    }

    /// The bytes of the message, once it is known to fit.
    #[inline]
    fn len(&self) -> usize {
        self.theirs.map_or(usize::MAX, |theirs| theirs.count).min(self.half.notice.count) * self.half.unit
    }

    /// Posts its notice, unless that has been done.
    #[inline(always)]
    fn post(&mut self, to: usize, payload: &[u8], mailbox: &mut dyn Mailbox) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.half.is_posted, true) {
            mailbox.post(to, self.half.notice.encode(), payload)?;
        }
        self.mark = mailbox.queued(to);
        Ok(())
    }

    /// Moves a settled entry on to its transfer, if it has one, or else to its end.
    #[inline(always)]
    fn proceed(&mut self, has_transfer: bool, peer: &mut Peer, mailbox: &mut dyn Mailbox) -> Result<(), Fault> {
        if !has_transfer {
            peer.settled.push(Reverse((self.mark, self.id)));
            return Ok(());
        }
        let (data, is_send) =
            (std::ptr::slice_from_raw_parts_mut(self.half.data, self.len()), self.half.notice.is_send);
        peer.moving[usize::from(is_send)].push_back((self.id, self.transfer.serial));
        let queued = mailbox.queued(peer.number);
        // SAFETY: both ends found that the notices fit, and the buffer is lent until the entry ends or all are abandoned.
        unsafe {
            match is_send {
                true => mailbox.send(peer.number, self.transfer, data, self.half.route),
                false => mailbox.receive(peer.number, self.transfer, data, self.half.route),
            }
        }?;
        // If that queued an acknowledgement, the peer takes all that comes until it has it.
        self.mark = if mailbox.queued(peer.number) > queued { mailbox.queued(peer.number) } else { self.mark };
        Ok(())
    }
}

impl Engine {
    pub fn new(&Group { rank, ref topology, ref links, ref tables, .. }: &Group) -> Self {
        let all_over_network = tables.all.choose(Operation::SendRecv, 0).transport.is_network();
        let peer = |peer: usize| match peer == rank
            || (topology.host_of[peer] == topology.host_of[rank] && !all_over_network)
        {
            true => Peer { mailbox: 0, number: topology.position[peer], ..Peer::default() },
            false => Peer { mailbox: 1, number: peer, ..Peer::default() },
        };
        Self {
            mailboxes: [links.host().mailbox()]
                .into_iter()
                .chain(links.network.as_ref().map(|link| link.mailbox()))
                .collect(),
            peers: (0..topology.job_ranks.len()).map(peer).collect(),
            active: Vec::new(),
            entries: Entries::default(),
            spare_payloads: Vec::new(),
            next_id: 0,
            orphans: Vec::new(),
            fault: None,
        }
    }

    /// Counts a message on its directed pair, and returns its number there.
    #[inline]
    pub(crate) fn number(&mut self, peer: usize, is_send: bool) -> u64 {
        let sequence = &mut self.peers[peer].sequences[usize::from(is_send)];
        *sequence += 1;
        *sequence
    }

    /// How many messages with tag 0 this rank has sent to `peer`, or taken from it. Both ends give a message the same
    /// number by this count, and not by [`Self::number`], since messages with different tags overtake each other.
    pub fn count_with_tag_zero(&self, peer: usize, is_send: bool) -> u64 {
        let peer = &self.peers[peer];
        let untaken = peer.early[0].iter().filter(|early| !is_send && early.notice.tag == 0).count();
        peer.sends_with_tag_zero[usize::from(is_send)] - untaken as u64
    }

    /// Begins `half`, which gets the id `next_id`.
    ///
    /// # Safety
    /// Its buffer is valid, and lent to the engine until [`Self::collect`] or [`Self::abandon`].
    #[inline(always)]
    pub(crate) unsafe fn begin(&mut self, half: Half) -> Result<(), Fault> {
        let (id, notice, peer) = (self.next_id, half.notice, &mut self.peers[half.peer]);
        let (mailbox, side) = (&mut *self.mailboxes[peer.mailbox], usize::from(notice.is_send));
        let limit = mailbox.payload_limit();
        self.next_id += 1;
        if !std::mem::replace(&mut peer.is_active, true) {
            self.active.push(half.peer);
        }
        let early = take_first(&mut peer.early[side], |early| early.notice.tag == notice.tag);
        let mut follows_held = || {
            let last = peer.unmatched[side].iter().rfind(|waiting| waiting.1 == notice.tag);
            last.is_some_and(|&(id, _)| !self.entries.get(id).half.is_posted)
        };
        let holds = early.is_none() && (half.is_cancellable || (peer.holding > 0 && follows_held()));
        let entry = self.entries.0.push_back_mut(Entry {
            id,
            half,
            transfer: TransferId::default(),
            mark: 0,
            theirs: None,
            is_finished: false,
        });
        let transfer;
        let mut payload: &[u8] = &[];
        if notice.is_send {
            // SAFETY: the caller vouches for the buffer.
            payload = unsafe { std::slice::from_raw_parts(entry.half.data, entry.len()) };
            if payload.len() > limit {
                transfer = mailbox.prepare_transfer(payload, entry.half.route);
                (entry.transfer, payload) = (transfer, bytemuck::bytes_of(&transfer));
            }
        }
        if !entry.half.is_posted {
            peer.count(notice, true);
        }
        match holds {
            true => peer.holding += 1,
            false => entry.post(peer.number, payload, mailbox)?,
        }
        let Some(Early { notice: theirs, payload, .. }) = early else {
            peer.unmatched[side].push_back((id, notice.tag));
            return Ok(());
        };
        let has_transfer = entry.settle(theirs, &payload, limit);
        self.spare_payloads.push(payload);
        entry.proceed(has_transfer, peer, mailbox)
    }

    /// Handles one event with `peer`, and tells whether there was one.
    #[inline]
    pub(crate) fn step(&mut self, peer: usize) -> Result<bool, Fault> {
        let peer = &mut self.peers[peer];
        let mailbox = &mut *self.mailboxes[peer.mailbox];
        let limit = mailbox.payload_limit();
        let (is_send, serial) = match mailbox.next(peer.number)? {
            None => return Ok(false),
            Some(Event::Moved) => return Ok(true),
            Some(Event::Sent(serial)) => (true, serial),
            Some(Event::Received(serial)) => (false, serial),
            Some(Event::Envelope(envelope, payload)) => {
                let theirs = Notice::decode(envelope);
                peer.count(theirs, false);
                let side = usize::from(!theirs.is_send);
                if let Some((id, _)) = take_first(&mut peer.unmatched[side], |waiting| waiting.1 == theirs.tag) {
                    let entry = self.entries.get(id);
                    let has_transfer = entry.settle(theirs, payload, limit);
                    if !entry.half.is_posted {
                        peer.holding -= 1;
                        entry.post(peer.number, &[], mailbox)?;
                    }
                    entry.proceed(has_transfer, peer, mailbox)?;
                } else {
                    peer.keep(theirs, payload, &mut self.spare_payloads);
                }
                return Ok(true);
            }
        };
        let ended = take_first(&mut peer.moving[usize::from(is_send)], |moving| moving.1 == serial);
        let id = ended.expect("only a started transfer ends").0;
        peer.settled.push(Reverse((self.entries.get(id).mark, id)));
        Ok(true)
    }

    /// Wakes `peer` if it has news, and tells how much of what was queued for it is on its way.
    #[inline]
    pub(crate) fn flush(&mut self, peer: usize) -> Result<u64, Fault> {
        self.mailboxes[self.peers[peer].mailbox].flush(self.peers[peer].number)
    }

    pub(crate) fn check(&mut self, peer: usize) -> Result<(), Fault> {
        self.mailboxes[self.peers[peer].mailbox].check(self.peers[peer].number)
    }

    /// Fails if the peer of an unfinished message that is `awaited` is gone.
    pub(crate) fn check_peers(&mut self, ids: Range<u64>, awaited: impl Fn(&Half) -> bool) -> Result<(), Fault> {
        for index in 0..self.active.len() {
            let peer = self.active[index];
            if self.unfinished(ids.clone()).any(|(_, half)| half.peer == peer && awaited(half)) {
                self.check(peer)?;
            }
        }
        Ok(())
    }

    /// Moves all messages on a little, and tells whether anything happened.
    #[inline]
    pub(crate) fn progress(&mut self) -> Result<bool, Fault> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let mut moved = false;
        for index in (0..self.active.len()).rev() {
            let rank = self.active[index];
            // An exchange brings two notices. More at once would keep the other peers waiting.
            for _ in 0..2 {
                if !(self.peers[rank].awaits_events() && self.step(rank)?) {
                    break;
                }
                moved = true;
            }
            let (flushed, peer) = (self.flush(rank)?, &mut self.peers[rank]);
            while let Some(&Reverse((_, id))) = peer.settled.peek().filter(|first| first.0.0 <= flushed) {
                peer.settled.pop();
                (self.entries.get(id).is_finished, moved) = (true, true);
            }
            match (peer.awaits_events(), peer.settled.is_empty()) {
                (true, _) => {}
                (false, false) => moved |= self.step(rank)?,
                (false, true) => {
                    peer.is_active = false;
                    self.active.swap_remove(index);
                }
            }
        }
        Ok(moved)
    }

    /// The messages among `ids` that have not finished.
    #[inline]
    pub(crate) fn unfinished(&self, ids: Range<u64>) -> impl Iterator<Item = (u64, &Half)> {
        let entries = self.entries.0.range(self.entries.index(ids.start)..).take_while(move |entry| entry.id < ids.end);
        entries.filter(|entry| !entry.is_finished).map(|entry| (entry.id, &entry.half))
    }

    /// Forgets the finished message `id`, and returns the peer's notice.
    #[inline]
    pub(crate) fn collect(&mut self, id: u64) -> Option<Notice> {
        let index = self.entries.index(id);
        let theirs = self.entries.0.get(index).filter(|entry| entry.id == id)?.theirs;
        let _forgotten = if index == 0 { self.entries.0.pop_front() } else { self.entries.0.remove(index) };
        theirs
    }

    /// How many elements the message `id` moves, once the peer's notice has come. It is 0 if the two do not fit.
    #[allow(dead_code, reason = "only builds for GPUs use it")]
    pub(crate) fn agreed_count(&self, id: u64) -> Option<usize> {
        let entry = self.entries.0.get(self.entries.index(id)).filter(|entry| entry.id == id)?;
        let (own, theirs) = (entry.half.notice, entry.theirs?);
        Some(if own.fits(theirs) { own.count.min(theirs.count) } else { 0 })
    }

    /// Whether `peer` has a send with `tag` that no receive has been begun for.
    pub(crate) fn has_waiting_send(&mut self, peer: usize, tag: u32) -> bool {
        self.peers[peer].waiting_send(tag).is_some()
    }

    /// Chooses a send of one of `peers` with `tag` that no receive has been begun for. It is the one that has been passed
    /// over most often, so no peer is served twice while another waits.
    pub(crate) fn choose_send(&mut self, peers: Range<usize>, tag: u32) -> Option<(usize, Notice)> {
        let waiting = peers.clone().zip(&mut self.peers[peers]).filter_map(|(rank, peer)| {
            let early = peer.waiting_send(tag)?;
            early.passed_over += 1;
            Some((early.passed_over, rank, early.notice))
        });
        waiting.min_by_key(|send| Reverse(send.0)).map(|(_, rank, notice)| (rank, notice))
    }

    /// Posts the held notices among `ids`, which are being waited for, except those that follow another held one.
    pub(crate) fn release(&mut self, ids: Range<u64>) -> Result<(), Fault> {
        for &rank in self.active.iter().filter(|_| self.fault.is_none()) {
            let (peer, mut held_tags) = (&mut self.peers[rank], Vec::new());
            for &(id, tag) in peer.unmatched[0].iter().take_while(|waiting| waiting.0 < ids.end) {
                let entry = self.entries.get(id);
                if entry.half.is_posted {
                    continue;
                }
                if id < ids.start {
                    held_tags.push(tag);
                } else if !held_tags.contains(&tag) {
                    peer.holding -= 1;
                    entry.post(peer.number, &[], &mut *self.mailboxes[peer.mailbox])?;
                }
            }
        }
        Ok(())
    }

    /// The ids and peers of the cancellable receives among `ids` that have not met their sends.
    pub(crate) fn cancellable(&self, ids: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
        self.unfinished(ids)
            .filter(|(_, half)| half.is_cancellable && !half.is_posted)
            .map(|(id, half)| (id, half.peer))
    }

    /// Forgets those that are [cancellable](Self::cancellable). Their peers never knew of them.
    pub(crate) fn cancel(&mut self, ids: Range<u64>) {
        for (id, rank) in self.cancellable(ids).collect::<Vec<_>>() {
            let peer = &mut self.peers[rank];
            take_first(&mut peer.unmatched[0], |waiting| waiting.0 == id);
            peer.holding -= 1;
            peer.sequences[0] -= 1;
            self.collect(id);
        }
    }

    /// The messages among `ids` for which the peer's notice has not come.
    pub(crate) fn unmatched(&self, ids: Range<u64>) -> impl Iterator<Item = &Half> {
        let entries = self.entries.0.iter().filter(move |entry| ids.contains(&entry.id) && !entry.is_finished);
        entries.filter(|entry| entry.theirs.is_none()).map(|entry| &entry.half)
    }

    /// The tag of the oldest end of `peer` that would match ours but for its `tag`. The library's own tags do not count.
    pub(crate) fn other_tag(&self, peer: usize, is_send: bool, tag: u64) -> Option<u32> {
        let tags = self.peers[peer].early[usize::from(is_send)].iter().map(|early| early.notice.tag);
        tags.filter(|&other| other != tag).find_map(|other| other.try_into().ok())
    }

    /// Whether a receive from `peer` has yet to meet its send.
    pub(crate) fn is_receiving(&self, peer: usize) -> bool {
        !self.peers[peer].unmatched[0].is_empty()
    }

    pub(crate) fn notices(&self, peer: usize) -> EnvelopeCounts {
        self.mailboxes[self.peers[peer].mailbox].envelope_counts(self.peers[peer].number)
    }

    /// Takes out the orphans whose messages have finished. They must be dropped with the engine unlocked.
    pub(crate) fn finished_orphans(&mut self) -> Vec<Orphan> {
        let is_finished = |orphan: &Orphan| self.unfinished(orphan.ids.clone()).next().is_none();
        let finished: Vec<bool> = self.orphans.iter().map(is_finished).collect();
        let mut finished = finished.into_iter();
        let finished: Vec<Orphan> = self.orphans.extract_if(.., |_| finished.next() == Some(true)).collect();
        for id in finished.iter().flat_map(|orphan| orphan.ids.clone()) {
            self.collect(id);
        }
        finished
    }

    /// Ends the engine as this rank leaves. Receives that nothing has matched can go quietly: no peer touches them.
    pub(crate) fn withdraw(&mut self, fault: &Fault) {
        self.entries.0.retain(|entry| entry.theirs.is_some() || entry.half.notice.is_send);
        if self.unfinished(ALL).next().is_some() {
            self.abandon(fault);
        }
        self.fault.get_or_insert_with(|| fault.clone());
    }

    /// Lets go of the buffers of all unfinished messages, for good.
    #[cold]
    pub(crate) fn abandon(&mut self, fault: &Fault) {
        if self.fault.is_none() {
            self.mailboxes.iter_mut().for_each(|mailbox| mailbox.abandon(fault));
            self.entries.0.retain(|entry| entry.is_finished);
            self.fault = Some(fault.clone());
        }
    }
}
