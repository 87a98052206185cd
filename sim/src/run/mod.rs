//! Running a circuit, from settings to results, on all ranks alike.
//!
//! Measurement, branching, noise and readout are here, once for every method. `job` starts a run, `branch` feeds the
//! circuit's steps to the method, `explore` visits the branches and `readout` reads their results.

mod branch;
mod counts;
mod explore;
mod job;
mod keys;
mod outcome;
mod random;
mod readout;
mod settings;
mod simulator;

pub use counts::Counts;
pub use outcome::{Outcome, StandardErrors};
pub use simulator::Simulator;
