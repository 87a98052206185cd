//! Divides the tiles of a pass among a group's threads: forwards, alone or beside an exchange, and backwards.

use std::sync::atomic::Ordering;

use super::kernels::{Kernels, Program, TileJob};
use super::view::View;
use super::{Cpu, THREADED_BITS, ThreadPool};
use crate::Error;
use crate::bits::{Condition, subsets};
use crate::plan::{Exchange, Pass};

/// A pass with all that it takes to run it. Unlike the engine, this can be lent to another thread.
pub(super) struct CompiledPass<'a> {
    kernels: &'a Kernels,
    thread_pool: &'a ThreadPool,
    pass: &'a Pass,
    program: Program,
}

impl CompiledPass<'_> {
    /// Runs on the group's tiles that meet `slice`, and returns how many there are. All its ranks must call this
    /// together, when [`View::tile_counter`] is `first`.
    pub fn run(&self, view: &View, slice: Condition, first: u64) -> u64 {
        let Self { kernels, thread_pool, pass, program } = self;
        let (count, nth) = view.region.indices(pass.outer() & !slice.mask);
        // Threads and ranks alike claim the next tile when they are free, so a slow core holds up nobody.
        let claim = || {
            let advance = |counter: u64| (counter < first + count).then_some(counter + 1);
            view.tile_counter.try_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok().map(|old| old - first)
        };
        let index = |number| nth(number) | slice.value;
        thread_pool.run(count > 1 && pass.qubits() >= THREADED_BITS, |worker| {
            // Claiming ahead lets a tile be prefetched, but for the last tiles it would leave other threads idle.
            let ahead = count.saturating_sub((view.region.members * worker.count) as u64);
            let mut current = claim();
            while let Some(number) = current {
                let next = (number + 1 < ahead).then(claim).flatten();
                let tile = TileJob { program, states: &[&view.blocks], index: index(number), next: next.map(index) };
                // SAFETY: the program is for these kernels, tiles are disjoint, and each is claimed once.
                unsafe { kernels.run_tile(tile, worker.scratch, &mut []) };
                current = next.or_else(claim);
            }
        });
        count
    }

    /// Runs backwards on a state and its adjoint state. Each thread has a fixed share of the tiles, since it sums.
    pub fn run_adjoint(&self, view: &View, adjoint: &View, gradient: &mut [f64]) {
        let Self { kernels, thread_pool, pass, program } = self;
        let (count, nth) = view.region.indices(pass.outer());
        let parts = thread_pool.run(count > 1 && pass.qubits() + 2 >= THREADED_BITS, |worker| {
            let (mut sums, share) = (program.probe_sums(), view.share(count, &worker));
            for number in share.clone() {
                let next = (number + 1 < share.end).then(|| nth(number + 1));
                let tile = TileJob { program, states: &[&view.blocks, &adjoint.blocks], index: nth(number), next };
                // SAFETY: the program is for these kernels and made these sums, and the shares are disjoint.
                unsafe { kernels.run_tile(tile, worker.scratch, &mut sums) };
            }
            sums
        });
        parts.iter().for_each(|sums| program.add_derivatives(sums, gradient));
    }
}

impl Cpu<'_> {
    pub(super) fn compile<'a>(&'a self, pass: &'a Pass) -> CompiledPass<'a> {
        let program = Program::new(pass, &self.kernels, self.env.block_bits());
        CompiledPass { kernels: &self.kernels, thread_pool: self.thread_pool, pass, program }
    }

    /// Exchanges each slice, one for each value of the positions `mask`, while other threads run `pass` on the slice
    /// before. `first` and the result are as in [`CompiledPass::run`].
    pub(super) fn exchange_beside(
        &self,
        view: &View,
        exchange: &Exchange,
        pass: &CompiledPass,
        mask: u64,
        first: u64,
    ) -> Result<u64, Error> {
        let (mut arrived, mut counter) = (None, first);
        for slice in subsets(mask).map(|value| Some(Condition { mask, value })).chain([None]) {
            counter += std::thread::scope(|scope| {
                let computing = arrived.map(|slice| scope.spawn(move || pass.run(view, slice, counter)));
                slice.map_or(Ok(()), |slice| self.exchange_slice(view, exchange, slice))?;
                let tiles = computing.map_or(Ok(0), |thread| thread.join());
                Ok::<_, Error>(tiles.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })?;
            // A tile spans the blocks of several ranks, so all of them must have received the slice.
            self.env.team.map_or(Ok(()), |team| team.comm.barrier())?;
            arrived = slice;
        }
        Ok(counter - first)
    }
}
