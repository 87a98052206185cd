//! Walks through a state for many Pauli strings at once, to sum them or to apply them.

use bytemuck::Zeroable;

use super::Gpu;
use super::abi::{self, MAX_TERMS, PLAIN_DIGITS, PLAIN_THREAD_BITS, PLAIN_THREADS, Spread};
use super::exchange::Courier;
use super::queue::{Buffer, Grid, Queue};
use crate::Error;
use crate::bits::{bit, extract, low, lowest, mask_of, ones};
use crate::plan::Layout;
use crate::state::{Basis, Group, TRIP_WINDOW, Term};

/// One reading of the memory. Its tiles are spanned by a run and by the flips of its terms.
struct Trip {
    kernel: abi::Trip,
    /// The number of each term.
    numbers: Vec<usize>,
}

/// A slab or a chunk: its first index, and the address of its partners.
#[derive(Clone, Copy)]
struct Stop {
    index: u64,
    partners: u64,
}

/// What is done on each trip.
trait Visitor {
    /// What is kept for one trip.
    type Work;

    fn prepare(&self, trip: &Trip) -> Result<Self::Work, Error>;

    /// # Safety
    /// The trip's positions must be within the stop and its partners, which nothing writes meanwhile.
    unsafe fn visit(&self, queue: &Queue, trip: &Trip, work: &Self::Work, stop: Stop) -> Result<(), Error>;

    fn finish(&mut self, _trip: &Trip, _work: Self::Work) -> Result<(), Error> {
        Ok(())
    }
}

struct Expecting<'a> {
    gpu: &'a Gpu<'a>,
    state: &'a Buffer,
    results: Vec<f64>,
}

impl Visitor for Expecting<'_> {
    type Work = Buffer;

    fn prepare(&self, trip: &Trip) -> Result<Buffer, Error> {
        self.gpu.warp_sums(PLAIN_THREADS, trip.numbers.len())
    }

    unsafe fn visit(&self, queue: &Queue, trip: &Trip, sums: &Buffer, stop: Stop) -> Result<(), Error> {
        let words = [self.gpu.address(self.state, stop.index), stop.partners, sums.address, stop.index];
        // SAFETY: the caller's promise is passed on, and each warp has a row of sums.
        unsafe { queue.launch(&self.gpu.card.expect, self.gpu.grid(trip), &trip.kernel, &words) }
    }

    fn finish(&mut self, trip: &Trip, sums: Buffer) -> Result<(), Error> {
        let totals = self.gpu.totals(sums, trip.numbers.len())?;
        for ((&number, term), total) in trip.numbers.iter().zip(&trip.kernel.terms).zip(totals) {
            self.results[number] += term.coefficient * total;
        }
        Ok(())
    }
}

struct Acting<'a> {
    gpu: &'a Gpu<'a>,
    image: &'a mut Buffer,
}

impl Visitor for Acting<'_> {
    type Work = ();

    fn prepare(&self, _: &Trip) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn visit(&self, queue: &Queue, trip: &Trip, (): &(), stop: Stop) -> Result<(), Error> {
        let words = [self.gpu.address(self.image, stop.index), stop.partners, stop.index];
        // SAFETY: the caller's promise is passed on. The image is laid out like the state, and the queues take turns.
        unsafe { queue.launch(&self.gpu.card.act, self.gpu.grid(trip), &trip.kernel, &words) }
    }
}

impl Gpu<'_> {
    pub(super) fn sum_terms(&self, state: &Buffer, layout: &Layout, terms: &[Term]) -> Result<Vec<f64>, Error> {
        let mut expecting = Expecting { gpu: self, state, results: vec![0.0; terms.len()] };
        self.traverse(state, layout, terms, &vec![1.0; terms.len()], &mut expecting)?;
        Ok(expecting.results)
    }

    pub(super) fn add_terms(
        &self,
        state: &Buffer,
        layout: &Layout,
        terms: &[Term],
        coefficients: &[f64],
        image: &mut Buffer,
    ) -> Result<(), Error> {
        self.traverse(state, layout, terms, coefficients, &mut Acting { gpu: self, image })
    }

    fn grid(&self, trip: &Trip) -> Grid {
        let blocks = self.card.resident_blocks.min(1 << trip.kernel.outer.count_ones());
        Grid { blocks, threads: PLAIN_THREADS, shared_bytes: self.bytes(1 << PLAIN_DIGITS) }
    }

    fn traverse(
        &self,
        state: &Buffer,
        layout: &Layout,
        terms: &[Term],
        coefficients: &[f64],
        visitor: &mut impl Visitor,
    ) -> Result<(), Error> {
        let (near, far) = self.env.groups(layout, terms);
        for trip in self.trips(&near, layout.stored & self.near(), self.near(), coefficients) {
            let work = visitor.prepare(&trip)?;
            for index in self.slabs(layout.stored) {
                // SAFETY: the trip is for the stored positions of a slab, and the state is only read.
                unsafe {
                    visitor.visit(&self.queue, &trip, &work, Stop { index, partners: self.address(state, index) })
                }?;
            }
            visitor.finish(&trip, work)?;
        }
        for (groups, trade) in self.env.trades(layout.stored, &far) {
            let trips = self
                .trips(groups, trade.inside, trade.inside, coefficients)
                .map(|trip| Ok((visitor.prepare(&trip)?, trip)));
            let trips = trips.collect::<Result<Vec<_>, Error>>()?;
            let mut courier = Courier::new(self, trade.inside)?;
            courier.trade(state, &trade, |queue, index, partners| {
                // SAFETY: the trips are for a chunk, whose partner is packed, and the state is only read.
                trips
                    .iter()
                    .try_for_each(|(work, trip)| unsafe { visitor.visit(queue, trip, work, Stop { index, partners }) })
            })?;
            courier.confirm()?;
            drop(courier);
            trips.into_iter().try_for_each(|(work, trip)| visitor.finish(&trip, work))?;
        }
        Ok(())
    }

    /// Divides the terms among trips over the positions `varying`. Their flips outside those are ignored. The
    /// partners' memory has only the positions `packed`.
    fn trips(&self, groups: &[Group], varying: u64, packed: u64, coefficients: &[f64]) -> impl Iterator<Item = Trip> {
        let mut left: Vec<_> = groups.iter().flat_map(|group| &group.terms).copied().collect();
        std::iter::from_fn(move || {
            let mut basis = Basis(ones(lowest(varying, self.env.geometry.run_bits)).map(bit).collect());
            let taken: Vec<_> = left
                .extract_if(left.len().saturating_sub(TRIP_WINDOW).., |(term, _)| {
                    basis.admit(term.x & varying, PLAIN_DIGITS)
                })
                .take(MAX_TERMS)
                .collect();
            ones(varying).for_each(|position| _ = basis.admit(bit(position), PLAIN_DIGITS));
            let outer = varying & !mask_of(basis.0.iter().map(|member| member.ilog2()));
            let packed_basis: Vec<_> = basis.0.iter().map(|&member| extract(member, packed)).collect();
            let mut kernel = abi::Trip {
                spread: Spread::plain(&basis.0),
                partner_spread: Spread::plain(&packed_basis),
                outer,
                partner_outer: extract(outer, packed),
                term_count: taken.len() as u64,
                ..Zeroable::zeroed()
            };
            for (slot, &(term, number)) in kernel.terms.iter_mut().zip(&taken) {
                let signs = basis.parities(term.z) as u32;
                *slot = abi::Term {
                    signs: term.z,
                    thread_signs: signs & low(PLAIN_THREAD_BITS as u32) as u32,
                    register_signs: signs >> PLAIN_THREAD_BITS,
                    partner: self.bytes(basis.reduce(term.x & varying).1 as u64) as u32,
                    imaginary: term.is_imaginary().into(),
                    coefficient: if term.is_negated() { -coefficients[number] } else { coefficients[number] },
                };
            }
            (!taken.is_empty()).then(|| Trip { kernel, numbers: taken.iter().map(|taken| taken.1).collect() })
        })
    }
}
