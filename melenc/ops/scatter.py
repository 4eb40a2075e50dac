"""TensorScatter, as of ONNX opset 24."""

from numbers import Integral
from typing import Any

import numpy as np

from ..arrays import as_array
from ..engine.errors import MelencError
from ..engine.recycling import recycled
from .arguments import apart, counts, operators_for, same_view, shaped, target


def tensor_scatter(
    past: Any,
    update: Any,
    write_indices: Any = None,
    axis: int = -2,
    mode: str = "linear",
    out: np.ndarray | None = None,
    *,
    precision: str = "accurate",
    threads: int | None = None,
) -> np.ndarray:
    """A copy of `past` with `update[b]` written from `write_indices[b]` on, along `axis`.

    In "linear" mode the update must fit, and in "circular" mode it wraps around. `out=past` updates in place.
    """
    operators, past = operators_for(precision, threads), as_array(past, "past")
    if not isinstance(mode, str) or mode not in ("linear", "circular"):
        raise MelencError(f"mode must be 'linear' or 'circular', not {mode!r}")
    if not isinstance(axis, Integral) or not 0 < abs(int(axis)) < past.ndim:
        raise MelencError(f"axis must be one of past's {past.ndim} axes other than the first, not {axis!r}")
    axis = int(axis) % past.ndim
    update = as_array(update, "update")
    if update.dtype.kind == past.dtype.kind and past.dtype.kind in "SU" and update.itemsize < past.itemsize:
        update = update.astype(past.dtype)  # shorter strings
    update = shaped(update, "update", past.dtype, (*past.shape[:axis], None, *past.shape[axis + 1 :]))
    capacity, length = past.shape[axis], update.shape[axis]
    if length > capacity:
        raise MelencError(f"the update has {length} entries on axis {axis}, but the cache holds {capacity}")
    indices = [0] * len(past) if write_indices is None else counts(write_indices, "write_indices", len(past))
    if mode == "linear" and max(indices, default=0) + length > capacity:
        raise MelencError(f"{length} entries at write index {max(indices)} do not fit in a cache of {capacity}")

    present = recycled(past.shape, past.dtype) if out is None else target(out, "out", past.dtype, past.shape)
    if present.size:
        past = present if same_view(past, present) else apart(past, present)
        starts = np.array([index % capacity for index in indices], np.int64)
        operators.scatter(present, past, apart(update, present), starts, axis)
    return present if out is None else out
