"""The one resident copy of a weight matrix, in panels of PANEL output columns.

HALF    (panels, depth, PANEL) fp16. Whatever fp16 misses of a weight is kept in a sorted list of low parts.
SINGLE  the same in float32, for matrices in which many weights have a low part.
BYTE    (panels, depth // block) int8 panel blocks of the rotated weights.
"""

from typing import NamedTuple

import numpy as np

from .isa import LANES, PANEL
from .memory import fill, load, load_some, store, transpose
from .native import Floats, Halves, Ints, Pointer, ceil_div, inline, kernel
from .operands import GRAIN, INT8, pack_panel, panel_block_words, unpack_int8_grain
from .rotation import rotate
from .vector import absolute, first_lane, splat, sum_across

HALF, SINGLE, BYTE = range(3)
GRAIN_WORDS = GRAIN * PANEL


class Weights(NamedTuple):
    storage: int
    columns: int
    depth: int  # padded to whole blocks
    block: int
    halves: Halves
    words: Floats  # the same memory, as the other storages see it
    low_starts: Ints = None  # per grain of the flat array, where its low parts start in the next two
    low_places: Halves = None  # positions within the grain
    low_values: Floats = None


@inline
def block_words(weights: Weights) -> int:
    if weights.storage == BYTE:
        return panel_block_words(INT8, weights.block)
    return weights.block * PANEL // (2 if weights.storage == HALF else 1)


@inline
def stored_block(weights: Weights, panel: int, start: int) -> Floats:
    """The block of a panel that holds depth `start`."""
    return weights.words + (panel * weights.depth + start) // weights.block * block_words(weights)


@inline
def widen_grain(out: Floats, weights: Weights, panel: int, start: int) -> None:
    """GRAIN depths of a panel from `start` on, as (GRAIN, PANEL) float32."""
    first = (panel * weights.depth + start) * PANEL
    if weights.storage == BYTE:
        unpack_int8_grain(out, stored_block(weights, panel, start), start % weights.block)
    elif weights.storage == SINGLE:
        for i in range(0, GRAIN_WORDS, LANES):
            store(out + i, load(weights.words + first + i))
    else:
        for i in range(0, GRAIN_WORDS, LANES):
            store(out + i, load(weights.halves + first + i))
        grain = first // GRAIN_WORDS
        for low in range(weights.low_starts[grain], weights.low_starts[grain + 1]):
            out[weights.low_places[low]] += weights.low_values[low]


class Store(NamedTuple):
    """Lay a (columns, width) matrix out as `out`. It is read from `halves` if `is_half`, else from `floats`."""

    is_half: bool
    halves: Halves
    floats: Floats
    width: int
    out: Weights
    missed: Floats  # per panel, the total size of its low parts; NaN if a weight is not finite

    @property
    def tasks(self) -> int:
        return ceil_div(self.out.columns, PANEL)

    @property
    def scratch_words(self) -> int:
        return 2 * PANEL * self.out.block


@inline
def _read_weights(job: Store, out: Floats, column: int, start: int) -> None:
    """One column's share of a block, padded with zeros. fp16 sources are whole registers wide."""
    count = min(job.out.block, job.width - start) if column < job.out.columns else 0
    first = column * job.width + start
    fill(out, job.out.block, 0.0)
    for i in range(0, count, LANES):
        store(out + i, load(job.halves + first + i) if job.is_half else load_some(job.floats + first + i, count - i))


@kernel
def store_weights(jobs: Pointer[Store], panel: int, scratch: Floats) -> None:
    job = jobs[0]
    out, size = job.out, job.out.block * PANEL
    by_column, by_depth, missed = scratch, scratch + size, splat(0.0)
    for start in range(0, out.depth, out.block):
        for column in range(PANEL):
            _read_weights(job, by_column + column * out.block, panel * PANEL + column, start)
        if out.storage == BYTE:
            rotate(by_column, size)
        transpose(by_depth, by_column, PANEL, out.block)
        first = (panel * out.depth + start) * PANEL
        for i in range(0, size, LANES):
            value = kept = load(by_depth + i)
            if out.storage == HALF:
                store(out.halves + first + i, value)
                kept = load(out.halves + first + i)
            elif out.storage == SINGLE:
                store(out.words + first + i, value)
            missed += absolute(value - kept)
        if out.storage == BYTE:
            pack_panel(INT8, stored_block(out, panel, start), by_depth, out.block, 128)
    job.missed[panel] = first_lane(sum_across(missed))


MOST_LOW_PARTS = 1 / 3  # at six bytes each, more than this share would outweigh float32


def with_low_parts(high: Weights, exact: Weights) -> Weights:
    """HALF weights with the low parts that SINGLE weights show them to miss, or those, whichever is smaller."""
    # NumPy widens fp16 slowly, so look only where narrowing loses bits: in the last 13, a subnormal, or the range.
    exponents = high.halves & 0x7C00
    cut = exact.words.view(np.uint32).astype(np.uint16) << 3 != 0
    if np.count_nonzero(cut) > MOST_LOW_PARTS * cut.size:
        return exact
    places = np.flatnonzero(cut | (exponents == 0) | (exponents == 0x7800))
    missing = exact.words[places] - high.halves[places].view(np.float16)
    places, missing = places[missing != 0], missing[missing != 0]
    starts = np.searchsorted(places, np.arange(0, cut.size + 1, GRAIN_WORDS)).astype(np.int32)
    return high._replace(low_starts=starts, low_places=(places % GRAIN_WORDS).astype(np.uint16), low_values=missing)
