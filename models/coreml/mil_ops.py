"""MIL's ops in terms of the engine's. Meanings and defaults are those that coremltools documents."""

import math
import re
from collections.abc import Mapping
from functools import partial
from itertools import accumulate

import numpy as np

from ...engine import ops
from ...engine import tensor_ops as t
from ...engine.errors import MelencError
from ...engine.graph import Node, Op, constant
from ...engine.shapes import concrete
from ...engine.tensor_ops import Padding, Sizes, reshaped
from ...engine.views import last_two_swapped, transposed
from .arguments import Arguments, Lower
from .constant_ops import CONSTANT_OPS
from .syntax import ELEMENTS

GELUS = {"EXACT": ops.gelu, "TANH_APPROXIMATION": t.gelu_tanh, "SIGMOID_APPROXIMATION": t.gelu_sigmoid}
PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
UNARY = {"exp": t.exp, "relu": t.relu, "sigmoid": t.sigmoid, "sqrt": t.sqrt, "square": t.square, "tanh": t.tanh}
BINARY = {"add": ops.add, "sub": t.subtract, "mul": t.multiply, "real_div": t.divide}
BINARY |= {"maximum": t.maximum, "minimum": t.minimum}


def _input(a: Arguments) -> tuple[Node, Sizes]:
    x = a.tensor("x")
    return x, concrete(x.shape)


def _plus_epsilon(a: Arguments, x: Node, default: float) -> Node:
    return ops.add(x, constant(np.array(a.number("epsilon", default))))


def _along(a: Arguments, key: str, shape: Sizes, axes: Sizes) -> Node:
    """An argument that has a tensor's sizes on some axes, shaped to broadcast against it."""
    value = a.tensor(key)
    ops.require(value.shape == tuple(shape[axis] for axis in sorted(axes)), f"{key} does not fit", value.shape, shape)
    return reshaped(value, *(size if axis in axes else 1 for axis, size in enumerate(shape)))


def _with_bias(a: Arguments, y: Node, axis: int) -> Node:
    return ops.add(y, _along(a, "bias", concrete(y.shape), (axis,))) if "bias" in a else y


def _without(x: Node, axes: Sizes) -> Node:
    return reshaped(x, *(size for axis, size in enumerate(concrete(x.shape)) if axis not in axes))


def _pairs(numbers: Sizes) -> Padding:
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def cast(a: Arguments) -> Node:
    """Floats keep the engine's precision, whatever their declared type. Lowering truncates every integer result."""
    x, element = a.tensor("x"), a.text("dtype", choices=ELEMENTS)
    if a.results[0].element != element:
        raise MelencError(f"the result is declared as {a.results[0].element}, not {element}")
    return t.is_nonzero(x) if element == "bool" else x


def conv(a: Arguments) -> Node:
    (x, shape), weight = _input(a), a.tensor("weight")
    rank = len(shape) - 2
    ops.require(1 <= rank <= 3 and len(weight.shape) == len(shape), "a convolution does not fit", shape, weight.shape)
    strides, dilations = a.integers("strides", (1,) * rank), a.integers("dilations", (1,) * rank)
    kind = a.text("pad_type", "valid", ("valid", "custom", "same", "same_lower"))
    custom = a.integers("pad", (0,) * 2 * rank)
    padding = _pairs(custom if kind == "custom" else (0,) * 2 * rank)
    if kind.startswith("same") and min(strides) > 0:
        geometry = zip(shape[2:], concrete(weight.shape)[2:], strides, dilations, strict=True)
        totals = [max(0, (taps - 1) * dilation - (size - 1) % stride) for size, taps, stride, dilation in geometry]
        padding = tuple((n // 2, n - n // 2) if kind == "same" else (n - n // 2, n // 2) for n in totals)
    y = t.convolve(x, weight, strides=strides, dilations=dilations, padding=padding, groups=a.integer("groups", 1))
    return _with_bias(a, y, 1)


def _product(x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False) -> Node:
    """As `numpy.matmul`. A vector is not transposed."""
    if len(y.shape) == 1:
        column = _product(x, reshaped(y, *concrete(y.shape), 1), transpose_x)
        return _without(column, (len(column.shape) - 1,))
    if len(x.shape) == 1:
        row = _product(reshaped(x, 1, *concrete(x.shape)), y, False, transpose_y)
        return _without(row, (len(row.shape) - 2,))
    ops.require(bool(x.shape and y.shape), "scalars are not matrices", x.shape, y.shape)
    pairs = (x, transpose_x), (y, transpose_y)
    return t.matmul(*(transposed(node, last_two_swapped(len(node.shape))) if swap else node for node, swap in pairs))


def linear(a: Arguments) -> Node:
    x, weight = a.tensor("x"), a.tensor("weight")
    ops.require(len(weight.shape) == 2, "the weight must be a matrix", weight.shape)
    return _with_bias(a, _product(x, weight, transpose_y=True), len(x.shape) - 1)


def einsum(a: Arguments) -> Node:
    """Two operands and one summed axis, which covers the equations that Core ML accepts."""
    values, equation = a.tensors("values"), a.text("equation")
    x, y, out = match.groups() if (match := re.fullmatch(r"(\w+),(\w+)->(\w+)", equation)) else ("", "", "")
    batch = [axis for axis in out if axis in x and axis in y]
    row, summed = [axis for axis in x if axis not in y], [axis for axis in x if axis in y and axis not in out]
    column = [axis for axis in y if axis not in x]
    is_product = len(row) == len(summed) == len(column) == 1 and sorted(out) == sorted({*batch, *row, *column})
    if not is_product or [len(value.shape) for value in values] != [len(x), len(y)] or {len(x), len(y)} != {len(out)}:
        raise MelencError(f"the equation {equation[:40]!r} is not a product of these two tensors' matrices")
    left = transposed(values[0], tuple(map(x.index, batch + row + summed)))
    right = transposed(values[1], tuple(map(y.index, batch + summed + column)))
    return transposed(t.matmul(left, right), tuple(map((batch + row + column).index, out)))


def scaled_dot_product_attention(a: Arguments) -> Node:
    query = a.tensor("query")
    scores = _product(query, a.tensor("key"), transpose_y=True)
    scores = t.multiply(scores, constant(np.array(concrete(query.shape)[-1] ** -0.5)))
    if "attn_mask" in a:
        mask = a.tensor("attn_mask")
        scores = ops.add(scores, t.log(t.is_nonzero(mask)) if a.element("attn_mask") == "bool" else mask)
    ops.require(len(scores.shape) >= 2, "attention needs matrices", query.shape)
    return _product(t.softmax(scores, axis=len(scores.shape) - 1), a.tensor("value"))


def softmax(a: Arguments) -> Node:
    x, shape = _input(a)
    return t.softmax(x, axis=a.axis("axis", len(shape), -1))


def layer_norm(a: Arguments) -> Node:
    x, shape = _input(a)
    axes = a.axes("axes", len(shape), tuple(range(len(shape))))
    y = t.normalize(x, axes=axes, epsilon=a.number("epsilon", 1e-5))
    y = t.multiply(y, _along(a, "gamma", shape, axes)) if "gamma" in a else y
    return ops.add(y, _along(a, "beta", shape, axes)) if "beta" in a else y


def batch_norm(a: Arguments) -> Node:
    x, shape = _input(a)
    ops.require(len(shape) >= 2, "there is no axis of channels", shape)
    gain = t.rsqrt(_plus_epsilon(a, _along(a, "variance", shape, (1,)), 1e-5))
    gain = t.multiply(gain, _along(a, "gamma", shape, (1,))) if "gamma" in a else gain
    beta = _along(a, "beta", shape, (1,)) if "beta" in a else constant(np.zeros(()))
    return ops.add(t.multiply(x, gain), t.subtract(beta, t.multiply(_along(a, "mean", shape, (1,)), gain)))


def reduction(op: Op, a: Arguments) -> Node:
    x, shape = _input(a)
    axes = tuple(sorted(a.axes("axes", len(shape), tuple(range(len(shape))))))
    return op(x, axes=axes) if a.flag("keep_dims") else _without(op(x, axes=axes), axes)


def reshape(a: Arguments) -> Node:
    (x, old), shape = _input(a), a.integers("shape")
    ops.require(len(shape) == len(a.results[0].shape), f"a shape of {len(shape)} axes is not the result's", old)
    if len(shape) == len(old):
        shape = tuple(size or kept for size, kept in zip(shape, old, strict=True))
    if shape.count(-1) == 1 and 0 not in shape:
        shape = tuple(math.prod(old) // -math.prod(shape) if size == -1 else size for size in shape)
    return reshaped(x, *shape)


def expand_dims(a: Arguments) -> Node:
    x, shape = _input(a)
    rank, sizes = len(shape) + len(a.integers("axes")), iter(shape)
    axes = set(a.axes("axes", rank))
    return reshaped(x, *(1 if axis in axes else next(sizes) for axis in range(rank)))


def squeeze(a: Arguments) -> Node:
    x, shape = _input(a)
    return _without(x, tuple(axis for axis in a.axes("axes", len(shape), tuple(range(len(shape)))) if shape[axis] == 1))


def transpose(a: Arguments) -> Node:
    x, shape = _input(a)
    a.integers("perm", length=len(shape))
    return transposed(x, a.axes("perm", len(shape)))


def concat(a: Arguments) -> Node:
    parts = a.tensors("values")
    shape = concrete(parts[0].shape)
    axis = a.axis("axis", len(shape))
    joined = ops.concat(*parts, axis=axis)
    if not a.flag("interleave"):
        return joined
    stacked = [reshaped(part, *shape[: axis + 1], 1, *shape[axis + 1 :]) for part in parts]
    return reshaped(ops.concat(*stacked, axis=axis + 1), *concrete(joined.shape))


def split(a: Arguments) -> list[Node]:
    x, shape = _input(a)
    axis, count = a.axis("axis", len(shape)), len(a.results)
    sizes = a.integers("split_sizes", (shape[axis] // count,) * count)
    if a.integer("num_splits", count) != count or min(sizes) < 1 or sum(sizes) != shape[axis]:
        raise MelencError(f"axis {axis} of {shape} cannot be split into these {count} results")
    whole = tuple(map(range, shape))
    parts = (range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
    return [t.slice_(x, ranges=(*whole[:axis], part, *whole[axis + 1 :])) for part in parts]


def slice_by_index(a: Arguments) -> Node:
    x, shape = _input(a)
    rank = len(shape)
    begin, end = a.integers("begin", length=rank), a.integers("end", length=rank)
    strides = a.integers("stride", (1,) * rank)
    from_start, to_end, squeezed = (a.flags(key, rank) for key in ("begin_mask", "end_mask", "squeeze_mask"))
    ops.require(len(strides) == rank and 0 not in strides, "each axis needs a stride other than 0", shape)
    ranges = []
    for axis, size in enumerate(shape):
        first, last = None if from_start[axis] else begin[axis], None if to_end[axis] else end[axis]
        ranges.append(range(size)[first:][:1] if squeezed[axis] else range(size)[first : last : strides[axis]])
    return _without(t.slice_(x, ranges=tuple(ranges)), tuple(axis for axis in range(rank) if squeezed[axis]))


def slice_by_size(a: Arguments) -> Node:
    x, shape = _input(a)
    bounds = zip(shape, a.integers("begin", length=len(shape)), a.integers("size", length=len(shape)), strict=True)
    return t.slice_(x, ranges=tuple(range(n)[first:][: None if size == -1 else size] for n, first, size in bounds))


def pad(a: Arguments) -> Node:
    (x, shape), amounts = _input(a), a.integers("pad")
    ops.require(len(amounts) in range(2, 2 * len(shape) + 1, 2), f"{len(amounts)} amounts of padding do not fit", shape)
    padding = _pairs((0,) * (2 * len(shape) - len(amounts)) + amounts)
    mode = PAD_MODES[a.text("mode", "constant", PAD_MODES)]
    return t.pad(x, padding=padding, mode=mode, value=a.number("constant_val", 0))


def _elementwise(op: Op, keys: str, a: Arguments) -> Node:
    return op(*map(a.tensor, keys))


MIL_OPS: Mapping[str, Lower] = {
    **CONSTANT_OPS,
    **{name: partial(_elementwise, op, "x") for name, op in UNARY.items()},
    **{name: partial(_elementwise, op, "xy") for name, op in BINARY.items()},
    **{op.name: partial(reduction, op) for op in (t.reduce_max, t.reduce_mean, t.reduce_min, t.reduce_sum)},
    **{f.__name__: f for f in (batch_norm, cast, conv, einsum, layer_norm, linear, scaled_dot_product_attention)},
    **{f.__name__: f for f in (concat, expand_dims, pad, reshape, slice_by_index, slice_by_size, softmax, squeeze)},
    "gelu": lambda a: GELUS[a.text("mode", "EXACT", GELUS)](a.tensor("x")),
    "identity": lambda a: a.tensor("x"),
    "log": lambda a: t.log(_plus_epsilon(a, a.tensor("x"), 1e-45)),
    "matmul": lambda a: _product(a.tensor("x"), a.tensor("y"), a.flag("transpose_x"), a.flag("transpose_y")),
    "rsqrt": lambda a: t.rsqrt(_plus_epsilon(a, a.tensor("x"), 1e-12)),
    "split": split,
    "transpose": transpose,
}
