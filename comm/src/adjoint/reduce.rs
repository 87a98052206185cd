//! Adjoints of reductions.
//!
//! Every reduction yields some of the *prefixes* x₀, x₀ ∘ x₁, x₀ ∘ x₁ ∘ x₂, … of the ranks' inputs. The adjoint of a sum
//! only sums gradients. For the other operations and for scans, picture the inputs as a table with a row for each rank.
//! Each rank takes a share of its *columns*, recomputes their prefixes, and applies the chain rule from the last row to
//! the first. So a product needs no division, which would fail at zeros, and a rank needs memory for only a few rows.

use std::ops::Range;

use super::{Scalar, add_wide, agree_on_adjoint, clear};
use crate::base::expect_len;
use crate::call::Signature;
use crate::reduction::scalar::{Sealed, widened};
use crate::{Communicator, Op, Operation, Result};

/// Which ranks get which results of a reduction.
#[derive(Clone, Copy)]
enum Results<'a> {
    OnAll,
    OnRoot(usize),
    /// Each rank gets an equal part.
    Scattered,
    /// Each rank gets as many elements as its count.
    ScatteredBy(&'a [usize]),
    /// Rank `r` gets prefix `r - lag`: the lag is 0 in a scan, and 1 in an exclusive scan.
    Prefixes {
        lag: usize,
    },
}

impl Results<'_> {
    fn operation(self) -> Operation {
        match self {
            Self::OnAll => Operation::AllReduce,
            Self::OnRoot(_) => Operation::Reduce,
            Self::Scattered => Operation::ReduceScatter,
            Self::ScatteredBy(_) => Operation::ReduceScatterV,
            Self::Prefixes { lag: 0 } => Operation::Scan,
            Self::Prefixes { .. } => Operation::ExclusiveScan,
        }
    }

    /// Which of `len` elements this rank gets, or `None` if the call ignores its output.
    fn written(self, comm: &Communicator, len: usize) -> Option<Range<usize>> {
        let (rank, each) = (comm.rank(), len / comm.size());
        match self {
            Self::OnRoot(root) if root != rank => None,
            Self::Prefixes { lag } if rank < lag => None,
            Self::Scattered => Some(rank * each..(rank + 1) * each),
            // It has no in-place form, so only the length matters.
            Self::ScatteredBy(counts) => Some(0..counts.get(rank).copied().unwrap_or_default()),
            _ => Some(0..len),
        }
    }
}

fn is_linear(op: Op) -> bool {
    matches!(op, Op::Sum | Op::Average)
}

/// The gradient of this rank's `input`, of `len` elements, given the gradient `seed` of the results that this rank got.
#[track_caller]
fn pull_back<T: Scalar>(
    comm: &Communicator,
    results: Results<'_>,
    op: Op,
    input: &[T],
    len: usize,
    seed: &[T],
) -> Result<Vec<T::Wide>> {
    let ranks = comm.size();
    let valid = if !T::supports(op) {
        Err(format!("{op} is not defined for {}", std::any::type_name::<T>()))
    } else if matches!(results, Results::Scattered) && !len.is_multiple_of(ranks) {
        Err(format!("the gradient has {len} elements, which {ranks} ranks cannot share evenly"))
    } else {
        expect_len("d_recv", seed.len(), results.written(comm, len).map_or(0, |written| written.len()), 1)
            .and_then(|()| if is_linear(op) { Ok(()) } else { expect_len("input", input.len(), len, 1) })
    };
    let root = if let Results::OnRoot(root) = results { Some(root) } else { None };
    let signature = Signature { reduction: Some(op.name()), root, ..Signature::same::<T>(len) };
    agree_on_adjoint(comm, results.operation(), signature, valid)?;

    let (columns, seed) = (Columns::new(comm, len), &*widened(seed));
    let mut total = bytemuck::zeroed_vec(len);
    match results {
        Results::OnAll => comm.all_reduce(seed, &mut total, Op::Sum)?,
        Results::Scattered => comm.all_gather(seed, &mut total)?,
        Results::ScatteredBy(counts) => comm.all_gather_v(seed, &mut total, counts)?,
        Results::OnRoot(root) => {
            total[..seed.len()].copy_from_slice(seed);
            comm.broadcast(&mut total, root)?;
        }
        Results::Prefixes { lag } => {
            total[..seed.len()].copy_from_slice(seed);
            let mut seeds = columns.transpose(&total)?;
            seeds.drain(..lag * columns.width());
            return columns.pull_back(op, input, seeds);
        }
    }
    if op == Op::Average {
        total.iter_mut().for_each(|gradient| *gradient = gradient.divided_by(ranks));
    }
    if is_linear(op) {
        return Ok(total);
    }
    // Only the last prefix is a result, so the gradients of the others are zero.
    let mut seeds = bytemuck::zeroed_vec((ranks - 1) * columns.width());
    seeds.extend_from_slice(&total[columns.counts[..comm.rank()].iter().sum()..][..columns.width()]);
    columns.pull_back(op, input, seeds)
}

/// An even partition of the columns among the ranks.
struct Columns<'a> {
    comm: &'a Communicator,
    /// How many columns each rank has.
    counts: Vec<usize>,
    /// This rank's count once for each rank: the lengths of the rows of its table.
    widths: Vec<usize>,
}

impl<'a> Columns<'a> {
    fn new(comm: &'a Communicator, len: usize) -> Self {
        let ranks = comm.size();
        let counts: Vec<usize> = (0..ranks).map(|rank| len / ranks + usize::from(rank < len % ranks)).collect();
        Self { comm, widths: vec![counts[comm.rank()]; ranks], counts }
    }

    fn width(&self) -> usize {
        self.widths[0]
    }

    /// Sends each rank its columns of this rank's `row`, and returns this rank's columns of all rows.
    #[track_caller]
    fn transpose<T: Scalar>(&self, row: &[T]) -> Result<Vec<T>> {
        let mut table = bytemuck::zeroed_vec(self.widths.iter().sum());
        self.comm.all_to_all_v(row, &self.counts, &mut table, &self.widths).map(|()| table)
    }

    /// Returns the gradient of this rank's `input`. Row `r` of `table` is the gradient of prefix `r` in this rank's
    /// columns, and missing rows at the end count as zero.
    #[track_caller]
    fn pull_back<T: Scalar>(&self, op: Op, input: &[T], mut table: Vec<T::Wide>) -> Result<Vec<T::Wide>> {
        let inputs = if is_linear(op) { Vec::new() } else { self.transpose(input)? };
        reverse_prefixes(op, self.width(), &widened(&inputs), &mut table);
        table.resize(self.widths.iter().sum(), bytemuck::Zeroable::zeroed());
        let mut row = bytemuck::zeroed_vec(self.counts.iter().sum());
        self.comm.all_to_all_v(&table, &self.widths, &mut row, &self.counts).map(|()| row)
    }
}

/// Replaces the gradients of the prefixes by those of the `inputs`. All are tables with rows of `width`.
fn reverse_prefixes<T: Scalar>(op: Op, width: usize, inputs: &[T], gradients: &mut [T]) {
    let mut prefixes = inputs.to_vec();
    for at in width..prefixes.len() {
        let (earlier, input) = (prefixes[at - width], inputs[at]);
        prefixes[at] = match op {
            Op::Product => earlier * input,
            _ if input.replaces(earlier, op) => input,
            _ => earlier,
        };
    }
    if op == Op::Average {
        gradients.iter_mut().enumerate().for_each(|(at, gradient)| *gradient = gradient.divided_by(at / width + 1));
    }
    for at in (width..gradients.len()).rev() {
        let gradient = gradients[at];
        let (to_earlier, to_input) = match op {
            Op::Sum | Op::Average => (gradient, gradient),
            // The objective does not use this prefix, and an infinite factor must not turn its zero into NaN.
            Op::Product if gradient == T::zeroed() => (gradient, gradient),
            Op::Product => (gradient * inputs[at].conjugate(), gradient * prefixes[at - width].conjugate()),
            _ if inputs[at].replaces(prefixes[at - width], op) => (T::zeroed(), gradient),
            _ => (gradient, T::zeroed()),
        };
        (gradients[at - width], gradients[at]) = (gradients[at - width] + to_earlier, to_input);
    }
}

#[track_caller]
fn out_of_place<T: Scalar>(
    comm: &Communicator,
    results: Results<'_>,
    op: Op,
    input: &[T],
    d_send: &mut [T],
    d_recv: &mut [T],
) -> Result<()> {
    let seed = if results.written(comm, d_send.len()).is_some() { d_recv } else { &mut [] };
    add_wide(d_send, &pull_back(comm, results, op, input, d_send.len(), seed)?);
    clear(seed);
    Ok(())
}

#[track_caller]
fn in_place<T: Scalar>(comm: &Communicator, results: Results<'_>, op: Op, input: &[T], d_data: &mut [T]) -> Result<()> {
    let written = results.written(comm, d_data.len()).unwrap_or_default();
    let returned = pull_back(comm, results, op, input, d_data.len(), &d_data[written.clone()])?;
    clear(&mut d_data[written]);
    add_wide(d_data, &returned);
    Ok(())
}

/// The adjoint of [`Communicator::all_reduce`].
///
/// For all reductions, `input` is what this rank passed to the call. A sum or an average does not look at it, so it
/// may then be empty. Of equal minima or maxima, and of NaNs, that of the lowest rank gets the whole gradient.
#[track_caller]
pub fn all_reduce<T: Scalar>(
    comm: &Communicator,
    input: &[T],
    d_send: &mut [T],
    d_recv: &mut [T],
    op: Op,
) -> Result<()> {
    out_of_place(comm, Results::OnAll, op, input, d_send, d_recv)
}

/// The adjoint of [`Communicator::all_reduce_in_place`]. `input` is the data before that call.
#[track_caller]
pub fn all_reduce_in_place<T: Scalar>(comm: &Communicator, input: &[T], d_data: &mut [T], op: Op) -> Result<()> {
    in_place(comm, Results::OnAll, op, input, d_data)
}

/// The adjoint of [`Communicator::reduce`]. Only the root's `d_recv` is used.
#[track_caller]
pub fn reduce<T: Scalar>(
    comm: &Communicator,
    input: &[T],
    d_send: &mut [T],
    d_recv: &mut [T],
    op: Op,
    root: usize,
) -> Result<()> {
    out_of_place(comm, Results::OnRoot(root), op, input, d_send, d_recv)
}

/// The adjoint of [`Communicator::reduce_in_place`]. `input` is the data before that call.
#[track_caller]
pub fn reduce_in_place<T: Scalar>(
    comm: &Communicator,
    input: &[T],
    d_data: &mut [T],
    op: Op,
    root: usize,
) -> Result<()> {
    in_place(comm, Results::OnRoot(root), op, input, d_data)
}

/// The adjoint of [`Communicator::reduce_scatter`].
#[track_caller]
pub fn reduce_scatter<T: Scalar>(
    comm: &Communicator,
    input: &[T],
    d_send: &mut [T],
    d_recv: &mut [T],
    op: Op,
) -> Result<()> {
    out_of_place(comm, Results::Scattered, op, input, d_send, d_recv)
}

/// The adjoint of [`Communicator::reduce_scatter_in_place`]. `input` is the data before that call.
#[track_caller]
pub fn reduce_scatter_in_place<T: Scalar>(comm: &Communicator, input: &[T], d_data: &mut [T], op: Op) -> Result<()> {
    in_place(comm, Results::Scattered, op, input, d_data)
}

/// The adjoint of [`Communicator::reduce_scatter_v`].
#[track_caller]
pub fn reduce_scatter_v<T: Scalar>(
    comm: &Communicator,
    input: &[T],
    d_send: &mut [T],
    counts: &[usize],
    d_recv: &mut [T],
    op: Op,
) -> Result<()> {
    out_of_place(comm, Results::ScatteredBy(counts), op, input, d_send, d_recv)
}

/// The adjoint of [`Communicator::scan`].
#[track_caller]
pub fn scan<T: Scalar>(comm: &Communicator, input: &[T], d_send: &mut [T], d_recv: &mut [T], op: Op) -> Result<()> {
    out_of_place(comm, Results::Prefixes { lag: 0 }, op, input, d_send, d_recv)
}

/// The adjoint of [`Communicator::scan_in_place`]. `input` is the data before that call.
#[track_caller]
pub fn scan_in_place<T: Scalar>(comm: &Communicator, input: &[T], d_data: &mut [T], op: Op) -> Result<()> {
    in_place(comm, Results::Prefixes { lag: 0 }, op, input, d_data)
}

/// The adjoint of [`Communicator::exclusive_scan`]. Rank 0's `d_recv` stays as it is.
#[track_caller]
pub fn exclusive_scan<T: Scalar>(
    comm: &Communicator,
    input: &[T],
    d_send: &mut [T],
    d_recv: &mut [T],
    op: Op,
) -> Result<()> {
    out_of_place(comm, Results::Prefixes { lag: 1 }, op, input, d_send, d_recv)
}

/// The adjoint of [`Communicator::exclusive_scan_in_place`]. `input` is the data before that call.
#[track_caller]
pub fn exclusive_scan_in_place<T: Scalar>(comm: &Communicator, input: &[T], d_data: &mut [T], op: Op) -> Result<()> {
    in_place(comm, Results::Prefixes { lag: 1 }, op, input, d_data)
}
