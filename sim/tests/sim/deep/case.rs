//! Deep circuits of every width, whose right answers are cheap to find.

use allhands_sim::{Pauli, PauliString, Precision};
use rand::prelude::*;

use super::motifs;
use crate::random::{self, Setup};
use crate::reference::{self, Circuit, Gate, State, Statement};

/// Gates times amplitudes that a circuit may cost the reference, and the product. Each is some tens of milliseconds.
const REFERENCE_WORK: usize = 1 << 22;
const PRODUCT_WORK: usize = 1 << 26;

/// A circuit in three parts, so that the product's state can be much wider than the reference's:
///
/// - The *core* has the repeated motifs.
/// - The *spectators* are in superposition but not entangled with the core, so the state is a tensor product.
/// - The other qubits are declared, and stay in |0⟩.
pub struct Case {
    pub core: Circuit,
    spectators: Circuit,
    /// Where in the whole circuit the core's qubits are, then the spectators, then the others.
    placement: Vec<usize>,
    /// How many of the core's statements prepare its first state.
    preparation: usize,
    /// Whether core and spectators are entangled and parted again before the motifs. Otherwise the planner may run
    /// the motifs before any spectator joins the state.
    joins_early: bool,
    /// The gates in the repeated motifs.
    pub gates: usize,
    pub setup: Setup,
    pub precision: Precision,
}

/// A chain of controlled rotations along `wires`.
fn entangle(circuit: &mut Circuit, wires: impl IntoIterator<Item = usize>) {
    let wires: Vec<usize> = wires.into_iter().collect();
    wires.windows(2).for_each(|pair| _ = circuit.cry(1.0, pair[0], pair[1]));
}

fn entangled_state(qubits: usize, rng: &mut StdRng) -> Circuit {
    let mut circuit = Circuit::new(qubits);
    (0..qubits).for_each(|qubit| _ = circuit.u(rng.random_range(0.5..2.5), rng.random::<f64>(), 0.0, qubit));
    entangle(&mut circuit, 0..qubits);
    circuit
}

impl Case {
    /// A case with no motif yet.
    ///
    /// The product changes its path above 11 declared qubits, and by the number of stored ones: it plans from between
    /// 10 and 13, looks for spelt-out Toffoli gates from 14, and deals the state to the ranks from 16 or 17.
    pub fn new(rng: &mut StdRng) -> Self {
        let few = rng.random_range(2..=6);
        let (core, stored) = match rng.random_range(0..20) {
            0..14 => (motifs::product_state(few, rng), few),
            14..19 => {
                (motifs::product_state(few, rng), *[7, 9, 10, 11, 12, 13, 13, 14, 14, 15, 16, 17].choose(rng).unwrap())
            }
            _ => {
                let qubits = rng.random_range(7..=14);
                (entangled_state(qubits, rng), qubits)
            }
        };
        let declared = stored.max(*[0, 11, 12, 40].choose(rng).unwrap());
        let mut placement: Vec<usize> = (0..declared).collect();
        placement.shuffle(rng);
        let mut setup = Setup::random(rng);
        // Most runs are as users make them, which is also quickest. The register width moves the limit of planning.
        if rng.random_bool(0.75) {
            let register_width = setup.tuning.register_width;
            setup = Setup::plain(if stored > 15 { 3 } else { 1 });
            setup.tuning.register_width = register_width;
        }
        Self {
            spectators: entangled_state(stored - core.qubits(), rng),
            preparation: core.statements.len(),
            core,
            placement,
            joins_early: rng.random(),
            gates: 0,
            setup,
            precision: if rng.random_bool(0.8) { Precision::F64 } else { Precision::F32 },
        }
    }

    fn stored_qubits(&self) -> usize {
        self.core.qubits() + self.spectators.qubits()
    }

    pub fn wires(&self) -> Vec<usize> {
        (0..self.core.qubits()).collect()
    }

    /// Repeats `motif` up to about `gates` gates, or fewer where the state is too wide for that to be quick.
    pub fn repeat(&mut self, motif: Vec<Gate>, gates: usize) {
        let affordable = (REFERENCE_WORK >> self.core.qubits()).min(PRODUCT_WORK >> self.stored_qubits());
        let times = gates.min(affordable).div_ceil(motif.len().max(1));
        self.gates += times * motif.len();
        self.core.push(Statement::Repeat(times, motif));
    }

    /// What the product runs.
    pub fn circuit(&self) -> Circuit {
        let mut circuit = Circuit::new(self.placement.len());
        (circuit.parameters, circuit.registers) = (self.core.parameters, self.core.registers.clone());
        circuit.append(&self.spectators, &self.placement[self.core.qubits()..]).append(&self.core, &self.placement);
        if self.joins_early && self.spectators.qubits() > 0 {
            let motifs = circuit.statements.split_off(self.spectators.statements.len() + self.preparation);
            let mut chain = Circuit::default();
            entangle(&mut chain, self.placement[..self.stored_qubits()].iter().rev().copied());
            circuit.statements.extend(chain.statements.clone());
            motifs::uncompute(&mut circuit, &chain);
            circuit.statements.extend(motifs);
        }
        circuit
    }

    /// The indices of all the amplitudes that need not be zero.
    pub fn indices(&self) -> impl Iterator<Item = u64> {
        let stored = &self.placement[..self.stored_qubits()];
        (0..1 << stored.len()).map(|value| reference::scatter(value, stored) as u64)
    }

    /// The right amplitudes at those indices.
    pub fn state(&self) -> State {
        let [core, spectators] = [&self.core, &self.spectators].map(|part| reference::final_state(part, &[]));
        spectators.iter().flat_map(|high| core.iter().map(move |low| high * low)).collect()
    }

    /// A random string on the core's qubits, and the same on the qubits of the whole circuit.
    pub fn pauli_string(&self, rng: &mut StdRng) -> (PauliString, PauliString) {
        let string = random::pauli_string(self.core.qubits(), rng);
        let placed = |&(qubit, pauli): &(usize, Pauli)| (self.placement[qubit], pauli);
        let whole = PauliString::new(string.factors().iter().map(placed)).unwrap();
        (string, whole)
    }

    /// What rounding explains. A repeated gate repeats its rounding error too, so errors add up, not at random.
    pub fn tolerance(&self) -> f64 {
        match self.precision {
            // The last term is what lowering may discard from the first thousand gates.
            Precision::F64 => (1e-12 + 4e-15 * self.gates as f64 + 1e-14 * self.gates.min(1000) as f64).min(1e-10),
            _ => 2e-5 + f64::from(f32::EPSILON) * self.gates as f64,
        }
    }
}
