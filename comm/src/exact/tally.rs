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
#[derive(Clone)]
pub struct Tally {
    /// The limbs that each bin has.
    window: Range<usize>,
    /// One bin after another.
    limbs: Vec<i128>,
    infinities: Vec<u8>,
    /// The first misuse, which is reported with the totals so that all ranks learn of it.
    problem: Option<String>,
}

impl Tally {
    /// A tally of `bins` zeros.
    pub fn new(bins: usize) -> Self {
        Self { window: 0..0, limbs: Vec::new(), infinities: vec![0; bins], problem: None }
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
            self.spoil(format_args!("adds to bin {bin}"));
        } else if !score.is_finite() {
            self.infinities[bin] |= infinities_of(score);
        } else if score != 0.0 {
            let term = Term::new(decompose(score));
            if term.limb < self.window.start || term.limb + 2 > self.window.end {
                self.widen(term.limb..term.limb + 2);
            }
            term.add_to(&mut self.limbs[bin * self.window.len()..], self.window.start);
        }
    }

    /// Adds all that `other` holds, such as another thread's scores. If its number of bins differs, asking for the
    /// totals is an error that names this call.
    #[track_caller]
    pub fn merge(&mut self, other: &Self) {
        self.problem = self.problem.take().or_else(|| other.problem.clone());
        if other.bins() != self.bins() {
            return self.spoil(format_args!("merges {} bins", other.bins()));
        }
        self.infinities.iter_mut().zip(&other.infinities).for_each(|(own, other)| *own |= other);
        self.widen(other.window.clone());
        other.add_limbs_to(&mut self.limbs, &self.window);
    }

    /// This rank's totals, each rounded to the nearest `f64` or `f32`.
    #[track_caller]
    pub fn round<T: Float>(&self) -> Result<Vec<T>> {
        let call = Call::new(Operation::ReduceLocal);
        match self.problem.clone() {
            Some(detail) => Err(Error::InvalidArgument { call, rank: 0, detail }),
            None => Ok(round_bins(&mut self.limbs.clone(), &self.window, &self.infinities)),
        }
    }

    /// The totals over all ranks, each rounded to the nearest `f64` or `f32`. It is collective, and all ranks' tallies
    /// have the same number of bins.
    #[track_caller]
    pub fn all_reduce<T: Float>(&self, comm: &Communicator) -> Result<Vec<T>> {
        let signature = Signature::same::<T>(self.bins()).with_form("an exact tally");
        let own = self.problem.clone().map_or(Ok([self.window.start, self.window.end]), Err);
        let windows = comm.begin_call(Operation::AllReduce)?.gather(signature, own)?;
        let window = hull(windows.iter().map(|&[start, end]| start..end));
        let mut limbs = self.limbs_in(&window);
        comm.all_reduce_in_place(&mut limbs, Op::Sum)?;
        let infinities = comm.all_reduce_vec(&self.infinities, Op::BitOr)?;
        Ok(round_bins(&mut limbs, &window, &infinities))
    }

    #[cold]
    #[track_caller]
    fn spoil(&mut self, misuse: std::fmt::Arguments<'_>) {
        let (site, bins) = (std::panic::Location::caller(), self.bins());
        let describe = || format!("{}:{} {misuse}, but the tally has {bins} bins", site.file(), site.line());
        self.problem.get_or_insert_with(describe);
    }

    /// Makes room for the limbs `needed`. It can grow the window only a few dozen times.
    #[cold]
    fn widen(&mut self, needed: Range<usize>) {
        let window = hull([self.window.clone(), needed].into_iter());
        if window != self.window {
            (self.limbs, self.window) = (self.limbs_in(&window), window);
        }
    }

    /// A copy of the limbs in a `window` that holds this one.
    fn limbs_in(&self, window: &Range<usize>) -> Vec<i128> {
        let mut limbs = vec![0; self.bins() * window.len()];
        self.add_limbs_to(&mut limbs, window);
        limbs
    }

    fn add_limbs_to(&self, sums: &mut [i128], window: &Range<usize>) {
        if !self.window.is_empty() {
            for (sum, own) in sums.chunks_mut(window.len()).zip(self.limbs.chunks(self.window.len())) {
                limbs::add(&mut sum[self.window.start - window.start..], own);
            }
        }
    }
}

/// The smallest window that holds all `windows`.
fn hull(windows: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let used = windows.filter(|window| !window.is_empty());
    used.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

fn round_bins<T: Float>(limbs: &mut [i128], window: &Range<usize>, infinities: &[u8]) -> Vec<T> {
    let round = |(bin, &infinities)| {
        let start: usize = bin * window.len();
        limbs::round(&mut limbs[start..start + window.len()], window.start, infinities)
    };
    infinities.iter().enumerate().map(round).collect()
}

impl std::fmt::Debug for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tally({} bins)", self.bins())
    }
}
