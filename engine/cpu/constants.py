"""A model's constants in the form that kernels read, made once and shared by all plans and calls."""

import math
from collections.abc import Hashable

import numpy as np

from ...kernels.isa import LANES, PANEL, Format
from ...kernels.native import ceil_div, round_up
from ...kernels.operands import GRAIN
from ...kernels.rotation import ROTATION
from ...kernels.weights import BYTE, GRAIN_WORDS, HALF, SINGLE, Store, Weights, block_words, with_low_parts
from ..errors import MelencError
from ..graph import Node, fingerprint, in_order, stored
from ..reference import constant_value
from ..shapes import concrete
from .memory import aligned
from .policy import Arithmetic
from .threads import JobTable, Team


def block_size(depth: int, most: int, unit: int) -> int:
    """The largest multiple of `unit`, up to `most`, that divides `depth`."""
    return max(size for size in range(unit, max(most, unit) + 1, unit) if depth % size == 0)


def _store(matrix: np.ndarray, storage: int, block: int, team: Team) -> tuple[Weights, float]:
    """A (columns, width) matrix laid out for the kernels, and the total size of the low parts that it lacks."""
    columns, width = matrix.shape
    is_half = matrix.dtype == np.float16 and width % LANES == 0
    source = np.ascontiguousarray(matrix, np.float16 if is_half else np.float32)
    unit = ROTATION if storage == BYTE else GRAIN
    depth, panels = round_up(width, unit), ceil_div(columns, PANEL)
    layout = Weights(storage, columns, depth, block_size(depth, block, unit), None, None)
    words = aligned(panels * depth // layout.block * block_words(layout))
    no_low_parts = np.zeros(panels * depth * PANEL // GRAIN_WORDS + 1, np.int32)
    weights = layout._replace(halves=words.view(np.uint16), words=words, low_starts=no_low_parts)
    missed = np.empty(panels, np.float32)
    JobTable([Store(is_half, source, source, width, weights, missed)]).run(team)
    return weights, float(missed.sum())


def store_for(matrix: np.ndarray, arithmetic: Arithmetic, team: Team) -> tuple[Weights, bool]:
    """The matrix as int8 or else exactly, and whether all of it is finite."""
    if arithmetic.format == Format.INT8:
        weights, missed = _store(matrix, BYTE, arithmetic.block, team)
        return weights, math.isfinite(missed)
    weights, missed = _store(matrix, HALF, 2 * GRAIN, team)
    if 0 < missed < math.inf:
        weights = with_low_parts(weights, _store(matrix, SINGLE, 2 * GRAIN, team)[0])
    return weights, math.isfinite(missed)


def not_finite(node: Node) -> MelencError:
    names = [source.attrs["name"] for source in in_order([node]) if source.op is stored]
    return MelencError(f"the model's {' or '.join(filter(None, names))} holds NaN or infinity")


class Constants:
    def __init__(self) -> None:
        self._floats: dict[Hashable, np.ndarray] = {}
        self._weights: dict[Hashable, Weights] = {}

    def floats(self, node: Node) -> np.ndarray:
        key = fingerprint(node)
        if key not in self._floats:
            value = np.array(constant_value(node), np.float32, order="C")
            if not np.isfinite(value).all():
                raise not_finite(node)
            self._floats.setdefault(key, value)
        return self._floats[key]

    def weights(self, node: Node, arithmetic: Arithmetic, team: Team) -> Weights:
        key = fingerprint(node)
        if key not in self._weights:
            matrix = constant_value(node).reshape(concrete(node.shape)[0], -1)
            weights, finite = store_for(matrix, arithmetic, team)
            if not finite:
                raise not_finite(node)
            self._weights.setdefault(key, weights)
        return self._weights[key]
