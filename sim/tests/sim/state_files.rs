//! Saving and loading `.npy` states.

use std::path::Path;

use allhands_sim::{Circuit, Precision, Simulator};
use num_complex::Complex64;
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};
use crate::reference;

fn write(path: &Path, descr: &str, shape: &str, numbers: &[f64]) {
    let header = format!("{:<117}\n", format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}"));
    let numbers: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
    std::fs::write(path, [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &numbers].concat()).unwrap();
}

fn assert_close(found: &[Complex64], expected: &[Complex64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).map(|(a, b)| (a - b).norm_sqr()).sum::<f64>().sqrt() < tolerance);
}

#[test]
fn a_saved_state_is_in_qubit_order_and_loads_on_other_ranks() {
    for_seeds(40, |rng| {
        let (folder, qubits) = (tempfile::tempdir().unwrap(), rng.random_range(1..=16));
        let path = folder.path().join("state.npy");
        let [first, second] = [(); 2].map(|()| random::circuit(qubits, rng.random_range(0..60), rng));
        let (precision, tolerance) = *[(Precision::F64, 1e-11), (Precision::F32, 2e-5)].choose(rng).unwrap();
        Setup::random(rng).run(&first.parsed(), |run| run.precision(precision).save_state(&path));

        let file = npyz::NpyFile::new(std::fs::File::open(&path).unwrap()).unwrap();
        assert_eq!(file.shape(), [1 << qubits]);
        let saved: Vec<Complex64> = match precision {
            Precision::F64 => file.into_vec().unwrap(),
            _ => file
                .data()
                .unwrap()
                .map(|value| value.map(|z: num_complex::Complex32| Complex64::new(z.re.into(), z.im.into())).unwrap())
                .collect(),
        };
        let state = reference::final_state(&first, &[]);
        assert_close(&saved, &state, tolerance);

        let outcome = Setup::random(rng)
            .run(&second.parsed(), |run| run.initial_state(&path).save_state(&path).amplitudes(0..1 << qubits));
        assert_close(&outcome.amplitudes, &reference::evolve(state, &second, &[]), tolerance);
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    });
}

#[test]
fn branches_that_are_rebuilt_start_from_the_loaded_state() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.npy");
    write(&path, "<f8", "(4, 1)", &[0.0, 0.6, 0.8, 0.0]);
    let circuit =
        Circuit::from_qasm("qubit[2] q; bit a; bit b; a = measure q[0]; if (a) x q[1]; b = measure q[1];").unwrap();
    let mut setup = Setup::plain(2);
    (setup.tuning.replicate_bytes, setup.tuning.memory_limit, setup.tuning.tile_bytes) = (0, 4096, 4096);
    let counts = setup.run(&circuit, |run| run.initial_state(&path).seed(1)).counts;
    assert!(counts.get("1 1") + counts.get("1 0") == 1000 && counts.get("1 1").abs_diff(360) < 80, "{counts:?}");
}

#[test]
fn a_basis_state_of_integers_loads() {
    let file = tempfile::NamedTempFile::new().unwrap();
    // The same bytes are 0, -1 as `int64`, and 0, 0, 0, 1 as `int32`.
    for (descr, qubits, bits, last) in [("<i8", 1, u64::MAX, -1.0), ("<i4", 2, 1 << 32, 1.0)] {
        write(file.path(), descr, &format!("({},)", 1 << qubits), &[0.0, f64::from_bits(bits)]);
        let circuit = Circuit::new(qubits);
        let outcome =
            Setup::plain(2).run(&circuit, |run| run.initial_state(file.path()).amplitudes([(1 << qubits) - 1]));
        assert_close(&outcome.amplitudes, &[last.into()], 1e-12);
    }
}

#[test]
fn bad_states_are_refused_on_every_rank_and_the_file_to_save_survives() {
    let folder = tempfile::tempdir().unwrap();
    let (initial, kept) = (folder.path().join("initial.npy"), folder.path().join("kept.npy"));
    std::fs::write(&kept, "earlier results").unwrap();
    let half = [0.5; 4];
    for (descr, shape, numbers, expected) in [
        ("<f8", "(4,)", &half[..3], "152 bytes long, but its header describes 160"),
        ("<f8", "(2,)", &half[..2], "it has 2 amplitudes, but the circuit's 2 qubits need 2^2"),
        ("<f8", "(2, 2)", &half, "flatten it"),
        ("<m8[s]", "(4,)", &half, "its elements are '<m8[s]'"),
        (">f8", "(4,)", &half, "its elements are '>f8'"),
        ("<f8", "(4,)", &[1.0; 4], "add up to 4"),
        ("<f8", "(4,)", &[1.0, 0.0, 0.0, f64::NAN], "not normalised"),
        ("<f8", "nonsense", &half, "not a .npy file"),
    ] {
        write(&initial, descr, shape, numbers);
        let run = |comm| {
            Simulator::new(&comm)
                .initial_state(&initial)
                .save_state(&kept)
                .run(&Circuit::new(2))
                .unwrap_err()
                .to_string()
        };
        for message in allhands::spawn(2, run).unwrap() {
            assert!(message.contains(expected) && message.contains("initial.npy"), "{message}");
        }
        assert_eq!(std::fs::read_to_string(&kept).unwrap(), "earlier results");
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}

#[test]
fn a_destination_that_cannot_be_replaced_is_refused() {
    let (folder, comm) = (tempfile::tempdir().unwrap(), allhands::init().unwrap());
    for (path, expected) in
        [(folder.path().to_owned(), "not a regular file"), (folder.path().join("absent/state.npy"), "No such file")]
    {
        let message = Simulator::new(&comm).save_state(path).run(&Circuit::new(1)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
