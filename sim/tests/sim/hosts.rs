//! The command under Open MPI, on hosts that are network namespaces. These tests need root.

use std::path::Path;
use std::time::Duration;

use assert_cmd::Command;
use serde_json::Value;

const SIMULATOR: &str = env!("CARGO_BIN_EXE_allhands-sim");
/// Every qubit is mixed again and again, so each must become local several times.
const SOURCE: &str = "input float t; qubit[20] q;
    for int layer in [1:4] { ry(t * layer) q; for int i in [0:19] cx q[i], q[(i + 3 * layer) % 20]; }";

/// The report of `allhands-sim VERB`, after the `launcher`.
fn report(launcher: &[&str], verb: &str, file: &Path, options: &[&str]) -> Value {
    let words = [launcher, &[SIMULATOR, verb, file.to_str().unwrap()], options].concat();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).args(["--json", "--seed=5", "--param=t=0.4", "--observe=X0 Y19 Z7", "--gradient"]);
    serde_json::from_slice(&command.timeout(Duration::from_secs(120)).assert().success().get_output().stdout).unwrap()
}

#[test]
fn hosts_and_transports_agree_with_one_rank_and_send_what_the_plan_says() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("circuit.qasm");
    std::fs::write(&file, SOURCE).unwrap();
    let expected = report(&[], "run", &file, &[]);
    let rig = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rigs/hosts.sh");
    for (launcher, plan) in [
        (&[rig, "2,2"][..], ["--ranks=4", "--hosts=2"]),
        (&[rig, "2,2,1"], ["--ranks=5", "--hosts=3"]),
        (&[rig, "2", "-x", "ALLHANDS_TRANSPORT=mpi"], ["--ranks=2", "--hosts=2"]),
    ] {
        let found = report(launcher, "run", &file, &[]);
        assert_eq!(found["counts"], expected["counts"], "{launcher:?}");
        for number in ["/expectations/X0 Y19 Z7", "/gradient/t"] {
            let [found, expected] = [&found, &expected].map(|report| report.pointer(number).unwrap().as_f64().unwrap());
            assert!((found - expected).abs() < 1e-11, "{number} under {launcher:?}");
        }
        assert!(found["bytes_exchanged"].as_u64().unwrap() > 8 << 20);
        assert_eq!(found["bytes_exchanged"], report(&[], "plan", &file, &plan)["bytes_exchanged"], "{launcher:?}");
    }
}
