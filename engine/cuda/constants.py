"""A model's constants on the GPU, made once and shared by all programs."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ...kernels.cuda.layout import CHUNK, FLOAT, HALF, SPLIT, Matrix
from ..cpu.constants import not_finite
from ..graph import Node, fingerprint
from ..reference import constant_value
from .memory import Heap, padded

WIDEST_TILE = 192  # a tile reads this many biases, even past the last column


class Weights(NamedTuple):
    matrix: Matrix
    bias: int
    scale: float  # the matrix and the bias were divided by it


def upload_weights(heap: Heap, matrix: np.ndarray, bias: np.ndarray, exact: bool) -> Weights:
    """In fp16, with low parts beside it if it is not exactly that and must be kept `exact`."""
    scale, format = 1.0, HALF
    with np.errstate(over="ignore"):
        halves = padded(matrix, CHUNK, np.float16)
    columns = halves.shape[1]
    if matrix.dtype != np.float16 and not np.array_equal(halves[: len(matrix), : matrix.shape[1]], matrix):
        # The largest weight goes to the top of fp16's range, which keeps the low parts clear of its bottom.
        scale = 2.0 ** max(int(np.frexp(float(np.abs(matrix).max()))[1]) - 15, -40)
        scaled = padded(matrix, CHUNK) / np.float32(scale)
        halves = scaled.astype(np.float16)
        if exact and (low := (scaled - halves).astype(np.float16)).any():
            halves, format = np.hstack([halves, low]), SPLIT
    biases = np.pad(bias.astype(np.float32) / np.float32(scale), (0, WIDEST_TILE + CHUNK))
    return Weights(Matrix(heap.upload(halves), len(halves), columns, format), heap.upload(biases), scale)


def _finite_value(node: Node) -> np.ndarray:
    value = constant_value(node)
    if not np.isfinite(value).all():
        raise not_finite(node)
    return value


class Constants:
    def __init__(self, heap: Heap, exact: bool) -> None:
        self._heap, self._exact = heap, exact
        self._matrices: dict[Hashable, Matrix] = {}
        self._weights: dict[Hashable, Weights] = {}

    def matrix(self, node: Node) -> Matrix:
        key = fingerprint(node)
        if key not in self._matrices:
            values = padded(_finite_value(node))
            self._matrices[key] = Matrix(self._heap.upload(values), len(values), values.shape[1], FLOAT)
        return self._matrices[key]

    def weights(self, weight: Node, bias: Node) -> Weights:
        key = fingerprint(weight), fingerprint(bias)
        if key not in self._weights:
            matrix = _finite_value(weight)
            matrix = matrix.reshape(len(matrix), -1)
            self._weights[key] = upload_weights(self._heap, matrix, _finite_value(bias), self._exact)
        return self._weights[key]
