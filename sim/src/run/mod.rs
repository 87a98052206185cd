//! Running a circuit: from settings to results, on all ranks alike.

mod branch;
mod capacity;
mod counts;
mod draws;
mod duplicate;
mod explore;
mod files;
mod forecast;
mod hardware;
mod job;
mod keys;
mod outcome;
mod readout;
mod simulator;
mod sink;
mod start;
mod tuning;

pub use counts::Counts;
pub use forecast::Forecast;
pub use outcome::{Outcome, StandardErrors};
pub use simulator::Simulator;
pub use sink::abandon_saves;
pub use tuning::Tuning;
