//! Point-to-point messages over MPI. Notes that are posted together travel in one *letter*.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use super::library::{Address, Library, Request};
use super::{Endpoint, Lane};
use crate::{Event, Fault, Mailbox, Note, Route, Ticket};

/// A note and the length of its payload, which follows. The top bit says that another note comes after that.
type Head = [u64; 4];
const MORE: u64 = 1 << 63;
/// It stays below the 4 KiB up to which Open MPI sends through shared memory without a handshake.
const MAX_LETTER: usize = 4000;

struct Transfer {
    serial: u64,
    is_send: bool,
    pieces: Vec<Request>,
}

#[derive(Default)]
struct Peer {
    /// The next letter, and its receive if that has been posted.
    letter: Vec<u8>,
    expecting: Option<Request>,
    /// Where its next note starts, while it is being read.
    unread: Option<usize>,
    /// The letter being written, and where its last note starts.
    draft: (Vec<u8>, usize),
    /// Letters in flight, each with the number of notes up to its last.
    posted: VecDeque<(Request, Vec<u8>, u64)>,
    queued: u64,
    flushed: u64,
    transfers: Vec<Transfer>,
}

pub(super) struct Post {
    end: Arc<Endpoint>,
    peers: Vec<Peer>,
    spare_letters: Vec<Vec<u8>>,
}

impl Post {
    fn send_draft(&mut self, to: usize) -> Result<(), Fault> {
        let peer = &mut self.peers[to];
        if !peer.draft.0.is_empty() {
            let letter = std::mem::replace(&mut peer.draft.0, self.spare_letters.pop().unwrap_or_default());
            peer.draft.0.clear();
            // SAFETY: `posted` keeps the letter until the request has completed, or for ever.
            let request = unsafe { self.end.session.library()?.send(self.end.to(to, Lane::Notes), &letter[..]) }?;
            peer.posted.push_back((request, letter, peer.queued));
        }
        Ok(())
    }

    /// Tells whether a letter from `from` is there to be read.
    fn has_letter(&mut self, mpi: &Library, from: usize) -> Result<bool, Fault> {
        let peer = &mut self.peers[from];
        if peer.unread.is_none() && peer.expecting.is_none() {
            peer.letter.resize(MAX_LETTER, 0);
            // SAFETY: the letter is left alone until the request has completed, and is leaked if it never does.
            peer.expecting = Some(unsafe { mpi.receive(self.end.from(from, Lane::Notes), &raw mut peer.letter[..]) }?);
        }
        if peer.expecting.as_mut().map_or(Ok(false), |request| mpi.test(request))? {
            (peer.expecting, peer.unread) = (None, Some(0));
        }
        Ok(peer.unread.is_some())
    }

    pub fn new(end: Arc<Endpoint>) -> Self {
        Self { peers: end.members.iter().map(|_| Peer::default()).collect(), end, spare_letters: Vec::new() }
    }

    /// # Safety
    /// `data` is lent until the transfer has ended. If it never does, [`Mailbox::abandon`] aborts the job.
    unsafe fn start(
        &mut self,
        peer: usize,
        is_send: bool,
        serial: u64,
        data: *mut [u8],
        split: usize,
    ) -> Result<(), Fault> {
        self.send_draft(peer)?;
        let session = &self.end.session;
        let address =
            Address { comm: session.bulk, rank: self.end.members[peer].0, tag: (serial % session.tag_limit) as c_int };
        let mpi = session.library()?;
        let transfer = self.peers[peer].transfers.push_mut(Transfer { serial, is_send, pieces: Vec::new() });
        for start in (0..data.len()).step_by(split) {
            let piece = slice_from_raw_parts_mut(data.cast::<u8>().wrapping_add(start), split.min(data.len() - start));
            // SAFETY: the caller vouches for the buffer.
            transfer
                .pieces
                .push(unsafe { if is_send { mpi.send(address, piece) } else { mpi.receive(address, piece) } }?);
        }
        Ok(())
    }
}

impl Mailbox for Post {
    fn payload_limit(&self) -> usize {
        MAX_LETTER - size_of::<Head>()
    }

    fn post(&mut self, to: usize, [first, second, third]: Note, payload: &[u8]) -> Result<(), Fault> {
        if self.peers[to].draft.0.len() + size_of::<Head>() + payload.len() > MAX_LETTER {
            self.send_draft(to)?;
        }
        self.peers[to].queued += 1;
        let (letter, last) = &mut self.peers[to].draft;
        if let Some(head) = letter.get_mut(*last..*last + size_of::<Head>()) {
            let [first, second, third, len]: Head = bytemuck::pod_read_unaligned(head);
            head.copy_from_slice(bytemuck::bytes_of::<Head>(&[first, second, third, len | MORE]));
        }
        *last = letter.len();
        letter.extend_from_slice(bytemuck::bytes_of::<Head>(&[first, second, third, payload.len() as u64]));
        letter.extend_from_slice(payload);
        Ok(())
    }

    fn ticket(&mut self, _data: &[u8], _route: Route) -> Ticket {
        Ticket { serial: self.end.session.fresh_number(), ..Ticket::default() }
    }

    unsafe fn send(&mut self, to: usize, ticket: Ticket, data: *const [u8], route: Route) -> Result<(), Fault> {
        // SAFETY: the caller lends the buffer, and a send only reads it.
        unsafe { self.start(to, true, ticket.serial, data.cast_mut(), route.split) }
    }

    unsafe fn receive(&mut self, from: usize, ticket: Ticket, data: *mut [u8], route: Route) -> Result<(), Fault> {
        // SAFETY: the caller lends the buffer.
        unsafe { self.start(from, false, ticket.serial, data, route.split) }
    }

    fn next(&mut self, from: usize) -> Result<Option<Event<'_>>, Fault> {
        self.send_draft(from)?;
        let (mpi, peer) = (self.end.session.library()?, &mut self.peers[from]);
        for (index, transfer) in peer.transfers.iter_mut().enumerate() {
            while transfer.pieces.last_mut().map_or(Ok(false), |piece| mpi.test(piece))? {
                transfer.pieces.pop();
            }
            if transfer.pieces.is_empty() {
                let Transfer { serial, is_send, .. } = peer.transfers.swap_remove(index);
                return Ok(Some(if is_send { Event::Sent(serial) } else { Event::Received(serial) }));
            }
        }
        if !self.has_letter(&mpi, from)? {
            return Ok(None);
        }
        let peer = &mut self.peers[from];
        let start = peer.unread.unwrap_or_default() + size_of::<Head>();
        let [first, second, third, len]: Head =
            bytemuck::pod_read_unaligned(&peer.letter[start - size_of::<Head>()..start]);
        let end = start + (len & !MORE) as usize;
        peer.unread = (len & MORE != 0).then_some(end);
        Ok(Some(Event::Note([first, second, third], &peer.letter[start..end])))
    }

    fn queued(&self, to: usize) -> u64 {
        self.peers[to].queued
    }

    fn flush(&mut self, to: usize) -> Result<u64, Fault> {
        self.send_draft(to)?;
        let peer = &mut self.peers[to];
        while let Some((request, _, notes)) = peer.posted.front_mut()
            && self.end.session.library()?.test(request)?
        {
            peer.flushed = *notes;
            self.spare_letters.extend(peer.posted.pop_front().map(|(_, letter, _)| letter));
        }
        Ok(peer.flushed)
    }

    fn check(&mut self, peer: usize) -> Result<(), Fault> {
        self.end.check([peer].into_iter())
    }

    fn abandon(&mut self, fault: &Fault) {
        let fault = self.end.fail(fault.clone());
        if self.peers.iter().any(|peer| !peer.transfers.is_empty()) {
            self.end.abort(&fault);
        }
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        let mpi = self.end.session.library();
        for mut peer in self.peers.drain(..) {
            let cancel = |request| mpi.as_ref().is_ok_and(|mpi| mpi.cancel(request) == Ok(true));
            if !(peer.expecting.as_mut().is_none_or(cancel) && peer.posted.is_empty()) {
                // MPI may still use its letters.
                std::mem::forget(peer);
            }
        }
    }
}
