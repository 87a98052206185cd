//! Gate definitions and calls.

use super::lexer::Token::{self, Punct};
use super::parser::{Context, Parsed, Parser};
use super::scope::{Kind, KnownGate};
use crate::circuit::classical::Value;
use crate::circuit::library::LibraryGate;
use crate::circuit::program::{Body, Definition, Instruction, Modifier, Slot};
use crate::circuit::{Span, library, limits};

impl<'a> Parser<'a> {
    pub(super) fn find_gate(&mut self, name: &str, span: Span) -> Parsed<KnownGate> {
        if let Some(&gate) = self.unit.gates.get(name) {
            return Ok(gate);
        }
        let index = self.unit.program.library_gate(name).ok_or_else(|| self.unknown_gate(name, span))?;
        let disputed_phase = matches!(name, "U" | "u2" | "u3");
        let gate = KnownGate { index: Some(index), depth: 0, size: 1, disputed_phase, ..KnownGate::default() };
        self.unit.gates.insert(name.into(), gate);
        Ok(gate)
    }

    /// `name(angles) qubits`, up to `close`. Opens a scope that holds the arguments, and returns their numbers.
    fn gate_header(&mut self, close: Token) -> Parsed<(&'a str, usize, usize)> {
        let name = self.routine_name()?;
        self.open_routine(Context::Gate(KnownGate { depth: 1, size: 1, ..KnownGate::default() }));
        let argument = |parser: &mut Self, kind, prototype| {
            let (name, span) = parser.name()?;
            parser.declare_variable(name, span, kind, prototype).map(drop)
        };
        let mut angles = 0;
        if self.token == Punct('(') {
            angles = self.parenthesised(|parser| argument(parser, Kind::ReadOnly, 0.0.into()))?;
        }
        let qubits = self.separated(close, |parser| argument(parser, Kind::Qubits, Value::Qubit(0)))?;
        Ok((name, angles, qubits))
    }

    /// The name is bound after the body, so a gate cannot call itself, but can wrap the library gate that it replaces.
    pub(super) fn gate_definition(&mut self, start: Span) -> Parsed {
        self.at_top_level("a gate definition", start)?;
        let (name, angles, qubits) = self.gate_header(Punct('{'))?;
        let routine = self.routine_body(angles + qubits, start)?;
        // Qiskit leaves global phases out of the bodies that it writes, even out of the gate that is nothing else.
        let is_empty = matches!(self.unit.program.code[routine.entry..], [Instruction::Return]);
        if is_empty && (without_number(name), angles, qubits) == ("global_phase", 1, 0) {
            self.close_routine();
            self.bind_gate(name, library::find("gphase"));
            return Ok(());
        }
        let is_angle =
            |instruction: &Instruction| matches!(*instruction, Instruction::Load(Slot::Local(slot)) if slot < angles);
        let ignores_angles = angles > 0 && !self.unit.program.code[routine.entry..].iter().any(is_angle);
        let index = self.unit.program.define_gate(Definition::new(name, angles, qubits, Body::Defined(routine)));
        if let Context::Gate(gate) = self.close_routine() {
            self.unit.gates.insert(name.into(), KnownGate { index: Some(index), ignores_angles, ..gate });
        }
        Ok(())
    }

    pub(super) fn opaque_declaration(&mut self, start: Span) -> Parsed {
        self.at_top_level("`opaque`", start)?;
        let (name, angles, qubits) = self.gate_header(Punct(';'))?;
        self.close_routine();
        // Qiskit writes its delays as opaque gates. Like `u0`, they only wait.
        let known = library::find_standard(if without_number(name) == "delay" { "u0" } else { name });
        self.bind_gate(name, known.filter(|row| (row.angles, row.qubits) == (angles, qubits)));
        self.semicolon()
    }

    /// Makes a name stand for a library gate, or else for an opaque one.
    pub(super) fn bind_gate(&mut self, name: &str, row: Option<&'static LibraryGate>) {
        let definition = row.map(|row| Definition::new(name, row.angles, row.qubits, Body::Library(row)));
        let index = definition.map(|definition| self.unit.program.define_gate(definition));
        self.unit.gates.insert(name.into(), KnownGate { index, ..KnownGate::default() });
    }

    /// A call that starts with the modifier `word`.
    pub(super) fn modified_gate_call(&mut self, word: &str, start: Span) -> Parsed {
        let (mut word, mut span) = (word, start);
        let mut modifiers = Vec::new();
        let mut shows_phase = false;
        loop {
            modifiers.push(match word {
                "inv" => Modifier::Inverse,
                "pow" => {
                    self.in_parentheses(Self::expression)?;
                    let exponent = self.locate(span, self.top_constant().map(Value::finite).transpose())?;
                    shows_phase |= exponent.is_some_and(|exponent| exponent.value.fract() != 0.0);
                    Modifier::Power
                }
                "ctrl" | "negctrl" => {
                    let count =
                        if self.token == Punct('(') { self.in_parentheses(|parser| parser.size(1))? } else { 1 };
                    shows_phase = true;
                    Modifier::Control { count, value: word == "ctrl" }
                }
                _ => break,
            });
            self.expect_punct('@')?;
            (word, span) = self.name()?;
        }
        let gate = self.find_gate(word, span)?;
        if shows_phase && gate.disputed_phase {
            let message = "this modifier makes the global phase of `U`, `u2` or `u3` observable. They have Qiskit's \
                           matrices here; the specification's `U(θ, φ, λ)` has an extra factor exp(iθ/2)";
            self.warn(start, message);
        }
        self.gate_call(word, gate, modifiers, start)
    }

    /// Reads the angles and operands that follow a gate's name, and appends the call.
    pub(super) fn gate_call(&mut self, name: &str, gate: KnownGate, modifiers: Vec<Modifier>, start: Span) -> Parsed {
        let Some(index) = gate.index else {
            return Err(self.error(start, format!("`{name}` is opaque: it has no definition to simulate")));
        };
        if gate.resets && !modifiers.is_empty() {
            return Err(self.error(self.since(start), format!("`{name}` resets a qubit, so it takes no modifier")));
        }
        if let Context::Gate(outer) = &mut self.unit.context {
            outer.resets |= gate.resets;
            outer.depth = outer.depth.max(gate.depth + 1);
            outer.size = outer.size.saturating_add(gate.size);
            outer.disputed_phase |= gate.disputed_phase;
            if gate.depth >= limits::NESTING {
                return Err(self.error(start, format!("gates nest deeper than the limit of {}", limits::NESTING)));
            }
        } else if gate.size > limits::STEPS {
            return Err(
                self.error(start, format!("`{name}` expands to more than the limit of {} gates", limits::STEPS))
            );
        }
        // Only a subroutine could give an unused parameter an effect.
        let angle =
            if gate.ignores_angles && self.unit.subroutines.is_empty() { Self::skip_angle } else { Self::gate_angle };
        let angles = if self.token == Punct('(') { self.parenthesised(angle)? } else { 0 };
        self.duration()?;
        let operands = self.separated(Punct(';'), Self::operand)?;
        let span = self.since(start);
        self.semicolon()?;
        // PennyLane writes one `id` for several qubits.
        let result = if name == "id" && gate.depth == 0 && modifiers.is_empty() && operands > 1 {
            (0..operands).try_for_each(|_| self.unit.program.emit_gate(index, Vec::new(), angles, 1, span))
        } else {
            self.unit.program.emit_gate(index, modifiers, angles, operands, span)
        };
        self.locate(start, result)
    }

    /// Qiskit builds a gate's data into its body, and still passes it as Python prints it, such as `0.5j` or `XYZ`.
    fn skip_angle(&mut self) -> Parsed {
        let (start, mut depth) = (self.span, 0_usize);
        loop {
            match self.token {
                Punct(',') | Punct(')') if depth == 0 => break,
                Punct('(') | Punct('[') => depth += 1,
                Punct(')') | Punct(']') if depth > 0 => depth -= 1,
                Punct(']') | Punct(';') | Token::End => return Err(self.unexpected("`)`")),
                _ => {}
            }
            self.advance();
        }
        self.push(0.0.into(), start);
        Ok(())
    }

    fn gate_angle(&mut self) -> Parsed {
        let start = self.span;
        self.unit.in_gate_angle = true;
        self.expression()?;
        self.unit.in_gate_angle = false;
        self.locate(start, self.top_constant().map(Value::finite).transpose()).map(drop)
    }
}

/// Qiskit numbers the gates that share a name, as in `delay_1407`.
fn without_number(name: &str) -> &str {
    name.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit())
}
