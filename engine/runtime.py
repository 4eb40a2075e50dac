"""Choosing what runs a graph."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Protocol

import numpy as np

from .errors import MelencError
from .graph import Graph
from .masks import Mask
from .reference import Reference

PRECISIONS = ("accurate", "fast", "reference")
DEVICES = ("cpu",)
MOST_THREADS = 1024


class Runtime(Protocol):
    def run(
        self, feeds: Mapping[str, np.ndarray], names: tuple[str, ...], mask: Mask | None = None
    ) -> dict[str, np.ndarray]:
        """The graph's named values for these inputs, as new arrays. Any number of threads may call at once."""


def default_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_options(precision: str, device: str, threads: int | None) -> None:
    for name, value, choices in ("precision", precision, PRECISIONS), ("device", device, DEVICES):
        if value not in choices:
            raise MelencError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MOST_THREADS):
        raise MelencError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")


def make_runtime(graph: Graph, precision: str, device: str, threads: int) -> Runtime:
    if precision == "reference":
        return Reference(graph, threads)
    # Importing Numba takes a while, and the reference needs none of it.
    from .cpu.policy import POLICIES
    from .cpu.runtime import CpuRuntime

    return CpuRuntime(graph, POLICIES[precision], threads)
