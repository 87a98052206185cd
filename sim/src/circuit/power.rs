//! Powers of a gate. A fractional power takes the principal branch: eigenvalues have phases in (−π, π].

use std::f64::consts::{PI, TAU};

use num_complex::Complex64;

use super::classical::Real;
use super::limits::{Budget, POWER_QUBITS};
use super::step::{NO_TARGET, invert};
use super::{Fallible, Gate, Matrix2, QubitValue, invalid};
use crate::matrix::{IDENTITY, adjoint, basis_along, diagonal, distance, product, tabulate};

/// The rounding in a matrix, as a fraction of its distance from the identity, so that a tiny angle is never taken for
/// rounding. Dropping it keeps diagonal and permuting gates recognisable.
const ROUNDING: f64 = 1e-15;
/// A phase this close to −π is π, which rounding has pushed across the branch cut.
const CUT_ROUNDING: f64 = 1e-12;
/// Jacobi's method converges quadratically, in about ten sweeps at the widest.
const MAX_SWEEPS: usize = 100;

/// Replaces the gates by the power of their product. Returns false, having done nothing, for an integer power that is
/// better made by repeating them.
pub(super) fn raise_as_matrix(gates: &mut Vec<Gate>, exponent: &Real, budget: &mut Budget) -> Fallible<bool> {
    let whole = exponent.is_constant_integer();
    if gates.is_empty() || (whole && exponent.value.abs() <= 1.0) {
        return Ok(gates.is_empty());
    }
    if let Some(gate) = merge(gates) {
        *gates = vec![raise_single(gate, exponent)?];
        return budget.elements(8).map(|()| true);
    }
    let mut qubits: Vec<u32> = gates.iter().flat_map(Gate::qubits).filter(|&qubit| qubit != NO_TARGET).collect();
    qubits.sort_unstable();
    qubits.dedup();
    let constant = exponent.slopes().is_empty() && gates.iter().all(|gate| gate.derivatives.is_empty());
    let narrow = qubits.len() <= POWER_QUBITS;
    // Repeating keeps the gates' structure, so the matrix serves a whole power only where it is far shorter.
    let far_shorter = || exponent.value.abs() * gates.len() as f64 > (64 << (2 * qubits.len())) as f64;
    if whole && !(constant && narrow && far_shorter()) {
        return Ok(false);
    }
    if !narrow {
        let width = qubits.len();
        return Err(invalid!("a fractional power is limited to gates on {POWER_QUBITS} qubits; this one has {width}"));
    }
    if !constant {
        return Err(invalid!("derivatives cannot be taken through a fractional power of a gate on several qubits"));
    }
    let size = 1 << qubits.len();
    budget.work((gates.len() + 16 * size) * size * size)?;
    *gates = Spectrum::of(Square::of(gates, &qubits))?.power(exponent.value).into_gates(&qubits);
    budget.steps(gates.len()).map(|()| true)
}

/// The product of the gates, if they share their target and controls.
fn merge(gates: &[Gate]) -> Option<Gate> {
    let model = gates.iter().find(|gate| gate.target != NO_TARGET).unwrap_or(&gates[0]);
    let mut merged = Gate { controls: model.controls.clone(), ..Gate::uncontrolled(IDENTITY, model.target) };
    for gate in gates {
        if ![model.target, NO_TARGET].contains(&gate.target) || gate.controls != model.controls {
            return None;
        }
        let earlier = merged.matrix;
        merged.map(|matrix| product(&gate.matrix, matrix));
        for (parameter, derivative) in &gate.derivatives {
            merged.add_derivative(*parameter, 1.0, &product(derivative, &earlier));
        }
    }
    Some(merged)
}

fn raise_single(mut gate: Gate, exponent: &Real) -> Fallible<Gate> {
    let k = exponent.value;
    let spectrum = Spectrum::of(Square(gate.matrix.iter().map(|row| row.to_vec()).collect()))?;
    let (basis, phases) = (spectrum.vectors.block(0, 1), [0, 1].map(|index| TAU * spectrum.turns[index]));
    let from_eigenbasis = |matrix: Matrix2| product(&product(&basis, &matrix), &adjoint(&basis));
    // Daleckii and Krein: in the eigenbasis, a derivative is scaled by divided differences of z ↦ z^k.
    let divided_difference = |row: usize, column: usize| {
        // A whole power has no branch cut, so it takes the shorter way round, on which the quotient is accurate.
        let gap = phases[row] - phases[column];
        let half = if k.fract() == 0.0 && gap.abs() > PI { gap - TAU.copysign(gap) } else { gap } / 2.0;
        Complex64::cis((k - 1.0) * (phases[column] + half))
            * if half == 0.0 { k } else { (k * half).sin() / half.sin() }
    };
    for (_, derivative) in &mut gate.derivatives {
        let inner = product(&product(&adjoint(&basis), derivative), &basis);
        *derivative = from_eigenbasis(tabulate(|row, column| inner[row][column] * divided_difference(row, column)));
    }
    let rate = |phase: f64| Complex64::I * phase * Complex64::cis(k * phase);
    for &(parameter, slope) in exponent.slopes() {
        gate.add_derivative(parameter, slope, &from_eigenbasis(diagonal(rate(phases[0]), rate(phases[1]))));
    }
    gate.matrix = spectrum.power(k).block(0, 1);
    Ok(gate)
}

/// A dense square matrix, by rows.
struct Square(Vec<Vec<Complex64>>);

impl Square {
    fn identity(size: usize) -> Self {
        Self::tabulate(size, |row, column| f64::from(row == column).into())
    }

    fn tabulate(size: usize, entry: impl Fn(usize, usize) -> Complex64) -> Self {
        Self((0..size).map(|row| (0..size).map(|column| entry(row, column)).collect()).collect())
    }

    /// The size of the rounding in a unitary's entries off its diagonal.
    fn rounding(&self) -> f64 {
        let distances = self.0.iter().enumerate().flat_map(|(index, row)| {
            row.iter().enumerate().map(move |(column, entry)| (entry - f64::from(column == index)).norm())
        });
        ROUNDING * distances.fold(0.0, f64::max).clamp(1e-100, 1.0)
    }

    /// The product of the gates. `qubits` is sorted, and `qubits[0]` is the lowest bit of an index.
    fn of(gates: &[Gate], qubits: &[u32]) -> Self {
        let mask = |qubit: u32| 1 << qubits.binary_search(&qubit).unwrap_or(0);
        let mut square = Self::identity(1 << qubits.len());
        for gate in gates {
            let target = mask(gate.target);
            for row in (0..square.0.len()).filter(|row| row & target == 0) {
                if gate.controls.iter().all(|control| (row & mask(control.qubit) != 0) == control.value) {
                    square.mix_rows(row, row | target, &gate.matrix);
                }
            }
        }
        square
    }

    /// The entries in rows and columns `p` and `q`.
    fn block(&self, p: usize, q: usize) -> Matrix2 {
        tabulate(|row, column| self.0[[p, q][row]][[p, q][column]])
    }

    /// Multiplies from the left by `matrix`, acting on rows `p` and `q`.
    fn mix_rows(&mut self, p: usize, q: usize, matrix: &Matrix2) {
        for column in 0..self.0.len() {
            let (a, b) = (self.0[p][column], self.0[q][column]);
            [self.0[p][column], self.0[q][column]] = matrix.map(|row| row[0] * a + row[1] * b);
        }
    }

    /// Multiplies from the right by `matrix`, acting on columns `p` and `q`.
    fn mix_columns(&mut self, p: usize, q: usize, matrix: &Matrix2) {
        for row in &mut self.0 {
            (row[p], row[q]) =
                (row[p] * matrix[0][0] + row[q] * matrix[1][0], row[p] * matrix[0][1] + row[q] * matrix[1][1]);
        }
    }

    /// Reduces a unitary to the identity by Givens rotations between neighbours in Gray code order. Those differ in
    /// one qubit, so each rotation is a gate controlled on all the others.
    fn into_gates(mut self, qubits: &[u32]) -> Vec<Gate> {
        let (size, rounding) = (self.0.len(), self.rounding());
        let gray = |index: usize| index ^ (index >> 1);
        let mut gates = Vec::new();
        for column in 0..size - 1 {
            for row in (column + 1..size).rev() {
                let (p, q) = (gray(row - 1), gray(row));
                let (a, b) = (self.0[p][gray(column)], self.0[q][gray(column)]);
                let norm = a.norm().hypot(b.norm());
                let rotation = if column == size - 2 {
                    adjoint(&self.block(p, q))
                } else if b.norm() > rounding || row == column + 1 {
                    [[a.conj() / norm, b.conj() / norm], [-b / norm, a / norm]]
                } else {
                    continue;
                };
                if distance(&rotation, &IDENTITY) <= rounding {
                    continue;
                }
                self.mix_rows(p, q, &rotation);
                let (target, flip) = ((p ^ q).ilog2() as usize, usize::from(p > q));
                let mut gate =
                    Gate::uncontrolled(tabulate(|row, column| rotation[row ^ flip][column ^ flip]), qubits[target]);
                let others = qubits.iter().enumerate().filter(|&(bit, _)| bit != target);
                gate.controls = others.map(|(bit, &qubit)| QubitValue { qubit, value: p >> bit & 1 == 1 }).collect();
                gates.push(gate);
            }
        }
        invert(&mut gates);
        gates
    }
}

/// A unitary as `vectors × diag(exp(2πi × turns)) × vectors†`.
struct Spectrum {
    vectors: Square,
    turns: Vec<f64>,
}

impl Spectrum {
    /// Jacobi's method for normal matrices.
    fn of(mut unitary: Square) -> Fallible<Self> {
        let (size, rounding) = (unitary.0.len(), unitary.rounding());
        // Subtracting the identity changes no eigenvector, and keeps its rounding from swamping a small angle.
        (0..size).for_each(|index| unitary.0[index][index] -= 1.0);
        let mut vectors = Square::identity(size);
        for sweep in 1..=MAX_SWEEPS {
            let mut largest = 0.0f64;
            for (p, q) in (0..size).flat_map(|q| (0..q).map(move |p| (p, q))) {
                let block = unitary.block(p, q);
                let off_diagonal = block[0][1].norm().max(block[1][0].norm());
                largest = largest.max(off_diagonal);
                if off_diagonal > rounding {
                    let rotation = most_diagonalising(&block);
                    unitary.mix_rows(p, q, &adjoint(&rotation));
                    unitary.mix_columns(p, q, &rotation);
                    vectors.mix_columns(p, q, &rotation);
                }
            }
            // Where gates cancel to nearly the identity, their rounding remains, and no basis makes that diagonal.
            if largest < 1e3 * if sweep < MAX_SWEEPS { rounding } else { ROUNDING } {
                let turns = (0..size).map(|index| principal_turns(unitary.0[index][index] + 1.0, rounding)).collect();
                return Ok(Self { vectors, turns });
            }
        }
        Err(invalid!("the eigenvalues of this gate could not be found, so it cannot be raised to a power"))
    }

    fn power(&self, exponent: f64) -> Square {
        let turns = self.turns.iter().map(|turns| exponent * turns);
        let changes: Vec<_> = turns.map(|turns| Complex64::cis(TAU * (turns - turns.round())) - 1.0).collect();
        let rounding = ROUNDING * changes.iter().map(|change| change.norm()).fold(0.0, f64::max).min(1.0);
        let clean = |part: f64| if part.abs() < rounding { 0.0 } else { part };
        let rows = &self.vectors.0;
        Square::tabulate(rows.len(), |row, column| {
            let terms = rows[row].iter().zip(&rows[column]).zip(&changes).map(|((a, b), change)| a * change * b.conj());
            let sum = terms.sum::<Complex64>() + f64::from(row == column);
            Complex64::new(clean(sum.re), clean(sum.im))
        })
    }
}

/// The phase of an eigenvalue as a fraction of a turn. One well within `rounding` of a short binary fraction is taken
/// to be that, so that a power of a gate such as X or T is exact.
fn principal_turns(eigenvalue: Complex64, rounding: f64) -> f64 {
    const FRACTIONS: f64 = (1 << 24) as f64;
    let phase = eigenvalue.arg();
    let turns = if phase < CUT_ROUNDING - PI { phase + TAU } else { phase } / TAU;
    let nearest = (turns * FRACTIONS).round() / FRACTIONS;
    if TAU * (turns - nearest).abs() < rounding / 3.0 { nearest } else { turns }
}

/// The change of basis that moves the most weight onto the diagonal of `block`.
///
/// Without its trace the block is `v · σ` for a complex vector `v`. The best axis is the long one of the ellipse that
/// `Re(exp(iα) v)` draws, and the rotation turns that axis to z.
fn most_diagonalising(block: &Matrix2) -> Matrix2 {
    let v = [block[0][1] + block[1][0], Complex64::I * (block[0][1] - block[1][0]), block[0][0] - block[1][1]];
    let turn = Complex64::cis(-v.iter().map(|part| part * part).sum::<Complex64>().arg() / 2.0);
    basis_along(v.map(|part| (turn * part).re))
}
