//! The description of a *round*: one step of a collective, in which each rank sends a span of its *source* buffer to
//! each rank, and receives into spans of its *target* buffer. To *fold* is to reduce what arrives, in rank order.

use std::ops::Range;

/// A range of bytes in a buffer. An empty one means that nothing is sent or received.
pub type Span = Range<usize>;

/// The largest element that a [`Fold`] may have, in bytes: each rank must be able to stage one for every peer.
pub const MAX_FOLD_UNIT: usize = 1024;

/// Scrambles a word one-to-one (the finaliser of SplitMix64).
#[inline]
pub const fn mix(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// What ranks compare before a round writes anything, to find out whether they are all making the same call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Header {
    /// A hash of the arguments that must be equal on all ranks.
    pub same: u64,
    /// A checksum in which each send cancels its receive, so that it adds up to zero over all ranks, wrapping.
    pub sum: u64,
}

impl Header {
    /// Combines two ranks' headers. If they differ in `same`, a hash is added to `sum`, so that it no longer cancels.
    #[inline]
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let difference = if self.same == other.same { 0 } else { mix(mix(self.same) ^ other.same) | 1 };
        Self { same: self.same, sum: self.sum.wrapping_add(other.sum).wrapping_add(difference) }
    }

    /// Whether the ranks merged into this header agree.
    #[inline]
    pub fn agrees(self) -> bool {
        self.sum == 0
    }
}

/// A reduction, such as a sum of `f64`: it combines arrays element by element.
pub trait Fold {
    /// The size of an element, at most [`MAX_FOLD_UNIT`].
    fn unit(&self) -> usize;

    /// Writes `sources[0] ∘ sources[1] ∘ …` to `target`.
    ///
    /// # Safety
    /// There is at least one source. All pointers are valid for `bytes`, a multiple of the unit, and need no
    /// alignment. A source either equals `target` or does not overlap it.
    unsafe fn apply(&self, target: *mut u8, sources: &[*const u8], bytes: usize);
}

/// What a round reads and writes on this rank.
#[derive(Debug)]
pub enum Buffers<'a> {
    /// A source and a target.
    Separate(&'a [u8], &'a mut [u8]),
    /// As `MPI_IN_PLACE`. A send either equals or avoids each receive, and is read before it is overwritten.
    InPlace(&'a mut [u8]),
}

impl Buffers<'_> {
    /// No data.
    #[inline]
    pub fn none() -> Self {
        Self::InPlace(&mut [])
    }

    /// The bytes that are read.
    #[inline]
    pub fn source(&self) -> &[u8] {
        match self {
            Self::Separate(source, _) => source,
            Self::InPlace(both) => both,
        }
    }

    /// The bytes that are written.
    #[inline]
    pub fn target(&mut self) -> &mut [u8] {
        match self {
            Self::Separate(_, target) | Self::InPlace(target) => target,
        }
    }

    /// The same buffers, borrowed for one round.
    #[inline]
    pub fn reborrow(&mut self) -> Buffers<'_> {
        match self {
            Self::Separate(source, target) => Buffers::Separate(source, target),
            Self::InPlace(both) => Buffers::InPlace(both),
        }
    }
}

/// How a rank's sends relate to each other. It is the same on all ranks of a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The other ranks are all sent the same span, or nothing, so shared memory needs only one copy of it.
    Broadcast,
    /// Each rank is sent its own span.
    Scatter,
}

/// Which ranks are sent the same span, or nothing, in a round of [`Shape::Scatter`], so that it is staged only once. A
/// *domain* is a range of ranks that share a last-level cache or a NUMA node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Multicast {
    /// Each rank may be sent another span.
    None,
    /// The ranks with the same position in their domains.
    ByPosition,
    /// The ranks of one domain.
    ByDomain,
}

/// How data should travel within a host. The sender can *stage* it, by copying it into shared memory for the receiver
/// to copy out. With one copy fewer, the receiver can *pull* it from the sender's buffer, or the sender can *push* it
/// into the receiver's. A *shared buffer* is one that all ranks of the group have mapped.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// Let peers pull from this rank's private memory. Ranks may differ in this.
    pub pull_private: bool,
    /// The length in bytes from which peers pull from a shared buffer. Ranks may differ in this.
    pub pull_shared_from: usize,
    /// The most bytes that a rank stages at a time. It is the same on all ranks of a round.
    pub chunk: usize,
    /// The most bytes handed to the kernel or to a library at once. It is the same on all ranks.
    pub max_transfer: usize,
    /// Peers will read the target next, and probably still cache it from the last call. A fold then writes it with a
    /// copy loop that does not first fetch each cache line back from them.
    pub peers_read_output: bool,
    /// The target is too large for the caches, so write it with non-temporal stores.
    pub bypass_cache: bool,
    /// Unless it is 0, a sender pushes the last `1 / push_one_in` of a span while the receiver pulls the rest, where
    /// both sides are shared buffers and the receiver sends nothing. It is the same on all ranks.
    pub push_one_in: usize,
    /// Each rank also pushes the result of its fold to the same span of every other target, which makes a
    /// reduce-scatter an all-reduce. It is a fault unless all ranks say so. They fold disjoint spans from all, in
    /// shared buffers only.
    pub push_result: bool,
    /// Which receivers share a span. It is the same on all ranks of a round.
    pub multicast: Multicast,
}

impl Route {
    /// The route of the library's own small messages.
    pub const STAGED: Self = Self {
        pull_private: false,
        pull_shared_from: usize::MAX,
        chunk: usize::MAX,
        max_transfer: 1 << 30,
        peers_read_output: false,
        bypass_cache: false,
        push_one_in: 0,
        push_result: false,
        multicast: Multicast::None,
    };
}

/// One collective step.
pub struct Round<'a> {
    /// Checked before anything is written. All ranks have one, or none has.
    pub header: Option<Header>,
    /// This rank's source and target.
    pub buffers: Buffers<'a>,
    /// Whether all peers are sent the same span.
    pub shape: Shape,
    /// For each rank, this one included, the span of the source that it gets.
    pub sends: &'a [Span],
    /// For each rank, the span of the target that its data goes to. Without a fold they are disjoint.
    pub receives: &'a [Span],
    /// If given, all receives that are not empty are one span, which gets their fold in rank order.
    pub fold: Option<&'a dyn Fold>,
    /// How the data should travel.
    pub route: Route,
}

/// A round's buffers as pointers, with all spans known to lie inside them.
#[derive(Clone, Copy)]
pub(crate) struct RawBuffers {
    pub source: *const u8,
    pub source_len: usize,
    pub target: *mut u8,
    pub target_len: usize,
    /// Something that is sent to another rank is also overwritten in this round, so it must be copied before that.
    pub overwrites_sends: bool,
}

impl Round<'_> {
    /// Checks the spans, so that a mistake in an algorithm is a panic and never a stray access.
    #[inline(always)]
    pub(crate) fn checked(&mut self, rank: usize, size: usize) -> RawBuffers {
        let inside = |spans: &[Span], len| spans.len() == size && spans.iter().all(|s| s.is_empty() || s.end <= len);
        assert!(inside(self.sends, self.buffers.source().len()) && inside(self.receives, self.buffers.target().len()));
        assert_eq!(self.sends[rank].len(), self.receives[rank].len());
        if let Some(fold) = self.fold {
            let folded = self.folded();
            assert!(self.receives.iter().all(|span| span.is_empty() || *span == folded));
            assert!(fold.unit() <= MAX_FOLD_UNIT);
        }
        let (source_len, target_len) = (self.buffers.source().len(), self.buffers.target().len());
        let target = self.buffers.target().as_mut_ptr();
        if let Buffers::Separate(source, _) = self.buffers {
            return RawBuffers { source: source.as_ptr(), source_len, target, target_len, overwrites_sends: false };
        }
        let overlap = |a: &Span, b: &Span| !a.is_empty() && !b.is_empty() && a.start < b.end && b.start < a.end;
        let own = (&self.sends[rank], &self.receives[rank]);
        assert!(own.0 == own.1 || !overlap(own.0, own.1));
        let written = |from: &usize| *from != rank || self.fold.is_some() || own.0 != own.1;
        let hull = (0..size).filter(written).map(|from| self.receives[from].clone()).filter(|span| !span.is_empty());
        let overwrites_sends = match self.shape {
            Shape::Broadcast => {
                let sent = self.broadcast_span(rank);
                hull.into_iter().any(|span| overlap(&span, &sent))
            }
            Shape::Scatter => hull
                .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                .is_some_and(|hull| (0..size).any(|to| to != rank && overlap(&self.sends[to], &hull))),
        };
        RawBuffers { source: target, source_len, target, target_len, overwrites_sends }
    }

    /// The span of the target that a fold writes.
    #[inline]
    pub(crate) fn folded(&self) -> Span {
        self.receives.iter().find(|span| !span.is_empty()).cloned().unwrap_or_default()
    }

    /// What `rank` sends to others in a round of [`Shape::Broadcast`].
    #[inline]
    pub(crate) fn broadcast_span(&self, rank: usize) -> Span {
        let mut others = self.sends.iter().enumerate().filter(|(to, span)| *to != rank && !span.is_empty());
        others.next().map_or(0..0, |(_, span)| span.clone())
    }
}

/// The part of `span` that lies at offsets `window` from its start.
#[inline]
pub(crate) fn clip(span: &Span, window: &Span) -> Span {
    span.start + window.start.min(span.len())..span.start + window.end.min(span.len())
}
