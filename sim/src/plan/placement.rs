//! Which slots to bring near: the one decision that hosts, tiles and lanes have in common.

use std::cmp::Reverse;

use super::schedule::Node;
use crate::bits::{bit, ones};

/// Operations that can run once `slots` are near, everything that they wait for included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cone {
    pub slots: u64,
    /// Their cost, which is the gain from running them now.
    pub weight: u32,
}

/// The cones of `ops` that hold at most `limit` slots, in order of first appearance. `needs` gives the slots that an
/// operation itself must have near.
pub(super) fn cones<'a>(ops: impl Iterator<Item = &'a Node>, limit: u32, needs: impl Fn(&Node) -> u64) -> Vec<Cone> {
    // Per slot: the cone of the last operation that mixed it, and the cones of its readers since.
    let (mut mixed, mut read) = ([0_u64; 64], [0_u64; 64]);
    let mut cones: Vec<Cone> = Vec::new();
    for op in ops {
        let (mixes, reads) = (op.mixes, op.reads);
        let waits =
            ones(mixes).map(|slot| read[slot as usize]).chain(ones(mixes | reads).map(|slot| mixed[slot as usize]));
        let slots = waits.fold(needs(op), |cone, earlier| cone | earlier);
        ones(mixes).for_each(|slot| mixed[slot as usize] = slots);
        ones(reads).for_each(|slot| read[slot as usize] |= slots);
        let weight = op.weight.into();
        if weight != 0 && slots != 0 && slots.count_ones() <= limit {
            match cones.iter_mut().rfind(|cone| cone.slots == slots) {
                Some(cone) => cone.weight += weight,
                None => cones.push(Cone { slots, weight }),
            }
        }
    }
    cones
}

/// What runs when `near` is near.
pub(super) fn gain(cones: &[Cone], near: u64) -> u32 {
    cones.iter().map(|cone| if cone.slots & !near == 0 { cone.weight } else { 0 }).sum()
}

/// The slots that running everything in `cones` that `allowed` permits would take.
pub(super) fn wanted(cones: &[Cone], allowed: u64) -> u64 {
    cones.iter().filter(|cone| cone.slots & !allowed == 0).fold(0, |slots, cone| slots | cone.slots)
}

/// What a level can hold.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub size: u32,
    /// Slots that stay near in any case.
    pub fixed: u64,
    /// The slots that are near now.
    pub resident: u64,
    /// How many others can join.
    pub arrivals: u32,
}

impl Level {
    pub fn holds(&self, slots: u64) -> bool {
        (slots | self.fixed).count_ones() <= self.size && (slots & !self.resident).count_ones() <= self.arrivals
    }

    /// The slots within `allowed` under which most runs; empty only if nothing can.
    ///
    /// The best choice is a densest-subhypergraph problem. Growing a set suits a small room and shrinking one a large
    /// room, so both are tried.
    pub fn choose(&self, cones: &[Cone], allowed: u64) -> u64 {
        let everything = wanted(cones, allowed);
        if self.holds(everything) {
            return everything;
        }
        let cones: Vec<_> =
            cones.iter().filter(|cone| cone.slots & !allowed == 0 && self.holds(cone.slots)).copied().collect();
        let candidates = [self.grow(&cones, 0), self.grow(&cones, self.shrink(&cones))];
        let rank = |&near: &u64| (gain(&cones, near), Reverse((near & !self.resident).count_ones()));
        candidates.into_iter().max_by_key(rank).unwrap_or(0)
    }

    /// Adds the cone that gains most per slot, until none fits.
    fn grow(&self, cones: &[Cone], mut near: u64) -> u64 {
        let mut left = cones.to_vec();
        loop {
            left.retain(|cone| cone.slots & !near != 0 && self.holds(near | cone.slots));
            let added = |cone: &Cone| (cone.slots & !(near | self.fixed)).count_ones();
            // Larger steps are reached through smaller ones, and skipping them keeps this far from quadratic.
            let Some(reach) = left.iter().map(added).min().map(|fewest| fewest + 2) else { return near };
            let steps = left.iter().filter(|cone| added(cone) <= reach);
            let rated = steps.map(|cone| (gain(&left, near | cone.slots) * 1024 / (16 * added(cone) + 1), cone.slots));
            near |= rated.min_by_key(|&(rate, _)| Reverse(rate)).map_or(0, |(_, slots)| slots);
        }
    }

    /// Drops the slot that loses least, until the rest fit.
    fn shrink(&self, cones: &[Cone]) -> u64 {
        let mut left = cones.to_vec();
        loop {
            let near = wanted(&left, !0);
            if self.holds(near) {
                return near;
            }
            let crowded = (near & !self.resident).count_ones() > self.arrivals;
            let candidates = near & !if crowded { self.resident } else { self.fixed };
            let dropped = cheapest(&left, candidates, self.resident);
            left.retain(|cone| cone.slots & bit(dropped) == 0);
        }
    }
}

/// The candidate on which least depends. Ties go to one outside `kept`, then to the one needed last.
pub(super) fn cheapest(cones: &[Cone], candidates: u64, kept: u64) -> u32 {
    let (mut loss, mut first_use) = ([0_u32; 64], [usize::MAX; 64]);
    for (index, cone) in cones.iter().enumerate().rev() {
        for slot in ones(cone.slots & candidates) {
            loss[slot as usize] += cone.weight;
            first_use[slot as usize] = index;
        }
    }
    let rank = |&slot: &u32| (loss[slot as usize], kept & bit(slot), Reverse(first_use[slot as usize]));
    ones(candidates).min_by_key(rank).unwrap_or(0)
}

/// The `count` candidates that `cones` can best do without, or all if there are fewer.
pub(super) fn dispensable(cones: &[Cone], candidates: u64, count: u32, kept: u64) -> u64 {
    let mut left = cones.to_vec();
    (0..count.min(candidates.count_ones())).fold(0, |chosen, _| {
        let next = bit(cheapest(&left, candidates & !chosen, kept));
        left.retain(|cone| cone.slots & next == 0);
        chosen | next
    })
}

/// What the operations that a scan has passed over hold up.
#[derive(Clone, Copy, Default)]
pub(super) struct Blocked {
    mixed: u64,
    read: u64,
}

impl Blocked {
    /// Whether an operation is `wanted` and commutes with all that were passed over. If not, it is passed over too.
    pub fn admits(&mut self, op: &Node, wanted: bool) -> bool {
        let admitted = wanted && (op.mixes | op.reads) & self.mixed == 0 && op.mixes & self.read == 0;
        if !admitted {
            self.pass_over(op);
        }
        admitted
    }

    /// Whether nothing more can run on `slots`.
    pub fn stops(&self, slots: u64) -> bool {
        slots & !self.mixed == 0
    }

    pub fn pass_over(&mut self, op: &Node) {
        self.mixed |= op.mixes;
        self.read |= op.reads;
    }
}
