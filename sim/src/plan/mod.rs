//! The plan: what to do to the state, as plain data that can be made without the state.
//!
//! Operations act on *slots*, the numbers that lowering gives to the qubits that need storage. A *position* is a bit of
//! the index under which an amplitude is stored, and a [`Layout`] says which slot is at which position. From the lowest
//! up, positions select a SIMD *lane*, a place in a *run* of contiguous memory, a run within a host (these three are
//! the *local* positions), and the host (the *global* positions).
//!
//! An operation *mixes* the slots across which it combines or moves amplitudes, and only *reads* those that control it.
//! Mixed slots must be local. An [`Exchange`] swaps global positions with local ones. A [`Pass`] visits the state once,
//! a *tile* at a time: it gathers the runs that differ only in the tile's positions into cache, makes its [`Sweep`]s
//! over them and puts them back.
//!
//! Rotations leave out their cosine, which saves multiplications but lengthens the state. The *gain* is the factor by
//! which the stored amplitudes therefore exceed the true ones.
//!
//! [`Planner::plan`] gets a schedule from `search`, which calls `passes` and through it `sweeps`, and then has `bind`
//! fill in the numbers.

mod bind;
mod costs;
mod geometry;
mod growth;
mod layout;
mod passes;
mod placement;
mod planner;
mod reverse;
mod schedule;
mod search;
mod stage;
mod sweeps;
mod tables;

pub(crate) use bind::MAX_GAIN;
pub(crate) use geometry::*;
pub(crate) use layout::Layout;
pub(crate) use planner::Planner;
pub(crate) use reverse::reverse;
pub(crate) use stage::*;
