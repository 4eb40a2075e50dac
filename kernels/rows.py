"""Kernels that pass over a product's input once: layer norm, the mean over time, and packing into strips."""

from typing import NamedTuple

import numpy as np

from .isa import LANES, STRIP
from .memory import fill, load, load_some, prefetch, prefetch_span, store, store_some
from .native import Floats, Pointer, ceil_div, inline, kernel, round_up
from .operands import pack_row, steps_of, strip_block_words
from .rotation import ROTATION, rotate
from .vector import splat, splice, sqrt, sum_across

ROWS_PER_TASK = 4 * STRIP


class Rows(NamedTuple):
    """`length` rows of `width` values, cut from a flat array: row t starts at `start + t * stride`.

    Rows may overlap and reach past either end of the array, where they read zeros. That is a convolution.
    """

    values: Floats
    size: int
    length: int
    width: int
    stride: int
    start: int = 0
    normalise: bool = False
    epsilon: float = 0.0
    gain: Floats = None
    shift: Floats = None


@inline
def padded(width: int) -> int:
    """Room for a row in scratch, or for its mean."""
    return round_up(width, ROTATION)


@inline
def _start_of(rows: Rows, index: int) -> Floats:
    return rows.values + rows.start + index * rows.stride


@inline
def _normalise(rows: Rows, out: Floats, row: Floats) -> None:
    width = rows.width
    whole = width & -(2 * LANES)  # two sums at a time hide the adder's latency
    even = odd = splat(0.0)
    for i in range(0, whole, 2 * LANES):
        even, odd = even + load(row + i), odd + load(row + i + LANES)
    for i in range(whole, width, LANES):
        even += load_some(row + i, width - i)
    mean = sum_across(even + odd) / width
    even = odd = splat(0.0)
    for i in range(0, whole, 2 * LANES):
        a, b = load(row + i) - mean, load(row + i + LANES) - mean
        even, odd = even + a * a, odd + b * b
    for i in range(whole, width, LANES):
        a = splice(load_some(row + i, width - i) - mean, width - i, 0.0)
        even += a * a
    inverse = 1.0 / sqrt(sum_across(even + odd) / width + rows.epsilon)
    for i in range(0, whole, LANES):
        store(out + i, (load(row + i) - mean) * inverse * load(rows.gain + i) + load(rows.shift + i))
    for i in range(whole, width, LANES):
        gain, shift = load_some(rows.gain + i, width - i), load_some(rows.shift + i, width - i)
        store(out + i, (load_some(row + i, width - i) - mean) * inverse * gain + shift)


@inline
def read_row(rows: Rows, index: int, out: Floats) -> Floats:
    """Where row `index` can be read, followed by zeros up to padded(width): in place if possible, else in `out`."""
    start, width = rows.start + index * rows.stride, rows.width
    row = rows.values + start
    first, last = max(0, -start), min(width, rows.size - start)
    if first == 0 and last == padded(width) and not rows.normalise:
        return row
    if rows.normalise:
        fill(out + round_up(width, LANES), padded(width) - round_up(width, LANES), 0.0)
        _normalise(rows, out, row)
    else:
        fill(out, padded(width), 0.0)
        for i in range(first, last, LANES):
            store_some(out + i, last - i, load_some(row + i, last - i))
    return out


class Norm(NamedTuple):
    """out = the rows, normalised."""

    rows: Rows
    out: Floats

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows.length, ROWS_PER_TASK)

    @property
    def scratch_words(self) -> int:
        return padded(self.rows.width)


@kernel
def norm(jobs: Pointer[Norm], task: int, scratch: Floats) -> None:
    rows, out = jobs[0]
    for index in range(task * ROWS_PER_TASK, min(rows.length, (task + 1) * ROWS_PER_TASK)):
        row = read_row(rows, index, scratch)
        for i in range(0, rows.width, LANES):
            store_some(out + index * rows.width + i, rows.width - i, load(row + i))


class Sum(NamedTuple):
    """out[g] = `weight` times the sum of the g-th `group` rows, rotated on request. Rows of `out` are padded."""

    rows: Rows
    group: int
    weight: float
    out: Floats
    rotate: bool = False

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows.length, self.group)

    @property
    def scratch_words(self) -> int:
        return padded(self.rows.width)


@kernel
def sum_rows(jobs: Pointer[Sum], task: int, scratch: Floats) -> None:
    rows, group, weight, out, rotated = jobs[0]
    width = padded(rows.width)
    total = out + task * width
    fill(total, width, 0.0)
    for index in range(task * group, min(rows.length, (task + 1) * group)):
        row = read_row(rows, index, scratch)
        upcoming = _start_of(rows, index + 1)
        for i in range(0, width, LANES):
            prefetch(upcoming + i)
            store(total + i, load(row + i) * weight + load(total + i))
    if rotated:
        rotate(total, width)


CENTRE_SAMPLES, CENTRE_GROUPS = 200, 16


def centre_words(width: int) -> int:
    return (1 + CENTRE_GROUPS) * padded(width)


def find_centre(rows: Rows, out: np.ndarray) -> tuple[Sum, Sum]:
    """Two jobs that leave a mean row at the start of `out`, whose other centre_words are their workspace.

    A product may take out any row and add it back, so the mean of evenly spaced samples will do.
    The groups are fixed, so that the sum's order does not depend on the threads.
    """
    every = max(1, rows.length // CENTRE_SAMPLES)
    samples = rows._replace(length=ceil_div(rows.length, every), stride=rows.stride * every)
    width = padded(rows.width)
    parts = Sum(samples, ceil_div(samples.length, CENTRE_GROUPS), 1 / samples.length, out[width:])
    return parts, Sum(Rows(parts.out, parts.tasks * width, parts.tasks, width, width), parts.tasks, 1.0, out)


def rotate_centre(centre: np.ndarray, width: int) -> Sum:
    """A job that puts a rotated copy of the centre in its spent workspace."""
    return Sum(Rows(centre, width, 1, width, width), 1, 1.0, centre[padded(width) :], rotate=True)


class Strips(NamedTuple):
    """The left operand of a product: (strips, depth // block) strip blocks."""

    words: Floats
    rows: int
    format: int
    depth: int
    block: int


def strips_words(rows: int, format: int, depth: int, block: int) -> int:
    return ceil_div(rows, STRIP) * (depth // block) * strip_block_words(format, block)


class Pack(NamedTuple):
    """out = the rows less `centre`, rotated if the weights are, in the operand format."""

    rows: Rows
    centre: Floats
    rotate: bool
    out: Strips

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows.length, ROWS_PER_TASK)

    @property
    def scratch_words(self) -> int:
        return padded(self.rows.width)


@kernel
def pack(jobs: Pointer[Pack], task: int, scratch: Floats) -> None:
    rows, centre, rotated, out = jobs[0]
    blocks, block_words = out.depth // out.block, strip_block_words(out.format, out.block)
    steps = steps_of(out.format, out.block)
    # The last strip is filled up with copies of the last row, so that tiles need no edge case.
    for index in range(task * ROWS_PER_TASK, min(round_up(rows.length, STRIP), (task + 1) * ROWS_PER_TASK)):
        row = read_row(rows, min(index, rows.length - 1), scratch)
        upcoming, strip = _start_of(rows, index + 1), out.words + index // STRIP * blocks * block_words
        for start in range(0, padded(out.depth), ROTATION):
            prefetch_span(upcoming + start, ROTATION)
            for i in range(start, start + ROTATION, LANES):
                store(scratch + i, load(row + i) - load(centre + i))
            if rotated:
                rotate(scratch + start, ROTATION)
        for block in range(blocks):
            place = strip + block * block_words
            prefetch_span(place + blocks * block_words + index % STRIP * steps, steps)  # a share of the next strip
            pack_row(out.format, place, index % STRIP, scratch + block * out.block, out.block)
