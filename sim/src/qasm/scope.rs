//! What names stand for, and where variables are kept. Gates and subroutines have tables of their own.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::circuit::classical::Value;
use crate::circuit::program::Slot;

#[derive(Clone)]
pub(super) enum Symbol {
    /// A `const`, or qubits that are known while compiling.
    Constant(Value),
    Variable(Variable),
}

#[derive(Clone)]
pub(super) struct Variable {
    pub slot: Slot,
    pub kind: Kind,
    /// Void if the type is known only at run time.
    pub prototype: Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Mutable,
    /// A mutable `bool`. Unlike a `bit`, it can be given a whole register.
    Boolean,
    ReadOnly,
    /// Read-only, and visible in gates.
    Input,
    /// The slot holds cells of other variables.
    Reference,
    Qubits,
}

impl Symbol {
    pub fn is_quantum(&self) -> bool {
        match self {
            Self::Constant(value) => matches!(value.as_slice(), [] | [Value::Qubit(_), ..]),
            Self::Variable(variable) => variable.kind == Kind::Qubits,
        }
    }
}

/// What the parser knows about a gate.
#[derive(Clone, Copy, Default)]
pub(super) struct KnownGate {
    /// Its place in the program's table, or `None` if it is opaque.
    pub index: Option<usize>,
    /// How deep definitions nest in it; 0 for a library gate.
    pub depth: usize,
    /// The calls in its full expansion, counting loops once.
    pub size: usize,
    /// It uses `U`, `u2` or `u3`, whose global phases differ between Qiskit and the specification.
    pub disputed_phase: bool,
    /// It resets a qubit, as Qiskit's `initialize` does in version 2.
    pub resets: bool,
    /// It is defined, and its body uses none of its parameters.
    pub ignores_angles: bool,
}

/// A subroutine's place in the program's table, and the kinds and prototypes of its arguments.
#[derive(Clone)]
pub(super) struct Signature {
    pub index: usize,
    pub arguments: Rc<[(Kind, Value)]>,
}

/// The address that a loop's `continue` goes to, and those of the jumps that leave it.
pub(super) struct Loop {
    pub head: usize,
    pub exits: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Scopes {
    /// The meanings of each name with the depths of their scopes, innermost last.
    meanings: FxHashMap<Box<str>, Vec<(usize, Symbol)>>,
    /// The names that each open scope has declared. The global scope never closes and is not listed.
    open: Vec<Vec<Box<str>>>,
    /// The slots used by the gate or subroutine being compiled.
    pub local_slots: usize,
}

impl Scopes {
    pub fn is_global(&self) -> bool {
        self.open.is_empty()
    }

    pub fn open(&mut self) {
        self.open.push(Vec::new());
    }

    pub fn close(&mut self) {
        for name in self.open.pop().into_iter().flatten() {
            self.meanings.get_mut(&name).and_then(Vec::pop);
        }
    }

    /// The symbol, and whether it is global.
    pub fn find(&self, name: &str) -> Option<(&Symbol, bool)> {
        self.meanings.get(name)?.last().map(|(depth, symbol)| (symbol, *depth == 0))
    }

    pub fn declared_here(&self, name: &str) -> bool {
        self.meanings.get(name).and_then(|meanings| meanings.last()).is_some_and(|(depth, _)| *depth == self.open.len())
    }

    pub fn declare(&mut self, name: &str, symbol: Symbol) {
        self.meanings.entry(name.into()).or_default().push((self.open.len(), symbol));
        if let Some(names) = self.open.last_mut() {
            names.push(name.into());
        }
    }
}
