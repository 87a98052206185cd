//! How a cursor runs a call of a gate.

use smallvec::SmallVec;

use super::classical::{Real, Value};
use super::limits::EXPONENT;
use super::program::{Body, Definition, Instruction, Modifier, check_distinct};
use super::{Cursor, Fallible, Gate, Step, invalid};

type Angles = SmallVec<Real, 4>;

impl Cursor<'_> {
    /// Calls a gate whose arguments start at these offsets of the program's pools.
    pub(super) fn call_fixed_gate(&mut self, gate: usize, angles: usize, qubits: usize) -> Fallible {
        let program = self.program;
        let definition = &program.gates[gate];
        let angles: Angles = program.angle_pool[angles..][..definition.angles].iter().map(|&x| x.into()).collect();
        let qubits = &program.qubit_pool[qubits..][..definition.qubits];
        self.call(definition, &[], &angles, qubits)
    }

    /// Calls a gate once, or once for each position of the registers among its operands.
    pub(super) fn call_gate(&mut self, gate: usize, modifiers: &[Modifier], operands: usize) -> Fallible {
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
            self.call(definition, modifiers, &numbers, &qubits)?;
        }
        self.stack.truncate(first_number);
        Ok(())
    }

    /// One call on single qubits. The modifiers' exponents come before the angles, and their controls before the rest.
    fn call(&mut self, definition: &Definition, modifiers: &[Modifier], numbers: &[Real], qubits: &[u32]) -> Fallible {
        let (exponents, angles) = numbers.split_at(numbers.len() - definition.angles);
        let (controls, targets) = qubits.split_at(qubits.len() - definition.qubits);
        let (start, outer_controls, noisy_gates) = (self.expansion.gates.len(), self.controls.len(), self.noisy_gates);
        self.controls.extend(controls);
        let site = noisy_gates.and_then(|named| definition.noise_site(self.controls.len(), named));
        self.noisy_gates = noisy_gates.filter(|_| site.is_none());
        let outer_exponent = std::mem::replace(&mut self.exponent, 1.0);
        // Modifiers rewrite only this call's gates, so the earlier ones are set aside.
        let earlier = (!modifiers.is_empty()).then(|| std::mem::take(&mut self.expansion));
        self.expand(definition, angles, targets)?;
        if let Some(earlier) = earlier {
            self.exponent *= exponents.iter().map(|exponent| exponent.value.abs().max(1.0)).product::<f64>();
            if self.exponent > EXPONENT as f64 {
                let reason = "rounding would decide its result";
                return Err(invalid!("a power of {:e} is past the limit of {EXPONENT}; {reason}", self.exponent));
            }
            let mut own = std::mem::replace(&mut self.expansion, earlier);
            own.modify(modifiers, exponents, controls, &mut self.budget)?;
            self.expansion.append(own);
        }
        self.exponent = self.exponent.max(outer_exponent);
        if let Some(name) = site.filter(|_| !(self.controls.is_empty() && targets.is_empty())) {
            let qubits: SmallVec<_, _> = self.controls.iter().chain(targets).copied().collect();
            self.budget.work(qubits.len())?;
            self.expansion
                .sites
                .push((start..self.expansion.gates.len(), Step::NoiseSite { gate: name.clone(), qubits }));
        }
        self.noisy_gates = noisy_gates;
        self.controls.truncate(outer_controls);
        // Until the outermost gate ends, its modifiers may still rewrite the expansion.
        if self.gate_depth == 0 {
            self.expansion.flush(&mut self.steps);
        }
        Ok(())
    }

    /// Appends the gate, without its modifiers, to the expansion. It recurses as deep as gate definitions nest, which
    /// the parser has bounded. Gate bodies cannot read measured bits, so they never stop half way.
    fn expand(&mut self, definition: &Definition, angles: &[Real], qubits: &[u32]) -> Fallible {
        self.budget.elements(angles.iter().map(|angle| angle.slopes().len()).sum())?;
        let start = self.expansion.gates.len();
        match &definition.body {
            Body::Library(gate) => gate.expand(angles, qubits, &mut self.expansion.gates),
            Body::Matrix(matrix) => self.expansion.gates.push(Gate::uncontrolled(**matrix, qubits[0])),
            Body::Defined(routine) => {
                self.stack.extend(angles.iter().cloned().map(Value::Real));
                self.stack.extend(qubits.iter().copied().map(Value::Qubit));
                self.enter(*routine, self.address)?;
                self.gate_depth += 1;
                while !matches!(self.program.code[self.address], Instruction::Return) {
                    self.execute()?;
                }
                self.gate_depth -= 1;
                return self.execute();
            }
        }
        self.budget.steps(self.expansion.gates.len() - start)
    }
}

/// The common size of the registers among `operands`. A register of one qubit counts as that qubit.
fn broadcast_width(operands: &[Value]) -> Fallible<usize> {
    operands.iter().map(|operand| operand.as_slice().len()).try_fold(1, |width, size| match (width, size) {
        (1, other) | (other, 1) => Ok(other),
        _ if width == size => Ok(width),
        _ => Err(invalid!("the registers in one gate must have the same size, but these have {width} and {size}")),
    })
}
