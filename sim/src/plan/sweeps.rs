//! Groups the operations of a pass into sweeps.
//!
//! A phase is applied at the latest in the sweep that next mixes one of its slots, and earlier if a table that is
//! looked up anyway has room for it.

use std::collections::VecDeque;

use super::nearness::{Blocked, Room, cones, dispensable};
use super::tables::{Budget, Packing};
use super::{Action, Geometry, Layout, MAX_REGISTER_BITS, Mixing, Sweep, Table};
use crate::bits::{Condition, bit, ones};
use crate::lower::{Op, Phase};

/// Stored amplitudes are rescaled before they outgrow the true ones by this much, far inside the range of f32.
const MAX_GAIN: f64 = 65536.0;
/// A search for work gives up after passing over this many operations, in a careful plan and in a quick one.
const PATIENCE: [usize; 2] = [24, 256];

/// The slots that an operation cannot have in the lanes.
pub(super) fn above_lanes(op: &Op) -> u64 {
    match op {
        Op::Phase(_) | Op::Rotate { .. } | Op::Probe(_) => 0,
        Op::Flip { .. } | Op::Dense { .. } => op.mixes() | op.reads(),
    }
}

pub(super) struct Sweeper<'a> {
    layout: &'a mut Layout,
    geometry: &'a Geometry,
    tile: u64,
    /// The tile's positions that can be 1 in an amplitude that is not zero.
    span: u64,
    careful: bool,
    /// The operations that wait for another.
    waiting: VecDeque<Op>,
    /// Phases that wait for nothing.
    phases: Vec<Phase>,
    sweeps: Vec<Sweep>,
}

/// An operation that only phases stand before, and its index in `waiting`.
#[derive(Clone, Copy)]
struct Ready {
    index: usize,
    mixes: u64,
}

/// What can run next, by kind.
#[derive(Default)]
struct Choices {
    rotations: Vec<Ready>,
    lane_rotations: Vec<Ready>,
    dense: Option<Ready>,
    flip: bool,
    probes: Vec<Ready>,
}

impl<'a> Sweeper<'a> {
    pub fn new(layout: &'a mut Layout, geometry: &'a Geometry, tile: u64, careful: bool) -> Self {
        let span = if careful { tile & layout.stored } else { tile };
        Self { layout, geometry, tile, span, careful, waiting: VecDeque::new(), phases: Vec::new(), sweeps: Vec::new() }
    }

    /// Plans `ops`. Unless asked to apply `all`, it returns the phases that nothing waited for.
    pub fn run(&mut self, ops: Vec<Op>, all: bool) -> Vec<Op> {
        self.waiting = ops.into();
        let mut joined = self.layout.slots(self.span);
        loop {
            let choices = self.choices(joined);
            let full = choices.rotations.len() >= self.geometry.register_bits as usize;
            let rotations = !(choices.rotations.is_empty() && choices.lane_rotations.is_empty());
            if !choices.probes.is_empty() {
                self.probe(&choices.probes);
            } else if let Some(dense) = choices.dense.filter(|_| !full) {
                self.mix(vec![dense]);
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
            self.apply_alone(phases.iter().map(|phase| self.placed(phase)).collect());
        }
        self.phases.drain(..).map(Op::Phase).collect()
    }

    pub fn finish(self) -> Vec<Sweep> {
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
            self.push(Action::Transpose(pairs.to_vec()));
        }
    }

    fn push(&mut self, action: Action) {
        self.sweeps.push(Sweep { span: self.span & !self.geometry.lanes(), action });
    }

    fn patience(&self) -> usize {
        PATIENCE[usize::from(self.careful)]
    }

    fn placed(&self, phase: &Phase) -> Phase {
        Phase { when: phase.when.map(|slots| self.layout.positions(slots)), factor: phase.factor }
    }

    /// Tables are computed once per pass and used on every tile, so a larger state affords larger ones.
    fn budget(&self) -> Budget {
        let Geometry { lane_bits, .. } = *self.geometry;
        let floor = lane_bits + MAX_REGISTER_BITS + 1;
        let total = (self.layout.stored | self.span).count_ones().saturating_sub(10).clamp(floor, 14);
        Budget { lanes: self.geometry.lanes(), lane_bits, tile: self.tile, per_tile: total.min(11), total }
    }

    /// Finds what can run on the `joined` slots, and moves the phases that wait for nothing to `phases`.
    fn choices(&mut self, joined: u64) -> Choices {
        let lanes = self.layout.slots(self.geometry.lanes());
        let (mut choices, mut blocked) = (Choices::default(), Blocked::default());
        let (mut kept, mut seen) = (0, 0);
        let mut runnable = false;
        while seen < self.waiting.len() {
            if runnable && kept >= self.patience() || kept > 0 && blocked.stops(joined & self.layout.used) {
                break;
            }
            let op = &self.waiting[seen];
            let (mixes, reads) = (op.mixes(), op.reads());
            seen += 1;
            if blocked.allows(mixes, reads) && mixes & !joined == 0 && above_lanes(op) & lanes == 0 {
                let ready = Ready { index: kept, mixes };
                match op {
                    Op::Phase(phase) => {
                        self.phases.push(*phase);
                        continue;
                    }
                    Op::Rotate { .. } if mixes & lanes != 0 => choices.lane_rotations.push(ready),
                    Op::Rotate { .. } => choices.rotations.push(ready),
                    Op::Flip { .. } => choices.flip = true,
                    Op::Probe(_) => choices.probes.push(ready),
                    Op::Dense { .. } => choices.dense = choices.dense.or(Some(ready)),
                }
                runnable = true;
            }
            blocked.pass_over(mixes, reads);
            self.waiting.swap(kept, seen - 1);
            kept += 1;
        }
        self.waiting.drain(kept..seen);
        choices
    }

    /// Removes the waiting phases that involve `slots`, as they are placed now.
    fn due(&mut self, slots: u64) -> Vec<Phase> {
        let due: Vec<_> = self.phases.extract_if(.., |phase| phase.when.mask & slots != 0).collect();
        due.iter().map(|phase| self.placed(phase)).collect()
    }

    /// Plans one sweep of rotations, or of one dense gate, with the phases before them.
    fn mix(&mut self, mut chosen: Vec<Ready>) {
        let slots = chosen.iter().fold(0, |slots, ready| slots | ready.mixes);
        let positions = self.layout.positions(slots);
        let mut packing = Packing::new(self.budget(), positions & !self.geometry.lanes());
        let mut due = self.due(slots);
        // The phases that need a table of vectors claim its few keys first.
        due.sort_by_key(|phase| phase.when.mask & self.geometry.lanes() == 0);
        due.retain(|&phase| !packing.add(phase, true));
        self.apply_alone(due);
        self.span |= positions;

        chosen.sort_unstable_by_key(|ready| std::cmp::Reverse(ready.index));
        let (mut rotations, mut dense) = (Vec::new(), None);
        for ready in chosen {
            match self.waiting.remove(ready.index) {
                Some(Op::Rotate { slot, tan }) => {
                    self.layout.gain *= tan.mul_add(tan, 1.0).sqrt();
                    rotations.push((self.layout.position(slot), tan));
                }
                Some(Op::Dense { slots, matrix }) => {
                    dense = Some(Mixing::Dense(slots.map(|slot| self.layout.position(slot)), matrix));
                }
                _ => unreachable!("only rotations and dense gates are chosen"),
            }
        }
        if self.layout.gain > MAX_GAIN {
            packing.open();
        }
        self.push_mix(packing, dense.unwrap_or(Mixing::Rotations(rotations)));
    }

    fn probe(&mut self, chosen: &[Ready]) {
        let due = self.due(chosen.iter().fold(0, |slots, ready| slots | ready.mixes));
        self.apply_alone(due);
        for ready in chosen.iter().rev() {
            if let Some(Op::Probe(overlaps)) =
                self.waiting.remove(ready.index).map(|op| op.map(|slots| self.layout.positions(slots)))
            {
                self.push(Action::Probe(overlaps));
            }
        }
    }

    /// Plans a sweep, with any waiting phases that its tables have room for.
    fn push_mix(&mut self, mut packing: Packing, mixing: Mixing) {
        let mut scale = 1.0;
        if !packing.tables.is_empty() {
            let mut phases = std::mem::take(&mut self.phases);
            phases.retain(|phase| !packing.add(self.placed(phase), false));
            self.phases = phases;
            scale = std::mem::replace(&mut self.layout.gain, 1.0).recip();
        }
        self.push(Action::Mix { when: Condition::default(), scale, tables: packing.tables, mixing });
    }

    /// Plans sweeps that only apply `phases`, which are placed.
    fn apply_alone(&mut self, mut phases: Vec<Phase>) {
        let (budget, lanes) = (self.budget(), self.geometry.lanes());
        // A phase with too many controls for a table touches so few vectors that it is best applied to just those.
        for Phase { when, factor } in phases.extract_if(.., |phase| !budget.holds(phase.when.mask)) {
            let table = Table { keys: when.mask & lanes, phases: vec![Phase { when: when.within(lanes), factor }] };
            let mixing = Mixing::Rotations(Vec::new());
            self.push(Action::Mix { when: when.within(!lanes), scale: 1.0, tables: vec![table], mixing });
        }
        while !phases.is_empty() {
            let mut packing = Packing::new(budget, 0);
            phases.retain(|&phase| !packing.add(phase, true));
            self.push_mix(packing, Mixing::Rotations(Vec::new()));
        }
    }

    /// Plans one sweep of as many flips, with the phases among them, as a table of moves can hold.
    fn permute(&mut self, joined: u64) {
        let lanes = self.layout.slots(self.geometry.lanes());
        let limit = self.budget().total.saturating_sub(1).max(4);
        let (mut involved, mut mixed, mut blocked) = (0_u64, 0, Blocked::default());
        let (mut moves, mut passed) = (Vec::new(), Vec::new());
        while moves.is_empty() || passed.len() < self.patience() {
            let Some(op) = self.waiting.pop_front() else { break };
            let (mixes, reads) = (op.mixes(), op.reads());
            let fits = (mixes | reads) & lanes == 0 && (involved | mixes | reads).count_ones() <= limit;
            let wanted = match op {
                Op::Flip { .. } => mixes & !joined == 0,
                Op::Phase(_) => reads & involved != 0,
                _ => false,
            };
            if fits && wanted && blocked.allows(mixes, reads) {
                involved |= mixes | reads;
                mixed |= mixes;
                moves.push(op);
            } else {
                blocked.pass_over(mixes, reads);
                passed.push(op);
            }
        }
        passed.into_iter().rev().for_each(|op| self.waiting.push_front(op));

        let mut involved = self.layout.positions(involved);
        let (inside, outside): (Vec<_>, _) = self.due(mixed).into_iter().partition(|phase| {
            let fits =
                phase.when.mask & self.geometry.lanes() == 0 && (involved | phase.when.mask).count_ones() <= limit;
            involved |= if fits { phase.when.mask } else { 0 };
            fits
        });
        self.apply_alone(outside);
        self.span |= self.layout.positions(mixed);
        let moves = moves.into_iter().map(|op| op.map(|slots| self.layout.positions(slots)));
        self.push(Action::Permute(inside.into_iter().map(Op::Phase).chain(moves).collect()));
    }

    /// Moves other slots into the lanes, if that lets something run on the `joined` slots.
    fn free_lanes(&mut self, joined: u64) -> bool {
        let mut blocked = Blocked::default();
        let possible = self.waiting.iter().filter(|op| {
            let runs = op.mixes() & !joined == 0 && blocked.allows(op.mixes(), op.reads());
            if !runs {
                blocked.pass_over(op.mixes(), op.reads());
            }
            runs
        });
        let (lanes, lane_bits) = (self.layout.slots(self.geometry.lanes()), self.geometry.lane_bits);
        let size = joined.count_ones() - lane_bits;
        let cones = cones(possible.take(self.patience()), size, |op| above_lanes(op) & joined);
        let needed = Room { size, fixed: 0, resident: joined & !lanes, arrivals: size }.choose(&cones, !0);
        let frees = needed & lanes != 0;
        if frees {
            let arriving = dispensable(&cones, joined & !(needed | lanes), (needed & lanes).count_ones(), 0);
            self.park(lanes & !needed | arriving);
        }
        frees
    }
}
