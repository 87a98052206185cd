//! Times the simulator on a GPU against that GPU's own copy rate: `gpu_times QUBITS [CIRCUIT.qasm]…`.
//!
//! It prints the rate of a pass that is bound by memory, and how many times as fast each circuit runs as one ideal
//! pass for each gate would. The circuits are two of its own, and the files, which must have `QUBITS` qubits.

use std::time::Instant;

use allhands::Communicator;
use allhands_sim::circuit::{Step, Wanted};
use allhands_sim::{Circuit, Device, Precision, Simulator};
use anyhow::{Context, Result, ensure};

/// The least of three times, after a run that compiles the kernels.
fn best(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    (0..3).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        work().map(|()| best.min(start.elapsed().as_secs_f64()))
    })
}

/// The time to copy `bytes` within the GPU, which reads and writes as much as a pass does.
fn copy_seconds(comm: &Communicator, bytes: usize) -> Result<f64> {
    let stream = allhands::gpu::context(comm)?.new_stream()?;
    let (from, mut to) = (stream.alloc_zeros::<u8>(bytes)?, stream.alloc_zeros::<u8>(bytes)?);
    let seconds = best(|| Ok(stream.memcpy_dtod(&from, &mut to).and_then(|()| stream.synchronize())?))?;
    drop((from, to));
    stream.synchronize()?;
    Ok(seconds)
}

/// `rounds` of `gate` on neighbours, after a dense start.
fn layered(
    qubits: usize,
    rounds: usize,
    pairs: impl Fn(usize) -> Vec<[usize; 2]>,
    gate: fn(&mut Circuit, [usize; 2]),
) -> Circuit {
    let mut circuit = Circuit::new(qubits);
    (0..qubits).for_each(|qubit| _ = circuit.ry(1.0, qubit));
    (0..rounds).flat_map(pairs).for_each(|pair| gate(&mut circuit, pair));
    circuit
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let qubits: usize = arguments.next().context("give the number of qubits")?.parse()?;
    ensure!(qubits >= 16, "several passes take 16 qubits or more");
    // Each gate waits for the one before, so a pass has little to do.
    let chain =
        |round: usize| (0..qubits).map(|at| [(at + 3 * round) % qubits, (at + 3 * round + 1) % qubits]).collect();
    let [short, long] = [4, 16].map(|rounds| layered(qubits, rounds, chain, |circuit, [a, b]| _ = circuit.cx(a, b)));
    let bricks = |round: usize| {
        (0..qubits - 1).step_by(2).map(|even| [even, (even + 1 + 2 * (round % 3)) % (qubits & !1)]).collect()
    };
    let mut circuits = vec![
        (
            "rotations and CZ".into(),
            layered(qubits, 20, bricks, |circuit, [a, b]| _ = circuit.cz(a, b).u(0.7, 0.2, 0.4, a).u(1.1, 0.9, 0.3, b)),
        ),
        (
            "dense two-qubit gates".into(),
            layered(qubits, 20, bricks, |circuit, [a, b]| _ = circuit.rxx(0.3, a, b).rzz(0.9, a, b)),
        ),
    ];
    for file in arguments {
        let circuit = Circuit::from_qasm_file(&file)?;
        ensure!(circuit.qubits() == qubits, "{file} has {} qubits, not {qubits}", circuit.qubits());
        circuits.push((file, circuit));
    }

    let comm = allhands::init()?;
    println!("{qubits} qubits on {}", allhands::gpu::context(&comm)?.name()?);
    for precision in [Precision::F32, Precision::F64] {
        let bytes = precision.amplitude_bytes() << qubits;
        let (copy, simulator) =
            (copy_seconds(&comm, bytes)?, Simulator::new(&comm).device(Device::Gpu).precision(precision));
        let seconds = |circuit: &Circuit| best(|| Ok(simulator.run(circuit).map(drop)?));
        let passes = |circuit: &Circuit| simulator.forecast(circuit, 1, 1).map(|forecast| forecast.passes as f64);
        let pass = (seconds(&long)? - seconds(&short)?) / (passes(&long)? - passes(&short)?);
        println!("{precision} copy: {:.0} GB/s read and written", 2e-9 * bytes as f64 / copy);
        println!("{precision} pass: {:.0}% of that (target 80%)", 100.0 * copy / pass);
        for (name, circuit) in &circuits {
            let mut steps = Vec::new();
            circuit.cursor(&[], Wanted { applied: true, ..Wanted::default() })?.advance(&mut steps)?;
            let (gates, time) =
                (steps.iter().filter(|step| matches!(step, Step::Applied { .. })).count(), seconds(circuit)?);
            println!(
                "{precision} {name}: {gates} gates in {time:.3} s, {:.1} times one pass each (target 5)",
                gates as f64 * copy / time
            );
        }
    }
    Ok(())
}
