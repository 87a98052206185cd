//! The gates that every circuit can use, one row each: `stdgates.inc`, Qiskit's extended `qelib1.inc`, and the rest of
//! Qiskit's standard gates, and then Braket's and Quantinuum's. The matrices are those tools', global phase included.

use std::f64::consts::{FRAC_1_SQRT_2 as ROOT_HALF, FRAC_PI_2, TAU};

use num_complex::Complex64;
use smallvec::SmallVec;

use super::classical::Real;
use super::step::NO_TARGET;
use super::{Gate, Matrix2, QubitValue};
use crate::matrix::{self, IDENTITY, NOT, ONE, ZERO, diagonal, tabulate};

#[derive(Debug)]
pub(crate) struct LibraryGate {
    /// Its standard name and then its others, separated by spaces.
    pub names: &'static str,
    pub angles: usize,
    pub qubits: usize,
    action: Action,
}

#[derive(Debug)]
enum Action {
    /// The last qubit is the target, and the others are controls.
    Controlled(Shape),
    /// A sequence of such gates, which the function makes from the angles.
    Composite(fn(&mut Parts<'_>, &[Real])),
}

/// A 2×2 matrix as a function of angles.
#[derive(Clone, Copy, Debug)]
enum Shape {
    Fixed(&'static Matrix2),
    /// Each angle appears only as `exp(±i × angle)`.
    Phases(fn(&[f64]) -> Matrix2),
    /// Like `Phases`, except that the first angle is halved.
    Rotation(fn(&[f64]) -> Matrix2),
}
use Shape::{Fixed, Phases, Rotation};

const fn complex(re: f64, im: f64) -> Complex64 {
    Complex64::new(re, im)
}

const I: Complex64 = Complex64::I;
const MINUS_I: Complex64 = complex(0.0, -1.0);

const ID: Shape = Fixed(&IDENTITY);
const X: Shape = Fixed(&NOT);
const Y: Shape = Fixed(&matrix::Y);
const Z: Shape = Fixed(&matrix::Z);
const H: Shape = Fixed(&[[complex(ROOT_HALF, 0.0); 2], [complex(ROOT_HALF, 0.0), complex(-ROOT_HALF, 0.0)]]);
const S: Shape = Fixed(&diagonal(ONE, I));
const SDG: Shape = Fixed(&diagonal(ONE, MINUS_I));
const SX: Shape = Fixed(&[[complex(0.5, 0.5), complex(0.5, -0.5)], [complex(0.5, -0.5), complex(0.5, 0.5)]]);
const SXDG: Shape = Fixed(&[[complex(0.5, -0.5), complex(0.5, 0.5)], [complex(0.5, 0.5), complex(0.5, -0.5)]]);
const IX: Shape = Fixed(&[[ZERO, I], [I, ZERO]]);
const IZ: Shape = Fixed(&diagonal(I, MINUS_I));
const P: Shape = Phases(|a| diagonal(ONE, Complex64::cis(a[0])));
const RX: Shape = Rotation(|a| rotation(a[0], MINUS_I));
const RY: Shape = Rotation(|a| rotation(a[0], ONE));
const RZ: Shape = Rotation(|a| {
    let phase = Complex64::cis(a[0] / 2.0);
    diagonal(phase.conj(), phase)
});
const R: Shape = Rotation(|a| rotation(a[0], MINUS_I * Complex64::cis(a[1])));
const U: Shape = Rotation(|a| euler(a[0], a[1], a[2]));
const PHASED_U: Shape = Rotation(|a| euler(a[0], a[1], a[2]).map(|row| row.map(|entry| entry * Complex64::cis(a[3]))));

/// A rotation about an axis on the equator, whose lower left entry has the phase `direction`.
fn rotation(theta: f64, direction: Complex64) -> Matrix2 {
    let (sin, cos) = (theta / 2.0).sin_cos();
    [[cos.into(), -sin * direction.conj()], [sin * direction, cos.into()]]
}

fn euler(theta: f64, phi: f64, lambda: f64) -> Matrix2 {
    let ((sin, cos), phi, lambda) = ((theta / 2.0).sin_cos(), Complex64::cis(phi), Complex64::cis(lambda));
    [[cos.into(), -sin * lambda], [sin * phi, cos * phi * lambda]]
}

const fn row(names: &'static str, angles: usize, qubits: usize, shape: Shape) -> LibraryGate {
    LibraryGate { names, angles, qubits, action: Action::Controlled(shape) }
}

const fn composite(names: &'static str, angles: usize, qubits: usize, parts: fn(&mut Parts, &[Real])) -> LibraryGate {
    LibraryGate { names, angles, qubits, action: Action::Composite(parts) }
}

#[rustfmt::skip]
static GATES: &[LibraryGate] = &[
    row("gphase global_phase", 1, 0, Phases(|a| diagonal(Complex64::cis(a[0]), Complex64::cis(a[0])))),
    row("id", 0, 1, ID),
    row("u0", 1, 1, ID),
    row("x", 0, 1, X),
    row("y", 0, 1, Y),
    row("z", 0, 1, Z),
    row("h", 0, 1, H),
    row("s", 0, 1, S),
    row("sdg", 0, 1, SDG),
    row("t", 0, 1, Fixed(&diagonal(ONE, complex(ROOT_HALF, ROOT_HALF)))),
    row("tdg", 0, 1, Fixed(&diagonal(ONE, complex(ROOT_HALF, -ROOT_HALF)))),
    row("sx", 0, 1, SX),
    row("sxdg", 0, 1, SXDG),
    row("rx", 1, 1, RX),
    row("ry", 1, 1, RY),
    row("rz", 1, 1, RZ),
    row("r", 2, 1, R),
    row("p phase u1", 1, 1, P),
    row("u2", 2, 1, Phases(|a| euler(FRAC_PI_2, a[0], a[1]))),
    row("u u3 U", 3, 1, U),
    row("cx CX cnot", 0, 2, X),
    row("cy", 0, 2, Y),
    row("cz", 0, 2, Z),
    row("ch", 0, 2, H),
    row("cs", 0, 2, S),
    row("csdg", 0, 2, SDG),
    row("csx", 0, 2, SX),
    row("crx", 1, 2, RX),
    row("cry", 1, 2, RY),
    row("crz", 1, 2, RZ),
    row("cp cphase cu1", 1, 2, P),
    row("cu3", 3, 2, U),
    row("cu", 4, 2, PHASED_U),
    row("ccx", 0, 3, X),
    row("ccz", 0, 3, Z),
    row("c3x", 0, 4, X),
    row("c3sx c3sqrtx", 0, 4, SX),
    row("c4x", 0, 5, X),
    composite("swap", 0, 2, |g, _| { g.cx(0, 1).cx(1, 0).cx(0, 1); }),
    composite("cswap", 0, 3, |g, _| { g.cx(2, 1).add(X, &[], &[0, 1, 2]).cx(2, 1); }),
    composite("iswap", 0, 2, |g, _| { g.cx(0, 1).add(IX, &[], &[1, 0]).cx(0, 1); }),
    composite("dcx", 0, 2, |g, _| { g.cx(0, 1).cx(1, 0); }),
    composite("ecr", 0, 2, |g, _| { g.on(S, 0).add(RX, &[FRAC_PI_2.into()], &[1]).cx(0, 1).on(X, 0); }),
    composite("rzz", 1, 2, |g, a| { g.rzz(a); }),
    composite("rxx", 1, 2, |g, a| { g.rxx(a); }),
    composite("ryy", 1, 2, |g, a| { g.ryy(a); }),
    composite("rzx", 1, 2, |g, a| { g.on(H, 1).rzz(a).on(H, 1); }),
    composite("xx_plus_yy", 2, 2, |g, a| { g.cx(1, 0).add(R, a, &[0, 1]).cx(1, 0); }),
    composite("xx_minus_yy", 2, 2, |g, a| { g.cx(1, 0).on(X, 0).add(R, a, &[0, 1]).on(X, 0).cx(1, 0); }),
    composite("rccx", 0, 3, |g, _| { g.add(Z, &[], &[0, 2]).add(IX, &[], &[0, 1, 2]); }),
    composite("rc3x rcccx", 0, 4, |g, _| { g.add(IZ, &[], &[0, 1, 3]).add(IX, &[], &[0, 1, 2, 3]); }),
];

/// Braket's names for some of those gates. It writes these, and its own gates, with neither a definition nor an
/// include.
#[rustfmt::skip]
static BRAKET_NAMES: &[(&str, &str)] = &[
    ("i", "id"), ("si", "sdg"), ("ti", "tdg"), ("v", "sx"), ("vi", "sxdg"), ("phaseshift", "p"), ("prx", "r"),
    ("cv", "csx"), ("cphaseshift", "cp"), ("ccnot", "ccx"), ("xx", "rxx"), ("yy", "ryy"), ("zz", "rzz"),
];

#[rustfmt::skip]
static BRAKET_GATES: &[LibraryGate] = &[
    row("gpi", 1, 1, Phases(|a| [[ZERO, Complex64::cis(-a[0])], [Complex64::cis(a[0]), ZERO]])),
    row("gpi2", 1, 1, Phases(|a| rotation(FRAC_PI_2, MINUS_I * Complex64::cis(a[0])))),
    composite("cphaseshift00", 1, 2, |g, a| { g.on(X, 0).on(X, 1).add(P, a, &[0, 1]).on(X, 0).on(X, 1); }),
    composite("cphaseshift01", 1, 2, |g, a| { g.on(X, 0).add(P, a, &[0, 1]).on(X, 0); }),
    composite("cphaseshift10", 1, 2, |g, a| { g.on(X, 1).add(P, a, &[0, 1]).on(X, 1); }),
    composite("pswap", 1, 2, |g, a| { g.cx(0, 1).add(P, a, &[1]).cx(1, 0).cx(0, 1); }),
    composite("xy", 1, 2, |g, a| { g.cx(1, 0).add(RX, &[a[0].scaled(-1.0)], &[0, 1]).cx(1, 0); }),
    composite("ms", 3, 2, |g, a| {
        g.add(P, &[a[0].scaled(-1.0)], &[0]).add(P, &[a[1].scaled(-1.0)], &[1]);
        g.rxx(&a[2..]).add(P, &a[..1], &[0]).add(P, &a[1..2], &[1]);
    }),
];

/// The gates that only `hqslib1.inc` and `hqslib1_dev.inc` have.
#[rustfmt::skip]
pub(crate) static QUANTINUUM_GATES: &[LibraryGate] = &[
    row("Rz", 1, 1, RZ),
    row("U1q", 2, 1, R),
    row("sleep", 1, 1, ID),
    // These headers define it as the inverse of Qiskit's.
    row("c3sqrtx", 0, 4, SXDG),
    composite("ZZ", 0, 2, |g, _| { g.rzz(&[FRAC_PI_2.into()]); }),
    composite("RZZ", 1, 2, |g, a| { g.rzz(a); }),
    composite("Rxxyyzz", 3, 2, |g, a| { g.rxx(&a[..1]).ryy(&a[1..2]).rzz(&a[2..]); }),
];

/// Each row has the standard names of a gate with no control, with one, and so on. `-` is a form without a name.
#[rustfmt::skip]
static CONTROLLED_FORMS: &[&str] = &[
    "x cx ccx c3x c4x", "y cy", "z cz ccz", "h ch", "s cs", "sdg csdg", "sx csx - c3sx", "rx crx", "ry cry", "rz crz",
    "gphase p cp", "u cu", "swap cswap",
];

pub(crate) fn find(name: &str) -> Option<&'static LibraryGate> {
    let name = BRAKET_NAMES.iter().find(|names| names.0 == name).map_or(name, |names| names.1);
    find_standard(name).or_else(|| BRAKET_GATES.iter().find(|gate| gate.names == name))
}

/// Like [`find`], without Braket's gates. Other tools declare those names `opaque`, with other meanings or units.
pub(crate) fn find_standard(name: &str) -> Option<&'static LibraryGate> {
    GATES.iter().find(|gate| gate.names.split(' ').any(|own| own == name))
}

/// The one name by which noise models know a gate that can be written in several ways, in any letter case.
pub(crate) fn noise_name(name: &str) -> Option<&'static str> {
    match &*name.to_ascii_lowercase() {
        "u1q" => Some("r"),
        "cu3" => Some("cu"),
        name => find(name)?.names.split(' ').next(),
    }
}

/// The standard names of a gate with one more control, with two more, and so on, as far as the table goes.
pub(super) fn controlled_forms(gate: &str) -> impl Iterator<Item = Option<&'static str>> {
    let forms =
        CONTROLLED_FORMS.iter().flat_map(move |row| row.split(' ').skip_while(move |&form| form != gate).skip(1));
    forms.map(|form| (form != "-").then_some(form))
}

impl LibraryGate {
    pub(super) fn expand(&self, angles: &[Real], qubits: &[u32], gates: &mut Vec<Gate>) {
        match self.action {
            Action::Controlled(shape) => gates.push(shape.gate(angles, qubits)),
            Action::Composite(parts) => parts(&mut Parts { qubits, gates }, angles),
        }
    }
}

/// Collects the parts of a composite gate, which name qubits by their position among its operands.
struct Parts<'a> {
    qubits: &'a [u32],
    gates: &'a mut Vec<Gate>,
}

impl Parts<'_> {
    fn add(&mut self, shape: Shape, angles: &[Real], operands: &[usize]) -> &mut Self {
        let qubits: SmallVec<u32, 4> = operands.iter().map(|&operand| self.qubits[operand]).collect();
        self.gates.push(shape.gate(angles, &qubits));
        self
    }

    fn on(&mut self, shape: Shape, target: usize) -> &mut Self {
        self.add(shape, &[], &[target])
    }

    fn cx(&mut self, control: usize, target: usize) -> &mut Self {
        self.add(X, &[], &[control, target])
    }

    fn rxx(&mut self, angle: &[Real]) -> &mut Self {
        self.cx(0, 1).add(RX, angle, &[0]).cx(0, 1)
    }

    fn ryy(&mut self, angle: &[Real]) -> &mut Self {
        self.on(SX, 0).on(SX, 1).rzz(angle).on(SXDG, 0).on(SXDG, 1)
    }

    fn rzz(&mut self, angle: &[Real]) -> &mut Self {
        self.cx(0, 1).add(RZ, angle, &[1]).cx(0, 1)
    }
}

impl Shape {
    /// The gate on the last of `qubits`, controlled by the others, with its derivatives if the angles have any.
    fn gate(self, angles: &[Real], qubits: &[u32]) -> Gate {
        let (&target, controls) = qubits.split_last().unwrap_or((&NO_TARGET, &[]));
        let controls = controls.iter().map(|&qubit| QubitValue { qubit, value: true }).collect();
        let (matrix_at, first_frequency) = match self {
            Fixed(matrix) => return Gate { controls, ..Gate::uncontrolled(*matrix, target) },
            Phases(matrix_at) => (matrix_at, 1.0),
            Rotation(matrix_at) => (matrix_at, 0.5),
        };
        let values: [f64; 4] = std::array::from_fn(|index| angles.get(index).map_or(0.0, |angle| angle.value));
        let mut gate = Gate { controls, ..Gate::uncontrolled(matrix_at(&values), target) };
        for (index, angle) in angles.iter().enumerate().filter(|(_, angle)| !angle.slopes().is_empty()) {
            // Each entry is a constant plus a sinusoid, so the values a quarter period away give its exact derivative.
            let frequency = if index == 0 { first_frequency } else { 1.0 };
            // A large angle is first reduced to one period, or the shift would be lost to rounding.
            let phase = angle.value * frequency;
            let phase = if phase.abs() > TAU { Complex64::cis(phase).arg() } else { phase };
            let [ahead, behind] = [FRAC_PI_2, -FRAC_PI_2].map(|shift| {
                let mut shifted = values;
                shifted[index] = (phase + shift) / frequency;
                matrix_at(&shifted)
            });
            let derivative = tabulate(|row, column| (ahead[row][column] - behind[row][column]) * (frequency / 2.0));
            for &(parameter, slope) in angle.slopes() {
                gate.add_derivative(parameter, slope, &derivative);
            }
        }
        gate
    }
}
