//! The state of a compilation, and the token stream of the file being read.

use std::fs::File;
use std::path::{Path, PathBuf};

use logos::{Lexer, Logos};
use rustc_hash::FxHashMap;

use super::lexer::Token::{self, Punct};
use super::scope::{KnownGate, Loop, Scopes, Signature};
use crate::circuit::classical::{Compute, Value};
use crate::circuit::program::{Instruction, Program};
use crate::circuit::{CircuitError, Fallible, Source, Span, limits};

pub(super) type Parsed<T = ()> = Result<T, CircuitError>;

/// What the files of one program share.
#[derive(Default)]
pub(super) struct CompilationUnit {
    pub program: Program,
    pub scopes: Scopes,
    pub gates: FxHashMap<Box<str>, KnownGate>,
    pub subroutines: FxHashMap<Box<str>, Signature>,
    /// The loops around the current statement, innermost last.
    pub loops: Vec<Loop>,
    pub context: Context,
    /// The major version, once a version line or a standard include has told it.
    pub version: Option<u8>,
    pub uses_physical_qubits: bool,
    /// The bit registers that are declared `output`.
    pub outputs: Vec<usize>,
    /// The includes that are being read.
    pub open_files: Vec<PathBuf>,
    /// Whether the current expression is a parameter of a gate.
    pub in_gate_angle: bool,
    /// Whether `hqslib1.inc` has been included.
    pub quantinuum: bool,
    /// Whether the current expression is the right side of an assignment in that dialect.
    pub registers_are_numbers: bool,
    nesting: usize,
}

/// What the current statement is part of.
#[derive(Default)]
pub(super) enum Context {
    #[default]
    Main,
    /// A gate, with what is known of its body so far.
    Gate(KnownGate),
    /// A subroutine, with the type of its result.
    Subroutine(Option<Value>),
}

impl CompilationUnit {
    pub fn compile(&mut self, text: &str, name: &str, folder: &Path) -> Parsed {
        let mut parser = self.open(text, name, folder)?;
        while parser.token != Token::End {
            parser.statement()?;
        }
        Ok(())
    }

    pub fn evaluate(expression: &str) -> Parsed<f64> {
        let mut unit = Self { version: Some(2), in_gate_angle: true, ..Self::default() };
        let mut parser = unit.open(expression, "<value>", Path::new(""))?;
        let start = parser.span;
        parser.expression()?;
        parser.expect(Token::End, "the end of the value")?;
        let value = parser.take_constant().unwrap_or(Value::Void);
        parser.locate(start, value.finite()).map(|real| real.value)
    }

    fn open<'a>(&'a mut self, text: &'a str, name: &str, folder: &'a Path) -> Parsed<Parser<'a>> {
        let start = self.program.sources.last().map_or(0, |last| last.start as usize + last.text.len()) + 1;
        if start + text.len() > limits::SOURCE_BYTES {
            let limit = limits::SOURCE_BYTES;
            return Err(CircuitError::new(format!("{name}: the source is longer than the limit of {limit} bytes")));
        }
        let offset = start as u32;
        self.program.sources.push(Source { name: name.into(), text: text.into(), start: offset });
        let span = Span { start: offset, end: offset };
        let lexer = Token::lexer(text);
        let mut parser = Parser { unit: self, folder, lexer, offset, token: Token::End, span, previous_end: offset };
        parser.advance();
        Ok(parser)
    }
}

pub(super) fn read_source(path: &Path) -> Result<String, String> {
    File::open(path).and_then(limits::read_text).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

/// Reads one file.
pub(super) struct Parser<'a> {
    pub unit: &'a mut CompilationUnit,
    pub folder: &'a Path,
    lexer: Lexer<'a, Token>,
    /// What spans add to an offset into this file.
    offset: u32,
    /// The next token, not yet consumed.
    pub token: Token,
    pub span: Span,
    previous_end: u32,
}

impl<'a> Parser<'a> {
    /// The text of the next token.
    pub fn text(&self) -> &'a str {
        self.lexer.slice()
    }

    pub fn advance(&mut self) {
        self.previous_end = self.span.end;
        self.token = self.lexer.next().map_or(Token::End, |token| token.unwrap_or(Token::Invalid));
        let range = self.lexer.span();
        self.span = Span { start: self.offset + range.start as u32, end: self.offset + range.end as u32 };
    }

    /// The text that follows the next token.
    pub fn after_token(&self) -> &'a str {
        self.lexer.remainder()
    }

    /// Consumes the next token together with this many bytes after it.
    pub fn advance_with(&mut self, bytes: usize) {
        self.lexer.bump(bytes);
        self.span.end += bytes as u32;
        self.advance();
    }

    /// Reads on from this position of the file.
    pub fn seek(&mut self, position: u32) {
        self.lexer = Token::lexer(self.lexer.source());
        self.lexer.bump((position - self.offset) as usize);
        self.advance();
    }

    /// Consumes the line from `start` on, whatever it holds, and returns it.
    pub fn rest_of_line(&mut self, start: Span) -> &'a str {
        let rest = &self.lexer.source()[(start.start - self.offset) as usize..];
        let line = &rest[..rest.find(['\r', '\n']).unwrap_or(rest.len())];
        self.seek(start.start + line.len() as u32);
        line
    }

    /// Consumes the next token if it is this one, and says whether it was.
    pub fn eat(&mut self, token: Token) -> bool {
        let found = self.token == token;
        if found {
            self.advance();
        }
        found
    }

    pub fn eat_word(&mut self, word: &str) -> bool {
        self.token == Token::Name && self.text() == word && self.eat(Token::Name)
    }

    pub fn expect(&mut self, token: Token, shown: &str) -> Parsed {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(shown)) }
    }

    pub fn expect_punct(&mut self, symbol: char) -> Parsed {
        if self.eat(Punct(symbol)) { Ok(()) } else { Err(self.unexpected(&format!("`{symbol}`"))) }
    }

    /// What `parse` reads, between two symbols such as brackets.
    pub fn between<T>(&mut self, open: char, close: char, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.expect_punct(open)?;
        let result = parse(self)?;
        self.expect_punct(close).map(|()| result)
    }

    pub fn semicolon(&mut self) -> Parsed {
        if self.eat(Punct(';')) {
            return Ok(());
        }
        // The next token is often on a later line, so point at where the semicolon belongs.
        let gap = Span { start: self.previous_end, end: self.previous_end };
        Err(self.error(gap, self.unexpected("`;`").message()))
    }

    pub fn name(&mut self) -> Parsed<(&'a str, Span)> {
        let found = (self.text(), self.span);
        self.expect(Token::Name, "a name")?;
        Ok(found)
    }

    /// Items with commas between them, and perhaps after them, up to `close`, which is left. Returns their number.
    pub fn separated(&mut self, close: Token, mut item: impl FnMut(&mut Self) -> Parsed) -> Parsed<usize> {
        let mut count = 0;
        while self.token != close {
            item(self)?;
            count += 1;
            if !self.eat(Punct(',')) {
                break;
            }
        }
        Ok(count)
    }

    /// `(item, …)`. Returns the number of items.
    pub fn parenthesised(&mut self, item: impl FnMut(&mut Self) -> Parsed) -> Parsed<usize> {
        self.between('(', ')', |parser| parser.separated(Punct(')'), item))
    }

    /// Every recursion of the parser passes through here, which bounds its use of the stack.
    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.unit.nesting >= limits::NESTING {
            return Err(self.error(self.span, format!("this nests deeper than the limit of {}", limits::NESTING)));
        }
        self.unit.nesting += 1;
        let result = parse(self);
        self.unit.nesting -= 1;
        result
    }

    /// From `start` to the last token consumed.
    pub fn since(&self, start: Span) -> Span {
        Span { start: start.start, end: self.previous_end }
    }

    #[cold]
    pub fn error(&self, span: Span, message: impl Into<String>) -> CircuitError {
        CircuitError::at(&self.unit.program.sources, span, message.into())
    }

    /// Gives a warning about the source from `start` on, unless it has been given before.
    pub fn warn(&mut self, start: Span, message: &str) {
        if !self.unit.program.warnings.iter().any(|warning| warning.message() == message) {
            let warning = self.error(self.since(start), message);
            self.unit.program.warnings.push(warning);
        }
    }

    #[cold]
    pub fn unexpected(&self, wanted: &str) -> CircuitError {
        let found = match self.token {
            Token::End => "the end of the file".into(),
            Token::UnclosedComment => "a comment that is never closed".into(),
            Token::Invalid if self.text().starts_with(['\0', char::REPLACEMENT_CHARACTER]) => {
                "bytes that are not UTF-8 text".into()
            }
            // It may be invisible, or look like the ASCII character that was meant.
            Token::Invalid if let Some(odd) = self.text().chars().next().filter(|c| !c.is_ascii_graphic()) => {
                format!("the character `{}` (U+{:04X})", odd.escape_debug(), u32::from(odd))
            }
            _ => format!("`{}`", self.text().chars().take(40).collect::<String>()),
        };
        let span = if self.token == Token::End { Span { start: self.previous_end, end: 0 } } else { self.span };
        self.error(span, format!("expected {wanted}, found {found}"))
    }

    /// Places a fault at the source from `start` on.
    pub fn locate<T>(&self, start: Span, result: Fallible<T>) -> Parsed<T> {
        result.map_err(|fault| self.error(self.since(start), fault.into_message()))
    }

    /// Appends an instruction for the source from `start` on, and returns its address.
    pub fn emit(&mut self, instruction: Instruction, start: Span) -> usize {
        self.unit.program.emit(instruction, self.since(start))
    }

    pub fn push(&mut self, value: Value, start: Span) {
        self.emit(Instruction::Push(value), start);
    }

    pub fn compute(&mut self, compute: Compute, start: Span) -> Parsed {
        let result = self.unit.program.compute(compute, self.since(start));
        self.locate(start, result)
    }

    /// Converts the top of the stack to a type.
    pub fn convert(&mut self, prototype: &Value, start: Span) -> Parsed {
        self.push(prototype.clone(), start);
        self.compute(Compute::Convert, start)
    }

    /// The top of the stack, if it is a constant.
    pub fn top_constant(&self) -> Option<&Value> {
        self.unit.program.constants(1)?.next()
    }

    /// Removes and returns the top of the stack, if it is a constant.
    pub fn take_constant(&mut self) -> Option<Value> {
        let value = self.top_constant()?.clone();
        self.unit.program.truncate(self.unit.program.code.len() - 1);
        Some(value)
    }

    /// Checks what `parse` reads, and drops its code.
    pub fn discarding(&mut self, parse: impl FnOnce(&mut Self) -> Parsed) -> Parsed {
        let (address, loops) = (self.unit.program.code.len(), std::mem::take(&mut self.unit.loops));
        parse(self)?;
        self.unit.program.truncate(address);
        self.unit.loops = loops;
        Ok(())
    }
}
