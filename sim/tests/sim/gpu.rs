//! What only a GPU meets. The other tests run on one with `ALLHANDS_TEST_DEVICE=gpu`.

use allhands_sim::{Circuit, Device, Error, Hamiltonian, Precision, Simulator};
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};

fn on_gpus(ranks: usize) -> Setup {
    Setup { device: Device::Gpu, ..Setup::plain(ranks) }
}

fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < tolerance), "{found:?}, not {expected:?}");
}

#[test]
#[ignore = "needs a GPU or its double"]
fn deep_circuits_in_full_tiles_give_the_results_of_the_cpu() {
    for_seeds(5, |rng| {
        let qubits = rng.random_range(13..=17);
        let mut circuit = random::circuit(qubits, 40, rng);
        let first = circuit.parameter();
        circuit.rx(first, 0);
        // These fit one tile, and are too many for one launch.
        for step in 0..60 {
            let (a, b) = (step % 9, (step + 1 + step / 9) % 9);
            circuit.rxx(0.3, a, b).ryy(0.8, a, b).rzz(rng.random::<f64>(), a, b);
        }
        let values: Vec<f64> = (0..60).map(|_| rng.random()).collect();
        for _ in 1..values.len() {
            let (angle, qubit) = (circuit.parameter(), rng.random_range(0..qubits));
            circuit.ry(angle, qubit).rzz(angle, qubit, (qubit + rng.random_range(1..qubits)) % qubits);
            random::add_gates(&mut circuit, 8, rng);
        }
        let hamiltonian: Hamiltonian = (0..20).map(|_| (rng.random(), random::pauli_string(qubits, rng))).collect();
        let (precision, tolerance) = *[(Precision::F64, 1e-10), (Precision::F32, 1e-4)].choose(rng).unwrap();
        let mut setup = on_gpus(rng.random_range(1..=3));
        setup.tuning.replicate_bytes = 0;
        let [found, expected] = [(setup, precision), (Setup::plain(1), Precision::F64)].map(|(setup, precision)| {
            setup.run(&circuit.parsed(), |run| {
                let run = run.precision(precision).seed(1).parameters(&values).marginal([3, 0, 12]);
                run.hamiltonian(hamiltonian.clone()).gradient(true)
            })
        });
        assert_close(&found.gradient, &expected.gradient, tolerance);
        assert_close(&found.marginal, &expected.marginal, tolerance);
        assert_close(found.energy.as_slice(), expected.energy.as_slice(), tolerance);
        assert!(precision == Precision::F32 || found.counts == expected.counts);
    });
}

#[test]
#[ignore = "needs a GPU or its double"]
fn more_tiles_than_the_gpu_runs_at_once_are_all_summed() {
    let (mut circuit, angle) = (Circuit::new(21), |qubit: usize| 0.3 + 0.1 * qubit as f64);
    let theta = circuit.parameter("theta");
    (0..21).for_each(|qubit| _ = circuit.ry(angle(qubit), qubit));
    circuit.cx(0, 1).cx(1, 20);
    circuit.ry(theta, 20);
    let outcome = on_gpus(1).run(&circuit, |run| {
        run.precision(Precision::F32)
            .parameters(&[0.0])
            .observe(["Z1", "X20"].map(|s| s.parse().unwrap()))
            .gradient(true)
    });
    assert_close(&outcome.expectations, &[angle(0).cos() * angle(1).cos(), angle(20).sin()], 1e-5);
    assert_close(&outcome.gradient, &[angle(0).cos() * angle(1).cos() * angle(20).cos()], 1e-5);
}

#[test]
#[ignore = "needs a GPU or its double"]
fn a_state_that_will_not_fit_is_refused_on_every_rank() {
    let mut circuit = Circuit::new(44);
    (0..44).for_each(|qubit| _ = circuit.h(qubit));
    for result in allhands::spawn(2, |comm| Simulator::new(&comm).device(Device::Gpu).run(&circuit)).unwrap() {
        let Err(Error::TooLarge(refusal)) = result else { panic!("{result:?}") };
        assert!((20..44).contains(&refusal.fitting) && refusal.to_string().contains("GPU memory"), "{refusal}");
    }
}
