//! Walks through a state for many Pauli strings at once, to sum them or to apply them.

use num_complex::Complex64;

use super::kernels::{Blocks, Kernels, Operands, ProductLoop};
use super::view::View;
use super::{Cpu, Memory, THREADED_BITS, ThreadPool};
use crate::Error;
use crate::bits::{bit, extract, low, subsets};
use crate::plan::Layout;
use crate::precision::Line;
use crate::state::{Basis, Group, TRIP_GROUPS, TRIP_WINDOW, Term};

/// A trip takes 2^this chunks at a time, which stay in the second-level cache.
const TRIP_BITS: usize = 4;

impl Group {
    /// The number of bins times the number of lanes.
    fn entries(&self, kernels: &Kernels) -> usize {
        1 << (self.parities.0.len() + kernels.lane_bits as usize)
    }

    /// Each term's number, and its sign at each entry.
    fn signs(&self, kernels: &Kernels) -> impl Iterator<Item = (usize, impl Fn(usize) -> f64)> {
        let (lanes, lane_bits) = (low(kernels.lane_bits), kernels.lane_bits);
        self.terms.iter().map(move |&(term, number)| {
            let odd = self.parities.reduce(term.z & !lanes).1 << lane_bits | (term.z & lanes) as usize;
            let base = u32::from(term.is_negated());
            (number, move |entry: usize| 1.0 - 2.0 * f64::from(((entry & odd).count_ones() + base) % 2))
        })
    }

    fn tally(&self, kernels: &Kernels, chunk: u64, walked: u64) -> ProductLoop {
        ProductLoop::new(
            kernels,
            walked,
            |position| self.parities.parities(bit(position)),
            self.x & chunk,
            self.imaginary,
        )
    }
}

/// What is done with each chunk and its partner.
trait Visitor: Sync {
    /// What one thread keeps for one group.
    type Work: Send;

    /// Whether an index and its partner contribute equally, so that only one of them need be visited.
    const SYMMETRIC: bool;

    fn prepare(&self, group: &Group) -> Self::Work;

    /// # Safety
    /// `work` and `tally` must be made for the same group, and the operands be the chunk at `index` and its partner,
    /// which nobody writes meanwhile.
    unsafe fn visit(&self, work: &mut Self::Work, tally: &ProductLoop, index: u64, operands: Operands);
}

struct Expecting<'a>(&'a Kernels);

impl Visitor for Expecting<'_> {
    /// One sum per lane for each bin.
    type Work = Vec<f64>;

    const SYMMETRIC: bool = true;

    fn prepare(&self, group: &Group) -> Vec<f64> {
        vec![0.0; group.entries(self.0)]
    }

    unsafe fn visit(&self, sums: &mut Vec<f64>, tally: &ProductLoop, _: u64, operands: Operands) {
        // SAFETY: the caller's promise is passed on, and `sums` has all the group's bins.
        unsafe { self.0.tally(tally, operands, sums) }
    }
}

/// Adds the terms, times the state, to `image`.
struct Acting<'a> {
    kernels: &'a Kernels,
    coefficients: &'a [f64],
    image: &'a Blocks,
}

impl Visitor for Acting<'_> {
    /// One vector of factors for each bin.
    type Work = Vec<Line>;

    const SYMMETRIC: bool = false;

    fn prepare(&self, group: &Group) -> Vec<Line> {
        let mut factors = vec![Complex64::ZERO; group.entries(self.kernels)];
        let unit = if group.imaginary { Complex64::I } else { Complex64::ONE };
        for (term, sign) in group.signs(self.kernels) {
            factors
                .iter_mut()
                .enumerate()
                .for_each(|(entry, factor)| *factor += unit * (self.coefficients[term] * sign(entry)));
        }
        let mut lines = vec![Line::ZERO; self.kernels.precision.lines(factors.len() as u64)];
        self.kernels.precision.write(&factors, self.kernels.lane_bits, &mut lines);
        lines
    }

    unsafe fn visit(&self, factors: &mut Vec<Line>, tally: &ProductLoop, index: u64, operands: Operands) {
        // SAFETY: the caller's promise is passed on. The image is laid out like the state, and only this thread visits
        // the chunk at `index` during a trip.
        unsafe { self.kernels.act(tally, operands, factors, self.image.address(index)) }
    }
}

impl Cpu<'_> {
    pub(super) fn sum_terms(&self, memory: &mut Memory, layout: &Layout, terms: &[Term]) -> Result<Vec<f64>, Error> {
        let mut results = vec![0.0; terms.len()];
        self.traverse(memory, layout, terms, &Expecting(&self.kernels), |group, sums, factor| {
            for (term, sign) in group.signs(&self.kernels) {
                results[term] += factor * sums.iter().enumerate().map(|(entry, sum)| sum * sign(entry)).sum::<f64>();
            }
        })?;
        Ok(results)
    }

    pub(super) fn add_terms(
        &self,
        memory: &mut Memory,
        layout: &Layout,
        terms: &[Term],
        coefficients: &[f64],
        image: &View,
    ) -> Result<(), Error> {
        let acting = Acting { kernels: &self.kernels, coefficients, image: &image.blocks };
        self.traverse(memory, layout, terms, &acting, |_, _, _| {})
    }

    /// Shows `visitor` this rank's share of the state for each group of `terms`. `finish` gets each thread's work, and
    /// how many indices each visited one stands for.
    fn traverse<V: Visitor>(
        &self,
        memory: &mut Memory,
        layout: &Layout,
        terms: &[Term],
        visitor: &V,
        mut finish: impl FnMut(&Group, V::Work, f64),
    ) -> Result<(), Error> {
        let (kernels, lanes, stored) = (&self.kernels, low(self.kernels.lane_bits), layout.stored);
        let chunk = self.env.chunk(stored);
        let (mut near, far) = self.env.groups(layout, terms);
        while !near.is_empty() {
            let mut flips = Basis::default();
            let groups: Vec<_> = near
                .extract_if(near.len().saturating_sub(TRIP_WINDOW).., |group| flips.admit(group.x & !chunk, TRIP_BITS))
                .take(TRIP_GROUPS)
                .collect();
            let trip = Trip { kernels, stored, chunk, flips, groups: &groups };
            let parts = self.visit(memory, |view| trip.make(self.thread_pool, view, visitor))?;
            for (group, work) in parts.into_iter().flat_map(|works| groups.iter().zip(works)) {
                finish(group, work, if trip.skipped::<V>(group) == 0 { 1.0 } else { 2.0 });
            }
        }

        for (groups, trade) in self.env.trades(stored, &far) {
            // The partner is packed, but the chunk itself has gaps where qubits have left the state.
            let stretch = low(trade.inside.trailing_ones());
            let work = |group| (group, Group::tally(group, kernels, stretch, stretch & !lanes), visitor.prepare(group));
            let mut works: Vec<_> = groups.iter().map(work).collect();
            self.visit(memory, |view| {
                self.trade(view, &trade, |first, partner| {
                    for index in subsets(trade.inside & !stretch).map(|part| first | part) {
                        for (group, tally, work) in &mut works {
                            let offset = self.lines(extract((index ^ group.x) & !stretch, trade.inside));
                            let (amplitudes, partners) =
                                (view.blocks.address(index).cast_const(), partner[offset..].as_ptr().cast());
                            let operands = Operands { amplitudes, partners, bin: group.parities.parities(index) };
                            // SAFETY: both operands are whole stretches, and nobody writes the state during this visit.
                            unsafe { visitor.visit(work, tally, index, operands) };
                        }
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
    fn make<V: Visitor>(&self, thread_pool: &ThreadPool, view: &View, visitor: &V) -> Vec<Vec<V::Work>> {
        let Self { kernels, stored, chunk, ref flips, groups } = *self;
        let starts = view.indices(flips.0.iter().fold(stored & !chunk, |mask, flip| mask & !bit(flip.ilog2())));
        let members =
            flips.0.iter().fold(vec![0], |members, flip| members.iter().flat_map(|m| [*m, m ^ flip]).collect());
        let walked = |group| chunk & !low(kernels.lane_bits) & !self.skipped::<V>(group);
        let tallies: Vec<_> = groups.iter().map(|group| group.tally(kernels, chunk, walked(group))).collect();
        thread_pool.run(
            starts.count() > 1 && (groups.len() as u64) << stored.count_ones() >> THREADED_BITS != 0,
            |worker| {
                let mut works: Vec<_> = groups.iter().map(|group| visitor.prepare(group)).collect();
                for start in view.share(starts.count(), &worker).map(|number| starts.get(number)) {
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
            },
        )
    }
}
