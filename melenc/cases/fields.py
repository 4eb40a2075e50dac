"""Reading the parts of a case file, which is data from anywhere."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from ..engine.errors import MelencError

MOST_AXES, MOST_VALUES = 16, 2**28  # the second holds for a tensor, and for a benchmark's inputs together
DTYPES = {"bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}

Kind = TypeVar("Kind")
_KIND_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a whole number", float: "a number"}


class Unsupported(Exception):
    """A well-formed case asks for something that melenc does not have."""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where in a file an error lies."""
    try:
        yield
    except MelencError as error:
        raise MelencError(f"{place}: {error}") from None


def field(record: Any, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
    if not isinstance(record, dict):
        raise MelencError(f"expected an object with {key!r}, not {record!r:.40}")
    value = record.get(key, default)
    if kind is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    if not isinstance(value, kind) or isinstance(value, bool):
        raise MelencError(f"{key!r} must be {_KIND_NAMES[kind]}, not {value!r:.40}" if key in record else f"no {key!r}")
    return value


def shape_of(tensor: Any, key: str) -> tuple[int, ...]:
    shape = tuple(field(tensor, key, list))
    if len(shape) > MOST_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise MelencError(f"{key!r} must be up to {MOST_AXES} sizes, not {list(shape)!r:.40}")
    if math.prod(size or 1 for size in shape) > MOST_VALUES:
        raise MelencError(f"a tensor of shape {shape!r:.60} has more than the limit of {MOST_VALUES} values")
    return shape


def dtype_of(tensor: Any, key: str) -> np.dtype:
    name = field(tensor, key, str)
    if name not in DTYPES:
        raise Unsupported(f"tensors of type {name:.40}")
    return np.dtype(name)


def array_of(values: list[Any], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if len(values) != math.prod(shape):
        raise MelencError(f"{len(values)} values do not fill a tensor of shape {shape}")
    if not set(map(type, values)) <= ({int, float} if dtype.kind == "f" else {int, bool}):
        raise MelencError(f"a tensor of {dtype} holds a value of another type")
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise MelencError(f"a tensor holds a value beyond the range of {dtype}") from None
