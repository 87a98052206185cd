//! Walks through a state for many Pauli strings at once.
//!
//! A string that flips the bits `x` and takes signs from the bits `z` has the expectation
//! `i^|x & z| · Σ (-1)^|z & n| · conj(a[n ^ x]) · a[n]`. Strings with the same `x` share those products, summed into
//! bins by the parities that their signs depend on. Strings whose `x` differ in few ways share a trip through memory.

use super::exchange::Trade;
use super::view::View;
use super::{Crew, Machine, State, THREADED_BITS};
use crate::Error;
use crate::bits::{bit, low, lowest, ones};
use crate::kernels::{Kernels, Operands, Tally};
use crate::plan::Layout;

/// A *chunk*, the lowest positions, has this many above the lanes.
const CHUNK_BITS: u32 = 7;
/// A trip takes 2^this chunks at a time, which stay in the second-level cache.
const TRIP_BITS: usize = 4;
/// The most parities that one set of bins tells apart.
const BIN_BITS: usize = 7;
/// The most sets of bins in one trip, which bounds their memory.
const TRIP_GROUPS: usize = 64;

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
}

/// Masks that are independent under XOR. Each has a *pivot*, its highest bit, which the later ones lack.
#[derive(Clone, Default)]
struct Basis(Vec<u64>);

impl Basis {
    /// What is left of `mask` without the members, and which members were taken out.
    fn reduce(&self, mask: u64) -> (u64, usize) {
        self.0.iter().enumerate().fold((mask, 0), |(left, taken), (number, member)| {
            if left >> member.ilog2() & 1 == 0 { (left, taken) } else { (left ^ member, taken | 1 << number) }
        })
    }

    /// Makes `mask` a combination of members, unless that takes more than `limit`.
    fn admit(&mut self, mask: u64, limit: usize) -> bool {
        let left = self.reduce(mask).0;
        let fits = left == 0 || self.0.len() < limit;
        self.0.extend((fits && left != 0).then_some(left));
        fits
    }

    /// The parity of `index` under each member.
    fn parities(&self, index: u64) -> usize {
        self.0.iter().rev().fold(0, |bin, member| bin << 1 | (member & index).count_ones() as usize & 1)
    }
}

/// Terms that share their products and their bins.
pub(super) struct Group {
    x: u64,
    /// Whether the number of Y is odd.
    pub imaginary: bool,
    parities: Basis,
    /// The terms, with their numbers.
    terms: Vec<(Term, usize)>,
}

impl Group {
    /// The number of bins times the number of lanes.
    pub fn entries(&self, kernels: &Kernels) -> usize {
        1 << (self.parities.0.len() + kernels.lane_bits as usize)
    }

    /// Each term's number, and its sign at each entry.
    pub fn signs(&self, kernels: &Kernels) -> impl Iterator<Item = (usize, impl Fn(usize) -> f64)> {
        let (lanes, lane_bits) = (low(kernels.lane_bits), kernels.lane_bits);
        self.terms.iter().map(move |&(term, number)| {
            let odd = self.parities.reduce(term.z & !lanes).1 << lane_bits | (term.z & lanes) as usize;
            let base = term.y_count().div_ceil(2);
            (number, move |entry: usize| 1.0 - 2.0 * f64::from(((entry & odd).count_ones() + base) % 2))
        })
    }

    fn tally(&self, kernels: &Kernels, chunk: u64, walked: u64) -> Tally {
        Tally::new(kernels, walked, |position| self.parities.parities(bit(position)), self.x & chunk, self.imaginary)
    }

    /// Takes the term if it fits.
    fn admit(&mut self, term: Term, number: usize, lanes: u64) -> bool {
        let fits = self.parities.admit(term.z & !lanes, BIN_BITS);
        self.terms.extend(fits.then_some((term, number)));
        fits
    }
}

/// What is done with each chunk and its partner.
pub(super) trait Visitor: Sync {
    /// What one thread keeps for one group.
    type Work: Send;

    /// Whether an index and its partner contribute equally, so that only one of them need be visited.
    const SYMMETRIC: bool;

    fn prepare(&self, group: &Group) -> Self::Work;

    /// # Safety
    /// `work` and `tally` must be made for the same group, and the operands be the chunk at `index` and its partner,
    /// which nobody writes meanwhile.
    unsafe fn visit(&self, work: &mut Self::Work, tally: &Tally, index: u64, operands: Operands);
}

/// `terms` must be placed, and flip only stored positions.
fn groups(mut terms: Vec<(Term, usize)>, lanes: u64, chunk: u64) -> Vec<Group> {
    terms.sort_unstable_by_key(|(term, _)| (term.x, term.y_count() % 2, term.z));
    let mut groups: Vec<Group> = Vec::new();
    for (term, number) in terms {
        let imaginary = term.y_count() % 2 == 1;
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

impl Machine<'_> {
    /// The stored positions, from the lowest and at most `most`, that are contiguous in memory.
    fn contiguous(&self, stored: u64, most: u32) -> u64 {
        low(stored.trailing_ones().min(self.block_bits()).min(most))
    }

    /// The groups whose partners are near, and those whose partners are far.
    fn groups(&self, layout: &Layout, terms: impl Iterator<Item = Term>) -> (Vec<Group>, Vec<Group>) {
        let (stored, far) = (layout.stored, !low(layout.width - self.geometry.far_bits));
        let placed = terms.map(|term| Term { x: layout.positions(term.x), z: layout.positions(term.z) & stored });
        let placed = placed.zip(0..).filter(|(term, _)| term.x & !stored == 0).collect();
        let chunk = self.contiguous(stored, self.kernels.lane_bits + CHUNK_BITS);
        groups(placed, low(self.kernels.lane_bits), chunk).into_iter().partition(|group| group.x & far == 0)
    }

    /// A far partner arrives in a message, which serves all the groups that flip the same positions above it.
    fn trades<'g>(
        &self,
        stored: u64,
        far: &'g [Group],
    ) -> impl Iterator<Item = (&'g [Group], Trade<impl Fn(u64) -> u64>)> {
        let inside = self.contiguous(stored, self.parcel_bits());
        let batches =
            far.chunk_by(move |a, b| a.x & !inside == b.x & !inside).flat_map(|groups| groups.chunks(TRIP_GROUPS));
        batches.map(move |groups| {
            let moved = groups[0].x & !inside;
            (
                groups,
                Trade {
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
        let far = self.groups(layout, terms.iter().copied()).1;
        self.trades(layout.stored, &far).fold(0, |sum, (_, trade)| sum.saturating_add(self.bytes_to_trade(&trade)))
    }

    /// Shows `visitor` this rank's share of the state for each group of `terms`. `finish` gets each thread's work, and
    /// how many indices each visited one stands for.
    pub(super) fn traverse<V: Visitor>(
        &self,
        state: &mut State,
        terms: impl Iterator<Item = Term>,
        visitor: &V,
        mut finish: impl FnMut(&Group, V::Work, f64),
    ) -> Result<(), Error> {
        let State { layout, memory, .. } = state;
        let (kernels, lanes, stored) = (&self.kernels, low(self.kernels.lane_bits), layout.stored);
        let chunk = self.contiguous(stored, kernels.lane_bits + CHUNK_BITS);
        let (mut near, far) = self.groups(layout, terms);
        while !near.is_empty() {
            let mut flips = Basis::default();
            let groups: Vec<_> =
                near.extract_if(.., |group| flips.admit(group.x & !chunk, TRIP_BITS)).take(TRIP_GROUPS).collect();
            let trip = Trip { kernels, stored, chunk, flips, groups: &groups };
            let parts = self.visit(memory, 0, |view| trip.make(self.crew, view, visitor))?;
            for (group, work) in parts.into_iter().flat_map(|works| groups.iter().zip(works)) {
                finish(group, work, if trip.skipped::<V>(group) == 0 { 1.0 } else { 2.0 });
            }
        }

        for ((groups, trade), team) in self.trades(stored, &far).zip(self.team.iter().cycle()) {
            let work = |group| {
                (group, Group::tally(group, kernels, trade.inside, trade.inside & !lanes), visitor.prepare(group))
            };
            let mut works: Vec<_> = groups.iter().map(work).collect();
            self.visit(memory, 0, |view| {
                self.trade(*team, view, &trade, |index, partner| {
                    let (amplitudes, partners) = (view.blocks.address(index).cast_const(), partner.as_ptr().cast());
                    for (group, tally, work) in &mut works {
                        let operands = Operands { amplitudes, partners, bin: group.parities.parities(index) };
                        // SAFETY: both operands are whole parcels, and nobody writes the state during this visit.
                        unsafe { visitor.visit(work, tally, index, operands) };
                    }
                })
            })??;
            works.into_iter().for_each(|(group, _, work)| finish(group, work, 1.0));
        }
        Ok(())
    }
}

/// One reading of the memory, for groups whose flips above the chunk are combinations of `flips`.
struct Trip<'a> {
    kernels: &'a Kernels,
    stored: u64,
    chunk: u64,
    flips: Basis,
    groups: &'a [Group],
}

impl Trip<'_> {
    /// The position, if any, that need only be visited where it is 0.
    fn skipped<V: Visitor>(&self, group: &Group) -> u64 {
        (group.x & !low(self.kernels.lane_bits)).checked_ilog2().filter(|_| V::SYMMETRIC).map_or(0, bit)
    }

    /// For each thread, its work on each group.
    fn make<V: Visitor>(&self, crew: &Crew, view: &View, visitor: &V) -> Vec<Vec<V::Work>> {
        let Self { kernels, stored, chunk, ref flips, groups } = *self;
        let starts = view.indices(flips.0.iter().fold(stored & !chunk, |mask, flip| mask & !bit(flip.ilog2())));
        let members =
            flips.0.iter().fold(vec![0], |members, flip| members.iter().flat_map(|m| [*m, m ^ flip]).collect());
        let walked = |group| chunk & !low(kernels.lane_bits) & !self.skipped::<V>(group);
        let tallies: Vec<_> = groups.iter().map(|group| group.tally(kernels, chunk, walked(group))).collect();
        crew.run(starts.count() > 1 && (groups.len() as u64) << stored.count_ones() >> THREADED_BITS != 0, |hand| {
            let mut works: Vec<_> = groups.iter().map(|group| visitor.prepare(group)).collect();
            for start in view.share(starts.count(), &hand).map(|number| starts.get(number)) {
                for ((group, tally), work) in groups.iter().zip(&tallies).zip(&mut works) {
                    for index in members
                        .iter()
                        .map(|member| start ^ member)
                        .filter(|index| index & self.skipped::<V>(group) == 0)
                    {
                        let [amplitudes, partners] =
                            [index, index ^ group.x & !chunk].map(|at| view.blocks.address(at).cast_const());
                        // SAFETY: both chunks are stored and within reach, and nobody writes the state during a trip.
                        unsafe {
                            visitor.visit(
                                work,
                                tally,
                                index,
                                Operands { amplitudes, partners, bin: group.parities.parities(index) },
                            )
                        };
                    }
                }
            }
            works
        })
    }
}
