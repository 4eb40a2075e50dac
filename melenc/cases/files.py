"""The two kinds of case file: a list of operators with their tests, and an object of benchmarks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..engine.errors import MelencError
from . import metrics
from .fields import MOST_VALUES, Unsupported, array_of, dtype_of, field, shape_of, within

LARGEST_FILE, DEEPEST = 32 << 20, 32


class Operation(NamedTuple):
    domain: str
    operator: str
    version: int | None  # of the domain's opset
    attributes: dict[str, Any]


class Metric(NamedTuple):
    kind: str
    amount: float  # bytes or operations in one run


@dataclass(frozen=True)
class Case:
    name: str
    operation: Operation
    preset: str


@dataclass(frozen=True)
class Check(Case):
    inputs: list[np.ndarray | None]
    expected: list[np.ndarray | None]


@dataclass(frozen=True)
class Benchmark(Case):
    inputs: dict[str, Callable[[], np.ndarray]]  # made when their turn comes
    output_shapes: list[tuple[int, ...]]
    metrics: list[Metric]


@dataclass(frozen=True)
class Unreadable(Case):
    """A case whose tensors are of a kind that melenc does not have."""

    cause: str


def read_cases(path: Path) -> list[Case]:
    with within(str(path)):
        document = _parse(path)
        if not isinstance(document, list | dict):
            raise MelencError("expected a list of operators with tests, or an object with benchmarks")
        cases = list(_checks(document) if isinstance(document, list) else _benchmarks(document, path.name))
        if not cases:
            raise MelencError("the file has no cases")
        return cases


def _parse(path: Path) -> Any:
    import pyjson5

    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise MelencError(f"the file is larger than the limit of {LARGEST_FILE >> 20} MiB")
        return pyjson5.decode(data.decode("utf-8-sig"), maxdepth=DEEPEST)
    except OSError as error:
        raise MelencError(f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise MelencError(f"not UTF-8 text, at byte {error.start}") from error
    except pyjson5.Json5DecoderException as error:
        raise MelencError(f"not JSON with comments: {error.message}") from error


def _tensor(tensor: Any) -> np.ndarray | None:
    if isinstance(tensor, dict) and tensor.get("data", ()) is None:
        return None
    return array_of(field(tensor, "data", list), shape_of(tensor, "dims"), dtype_of(tensor, "type"))


def _checks(operators: list[Any]) -> Iterator[Case]:
    for index, entry in enumerate(operators):
        with within(f"entry {index}"):
            opset = field(entry, "opset", dict, {})
            attributes = {field(a, "name", str): a.get("data") for a in field(entry, "attributes", list, [])}
            version = field(opset, "version", int) if "version" in opset else None
            operation = Operation(field(opset, "domain", str, ""), field(entry, "operator", str), version, attributes)
            for number, case in enumerate(field(entry, "cases", list)):
                with within(f"case {number}"):
                    name = f"{field(entry, 'name', str, operation.operator)} / {field(case, 'name', str, str(number))}"
                    try:
                        inputs, outputs = (list(map(_tensor, field(case, key, list))) for key in ("inputs", "outputs"))
                    except Unsupported as cause:
                        yield Unreadable(name, operation, "", str(cause))
                        continue
                    if all(output is None for output in outputs):
                        raise MelencError("there is no expected output")
                    yield Check(name, operation, "", inputs, outputs)


def _generated(
    shape: tuple[int, ...], dtype: np.dtype, dist: str, seed: int, scale: float, offset: float
) -> np.ndarray:
    """The files' own generator is unpublished, so only the distribution carries over."""
    rng = np.random.default_rng(seed % 2**64)
    if dist == "empty":
        return np.full(shape, 0, dtype)  # unlike np.zeros, it maps every page
    values = rng.standard_normal(shape, np.float32) if dist == "normal" else rng.random(shape, np.float32)
    return np.asarray(values * scale + offset, dtype)


def _maker(tensor: Any) -> Callable[[], np.ndarray]:
    shape, dtype, data = shape_of(tensor, "shape"), dtype_of(tensor, "dtype"), field(tensor, "data", dict, {})
    kind = field(data, "kind", str) if data else field(tensor, "dist", str, "normal" if dtype.kind == "f" else "empty")
    if kind == "values":
        return array_of(field(data, "values", list), shape, dtype).copy
    if kind not in ("normal", "uniform", "empty", "fillFloat32"):
        raise Unsupported(f"tensors filled by {kind:.40}")
    scale, offset = field(data or tensor, "scale", float, 1.0), field(data or tensor, "offset", float, 0.0)
    return partial(_generated, shape, dtype, kind, field(tensor, "seed", int, 0), scale, offset)


def _benchmarks(document: dict[str, Any], file_name: str) -> Iterator[Case]:
    if "op" not in document and ".bench." not in file_name:
        raise MelencError("no 'op', and the file is not named for one, like ai.onnx.Gelu.bench.json")
    domain, _, operator = field(document, "op", str, file_name.partition(".bench.")[0]).rpartition(".")
    for number, case in enumerate(field(document, "cases", list)):
        with within(f"case {number}"):
            operation = Operation(domain, operator, None, field(case, "attrs", dict, {}))
            head = field(case, "name", str, str(number)), operation, field(case, "preset", str, "")
            inputs, outputs = field(case, "inputs", dict), field(case, "outputs", dict, {})
            shapes = {name: shape_of(tensor, "shape") for name, tensor in (inputs | outputs).items()}
            if sum(math.prod(shape_of(tensor, "shape")) for tensor in inputs.values()) > MOST_VALUES:
                raise MelencError(f"the inputs have more than the limit of {MOST_VALUES} values")
            try:
                makers = {name: _maker(tensor) for name, tensor in inputs.items()}
            except Unsupported as cause:
                yield Unreadable(*head, str(cause))
                continue
            scopes = {"shapes": shapes, "attrs": operation.attributes, "args": field(case, "vars", dict, {})}
            measures = [
                Metric(field(metric, "type", str), metrics.evaluate(field(metric, "value", str), scopes))
                for metric in field(field(case, "bench", dict, {}), "metrics", list, [])
            ]
            yield Benchmark(*head, makers, [shapes[name] for name in outputs], measures)
