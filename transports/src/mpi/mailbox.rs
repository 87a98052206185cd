//! Point-to-point messages over MPI. Envelopes that are posted together travel in one MPI message, a *batch*.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;

use super::library::{Address, Library, PersistentReceive, Request, pieces};
use super::{Endpoint, Purpose, tags};
use crate::{Envelope, EnvelopeCounts, Event, Fault, Mailbox, Route, TransferId};

/// An envelope and the length of its payload, which follows. The top bit says that the batch goes on after that.
type EnvelopeHeader = [u64; 4];
const MORE: u64 = 1 << 63;
/// Up to 4 KiB, Open MPI sends through shared memory without a handshake.
pub(super) const MAX_BATCH: usize = 4000;
/// Open MPI finishes a send of up to this length in the call that starts it. Asking about a longer one so soon would
/// let the answer arrive before its receive is posted, which costs a copy.
const SENT_AT_ONCE: usize = 256;

/// What a serial has for a tag if none was left. Both ends then fail.
const NO_TAG: c_int = -1;

/// A transfer's tag is the lower half of its serial.
fn tag_of(serial: u64) -> c_int {
    serial as c_int
}

struct Transfer {
    serial: u64,
    is_send: bool,
    requests: Vec<Request>,
}

#[derive(Default)]
struct Peer {
    /// The next batch, and its receive if that has been posted.
    batch: Vec<u8>,
    expecting: Option<Request>,
    persistent: Option<PersistentReceive>,
    /// Where its next envelope starts, while it is being read.
    unread: Option<usize>,
    /// The batch being written, and where its last envelope starts.
    draft: (Vec<u8>, usize),
    /// Batches in flight, each with the number of envelopes up to its last.
    posted: VecDeque<(Request, Vec<u8>, u64)>,
    queued: u64,
    flushed: u64,
    taken: u64,
    transfers: Vec<Transfer>,
}

pub(super) struct MpiMailbox {
    end: Arc<Endpoint>,
    peers: Vec<Peer>,
    spare_batches: Vec<Vec<u8>>,
    transfer_count: u64,
    /// The tags of transfers that have been sent. A receiver may have yet to start its side of one, but does so before
    /// it reads a later id from this mailbox. So this group can use them again, and no other can.
    spare_tags: Vec<c_int>,
}

impl MpiMailbox {
    /// Sends the batch being written, if there is one.
    #[inline]
    fn send_draft(&mut self, mpi: &Library, to: usize) -> Result<(), Fault> {
        let peer = &mut self.peers[to];
        if !peer.draft.0.is_empty() {
            // SAFETY: the batch is left alone until the request has completed, or `posted` keeps it for ever.
            let mut request = unsafe { mpi.send(self.end.to(to, Purpose::Envelopes), &peer.draft.0[..]) }?;
            if peer.posted.is_empty() && peer.draft.0.len() <= SENT_AT_ONCE && mpi.test(&mut request) == Ok(true) {
                peer.flushed = peer.queued;
            } else {
                let batch = std::mem::replace(&mut peer.draft.0, self.spare_batches.pop().unwrap_or_default());
                peer.posted.push_back((request, batch, peer.queued));
            }
            peer.draft.0.clear();
        }
        Ok(())
    }

    /// Does a bounded amount of work with `from`. Returns the end of a transfer, or else looks for a batch.
    #[inline]
    fn advance(&mut self, from: usize) -> Result<Option<Event<'static>>, Fault> {
        let mpi = self.end.session.library()?;
        self.send_draft(&mpi, from)?;
        let peer = &mut self.peers[from];
        for (index, transfer) in peer.transfers.iter_mut().enumerate() {
            while transfer.requests.last_mut().map_or(Ok(false), |request| mpi.test(request))? {
                transfer.requests.pop();
            }
            if transfer.requests.is_empty() {
                let Transfer { serial, is_send, .. } = peer.transfers.swap_remove(index);
                if is_send {
                    self.spare_tags.push(tag_of(serial));
                }
                return Ok(Some(if is_send { Event::Sent(serial) } else { Event::Received(serial) }));
            }
        }
        let request = match &mut peer.expecting {
            Some(request) => request,
            none => {
                peer.batch.resize(MAX_BATCH, 0);
                let (address, batch) = (self.end.from(from, Purpose::Envelopes), &raw mut peer.batch[..]);
                // SAFETY: the batch never moves, is left alone until the request has completed, and is leaked if it
                // never does.
                none.insert(unsafe { mpi.start_persistent(&mut peer.persistent, address, batch) }?)
            }
        };
        if mpi.test(request)? {
            (peer.expecting, peer.unread) = (None, Some(0));
        }
        Ok(None)
    }

    pub fn new(end: Arc<Endpoint>) -> Self {
        let peers = end.members.iter().map(|_| Peer::default()).collect();
        Self { peers, end, spare_batches: Vec::new(), transfer_count: 0, spare_tags: Vec::new() }
    }

    /// # Safety
    /// `data` is lent until the transfer has ended. If it never does, [`Mailbox::abandon`] aborts the job.
    unsafe fn start(
        &mut self,
        peer: usize,
        is_send: bool,
        serial: u64,
        data: *mut [u8],
        max: usize,
    ) -> Result<(), Fault> {
        let mpi = self.end.session.library()?;
        self.send_draft(&mpi, peer)?;
        let address = Address { comm: self.end.session.bulk, rank: self.end.members[peer].0, tag: tag_of(serial) };
        if address.tag == NO_TAG {
            return Err(tags::none_left("unfinished long sends"));
        }
        let transfer = self.peers[peer].transfers.push_mut(Transfer { serial, is_send, requests: Vec::new() });
        for piece in pieces(data.cast(), data.len(), max) {
            // SAFETY: the caller vouches for the buffer.
            let request = unsafe { if is_send { mpi.send(address, piece) } else { mpi.receive(address, piece) } }?;
            transfer.requests.push(request);
        }
        Ok(())
    }
}

impl Mailbox for MpiMailbox {
    fn payload_limit(&self) -> usize {
        MAX_BATCH - size_of::<EnvelopeHeader>()
    }

    fn post(&mut self, to: usize, [first, second, third]: Envelope, payload: &[u8]) -> Result<(), Fault> {
        if self.peers[to].draft.0.len() + size_of::<EnvelopeHeader>() + payload.len() > MAX_BATCH {
            self.send_draft(&self.end.session.library()?, to)?;
        }
        self.peers[to].queued += 1;
        let (batch, last) = &mut self.peers[to].draft;
        if let Some(head) = batch.get_mut(*last..*last + size_of::<EnvelopeHeader>()) {
            let [first, second, third, len]: EnvelopeHeader = bytemuck::pod_read_unaligned(head);
            head.copy_from_slice(bytemuck::bytes_of::<EnvelopeHeader>(&[first, second, third, len | MORE]));
        }
        *last = batch.len();
        batch.extend_from_slice(bytemuck::bytes_of::<EnvelopeHeader>(&[first, second, third, payload.len() as u64]));
        batch.extend_from_slice(payload);
        Ok(())
    }

    fn prepare_transfer(&mut self, _data: &[u8], _route: Route) -> TransferId {
        let tag = self.spare_tags.pop().or_else(|| self.end.session.lease_tag(self.end.context())).unwrap_or(NO_TAG);
        self.transfer_count += 1;
        TransferId { serial: self.transfer_count << 32 | u64::from(tag.cast_unsigned()), ..TransferId::default() }
    }

    unsafe fn send(&mut self, to: usize, id: TransferId, data: *const [u8], route: Route) -> Result<(), Fault> {
        // SAFETY: the caller lends the buffer, and a send only reads it.
        unsafe { self.start(to, true, id.serial, data.cast_mut(), route.max_transfer) }
    }

    unsafe fn receive(&mut self, from: usize, id: TransferId, data: *mut [u8], route: Route) -> Result<(), Fault> {
        // SAFETY: the caller lends the buffer.
        unsafe { self.start(from, false, id.serial, data, route.max_transfer) }
    }

    fn next(&mut self, from: usize) -> Result<Option<Event<'_>>, Fault> {
        if self.peers[from].unread.is_none()
            && let Some(event) = self.advance(from)?
        {
            return Ok(Some(event));
        }
        let peer = &mut self.peers[from];
        let Some(start) = peer.unread.map(|envelope| envelope + size_of::<EnvelopeHeader>()) else { return Ok(None) };
        let [first, second, third, len]: EnvelopeHeader =
            bytemuck::pod_read_unaligned(&peer.batch[start - size_of::<EnvelopeHeader>()..start]);
        let end = start + (len & !MORE) as usize;
        peer.unread = (len & MORE != 0).then_some(end);
        peer.taken += 1;
        Ok(Some(Event::Envelope([first, second, third], &peer.batch[start..end])))
    }

    fn envelope_counts(&self, peer: usize) -> EnvelopeCounts {
        EnvelopeCounts { posted: self.peers[peer].queued, taken: self.peers[peer].taken }
    }

    fn flush(&mut self, to: usize) -> Result<u64, Fault> {
        if self.peers[to].flushed == self.peers[to].queued {
            return Ok(self.peers[to].flushed);
        }
        let mpi = self.end.session.library()?;
        self.send_draft(&mpi, to)?;
        let peer = &mut self.peers[to];
        while let Some((request, _, envelopes)) = peer.posted.front_mut()
            && mpi.test(request)?
        {
            peer.flushed = *envelopes;
            self.spare_batches.extend(peer.posted.pop_front().map(|(_, batch, _)| batch));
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

impl Drop for MpiMailbox {
    fn drop(&mut self) {
        let mpi = self.end.session.library();
        for mut peer in self.peers.drain(..) {
            let cancel = |request| mpi.as_ref().is_ok_and(|mpi| mpi.cancel(request) == Ok(true));
            if !(peer.expecting.as_mut().is_none_or(cancel) && peer.posted.is_empty()) {
                // MPI may still use its batches.
                std::mem::forget(peer);
            } else if let (Ok(mpi), Some(persistent)) = (&mpi, peer.persistent) {
                // SAFETY: its last request has completed or been taken back.
                unsafe { mpi.free(persistent) };
            }
        }
    }
}
