//! What a kind of processor must be able to do to the amplitudes that a rank holds.

use std::io;

use num_complex::Complex64;

use super::environment::Environment;
use super::pauli::Traversal;
use crate::Error;
use crate::bits::{bit, low, mask_of, ones};
use crate::lower::Op;
use crate::plan::{Exchange, Layout, Pass};

/// With a team, all its ranks make the same calls. Sums are this rank's part, of amplitudes that include the gain.
pub(crate) trait Engine {
    /// This rank's amplitudes of one state.
    type Memory;

    fn env(&self) -> &Environment<'_>;

    /// Memory for a state of `width` positions. Its contents are arbitrary unless it is `zeroed`.
    fn allocate(&self, width: u32, zeroed: bool) -> Result<Self::Memory, Error>;

    /// Grows a state that this rank holds whole to `width` positions.
    fn widen(&self, memory: &mut Self::Memory, width: u32) -> Result<(), Error>;

    /// Writes the amplitudes 1, 0, 0, … to the first run, which is all that is stored of |0…0>.
    fn write_ground_state(&self, memory: &mut Self::Memory) -> Result<(), Error>;

    fn copy(&self, from: &Self::Memory, to: &mut Self::Memory) -> Result<(), Error>;

    /// Applies `ops` one by one and updates the layout and the gain, if the state is so small that planning would take
    /// longer. Returns whether it did.
    fn apply_unplanned(&self, _memory: &mut Self::Memory, _ops: &[Op], _layout: &mut Layout, _gain: &mut f64) -> bool {
        false
    }

    fn pass(&self, memory: &mut Self::Memory, pass: &Pass) -> Result<(), Error>;

    /// Runs `exchange`, and then the `next` pass if one is given. That comes with its [`Environment::slicing`], and
    /// runs on each slice while the following one is in flight.
    fn exchange(&self, memory: &mut Self::Memory, exchange: &Exchange, next: Option<(&Pass, u64)>)
    -> Result<(), Error>;

    /// Runs a backward pass on a state and on its *adjoint state*, which began as the Hamiltonian times the final
    /// state. Adds the derivatives that the pass's probes read to `gradient`.
    fn adjoint_pass(&self, states: [&mut Self::Memory; 2], pass: &Pass, gradient: &mut [f64]) -> Result<(), Error>;

    /// The unnormalised probability of each outcome under the first condition, then under the second, and so on.
    fn probabilities(&self, memory: &mut Self::Memory, stored: u64, query: &Marginals) -> Result<Vec<f64>, Error>;

    /// Adds each term, times its factor and `state`, to `product`, if that is given. Otherwise it returns each term's
    /// sum, without the factor, in the order of the scans and their groups.
    fn traverse(
        &self,
        state: &mut Self::Memory,
        traversal: &Traversal,
        product: Option<&mut Self::Memory>,
    ) -> Result<Vec<f64>, Error>;

    /// The amplitudes at some offsets into this rank's memory.
    fn amplitudes(&self, memory: &Self::Memory, offsets: &[u64]) -> Result<Vec<Complex64>, Error>;

    /// Fills the positions `stored` with a state of `qubits` qubits. The inner result is this rank's alone.
    fn load(&self, memory: &mut Self::Memory, stored: u64, qubits: u32, read: Read) -> Result<io::Result<()>, Error>;

    /// Writes the amplitudes that can differ from zero. The inner result is this rank's alone.
    fn store(&self, memory: &mut Self::Memory, order: &FileOrder, write: Write) -> Result<io::Result<()>, Error>;
}

/// Asks for the marginal distribution of the `measured` positions, under each of several conditions.
pub(crate) struct Marginals<'a> {
    /// The positions that the conditions fix.
    pub given: u64,
    /// For each condition, an index with its values at those positions.
    pub conditions: &'a [u64],
    /// The first is the most significant bit of an outcome.
    pub measured: &'a [u32],
}

impl Marginals<'_> {
    /// The outcome to which the amplitude at `index` belongs.
    pub fn outcome(&self, index: u64) -> usize {
        self.measured.iter().fold(0, |outcome, position| outcome << 1 | (index >> position & 1) as usize)
    }

    /// The lowest index that has this outcome.
    pub(super) fn index(&self, outcome: usize) -> u64 {
        mask_of(ones(outcome as u64).map(|place| self.measured[self.measured.len() - 1 - place as usize]))
    }
}

/// A *span*, what is read from a file or written to it at once, has 2^this amplitudes if it can. That is large enough
/// for a file system, and small enough for the cache.
pub(crate) const SPAN_BITS: u32 = 13;

/// Fills a span with a file's amplitudes from the given index on. It may use the bytes as a buffer.
pub(crate) type Read<'a> = &'a (dyn Fn(u64, &mut [Complex64], &mut Vec<u8>) -> io::Result<()> + Sync);
/// Writes a span to a file at the given index. The bytes are pairs of numbers in the state's precision.
pub(crate) type Write<'a> = &'a (dyn Fn(u64, &[u8]) -> io::Result<()> + Sync);

/// How stored amplitudes map to those of a file, whose index has bit `q` for qubit `q` of the circuit.
#[derive(Clone, Copy)]
pub(crate) struct FileOrder {
    pub(super) qubit_at: [u32; 64],
    /// The number of qubits below the first that is at a global position.
    pub(super) local_qubits: u32,
    /// The positions that hold qubits.
    pub quantum: u64,
    /// The qubits that have no position, and are in the basis state 1.
    pub classical: u64,
    /// The global phase divided by the gain.
    pub factor: Complex64,
}

impl FileOrder {
    /// The qubits at these positions.
    pub fn qubits(&self, positions: u64) -> u64 {
        mask_of(ones(positions).map(|position| self.qubit_at[position as usize]))
    }

    /// The positions that hold `qubits`.
    pub fn positions(&self, qubits: u64) -> u64 {
        mask_of(ones(self.quantum).filter(|&position| self.qubits(bit(position)) & qubits != 0))
    }

    /// The qubits that vary within a span: the lowest, at most `most`, of which none is global.
    pub fn span(&self, most: u32) -> u64 {
        low(self.local_qubits.min(most))
    }
}
