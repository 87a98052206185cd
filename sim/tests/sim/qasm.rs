//! What valid OpenQASM means.

use std::f64::consts::PI;
use std::fs;

use allhands_sim::{Circuit, Error};

use crate::random::lone_simulator;
use crate::reference::Distribution;

const SHOTS: u64 = 50_000;

/// The probability of each key: exact, or estimated from [`SHOTS`] shots if the circuit has no single final state.
#[derive(Debug)]
pub struct Outcomes {
    probabilities: Distribution,
    is_exact: bool,
}

/// The same keys must occur with the same probabilities. An estimate may be off by five standard deviations.
#[track_caller]
pub fn assert_outcomes(actual @ Outcomes { probabilities, is_exact }: &Outcomes, expected: &[(&str, f64)]) {
    let tolerance = |p: f64| if *is_exact { 1e-10 } else { 5.0 * (p * (1.0 - p) / SHOTS as f64).sqrt() };
    let matches = |&(key, p): &(&str, f64)| probabilities.get(key).is_some_and(|seen| (seen - p).abs() <= tolerance(p));
    assert!(probabilities.len() == expected.len() && expected.iter().all(matches), "{actual:?} is not {expected:?}");
}

pub fn outcomes_of(circuit: &Circuit, values: &[f64]) -> Outcomes {
    let simulator = lone_simulator().parameters(values);
    match simulator.clone().most_likely(100).run(circuit) {
        Err(Error::Request(_)) => {
            let counts = simulator.shots(SHOTS).run(circuit).unwrap().counts;
            let frequencies = counts.iter().map(|(key, shots)| (key.into(), shots as f64 / SHOTS as f64));
            Outcomes { probabilities: frequencies.collect(), is_exact: false }
        }
        outcome => Outcomes { probabilities: outcome.unwrap().most_likely.into_iter().collect(), is_exact: true },
    }
}

fn outcomes(source: &str) -> Outcomes {
    outcomes_of(&Circuit::from_qasm(source).unwrap(), &[])
}

/// Whether a measurement has to be made before the end of the circuit, which takes a second state.
fn forks(source: &str) -> bool {
    lone_simulator().forecast(&Circuit::from_qasm(source).unwrap(), 1, 1).unwrap().states > 1
}

#[track_caller]
fn assert_always(source: &str, key: &str) {
    assert_outcomes(&outcomes(source), &[(key, 1.0)]);
}

fn example(name: &str) -> Circuit {
    Circuit::from_qasm_file(format!("{}/examples/circuits/{name}.qasm", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn examples_do_what_their_comments_say() {
    let run = |name| outcomes_of(&example(name), &[]);
    assert_outcomes(&run("bell"), &[("00", 0.5), ("11", 0.5)]);
    assert_outcomes(&run("ghz"), &[(&"0".repeat(20), 0.5), (&"1".repeat(20), 0.5)]);
    assert_outcomes(&run("teleport"), &["0 00", "0 01", "0 10", "0 11"].map(|key| (key, 0.25)));
    let peaks = ["000000000000", "010000000000", "100000000000", "110000000000"];
    assert_outcomes(&run("qft"), &peaks.map(|key| (key, 0.25)));

    // With one layer on a ring, ⟨ZZ⟩ on an edge is sin(4β) sin(4γ) / 2.
    let simulator = lone_simulator().parameters(&[0.3, 0.2, 0.0, 0.0]).observe(["Z0 Z5".parse().unwrap()]);
    let edge = simulator.run(&example("ansatz")).unwrap().expectations[0];
    assert!((edge - 0.8f64.sin() * 1.2f64.sin() / 2.0).abs() < 1e-12);
}

/// Each is true after its declarations.
pub const TRUTHS: &[(&str, &str)] = &[
    ("", "1 + 2 * 3 == 7 && -2 ** 2 == -4 && 2 ** 3 ** 2 == 512 && 2 ** -1 == 0.5 && 8 - 4 - 2 == 2"),
    ("", "7 / 2 == 3 && -7 / 2 == -3 && -7 % 2 == -1 && 7.0 / 2 == 3.5 && float(int(7 / 2)) == 3.0"),
    ("", "0xfF == 255 && 0b1_01 == 5 && 0o17 == 15 && 1_000 == 1e3 && .5 == 5.e-1 && 010 == 10"),
    ("", "(1 | 2 ^ 7 & 5) == 7 && 1 << 2 + 1 == 8 && 3 in {1, 3} && !(2 in {1, 3}) && (false || true)"),
    ("", "τ == 2 * π && log(ℇ) == 1 && floor(-1.5) == -2 && ceiling(1.2) == 2 && mod(7, 4) == 3 && pow(2, 5) == 32"),
    ("int n = 0;", "n == 0 || 1 / n == 1"),
    ("uint[4] u = 15; u += 2; int[4] s = 7; s += 1;", "u == 1 && s == -8 && ~u == 14 && u << 4 == 0"),
    ("bit[8] a = \"1000_1111\";", "a << 1 == \"00011110\" && rotl(a, 2) == \"00111110\" && popcount(~a) == 3"),
    ("bit[2] a = \"11\";", "int[2](a) == -1 && uint[2](a) == 3 && int(a) == 3 && bool(a) && a > 2 && (a ^ 1) == 2"),
    ("int[32] n = 15; n[4:7] = \"1010\";", "n == 0xAF && n[0:2:31] == 3 && !n[-1]"),
    ("uint[6] b = 37;", "popcount(b) == 3 && rotl(b, 3) == 44 && rotr(b, 1) == 50"),
    (
        "angle[4] a = 7 * (pi / 8); angle[4] b = pi / 8; angle[4] c = 5 * (pi / 4);",
        "a + b == pi && b - a == c && a / 2 == 3 * pi / 8 && 2 * c == pi / 2 && c / b == 10 && bit[4](-b) == \"1111\"",
    ),
    ("angle a = -pi / 2;", "float(a) == 3 * pi / 2"),
    ("complex[float[64]] z = (10 + 5im) * (-2.0 - 7.0 im);", "real(z) == 15 && imag(z) == -80"),
    ("duration d = 2 * 500ms;", "d / 1s == 1"),
    (
        "array[int[8], 2, 3] m = {{1, 2, 3}, {4, 5, 6}}; m[0, 1:2] = m[1, 0:1]; m[1][0] *= 3; const int n = sizeof(m, 1);",
        "m[0, 2] == 5 && m[-1, 0] == 12 && n == 3 && sizeof(m[0] ++ m[1]) == 6",
    ),
    ("bit[2] a; bit[2] b; let both = a ++ b; both[1:2] = \"11\"; both[0] ^= 1;", "a == 3 && b == 1 && both == 7"),
    (
        "def twice(mutable array[int, #dim = 1] a) { for int i in [0:sizeof(a) - 1] a[i] *= 2; }
         def sum(readonly array[int, 3] a) -> int { int s; for int x in a s += x; return s; }
         array[int, 3] v = {1, 2, 3}; twice(v[1:2]);",
        "sum(v) == 11",
    ),
    ("def f(int n) -> int { if (n < 2) return 1; return n * f(n - 1); }", "f(5) == 120"),
    ("int s; for int i in [9:-2:0] { if (i == 7) continue; if (i == 1) break; s += i; i = 0; }", "s == 17"),
    ("int s; for i in [1:0] s += 1; for bit b in \"1101\" s += b; for float f in {0.5, 2.5} s += 2 * f;", "s == 9"),
    ("int i; int n; while (i < 3) { int fresh; fresh += 1; n += fresh; i += 1; }", "n == 3"),
    ("float f; for int _loop_i_0 in [1:2] f += abs(-_loop_i_0/2);", "f == 1.5"),
    ("int x = 1; { int x = 2; x += 1; }", "x == 1"),
    ("int r; for int i in [0:3] switch (i) { case 0, 2 { r += 1; } case 1 {} default { r += 10; } }", "r == 12"),
    ("int r = 2; if (r == 1) r = 10; else if (r == 2) r = 20; else r = 30;", "r == 20"),
    ("bit[0] none; bit[2] a = 2; let all = none ++ a; none = rotl(~none, 1);", "all == 2 && none == 0 && !none"),
    (
        "array[int, 0] none; array[int, 2, 0] m; int s; for int i in none s += 1;",
        "s + sizeof(none) + sizeof(m, 1) == 0",
    ),
    ("bit[5] a = \"10100\";", "a[0:2:5] == \"110\" && a[1:3:6] == \"10\""),
    ("bit[3] c = 6; uint[3] u = 2;", "c == ~1 && u == ~5 && c != ~0 && c != -2 && -2 == ~1"),
    ("bit[3] c = 7;", "(c & ~5) == 2 && (~5 & c) == 2 && (~6 | c ^ 4) == 3 && (c ^ ~5) == 5 && (c & ~8) == 7"),
    ("bit[3] c = 1; uint[3] u = 2;", "c < ~5 && ~5 > c && u <= ~5 && u >= ~5 && !(u > ~5) && ~1 == ~c && ~5 == u"),
    ("bit[3] c = 1;", "c + ~5 == 3 && ~5 - c == 1 && c * ~4 == 3 && ~1 / c == 6 && mod(c, ~5) == 1 && c + 1 == ~5"),
    ("bit[3] c = 1;", "c == ~5 >> 1 && c == ~1 / 4 && c == ~~1 && c == ~(2 | 4) && c == (~4 & ~2) && c == ~7 + 1"),
    ("bit[3] c = 1; bit[4] d = 5;", "d == ~5 >> c && c < ~0 << 2 && ~(c + 1) == 5 && (d & ~(1 << 2)) == 1"),
    ("bit[3] c = ~5; c |= ~6; c &= ~2; c ^= ~3; uint[3] u = ~0 >> 1; u /= ~5; bit b = ~1;", "c == 5 && u == 1 && !b"),
    ("bit[3] c = 2; int r; switch (c) { case ~4 { r = 1; } case 0, ~5 { r = 2; } }", "r == 2 && c in {~5}"),
    (
        "const mask = ~5; const uint[3] low = ~4; const int five = 5; bit[3] c = 2;",
        "c == mask && low == 3 && c & ~five",
    ),
    ("def f(bit[3] c) -> uint[2] { if (c == 2) return ~0 >> 1; return 0; }", "f(~5) == 1"),
    ("bit[200] wide = ~1;", "wide == ~1 && wide > ~2 && wide >> 1 == ~0 >> 1 && popcount(wide & ~6) == 197"),
    (
        "int n = ~5; int[4] s = -6;",
        "n == -6 && s == ~5 && n == ~1 * 3 && ~5 == -6 && (12 & ~4) == 8 && uint[3](~5) == 2",
    ),
    (
        "int k = 3; bit a = 1; bit b; array[float, 2] f = {1, 2};",
        "float(int(k ^ 2)) == 1 && 0.5 * (a ^ b) == 0.5 && f[k ^ 2] == 2",
    ),
    ("bit[3] c = 6; c = c + 3; bit[3] d = 6; d *= 7;", "c == 1 && d == 2 && d + 7 == 9"),
    ("bit[2] c = 2; bool early = c; bool late; late = c;", "early && late"),
    ("", "sign(-0.5) == -1 && sign(0) == 0 && conj(2) == 2 && conj(1 + 2im) == 1 - 2im"),
    ("bit[200] wide; wide[130] = 1;", "wide == 1361129467683753853853498429727072845824 && wide != 0 && wide > 5"),
];

#[test]
fn classical_code_follows_the_specification() {
    for (setup, condition) in TRUTHS {
        let result = outcomes(&format!("{setup} output bit holds; holds = {condition};")).probabilities;
        assert!(result.contains_key("1"), "{setup} {condition}");
    }
}

#[test]
fn version_2_divides_reals_and_has_few_keywords() {
    let body = "qreg input[1]; creg output[1]; gate ctrl(angle) bit { rx(angle) bit; }
                ctrl(1/2*pi) input; ctrl(-2^2/-8*pi) input[0]; measure input -> output;";
    assert_always(&format!("OPENQASM 2.0; {body}"), "1");
    assert_always(&format!("include \"qelib1.inc\"; {body}"), "1");
}

#[test]
fn a_typed_value_is_read_as_in_version_2() {
    assert_eq!(["pi / 4", "1/2", "2^3"].map(|text| Circuit::evaluate(text).unwrap()), [PI / 4.0, 0.5, 8.0]);
    assert!(Circuit::evaluate("1 2").is_err());
}

#[test]
fn version_2_with_classical_extensions_has_exclusive_or() {
    let source = "OPENQASM 2.0; qreg q[1]; creg a[2]; creg b[2];
                  a = 3; rx(pi * 3 ^ 0) q; measure q[0] -> b[0]; b[1] = a[0] ^ a[1]; a = a ^ b;";
    assert_always(source, "01 10");
}

#[test]
fn version_2_measures_resets_and_branches() {
    let source = "OPENQASM 2.0; qreg q[2]; creg a[1]; creg b[2];
                  h q[0]; measure q[0] -> a[0]; reset q[0]; if (a == 1) x q[1]; measure q -> b;";
    assert_outcomes(&outcomes(source), &[("00 0", 0.5), ("10 1", 0.5)]);
}

#[test]
fn own_definitions_replace_library_gates_and_unused_opaque_is_fine() {
    let source = "OPENQASM 2.0; opaque magic(a) q; opaque delay(t) q; gate h a { x a; } gate x a { x a; x a; }
                  qreg x[2]; creg c[2]; h x[0]; x x[1]; delay(10) x; measure x -> c;";
    assert_always(source, "01");
}

#[test]
fn exporters_may_bend_the_rules_for_gates() {
    let source = "OPENQASM 2.0; opaque delay_1407(t) a; qreg q[3]; creg c[3];
                  gate prepare(p0, p1) a { x a; }
                  gate initialize(p0, p1) a, b { h a; x b; reset a; reset b; prepare(0.5-0.1j, (1+0j)) b; }
                  initialize(XZ, [[1, 0] [0, 1]]) q[0], q[1]; id q[0], q[2]; delay_1407(8) q; measure q -> c;";
    assert_always(source, "010");
    let effect = "gate g(t) a { } def f(qubit a) -> float { x a; return 1; } qubit q; g(f(q)) q; bit c = measure q;";
    assert_always(effect, "1");
}

#[test]
fn assignments_under_hqslib1_compute_on_numbers_and_keep_the_low_bits() {
    let header = "include \"hqslib1.inc\"; creg a[3]; creg b[2]; creg r[4]; a = 6; b = 3;";
    for (code, result) in [
        ("r = a;", "0110"),
        ("r = (a ^ b);", "0101"),
        ("r = ((a * b) + 1);", "0011"),
        ("r = (b - a);", "1101"),
        ("r = (~a);", "1001"),
        ("r = (-1);", "1111"),
        ("r = (a << 1);", "1100"),
        ("r = ((a / 4) + (b ** 2));", "1010"),
        ("r = (a > b);", "0001"),
        ("r[0] = (a[1] + b[0]); r[1] = (~(a[1] ^ b[0]));", "0010"),
        ("if (a >= 6) r[3] = 1; if (a[0] == 0) r[2] = b[1];", "1100"),
    ] {
        assert_always(&format!("{header} {code}"), &format!("{result} 11 110"));
    }
    let hints = "include \"hqslib1_dev.inc\"; qreg q[2]; creg c[2];
                 U1q(1/2*pi, 0) q[0]; sleep(2) q[0]; order2 q[0], q[1]; sx q[0]; group2 q[1], q[0];
                 barrier q[0], c[1]; measure q -> c;";
    assert_always(hints, "01");
}

#[test]
fn registers_broadcast_and_slice() {
    assert_always("qubit[2] a; qubit[2] b; x a[1]; cx a, b; cx a[1], b; bit[2] c = measure b;", "01");
    assert_always("qubit[6] q; x q[0:2:5]; x q[{0, -1}]; bit[6] c = measure q[:-1:];", "001011");
    assert_always("qubit[2] a; qubit[2] b; let r = b ++ a; let s = {r[0], r[3]}; x s; bit[4] c = measure r;", "1001");
    assert_always(
        "def flip(qubit[2] r) { x r[1]; } qubit[3] q; flip(q[1:2]); flip q[0:1]; bit[3] c = measure q;",
        "110",
    );
}

#[test]
fn empty_registers_take_part_in_nothing() {
    let source = "qreg none[0]; qubit q; creg nothing[0]; input array[float, 0] unused; let all = none ++ q;
                  h none; cx q, none; reset none; barrier none; measure none -> nothing; x all; output bit c = measure q;";
    assert_always(source, "1");
}

#[test]
fn an_element_of_a_large_matrix_costs_no_more_than_its_row() {
    let source = "array[int, 250, 250] m; int sum;
                  for int i in [0:249] for int j in [0:3] { m[i, j] = i; m[i][j] += 1; sum += m[i, j]; }
                  bit c = sum == 4 * 250 * 251 / 2;";
    assert_always(source, "1");
}

#[test]
fn outcomes_can_choose_qubits_and_angles() {
    let source = "qubit coin; qubit[3] q; h coin; bit c = measure coin; x q[c]; rx(pi * c) q[2]; bit[3] r = measure q;";
    assert_outcomes(&outcomes(source), &[("001 0", 0.5), ("110 1", 0.5)]);
}

#[test]
fn a_loop_repeats_until_success() {
    let source = "def toss(qubit q) -> bit { reset q; h q; return measure q; }
                  qubit q; uint tries = 1; while (!toss(q) && tries < 3) tries += 1; bit[2] c = tries;";
    assert_outcomes(&outcomes(source), &[("01", 0.5), ("10", 0.25), ("11", 0.25)]);
}

#[test]
fn iterative_phase_estimation_measures_into_an_angle() {
    let source = "qubit probe; qubit system; x system; angle[4] estimate;
                  for uint k in [3:-1:0] {
                      estimate >>= 1;
                      reset probe; h probe;
                      ctrl @ pow(2 ** k) @ p(tau * 11 / 16) probe, system;
                      inv @ p(estimate) probe; h probe;
                      measure probe -> estimate[3];
                  }
                  bit[4] c = estimate;";
    assert_always(source, "1011");
}

#[test]
fn keys_hold_global_bits_or_only_the_outputs() {
    assert_always("const bit[2] k = \"11\"; bit a = 1; bool b; { bit inner; } end; bit[2] late = \"11\";", "00 1");
    assert_always("bit scratch; output bit[2] r; r = 2;", "10");
}

#[test]
fn copying_measured_bits_does_not_need_their_outcomes() {
    let source = "def read(qubit[2] q) -> bit[2] { bit[2] b = measure q; return b; }
                  qubit[2] q; qubit r; h q[1]; bit[3] c; c[{2, 0}] = read(q); bit d = c[0];";
    assert_outcomes(&outcomes(source), &[("0 000", 0.5), ("1 001", 0.5)]);
    assert!(!forks(source) && forks(&format!("{source} if (d) x r;")));
}

#[test]
fn a_comparison_asks_only_for_bits_that_can_decide_it() {
    let source = |gates| format!("qubit[3] q; qubit r; h q[0:1]; {gates} bit[3] c = measure q; if (c == 0) x r;");
    assert!(!forks(&source("x q[2];")) && forks(&source("")));
}

#[test]
fn physical_qubits_set_the_width() {
    assert_eq!(Circuit::from_qasm("bit c; x $155; cx $155, $3; c = measure $3;").unwrap().qubits(), 156);
}

#[test]
fn inputs_become_parameters() {
    let source = "input array[float, 2] θ; input uint[2] n; input angle φ; gate g a { rx(φ) a; }
                  qubit q; for int i in [1:n] rx(θ[1]) q; g q; bit c = measure q;";
    let circuit = Circuit::from_qasm(source).unwrap();
    assert_eq!(circuit.parameters(), ["θ[0]", "θ[1]", "n", "φ"]);
    assert_outcomes(&outcomes_of(&circuit, &[9.0, PI / 2.0, 3.0, -PI / 2.0]), &[("1", 1.0)]);
    for (n, message) in [(1.5, "expected an integer, found 1.5"), (4.0, "4 does not fit in this type")] {
        let result = lone_simulator().parameters(&[0.0, 0.0, n, 0.0]).run(&circuit);
        assert!(matches!(result, Err(Error::Circuit(error)) if error.message() == message));
    }
}

#[test]
fn timing_pragmas_and_the_way_a_file_is_saved_change_nothing() {
    let source = "\u{feff}/* é */ OPENQASM 3;\n#pragma it's /* anything\nqubit[2] γ; // note\nstretch g;\n@mark 1\n\
                  box[1us] { delay[2 * g + durationof({ x γ; })] γ[0]; x\u{a0}γ[1]; }\nbarrier; z[20ns] γ; p(1)[g] γ;\nbit[2] c = measure γ;";
    for newline in ["\n", "\r\n", "\r"] {
        assert_always(&source.replace('\n', newline), "10");
    }
}

#[test]
fn includes_are_found_beside_the_including_file() {
    let folder = tempfile::tempdir().unwrap();
    let (main, inner) = (folder.path().join("main.qasm"), folder.path().join("lib/inner.inc"));
    fs::create_dir(folder.path().join("lib")).unwrap();
    fs::write(&main, "include \"lib/outer.inc\"; qubit q; flip q; bit c = measure q;").unwrap();
    fs::write(folder.path().join("lib/outer.inc"), b"// caf\xe9\ninclude \"inner.inc\";").unwrap();
    fs::write(&inner, "gate flip a { x a; }").unwrap();
    assert_outcomes(&outcomes_of(&Circuit::from_qasm_file(&main).unwrap(), &[]), &[("1", 1.0)]);

    fs::write(&inner, "\ninclude \"outer.inc\";").unwrap();
    let error = Circuit::from_qasm_file(&main).unwrap_err();
    assert_eq!(error.message(), "`outer.inc` includes itself");
    assert_eq!(error.location().map(|at| (&*at.file, at.line)), inner.to_str().map(|file| (file, 2)));
}

#[test]
fn long_programs_do_not_count_as_nesting() {
    let sum = "+ n".repeat(20_000);
    let chain: String = (0..2_000).map(|case| format!("if (n == {case}) c = 0; else ")).collect();
    assert_always(&format!("int n = 1; n = 0 {sum}; bit c; {chain} c = n == 20000;"), "1");
}
