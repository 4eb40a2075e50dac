"""`load_graph`: any Core ML program made of supported ops."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .arrays import as_array
from .engine.errors import MelencError
from .engine.graph import Graph
from .engine.lifting import Lifting
from .engine.reference import Reference
from .engine.runtime import Runtime, check_options, default_threads
from .models.coreml.bundle import Bundle, Source, read_bundle
from .models.coreml.syntax import ELEMENTS


class Program:
    """A Core ML program. `inputs` and `outputs` map names to shapes. Any number of threads may share one."""

    def __init__(self, bundle: Bundle, precision: str, threads: int) -> None:
        function, self._graph = bundle.function, bundle.graph()
        self._types = function.types
        self.inputs = {name: declared.shape for name, declared in function.inputs.items()}
        self.outputs = {name: self._types[name].shape for name in function.outputs}
        self.dtype = np.dtype(np.float64 if precision == "reference" else np.float32)
        self._reference = Reference(self._graph, threads)
        self._runtime: Runtime = self._reference
        # Kernels hold every value as float32, which large integers do not survive.
        computed = (name for name, node in self._graph.named.items() if not node.is_constant)
        if precision != "reference" and all(self._types[name].is_float for name in computed):
            self._runtime = _float32_runtime(Lifting(self._graph).graph, threads)

    def __repr__(self) -> str:
        return f"<melenc.Program {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    def run(self, inputs: Mapping[str, Any], names: str | Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """The outputs by name, or else the variables in `names`, which the float64 reference computes."""
        if not isinstance(inputs, Mapping) or set(inputs) != set(self.inputs):
            given = ", ".join(map(str, inputs)) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise MelencError(f"the inputs must be a dict of {', '.join(self.inputs)}, not of {given or 'nothing'}")
        feeds = {name: self._checked(name, value) for name, value in inputs.items()}
        wanted = tuple(self.outputs if names is None else [names] if isinstance(names, str) else names)
        if unknown := [name for name in wanted if name not in self._graph.named]:
            raise MelencError(f"the program has no tensor {unknown[0]!r}")
        runtime = self._runtime if set(wanted) <= set(self.outputs) else self._reference
        with np.errstate(all="ignore"):  # infinities and NaN are the program's own results
            return {name: value.astype(self._dtype_of(name)) for name, value in runtime.run(feeds, wanted).items()}

    def _dtype_of(self, name: str) -> np.dtype:
        return self.dtype if self._types[name].is_float else ELEMENTS[self._types[name].element].dtype

    def _checked(self, name: str, value: Any) -> np.ndarray:
        array, declared = as_array(value, f"the input {name!r}"), self._types[name]
        if array.shape != declared.shape or array.dtype.kind not in ("biuf" if declared.is_float else "biu"):
            raise MelencError(f"the input {name!r} is {array.dtype} {array.shape}, not {declared}")
        return array.astype(np.float64)


def _float32_runtime(graph: Graph, threads: int) -> Runtime:
    """The integer formats of an encoder's precisions were chosen for encoders, so they are not used here."""
    from .engine.cpu.policy import FLOAT32  # these import Numba
    from .engine.cpu.runtime import CpuRuntime

    return CpuRuntime(Graph(graph.outputs, graph.outputs), lambda site, centring: FLOAT32, threads)


def load_graph(
    path: Source, *, precision: str = "accurate", threads: int | None = None, function: str | None = None
) -> Program:
    """The program in a `.mlmodelc`, on the CPU: in float32, or with `precision="reference"` literally, in float64.

    `function` chooses among several; the default is `main`.
    """
    check_options(precision, "cpu", threads)
    if not isinstance(path, str | os.PathLike):
        raise MelencError(f"the program must be a path, not {type(path).__name__}")
    return Program(read_bundle(path, function), precision, int(threads or default_threads()))
