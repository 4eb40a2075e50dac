"""Choosing what runs a graph."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Protocol

import numpy as np

from .cores import default_threads as default_threads
from .errors import MelencError
from .graph import Graph
from .masks import Mask
from .reference import Reference

PRECISIONS = ("accurate", "fast", "reference")
DEVICES = ("cpu", "cuda")
MOST_THREADS = 1024
DLPACK_CUDA = 2  # the device type of an array on an NVIDIA GPU


class Runtime(Protocol):
    def run(
        self, feeds: Mapping[str, np.ndarray], names: tuple[str, ...], mask: Mask | None = None
    ) -> dict[str, np.ndarray]:
        """The graph's named values for these inputs, as new arrays. Any number of threads may call at once."""


def run_each(
    runtime: Runtime,
    clips: Iterable[Mapping[str, np.ndarray]],
    names: tuple[str, ...],
    mask: Mask | None = None,
    most_frames: int = 0,
) -> Iterator[dict[str, np.ndarray]]:
    """`run` for each clip in turn. An array that does not own its data is valid only until the next is asked for.

    A GPU reads ahead and runs clips together, padded to at most `most_frames`, which changes no clip's meaning.
    """
    if hasattr(runtime, "run_each"):
        yield from runtime.run_each(clips, names, mask, most_frames)
    else:
        yield from (runtime.run(clip, names, mask) for clip in clips)


def check_options(precision: str, device: str, threads: int | None) -> None:
    for name, value, choices in ("precision", precision, PRECISIONS), ("device", device, DEVICES):
        if not isinstance(value, str) or value not in choices:
            raise MelencError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MOST_THREADS):
        raise MelencError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    if precision == "reference" and device != "cpu":
        raise MelencError("the reference is NumPy and runs only with device='cpu'")


def make_runtime(graph: Graph, precision: str, device: str, threads: int) -> Runtime:
    if precision == "reference":
        return Reference(graph, threads)
    if device == "cuda":
        return _cuda_runtime(graph, precision)
    # Importing Numba takes a while, and the reference needs none of it.
    from .cpu.policy import POLICIES
    from .cpu.runtime import CpuRuntime

    return CpuRuntime(graph, POLICIES[precision], threads)


def _cuda_runtime(graph: Graph, precision: str) -> Runtime:
    try:
        from ..kernels.cuda.build import check_tools
        from .cuda.runtime import CudaRuntime

        check_tools()
    except ImportError as error:
        reason = " ".join(str(error).split())
        raise MelencError(f"device='cuda' needs the extra: pip install 'melenc[cuda]' ({reason})") from error
    return CudaRuntime(graph, precision)
