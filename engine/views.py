"""Layout as arithmetic: a tensor that only rearranges another is an offset and strides into it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from . import ops
from .graph import Node
from .shapes import concrete
from .tensor_ops import Sizes, reshaped


def inverse(order: Sequence[int]) -> Sizes:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def moved_last(axis: int, rank: int) -> Sizes:
    return *(other for other in range(rank) if other != axis), axis


def last_two_swapped(rank: int) -> Sizes:
    return *range(rank - 2), rank - 1, rank - 2


def transposed(x: Node, axes: Sizes) -> Node:
    return x if axes == tuple(range(len(axes))) else ops.transpose(x, axes=axes)


def _row_major(shape: Sizes) -> Sizes:
    return tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))


class View(NamedTuple):
    """Element `index` is element `offset + index · strides` of `base`, flattened. An axis of size 1 has stride 0."""

    base: Node
    shape: Sizes
    strides: Sizes
    offset: int = 0

    @staticmethod
    def of(base: Node, shape: Sizes | None = None) -> "View":
        """All of `base` in its own order, perhaps under another shape."""
        shape = concrete(base.shape) if shape is None else shape
        return View(base, shape, _row_major(shape))

    def transposed(self, axes: Sizes) -> "View":
        shape, strides = tuple([self.shape[axis] for axis in axes]), tuple([self.strides[axis] for axis in axes])
        return View(self.base, shape, strides, self.offset)

    def sliced(self, ranges: Sequence[range]) -> "View | None":
        if any(kept.step < 0 for kept in ranges):
            return None
        pairs = list(zip(ranges, self.strides, strict=True))
        strides = tuple(kept.step * stride if len(kept) > 1 else 0 for kept, stride in pairs)
        offset = self.offset + sum(kept.start * stride for kept, stride in pairs)
        return View(self.base, tuple(map(len, ranges)), strides, offset)

    def reshaped(self, shape: Sizes) -> "View | None":
        runs: list[tuple[int, int]] = []  # (size, stride) of each stretch of axes that step evenly through the base
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size > 1:
                runs.append((size, stride))
        strides = [0] * len(shape)
        for axis in (axis for axis in reversed(range(len(shape))) if shape[axis] > 1):
            size, strides[axis] = runs.pop()
            if size % shape[axis]:
                return None
            if size > shape[axis]:
                runs.append((size // shape[axis], strides[axis] * shape[axis]))
        return View(self.base, shape, tuple(strides), self.offset)

    @staticmethod
    def joined(parts: Sequence["View"], axis: int) -> "View | None":
        """The concatenation, if each part starts where the one before it ends."""
        first = parts[0]
        step = max(part.strides[axis] for part in parts) or parts[min(1, len(parts) - 1)].offset - first.offset
        before, after, size = first.strides[:axis], first.strides[axis + 1 :], 0
        for part in parts:
            strides = *before, step if part.shape[axis] > 1 else 0, *after
            if step <= 0 or part != View(first.base, part.shape, strides, first.offset + size * step):
                return None
            size += part.shape[axis]
        return View(
            first.base, (*first.shape[:axis], size, *first.shape[axis + 1 :]), (*before, step, *after), first.offset
        )

    def order(self) -> Sizes | None:
        """If the view holds each element of the base once: its axes, from the base's slowest to its fastest."""
        if self.offset or math.prod(self.shape) != math.prod(concrete(self.base.shape)):
            return None
        order = tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))
        ordered = self.transposed(order)
        return order if ordered.strides == _row_major(ordered.shape) else None

    def whole(self) -> Node | None:
        """The view as a node, if it holds each element of the base once."""
        if self == View.of(self.base, self.shape) and self.order() is not None:
            return reshaped(self.base, *self.shape)
        if (order := self.order()) is None:
            return None
        return transposed(reshaped(self.base, *self.transposed(order).shape), inverse(order))

    def matrix_order(self) -> Sizes | None:
        """The same, if also the base is a matrix and its two axes are the view's only ones longer than 1."""
        order = self.order()
        return order if order and len(order) > 1 and self.transposed(order).shape[:2] == self.base.shape else None
