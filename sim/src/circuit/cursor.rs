//! The stack machine that runs a circuit's classical part.

use std::sync::Arc;

use super::classical::{Real, Value, select};
use super::limits::{self, Budget};
use super::marks::{Mark, Marker};
use super::program::{Op, Program, Routine, Slot};
use super::{Bit, CircuitError, Fault, Gate, Step, Stop, Wanted, invalid};

/// A position along one path through a [`Circuit`](super::Circuit). Clone it to follow both outcomes of a measurement.
///
/// A measurement leaves a pending bit. Copying that bit does not stop the cursor; only computing with it does.
#[derive(Clone, Debug)]
pub struct Cursor<'a> {
    pub(super) program: &'a Program,
    /// The next instruction. One that fails leaves this and its operands alone, so that it can be run again.
    pub(super) address: usize,
    pub(super) stack: Vec<Value>,
    /// The globals, then the frames of the running routines.
    pub(super) variables: Vec<Value>,
    frame: usize,
    callers: Vec<Caller>,
    parameters: Arc<[Real]>,
    outcomes: Vec<Option<bool>>,
    pub(super) budget: Budget,
    /// The expansion of the gate being called, which modifiers rewrite before it is handed out.
    pub(super) expansion: Vec<Gate>,
    pub(super) gate_depth: usize,
    /// The highest power that a gate of the innermost call has been raised to so far.
    pub(super) exponent: f64,
    /// The marks of the expansion, in the order of their ends.
    pub(super) marks: Vec<Mark>,
    pub(super) marker: Marker<'a>,
    failure: Option<CircuitError>,
}

#[derive(Clone, Debug)]
struct Caller {
    address: usize,
    frame: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(program: &'a Program, values: &[f64], wanted: Wanted) -> Self {
        let parameter = |(index, &value)| if wanted.derivatives { Real::parameter(index, value) } else { value.into() };
        Self {
            program,
            address: 0,
            stack: Vec::new(),
            variables: program.globals.clone(),
            frame: 0,
            callers: Vec::new(),
            parameters: values.iter().enumerate().map(parameter).collect(),
            outcomes: Vec::new(),
            budget: Budget::default(),
            expansion: Vec::new(),
            gate_depth: 0,
            exponent: 1.0,
            marks: Vec::new(),
            marker: Marker { active: wanted.applied, ..Marker::default() },
            failure: None,
        }
    }

    /// Makes [`Step::Applied`] follow the defined gates of these names, and not the gates in their bodies.
    pub(crate) fn keep_whole(&mut self, gates: &'a [String]) {
        self.marker.named = gates;
    }

    /// Appends steps until the circuit ends or an outcome is needed. After an error, it returns that error again.
    pub fn advance(&mut self, steps: &mut Vec<Step>) -> Result<Stop, CircuitError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        while self.address < self.program.code.len() {
            match self.execute(steps) {
                Ok(()) => {}
                // Outcomes are filled in lazily, so that resolving one does not search all variables.
                Err(Fault::Needs(id)) if self.outcomes[id].is_some() => {
                    self.stack.iter_mut().for_each(|value| value.settle(&self.outcomes));
                }
                Err(Fault::Needs(id)) => return Ok(Stop::Needs(id)),
                Err(fault) => {
                    let span = self.program.spans[self.address];
                    let error = CircuitError::at(&self.program.sources, span, fault.into_message());
                    return Err(self.failure.insert(error).clone());
                }
            }
        }
        Ok(Stop::End)
    }

    /// Gives the outcome of a measurement that this cursor has emitted, needed or not. Other ids are ignored.
    pub fn resolve(&mut self, id: usize, outcome: bool) {
        if let Some(slot) = self.outcomes.get_mut(id) {
            *slot = Some(outcome);
        }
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
    pub(super) fn execute(&mut self, steps: &mut Vec<Step>) -> Result<(), Fault> {
        self.budget.work(1)?;
        let mut next = self.address + 1;
        match self.program.code[self.address] {
            Op::FixedGate { gate, angles, qubits } => self.call_fixed_gate(gate, angles, qubits, steps)?,
            Op::Gate { gate, ref modifiers, operands } => self.call_gate(gate, modifiers, operands, steps)?,
            Op::Measure => self.measure(steps)?,
            Op::Reset => {
                // In a gate, what came before must go first. The parser allows such a gate no modifiers.
                self.flush(steps);
                for qubit in self.pop().as_slice() {
                    self.budget.steps(1)?;
                    steps.push(Step::Reset { qubit: qubit.qubit()? });
                }
            }
            Op::Push(ref value) => self.stack.push(value.clone()),
            Op::Parameter(index) => self.stack.push(Value::Real(self.parameters[index].clone())),
            Op::Compute(compute) => {
                let start = self.stack.len() - compute.operands();
                let result = compute.evaluate(&self.stack[start..], &mut self.budget)?;
                self.stack.truncate(start);
                self.stack.push(result);
            }
            Op::Pop => drop(self.pop()),
            Op::Load(slot) => self.stack.push(self.variables[self.position(slot)].clone()),
            Op::Define(slot) => {
                let position = self.position(slot);
                self.variables[position] = self.pop();
            }
            Op::Store { slot, selectors } => self.store(self.position(slot), selectors)?,
            Op::Refer(slot) => {
                let position = self.position(slot);
                self.budget.elements(self.variables[position].elements())?;
                self.stack.push(cells(&self.variables[position], &[position]));
            }
            Op::LoadCells => {
                let cells = self.pop();
                self.budget.elements(cells.elements())?;
                let contents = load_cells(&mut self.variables, &cells)?;
                self.stack.push(contents);
            }
            Op::StoreCells => {
                let start = self.stack.len() - 2;
                let (cells, value) = (&self.stack[start], &self.stack[start + 1]);
                self.budget.elements(cells.elements())?;
                let converted = value.convert(&load_cells(&mut self.variables, cells)?)?;
                store_cells(&mut self.variables, cells, &converted)?;
                self.stack.truncate(start);
            }
            Op::Raise(depth) => {
                let start = self.stack.len() - 1 - depth;
                self.stack[start..].rotate_left(1);
            }
            Op::Copy(depth) => self.stack.push(self.stack[self.stack.len() - 1 - depth].clone()),
            Op::Jump(target) => next = target,
            Op::JumpUnless(target) => {
                let condition = &self.stack[self.stack.len() - 1];
                self.budget.work(condition.elements())?;
                if !condition.truth()? {
                    next = target;
                }
                self.pop();
            }
            Op::Repeat(target) => {
                self.budget.turn()?;
                next = target;
            }
            Op::Next { values, turn, exit } => {
                let counter = self.position(turn);
                let turn = self.variables[counter].integer()?;
                self.variables[counter] = Value::int(turn + 1);
                match select::nth(&self.variables[self.position(values)], turn as usize)? {
                    Some(value) => self.stack.push(value),
                    None => next = exit,
                }
            }
            Op::Call(subroutine) => {
                self.budget.turn()?;
                if self.callers.len() >= limits::NESTING {
                    return Err(invalid!("subroutine calls nest deeper than the limit of {}", limits::NESTING));
                }
                return self.enter(self.program.subroutines[subroutine], next);
            }
            Op::Return => {
                self.variables.truncate(self.frame);
                if let Some(caller) = self.callers.pop() {
                    (next, self.frame) = (caller.address, caller.frame);
                }
            }
            // Past anything that may be appended to the circuit.
            Op::End => next = usize::MAX,
        }
        self.address = next;
        Ok(())
    }

    /// Opens a frame for a routine whose arguments are on the stack, and goes to its first instruction.
    pub(super) fn enter(&mut self, routine: Routine, return_address: usize) -> Result<(), Fault> {
        self.budget.work(routine.slots)?;
        self.callers.push(Caller { address: return_address, frame: self.frame });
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

    fn measure(&mut self, steps: &mut Vec<Step>) -> Result<(), Fault> {
        let operand = self.pop();
        self.budget.steps(operand.as_slice().len())?;
        let mut measure = |qubit: &Value| {
            let id = self.outcomes.len();
            steps.push(Step::Measure { qubit: qubit.qubit()?, id });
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

    fn store(&mut self, position: usize, selectors: usize) -> Result<(), Fault> {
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

fn cells(value: &Value, path: &[usize]) -> Value {
    match value.items() {
        Some(items) => items.iter().enumerate().map(|(index, item)| cells(item, &[path, &[index]].concat())).collect(),
        None => Value::Cell(path.into()),
    }
}

fn cell_mut<'v>(variables: &'v mut [Value], cell: &Value) -> Result<&'v mut Value, Fault> {
    let Value::Cell(path) = cell else { return Err(cell.expected("a classical variable")) };
    path[1..].iter().try_fold(&mut variables[path[0]], |list, &index| select::element_mut(list, index))
}

fn load_cells(variables: &mut [Value], cells: &Value) -> Result<Value, Fault> {
    match cells.items() {
        Some(items) => items.iter().map(|item| load_cells(variables, item)).collect(),
        None => cell_mut(variables, cells).cloned(),
    }
}

/// `value` has the shape of `cells`.
fn store_cells(variables: &mut [Value], cells: &Value, value: &Value) -> Result<(), Fault> {
    match cells.items() {
        Some(items) => items.iter().zip(value.as_slice()).try_for_each(|(to, part)| store_cells(variables, to, part)),
        None => cell_mut(variables, cells).map(|target| *target = value.clone()),
    }
}
