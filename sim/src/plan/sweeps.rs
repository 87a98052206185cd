//! Groups the operations of a pass into sweeps.
//!
//! A phase is applied at the latest in the sweep that next mixes one of its slots, and earlier if a table that is
//! looked up anyway has room for it.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::placement::{Blocked, Level, cones, dispensable};
use super::schedule::{Draft, Kind, Node, OpList, Task};
use super::tables::{Budget, Packing};
use super::{Geometry, Layout, MAX_REGISTER_BITS};
use crate::Device;
use crate::bits::{bit, ones};

/// A search for work gives up after passing over this many operations, in a careful plan and in a quick one.
const PATIENCE: [usize; 2] = [24, 256];

pub(super) struct Sweeper<'a> {
    layout: &'a mut Layout,
    geometry: &'a Geometry,
    tile: u64,
    /// The tile's positions that can be 1 in an amplitude that is not zero.
    span: u64,
    careful: bool,
    /// The operations that wait for another.
    waiting: VecDeque<Node>,
    /// Phases that wait for nothing.
    phases: Vec<Node>,
    sweeps: Vec<Draft>,
}

/// The indices in `waiting` of the operations that only phases stand before, by kind.
#[derive(Default)]
struct Choices {
    rotations: Indices,
    lane_rotations: Indices,
    probes: Indices,
    dense: Option<usize>,
    flip: bool,
}

type Indices = SmallVec<usize, 16>;

impl<'a> Sweeper<'a> {
    pub fn new(layout: &'a mut Layout, geometry: &'a Geometry, tile: u64, careful: bool) -> Self {
        let span = if careful { tile & layout.stored } else { tile };
        Self { layout, geometry, tile, span, careful, waiting: VecDeque::new(), phases: Vec::new(), sweeps: Vec::new() }
    }

    /// Plans `ops`. Unless asked to apply `all`, it returns the phases that nothing waited for.
    pub fn run(&mut self, ops: Vec<Node>, all: bool) -> Vec<Node> {
        self.waiting = ops.into();
        let mut joined = self.layout.slots(self.span);
        loop {
            let choices = self.choices(joined);
            let full = choices.rotations.len() >= self.geometry.register_bits as usize;
            let rotations = !(choices.rotations.is_empty() && choices.lane_rotations.is_empty());
            if !choices.probes.is_empty() {
                self.probe(choices.probes);
            } else if let Some(dense) = choices.dense.filter(|_| !full) {
                self.mix(SmallVec::from([dense]));
            } else if choices.flip && !full {
                self.permute(joined);
            } else if rotations {
                let Choices { mut rotations, lane_rotations, .. } = choices;
                rotations.truncate(self.geometry.register_bits as usize);
                rotations.extend(lane_rotations);
                self.mix(rotations);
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

    pub fn finish(self) -> Vec<Draft> {
        self.sweeps
    }

    /// Moves `slots` into the lanes.
    pub fn park(&mut self, slots: u64) {
        let (lanes, held) = (self.geometry.lanes(), self.layout.positions(slots));
        let pairs: Vec<_> = ones(lanes & !held).zip(ones(held & !lanes)).collect();
        // Equal shares keep a sweep of one pair from following a full one.
        let sweeps = pairs.len().div_ceil(MAX_REGISTER_BITS as usize).max(1);
        for pairs in pairs.chunks(pairs.len().div_ceil(sweeps).max(1)) {
            let stored = self.layout.stored;
            for &(lane, above) in pairs {
                self.span |= bit(above);
                self.layout.swap(lane, above);
            }
            self.layout.stored = stored;
            self.push(Task::Transpose(pairs.to_vec()));
        }
    }

    fn push(&mut self, task: Task) {
        self.sweeps.push(Draft { span: self.span & !self.geometry.lanes(), positions: self.layout.position_of, task });
    }

    fn patience(&self) -> usize {
        PATIENCE[usize::from(self.careful)]
    }

    /// Tables are computed once per pass and used on every tile, so a larger state affords larger ones.
    fn budget(&self) -> Budget {
        let Geometry { lane_bits, device, .. } = *self.geometry;
        let bits = (self.layout.stored | self.span).count_ones();
        let (total, per_tile) = match device {
            Device::Cpu => (bits.saturating_sub(10).clamp(lane_bits + MAX_REGISTER_BITS + 1, 14), 11),
            // The host computes the tables, and must keep ahead of a GPU that is a hundred times as fast.
            Device::Gpu => (bits.saturating_sub(16).clamp(7, 13), 9),
        };
        Budget { lanes: self.geometry.lanes(), lane_bits, tile: self.tile, per_tile: total.min(per_tile), total }
    }

    /// Finds what can run on the `joined` slots, and moves the phases that wait for nothing to `phases`. One on a
    /// parity that no table holds gets its own sweep at once, while the state is smallest.
    fn choices(&mut self, joined: u64) -> Choices {
        let lanes = self.layout.slots(self.geometry.lanes());
        let (mut choices, mut blocked) = (Choices::default(), Blocked::default());
        let (mut kept, mut seen) = (0, 0);
        let mut runnable = false;
        while seen < self.waiting.len() {
            if runnable && kept >= self.patience() || kept > 0 && blocked.stops(joined & self.layout.used) {
                break;
            }
            let op = self.waiting[seen];
            seen += 1;
            if blocked.admits(&op, op.mixes & !joined == 0 && op.above_lanes() & lanes == 0) {
                match op.kind {
                    Kind::Parity if !self.budget().holds(self.layout.positions(op.reads)) => {
                        self.push(Task::Sparse(op.op));
                        continue;
                    }
                    Kind::Phase | Kind::Parity => {
                        self.phases.push(op);
                        continue;
                    }
                    Kind::Rotate if op.mixes & lanes != 0 => choices.lane_rotations.push(kept),
                    Kind::Rotate => choices.rotations.push(kept),
                    Kind::Flip => choices.flip = true,
                    Kind::Probe => choices.probes.push(kept),
                    Kind::Dense => choices.dense = choices.dense.or(Some(kept)),
                }
                blocked.pass_over(&op);
                runnable = true;
            }
            self.waiting[kept] = op;
            kept += 1;
        }
        self.waiting.drain(kept..seen);
        choices
    }

    /// Removes the chosen operations, and gives them with the slots that they mix.
    fn take(&mut self, mut chosen: Indices) -> (OpList, u64) {
        chosen.sort_unstable();
        let slots = chosen.iter().fold(0, |slots, &index| slots | self.waiting[index].mixes);
        (chosen.into_iter().rev().filter_map(|index| self.waiting.remove(index)).map(|node| node.op).collect(), slots)
    }

    /// Removes the phases that must be applied before `slots` are mixed.
    fn due(&mut self, slots: u64) -> Vec<Node> {
        self.phases.extract_if(.., |phase| phase.reads & slots != 0).collect()
    }

    /// Plans one sweep of rotations, or of one dense gate, with the phases before them.
    fn mix(&mut self, chosen: Indices) {
        let (mixed, slots) = self.take(chosen);
        let (positions, lanes) = (self.layout.positions(slots), self.layout.slots(self.geometry.lanes()));
        let mut packing = Packing::new(self.budget(), positions & !self.geometry.lanes());
        let mut due = self.due(slots);
        // The phases that need a table of vectors claim its few keys first.
        due.sort_by_key(|phase| phase.reads & lanes == 0);
        due.retain(|phase| !packing.add(phase.op, self.layout.positions(phase.reads), true));
        self.apply_alone(due);
        self.span |= positions;
        self.push_mix(packing, mixed);
    }

    fn probe(&mut self, chosen: Indices) {
        let (probes, slots) = self.take(chosen);
        let due = self.due(slots);
        self.apply_alone(due);
        probes.into_iter().for_each(|probe| self.push(Task::Probe(probe)));
    }

    /// Plans a sweep, with any waiting phases that its tables have room for.
    fn push_mix(&mut self, mut packing: Packing, mixed: OpList) {
        if !packing.tables.is_empty() {
            self.phases.retain(|phase| !packing.add(phase.op, self.layout.positions(phase.reads), false));
        }
        self.push(Task::Mix(packing.tables, mixed));
    }

    /// Plans sweeps that only apply `phases`.
    fn apply_alone(&mut self, mut phases: Vec<Node>) {
        let (budget, positions) = (self.budget(), self.layout.position_of);
        // A phase with too many controls for a table touches so few vectors that it is best applied to just those.
        for phase in phases.extract_if(.., |phase| !budget.holds(positions.of(phase.reads))) {
            self.push(Task::Sparse(phase.op));
        }
        while !phases.is_empty() {
            let mut packing = Packing::new(budget, 0);
            phases.retain(|phase| !packing.add(phase.op, positions.of(phase.reads), true));
            self.push_mix(packing, OpList::new());
        }
    }

    /// Plans one sweep of as many flips, with the phases among them, as a table of moves can hold.
    fn permute(&mut self, joined: u64) {
        let lanes = self.layout.slots(self.geometry.lanes());
        let limit = self.budget().total.saturating_sub(1).max(4);
        let fits = |involved: u64| involved & lanes == 0 && involved.count_ones() <= limit;
        let (mut involved, mut mixed, mut blocked) = (0, 0, Blocked::default());
        let (mut moves, mut passed) = (OpList::new(), Vec::new());
        while (moves.is_empty() || passed.len() < self.patience())
            && let Some(op) = self.waiting.pop_front()
        {
            let wanted =
                op.kind == Kind::Flip && op.mixes & !joined == 0 || op.kind == Kind::Phase && op.reads & involved != 0;
            if blocked.admits(&op, wanted && fits(involved | op.mixes | op.reads)) {
                (involved, mixed) = (involved | op.mixes | op.reads, mixed | op.mixes);
                moves.push(op.op);
            } else {
                passed.push(op);
            }
        }
        passed.into_iter().rev().for_each(|op| self.waiting.push_front(op));

        let mut due = self.due(mixed);
        due.retain(|phase| {
            let inside = phase.kind == Kind::Phase && fits(involved | phase.reads);
            if inside {
                involved |= phase.reads;
                moves.insert(0, phase.op);
            }
            !inside
        });
        self.apply_alone(due);
        self.span |= self.layout.positions(mixed);
        self.push(Task::Permute(moves));
    }

    /// Moves other slots into the lanes, if that lets something run on the `joined` slots.
    fn free_lanes(&mut self, joined: u64) -> bool {
        let mut blocked = Blocked::default();
        let possible = self.waiting.iter().filter(|op| blocked.admits(op, op.mixes & !joined == 0));
        let (lanes, lane_bits) = (self.layout.slots(self.geometry.lanes()), self.geometry.lane_bits);
        let size = joined.count_ones() - lane_bits;
        let cones = cones(possible.take(self.patience()), size, |op| op.above_lanes() & joined);
        let needed = Level { size, fixed: 0, resident: joined & !lanes, arrivals: size }.choose(&cones, !0);
        let frees = needed & lanes != 0;
        if frees {
            let arriving = dispensable(&cones, joined & !(needed | lanes), (needed & lanes).count_ones(), 0);
            self.park(lanes & !needed | arriving);
        }
        frees
    }
}
