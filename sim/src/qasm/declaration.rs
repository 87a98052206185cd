//! Types, and the declarations of qubits, variables and subroutines.

use super::lexer::Token::{self, Punct};
use super::parser::{Context, Parsed, Parser};
use super::scope::{Kind, Signature, Symbol, Variable};
use crate::circuit::classical::{Compute, FixedAngle, Int, Value};
use crate::circuit::program::{Instruction, Routine, Slot};
use crate::circuit::{Span, limits, plural};

/// The specification's limit.
const MAX_DIMENSIONS: usize = 7;
/// The width of `int`, `uint` and `angle` without a size.
const DEFAULT_WIDTH: usize = 64;

impl<'a> Parser<'a> {
    /// A constant that counts something, of which there must be at least `least`.
    pub(super) fn size(&mut self, least: usize) -> Parsed<usize> {
        let start = self.span;
        self.expression()?;
        let constant = self.take_constant();
        let span = self.since(start);
        let value =
            constant.ok_or_else(|| self.error(span, "a size must be constant; declare its variables `const`"))?;
        let size = self.locate(start, value.integer())?;
        let most = limits::ELEMENTS;
        let fitting = usize::try_from(size).ok().filter(|size| (least..=most).contains(size));
        fitting
            .ok_or_else(|| self.error(span, format!("a size must be from {least} to the limit of {most}, not {size}")))
    }

    /// An optional `[size]`.
    fn designator(&mut self, least: usize) -> Parsed<Option<usize>> {
        self.in_brackets(|parser| parser.size(least))
    }

    fn width(&mut self, most: usize, start: Span) -> Parsed<u8> {
        match self.designator(1)?.unwrap_or(DEFAULT_WIDTH) {
            width if width <= most => Ok(width as u8),
            _ => Err(self.error(self.since(start), format!("this type is limited to {most} bits"))),
        }
    }

    fn repeated(&mut self, element: Value, count: usize, start: Span) -> Parsed<Value> {
        let list = self.unit.program.budget.elements(count).and_then(|()| element.repeat(count));
        self.locate(start, list)
    }

    /// A bit or qubit becomes a register if a `[size]` follows. Anything else stays as it is.
    fn sized(&mut self, element: Value, start: Span) -> Parsed<Value> {
        if matches!(element, Value::Bit(_) | Value::Qubit(_))
            && let Some(count) = self.designator(0)?
        {
            return self.repeated(element, count, start);
        }
        Ok(element)
    }

    /// If `word` starts a type, reads the rest of it and returns its prototype.
    pub(super) fn classical_type(&mut self, word: &str, start: Span) -> Parsed<Option<Value>> {
        Ok(Some(match word {
            "bit" | "creg" => self.sized(false.into(), start)?,
            "bool" => false.into(),
            "int" | "uint" => {
                let signed = word == "int";
                let width = self.width(Int::MAX_WIDTH - usize::from(!signed), start)?;
                Value::Int(Int::zero(width, signed))
            }
            "float" => self.designator(1).map(|_| 0.0.into())?,
            "duration" | "stretch" => 0.0.into(),
            "angle" => Value::Angle(FixedAngle::zero(self.width(FixedAngle::MAX_WIDTH, start)?)),
            "complex" => self.in_brackets(Self::required_type).map(|_| Value::Complex(0.0.into()))?,
            "array" => self.array_type(start)?,
            _ => return Ok(None),
        }))
    }

    fn required_type(&mut self) -> Parsed<Value> {
        let (word, span) = self.name()?;
        let prototype = self.nested(|parser| parser.classical_type(word, span))?;
        prototype.ok_or_else(|| self.error(span, format!("expected a type, found `{word}`")))
    }

    /// An argument's `#dim = n` leaves the sizes open, which gives a void prototype.
    fn array_type(&mut self, start: Span) -> Parsed<Value> {
        self.expect_punct('[')?;
        let element = self.required_type()?;
        self.expect_punct(',')?;
        let prototype = if self.eat(Punct('#')) && self.eat_word("dim") && self.eat(Punct('=')) {
            self.size(1).map(|_| Value::Void)?
        } else {
            let mut sizes = Vec::new();
            self.separated(Punct(']'), |parser| parser.size(0).map(|size| sizes.push(size)))?;
            if !(1..=MAX_DIMENSIONS).contains(&sizes.len()) {
                return Err(self.error(self.since(start), format!("an array has 1 to {MAX_DIMENSIONS} dimensions")));
            }
            sizes.into_iter().rev().try_fold(element, |inner, size| self.repeated(inner, size, start))?
        };
        self.expect_punct(']')?;
        Ok(prototype)
    }

    pub(super) fn allocate(&mut self) -> Slot {
        if let Context::Main = self.unit.context {
            self.unit.program.globals.push(Value::Void);
            return Slot::Global(self.unit.program.globals.len() - 1);
        }
        self.unit.scopes.local_slots += 1;
        Slot::Local(self.unit.scopes.local_slots - 1)
    }

    fn declare(&mut self, name: &str, span: Span, symbol: Symbol) -> Parsed {
        if self.unit.scopes.declared_here(name) {
            return Err(self.error(span, format!("`{name}` is already declared")));
        }
        self.unit.scopes.declare(name, symbol);
        Ok(())
    }

    pub(super) fn declare_variable(&mut self, name: &str, span: Span, kind: Kind, prototype: Value) -> Parsed<Slot> {
        let slot = self.allocate();
        self.declare(name, span, Symbol::Variable(Variable { slot, kind, prototype }))?;
        Ok(slot)
    }

    /// The size may stand before the name, as in `qubit[2] q`, or after it, as in `qreg q[2]`.
    pub(super) fn qubit_declaration(&mut self, word: &str, start: Span) -> Parsed {
        self.at_top_level(&format!("`{word}`"), start)?;
        let prototype = self.sized(Value::Qubit(0), start)?;
        let (name, span) = self.name()?;
        let prototype = self.sized(prototype, start)?;
        if self.unit.uses_physical_qubits {
            return Err(self.mixed_qubits(span));
        }
        let first = self.unit.program.qubits;
        let end = first + prototype.as_slice().len();
        let widened = self.unit.program.widen(end);
        self.locate(start, widened)?;
        let qubit = |index| Value::Qubit(index as u32);
        let qubits = if prototype.items().is_some() { (first..end).map(qubit).collect() } else { qubit(first) };
        self.declare(name, span, Symbol::Constant(qubits))?;
        self.semicolon()
    }

    /// A declaration that starts with `const`, `input` or `output`.
    pub(super) fn qualified_declaration(&mut self, qualifier: &str, start: Span) -> Parsed {
        if qualifier != "const" {
            self.at_top_level(&format!("`{qualifier}`"), start)?;
        }
        let (word, span) = self.name()?;
        self.variable_declaration(word, span, qualifier)
    }

    /// A declaration whose type starts with `word`, which has been consumed.
    pub(super) fn variable_declaration(&mut self, word: &str, start: Span, qualifier: &str) -> Parsed {
        let (prototype, (name, span)) = match self.classical_type(word, start)? {
            Some(Value::Void) => return Err(self.error(self.since(start), "only an argument can have `#dim`")),
            Some(prototype) => (prototype, self.name()?),
            // Early drafts of version 3 let a constant go without a type.
            None if qualifier == "const" && self.token == Punct('=') => (Value::Void, (word, start)),
            None => return Err(self.error(start, format!("expected a type, found `{word}`"))),
        };
        let prototype = self.sized(prototype, start)?;
        let global = self.unit.scopes.is_global();
        let boolean = word == "bool" && prototype.items().is_none();
        let mut has_value = true;
        if qualifier == "input" {
            self.parameters(name, &prototype, start)?;
        } else if self.eat(Punct('=')) {
            let value = self.span;
            self.expression()?;
            if boolean {
                self.compute(Compute::Truth, value)?;
            }
            self.convert(&prototype, value)?;
        } else if qualifier == "const" {
            return Err(self.unexpected("`=` and the constant's value"));
        } else if global {
            has_value = false;
        } else {
            self.push(prototype.clone(), start);
        }
        if qualifier == "output" && !matches!(word, "bit" | "creg") {
            self.warn(
                start,
                "this output is not reported; count keys hold only bits, so copy it to an `output bit[n]`",
            );
        }
        self.semicolon()?;

        let kind = match qualifier {
            "const" => match self.take_constant() {
                Some(value) => return self.declare(name, span, Symbol::Constant(value)),
                None => Kind::ReadOnly,
            },
            "input" => Kind::Input,
            _ if boolean => Kind::Boolean,
            _ => Kind::Mutable,
        };
        let slot = self.declare_variable(name, span, kind, prototype.clone())?;
        if has_value {
            self.emit(Instruction::Define(slot), start);
        }
        if let Slot::Global(index) = slot {
            self.unit.program.globals[index] = prototype;
            if global && kind == Kind::Mutable && matches!(word, "bit" | "creg") {
                self.unit.program.registers.push(index);
                self.unit.outputs.extend((qualifier == "output").then_some(index));
            }
        }
        Ok(())
    }

    /// Adds the free parameters of an `input`, one for each element of an array, and pushes its value.
    fn parameters(&mut self, name: &str, prototype: &Value, start: Span) -> Parsed {
        if prototype.as_slice().is_empty() {
            self.push(prototype.clone(), start);
            return Ok(());
        }
        if let Some(items) = prototype.items().filter(|_| prototype.register().is_none()) {
            for (index, item) in items.iter().enumerate() {
                self.parameters(&format!("{name}[{index}]"), item, start)?;
            }
            return self.compute(Compute::List(items.len()), start);
        }
        if self.unit.program.parameters.len() >= limits::PARAMETERS {
            return Err(self.error(start, format!("there are more inputs than the limit of {}", limits::PARAMETERS)));
        }
        self.emit(Instruction::Parameter(self.unit.program.parameters.len()), start);
        self.unit.program.parameters.push(name.into());
        match prototype {
            // An input angle is neither rounded nor wrapped, as in Qiskit. Wrapping would change a controlled rotation.
            Value::Real(_) | Value::Angle(_) | Value::Complex(_) => Ok(()),
            _ => {
                self.push(prototype.clone(), start);
                self.compute(Compute::ConvertExactly, start)
            }
        }
    }

    pub(super) fn open_routine(&mut self, context: Context) {
        self.unit.context = context;
        self.unit.scopes.local_slots = 0;
        self.unit.scopes.open();
    }

    pub(super) fn close_routine(&mut self) -> Context {
        self.unit.scopes.close();
        std::mem::take(&mut self.unit.context)
    }

    /// Compiles `{ … }` in line, behind a jump.
    pub(super) fn routine_body(&mut self, arguments: usize, start: Span) -> Parsed<Routine> {
        let skip = self.emit(Instruction::Jump(0), start);
        let entry = self.unit.program.label();
        if self.token != Punct('{') {
            return Err(self.unexpected("`{`"));
        }
        self.body()?;
        if let Context::Subroutine(_) = self.unit.context {
            self.push(Value::Void, start);
        }
        self.emit(Instruction::Return, start);
        self.unit.program.patch_jump(skip);
        Ok(Routine { entry, arguments, slots: self.unit.scopes.local_slots })
    }

    /// The name of a new gate or subroutine. It may be that of a library gate, which it then hides.
    pub(super) fn routine_name(&mut self) -> Parsed<&'a str> {
        let (name, span) = self.name()?;
        if self.unit.subroutines.contains_key(name) || self.unit.gates.get(name).is_some_and(|gate| gate.depth > 0) {
            return Err(self.error(span, format!("`{name}` is already defined")));
        }
        Ok(name)
    }

    pub(super) fn subroutine_definition(&mut self, start: Span) -> Parsed {
        self.at_top_level("`def`", start)?;
        let name = self.routine_name()?;
        self.unit.gates.remove(name);
        self.open_routine(Context::Subroutine(None));
        let mut arguments = Vec::new();
        let count = self.parenthesised(|parser| parser.argument().map(|argument| arguments.push(argument)))?;
        if self.eat(Token::Arrow) {
            self.unit.context = Context::Subroutine(Some(self.required_type()?));
        }
        let index = self.unit.program.subroutines.len();
        self.unit.subroutines.insert(name.into(), Signature { index, arguments: arguments.into() });
        let routine = self.routine_body(count, start)?;
        self.unit.program.subroutines.push(routine);
        self.close_routine();
        Ok(())
    }

    fn argument(&mut self) -> Parsed<(Kind, Value)> {
        let start = self.span;
        let (kind, prototype) = if self.eat_word("qubit") || self.eat_word("qreg") {
            (Kind::Qubits, self.sized(Value::Qubit(0), start)?)
        } else if self.eat_word("mutable") {
            (Kind::Reference, self.required_type()?)
        } else if self.eat_word("readonly") || self.eat_word("const") {
            (Kind::ReadOnly, self.required_type()?)
        } else {
            (Kind::Mutable, self.required_type()?)
        };
        let (name, span) = self.name()?;
        let prototype = self.sized(prototype, start)?;
        self.declare_variable(name, span, kind, prototype.clone())?;
        Ok((kind, prototype))
    }

    /// What follows the name of a subroutine. As a statement it may take qubits like a gate, as the specification's
    /// examples do.
    pub(super) fn subroutine_call(&mut self, name: &str, statement: bool, start: Span) -> Parsed {
        self.outside_gate("calling a subroutine", start)?;
        let signature = self.unit.subroutines[name].clone();
        let mut expected = signature.arguments.iter();
        let mut argument = |parser: &mut Self| {
            let start = parser.span;
            match expected.next() {
                Some((Kind::Reference, prototype)) => parser.reference_argument(prototype),
                Some((_, prototype)) => parser.expression().and_then(|()| parser.convert(prototype, start)),
                None => parser.expression(),
            }
        };
        let mut count = if statement && self.token != Punct('(') { 0 } else { self.parenthesised(&mut argument)? };
        if statement && count < signature.arguments.len() {
            count += self.separated(Punct(';'), argument)?;
        }
        self.emit(Instruction::Call(signature.index), start);
        self.check_arguments(name, signature.arguments.len(), count, start)
    }

    pub(super) fn check_arguments(&self, name: &str, wanted: usize, given: usize, start: Span) -> Parsed {
        let message = || format!("`{name}` takes {}, but got {given}", plural(wanted, "argument"));
        if given == wanted { Ok(()) } else { Err(self.error(self.since(start), message())) }
    }
}
