//! Motifs: short runs of gates, of the kinds that real algorithms repeat.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, PI};

use rand::prelude::*;

use crate::random;
use crate::reference::{Angle, Circuit, Gate, Statement};

fn sign(rng: &mut StdRng) -> f64 {
    if rng.random() { 1.0 } else { -1.0 }
}

/// Small enough to pass for rounding once, but not when it is repeated.
pub fn tiny_angle(rng: &mut StdRng) -> f64 {
    sign(rng) * 10_f64.powf(rng.random_range(-15.0..-6.0))
}

fn angle(rng: &mut StdRng) -> f64 {
    let special = f64::from(rng.random_range(-8..=8)) * FRAC_PI_4;
    match rng.random_range(0..16) {
        0 => 0.0,
        1..5 => special,
        5..8 => special + tiny_angle(rng),
        8 => tiny_angle(rng),
        9 => sign(rng) * 10_f64.powf(rng.random_range(2.0..20.0)),
        _ => rng.random_range(-PI..PI),
    }
}

const FIXED: &[&str] = &["x", "y", "z", "h", "s", "sdg", "t", "tdg", "sx", "sxdg"];
const ROTATIONS: &[&str] = &["rx", "ry", "rz", "p", "u"];

/// The name and the angles of a one-qubit gate.
fn one_qubit_gate(rng: &mut StdRng) -> (&'static str, Vec<Angle>) {
    let (names, count) =
        *[(&FIXED[..4], 0), (FIXED, 0), (&ROTATIONS[..4], 1), (&ROTATIONS[4..], 3)].choose(rng).unwrap();
    (*names.choose(rng).unwrap(), (0..count).map(|_| angle(rng).into()).collect())
}

/// Up to `most` of the wires, in a random order.
fn some(wires: &[usize], most: usize, rng: &mut StdRng) -> Vec<usize> {
    wires.sample(rng, most).copied().collect()
}

/// Mostly on 1, as in real circuits.
fn controls(wires: &[usize], rng: &mut StdRng) -> Vec<(usize, bool)> {
    wires.iter().map(|&wire| (wire, rng.random_bool(0.85))).collect()
}

/// A Hadamard gate, up to a phase, or as a transpiler spells it.
fn hadamard(circuit: &mut Circuit, wire: usize, transpiled: bool) -> &mut Circuit {
    if transpiled { circuit.rz(FRAC_PI_2, wire).sx(wire).rz(FRAC_PI_2, wire) } else { circuit.h(wire) }
}

fn any_gates(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    for _ in 0..rng.random_range(1..8) {
        let chosen = some(wires, *[1, 1, 2, 2, 2, 3].choose(rng).unwrap(), rng);
        let (name, angles) = one_qubit_gate(rng);
        match (rng.random_range(0..8), &chosen[..]) {
            (0, &[a, b]) => circuit.swap(a, b),
            (1, &[a, b]) => {
                circuit.controlled(&[], ["rxx", "ryy", "rzz"].choose(rng).unwrap(), &[angle(rng).into()], &[a, b])
            }
            (2..4, &[a, b]) => circuit.cx(a, b),
            _ => circuit.controlled(&controls(&chosen[1..], rng), name, &angles, &chosen[..1]),
        };
    }
}

fn clifford_gates(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    for _ in 0..rng.random_range(3..10) {
        let pair = some(wires, 2, rng);
        match rng.random_range(0..6) {
            0..3 => circuit.cx(pair[0], pair[1]),
            3 => circuit.cz(pair[0], pair[1]),
            _ => circuit.controlled(&[], ["h", "h", "sx", "s", "x"].choose(rng).unwrap(), &[], &pair[..1]),
        };
    }
}

/// Each qubit in turn controls the same gate on one target, which kicks back a phase if it is in an eigenstate.
fn phase_kickback(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    let (name, angles) = if rng.random() { ("x", vec![]) } else { one_qubit_gate(rng) };
    let mixes = rng.random();
    for &control in &wires[1..] {
        circuit.controlled(&[(control, true)], name, &angles, &wires[..1]);
        if mixes {
            circuit.h(control);
        }
    }
}

/// An oracle that flips the first wire, and the reflection about the uniform superposition of the others.
fn grover_iteration(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    let zeros: Vec<_> = wires[2..].iter().map(|&wire| (wire, false)).collect();
    circuit.controlled(&controls(&wires[1..], rng), "x", &[], &wires[..1]);
    wires[1..].iter().for_each(|&wire| _ = circuit.h(wire));
    circuit.x(wires[1]).controlled(&zeros, "z", &[], &wires[1..2]).x(wires[1]);
    wires[1..].iter().for_each(|&wire| _ = circuit.h(wire));
}

fn multi_controlled_gate(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    let (name, angles) = one_qubit_gate(rng);
    circuit.controlled(&controls(&wires[1..], rng), name, &angles, &wires[..1]);
}

/// CX gates out of one qubit or into it, some with their target in another basis.
fn cx_fan(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    let (outward, transpiled) = (rng.random(), rng.random());
    for &wire in &wires[1..] {
        let (control, target) = if outward { (wires[0], wire) } else { (wire, wires[0]) };
        match rng.random_range(0..6) {
            0 => hadamard(circuit, target, transpiled).cx(control, target),
            1 => hadamard(hadamard(circuit, target, transpiled).cz(control, target), target, transpiled),
            2 => circuit.cx(control, target).sx(control),
            _ => circuit.cx(control, target),
        };
    }
}

/// The exponential of a Pauli string, as in UCCSD and Trotter steps: changes of basis around a ladder of CX.
fn pauli_exponential(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    let letters: Vec<_> = wires.iter().map(|&wire| (wire, *b"XYZ".choose(rng).unwrap())).collect();
    let (theta, transpiled) = (angle(rng), rng.random());
    let change_basis = |circuit: &mut Circuit, direction: f64| {
        for &(wire, letter) in &letters {
            match letter {
                b'X' => _ = hadamard(circuit, wire, transpiled),
                b'Y' => _ = circuit.rx(direction * FRAC_PI_2, wire),
                _ => {}
            }
        }
    };
    change_basis(circuit, 1.0);
    random::in_ladder(circuit, wires, rng, |circuit| _ = circuit.rz(theta, wires[0]));
    change_basis(circuit, -1.0);
}

fn toffoli(circuit: &mut Circuit, wires: &[usize], rng: &mut StdRng) {
    let &[a, b, c, ..] = wires else { return };
    match rng.random_range(0..6) {
        0 => circuit.ccx(a, b, c),
        1 => circuit.h(c).controlled(&[(a, true), (b, true)], "z", &[], &[c]).h(c),
        // From square roots of X.
        2 => {
            circuit.controlled(&[(b, true)], "sx", &[], &[c]).cx(a, b);
            circuit.controlled(&[(b, true)], "sxdg", &[], &[c]).cx(a, b).controlled(&[(a, true)], "sx", &[], &[c])
        }
        // These two are right only up to relative phases.
        3 => {
            circuit.ry(FRAC_PI_4, c).cx(b, c).ry(FRAC_PI_4, c).cx(a, c);
            circuit.ry(-FRAC_PI_4, c).cx(b, c).ry(-FRAC_PI_4, c)
        }
        4 => circuit.h(c).t(c).cx(b, c).tdg(c).cx(a, c).t(c).cx(b, c).tdg(c).h(c),
        _ => random::toffoli_in_clifford_and_t(circuit, a, b, c),
    };
}

fn inverse(gate: &Gate) -> Gate {
    let pairs = [["s", "sdg"], ["t", "tdg"], ["sx", "sxdg"]];
    let other = pairs.into_iter().find_map(|[a, b]| [(a, b), (b, a)].into_iter().find(|pair| pair.0 == gate.name));
    let mut angles: Vec<Angle> = gate.angles.iter().map(|angle| (-angle.constant).into()).collect();
    if gate.name == "u" {
        angles.swap(1, 2);
    }
    Gate { name: other.map_or(gate.name, |pair| pair.1), angles, ..gate.clone() }
}

/// Appends the inverse of gates that have no parameters.
pub fn uncompute(circuit: &mut Circuit, gates: &Circuit) {
    circuit.statements.extend(gates.gates().into_iter().rev().map(inverse).map(Statement::Gate));
}

/// One to three pieces, each on some of `wires`, of which there are at least two. Some motifs then undo themselves.
pub fn motif(wires: &[usize], rng: &mut StdRng) -> Vec<Gate> {
    let pieces = [
        any_gates,
        any_gates,
        clifford_gates,
        phase_kickback,
        grover_iteration,
        multi_controlled_gate,
        cx_fan,
        pauli_exponential,
        toffoli,
    ];
    let mut circuit = Circuit::default();
    for _ in 0..*[1, 1, 2, 3].choose(rng).unwrap() {
        let chosen = some(wires, rng.random_range(2..2 * wires.len()), rng);
        pieces.choose(rng).unwrap()(&mut circuit, &chosen, rng);
    }
    if rng.random_bool(0.25) {
        let computed = circuit.clone();
        if rng.random() {
            circuit.rz(angle(rng), *wires.choose(rng).unwrap());
        }
        uncompute(&mut circuit, &computed);
    }
    circuit.gates().into_iter().cloned().collect()
}

/// A few rotations by tiny angles, under up to two controls.
pub fn tiny_rotations(wires: &[usize], rng: &mut StdRng) -> Vec<Gate> {
    let gate = |_| {
        let name = *["rx", "ry", "rz", "p", "rxx", "rzz"].choose(rng).unwrap();
        let targets = name.len().max(2) - 1;
        let chosen = some(wires, targets + rng.random_range(0..=2), rng);
        let angles = vec![(sign(rng) * 10_f64.powf(rng.random_range(-15.0..-11.0))).into()];
        Gate { controls: controls(&chosen[targets..], rng), name, angles, targets: chosen[..targets].into() }
    };
    (0..3).map(gate).collect()
}

/// Puts each qubit into an eigenstate of X, Y or Z, which lowering may treat specially, or into any state.
pub fn product_state(qubits: usize, rng: &mut StdRng) -> Circuit {
    let mut circuit = Circuit::new(qubits);
    for qubit in 0..qubits {
        match rng.random_range(0..10) {
            0 => &mut circuit,
            1 => circuit.x(qubit),
            2..5 => circuit.h(qubit),
            5..7 => circuit.x(qubit).h(qubit),
            7 => circuit.sx(qubit),
            _ => circuit.u(angle(rng), angle(rng), angle(rng), qubit),
        };
    }
    circuit
}
