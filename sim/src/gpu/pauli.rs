//! Runs a [`Traversal`] of Pauli strings, with one launch for each scan and each slab or chunk.

use bytemuck::Zeroable;

use super::Gpu;
use super::abi::{self, BLOCK_DIGITS, BLOCK_THREAD_BITS, BLOCK_THREADS, TileMasks};
use super::exchange::Exchanger;
use super::queue::{Buffer, Grid, Queue};
use crate::Error;
use crate::bits::{Basis, bit, extract, low, ones};
use crate::state::{Scan, Traversal};

impl Gpu<'_> {
    /// See [`Engine::traverse`](crate::state::Engine::traverse).
    pub(super) fn run_traversal(
        &self,
        state: &Buffer,
        traversal: &Traversal,
        product: Option<&Buffer>,
    ) -> Result<Vec<f64>, Error> {
        let prepare = |scan: &Scan| {
            let sums = product.is_none().then(|| self.warp_sums(BLOCK_THREADS, scan.groups.len()));
            Ok((self.describe(traversal, scan), sums.transpose()?))
        };
        let scans = traversal.scans.iter().map(prepare).collect::<Result<Vec<_>, Error>>()?;
        let launch = |queue: &Queue, index: u64, partners: u64| {
            scans.iter().try_for_each(|(scan, sums)| {
                let blocks = self.card.resident_blocks.min(1 << scan.outer.count_ones());
                let grid = Grid { blocks, threads: BLOCK_THREADS, shared_bytes: self.bytes(1 << BLOCK_DIGITS) };
                let own = self.address(product.unwrap_or(state), index);
                // SAFETY: the scan's positions are within the slab or chunk at `index` and its partners, and the state
                // is only read. Each warp has a row of sums, the product is laid out like the state, and the queues
                // never run at the same time.
                unsafe {
                    match sums {
                        Some(sums) => {
                            queue.launch(&self.card.sum_terms, grid, scan, &[own, partners, sums.address, index])
                        }
                        None => queue.launch(&self.card.apply_terms, grid, scan, &[own, partners, index]),
                    }
                }
            })
        };
        if let Some(schedule) = &traversal.exchange {
            let mut exchanger = Exchanger::new(self, schedule.inside)?;
            exchanger.run_schedule(state, schedule, launch)?;
            exchanger.wait()?;
        } else {
            let mut slabs = self.region.slabs(traversal.varying);
            slabs.try_for_each(|slab| launch(&self.queue, slab, self.address(state, slab)))?;
        }
        let totals = scans.into_iter().filter_map(|(scan, sums)| Some(self.totals(sums?, scan.term_count as usize)));
        Ok(totals.collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// The kernels' form of `scan`. Its tiles are spanned by a stretch, the scan's flips and the lowest other
    /// positions.
    fn describe(&self, traversal: &Traversal, scan: &Scan) -> abi::Scan {
        let varying = traversal.varying & self.region.local();
        let mut tile = Basis(ones(traversal.stretch).map(bit).chain(scan.flips.0.iter().copied()).collect());
        ones(varying).for_each(|position| _ = tile.admit(bit(position), BLOCK_DIGITS));
        let outer = varying & !tile.pivots();
        // Partners that came in a message are packed.
        let in_partners = |mask| if traversal.exchange.is_some() { extract(mask, varying) } else { mask };
        let mut described = abi::Scan {
            masks: TileMasks::of_block(&tile.0),
            partner_masks: TileMasks::of_block(&tile.0.iter().copied().map(in_partners).collect::<Vec<_>>()),
            outer,
            partner_outer: in_partners(outer),
            term_count: scan.groups.len() as u64,
            terms: Zeroable::zeroed(),
        };
        for (term, group) in described.terms.iter_mut().zip(&scan.groups) {
            let [member] = &group.members[..] else { unreachable!("on a GPU each term is a group of its own") };
            let signs = tile.parities(member.z) as u32;
            *term = abi::Term {
                signs: member.z,
                thread_signs: signs & low(BLOCK_THREAD_BITS as u32) as u32,
                register_signs: signs >> BLOCK_THREAD_BITS,
                partner: self.bytes(tile.reduce(group.x & varying).1 as u64) as u32,
                imaginary: group.imaginary.into(),
                coefficient: member.factor,
            };
        }
        described
    }
}
