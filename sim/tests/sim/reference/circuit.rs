//! The reference's circuits: plain lists of statements.

/// `slope` times a parameter, if there is one, plus `constant`.
#[derive(Clone, Copy, Default)]
pub struct Angle {
    pub slope: f64,
    pub parameter: Option<usize>,
    pub constant: f64,
}

impl Angle {
    pub fn linear(slope: f64, parameter: usize) -> Self {
        Self { slope, parameter: Some(parameter), constant: 0.0 }
    }

    pub fn value(self, values: &[f64]) -> f64 {
        self.parameter.map_or(self.constant, |parameter| self.slope * values[parameter] + self.constant)
    }
}

impl From<f64> for Angle {
    fn from(constant: f64) -> Self {
        Self { constant, ..Self::default() }
    }
}

/// A gate that acts where each control qubit has the value paired with it.
#[derive(Clone)]
pub struct Gate {
    pub controls: Vec<(usize, bool)>,
    pub name: &'static str,
    pub angles: Vec<Angle>,
    pub targets: Vec<usize>,
}

impl Gate {
    /// The gate as gates of at most one angle, in the order in which they act.
    pub fn factors(&self) -> Vec<(&'static str, Angle)> {
        match (self.name, &self.angles[..]) {
            ("u", &[theta, phi, lambda]) => vec![("p", lambda), ("ry", theta), ("p", phi)],
            (name, angles) => vec![(name, angles.first().copied().unwrap_or_default())],
        }
    }
}

/// A register's number, and an index in it.
pub type Bit = (usize, usize);

#[derive(Clone, Copy)]
pub enum Condition {
    Bit(Bit, bool),
    /// A register holds a number.
    Equals(usize, u64),
}

#[derive(Clone)]
pub enum Statement {
    Gate(Gate),
    Repeat(usize, Vec<Gate>),
    Measure(usize, Bit),
    Reset(usize),
    If(Condition, Vec<Statement>),
}

#[derive(Clone, Default)]
pub struct Circuit {
    qubits: usize,
    pub parameters: usize,
    /// The number of bits in each.
    pub registers: Vec<usize>,
    pub statements: Vec<Statement>,
}

/// Each row is `method(angles; controls; targets) "gate"`.
macro_rules! named_gates {
    ($($method:ident($($angle:ident),*; $($control:ident),*; $($target:ident),*) $name:literal)*) => {$(
        pub fn $method(
            &mut self, $($angle: impl Into<Angle>,)* $($control: usize,)* $($target: usize),*
        ) -> &mut Self {
            self.controlled(&[$(($control, true)),*], $name, &[$($angle.into()),*], &[$($target),*])
        }
    )*};
}

impl Circuit {
    pub fn new(qubits: usize) -> Self {
        Self { qubits, ..Self::default() }
    }

    pub fn qubits(&self) -> usize {
        self.qubits
    }

    /// Adds a free parameter.
    pub fn parameter(&mut self) -> Angle {
        self.parameters += 1;
        Angle::linear(1.0, self.parameters - 1)
    }

    pub fn push(&mut self, statement: Statement) -> &mut Self {
        self.statements.push(statement);
        self
    }

    pub fn controlled(
        &mut self,
        controls: &[(usize, bool)],
        name: &'static str,
        angles: &[Angle],
        targets: &[usize],
    ) -> &mut Self {
        self.push(Statement::Gate(Gate {
            controls: controls.into(),
            name,
            angles: angles.into(),
            targets: targets.into(),
        }))
    }

    named_gates! {
        h(;; a) "h"
        x(;; a) "x"
        t(;; a) "t"
        tdg(;; a) "tdg"
        sx(;; a) "sx"
        rx(theta;; a) "rx"
        ry(theta;; a) "ry"
        rz(theta;; a) "rz"
        u(theta, phi, lambda;; a) "u"
        cx(; a; b) "x"
        cy(; a; b) "y"
        cz(; a; b) "z"
        cp(lambda; a; b) "p"
        cry(theta; a; b) "ry"
        swap(;; a, b) "swap"
        rxx(theta;; a, b) "rxx"
        ryy(theta;; a, b) "ryy"
        rzz(theta;; a, b) "rzz"
        ccx(; a, b; c) "x"
        cswap(; a; b, c) "swap"
    }

    pub fn measure(&mut self, qubit: usize, bit: Bit) -> &mut Self {
        self.push(Statement::Measure(qubit, bit))
    }

    pub fn reset(&mut self, qubit: usize) -> &mut Self {
        self.push(Statement::Reset(qubit))
    }

    /// Runs what `add` adds only if the condition holds.
    pub fn when(&mut self, condition: Condition, add: impl FnOnce(&mut Self)) -> &mut Self {
        let mut body = Self::new(self.qubits);
        add(&mut body);
        self.push(Statement::If(condition, body.statements))
    }

    /// All the gates in order, of a circuit that has nothing else.
    pub fn gates(&self) -> Vec<&Gate> {
        let mut gates = Vec::new();
        for statement in &self.statements {
            match statement {
                Statement::Gate(gate) => gates.push(gate),
                Statement::Repeat(times, motif) => gates.extend((0..*times).flat_map(|_| motif)),
                _ => panic!("a circuit that branches has no single list of gates"),
            }
        }
        gates
    }

    /// Appends `other`, with its qubit `n` on `qubits[n]`. The two share their parameters and registers.
    pub fn append(&mut self, other: &Self, qubits: &[usize]) -> &mut Self {
        self.statements.extend(other.statements.iter().map(|statement| statement.on(qubits)));
        self
    }
}

impl Statement {
    fn on(&self, qubits: &[usize]) -> Self {
        let moved = |gate: &Gate| Gate {
            controls: gate.controls.iter().map(|&(qubit, value)| (qubits[qubit], value)).collect(),
            targets: gate.targets.iter().map(|&qubit| qubits[qubit]).collect(),
            ..gate.clone()
        };
        match self {
            Self::Gate(gate) => Self::Gate(moved(gate)),
            Self::Repeat(times, motif) => Self::Repeat(*times, motif.iter().map(moved).collect()),
            Self::Measure(qubit, bit) => Self::Measure(qubits[*qubit], *bit),
            Self::Reset(qubit) => Self::Reset(qubits[*qubit]),
            Self::If(condition, body) => Self::If(*condition, body.iter().map(|inner| inner.on(qubits)).collect()),
        }
    }
}
