//! The results of a run.

use num_complex::Complex64;

use super::Counts;
#[cfg(doc)]
use super::Simulator;

/// The results of a run. What was not asked for is empty.
///
/// Everything but the counts is taken before the final measurements and without readout errors. Where the final state
/// depends on the shot, expectations, the energy and the marginal are means over the shots.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The seed that repeats this run.
    pub seed: u64,
    /// The shots by outcome. A circuit with no measurement is sampled on all its qubits.
    pub counts: Counts,
    /// One value for each [observed](Simulator::observe) string.
    pub expectations: Vec<f64>,
    /// The expectation of the [Hamiltonian](Simulator::hamiltonian).
    pub energy: Option<f64>,
    /// The uncertainty of those two and of the marginal, if they are means over two or more shots.
    pub standard_errors: Option<StandardErrors>,
    /// The [derivative](Simulator::gradient) by each of the circuit's parameters.
    pub gradient: Vec<f64>,
    /// The probability of each value of the [chosen qubits](Simulator::marginal), the first of which is the lowest bit.
    pub marginal: Vec<f64>,
    /// One value for each [requested](Simulator::amplitudes) basis state.
    pub amplitudes: Vec<Complex64>,
    /// The [most likely](Simulator::most_likely) count keys with their exact probabilities, descending.
    pub most_likely: Vec<(String, f64)>,
    /// The bytes of amplitudes that all ranks together sent in messages. Work in shared memory sends none.
    pub bytes_exchanged: u64,
}

/// The standard errors of the means in an [`Outcome`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StandardErrors {
    /// Of [`Outcome::expectations`].
    pub expectations: Vec<f64>,
    /// Of [`Outcome::energy`].
    pub energy: Option<f64>,
    /// Of [`Outcome::marginal`].
    pub marginal: Vec<f64>,
}
