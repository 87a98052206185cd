//! Circuits in which rounding could feed on itself or swallow real work, with answers that are known in closed form.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use allhands_sim::{Circuit, Complex64, Error, Outcome, Precision, Simulator};

use crate::random::Setup;

/// The declared widths on both sides of the one at which lowering changes its rules.
const WIDTHS: [usize; 2] = [3, 12];

fn run(source: &str, ranks: usize, configure: impl Fn(Simulator) -> Simulator + Sync) -> Outcome {
    Setup::plain(ranks).run(&Circuit::from_qasm(source).unwrap(), configure)
}

#[track_caller]
fn assert_expectation(body: &str, string: &str, expected: f64, tolerance: f64) {
    for width in WIDTHS {
        let found = run(&format!("qubit[{width}] q; {body}"), 1, |run| run.observe(string.parse())).expectations[0];
        assert!((found - expected).abs() <= tolerance, "{body} on {width} qubits: {found:e}, not {expected:e}");
    }
}

fn derivative(body: &str, value: f64, string: &str) -> f64 {
    let source = format!("input float t; qubit[2] q; {body}");
    run(&source, 1, |run| run.parameters(&[value]).observe(string.parse()).gradient(true)).gradient[0]
}

#[test]
fn grover_finds_its_item() {
    let (qubits, rounds) = (12, 50);
    let all = (0..qubits).map(|qubit| format!("q[{qubit}]")).collect::<Vec<_>>().join(", ");
    let source = format!(
        "qubit[{qubits}] q; qubit flag; bit[{qubits}] c; x flag; h flag; h q;
         for int i in [1:{rounds}] {{
             ctrl({qubits}) @ x {all}, flag;
             h q; x q; ctrl({qubits} - 1) @ z {all}; x q; h q;
         }}
         c = measure q;"
    );
    let expected = (f64::from(2 * rounds + 1) * (1.0_f64 / 64.0).asin()).sin().powi(2);
    for ranks in [1, 3] {
        let outcome = run(&source, ranks, |run| run.most_likely(1));
        assert_eq!(outcome.most_likely[0].0, "1".repeat(qubits));
        assert!((outcome.most_likely[0].1 - expected).abs() < 1e-12);
        assert_eq!(outcome.counts.iter().map(|(_, shots)| shots).sum::<u64>(), Simulator::DEFAULT_SHOTS);
    }
}

#[test]
fn bernstein_vazirani_finds_a_secret_of_any_length_without_storing_it() {
    let transpiled = "gate hadamard a { rz(pi/2) a; sx a; rz(pi/2) a; }";
    for (bits, hadamard) in [(40, "h"), (100, "h"), (5000, "h"), (5000, "hadamard")] {
        let source = format!(
            "{transpiled} qubit[{bits}] q; qubit flag; bit[{bits}] c; x flag; {hadamard} flag; {hadamard} q;
             for int i in [0:{bits} - 1] if (i % 4 != 0) cx q[i], flag;
             {hadamard} q; c = measure q;"
        );
        assert_eq!(run(&source, 1, |run| run.shots(10)).counts.get(&"1110".repeat(bits / 4)), 10);
    }
}

#[test]
fn repeated_kickback_adds_up() {
    for rounds in [20, 20_000] {
        let body = format!("h q; for int i in [1:{rounds}] {{ crx(0.3) q[0], q[2]; crx(0.3) q[1], q[2]; }}");
        assert_expectation(&body, "X0", (0.15 * f64::from(rounds)).cos(), 1e-11);
    }
}

#[test]
fn tiny_angles_add_up_however_they_are_spelt() {
    // Each turns qubit 0 by 5e-14 about Z, on average over the others.
    let gates = [
        "cp(1e-13) q[0], q[1]; cz q[1], q[2];",
        "cp(5e-14) q[0], q[1]; cp(5e-14) q[0], q[2];",
        "crz(5e-14) q[1], q[0]; crz(5e-14) q[2], q[0];",
        "crx(-1e-13) q[0], q[1]; cx q[2], q[1];",
        "rz(5e-14) q[0]; cx q[0], q[1]; cx q[0], q[2];",
        "pow(0.5) @ p(1e-13) q[0]; cx q[0], q[1];",
    ];
    for gate in gates {
        assert_expectation(&format!("h q[0:2]; for int i in [1:100000] {{ {gate} }}"), "Y0", 5e-9, 4e-11);
    }
    assert_expectation("rx(1e-14) q[0];", "Y0", -1e-14, 1e-20);
    assert_expectation("pow(1e9) @ rx(1e-15) q[0];", "Y0", -1e-6_f64.sin(), 1e-16);
    assert_expectation("h q[0]; pow(1e9) @ rzz(1e-15) q[0], q[1];", "Y0", 1e-6_f64.sin(), 1e-15);
}

#[test]
fn powers_are_right_up_to_their_limit_and_refused_past_it() {
    for (gate, string, expected) in [("x", "Z0", -1.0), ("h", "X0", 1.0), ("sx", "Y0", -1.0), ("y", "Z0", -1.0)] {
        assert_expectation(&format!("pow(2**31 + 1) @ {gate} q[0];"), string, expected, 1e-14);
    }
    assert_expectation("h q[0]; pow(2**31 + 1) @ t q[0];", "X0", FRAC_1_SQRT_2, 1e-14);
    assert_expectation("h q[0]; pow(0.5) @ p(1e-10 - pi) q[0];", "Y0", -1.0, 1e-14);
    let nested = "gate g a { pow(2**20) @ rx(1) a; } pow(2**20) @ g q;";
    for body in ["pow(2**52 + 1) @ x q;", "pow(2**20) @ pow(-2**20) @ x q;", nested] {
        let circuit = Circuit::from_qasm(&format!("qubit q; {body}")).unwrap();
        let error = allhands::spawn(1, |comm| Simulator::new(&comm).run(&circuit)).unwrap().remove(0).unwrap_err();
        assert!(error.to_string().contains("past the limit"), "{error}");
    }
}

#[test]
fn a_derivative_is_accurate_at_any_slope_and_angle() {
    for slope in [1e-200, 1e-14, 1e14_f64] {
        let found = derivative(&format!("rx(t * {slope:e}) q[0];"), slope.recip(), "Z0");
        assert!((found / slope + 1_f64.sin()).abs() < 1e-14, "{slope:e}: {found:e}");
    }
    for angle in [1e9, 1e20_f64] {
        assert!((derivative("rx(t) q[0];", angle, "Z0") + angle.sin()).abs() < 1e-14);
    }
    // The two eigenvalues are on either side of the branch cut, which a whole power does not have.
    let angle = 2.0 * PI + 1e-8;
    assert!((derivative("pow(3) @ rx(t) q[0];", angle, "Y0") + 3.0 * (3.0 * angle).cos()).abs() < 1e-13);
}

#[test]
fn a_gate_after_a_measurement_counts_for_a_gradient_even_where_it_is_the_identity() {
    let circuit = Circuit::from_qasm("input float t; qubit q; bit c; h q; c = measure q; ry(t) q;").unwrap();
    let run = |comm| Simulator::new(&comm).parameters(&[0.0]).observe("Z0".parse()).gradient(true).run(&circuit);
    assert!(matches!(allhands::spawn(1, run).unwrap()[0], Err(Error::Request(_))));
}

#[test]
fn a_matrix_typed_with_ten_digits_can_be_repeated() {
    let half = Complex64::from((0.5_f64.sqrt() * 1e10).round() / 1e10);
    let mut circuit = Circuit::new(2);
    for _ in 0..2000 {
        circuit.controlled_unitary(&[], [[half, half], [half, -half]], 0).rxx(0.3, 0, 1).ryy(0.2, 0, 1).rzz(1.0, 0, 1);
    }
    let amplitudes = Setup::plain(1).run(&circuit, |run| run.amplitudes(0..4)).amplitudes;
    assert!((amplitudes.iter().map(Complex64::norm_sqr).sum::<f64>() - 1.0).abs() < 1e-14);
}

#[test]
fn a_deep_state_in_f32_is_normalised_and_loads_again() {
    let source = "qubit[3] q;
        for int i in [1:50000] { u3(0.3, 0.2, 1.1) q[0]; rx(3.1) q[1]; cz q[0], q[1]; cz q[1], q[2]; }";
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.npy");
    run(source, 1, |run| run.precision(Precision::F32).shots(0).save_state(&path));
    let saved = npyz::NpyFile::new(std::fs::File::open(&path).unwrap()).unwrap();
    let saved: Vec<num_complex::Complex32> = saved.into_vec().unwrap();
    assert!((saved.iter().map(|amplitude| amplitude.norm_sqr()).sum::<f32>() - 1.0).abs() < 1e-6);
    let direct = run(source, 1, |run| run.precision(Precision::F32).shots(0).amplitudes(0..8)).amplitudes;
    let loaded = run("qubit[3] q;", 1, |run| run.initial_state(&path).amplitudes(0..8)).amplitudes;
    assert!(direct.iter().zip(loaded).all(|(direct, loaded)| (direct - loaded).norm() < 1e-6));

    // A file that kept its drift, as those of other simulators and of 0.1.0 do.
    let mut bytes = std::fs::read(&path).unwrap();
    let drifted: Vec<u8> = saved.iter().flat_map(|a| [a.re, a.im]).flat_map(|x| (x * 1.0013).to_le_bytes()).collect();
    bytes.splice(bytes.len() - drifted.len().., drifted);
    std::fs::write(&path, bytes).unwrap();
    let loaded = run("qubit[3] q;", 1, |run| run.initial_state(&path).amplitudes(0..8)).amplitudes;
    assert!(direct.iter().zip(loaded).all(|(direct, loaded)| (direct - loaded).norm() < 1e-6));
}

#[test]
fn tiny_gates_in_a_block_do_not_pass_for_a_broken_state() {
    let block = "U(1, 2, 3) q[0]; U(0.4, 0.5, 0.6) q[1]; cx q[0], q[1]; U(0.3, 0.7, 1.1) q[0]; ry(0.9) q[1];
                 cx q[1], q[0]; rx(0.5) q[0]; rz(0.8) q[1]; cx q[0], q[1];";
    let expected = run(&format!("qubit[2] q; {block}"), 1, |run| run.observe("Z0".parse())).expectations[0];
    assert_expectation(&format!("{block} for int i in [1:15000] rzz(1e-13) q[0], q[1];"), "Z0", expected, 1e-11);
}

#[test]
fn a_power_keeps_an_angle_that_is_a_few_roundings_from_a_special_one() {
    let body = "h q[0]; for int i in [1:100000] pow(2) @ p(1.5707963267948957) q[0];";
    assert_expectation(body, "Y0", -1.8988e-10, 5e-11);
}

#[test]
fn a_quotient_of_huge_numbers_keeps_its_slope() {
    assert!((derivative("rx(1e200 / (t * 1e200)) q[0];", 1.0, "Z0") - 1.0_f64.sin()).abs() < 1e-12);
}

#[test]
fn many_slopes_that_leave_a_block_together_are_all_read() {
    let source = "input array[float, 9] a; qubit[3] q; h q[2]; cz q[2], q[0]; x q[0]; cz q[2], q[0]; x q[0];
                  for int i in [0:89] rx(a[i % 9]) q[0];
                  cx q[2], q[1];
                  for int i in [1:10] h q[0];";
    let outcome = run(source, 1, |run| run.parameters(&[0.01; 9]).observe("Z0".parse()).gradient(true));
    assert!(
        outcome.gradient.iter().all(|slope| (slope + 10.0 * 0.9_f64.sin()).abs() < 1e-12),
        "{:?}",
        outcome.gradient
    );
}
