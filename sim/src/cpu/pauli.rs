//! Runs a [`Traversal`] of Pauli strings, a stretch of contiguous amplitudes at a time.

use num_complex::Complex64;

use super::kernels::{Blocks, Kernels, Operands, ProductLoop};
use super::view::View;
use super::{Cpu, THREADED_BITS};
use crate::Error;
use crate::bits::{bit, extract, low, subset_sums, subsets};
use crate::precision::Line;
use crate::state::{Member, TermGroup, Traversal};

/// One thread's work on one group. It has an *entry* for each lane of each bin: a sum, or with a product, a factor.
struct GroupLoop<'a> {
    kernels: &'a Kernels,
    group: &'a TermGroup,
    /// A flipped position, if any, that is visited only where it is 0: an index and its partner add the same to a sum.
    halved: u64,
    products: ProductLoop,
    /// The state that the terms' products are added to, unless they are summed.
    product: Option<&'a Blocks>,
    sums: Vec<f64>,
    factors: Vec<Line>,
}

impl<'a> GroupLoop<'a> {
    fn new(
        kernels: &'a Kernels,
        group: &'a TermGroup,
        stretch: u64,
        may_halve: bool,
        product: Option<&'a Blocks>,
    ) -> Self {
        let (lanes, entries) = (low(kernels.lane_bits), 1 << (group.parities.0.len() + kernels.lane_bits as usize));
        let halved = (group.x & !lanes).checked_ilog2().filter(|_| may_halve).map_or(0, bit);
        let bin = |position| group.parities.parities(position);
        let products = ProductLoop::new(kernels, stretch & !lanes & !halved, bin, group.x & stretch, group.imaginary);
        let mut work = Self { kernels, group, halved, products, product, sums: Vec::new(), factors: Vec::new() };
        if product.is_some() {
            let unit = if group.imaginary { Complex64::I } else { Complex64::ONE };
            let mut factors = vec![Complex64::ZERO; entries];
            for member in &group.members {
                factors
                    .iter_mut()
                    .zip(work.signs(member))
                    .for_each(|(sum, sign)| *sum += unit * (member.factor * sign));
            }
            kernels.precision.append(&factors, kernels.lane_bits, &mut work.factors);
        } else {
            work.sums = vec![0.0; entries];
        }
        work
    }

    /// The sign of `member` at each entry.
    fn signs(&self, member: &Member) -> impl Iterator<Item = f64> {
        let (lanes, lane_bits) = (low(self.kernels.lane_bits), self.kernels.lane_bits);
        let odd = self.group.parities.reduce(member.z & !lanes).1 << lane_bits | (member.z & lanes) as usize;
        let entries = 0..1_usize << (self.group.parities.0.len() + lane_bits as usize);
        entries.map(move |entry| 1.0 - 2.0 * f64::from((entry & odd).count_ones() % 2))
    }

    /// # Safety
    /// The stretch at `index` must be stored in `state`, and `partners` must be the whole stretch with its partners.
    /// Nothing may write either meanwhile, nor use the product's stretch at `index`.
    unsafe fn visit(&mut self, state: &Blocks, index: u64, partners: *const u8) {
        let from = Operands { amplitudes: state.address(index), partners, bin: self.group.parities.parities(index) };
        // SAFETY: the caller's promise is passed on. The product is laid out like the state, and all bins have entries.
        unsafe {
            match self.product {
                Some(product) => self.kernels.add_products(&self.products, from, &self.factors, product.address(index)),
                None => self.kernels.sum_products(&self.products, from, &mut self.sums),
            }
        }
    }

    /// Each member's sum over what was visited, which is 0 with a product.
    fn member_sums(&self) -> impl Iterator<Item = f64> {
        let times = if self.halved == 0 { 1.0 } else { 2.0 };
        let sum = |member| self.sums.iter().zip(self.signs(member)).map(|(sum, sign)| sum * sign).sum::<f64>();
        self.group.members.iter().map(move |member| times * sum(member))
    }
}

impl Cpu<'_> {
    /// See [`Engine::traverse`](crate::state::Engine::traverse).
    pub(super) fn run_traversal(
        &self,
        view: &View,
        traversal: &Traversal,
        product: Option<&Blocks>,
    ) -> Result<Vec<f64>, Error> {
        let (kernels, &Traversal { varying, stretch, .. }) = (&self.kernels, traversal);
        let loops = |stretch, may_halve| -> Vec<_> {
            traversal.groups().map(|group| GroupLoop::new(kernels, group, stretch, may_halve, product)).collect()
        };
        let sums = |loops: Vec<GroupLoop>| loops.iter().flat_map(GroupLoop::member_sums).collect::<Vec<_>>();

        if let Some(schedule) = &traversal.exchange {
            // The partner arrives packed, but the chunk itself has gaps at positions that are not stored.
            let stretch = low(varying.trailing_ones());
            let mut loops = loops(stretch, false);
            self.run_schedule(view, schedule, |first, partner| {
                for index in subsets(varying & !stretch).map(|part| first | part) {
                    for work in &mut loops {
                        let partners = &partner[self.lines(extract((index ^ work.group.x) & !stretch, varying))..];
                        // SAFETY: both are whole stretches of this rank's, and nobody writes the state in a traversal.
                        unsafe { work.visit(&view.blocks, index, partners.as_ptr().cast()) };
                    }
                }
            })?;
            return Ok(sums(loops));
        }

        // A job is a stretch with all its XORs by the scan's flips. It contains its own partners, and stays in cache.
        let flips = &traversal.scans[0].flips;
        let (jobs, nth) = view.region.indices(varying & !stretch & !flips.pivots());
        let in_job = subset_sums(0, flips.0.iter().copied(), |sum, flip| sum ^ flip);
        let is_large = (traversal.groups().count() as u64) << varying.count_ones() >> THREADED_BITS != 0;
        let parts = self.thread_pool.run(jobs > 1 && is_large, |worker| {
            let mut loops = loops(stretch, product.is_none());
            for first in view.share(jobs, &worker).map(&nth) {
                for work in &mut loops {
                    let (halved, flip) = (work.halved, work.group.x & !stretch);
                    for index in in_job.iter().map(|other| first ^ other).filter(|index| index & halved == 0) {
                        // SAFETY: both stretches are in this thread's job, and nobody writes the state in a traversal.
                        unsafe { work.visit(&view.blocks, index, view.blocks.address(index ^ flip)) };
                    }
                }
            }
            sums(loops)
        });
        Ok((0..parts[0].len()).map(|member| parts.iter().map(|part| part[member]).sum()).collect())
    }
}
