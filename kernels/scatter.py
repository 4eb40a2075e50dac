"""Moving bytes: the copy of a cache, and the write of new rows into it. Both serve any dtype."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from .native import Floats, Longs, Pointer, ceil_div, kernel, primitive
from .vector import Emitter

Bytes = Annotated[Any, types.CPointer(types.uint8)]

BYTES_PER_TASK = 1 << 19


@primitive
def _copy(out: types.Type, source: types.Type, count: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, out: ir.Value, source: ir.Value, count: ir.Value) -> None:
        cgutils.raw_memcpy(b, out, source, count, 1)

    return types.void, emit


class Slabs(NamedTuple):
    """A (batch, outer, rows, row) view. The strides count bytes, and each row is contiguous."""

    data: Bytes
    batch_stride: int
    outer_stride: int
    row_stride: int


class Scatter(NamedTuple):
    """out[b, o, (indices[b] + r) % capacity] = update[b, o, r]. With indices of zero it is a plain copy."""

    update: Slabs
    out: Slabs
    indices: Longs
    batch: int
    outer: int
    rows: int
    row_bytes: int
    capacity: int

    @property
    def tasks(self) -> int:
        return ceil_div(self.batch * self.outer * self.rows * self.row_bytes, BYTES_PER_TASK)

    @property
    def scratch_words(self) -> int:
        return 0


def scatter_job(out: np.ndarray, update: np.ndarray, indices: np.ndarray) -> Scatter:
    """The job for two (batch, outer, rows, row) arrays and int64 indices, which are read when it runs."""
    batch, outer, rows, row = update.shape
    source, target = (Slabs(x, *x.strides[:3]) for x in (update, out))
    return Scatter(source, target, indices, batch, outer, rows, row * update.itemsize, out.shape[2])


@kernel
def scatter(jobs: Pointer[Scatter], task: int, scratch: Floats) -> None:
    """A task takes an equal share of the update's bytes, so a shape's oddness costs nothing."""
    update, out, indices, batch, outer, rows, row_bytes, capacity = jobs[0]
    adjoining = update.row_stride == row_bytes and out.row_stride == row_bytes
    done, end = task * BYTES_PER_TASK, min((task + 1) * BYTES_PER_TASK, batch * outer * rows * row_bytes)
    while done < end:
        line, byte = divmod(done, row_bytes)
        slab, row = divmod(line, rows)
        b, o = divmod(slab, outer)
        place = (indices[b] + row) % capacity
        run = min(rows - row, capacity - place) if adjoining else 1
        count = min(run * row_bytes - byte, end - done)
        source = update.data + b * update.batch_stride + o * update.outer_stride + row * update.row_stride
        target = out.data + b * out.batch_stride + o * out.outer_stride + place * out.row_stride
        _copy(target + byte, source + byte, count)
        done += count
