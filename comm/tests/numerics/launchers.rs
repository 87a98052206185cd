//! The examples under launchers, and all the other tests over MPI.

use std::path::{Path, PathBuf};
use std::time::Duration;

use assert_cmd::Command;

const ALLHANDS: &str = env!("CARGO_BIN_EXE_allhands");
/// With the feature `mpi`, these tests need Open MPI's `mpirun`.
const TRANSPORTS: [&str; 2] = ["auto", if cfg!(feature = "mpi") { "mpi" } else { "shm" }];

fn run(program: &Path, arguments: &[&str], ranks: usize, transport: &str) -> String {
    let (launcher, option) = if transport == "mpi" { ("mpirun", "--oversubscribe") } else { (ALLHANDS, "run") };
    let mut command = Command::new(launcher);
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command.args([option, "-n", &ranks.to_string()]).arg(program).args(arguments);
    let finished = command.env("ALLHANDS_TRANSPORT", transport).timeout(Duration::from_secs(200)).assert().success();
    String::from_utf8(finished.get_output().stdout.clone()).unwrap()
}

/// What `example` prints on one rank, and on more over each transport.
fn outputs(example: &str) -> (String, Vec<String>) {
    let program: PathBuf = Path::new(ALLHANDS).with_file_name("examples").join(example);
    assert!(program.exists(), "`cargo test --test` builds no examples; run `cargo build --examples` first");
    let runs = (2..=4).flat_map(|ranks| TRANSPORTS.map(|transport| run(&program, &[], ranks, transport)));
    (run(&program, &[], 1, "auto"), runs.collect())
}

/// The first number after the colon in each line.
fn numbers(output: &str) -> Vec<f64> {
    output.lines().map(|line| line.split_once(": ").unwrap().1.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn heat_prints_the_same_bits_on_1_to_4_ranks_and_its_gradient_is_right() {
    let (alone, others) = outputs("heat");
    others.iter().for_each(|output| assert_eq!(*output, alone));
    let [.., slope, difference] = numbers(&alone)[..] else { panic!("{alone}") };
    assert!(slope.abs() > 0.1 && (slope - difference).abs() < 1e-9, "{alone}");
}

#[test]
fn tally_prints_the_same_bits_on_1_to_4_ranks_and_conserves_energy() {
    let (alone, others) = outputs("tally");
    others.iter().for_each(|output| assert_eq!(*output, alone));
    assert!((numbers(&alone).iter().sum::<f64>() - 1.0).abs() < 1e-14, "{alone}");
}

#[test]
fn training_matches_the_run_on_one_rank_and_finds_the_weights() {
    let (alone, others) = outputs("training");
    let alone = numbers(&alone);
    for output in others.iter().map(|output| numbers(output)) {
        assert!(output.len() == alone.len() && output.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-9));
    }
    assert!(
        alone[alone.len() - 4..].iter().zip([3.0, -2.0, 0.5, 1.0]).all(|(found, truth)| (found - truth).abs() < 0.5)
    );
}

#[cfg(feature = "mpi")]
#[test]
fn the_other_tests_pass_over_mpi() {
    let output = run(&std::env::current_exe().unwrap(), &["--test-threads=1", "--skip=launchers"], 3, "mpi");
    assert!(output.contains("halos_of_random_shardings"), "{output}");
}
