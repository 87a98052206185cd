//! The instructions of the stack machine, and the tables that go with them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::classical::{Compute, Value};
use super::library::{self, LibraryGate};
use super::limits::{self, Budget};
use super::{CircuitError, Fallible, Matrix2, Source, Span, invalid, plural};

/// Where a variable lives.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slot {
    Global(usize),
    /// In the frame of the running gate or subroutine.
    Local(usize),
}

/// What stands before an `@` in OpenQASM. A power's exponent is an operand of the call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Modifier {
    Control { count: usize, value: bool },
    Inverse,
    Power,
}

impl Modifier {
    /// How many qubits it takes.
    pub fn controls(&self) -> usize {
        if let Self::Control { count, .. } = self { *count } else { 0 }
    }
}

/// One instruction of the stack machine. What it pops is listed in the order in which that was pushed. Gates and
/// subroutines are indices into the program's tables, and jump targets are addresses: indices into its code.
#[derive(Clone, Debug)]
pub(crate) enum Instruction {
    /// Calls a gate with constant arguments, which start at these offsets of the pools. An exported circuit without
    /// classical control has little else.
    FixedGate {
        gate: usize,
        angles: usize,
        qubits: usize,
    },
    /// Calls a gate. Pops the exponents of the modifiers, the angles, and then `operands` qubits or registers.
    Gate {
        gate: usize,
        modifiers: Box<[Modifier]>,
        operands: usize,
    },
    /// Replaces a qubit or register by the bits of its measurement, whose outcome is not known yet.
    Measure,
    Reset,
    Push(Value),
    /// Pushes the value of the circuit's parameter with this number.
    Parameter(usize),
    Compute(Compute),
    Pop,
    Load(Slot),
    /// Pops a value into a variable, which takes its type.
    Define(Slot),
    /// Pops selectors and a value, and assigns to that part of a variable, which keeps its type.
    Store {
        slot: Slot,
        selectors: usize,
    },
    /// Pushes references to the scalars of a variable, as [`Value::Cell`]s in its shape.
    Refer(Slot),
    /// Replaces cells by their contents.
    LoadCells,
    /// Pops cells and a value, and assigns to them.
    StoreCells,
    /// Moves the value from under this many others to the top.
    MoveToTop(usize),
    /// Pushes a copy of the value under this many others.
    Copy(usize),
    Jump(usize),
    /// Pops a condition, and jumps if it is false.
    JumpUnless(usize),
    /// A jump back to the head of a loop.
    Repeat(usize),
    /// Pushes the element of `values` whose index is in `counter` and increments that, or else jumps to `exit`.
    Next {
        values: Slot,
        counter: Slot,
        exit: usize,
    },
    /// Calls a subroutine, and pops its arguments.
    Call(usize),
    /// Ends a gate, or a subroutine whose result is on the stack.
    Return,
    End,
}

/// Code with a frame of its own, whose first slots hold the arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routine {
    pub entry: usize,
    pub arguments: usize,
    pub slots: usize,
}

/// What a gate does.
#[derive(Clone, Debug)]
pub(crate) enum Body {
    Library(&'static LibraryGate),
    Defined(Routine),
    Matrix(Box<Matrix2>),
}

/// A gate that a program can call, with the numbers of its angles and qubits.
#[derive(Clone, Debug)]
pub(crate) struct Definition {
    pub name: Arc<str>,
    pub angles: usize,
    pub qubits: usize,
    pub body: Body,
    /// What noise models call it with no control, with one, and so on.
    noise_names: Vec<Arc<str>>,
}

impl Definition {
    pub fn new(name: &str, angles: usize, qubits: usize, body: Body) -> Self {
        // Exporters define the library's gates anew. A gate of another shape only shares the name.
        let is_standard = matches!(body, Body::Library(_))
            || library::find(name).is_some_and(|row| (row.angles, row.qubits) == (angles, qubits));
        let standard = library::noise_name(name).filter(|_| is_standard);
        let plain = standard.unwrap_or(name);
        let controlled = standard.into_iter().flat_map(library::controlled_forms).map(|form| form.unwrap_or(plain));
        let noise_names = [plain].into_iter().chain(controlled).map(Arc::from).collect();
        Self { name: name.into(), angles, qubits, body, noise_names }
    }

    /// The name under which a call with so many control modifiers is a noise site. A defined gate is one only if the
    /// noise model has `named` it; otherwise the calls in its body are. A controlled form without a name of its own has
    /// that of the gate.
    pub(super) fn noise_site(&self, controls: usize, named: &[String]) -> Option<&Arc<str>> {
        let name = self.noise_names.get(controls).unwrap_or(&self.noise_names[0]);
        let is_named = || named.iter().any(|named| named.eq_ignore_ascii_case(name));
        (!matches!(self.body, Body::Defined(_)) || is_named()).then_some(name)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub qubits: usize,
    pub parameters: Vec<String>,
    /// The builder's index of those names.
    pub parameter_numbers: FxHashMap<String, usize>,
    /// The first mistake that was made with the builder.
    pub mistake: Option<CircuitError>,
    pub code: Vec<Instruction>,
    /// The source of each instruction.
    pub spans: Vec<Span>,
    pub sources: Vec<Source>,
    pub warnings: Vec<CircuitError>,
    pub gates: Vec<Definition>,
    pub subroutines: Vec<Routine>,
    /// The arguments of all [`Instruction::FixedGate`]s, end to end.
    pub angle_pool: Vec<f64>,
    pub qubit_pool: Vec<u32>,
    /// The initial values of the global slots.
    pub globals: Vec<Value>,
    /// The global slots that make the count key.
    pub registers: Vec<usize>,
    /// What building has used, constant folding included.
    pub budget: Budget,
    library_gates: FxHashMap<Box<str>, usize>,
    /// The last jump target. Instructions on both sides of it must not be folded together.
    last_label: usize,
}

impl Program {
    /// Makes sure that the circuit has at least this many qubits.
    pub fn widen(&mut self, qubits: usize) -> Fallible {
        if qubits > limits::ELEMENTS {
            return Err(invalid!("{qubits} qubits are more than the limit of {}", limits::ELEMENTS));
        }
        self.qubits = self.qubits.max(qubits);
        Ok(())
    }

    pub fn define_gate(&mut self, definition: Definition) -> usize {
        self.gates.push(definition);
        self.gates.len() - 1
    }

    /// The index of a library gate, which joins the table on its first use.
    pub fn library_gate(&mut self, name: &str) -> Option<usize> {
        if let Some(&gate) = self.library_gates.get(name) {
            return Some(gate);
        }
        let row = library::find(name)?;
        let gate = self.define_gate(Definition::new(name, row.angles, row.qubits, Body::Library(row)));
        self.library_gates.insert(name.into(), gate);
        Some(gate)
    }

    /// Appends an instruction and returns its address.
    pub fn emit(&mut self, instruction: Instruction, span: Span) -> usize {
        self.code.push(instruction);
        self.spans.push(span);
        self.code.len() - 1
    }

    /// The address of the next instruction, for use as a jump target.
    pub fn label(&mut self) -> usize {
        self.last_label = self.code.len();
        self.last_label
    }

    /// Points the jump at this address to the next instruction.
    pub fn patch_jump(&mut self, jump: usize) {
        let here = self.label();
        if let Instruction::Jump(target) | Instruction::JumpUnless(target) | Instruction::Next { exit: target, .. } =
            &mut self.code[jump]
        {
            *target = here;
        }
    }

    /// Drops the instructions from this address on.
    pub fn truncate(&mut self, address: usize) {
        self.code.truncate(address);
        self.spans.truncate(address);
        self.last_label = self.last_label.min(address);
    }

    /// The top `count` values of the stack, if they are all constants.
    pub fn constants(&self, count: usize) -> Option<impl Iterator<Item = &Value> + Clone> {
        let start = self.code.len().checked_sub(count).filter(|&start| start >= self.last_label)?;
        let values = self.code[start..]
            .iter()
            .map_while(|instruction| if let Instruction::Push(value) = instruction { Some(value) } else { None });
        (values.clone().count() == count).then_some(values)
    }

    /// Appends a computation or, if its operands are constants, its result.
    pub fn compute(&mut self, compute: Compute, span: Span) -> Fallible {
        let count = compute.operands();
        let Some(operands) = self.constants(count).map(|values| values.cloned().collect::<SmallVec<_, 2>>()) else {
            self.emit(Instruction::Compute(compute), span);
            return Ok(());
        };
        let result = compute.evaluate(&operands, &mut self.budget)?;
        self.truncate(self.code.len() - count);
        self.emit(Instruction::Push(result), span);
        Ok(())
    }

    /// Appends a call of a gate whose exponents, angles and operands have been pushed.
    pub fn emit_gate(
        &mut self,
        gate: usize,
        modifiers: Vec<Modifier>,
        angles: usize,
        operands: usize,
        span: Span,
    ) -> Fallible {
        let definition = &self.gates[gate];
        let name = &definition.name;
        if angles != definition.angles {
            return Err(invalid!("`{name}` takes {}, but got {angles}", plural(definition.angles, "parameter")));
        }
        let controls: usize = modifiers.iter().map(Modifier::controls).sum();
        let wanted = controls + definition.qubits;
        // `gphase` may name the qubits that it covers, to no effect.
        if operands < wanted || (operands > wanted && definition.qubits > 0) {
            let with = if controls > 0 { format!(" with {}", plural(controls, "control")) } else { String::new() };
            return Err(invalid!("`{name}`{with} acts on {}, but got {operands}", plural(wanted, "qubit")));
        }
        if !(modifiers.is_empty() && operands == wanted && self.try_emit_fixed_gate(gate, span)?) {
            self.emit(Instruction::Gate { gate, modifiers: modifiers.into(), operands }, span);
        }
        Ok(())
    }

    /// Moves constant arguments from the code to the pools. Returns false if there are others.
    fn try_emit_fixed_gate(&mut self, gate: usize, span: Span) -> Fallible<bool> {
        let Definition { angles, qubits, .. } = self.gates[gate];
        let Some(arguments) = self.constants(angles + qubits) else { return Ok(false) };
        let (mut numbers, mut targets) = (SmallVec::<f64, 4>::new(), SmallVec::<u32, 4>::new());
        for (position, argument) in arguments.enumerate() {
            match argument {
                _ if position < angles => numbers.push(argument.finite()?.value),
                Value::List(_) => return Ok(false),
                _ => targets.push(argument.qubit()?),
            }
        }
        check_distinct(&self.gates[gate].name, &targets)?;
        self.truncate(self.code.len() - angles - qubits);
        self.emit(Instruction::FixedGate { gate, angles: self.angle_pool.len(), qubits: self.qubit_pool.len() }, span);
        self.angle_pool.extend(numbers);
        self.qubit_pool.extend(targets);
        Ok(true)
    }
}

pub(super) fn check_distinct(gate: &str, qubits: &[u32]) -> Fallible {
    let mut sorted = SmallVec::<u32, 8>::from(qubits);
    sorted.sort_unstable();
    match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(invalid!("`{gate}` is given qubit {} twice", pair[0])),
        None => Ok(()),
    }
}
