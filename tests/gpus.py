"""What the GPU's tests share. Importing it skips a test file where the `cuda` extra is missing."""

import functools

import numpy as np
import pytest

pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")

from melenc import MelencError
from melenc.engine.cuda.gpu import the_gpu
from melenc.engine.cuda.memory import Heap, padded
from melenc.kernels.cuda import ampere, hopper
from melenc.kernels.cuda.layout import FLOAT, HALF, row_bytes

GUARD = 1024


@functools.cache
def why_no_gpu():
    try:
        the_gpu()
    except MelencError as error:
        return str(error)


needs_gpu = pytest.mark.skipif(bool(why_no_gpu()), reason=f"absent hardware: {why_no_gpu()}")
INSTRUCTION_SETS = {"ampere": ampere} | ({} if why_no_gpu() or the_gpu().capability != (9, 0) else {"hopper": hopper})


class GuardedHeap(Heap):
    """Its memory starts as NaN in both float types, and has a band of the same on both sides."""

    def __init__(self):
        super().__init__(the_gpu())
        self._bands = []

    def allocate(self, size):
        start = super().allocate(size + 2 * GUARD)
        self.upload(np.full(size + 2 * GUARD, 255, np.uint8), start)
        self._bands += [start, start + GUARD + size]
        return start + GUARD

    def input(self, values):
        values = np.atleast_2d(values)
        matrix = self.take(*values.shape, FLOAT)
        self.upload(padded(values), matrix.address)
        return matrix

    def output(self, matrix, width):
        for band in self._bands:
            assert (self.download(band, (GUARD,), np.uint8) == 255).all(), "a guard band was written"
        if matrix.format == FLOAT:
            values = self.download(matrix.address, (matrix.rows, matrix.columns))
        else:
            halves = self.download(matrix.address, (matrix.rows, row_bytes(matrix) // 2), np.float16)
            values = np.float64(halves).reshape(matrix.rows, 1 if matrix.format == HALF else 2, -1).sum(1)
        assert not values[:, width:].any(), "the padding is not zero"
        return values[:, :width]
