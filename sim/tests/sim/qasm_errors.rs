//! What invalid, unsupported or runaway OpenQASM is told.

use allhands_sim::{Circuit, CircuitError, Error};

use crate::random::lone_simulator;

#[track_caller]
fn error(source: &str) -> CircuitError {
    match Circuit::from_qasm(source).map_err(Error::from).and_then(|circuit| lone_simulator().run(&circuit)) {
        Err(Error::Circuit(error)) => error,
        other => panic!("{source} gives {other:?}"),
    }
}

/// Each follows `qubit[2] q; bit[2] c;`.
pub const MISTAKES: &[(&str, &str)] = &[
    ("h q[0]\nh q[1];", "expected `;`, found `h`"),
    ("H q;", "there is no gate `H`; names are case-sensitive, so write `h`"),
    ("h r;", "`r` is not declared"),
    ("r[0] = measure q[0];", "`r` is not declared"),
    ("h c;", "expected a qubit, but `c` is classical"),
    ("h q[2];", "index 2 is out of range for a register of 2 qubits"),
    ("if (false) c[2] = 1;", "index 2 is out of range for a register of 2 bits"),
    ("for int i in [0:2] h q[i];", "index 2 is out of range"),
    ("h q[0:2];", "index 2 is out of range"),
    ("qubit[0] none; h none[0];", "index 0 is out of range for an empty register"),
    ("int[0] n;", "a size must be from 1"),
    ("cx q[0], q[0];", "`cx` is given qubit 0 twice"),
    ("cx q, q[1];", "`cx` is given qubit 1 twice"),
    ("qubit[3] r; cx q, r;", "these have 2 and 3"),
    ("rx q;", "`rx` takes 1 parameter, but got 0"),
    ("ctrl(2) @ x q[0], q[1];", "`x` with 2 controls acts on 3 qubits, but got 2"),
    ("measure q -> c[0];", "expected a single bit, found a register of 2 bits"),
    ("c = 4;", "4 does not fit in a register of 2 bits"),
    ("c = \"1\";", "expected a register of 2 bits, found a register of 1 bit"),
    ("bit q;", "`q` is already declared"),
    ("gate g a {} gate g a {}", "`g` is already defined"),
    ("gate g a { g a; }", "there is no gate `g`"),
    ("gate g a { reset a; }", "`reset` is not allowed in a gate"),
    ("OPENQASM 2.0; gate g a { reset a; } gate f a { g a; } inv @ f q;", "`f` resets a qubit"),
    ("gate g(t) a { x a; } g(1, 2j) q;", "`g` takes 1 parameter, but got 2"),
    ("gate g(t) a { x a; } g(1 q;", "expected `)`, found `;`"),
    ("gate g(t) a { rx(t) a; } g(2j) q;", "expected `)`, found `j`"),
    ("gate g a { cx a, q[0]; }", "a gate sees only its arguments"),
    ("const int n = 1; n = 2;", "`n` is read-only"),
    ("int n = 2; qubit[n] r;", "a size must be constant"),
    ("def f(qubit[3] r) {} f(q);", "expected a register of 3 qubits, found a register of 2 qubits"),
    ("def f(mutable array[int, 3] a) {} array[int, 2] b; f(b);", "expected an array of 3 elements"),
    ("def f() -> int {} int n = f();", "expected a value, found nothing"),
    ("break;", "`break` is allowed only in a loop"),
    ("x $0;", "cannot be mixed"),
    ("pow(1/2) @ x q;", "integer division drops a remainder"),
    ("rz(arccos(3 / 5)) q;", "integer division drops a remainder"),
    ("for int i in [0:3] rz(i / 4 * pi) q;", "integer division drops a remainder"),
    ("rz(pi / 2 ^ 2) q;", "a power is written `**`"),
    ("int k = 2; rx(pi * (k ^ 2) / 8) q;", "write `a ** b` for a power"),
    ("int k = 3 ^ 2; uint m; m = -k % 4 << 1; rx(m) q;", "write `a ** b` for a power"),
    ("def square(int k) -> int { return k ^ 2; } rx(square(3)) q;", "write `a ** b` for a power"),
    ("def turn(int k, qubit a) { rx(k) a; } turn(3 ^ 2, q[0]);", "write `a ** b` for a power"),
    ("array[int, 2] a = {1, 3}; a[1] ^= 2; for int k in a rx(k) q;", "write `a ** b` for a power"),
    ("for int k in [0:2] pow(2 ^ k) @ x q;", "write `a ** b` for a power"),
    ("float f = float(c ^ 2);", "write `a ** b` for a power"),
    ("angle a = 2 ^ c[0];", "write `a ** b` for a power"),
    ("angle a = 1; rx(a * (3 ^ 2)) q;", "write `a ** b` for a power"),
    ("rx(floor(3 ^ 2)) q;", "write `a ** b` for a power"),
    ("rx(~1 ^ 2) q;", "write `a ** b` for a power"),
    ("angle a = 1; rx(a ^ 2) q;", "a power is written `**`"),
    ("if (c == uint[2](~1)) x q;", "depends on the width of a `~`"),
    ("if (~7) x q;", "depends on the width of a `~`"),
    ("if (~5 == 2) x q;", "depends on the width of a `~`"),
    ("if (~1 < 1) x q;", "depends on the width of a `~`"),
    ("int k = 3; for int i in [k ^ 2:4] rx(i) q;", "write `a ** b` for a power"),
    ("c <<= ~2;", "cannot shift by -3"),
    ("rz(1.0 / 0) q;", "division by zero"),
    ("rz(sqrt(-1)) q;", "expected a finite number, found NaN"),
    ("opaque magic a; magic q;", "`magic` is opaque"),
    ("opaque gpi(turns) a; gpi(0.25) q;", "`gpi` is opaque"),
    ("extern f(int) -> int;", "`extern` is not supported"),
    ("defcal x $0 { play(); }", "pulse calibration (`defcal`) is not supported"),
    ("#pragma braket noise bit_flip(0.1) q[0]", "this pragma would change the state"),
    ("# a comment", "comments start with `//`"),
    ("/* h q;", "a comment that is never closed"),
    ("rz(−1) q;", "the character `−` (U+2212)"),
    ("h q;\u{200b}", "(U+200B)"),
    ("OPENQASM 4;", "expected version 2 or 3"),
    ("include \"absent.inc\";", "there is no file"),
    (
        "qubit[7] r; gate g a, b, c, d, e, f, g { c4x a, b, c, d, e; cx f, g; }
      pow(0.5) @ g r[0], r[1], r[2], r[3], r[4], r[5], r[6];",
        "limited to gates on 6 qubits",
    ),
];

#[test]
fn mistakes_are_named_and_placed() {
    for (source, message) in MISTAKES {
        let error = error(&format!("qubit[2] q; bit[2] c;\n{source}"));
        assert!(error.message().contains(message), "{error}");
        assert!(error.location().is_some_and(|at| at.line >= 2), "{error}");
    }
}

#[test]
fn an_error_shows_its_file_line_and_source() {
    let error = Circuit::from_qasm_named("qubit[2] é;\r\ncx é[0], é[5];\r\n", "job.qasm", ".").unwrap_err();
    let expected = "\
index 5 is out of range for a register of 2 qubits
 --> job.qasm:2:10
  |
2 | cx é[0], é[5];
  |          ^^^^";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn an_empty_program_is_refused() {
    assert!(error("OPENQASM 3; // A failed export").message().contains("the program is empty"));
}

#[test]
fn a_control_on_u_warns_about_its_phase() {
    let warnings = |call: &str| {
        let source = format!("gate g a {{ U(1, 2, 3) a; }} qubit[2] q; {call};");
        Circuit::from_qasm(&source).unwrap().warnings().len()
    };
    assert_eq!(["ctrl @ g q[0], q[1]", "inv @ g q", "ctrl @ x q[0], q[1]"].map(warnings), [1, 0, 0]);
}

#[test]
fn valid_code_that_is_surely_a_mistake_warns_once() {
    let warnings = |code: &str| {
        let circuit = Circuit::from_qasm(&format!("qubit q; bit[2] c; int k;\n{code}")).unwrap();
        circuit.warnings().iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    for (code, expected) in [
        ("for int i in [1:2 ^ k] x q; k = 2 ^ 5;", "a power is written `**`"),
        ("if (int[2](c) == 2) x q; if (int[2](c) != 3) x q;", "cast to `uint`"),
        ("output int n; output float f;", "this output is not reported"),
    ] {
        assert!(matches!(&warnings(code)[..], [only] if only.contains(expected) && only.contains(":2:")), "{code}");
    }
    assert!(warnings("k = k ^ 2; if (int[2](c) == 1 || int[2](c) == -2 || uint[2](c) == 3) x q;").is_empty());
}

#[test]
fn runaway_programs_meet_a_limit() {
    let deep = 100_000;
    let chain = |count: usize, calls: usize| -> String {
        let gates =
            (1..=count).map(|level| format!("gate g{level} a {{ {} }}\n", format!("g{} a;", level - 1).repeat(calls)));
        format!("gate g0 a {{}} {} g{count} q;", gates.collect::<String>())
    };
    let sources = [
        format!("rx({}1) q;", "(".repeat(deep)),
        format!("rx({}1) q;", "-".repeat(deep)),
        format!("rx({}1) q;", "2 ** ".repeat(deep)),
        format!("int n = {}1;", "int[".repeat(deep)),
        format!("int n = ~0 {};", "+ 1".repeat(deep)),
        format!("x {}0;", "q[".repeat(deep)),
        format!("let a = {}q;", "{".repeat(deep)),
        "array[".repeat(deep),
        "if (true) ".repeat(deep),
        "for int i in [0:1] {".repeat(deep),
        format!("let a = q; {}", "let a = a ++ a;".repeat(40)),
        chain(1_000, 1),
        chain(100, 2),
        "def f() { f(); } f();".into(),
        "while (true) {}".into(),
        "bit[60000] wide; while (true) wide = ~wide;".into(),
        "qubit[6] r; gate g a, b, c, d, e, f, g { c4x a, b, c, d, e; cx f, g; }
         pow(1e18) @ g q, r[0], r[1], r[2], r[3], r[4], r[5];"
            .into(),
        "qubit[4000000000] r;".into(),
        "array[int, 60000, 60000] a;".into(),
    ];
    for source in sources {
        let error = error(&format!("qubit q; {source}"));
        assert!(error.message().contains("limit of"), "{}", error.message());
        assert!(error.to_string().len() < 2_000);
    }
}

#[test]
fn gates_nested_to_the_limit_run() {
    let gates: String = (1..256).map(|level| format!("gate g{level} a {{ inv @ g{} a; }}", level - 1)).collect();
    let circuit = Circuit::from_qasm(&format!("qubit q; gate g0 a {{ x a; }} {gates} g255 q;")).unwrap();
    assert_eq!(lone_simulator().shots(1).run(&circuit).unwrap().counts.get("1"), 1);
}
