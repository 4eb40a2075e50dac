"""Large arrays whose memory is used again once nothing refers to them.

The allocator hands such memory back to the system, and faulting it in anew takes longer than copying a cache into it.
"""

import math
import weakref
from collections import deque

import numpy as np

FEWEST_BYTES, MOST_BYTES_KEPT = 1 << 16, 128 << 20  # of one block
BLOCKS_KEPT = 4
ALIGNMENT = 64

# No lock, so a fork can find none held: a block belongs to whoever popped it.
_idle: deque[np.ndarray] = deque(maxlen=BLOCKS_KEPT)


def _block(size: int) -> np.ndarray:
    for _ in range(BLOCKS_KEPT):
        try:
            block = _idle.popleft()
        except IndexError:
            break
        if size <= len(block) <= size + size // 4:
            return block
        _idle.append(block)
    return np.empty(size + size // 16, np.uint8)  # a cache that grows by a token fits again


def recycled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, except that a large array starts on a cache line and does not own its data."""
    size = math.prod(shape) * dtype.itemsize
    if size < FEWEST_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    block = _block(size + ALIGNMENT)
    # Views of an array over a memoryview refer to that array, not to the block, so it outlives them all.
    lease = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % ALIGNMENT)
    if size <= MOST_BYTES_KEPT:
        weakref.finalize(lease, _idle.append, block)
    return lease.view(dtype).reshape(shape)
