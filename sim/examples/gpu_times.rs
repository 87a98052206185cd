//! Times the simulator on a GPU against that GPU's own copy rate: `gpu_times QUBITS [CIRCUIT.qasm]…`.
//!
//! It prints the rate of a pass that is bound by memory, and how many times as fast each circuit runs as one ideal
//! pass for each gate would. The circuits are two of its own, and the files, which must have `QUBITS` qubits and
//! one gate on each line, without definitions or loops.

use std::time::Instant;

use allhands::Communicator;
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

/// A dense start, and then `rounds` of the `gates` on pairs of qubits, which they call `A` and `B`.
fn layered(qubits: usize, rounds: usize, pairs: impl Fn(usize) -> Vec<[usize; 2]>, gates: &[&str]) -> String {
    let mut lines = vec![format!("qubit[{qubits}] q;")];
    lines.extend((0..qubits).map(|qubit| format!("ry(1) q[{qubit}];")));
    for [a, b] in (0..rounds).flat_map(pairs) {
        lines.extend(gates.iter().map(|gate| gate.replace('A', &format!("q[{a}]")).replace('B', &format!("q[{b}]"))));
    }
    lines.join("\n")
}

fn count_gates(source: &str) -> usize {
    const OTHERS: [&str; 9] = ["//", "OPENQASM", "include", "qreg", "creg", "qubit", "bit", "barrier", "reset"];
    let is_gate = |line: &&str| !(line.contains("measure") || OTHERS.iter().any(|word| line.starts_with(word)));
    source.lines().map(str::trim).filter(|line| !line.is_empty()).filter(is_gate).count()
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let qubits: usize = arguments.next().context("give the number of qubits")?.parse()?;
    ensure!(qubits >= 16, "several passes take 16 qubits or more");
    // Each gate waits for the one before, so a pass has little to do.
    let chain =
        |round: usize| (0..qubits).map(|at| [(at + 3 * round) % qubits, (at + 3 * round + 1) % qubits]).collect();
    let cx_chain = |rounds| Circuit::from_qasm(&layered(qubits, rounds, chain, &["cx A, B;"]));
    let (short, long) = (cx_chain(4)?, cx_chain(16)?);
    let bricks = |round: usize| {
        (0..qubits - 1).step_by(2).map(|even| [even, (even + 1 + 2 * (round % 3)) % (qubits & !1)]).collect()
    };
    let rotations = ["cz A, B;", "u(0.7, 0.2, 0.4) A;", "u(1.1, 0.9, 0.3) B;"];
    let mut sources = vec![
        ("rotations and CZ".into(), layered(qubits, 20, bricks, &rotations)),
        ("dense two-qubit gates".into(), layered(qubits, 20, bricks, &["rxx(0.3) A, B;", "rzz(0.9) A, B;"])),
    ];
    for file in arguments {
        sources.push((file.clone(), std::fs::read_to_string(&file).context(file)?));
    }
    let mut circuits = Vec::new();
    for (name, source) in sources {
        let circuit = Circuit::from_qasm_named(&source, &name, ".")?;
        ensure!(circuit.qubits() == qubits, "{name} has {} qubits, not {qubits}", circuit.qubits());
        circuits.push((name, count_gates(&source), circuit));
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
        for &(ref name, gates, ref circuit) in &circuits {
            let time = seconds(circuit)?;
            println!(
                "{precision} {name}: {gates} gates in {time:.3} s, {:.1} times one pass each (target 5)",
                gates as f64 * copy / time
            );
        }
    }
    Ok(())
}
