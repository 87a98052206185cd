//! How often each outcome was seen.

use std::fmt;

/// Shots per outcome, in the order of the keys.
///
/// Keys follow Qiskit: the last declared register comes first, one space separates registers, and bit 0 is rightmost.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Counts {
    /// All keys, which are equally long, end to end. A million outcomes then take two allocations.
    pub(super) keys: String,
    pub(super) shots: Vec<u64>,
}

impl Counts {
    /// The number of distinct outcomes.
    pub fn len(&self) -> usize {
        self.shots.len()
    }

    /// Whether there were no shots.
    pub fn is_empty(&self) -> bool {
        self.shots.is_empty()
    }

    /// The shots that gave `key`.
    pub fn get(&self, key: &str) -> u64 {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.key(middle) < key { (middle + 1, high) } else { (low, middle) };
        }
        if low < self.len() && self.key(low) == key { self.shots[low] } else { 0 }
    }

    /// Each key with its shots.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, u64)> {
        self.shots.iter().enumerate().map(|(index, &shots)| (self.key(index), shots))
    }

    fn key(&self, index: usize) -> &str {
        let width = self.keys.len() / self.len();
        &self.keys[index * width..][..width]
    }

    /// Orders the keys and merges equal ones.
    pub(super) fn merged(self) -> Self {
        if self.iter().is_sorted_by(|a, b| a.0 < b.0) {
            return self;
        }
        let mut entries: Vec<_> = self.iter().collect();
        entries.sort_unstable();
        let mut merged = Self::default();
        for equal in entries.chunk_by(|a, b| a.0 == b.0) {
            merged.keys.push_str(equal[0].0);
            merged.shots.push(equal.iter().map(|entry| entry.1).sum());
        }
        merged
    }
}

impl fmt::Debug for Counts {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}
