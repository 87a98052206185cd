"""Other simulators, each set up for a task and then called to run it.

Setting up is not timed. Where a peer has a setting that matters, it offers one call per value and the best counts.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, qasm2, qasm3
from qiskit.quantum_info import SparsePauliOp

CORES = len(os.sched_getaffinity(0))
Calls = list[Callable[[], object]]


@dataclass
class Task:
    circuit: QuantumCircuit
    precision: str = "f64"
    shots: int = 1000
    hamiltonian: SparsePauliOp | None = None
    gradient: bool = False
    device: str = "cpu"
    depolarizing: float = 0
    """The probability of a depolarizing error after each CX."""

    def branches(self) -> bool:
        return bool(self.circuit.has_control_flow_op())

    def measured(self) -> QuantumCircuit:
        return self.circuit if self.circuit.num_clbits else self.circuit.measure_all(inplace=False)

    def gates(self) -> list[tuple[Any, list[int]]]:
        steps = [step for step in self.circuit.data if step.name not in ("measure", "barrier")]
        return [(step.operation, [self.circuit.find_bit(qubit).index for qubit in step.qubits]) for step in steps]

    def terms(self) -> list[tuple[float, list[tuple[int, str]]]]:
        listed = self.hamiltonian.to_sparse_list() if self.hamiltonian else []
        return [(weight.real, list(zip(qubits, letters))) for letters, qubits, weight in listed]


def qsim(task: Task) -> Calls:
    import cirq
    import qsimcirq

    operations = [cirq.MatrixGate(gate.to_matrix())(*map(cirq.LineQubit, on[::-1])) for gate, on in task.gates()]
    native = qsimcirq.QSimCircuit(cirq.Circuit(operations)).translate_cirq_to_qsim(cirq.QubitOrder.DEFAULT)[0]

    # Going below the Python interface keeps the translation from Cirq out of the time.
    def fusing(width: int) -> Callable[[], object]:
        simulator = qsimcirq.QSimSimulator({"t": CORES, "f": width})
        settings = dict(simulator.qsim_options, c=native, s=1)
        return lambda: simulator._sim_module.qsim_sample_final(settings, task.shots)

    return [fusing(3), fusing(4)]


def aer(task: Task) -> Calls:
    from qiskit_aer import AerSimulator, noise

    if task.gradient:
        return []
    circuit, model = task.measured(), noise.NoiseModel()
    if task.hamiltonian:
        circuit = task.circuit.copy()
        circuit.save_expectation_value(task.hamiltonian, circuit.qubits)
    if task.depolarizing:
        model.add_all_qubit_quantum_error(noise.depolarizing_error(task.depolarizing, 2), ["cx"])

    def sharing(branches: bool) -> Callable[[], object]:
        simulator = AerSimulator(method="statevector", noise_model=model, shot_branching_enable=branches)
        return lambda: simulator.run(circuit, shots=max(task.shots, 1)).result().data()

    return [sharing(False), sharing(True)] if task.branches() or task.depolarizing else [sharing(False)]


def custatevec(task: Task) -> Calls:
    from custatevec import Simulation

    simulation = Simulation(task.circuit.num_qubits, task.precision, task.gates())
    return [lambda: simulation.sample(task.shots)]


def lightning(task: Task) -> Calls:
    import pennylane as qml

    if task.branches() or task.depolarizing:
        return []
    kinds = {
        "h": "H",
        "cx": "CNOT",
        "cz": "CZ",
        "ccx": "Toffoli",
        "swap": "SWAP",
        "rx": "RX",
        "ry": "RY",
        "rz": "RZ",
        "rzz": "IsingZZ",
    }
    kinds |= {"cp": "ControlledPhaseShift", "cu1": "ControlledPhaseShift"}

    def operation(gate: Any, on: list[int]) -> Any:
        if gate.name in kinds:
            return getattr(qml, kinds[gate.name])(*gate.params, wires=on)
        return qml.QubitUnitary(gate.to_matrix(), wires=on[::-1])

    operations = [operation(gate, on) for gate, on in task.gates()]
    device = qml.device("lightning.qubit", wires=task.circuit.num_qubits)
    if not task.hamiltonian:
        sampled = qml.tape.QuantumScript(operations, [qml.sample()], shots=task.shots)
        return [lambda: device.execute(sampled)]
    words = [qml.pauli.PauliWord(dict(factors)).operation() for _, factors in task.terms()]
    energy = qml.expval(qml.Hamiltonian([weight for weight, _ in task.terms()], words))
    angles = range(sum(operation.num_params for operation in operations))
    tape = qml.tape.QuantumScript(operations, [energy], trainable_params=list(angles))
    return [lambda: device.execute_and_compute_derivatives([tape]) if task.gradient else device.execute(tape)]


def qulacs(task: Task) -> Calls:
    import qulacs

    program = qulacs.QuantumCircuit(task.circuit.num_qubits)
    kinds = {"h": "H", "cx": "CNOT", "cz": "CZ", "ccx": "TOFFOLI", "swap": "SWAP"}
    for gate, on in task.gates():
        named = getattr(qulacs.gate, kinds[gate.name])(*on) if gate.name in kinds else None
        program.add_gate(named or qulacs.gate.DenseMatrix(on, gate.to_matrix()))
    qulacs.circuit.QuantumCircuitOptimizer().optimize_light(program)

    def sample() -> object:
        state = qulacs.QuantumState(task.circuit.num_qubits)
        program.update_quantum_state(state)
        return state.sampling(task.shots)

    return [sample]


def prism(task: Task) -> Calls:
    import prism_q

    circuit = task.circuit if task.hamiltonian else task.measured()
    program = prism_q.parse_qasm(qasm3.dumps(circuit) if task.branches() else qasm2.dumps(circuit).replace("cu1", "cp"))
    model = None
    if task.depolarizing:
        channel = prism_q.NoiseChannel.two_qubit_depolarizing(task.depolarizing * 15 / 16)
        model = prism_q.NoiseBuilder().after_gates_joint(prism_q.GateFilter.all().arity(2), channel).build(program)
    links, terms = prism_q.Parameters.all_rotations(program).links() if task.gradient else [], task.terms()

    def run() -> object:
        simulation = prism_q.simulate(program).backend(prism_q.BackendKind.statevector()).seed(1)
        if task.gradient:
            return simulation.expectation_gradient(terms, links)
        if terms:
            return np.dot(simulation.expectation_values([term[1] for term in terms]), [term[0] for term in terms])
        return (simulation.noise(model) if model else simulation).sample_counts(task.shots)

    return [run]


PEERS: dict[str, Callable[[Task], Calls]] = {
    peer.__name__: peer for peer in (qsim, aer, lightning, qulacs, prism, custatevec)
}
