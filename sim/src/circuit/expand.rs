//! Turns a call of a gate into controlled 2×2 unitaries.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::classical::{Real, Value};
use super::limits::EXPONENT;
use super::marks::Mark;
use super::modifier::{self, Modifier, NO_TARGET};
use super::program::{Body, Definition, Op, check_distinct};
use super::{Cursor, Fault, Gate, Step, invalid};

type Angles = SmallVec<Real, 4>;

impl Cursor<'_> {
    pub(super) fn call_fixed_gate(
        &mut self,
        gate: usize,
        angles: usize,
        qubits: usize,
        steps: &mut Vec<Step>,
    ) -> Result<(), Fault> {
        let program = self.program;
        let definition = &program.gates[gate];
        let angles: Angles = program.angle_pool[angles..][..definition.angles].iter().map(|&x| x.into()).collect();
        let qubits = &program.qubit_pool[qubits..][..definition.qubits];
        self.call(definition, &[], &angles, qubits, steps)
    }

    /// Calls a gate once, or once for each position of the registers among its operands.
    pub(super) fn call_gate(
        &mut self,
        gate: usize,
        modifiers: &[Modifier],
        operands: usize,
        steps: &mut Vec<Step>,
    ) -> Result<(), Fault> {
        let definition = &self.program.gates[gate];
        let powers = modifiers.iter().filter(|modifier| matches!(modifier, Modifier::Power)).count();
        let controls: usize = modifiers.iter().map(Modifier::controls).sum();
        let first_operand = self.stack.len() - operands;
        let first_number = first_operand - definition.angles - powers;
        let numbers: Angles =
            self.stack[first_number..first_operand].iter().map(Value::finite).collect::<Result<_, _>>()?;
        let used = first_operand..first_operand + controls + definition.qubits;

        let mut qubits = SmallVec::<u32, 4>::new();
        for position in 0..broadcast_width(&self.stack[used.clone()])? {
            self.budget.work(operands + modifiers.len())?;
            qubits.clear();
            for operand in &self.stack[used.clone()] {
                let choices = operand.as_slice();
                qubits.push(choices[position.min(choices.len() - 1)].qubit()?);
            }
            check_distinct(&definition.name, &qubits)?;
            self.call(definition, modifiers, &numbers, &qubits, steps)?;
        }
        self.stack.truncate(first_number);
        Ok(())
    }

    /// One call on single qubits. The modifiers' exponents come before the angles, and their controls before the rest.
    fn call(
        &mut self,
        definition: &Definition,
        modifiers: &[Modifier],
        numbers: &[Real],
        qubits: &[u32],
        steps: &mut Vec<Step>,
    ) -> Result<(), Fault> {
        let (exponents, angles) = numbers.split_at(numbers.len() - definition.angles);
        let (controls, targets) = qubits.split_at(qubits.len() - definition.qubits);
        let (start, first_mark, outer_controls) = (self.expansion.len(), self.marks.len(), self.marker.controls.len());
        self.marker.controls.extend(controls);
        let name = self.marker.name(definition);
        self.marker.active &= name.is_none();
        let outer_exponent = std::mem::replace(&mut self.exponent, 1.0);
        self.expand(definition, angles, targets, steps)?;
        if !modifiers.is_empty() {
            self.exponent *= exponents.iter().map(|exponent| exponent.value.abs().max(1.0)).product::<f64>();
            if self.exponent > EXPONENT as f64 {
                let power = self.exponent;
                return Err(invalid!(
                    "a power of {power:e} is past the limit of {EXPONENT}; rounding would decide its result"
                ));
            }
            let mut gates = self.expansion.split_off(start);
            let mut marks = self.marks.drain(first_mark..).map(|mark| mark.moved(start, 0)).collect();
            modifier::apply(&mut gates, &mut marks, modifiers, exponents, controls, &mut self.budget)?;
            self.expansion.append(&mut gates);
            self.marks.extend(marks.iter().map(|mark| mark.moved(0, start)));
        }
        self.exponent = self.exponent.max(outer_exponent);
        if let Some(name) = name {
            self.marker.active = true;
            self.mark(name, start, targets)?;
        }
        self.marker.controls.truncate(outer_controls);
        // Until the outermost gate ends, its modifiers may still rewrite the expansion.
        if self.gate_depth == 0 {
            self.flush(steps);
        }
        Ok(())
    }

    /// Marks the expansion from `start` on as one call.
    fn mark(&mut self, name: &Arc<str>, start: usize, targets: &[u32]) -> Result<(), Fault> {
        let qubits: SmallVec<_, _> = self.marker.controls.iter().chain(targets).copied().collect();
        self.budget.work(qubits.len())?;
        if !qubits.is_empty() {
            self.marks.push(Mark { gates: start..self.expansion.len(), name: name.clone(), qubits });
        }
        Ok(())
    }

    /// Recurses as deep as gate definitions nest, which the parser has bounded. Gate bodies cannot read measured bits,
    /// so they never stop half way.
    fn expand(
        &mut self,
        definition: &Definition,
        angles: &[Real],
        qubits: &[u32],
        steps: &mut Vec<Step>,
    ) -> Result<(), Fault> {
        self.budget.elements(angles.iter().map(|angle| angle.slopes().len()).sum())?;
        let start = self.expansion.len();
        match &definition.body {
            Body::Library(gate) => gate.expand(angles, qubits, &mut self.expansion),
            Body::Matrix(matrix) => self.expansion.push(Gate::plain(**matrix, qubits[0])),
            Body::Defined(routine) => {
                self.stack.extend(angles.iter().cloned().map(Value::Real));
                self.stack.extend(qubits.iter().copied().map(Value::Qubit));
                self.enter(*routine, self.address)?;
                self.gate_depth += 1;
                while !matches!(self.program.code[self.address], Op::Return) {
                    self.execute(steps)?;
                }
                self.gate_depth -= 1;
                return self.execute(steps);
            }
        }
        self.budget.steps(self.expansion.len() - start)
    }

    /// Moves the expansion and its marks to `steps`.
    pub(super) fn flush(&mut self, steps: &mut Vec<Step>) {
        let mut gates = self.expansion.drain(..).map(|gate| match gate.target {
            NO_TARGET => Step::Phase(gate.matrix[0][0].arg()),
            _ => Step::Gate(gate),
        });
        let mut done = 0;
        for Mark { gates: Range { end, .. }, name, qubits } in self.marks.drain(..) {
            steps.extend(gates.by_ref().take(end - done));
            steps.push(Step::Applied { name, qubits });
            done = end;
        }
        steps.extend(gates);
    }
}

/// The common size of the registers among `operands`. A register of one qubit counts as that qubit.
fn broadcast_width(operands: &[Value]) -> Result<usize, Fault> {
    operands.iter().map(|operand| operand.as_slice().len()).try_fold(1, |width, size| match (width, size) {
        (1, other) | (other, 1) => Ok(other),
        _ if width == size => Ok(width),
        _ => Err(invalid!("the registers in one gate must have the same size, but these have {width} and {size}")),
    })
}
