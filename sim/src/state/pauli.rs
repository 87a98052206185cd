//! Groups Pauli strings so that many share one walk through a state.
//!
//! A string that flips the bits `x` and takes signs from the bits `z` has the expectation
//! `i^|x & z| · Σ (-1)^|z & n| · conj(a[n ^ x]) · a[n]`. Strings with the same `x` share those products, summed into
//! bins by the parities that their signs depend on. Strings whose `x` differ in few ways share a trip through memory.

use super::{Environment, ExchangeSchedule};
use crate::Device;
use crate::bits::{bit, low, lowest, ones};
use crate::plan::Layout;

/// A *chunk*, the lowest positions, has this many above the lanes.
const CHUNK_BITS: u32 = 7;
/// The most parities that one set of bins tells apart.
const BIN_BITS: usize = 7;
/// The most sets of bins in one trip, which bounds their memory.
pub(crate) const TRIP_GROUPS: usize = 64;

/// A trip is filled from the last this many groups or terms that are left, which keeps the search linear.
pub(crate) const TRIP_WINDOW: usize = 4096;

/// A Pauli string on slots. Y is in both masks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Term {
    pub x: u64,
    pub z: u64,
}

impl Term {
    fn y_count(self) -> u32 {
        (self.x & self.z).count_ones()
    }

    /// Whether the number of Y is odd.
    pub fn is_imaginary(self) -> bool {
        self.y_count() % 2 == 1
    }

    /// Whether `i^y_count` turns the real part of the sum, or the imaginary one for an odd count, into its negative.
    pub fn is_negated(self) -> bool {
        self.y_count().div_ceil(2) % 2 == 1
    }
}

/// Masks that are independent under XOR. Each has a *pivot*, its highest bit, which the later ones lack.
#[derive(Clone, Default)]
pub(crate) struct Basis(pub Vec<u64>);

impl Basis {
    /// What is left of `mask` without the members, and which members were taken out.
    pub fn reduce(&self, mask: u64) -> (u64, usize) {
        self.0.iter().enumerate().fold((mask, 0), |(left, taken), (number, member)| {
            if left >> member.ilog2() & 1 == 0 { (left, taken) } else { (left ^ member, taken | 1 << number) }
        })
    }

    /// Makes `mask` a combination of members, unless that takes more than `limit`.
    pub fn admit(&mut self, mask: u64, limit: usize) -> bool {
        let left = self.reduce(mask).0;
        let fits = left == 0 || self.0.len() < limit;
        self.0.extend((fits && left != 0).then_some(left));
        fits
    }

    /// The parity of `index` under each member.
    pub fn parities(&self, index: u64) -> usize {
        self.0.iter().rev().fold(0, |bin, member| bin << 1 | (member & index).count_ones() as usize & 1)
    }
}

/// Terms that share their products and their bins.
pub(crate) struct Group {
    pub x: u64,
    /// Whether the number of Y is odd.
    pub imaginary: bool,
    pub parities: Basis,
    /// The terms, with their numbers.
    pub terms: Vec<(Term, usize)>,
}

impl Group {
    /// Takes the term if it fits.
    fn admit(&mut self, term: Term, number: usize, lanes: u64) -> bool {
        let fits = self.parities.admit(term.z & !lanes, BIN_BITS);
        self.terms.extend(fits.then_some((term, number)));
        fits
    }
}

/// `terms` must be placed, and flip only stored positions.
fn groups(mut terms: Vec<(Term, usize)>, lanes: u64, chunk: u64) -> Vec<Group> {
    terms.sort_unstable_by_key(|(term, _)| (term.x, term.is_imaginary(), term.z));
    let mut groups: Vec<Group> = Vec::new();
    for (term, number) in terms {
        let imaginary = term.is_imaginary();
        let mut alike = groups.iter_mut().rev().take_while(|group| (group.x, group.imaginary) == (term.x, imaginary));
        if !alike.any(|group| group.admit(term, number, lanes)) {
            // The lowest two positions get bins in any case, so that consecutive additions do not wait.
            let parities = Basis(ones(lowest(chunk & !lanes, 2)).map(bit).collect());
            let mut group = Group { x: term.x, imaginary, parities, terms: Vec::new() };
            group.admit(term, number, lanes);
            groups.push(group);
        }
    }
    groups
}

impl Environment<'_> {
    /// The positions within a chunk.
    pub fn chunk(&self, stored: u64) -> u64 {
        self.contiguous(stored, self.geometry.lane_bits + CHUNK_BITS)
    }

    /// The groups whose partners are near, and those whose partners are far. Their terms are on positions.
    pub fn groups(&self, layout: &Layout, terms: &[Term]) -> (Vec<Group>, Vec<Group>) {
        let (stored, far) = (layout.stored, !low(layout.width - self.geometry.global_bits));
        let placed =
            terms.iter().map(|term| Term { x: layout.positions(term.x), z: layout.positions(term.z) & stored });
        let placed = placed.zip(0..).filter(|(term, _)| term.x & !stored == 0).collect();
        groups(placed, self.geometry.lanes(), self.chunk(stored)).into_iter().partition(|group| group.x & far == 0)
    }

    /// A far partner arrives in a message, which serves all the groups that flip the same positions above it.
    pub fn trades<'g>(
        &self,
        stored: u64,
        far: &'g [Group],
    ) -> impl Iterator<Item = (&'g [Group], ExchangeSchedule<impl Fn(u64) -> u64>)> {
        let inside = lowest(stored & low(self.block_bits()), self.geometry.chunk_bits);
        // A GPU has no bins, only a few KiB of sums for each term.
        let most = if self.geometry.device == Device::Gpu { 64 * TRIP_GROUPS } else { TRIP_GROUPS };
        let batches =
            far.chunk_by(move |a, b| a.x & !inside == b.x & !inside).flat_map(move |groups| groups.chunks(most));
        batches.map(move |groups| {
            let moved = groups[0].x & !inside;
            (
                groups,
                ExchangeSchedule {
                    inside,
                    outside: stored & !inside,
                    common: 0,
                    stored,
                    partner: move |index| index ^ moved,
                    moved,
                },
            )
        })
    }

    /// What all ranks together would send to visit `terms`.
    pub fn bytes_to_traverse(&self, layout: &Layout, terms: &[Term]) -> u64 {
        let far = self.groups(layout, terms).1;
        self.trades(layout.stored, &far).fold(0, |sum, (_, trade)| sum.saturating_add(self.bytes_to_trade(&trade)))
    }
}
