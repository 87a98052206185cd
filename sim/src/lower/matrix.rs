//! The little matrix algebra that lowering needs. Matrices are indexed `[row][column]`.

use std::array::from_fn;

use num_complex::Complex64;

pub(crate) type Matrix<const N: usize> = [[Complex64; N]; N];
pub(crate) type Matrix2 = Matrix<2>;
/// A two-qubit matrix, whose first qubit is the low bit of the index.
pub(crate) type Matrix4 = Matrix<4>;

pub(crate) const ZERO: Complex64 = Complex64::ZERO;
pub(crate) const ONE: Complex64 = Complex64::ONE;
pub(crate) const IDENTITY: Matrix2 = diagonal(ONE, ONE);
pub(crate) const NOT: Matrix2 = [[ZERO, ONE], [ONE, ZERO]];

/// Entries below this are rounding left by products of gates, or by the tool that wrote the angles.
const NEGLIGIBLE: f64 = 1e-13;

pub(crate) fn negligible(entry: Complex64) -> bool {
    entry.norm_sqr() < NEGLIGIBLE * NEGLIGIBLE
}

/// The modulus, without the overflow guards that make `norm` slow.
pub(crate) fn modulus(entry: Complex64) -> f64 {
    entry.norm_sqr().sqrt()
}

pub(crate) fn unit(entry: Complex64) -> Complex64 {
    entry / modulus(entry)
}

pub(crate) const fn diagonal(first: Complex64, second: Complex64) -> Matrix2 {
    [[first, ZERO], [ZERO, second]]
}

pub(crate) fn product<const N: usize>(left: &Matrix<N>, right: &Matrix<N>) -> Matrix<N> {
    from_fn(|row| {
        from_fn(|column| (1..N).fold(left[row][0] * right[0][column], |sum, k| sum + left[row][k] * right[k][column]))
    })
}

pub(crate) fn adjoint<const N: usize>(matrix: &Matrix<N>) -> Matrix<N> {
    from_fn(|row| from_fn(|column| matrix[column][row].conj()))
}

/// For a unitary that maps basis states to basis states, whether it swaps them.
pub(crate) fn flips(unitary: &Matrix2) -> Option<bool> {
    if negligible(unitary[1][0]) { Some(false) } else { negligible(unitary[0][0]).then_some(true) }
}

/// Multiplies `pair` from the left by `gate` on its qubit `side`; with a `control`, only where the other qubit has it.
pub(crate) fn apply(pair: &mut Matrix4, side: usize, gate: &Matrix2, control: Option<bool>) {
    for other in (0..2).filter(|&other| control.is_none_or(|value| usize::from(value) == other)) {
        let top = other << (1 - side);
        let bottom = top | 1 << side;
        let (upper, lower) = (pair[top], pair[bottom]);
        [pair[top], pair[bottom]] = gate.map(|[a, b]| from_fn(|column| a * upper[column] + b * lower[column]));
    }
}

/// The two-qubit matrix of `first` on the first qubit and `second` on the second.
pub(crate) fn side_by_side(first: &Matrix2, second: &Matrix2) -> Matrix4 {
    from_fn(|row| from_fn(|column| first[row & 1][column & 1] * second[row >> 1][column >> 1]))
}

/// `pair` followed by a swap of its qubits.
pub(crate) fn then_swap(pair: &Matrix4) -> Matrix4 {
    [pair[0], pair[2], pair[1], pair[3]]
}

/// `pair` with its two qubits numbered the other way round.
pub(crate) fn mirrored(pair: &Matrix4) -> Matrix4 {
    then_swap(pair).map(|[a, b, c, d]| [a, c, b, d])
}

/// The unitary whose columns are the eigenvectors of `x X + y Y + z Z`, for a vector that is not zero.
pub(crate) fn basis_along([x, y, z]: [f64; 3]) -> Matrix2 {
    // Of the two directions of the axis, the upper one has no cancellation.
    let length = (x * x + y * y + z * z).sqrt().copysign(z);
    let cos = ((1.0 + z / length) / 2.0).sqrt();
    let sin = Complex64::new(x, y) / (2.0 * cos * length);
    [[cos.into(), -sin.conj()], [sin, cos.into()]]
}

/// The eigenvectors, as columns, of a unitary that is not diagonal.
pub(crate) fn eigenbasis(unitary: &Matrix2) -> Matrix2 {
    let [[a, b], [c, d]] = *unitary;
    // The traceless part is a complex number times the real vector of the rotation's axis.
    let axis = [b + c, (b - c) * Complex64::I, a - d];
    let largest = axis.into_iter().fold(ZERO, |best, next| if next.norm_sqr() > best.norm_sqr() { next } else { best });
    basis_along(axis.map(|component| (component * largest.conj()).re))
}

/// A matrix that is not zero as a unitary, then two real factors, then a unitary.
pub(crate) fn singular_values(matrix: &Matrix2) -> (Matrix2, [f64; 2], Matrix2) {
    let gram = product(&adjoint(matrix), matrix);
    let basis = if negligible(gram[1][0]) {
        IDENTITY
    } else {
        basis_along([gram[1][0].re, gram[1][0].im, (gram[0][0] - gram[1][1]).re / 2.0])
    };
    let image = product(matrix, &basis);
    let factors = [0, 1].map(|column| (image[0][column].norm_sqr() + image[1][column].norm_sqr()).sqrt());
    // The longer column fixes the direction of the shorter, which may be too short to show it, up to a phase.
    let (long, short) = if factors[0] >= factors[1] { (0, 1) } else { (1, 0) };
    let [a, b] = image.map(|row| row[long] / factors[long]);
    let along = a * image[1][short] - b * image[0][short];
    let phase = if negligible(along) { ONE } else { unit(along) };
    let mut after = [[a; 2], [b; 2]];
    (after[0][short], after[1][short]) = (-b.conj() * phase, a.conj() * phase);
    (adjoint(&basis), factors, after)
}

/// A unitary as `after · rotation · diag(1, before)`.
pub(crate) struct Euler {
    pub before: Complex64,
    /// The rotation is real, and proportional to `[[1, -tan], [tan, 1]]`.
    pub tan: f64,
    /// Maps basis states to basis states.
    pub after: Matrix2,
}

impl Euler {
    /// Rotations nearer than this to a quarter turn become a NOT and a small rotation, which bounds their tangents.
    const MIN_COSINE: f64 = 1.0 / 256.0;

    /// `unitary` must have no negligible entry.
    pub fn new(unitary: &Matrix2) -> Self {
        let flipped = unitary[0][0].norm_sqr() < Self::MIN_COSINE * Self::MIN_COSINE;
        let [upper, lower] = if flipped { [unitary[1], unitary[0]] } else { *unitary };
        // The phases are taken so that rounding in a tiny sine stays as small as the sine.
        let (mut tan, mut bottom) = (modulus(lower[0]) / modulus(upper[0]), unit(lower[0]));
        let mut before = unit(lower[1]) * bottom.conj();
        if before.re < 0.0 {
            (before, bottom, tan) = (-before, -bottom, -tan);
        }
        let [upper, lower] = diagonal(unit(upper[0]), bottom);
        Self { before, tan, after: if flipped { [lower, upper] } else { [upper, lower] } }
    }
}
