"""How large a plan's values can become, whatever the audio.

A norm's result is bounded, so the weights alone bound all that follows it. That shows by how much to scale a
residual stream so that it fits fp16, and whether a caller can be left before the features are there to be checked.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import ops
from ..fused import Dense, dense, head_size, packed_attention
from ..graph import Node
from ..plan import Plan
from ..reference import constant_value
from ..shapes import concrete

USUAL_INPUT = 16.0  # the bounds hold for inputs within this; a log-mel lies within ±10
LARGEST_OPERAND = 2.0**15  # half of fp16's range, which leaves room for rounding
LARGEST_STREAM = 2.0**22  # scaled down from more than this, a stream's small values would lose bits in fp16
LARGEST_VALUE = 1e15  # float32 can add up the squares
LARGEST_SCORE = 2.0**24  # well beyond it, a score's rounding alone makes its weight overflow
LEVEL_SHARE = 0.8  # of a sum of squares, when the mean is twice the deviation


class Columns(NamedTuple):
    """A product's columns, with the gain and the shift of the norm before it, if there is one, counted in."""

    offsets: np.ndarray
    weight_sums: np.ndarray
    growth: float  # the most by which a column's weights multiply the root mean square of a row
    is_level: bool  # whether the columns have so much in common that a row's mean can dwarf its deviation


def columns_of(matrix: np.ndarray, bias: np.ndarray, *norm: np.ndarray) -> Columns:
    """norm: its gain and its shift."""
    with np.errstate(over="ignore", invalid="ignore"):
        matrix = matrix.astype(np.float32)
        if norm:
            bias = bias + np.einsum("ij,j->i", matrix, norm[1].astype(np.float32))
            matrix *= norm[0].astype(np.float32)
        squares, offsets = np.einsum("ij,ij->i", matrix, matrix), bias.astype(np.float64)
        common = np.square(matrix.mean(axis=0)).sum() + offsets.mean() ** 2
        is_level = bool(common > LEVEL_SHARE * (squares.mean() + np.square(offsets).mean()))
        return Columns(bias, np.einsum("ij->i", matrix), math.sqrt(matrix.shape[1] * float(squares.max())), is_level)


def constant_norm(product: Dense) -> tuple[Node, ...]:
    """The gain and the shift, if the product has a norm and they are constants."""
    parts = product.norm[:2] if product.norm else ()
    return parts if all(part.is_constant for part in parts) else ()


class SharedNorm(NamedTuple):
    """A norm that one product begins and the next ends."""

    reader: Node
    gain: Node
    scale: float  # a power of two on the gain, with which the operand fits fp16


class Ranges:
    """`shared_norms` are listed by their inputs. `is_safe` says that no value can overflow."""

    def __init__(self, plan: Plan, columns: Callable[[Dense], Columns], share_norms: bool) -> None:
        self._columns, self._bounds = columns, dict.fromkeys(plan.graph.inputs.values(), USUAL_INPUT)
        self.shared_norms: dict[Node, SharedNorm] = {}
        self._centred: set[Node] = set()  # the products whose rows keep their deviations when rounded to fp16
        self.is_safe = True
        for node, site, _ in plan.steps:
            if share_norms and node.op is dense:
                product = Dense.of(node)
                if site.block > 0:  # in trained models, sharing the first block's norms can double the error
                    self._share_norm(node, product)
                if not columns(product).is_level and self._is_centred(product.residual):
                    self._centred.add(node)
            self._bounds[node] = self._bound_of_result(node)
            self.is_safe &= self._bounds[node] <= LARGEST_VALUE and self._bound_of_operand(node) <= LARGEST_OPERAND
            if node.op is packed_attention:
                bound = self._bounds[node]
                self.is_safe &= head_size(node) * node.attrs["scale"] * bound * bound <= LARGEST_SCORE

    def bound(self, node: Node) -> float:
        """On the magnitude of the node's values."""
        return float(np.abs(constant_value(node)).max()) if node.is_constant else self._bounds[node]

    def _is_centred(self, residual: Node | None) -> bool:
        if residual is None or not residual.is_constant:
            return residual is None or residual in self._centred
        rows = constant_value(residual).astype(np.float64)
        return bool(np.square(rows.mean(axis=-1)).mean() <= LEVEL_SHARE * np.square(rows).mean())

    def _share_norm(self, node: Node, product: Dense) -> None:
        x, norm = product.x, constant_norm(product)
        if norm and x in self._centred and self.bound(x) <= LARGEST_STREAM:
            peak = max(self.bound(x), LARGEST_OPERAND) * max(self.bound(norm[0]), 2.0**-40)
            self.shared_norms.setdefault(x, SharedNorm(node, norm[0], LARGEST_OPERAND / 2.0 ** math.frexp(peak)[1]))

    def _bound_of_norm(self, gain: Node, shift: Node) -> float:
        return math.sqrt(concrete(gain.shape)[0]) * self.bound(gain) + self.bound(shift)

    def _bound_of_operand(self, node: Node) -> float:
        if node.op is dense and (norm := Dense.of(node).norm):
            return self._bound_of_norm(norm.gain, norm.shift)
        return self.bound(node.inputs[0]) if node.op in (dense, packed_attention) else 0.0

    def _bound_of_result(self, node: Node) -> float:
        """Attention takes means of its values, and GELU makes nothing larger."""
        if node.op is packed_attention:
            return self.bound(node.inputs[0])
        if node.op is ops.layer_norm:
            return self._bound_of_norm(*node.inputs[1:])
        if node.op is not dense:
            return math.inf
        product = Dense.of(node)
        root_mean_square = 1.0 if constant_norm(product) else self._bound_of_operand(node)
        columns = self._columns(product)
        residual = self.bound(product.residual) if product.residual else 0.0
        return columns.growth * root_mean_square + float(np.abs(columns.offsets).max()) + residual
