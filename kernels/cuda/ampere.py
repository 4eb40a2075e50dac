"""Ampere and every later GPU: what `hopper` offers, from cp.async, ldmatrix and mma. Products finish at once."""

from collections.abc import Callable
from types import ModuleType

from numba import cuda
from numba.cuda import types

from .layout import PATCH_COLUMNS, ROW_BYTES, Matrix, Stage, first_column, first_row, strip_store, swizzled
from .ptx import (
    WARP,
    Registers,
    device,
    instruction,
    lane_index,
    load_two,
    namespace,
    nothing,
    opaque,
    thread_index,
    unrolled,
)

SUFFIX, STARTS_EARLY = "", False
LOADING_WARPS, ANNOUNCERS = 2, 2 * WARP
_LINES = ANNOUNCERS // 8  # of a tile that are copied at once: a multiple of 8, so a thread's swizzle stays the same
SHARED_BYTES = 99 * 1024  # what every GPU since Ampere has for a block
HALF_PATCH_BYTES = FLOAT_PATCH_BYTES = 0  # nothing is staged

follow_predecessor = open_map = finish_storing = publish_barriers = nothing
begin_products = commit_products = wait_for_products = wait_for_earlier_products = nothing
arrive_in_block = sync_cluster = nothing  # there are no clusters

wait = instruction("{ .reg .pred p; L: mbarrier.test_wait.parity.shared.b64 p, [$0], $1; @!p bra L; }", "r r")
announce = instruction("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", "r r")
finish_loading = instruction("cp.async.wait_all;")

_read_map = instruction("ld.v2.u64 {$0, $1}, [$2];", "=l =l l", pure=True)
_copy = instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "r l r")
_load_square = instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 $0, [$1];", "=r*4 r")
_load_transposed = instruction("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 $0, [$1];", "=r*4 r")
_mma = instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, $4, {$5, $6}, {$7, $8, $9, $10};",
    "=f =f =f =f r*4 r r f f f f",
    pure=True,
)


def trade_registers(groups: int, blocks: int) -> tuple[Callable[[], None], Callable[[], None]]:
    return nothing, nothing


@device
def load_tile(tile: int, barrier: int, tile_map: int, row: int, column: int, *hints: int) -> None:
    """A map is four 64-bit words: the matrix's address, its bytes to a row, its rows, and a tile's rows."""
    (address, pitch), (rows, tile_rows) = _read_map(tile_map), _read_map(tile_map + 16)
    line, piece = thread_index() >> 3, thread_index() & 7
    target, end = types.int32(swizzled(tile, line, piece)), types.int32(tile + tile_rows * ROW_BYTES)
    source = address + min(row + line, rows - 1) * pitch + 2 * column + 16 * piece
    rows_left = types.int32(rows - row - line)
    while target < end:  # two warps keep up with the products only if a copy takes few instructions
        _copy(target, source, 16 if rows_left > 0 else 0)  # the rest is filled with zeros
        target, rows_left = types.int32(target + _LINES * ROW_BYTES), types.int32(rows_left - _LINES)
        source += _LINES * pitch if rows_left > 0 else 0


@device
def cache_policy(is_last_use: bool) -> int:
    return 0


def tile_loader(sharers: int) -> Callable[..., None]:
    return load_tile


def make_strips(patches: int, format: int) -> ModuleType:
    """Strips go straight between registers and global memory."""
    store_strip = strip_store(patches)

    @unrolled(patches)
    def add_patch(i: int, strip: Registers, out: Matrix, row: int, column: int) -> None:
        if column + PATCH_COLUMNS * i < out.columns:
            for pair in range(8):
                at = min(first_row(row) + 8 * (pair & 1), out.rows - 1) * out.columns + first_column(column)
                left, right = load_two(opaque(out.address + 4 * at) + 4 * (PATCH_COLUMNS * i + 8 * (pair >> 1)))
                strip[16 * i + 2 * pair] += left
                strip[16 * i + 2 * pair + 1] += right

    @device
    def send_floats(strip: Registers, out: Matrix, adds: bool, stage: Stage, row: int, column: int) -> None:
        if adds:
            add_patch(strip, out, row, column)
        store_strip(strip, out, row, column)

    @device
    def send_halves(strip: Registers, out: Matrix, stage: Stage, row: int, column: int) -> None:
        store_strip(strip, out, row, column)

    return namespace(request_floats=nothing, send_floats=send_floats, send_halves=send_halves)


@device
def _add_product(sums: Registers, at: int, left: Registers, right: Registers) -> None:
    """Add the product of two 16 × 16 squares to eight sums."""
    for half in range(2):
        i = at + 4 * half
        sums[i], sums[i + 1], sums[i + 2], sums[i + 3] = _mma(
            left, right[2 * half], right[2 * half + 1], sums[i], sums[i + 1], sums[i + 2], sums[i + 3]
        )


def product(columns: int, *, fresh: bool = False) -> Callable[[Registers, int, int], None]:
    @device
    def multiply(sums: Registers, left: int, right: int) -> None:
        rows, others = cuda.local.array(4, types.int32), cuda.local.array(4, types.int32)
        lane, warp = lane_index(), (thread_index() >> 5) & 3
        for i in range(columns // 2 if fresh else 0):
            sums[i] = 0
        for step in range(4):
            _load_square(rows, swizzled(left, 16 * warp + (lane & 15), 2 * step + (lane >> 4)))
            square = swizzled(right, (lane & 7) + 8 * (lane >> 4), 2 * step + ((lane >> 3) & 1))
            for j in range(columns // 16):
                _load_square(others, square + 16 * j * ROW_BYTES)
                _add_product(sums, 8 * j, rows, others)

    return multiply


@device
def weigh(sums: Registers, weights: Registers, tile: int, step: int) -> None:
    values, lane = cuda.local.array(4, types.int32), lane_index()
    for j in range(4):
        _load_transposed(values, swizzled(tile, lane & 15, 2 * j + (lane >> 4)) + 16 * step * ROW_BYTES)
        _add_product(sums, 8 * j, weights, values)
