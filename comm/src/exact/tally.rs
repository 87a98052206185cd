//! Many exact sums, in little memory.

use std::ops::Range;

use super::limbs::{self, Float, Term, decompose, infinities_of};
use crate::call::Signature;
use crate::{Call, Communicator, Error, Op, Operation, Result};

/// An exact sum for each of a fixed number of bins.
///
/// Bins keep only the powers of two that the tally has met: 33 to 65 bytes each for scores within 30 decades.
///
/// ```
/// allhands::spawn(3, |comm| {
///     let mut tally = allhands::exact::Tally::new(2);
///     tally.add(1, [1e100, 1.0, -1e100][comm.rank()]);
///     assert_eq!(tally.all_reduce::<f64>(&comm).unwrap(), [0.0, 1.0]);
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(derive_more::Debug, Clone)]
#[debug("Tally({} bins)", self.bins())]
pub struct Tally {
    /// Which limbs of a full accumulator are stored, the same for all bins. The others are zero.
    range: Range<usize>,
    /// The limbs of bin 0, then those of bin 1, and so on.
    limbs: Vec<i128>,
    /// Each bin's flags for infinite scores.
    infinities: Vec<u8>,
    /// The first misuse, which is reported with the totals so that all ranks learn of it.
    misuse: Option<String>,
}

impl Tally {
    /// A tally of `bins` zeros.
    pub fn new(bins: usize) -> Self {
        Self { range: 0..0, limbs: Vec::new(), infinities: vec![0; bins], misuse: None }
    }

    /// How many bins there are.
    pub fn bins(&self) -> usize {
        self.infinities.len()
    }

    /// Adds `score` to `bin`. If there is no such bin, asking for the totals is an error that names this call.
    #[inline]
    #[track_caller]
    pub fn add(&mut self, bin: usize, score: impl Float) {
        let score: f64 = score.into();
        if bin >= self.bins() {
            self.record_misuse(format_args!("adds to bin {bin}"));
        } else if !score.is_finite() {
            self.infinities[bin] |= infinities_of(score);
        } else if score != 0.0 {
            let term = Term::new(decompose(score));
            if term.limb < self.range.start || term.limb + 2 > self.range.end {
                self.widen(term.limb..term.limb + 2);
            }
            term.add_to(&mut self.limbs[bin * self.range.len()..], self.range.start);
        }
    }

    /// Adds all that `other` holds, such as another thread's scores. If its number of bins differs, asking for the
    /// totals is an error that names this call.
    #[track_caller]
    pub fn merge(&mut self, other: &Self) {
        self.misuse = self.misuse.take().or_else(|| other.misuse.clone());
        if other.bins() != self.bins() {
            return self.record_misuse(format_args!("merges {} bins", other.bins()));
        }
        self.infinities.iter_mut().zip(&other.infinities).for_each(|(own, other)| *own |= other);
        self.widen(other.range.clone());
        other.add_limbs_to(&mut self.limbs, &self.range);
    }

    /// This rank's totals, each rounded to the nearest `f64` or `f32`.
    #[track_caller]
    pub fn round<T: Float>(&self) -> Result<Vec<T>> {
        let call = Call::new(Operation::ReduceLocal);
        match self.misuse.clone() {
            Some(detail) => Err(Error::InvalidArgument { call, rank: 0, detail }),
            None => Ok(round_bins(&mut self.limbs.clone(), &self.range, &self.infinities)),
        }
    }

    /// The totals over all ranks, each rounded to the nearest `f64` or `f32`. It is collective, and all ranks' tallies
    /// have the same number of bins.
    #[track_caller]
    pub fn all_reduce<T: Float>(&self, comm: &Communicator) -> Result<Vec<T>> {
        let signature = Signature::same::<T>(self.bins()).with_form("an exact tally");
        let own = self.misuse.clone().map_or(Ok([self.range.start, self.range.end]), Err);
        let ranges = comm.begin_call(Operation::AllReduce)?.gather(signature, own)?;
        let range = enclosing(ranges.iter().map(|&[start, end]| start..end));
        let mut limbs = self.limbs_in(&range);
        comm.all_reduce_in_place(&mut limbs, Op::Sum)?;
        let infinities = comm.all_reduce_vec(&self.infinities, Op::BitOr)?;
        Ok(round_bins(&mut limbs, &range, &infinities))
    }

    #[cold]
    #[track_caller]
    fn record_misuse(&mut self, action: std::fmt::Arguments<'_>) {
        let (site, bins) = (std::panic::Location::caller(), self.bins());
        let describe = || format!("{}:{} {action}, but the tally has {bins} bins", site.file(), site.line());
        self.misuse.get_or_insert_with(describe);
    }

    /// Makes room for the limbs `needed`. A double spans only a few dozen limbs, so this copy is rare.
    #[cold]
    fn widen(&mut self, needed: Range<usize>) {
        let range = enclosing([self.range.clone(), needed].into_iter());
        if range != self.range {
            (self.limbs, self.range) = (self.limbs_in(&range), range);
        }
    }

    /// A copy of the limbs in a `range` that holds this one.
    fn limbs_in(&self, range: &Range<usize>) -> Vec<i128> {
        let mut limbs = vec![0; self.bins() * range.len()];
        self.add_limbs_to(&mut limbs, range);
        limbs
    }

    fn add_limbs_to(&self, sums: &mut [i128], range: &Range<usize>) {
        if !self.range.is_empty() {
            for (sum, own) in sums.chunks_mut(range.len()).zip(self.limbs.chunks(self.range.len())) {
                limbs::add(&mut sum[self.range.start - range.start..], own);
            }
        }
    }
}

/// The smallest range that holds all `ranges`.
fn enclosing(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let used = ranges.filter(|range| !range.is_empty());
    used.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

fn round_bins<T: Float>(limbs: &mut [i128], range: &Range<usize>, infinities: &[u8]) -> Vec<T> {
    let round = |(bin, &infinities)| {
        let start: usize = bin * range.len();
        limbs::round(&mut limbs[start..start + range.len()], range.start, infinities)
    };
    infinities.iter().enumerate().map(round).collect()
}
