//! Plans for runs that are not made.

use allhands_sim::{Circuit, Forecast, Simulator};
use rand::prelude::*;

use crate::random::{self, Setup, for_seeds};
use crate::reference;

fn forecast(circuit: &Circuit, ranks: usize, hosts: usize) -> Forecast {
    Simulator::new(&allhands::init().unwrap()).forecast(circuit, ranks, hosts).unwrap()
}

fn rotated(qubits: usize) -> reference::Circuit {
    let mut circuit = reference::Circuit::new(qubits);
    (0..qubits).for_each(|qubit| _ = circuit.u(1.0 + qubit as f64, 2.0, 3.0, qubit));
    circuit
}

fn add_qft(circuit: &mut reference::Circuit) {
    for high in (0..circuit.qubits()).rev() {
        circuit.h(high);
        (0..high)
            .rev()
            .for_each(|low| _ = circuit.cp(std::f64::consts::PI / 2_f64.powi((high - low) as i32), low, high));
    }
}

#[test]
fn the_forecast_bytes_are_those_that_the_run_exchanges() {
    let folder = tempfile::tempdir().unwrap();
    let some_exchange = std::cell::Cell::new(false);
    for_seeds(30, |rng| {
        let qubits = rng.random_range(8..=16);
        let mut circuit = random::circuit(qubits, 60, rng);
        let theta = circuit.parameter();
        circuit.ry(theta, 0);
        random::add_gates(&mut circuit, 40, rng);
        let circuit = circuit.parsed();
        let strings: Vec<_> = (0..5).map(|_| random::pauli_string(qubits, rng)).collect();
        let (setup, gradient, save) = (Setup::random(rng), rng.random(), rng.random());
        let configure: &(dyn Fn(Simulator) -> Simulator + Sync) = &|run| {
            let run = run.parameters(&[0.4]).observe(strings.clone()).gradient(gradient);
            if save { run.save_state(folder.path().join("state.npy")) } else { run }
        };
        let comm = allhands::init().unwrap();
        let forecast = configure(Simulator::new(&comm).device(setup.device).tuning(setup.tuning.clone()))
            .forecast(&circuit, setup.ranks, 1)
            .unwrap();
        assert_eq!(forecast.bytes_exchanged, setup.run(&circuit, configure).bytes_exchanged, "{setup:?}");
        assert_eq!(forecast.states, 1 + u32::from(gradient));
        some_exchange.set(some_exchange.get() || forecast.bytes_exchanged > 0);
    });
    assert!(some_exchange.get());
}

#[test]
fn a_forty_qubit_qft_brings_each_remote_qubit_in_once() {
    let mut circuit = rotated(40);
    add_qft(&mut circuit);
    let (forecast, state) = (forecast(&circuit.parsed(), 512, 512), 16_u64 << 40);
    assert!((state / 512..state / 512 + (8 << 20)).contains(&forecast.bytes_per_rank));
    assert!(forecast.exchanges == 1 && forecast.bytes_exchanged < state, "{forecast:?}");
}

#[test]
fn a_qft_of_a_dense_state_exchanges_half_of_it_between_two_hosts() {
    let mut circuit = reference::Circuit::new(30);
    add_qft(&mut circuit);
    let comm = allhands::init().unwrap();
    let forecast = Simulator::new(&comm).initial_state("unread.npy").forecast(&circuit.parsed(), 4, 2).unwrap();
    // The first gate is on the remote qubit, so that one comes in at once and another must take its place and return.
    assert!(forecast.bytes_exchanged <= 16 << 30, "{forecast:?}");
}

#[test]
fn structure_is_recovered_from_matrices() {
    let build = |spelt_out: bool| {
        let (mut circuit, rng) = (rotated(26), &mut StdRng::seed_from_u64(1));
        let mut order: Vec<usize> = (0..26).collect();
        for _ in 0..60 {
            order.shuffle(rng);
            let (a, b, c) = (order[0], order[1], order[2]);
            if spelt_out {
                random::toffoli_in_clifford_and_t(&mut circuit, a, b, c)
                    .cx(a, order[3])
                    .cx(order[3], a)
                    .cx(a, order[3]);
            } else {
                circuit.ccx(a, b, c).swap(a, order[3]);
            }
        }
        forecast(&circuit.parsed(), 1, 1).passes
    };
    assert!(build(true) <= build(false) + 1);
}

#[test]
fn branches_count_their_saved_states() {
    let mut circuit = rotated(30);
    circuit.cx(0, 1).reset(0).h(0).cx(0, 2).reset(0);
    assert_eq!(forecast(&circuit.parsed(), 1, 1).states, 3);
}

#[test]
fn memory_is_for_the_wider_branch_and_for_the_samples() {
    let source = "qubit[24] q; bit c; h q[0]; c = measure q[0]; if (c) h q;";
    assert_eq!(forecast(&Circuit::from_qasm(source).unwrap(), 1, 1).stored_qubits, 24);
    let comm = allhands::init().unwrap();
    assert!(
        Simulator::new(&comm).shots(10_000_000).forecast(&rotated(21).parsed(), 1, 1).unwrap().bytes_per_rank
            > 256 << 20
    );
}

#[test]
fn exponentials_of_strings_of_z_need_no_qubit_near() {
    let comm = allhands::init().unwrap();
    let forecast = |exponentials: usize| {
        let mut circuit = Circuit::new(30);
        (0..30).for_each(|qubit| _ = circuit.h(qubit));
        for first in 0..exponentials {
            (first..29).for_each(|qubit| _ = circuit.cx(qubit, qubit + 1));
            circuit.rz(0.3, 29);
            (first..29).rev().for_each(|qubit| _ = circuit.cx(qubit, qubit + 1));
        }
        let forecast = Simulator::new(&comm).amplitudes([0]).forecast(&circuit, 4, 4).unwrap();
        (forecast.passes, forecast.bytes_exchanged)
    };
    assert_eq!(forecast(20), forecast(0));
}
