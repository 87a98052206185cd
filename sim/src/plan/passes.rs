//! Divides operations into passes and exchanges, greedily: it picks the tile in which the most can run, plans that pass
//! and repeats. When nothing can run on the local slots, it plans an exchange.
//!
//! Every tile includes the lowest positions, those of a run. So as a pass writes its tiles back, it reorders them to
//! put slots of the next tile there.

use super::geometry::Geometry;
use super::growth::joining_order;
use super::layout::Layout;
use super::placement::{Level, Skipped, cones, least_needed_set, runnable_weight, slots_needed};
use super::schedule::{Schedule, ScheduledSweep, Shape};
use super::stage::{Pass, Stage};
use super::sweeps::SweepPlanner;
use crate::bits::{bit, low, lowest, ones};

/// Decisions look this many operations ahead, which keeps planning linear in the length of the circuit.
const LOOKAHEAD: usize = 4096;
/// A state of up to 2^this vectors gets a quick plan, since a *thorough* one would take longer than it saves.
const TRIVIAL_VECTOR_BITS: u32 = 6;

/// The schedule that applies `ops` to a state in `layout`.
pub(super) fn schedule(ops: &[Shape], mut layout: Layout, geometry: &Geometry) -> Schedule {
    let thorough = layout.width > geometry.lane_bits + TRIVIAL_VECTOR_BITS;
    layout.place(&joining_order(ops, layout.placed, thorough));
    let queue = ops.iter().rev().copied().collect();
    let mut planner = PassPlanner { queue, layout, geometry, thorough, open: None, stages: Vec::new() };
    while !planner.queue.is_empty() {
        planner.step();
    }
    planner.close_pass(0, &[]);
    Schedule { stages: planner.stages, layout: planner.layout }
}

struct PassPlanner<'a> {
    /// The operations still to plan, the next one last.
    queue: Vec<Shape>,
    layout: Layout,
    geometry: &'a Geometry,
    thorough: bool,
    /// The latest pass. How it writes its tiles back depends on the pass after it.
    open: Option<Pass<ScheduledSweep>>,
    stages: Vec<Stage<ScheduledSweep>>,
}

impl PassPlanner<'_> {
    /// The next operations, in order.
    fn ahead(&self) -> impl Iterator<Item = &Shape> + Clone {
        self.queue.iter().rev().take(LOOKAHEAD)
    }

    fn local_positions(&self) -> u64 {
        low(self.layout.width - self.geometry.global_bits)
    }

    /// Plans the next pass or exchange.
    fn step(&mut self) {
        let Geometry { run_bits, tile_bits, .. } = *self.geometry;
        let local = self.layout.slots(self.local_positions());
        let mixed = self.ahead().fold(0, |slots, op| slots | op.mixes);
        let stored = self.layout.slots(self.layout.stored);
        // The slots that will be in the runs come from the open pass, if there is one.
        let resident = self.layout.slots(self.open.as_ref().map_or(self.geometry.run(), |pass| pass.tile));
        let level = Level { size: tile_bits, fixed: 0, resident, arrivals: tile_bits - run_bits };
        let mut tile_slots = if (mixed | stored) & !local == 0 && level.holds(mixed | stored) {
            mixed
        } else {
            self.choose_tile(&level, local & stored, local)
        };
        if tile_slots == 0 && mixed != 0 {
            return self.exchange();
        }
        // Pad the tile: first with enough resident slots to form a run, then with those that lengthen its copies.
        let lanes = self.layout.slots(self.geometry.lanes());
        for spare in [lanes, resident] {
            tile_slots |= lowest(spare & !tile_slots, run_bits.saturating_sub((tile_slots & resident).count_ones()));
        }
        let least = self.geometry.min_width();
        for (spare, size) in [(lanes, tile_bits), (resident, tile_bits), (stored & local, tile_bits), (local, least)] {
            let positions = self.layout.positions(spare & !tile_slots);
            tile_slots |= self.layout.slots(lowest(positions, size.saturating_sub(tile_slots.count_ones())));
        }
        let ops = self.take(tile_slots);
        self.close_pass(tile_slots, &ops);
        self.open_pass(tile_slots, ops);
    }

    /// The slots for the next tile, starting from the `allowed` ones that are stored. Further qubits join one by one,
    /// for as long as all that can then run fits the tile.
    fn choose_tile(&self, level: &Level, mut allowed: u64, local: u64) -> u64 {
        let cones = cones(self.ahead(), level.size, |op| op.mixes);
        let mut joining = ones(self.layout.positions(slots_needed(&cones, local) & !allowed));
        let mut tile_before_join = 0;
        loop {
            let everything = slots_needed(&cones, allowed);
            if !level.holds(everything) {
                let tile_after_join = level.choose(&cones, allowed);
                // The last qubit to join doubles the state, so it must at least double the work that the pass does.
                let is_worth_it =
                    runnable_weight(&cones, tile_after_join) >= 2 * runnable_weight(&cones, tile_before_join);
                return if is_worth_it { tile_after_join } else { tile_before_join };
            }
            tile_before_join = everything;
            let Some(position) = joining.next() else { return tile_before_join };
            allowed |= bit(self.layout.slot(position));
        }
    }

    /// Removes from the queue, in order, what can run in a tile of these slots.
    fn take(&mut self, tile_slots: u64) -> Vec<Shape> {
        let mut skipped = Skipped::default();
        let ahead = self.queue.split_off(self.queue.len().saturating_sub(LOOKAHEAD));
        let (taken, passed): (Vec<_>, Vec<_>) =
            ahead.into_iter().rev().partition(|op| skipped.admits(op, op.mixes & !tile_slots == 0));
        self.queue.extend(passed.into_iter().rev());
        taken
    }

    /// Opens a pass that runs `ops`. Phases that need not be applied yet go back to the queue, to share a later table.
    fn open_pass(&mut self, tile_slots: u64, ops: Vec<Shape>) {
        let (tile, stored) = (self.layout.positions(tile_slots), self.layout.stored);
        let mut sweeper = SweepPlanner::new(&mut self.layout, self.geometry, tile, self.thorough);
        let mut phases = sweeper.run(ops, self.queue.is_empty());
        if phases.len() > LOOKAHEAD / 4 {
            phases = sweeper.run(phases, true);
        }
        self.queue.extend(phases.into_iter().rev());
        let sweeps = sweeper.finish();
        self.layout.stored |= tile;
        self.open = Some(Pass { tile, stored, sweeps, destinations: ones(tile).collect(), backward: false });
    }

    /// Ends the open pass so that the runs hold only slots of `next`, the tile in which `ops` will run.
    fn close_pass(&mut self, next: u64, ops: &[Shape]) {
        let Some(mut pass) = self.open.take() else { return };
        if next != 0 {
            let lanes = self.layout.slots(self.geometry.lanes());
            let shared = self.layout.slots(pass.tile) & next;
            if lanes & !next != 0 {
                let cones = cones(ops.iter(), 64, Shape::above_lanes);
                let for_lanes = least_needed_set(&cones, shared, self.geometry.lane_bits, !lanes);
                let mut sweeper = SweepPlanner::new(&mut self.layout, self.geometry, pass.tile, self.thorough);
                sweeper.move_into_lanes(for_lanes);
                pass.sweeps.extend(sweeper.finish());
            }
            // The slots that both tiles share go to the lowest positions, so that the next pass reads long stretches.
            let before = self.layout.clone();
            let bottom = lowest(pass.tile, shared.count_ones());
            let held = self.layout.positions(shared);
            for (from, to) in ones(held & !bottom).zip(ones(bottom & !held)) {
                self.layout.swap_slots(from, to);
            }
            pass.destinations = ones(pass.tile).map(|position| self.layout.position(before.slot(position))).collect();
        }
        self.stages.push(Stage::Pass(pass));
    }

    /// Makes local the global slots that let the most run, in place of those that are needed least.
    fn exchange(&mut self) {
        self.close_pass(0, &[]);
        let local_positions = self.local_positions();
        let (size, resident) = (local_positions.count_ones(), self.layout.slots(local_positions));
        let fixed = self.layout.slots(self.geometry.run());
        let now = cones(self.ahead(), size, |op| op.mixes);
        let chosen = Level { size, fixed, resident, arrivals: size }.choose(&now, !0);
        let arriving = chosen & !resident;
        let later = cones(self.ahead(), 64, |op| op.mixes & !chosen);
        let leaving = least_needed_set(&later, resident & !(chosen | fixed), arriving.count_ones(), 0);
        let pairs = ones(self.layout.positions(leaving)).zip(ones(self.layout.positions(arriving))).collect();
        self.stages.push(Stage::Exchange(self.layout.exchange(pairs)));
    }
}
