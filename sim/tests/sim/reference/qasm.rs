//! Prints the reference's circuits as OpenQASM. Every number has enough digits to be read back exactly.

use std::fmt::{Display, Formatter, Result};

use super::{Angle, Circuit, Condition, Gate, Statement};

impl Circuit {
    /// The circuit as the product reads it.
    pub fn parsed(&self) -> allhands_sim::Circuit {
        allhands_sim::Circuit::from_qasm(&self.to_string()).unwrap()
    }
}

fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

impl Display for Circuit {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        writeln!(f, "OPENQASM 3.0;\ninclude \"stdgates.inc\";\nqubit[{}] q;", self.qubits())?;
        (0..self.parameters).try_for_each(|number| writeln!(f, "input float p{number};"))?;
        self.registers.iter().enumerate().try_for_each(|(number, bits)| writeln!(f, "bit[{bits}] c{number};"))?;
        writeln!(f, "{}", joined(&self.statements, "\n"))
    }
}

impl Display for Statement {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Gate(gate) => write!(f, "{gate}"),
            Self::Repeat(times, motif) => write!(f, "for int turn in [1:{times}] {{\n  {}\n}}", joined(motif, "\n  ")),
            Self::Measure(qubit, (register, index)) => write!(f, "c{register}[{index}] = measure q[{qubit}];"),
            Self::Reset(qubit) => write!(f, "reset q[{qubit}];"),
            Self::If(condition, body) => write!(f, "if ({condition}) {{ {} }}", joined(body, " ")),
        }
    }
}

impl Display for Condition {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match *self {
            Self::Bit((register, index), value) => write!(f, "c{register}[{index}] == {value}"),
            Self::Equals(register, value) => write!(f, "c{register} == {value}"),
        }
    }
}

impl Display for Gate {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (qubits, values): (Vec<usize>, Vec<bool>) = self.controls.iter().copied().unzip();
        match (&values[..], self.name) {
            ([true], "x" | "y" | "z" | "h" | "sx" | "p" | "rx" | "ry" | "rz" | "swap") => write!(f, "c")?,
            ([true, true], "x") => write!(f, "cc")?,
            _ => values.iter().try_for_each(|&value| f.write_str(if value { "ctrl @ " } else { "negctrl @ " }))?,
        }
        write!(f, "{}", self.name)?;
        if !self.angles.is_empty() {
            write!(f, "({})", joined(&self.angles, ", "))?;
        }
        write!(f, " {};", joined(qubits.iter().chain(&self.targets).map(|qubit| format!("q[{qubit}]")), ", "))
    }
}

impl Display for Angle {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        if let Some(parameter) = self.parameter {
            write!(f, "{:?} * p{parameter} + ", self.slope)?;
        }
        write!(f, "{:?}", self.constant)
    }
}
