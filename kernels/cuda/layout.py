"""How matrices lie in memory and in registers, and how results are stored.

In global memory a matrix has a multiple of CHUNK columns, padded with zeros. It is float32, or fp16, or split:
each row is its fp16 values and then, as fp16 again, what the rounding lost.

In shared memory a tile is rows of CHUNK fp16 values, 128 bytes. The 16-byte piece p of row r lies at p ^ (r % 8),
so that eight rows can be read without a bank conflict.

In registers a group of four warps holds a slab of 64 rows, 16 to a warp. Of every eight columns, a thread has

    sums[4 * j + 0], sums[4 * j + 1]    row lane // 4,      columns 8 * j + 2 * (lane % 4) and the next
    sums[4 * j + 2], sums[4 * j + 3]    row lane // 4 + 8,  the same columns
"""

from collections.abc import Callable
from typing import NamedTuple

from .ptx import Registers, device, from_halves, guarded, lane_index, store_four, store_words, swap_words, to_halves

CHUNK, ROW_BYTES, SLAB, PATCH_ROWS = 64, 128, 64, 16
HALF, SPLIT, FLOAT, ADD = range(4)  # ADD is float32 that results are added to


_store_two = guarded("st.global.v2.f32 [$2], {$3, $4};", "l f f")
_add_two = guarded("red.global.add.f32 [$2], $3; red.global.add.f32 [$2+4], $4;", "l f f")
_store_words = guarded("st.global.v2.b32 [$2], {$3, $4};", "l r r")


class Matrix(NamedTuple):
    address: int
    rows: int
    columns: int
    format: int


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


def _float_store(store: Callable[..., None]) -> Callable[..., None]:
    @device
    def store_floats(start: int, pitch: int, rows: int, sums: Registers) -> None:
        for j in range(8):
            for half in range(2):
                at, address = 4 * j + 2 * half, start + 8 * half * pitch + 8 * (lane_index() & 3) + 32 * j
                store(rows, 8 * half, address, sums[at], sums[at + 1])

    return store_floats


def _half_store(convert: Callable[..., int]) -> Callable[..., None]:
    @device
    def store_halves(start: int, pitch: int, rows: int, sums: Registers) -> None:
        """Neighbouring lanes trade a pair, so that four lanes fill a whole 32-byte sector."""
        odd = lane_index() & 1
        for j in range(4):
            for half in range(2):
                at, address = 8 * j + 2 * half, start + 8 * half * pitch + 16 * odd + 4 * (lane_index() & 2) + 32 * j
                left, right = convert(sums[at], sums[at + 1]), convert(sums[at + 4], sums[at + 5])
                traded = swap_words(left if odd else right, 1)
                _store_words(rows, 8 * half, address, traded if odd else left, right if odd else traded)

    return store_halves


_store_floats, _add_floats = _float_store(_store_two), _float_store(_add_two)
_store_high, _store_low = _half_store(to_halves), _half_store(low_halves)


@device
def store_patch(out: Matrix, row: int, column: int, sums: Registers) -> None:
    """Store a warp's 16 rows of CHUNK columns from registers, but none past the last row."""
    row += lane_index() >> 2
    pitch, rows = row_bytes(out), out.rows - row
    start = out.address + row * pitch
    if out.format == ADD:
        _add_floats(start + 4 * column, pitch, rows, sums)
    elif out.format == FLOAT:
        _store_floats(start + 4 * column, pitch, rows, sums)
    else:
        _store_high(start + 2 * column, pitch, rows, sums)
        if out.format == SPLIT:
            _store_low(start + 2 * (out.columns + column), pitch, rows, sums)
