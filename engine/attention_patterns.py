"""Recognising attention in any spelling, from which elements of the queries, keys and values meet.

However a graph slices, transposes and chunks them, `softmax(q · k) · v` for one head and some queries is a view of
the whole attention's result. The concatenations that follow join such views, and give the whole only if nothing is
missing, repeated or out of place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from . import ops, tensor_ops
from .graph import Node
from .shapes import concrete
from .tensor_ops import Sizes
from .views import View, last_two_swapped


class Scores(NamedTuple):
    """`factor` times the dot products of `size` channels, which start at each element of `query` and of `key`.

    Until a softmax on `key_axis` tells them apart, the two may be the other way round.
    """

    query: View
    key: View
    size: int
    factor: float = 1.0
    key_axis: int | None = None

    @staticmethod
    def of(x: View, y: View) -> "Scores | None":
        """x @ y, if it sums over adjacent channels of two sequences of one shape."""
        fits = len(x.base.shape) == 2 and x.base.shape == y.base.shape and x.shape[:-2] == y.shape[:-2]
        if not fits or x.strides[-1] != 1 or y.strides[-2] != 1:
            return None
        shape = *x.shape[:-1], y.shape[-1]
        query = View(x.base, shape, (*x.strides[:-1], 0), x.offset)
        return Scores(query, View(y.base, shape, (*y.strides[:-2], 0, y.strides[-1]), y.offset), x.shape[-1])

    def transposed(self, axes: Sizes) -> "Scores":
        key_axis = None if self.key_axis is None else axes.index(self.key_axis)
        return Scores(self.query.transposed(axes), self.key.transposed(axes), self.size, self.factor, key_axis)

    def scaled(self, factor: float) -> "Scores | None":
        return self._replace(factor=self.factor * factor) if self.key_axis is None else None

    def softmax(self, axis: int) -> "Scores | None":
        for query, key in (self.query, self.key), (self.key, self.query):
            if self.key_axis is None and not query.strides[axis] and _spans_time(key, axis):
                return Scores(query, key, self.size, self.factor, axis)
        return None


def _spans_time(view: View, axis: int) -> bool:
    return (view.shape[axis], view.strides[axis]) == view.base.shape


def _unscaled(x: Node) -> tuple[Node, float]:
    return (x.inputs[0], x.attrs["factor"]) if x.op is tensor_ops.scale else (x, 1.0)


def attended(x: View | Scores, y: View | Scores, make: Callable[..., Node]) -> View | None:
    """x @ y as a view of an attention node, if one holds a head's weights and the other that head's values."""
    if isinstance(x, View) and isinstance(y, Scores) and len(x.shape) == len(y.key.shape):
        swap = last_two_swapped(len(x.shape))
        result = attended(y.transposed(swap), x.transposed(swap), make)
        return result and result.transposed(swap)
    if not isinstance(x, Scores) or not isinstance(y, View) or x.key_axis != len(y.shape) - 1:
        return None
    query, key, value = x.query, x.key, y
    if value.base.shape != key.base.shape or value.shape != (*key.shape[:-2], key.shape[-1], x.size):
        return None
    width = concrete(key.base.shape)[1]
    # The channels that each of the three starts at, and moves by along the other axes, must be the same whole heads.
    heads = key.offset, *key.strides[:-1]
    same_heads = (
        heads == tuple(step % width for step in (query.offset, *query.strides[:-1]))
        and heads == (value.offset, *value.strides[:-2], 0)
        and not any(step % x.size for step in (width, *heads))
    )
    (queries, query_factor), (keys, key_factor) = _unscaled(query.base), _unscaled(key.base)
    factor = x.factor * query_factor * key_factor
    if not same_heads or value.strides[-2:] != (width, 1) or not 0 < factor < math.inf:
        return None
    attention = make(ops.attention, queries, keys, value.base, heads=width // x.size, scale=factor)
    return View(attention, (*query.shape[:-1], x.size), (*query.strides[:-1], 1), query.offset)
