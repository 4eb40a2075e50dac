"""out = gelu(strips · weights + bias) + residual: every linear layer and, through `Rows`, every convolution.

A task owns some strips of one panel. It packs a chunk of the panel's weights into the operand format, where they
stay in cache while the strips stream past, and finishes each tile as soon as its last chunk is summed.
"""

from typing import NamedTuple

from .functions import gelu
from .isa import LANES, PANEL, STRIP
from .memory import LINE, fill, load, load_some, prefetch, store, store_some
from .native import Floats, Pointer, ceil_div, inline, kernel
from .operands import GRAIN, INT8, INT16, int8_as_int16, pack_panel, panel_block_words, strip_block_words
from .rows import Strips
from .tile import TILE, multiply_add
from .weights import BYTE, Weights, block_words, stored_block, widen_grain

CHUNK_WORDS = 9 * 1024
MOST_STRIPS = 256
TASKS_PER_THREAD = 4


class Matmul(NamedTuple):
    strips: Strips
    weights: Weights
    centred: bool
    centre: Floats  # what was taken out of every row, rotated if the weights are; it goes through them in float32
    bias: Floats
    gelu: bool
    add: bool
    residual: Floats
    out: Floats
    strips_per_task: int

    @property
    def tasks(self) -> int:
        return ceil_div(self.weights.columns, PANEL) * ceil_div(self.strips.rows, STRIP * self.strips_per_task)

    @property
    def scratch_words(self) -> int:
        block = self.strips.block
        chunk = chunk_blocks(self.strips) * panel_block_words(self.strips.format, block)
        return PANEL + self.strips_per_task * TILE + block * PANEL + chunk


def strips_per_task(rows: int, columns: int, threads: int) -> int:
    """As many as keep every thread busy: each task packs its weights anew."""
    strips = ceil_div(rows, STRIP)
    groups = ceil_div(TASKS_PER_THREAD * threads, ceil_div(columns, PANEL)) if threads > 1 else 1
    return ceil_div(strips, max(groups, ceil_div(strips, MOST_STRIPS)))


@inline
def chunk_blocks(strips: Strips) -> int:
    return max(1, CHUNK_WORDS // panel_block_words(strips.format, strips.block))


@inline
def _add_centre(bias: Floats, centre: Floats, grain: Floats) -> None:
    for column in range(0, PANEL, LANES):
        a = b = c = d = load(bias + column) * 0.25
        for depth in range(0, GRAIN, 4):
            weights = grain + depth * PANEL + column
            a += load(weights) * centre[depth]
            b += load(weights + PANEL) * centre[depth + 1]
            c += load(weights + 2 * PANEL) * centre[depth + 2]
            d += load(weights + 3 * PANEL) * centre[depth + 3]
        store(bias + column, (a + b) + (c + d))


@inline
def _prepare_block(job: Matmul, out: Floats, panel: int, start: int, bias: Floats, wide: Floats) -> None:
    """Pack one block of weights into `out`, unless they are stored that way, and add its share of the centre."""
    format, block = job.strips.format, job.strips.block
    if format == INT16 and job.weights.storage == BYTE and not job.centred and job.weights.block % block == 0:
        int8_as_int16(out, stored_block(job.weights, panel, start), start % job.weights.block, block)
        return
    if job.centred or format != INT8:
        for depth in range(0, block, GRAIN):
            grain = wide + (0 if format == INT8 else depth * PANEL)
            widen_grain(grain, job.weights, panel, start + depth)
            if job.centred:
                _add_centre(bias, job.centre + start + depth, grain)
    if format != INT8:
        pack_panel(format, out, wide, block, 0)


@inline
def _finish(job: Matmul, tile: Floats, bias: Floats, first_row: int, first_column: int) -> None:
    width = job.weights.columns
    for row in range(min(STRIP, job.strips.rows - first_row)):
        place = (first_row + row) * width + first_column
        for column in range(0, PANEL, LANES):
            left = width - first_column - column
            value = load(tile + row * PANEL + column) + load(bias + column)
            if job.gelu:
                value = gelu(value, job.strips.format == INT8)
            if job.add:
                value += load_some(job.residual + place + column, left)
            store_some(job.out + place + column, left, value)


@inline
def _prefetch_finish(job: Matmul, first_row: int, first_column: int) -> None:
    """Rows lie too far apart for the hardware's prefetcher."""
    for row in range(first_row, first_row + STRIP):
        for column in range(first_column, first_column + PANEL, LINE):
            prefetch(job.out + row * job.weights.columns + column)
            if job.add:
                prefetch(job.residual + row * job.weights.columns + column)


@kernel
def matmul(jobs: Pointer[Matmul], task: int, scratch: Floats) -> None:
    job = jobs[0]
    strips, weights = job.strips, job.weights
    format, block, blocks = strips.format, strips.block, strips.depth // strips.block
    group, panel = divmod(task, ceil_div(weights.columns, PANEL))
    first_strip = group * job.strips_per_task
    count = min(job.strips_per_task, ceil_div(strips.rows, STRIP) - first_strip)
    strip_words, panel_words = strip_block_words(format, block), panel_block_words(format, block)

    bias = scratch
    tiles = bias + PANEL
    wide = tiles + job.strips_per_task * TILE
    packed = wide + block * PANEL
    for column in range(0, PANEL, LANES):
        store(bias + column, load_some(job.bias + panel * PANEL + column, weights.columns - panel * PANEL - column))

    for first in range(0, blocks, chunk_blocks(strips)):
        size = min(chunk_blocks(strips), blocks - first)
        for i in range(size):
            _prepare_block(job, packed + i * panel_words, panel, (first + i) * block, bias, wide)
        chunk = stored_block(weights, panel, first * block) if format == INT8 else packed
        upcoming = stored_block(weights, panel, (first + size) * block)
        upcoming_lines = ceil_div(size * block * block_words(weights), weights.block * LINE * count)
        for index in range(count):
            tile, first_row = tiles + index * TILE, (first_strip + index) * STRIP
            strip = strips.words + ((first_strip + index) * blocks + first) * strip_words
            for line in range(index * upcoming_lines, (index + 1) * upcoming_lines):
                prefetch(upcoming + line * LINE)
            if first == 0:
                fill(tile, TILE, 0.0)
            if first + size == blocks:
                _prefetch_finish(job, first_row, panel * PANEL)
            for i in range(size):
                here = strip + i * strip_words
                multiply_add(format, tile, here, chunk + i * panel_words, block, here + blocks * strip_words)
            if first + size == blocks:
                _finish(job, tile, bias, first_row, panel * PANEL)
