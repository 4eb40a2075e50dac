"""Where our time goes, beside what this machine's multipliers can do."""

import time
from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import melenc
from melenc.engine.cpu.threads import JobTable, Team
from melenc.kernels.attention import Attend
from melenc.kernels.isa import PANEL, STRIP, Format
from melenc.kernels.matmul import Matmul
from melenc.kernels.memory import fill
from melenc.kernels.native import Floats, Pointer, kernel
from melenc.kernels.operands import panel_block_words, strip_block_words
from melenc.kernels.tile import TILE, multiply_add

STEPS, REPEATS = 128, 500


class Spin(NamedTuple):
    """Register tiles on operands that stay in L1."""

    format: int
    tasks: int

    @property
    def scratch_words(self) -> int:
        return TILE + strip_block_words(1, STEPS) + panel_block_words(1, STEPS)


@kernel
def spin(jobs: Pointer[Spin], task: int, scratch: Floats) -> None:
    format, strip = jobs[0].format, scratch + TILE
    panel = strip + strip_block_words(1, STEPS)
    fill(scratch, TILE + strip_block_words(1, STEPS) + panel_block_words(1, STEPS), 1.2345)
    for _ in range(REPEATS):
        multiply_add(format, scratch, strip, panel, STEPS * format, strip)


def ceiling(format: Format, threads: int) -> float:
    """The best rate, in operations per second, that the micro-kernel reaches with no memory traffic."""
    job, team, times = Spin(format, 40 * threads), Team(threads), []
    table = JobTable([job])
    for _ in range(9):
        start = time.perf_counter()
        table.run(team)
        times.append(time.perf_counter() - start)
    return 2 * STRIP * PANEL * STEPS * format * REPEATS * job.tasks / min(times)


def _describe(job: Any) -> tuple[str, Format | None, int]:
    """A job's label, its operand format and its number of operations."""
    if isinstance(job, Matmul):
        format, depth, columns = Format(job.strips.format), job.weights.depth, job.weights.columns
        return f"matmul {depth} > {columns}" + " gelu" * job.gelu, format, 2 * job.strips.rows * depth * columns
    if isinstance(job, Attend):
        return (
            "attention",
            Format(job.packed.score_format),
            4 * job.heads * job.length * job.packed.keys * job.packed.head_size,
        )
    return type(job).__name__.lower(), None, 0


def profile(encoder: melenc.Encoder, mel: np.ndarray, rounds: int) -> list[dict[str, Any]]:
    """Per kind of job: median milliseconds, and for products the rate beside the ceiling."""
    runs: list[dict[tuple[str, Format | None], float]] = []
    operations: dict[tuple[str, Format | None], int] = defaultdict(int)
    for _ in range(rounds + 1):
        marks: list[tuple[Any, float]] = [(None, time.perf_counter())]
        runtime: Any = encoder.runtime
        runtime.run({"mel": mel.T}, ("output",), after_job=lambda job, to=marks: to.append((job, time.perf_counter())))
        runs.append(defaultdict(float))
        operations.clear()
        for (_, start), (job, end) in pairwise(marks):
            label, format, count = _describe(job)
            runs[-1][label, format] += end - start
            operations[label, format] += count
    ceilings = {format: ceiling(format, encoder.threads) for format in {f for _, f in operations if f}}
    rows = []
    for (label, format), count in operations.items():
        seconds = median(run[label, format] for run in runs[1:])
        row: dict[str, Any] = {"op": label, "format": format.name.lower() if format else "", "ms": 1e3 * seconds}
        if format:
            row |= {"TFLOP/s": count / seconds / 1e12, "ceiling": ceilings[format] / 1e12}
        rows.append(row)
    return sorted(rows, key=lambda row: -row["ms"])
