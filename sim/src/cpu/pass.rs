//! Runs passes: forwards, alone or beside the exchange before them, and backwards.

use std::sync::atomic::Ordering;

use super::kernels::{Kernels, Program, Tile};
use super::view::View;
use super::{Cpu, Memory, THREADED_BITS, ThreadPool};
use crate::Error;
use crate::bits::{Condition, subsets};
use crate::plan::{Exchange, Pass};

pub(super) struct Sweeping<'a> {
    kernels: &'a Kernels,
    thread_pool: &'a ThreadPool,
    pass: &'a Pass,
    program: Program,
}

impl Sweeping<'_> {
    /// Updates the group's tiles that meet `slice`, and returns how many there are. All its ranks must call this
    /// together, when [`View::claims`] is `first`.
    pub fn run(&self, view: &View, slice: Condition, first: u64) -> u64 {
        let tiles = view.indices(self.pass.outer() & !slice.mask);
        // Threads and ranks alike take the next tile when they are free, so a slow core holds up nobody.
        let claim = || {
            let unclaimed = |claims: u64| (claims < first + tiles.count()).then_some(claims + 1);
            view.claims.try_update(Ordering::Relaxed, Ordering::Relaxed, unclaimed).ok().map(|claims| claims - first)
        };
        let index = |number| tiles.get(number) | slice.value;
        let worthwhile = tiles.count() > 1 && (self.pass.stored | self.pass.tile).count_ones() >= THREADED_BITS;
        self.thread_pool.run(worthwhile, |worker| {
            // Claiming ahead lets a tile be prefetched, but near the end it would leave others idle.
            let ahead = tiles.count().saturating_sub((view.members() * worker.count) as u64);
            let mut current = claim();
            while let Some(number) = current {
                let next = (number + 1 < ahead).then(claim).flatten();
                let tile = Tile {
                    program: &self.program,
                    states: &[&view.blocks],
                    index: index(number),
                    next: next.map(index),
                };
                // SAFETY: the program is for these kernels, tiles are disjoint, and each is claimed once.
                unsafe { self.kernels.update(tile, worker.scratch, &mut []) };
                current = next.or_else(claim);
            }
        });
        tiles.count()
    }

    /// Takes the group's tiles of a state and of its image back together.
    pub fn undo(&self, view: &View, image: &View, gradient: &mut [f64]) {
        let Self { kernels, thread_pool, pass, program } = self;
        let tiles = view.indices(pass.outer());
        let parts = thread_pool.run(
            tiles.count() > 1 && (pass.stored | pass.tile).count_ones() + 2 >= THREADED_BITS,
            |worker| {
                let (mut sums, share) = (program.probe_sums(), view.share(tiles.count(), &worker));
                for number in share.clone() {
                    let next = (number + 1 < share.end).then(|| tiles.get(number + 1));
                    let tile = Tile { program, states: &[&view.blocks, &image.blocks], index: tiles.get(number), next };
                    // SAFETY: the program is for these kernels and made these sums, and the shares are disjoint.
                    unsafe { kernels.update(tile, worker.scratch, &mut sums) };
                }
                sums
            },
        );
        parts.iter().for_each(|sums| program.add_derivatives(sums, gradient));
    }
}

impl Cpu<'_> {
    pub(super) fn sweeping<'a>(&'a self, pass: &'a Pass) -> Sweeping<'a> {
        let program = Program::new(pass, &self.kernels, self.env.block_bits());
        Sweeping { kernels: &self.kernels, thread_pool: self.thread_pool, pass, program }
    }

    /// A visit whose `work` is given [`View::claims`] as it stands, and returns how many tiles the group claimed.
    pub(super) fn claim(
        &self,
        memory: &mut Memory,
        work: impl FnOnce(&View, u64) -> Result<u64, Error>,
    ) -> Result<(), Error> {
        let first = if let Memory::Partitioned(_, claimed) = memory { *claimed } else { 0 };
        let count = self.visit(memory, |view| work(view, first))??;
        if let Memory::Partitioned(_, claimed) = memory {
            *claimed += count;
        }
        Ok(())
    }

    /// Exchanges each slice while a second thread leads the sweeping of the one before. Returns the number of tiles.
    pub(super) fn swap_beside(
        &self,
        view: &View,
        exchange: &Exchange,
        sweeping: &Sweeping,
        mask: u64,
        first: u64,
    ) -> Result<u64, Error> {
        let (mut arrived, mut swept) = (None, 0);
        for slice in subsets(mask).map(|value| Some(Condition { mask, value })).chain([None]) {
            let claimed = first + swept;
            swept += std::thread::scope(|scope| {
                let computing = arrived.map(|slice| scope.spawn(move || sweeping.run(view, slice, claimed)));
                slice.map_or(Ok(()), |slice| self.swap(view, exchange, slice))?;
                Ok::<_, Error>(
                    computing
                        .map_or(0, |thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
                )
            })?;
            // A tile spans the blocks of several ranks, so all of them must have received the slice.
            self.env.team.map_or(Ok(()), |team| team.comm.barrier())?;
            arrived = slice;
        }
        Ok(swept)
    }
}
