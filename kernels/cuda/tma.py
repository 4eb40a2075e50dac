"""Hopper's copy engine (TMA): tiles come in through it, and results leave."""

from collections.abc import Callable
from types import ModuleType

from numba.cuda.types import int32

from . import ptx
from .layout import (
    FLOAT,
    FLOATS_MAP,
    HALVES_MAP,
    PATCH_COLUMNS,
    PATCH_ROWS,
    ROW_BYTES,
    SPLIT,
    Matrix,
    Stage,
    low_halves,
    swizzled,
)
from .ptx import Registers, device, instruction, lane_index, sync_warp

HALF_PATCH_BYTES, FLOAT_PATCH_BYTES = 2 * PATCH_ROWS * PATCH_COLUMNS, 4 * PATCH_ROWS * PATCH_COLUMNS

wait = instruction("{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra L; }", "r r")

# A whole warp calls these and one lane acts. In a branch of one lane, each would cost a loop over the lanes.
_ELECTED = ".reg .pred p; elect.sync _|p, -1; @p"
_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
_OPERANDS = "[$0], [$2, {$4, $3}], [$1]"
announce = instruction(f"{{ {_ELECTED} mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1; }}", "r r")
load_tile = instruction(f"{{ {_ELECTED} {_COPY} {_OPERANDS}; }}", "r r l r r")
_evict_first = instruction("createpolicy.fractional.L2::evict_first.b64 $0;", "=l", pure=True)
_evict_as_usual = instruction("createpolicy.fractional.L2::evict_normal.b64 $0;", "=l", pure=True)

_store_tile = instruction("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$0, {$2, $1}], [$3];", "l r r r")
_commit_stores = instruction("cp.async.bulk.commit_group;")
finish_storing = instruction("cp.async.bulk.wait_group.read 0;")
_wait_for_all_stores_but_the_last = instruction("cp.async.bulk.wait_group.read 1;")
_publish = instruction("fence.proxy.async.shared::cta;")
_is_elected = instruction("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", "=r")  # always the same lane
_stage_square = instruction("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", "r r r r r")


@device
def cache_policy(is_last_use: bool) -> int:
    return int(_evict_first() if is_last_use else _evict_as_usual())


def tile_loader(sharers: int) -> Callable[..., None]:
    """`load_tile` with two more arguments: a bit for each block of the cluster that gets it, and a cache policy."""
    multicast, mask = (".multicast::cluster", ", m") if sharers > 1 else ("", "")
    copy = f"{_COPY}{multicast}.L2::cache_hint {_OPERANDS}{mask}, $6;"
    return instruction(f"{{ .reg .b16 m; cvt.u16.u32 m, $5; {_ELECTED} {copy} }}", "r r l r r r l")


def make_strips(patches: int, format: int) -> ModuleType:
    """Moves a warp's strip between registers and a product's results, by way of its stage and the copy engine.

    A staged float32 patch is swizzled as a tile is. One in fp16 has rows of 64 bytes, with piece p at p ^ (r // 2 % 4).
    """

    def sender(matrix: int, size: int, first: int, last: int) -> Callable[[Stage, int, int, int], None]:
        @device
        def send(stage: Stage, row: int, column: int, columns_left: int) -> None:
            _publish()
            sync_warp()
            if _is_elected():
                for i in range(first, last):
                    if int32(columns_left) > PATCH_COLUMNS * i:
                        _store_tile(ptx.tile_map(matrix), row, column + PATCH_COLUMNS * i, stage.address + i * size)
                _commit_stores()

        return send

    @device
    def wait_until_free() -> None:
        finish_storing()
        sync_warp()

    @device
    def request_floats(stage: Stage, row: int, column: int) -> None:
        wait_until_free()
        for i in range(patches):
            at = stage.address + i * FLOAT_PATCH_BYTES
            load_tile(at, stage.barrier, ptx.tile_map(FLOATS_MAP), row, column + PATCH_COLUMNS * i)
        announce(stage.barrier, patches * FLOAT_PATCH_BYTES)

    @device
    def place_of_pair(stage: Stage, pair: int) -> int:
        lane, patch, j = lane_index(), pair >> 3, (pair >> 1) & 3
        start = int32(swizzled(stage.address, lane >> 2, 2 * j + ((lane >> 1) & 1)) + 8 * (lane & 1))
        return int(ptx.opaque_word(start) + patch * FLOAT_PATCH_BYTES + 8 * (pair & 1) * ROW_BYTES)

    def float_sender(first: int, last: int) -> Callable[[Registers, Matrix, bool, Stage, int, int], None]:
        send, start, end = sender(FLOATS_MAP, FLOAT_PATCH_BYTES, first, last), 8 * first, 8 * last

        @device
        def send_part(strip: Registers, out: Matrix, adds: bool, stage: Stage, row: int, column: int) -> None:
            if adds:
                for pair in range(start, end):
                    left, right = ptx.shared_two(place_of_pair(stage, pair))
                    strip[2 * pair] += left
                    strip[2 * pair + 1] += right
            for pair in range(start, end):
                ptx.share_two(place_of_pair(stage, pair), strip[2 * pair], strip[2 * pair + 1])
            send(stage, row, column, out.columns - column)

        return send_part

    # Floats leave in two parts, and halves can follow through the room of the first while the second is leaving.
    send_first, send_rest = float_sender(0, (patches + 1) // 2), float_sender((patches + 1) // 2, patches)

    @device
    def send_floats(strip: Registers, out: Matrix, adds: bool, stage: Stage, row: int, column: int) -> None:
        if adds:
            wait(stage.barrier, stage.arrivals[0] & 1)
            stage.arrivals[0] += 1
        else:
            wait_until_free()
        send_first(strip, out, adds, stage, row, column)
        send_rest(strip, out, adds, stage, row, column)

    def half_stager(convert: Callable[..., int]) -> Callable[[Registers, Stage], None]:
        @ptx.unrolled(2 * patches)
        def stage_halves(i: int, strip: Registers, stage: Stage) -> None:
            lane, at = lane_index(), 8 * i
            piece = (2 * (i & 1) + (lane >> 4)) ^ ((lane >> 1) & 3)
            address = ptx.opaque_word(stage.address + 64 * (lane & 15) + 16 * piece) + (i >> 1) * HALF_PATCH_BYTES
            left = convert(strip[at], strip[at + 1]), convert(strip[at + 2], strip[at + 3])
            right = convert(strip[at + 4], strip[at + 5]), convert(strip[at + 6], strip[at + 7])
            _stage_square(address, left[0], left[1], right[0], right[1])

        return stage_halves

    stage_high, stage_low = half_stager(ptx.to_halves), half_stager(low_halves)
    send_staged_halves = sender(HALVES_MAP, HALF_PATCH_BYTES, 0, patches)

    @device
    def send_halves(strip: Registers, out: Matrix, stage: Stage, row: int, column: int) -> None:
        _wait_for_all_stores_but_the_last() if format == FLOAT else finish_storing()
        sync_warp()
        stage_high(strip, stage)
        send_staged_halves(stage, row, column, out.columns - column)
        if format == SPLIT:
            wait_until_free()
            stage_low(strip, stage)
            send_staged_halves(stage, row, out.columns + column, out.columns - column)

    return ptx.namespace(request_floats=request_floats, send_floats=send_floats, send_halves=send_halves)
