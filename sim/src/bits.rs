//! Sets of qubits, or of index bits, as 64-bit masks.

use smallvec::SmallVec;

/// The mask holding only `index`.
pub(crate) const fn bit(index: u32) -> u64 {
    1 << index
}

/// The mask of the lowest `count` bits, for a `count` under 64.
pub(crate) const fn low(count: u32) -> u64 {
    (1 << count) - 1
}

/// The members of `mask`, ascending.
pub(crate) fn ones(mut mask: u64) -> impl Iterator<Item = u32> + Clone {
    std::iter::from_fn(move || {
        let next = (mask != 0).then(|| mask.trailing_zeros());
        mask &= mask.wrapping_sub(1);
        next
    })
}

/// The mask holding all of `members`.
pub(crate) fn mask_of(members: impl IntoIterator<Item = u32>) -> u64 {
    members.into_iter().fold(0, |mask, member| mask | bit(member))
}

/// The lowest `count` members of `mask`.
pub(crate) fn lowest(mask: u64, count: u32) -> u64 {
    mask_of(ones(mask).take(count as usize))
}

/// Spreads the low bits of `value` over the members of `mask`.
pub(crate) fn deposit(value: u64, mask: u64) -> u64 {
    ones(mask).enumerate().fold(0, |spread, (from, to)| spread | (value >> from & 1) << to)
}

/// Packs the bits of `value` that `mask` selects; the inverse of [`deposit`].
pub(crate) fn extract(value: u64, mask: u64) -> u64 {
    ones(mask).enumerate().fold(0, |packed, (to, from)| packed | (value >> from & 1) << to)
}

/// Every subset of `mask`, ascending.
pub(crate) fn subsets(mask: u64) -> impl Iterator<Item = u64> + Clone {
    std::iter::successors(Some(0), move |&subset: &u64| (subset != mask).then(|| subset.wrapping_sub(mask) & mask))
}

/// `start` combined by `add` with every subset of `items`. Entry `n` has the items whose bits are 1 in `n`.
pub(crate) fn subset_sums<T: Copy>(start: T, items: impl IntoIterator<Item = T>, add: impl Fn(T, T) -> T) -> Vec<T> {
    let items: SmallVec<T, 16> = items.into_iter().collect();
    let mut sums = Vec::with_capacity(1 << items.len());
    sums.push(start);
    for item in items {
        let half = sums.len();
        sums.extend_from_within(..);
        sums[half..].iter_mut().for_each(|sum| *sum = add(*sum, item));
    }
    sums
}

/// The basis states whose bits under `mask` equal `value`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Condition {
    pub mask: u64,
    pub value: u64,
}

impl Condition {
    /// Narrows this to the states whose bit `index` is `value`.
    pub fn and(self, index: u32, value: bool) -> Self {
        Self { mask: self.mask | bit(index), value: self.value | u64::from(value) << index }
    }

    pub fn holds(self, index: u64) -> bool {
        index & self.mask == self.value
    }

    /// The part of this that concerns `mask`.
    pub fn within(self, mask: u64) -> Self {
        Self { mask: self.mask & mask, value: self.value & mask }
    }

    /// The same condition after `renumber` has moved the bits.
    pub fn map(self, renumber: impl Fn(u64) -> u64) -> Self {
        Self { mask: renumber(self.mask), value: renumber(self.value) }
    }
}

/// The basis states that have an odd, or else an even, number of 1s under `mask`. The default is all states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Parity {
    pub mask: u64,
    pub is_odd: bool,
}

impl Parity {
    pub fn holds(self, index: u64) -> bool {
        ((index & self.mask).count_ones() % 2 == 1) == self.is_odd
    }

    /// The same states after `renumber` has moved the bits.
    pub fn map(self, renumber: impl Fn(u64) -> u64) -> Self {
        Self { mask: renumber(self.mask), ..self }
    }
}

/// Masks that are linearly independent under XOR. Each has a *pivot*, its highest bit, which the later ones lack.
#[derive(Clone, Default)]
pub(crate) struct Basis(pub Vec<u64>);

impl Basis {
    /// What is left of `mask` once members are XORed in to clear their pivots, and the set of those members.
    pub fn reduce(&self, mask: u64) -> (u64, usize) {
        self.0.iter().enumerate().fold((mask, 0), |(left, taken), (number, member)| {
            if left >> member.ilog2() & 1 == 0 { (left, taken) } else { (left ^ member, taken | 1 << number) }
        })
    }

    /// Makes `mask` an XOR of members, unless that takes more than `limit` of them. Returns whether it is one now.
    pub fn admit(&mut self, mask: u64, limit: usize) -> bool {
        let left = self.reduce(mask).0;
        let fits = left == 0 || self.0.len() < limit;
        self.0.extend((fits && left != 0).then_some(left));
        fits
    }

    pub fn pivots(&self) -> u64 {
        mask_of(self.0.iter().map(|member| member.ilog2()))
    }

    /// The parity of `index` under each member, the first in the lowest bit.
    pub fn parities(&self, index: u64) -> usize {
        self.0.iter().rev().fold(0, |bin, member| bin << 1 | (member & index).count_ones() as usize & 1)
    }
}
