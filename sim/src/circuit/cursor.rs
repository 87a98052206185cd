//! The stack machine that runs a circuit's classical part.

use std::sync::Arc;

use super::classical::{Real, Value, select};
use super::expansion::Expansion;
use super::limits::{self, Budget};
use super::program::{Instruction, Program, Routine, Slot};
use super::{Bit, Circuit, CircuitError, Fallible, Fault, Step, invalid, plural};

/// A position along one path through a [`Circuit`]. Clone it to follow both outcomes of a measurement.
///
/// A measurement leaves a [`Bit::Measured`]. Copying that bit does not stop the cursor; only computing with it does.
#[derive(Clone, Debug)]
pub(crate) struct Cursor<'a> {
    /// The steps so far, for the caller to take.
    pub steps: Vec<Step>,
    pub(super) program: &'a Program,
    /// The next instruction. One that fails leaves this and its operands alone, so that it can be run again.
    pub(super) address: usize,
    pub(super) stack: Vec<Value>,
    /// The globals, then the frames of the running routines.
    pub(super) variables: Vec<Value>,
    /// Where the innermost frame starts.
    frame: usize,
    /// For each running routine, the address and the frame to return to.
    callers: Vec<(usize, usize)>,
    parameters: Arc<[Real]>,
    /// By the id of their measurements, the outcomes that it has been told.
    outcomes: Vec<Option<bool>>,
    pub(super) budget: Budget,
    /// The gates that the outermost running gate call has become so far. Modifiers rewrite them before they are steps.
    pub(super) expansion: Expansion,
    /// How many bodies of defined gates are running.
    pub(super) gate_depth: usize,
    /// The highest power that a gate of the innermost call has been raised to so far.
    pub(super) exponent: f64,
    /// The gates that the noise model names. `None` without noise, and inside a call that is a noise site as a whole.
    pub(super) noisy_gates: Option<&'a [String]>,
    /// The qubits of the control modifiers around the running call, outermost first.
    pub(super) controls: Vec<u32>,
}

impl<'a> Cursor<'a> {
    /// A cursor at the start of a circuit, with one value for each of its parameters. With `derivatives`, its gates
    /// carry those. With `noisy_gates`, the names that a noise model mentions, it hands out noise sites too.
    pub fn new(
        circuit: &'a Circuit,
        values: &[f64],
        derivatives: bool,
        noisy_gates: Option<&'a [String]>,
    ) -> Result<Self, CircuitError> {
        circuit.check()?;
        let (program, names) = (&circuit.program, circuit.parameters());
        if let Some(name) = names.get(values.len()) {
            return Err(CircuitError::new(format!("parameter `{name}` has no value")));
        }
        if values.len() > names.len() {
            let (has, given) = (plural(names.len(), "parameter"), plural(values.len(), "value"));
            return Err(CircuitError::new(format!("the circuit has {has}, but got {given}")));
        }
        if let Some((name, value)) = names.iter().zip(values).find(|(_, value)| !value.is_finite()) {
            return Err(CircuitError::new(format!("parameter `{name}` is {value}, not a finite number")));
        }
        let parameter = |(index, &value)| if derivatives { Real::parameter(index, value) } else { value.into() };
        Ok(Self {
            steps: Vec::new(),
            program,
            address: 0,
            stack: Vec::new(),
            variables: program.globals.clone(),
            frame: 0,
            callers: Vec::new(),
            parameters: values.iter().enumerate().map(parameter).collect(),
            outcomes: Vec::new(),
            budget: Budget::default(),
            expansion: Expansion::default(),
            gate_depth: 0,
            exponent: 1.0,
            noisy_gates,
            controls: Vec::new(),
        })
    }

    /// Adds to `steps` until the circuit ends, or until it needs the outcome of a measurement, whose id it then
    /// returns.
    pub fn advance(&mut self) -> Result<Option<usize>, CircuitError> {
        while self.address < self.program.code.len() {
            match self.execute() {
                Ok(()) => {}
                // Outcomes are filled in lazily, so that resolving one does not search all variables.
                Err(Fault::Needs(id)) if self.outcomes[id].is_some() => {
                    self.stack.iter_mut().for_each(|value| value.settle(&self.outcomes));
                }
                Err(Fault::Needs(id)) => return Ok(Some(id)),
                Err(fault) => {
                    let span = self.program.spans[self.address];
                    return Err(CircuitError::at(&self.program.sources, span, fault.into_message()));
                }
            }
        }
        Ok(None)
    }

    /// Tells it the outcome of a measurement that it has handed out, whether or not it needs that yet.
    pub fn resolve(&mut self, id: usize, outcome: bool) {
        self.outcomes[id] = Some(outcome);
    }

    /// The bit registers that make the count key, in declaration order, each with bit 0 first.
    pub fn registers(&self) -> Vec<Vec<Bit>> {
        let bit = |value: &Value| match *value {
            Value::Bit(Bit::Measured(id)) => self.outcomes[id].map_or(Bit::Measured(id), Bit::Known),
            _ => Bit::Known(matches!(value, Value::Bit(Bit::Known(true)))),
        };
        self.program.registers.iter().map(|&slot| self.variables[slot].as_slice().iter().map(bit).collect()).collect()
    }

    /// Runs one instruction.
    pub(super) fn execute(&mut self) -> Fallible {
        self.budget.work(1)?;
        let mut next = self.address + 1;
        match self.program.code[self.address] {
            Instruction::FixedGate { gate, angles, qubits } => self.call_fixed_gate(gate, angles, qubits)?,
            Instruction::Gate { gate, ref modifiers, operands } => self.call_gate(gate, modifiers, operands)?,
            Instruction::Measure => self.measure()?,
            Instruction::Reset => {
                // In the body of a gate, the expansion so far goes first. The parser allows such a gate no modifiers.
                self.expansion.flush(&mut self.steps);
                for qubit in self.pop().as_slice() {
                    self.budget.steps(1)?;
                    self.steps.push(Step::Reset { qubit: qubit.qubit()? });
                }
            }
            Instruction::Push(ref value) => self.stack.push(value.clone()),
            Instruction::Parameter(index) => self.stack.push(Value::Real(self.parameters[index].clone())),
            Instruction::Compute(compute) => {
                let start = self.stack.len() - compute.operands();
                let result = compute.evaluate(&self.stack[start..], &mut self.budget)?;
                self.stack.truncate(start);
                self.stack.push(result);
            }
            Instruction::Pop => drop(self.pop()),
            Instruction::Load(slot) => self.stack.push(self.variables[self.position(slot)].clone()),
            Instruction::Define(slot) => {
                let position = self.position(slot);
                self.variables[position] = self.pop();
            }
            Instruction::Store { slot, selectors } => self.store(self.position(slot), selectors)?,
            Instruction::Refer(slot) => {
                let position = self.position(slot);
                self.budget.elements(self.variables[position].elements())?;
                self.stack.push(cells(&self.variables[position], &[position]));
            }
            Instruction::LoadCells => {
                let cells = self.pop();
                self.budget.elements(cells.elements())?;
                let contents = load_cells(&mut self.variables, &cells)?;
                self.stack.push(contents);
            }
            Instruction::StoreCells => {
                let start = self.stack.len() - 2;
                let (cells, value) = (&self.stack[start], &self.stack[start + 1]);
                self.budget.elements(cells.elements())?;
                let converted = value.convert(&load_cells(&mut self.variables, cells)?)?;
                store_cells(&mut self.variables, cells, &converted)?;
                self.stack.truncate(start);
            }
            Instruction::MoveToTop(depth) => {
                let start = self.stack.len() - 1 - depth;
                self.stack[start..].rotate_left(1);
            }
            Instruction::Copy(depth) => self.stack.push(self.stack[self.stack.len() - 1 - depth].clone()),
            Instruction::Jump(target) => next = target,
            Instruction::JumpUnless(target) => {
                let condition = &self.stack[self.stack.len() - 1];
                self.budget.work(condition.elements())?;
                if !condition.truth()? {
                    next = target;
                }
                self.pop();
            }
            Instruction::Repeat(target) => {
                self.budget.iteration()?;
                next = target;
            }
            Instruction::Next { values, counter, exit } => {
                let counter = self.position(counter);
                let index = self.variables[counter].integer()?;
                self.variables[counter] = Value::int(index + 1);
                match select::nth(&self.variables[self.position(values)], index as usize)? {
                    Some(value) => self.stack.push(value),
                    None => next = exit,
                }
            }
            Instruction::Call(subroutine) => {
                self.budget.iteration()?;
                if self.callers.len() >= limits::NESTING {
                    return Err(invalid!("subroutine calls nest deeper than the limit of {}", limits::NESTING));
                }
                return self.enter(self.program.subroutines[subroutine], next);
            }
            Instruction::Return => {
                self.variables.truncate(self.frame);
                (next, self.frame) = self.callers.pop().expect("only routines return");
            }
            // Past anything that may be appended to the circuit.
            Instruction::End => next = usize::MAX,
        }
        self.address = next;
        Ok(())
    }

    /// Opens a frame for a routine whose arguments are on the stack, and goes to its first instruction.
    pub(super) fn enter(&mut self, routine: Routine, return_address: usize) -> Fallible {
        self.budget.work(routine.slots)?;
        self.callers.push((return_address, self.frame));
        self.frame = self.variables.len();
        self.variables.extend(self.stack.drain(self.stack.len() - routine.arguments..));
        self.variables.resize(self.frame + routine.slots, Value::Void);
        self.address = routine.entry;
        Ok(())
    }

    fn pop(&mut self) -> Value {
        self.stack.pop().unwrap_or(Value::Void)
    }

    fn position(&self, slot: Slot) -> usize {
        match slot {
            Slot::Global(index) => index,
            Slot::Local(index) => self.frame + index,
        }
    }

    fn measure(&mut self) -> Fallible {
        let operand = self.pop();
        self.budget.steps(operand.as_slice().len())?;
        let mut measure = |qubit: &Value| {
            let id = self.outcomes.len();
            self.steps.push(Step::Measure { qubit: qubit.qubit()?, id });
            self.outcomes.push(None);
            Ok(Value::Bit(Bit::Measured(id)))
        };
        let result = match operand.items() {
            Some(qubits) => qubits.iter().map(measure).collect(),
            None => measure(&operand),
        };
        self.stack.push(result?);
        Ok(())
    }

    fn store(&mut self, position: usize, selectors: usize) -> Fallible {
        let top = self.stack.len() - 1;
        let (selectors, value) = (&self.stack[top - selectors..top], &self.stack[top]);
        let target = &mut self.variables[position];
        // A list that nothing shares is changed in place, which copies one of its items at most.
        let copied = match (selectors.first(), &*target) {
            (Some(first), Value::List(items)) if select::is_single(first) && Arc::strong_count(items) == 1 => {
                items.first().map_or(0, Value::elements)
            }
            _ => target.elements(),
        };
        self.budget.elements(copied)?;
        select::write(target, selectors, value)?;
        self.stack.truncate(top - selectors.len());
        Ok(())
    }
}

/// References to the scalars of `value`, in its shape. `path` leads to the value itself.
fn cells(value: &Value, path: &[usize]) -> Value {
    match value.items() {
        Some(items) => items.iter().enumerate().map(|(index, item)| cells(item, &[path, &[index]].concat())).collect(),
        None => Value::Cell(path.into()),
    }
}

fn cell_mut<'v>(variables: &'v mut [Value], cell: &Value) -> Fallible<&'v mut Value> {
    let Value::Cell(path) = cell else { return Err(cell.expected("a classical variable")) };
    path[1..].iter().try_fold(&mut variables[path[0]], |list, &index| select::element_mut(list, index))
}

fn load_cells(variables: &mut [Value], cells: &Value) -> Fallible<Value> {
    match cells.items() {
        Some(items) => items.iter().map(|item| load_cells(variables, item)).collect(),
        None => cell_mut(variables, cells).cloned(),
    }
}

/// `value` has the shape of `cells`.
fn store_cells(variables: &mut [Value], cells: &Value, value: &Value) -> Fallible {
    match cells.items() {
        Some(items) => items.iter().zip(value.as_slice()).try_for_each(|(to, part)| store_cells(variables, to, part)),
        None => cell_mut(variables, cells).map(|target| *target = value.clone()),
    }
}
