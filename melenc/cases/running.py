"""Running one case, and what came of it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from .dispatch import in_order, prepare
from .fields import Unsupported
from .files import Benchmark, Case, Check, Unreadable
from .operators import Backend, Call

SECONDS, FEWEST_RUNS, MOST_RUNS = 0.2, 3, 1000  # of one benchmark
UNITS = {"bandwidth": "GB/s", "gflops": "GFLOP/s"}
STATUSES = ("error", "mismatch", "unsupported", "passed", "measured")  # worst first


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)


def run_case(case: Case, threads: int, tolerance: float) -> dict[str, Outcome]:
    """The outcome on the reference and on the kernels; for a benchmark, on the kernels alone."""
    backends = {"reference": Backend("reference", threads), "kernels": Backend("accurate", threads)}
    if isinstance(case, Benchmark):
        return {"kernels": _attempt(partial(_measure, case, backends["kernels"]))}
    if isinstance(case, Check):
        return {name: _attempt(partial(_check, case, backend, tolerance)) for name, backend in backends.items()}
    assert isinstance(case, Unreadable)
    return dict.fromkeys(backends, Outcome("unsupported", case.cause))


def _attempt(run: Callable[[], Outcome]) -> Outcome:
    try:
        with np.errstate(all="ignore"):  # a value that overflows shows as a mismatch
            return run()
    except Unsupported as cause:
        return Outcome("unsupported", str(cause))
    except (MelencError, MemoryError) as error:
        return Outcome("error", str(error))


def _outputs(call: Call, wanted: int) -> Sequence[np.ndarray]:
    outputs = call()
    if wanted > len(outputs):
        raise Unsupported(f"more than {len(outputs)} outputs")
    return outputs


def _difference(result: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return f"is {result.dtype} {result.shape}, not {expected.dtype} {expected.shape}"
    if expected.dtype.kind == "f":
        # The expected value was rounded to its dtype too, which alone exceeds the tolerance if the value is large.
        rounding = 2 * float(np.finfo(expected.dtype).eps)
        agrees = np.isclose(result.astype(float), expected.astype(float), rounding, tolerance, equal_nan=True)
    else:
        agrees = result == expected
    wrong = np.flatnonzero(~agrees)
    if not len(wrong):
        return None
    first = f"value {wrong[0]} is {result.flat[wrong[0]]:.7g}, not {expected.flat[wrong[0]]:.7g}"
    return f"differs in {len(wrong)} of {result.size} values: {first}"


def _check(case: Check, backend: Backend, tolerance: float) -> Outcome:
    outputs = _outputs(prepare(case.operation, case.inputs, len(case.expected), backend), len(case.expected))
    for index, (result, expected) in enumerate(zip(outputs, case.expected, strict=False)):
        if expected is not None and (difference := _difference(result, expected, tolerance)):
            return Outcome("mismatch", f"output {index} {difference}")
    return Outcome("passed")


def _measure(case: Benchmark, backend: Backend) -> Outcome:
    call = prepare(case.operation, in_order(case.operation, case.inputs), len(case.output_shapes), backend)
    shapes = [output.shape for output in _outputs(call, len(case.output_shapes))]
    if sorted(shapes[: len(case.output_shapes)]) != sorted(case.output_shapes):
        return Outcome("mismatch", f"the outputs have shapes {shapes}, not {case.output_shapes}")
    times: list[float] = []
    while len(times) < FEWEST_RUNS or (len(times) < MOST_RUNS and sum(times) < SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    metrics = [
        {"type": kind, "per_run": amount, "rate": amount / seconds / 1e9, "unit": UNITS.get(kind, f"G {kind}/s")}
        for kind, amount in case.metrics
    ]
    detail = ", ".join([f"{seconds * 1e3:.3g} ms", *(f"{x['rate']:.3g} {x['unit']}" for x in metrics)])
    return Outcome("measured", detail, {"seconds": seconds, "runs": len(times), "metrics": metrics})
