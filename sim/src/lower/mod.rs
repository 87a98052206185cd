//! Lowering: from gates to the few [`Op`]s that the kernels run.
//!
//! A gate passes through these in turn:
//! 1. `ladders` folds the CX gates around a diagonal gate into that gate.
//! 2. `pairs` multiplies the gates on each pair of qubits together, and `multiplexed` looks for a cheap form of that.
//! 3. `wires` merges one-qubit gates, gives *slots* to the qubits that need storage, and makes the operations.
//! 4. `reversible` and `phases` remove rotations and phases that cancel among them.

mod decompose;
mod ladders;
mod multiplexed;
mod op;
mod pairs;
mod phases;
mod probe;
mod reversible;
mod tolerance;
mod wires;

pub(crate) use ladders::fold_ladders;
pub(crate) use op::{Batch, Op, Phase};
pub(crate) use pairs::Lowering;
pub(crate) use phases::drop_final_phases;
pub(crate) use probe::Overlap;
pub(crate) use wires::{MAX_SLOTS, Place, Wires};
