//! The simulator's tests, in one binary so that they link once.

mod branching;
mod builder;
#[cfg(feature = "cli")]
mod command;
mod communicators;
mod deep;
mod forecast;
mod gates;
#[cfg(feature = "cuda")]
mod gpu;
mod gradient;
#[cfg(all(feature = "cli", feature = "mpi"))]
mod hosts;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod interrupted_saves;
mod noise;
mod observable;
mod qasm;
mod qasm_errors;
mod qasm_fuzz;
mod random;
mod reference;
mod rounding;
mod state_files;
mod unitary;
