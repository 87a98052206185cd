//! Arranges many Pauli strings, the *terms*, so that they share readings of a state `a`.
//!
//! A term that flips the bits `x` and takes signs from the bits `z` has the expectation `i^|x & z|` times its *sum*,
//! `Σ (-1)^|z & n| · conj(a[n ^ x]) · a[n]`, where `a[n ^ x]` is the *partner* of `a[n]`. Terms share at three levels:
//!
//! - A *group* has one `x`, so its products are formed once. They are added up in *bins*, one for each value of the
//!   parities that the terms' signs depend on.
//! - A *scan* reads the memory once, for groups whose `x` are XORs of a few masks, so that partners fit the cache.
//! - A *traversal* is one scan whose partners are local, or several whose partners arrive in the same messages.

use super::environment::Environment;
use super::exchange::ExchangeSchedule;
use crate::Device;
use crate::bits::{Basis, Condition, bit, lowest, ones};
use crate::plan::{Exchange, Layout};

/// A scan on a GPU holds 2^this amplitudes at a time in shared memory, and has at most so many terms.
pub(crate) const GPU_SCAN_BITS: usize = 12;
pub(crate) const GPU_SCAN_TERMS: usize = 128;
/// A group has at most 2^this bins.
const BIN_BITS: usize = 7;
/// A scan is filled from the last this many groups that are left, which keeps the search linear.
const SCAN_WINDOW: usize = 4096;

/// A Pauli string on slots, with its coefficient. Y is in both masks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Term {
    pub x: u64,
    pub z: u64,
    pub coefficient: f64,
}

/// A term of a group, on positions.
pub(crate) struct Member {
    pub z: u64,
    /// The term's coefficient, with the sign that `i^|x & z|` gives.
    pub factor: f64,
    /// The term's index in the caller's list.
    pub(super) number: usize,
}

pub(crate) struct TermGroup {
    pub x: u64,
    /// Whether the terms have an odd number of Y, so that the imaginary part of their sums counts and not the real one.
    pub imaginary: bool,
    /// An amplitude's bin is the parities of its index under these masks, which leave out the lanes.
    pub parities: Basis,
    pub members: Vec<Member>,
}

pub(crate) struct Scan {
    /// Each group's `x`, within the traversal's `varying` and above its `stretch`, is an XOR of these.
    pub flips: Basis,
    pub groups: Vec<TermGroup>,
}

pub(crate) struct Traversal {
    /// The positions that a scan runs over: all that are stored, or those within a chunk of the exchange.
    pub varying: u64,
    /// The lowest of them, which are contiguous in memory and always read together.
    pub stretch: u64,
    pub scans: Vec<Scan>,
    /// What brings the partners, if they are not local.
    pub exchange: Option<ExchangeSchedule>,
}

impl Traversal {
    pub fn groups(&self) -> impl Iterator<Item = &TermGroup> {
        self.scans.iter().flat_map(|scan| &scan.groups)
    }
}

/// The sizes that suit a device.
struct Limits {
    stretch_bits: u32,
    flips_per_scan: usize,
    /// These two bound the memory for sums.
    groups_per_scan: usize,
    groups_per_traversal: usize,
}

impl Environment<'_> {
    fn limits(&self) -> Limits {
        let (lane_bits, run_bits) = (self.geometry.lane_bits, self.geometry.run_bits);
        let (stretch_bits, flips_per_scan, groups_per_scan, groups_per_traversal) = match self.geometry.device {
            // 2^4 stretches of 2^7 vectors stay in the second-level cache.
            Device::Cpu => (lane_bits + 7, 4, 64, 64),
            Device::Gpu => (run_bits, GPU_SCAN_BITS - run_bits as usize, GPU_SCAN_TERMS, 4096),
        };
        Limits { stretch_bits, flips_per_scan, groups_per_scan, groups_per_traversal }
    }

    /// The traversals that together cover `terms`.
    pub(super) fn traversals(&self, layout: &Layout, terms: &[Term]) -> impl Iterator<Item = Traversal> {
        let (stored, local_bits, limits) = (layout.stored, layout.width - self.geometry.global_bits, self.limits());
        let stretch = self.contiguous(stored, limits.stretch_bits);
        let next_scan = move |groups: &mut Vec<TermGroup>, varying: u64| {
            let (mut flips, window) = (Basis::default(), groups.len().saturating_sub(SCAN_WINDOW)..);
            let fits = |group: &mut TermGroup| flips.admit(group.x & varying & !stretch, limits.flips_per_scan);
            let groups: Vec<_> = groups.extract_if(window, fits).take(limits.groups_per_scan).collect();
            (!groups.is_empty()).then_some(Scan { flips, groups })
        };

        // The groups are in order of `x`, so those with global partners come last.
        let mut local = self.groups(layout, terms, stretch);
        let global = local.split_off(local.partition_point(|group| group.x >> local_bits == 0));
        let scans = std::iter::from_fn(move || next_scan(&mut local, stored));
        let local = scans.map(move |scan| Traversal { varying: stored, stretch, scans: vec![scan], exchange: None });

        // One message serves all the groups that flip the same positions above a chunk.
        let chunks = self.exchange_schedule(&Exchange { pairs: Vec::new(), stored }, Condition::default());
        let (varying, mut global) = (chunks.inside, global.into_iter().peekable());
        local.chain(std::iter::from_fn(move || {
            let flips = global.peek()?.x & !varying;
            let alike = std::iter::from_fn(|| global.next_if(|group| group.x & !varying == flips));
            let mut groups = alike.take(limits.groups_per_traversal).collect();
            let scans = std::iter::from_fn(|| next_scan(&mut groups, varying)).collect();
            Some(Traversal { varying, stretch, scans, exchange: Some(ExchangeSchedule { flips, ..chunks.clone() }) })
        }))
    }

    /// Groups the terms in order of `x`. A term that flips a position that is not stored has no overlap with the state,
    /// and is left out. A GPU keeps no bins, so there each term is a group of its own.
    fn groups(&self, layout: &Layout, terms: &[Term], stretch: u64) -> Vec<TermGroup> {
        let placed = terms.iter().enumerate().filter_map(|(number, term)| {
            let (x, z) = (layout.positions(term.x), layout.positions(term.z) & layout.stored);
            let y_count = (x & z).count_ones();
            let factor = if y_count.div_ceil(2) % 2 == 1 { -term.coefficient } else { term.coefficient };
            (x & !layout.stored == 0).then_some((x, y_count % 2 == 1, Member { z, factor, number }))
        });
        let mut placed: Vec<_> = placed.collect();
        placed.sort_unstable_by_key(|(x, imaginary, member)| (*x, *imaginary, member.z));
        let (lanes, has_bins) = (self.geometry.lanes(), self.geometry.device == Device::Cpu);
        let mut groups: Vec<TermGroup> = Vec::new();
        for (x, imaginary, member) in placed {
            let mut alike =
                groups.iter_mut().rev().take_while(|group| has_bins && (group.x, group.imaginary) == (x, imaginary));
            let admits = |parities: &mut Basis| parities.admit(member.z & !lanes, BIN_BITS);
            if let Some(group) = alike.find_map(|group| admits(&mut group.parities).then_some(group)) {
                group.members.push(member);
            } else {
                // The two lowest positions always get bins, so that consecutive additions go to different sums.
                let mut parities = Basis(ones(lowest(stretch & !lanes, 2)).map(bit).collect());
                admits(&mut parities);
                groups.push(TermGroup { x, imaginary, parities, members: vec![member] });
            }
        }
        groups
    }

    /// What all ranks together would send to take the expectations of `terms`, or to apply them.
    pub fn bytes_to_traverse(&self, layout: &Layout, terms: &[Term]) -> u64 {
        let exchanges = self.traversals(layout, terms).filter_map(|traversal| traversal.exchange);
        exchanges.fold(0, |sum, schedule| sum.saturating_add(self.bytes_to_send(&schedule)))
    }
}
