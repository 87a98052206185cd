//! A distributed quantum state-vector simulator.
