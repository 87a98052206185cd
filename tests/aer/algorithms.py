"""The algorithms that people run, as they write them in Qiskit, on any number of qubits from 10."""

import itertools
import math
from collections.abc import Callable
from random import Random

from qiskit import QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, QFTGate
from qiskit.quantum_info import SparsePauliOp
from qiskit.synthesis import SuzukiTrotter, adder_qft_d00, adder_ripple_c04


def grover(width: int, rng: Random) -> QuantumCircuit:
    """The oracle is a chain of Toffoli gates, whose last target is in |−⟩."""
    bits = (width + 1) // 2
    search, chain = list(range(bits)), [0, *range(bits, 2 * bits - 2), width - 1]
    toffolis = [(chain[bit - 1], bit, chain[bit]) for bit in range(1, bits)]
    zeros = rng.sample(search, 2)
    circuit = QuantumCircuit(width)
    circuit.x(width - 1)
    circuit.h([*search, *range(2 * bits - 2, width)])
    for _ in range(int(math.pi / 4 * 2 ** (bits / 2))):
        circuit.x(zeros)
        for qubits in toffolis + toffolis[-2::-1]:
            circuit.ccx(*qubits)
        circuit.x(zeros)
        circuit.h(search)
        circuit.mcx(search, width - 1, ctrl_state=0)
        circuit.h(search)
    return circuit


def bernstein_vazirani(width: int, _: Random) -> QuantumCircuit:
    """The secret is all ones, so every qubit takes a phase from the same target."""
    circuit = QuantumCircuit(width)
    circuit.x(width - 1)
    circuit.h(range(width))
    circuit.cx(range(width - 1), width - 1)
    circuit.h(range(width - 1))
    return circuit


def phase_estimation(width: int, rng: Random) -> QuantumCircuit:
    """Of a rotation about X, in one of its eigenstates. The evolution is cut into equal steps."""
    counting, angle, steps = range(width - 1), rng.uniform(0, math.tau), 8
    circuit = QuantumCircuit(width)
    circuit.h(range(width))
    for _, qubit in itertools.product(range(steps), counting):
        circuit.crx(angle * 2**qubit / steps, qubit, width - 1)
    circuit.append(QFTGate(len(counting)).inverse(), counting)
    return circuit


def shor(width: int, _: Random) -> QuantumCircuit:
    """Finds the order of −2 modulo 63. Doubling rotates the six bits, and negating flips them."""
    counting, work = range(width - 6), range(width - 6, width)
    circuit = QuantumCircuit(width)
    circuit.h(counting)
    circuit.x(work[0])
    circuit.cx(0, work)
    for qubit in counting:
        for _doubling in range(2**qubit % 6):
            for low in reversed(work[:-1]):
                circuit.cswap(qubit, low, low + 1)
    circuit.append(QFTGate(len(counting)).inverse(), counting)
    return circuit


def adders(width: int, rng: Random) -> QuantumCircuit:
    """Adds superpositions of numbers, by ripple carry and in the Fourier basis."""
    circuit = QuantumCircuit(width)
    for qubit in range(width):
        circuit.ry(rng.choice([math.pi / 2, rng.uniform(0, math.pi)]), qubit)
    for adder in [adder_ripple_c04(width // 2 - 1, "full"), adder_qft_d00(width // 2, "fixed")] * 2:
        circuit.compose(adder, range(adder.num_qubits), inplace=True)
    return circuit


def excitation(orbitals: list[int], width: int) -> SparsePauliOp:
    """The generator that moves electrons from the first half of `orbitals` to the second, under Jordan–Wigner."""
    between = [qubit for low, high in zip(orbitals[::2], orbitals[1::2], strict=True) for qubit in range(low + 1, high)]
    half, terms = len(orbitals) // 2, []
    for letters in itertools.product("XY", repeat=len(orbitals)):
        # Lowering and raising operators are (X ± iY) / 2.
        if sign := (1j ** letters[:half].count("Y") * (-1j) ** letters[half:].count("Y")).imag:
            terms.append(("".join(letters) + "Z" * len(between), orbitals + between, sign))
    return SparsePauliOp.from_sparse_list(terms, width)


def uccsd(width: int, rng: Random) -> QuantumCircuit:
    """Four electrons. Neighbouring excitations share most of their strings, which transpilers partly cancel."""
    occupied, virtual = range(4), range(4, width)
    singles = [[low, high] for low in occupied for high in virtual if (low + high) % 2 == 0]
    doubles = [[0, 1, *pair] for pair in itertools.combinations(virtual, 2) if sum(pair) % 2 == 1]
    circuit = QuantumCircuit(width)
    circuit.x(occupied)
    for orbitals in singles + doubles[:12]:
        circuit.append(PauliEvolutionGate(excitation(orbitals, width), rng.gauss(0, 0.1)), range(width))
    return circuit


def trotter_steps(width: int, _: Random) -> QuantumCircuit:
    """A Heisenberg chain in a field, from the Néel state."""
    couplings = [(pair, [site, site + 1], 1.0) for site in range(width - 1) for pair in ("XX", "YY", "ZZ")]
    fields = [("X", [site], 0.3) for site in range(width)]
    hamiltonian = SparsePauliOp.from_sparse_list(couplings + fields, width)
    circuit = QuantumCircuit(width)
    circuit.x(range(0, width, 2))
    circuit.append(PauliEvolutionGate(hamiltonian, 1.0, synthesis=SuzukiTrotter(reps=4)), range(width))
    return circuit


def qaoa(width: int, rng: Random) -> QuantumCircuit:
    """MaxCut on a random graph, with angles that follow an annealing schedule."""
    edges, layers = rng.sample(list(itertools.combinations(range(width), 2)), 2 * width), 8
    circuit = QuantumCircuit(width)
    circuit.h(range(width))
    for layer in range(layers):
        for edge in edges:
            circuit.rzz((layer + 1) / layers, *edge)
        circuit.rx(math.pi / 2 * (1 - layer / layers), range(width))
    return circuit


def error_correction(width: int, rng: Random) -> QuantumCircuit:
    """Steane's code under small coherent errors. The syndromes add up in the ancillas, which are never measured."""
    checks = [[0, 2, 4, 6], [1, 2, 5, 6], [3, 4, 5, 6]]
    ancillas = itertools.cycle(range(7, width))
    circuit = QuantumCircuit(width)
    circuit.ry(1.0, 2)
    circuit.cx(2, [4, 5])
    for first, *others in checks:
        circuit.h(first)
        circuit.cx(first, others)
    for _ in range(12):
        circuit.r(0.1, rng.uniform(0, math.tau), rng.randrange(7))
        for check in checks:
            for_z, for_x = next(ancillas), next(ancillas)
            circuit.cx(check, for_z)
            circuit.h(for_x)
            circuit.cx(for_x, check)
            circuit.h(for_x)
    return circuit


ALGORITHMS: list[Callable[[int, Random], QuantumCircuit]] = [
    grover,
    bernstein_vazirani,
    phase_estimation,
    shor,
    adders,
    uccsd,
    trotter_steps,
    qaoa,
    error_correction,
]
