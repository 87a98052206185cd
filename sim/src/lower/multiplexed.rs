//! Recognises two-qubit matrices that are cheaper than a general one, whatever gates they were made from.

use std::array::from_fn;

use num_complex::Complex64;

use super::tolerance::Tolerance;
use crate::matrix::{
    IDENTITY, Matrix2, Matrix4, ZERO, adjoint, basis_along, mirrored, product, side_by_side, tabulate, then_swap,
};

/// A two-qubit gate that is a multiplexer, or uniformly controlled gate, between one-qubit gates.
///
/// It is, in order: `before` on the selecting qubit; `cases[v]` on the other where the selecting qubit is
/// `v`; `after` on the selecting qubit; and perhaps a swap. This covers products of one-qubit gates, swaps, CX, CZ,
/// controlled phases, two-qubit Pauli rotations and iSWAP, in any basis.
pub(super) struct Multiplexed {
    /// Which of the two qubits selects.
    pub side: usize,
    pub before: Matrix2,
    pub cases: [Matrix2; 2],
    pub after: Matrix2,
    pub swap: bool,
}

/// Unless `thorough`, only the computational basis is tried for the selecting qubit.
pub(super) fn recognise(pair: &Matrix4, thorough: bool, tolerance: &mut Tolerance) -> Option<Multiplexed> {
    let unswapped = then_swap(pair);
    let views = [(*pair, 0, false), (mirrored(pair), 1, false), (unswapped, 0, true), (mirrored(&unswapped), 1, true)];
    // The computational basis is tried first: it costs no rotation, and a search for the axis is ill-conditioned
    // when the interaction is weak.
    let in_place = views.iter().find_map(|(view, side, swap)| {
        let (cases, after) = factorise(view, tolerance)?;
        Some(Multiplexed { side: *side, before: IDENTITY, cases, after, swap: *swap })
    });
    in_place.or_else(|| {
        [&views[0], &views[2]].into_iter().filter(|_| thorough).find_map(|(view, side, swap)| {
            let basis = basis_along(preserved_axis(view)?);
            let (cases, after) = factorise(&product(view, &side_by_side(&basis, &IDENTITY)), tolerance)?;
            Some(Multiplexed { side: *side, before: adjoint(&basis), cases, after, swap: *swap })
        })
    })
}

/// What `pair` does to its second qubit as the first goes from `from` to `to`.
fn block(pair: &Matrix4, to: usize, from: usize) -> Matrix2 {
    tabulate(|row, column| pair[to + 2 * row][from + 2 * column])
}

/// The inner product under which unitaries have length 1.
fn inner(left: &Matrix2, right: &Matrix2) -> Complex64 {
    left.as_flattened().iter().zip(right.as_flattened()).map(|(l, r)| l.conj() * r).sum::<Complex64>() / 2.0
}

/// The `cases` and `after` of a matrix whose first qubit selects in the computational basis.
fn factorise(pair: &Matrix4, tolerance: &mut Tolerance) -> Option<([Matrix2; 2], Matrix2)> {
    let (mut cases, mut after, mut worst) = ([IDENTITY; 2], IDENTITY, ZERO);
    let mut allows = |error: Complex64| {
        worst = if error.norm_sqr() > worst.norm_sqr() { error } else { worst };
        tolerance.allows(error)
    };
    for from in 0..2 {
        let blocks = [block(pair, 0, from), block(pair, 1, from)];
        let weights = blocks.each_ref().map(|block| inner(block, block).re);
        let larger = usize::from(weights[1] > weights[0]);
        let length = weights[larger].sqrt();
        cases[from] = tabulate(|row, column| blocks[larger][row][column] * length.recip());
        // The other block must be a multiple of the larger.
        let factor = inner(&cases[from], &blocks[1 - larger]);
        let mut entries = blocks[1 - larger].as_flattened().iter().zip(cases[from].as_flattened());
        if !entries.all(|(entry, case)| allows(entry - factor * case)) {
            return None;
        }
        (after[larger][from], after[1 - larger][from]) = (length.into(), factor);
    }
    // A matrix that leaves its first qubit alone passes in any basis, but `after` must still be unitary.
    let overlap = after[0][0].conj() * after[0][1] + after[1][0].conj() * after[1][1];
    (allows(overlap) && tolerance.discards(worst)).then_some((cases, after))
}

/// The only candidate for a Pauli axis of the first qubit that `pair` does not spread onto the second.
fn preserved_axis(pair: &Matrix4) -> Option<[f64; 3]> {
    let outer = |row: usize, column: usize, left: usize, right: usize| {
        (0..2).fold(ZERO, |sum, k| sum + pair[row][left + 2 * k] * pair[column][right + 2 * k].conj())
    };
    // One entry of `pair · P · pair†` for each of P = X, Y, Z on the first qubit.
    let conjugated = |row: usize, column: usize| {
        let (raise, lower) = (outer(row, column, 0, 1), outer(row, column, 1, 0));
        [raise + lower, (lower - raise) * Complex64::I, outer(row, column, 0, 0) - outer(row, column, 1, 1)]
    };
    let difference = |a: [Complex64; 3], b: [Complex64; 3]| from_fn(|k| a[k] - b[k]);
    // Each of these vanishes along the axis, so the axis is normal to them all.
    let spread: [[Complex64; 3]; 7] = [
        conjugated(0, 2),
        conjugated(0, 3),
        conjugated(2, 1),
        conjugated(1, 3),
        difference(conjugated(0, 0), conjugated(2, 2)),
        difference(conjugated(0, 1), conjugated(2, 3)),
        difference(conjugated(1, 1), conjugated(3, 3)),
    ];
    let rows = || spread.iter().flat_map(|row| [row.map(|entry| entry.re), row.map(|entry| entry.im)]);
    let length = |v: &[f64; 3]| v.iter().map(|x| x * x).sum::<f64>();
    let longer = |a: &[f64; 3], b: &[f64; 3]| length(a).total_cmp(&length(b));
    let a = rows().max_by(longer)?;
    let crossed = rows().map(|b| [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]);
    crossed.max_by(longer).filter(|axis| length(axis) > 0.0)
}
