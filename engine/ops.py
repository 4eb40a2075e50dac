"""The ops of an encoder: each one's shape rule, and its meaning in plain NumPy.

Sequences are (frames, channels). These definitions are the reference, so they share nothing with the kernels.
"""

from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .errors import MelencError
from .graph import op
from .masks import Mask, key_ranges
from .shapes import Shape, concrete, strided


def require(condition: bool, problem: str, *shapes: Shape) -> None:
    if not condition:
        raise MelencError(f"{problem}: " + " and ".join(f"({', '.join(map(str, shape))})" for shape in shapes))


def unchanged(x: Shape, **attrs: Any) -> Shape:
    return x


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    require(all(len(sizes) <= 1 for sizes in columns), "shapes do not broadcast", *shapes)
    return tuple(sizes.pop() if sizes else 1 for sizes in columns)


@op(broadcast)
def add(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(x + y)


def _positions_shape(x: Shape, table: Shape) -> Shape:
    require(len(x) == len(table) == 2 and x[1] == table[1], "the position table does not fit", x, table)
    return x


@op(_positions_shape)
def add_positions(x: np.ndarray, table: np.ndarray) -> np.ndarray:
    return np.asarray(x + table[: len(x)])


@op(unchanged)
def gelu(x: np.ndarray) -> np.ndarray:
    """x Φ(x): the erf form."""
    from scipy.special import ndtr  # SciPy is slow to import, and only the reference needs it

    return np.asarray(x * ndtr(x))


def _norm_shape(x: Shape, gain: Shape, shift: Shape, epsilon: float) -> Shape:
    require(x[-1:] == gain == shift, "a layer norm's parameters do not fit", x, gain, shift)
    return x


@op(_norm_shape)
def layer_norm(x: np.ndarray, gain: np.ndarray, shift: np.ndarray, epsilon: float) -> np.ndarray:
    deviation = x - x.mean(-1, keepdims=True)
    return np.asarray(deviation / np.sqrt(np.square(deviation).mean(-1, keepdims=True) + epsilon) * gain + shift)


def _linear_shape(x: Shape, weight: Shape, bias: Shape) -> Shape:
    require(len(x) == 2 and weight == (*bias, x[1]) and len(bias) == 1, "a linear layer does not fit", x, weight, bias)
    return x[0], weight[0]


@op(_linear_shape)
def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """weight: (out, in)."""
    return np.asarray(x @ weight.T + bias)


def _conv_shape(x: Shape, weight: Shape, bias: Shape, stride: int, padding: tuple[int, int]) -> Shape:
    fits = len(x) == 2 and len(weight) == 3 and weight[2] == x[1] and bias == weight[:1]
    require(fits and stride > 0 and min(padding) >= 0, "a convolution does not fit", x, weight, bias)
    return strided(x[0], sum(padding) - concrete(weight)[1] + stride, stride), weight[0]


@op(_conv_shape)
def conv(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, stride: int, padding: tuple[int, int]) -> np.ndarray:
    """weight: (out, taps, in). `padding` frames of zeros go before and after."""
    windows = sliding_window_view(np.pad(x, (padding, (0, 0))), weight.shape[1], axis=0)[::stride]
    return np.asarray(np.tensordot(windows, weight, axes=((2, 1), (1, 2))) + bias)


def _attention_shape(
    query: Shape, key: Shape, value: Shape, heads: int, scale: float, mask: Mask | None = None
) -> Shape:
    fits = len(query) == 2 and query == key == value and heads > 0 and concrete(query)[1] % heads == 0
    require(fits, f"attention with {heads} heads does not fit", query, key, value)
    return query


@op(_attention_shape)
def attention(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, heads: int, scale: float, mask: Mask | None = None
) -> np.ndarray:
    first, last = key_ranges(mask, len(key))
    hidden = (np.arange(len(key)) < first[:, None]) | (np.arange(len(key)) >= last[:, None]) if mask else None
    results = []
    for q, k, v in zip(*(np.split(x, heads, axis=1) for x in (query, key, value)), strict=True):
        scores = (q * scale) @ k.T
        if hidden is not None:
            scores[hidden] = -np.inf
        scores -= scores.max(-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        results.append(weights @ v / weights.sum(-1, keepdims=True))
    return np.concatenate(results, axis=1)


@op(lambda x, axes: tuple(x[axis] for axis in axes), rearranges=True)
def transpose(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return x.transpose(axes)


def _concat_shape(*parts: Shape, axis: int) -> Shape:
    others = {part[:axis] + part[axis + 1 :] for part in parts}
    fixed = all(0 <= axis < len(part) and isinstance(part[axis], int) for part in parts)
    require(len(others) == 1 and fixed, f"shapes cannot be joined on axis {axis}", *parts)
    return (*parts[0][:axis], sum(cast(int, part[axis]) for part in parts), *parts[0][axis + 1 :])


@op(_concat_shape, rearranges=True)
def concat(*parts: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(parts, axis)
