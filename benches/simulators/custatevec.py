"""NVIDIA's cuStateVec through its C interface, with the gate fusion of its own `SVUpdater`.

It needs `pip install custatevec-cu13`, and that package's `cuquantum/lib` and cuBLAS on `LD_LIBRARY_PATH`.
It was written from the header of version 1.16, and has never been run.
"""

import weakref
from collections.abc import Iterable
from ctypes import CDLL, byref, c_int32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

COMPLEX = {"f32": 4, "f64": 5}
DENSE, DIAGONAL = 1, 2
ROW_MAJOR = 1
ASCENDING = 1


def integers(values: Iterable[int]) -> NDArray[np.int32]:
    return np.fromiter(values, np.int32)


class Simulation:
    """A state on the GPU, and a queue of gates to apply to it."""

    def __init__(self, width: int, precision: str, gates: list[tuple[Any, list[int]]]) -> None:
        self.library, self.width = CDLL("libcustatevec.so.1"), width
        settings, self.state, self.updater = c_void_p(), c_void_p(), c_void_p()
        self.call("ConfigureStateVectorSingleDevice", byref(settings), COMPLEX[precision], width, width, 0, 0)
        self.call("StateVectorCreateSingleProcess", byref(self.state), settings, None, 0, None)
        weakref.finalize(self, self.library.custatevecExStateVectorDestroy, self.state)
        # NVIDIA recommends the default sizes of fused gates.
        self.call("ConfigureSVUpdater", byref(settings), COMPLEX[precision], None, 0)
        self.call("SVUpdaterCreate", byref(self.updater), settings, None)
        for gate, qubits in gates:
            self.enqueue(np.ascontiguousarray(gate.to_matrix(), np.complex128), integers(qubits))

    def call(self, name: str, *arguments: object) -> None:
        passed = [value.ctypes if isinstance(value, np.ndarray) else value for value in arguments]
        function = self.library[f"custatevecEx{name}"]
        function.restype = c_int32
        if status := function(*passed):
            raise RuntimeError(f"custatevecEx{name} gave status {status}")

    def enqueue(self, matrix: NDArray[np.complex128], qubits: NDArray[np.int32]) -> None:
        diagonal = matrix.diagonal().copy()
        entries, kind = (diagonal, DIAGONAL) if np.array_equal(matrix, np.diag(diagonal)) else (matrix, DENSE)
        layout = (COMPLEX["f64"], kind, ROW_MAJOR, False)
        self.call("SVUpdaterEnqueueMatrix", self.updater, entries, *layout, qubits, len(qubits), None, None, 0)

    def sample(self, shots: int) -> NDArray[np.int64]:
        outcomes, draws = np.empty(shots, np.int64), np.random.default_rng().random(shots)
        self.call("StateVectorSetZeroState", self.state)
        self.call("SVUpdaterApply", self.updater, self.state, None, 0)
        self.call(
            "Sample", self.state, outcomes, integers(range(self.width)), self.width, draws, shots, ASCENDING, None
        )
        self.call("StateVectorSynchronize", self.state)
        return outcomes
