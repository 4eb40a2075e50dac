"""Aligned arrays, and the arena from which a program takes its intermediate values."""

import bisect
import mmap
from contextlib import suppress

import numpy as np

from ...kernels.memory import LINE
from ...kernels.native import round_up

OWN_MAPPING_WORDS = 1 << 18


def aligned(words: int) -> np.ndarray:
    """Uninitialised float32 words that start on a cache line."""
    if words >= OWN_MAPPING_WORDS:
        # On malloc's heap, long-lived weights would pin the holes that loading leaves between them.
        pages = mmap.mmap(-1, 4 * words, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only some Linux kernels have huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, np.float32)
    raw = np.empty(words + LINE, np.float32)
    return raw[-raw.ctypes.data // 4 % LINE :][:words]


class Arena:
    """First-fit allocation in one block of memory.

    If the block is too small, allocation carries on with stand-ins, and `needed` says what would have sufficed.
    """

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self.needed = memory, 0
        self._taken: list[tuple[int, int]] = []  # (start, end), sorted
        self._spans: dict[int, tuple[int, int]] = {}  # by the id of the array handed out
        self._spare = aligned(0)

    def take(self, words: int) -> np.ndarray:
        start, room = 0, round_up(max(words, 1), LINE)
        for taken_start, taken_end in self._taken:
            if taken_start - start >= room:
                break
            start = taken_end
        span = start, start + room
        bisect.insort(self._taken, span)
        self.needed = max(self.needed, span[1])
        array = self.memory[start : start + words] if span[1] <= len(self.memory) else self._stand_in(words)
        self._spans[id(array)] = span
        return array

    def release(self, *arrays: np.ndarray) -> None:
        for array in arrays:
            self._taken.remove(self._spans.pop(id(array)))

    def _stand_in(self, words: int) -> np.ndarray:
        """Stand-ins share memory that is never touched. Hundreds from malloc would each fault in a huge page."""
        if words > len(self._spare):
            self._spare = aligned(words)
        return self._spare[:words]
