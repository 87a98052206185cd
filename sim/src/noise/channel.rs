//! Noise channels, and what one of them does to one trajectory.
//!
//! Most shots are decided without looking at the state. Each Kraus operator has a *floor*, a probability that it has
//! in any state, and only a draw that lands above all the floors needs the state's own probabilities.

use num_complex::Complex64;

use crate::matrix::{
    IDENTITY, Matrix2, Matrix4, NOT, ONE, Y, Z, ZERO, add_scaled, adjoint, diagonal, modulus, product, side_by_side,
};

/// I, X, Y and Z, by the digits that name them in an outcome.
pub(crate) const PAULIS: [Matrix2; 4] = [IDENTITY, NOT, Y, Z];

/// The outcome of a shot that only the state can decide.
pub(crate) const DEPENDS_ON_STATE: u64 = u64::MAX;
/// An outcome has two bits per qubit, and must be far below [`DEPENDS_ON_STATE`].
pub(crate) const MAX_QUBITS: usize = 16;

/// The *outcome* of a channel is what it does in one shot. For Kraus operators that is an operator's index. Otherwise
/// it is a Pauli string, as one base-4 digit per qubit, the first qubit's the lowest. Any outcome but 0 is an *error*.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Channel {
    /// With this probability, the qubits are replaced by the maximally mixed state.
    Depolarizing(f64),
    /// Each error with its probability.
    Pauli {
        qubits: usize,
        errors: Vec<(u64, f64)>,
    },
    Kraus(Kraus),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Kraus {
    pub qubits: usize,
    /// By descending floor. Those on one qubit are extended by the identity.
    operators: Vec<Operator>,
}

#[derive(Clone, Debug, PartialEq)]
struct Operator {
    matrix: Matrix4,
    /// `matrix† · matrix`, whose expectation is the operator's probability.
    effect: Matrix4,
    /// Bounds on that probability, in any state.
    floor: f64,
    ceiling: f64,
}

/// Draws an index in proportion to its weight, given a uniform `fraction`. Rounding never selects a weight of zero.
pub(crate) fn pick(weights: impl Iterator<Item = f64> + Clone, fraction: f64) -> usize {
    let (mut left, mut chosen) = (fraction * weights.clone().sum::<f64>(), 0);
    for (index, weight) in weights.enumerate().filter(|(_, weight)| *weight > 0.0) {
        chosen = index;
        left -= weight;
        if left < 0.0 {
            break;
        }
    }
    chosen
}

impl Channel {
    /// How many qubits it acts on together, unless it takes any number.
    pub fn qubits(&self) -> Option<usize> {
        match self {
            Self::Depolarizing(_) => None,
            Self::Pauli { qubits, .. } | Self::Kraus(Kraus { qubits, .. }) => Some(*qubits),
        }
    }

    /// The probability of an error, or of a shot that the state must decide, when it acts on this many qubits.
    pub fn error_probability(&self, qubits: usize) -> f64 {
        match self {
            Self::Depolarizing(probability) => probability * (1.0 - 0.25_f64.powi(qubits as i32)),
            Self::Pauli { errors, .. } => errors.iter().map(|error| error.1).sum(),
            Self::Kraus(kraus) => 1.0 - kraus.operators[0].floor,
        }
    }

    /// The outcome of such a shot, for a uniform draw.
    pub fn error(&self, qubits: usize, draw: f64) -> u64 {
        match self {
            Self::Depolarizing(_) => 1 + (draw * ((1_u64 << (2 * qubits)) - 1) as f64) as u64,
            Self::Pauli { errors, .. } => errors[pick(errors.iter().map(|error| error.1), draw)].0,
            Self::Kraus(Kraus { operators, .. }) => {
                let floors = operators.iter().map(|operator| operator.floor);
                let undecided = 1.0 - floors.clone().sum::<f64>();
                // Floors that add up to 1 but for rounding leave nothing for the state to decide.
                match pick([if undecided > 1e-12 { undecided } else { 0.0 }].into_iter().chain(floors.skip(1)), draw) {
                    0 => DEPENDS_ON_STATE,
                    index => index as u64,
                }
            }
        }
    }
}

impl Kraus {
    /// How far the effects may be from adding up to the identity, to allow for entries typed to a few digits.
    const TOLERANCE: f64 = 1e-4;

    pub fn new(qubits: usize, matrices: impl IntoIterator<Item = Matrix4>) -> Result<Self, String> {
        let operator = |matrix: Matrix4| {
            let effect = product(&adjoint(&matrix), &matrix);
            // Gershgorin's bounds on the eigenvalues, which are exact for the diagonal effects of the usual channels.
            let sums = effect.map(|row| row.into_iter().map(modulus).sum::<f64>());
            let floor = (0..4).map(|row| 2.0 * effect[row][row].re - sums[row]).fold(1.0, f64::min).max(0.0);
            Operator { matrix, effect, floor, ceiling: sums.into_iter().fold(0.0, f64::max) }
        };
        let mut operators: Vec<_> = matrices.into_iter().map(operator).collect();
        operators.sort_by(|a, b| b.floor.total_cmp(&a.floor));
        for (row, column) in (0..4).flat_map(|row| (0..4).map(move |column| (row, column))) {
            let sum: Complex64 = operators.iter().map(|operator| operator.effect[row][column]).sum();
            if !(0.0..=Self::TOLERANCE).contains(&modulus(sum - f64::from(row == column))) {
                return Err(format!(
                    "the sum of K†K must be the identity, but its entry ({row}, {column}) is {sum:.6}"
                ));
            }
        }
        Ok(Self { qubits, operators })
    }

    pub fn amplitude_damping(probability: f64) -> Result<Self, String> {
        let operators =
            [diagonal(ONE, (1.0 - probability).sqrt().into()), [[ZERO, probability.sqrt().into()], [ZERO, ZERO]]];
        Self::new(1, operators.map(|operator| side_by_side(&operator, &IDENTITY)))
    }

    /// An operator, scaled so that the state keeps a norm near 1, and bounds on its factor on the squared norm.
    /// `squared_norm` is what the unscaled operator would leave. If that is unknown, its mean over all states serves.
    pub fn normalised_operator(&self, outcome: u64, squared_norm: Option<f64>) -> (Matrix4, [f64; 2]) {
        let Operator { matrix, effect, floor, ceiling } = &self.operators[outcome as usize];
        let mean = || (0..4).map(|index| effect[index][index].re / 4.0).sum();
        let scale = squared_norm.unwrap_or_else(mean).sqrt().recip();
        (matrix.map(|row| row.map(|entry| entry * scale)), [floor, ceiling].map(|bound| bound * scale * scale))
    }

    /// Each operator's probability, and the part of that above its floor. `paulis` has the expectation of each Pauli
    /// string on the channel's qubits, numbered as outcomes are.
    pub fn probabilities(&self, paulis: &[f64]) -> Vec<(f64, f64)> {
        let mut density = [[ZERO; 4]; 4];
        for (number, expectation) in paulis.iter().enumerate() {
            add_scaled(&mut density, expectation / 4.0, &side_by_side(&PAULIS[number & 3], &PAULIS[number >> 2]));
        }
        let chance = |operator: &Operator| {
            let probability: f64 =
                operator.effect.as_flattened().iter().zip(density.as_flattened()).map(|(e, d)| (e * d.conj()).re).sum();
            (probability, (probability - operator.floor).max(0.0))
        };
        self.operators.iter().map(chance).collect()
    }
}
