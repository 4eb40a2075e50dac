"""Multi-head attention in chunks of queries, with the softmax taken online over blocks of keys.

Keys and values are packed once per head, block by block:

    | key panels: (block // PANEL) panel blocks over the head's depth | value panels: panel blocks over the keys |

Taking a mean row out of the keys shifts all of a query's scores alike, and one taken out of the values can be added
to the result. Both leave less to round.
"""

from typing import NamedTuple

from .functions import EXP2_FOR_FLOAT32, EXP2_FOR_INT8, EXP2_FOR_INT16, LOG2_E, exp2, soft_clip
from .isa import LANES, PANEL, STRIP
from .memory import LINE, fill, load, load_some, prefetch_span, store, store_some, transpose
from .native import Floats, Ints, Pointer, ceil_div, inline, kernel, round_up
from .operands import (
    GRAIN,
    INT8,
    INT16,
    join_uint8,
    pack_panel,
    pack_row,
    panel_block_words,
    strip_block_words,
    strip_row,
)
from .tile import TILE, multiply, multiply_add
from .vector import Vector, first_lane, max_across, maximum, splat, splice, sum_across

MASKED, NO_PEAK = -1e30, -1e29  # a masked score stays far below the peak of a row that has seen no key
STRIPS_PER_TASK = 16
ROWS_AHEAD = 12  # a head's rows lie too far apart for the hardware's prefetcher


class Heads(NamedTuple):
    """A (heads, rows, head size) view of float32 values."""

    values: Floats
    head_stride: int
    row_stride: int


class Packed(NamedTuple):
    """Keys and values in operand form: (heads, blocks) of the layout above."""

    words: Floats
    heads: int
    keys: int
    head_size: int
    block: int  # keys per block, a multiple of GRAIN
    score_format: int
    value_format: int


@inline
def _row(heads: Heads, head: int, index: int) -> Floats:
    return heads.values + head * heads.head_stride + index * heads.row_stride


@inline
def _depth(packed: Packed) -> int:
    return round_up(packed.head_size, max(2, packed.score_format) * LANES)


@inline
def _key_words(packed: Packed) -> int:
    return packed.block // PANEL * panel_block_words(packed.score_format, _depth(packed))


@inline
def _block_words(packed: Packed) -> int:
    return _key_words(packed) + ceil_div(packed.head_size, PANEL) * panel_block_words(packed.value_format, packed.block)


@inline
def _block(packed: Packed, head: int, index: int) -> Floats:
    return packed.words + (head * ceil_div(packed.keys, packed.block) + index) * _block_words(packed)


def packed_words(packed: Packed) -> int:
    return packed.heads * ceil_div(packed.keys, packed.block) * _block_words(packed)


class PackKeys(NamedTuple):
    """Pack keys and values, less their centres, which hold one row per head."""

    keys: Heads
    values: Heads
    key_centre: Floats
    value_centre: Floats
    out: Packed

    @property
    def tasks(self) -> int:
        return self.out.heads * ceil_div(self.out.keys, self.out.block)

    @property
    def scratch_words(self) -> int:
        return PANEL * max(2 * _depth(self.out), self.out.block)


@inline
def _centred(out: Floats, room: int, row: Floats, centre: Floats, count: int) -> None:
    for i in range(0, room, LANES):
        store(out + i, load_some(row + i, count - i) - load_some(centre + i, count - i))


@kernel
def pack_keys(jobs: Pointer[PackKeys], task: int, scratch: Floats) -> None:
    keys, values, key_centre, value_centre, out = jobs[0]
    head, index = divmod(task, ceil_div(out.keys, out.block))
    first, size, depth, block = index * out.block, out.head_size, _depth(out), _block(out, head, index)
    count = min(out.block, out.keys - first)
    used = round_up(count, GRAIN)
    for panel in range(used // PANEL):
        for i in range(PANEL):
            key = panel * PANEL + i
            row = _row(keys, head, first + key)
            prefetch_span(row + ROWS_AHEAD * keys.row_stride, size)
            _centred(scratch + i * depth, depth, row, key_centre + head * size, size if key < count else 0)
        transpose(scratch + PANEL * depth, scratch, PANEL, depth)
        place = block + panel * panel_block_words(out.score_format, depth)
        pack_panel(out.score_format, place, scratch + PANEL * depth, depth, 128)
    for column in range(0, size, PANEL):
        for key in range(used):
            row, centre = _row(values, head, first + key) + column, value_centre + head * size + column
            prefetch_span(row + ROWS_AHEAD * values.row_stride, PANEL)
            _centred(scratch + key * PANEL, PANEL, row, centre, size - column if key < count else 0)
        place = block + _key_words(out) + column // PANEL * panel_block_words(out.value_format, out.block)
        pack_panel(out.value_format, place, scratch, used, 0)


class Attend(NamedTuple):
    """Query t sees keys `first_keys[t]` up to `last_keys[t]`. One that sees none gets the values' centre."""

    queries: Heads
    heads: int  # a multiple of the packed heads, which consecutive query heads share
    length: int
    scale: float
    first_keys: Ints
    last_keys: Ints
    packed: Packed
    value_centre: Floats
    out: Heads
    softcap: float = 0.0  # scores become softcap * tanh(score / softcap); needs uncentred keys
    smooth: bool = False  # add 1 to the softmax's denominator; needs uncentred keys and values

    @property
    def tasks(self) -> int:
        return self.heads * ceil_div(self.length, STRIP * STRIPS_PER_TASK)

    @property
    def scratch_words(self) -> int:
        packed = self.packed
        return STRIPS_PER_TASK * _state_words(packed) + _work_words(packed)


class _State(NamedTuple):
    """What a strip of queries carries from block to block."""

    peaks: Floats  # each row's largest score so far
    totals: Floats  # a register per row: the sum of its weights, which are relative to that peak
    queries: Floats  # a strip block
    sums: Floats  # tiles of weighted values


@inline
def _state_words(packed: Packed) -> int:
    queries = strip_block_words(packed.score_format, _depth(packed))
    return LINE + STRIP * LINE + queries + ceil_div(packed.head_size, PANEL) * TILE


@inline
def _state(packed: Packed, memory: Floats) -> _State:
    queries = memory + LINE + STRIP * LINE
    return _State(memory, memory + LINE, queries, queries + strip_block_words(packed.score_format, _depth(packed)))


class _Work(NamedTuple):
    """Scratch for one strip against one block."""

    peaks: Floats
    shrink: Floats
    boost: Floats
    scores: Floats  # tiles
    weights: Floats  # a strip block
    row: Floats


@inline
def _work_words(packed: Packed) -> int:
    weights = strip_block_words(packed.value_format, packed.block)
    return 3 * LINE + STRIP * packed.block + weights + max(packed.block, _depth(packed))


@inline
def _work(packed: Packed, memory: Floats) -> _Work:
    weights = memory + 3 * LINE + STRIP * packed.block
    row = weights + strip_block_words(packed.value_format, packed.block)
    return _Work(memory, memory + LINE, memory + 2 * LINE, memory + 3 * LINE, weights, row)


@inline
def _score(work: _Work, row: int, key: int) -> Floats:
    return work.scores + (key & -PANEL) * STRIP + row * PANEL + (key & (PANEL - 1))


@inline
def _begin(job: Attend, state: _State, work: _Work, head: int, first_query: int) -> None:
    size, depth = job.packed.head_size, _depth(job.packed)
    for row in range(STRIP):
        query = _row(job.queries, head, min(first_query + row, job.length - 1))
        for i in range(0, depth, LANES):
            store(work.row + i, load_some(query + i, size - i) * (job.scale * LOG2_E))
        pack_row(job.packed.score_format, state.queries, row, work.row, depth)
    fill(state.peaks, LINE, 0.0 if job.smooth else NO_PEAK)
    fill(state.totals, STRIP * LINE, 1 / LANES if job.smooth else 0.0)
    fill(state.sums, ceil_div(size, PANEL) * TILE, 0.0)


@inline
def _mask(work: _Work, row: int, used: int, first: int, last: int) -> None:
    for key in range(0, used, LANES):
        place = _score(work, row, key)
        store(place, splice(MASKED, first - key, splice(load(place), last - key, MASKED)))


@inline
def _peak(work: _Work, row: int, used: int) -> float:
    peak = splat(MASKED)
    for key in range(0, used, 4 * LANES):
        low = maximum(load(_score(work, row, key)), load(_score(work, row, key + LANES)))
        high = maximum(load(_score(work, row, key + 2 * LANES)), load(_score(work, row, key + 3 * LANES)))
        peak = maximum(peak, maximum(low, high))
    return first_lane(max_across(peak))  # type: ignore[no-any-return]


@inline
def _four_weights(
    work: _Work, row: int, key: int, peak: float, coefficients: tuple[float, ...]
) -> tuple[Vector, Vector, Vector, Vector]:
    return (
        exp2(load(_score(work, row, key)) - peak, coefficients),
        exp2(load(_score(work, row, key + LANES)) - peak, coefficients),
        exp2(load(_score(work, row, key + 2 * LANES)) - peak, coefficients),
        exp2(load(_score(work, row, key + 3 * LANES)) - peak, coefficients),
    )


@inline
def _weigh(format: int, work: _Work, row: int, used: int, peak: float) -> Vector:
    """Pack a row's weights, 2 ** (score - peak), and return their sum before rounding."""
    out, total = strip_row(work.weights, row), splat(0.0)
    if format == INT8:
        peak = work.peaks[row]  # the block's own peak uses all 8 bits; the row's scale makes up the difference
        for key in range(0, used, 4 * LANES):
            a, b, c, d = _four_weights(work, row, key, peak, EXP2_FOR_INT8)
            store(out + key // 4 * STRIP, join_uint8(a, b, c, d, splat(255.0), 0.0))
            total += (a + b) + (c + d)
        work.weights[row] = work.boost[row] * (1 / 255)
        return total * work.boost[row]
    plain, apart = (work.row, 1) if format == INT16 else (out, STRIP)
    for key in range(0, used, 4 * LANES):
        if format == INT16:
            a, b, c, d = _four_weights(work, row, key, peak, EXP2_FOR_INT16)
        else:
            a, b, c, d = _four_weights(work, row, key, peak, EXP2_FOR_FLOAT32)
        store(plain + key * apart, a)
        store(plain + (key + LANES) * apart, b)
        store(plain + (key + 2 * LANES) * apart, c)
        store(plain + (key + 3 * LANES) * apart, d)
        total += (a + b) + (c + d)
    if format == INT16:
        pack_row(INT16, work.weights, row, plain, used)
    return total


@inline
def _attend_block(job: Attend, state: _State, work: _Work, block: Floats, first_key: int, first_query: int) -> None:
    packed = job.packed
    earliest, latest = packed.keys, 0
    for row in range(min(STRIP, job.length - first_query)):
        earliest = min(earliest, job.first_keys[first_query + row])
        latest = max(latest, job.last_keys[first_query + row])
    if latest <= first_key or earliest >= first_key + packed.block:
        return
    used, depth = min(packed.block, round_up(latest - first_key, GRAIN)), _depth(packed)

    for panel in range(used // PANEL):
        keys = block + panel * panel_block_words(packed.score_format, depth)
        multiply(packed.score_format, work.scores + panel * TILE, state.queries, keys, depth, state.sums)
    if job.softcap > 0:
        for i in range(0, STRIP * used, LANES):
            store(work.scores + i, soft_clip(load(work.scores + i), job.softcap * LOG2_E))
    for row in range(STRIP):
        query = min(first_query + row, job.length - 1)
        first, last = job.first_keys[query] - first_key, job.last_keys[query] - first_key
        if first > 0 or last < used:
            _mask(work, row, used, first, last)
        work.peaks[row] = _peak(work, row, used)

    old, here = load(state.peaks), load(work.peaks)
    new = maximum(old, here)
    store(state.peaks, new)
    store(work.shrink, exp2(old - new, EXP2_FOR_FLOAT32))
    store(work.boost, exp2(here - new, EXP2_FOR_FLOAT32))

    panels = ceil_div(packed.head_size, PANEL)
    for row in range(STRIP):
        total, shrink = state.totals + row * LINE, work.shrink[row]
        store(total, load(total) * shrink + _weigh(packed.value_format, work, row, used, state.peaks[row]))
        for panel in range(panels):
            for column in range(0, PANEL, LANES):
                place = state.sums + panel * TILE + row * PANEL + column
                store(place, load(place) * shrink)
    for panel in range(panels):
        values = block + _key_words(packed) + panel * panel_block_words(packed.value_format, packed.block)
        multiply_add(packed.value_format, state.sums + panel * TILE, work.weights, values, used, work.weights)


@inline
def _end(job: Attend, state: _State, head: int, centre: Floats, first_query: int) -> None:
    size = job.packed.head_size
    for row in range(min(STRIP, job.length - first_query)):
        inverse = 1.0 / maximum(sum_across(load(state.totals + row * LINE)), 1e-30)
        out = _row(job.out, head, first_query + row)
        for i in range(0, size, LANES):
            value = load(state.sums + i // PANEL * TILE + row * PANEL + i % PANEL)
            store_some(out + i, size - i, value * inverse + load_some(centre + i, size - i))


@inline
def _prefetch_strip(heads: Heads, head: int, first: int, size: int) -> None:
    for index in range(first, first + STRIP):
        prefetch_span(_row(heads, head, index), size)


@kernel
def attend(jobs: Pointer[Attend], task: int, scratch: Floats) -> None:
    job = jobs[0]
    packed = job.packed
    head, chunk = divmod(task, ceil_div(job.length, STRIP * STRIPS_PER_TASK))
    key_head, first_query = head // (job.heads // packed.heads), chunk * STRIP * STRIPS_PER_TASK
    strips = min(STRIPS_PER_TASK, ceil_div(job.length - first_query, STRIP))
    work, states, words = _work(packed, scratch), scratch + _work_words(packed), _state_words(packed)
    fill(work.peaks, LINE, MASKED)
    blocks, centre = max(1, ceil_div(packed.keys, packed.block)), job.value_centre + key_head * packed.head_size
    for index in range(blocks):
        block = _block(packed, key_head, index)
        for strip in range(strips):
            state, query = _state(packed, states + strip * words), first_query + strip * STRIP
            if index == 0:
                _prefetch_strip(job.queries, head, query + STRIP, packed.head_size)
                _begin(job, state, work, head, query)
            if index == blocks - 1:
                _prefetch_strip(job.out, head, query, packed.head_size)
            _attend_block(job, state, work, block, index * packed.block, query)
            if index == blocks - 1:
                _end(job, state, head, centre, query)
