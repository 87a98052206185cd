#!/usr/bin/env python3
"""Times allhands-sim beside other simulators, in turns, and prints a Markdown table.

    pip install qiskit qiskit-aer qsimcirq qulacs pennylane-lightning prism-q matplotlib
    cargo build --release --package allhands-sim --bins --examples
    benches/simulators/compare.py circuits --qubits 24 26 --plot docs/simulator-speed.svg

Each figure is the best of `--rounds` runs. A peer is timed inside this process, without imports, parsing or building
its circuit. allhands-sim is timed as a whole process, except under `small`, `features` and `gpu`, which use its
library. `gpu` needs a build with `--features cuda`.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import workloads
from peers import CORES, PEERS, Task
from qiskit import QuantumCircuit, qasm3
from qiskit.circuit import Parameter

RELEASE = Path(__file__).resolve().parents[2] / "target" / "release"
Timer = Callable[[], float]
Row = tuple[str, dict[str, float]]


def stopwatch(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def written(folder: Path, text: str) -> str:
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write(text)
    return file.name


def command(folder: Path, task: Task) -> list[str]:
    """The arguments that give allhands-sim the task."""
    circuit, options = task.circuit, ["--precision", task.precision, "--shots", str(task.shots), "--json"]
    options += ["--device", task.device]
    if task.gradient:
        circuit = circuit.copy_empty_like()
        for number, (gate, qubits) in enumerate(task.gates()):
            circuit.append(type(gate)(Parameter(f"p{number}")) if gate.params else gate, qubits)
            options += [f"--param=p{number}={value}" for value in gate.params]
        options.append("--gradient")
    if task.hamiltonian:
        terms = [(label, weight.real) for label, weight in task.hamiltonian.to_list()]
        options += ["--hamiltonian", written(folder, json.dumps(terms))]
    if task.depolarizing:
        model = f'[[channel]]\ntype = "depolarizing"\nprobability = {task.depolarizing}\ngates = ["cx"]\n'
        options += ["--noise", written(folder, model)]
    return [str(RELEASE / "allhands-sim"), "run", written(folder, qasm3.dumps(circuit)), *options]


def process(arguments: list[str]) -> Timer:
    return partial(stopwatch, partial(subprocess.run, arguments, check=True, stdout=subprocess.DEVNULL))


def library(arguments: list[str]) -> Timer:
    return lambda: float(subprocess.check_output([RELEASE / "examples" / "library_times", *arguments[1:]]))


def race(ours: dict[str, Timer], task: Task, peers: list[str], rounds: int, repeats: int = 1) -> dict[str, float]:
    """The best time of each entrant. `repeats` gives the peers as warm a start as our library gets."""
    # A virtual machine can take seconds to hand back memory that has lain free. An extra first run pays for that.
    timers = [*list(ours.items())[:1], *ours.items()]
    timers += [(peer, partial(stopwatch, call)) for peer in peers for call in PEERS[peer](task) for _ in range(repeats)]
    best: dict[str, float] = {}
    for name, timer in timers * rounds:
        best[name] = min(timer(), best.get(name, float("inf")))
    return best


def circuits(args: argparse.Namespace) -> Iterator[tuple[str, QuantumCircuit]]:
    for file in args.files:
        yield file.stem, QuantumCircuit.from_qasm_file(file)
    for width in [] if args.files else args.qubits:
        yield from ((f"{family} {width}", workloads.dense(family, width, args.seed)) for family in workloads.FAMILIES)


def features(width: int) -> Iterator[tuple[str, Task]]:
    circuit = workloads.layered(width, 100 // width)
    angles = 2 * width * (100 // width)
    yield "energy of 1000 terms", Task(circuit, shots=0, hamiltonian=workloads.pauli_sum(width, 1000))
    yield f"gradient by {angles}", Task(circuit, shots=0, hamiltonian=workloads.pauli_sum(width, 20), gradient=True)
    yield "10^6 shots", Task(circuit, shots=10**6)
    # The peers take minutes for these at the larger widths.
    yield "1000 noisy shots", Task(workloads.layered(min(width, 16), 6), depolarizing=0.01)
    yield "1000 dynamic shots", Task(workloads.dynamic(min(width, 16)))


def rows(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    on_ranks = ["--ranks", str(CORES), "--threads", "1"]
    peers = args.peers or (["qsim"] if args.precision == "f32" else ["prism", "aer", "lightning", "qulacs"])
    if args.comparison == "features":
        for width in args.qubits:
            for name, task in features(width):
                ours = {"allhands": library(command(folder, task))}
                yield (
                    f"{name}, {task.circuit.num_qubits} qubits",
                    race(ours, task, args.peers or ["prism", "aer", "lightning"], args.rounds, 1 if width > 12 else 3),
                )
        return
    for name, circuit in circuits(args):
        task = Task(circuit, args.precision)
        if args.comparison == "gpu":
            task.device = "gpu"
            yield name, race({"allhands": library(command(folder, task))}, task, ["custatevec"], args.rounds)
            continue
        if args.comparison == "small":
            yield name, race({"allhands": library(command(folder, task))}, task, peers, args.rounds, repeats=3)
            continue
        ours = {"allhands": process(command(folder, task) + on_ranks)}
        if args.comparison == "variants":
            ours["one rank"] = process(command(folder, task))
            ours["transpiled"] = process(
                command(folder, Task(workloads.for_hardware(circuit), args.precision)) + on_ranks
            )
        yield name, race(ours, task, [] if args.comparison == "variants" else peers, args.rounds)


def speedup(times: dict[str, float]) -> float:
    return min(seconds for name, seconds in times.items() if name != "allhands") / times["allhands"]


def plot(table: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 0.9 + 0.28 * len(table)), layout="constrained")
    bars = axes.barh([name for name, _ in table], [speedup(times) for _, times in table], color="#2a6fb0")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed of allhands-sim over " + " or ".join(name for name in table[0][1] if name != "allhands"))
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=["circuits", "small", "variants", "features", "gpu"])
    parser.add_argument("--qubits", type=int, nargs="+", default=[24])
    parser.add_argument("--files", type=Path, nargs="+", default=[], help="OpenQASM 2 files in place of our circuits")
    parser.add_argument("--precision", choices=["f32", "f64"], default="f32")
    parser.add_argument("--peers", choices=PEERS, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    table: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        for name, times in rows(args, Path(folder)):
            columns = list((table[0][1] if table else times).keys())
            if not table:
                print(f"| ms | {' | '.join(columns)} | ratio |\n|{'---|' * (len(columns) + 2)}")
            cells = [f"{1000 * times[column]:.4g}" if column in times else "-" for column in columns]
            print(f"| {name} | {' | '.join(cells)} | {speedup(times):.2f} |", flush=True)
            table.append((name, times))
    print(f"\ngeometric mean of the ratios: {geometric_mean(speedup(times) for _, times in table):.2f}")
    if args.plot:
        plot(table, args.plot)


if __name__ == "__main__":
    main()
