//! Trajectories, against an exact density matrix.

use allhands_sim::{Circuit, Noise, PauliString};
use num_complex::Complex64;
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};
use crate::reference;

type Operator = Vec<Vec<Complex64>>;

/// A density matrix as a vector: the row in the low bits of the index, and the column in the high bits.
struct Density {
    qubits: u32,
    entries: reference::State,
}

impl Density {
    fn gate(&mut self, gate: &reference::Gate) {
        let shift = self.qubits as usize;
        let controls: Vec<_> = gate.controls.iter().map(|&(qubit, value)| (qubit + shift, value)).collect();
        for (name, angle) in gate.factors() {
            let mut matrix = reference::matrix(name, angle.constant);
            reference::apply(&mut self.entries, &matrix, &gate.targets, &gate.controls);
            matrix.iter_mut().flatten().for_each(|entry| *entry = entry.conj());
            reference::apply(&mut self.entries, &matrix, &[gate.targets[0] + shift], &controls);
        }
    }

    fn channel(&mut self, operators: &[Operator], qubits: &[u32]) {
        let act = |entries: &[Complex64], operator: &Operator, shift: u32| -> Vec<Complex64> {
            let with = |index: usize, value: usize| {
                qubits.iter().enumerate().fold(index, |index, (digit, qubit)| {
                    index & !(1 << (qubit + shift)) | (value >> digit & 1) << (qubit + shift)
                })
            };
            let entry = |index: usize| {
                let row = (0..operator.len()).find(|&row| with(index, row) == index).unwrap();
                let terms = operator[row].iter().enumerate();
                terms
                    .map(
                        |(column, entry)| if shift == 0 { *entry } else { entry.conj() } * entries[with(index, column)],
                    )
                    .sum()
            };
            (0..entries.len()).map(entry).collect()
        };
        let parts: Vec<_> =
            operators.iter().map(|operator| act(&act(&self.entries, operator, 0), operator, self.qubits)).collect();
        self.entries = (0..self.entries.len()).map(|index| parts.iter().map(|part| part[index]).sum()).collect();
    }

    fn diagonal(&self) -> Vec<f64> {
        (0..1 << self.qubits).map(|index| self.entries[index << self.qubits | index].re).collect()
    }

    fn expectation(&self, string: &PauliString) -> f64 {
        let mut image = Self { qubits: self.qubits, entries: self.entries.clone() };
        for (target, letter) in string.factors() {
            reference::apply(&mut image.entries, &pauli(&format!("{letter:?}"), 1.0), &[*target], &[]);
        }
        image.diagonal().iter().sum()
    }
}

/// The string, whose first letter is on the lowest bit, times the root of its probability.
fn pauli(label: &str, probability: f64) -> Operator {
    let entry = |row: usize, column: usize| {
        let factors =
            label.chars().enumerate().map(|(digit, letter)| match (letter, row >> digit & 1, column >> digit & 1) {
                ('I', 0, 0) | ('I', 1, 1) | ('Z', 0, 0) | ('X', 0, 1) | ('X', 1, 0) => Complex64::ONE,
                ('Z', 1, 1) => -Complex64::ONE,
                ('Y', 0, 1) => -Complex64::I,
                ('Y', 1, 0) => Complex64::I,
                _ => Complex64::ZERO,
            });
        factors.product::<Complex64>() * probability.sqrt()
    };
    (0..1 << label.len()).map(|row| (0..1 << label.len()).map(|column| entry(row, column)).collect()).collect()
}

/// A weak random channel: mostly the identity, and otherwise the halves of a random isometry.
fn random_kraus(qubits: usize, rng: &mut StdRng) -> Vec<Operator> {
    let mut circuit = reference::Circuit::new(qubits + 1);
    for qubit in (0..6).flat_map(|_| 0..=qubits) {
        circuit.u(rng.random::<f64>(), rng.random::<f64>(), 1.0, qubit).cx(qubit, (qubit + 1) % (qubits + 1));
    }
    let columns: Vec<_> = (0..1 << qubits)
        .map(|column| reference::evolve(reference::basis_state(qubits + 1, column), &circuit, &[]))
        .collect();
    let half = |half: usize| {
        (0..1 << qubits)
            .map(|row| columns.iter().map(|column| column[half << qubits | row] * 0.1_f64.sqrt()).collect())
            .collect()
    };
    vec![half(0), pauli(&"I".repeat(qubits), 0.9), half(1)]
}

/// The TOML of a random channel, and its operators on each number of qubits that it takes together.
fn random_channel(rng: &mut StdRng) -> (String, [Vec<Operator>; 2]) {
    let p: f64 = rng.random_range(0.01..0.15);
    let real = |rows: [[f64; 2]; 2]| rows.map(|row| row.map(Complex64::from).to_vec()).to_vec();
    let survives = real([[1.0, 0.0], [0.0, (1.0 - p).sqrt()]]);
    let typed = |kind: &str| format!("type = \"{kind}\"\nprobability = {p}");
    match rng.random_range(0..7) {
        0 => {
            let labels = |count: u32| {
                (0..4_usize.pow(count)).map(move |code| {
                    (0..count).map(|digit| b"IXYZ"[code >> (2 * digit) & 3] as char).collect::<String>()
                })
            };
            let mixed = |count| {
                labels(count)
                    .map(|label| pauli(&label, p / 4_f64.powi(count as i32)))
                    .chain([pauli(&"I".repeat(count as usize), 1.0 - p)])
                    .collect()
            };
            (typed("Depolarising"), [mixed(1), mixed(2)])
        }
        1 => (typed("amplitude_damping"), [vec![survives, real([[0.0, p.sqrt()], [0.0, 0.0]])], vec![]]),
        2 => (typed("phase damping"), [vec![survives, real([[0.0, 0.0], [0.0, p.sqrt()]])], vec![]]),
        3 => (
            format!("type = \"pauli\"\nerrors = {{ x = {p}, Y = 0.02 }}"),
            [vec![pauli("X", p), pauli("Y", 0.02), pauli("I", 0.98 - p)], vec![]],
        ),
        4 => {
            (format!("type = \"pauli\"\nerrors = {{ XZ = {p} }}"), [vec![], vec![pauli("XZ", p), pauli("II", 1.0 - p)]])
        }
        kind => {
            let mut operators = [vec![], vec![]];
            operators[kind - 5] = random_kraus(kind - 4, rng);
            let pairs = |operator: &Operator| {
                operator.iter().map(|row| row.iter().map(|entry| [entry.re, entry.im]).collect()).collect()
            };
            let listed: Vec<Vec<Vec<_>>> = operators[kind - 5].iter().map(pairs).collect();
            (format!("type = \"kraus\"\noperators = {listed:?}"), operators)
        }
    }
}

#[test]
fn noisy_circuits_match_the_density_matrix() {
    const SHOTS: u64 = 3000;
    // Emulation takes seconds for each circuit's thousands of trajectories.
    for_seeds(if random::device() == allhands_sim::Device::Gpu { 4 } else { 30 }, |rng| {
        let qubits = rng.random_range(2..=4);
        let mut circuit = reference::Circuit::new(qubits);
        for qubit in (0..3).flat_map(|_| 0..qubits) {
            circuit.u(rng.random_range(0.0..2.0), 1.0, 0.5, qubit).cx(qubit, (qubit + 1) % qubits);
        }
        let (mut text, mut rules) = (String::new(), Vec::new());
        for _ in 0..2 {
            let ((entry, operators), only_cx, spares_first) = (random_channel(rng), rng.random(), rng.random());
            text += &format!("[[channel]]\n{entry}\n");
            text += if only_cx { "gates = [\"CX\"]\n" } else { "" };
            text += if spares_first { "qubits = [1, 2, 3]\n" } else { "" };
            rules.push((operators, only_cx, spares_first));
        }
        text += "[[readout]]\nqubits = [1]\nzero_to_one = 0.05\none_to_zero = 0.2\n";

        let mut density = Density { qubits: qubits as u32, entries: reference::basis_state(2 * qubits, 0) };
        for gate in circuit.gates() {
            density.gate(gate);
            let qubits: Vec<u32> =
                gate.controls.iter().map(|control| control.0 as u32).chain([gate.targets[0] as u32]).collect();
            for (operators, _, spares_first) in rules.iter().filter(|rule| !rule.1 || qubits.len() == 2) {
                let together = if qubits.len() == 2 && !operators[1].is_empty() { 2 } else { 1 };
                let chosen = qubits.chunks(together).filter(|qubits| !(*spares_first && qubits.contains(&0)));
                chosen
                    .filter(|_| !operators[together - 1].is_empty())
                    .for_each(|qubits| density.channel(&operators[together - 1], qubits));
            }
        }

        let (noise, strings): (Noise, Vec<_>) =
            (text.parse().unwrap(), (0..4).map(|_| random::pauli_string(qubits, rng)).collect());
        let run = |setup: &Setup| {
            setup.run(&circuit.parsed(), |run| run.noise(noise.clone()).seed(2).shots(SHOTS).observe(strings.clone()))
        };
        let outcome = run(&Setup::plain(1));
        let errors = &outcome.standard_errors.as_ref().unwrap().expectations;
        for ((string, value), error) in strings.iter().zip(&outcome.expectations).zip(errors) {
            assert!(
                *error < 0.02 && (value - density.expectation(string)).abs() < 5.0 * error + 1e-9,
                "<{string}> under {text}"
            );
        }
        let exact = density.diagonal();
        for index in 0..1 << qubits {
            let [zero, one] = [exact[index & !2], exact[index | 2]];
            let expected =
                SHOTS as f64 * if index & 2 == 0 { 0.95 * zero + 0.2 * one } else { 0.05 * zero + 0.8 * one };
            let seen = outcome.counts.get(&format!("{index:0qubits$b}")) as f64;
            assert!(
                (seen - expected).abs() < 5.0 * expected.sqrt() + 3.0,
                "{index}: {seen}, not {expected}, under {text}"
            );
        }
        let mut setup = Setup::random(rng);
        (setup.ranks, setup.tuning.memory_limit) = (setup.ranks.min(3), [u64::MAX, 8192][rng.random_range(0..2)]);
        assert_eq!(run(&setup).counts, outcome.counts, "{setup:?}");
    });
}

/// The result of a circuit on `a`, `b` and `c` in which these gates are followed by a certain X on each of their
/// qubits.
fn with_flips_after(gates: &str, body: &str) -> String {
    let circuit = Circuit::from_qasm(&format!("qubit a; qubit b; qubit c; {body}")).unwrap();
    let noise: Noise = format!("[[channel]]\ntype = \"pauli\"\nerrors = {{ X = 1 }}\ngates = {gates}").parse().unwrap();
    let outcome = Setup::plain(1).run(&circuit, |run| run.noise(noise.clone()).shots(20));
    let mut keys = (0..8).map(|index| format!("{index:03b}"));
    keys.find(|key| outcome.counts.get(key) == 20).unwrap_or_else(|| panic!("{body}: {:?}", outcome.counts))
}

#[test]
fn a_defined_gate_takes_its_own_noise_or_else_that_of_its_body() {
    let gates = "gate flip p, q { x p; } gate outer p, q { flip p, q; z q; }";
    for (named, call, expected) in [
        ("['x']", "flip a, b; x c;", "000"),
        ("['x']", "outer a, b;", "000"),
        ("['x', 'flip']", "outer a, b;", "010"),
        ("['x', 'z', 'OUTER']", "outer a, b;", "010"),
        ("['flip']", "pow(2) @ flip a, b;", "011"),
        ("['flip']", "ctrl @ outer c, a, b;", "111"),
        ("['z']", "gate root p { z p; } pow(0.5) @ root a;", "001"),
        ("['x']", "OPENQASM 2.0; gate fresh p, q { x p; reset p; x q; z p; } fresh a, b;", "000"),
    ] {
        assert_eq!(with_flips_after(named, &format!("{gates} {call}")), expected, "{named}: {call}");
    }
}

#[test]
fn a_defined_gate_is_as_noisy_as_its_body_written_out() {
    let model = "[[channel]]\ntype = 'amplitude_damping'\nprobability = 0.1\n\
                 [[channel]]\ntype = 'depolarizing'\nprobability = 0.3\ngates = ['cx', 'ry']";
    let counts = |calls: &str| {
        let source = format!(
            "gate inner p, q {{ x p; swap p, q; }} gate g p, q {{ ry(1) p; inner q, p; t q; }}
             gate nested p, q {{ h q; inv @ g p, q; h p; }} qubit a; qubit b; qubit c; h a; h c; {calls} h b;"
        );
        let circuit = Circuit::from_qasm(&source).unwrap();
        Setup::plain(1).run(&circuit, |run| run.noise(model.parse().unwrap()).seed(1).shots(300)).counts
    };
    let (forward, backward) = ("ry(1) a; x b; swap b, a; t b;", "tdg b; inv @ swap b, a; x b; ry(-1) a;");
    for (call, written_out) in [
        ("g a, b;", forward.into()),
        ("inv @ g a, b;", backward.into()),
        ("pow(3) @ g a, b;", forward.repeat(3)),
        ("pow(-2) @ g a, b;", backward.repeat(2)),
        ("pow(0) @ g a, b;", String::new()),
        ("inv @ nested a, b;", format!("h a; {forward} h b;")),
        ("ctrl @ g c, a, b;", "cry(1) c, a; cx c, b; cswap c, b, a; ctrl @ t c, b;".into()),
    ] {
        assert_eq!(counts(call), counts(&written_out), "{call}");
    }
}

#[test]
fn every_spelling_of_a_gate_takes_its_noise() {
    // All of these leave |000⟩ alone.
    let families: [(&[&str], &[&str], &str); 6] = [
        (&["cx", "CX", "cnot"], &["cx a, b", "CX a, b", "cnot a, b", "ctrl @ x a, b", "inv @ cx a, b"], "011"),
        (&["ccx", "ccnot"], &["ccnot a, b, c", "ctrl(2) @ x a, b, c", "ctrl @ cnot a, b, c"], "111"),
        (&["cz"], &["cz a, b", "ctrl @ z a, b", "negctrl @ z a, b"], "011"),
        (&["p", "phase", "u1", "phaseshift"], &["p(1) a", "u1(1) a", "phaseshift(1) a", "ctrl @ gphase(1) a"], "001"),
        (
            &["cp", "cphase", "cu1"],
            &["cphaseshift(1) a, b", "ctrl @ u1(1) a, b", "gate cu1(t) p, q {} cu1(1) a, b"],
            "011",
        ),
        (&["rzz", "zz"], &["rzz(1) a, b", "zz(1) a, b", "include \"hqslib1.inc\"; RZZ(1) a, b"], "011"),
    ];
    for (names, calls, expected) in families {
        for (name, call) in names.iter().flat_map(|name| calls.iter().map(move |call| (name, call))) {
            assert_eq!(with_flips_after(&format!("['{name}']"), &format!("{call};")), expected, "{name}: {call}");
        }
    }
    for (named, call, expected) in [
        ("['cx', 'cnot']", "cx a, b;", "011"),
        ("['x']", "ctrl @ x a, b;", "000"),
        ("['t']", "ctrl @ t a, b;", "011"),
        ("['rzz']", "gate zz p { z p; } zz a;", "000"),
        ("['zz']", "gate zz p { z p; } zz a;", "001"),
    ] {
        assert_eq!(with_flips_after(named, call), expected, "{named}: {call}");
    }
}

#[test]
fn a_misread_result_steers_the_circuit_but_leaves_the_qubit_alone() {
    let circuit =
        Circuit::from_qasm("qubit[2] q; bit a; bit b; x q[0]; a = measure q[0]; if (a) x q[1]; b = measure q[1];")
            .unwrap();
    let noise: Noise = "[[readout]]\nqubits = [0]\nzero_to_one = 0\none_to_zero = 0.25".parse().unwrap();
    let outcome = Setup::plain(2)
        .run(&circuit, |run| run.noise(noise.clone()).seed(1).shots(10_000).observe(["Z0".parse().unwrap()]));
    assert!(outcome.counts.len() == 2 && outcome.counts.get("0 0").abs_diff(2500) < 200, "{:?}", outcome.counts);
    assert!((outcome.expectations[0] + 1.0).abs() < 1e-12);
}

#[test]
fn long_damped_trajectories_stay_finite_in_f32() {
    let circuit = Circuit::from_qasm(
        "qubit[2] q; for int i in [1:3000] { rx(0.3) q[0]; cx q[0], q[1]; } for int i in [1:200] id q;",
    )
    .unwrap();
    let noise: Noise = "[[channel]]\ntype = \"amplitude_damping\"\nprobability = 0.2".parse().unwrap();
    let outcome = Setup::plain(1).run(&circuit, |run| {
        run.noise(noise.clone()).precision(allhands_sim::Precision::F32).shots(4).observe(["Z0 Z1".parse().unwrap()])
    });
    assert!(outcome.counts.get("00") == 4 && (outcome.expectations[0] - 1.0).abs() < 1e-5, "{outcome:?}");
}

#[test]
fn mistakes_in_a_noise_file_name_their_cause_and_line() {
    for (entry, expected) in [
        ("type = \"depolarizing\"\nprobability = 1.5", "1.5 is not a probability"),
        ("type = \"depolarizing\"\nprobabilty = 0.1", "unknown field `probabilty`"),
        ("type = \"thermal\"\nprobability = 0.1", "line 3: the type \"thermal\" is none of"),
        ("type = \"pauli\"\nprobability = 0.1", "takes `errors`"),
        ("type = \"pauli\"\nerrors = { X = 0.7, Z = 0.7 }", "add up to 1.4"),
        ("type = \"pauli\"\nerrors = { X = 0.1, ZZ = 0.1 }", "the label \"ZZ\""),
        ("type = \"kraus\"\noperators = [[[1, 0], [0, 0.5]]]", "entry (1, 1) is 0.25"),
        ("type = \"kraus\"\noperators = [[[1, 0], [0, nan]]]", "must be the identity"),
        ("type = \"kraus\"\noperators = [[[1, 0], [0]]]", "all 2 × 2"),
    ] {
        let message =
            format!("\u{feff}# A device\r\n\r\n[[channel]]\r\n{entry}").parse::<Noise>().unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("line"), "{message}");
    }
    assert!("".parse::<Noise>().is_err());
}

#[test]
fn a_noise_file_reads_as_its_text_and_is_named_in_errors() {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), "[[readout]]\nzero_to_one = 0.1\none_to_zero = 0");
    assert!(Noise::from_file(&file).unwrap_err().to_string().starts_with(file.path().to_str().unwrap()));
    std::fs::write(&file, text).unwrap();
    assert_eq!(Noise::from_file(&file), text.parse());
}

#[test]
fn parts_of_a_model_that_never_act_are_pointed_out() {
    let circuit = Circuit::from_qasm(
        "gate flip a { h a; } qubit[2] q; flip q[0]; bit c = measure q[0]; if (c) ctrl @ x q[0], q[1];",
    )
    .unwrap();
    let channel = "[[channel]]\ntype = \"depolarizing\"\nprobability = 0.1\n";
    for (text, expected) in [
        (format!("{channel}gates = [\"h\", \"cx\"]"), &[][..]),
        (format!("{channel}gates = [\"flip\", \"cnot\"]"), &[]),
        (format!("{channel}gates = [\"flip\", \"h\"]"), &["noise channel 1 follows no `h`"]),
        (format!("{channel}gates = [\"h\", \"x\"]"), &["noise channel 1 follows no `x` of the circuit (on the paths"]),
        (format!("{channel}{channel}qubits = [1]"), &["noise channel 2 never acts"]),
        ("[[readout]]\nqubits = [9]\nzero_to_one = 0.1\none_to_zero = 0".into(), &["readout error 1 never acts"]),
    ] {
        let warnings = text.parse::<Noise>().unwrap().warnings(&circuit, &[]);
        assert!(
            warnings.len() == expected.len() && warnings.iter().zip(expected).all(|(a, b)| a.starts_with(b)),
            "{warnings:?}"
        );
    }
    assert!(
        format!("{channel}gates = [\"measure\"]").parse::<Noise>().unwrap_err().to_string().contains("[[readout]]")
    );
}

#[test]
fn pauli_noise_within_routing_swaps_stores_no_idle_qubit() {
    let mut circuit = Circuit::new(100);
    circuit.h(0);
    (0..99).for_each(|qubit| _ = circuit.cx(qubit, qubit + 1).cx(qubit + 1, qubit).cx(qubit, qubit + 1));
    let noise: Noise = "[[channel]]\ntype = \"pauli\"\nerrors = { ZI = 0.001 }".parse().unwrap();
    let outcome =
        Setup::plain(1).run(&circuit, |run| run.noise(noise.clone()).seed(1).observe(["X99".parse().unwrap()]));
    // Each CX has the travelling qubit, or a copy of it, as its control, but for the last of a swap.
    let error = outcome.standard_errors.unwrap().expectations[0];
    assert!((outcome.expectations[0] - 0.998_f64.powi(198)).abs() < 5.0 * error, "{:?}", outcome.expectations);
}

#[test]
fn a_marginal_has_the_standard_error_of_the_matching_string() {
    let circuit = Circuit::from_qasm("qubit[2] q; ry(0.4) q; cx q[0], q[1];").unwrap();
    let noise: Noise = "[[channel]]\ntype = \"depolarizing\"\nprobability = 0.2".parse().unwrap();
    let outcome =
        Setup::plain(3).run(&circuit, |run| run.noise(noise.clone()).marginal([1]).observe(["Z1".parse().unwrap()]));
    let errors = outcome.standard_errors.unwrap();
    assert!(errors.expectations[0] > 0.005 && errors.marginal.len() == 2);
    assert!(errors.marginal.iter().all(|error| (2.0 * error - errors.expectations[0]).abs() < 1e-12), "{errors:?}");
}

#[test]
fn rules_for_other_qubits_change_nothing() {
    let circuit = Circuit::from_qasm("qubit[9] q; h q[1]; cx q[1], q[0]; ry(1) q[2]; cx q[0], q[2];").unwrap();
    let rule = |kind: &str, qubits: &str| format!("[[channel]]\ntype = \"{kind}\"\nprobability = 0.2\n{qubits}\n");
    let few = rule("amplitude_damping", "qubits = [2, 0]")
        + &rule("depolarizing", "")
        + &rule("depolarizing", "qubits = [0, 1]");
    let many = (3..9).fold(few.clone(), |text, qubit| rule("depolarizing", &format!("qubits = [{qubit}]")) + &text);
    let [few, many] =
        [few, many].map(|text| Setup::plain(1).run(&circuit, |run| run.noise(text.parse().unwrap()).seed(1)));
    assert_eq!(few.counts, many.counts);
}
