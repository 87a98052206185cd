"""The circuits and Hamiltonians that the simulators are compared on."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import quantum_volume
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap


def turn_all(circuit: QuantumCircuit, rng: Generator) -> None:
    for qubit, angles in enumerate(rng.uniform(0, math.tau, (circuit.num_qubits, 3))):
        circuit.u(*angles, qubit)


def qft(circuit: QuantumCircuit, rng: Generator) -> None:
    width = circuit.num_qubits
    for target in range(width):
        circuit.h(target)
        for distance in range(1, width - target):
            circuit.cp(math.pi / 2**distance, target + distance, target)
    circuit.swap(range(width // 2), range(width - 1, (width - 1) // 2, -1))


def volume(circuit: QuantumCircuit, rng: Generator) -> None:
    layers = quantum_volume(circuit.num_qubits, depth=10, seed=rng)
    circuit.compose(transpile(layers, basis_gates=["u", "cx"], optimization_level=1), inplace=True)


def grid(circuit: QuantumCircuit, rng: Generator) -> None:
    """Twenty cycles through the four brick patterns of CZ on a grid."""
    width = circuit.num_qubits
    columns = math.isqrt(width)
    across = [(q, q + 1, q % columns % 2) for q in range(width - 1) if (q + 1) % columns]
    down = [(q, q + columns, 2 + q // columns % 2) for q in range(width - columns)]
    for pattern in [0, 2, 1, 3] * 5:
        for first, second, colour in across + down:
            if colour == pattern:
                circuit.cz(first, second)
        turn_all(circuit, rng)


def qaoa(circuit: QuantumCircuit, rng: Generator) -> None:
    """Five rounds on the union of two random rings."""
    rings = [rng.permutation(circuit.num_qubits).tolist() for _ in range(2)]
    for gamma, beta in rng.random((5, 2)):
        for ring in rings:
            circuit.rzz(gamma, ring, ring[1:] + ring[:1])
        circuit.rx(beta, circuit.qubits)


def ansatz(circuit: QuantumCircuit, rng: Generator, layers: int = 8) -> None:
    for angles in rng.uniform(0, math.tau, (layers, circuit.num_qubits, 2)):
        for qubit, (theta, phi) in enumerate(angles):
            circuit.ry(theta, qubit)
            circuit.rz(phi, qubit)
        circuit.cx(circuit.qubits[:-1], circuit.qubits[1:])


def arithmetic(circuit: QuantumCircuit, rng: Generator) -> None:
    """Six majority-chain adders, each on its own random registers."""
    for _ in range(6):
        wires = rng.permutation(circuit.num_qubits).tolist()
        places = list(zip(wires[::2], wires[1::2], wires[2::2]))
        for carry, total, addend in places:
            circuit.cx(addend, [total, carry])
            circuit.ccx(carry, total, addend)
        for carry, total, addend in places[::-1]:
            circuit.ccx(carry, total, addend)
            circuit.cx([addend, carry], [carry, total])


FAMILIES: dict[str, Callable[[QuantumCircuit, Generator], None]] = {
    family.__name__: family for family in (qft, volume, grid, qaoa, ansatz, arithmetic)
}


def dense(family: str, width: int, seed: int) -> QuantumCircuit:
    """A circuit of the family after a layer of random rotations, so that no amplitude is zero."""
    circuit, rng = QuantumCircuit(width), np.random.default_rng(seed)
    turn_all(circuit, rng)
    FAMILIES[family](circuit, rng)
    return circuit


def for_hardware(circuit: QuantumCircuit) -> QuantumCircuit:
    """The circuit in rz, sx and cz, routed along a line."""
    line = CouplingMap.from_line(circuit.num_qubits)
    return transpile(circuit, basis_gates=["rz", "sx", "cz"], coupling_map=line, seed_transpiler=1)


def layered(width: int, layers: int) -> QuantumCircuit:
    circuit = QuantumCircuit(width)
    ansatz(circuit, np.random.default_rng(1), layers)
    return circuit


def dynamic(width: int) -> QuantumCircuit:
    """Six rounds that each measure a qubit, and reset it and correct its neighbour by the result."""
    circuit, rng = QuantumCircuit(width, width), np.random.default_rng(1)
    for step in range(6):
        ansatz(circuit, rng, layers=1)
        circuit.measure(step, step)
        with circuit.if_test((circuit.clbits[step], 1)):
            circuit.x([step, step + 1])
    ansatz(circuit, rng, layers=1)
    circuit.measure(range(6, width), range(6, width))
    return circuit


def pauli_sum(width: int, terms: int) -> SparsePauliOp:
    """Random strings on two to four qubits."""
    rng = np.random.default_rng(2)
    weights = rng.integers(2, 5, terms)
    strings = [
        ("".join(rng.choice(list("XYZ"), n)), rng.choice(width, n, replace=False), rng.normal()) for n in weights
    ]
    return SparsePauliOp.from_sparse_list(strings, width)
