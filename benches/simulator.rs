//! The simulator's kernels and planner: `cargo bench --bench simulator`.
//!
//! Each kernel is timed on a circuit that is nearly all sweeps of its kind, on one thread and a state that fits the
//! caches. The throughput is amplitudes times gates.

use std::hint::black_box;

use allhands_sim::{Circuit, Precision, Simulator, Tuning};
use criterion::{BenchmarkId, Criterion, Throughput};

const QUBITS: usize = 18;
const LAYERS: usize = 40;

/// Adds one gate, and what keeps it from merging with the next, on two qubits.
type Gate = fn(&mut Circuit, usize, usize);

const GATES: [(&str, Gate); 4] = [
    ("rotations", |circuit, a, b| _ = circuit.cz(a, b).u(0.7, 0.2, 0.4, a).u(1.1, 0.9, 0.3, b)),
    ("dense", |circuit, a, b| _ = circuit.rxx(0.3, a, b).ryy(0.5, a, b).rzz(0.9, a, b)),
    ("flips", |circuit, a, b| _ = circuit.cx(a, b)),
    ("phases", |circuit, a, b| _ = circuit.cp(0.3, a, b)),
];

/// Layers of `gate` on pairs that change from layer to layer, after a dense start.
fn brickwork(qubits: usize, layers: usize, gate: Gate) -> Circuit {
    let mut circuit = Circuit::new(qubits);
    (0..qubits).for_each(|qubit| _ = circuit.ry(1.0, qubit));
    for layer in 0..layers {
        let reach = 1 + 2 * (layer % (qubits / 2));
        (0..qubits).step_by(2).for_each(|even| {
            let odd = (even + reach) % qubits;
            if layer % 2 == 0 { gate(&mut circuit, even, odd) } else { gate(&mut circuit, odd, even) }
        });
    }
    circuit
}

fn main() -> Result<(), allhands::Error> {
    let (comm, mut criterion) = (allhands::init()?, Criterion::default().sample_size(20).configure_from_args());
    for (name, gate) in GATES {
        let (circuit, mut group) =
            (brickwork(QUBITS, LAYERS, gate), criterion.benchmark_group(format!("kernels/{name}")));
        group.throughput(Throughput::Elements(((LAYERS * QUBITS / 2) << QUBITS) as u64));
        for (precision, width) in
            [Precision::F32, Precision::F64].into_iter().flat_map(|p| [512, 256, 128].map(|w| (p, w)))
        {
            let mut tuning = Tuning::default();
            tuning.register_width = width;
            let simulator =
                Simulator::new(&comm).precision(precision).tuning(tuning).threads(1).shots(0).amplitudes([0]);
            let id = BenchmarkId::new(precision.to_string(), format!("up to {width} bits"));
            group.bench_function(id, |bencher| bencher.iter(|| simulator.run(black_box(&circuit)).unwrap()));
        }
    }
    for (name, gate) in GATES {
        let mut group = criterion.benchmark_group(format!("planner/{name}"));
        for (qubits, layers, hosts) in [(10, 20, 1), (26, 20, 1), (40, 20, 512), (26, 2000, 1)] {
            let circuit = brickwork(qubits, layers, gate);
            group.throughput(Throughput::Elements((layers * qubits / 2) as u64));
            let id = BenchmarkId::new(format!("{qubits} qubits on {hosts} hosts"), format!("{layers} layers"));
            group.bench_function(id, |bencher| {
                bencher.iter(|| Simulator::new(&comm).forecast(&circuit, hosts, hosts).unwrap())
            });
        }
    }
    criterion.final_summary();
    Ok(())
}
