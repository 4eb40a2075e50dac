"""Attention masks. Each lets a frame see one unbroken range of keys, so kernels can skip the rest."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from .errors import MelencError


@dataclass(frozen=True)
class Blocks:
    """Block-causal attention: a frame sees its own block of `size` output frames and `left` blocks before it.

    `left=None` is all of them, and `left=0` is block-diagonal.
    """

    size: int
    left: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.size, Integral) or self.size < 1:
            raise MelencError(f"a block's size must be a positive whole number, not {self.size!r}")
        if self.left is not None and (not isinstance(self.left, Integral) or self.left < 0):
            raise MelencError(f"left must be None or a whole number of blocks, not {self.left!r}")

    def key_ranges(self, frames: int) -> tuple[np.ndarray, np.ndarray]:
        size, left = min(self.size, frames), frames if self.left is None else min(self.left, frames)
        block = np.arange(frames) // size
        return np.maximum(block - left, 0) * size, np.minimum((block + 1) * size, frames)


@dataclass(frozen=True)
class FirstKeys:
    """A key mask: every frame, padding included, sees the first `count` frames only."""

    count: int

    def key_ranges(self, frames: int) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(frames, int), np.full(frames, np.clip(self.count, 1, frames))


Mask = Blocks | FirstKeys


def key_ranges(mask: Mask | None, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """For each query, its first key and the one after its last."""
    first, last = (mask or FirstKeys(frames)).key_ranges(frames)
    return first.astype(np.int32), last.astype(np.int32)
