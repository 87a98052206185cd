//! Uses of declared names: reading, indexing, assigning and aliasing.

use super::lexer::Token::{self, Punct};
use super::parser::{Context, Parsed, Parser};
use super::scope::{Kind, Symbol, Variable};
use crate::circuit::classical::{Binary, Compute, Int, Value, select};
use crate::circuit::program::{Instruction, Slot};
use crate::circuit::{CircuitError, Span};

/// The target of an assignment, whose code has been emitted.
pub(super) struct Assignee {
    /// The variable, or `None` if the operand is its cells.
    slot: Option<Slot>,
    /// How many values the code leaves on the stack.
    pub operands: usize,
}

impl Assignee {
    pub fn store(&self) -> Instruction {
        self.slot.map_or(Instruction::StoreCells, |slot| Instruction::Store { slot, selectors: self.operands })
    }
}

impl Parser<'_> {
    pub(super) fn undeclared(&self, name: &str, span: Span) -> CircuitError {
        self.error(span, format!("`{name}` is not declared"))
    }

    pub(super) fn mixed_qubits(&self, span: Span) -> CircuitError {
        self.error(span, "physical qubits such as `$0` cannot be mixed with declared ones")
    }

    pub(super) fn is_at_classical_name(&self) -> bool {
        self.unit.scopes.find(self.text()).is_some_and(|found| !found.0.is_quantum())
    }

    fn symbol(&self, name: &str, span: Span) -> Parsed<Symbol> {
        let (symbol, global) = self.unit.scopes.find(name).ok_or_else(|| self.undeclared(name, span))?;
        if global && matches!(self.unit.context, Context::Gate(_)) {
            let varies = matches!(symbol, Symbol::Variable(variable) if variable.kind != Kind::Input);
            if varies || symbol.is_quantum() {
                let message = format!("a gate sees only its arguments, constants and inputs, and `{name}` is none");
                return Err(self.error(span, message));
            }
        }
        Ok(symbol.clone())
    }

    /// One pair of brackets, whose opening one has been consumed.
    fn selector(&mut self) -> Parsed {
        let start = self.span;
        let count = self.separated(Punct(']'), Self::index_or_range)?;
        if count == 0 {
            return Err(self.unexpected("an index"));
        }
        self.expect_punct(']')?;
        if count > 1 { self.compute(Compute::Axes(count), start) } else { Ok(()) }
    }

    /// An expression, `start:stop` or `start:step:stop`. Any part of a range may be left out.
    pub(super) fn index_or_range(&mut self) -> Parsed {
        let start = self.span;
        let mut parts = 0;
        while parts == 0 || (parts < 3 && self.eat(Punct(':'))) {
            if self.token == Punct(':') || (parts > 0 && matches!(self.token, Punct(',') | Punct(']'))) {
                self.push(Value::Void, start);
            } else {
                self.expression()?;
            }
            parts += 1;
        }
        if parts == 1 { Ok(()) } else { self.compute(Compute::Range(parts), start) }
    }

    /// Any number of selectors. Constant indices are checked against `prototype` now, so that a mistake shows even in
    /// a branch that is rarely taken. With `apply`, each one indexes the top of the stack; otherwise they pile up.
    pub(super) fn selectors(&mut self, mut prototype: Value, apply: bool, start: Span) -> Parsed<usize> {
        let mut count = 0;
        while self.eat(Punct('[')) {
            self.selector()?;
            prototype = match (&prototype, self.top_constant()) {
                (Value::Void, _) => Value::Void,
                (_, Some(index @ Value::Int(_))) => self.locate(start, select::read(&prototype, index))?,
                _ => Value::Void,
            };
            if apply {
                self.compute(Compute::Index, start)?;
            }
            count += 1;
        }
        Ok(count)
    }

    /// Pushes a symbol, with the selectors that follow it. A reference stays cells.
    fn load(&mut self, symbol: Symbol, start: Span) -> Parsed {
        let (instruction, prototype) = match symbol {
            Symbol::Constant(value) => (Instruction::Push(value), Value::Void),
            Symbol::Variable(variable) => (Instruction::Load(variable.slot), variable.prototype),
        };
        self.emit(instruction, start);
        self.selectors(prototype, true, start).map(drop)
    }

    /// Pushes the value of a name, with the selectors that follow it.
    pub(super) fn read(&mut self, name: &str, start: Span) -> Parsed {
        let symbol = self.symbol(name, start)?;
        let is_reference = matches!(symbol, Symbol::Variable(Variable { kind: Kind::Reference, .. }));
        let fits_integer = |prototype: &Value| prototype.register().is_some_and(|bits| bits.len() < Int::MAX_WIDTH);
        let is_number = self.unit.registers_are_numbers
            && self.token != Punct('[')
            && matches!(&symbol, Symbol::Variable(variable) if fits_integer(&variable.prototype));
        self.load(symbol, start)?;
        if is_reference {
            self.emit(Instruction::LoadCells, start);
        }
        if is_number { self.convert(&Value::Int(Int::zero(Int::MAX_WIDTH as u8, true)), start) } else { Ok(()) }
    }

    /// Pushes a qubit or a register of qubits.
    pub(super) fn operand(&mut self) -> Parsed {
        let (text, start) = (self.text(), self.span);
        if self.eat(Token::PhysicalQubit) {
            self.outside_gate("a physical qubit", start)?;
            if !self.unit.uses_physical_qubits && self.unit.program.qubits > 0 {
                return Err(self.mixed_qubits(start));
            }
            self.unit.uses_physical_qubits = true;
            let qubit = text[1..].parse().unwrap_or(u32::MAX);
            let widened = self.unit.program.widen((qubit as usize).saturating_add(1));
            self.push(Value::Qubit(qubit), start);
            return self.locate(start, widened);
        }
        if let Some(qubit) = self.literal_qubit() {
            self.push(Value::Qubit(qubit), start);
            return Ok(());
        }
        self.expect(Token::Name, "a qubit")?;
        let symbol = self.symbol(text, start)?;
        if !symbol.is_quantum() {
            return Err(self.error(start, format!("expected a qubit, but `{text}` is classical")));
        }
        self.load(symbol, start)
    }

    /// Consumes an operand such as `q[3]` at once. Exported files are mostly these. Anything else, mistakes included,
    /// is left for the general path.
    fn literal_qubit(&mut self) -> Option<u32> {
        let index = self.after_token().strip_prefix('[')?;
        let digits = index.bytes().take_while(u8::is_ascii_digit).count();
        if !index[digits..].starts_with(']') || matches!(self.unit.context, Context::Gate(_)) {
            return None;
        }
        let (Symbol::Constant(register), _) = self.unit.scopes.find(self.text())? else { return None };
        let qubit = register.items()?.get(index[..digits].parse::<usize>().ok()?)?.qubit().ok()?;
        self.advance_with(digits + 2);
        Some(qubit)
    }

    fn writable(&self, name: &str, span: Span) -> Parsed<Variable> {
        match self.symbol(name, span)? {
            Symbol::Variable(variable) if matches!(variable.kind, Kind::Mutable | Kind::Boolean | Kind::Reference) => {
                Ok(variable)
            }
            symbol if symbol.is_quantum() => Err(self.error(span, format!("`{name}` holds qubits, not bits"))),
            _ => Err(self.error(span, format!("`{name}` is read-only"))),
        }
    }

    pub(super) fn place(&mut self, name: &str, start: Span) -> Parsed<Assignee> {
        let variable = self.writable(name, start)?;
        if variable.kind == Kind::Reference {
            self.load(Symbol::Variable(variable), start)?;
            return Ok(Assignee { slot: None, operands: 1 });
        }
        Ok(Assignee { slot: Some(variable.slot), operands: self.selectors(variable.prototype, false, start)? })
    }

    pub(super) fn assignment(&mut self, name: &str, start: Span) -> Parsed {
        let place = self.place(name, start)?;
        if let Token::Update(operator) = self.token {
            self.advance();
            self.read_place(&place, start)?;
            self.expression()?;
            self.compute(Compute::Binary(operator), start)?;
        } else {
            self.expect_punct('=')?;
            if self.unit.quantinuum { self.wrapped_value(&place, start) } else { self.expression() }?;
        }
        if self.writable(name, start)?.kind == Kind::Boolean {
            self.compute(Compute::Truth, start)?;
        }
        self.emit(place.store(), start);
        self.semicolon()
    }

    /// The right side of an assignment under `hqslib1.inc`: it computes on numbers, and the place keeps the low bits.
    fn wrapped_value(&mut self, place: &Assignee, start: Span) -> Parsed {
        self.read_place(place, start)?;
        self.unit.registers_are_numbers = true;
        self.expression()?;
        self.unit.registers_are_numbers = false;
        self.emit(Instruction::MoveToTop(1), start);
        self.compute(Compute::Wrap, start)
    }

    /// Pushes the present value of a place, without evaluating its selectors again.
    fn read_place(&mut self, place: &Assignee, start: Span) -> Parsed {
        let Some(slot) = place.slot else {
            self.emit(Instruction::Copy(0), start);
            self.emit(Instruction::LoadCells, start);
            return Ok(());
        };
        self.emit(Instruction::Load(slot), start);
        (1..=place.operands).rev().try_for_each(|depth| {
            self.emit(Instruction::Copy(depth), start);
            self.compute(Compute::Index, start)
        })
    }

    /// Pushes the cells of a variable, with the selectors that follow it, and returns the variable's type.
    fn refer(&mut self) -> Parsed<Value> {
        let (name, start) = self.name()?;
        let Variable { slot, kind, prototype } = self.writable(name, start)?;
        self.emit(if kind == Kind::Reference { Instruction::Load(slot) } else { Instruction::Refer(slot) }, start);
        Ok(if self.selectors(prototype.clone(), true, start)? == 0 { prototype } else { Value::Void })
    }

    /// An argument for a `mutable` array of this type.
    pub(super) fn reference_argument(&mut self, wanted: &Value) -> Parsed {
        let start = self.span;
        match self.refer()? {
            Value::Void => Ok(()),
            given => self.locate(start, given.convert(wanted)).map(drop),
        }
    }

    /// An alias may replace an earlier one, as Qiskit allows.
    pub(super) fn alias_declaration(&mut self, start: Span) -> Parsed {
        let (name, _) = self.name()?;
        self.expect_punct('=')?;
        let mut quantum = None;
        self.alias(&mut quantum)?;
        let symbol = self.take_constant().map(Symbol::Constant).unwrap_or_else(|| {
            let slot = self.allocate();
            self.emit(Instruction::Define(slot), start);
            let kind = if quantum == Some(true) { Kind::Qubits } else { Kind::Reference };
            Symbol::Variable(Variable { slot, kind, prototype: Value::Void })
        });
        self.unit.scopes.declare(name, symbol);
        self.semicolon()
    }

    /// Parts joined by `++`. The first one decides whether they are `quantum`.
    fn alias(&mut self, quantum: &mut Option<bool>) -> Parsed {
        let start = self.span;
        self.nested(|parser| parser.alias_part(quantum))?;
        while self.eat(Token::Operator(Binary::Concatenate)) {
            self.nested(|parser| parser.alias_part(quantum))?;
            self.compute(Compute::Binary(Binary::Concatenate), start)?;
        }
        Ok(())
    }

    fn alias_part(&mut self, quantum: &mut Option<bool>) -> Parsed {
        let start = self.span;
        match self.token {
            Punct('{') => self.braced_list(|parser| parser.alias(quantum))?,
            Punct('(') => self.in_parentheses(|parser| parser.alias(quantum))?,
            _ if *quantum.get_or_insert(!self.is_at_classical_name()) => self.operand()?,
            _ => drop(self.refer()?),
        }
        self.selectors(Value::Void, true, start).map(drop)
    }
}
