//! A distributed quantum state-vector simulator.

pub mod circuit;
pub mod observable;
mod qasm;
