//! Divides operations into passes and exchanges.

use super::growth::joining_order;
use super::placement::{Blocked, Level, cones, dispensable, gain, wanted};
use super::schedule::{Draft, Node};
use super::sweeps::Sweeper;
use super::{Exchange, Geometry, Layout, Pass, Stage};
use crate::bits::{bit, low, lowest, ones};

/// Decisions look this many operations ahead, which keeps planning linear in the length of the circuit.
const LOOKAHEAD: usize = 4096;
/// States of up to this many vectors take less time to update than to plan carefully for.
const TRIVIAL_VECTOR_BITS: u32 = 6;

/// The stages that apply `ops` to a state in `layout`, which becomes the layout after them.
pub(super) fn schedule(ops: &[Node], layout: &mut Layout, geometry: &Geometry) -> Vec<Stage<Draft>> {
    let careful = layout.width > geometry.lane_bits + TRIVIAL_VECTOR_BITS;
    layout.place(&joining_order(ops, layout.used, careful));
    let queue = ops.iter().rev().copied().collect();
    let mut divider = Divider { queue, layout, geometry, careful, open: None, stages: Vec::new() };
    while !divider.queue.is_empty() {
        divider.step();
    }
    divider.close(0, &[]);
    divider.stages
}

struct Divider<'a> {
    /// The operations still to plan, the next one last.
    queue: Vec<Node>,
    layout: &'a mut Layout,
    geometry: &'a Geometry,
    careful: bool,
    /// The latest pass. How it writes its tiles back depends on the pass after it.
    open: Option<Pass<Draft>>,
    stages: Vec<Stage<Draft>>,
}

impl Divider<'_> {
    fn ahead(&self) -> impl Iterator<Item = &Node> + Clone {
        self.queue.iter().rev().take(LOOKAHEAD)
    }

    fn local_positions(&self) -> u64 {
        low(self.layout.width - self.geometry.global_bits)
    }

    fn step(&mut self) {
        let Geometry { run_bits, tile_bits, .. } = *self.geometry;
        let near = self.layout.slots(self.local_positions());
        let mixed = self.ahead().fold(0, |slots, op| slots | op.mixes);
        let stored = self.layout.slots(self.layout.stored);
        // The slots that will be in the runs come from the open pass, if there is one.
        let resident = self.layout.slots(self.open.as_ref().map_or(self.geometry.run(), |pass| pass.tile));
        let room = Level { size: tile_bits, fixed: 0, resident, arrivals: tile_bits - run_bits };
        let mut tile = if (mixed | stored) & !near == 0 && room.holds(mixed | stored) {
            mixed
        } else {
            self.choose_tile(&room, near & stored, near)
        };
        if tile == 0 && mixed != 0 {
            return self.exchange();
        }
        // Spare room goes to the runs first, then to whatever else makes the fewest and longest copies.
        let lanes = self.layout.slots(self.geometry.lanes());
        for spare in [lanes, resident] {
            tile |= lowest(spare & !tile, run_bits.saturating_sub((tile & resident).count_ones()));
        }
        let least = self.geometry.min_width();
        for (spare, size) in [(lanes, tile_bits), (resident, tile_bits), (stored & near, tile_bits), (near, least)] {
            let positions = self.layout.positions(spare & !tile);
            tile |= self.layout.slots(lowest(positions, size.saturating_sub(tile.count_ones())));
        }
        let ops = self.take(tile);
        self.close(tile, &ops);
        self.sweep(tile, ops);
    }

    /// The slots for the next tile. Qubits join the state only when those in it have nothing more to do.
    fn choose_tile(&self, room: &Level, mut allowed: u64, near: u64) -> u64 {
        let cones = cones(self.ahead(), room.size, |op| op.mixes);
        let mut joining = ones(self.layout.positions(wanted(&cones, near) & !allowed));
        let mut finished = 0;
        loop {
            let everything = wanted(&cones, allowed);
            if !room.holds(everything) {
                let most = room.choose(&cones, allowed);
                // Twice the amplitudes should buy twice the work.
                return if gain(&cones, most) >= 2 * gain(&cones, finished) { most } else { finished };
            }
            finished = everything;
            let Some(position) = joining.next() else { return finished };
            allowed |= bit(self.layout.slot(position));
        }
    }

    /// Removes from the queue, in order, what can run with `tile` near.
    fn take(&mut self, tile: u64) -> Vec<Node> {
        let mut blocked = Blocked::default();
        let ahead = self.queue.split_off(self.queue.len().saturating_sub(LOOKAHEAD));
        let (taken, passed): (Vec<_>, Vec<_>) =
            ahead.into_iter().rev().partition(|op| blocked.admits(op, op.mixes & !tile == 0));
        self.queue.extend(passed.into_iter().rev());
        taken
    }

    /// Opens a pass that runs `ops`. Phases that nothing waits for yet go back to the queue.
    fn sweep(&mut self, tile: u64, ops: Vec<Node>) {
        let (tile, stored) = (self.layout.positions(tile), self.layout.stored);
        let mut sweeper = Sweeper::new(self.layout, self.geometry, tile, self.careful);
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
    fn close(&mut self, next: u64, ops: &[Node]) {
        let Some(mut pass) = self.open.take() else { return };
        if next != 0 {
            let lanes = self.layout.slots(self.geometry.lanes());
            let shared = self.layout.slots(pass.tile) & next;
            if lanes & !next != 0 {
                let cones = cones(ops.iter(), 64, Node::above_lanes);
                let parked = dispensable(&cones, shared, self.geometry.lane_bits, !lanes);
                let mut sweeper = Sweeper::new(self.layout, self.geometry, pass.tile, self.careful);
                sweeper.park(parked);
                pass.sweeps.extend(sweeper.finish());
            }
            // The lower the shared slots go, the longer the stretches that the next pass reads.
            let before = self.layout.clone();
            let bottom = lowest(pass.tile, shared.count_ones());
            let held = self.layout.positions(shared);
            for (vacated, rising) in ones(held & !bottom).zip(ones(bottom & !held)) {
                self.layout.swap(vacated, rising);
            }
            pass.destinations = ones(pass.tile).map(|position| self.layout.position(before.slot(position))).collect();
        }
        self.stages.push(Stage::Pass(pass));
    }

    /// Brings near the far slots that let the most run, in place of those that can best be spared.
    fn exchange(&mut self) {
        self.close(0, &[]);
        let local_positions = self.local_positions();
        let (size, resident) = (local_positions.count_ones(), self.layout.slots(local_positions));
        let fixed = self.layout.slots(self.geometry.run());
        let now = cones(self.ahead(), size, |op| op.mixes);
        let chosen = Level { size, fixed, resident, arrivals: size }.choose(&now, !0);
        let arriving = chosen & !resident;
        let later = cones(self.ahead(), 64, |op| op.mixes & !chosen);
        let leaving = dispensable(&later, resident & !(chosen | fixed), arriving.count_ones(), 0);
        let pairs: Vec<_> = ones(self.layout.positions(leaving)).zip(ones(self.layout.positions(arriving))).collect();
        let stored = self.layout.stored;
        pairs.iter().for_each(|&(near, far)| self.layout.swap(near, far));
        self.stages.push(Stage::Exchange(Exchange { pairs, stored }));
    }
}
