//! Factorisations of 2×2 matrices.

use num_complex::Complex64;

use super::tolerance::{ROUNDING, Tolerance};
use crate::matrix::{IDENTITY, Matrix2, ONE, ZERO, adjoint, basis_along, diagonal, modulus, product, unit};

/// The eigenvectors, as columns, of a unitary that is not diagonal.
pub(super) fn eigenbasis(unitary: &Matrix2, tolerance: &mut Tolerance) -> Matrix2 {
    let [[a, b], [c, d]] = *unitary;
    // The traceless part is a complex number times the real vector of the rotation's axis.
    let axis = [b + c, (b - c) * Complex64::I, a - d];
    let largest = axis.into_iter().fold(ZERO, |best, next| if next.norm_sqr() > best.norm_sqr() { next } else { best });
    // Rounding blurs the axis of a small rotation, so one that could be exactly X or Y is taken to be.
    let axis =
        axis.map(|component| if component != largest && tolerance.discards(component) { ZERO } else { component });
    basis_along(axis.map(|component| (component * largest.conj()).re))
}

/// The singular value decomposition of a matrix that is not zero, in the order in which its parts act.
pub(super) fn singular_values(matrix: &Matrix2) -> (Matrix2, [f64; 2], Matrix2) {
    let gram = product(&adjoint(matrix), matrix);
    let basis = if modulus(gram[1][0]) <= ROUNDING * (gram[0][0] + gram[1][1]).re {
        IDENTITY
    } else {
        basis_along([gram[1][0].re, gram[1][0].im, (gram[0][0] - gram[1][1]).re / 2.0])
    };
    let columns = product(matrix, &basis);
    let factors = [0, 1].map(|column| (columns[0][column].norm_sqr() + columns[1][column].norm_sqr()).sqrt());
    // The longer column fixes the direction of the shorter, which may be too short to show it, up to a phase.
    let (long, short) = if factors[0] >= factors[1] { (0, 1) } else { (1, 0) };
    let [a, b] = columns.map(|row| row[long] / factors[long]);
    let along = a * columns[1][short] - b * columns[0][short];
    let phase = if modulus(along) <= ROUNDING * factors[long] { ONE } else { unit(along) };
    let mut after = [[a; 2], [b; 2]];
    (after[0][short], after[1][short]) = (-b.conj() * phase, a.conj() * phase);
    (adjoint(&basis), factors, after)
}

/// A unitary as `after · rotation · diag(1, before)`.
pub(super) struct Euler {
    pub before: Complex64,
    /// The rotation is real, and proportional to `[[1, -tan], [tan, 1]]`.
    pub tan: f64,
    /// Diagonal or antidiagonal.
    pub after: Matrix2,
}

impl Euler {
    /// A rotation whose cosine is below this, such as `ry(θ)` near θ = π, becomes a NOT and a small rotation, which
    /// bounds its tangent.
    const MIN_COSINE: f64 = 1.0 / 256.0;

    /// `unitary` must be neither diagonal nor antidiagonal.
    pub fn new(unitary: &Matrix2) -> Self {
        let flipped = unitary[0][0].norm_sqr() < Self::MIN_COSINE * Self::MIN_COSINE;
        let [upper, lower] = if flipped { [unitary[1], unitary[0]] } else { *unitary };
        // Rounding blurs the phase of a small entry. With one phase from each row and the third from the determinant,
        // that blur reaches only the entries that are as small.
        let (top, mut bottom) = (unit(upper[0]), unit(lower[0]));
        let mut before = unit((upper[0] * lower[1] - upper[1] * lower[0]) * (top * bottom).conj());
        let mut tan = modulus(lower[0]) / modulus(upper[0]);
        if before.re < 0.0 {
            (before, bottom, tan) = (-before, -bottom, -tan);
        }
        let [upper, lower] = diagonal(top, bottom);
        Self { before, tan, after: if flipped { [lower, upper] } else { [upper, lower] } }
    }
}
