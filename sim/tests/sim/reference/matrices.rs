//! The matrices of the gates, as textbooks give them. A gate's first target is the lowest bit of a row or column.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_4};

use num_complex::Complex64;

/// A list of rows.
pub type Matrix = Vec<Vec<Complex64>>;

const O: Complex64 = Complex64::ZERO;
const L: Complex64 = Complex64::ONE;
const I: Complex64 = Complex64::I;

fn scaled<const N: usize>(factor: f64, rows: [[Complex64; N]; N]) -> Matrix {
    rows.map(|row| row.map(|entry| factor * entry).to_vec()).to_vec()
}

fn phase(factor: Complex64) -> Matrix {
    scaled(1.0, [[L, O], [O, factor]])
}

/// `a · 1 + b · P`, for the matrix P of this name.
fn combination(a: f64, b: Complex64, name: &str) -> Matrix {
    let mut sum = matrix(name, 0.0);
    for (index, row) in sum.iter_mut().enumerate() {
        row.iter_mut().for_each(|entry| *entry *= b);
        row[index] += a;
    }
    sum
}

/// Gates that take no angle ignore it.
pub fn matrix(name: &str, angle: f64) -> Matrix {
    match name {
        "x" => scaled(1.0, [[O, L], [L, O]]),
        "y" => scaled(1.0, [[O, -I], [I, O]]),
        "z" => phase(-L),
        "h" => scaled(FRAC_1_SQRT_2, [[L, L], [L, -L]]),
        "s" => phase(I),
        "sdg" => phase(-I),
        "t" => phase(Complex64::cis(FRAC_PI_4)),
        "tdg" => phase(Complex64::cis(-FRAC_PI_4)),
        "sx" => scaled(0.5, [[L + I, L - I], [L - I, L + I]]),
        "sxdg" => scaled(0.5, [[L - I, L + I], [L + I, L - I]]),
        "p" => phase(Complex64::cis(angle)),
        "swap" => scaled(1.0, [[L, O, O, O], [O, O, L, O], [O, L, O, O], [O, O, O, L]]),
        "xx" => scaled(1.0, [[O, O, O, L], [O, O, L, O], [O, L, O, O], [L, O, O, O]]),
        "yy" => scaled(1.0, [[O, O, O, -L], [O, O, L, O], [O, L, O, O], [-L, O, O, O]]),
        "zz" => scaled(1.0, [[L, O, O, O], [O, -L, O, O], [O, O, -L, O], [O, O, O, L]]),
        // exp(−iθP/2), for the Pauli string P after the `r`.
        "rx" | "ry" | "rz" | "rxx" | "ryy" | "rzz" => {
            combination((angle / 2.0).cos(), -I * (angle / 2.0).sin(), &name[1..])
        }
        _ => panic!("the reference has no gate `{name}`"),
    }
}

/// The G for which a gate with an angle θ is exp(θG).
pub fn generator(name: &str) -> Matrix {
    if name == "p" { scaled(1.0, [[O, O], [O, I]]) } else { combination(0.0, -I / 2.0, &name[1..]) }
}
