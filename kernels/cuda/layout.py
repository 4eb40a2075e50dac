"""How matrices lie in memory and in registers, and how results are stored.

In global memory a matrix has a multiple of CHUNK columns, padded with zeros. It is float32, or fp16, or split:
each row is its fp16 values and then, as fp16 again, what the rounding lost.

In shared memory a tile is rows of CHUNK fp16 values, 128 bytes. The 16-byte piece p of row r lies at p ^ (r % 8),
so that eight rows can be read without a bank conflict.

In registers a group of four warps holds a slab of 64 rows, and a warp a strip of 16, cut into patches of 32
columns. Of every eight columns, a thread has

    sums[4 * j + 0], sums[4 * j + 1]    row lane // 4,      columns 8 * j + 2 * (lane % 4) and the next
    sums[4 * j + 2], sums[4 * j + 3]    row lane // 4 + 8,  the same columns
"""

from collections.abc import Callable
from typing import NamedTuple

from numba.cuda.types import int32

from .ptx import (
    Registers,
    device,
    from_halves,
    guarded,
    lane_index,
    opaque,
    store_four,
    store_words,
    swap_words,
    to_halves,
    unrolled,
)

CHUNK, ROW_BYTES, SLAB, TILE_ROWS = 64, 128, 64, 128
PATCH_ROWS, PATCH_COLUMNS = 16, 32
HALF, SPLIT, FLOAT = range(3)
X_MAP, WEIGHTS_MAP, HALVES_MAP, FLOATS_MAP = range(4)  # a product's tile maps

store_two_if_above = guarded("st.global.v2.f32 [$2], {$3, $4};", "l f f")
_store_words_if_above = guarded("st.global.v2.b32 [$2], {$3, $4};", "l r r")


class Matrix(NamedTuple):
    address: int
    rows: int
    columns: int
    format: int


class Stage(NamedTuple):
    """A warp's room in shared memory for a strip on its way in or out."""

    address: int
    barrier: int
    arrivals: Registers  # one count


@device
def row_bytes(matrix: Matrix) -> int:
    return matrix.columns * (2 if matrix.format == HALF else 4)


@device
def swizzled(tile: int, row: int, piece: int) -> int:
    return tile + row * ROW_BYTES + 16 * (piece ^ (row & 7))


@device
def low_halves(first: float, second: float) -> int:
    """What rounding two values to fp16 loses."""
    rounded = from_halves(to_halves(first, second))
    return int(to_halves(first - rounded[0], second - rounded[1]))


@device
def store_run(out: Matrix, row: int, column: int, values: Registers) -> None:
    """Store four neighbouring values."""
    start = out.address + row * row_bytes(out)
    if out.format == FLOAT:
        store_four(start + 4 * column, values)
        return
    store_words(start + 2 * column, to_halves(values[0], values[1]), to_halves(values[2], values[3]))
    if out.format == SPLIT:
        low = start + 2 * (out.columns + column)
        store_words(low, low_halves(values[0], values[1]), low_halves(values[2], values[3]))


@device
def first_row(strip_row: int) -> int:
    """The upper of a thread's two rows."""
    return strip_row + (lane_index() >> 2)


@device
def first_column(strip_column: int) -> int:
    return strip_column + 2 * (lane_index() & 3)


def strip_store(patches: int) -> Callable[[Registers, Matrix, int, int], None]:
    """Stores a strip from registers, but nothing past the last row or column."""

    @unrolled(patches)
    def store_floats(i: int, strip: Registers, upper: int, lower: int, rows: int, columns: int) -> None:
        rows = int32(rows if columns > PATCH_COLUMNS * i else 0)
        for j in range(4):
            for half in range(2):
                at, address = 16 * i + 4 * j + 2 * half, (lower if half else upper) + 4 * (PATCH_COLUMNS * i + 8 * j)
                store_two_if_above(rows, 8 * half, address, strip[at], strip[at + 1])

    def half_store(convert: Callable[..., int]) -> Callable[..., None]:
        @unrolled(patches)
        def store_halves(i: int, strip: Registers, upper: int, lower: int, rows: int, columns: int) -> None:
            """Neighbouring lanes trade a pair, so that four lanes fill a whole 32-byte sector."""
            rows, odd = int32(rows if columns > PATCH_COLUMNS * i else 0), lane_index() & 1
            for j in range(2):
                for half in range(2):
                    at, address = 16 * i + 8 * j + 2 * half, (lower if half else upper) + 2 * PATCH_COLUMNS * i + 32 * j
                    left, right = convert(strip[at], strip[at + 1]), convert(strip[at + 4], strip[at + 5])
                    traded = swap_words(left if odd else right, 1)
                    _store_words_if_above(rows, 8 * half, address, traded if odd else left, right if odd else traded)

        return store_halves

    store_high, store_low = half_store(to_halves), half_store(low_halves)

    @device
    def store_strip(strip: Registers, out: Matrix, row: int, column: int) -> None:
        pitch, rows, columns = row_bytes(out), out.rows - first_row(row), int32(out.columns - column)
        start = out.address + first_row(row) * pitch
        if out.format == FLOAT:
            start = opaque(start + 4 * first_column(column))
            store_floats(strip, start, opaque(start + 8 * pitch), rows, columns)
            return
        start = opaque(start + 2 * column + 16 * (lane_index() & 1) + 4 * (lane_index() & 2))
        store_high(strip, start, opaque(start + 8 * pitch), rows, columns)
        if out.format == SPLIT:
            start = opaque(start + 2 * out.columns)
            store_low(strip, start, opaque(start + 8 * pitch), rows, columns)

    return store_strip
