//! The exchanges of one plan with its peers: through [`Slots`] in shared memory, and in messages with *remote* peers.

use std::sync::Mutex;

use allhands_transports::{lock, report};

use super::Grid;
use super::header::Header;
use super::slots::Slots;
use crate::messages::goes_through_shared_memory;
use crate::observe::Probe;
use crate::{Call, Communicator, Message, Operation, Request, Result};

const HEADER: usize = size_of::<Header>();

/// A remote peer. An exchange with it is one message each way, of a header and then the packed cells.
pub(super) struct RemotePeer {
    rank: usize,
    /// The bytes of cells that are sent and that are received in the forward direction.
    bytes: [usize; 2],
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

fn messages(remote: &mut [RemotePeer]) -> Vec<Message<'_>> {
    let both = remote.iter_mut().map(|RemotePeer { rank, outgoing, incoming, .. }| {
        [Message::send(outgoing, *rank, 0), Message::recv(incoming, *rank, 0)]
    });
    both.flatten().collect()
}

/// An exchange goes through [`open`](Self::open), [`post`](Self::post) and [`wait`](Self::wait).
pub(super) struct Neighbourhood {
    slots: Slots,
    remote: Vec<RemotePeer>,
    /// It owns the remote peers' buffers during a non-blocking exchange.
    request: Option<Request<Vec<RemotePeer>>>,
    /// This rank's header, while an exchange has been posted and not waited for.
    posted: Option<Header>,
    /// How many exchanges have been opened.
    count: u64,
    grid: Grid,
    peers: Vec<usize>,
    /// What the tracer calls an exchange, and the bytes of cells that one sends and receives.
    observed_as: (Operation, usize),
}

impl Neighbourhood {
    /// The other ranks, in the order in which [`Self::new`] needs them: the remote ones last.
    pub fn order(grid: &Grid) -> Vec<usize> {
        let mut peers: Vec<usize> = (0..grid.comm.size()).filter(|&peer| peer != grid.comm.rank()).collect();
        peers.sort_by_key(|&peer| !goes_through_shared_memory(grid.comm.group(), peer, 0));
        peers
    }

    /// Connects to `peers`, each given with its [`RemotePeer::bytes`]. It is collective.
    #[track_caller]
    pub fn new(grid: &Grid, peers: &[(usize, [usize; 2])], operation: Operation) -> Result<Self> {
        let observed_as = (operation, peers.iter().flat_map(|peer| peer.1).sum());
        let (on_host, remote) =
            peers.split_at(peers.partition_point(|&(peer, _)| goes_through_shared_memory(grid.comm.group(), peer, 0)));
        let on_host: Vec<_> = on_host.iter().map(|&(peer, bytes)| (peer, bytes[0].max(bytes[1]))).collect();
        let slots = Slots::new(&grid.comm, &grid.counters, &on_host)?;
        let remote =
            remote.iter().map(|&(rank, bytes)| RemotePeer { rank, bytes, outgoing: Vec::new(), incoming: Vec::new() });
        let (remote, peers) = (remote.collect(), peers.iter().map(|peer| peer.0).collect());
        Ok(Self { slots, remote, request: None, posted: None, count: 0, grid: grid.clone(), peers, observed_as })
    }

    /// Tells the tracer of the next exchange, in words that begin with `how`.
    #[inline]
    #[track_caller]
    pub fn probe(&self, how: &str) -> Probe {
        let (group, peers, (operation, bytes)) = (self.grid.comm.group(), &self.peers, self.observed_as);
        let probe = group.tracer.probe(Call { sequence: self.count + 1, ..Call::new(operation) });
        if group.tracer.is_enabled() {
            let path = self.grid.comm.messenger().message_path(peers.iter().copied(), 0);
            group.tracer.note_whole(Some(path), bytes, || format!("{how}with {} ranks", peers.len()));
        }
        probe
    }

    /// Tells the tracer of the wait for an exchange that was started.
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

    /// Opens an exchange that sends the cells of side `sending`, and tells where to pack them for each peer.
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
        let remote = self.remote.iter_mut().map(move |peer| {
            peer.outgoing.resize(HEADER + peer.bytes[sending], 0);
            peer.incoming.resize(HEADER + peer.bytes[1 - sending], 0);
            peer.outgoing[HEADER..].as_mut_ptr()
        });
        Ok(self.slots.pairs.iter().map(|(_, pair)| pair.outbox()).chain(remote))
    }

    /// Sends `header` and the cells. Unless they are to go `in_background`, messages are started only in [`wait`](Self::wait).
    ///
    /// # Safety
    /// It follows an [`open`](Self::open) that succeeded.
    #[inline]
    #[track_caller]
    pub unsafe fn post(&mut self, header: Header, in_background: bool) {
        // SAFETY: `open` has ended the last exchange.
        unsafe { self.slots.post(&self.grid.comm, &self.grid.counters, header) };
        self.posted = Some(header);
        for peer in &mut self.remote {
            lock(&self.grid.counters.posted)[peer.rank] += 1;
            peer.outgoing[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
            // A message of another length is dropped, and leaves these zeros.
            peer.incoming[..HEADER].fill(0);
        }
        if in_background && !self.remote.is_empty() {
            self.request =
                Some(self.grid.comm.start_exchange(std::mem::take(&mut self.remote), |remote| messages(remote)));
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&mut self) -> bool {
        let have_slots_ended = self.slots.poll(true) || self.slots.check(&self.grid.comm).is_err();
        self.request.as_mut().is_none_or(Request::is_finished) && have_slots_ended
    }

    /// Ends the exchange, and fails unless all peers agreed.
    #[inline]
    #[track_caller]
    pub fn wait(&mut self) -> Result<()> {
        let (comm, call, own) = (&*self.grid.comm, self.call(), self.posted.take().unwrap_or_default());
        let outcome = match self.request.take().map(Request::wait) {
            Some(ended) => {
                let error = ended.as_ref().err().map(|failed| failed.error.clone());
                self.remote = ended.unwrap_or_else(|failed| failed.buffers);
                error.map_or(Ok(()), Err)
            }
            None if self.remote.is_empty() => Ok(()),
            None => comm.exchange(messages(&mut self.remote)),
        };
        if outcome.as_ref().is_err_and(|error| !error.is_recoverable()) {
            return outcome;
        }
        self.slots.wait(comm, call)?;
        let on_host = self.slots.pairs.iter().map(|(peer, pair)| (*peer, pair.peer_header.unwrap_or_default()));
        let remote = self.remote.iter().map(|peer| (peer.rank, bytemuck::pod_read_unaligned(&peer.incoming[..HEADER])));
        let mut headers = [(comm.rank(), own)].into_iter().chain(on_host).chain(remote);
        match headers.find(|(_, theirs)| *theirs != own || theirs.shape_mismatch.exists()) {
            Some((rank, theirs)) => Err(comm.group().tracer.note_error(own.explain(comm, call, rank, theirs))),
            None => outcome,
        }
    }

    /// The grid's communicator, and each peer with the number that both give to their last exchange on the grid.
    pub fn last_exchange(&self) -> (&Communicator, Vec<(usize, u64)>) {
        let posted = lock(&self.grid.counters.posted);
        (&self.grid.comm, self.peers.iter().map(|&peer| (peer, posted[peer])).collect())
    }

    /// The error for a `header` with a mismatch that this rank found too late to tell its peers.
    #[track_caller]
    pub fn refuse(&self, header: Header) -> crate::Error {
        header.explain(&self.grid.comm, self.call(), self.grid.comm.rank(), header)
    }

    /// The packed cells from each peer, after an exchange that was agreed and until the next is opened.
    #[inline]
    pub fn inboxes(&mut self) -> impl Iterator<Item = *mut u8> {
        let remote = self.remote.iter_mut().map(|peer| peer.incoming[HEADER..].as_mut_ptr());
        self.slots.pairs.iter().map(|(_, pair)| pair.inbox()).chain(remote)
    }
}

impl Drop for Neighbourhood {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            self.grid.abandoned.adopt(request);
        }
    }
}

/// The messages of exchanges whose plans were dropped before they had ended. Dropping this waits for them, since a send
/// finishes only once its receive has been started.
///
/// The drop of a communicator would give them up after half a second, and under MPI that fails the whole job. Waiting
/// here and not in the plan's drop lets a rank go on to other calls for as long as it keeps the grid.
#[derive(Default)]
pub(super) struct Abandoned(Mutex<Vec<Request<Vec<RemotePeer>>>>);

impl Abandoned {
    /// Keeps `request` going, and frees those that have ended.
    pub fn adopt(&self, request: Request<Vec<RemotePeer>>) {
        let mut requests = lock(&self.0);
        requests.push(request);
        requests.extract_if(.., Request::is_finished).for_each(conclude);
    }
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            lock(&self.0).drain(..).for_each(conclude);
        }
    }
}

/// Waits for `request`. A fault fails the job and has no caller to go to, so it is printed.
fn conclude(request: Request<Vec<RemotePeer>>) {
    if let Err(failed) = request.wait()
        && !failed.error.is_recoverable()
    {
        report(format_args!("a halo update or reshard that was started and dropped has failed: {failed}"));
    }
}
