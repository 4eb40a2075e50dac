"""Pooling over time."""

import numpy as np

from .graph import op
from .shapes import strided


@op(lambda x, size: (strided(x[0], 0, size), *x[1:]))
def average_pool(x: np.ndarray, size: int) -> np.ndarray:
    """The mean of each `size` frames. Frames left over at the end are dropped."""
    frames = len(x) // size
    return np.asarray(x[: frames * size].reshape(frames, size, *x.shape[1:]).mean(1))
