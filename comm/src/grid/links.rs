//! The traffic of one plan: through slots to the peers that are near, and in checked messages to those that are far.

use allhands_transports::lock;

use super::Grid;
use super::header::Header;
use super::slots::{Slots, is_near};
use crate::observe::Probe;
use crate::{Call, Communicator, Message, Operation, Request, Result};

const HEADER: usize = size_of::<Header>();

/// One message each way, of a header and then the packed cells.
pub(super) struct Letters {
    peer: usize,
    /// The bytes of cells that are sent and that are received in the forward direction.
    bytes: [usize; 2],
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

fn messages(far: &mut [Letters]) -> Vec<Message<'_>> {
    let both = far.iter_mut().map(|Letters { peer, outgoing, incoming, .. }| {
        [Message::send(outgoing, *peer, 0), Message::recv(incoming, *peer, 0)]
    });
    both.flatten().collect()
}

/// An exchange goes through [`open`](Self::open), [`post`](Self::post) and [`wait`](Self::wait).
pub(super) struct Links {
    near: Slots,
    far: Vec<Letters>,
    /// It has the letters during a non-blocking exchange.
    request: Option<Request<Vec<Letters>>>,
    /// What this rank says in the exchange that has been posted and not waited for.
    posted: Option<Header>,
    /// How many exchanges have been opened.
    count: u64,
    grid: Grid,
    /// What counters and timelines call an exchange, its peers, and the bytes of cells that it sends and receives.
    observed_as: (Operation, Vec<usize>, usize),
}

impl Links {
    /// The other ranks, in the order that links to them must have.
    pub fn order(grid: &Grid) -> Vec<usize> {
        let mut peers: Vec<usize> = (0..grid.comm.size()).filter(|&peer| peer != grid.comm.rank()).collect();
        peers.sort_by_key(|&peer| !is_near(&grid.comm, peer));
        peers
    }

    /// Makes a link for each peer and its [`Letters::bytes`]. It is collective.
    #[track_caller]
    pub fn new(grid: &Grid, peers: &[(usize, [usize; 2])], operation: Operation) -> Result<Self> {
        let observed_as =
            (operation, peers.iter().map(|peer| peer.0).collect(), peers.iter().flat_map(|peer| peer.1).sum());
        let (near, far) = peers.split_at(peers.partition_point(|&(peer, _)| is_near(&grid.comm, peer)));
        let near: Vec<_> = near.iter().map(|&(peer, bytes)| (peer, bytes[0].max(bytes[1]))).collect();
        let near = Slots::new(&grid.comm, &grid.counters, &near)?;
        let far = far.iter().map(|&(peer, bytes)| Letters { peer, bytes, outgoing: Vec::new(), incoming: Vec::new() });
        Ok(Self { near, far: far.collect(), request: None, posted: None, count: 0, grid: grid.clone(), observed_as })
    }

    /// Observes the next exchange, or its start if `how` says so.
    #[inline]
    #[track_caller]
    pub fn probe(&self, how: &str) -> Probe {
        let (group, (operation, peers, bytes)) = (self.grid.comm.group(), &self.observed_as);
        let probe = group.tracer.probe(Call { sequence: self.count + 1, ..Call::new(*operation) });
        if group.tracer.is_enabled() {
            let path = self.grid.comm.messenger().message_path(peers.iter().copied(), 0);
            group.tracer.note_whole(Some(path), *bytes, || format!("{how}with {} ranks", peers.len()));
        }
        probe
    }

    /// Observes the wait for an exchange that was started.
    #[inline]
    #[track_caller]
    pub fn probe_wait(&self) -> Probe {
        let (group, probe) = (self.grid.comm.group(), self.grid.comm.group().tracer.probe_wait());
        group.tracer.note_whole(None, 0, || format!("for {} #{}", self.observed_as.0, self.count));
        probe
    }

    #[inline]
    #[track_caller]
    fn call(&self) -> Call {
        Call { sequence: self.count, ..Call::new(Operation::Exchange) }
    }

    /// Opens an exchange that sends the cells of side `sending`, and tells where to pack them for each link.
    #[inline]
    #[track_caller]
    pub fn open(&mut self, sending: usize) -> Result<impl Iterator<Item = *mut u8>> {
        if self.posted.is_some() {
            // Nobody wants the outcome of an exchange that was started and dropped. A fault poisons the grid.
            let _abandoned = self.wait();
        }
        self.count += 1;
        // After a fault, a peer may still be emptying the slot that this rank would fill.
        self.grid.comm.group().ensure_healthy(self.call())?;
        let far = self.far.iter_mut().map(move |letters| {
            letters.outgoing.resize(HEADER + letters.bytes[sending], 0);
            letters.incoming.resize(HEADER + letters.bytes[1 - sending], 0);
            letters.outgoing[HEADER..].as_mut_ptr()
        });
        Ok(self.near.pairs.iter().map(|(_, pair)| pair.outbox()).chain(far))
    }

    /// Sends `header` and the cells. Unless messages go `in_background`, they leave in [`wait`](Self::wait).
    ///
    /// # Safety
    /// It follows an [`open`](Self::open) that succeeded.
    #[inline]
    #[track_caller]
    pub unsafe fn post(&mut self, header: Header, in_background: bool) {
        // SAFETY: `open` has ended the last exchange.
        unsafe { self.near.post(&self.grid.comm, &self.grid.counters, header) };
        self.posted = Some(header);
        for letters in &mut self.far {
            lock(&self.grid.counters.posted)[letters.peer] += 1;
            letters.outgoing[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
            // A message of another length is dropped, and leaves these zeros.
            letters.incoming[..HEADER].fill(0);
        }
        if in_background && !self.far.is_empty() {
            self.request = Some(self.grid.comm.start_exchange(std::mem::take(&mut self.far), |far| messages(far)));
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&mut self) -> bool {
        let near = self.near.poll(true) || self.near.check(&self.grid.comm).is_err();
        self.request.as_mut().is_none_or(Request::is_finished) && near
    }

    /// Ends the exchange, and fails unless all peers agreed.
    #[inline]
    #[track_caller]
    pub fn wait(&mut self) -> Result<()> {
        let (comm, call, own) = (&*self.grid.comm, self.call(), self.posted.take().unwrap_or_default());
        let outcome = match self.request.take().map(Request::wait) {
            Some(Ok(far)) => {
                self.far = far;
                Ok(())
            }
            Some(Err(failed)) => {
                self.far = failed.buffers;
                Err(failed.error)
            }
            None if self.far.is_empty() => Ok(()),
            None => comm.exchange(messages(&mut self.far)),
        };
        if outcome.as_ref().is_err_and(|error| !error.is_recoverable()) {
            return outcome;
        }
        self.near.wait(comm, call)?;
        let near = self.near.pairs.iter().map(|(peer, pair)| (*peer, pair.theirs().unwrap_or_default()));
        let far = self.far.iter().map(|far| (far.peer, bytemuck::pod_read_unaligned(&far.incoming[..HEADER])));
        let mut headers = [(comm.rank(), own)].into_iter().chain(near).chain(far);
        match headers.find(|(_, theirs)| *theirs != own || theirs.misfit.exists()) {
            Some((rank, theirs)) => Err(comm.group().tracer.note_error(own.explain(comm, call, rank, theirs))),
            None => outcome,
        }
    }

    /// The grid's communicator, and each peer with the number that both give to their last exchange on the grid.
    pub fn last_exchange(&self) -> (&Communicator, Vec<(usize, u64)>) {
        let posted = lock(&self.grid.counters.posted);
        (&self.grid.comm, self.observed_as.1.iter().map(|&peer| (peer, posted[peer])).collect())
    }

    /// The error for a header that this rank does not send.
    #[track_caller]
    pub fn refuse(&self, header: Header) -> crate::Error {
        header.explain(&self.grid.comm, self.call(), self.grid.comm.rank(), header)
    }

    /// The packed cells from each link, after an exchange that was agreed and until the next is opened.
    #[inline]
    pub fn inboxes(&mut self) -> impl Iterator<Item = *mut u8> {
        let far = self.far.iter_mut().map(|letters| letters.incoming[HEADER..].as_mut_ptr());
        self.near.pairs.iter().map(|(_, pair)| pair.inbox()).chain(far)
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            self.grid.abandoned.adopt(request);
        }
    }
}
