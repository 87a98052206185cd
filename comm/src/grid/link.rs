//! The traffic of a planned exchange between two ranks.
//!
//! Each exchange sends one checked message each way, which opens with a *header*. The cells follow it, unless the
//! ranks share memory: then the sender packs them straight into one of two *slots* in the receiver's shared buffer.
//!
//! The two ranks see the same two headers, so both know whether the exchange was agreed, and then both change slots.
//! A rank therefore returns to a slot only after it has had the peer's next header, which the peer sent after it had
//! emptied that slot. Nothing else is needed to keep them apart.

use bytemuck::{Pod, Zeroable};

use crate::{Communicator, Message, Operation, Result, Shared, Transport};

/// Cells that fit the cache lines of their message gain nothing from a slot.
const RIDING_BYTES: usize = 64;
/// Keeps slots off each other's cache lines, and off the lines that are prefetched with them.
const SLOT_ALIGNMENT: usize = 128;

/// How an array differs from the local shape.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Misfit {
    /// [`Self::LEN`], [`Self::DIMENSIONS`] or a dimension.
    what: usize,
    given: usize,
    needed: usize,
}

impl Misfit {
    pub const LEN: usize = usize::MAX;
    pub const DIMENSIONS: usize = usize::MAX - 1;

    #[inline]
    pub fn check(what: usize, given: usize, needed: usize) -> Result<(), Self> {
        if given == needed { Ok(()) } else { Err(Self { what, given, needed }) }
    }

    pub fn exists(self) -> bool {
        self.given != self.needed
    }
}

impl std::fmt::Display for Misfit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.what {
            Self::LEN => write!(f, "the array has {} elements", self.given),
            Self::DIMENSIONS => write!(f, "the array has {} dimensions", self.given),
            dimension => write!(f, "the array has length {} in dimension {dimension}", self.given),
        }?;
        write!(f, ", but the sharding's local shape has {}", self.needed)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Twice the number of the call that made the plan, and one more for the adjoint. It is never zero.
    pub exchange: u64,
    pub misfit: Misfit,
}

const HEADER: usize = size_of::<Header>();

struct Slots {
    /// The first of the two slots that the peer fills, and of the two that this rank fills.
    own: *mut u8,
    theirs: *mut u8,
    len: usize,
    /// The offset of the slots in use: 0 or `len`.
    current: usize,
}

// SAFETY: they point into an allocation that stays mapped while the plan lives, whichever thread has it.
unsafe impl Send for Slots {}

pub(super) struct Link {
    pub peer: usize,
    /// The bytes of cells that are sent and that are received in the forward direction.
    bytes: [usize; 2],
    slots: Option<Slots>,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

/// Makes a link for each peer and its [`Link::bytes`], and the buffer that must outlive them. It is collective.
#[track_caller]
pub(super) fn connect(comm: &Communicator, peers: &[(usize, [usize; 2])]) -> Result<(Vec<Link>, Shared<u8>)> {
    let slot_len = |&(peer, bytes): &(usize, [usize; 2])| {
        let len = bytes[0].max(bytes[1]);
        let shares_memory = comm.host_of(peer) == comm.host_of(comm.rank())
            && comm.path(Operation::SendRecv, 0).transport != Transport::Mpi;
        (shares_memory && len > RIDING_BYTES).then(|| len.next_multiple_of(SLOT_ALIGNMENT))
    };
    let (mut offsets, mut total) = (vec![0; comm.size()], 0usize);
    for peer in peers {
        offsets[peer.0] = total;
        total = total.saturating_add(2 * slot_len(peer).unwrap_or(0));
    }
    let buffer = comm.alloc::<u8>(total)?;
    let mut their_offsets = offsets.clone();
    comm.all_to_all_in_place(&mut their_offsets)?;
    let slot = |owner: usize, offset: usize, len: usize| {
        let part = comm.core.links.local.part(&buffer.buffer, comm.core.topology.position[owner]);
        let part = part.filter(|part| offset + 2 * len <= part.len()).expect("both ranks planned the same slots");
        part.cast::<u8>().as_ptr().wrapping_add(offset)
    };
    let link = |entry @ &(peer, bytes): &(usize, [usize; 2])| {
        let slots = slot_len(entry).map(|len| Slots {
            own: slot(comm.rank(), offsets[peer], len),
            theirs: slot(peer, their_offsets[peer], len),
            len,
            current: 0,
        });
        Link { peer, bytes, slots, outgoing: Vec::new(), incoming: Vec::new() }
    };
    let links = peers.iter().map(link).collect();
    Ok((links, buffer))
}

impl Link {
    /// Opens an exchange that sends the cells of side `sending`, and returns where to pack them.
    #[inline]
    pub fn open(&mut self, header: Header, sending: usize) -> *mut u8 {
        let len = |side: usize| HEADER + if self.slots.is_some() { 0 } else { self.bytes[side] };
        self.outgoing.resize(len(sending), 0);
        self.incoming.resize(len(1 - sending), 0);
        self.outgoing[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        self.incoming[..HEADER].fill(0);
        match &self.slots {
            Some(slots) => slots.theirs.wrapping_add(slots.current),
            None => self.outgoing[HEADER..].as_mut_ptr(),
        }
    }

    #[inline]
    pub fn messages(&mut self) -> [Message<'_>; 2] {
        [Message::send(&self.outgoing, self.peer, 0), Message::recv(&mut self.incoming, self.peer, 0)]
    }

    /// Ends the exchange once its messages have. If it was not agreed, gives the peer's header, which is all zeros
    /// if the peer's message had another length.
    #[inline]
    pub fn close(&mut self) -> Result<(), Header> {
        let [own, theirs]: [Header; 2] =
            [&self.outgoing, &self.incoming].map(|message| bytemuck::pod_read_unaligned(&message[..HEADER]));
        if own != theirs || own.misfit.exists() {
            return Err(theirs);
        }
        self.slots.iter_mut().for_each(|slots| slots.current ^= slots.len);
        Ok(())
    }

    /// The packed cells of the exchange that was last agreed, until the next is opened.
    #[inline]
    pub fn received(&mut self) -> *mut u8 {
        match &self.slots {
            Some(slots) => slots.own.wrapping_add(slots.current ^ slots.len),
            None => self.incoming[HEADER..].as_mut_ptr(),
        }
    }
}
