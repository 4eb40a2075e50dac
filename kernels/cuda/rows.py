"""The kernels that only stream rows: layer norm, gathering a product's operand, and copying in and out."""

from types import ModuleType
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numba import cuda
from numba.cuda.types import float32, int32

from . import ptx
from .build import Kernel, template
from .layout import CHUNK, Matrix, store_run
from .ptx import WARP, device, divide

THREADS, NORM_ROWS = 256, 4
FLOAT_TYPES = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))


class Clips(NamedTuple):
    """A matrix's rows as clips. With T mel frames, a clip's first (T + offset) // divisor rows are real."""

    number: int
    rows: int
    frames: int  # the address of each clip's T
    offset: int
    divisor: int  # 0 if all rows are real


@device
def length_of(clips: Clips, clip: int) -> int:
    if clips.divisor == 0:
        return clips.rows
    return divide(max(ptx.load_int(clips.frames + 4 * clip) + clips.offset, 0), clips.divisor)[0]


class Normalise(NamedTuple):
    x: int  # float32, of the result's shape
    gain: int
    shift: int
    epsilon: float
    out: Matrix


@template
def normalise(isa: ModuleType, width: int) -> Kernel:
    """A warp keeps a row in registers, so the variance is that of the deviations."""
    columns, runs = -(-width // CHUNK) * CHUNK, -(-width // (4 * WARP))

    @device
    def load_row(values: ptx.Registers, address: int) -> None:
        for run in range(runs):
            column = 4 * (run * WARP + ptx.lane_index())
            values[run, 0] = values[run, 1] = values[run, 2] = values[run, 3] = 0
            if column < columns:
                ptx.load_four(values[run], address + 4 * column)

    def normalise(job: Normalise) -> None:
        x = cuda.local.array((runs, 4), float32)
        gain, shift = cuda.local.array((runs, 4), float32), cuda.local.array((runs, 4), float32)
        row, lane = ptx.block_index() * NORM_ROWS + ptx.warp_index(), ptx.lane_index()
        load_row(gain, job.gain)
        load_row(shift, job.shift)
        isa.follow_predecessor()
        if row >= job.out.rows:
            return
        load_row(x, job.x + 4 * row * columns)
        total, squares = float32(0), float32(0)
        for run in range(runs):
            total += (x[run, 0] + x[run, 1]) + (x[run, 2] + x[run, 3])
        mean = ptx.sum_over_lanes(total, 5) * float32(1 / width)
        for run in range(runs):
            for i in range(4):
                x[run, i] = x[run, i] - mean if 4 * (run * WARP + lane) + i < width else float32(0)
                squares += x[run, i] * x[run, i]
        factor = ptx.reciprocal_root(ptx.sum_over_lanes(squares, 5) * float32(1 / width) + float32(job.epsilon))
        for run in range(runs):
            for i in range(4):
                x[run, i] = x[run, i] * factor * gain[run, i] + shift[run, i]
            if 4 * (run * WARP + lane) < columns:
                store_run(job.out, row, 4 * (run * WARP + lane), x[run])

    return Kernel(isa, normalise, NORM_ROWS * WARP)


class Spans(NamedTuple):
    """A gathered row is `number` spans of `size` values: a convolution's taps, or attention's heads."""

    number: int
    size: int
    spacing: int  # of the spans in the result, with zeros between
    row_step: int = 0  # from one span to the next in the source
    column_step: int = 0
    stride: int = 1  # from one result row to the next in the source
    first_row: int = 0


class Gather(NamedTuple):
    x: Matrix  # float32; rows outside a clip read as zeros
    clips: Clips
    clip_step: int  # the source's rows from one clip to the next: 0 if all share it
    spans: Spans
    rows: int  # of one clip in the result
    out: Matrix


@device
def _source_of(job: Gather, clip: int, frame: int, length: int, column: int) -> int:
    """The address of a gathered value, or 0 if that is zero."""
    spans, (span, at) = job.spans, divide(column, job.spans.spacing)
    row = int32(spans.first_row + frame * spans.stride + span * spans.row_step)
    index = int32((clip * job.clip_step + row) * job.x.columns + span * spans.column_step + at)
    return job.x.address + 4 * index if span < spans.number and at < spans.size and 0 <= row < length else 0


@template
def gather(isa: ModuleType, in_fours: bool) -> Kernel:
    """`in_fours`: every span starts and ends at a multiple of four, in the source and in the result."""

    def gather(job: Gather) -> None:
        """A thread makes four values in each quarter of a row."""
        values, quarter = cuda.local.array((4, 4), float32), job.out.columns >> 2
        row, run = divide(ptx.block_index() * THREADS + ptx.thread_index(), quarter >> 2)
        isa.follow_predecessor()
        if row >= job.out.rows:
            return
        clip, frame = divide(row, job.rows)
        length = length_of(job.clips, clip)
        for part in range(4):
            four, column = values[part], part * quarter + 4 * run
            four[0] = four[1] = four[2] = four[3] = 0
            for i in range(1 if in_fours else 4):
                source = _source_of(job, clip, frame, length, column + i)
                if source and in_fours:
                    ptx.load_four(four, source)
                elif source:
                    four[i] = ptx.load_float(source)
        for part in range(4):
            store_run(job.out, row, part * quarter + 4 * run, values[part])

    return Kernel(isa, gather, THREADS)


class Strided(NamedTuple):
    address: int
    dtype: int  # an index into FLOAT_TYPES
    rows: int
    columns: int
    row_step: int  # in bytes
    column_step: int


class Watch(NamedTuple):
    limit: float = 0.0
    report: int = 0  # where to leave a value that is NaN or beyond ±limit


@device
def _check(watch: Watch, value: float) -> None:
    if watch.report and not abs(value) <= float32(watch.limit):
        ptx.store_float(watch.report, value)


class Copy(NamedTuple):
    x: Strided
    out: Matrix  # float32 with any number of columns; what x does not cover becomes zero
    watch: Watch = Watch()
    second_watch: Watch = Watch()
    frames: int = 0
    note: int = 0  # where to write `frames`


@device
def _load(address: int, dtype: int) -> float:
    if dtype < 2:
        value: float = ptx.load_half(address) if dtype == 0 else ptx.load_bfloat(address)
    else:
        value = ptx.load_float(address) if dtype == 2 else ptx.load_double(address)
    return value


@template
def copy(isa: ModuleType, run: int) -> Kernel:
    """A thread copies a `run` of 1, or of 4 if x is float32 and the rows of both are whole runs at multiples of 16."""

    def copy(job: Copy) -> None:
        index, x, values = run * (ptx.block_index() * THREADS + ptx.thread_index()), job.x, cuda.local.array(4, float32)
        row, column = divide(index, job.out.columns)
        isa.follow_predecessor()
        values[0] = values[1] = values[2] = values[3] = 0
        if row < x.rows and column < x.columns:
            source = x.address + row * x.row_step + column * x.column_step
            if run == 4:
                ptx.load_four(values, source)
            else:
                values[0] = _load(source, x.dtype)
        for i in range(run):
            _check(job.watch, values[i])
            _check(job.second_watch, values[i])
        if row < job.out.rows:
            target = job.out.address + 4 * index
            ptx.store_four(target, values) if run == 4 else ptx.store_float(target, values[0])
        if index == 0 and job.note:
            ptx.store_int(job.note, job.frames)

    return Kernel(isa, copy, THREADS)
