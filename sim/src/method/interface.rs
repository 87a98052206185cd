//! What `run` and a method know of each other.

use num_complex::Complex64;
use rand_chacha::ChaCha8Rng;

use crate::circuit::{Gate, QubitValue, Step};
use crate::matrix::{Matrix2, Matrix4};
use crate::state::Sample;
use crate::{Error, PauliString};

/// A Pauli string with a real coefficient.
pub(crate) type WeightedString<'a> = (f64, &'a PauliString);

/// What will be read from the state after a batch. The less that is, the more work the batch can leave out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readout {
    /// Nothing, so gates may be kept back to be merged with those of the next batch.
    Nothing,
    /// Only probabilities in the computational basis, and no batch follows.
    Probabilities,
    Everything,
}

/// Translates the steps along one branch of a circuit into batches. It is cloned where the branch forks.
pub(crate) trait Compiler: Clone + Sync {
    type Batch: Clone + Sync;

    /// Rewrites a list of steps into an equivalent one that suits this method, before any of them is compiled.
    fn simplify(&self, steps: &mut [Step]);

    fn gate(&mut self, gate: &Gate);

    /// Applies a one-qubit unitary that is no gate of the circuit: a Pauli error, or the X of a reset.
    fn unitary(&mut self, qubit: u32, matrix: &Matrix2);

    /// Applies a Kraus operator on one or two qubits, which multiplies the squared norm by a factor within `bounds`.
    fn kraus(&mut self, qubits: &[u32], operator: &Matrix4, bounds: [f64; 2]);

    /// Multiplies the state by `exp(i × angle)`.
    fn global_phase(&mut self, angle: f64);

    /// Announces that `qubit` is about to be measured or reset. Returns its value, if that is certain.
    fn prepare_measurement(&mut self, qubit: u32) -> Option<bool>;

    /// The value of `qubit` after the latest batch, if that is certain. Only other qubits are sampled.
    fn known_value(&self, qubit: u32) -> Option<bool>;

    /// Projects the state on these outcomes, whose part of it has this squared norm, and normalises it.
    fn collapse(&mut self, outcomes: &[QubitValue], squared_norm: f64);

    /// Whether a collapse of `qubits` would leave a basis state, so that later batches need nothing of the present one.
    fn collapses_fully(&self, qubits: &[u32]) -> bool;

    /// Whether `gate` would enlarge the state at such a cost that it should wait for a collapse that is due anyway.
    fn is_costly_before_collapse(&self, gate: &Gate) -> bool;

    /// Ends a batch, which holds what has been compiled since the previous one.
    fn take_batch(&mut self, readout: Readout) -> Self::Batch;
}

/// Holds one state. If ranks share it, they all make the same calls and get the same results.
///
/// A reading takes the compiler that made the last batch, which knows how the state encodes the qubits. Its `qubits`
/// have no [known value](Compiler::known_value), and the first of them is the highest bit of an outcome.
pub(crate) trait Backend<C: Compiler> {
    /// A saved copy of the state.
    type Checkpoint;

    /// Returns to the run's initial state.
    fn reset(&mut self) -> Result<(), Error>;

    /// `progress` is told now and then which fraction of the batch is done.
    fn apply(&mut self, batch: &C::Batch, progress: &dyn Fn(f64)) -> Result<(), Halt>;

    /// How many checkpoints can exist at once.
    fn max_checkpoints(&self) -> usize;

    /// Copies the state, unless memory is short.
    fn checkpoint(&mut self) -> Result<Option<Self::Checkpoint>, Error>;

    fn restore(&mut self, checkpoint: &Self::Checkpoint) -> Result<(), Error>;

    /// Restores a checkpoint that is not needed again, which takes no copying.
    fn restore_and_free(&mut self, checkpoint: Self::Checkpoint);

    /// Draws `shots` outcomes, and leaves the state as it is. The samples are distinct and ascending.
    fn sample(&mut self, compiler: &C, qubits: &[u32], shots: u64, random: ChaCha8Rng) -> Result<Vec<Sample>, Error>;

    /// The probability of every outcome.
    fn probabilities(&mut self, compiler: &C, qubits: &[u32]) -> Result<Vec<f64>, Error>;

    /// Up to `count` outcomes with their probabilities, descending.
    fn most_likely(&mut self, compiler: &C, qubits: &[u32], count: usize) -> Result<Vec<(u64, f64)>, Error>;

    /// The expectation of each term, and the squared norm of the state, which Kraus operators move away from 1.
    fn expectations(&mut self, compiler: &C, terms: &[WeightedString]) -> Result<(Vec<f64>, f64), Error>;

    /// The amplitudes of these basis states, in which qubit 0 is the lowest bit.
    fn amplitudes(&mut self, compiler: &C, indices: &[u64]) -> Result<Vec<Complex64>, Error>;

    /// Writes the state to the run's file, if it has one.
    fn save(&mut self, compiler: &C) -> Result<(), Error>;

    /// The derivatives of the sum of `terms` by all parameters, for a circuit of one batch. It destroys the state.
    fn gradient(&mut self, compiler: &C, terms: &[WeightedString], parameters: usize) -> Result<Vec<f64>, Error>;
}

/// Why a backend stopped.
pub(crate) enum Halt {
    /// A branch needs to store this many qubits, for which there is no room. The method starts again with more.
    TooNarrow(u32),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// What a method must know of a run to decide where its states go.
#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub qubits: usize,
    pub shots: u64,
    /// Whether the shots divide among several branches.
    pub forks: bool,
    pub noisy: bool,
    pub gradient: bool,
}

/// One worker's part of a circuit's branches, when each worker has whole states of its own.
///
/// The workers do not communicate. All follow the branches with many shots, in the same order, and number the pieces of
/// work that they meet: branches with few shots, and the ends of the others. Those go to the workers round-robin.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    /// This worker takes the pieces whose number is `worker` modulo `workers`.
    pub worker: u64,
    pub workers: u64,
    /// The most shots of a branch that a single worker follows.
    pub few_shots: u64,
}

impl Share {
    pub const ALL: Self = Self { worker: 0, workers: 1, few_shots: 0 };
}

/// What `run` does with a backend. The method makes one or several, of a type that depends on the device.
pub(crate) trait Task<C: Compiler>: Sync {
    type Output: Send;

    fn run(&self, backend: impl Backend<C>, share: Share) -> Result<Self::Output, Halt>;

    /// Combines the outputs of the workers of all ranks, given this rank's. It is collective.
    fn combine(&self, outputs: Vec<Self::Output>) -> Result<Self::Output, Error>;
}
