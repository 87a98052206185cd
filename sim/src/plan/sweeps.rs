//! Groups the operations of a pass into sweeps.
//!
//! An operation is *ready* when only phases precede it on its slots. A phase is applied at the latest in the sweep that
//! next mixes one of its slots, and earlier if a table that is looked up anyway has room for it.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::geometry::{Geometry, MAX_REGISTER_BITS};
use super::layout::Layout;
use super::placement::{Level, Skipped, cones, least_needed_set};
use super::schedule::{Kind, OpList, ScheduledAction, ScheduledSweep, Shape};
use super::tables::{Packing, TableLimits};
use crate::Device;
use crate::bits::{bit, ones};

/// A scan for ready operations stops after skipping this many, in a quick plan and in a thorough one.
const SCAN_LIMITS: [usize; 2] = [24, 256];

pub(super) struct SweepPlanner<'a> {
    layout: &'a mut Layout,
    geometry: &'a Geometry,
    tile: u64,
    /// The tile's positions that can be 1 in an amplitude that is not zero.
    occupied: u64,
    thorough: bool,
    /// The operations still to plan, in order.
    waiting: VecDeque<Shape>,
    /// The phases that are ready, and not yet in a table.
    phases: Vec<Shape>,
    sweeps: Vec<ScheduledSweep>,
}

/// The ready operations, by kind, as indices into `waiting`.
#[derive(Default)]
struct Ready {
    rotations: Indices,
    lane_rotations: Indices,
    probes: Indices,
    dense: Option<usize>,
    flip: bool,
}

type Indices = SmallVec<usize, 16>;

impl<'a> SweepPlanner<'a> {
    /// For a pass whose tile has the positions `tile`.
    pub fn new(layout: &'a mut Layout, geometry: &'a Geometry, tile: u64, thorough: bool) -> Self {
        let occupied = if thorough { tile & layout.stored } else { tile };
        Self {
            layout,
            geometry,
            tile,
            occupied,
            thorough,
            waiting: VecDeque::new(),
            phases: Vec::new(),
            sweeps: Vec::new(),
        }
    }

    /// Plans `ops`. Unless asked to apply `all`, it returns the phases that no later operation of these depends on.
    pub fn run(&mut self, ops: Vec<Shape>, all: bool) -> Vec<Shape> {
        self.waiting = ops.into();
        let mut joined = self.layout.slots(self.occupied);
        loop {
            let ready = self.find_ready(joined);
            // A sweep of rotations that fills the registers goes first. Otherwise other gates do, which may make more
            // rotations ready.
            let full = ready.rotations.len() >= self.geometry.register_bits as usize;
            let rotations = !(ready.rotations.is_empty() && ready.lane_rotations.is_empty());
            if !ready.probes.is_empty() {
                self.probe(ready.probes);
            } else if let Some(dense) = ready.dense.filter(|_| !full) {
                self.multiply(SmallVec::from([dense]));
            } else if ready.flip && !full {
                self.permute(joined);
            } else if rotations {
                let Ready { mut rotations, lane_rotations, .. } = ready;
                rotations.truncate(self.geometry.register_bits as usize);
                rotations.extend(lane_rotations);
                self.multiply(rotations);
            } else if self.waiting.is_empty() {
                break;
            } else if !self.free_lanes(joined) {
                // Nothing more can run at this size, so the next qubit joins.
                let next =
                    ones(self.tile).map(|position| bit(self.layout.slot(position))).find(|slot| slot & joined == 0);
                joined |= next.expect("any operation can run in a whole tile");
            }
        }
        if all {
            let phases = std::mem::take(&mut self.phases);
            self.apply_alone(phases);
        }
        std::mem::take(&mut self.phases)
    }

    pub fn finish(self) -> Vec<ScheduledSweep> {
        self.sweeps
    }

    /// Plans the transposes that move `slots` into the lanes.
    pub fn move_into_lanes(&mut self, slots: u64) {
        let (lanes, held) = (self.geometry.lanes(), self.layout.positions(slots));
        let pairs: Vec<_> = ones(lanes & !held).zip(ones(held & !lanes)).collect();
        // The pairs are divided evenly among the fewest sweeps that can hold them.
        let sweeps = pairs.len().div_ceil(MAX_REGISTER_BITS as usize).max(1);
        for pairs in pairs.chunks(pairs.len().div_ceil(sweeps).max(1)) {
            for &(lane, above) in pairs {
                self.occupied |= bit(above);
                self.layout.swap_slots(lane, above);
            }
            self.push(ScheduledAction::Transpose(pairs.to_vec()));
        }
    }

    fn push(&mut self, action: ScheduledAction) {
        let occupied = self.occupied & !self.geometry.lanes();
        self.sweeps.push(ScheduledSweep { occupied, positions: self.layout.position_of, action });
    }

    fn scan_limit(&self) -> usize {
        SCAN_LIMITS[usize::from(self.thorough)]
    }

    /// Tables are computed once per pass and used on every tile, so a larger state affords larger ones.
    fn table_limits(&self) -> TableLimits {
        let Geometry { lane_bits, device, .. } = *self.geometry;
        let bits = (self.layout.stored | self.occupied).count_ones();
        let (total, per_tile) = match device {
            Device::Cpu => (bits.saturating_sub(10).clamp(lane_bits + MAX_REGISTER_BITS + 1, 14), 11),
            // The host computes the tables, and must keep ahead of a GPU that is a hundred times as fast.
            Device::Gpu => (bits.saturating_sub(16).clamp(7, 13), 9),
        };
        TableLimits { lanes: self.geometry.lanes(), tile: self.tile, per_tile: total.min(per_tile), total }
    }

    /// Finds the ready operations on the `joined` slots, and moves the ready phases to `phases`. A phase on a parity
    /// that no table can hold gets its own sweep at once, while the state is smallest.
    fn find_ready(&mut self, joined: u64) -> Ready {
        let lanes = self.layout.slots(self.geometry.lanes());
        let (mut ready, mut skipped) = (Ready::default(), Skipped::default());
        let (mut kept, mut seen) = (0, 0);
        let mut runnable = false;
        while seen < self.waiting.len() {
            if runnable && kept >= self.scan_limit() || kept > 0 && skipped.blocks_all(joined & self.layout.placed) {
                break;
            }
            let op = self.waiting[seen];
            seen += 1;
            if skipped.admits(&op, op.mixes & !joined == 0 && op.above_lanes() & lanes == 0) {
                match op.kind {
                    Kind::Parity if !self.table_limits().holds(self.layout.positions(op.reads)) => {
                        self.push(ScheduledAction::WidePhase(op.op));
                        continue;
                    }
                    Kind::Phase | Kind::Parity => {
                        self.phases.push(op);
                        continue;
                    }
                    Kind::Rotate if op.mixes & lanes != 0 => ready.lane_rotations.push(kept),
                    Kind::Rotate => ready.rotations.push(kept),
                    Kind::Flip => ready.flip = true,
                    Kind::Probe => ready.probes.push(kept),
                    Kind::Dense => ready.dense = ready.dense.or(Some(kept)),
                }
                skipped.skip(&op);
                runnable = true;
            }
            self.waiting[kept] = op;
            kept += 1;
        }
        self.waiting.drain(kept..seen);
        ready
    }

    /// Removes the chosen operations, and gives them with the slots that they mix.
    fn take(&mut self, mut chosen: Indices) -> (OpList, u64) {
        chosen.sort_unstable();
        let slots = chosen.iter().fold(0, |slots, &index| slots | self.waiting[index].mixes);
        (chosen.into_iter().rev().filter_map(|index| self.waiting.remove(index)).map(|shape| shape.op).collect(), slots)
    }

    /// Removes the phases that must be applied before `slots` are mixed.
    fn take_phases_before(&mut self, slots: u64) -> Vec<Shape> {
        self.phases.extract_if(.., |phase| phase.reads & slots != 0).collect()
    }

    /// Plans one sweep of rotations, or of one dense gate, with the phases before them.
    fn multiply(&mut self, chosen: Indices) {
        let (mixed, slots) = self.take(chosen);
        let (positions, lanes) = (self.layout.positions(slots), self.layout.slots(self.geometry.lanes()));
        let mut packing = Packing::new(self.table_limits(), positions & !self.geometry.lanes());
        let mut due = self.take_phases_before(slots);
        // A table that depends on a lane has room for the fewest other keys, so the phases that need one go first.
        due.sort_by_key(|phase| phase.reads & lanes == 0);
        due.retain(|phase| !packing.add(phase.op, self.layout.positions(phase.reads), true));
        self.apply_alone(due);
        self.occupied |= positions;
        self.push_mix(packing, mixed);
    }

    fn probe(&mut self, chosen: Indices) {
        let (probes, slots) = self.take(chosen);
        let due = self.take_phases_before(slots);
        self.apply_alone(due);
        probes.into_iter().for_each(|probe| self.push(ScheduledAction::Probe(probe)));
    }

    /// Plans a sweep of the operations `mixed`, and adds any ready phases that its tables have room for.
    fn push_mix(&mut self, mut packing: Packing, mixed: OpList) {
        if !packing.tables.is_empty() {
            self.phases.retain(|phase| !packing.add(phase.op, self.layout.positions(phase.reads), false));
        }
        self.push(ScheduledAction::Multiply(packing.tables, mixed));
    }

    /// Plans sweeps that only apply `phases`.
    fn apply_alone(&mut self, mut phases: Vec<Shape>) {
        let (limits, positions) = (self.table_limits(), self.layout.position_of);
        // A phase with too many controls for a table touches so few vectors that it is best applied to just those.
        for phase in phases.extract_if(.., |phase| !limits.holds(positions.of(phase.reads))) {
            self.push(ScheduledAction::WidePhase(phase.op));
        }
        while !phases.is_empty() {
            let mut packing = Packing::new(limits, 0);
            phases.retain(|phase| !packing.add(phase.op, positions.of(phase.reads), true));
            self.push_mix(packing, OpList::new());
        }
    }

    /// Plans one sweep of as many flips, with the phases among them, as a table of moves can hold.
    fn permute(&mut self, joined: u64) {
        let lanes = self.layout.slots(self.geometry.lanes());
        let limit = self.table_limits().total.saturating_sub(1).max(4);
        let fits = |involved: u64| involved & lanes == 0 && involved.count_ones() <= limit;
        let (mut involved, mut mixed, mut skipped) = (0, 0, Skipped::default());
        let (mut moves, mut passed) = (OpList::new(), Vec::new());
        while (moves.is_empty() || passed.len() < self.scan_limit())
            && let Some(op) = self.waiting.pop_front()
        {
            let wanted =
                op.kind == Kind::Flip && op.mixes & !joined == 0 || op.kind == Kind::Phase && op.reads & involved != 0;
            if skipped.admits(&op, wanted && fits(involved | op.mixes | op.reads)) {
                (involved, mixed) = (involved | op.mixes | op.reads, mixed | op.mixes);
                moves.push(op.op);
            } else {
                passed.push(op);
            }
        }
        passed.into_iter().rev().for_each(|op| self.waiting.push_front(op));

        let mut due = self.take_phases_before(mixed);
        due.retain(|phase| {
            let inside = phase.kind == Kind::Phase && fits(involved | phase.reads);
            if inside {
                involved |= phase.reads;
                moves.insert(0, phase.op);
            }
            !inside
        });
        self.apply_alone(due);
        self.occupied |= self.layout.positions(mixed);
        self.push(ScheduledAction::Permute(moves));
    }

    /// Moves slots that flips or dense gates wait for out of the lanes. Returns whether there were any.
    fn free_lanes(&mut self, joined: u64) -> bool {
        let mut skipped = Skipped::default();
        let possible = self.waiting.iter().filter(|op| skipped.admits(op, op.mixes & !joined == 0));
        let (lanes, lane_bits) = (self.layout.slots(self.geometry.lanes()), self.geometry.lane_bits);
        let size = joined.count_ones() - lane_bits;
        let cones = cones(possible.take(self.scan_limit()), size, |op| op.above_lanes() & joined);
        let needed = Level { size, fixed: 0, resident: joined & !lanes, arrivals: size }.choose(&cones, !0);
        let frees = needed & lanes != 0;
        if frees {
            let arriving = least_needed_set(&cones, joined & !(needed | lanes), (needed & lanes).count_ones(), 0);
            self.move_into_lanes(lanes & !needed | arriving);
        }
        frees
    }
}
