//! Runs passes, alone or beside the exchange before them.

use std::sync::atomic::Ordering;

use super::view::View;
use super::{Crew, Machine, State, THREADED_BITS, Team};
use crate::Error;
use crate::bits::{Condition, low, lowest, subsets};
use crate::kernels::{Kernels, Program, Tile};
use crate::plan::{Exchange, Pass};

/// An exchange and the pass after it are cut into at most 2^this slices, of which all but one overlap.
const SLICE_BITS: u32 = 3;
/// A slice keeps at least 2^this tiles.
const SLICE_TILE_BITS: u32 = 2;

struct Sweeping<'a> {
    kernels: &'a Kernels,
    crew: &'a Crew,
    pass: &'a Pass,
    program: Program,
}

impl Sweeping<'_> {
    /// Updates the group's tiles that meet `slice`, and returns how many there are. All its ranks must call this
    /// together, when [`View::claims`] is `first`.
    fn run(&self, view: &View, slice: Condition, first: u64) -> u64 {
        let tiles = view.indices(self.pass.outer() & !slice.mask);
        // Threads and ranks alike take the next tile when they are free, so a slow core holds up nobody.
        let claim = || {
            let unclaimed = |claims: u64| (claims < first + tiles.count()).then_some(claims + 1);
            view.claims.fetch_update(Ordering::Relaxed, Ordering::Relaxed, unclaimed).ok().map(|claims| claims - first)
        };
        let index = |number| tiles.get(number) | slice.value;
        let worthwhile = tiles.count() > 1 && (self.pass.stored | self.pass.tile).count_ones() >= THREADED_BITS;
        self.crew.run(worthwhile, |hand| {
            // Claiming ahead lets a tile be prefetched, but near the end it would leave others idle.
            let ahead = tiles.count().saturating_sub((view.members() * hand.count) as u64);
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
                unsafe { self.kernels.update(tile, hand.scratch, &mut []) };
                current = next.or_else(claim);
            }
        });
        tiles.count()
    }
}

impl Machine<'_> {
    fn sweeping<'a>(&'a self, pass: &'a Pass) -> Sweeping<'a> {
        Sweeping {
            kernels: &self.kernels,
            crew: self.crew,
            pass,
            program: Program::new(pass, &self.kernels, self.block_bits()),
        }
    }

    pub(super) fn pass(&self, state: &mut State, pass: &Pass) -> Result<(), Error> {
        let (sweeping, first) = (self.sweeping(pass), state.claimed);
        state.claimed +=
            self.visit(&mut state.memory, first, |view| sweeping.run(view, Condition::default(), first))?;
        Ok(())
    }

    /// The positions that neither stage moves anything across, by which both can be cut into slices.
    pub(super) fn slicing(&self, exchange: &Exchange, pass: &Pass) -> u64 {
        let idle = pass.outer() & exchange.stored & !exchange.moved() & low(self.block_bits());
        idle & !lowest(idle, idle.count_ones().saturating_sub(SLICE_BITS).max(SLICE_TILE_BITS))
    }

    /// Computes on each slice while the next is in flight.
    pub(super) fn exchange_beside_pass(
        &self,
        team: Team,
        state: &mut State,
        exchange: &Exchange,
        pass: &Pass,
    ) -> Result<(), Error> {
        let (sweeping, mask, claimed) = (self.sweeping(pass), self.slicing(exchange, pass), &mut state.claimed);
        self.visit(&mut state.memory, 0, |view| {
            let mut arrived = None;
            for slice in subsets(mask).map(|value| Some(Condition { mask, value })).chain([None]) {
                let (sweeping, first) = (&sweeping, *claimed);
                let swept = std::thread::scope(|scope| {
                    let computing = arrived.map(|slice| scope.spawn(move || sweeping.run(view, slice, first)));
                    slice.map_or(Ok(()), |slice| self.swap(team, view, exchange, slice))?;
                    Ok::<_, Error>(
                        computing
                            .map_or(0, |thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
                    )
                })?;
                // A tile spans the blocks of several ranks, so all of them must have received the slice.
                team.comm.barrier()?;
                (arrived, *claimed) = (slice, first + swept);
            }
            Ok(())
        })?
    }
}
