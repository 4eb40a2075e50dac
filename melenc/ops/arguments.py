"""Checks that the operators share."""

from typing import Any

import numpy as np

from ..arrays import as_array
from ..engine.caching import Operators, ReferenceOperators
from ..engine.errors import MelencError
from ..engine.runtime import check_options, default_threads

Pattern = tuple[int | None, ...]  # a shape in which None stands for any size


def operators_for(precision: str, threads: int | None) -> Operators:
    check_options(precision, "cpu", threads)
    if precision == "reference":
        return ReferenceOperators()
    from ..engine.cpu.caching import KernelOperators  # Numba is slow to import

    return KernelOperators(int(threads or default_threads()))


def shaped(value: Any, name: str, dtype: np.dtype | None, pattern: Pattern) -> np.ndarray:
    if value is None:
        raise MelencError(f"{name} is missing")
    array = as_array(value, name)
    fits = all(size in (None, actual) for size, actual in zip(pattern, array.shape, strict=False))
    if array.ndim != len(pattern) or not fits:
        expected = ", ".join("n" if size is None else str(size) for size in pattern)
        raise MelencError(f"{name} has shape {array.shape}, not ({expected})")
    if dtype is not None and array.dtype != dtype:
        raise MelencError(f"{name} must be {dtype} like the other arrays, not {array.dtype}")
    return array


def counts(value: Any, name: str, size: int) -> list[int]:
    """`size` whole numbers, none negative, as Python's own: sums of them cannot overflow."""
    array = as_array(value, name)
    if array.shape not in ((size,), (size, 1), *([()] if size == 1 else [])) or (size and array.dtype.kind not in "iu"):
        raise MelencError(f"{name} must be {size} whole numbers, not {array.dtype} of shape {array.shape}")
    numbers: list[int] = array.ravel().tolist()
    if min(numbers, default=0) < 0:
        raise MelencError(f"{name} must not be negative, but holds {min(numbers)}")
    return numbers


def target(out: Any, name: str, dtype: np.dtype, pattern: Pattern) -> np.ndarray:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise MelencError(f"{name} must be a writable NumPy array")
    return shaped(out, name, dtype, pattern)


def same_view(x: np.ndarray, y: np.ndarray) -> bool:
    return x is y or (x.ctypes.data, x.shape, x.strides) == (y.ctypes.data, y.shape, y.strides)


def apart(source: np.ndarray, *targets: np.ndarray) -> np.ndarray:
    """The source, copied if writing to a target could change it."""
    return source.copy() if any(np.may_share_memory(source, x) for x in targets) else source
