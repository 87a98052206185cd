//! What a kind of processor must be able to do to the amplitudes that a rank holds.

use std::io;

use num_complex::Complex64;

use super::{Environment, Order, Question, Read, Term, Write};
use crate::Error;
use crate::lower::Op;
use crate::plan::{Exchange, Layout, Pass};

/// With a team, all its ranks make the same calls. Sums are this rank's part, of amplitudes that include the gain.
pub(crate) trait Engine {
    /// This rank's amplitudes of one state.
    type Memory;

    fn env(&self) -> &Environment<'_>;

    /// Room for a state of `width` positions, holding nothing.
    fn allocate(&self, width: u32) -> Result<Self::Memory, Error>;

    /// Makes room for `width` positions in a state that this rank has whole.
    fn widen(&self, memory: &mut Self::Memory, width: u32) -> Result<(), Error>;

    /// Makes the first run that of |0…0>.
    fn write_ground_state(&self, memory: &mut Self::Memory) -> Result<(), Error>;

    fn copy(&self, from: &Self::Memory, to: &mut Self::Memory) -> Result<(), Error>;

    /// Applies `ops` without a plan if that is quicker, as [`Planner::plan`](crate::plan::Planner::plan) and its stages
    /// would, and tells whether it did.
    fn interpret(&self, _memory: &mut Self::Memory, _ops: &[Op], _layout: &mut Layout, _gain: &mut f64) -> bool {
        false
    }

    fn pass(&self, memory: &mut Self::Memory, pass: &Pass) -> Result<(), Error>;

    fn exchange(&self, memory: &mut Self::Memory, exchange: &Exchange) -> Result<(), Error>;

    /// Does both a slice at a time, computing on each while the next is in flight. `slicing` tells slices apart.
    fn exchange_beside_pass(
        &self,
        memory: &mut Self::Memory,
        exchange: &Exchange,
        pass: &Pass,
        slicing: u64,
    ) -> Result<(), Error>;

    /// The weight of each answer in each case, the answers varying fastest.
    fn weigh(&self, memory: &mut Self::Memory, stored: u64, question: &Question) -> Result<Vec<f64>, Error>;

    /// `<state|term|state>` for each term.
    fn expect(&self, memory: &mut Self::Memory, layout: &Layout, terms: &[Term]) -> Result<Vec<f64>, Error>;

    /// A new state in the same layout: the sum of the terms, each with its coefficient, times the state.
    fn image(
        &self,
        memory: &mut Self::Memory,
        layout: &Layout,
        terms: &[Term],
        coefficients: &[f64],
    ) -> Result<Self::Memory, Error>;

    /// Runs a backward pass on a state and its image, and adds what its probes read to `gradient`.
    fn undo(&self, memories: [&mut Self::Memory; 2], pass: &Pass, gradient: &mut [f64]) -> Result<(), Error>;

    /// The amplitudes at some offsets into this rank's memory.
    fn pick(&self, memory: &Self::Memory, offsets: &[u64]) -> Result<Vec<Complex64>, Error>;

    /// Fills the positions `stored` with a state of `qubits` qubits. The inner result is this rank's alone.
    fn load(&self, memory: &mut Self::Memory, stored: u64, qubits: u32, read: Read) -> Result<io::Result<()>, Error>;

    /// Writes the amplitudes that can differ from zero. The inner result is this rank's alone.
    fn store(&self, memory: &mut Self::Memory, order: &Order, write: Write) -> Result<io::Result<()>, Error>;
}
