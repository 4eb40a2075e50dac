"""Large arrays whose memory is used again once nothing refers to them.

The allocator hands such memory back to the system, and faulting it in anew takes longer than copying a cache into it.
"""

import math
import weakref

import numpy as np

FEWEST_BYTES = 1 << 16
MOST_BYTES_KEPT, MOST_BLOCKS_KEPT = 128 << 20, 16
ALIGNMENT = 64

# By id, oldest first. There is no lock, so a fork can find none held: a block belongs to whoever pops it.
_idle: dict[int, np.ndarray] = {}


def _take(size: int) -> np.ndarray:
    for key, block in reversed(_idle.copy().items()):
        if size <= len(block) <= size + size // 4 and _idle.pop(key, None) is not None:
            return block
    return np.empty(size + size // 16, np.uint8)  # a cache that grows by a token fits again


def _keep(block: np.ndarray) -> None:
    _idle[id(block)], kept = block, 0
    for count, (key, older) in enumerate(reversed(_idle.copy().items())):
        kept += len(older)
        if kept > MOST_BYTES_KEPT or count >= MOST_BLOCKS_KEPT:
            _idle.pop(key, None)


def recycled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, except that a large array starts on a cache line and does not own its data."""
    size = math.prod(shape) * dtype.itemsize
    if size < FEWEST_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    block = _take(size + ALIGNMENT)
    # Views of an array over a memoryview refer to that array, not to the block, so it outlives them all.
    lease = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % ALIGNMENT)
    weakref.finalize(lease, _keep, block)
    return lease.view(dtype).reshape(shape)
