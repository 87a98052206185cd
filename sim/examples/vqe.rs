//! Finds the ground energy of a ring of spins in a transverse field with a variational circuit and adjoint gradients.
//!
//!     cargo run --release --example vqe
//!
//! Under `allhands run` every rank does the same, and the simulator shares the state out once it is large enough.

use std::error::Error;
use std::f64::consts::PI;

use allhands_sim::{Circuit, Hamiltonian, Simulator};

const SPINS: usize = 8;
const FIELD: f64 = 1.0;
const STEPS: usize = 5000;
const RATE: f64 = 0.002;
const MOMENTUM: f64 = 0.95;

/// `-Σ Z Z - FIELD · Σ X`.
fn ising_ring() -> Result<Hamiltonian, Box<dyn Error>> {
    let terms =
        (0..SPINS).flat_map(|spin| [(-1.0, format!("Z{spin} Z{}", (spin + 1) % SPINS)), (-FIELD, format!("X{spin}"))]);
    terms.map(|(coefficient, string)| Ok((coefficient, string.parse()?))).collect()
}

/// The ring is a system of free fermions, so its ground energy is a sum over their momenta.
fn exact_energy() -> f64 {
    let momenta = (0..SPINS).map(|mode| PI * (2 * mode + 1) as f64 / SPINS as f64);
    -momenta.map(|momentum| (1.0 + FIELD * FIELD - 2.0 * FIELD * momentum.cos()).sqrt()).sum::<f64>()
}

/// Alternates the Hamiltonian's two parts. Half as many layers as spins can reach the ground state exactly.
fn ansatz() -> Circuit {
    let mut circuit = Circuit::new(SPINS);
    for spin in 0..SPINS {
        circuit.h(spin);
    }
    for layer in 0..SPINS / 2 {
        let (gamma, beta) = (circuit.parameter(&format!("gamma{layer}")), circuit.parameter(&format!("beta{layer}")));
        for spin in 0..SPINS {
            circuit.rzz(2.0 * gamma, spin, (spin + 1) % SPINS);
        }
        for spin in 0..SPINS {
            circuit.rx(2.0 * beta, spin);
        }
    }
    circuit
}

/// Descends with momentum until the gradient vanishes, and returns the energy there.
fn minimise(comm: &allhands::Communicator) -> Result<f64, Box<dyn Error>> {
    let circuit = ansatz();
    let mut simulator = Simulator::new(comm).shots(0).hamiltonian(ising_ring()?).gradient(true);
    let (mut values, mut velocity) = (vec![0.2; SPINS], vec![0.0; SPINS]);
    for _ in 0..STEPS {
        simulator = simulator.parameters(&values);
        let outcome = simulator.run(&circuit)?;
        if let Some(energy) = outcome.energy.filter(|_| outcome.gradient.iter().all(|slope| slope.abs() < 1e-6)) {
            return Ok(energy);
        }
        for ((value, velocity), slope) in values.iter_mut().zip(&mut velocity).zip(outcome.gradient) {
            *velocity = MOMENTUM * *velocity - RATE * slope;
            *value += *velocity;
        }
    }
    Err("the descent did not settle".into())
}

fn main() -> Result<(), Box<dyn Error>> {
    let comm = allhands::init()?;
    let energy = minimise(&comm)?;
    if comm.rank() == 0 {
        println!("variational energy {energy:.10}\nexact ground energy {:.10}", exact_energy());
    }
    Ok(())
}

#[test]
fn reaches_the_ground_energy() {
    assert!((minimise(&allhands::init().unwrap()).unwrap() - exact_energy()).abs() < 1e-8);
}
