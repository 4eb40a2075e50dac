"""General tensor ops, of any rank, in which a foreign graph is first written down. They have no kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .graph import Node, Op, op
from .ops import broadcast, require, unchanged
from .shapes import Shape, concrete

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]  # (before, after) for each axis


def _elementwise(name: str, function: Callable[..., Any]) -> Op:
    return Op(name, lambda *arrays: np.asarray(function(*arrays)), broadcast)


subtract = _elementwise("subtract", np.subtract)
multiply = _elementwise("multiply", np.multiply)
divide = _elementwise("divide", np.divide)
maximum = _elementwise("maximum", np.maximum)
minimum = _elementwise("minimum", np.minimum)
square = _elementwise("square", np.square)
sqrt = _elementwise("sqrt", np.sqrt)
rsqrt = _elementwise("rsqrt", lambda x: 1 / np.sqrt(x))
log = _elementwise("log", np.log)
exp = _elementwise("exp", np.exp)
tanh = _elementwise("tanh", np.tanh)
truncate = _elementwise("truncate", np.trunc)
is_nonzero = _elementwise("is_nonzero", lambda x: (x != 0) * 1.0)
relu = _elementwise("relu", lambda x: np.maximum(x, 0))
sigmoid = _elementwise("sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)))
gelu_tanh = _elementwise("gelu_tanh", lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
gelu_sigmoid = _elementwise("gelu_sigmoid", lambda x: x * sigmoid.evaluate(1.702 * x))


@op(unchanged)
def scale(x: np.ndarray, factor: float) -> np.ndarray:
    return np.asarray(x * factor)


def _reduction(name: str, function: Callable[..., Any]) -> Op:
    """The reduced axes stay, with size 1."""
    return Op(
        name,
        lambda x, axes: np.asarray(function(x, axes, keepdims=True)),
        lambda x, axes: tuple(1 if axis in axes else size for axis, size in enumerate(x)),
    )


reduce_mean = _reduction("reduce_mean", np.mean)
reduce_sum = _reduction("reduce_sum", np.sum)
reduce_max = _reduction("reduce_max", np.max)
reduce_min = _reduction("reduce_min", np.min)


@op(unchanged)
def normalize(x: np.ndarray, axes: Sizes, epsilon: float) -> np.ndarray:
    """A layer norm without gain or shift."""
    return np.asarray((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon))


@op(unchanged)
def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def _matmul_shape(x: Shape, y: Shape) -> Shape:
    require(min(len(x), len(y)) >= 2 and x[-1] == y[-2], "matrices cannot be multiplied", x, y)
    return *(x[:-2] if x[:-2] == y[:-2] else broadcast(x[:-2], y[:-2])), x[-2], y[-1]


@op(_matmul_shape)
def matmul(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(x @ y)


def _convolve_shape(x: Shape, weight: Shape, strides: Sizes, dilations: Sizes, padding: Padding, groups: int) -> Shape:
    (batch, channels, *lengths), (out, per_group, *taps) = concrete(x), concrete(weight)
    fits = len(lengths) == len(taps) and min(*strides, *dilations, groups) > 0 and min(map(min, padding)) >= 0
    require(fits and channels == per_group * groups and out % groups == 0, "a convolution does not fit", x, weight)
    spare = [n + sum(pad) - (k - 1) * d - 1 for n, pad, k, d in zip(lengths, padding, taps, dilations, strict=True)]
    require(min(spare) >= 0, "a convolution is wider than its input", x, weight)
    return batch, out, *(n // stride + 1 for n, stride in zip(spare, strides, strict=True))


@op(_convolve_shape)
def convolve(
    x: np.ndarray, weight: np.ndarray, strides: Sizes, dilations: Sizes, padding: Padding, groups: int
) -> np.ndarray:
    """x: (batch, in, *lengths). weight: (out, in / groups, *taps)."""
    rank = len(strides)
    spatial, taps = tuple(range(2, 2 + rank)), tuple(range(2 + rank, 2 + 2 * rank))
    spans = tuple((size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True))
    windows = sliding_window_view(np.pad(x, ((0, 0), (0, 0), *padding)), spans, spatial)
    windows = windows[:, :, *(slice(None, None, step) for step in strides + dilations)]
    results = [
        np.tensordot(filters, part, ((1, *spatial), (1, *taps)))
        for filters, part in zip(np.split(weight, groups), np.split(windows, groups, axis=1), strict=True)
    ]
    return np.concatenate(results).swapaxes(0, 1)


def _reshape_shape(x: Shape, shape: Sizes) -> Shape:
    require(min(shape, default=1) >= 0 and math.prod(concrete(x)) == math.prod(shape), "cannot reshape", x, shape)
    return shape


@op(_reshape_shape, rearranges=True)
def reshape(x: np.ndarray, shape: Sizes) -> np.ndarray:
    return x.reshape(shape)


def reshaped(x: Node, *shape: int) -> Node:
    return x if x.shape == shape else reshape(x, shape=shape)


@op(lambda x, ranges: tuple(map(len, ranges)), rearranges=True)
def slice_(x: np.ndarray, ranges: tuple[range, ...]) -> np.ndarray:
    """`ranges` holds the indices kept on each axis."""
    return x[..., *(slice(kept.start, None if kept.stop < 0 else kept.stop, kept.step) for kept in ranges)]


def _pad_shape(x: Shape, padding: Padding, mode: str, value: float) -> Shape:
    pairs = list(zip(concrete(x), padding, strict=True))
    fits = all(min(pad) >= 0 and (mode != "reflect" or max(pad) < size) for size, pad in pairs)
    require(fits, f"a padding of {padding} does not fit", x)
    return tuple(size + sum(pad) for size, pad in pairs)


@op(_pad_shape)
def pad(x: np.ndarray, padding: Padding, mode: Any, value: float) -> np.ndarray:
    """`mode` is NumPy's."""
    return np.pad(x, padding, constant_values=value) if mode == "constant" else np.pad(x, padding, mode)
