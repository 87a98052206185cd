//! Tells statements apart, and reads the small ones.

use super::lexer::Token::{self, Punct};
use super::parser::{Context, Parsed, Parser, read_source};
use crate::circuit::library;
use crate::circuit::program::Instruction;
use crate::circuit::{CircuitError, Span, limits};

impl Parser<'_> {
    pub(super) fn statement(&mut self) -> Parsed {
        let start = self.span;
        match self.token {
            Token::Name => {}
            Punct(';') => return self.semicolon(),
            Punct('{') => return self.body(),
            Punct('#') | Punct('@') => return self.directive(start),
            Punct('(') | Punct('!') | Punct('~') => return self.expression_statement(),
            _ => return Err(self.unexpected("a statement")),
        }
        let (word, _) = self.name()?;
        // The program's own names come before keywords: `input`, `box` or `delay` may be names in version 2.
        if matches!(self.token, Punct('[') | Punct('=') | Token::Update(_)) {
            if self.unit.scopes.find(word).is_some() {
                return self.assignment(word, start);
            }
        } else if let Some(&gate) = self.unit.gates.get(word) {
            return self.gate_call(word, gate, Vec::new(), start);
        }
        self.keyword_statement(word, start)
    }

    fn keyword_statement(&mut self, word: &str, start: Span) -> Parsed {
        match word {
            "OPENQASM" => self.version(start),
            "include" => self.include(start),
            "qreg" | "qubit" => self.qubit_declaration(word, start),
            "const" | "input" | "output" => self.qualified_declaration(word, start),
            "creg" | "bit" | "bool" | "int" | "uint" | "float" | "angle" | "complex" | "duration" | "stretch"
            | "array" => self.variable_declaration(word, start, ""),
            "let" => self.alias_declaration(start),
            "gate" => self.gate_definition(start),
            "opaque" => self.opaque_declaration(start),
            "def" => self.subroutine_definition(start),
            "ctrl" | "negctrl" | "inv" | "pow" => self.modified_gate_call(word, start),
            "measure" => self.measure_statement(start),
            "reset" => self.reset(start),
            "barrier" | "delay" | "nop" => self.timing(),
            _ if self.unit.quantinuum && is_scheduling_hint(word) => self.timing(),
            "box" => self.duration().and_then(|()| self.body()),
            "if" => self.if_statement(),
            "for" => self.for_loop(start),
            "while" => self.while_loop(start),
            "switch" => self.switch(start),
            "break" | "continue" => self.leave_loop(word, start),
            "return" => self.return_statement(start),
            "end" => {
                self.outside_gate("`end`", start)?;
                self.emit(Instruction::End, start);
                self.semicolon()
            }
            "pragma" => self.directive(start),
            "else" | "case" | "default" => Err(self.error(start, format!("`{word}` is out of place here"))),
            "cal" | "defcal" | "defcalgrammar" => {
                Err(self.error(start, format!("pulse calibration (`{word}`) is not supported")))
            }
            "extern" => Err(self.error(start, "`extern` is not supported; write the function with `def`")),
            _ => self.other_statement(word, start),
        }
    }

    fn other_statement(&mut self, word: &str, start: Span) -> Parsed {
        if self.unit.subroutines.contains_key(word) {
            self.subroutine_call(word, true, start)?;
            self.emit(Instruction::Pop, start);
            return self.semicolon();
        }
        // A bracket may also open a gate's duration, as in `x[20ns] q`.
        let assigns = || self.after_token().split(';').next().is_some_and(|statement| statement.contains('='));
        if matches!(self.token, Punct('=') | Token::Update(_)) || (self.token == Punct('[') && assigns()) {
            return Err(self.undeclared(word, start));
        }
        if matches!(self.token, Token::Operator(_) | Punct(';')) && self.unit.scopes.find(word).is_some() {
            self.seek(start.start);
            return self.expression_statement();
        }
        let gate = self.find_gate(word, start)?;
        self.gate_call(word, gate, Vec::new(), start)
    }

    fn expression_statement(&mut self) -> Parsed {
        let start = self.span;
        self.expression()?;
        self.emit(Instruction::Pop, start);
        self.semicolon()
    }

    pub(super) fn unknown_gate(&self, name: &str, span: Span) -> CircuitError {
        let lower = name.to_lowercase();
        let is_keyword = ["include", "qreg", "creg", "qubit", "bit", "gate", "measure", "reset", "barrier", "if"];
        let hint = if lower == "openqasm" {
            "; the version line starts with `OPENQASM`".into()
        } else if library::find(&lower).is_some() || (lower != name && is_keyword.contains(&&*lower)) {
            format!("; names are case-sensitive, so write `{lower}`")
        } else {
            String::new()
        };
        self.error(span, format!("there is no gate `{name}`{hint}"))
    }

    pub(super) fn at_top_level(&self, what: &str, start: Span) -> Parsed {
        if self.unit.scopes.is_global() {
            return Ok(());
        }
        Err(self.error(start, format!("{what} is allowed only at the top level")))
    }

    pub(super) fn outside_gate(&self, what: &str, start: Span) -> Parsed {
        match self.unit.context {
            Context::Gate(_) => Err(self.error(start, format!("{what} is not allowed in a gate; use `def`"))),
            _ => Ok(()),
        }
    }

    fn version(&mut self, start: Span) -> Parsed {
        let version = match self.text().split('.').next() {
            Some("2") => 2,
            Some("3") => 3,
            _ => return Err(self.unexpected("version 2 or 3")),
        };
        self.advance();
        if *self.unit.version.get_or_insert(version) != version {
            return Err(self.error(self.since(start), "this version differs from the one that the program began in"));
        }
        self.semicolon()
    }

    fn include(&mut self, start: Span) -> Parsed {
        self.at_top_level("`include`", start)?;
        let (quoted, span) = (self.text(), self.span);
        self.expect(Token::String, "a file name in quotes")?;
        self.semicolon()?;
        let file = &quoted[1..quoted.len() - 1];
        let path = self.folder.join(file);
        // The standard libraries are built in. Without a version line, they tell the version.
        let name = path.file_name().and_then(|name| name.to_str());
        if let Some(name @ ("stdgates.inc" | "qelib1.inc" | "hqslib1.inc" | "hqslib1_dev.inc")) = name {
            self.unit.version.get_or_insert(if name == "stdgates.inc" { 3 } else { 2 });
            if name.starts_with("hqslib1") {
                self.unit.quantinuum = true;
                library::QUANTINUUM_GATES.iter().for_each(|row| self.bind_gate(row.names, Some(row)));
            }
            return Ok(());
        }
        let identity = path.canonicalize().ok().filter(|path| path.is_file());
        let identity = identity.ok_or_else(|| self.error(span, format!("there is no file {}", path.display())))?;
        if self.unit.open_files.contains(&identity) {
            return Err(self.error(span, format!("`{file}` includes itself")));
        }
        if self.unit.program.sources.len() > limits::INCLUDES {
            return Err(self.error(span, format!("there are more includes than the limit of {}", limits::INCLUDES)));
        }
        let text = read_source(&path).map_err(|message| self.error(span, message))?;
        self.unit.open_files.push(identity);
        self.nested(|parser| parser.unit.compile(&text, &path.display().to_string(), path.parent().unwrap_or(&path)))?;
        self.unit.open_files.pop();
        Ok(())
    }

    /// Skips a pragma or an annotation, unless it is known to change the result.
    fn directive(&mut self, start: Span) -> Parsed {
        let line = self.rest_of_line(start);
        let words: Vec<_> =
            line.trim_start_matches('#').split([' ', '\t', '(']).filter(|word| !word.is_empty()).collect();
        let span = Span { start: start.start, end: start.start + line.len() as u32 };
        let starts_name = |text: &str| text.starts_with(|c: char| c.is_alphabetic() || c == '_');
        match words[..] {
            ["pragma", "braket", "unitary" | "noise", ..] => {
                Err(self.error(span, "this pragma would change the state, and is not supported"))
            }
            ["pragma", ..] => Ok(()),
            _ if line.strip_prefix('@').is_some_and(starts_name) => Ok(()),
            _ => Err(self.error(span, "expected a pragma or an annotation; comments start with `//`")),
        }
    }

    /// An optional `[duration]`, which has no effect.
    pub(super) fn duration(&mut self) -> Parsed {
        self.in_brackets(|parser| parser.discarding(Self::expression)).map(drop)
    }

    /// What follows `barrier`, `delay` or `nop`, which have no effect.
    fn timing(&mut self) -> Parsed {
        self.duration()?;
        // pytket's barriers may hold bits.
        let operand = |parser: &mut Self| match parser.unit.version {
            Some(2) if parser.is_at_classical_name() => parser.expression(),
            _ => parser.operand(),
        };
        self.discarding(|parser| parser.separated(Punct(';'), operand).map(drop))?;
        self.semicolon()
    }

    /// What follows `measure` in an expression.
    pub(super) fn measurement(&mut self, start: Span) -> Parsed {
        self.outside_gate("`measure`", start)?;
        self.operand()?;
        self.emit(Instruction::Measure, start);
        Ok(())
    }

    fn measure_statement(&mut self, start: Span) -> Parsed {
        self.measurement(start)?;
        if self.eat(Token::Arrow) {
            let (name, span) = self.name()?;
            let place = self.place(name, span)?;
            self.emit(Instruction::MoveToTop(place.operands), start);
            self.emit(place.store(), start);
        } else {
            self.emit(Instruction::Pop, start);
        }
        self.semicolon()
    }

    fn reset(&mut self, start: Span) -> Parsed {
        match &mut self.unit.context {
            Context::Gate(gate) if self.unit.version == Some(2) => gate.resets = true,
            _ => self.outside_gate("`reset`", start)?,
        }
        loop {
            self.operand()?;
            self.emit(Instruction::Reset, start);
            if !self.eat(Punct(',')) {
                return self.semicolon();
            }
        }
    }
}

/// Whether this is one of the barriers of Quantinuum's `hqslib1_dev.inc`, such as `order2`.
fn is_scheduling_hint(word: &str) -> bool {
    let qubits = word.strip_prefix("order").or(word.strip_prefix("group"));
    qubits.is_some_and(|qubits| matches!(qubits.parse(), Ok(2..=20)))
}
