//! How a buffer is divided among the ranks, and the checks on that.

use crate::algorithms::Parts;
use crate::base::expect_len;

/// Where each rank's *part* lies in a buffer that has one for every rank. All numbers count elements.
#[derive(Clone, Copy, Debug)]
pub enum Layout<'a> {
    /// Parts of one length fill the buffer, in rank order.
    Even,
    /// Parts of these lengths fill the buffer, in rank order. A call with counts is the `_v` form of its collective.
    Counts(&'a [usize]),
    /// Parts lie anywhere in the buffer, and nothing between them is touched. Those that are written must not overlap.
    /// Other ranks need not have the same displacements, or any.
    Displaced {
        /// The length of each part.
        counts: &'a [usize],
        /// The index at which each part starts.
        displacements: &'a [usize],
    },
}

/// A buffer, as the checks on its length need it.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    /// The name of its argument.
    pub name: &'static str,
    pub count: usize,
    pub element_size: usize,
    pub is_written: bool,
}

impl Extent {
    #[inline]
    pub fn expect(self, count: usize) -> Result<(), String> {
        expect_len(self.name, self.count, count, 1)
    }
}

impl<'a> Layout<'a> {
    #[inline]
    pub(super) fn counts(self) -> Option<&'a [usize]> {
        match self {
            Self::Even => None,
            Self::Counts(counts) | Self::Displaced { counts, .. } => Some(counts),
        }
    }

    /// The length of the part of `rank` in `whole`, or 0 if there is no count for it.
    #[inline]
    pub(super) fn count(self, whole: Extent, rank: usize, ranks: usize) -> usize {
        self.counts().map_or_else(|| whole.count / ranks, |counts| counts.get(rank).copied().unwrap_or_default())
    }

    /// Divides `whole` among `ranks`. `own` is a second buffer that holds just the part of `rank`, if there is one.
    #[inline(always)]
    pub(super) fn divide(
        self,
        whole: Extent,
        own: Option<Extent>,
        rank: usize,
        ranks: usize,
    ) -> Result<Parts<'a>, String> {
        let Extent { name, count: len, element_size, .. } = whole;
        let parts = match (self, own) {
            (Self::Even, Some(own)) => {
                return expect_len(name, len, own.count, ranks).map(|()| Parts::Even(own.count * element_size));
            }
            (Self::Even, None) if len.is_multiple_of(ranks) => Parts::Even(len / ranks * element_size),
            (Self::Even, None) => {
                return Err(format!("`{name}` has {len} elements, which {ranks} ranks cannot share evenly"));
            }
            (Self::Counts(counts) | Self::Displaced { counts, .. }, _) if counts.len() != ranks => {
                return Err(format!("there are {} counts for `{name}`, but {ranks} ranks", counts.len()));
            }
            (Self::Counts(counts), _) => match counts.iter().map(|&count| count as u128).sum::<u128>() {
                total if total == len as u128 => Parts::Counts(counts, element_size),
                total => return Err(format!("`{name}` has {len} elements, but its counts add up to {total}")),
            },
            (Self::Displaced { counts, displacements }, _) => {
                check_displacements(whole, counts, displacements)?;
                Parts::Displaced(counts, displacements, element_size)
            }
        };
        own.map_or(Ok(()), |own| own.expect(self.count(whole, rank, ranks))).map(|()| parts)
    }
}

fn check_displacements(whole: Extent, counts: &[usize], starts: &[usize]) -> Result<(), String> {
    let Extent { name, count: len, .. } = whole;
    if starts.len() != counts.len() {
        return Err(format!("there are {} displacements for `{name}`, but {} ranks", starts.len(), counts.len()));
    }
    let used = || (0..counts.len()).filter(|&rank| counts[rank] > 0);
    if let Some(rank) = used().find(|&rank| starts[rank] > len || counts[rank] > len - starts[rank]) {
        let (count, start) = (counts[rank], starts[rank]);
        return Err(format!("`{name}` has {len} elements, but the part of rank {rank} is {count} from index {start}"));
    }
    let is_before = |&first: &usize, &second: &usize| starts[first] + counts[first] <= starts[second];
    if !whole.is_written || used().is_sorted_by(is_before) {
        return Ok(());
    }
    let mut order: Vec<usize> = used().collect();
    order.sort_by_key(|&rank| starts[rank]);
    match order.array_windows().find(|[first, second]| !is_before(first, second)) {
        Some([first, second]) => Err(format!("the parts of ranks {first} and {second} overlap in `{name}`")),
        None => Ok(()),
    }
}
