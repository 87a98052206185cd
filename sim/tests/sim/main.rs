//! The simulator's tests, in one binary so that they link once.

mod builder;
mod gates;
mod observable;
mod qasm;
mod qasm_errors;
mod qasm_fuzz;
mod reference;
