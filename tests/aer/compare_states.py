"""Compares the simulator's whole states, global phase included, with Qiskit Aer's.

Exporters drop global phases and round angles, so Aer gets the exported text too, read back by Qiskit.
"""

import argparse
import functools
import itertools
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from algorithms import ALGORITHMS
from numpy.typing import NDArray
from qiskit import QuantumCircuit, qasm2, qasm3, transpile
from qiskit.transpiler import CouplingMap
from qiskit_aer import AerSimulator

# The simulator changes its path above 11 qubits and from 14, and its ranks share the state from 16.
WIDTHS = [11, 12, 14, 16]
TOLERANCE = 1e-10
DEADLINE_SECONDS = 120
AER_GATES = {"u", "p", "rx", "ry", "rz", "s", "sx", "x", "h", "cx", "cz", "cp", "ccx"}


@dataclass(frozen=True)
class Case:
    algorithm: Callable[[int, Random], QuantumCircuit]
    width: int
    # The two-qubit gate to transpile to. Without one, the circuit stays as it was written.
    basis: str | None = None
    level: int = 0
    on_line: bool = False

    def __str__(self) -> str:
        form = f"{self.basis}-O{self.level}" if self.basis else "written"
        return f"{self.algorithm.__name__}-{self.width}-{form}{'-line' * self.on_line}"

    def export(self) -> tuple[str, QuantumCircuit]:
        """The OpenQASM, and what Qiskit reads in it."""
        circuit = self.algorithm(self.width, Random(self.width))
        if self.basis:
            circuit = transpile(
                circuit,
                basis_gates=["rz", "sx", "x", self.basis],
                coupling_map=CouplingMap.from_line(self.width) if self.on_line else None,
                optimization_level=self.level,
                seed_transpiler=1,
            )
        elif self.width == 12:
            # Qiskit takes seconds to read version 3, so only a few circuits are in it.
            text = qasm3.dumps(circuit)
            return text, qasm3.loads(text)
        text = qasm2.dumps(circuit)
        return text, qasm2.loads(text, custom_instructions=qasm2.LEGACY_CUSTOM_INSTRUCTIONS)


def cases() -> Iterator[Case]:
    for algorithm, (turn, width) in itertools.product(ALGORITHMS, enumerate(WIDTHS)):
        yield Case(algorithm, width)
        for basis, level in itertools.product(["cx", "cz", "ecr"], range(4)):
            # Each level is routed at one of the widths.
            yield Case(algorithm, width, basis, level, on_line=(level + turn) % 4 == 0)


def aer_state(circuit: QuantumCircuit) -> NDArray[np.complex128]:
    # Aer and the transpiler go by names, but a file's own definition, such as that of `ecr`, may differ by a phase.
    while others := circuit.count_ops().keys() - AER_GATES:
        circuit = circuit.decompose(list(others))
    circuit.save_statevector()
    simulator = AerSimulator(method="statevector", max_parallel_threads=1, fusion_threshold=10)
    return np.asarray(simulator.run(circuit, shots=1).result().get_statevector())


def check(simulator: Path, failures: Path, case: Case) -> float:
    """The larger distance from Aer's state, at 1 and 3 ranks. A run that fails is infinitely far."""
    text, circuit = case.export()
    expected, worst = aer_state(circuit), 0.0
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder, "state.npy")
        for ranks in (1, 3):
            command = [str(simulator), "run", "-", f"--ranks={ranks}", "--threads=1", f"--save-state={state}"]
            run = subprocess.run(
                command, input=text, text=True, capture_output=True, timeout=DEADLINE_SECONDS, check=False
            )
            distance = np.inf if run.returncode else float(np.linalg.norm(np.load(state) - expected))
            worst = max(worst, np.inf if np.isnan(distance) else distance)
            if not distance < TOLERANCE:
                failures.mkdir(parents=True, exist_ok=True)
                (kept := failures / f"{case}.qasm").write_text(text)
                print(f"{kept} is off by {distance:.1e} with --ranks {ranks}\n{run.stderr}", end="", flush=True)
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulator", type=Path, help="the allhands-sim command")
    parser.add_argument("failures", type=Path, help="a folder for the circuits that fail")
    parser.add_argument("--only", default="", help="part of the names of the cases to run, such as uccsd-14")
    options = parser.parse_args()
    chosen = [case for case in cases() if options.only in str(case)]
    # Qiskit has threads, which do not survive a fork.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        distances = list(pool.map(functools.partial(check, options.simulator, options.failures), chosen))
    failed = sum(distance >= TOLERANCE for distance in distances)
    print(f"{failed} of {len(chosen)} circuits fail; the largest distance from Aer's state is {max(distances):.1e}")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
