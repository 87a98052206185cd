//! Blocks, branches and loops.

use super::lexer::Token::{self, Punct};
use super::parser::{Context, Parsed, Parser};
use super::scope::{Kind, Loop};
use crate::circuit::Span;
use crate::circuit::classical::{Binary, Compute, Value};
use crate::circuit::program::{Instruction, Slot};

impl Parser<'_> {
    /// A block or a single statement, in a scope of its own.
    pub(super) fn body(&mut self) -> Parsed {
        self.unit.scopes.open();
        self.nested(|parser| {
            if !parser.eat(Punct('{')) {
                return parser.statement();
            }
            while !matches!(parser.token, Punct('}') | Token::End) {
                parser.statement()?;
            }
            parser.expect_punct('}')
        })?;
        self.unit.scopes.close();
        Ok(())
    }

    /// `(condition)`. Returns the jump that is taken if it is false.
    fn condition(&mut self) -> Parsed<usize> {
        let start = self.span;
        self.in_parentheses(Self::expression)?;
        Ok(self.emit(Instruction::JumpUnless(0), start))
    }

    fn patch_jumps(&mut self, jumps: Vec<usize>) {
        jumps.into_iter().for_each(|jump| self.unit.program.patch_jump(jump));
    }

    /// A chain of `else if` is a loop here, so it does not count as nesting.
    pub(super) fn if_statement(&mut self) -> Parsed {
        let mut exits = Vec::new();
        loop {
            let otherwise = self.condition()?;
            self.body()?;
            let start = self.span;
            if !self.eat_word("else") {
                exits.push(otherwise);
                break;
            }
            exits.push(self.emit(Instruction::Jump(0), start));
            self.unit.program.patch_jump(otherwise);
            if !self.eat_word("if") {
                self.body()?;
                break;
            }
        }
        self.patch_jumps(exits);
        Ok(())
    }

    /// Moves the top of the stack to a new, nameless slot.
    fn stash(&mut self, start: Span) -> Slot {
        let slot = self.allocate();
        self.emit(Instruction::Define(slot), start);
        slot
    }

    pub(super) fn switch(&mut self, start: Span) -> Parsed {
        self.in_parentheses(Self::expression)?;
        let subject = self.stash(start);
        self.expect_punct('{')?;
        let mut exits = Vec::new();
        while self.eat_word("case") {
            let start = self.span;
            self.emit(Instruction::Load(subject), start);
            self.list(Punct('{'), Self::expression, start)?;
            self.compute(Compute::Binary(Binary::In), start)?;
            let otherwise = self.emit(Instruction::JumpUnless(0), start);
            self.body()?;
            exits.push(self.emit(Instruction::Jump(0), start));
            self.unit.program.patch_jump(otherwise);
        }
        let has_default = self.eat_word("default");
        if has_default {
            self.body()?;
        }
        self.patch_jumps(exits);
        self.expect(Punct('}'), if has_default { "`}` after `default`" } else { "`case`, `default` or `}`" })
    }

    pub(super) fn while_loop(&mut self, start: Span) -> Parsed {
        let head = self.unit.program.label();
        let exit = self.condition()?;
        self.loop_body(head, exit, start)
    }

    /// The variable's type may be left out, as it was in early drafts of version 3 and in Qiskit's exports of then.
    pub(super) fn for_loop(&mut self, start: Span) -> Parsed {
        let first = self.name()?;
        let (prototype, (name, span)) = match self.classical_type(first.0, first.1)? {
            Some(prototype) => (prototype, self.name()?),
            None => (Value::Void, first),
        };
        // Qiskit declares the variables that it names itself `int`, but writes `_loop_i_0/2` for a real quotient.
        let prototype = if name.starts_with("_loop_i_") { 0.0.into() } else { prototype };
        if !self.eat_word("in") {
            return Err(self.unexpected("`in`"));
        }
        if self.token == Punct('[') {
            self.between('[', ']', Self::index_or_range)?;
        } else {
            self.expression()?;
        }
        let values = self.stash(start);
        self.push(Value::int(0), start);
        let counter = self.stash(start);

        let head = self.unit.program.label();
        let exit = self.emit(Instruction::Next { values, counter, exit: 0 }, start);
        self.convert(&prototype, start)?;
        self.unit.scopes.open();
        let slot = self.declare_variable(name, span, Kind::Mutable, prototype)?;
        self.emit(Instruction::Define(slot), start);
        self.loop_body(head, exit, start)?;
        self.unit.scopes.close();
        Ok(())
    }

    fn loop_body(&mut self, head: usize, exit: usize, start: Span) -> Parsed {
        self.unit.loops.push(Loop { head, exits: vec![exit] });
        self.body()?;
        self.emit(Instruction::Repeat(head), start);
        let exits = self.unit.loops.pop().map(|finished| finished.exits).unwrap_or_default();
        self.patch_jumps(exits);
        Ok(())
    }

    /// `break` or `continue`.
    pub(super) fn leave_loop(&mut self, word: &str, start: Span) -> Parsed {
        let Some(innermost) = self.unit.loops.last_mut() else {
            return Err(self.error(start, format!("`{word}` is allowed only in a loop")));
        };
        if word == "break" {
            innermost.exits.push(self.unit.program.emit(Instruction::Jump(0), start));
        } else {
            self.unit.program.emit(Instruction::Repeat(innermost.head), start);
        }
        self.semicolon()
    }

    pub(super) fn return_statement(&mut self, start: Span) -> Parsed {
        match &self.unit.context {
            Context::Subroutine(Some(prototype)) => {
                let prototype = prototype.clone();
                self.expression()?;
                self.convert(&prototype, start)?;
            }
            Context::Subroutine(None) => self.push(Value::Void, start),
            _ => return Err(self.error(start, "`return` is allowed only in a subroutine")),
        }
        self.emit(Instruction::Return, start);
        self.semicolon()
    }
}
