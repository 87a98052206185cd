//! Arithmetic on one- and two-qubit matrices, which are indexed `[row][column]`.

use num_complex::Complex64;

pub(crate) use crate::circuit::Matrix2;

pub(crate) type Matrix<const N: usize> = [[Complex64; N]; N];
/// A two-qubit matrix, whose first qubit is the low bit of the index.
pub(crate) type Matrix4 = Matrix<4>;

pub(crate) const ZERO: Complex64 = Complex64::ZERO;
pub(crate) const ONE: Complex64 = Complex64::ONE;
pub(crate) const IDENTITY: Matrix2 = diagonal(ONE, ONE);
pub(crate) const NOT: Matrix2 = [[ZERO, ONE], [ONE, ZERO]];

/// The modulus, without the overflow guards that make `norm` slow.
pub(crate) fn modulus(entry: Complex64) -> f64 {
    entry.norm_sqr().sqrt()
}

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

/// For a unitary that maps basis states to basis states exactly, whether it swaps them.
pub(crate) fn flips(unitary: &Matrix2) -> Option<bool> {
    if unitary[1][0] == ZERO { Some(false) } else { (unitary[0][0] == ZERO).then_some(true) }
}

/// The unitary nearest to a matrix that is within 10⁻⁸ of one, by a step of the Newton–Schulz iteration.
pub(crate) fn nearest_unitary(matrix: &Matrix2) -> Matrix2 {
    let cubed = product(matrix, &product(&adjoint(matrix), matrix));
    tabulate(|row, column| matrix[row][column] + (matrix[row][column] - cubed[row][column]) * 0.5)
}

/// Multiplies `pair` from the left by `gate` on its qubit `side`; with a `control`, only where the other qubit has it.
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

/// The two-qubit matrix of `first` on the first qubit and `second` on the second.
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
