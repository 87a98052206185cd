//! Expressions, by precedence climbing. Each leaves one value on the stack.

use std::borrow::Cow;
use std::f64::consts::{E, PI, TAU};

use num_bigint::BigUint;
use num_complex::Complex64;

use super::lexer::Token::{self, Punct};
use super::parser::{Parsed, Parser};
use super::scope::{Symbol, Variable};
use crate::circuit::Span;
use crate::circuit::classical::{Binary, Compute, Function, Int, Value};
use crate::circuit::program::Instruction;

/// Binds tighter than multiplication and looser than a power.
const UNARY: u8 = 12;
/// Converting a literal is quadratic in its length. This many digits cover a condition on 4,000 bits.
const MAX_DIGITS: usize = 1300;

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Parsed {
        self.binding_from(0)
    }

    pub(super) fn in_parentheses<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.between('(', ')', parse)
    }

    /// What `parse` reads in square brackets, if any follow.
    pub(super) fn in_brackets<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<Option<T>> {
        (self.token == Punct('[')).then(|| self.between('[', ']', parse)).transpose()
    }

    /// `{item, …}`, as a list.
    pub(super) fn braced_list(&mut self, item: impl FnMut(&mut Self) -> Parsed) -> Parsed {
        let start = self.span;
        self.between('{', '}', |parser| parser.list(Punct('}'), item, start))
    }

    /// One or more items up to `close`, as a list.
    pub(super) fn list(&mut self, close: Token, item: impl FnMut(&mut Self) -> Parsed, start: Span) -> Parsed {
        match self.separated(close, item)? {
            0 => Err(self.unexpected("an expression")),
            count => self.compute(Compute::List(count), start),
        }
    }

    /// The next token as a binary operator with its precedence. `&&` and `||` have no [`Binary`].
    fn operator(&self) -> Option<(u8, Option<Binary>)> {
        let operator = match (self.token, self.unit.version) {
            // Version 2 has no other expressions. Dialects that add them, such as pytket's, mean exclusive or there.
            (Token::Operator(Binary::Xor), Some(2)) if self.unit.in_gate_angle => Binary::Power,
            (Token::Operator(Binary::Divide), Some(2)) if !self.unit.registers_are_numbers => Binary::DivideReals,
            (Token::Operator(operator), _) => operator,
            (Token::OrElse, _) => return Some((1, None)),
            (Token::AndAlso, _) => return Some((2, None)),
            (Token::Name, _) if self.text() == "in" => Binary::In,
            _ => return None,
        };
        let precedence = match operator {
            Binary::Concatenate => 0,
            Binary::Or => 3,
            Binary::Xor => 4,
            Binary::And => 5,
            Binary::Equal | Binary::NotEqual => 6,
            Binary::Less | Binary::LessOrEqual | Binary::Greater | Binary::GreaterOrEqual | Binary::In => 7,
            Binary::ShiftLeft | Binary::ShiftRight => 8,
            Binary::Add | Binary::Subtract => 9,
            Binary::Multiply | Binary::Divide | Binary::DivideReals | Binary::Remainder => 10,
            Binary::Power => UNARY + 1,
        };
        Some((precedence, Some(operator)))
    }

    /// An expression whose operators have at least this precedence.
    fn binding_from(&mut self, lowest: u8) -> Parsed {
        self.nested(|parser| {
            let start = parser.span;
            parser.unary()?;
            while let Some((precedence, operator)) = parser.operator().filter(|&(precedence, _)| precedence >= lowest) {
                let is_or = parser.token == Token::OrElse;
                parser.advance();
                match operator {
                    Some(operator) => {
                        let (left, cast) = (parser.top_literal(), parser.top_cast());
                        parser.binding_from(if operator == Binary::Power { UNARY } else { precedence + 1 })?;
                        if let Some(doubt) = doubt(operator, left, cast, parser.top_literal()) {
                            parser.warn(start, doubt);
                        }
                        parser.compute(Compute::Binary(operator), start)?;
                    }
                    None => parser.short_circuit(is_or, precedence, start)?,
                }
            }
            Ok(())
        })
    }

    /// The top of the stack, if it is a constant integer without a type.
    fn top_literal(&self) -> Option<i128> {
        if let Value::Int(Int { value, width: 0, .. }) = self.top_constant()? { Some(*value) } else { None }
    }

    /// The type that the top of the stack has just been cast to, if that is an integer.
    fn top_cast(&self) -> Option<Int> {
        match self.unit.program.code[..] {
            [.., Instruction::Push(Value::Int(int)), Instruction::Compute(Compute::Cast)] => Some(int),
            _ => None,
        }
    }

    /// The right side of `||`, which a true left side decides, or of `&&`, which a false one does.
    fn short_circuit(&mut self, decisive: bool, precedence: u8, start: Span) -> Parsed {
        let right = |parser: &mut Self| {
            parser.binding_from(precedence + 1)?;
            parser.compute(Compute::Truth, start)
        };
        if let Some(left) = self.take_constant() {
            if self.locate(start, left.truth())? != decisive {
                return right(self);
            }
            self.discarding(right)?;
            self.push(decisive.into(), start);
            return Ok(());
        }
        if decisive {
            self.compute(Compute::Not, start)?;
        }
        let decided = self.emit(Instruction::JumpUnless(0), start);
        right(self)?;
        let done = self.emit(Instruction::Jump(0), start);
        self.unit.program.patch_jump(decided);
        self.push(decisive.into(), start);
        self.unit.program.patch_jump(done);
        Ok(())
    }

    fn unary(&mut self) -> Parsed {
        let start = self.span;
        let compute = match self.token {
            Token::Operator(Binary::Subtract) => Some(Compute::Negate),
            Token::Operator(Binary::Add) => None,
            Punct('!') => Some(Compute::Not),
            Punct('~') => Some(Compute::Invert),
            _ => {
                self.primary()?;
                return self.selectors(Value::Void, true, start).map(drop);
            }
        };
        self.advance();
        self.binding_from(UNARY)?;
        compute.map_or(Ok(()), |compute| self.compute(compute, start))
    }

    fn primary(&mut self) -> Parsed {
        let (text, start) = (self.text(), self.span);
        let literal = match self.token {
            Token::Name => {
                self.advance();
                return self.named(text, start);
            }
            Token::PhysicalQubit => return self.operand(),
            Punct('(') => return self.in_parentheses(Self::expression),
            Punct('{') => return self.braced_list(Self::expression),
            Token::Integer => integer(&without_separators(text)).ok_or("this number has too many digits"),
            Token::Float => without_separators(text).parse::<f64>().map(Value::from).or(Err("this is not a number")),
            Token::String => bit_string(&text[1..text.len() - 1]).ok_or("a string must be a row of 0s and 1s"),
            _ => return Err(self.unexpected("an expression")),
        };
        let literal = literal.map_err(|message| self.error(start, message))?;
        let is_number = self.token != Token::String;
        self.advance();
        self.push(literal, start);
        if is_number
            && self.token == Token::Name
            && let Some(unit) = unit(self.text())
        {
            self.advance();
            self.push(unit, start);
            self.compute(Compute::Binary(Binary::Multiply), start)?;
        }
        Ok(())
    }

    /// What starts with this name, which has been consumed.
    fn named(&mut self, name: &str, start: Span) -> Parsed {
        let called = self.token == Punct('(');
        if !called && self.unit.scopes.find(name).is_some() {
            return self.read(name, start);
        }
        let constant: Value = match name {
            "pi" | "π" => PI.into(),
            "tau" | "τ" => TAU.into(),
            "euler" | "ℇ" => E.into(),
            "true" => true.into(),
            "false" => false.into(),
            "measure" => return self.measurement(start),
            // Gates have no duration here. NaN is an error wherever the value would matter.
            "durationof" => self.discarding(|parser| parser.in_parentheses(Self::body)).map(|()| f64::NAN.into())?,
            _ => return self.call(name, start),
        };
        self.push(constant, start);
        Ok(())
    }

    /// A call of a subroutine or function, or a cast.
    fn call(&mut self, name: &str, start: Span) -> Parsed {
        if self.unit.subroutines.contains_key(name) {
            return self.subroutine_call(name, false, start);
        }
        if let Some(prototype) = self.classical_type(name, start)? {
            self.in_parentheses(Self::expression)?;
            if name == "bool" {
                return self.compute(Compute::Truth, start);
            }
            self.push(prototype, start);
            return self.compute(Compute::Cast, start);
        }
        let function = Function::named(name).filter(|_| self.token == Punct('('));
        let function = function.ok_or_else(|| self.undeclared(name, start))?;
        let mut count = self.parenthesised(if name == "sizeof" { Self::shape } else { Self::expression })?;
        if name == "sizeof" && count == 1 {
            self.push(Value::int(0), start);
            count += 1;
        }
        self.check_arguments(name, function.arguments, count, start)?;
        self.compute(Compute::Function(function), start)
    }

    /// An argument of `sizeof`. An array variable stands for its type, so that the result is a constant.
    fn shape(&mut self) -> Parsed {
        let (start, address) = (self.span, self.unit.program.code.len());
        let prototype = match self.unit.scopes.find(self.text()) {
            Some((Symbol::Variable(Variable { prototype: list @ Value::List(_), .. }), _)) => Some(list.clone()),
            _ => None,
        };
        self.expression()?;
        if let Some(prototype) = prototype.filter(|_| self.since(start).end == start.end) {
            self.unit.program.truncate(address);
            self.push(prototype, start);
        }
        Ok(())
    }
}

/// Why an operation is probably not what its author meant. `cast` is the type that the left operand was cast to.
fn doubt(operator: Binary, left: Option<i128>, cast: Option<Int>, right: Option<i128>) -> Option<&'static str> {
    let needs_sign_bit = cast.zip(right).is_some_and(|(cast, right)| right > 0 && cast.with(right).value < 0);
    match operator {
        Binary::Xor if left == Some(2) => Some("`^` is exclusive or here; a power is written `**`"),
        Binary::Equal | Binary::NotEqual if needs_sign_bit => {
            Some("these are never equal, since the top bit of an `int` is its sign; cast to `uint`")
        }
        _ => None,
    }
}

/// The factor for a suffix of a number. Durations are in seconds, and a `dt` is taken as a nanosecond.
fn unit(suffix: &str) -> Option<Value> {
    Some(match suffix {
        "im" => Value::Complex(Complex64::I),
        "s" => 1.0.into(),
        "ms" => 1e-3.into(),
        "us" | "µs" | "μs" => 1e-6.into(),
        "ns" | "dt" => 1e-9.into(),
        _ => return None,
    })
}

fn without_separators(digits: &str) -> Cow<'_, str> {
    if digits.bytes().any(|byte| byte == b'_') { digits.replace('_', "").into() } else { digits.into() }
}

/// A literal too wide for an integer becomes a register, since that is what it can be compared with.
fn integer(text: &str) -> Option<Value> {
    let (radix, digits) = match text.as_bytes().get(1) {
        Some(b'x' | b'X') => (16, &text[2..]),
        Some(b'o') => (8, &text[2..]),
        Some(b'b' | b'B') => (2, &text[2..]),
        _ => (10, text),
    };
    if let Ok(value) = i128::from_str_radix(digits, radix) {
        return Some(Value::int(value));
    }
    let number = (digits.len() <= MAX_DIGITS).then(|| BigUint::parse_bytes(digits.as_bytes(), radix))??;
    Some((0..number.bits()).map(|bit| number.bit(bit).into()).collect())
}

fn bit_string(text: &str) -> Option<Value> {
    let bits = text.chars().rev().filter(|&c| c != '_').map(|c| c.to_digit(2).map(|bit| (bit == 1).into()));
    Value::checked_list(bits.collect::<Option<_>>()?).ok()
}
