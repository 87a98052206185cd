//! The `allhands-sim` command, on real processes.

use std::time::Duration;

use assert_cmd::Command;
use serde_json::{Value, json};

fn command(source: &str, options: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands-sim"));
    command.args(["run", "-"]).args(options).write_stdin(source).timeout(Duration::from_secs(60));
    command
}

fn report(source: &str, options: &[&str]) -> Value {
    serde_json::from_slice(&command(source, options).arg("--json").assert().success().get_output().stdout).unwrap()
}

fn failure(source: &str, options: &[&str]) -> String {
    let output = command(source, options).assert().failure().stdout("").get_output().clone();
    String::from_utf8(output.stderr).unwrap()
}

fn ghz(qubits: usize) -> String {
    let fan: String = (1..qubits).map(|qubit| format!("cx q[0], q[{qubit}];")).collect();
    format!("OPENQASM 2.0; include \"qelib1.inc\"; qreg q[{qubits}]; h q[0]; {fan}")
}

#[test]
fn ghz_on_four_processes_gives_only_all_zeros_and_all_ones() {
    let report = report(&ghz(22), &["--ranks", "4", "--precision", "F32"]);
    let [zeros, ones] = ["0", "1"].map(|digit| report["counts"][digit.repeat(22)].as_u64().unwrap());
    assert!(zeros + ones == 1000 && zeros.abs_diff(ones) < 200, "{report}");
    assert_eq!((&report["qubits"], &report["ranks"]), (&json!(22), &json!(4)));
}

#[test]
fn the_reported_seed_repeats_the_counts_at_other_rank_counts() {
    let source = "qubit[18] q; ry(0.7) q; for int i in [0:16] cx q[i], q[i + 1]; rx(0.4) q;";
    let first = report(source, &[]);
    for ranks in ["2", "3", "6"] {
        assert_eq!(
            report(source, &["--ranks", ranks, "--seed", &first["seed"].to_string()])["counts"],
            first["counts"]
        );
    }
}

#[test]
fn processes_agree_on_a_program_that_calls_a_function_after_feedback() {
    let source =
        "qubit[2] q; bit[2] c; x q[0]; c[0] = measure q[0]; rx(2 * arcsin(float(c[0]))) q[1]; c[1] = measure q[1];";
    assert_eq!(report(source, &["--ranks", "2", "--shots", "5"])["counts"], json!({"11": 5}));
}

#[test]
fn more_ranks_than_a_circuit_can_use_is_no_error() {
    assert_eq!(report("qubit q; x q;", &["--ranks", "6", "--shots", "5"])["counts"], json!({"1": 5}));
}

#[test]
fn expectations_are_keyed_as_typed_and_keys_that_do_not_apply_are_left_out() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("terms.txt");
    std::fs::write(&path, "0.5 [Z0] +\n2.0 []\n").unwrap();
    let options = ["--shots=0", "--observe", " z0", "--param", "theta=1", "--hamiltonian", path.to_str().unwrap()];
    let report = report("input float theta; qubit q; ry(theta) q;", &options);
    assert!((report["expectations"][" z0"].as_f64().unwrap() - 1_f64.cos()).abs() < 1e-12);
    assert!((report["energy"].as_f64().unwrap() - 2.0 - 0.5 * 1_f64.cos()).abs() < 1e-12);
    assert!(report.get("counts").is_none());
}

#[test]
fn plain_output_lists_every_outcome() {
    let output = command("qubit[2] q; bit[2] a; bit b; x q[0]; a = measure q;", &["--seed=4"]).assert().success();
    let text = String::from_utf8_lossy(&output.get_output().stdout);
    assert!(
        text.starts_with("2 qubits on 1 rank, ") && text.ends_with(" s\n1000 shots, seed 4\n0 01\t1000\n"),
        "{text}"
    );
}

#[test]
fn an_empty_register_keeps_its_place_in_the_keys() {
    let counts = |rest: &str| report(&format!("qreg q[2]; x q[0]; {rest}"), &["--shots=5"])["counts"].clone();
    assert_eq!(counts("creg c[0];"), json!({"01": 5}));
    assert_eq!(counts("creg c[2]; creg d[0]; measure q -> c;"), json!({" 01": 5}));
}

#[test]
fn a_program_without_qubits_reports_its_bits() {
    assert_eq!(report("bit[3] c = 2 + 4;", &["--shots=5"])["counts"], json!({"110": 5}));
}

#[test]
fn a_value_may_be_an_expression_and_is_never_misread() {
    let source = "input uint n; input float t; qubit q; rx(t) q; bit c = measure q; bit[4] copy = n;";
    for (n, t, key) in [("0b0011", "-pi", "0011 1"), ("true", " 1/2 * 2^2 * π", "0001 0"), ("1e1", "−0.0", "1010 0")]
    {
        let options = [&format!("--param=n={n}"), &format!("--param=t={t}"), "--shots=5"];
        assert_eq!(report(source, &options)["counts"], json!({key: 5}));
    }
    for (n, expected) in [
        ("0011", "write 3 or 11"),
        ("9007199254740993", "exact only below 2^53"),
        ("1,5", "found `,`; write a value such as 0.25"),
        ("m", "`m` is not declared"),
    ] {
        let message = failure(source, &[&format!("--param=n={n}"), "--param=t=0"]);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn mistakes_are_reported_once_by_any_number_of_ranks() {
    for (source, option, expected) in [
        (&ghz(50)[..], "--shots=1", "a state of 50 qubits in f64 needs 18014398509481984 bytes"),
        ("qubit q;\nfoo q;", "--shots=1", "<stdin>:2"),
        ("qubit q;", "--observe=Z1", "names qubit 1"),
        ("input float t; qubit q;", "--shots=1", "add --param t=VALUE"),
        ("input float t; qubit q;", "--param=s=1", "no input `s`; it has t"),
        ("qubit q;", "--hamiltonian=absent.txt", "cannot read absent.txt"),
    ] {
        let message = failure(source, &["--ranks", "3", option]);
        assert_eq!(message.matches(expected).count(), 1, "{message}");
    }
}

/// Runs a sweep over `table`, and gives each run's `<Z0>` and its derivative by `theta`, or else the message.
fn sweep(table: &str) -> Result<Vec<[f64; 2]>, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("values.csv");
    std::fs::write(&path, table).unwrap();
    let source = "input float theta; input float phi; input float fixed; qubit q; ry(theta + phi + fixed) q;";
    let options = ["--json", "--gradient", "--observe=Z0", "--param=fixed=1", "--sweep", path.to_str().unwrap()];
    let output = command(source, &options).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr))?;
    let values =
        |run: &Value| [&run["expectations"]["Z0"], &run["gradient"]["theta"]].map(|value| value.as_f64().unwrap());
    Ok(report["runs"].as_array().unwrap().iter().map(values).collect())
}

#[test]
fn a_sweep_reads_tables_as_people_save_them() {
    for table in [
        "theta,phi\n0.5,-1\n0.25,2e-1\n",
        "# theta,phi\n5.000e-01,-1.000e+00\n2.500e-01,2.000e-01\n",
        "theta;phi;remark\n0,500;-1;first\n0,25;0,2;\n",
        "\u{feff}Scan, second try\r\n\r\nPhi;THETA\r\n-1; 0.5\r\n;\r\n0.2;\"0.25\"",
        "sep=|\rtheta|phi\r0,5|-1\r0,25|0,2\r",
        "Scan of phi, theta\ntheta;phi\n0,5;-1\ntheta;phi\n0,25;0,2\n",
        "# theta, in radians\n# phi,theta\n-1,0.5\n0.2,0.25\n",
        "#phi,theta\ntheta,phi\n0.5,-1\n0.25,0.2\n",
        "run,theta,phi\n1,0.5,-1\n#2,9,9\n # 3,9,9\n\"#4\",9,9\n//5,9,9\n%6,9,9\n7,0.25,0.2\n# the end",
        "theta,phi,note\n0.5,-1,\"two\nlines\"\n0.25,0.2,#2\n",
        "\ttheta\tphi\n0\t0.5\t−1\n1\t.25\t0.2\n\n",
    ] {
        let runs = sweep(table).unwrap();
        assert_eq!(runs.len(), 2);
        for ([value, derivative], angle) in runs.into_iter().zip([0.5_f64, 1.45]) {
            assert!((value - angle.cos()).abs() < 1e-12 && (derivative + angle.sin()).abs() < 1e-12, "{table}");
        }
    }
}

#[test]
fn whole_numbers_in_a_sweep_are_read_where_no_comma_can_mark_decimals() {
    for (table, angle) in [
        ("theta,phi\n0,5\n", 5.0),
        ("run,phi,theta\n1,2,3\n", 5.0),
        ("theta,phi,note\n0,5,first\n", 5.0),
        ("theta,phi,energy\n0,5,0.25\n", 5.0),
        ("theta,phi,seed\n0,5,7\n0.5,5,7\n", 5.0),
        ("theta,phi,seed\n0, 5, 7\n", 5.0),
        ("theta,phi,seed\n\"0\",\"5\",\"7\"\n", 5.0),
        (",theta,phi,seed\n0,0,5,7\n", 5.0),
        ("theta;phi;seed\n0;5;7\n", 5.0),
        ("theta;phi\n1,125;0,5\n", 1.625),
        ("theta,phi,qubits\n1.125,0,\"0,1\"\n", 1.125),
    ] {
        assert!((sweep(table).unwrap()[0][0] - f64::cos(angle + 1.0)).abs() < 1e-12, "{table}");
    }
}

#[test]
fn sweeps_share_no_seeds_and_a_rows_seed_repeats_it_alone() {
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, "theta\n".to_owned() + &"1\n".repeat(20)).unwrap();
    let (source, path) = ("input float theta; qubit[4] q; ry(theta) q;", table.path().to_str().unwrap());
    let sweep = |seed: u64| report(source, &["--sweep", path, &format!("--seed={seed}")])["runs"].take();
    let sweeps = [0, 1, u64::MAX].map(sweep);
    let runs: Vec<_> = sweeps.iter().flat_map(|runs| runs.as_array().unwrap()).collect();
    let distinct: std::collections::HashSet<_> = runs.iter().map(|run| run["counts"].to_string()).collect();
    assert_eq!(distinct.len(), 60);
    assert!(runs.iter().all(|run| run["seed"].as_u64().unwrap() < 1 << 53));
    assert_eq!(sweep(1), sweeps[1]);
    let alone = report(source, &["--param=theta=1", &format!("--seed={}", runs[27]["seed"])]);
    assert_eq!(alone["counts"], runs[27]["counts"]);
}

#[test]
fn a_doubtful_sweep_is_refused_with_its_cause() {
    for (table, expected) in [
        ("theta;phi\n1,500;1\n", "line 2: the comma in `1,500` may mark decimals or thousands; write 1.5000 or 1500"),
        ("theta;phi\n1.500;0,5\n", "line 2: the point in `1.500` may mark"),
        ("theta;phi\n1,500;0,5\n0.5;1\n", "line 2: the comma in `1,500` may mark"),
        (
            "phi,theta,label\r\n\r\n0.5,1,a\r\n\r\n1,-0,5\r\n",
            "line 5: `-0,5` may be one number or two cells; write -0.5",
        ),
        ("theta,phi,label\n0,5,1\n", "line 2: `0,5` may be one number"),
        ("phi,theta,label,note\n-1,-2,5e-3,first\n", "line 2: `-2,5e-3` may be one number"),
        ("phi,theta,label\n0.5,1,3\n1,0,5,\n", "line 3: `0,5` may be one number"),
        ("theta,phi,label\n1, 0,5\n", "line 2: `0,5` may be one number"),
        ("theta,phi,note\n0.5,1,\"\n0.6,1,\"\n0.7,1,\n", "line 2: a quote that opens here takes in the rows below"),
        ("theta;note\n0,5;\"first\n0,6\n", "line 2: a quote that opens here takes in the rows below"),
        ("run;theta;phi\n#1;0,5;1\n", "line 2 of the sweep is skipped, as `#1` starts a comment"),
        ("theta,phi\n0.5,1\n#N/A,1\n", "line 3: `theta`: \"#N/A\" is not a plain number"),
        ("run,theta,phi\n#1,0.5,1\n", "line 2 of the sweep is skipped, as `#1` starts a comment"),
        ("theta,phi\n0,5,1\n", "line 2: `1` is in no column"),
        ("theta;phi\n1,200.5;1\n", "\"1,200.5\" is not a plain number"),
        ("theta,phi\n0.5\n", "line 2: `phi`"),
        ("theta,psi\n0.5,1\n", "`psi` is skipped"),
        ("theta\n0.5\n", "`phi` needs a value"),
        ("theta,phi\n0,0\n1e308,1e308\n", "in row 1 of the sweep"),
        ("0.1,0.2\ntheta,phi\n0.3,0.4\n", "line 1: this may be a row or a title"),
        ("# theta,phi\n1,2\n# phi,theta\n3,4\n", "line 3: this header has its columns in another order"),
        ("0.5,1\n", "no line is a header"),
        ("theta,phi\n", "no rows"),
        ("t\0h\0e\0t\0a\0\n\x001\0", "this is not UTF-8 text"),
    ] {
        let message = sweep(table).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn exact_probabilities_and_amplitudes_are_keyed_by_bits() {
    let report = report("qubit[3] q; x q[0]; ry(1.0) q[2];", &["--marginal=2,0", "--amplitude=101", "--most-likely=5"]);
    let near = |value: &Value, expected: f64| (value.as_f64().unwrap() - expected).abs() < 1e-12;
    let sin = 0.5_f64.sin();
    assert!(near(&report["marginal"]["11"], sin * sin) && near(&report["marginal"]["01"], 0.0), "{report}");
    assert!(
        near(&report["amplitudes"]["101"][0], sin) && near(&report["most_likely"]["001"], 1.0 - sin * sin),
        "{report}"
    );
    assert_eq!(report["most_likely"].as_object().unwrap().len(), 2);
}

#[test]
fn a_plan_needs_no_memory_for_the_state() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands-sim"));
    command.args(["plan", "-", "--ranks=512", "--json"]).write_stdin(ghz(40)).timeout(Duration::from_secs(60));
    let plan: Value = serde_json::from_slice(&command.assert().success().get_output().stdout).unwrap();
    assert_eq!((plan["bytes_per_rank"].as_u64().unwrap() >> 24, &plan["hosts"]), (1 << 11, &json!(512)));
    assert!(plan["bytes_exchanged"].as_u64().unwrap() > 0);
}

#[test]
fn a_plan_that_cannot_guess_an_input_says_that_it_guessed() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands-sim"));
    let output = command.args(["plan", "-"]).write_stdin("input int layers; qubit q;").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains("no --param") && message.contains("input int layers"), "{message}");
}

#[test]
fn a_gpu_that_is_not_there_is_one_plain_error() {
    let mut command = command(&ghz(3), &["--device", "GPU", "--ranks", "2"]);
    let output = command.env_remove("LD_LIBRARY_PATH").env("CUDA_VISIBLE_DEVICES", "").assert().code(1).stdout("");
    let message = String::from_utf8_lossy(&output.get_output().stderr).into_owned();
    let cause = if cfg!(feature = "cuda") { "driver" } else { "the feature `cuda`" };
    assert!(message.matches("error:").count() == 1 && message.contains(cause), "{message}");
}

#[test]
fn shots_may_have_an_exponent_but_no_fraction() {
    assert_eq!(report("qubit q;", &["--shots", "2.5e3"])["counts"]["0"], 2500);
    assert!(failure("qubit q;", &["--shots", "2.5"]).contains("whole number"));
}

#[test]
fn the_timeline_has_each_ranks_passes_and_read_outs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let source = "qubit[22] q; for int i in [0:2] { ry(0.7) q; for int j in [0:20] cx q[j], q[j + 1]; }";
    command(source, &["--ranks", "2"]).env("ALLHANDS_TRACE", file.path()).assert().success();
    let events: Vec<Value> = serde_json::from_reader(file).unwrap();
    for (process, name) in
        [1, 2].into_iter().flat_map(|process| ["plan", "pass", "read-out"].map(|name| (process, name)))
    {
        assert!(
            events.iter().any(|event| event["pid"] == process && event["name"].as_str().unwrap().starts_with(name)),
            "{name}"
        );
    }
}
