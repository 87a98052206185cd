//! Turns a call of a gate into controlled 2×2 unitaries.

use smallvec::SmallVec;

use super::classical::{Real, Value};
use super::modifier::{self, Modifier, NO_TARGET};
use super::program::{Body, Definition, Op, check_distinct};
use super::{Cursor, Fault, Gate, Step, invalid};

type Angles = SmallVec<[Real; 4]>;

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
        self.expand(definition, &angles, qubits, steps)?;
        self.hand_out(definition, qubits, steps);
        Ok(())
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
        let (exponents, angles) = numbers.split_at(powers);
        let used = first_operand..first_operand + controls + definition.qubits;

        let mut qubits = SmallVec::<[u32; 4]>::new();
        for position in 0..broadcast_width(&self.stack[used.clone()])? {
            self.budget.work(operands + modifiers.len())?;
            qubits.clear();
            for operand in &self.stack[used.clone()] {
                let choices = operand.as_slice();
                qubits.push(choices[position.min(choices.len() - 1)].qubit()?);
            }
            check_distinct(&definition.name, &qubits)?;
            let start = self.expansion.len();
            self.expand(definition, angles, &qubits[controls..], steps)?;
            if !modifiers.is_empty() {
                let mut gates = self.expansion.split_off(start);
                modifier::apply(&mut gates, modifiers, exponents, &qubits[..controls], &mut self.budget)?;
                self.expansion.append(&mut gates);
            }
            self.hand_out(definition, &qubits, steps);
        }
        self.stack.truncate(first_number);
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

    /// Moves the expansion to `steps`, unless an enclosing gate's modifiers may still rewrite it.
    fn hand_out(&mut self, definition: &Definition, qubits: &[u32], steps: &mut Vec<Step>) {
        if self.gate_depth > 0 {
            return;
        }
        self.flush(steps);
        if self.wants_applied && !qubits.is_empty() {
            steps.push(Step::Applied { name: definition.name.clone(), qubits: qubits.into() });
        }
    }

    pub(super) fn flush(&mut self, steps: &mut Vec<Step>) {
        steps.extend(self.expansion.drain(..).map(|gate| match gate.target {
            NO_TARGET => Step::Phase(gate.matrix[0][0].arg()),
            _ => Step::Gate(gate),
        }));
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
