"""What a product does with its sums: the bias, GELU, the residual, and both halves of a layer norm.

A norm between two products needs no kernel of its own. The first product also writes its result times the norm's
gain, as the second's operand, and the moments of each row. The second then ends the norm on its own sums:

    ((x - mean) / deviation * gain + shift) · w  =  ((x * gain) · w - mean * (gain · w)) / deviation + shift · w

Spare warps prepare each tile's notes in shared memory, so that those that multiply never wait for a load:

    for each two columns    their biases, and then their gain · w or, if the result is float32, the next norm's gains
    for each row            what multiplies its sums, and what multiplies gain · w; not for float32
"""

from types import ModuleType
from typing import NamedTuple

from numba import cuda
from numba.cuda.types import float32, int32

from . import ptx
from .layout import (
    FLOAT,
    HALF,
    PATCH_COLUMNS,
    SLAB,
    TILE_ROWS,
    Matrix,
    Stage,
    first_column,
    first_row,
    store_two_if_above,
)
from .ptx import Registers, device, divide

NOTE_TAKERS = TILE_ROWS // 2
LEAST_VARIANCE = 2.0**-16  # of a row's mean square, so that the operand's rounding is never magnified without bound

# log2 of the normal distribution's tail beyond a >= 0, lowest power first, fitted so that GELU errs by at most 7e-7.
# It keeps falling past the fitted range, so large arguments need no clamp.
LOG2_NORMAL_TAIL = (-1.0, -1.15104016, -0.459467682, -0.0522838366, 0.00725763192, -0.000496797757)


class Moments(NamedTuple):
    """float32 (parts, rows, 2): the sum over a part of a row, and that of the squares."""

    address: int = 0
    parts: int = 0
    pitch: int = 0


class Epilogue(NamedTuple):
    out: Matrix
    bias: int
    scale: float  # undoes a scaling of the operands
    adds: bool = False  # to the float32 that `out` holds
    # A float32 result may begin a norm, and any other may end one.
    moments: Moments = Moments()
    gains: int = 0  # the gain, or gain · w
    operand: Matrix = Matrix(0, 0, 0, HALF)
    share: float = 0.0  # 1 / width
    epsilon: float = 0.0


def notes_bytes(columns: int, format: int) -> int:
    return 8 * columns + 8 * TILE_ROWS * (format != FLOAT)


@device
def _gelu(x: float) -> float:
    """x Φ(x), the erf form, as max(x, 0) - |x| Φ(-|x|)."""
    distance, exponent = abs(x), float32(LOG2_NORMAL_TAIL[-1])
    for power in range(len(LOG2_NORMAL_TAIL) - 2, -1, -1):
        exponent = exponent * distance + float32(LOG2_NORMAL_TAIL[power])
    result: float = ptx.maximum(x, 0) - distance * ptx.exp2(exponent)
    return result


@device
def _note_two_columns(job: Epilogue, note: int, column: int) -> None:
    biases = gains = float32(0), float32(0)
    if column < job.out.columns:
        biases = ptx.load_two(job.bias + 4 * column)
        if job.gains:
            gains = ptx.load_two(job.gains + 4 * column)
    ptx.share_two(note, biases[0], biases[1])
    ptx.share_two(note + 8, gains[0], gains[1])


@device
def _note_two_rows(job: Epilogue, note: int, row: int) -> None:
    moments, sums, loaded = job.moments, cuda.local.array(4, float32), cuda.local.array((4, 4), float32)
    sums[0], sums[1], sums[2], sums[3], part = 0, 0, 0, 0, int32(0)
    address, parts = ptx.opaque(moments.address + 8 * row), int32(moments.parts if row < job.out.rows else 0)
    while part < parts:
        for i in range(4):  # four loads are under way at once
            ptx.load_four(loaded[i], address)
            address = ptx.opaque(address + (moments.pitch if int32(part + i + 1) < parts else 0))
        for i in range(16):
            sums[i & 3] += loaded[i >> 2, i & 3] if int32(part + (i >> 2)) < parts else float32(0)
        part = int32(part + 4)
    for i in range(2):
        mean, square = sums[2 * i] * float32(job.share), sums[2 * i + 1] * float32(job.share)
        variance = ptx.maximum(square - mean * mean, square * float32(LEAST_VARIANCE)) + float32(job.epsilon)
        factor = ptx.reciprocal_root(variance) if moments.parts else float32(1)
        ptx.share_two(note + 8 * i, factor * float32(job.scale), -mean * factor)


def make_epilogue(isa: ModuleType, columns: int, pieces: int, slabs: int, format: int, gelu: bool) -> ModuleType:
    """For a warp that has 16 rows in each of `slabs` slabs, and finishes each in `pieces` strips."""
    width, floats = columns // pieces, format == FLOAT
    patches, count = width // PATCH_COLUMNS, width // 2
    rounds = -(-columns // (2 * NOTE_TAKERS))
    strips = isa.make_strips(patches, format)

    @device
    def take_notes(job: Epilogue, notes: int, taker: int, row: int, column: int) -> None:
        for i in range(rounds):
            at = int32(2 * (i * NOTE_TAKERS + taker))
            if at < columns:
                _note_two_columns(job, int32(notes + 8 * at), int32(column + at))
        if not floats:
            _note_two_rows(job, notes + 8 * columns + 16 * taker, row + 2 * taker)

    @device
    def request_residual(job: Epilogue, stage: Stage, row: int, column: int) -> None:
        """For one strip. The product asks for the first, and `finish` for the others."""
        if job.adds:
            strips.request_floats(stage, row, column)

    @ptx.unrolled(count // 4)
    def add_bias(j: int, strip: Registers, column_notes: int, factors: Registers) -> None:
        noted = ptx.shared_four(column_notes + 64 * j)
        for i in range(4):
            factor, offset = factors[i >> 1, 0], noted[i & 1]
            value = strip[4 * j + i] * factor + (offset if floats else offset + factors[i >> 1, 1] * noted[2 + (i & 1)])
            strip[4 * j + i] = _gelu(value) if gelu else value

    @ptx.unrolled(count // 4)
    def apply_gain(j: int, strip: Registers, column_notes: int) -> None:
        gains = ptx.shared_two(column_notes + 64 * j + 8)
        for i in range(4):
            strip[4 * j + i] *= gains[i & 1]

    @device
    def store_moments(job: Epilogue, row: int, column: int, strip: Registers) -> None:
        """Columns past the last hold zeros."""
        start = job.moments.address + divide(column, width)[0] * job.moments.pitch
        rows = job.out.rows if ptx.lane_index() & 3 == 0 and column < job.out.columns else 0
        for half in range(2):
            total, squares = float32(0), float32(0)
            for j in range(count // 4):
                left, right = strip[4 * j + 2 * half], strip[4 * j + 2 * half + 1]
                total += left + right
                squares += left * left + right * right
            at = first_row(row) + 8 * half
            store_two_if_above(rows, at, start + 8 * at, ptx.sum_over_lanes(total, 2), ptx.sum_over_lanes(squares, 2))

    @ptx.unrolled(slabs * pieces)
    def finish(i: int, job: Epilogue, stage: Stage, notes: int, row: int, column: int, sums: Registers) -> None:
        strip, factors = sums[i // pieces, i % pieces * count :], cuda.local.array((2, 2), float32)
        row, column = row + i // pieces * SLAB, column + i % pieces * width
        column_notes = ptx.opaque_word(notes + 8 * first_column(i % pieces * width))
        for half in range(2):
            note = notes + 8 * columns + 8 * (first_row(row & (TILE_ROWS - 1)) + 8 * half)
            factors[half, 0], factors[half, 1] = (float32(job.scale), float32(0)) if floats else ptx.shared_two(note)
        if floats and i > 0:
            request_residual(job, stage, row, column)
        add_bias(strip, column_notes, factors)
        if not floats:
            strips.send_halves(strip, job.out, stage, row, column)
            return
        strips.send_floats(strip, job.out, job.adds, stage, row, column)
        if job.gains:
            store_moments(job, row, column, strip)
            apply_gain(strip, column_notes)
            strips.send_halves(strip, job.operand, stage, row, column)

    return ptx.namespace(take_notes=take_notes, request_residual=request_residual, finish=finish)
