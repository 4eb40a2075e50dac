"""A model's constants on the GPU, made once and shared by all programs."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ...kernels.cuda.layout import CHUNK, FLOAT, HALF, SPLIT, Matrix
from ..cpu.constants import not_finite
from ..fused import Dense
from ..graph import Node, fingerprint
from ..reference import constant_value
from .memory import Heap, padded
from .ranges import Columns, SharedNorm, columns_of, constant_norm


class Weights(NamedTuple):
    matrix: Matrix
    scale: float  # the matrix was divided by it


class Layer(NamedTuple):
    weights: Weights
    columns: Columns
    bias: int
    bias_after_norm: int  # this and the next are for a product that ends the norm before it
    weight_sums: int


def upload_weights(heap: Heap, matrix: np.ndarray, exact: bool) -> Weights:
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
    return Weights(Matrix(heap.upload(halves), len(halves), columns, format), scale)


def upload_row(heap: Heap, values: np.ndarray) -> int:
    return heap.upload(padded(values))


def upload_layer(heap: Heap, weights: Weights, bias: np.ndarray, columns: Columns) -> Layer:
    rows = (upload_row(heap, row) for row in (bias, columns.offsets, columns.weight_sums))
    return Layer(weights, columns, *rows)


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
        self._layers: dict[Hashable, Layer] = {}
        self._gains: dict[Hashable, int] = {}

    def matrix(self, node: Node) -> Matrix:
        key = fingerprint(node)
        if key not in self._matrices:
            values = padded(_finite_value(node))
            self._matrices[key] = Matrix(self._heap.upload(values), len(values), values.shape[1], FLOAT)
        return self._matrices[key]

    def layer(self, product: Dense) -> Layer:
        """Plans that join a product to different norms, or to none, still share its weights."""
        sources = product.weight, product.bias, *constant_norm(product)
        key = tuple(map(fingerprint, sources))
        if key not in self._layers:
            matrix, bias, *norm = map(_finite_value, sources)
            matrix = matrix.reshape(len(matrix), -1)
            if key[0] not in self._weights:
                self._weights[key[0]] = upload_weights(self._heap, matrix, self._exact)
            self._layers[key] = upload_layer(self._heap, self._weights[key[0]], bias, columns_of(matrix, bias, *norm))
        return self._layers[key]

    def columns(self, product: Dense) -> Columns:
        return self.layer(product).columns

    def gain(self, norm: SharedNorm) -> int:
        key = fingerprint(norm.gain), norm.scale
        if key not in self._gains:
            self._gains[key] = upload_row(self._heap, constant_value(norm.gain).astype(np.float64) * norm.scale)
        return self._gains[key]
