"""The two operators of a key-value cache, and their meaning in plain NumPy. Callers have checked every shape.

These definitions are the reference, so they share nothing with the kernels.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Scoring(NamedTuple):
    """How products of queries and keys become weights."""

    scale: float
    softcap: float = 0.0
    smooth: bool = False


class Rotary(NamedTuple):
    """Tables of (positions, pairs)."""

    cos: np.ndarray
    sin: np.ndarray
    interleaved: bool


class Row(NamedTuple):
    """One sequence's attention. Arrays are (heads, tokens, head size) views that leave out all padding.

    The new keys and values belong at the end of `keys` and `values`, after the earlier ones.
    """

    queries: np.ndarray
    new_keys: np.ndarray
    new_values: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    out: np.ndarray
    position: int  # of the first query
    first_keys: np.ndarray  # int32: each query sees from this key
    last_keys: np.ndarray  # up to this one
    bias: np.ndarray | None = None  # (heads, queries, keys)
    copies: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # (to, from), for earlier keys and values that lie elsewhere

    @property
    def past(self) -> int:
        return int(self.keys.shape[1] - self.new_keys.shape[1])


class Operators(Protocol):
    """What the reference and the kernels both provide. Results are written into the arrays given."""

    def scatter(self, out: np.ndarray, past: np.ndarray, update: np.ndarray, indices: np.ndarray, axis: int) -> None:
        """out = past, which may be `out` itself; then row b of the update is written from indices[b], wrapping."""

    def attend(self, rows: Sequence[Row], scoring: Scoring, rotary: Rotary | None) -> None:
        """Append each row's new keys and values, then attend."""


class ReferenceOperators:
    def scatter(self, out: np.ndarray, past: np.ndarray, update: np.ndarray, indices: np.ndarray, axis: int) -> None:
        if out is not past:
            out[...] = past
        for cache, new, index in zip(np.moveaxis(out, axis, 1), np.moveaxis(update, axis, 1), indices, strict=True):
            cache[(index + np.arange(len(new))) % len(cache)] = new

    def attend(self, rows: Sequence[Row], scoring: Scoring, rotary: Rotary | None) -> None:
        for row in rows:
            for present, past in row.copies:
                present[...] = past
            row.keys[:, row.past :] = _turned(row.new_keys, row.past, rotary)
            row.values[:, row.past :] = row.new_values
            index, group = np.arange(row.keys.shape[1]), len(row.queries) // len(row.keys)
            hidden = (index < row.first_keys[:, None]) | (index >= row.last_keys[:, None])
            for head, queries in enumerate(_turned(row.queries, row.position, rotary)):
                scores = queries @ row.keys[head // group].astype(np.float64).T * scoring.scale
                if scoring.softcap:
                    scores = scoring.softcap * np.tanh(scores / scoring.softcap)
                scores = np.where(hidden, -np.inf, scores if row.bias is None else scores + row.bias[head])
                row.out[head] = _softmax(scores, scoring.smooth) @ row.values[head // group].astype(np.float64)


def _turned(x: np.ndarray, position: int, rotary: Rotary | None) -> np.ndarray:
    x = x.astype(np.float64)
    if rotary is not None:
        cos, sin = (table[position : position + x.shape[1]] for table in (rotary.cos, rotary.sin))
        pairs = np.arange(2 * cos.shape[1])
        left, right = pairs.reshape(-1, 2).T if rotary.interleaved else pairs.reshape(2, -1)
        x[..., left], x[..., right] = x[..., left] * cos - x[..., right] * sin, x[..., right] * cos + x[..., left] * sin
    return x


def _softmax(scores: np.ndarray, smooth: bool) -> np.ndarray:
    """A smooth softmax has one more score, of 0, whose weight is dropped. A row with no key has no weight."""
    peak = scores.max(-1, keepdims=True, initial=0.0 if smooth else -1e29)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + (np.exp(-peak) if smooth else 0.0)
    return np.asarray(weights / np.maximum(total, np.finfo(np.float64).tiny))
