"""A plain, correct backend in a narrow number format, simulated. Its error sets the tolerance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine import ops
from ..engine.graph import Node
from ..engine.reference import Workers

FLOAT32_BITS = 24


@dataclass(frozen=True)
class Format:
    """Every op sums in float32, and its operands and its result are rounded."""

    bits: int  # significant bits. The range is not narrowed: an overflow is a fault, and must widen no tolerance.
    margin: float  # how many times the simulation's error a correct backend may have in its median frame
    int8_products: bool = False

    def rounded(self, x: np.ndarray) -> np.ndarray:
        if self.bits == FLOAT32_BITS or x.dtype.kind in "biu":
            return x
        # Veltkamp's splitting: several times faster than NumPy's conversion to float16 and back.
        x = x.astype(np.float32, copy=False)
        high: np.ndarray = x * np.float32(2 ** (FLOAT32_BITS - self.bits) + 1)
        high -= high - x
        return high

    def unrounded(self, x: np.ndarray) -> np.ndarray:
        """A wider value that would round to about `x`."""
        noise = np.random.default_rng(0).random(x.shape, np.float32) - np.float32(0.5)
        return np.asarray(x + x * noise * np.float32(1.5 * 2.0**-self.bits))

    def simulate(self, team: Workers, node: Node, arguments: Sequence[np.ndarray]) -> np.ndarray:
        if node.is_constant or node.op.rearranges:
            return team.apply(node, arguments)
        # What an op computed is rounded already.
        operands = [
            self.rounded(x) if source.is_constant or source.op.rearranges or not source.inputs else x
            for source, x in zip(node.inputs, arguments, strict=True)
        ]
        if self.int8_products and node.op in (ops.linear, ops.conv):
            operands[:2] = map(int8_rows, operands[:2])
        if node.op is ops.attention and not node.attrs.get("mask"):
            query, key, value = (x.astype(np.float32, copy=False) for x in operands)
            return team.by_rows(lambda rows: self._attention(node, rows, key, value), query)
        return self.rounded(team.apply(node, operands, np.float32))

    def _attention(self, node: Node, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Unfused attention, which also rounds its scores and its weights."""
        results = []
        for q, k, v in zip(*(np.split(x, node.attrs["heads"], axis=1) for x in (query, key, value)), strict=True):
            scores = self.rounded((q * np.float32(node.attrs["scale"])) @ k.T)
            scores -= scores.max(-1, keepdims=True)
            weights = np.exp(scores, out=scores)
            weights /= weights.sum(-1, keepdims=True)
            results.append(self.rounded(weights) @ v)
        return self.rounded(np.concatenate(results, axis=1))


def int8_rows(x: np.ndarray) -> np.ndarray:
    """Symmetric int8 with one scale for each frame, or for each of a weight's output channels."""
    peaks = np.abs(x).max(tuple(range(1, x.ndim)), keepdims=True).astype(np.float32)
    steps = np.maximum(peaks / 127, np.finfo(np.float32).tiny)
    return np.asarray(np.rint(x / steps) * steps)


FORMATS = {
    # Most of float32's error is in its sums, and the order of summing is the backend's to choose.
    "float32": Format(FLOAT32_BITS, margin=8),
    "float16": Format(11, margin=2),
    "bfloat16": Format(8, margin=2),
    "int8": Format(8, margin=2, int8_products=True),
}
