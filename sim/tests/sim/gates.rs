//! The matrices of library gates and modifiers, global phase included, and their derivatives.

use allhands_sim::{Circuit, Hamiltonian};
use rand::prelude::*;

use crate::random::{lone_simulator, pauli_string};
use crate::reference::State;

/// Gates on qubits `a` to `e`, where `t` is a free parameter. Each qubit starts in a Bell pair with one of five others,
/// so the final state is the matrix of the gates, divided by √32.
fn circuit(body: &str) -> Circuit {
    let start = "input float t; qubit a; qubit b; qubit c; qubit d; qubit e; qubit[5] column;
                 h column; let row = a ++ b ++ c ++ d ++ e; cx column, row;";
    Circuit::from_qasm(&format!("{start} {body}")).unwrap()
}

/// The columns of the matrix, end to end.
fn matrix_at(body: &str, t: f64) -> State {
    let outcome = lone_simulator().shots(0).parameters(&[t]).amplitudes(0..32 * 32).run(&circuit(body)).unwrap();
    outcome.amplitudes.iter().map(|amplitude| amplitude * 32_f64.sqrt()).collect()
}

fn distance(a: &State, b: &State) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).norm()).max_by(f64::total_cmp).unwrap()
}

#[track_caller]
fn assert_same(pairs: &[(&str, &str)]) {
    for (left, right) in pairs {
        assert!(distance(&matrix_at(left, 0.7), &matrix_at(right, 0.7)) < 1e-10, "{left} is not {right}");
    }
}

#[test]
fn u_has_the_matrix_that_qiskit_gives_it() {
    let (theta, phi, lambda) = (0.7f64, 1.9, -0.4);
    let (sin, cos, cis) = ((theta / 2.0).sin(), (theta / 2.0).cos(), num_complex::Complex64::cis);
    let u = matrix_at("U(t, 1.9, -0.4) a;", theta);
    let expected = vec![cos.into(), sin * cis(phi), -sin * cis(lambda), cos * cis(phi + lambda)];
    assert!(distance(&vec![u[0], u[1], u[32], u[33]], &expected) < 1e-14);
}

#[test]
fn library_gates_equal_their_definitions() {
    assert_same(&[
        ("id a; u0(t) a;", ""),
        ("x a; y b; z c; h d;", "U(pi, 0, pi) a; U(pi, pi/2, pi/2) b; U(0, 0, pi) c; U(pi/2, 0, pi) d;"),
        ("p(t) a; phase(t) b; u1(t) c;", "U(0, 0, t) a; U(0, 0, t) b; ctrl @ gphase(t) c;"),
        ("u2(t, 2) a; u3(t, 2, 3) b; u(t, 2, 3) c;", "U(pi/2, t, 2) a; U(t, 2, 3) b; U(t, 2, 3) c;"),
        ("s a; sdg b; t c; tdg d;", "p(pi/2) a; p(-pi/2) b; p(pi/4) c; p(-pi/4) d;"),
        ("sx a; sxdg b;", "h a; s a; h a; h b; sdg b; h b;"),
        ("rx(t) a; ry(t) b; rz(t) c;", "U(t, -pi/2, pi/2) a; U(t, 0, 0) b; p(t) c; gphase(-t/2);"),
        ("r(t, 2) a;", "rz(-2) a; rx(t) a; rz(2) a;"),
        ("cu(t, 2, 3, 4) a, b; cu3(t, 2, 3) c, d;", "p(4) a; ctrl @ U(t, 2, 3) a, b; ctrl @ U(t, 2, 3) c, d;"),
        ("CX a, b; cnot b, c; cphase(t) a, b; cu1(t) c, d;", "cx a, b; cx b, c; cp(t) a, b; cp(t) c, d;"),
        ("ccx a, b, c; ccz b, c, d;", "ctrl @ cx a, b, c; ctrl @ cz b, c, d;"),
        ("c3x a, b, c, d; c4x a, b, c, d, e;", "ctrl(3) @ x a, b, c, d; ctrl(4) @ x a, b, c, d, e;"),
        ("c3sx a, b, c, d; c3sqrtx a, b, c, e;", "ctrl(3) @ sx a, b, c, d; ctrl(3) @ sx a, b, c, e;"),
        ("x a; swap a, b; x b; swap b, a;", ""),
        ("cswap a, b, c;", "ctrl @ swap a, b, c;"),
        ("iswap a, b;", "s a; s b; cz a, b; swap a, b;"),
        ("dcx a, b;", "swap a, b; cx a, b;"),
        ("rzz(t) a, b;", "rz(t) a; rz(t) b; cp(-2*t) a, b; gphase(t/2);"),
        ("rxx(t) a, b;", "h a; h b; rzz(t) a, b; h a; h b;"),
        ("ryy(t) a, b;", "sdg a; sdg b; rxx(t) a, b; s a; s b;"),
        ("rzx(t) a, b;", "h a; rxx(t) a, b; h a;"),
        ("ecr a, b;", "rzx(pi/4) a, b; x a; rzx(-pi/4) a, b;"),
        ("xx_plus_yy(t, 2) a, b;", "rz(2) a; rxx(t/2) a, b; ryy(t/2) a, b; rz(-2) a;"),
        ("xx_minus_yy(t, 2) a, b;", "rz(-2) b; rxx(t/2) a, b; ryy(-t/2) a, b; rz(2) b;"),
        ("rccx a, b, c;", "ctrl @ negctrl @ z a, b, c; ctrl(2) @ y a, b, c;"),
        ("rc3x a, b, c, d;", "ctrl(2) @ negctrl @ rz(-pi) a, b, c, d; ctrl(3) @ ry(-pi) a, b, c, d;"),
        ("rcccx a, b, c, d;", "rc3x a, b, c, d;"),
    ]);
    for gate in ["x", "y", "z", "h", "s", "sdg", "sx", "p(t)", "rx(t)", "ry(t)", "rz(t)"] {
        assert_same(&[(&format!("c{gate} b, a;"), &format!("ctrl @ {gate} b, a;"))]);
    }
}

#[test]
fn braket_gates_equal_their_definitions() {
    assert_same(&[
        ("i a; si a; ti b; v c; vi d; phaseshift(t) e;", "sdg a; tdg b; sx c; sxdg d; p(t) e;"),
        ("prx(t, 2) a; gpi(t) b; gpi2(t) c;", "r(t, 2) a; rz(-t) b; x b; rz(t) b; r(pi/2, t) c;"),
        ("cv a, b; cphaseshift(t) b, c; ccnot c, d, e;", "csx a, b; cp(t) b, c; ccx c, d, e;"),
        ("cphaseshift00(t) a, b;", "negctrl(2) @ gphase(t) a, b;"),
        ("cphaseshift01(t) a, b; cphaseshift10(t) c, d;", "negctrl @ p(t) a, b; negctrl @ p(t) d, c;"),
        ("pswap(t) a, b;", "swap a, b; rzz(t) a, b; gphase(t/2);"),
        ("xx(t) a, b; yy(t) b, c; zz(t) c, d;", "rxx(t) a, b; ryy(t) b, c; rzz(t) c, d;"),
        ("xy(t) a, b;", "rxx(-t/2) a, b; ryy(-t/2) a, b;"),
        ("ms(2, 3, t) a, b;", "rz(-2) a; rz(-3) b; rxx(t) a, b; rz(2) a; rz(3) b;"),
        ("int i; i a; i += 1; rx(i) a; gate v q { x q; } v b;", "rx(1) a; x b;"),
    ]);
}

#[test]
fn quantinuum_gates_equal_their_definitions() {
    for (gate, definition) in [
        ("Rz(t) a; U1q(t, 2) b;", "rz(t) a; rz(-2) b; rx(t) b; rz(2) b;"),
        ("ZZ a, b; RZZ(t) b, c;", "rzz(pi/2) a, b; rzz(t) b, c;"),
        ("Rxxyyzz(t, 2, 3) a, b;", "rzz(3) a, b; ryy(2) a, b; rxx(t) a, b;"),
        ("c3sqrtx a, b, c, d;", "inv @ c3sx a, b, c, d;"),
    ] {
        assert_same(&[(&format!("include \"hqslib1.inc\"; {gate}"), definition)]);
    }
}

#[test]
fn the_empty_global_phase_of_qiskit_is_a_global_phase() {
    assert_same(&[
        ("gate global_phase(p0) {} global_phase(t);", "gphase(t);"),
        ("gate global_phase_0(p0) {} gate g q { global_phase_0(t); } ctrl @ g a, b;", "p(t) a;"),
        ("ctrl @ global_phase(t) a;", "p(t) a;"),
        ("gate global_phase(p0) { gphase(2 * p0); } global_phase(t);", "gphase(2 * t);"),
        ("gate nothing(p0) {} nothing(t);", ""),
    ]);
}

#[test]
fn modifiers_compose() {
    let g = "gate g(w) x, y, z { h x; crx(w) x, y; gphase(w); ecr y, z; t z; }";
    assert_same(&[
        ("negctrl @ ctrl @ h a, b, c;", "x a; ctrl @ ch a, b, c; x a;"),
        ("negctrl @ gphase(t) a;", "x a; p(t) a; x a;"),
        ("pow(0.5) @ x a; pow(0.5) @ inv @ z b; inv @ pow(0.5) @ z c;", "sx a; s b; sdg c;"),
        ("pow(0) @ h a; pow(-3) @ rx(t) b; pow(t) @ cz c, d;", "rx(-3*t) b; cp(pi*t) c, d;"),
        ("pow(0.5) @ p(3*pi/2) a;", "tdg a;"),
        ("pow(0.25) @ rxx(t) a, b;", "rxx(t/4) a, b;"),
        ("pow(0.5) @ swap a, b;", "cx a, b; csx b, a; cx a, b;"),
        ("pow(40001) @ iswap a, b;", "iswap a, b;"),
        (&format!("{g} ctrl @ g(t) a, b, c, d; inv @ ctrl @ g(t) a, b, c, d;"), ""),
        (&format!("{g} pow(4) @ ctrl @ pow(0.25) @ g(t) e, c, a, b;"), &format!("{g} ctrl @ g(t) e, c, a, b;")),
    ]);
}

#[test]
fn derivatives_match_finite_differences() {
    let bodies = [
        "rx(t) a; cry(2 * t) a, b; rz(-t / 3) b; p(t * t) a; r(1 / t, t) a; u2(t, sin(t)) b;",
        "cu(t, cos(t), exp(t), 2 ** t) a, b; xx_plus_yy(sqrt(t), log(t)) a, b; ryy(tan(t)) b, c;",
        "gpi(t) a; gpi2(2 * t) b; xy(t) a, b; pswap(t) b, c; ms(t, 2 * t, 3 * t) c, a;",
        "float x = arcsin(t); x += arccos(t) * arctan(t); rx(x ** 3 % 1) a; angle w = t; ry(3 * w - w) b;",
        "gate g(w) x { h x; gphase(w); rx(w) x; } inv @ negctrl @ g(t) a, b; ctrl @ pow(0.3) @ g(2 * t) b, a;",
        "pow(t) @ h a; pow(t) @ U(t, 1, 2) b; pow(3) @ rzz(t) a, b; pow(2) @ rx(t - 0.7) c;",
    ];
    // Under a sum of this many random strings, every entry of a gate's derivative counts.
    let rng = &mut StdRng::seed_from_u64(0);
    let hamiltonian: Hamiltonian = (0..5000).map(|_| (rng.random_range(-1.0..1.0), pauli_string(10, rng))).collect();
    let simulator = lone_simulator().shots(0).hamiltonian(hamiltonian).gradient(true);
    for body in bodies {
        let at = |t: f64| simulator.clone().parameters(&[t]).run(&circuit(body)).unwrap();
        let estimate = (at(0.7 + 1e-6).energy.unwrap() - at(0.7 - 1e-6).energy.unwrap()) / 2e-6;
        assert!(estimate.abs() > 1e-3 && (at(0.7).gradient[0] - estimate).abs() < 1e-6, "{body}");
    }
}
