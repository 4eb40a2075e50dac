"""Making jobs whose temporaries get memory of their own."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..recycling import recycled
from .memory import Arena, aligned

Bound = TypeVar("Bound")


def in_arena(bind: Callable[[Arena], Bound]) -> Bound:
    """Call `bind` once to learn how much memory it takes, and again with that much."""
    bound = bind(trial := Arena(aligned(0)))
    return bind(Arena(recycled((trial.needed,), np.dtype(np.float32)))) if trial.needed else bound
