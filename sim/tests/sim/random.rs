//! Seeded random circuits, and random ways of running them.

use std::f64::consts::PI;

use allhands_sim::observable::Pauli;
use allhands_sim::{Device, Outcome, PauliString, Simulator, Tuning};
use rand::prelude::*;

use crate::reference::Circuit;

/// Angles at which lowering takes its special paths, or just misses them.
fn angle(rng: &mut StdRng) -> f64 {
    let special = f64::from(rng.random_range(-4..=4)) * PI / 2.0;
    match rng.random_range(0..6) {
        0 => special,
        1 => special + 10_f64.powi(rng.random_range(-16..-1)),
        _ => rng.random_range(-PI..PI),
    }
}

pub fn toffoli_in_clifford_and_t(circuit: &mut Circuit, a: usize, b: usize, c: usize) -> &mut Circuit {
    circuit.h(c).cx(b, c).tdg(c).cx(a, c).t(c).cx(b, c).tdg(c).cx(a, c).t(c).h(c);
    circuit.t(b).cx(a, b).t(a).tdg(b).cx(a, b)
}

/// Adds `wires` onto the first along a random tree of CX, calls `middle`, and undoes the tree. Now and then there is a
/// stray gate among them.
pub fn in_ladder<'c>(
    circuit: &'c mut Circuit,
    wires: &[usize],
    rng: &mut StdRng,
    middle: impl FnOnce(&mut Circuit),
) -> &'c mut Circuit {
    let rungs: Vec<_> = (1..wires.len()).map(|index| (wires[index], wires[rng.random_range(0..index)])).collect();
    let mut climb = |circuit: &mut Circuit, &(control, target): &(usize, usize)| {
        circuit.cx(control, target);
        let wire = *wires.choose(rng).unwrap();
        match rng.random_range(0..60) {
            0 => circuit.h(wire),
            1 => circuit.cz(control, target),
            2 => circuit.cx(target, control).t(control).cx(target, control),
            3..8 => circuit.t(wire),
            _ => circuit,
        };
    };
    rungs.iter().rev().for_each(|rung| climb(circuit, rung));
    middle(circuit);
    rungs.iter().for_each(|rung| climb(circuit, rung));
    circuit
}

/// Appends gates from a random selection of kinds, so that some circuits are all permutations, all phases, and so on.
pub fn add_gates(circuit: &mut Circuit, count: usize, rng: &mut StdRng) {
    let qubits = circuit.qubits();
    let kinds: Vec<u32> = (0..rng.random_range(1..12)).map(|_| rng.random_range(0..21)).collect();
    let mut order: Vec<usize> = (0..qubits).collect();
    for _ in 0..count {
        // Staying on the same qubits builds the blocks whose structure has to be recognised.
        let moved = if rng.random_bool(0.7) { qubits } else { qubits.min(2) };
        order[..moved].shuffle(rng);
        let [x, y, z] = [(); 3].map(|()| angle(rng));
        match (kinds.choose(rng).unwrap(), &order[..]) {
            (0, &[a, ..]) => circuit.h(a),
            (1, &[a, ..]) => circuit.x(a),
            (2, &[a, ..]) => circuit.rz(x, a),
            (3, &[a, ..]) => circuit.sx(a).t(a),
            (4, &[a, b, ..]) => circuit.cx(a, b),
            (5, &[a, b, ..]) => circuit.cz(a, b),
            (6, &[a, b, ..]) => circuit.cp(x, a, b),
            (7, &[a, b, ..]) => circuit.cry(x, a, b).cy(b, a),
            (8, &[a, b, ..]) => circuit.swap(a, b),
            (9, &[a, b, ..]) => circuit.rxx(x, a, b),
            (10, &[a, b, ..]) => circuit.rzz(x, a, b),
            (11, &[a, b, ..]) => circuit.rxx(x, a, b).ryy(y, a, b).rzz(z, a, b),
            (12, &[a, b, c, ..]) => circuit.ccx(a, b, c),
            (13, &[a, b, c, ..]) => circuit.cswap(a, b, c),
            (14 | 15, &[target, ref others @ ..]) => {
                let controls: Vec<_> =
                    others[..rng.random_range(0..qubits)].iter().map(|&q| (q, rng.random())).collect();
                let (name, angles) =
                    [("x", vec![]), ("p", vec![x.into()]), ("ry", vec![x.into()])].choose(rng).unwrap().clone();
                circuit.controlled(&controls, name, &angles, &[target])
            }
            (16, &[a, b, c, ..]) => toffoli_in_clifford_and_t(circuit, a, b, c),
            (17 | 18, wires) => {
                let wires = &wires[..rng.random_range(1..=qubits)];
                in_ladder(circuit, wires, rng, |circuit| _ = circuit.rz(x, wires[0]))
            }
            _ => circuit.u(x, y, z, order[0]),
        };
    }
}

pub fn circuit(qubits: usize, gates: usize, rng: &mut StdRng) -> Circuit {
    let mut circuit = Circuit::new(qubits);
    let superposed = *[0.2, 0.9, 1.0].choose(rng).unwrap();
    for qubit in 0..qubits {
        if rng.random_bool(superposed) {
            circuit.u(angle(rng), angle(rng), angle(rng), qubit);
        }
    }
    add_gates(&mut circuit, gates / 2, rng);
    add_gates(&mut circuit, gates / 2, rng);
    circuit
}

pub fn pauli_string(qubits: usize, rng: &mut StdRng) -> PauliString {
    let (density, kinds) = (rng.random::<f64>(), rng.random_range(1..=3));
    let factor =
        |qubit| rng.random_bool(density).then(|| (qubit, [Pauli::Z, Pauli::X, Pauli::Y][rng.random_range(0..kinds)]));
    PauliString::new((0..qubits).filter_map(factor)).unwrap()
}

/// With `ALLHANDS_TEST_DEVICE=gpu`, every random [`Setup`] runs on a GPU or its double.
pub fn device() -> Device {
    if std::env::var("ALLHANDS_TEST_DEVICE").is_ok_and(|device| device == "gpu") { Device::Gpu } else { Device::Cpu }
}

/// A seeded simulator on one rank and one thread.
pub fn lone_simulator() -> Simulator<'static> {
    thread_local!(static SIMULATOR: Simulator<'static> = Simulator::owning(allhands::init().unwrap()).threads(1).seed(1));
    SIMULATOR.with(Simulator::clone)
}

/// A way of running that makes small circuits meet everything that large ones do.
#[derive(Clone, Debug)]
pub struct Setup {
    pub ranks: usize,
    pub threads: usize,
    pub device: Device,
    pub tuning: Tuning,
}

impl Setup {
    pub fn plain(ranks: usize) -> Self {
        Self { ranks, threads: 1, device: Device::Cpu, tuning: Tuning::default() }
    }

    pub fn random(rng: &mut StdRng) -> Self {
        let mut tuning = Tuning::default();
        tuning.register_width = *[128, 256, 512].choose(rng).unwrap();
        tuning.tile_bytes = 1 << rng.random_range(8..19);
        tuning.replicate_bytes = if rng.random_bool(0.8) { 0 } else { 1 << rng.random_range(4..20) };
        if rng.random_bool(0.25) {
            // Whole states, which take their gates without a plan until they outgrow the cache.
            (tuning.tile_bytes, tuning.replicate_bytes) = (1 << 18, 1 << 20);
        }
        tuning.share_memory = rng.random_bool(0.4);
        Self {
            ranks: *[1, 2, 3, 4, 6, 8].choose(rng).unwrap(),
            threads: rng.random_range(1..=3),
            device: device(),
            tuning,
        }
    }

    /// The fewest qubits that a state has room for, at most.
    pub fn least_qubits(&self) -> usize {
        if self.device == Device::Gpu { 9 } else { 8 }
    }

    /// Runs on every rank, and checks that all get the same.
    pub fn run(&self, circuit: &allhands_sim::Circuit, configure: impl Fn(Simulator) -> Simulator + Sync) -> Outcome {
        let run = |comm| {
            configure(Simulator::new(&comm).device(self.device).threads(self.threads).tuning(self.tuning.clone()))
                .run(circuit)
        };
        let mut outcomes: Vec<_> = allhands::spawn(self.ranks, run).unwrap().into_iter().map(Result::unwrap).collect();
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "ranks disagree, or find NaN, under {self:?}");
        outcomes.remove(0)
    }
}

/// Runs a property on consecutive seeds. `ALLHANDS_TEST_CASES` multiplies their number.
pub fn for_seeds(cases: u64, property: impl Fn(&mut StdRng)) {
    let factor = std::env::var("ALLHANDS_TEST_CASES").map_or(1, |factor| factor.parse().unwrap());
    for seed in 0..cases * factor {
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| property(&mut StdRng::seed_from_u64(seed))));
        assert!(outcome.is_ok(), "the property fails with seed {seed}");
    }
}
