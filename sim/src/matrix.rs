//! Arithmetic on one- and two-qubit matrices, which are indexed `[row][column]`.

use num_complex::Complex64;

/// A 2×2 matrix, indexed `[row][column]`.
pub type Matrix2 = [[Complex64; 2]; 2];
pub(crate) type Matrix<const N: usize> = [[Complex64; N]; N];
/// A two-qubit matrix, whose first qubit is the low bit of the index.
pub(crate) type Matrix4 = Matrix<4>;

pub(crate) const ZERO: Complex64 = Complex64::ZERO;
pub(crate) const ONE: Complex64 = Complex64::ONE;
pub(crate) const IDENTITY: Matrix2 = diagonal(ONE, ONE);
pub(crate) const NOT: Matrix2 = [[ZERO, ONE], [ONE, ZERO]];
pub(crate) const Y: Matrix2 = [[ZERO, Complex64::new(0.0, -1.0)], [Complex64::I, ZERO]];
pub(crate) const Z: Matrix2 = diagonal(ONE, Complex64::new(-1.0, 0.0));

/// The modulus, without the overflow guards that make `norm` slow.
pub(crate) fn modulus(entry: Complex64) -> f64 {
    entry.norm_sqr().sqrt()
}

/// The number of modulus 1 with the same phase.
pub(crate) fn unit(entry: Complex64) -> Complex64 {
    entry * modulus(entry).recip()
}

pub(crate) const fn diagonal(first: Complex64, second: Complex64) -> Matrix2 {
    [[first, ZERO], [ZERO, second]]
}

/// The matrix with these entries. Plain loops compile to far better code here than nested `from_fn` does.
#[inline(always)]
pub(crate) fn tabulate<const N: usize>(entry: impl Fn(usize, usize) -> Complex64) -> Matrix<N> {
    let mut matrix = [[ZERO; N]; N];
    for (row, entries) in matrix.iter_mut().enumerate() {
        for (column, value) in entries.iter_mut().enumerate() {
            *value = entry(row, column);
        }
    }
    matrix
}

#[inline]
pub(crate) fn product<const N: usize>(left: &Matrix<N>, right: &Matrix<N>) -> Matrix<N> {
    tabulate(|row, column| (1..N).fold(left[row][0] * right[0][column], |sum, k| sum + left[row][k] * right[k][column]))
}

#[inline]
pub(crate) fn adjoint<const N: usize>(matrix: &Matrix<N>) -> Matrix<N> {
    tabulate(|row, column| matrix[column][row].conj())
}

pub(crate) fn add_scaled<const N: usize>(sum: &mut Matrix<N>, factor: f64, matrix: &Matrix<N>) {
    sum.as_flattened_mut().iter_mut().zip(matrix.as_flattened()).for_each(|(sum, entry)| *sum += factor * entry);
}

/// The largest difference between two entries in the same place.
pub(crate) fn distance(a: &Matrix2, b: &Matrix2) -> f64 {
    a.as_flattened().iter().zip(b.as_flattened()).map(|(a, b)| (a - b).norm()).fold(0.0, f64::max)
}

/// The unitary whose columns are the eigenvectors of `x X + y Y + z Z`, for a vector that is not zero.
pub(crate) fn basis_along([x, y, z]: [f64; 3]) -> Matrix2 {
    // Of the two directions of the axis, the one with z ≥ 0 is taken, so that the sum below does not cancel.
    let length = (x * x + y * y + z * z).sqrt().copysign(z);
    let cos = ((1.0 + z / length) / 2.0).sqrt();
    let sin = Complex64::new(x, y) / (2.0 * cos * length);
    [[cos.into(), -sin.conj()], [sin, cos.into()]]
}

/// Whether a unitary is exactly antidiagonal, and so flips its qubit, or exactly diagonal. `None` if it is neither, and
/// so makes superpositions.
pub(crate) fn flips(unitary: &Matrix2) -> Option<bool> {
    if unitary[1][0] == ZERO { Some(false) } else { (unitary[0][0] == ZERO).then_some(true) }
}

/// The unitary nearest to a matrix that is within 10⁻⁸ of one, by a step of the Newton–Schulz iteration.
pub(crate) fn nearest_unitary(matrix: &Matrix2) -> Matrix2 {
    let cubed = product(matrix, &product(&adjoint(matrix), matrix));
    tabulate(|row, column| matrix[row][column] + (matrix[row][column] - cubed[row][column]) * 0.5)
}

/// Multiplies `pair` from the left by `gate` on its qubit `side`, 0 or 1. With a `control`, the gate acts only where
/// the other qubit has that value.
pub(crate) fn apply(pair: &mut Matrix4, side: usize, gate: &Matrix2, control: Option<bool>) {
    for other in (0..2).filter(|&other| control.is_none_or(|value| usize::from(value) == other)) {
        let top = other << (1 - side);
        let bottom = top | 1 << side;
        if *gate == NOT {
            pair.swap(top, bottom);
            continue;
        }
        let (upper, lower) = (pair[top], pair[bottom]);
        for (row, [a, b]) in [(top, gate[0]), (bottom, gate[1])] {
            for (column, entry) in pair[row].iter_mut().enumerate() {
                *entry = a * upper[column] + b * lower[column];
            }
        }
    }
}

/// The Kronecker product: `first` on the first qubit and `second` on the second.
pub(crate) fn side_by_side(first: &Matrix2, second: &Matrix2) -> Matrix4 {
    tabulate(|row, column| first[row & 1][column & 1] * second[row >> 1][column >> 1])
}

/// `pair` followed by a swap of its qubits.
pub(crate) fn then_swap(pair: &Matrix4) -> Matrix4 {
    [pair[0], pair[2], pair[1], pair[3]]
}

/// `pair` with its two qubits numbered the other way round.
pub(crate) fn mirrored(pair: &Matrix4) -> Matrix4 {
    then_swap(pair).map(|[a, b, c, d]| [a, c, b, d])
}

/// Each entry `a + ib`, row by row, as `a`, `-a - b` and `b - a`, with which a complex product takes three real ones.
/// The numbers are paired up for storing.
pub(crate) fn three_product_form(matrix: &Matrix4) -> [Complex64; 24] {
    let numbers = matrix.map(|row| row.map(|Complex64 { re, im }| [re, -re - im, im - re]));
    let numbers = numbers.as_flattened().as_flattened();
    std::array::from_fn(|pair| Complex64::new(numbers[2 * pair], numbers[2 * pair + 1]))
}
