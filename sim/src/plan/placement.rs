//! Qubit placement: which slots to make local, so that the most operations can run before data must move again.
//!
//! The question is the same at three *levels*. Here *local* means within a host when an exchange is planned, within a
//! tile when a pass is, and above the lanes when a sweep is. The *cone* of an operation is the set of slots that must
//! be local for it and for all the earlier operations that it does not commute with.

use std::cmp::Reverse;

use super::schedule::Shape;
use crate::bits::{bit, ones};

/// The operations that have one cone, `slots`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cone {
    pub slots: u64,
    /// The sum of their [`Shape::weight`].
    pub weight: u32,
}

/// The cones of `ops` that hold at most `limit` slots, in order of first appearance. `needs` gives the slots that an
/// operation itself must have local.
pub(super) fn cones<'a>(ops: impl Iterator<Item = &'a Shape>, limit: u32, needs: impl Fn(&Shape) -> u64) -> Vec<Cone> {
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

/// The weight of the operations that can run when the slots `local` are local.
pub(super) fn runnable_weight(cones: &[Cone], local: u64) -> u32 {
    cones.iter().map(|cone| if cone.slots & !local == 0 { cone.weight } else { 0 }).sum()
}

/// The union of the cones that lie within `allowed`.
pub(super) fn slots_needed(cones: &[Cone], allowed: u64) -> u64 {
    cones.iter().filter(|cone| cone.slots & !allowed == 0).fold(0, |slots, cone| slots | cone.slots)
}

/// The constraints on the slots that can be local at one level.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    /// The most slots that can be local at once.
    pub size: u32,
    /// Slots that stay local in any case.
    pub fixed: u64,
    /// The slots that are local now.
    pub resident: u64,
    /// The most slots that can become local in one move.
    pub arrivals: u32,
}

impl Level {
    pub fn holds(&self, slots: u64) -> bool {
        (slots | self.fixed).count_ones() <= self.size && (slots & !self.resident).count_ones() <= self.arrivals
    }

    /// The local slots, within `allowed`, under which the most weight can run. It is empty only if nothing can run.
    ///
    /// The best choice is a densest-subhypergraph problem. Growing a set greedily suits a small level, and shrinking
    /// one suits a large level, so both are tried.
    pub fn choose(&self, cones: &[Cone], allowed: u64) -> u64 {
        let everything = slots_needed(cones, allowed);
        if self.holds(everything) {
            return everything;
        }
        let cones: Vec<_> =
            cones.iter().filter(|cone| cone.slots & !allowed == 0 && self.holds(cone.slots)).copied().collect();
        let candidates = [self.grow(&cones, 0), self.grow(&cones, self.shrink(&cones))];
        let rank = |&local: &u64| (runnable_weight(&cones, local), Reverse((local & !self.resident).count_ones()));
        candidates.into_iter().max_by_key(rank).unwrap_or(0)
    }

    /// Adds the cone that makes the most weight runnable per added slot, until none fits.
    fn grow(&self, cones: &[Cone], mut local: u64) -> u64 {
        let mut left = cones.to_vec();
        loop {
            left.retain(|cone| cone.slots & !local != 0 && self.holds(local | cone.slots));
            let added = |cone: &Cone| (cone.slots & !(local | self.fixed)).count_ones();
            // Cones that add many slots are reached through smaller ones, and skipping them avoids quadratic time.
            let Some(reach) = left.iter().map(added).min().map(|fewest| fewest + 2) else { return local };
            let steps = left.iter().filter(|cone| added(cone) <= reach);
            let rated = steps
                .map(|cone| (runnable_weight(&left, local | cone.slots) * 1024 / (16 * added(cone) + 1), cone.slots));
            local |= rated.min_by_key(|&(rate, _)| Reverse(rate)).map_or(0, |(_, slots)| slots);
        }
    }

    /// Starts from all cones, and drops the least needed slot until the rest fit.
    fn shrink(&self, cones: &[Cone]) -> u64 {
        let mut left = cones.to_vec();
        loop {
            let local = slots_needed(&left, !0);
            if self.holds(local) {
                return local;
            }
            let crowded = (local & !self.resident).count_ones() > self.arrivals;
            let candidates = local & !if crowded { self.resident } else { self.fixed };
            let dropped = least_needed(&left, candidates, self.resident);
            left.retain(|cone| cone.slots & bit(dropped) == 0);
        }
    }
}

/// The candidate on which the least weight depends. Ties go to one outside `kept`, then to the one needed last.
pub(super) fn least_needed(cones: &[Cone], candidates: u64, kept: u64) -> u32 {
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
pub(super) fn least_needed_set(cones: &[Cone], candidates: u64, count: u32, kept: u64) -> u64 {
    let mut left = cones.to_vec();
    (0..count.min(candidates.count_ones())).fold(0, |chosen, _| {
        let next = bit(least_needed(&left, candidates & !chosen, kept));
        left.retain(|cone| cone.slots & next == 0);
        chosen | next
    })
}

/// The slots that are mixed, and read, by the operations that a scan has skipped. A later operation can run ahead of
/// those only if it commutes with them.
#[derive(Clone, Copy, Default)]
pub(super) struct Skipped {
    mixed: u64,
    read: u64,
}

impl Skipped {
    /// Whether `op` is `wanted` and commutes with all that were skipped. If not, it is skipped too.
    pub fn admits(&mut self, op: &Shape, wanted: bool) -> bool {
        let admitted = wanted && (op.mixes | op.reads) & self.mixed == 0 && op.mixes & self.read == 0;
        if !admitted {
            self.skip(op);
        }
        admitted
    }

    /// Whether a skipped operation mixes each of `slots`, so that the scan can find nothing more on them.
    pub fn blocks_all(&self, slots: u64) -> bool {
        slots & !self.mixed == 0
    }

    pub fn skip(&mut self, op: &Shape) {
        self.mixed |= op.mixes;
        self.read |= op.reads;
    }
}
