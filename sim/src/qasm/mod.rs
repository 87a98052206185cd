//! OpenQASM 2 and 3, compiled in one pass to the program of a [`Circuit`].
//!
//! There is no syntax tree. Each parsing method appends instructions to the program as it reads, and operations on
//! constants are folded at once. `statement` is where the parsing of every statement starts.

mod declaration;
mod expression;
mod flow;
mod gate;
mod lexer;
mod parser;
mod scope;
mod statement;
mod variable;

use std::path::Path;

use crate::circuit::{Circuit, CircuitError};
use parser::{CompilationUnit, read_source};

impl Circuit {
    /// Reads an OpenQASM 2 or 3 program. Its includes are looked for in the current folder.
    ///
    /// ```
    /// # use allhands_sim::circuit::Circuit;
    /// let circuit = Circuit::from_qasm("input float theta; qubit[2] q; ry(theta) q[0]; cx q[0], q[1];")?;
    /// assert_eq!((circuit.qubits(), circuit.parameters()), (2, &["theta".to_string()][..]));
    /// # Ok::<(), allhands_sim::circuit::CircuitError>(())
    /// ```
    pub fn from_qasm(source: &str) -> Result<Self, CircuitError> {
        Self::from_qasm_named(source, "<string>", ".")
    }

    /// Reads an OpenQASM 2 or 3 file. Its includes are looked for beside it.
    pub fn from_qasm_file(path: impl AsRef<Path>) -> Result<Self, CircuitError> {
        let path = path.as_ref();
        let source = read_source(path).map_err(CircuitError::new)?;
        Self::from_qasm_named(&source, &path.display().to_string(), path.parent().unwrap_or(path))
    }

    /// Reads a program that messages should call `name`, such as `<stdin>`, with its includes in `include_folder`.
    pub fn from_qasm_named(source: &str, name: &str, include_folder: impl AsRef<Path>) -> Result<Self, CircuitError> {
        let mut unit = CompilationUnit::default();
        unit.compile(source, name, include_folder.as_ref())?;
        let CompilationUnit { mut program, outputs, .. } = unit;
        if !outputs.is_empty() {
            program.registers = outputs;
        }
        if program.qubits == 0 && program.registers.iter().all(|&slot| program.globals[slot].as_slice().is_empty()) {
            return Err(CircuitError::new(format!("{name}: the program is empty; it has neither qubits nor bits")));
        }
        Ok(Self { program })
    }

    /// The value of a constant expression such as `pi / 4`, for a parameter that a user has typed. It is read as an
    /// angle is in OpenQASM 2, so `1/2` is 0.5 and `2^3` is 8.
    pub fn evaluate(expression: &str) -> Result<f64, CircuitError> {
        CompilationUnit::evaluate(expression)
    }
}
