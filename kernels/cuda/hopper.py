"""Hopper: the copy engine (TMA) loads tiles, and a group of four warps multiplies them asynchronously (wgmma)."""

from collections.abc import Callable

from .layout import ADD, FLOAT, PATCH_ROWS, ROW_BYTES, SPLIT, Matrix, low_halves, swizzled
from .ptx import Registers, device, instruction, lane_index, sync_warp, to_halves

SUFFIX, STARTS_EARLY = "a", True  # "a" names the instructions that no later GPU has
LOADERS = 1  # the threads that take part in loading a tile
STAGE_BYTES = 2 * PATCH_ROWS * ROW_BYTES  # a warp's two buffers for results

# A kernel may start while the one before it is finishing, and must not touch its memory until this returns.
follow_predecessor = instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")

open_map = instruction("prefetch.tensormap [$0];", "l")
publish_barriers = instruction("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")
wait = instruction("{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra L; }", "r r")
announce = instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r r")
finish_loading = instruction("")

_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
load_tile = instruction(f"{_COPY} [$0], [$2, {{$4, $3}}], [$1];", "r r l r r")
prefetch_tile = instruction("cp.async.bulk.prefetch.tensor.2d.L2.global [$0, {$2, $1}];", "l r r")

# Two blocks can form a pair that loads a tile once for both.
load_tile_for_pair = instruction(
    f"{{ .reg .b16 both; mov.b16 both, 3; {_COPY}.multicast::cluster [$0], [$2, {{$4, $3}}], [$1], both; }}",
    "r r l r r",
)
arrive_in_block = instruction(
    "{ .reg .b32 a; mapa.shared::cluster.u32 a, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [a]; }", "r r"
)
sync_pair = instruction("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

_OUT = "bulk_group [$0, {$2, $1}], [$3]; cp.async.bulk.commit_group;"
_store_tile = instruction(f"cp.async.bulk.tensor.2d.global.shared::cta.{_OUT}", "l r r r")
_add_tile = instruction(f"cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.{_OUT}", "l r r r")
_wait_for_earlier_stores = instruction("cp.async.bulk.wait_group.read 1;")
finish_storing = instruction("cp.async.bulk.wait_group.read 0;")
_publish = instruction("fence.proxy.async.shared::cta;")
_stage_square = instruction("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", "r r r r r")
_stage_two = instruction("st.shared.v2.f32 [$0], {$1, $2};", "r f f")

begin_products = instruction("wgmma.fence.sync.aligned;")
commit_products = instruction("wgmma.commit_group.sync.aligned;")
wait_for_products = instruction("wgmma.wait_group.sync.aligned 0;")
wait_for_earlier_products = instruction("wgmma.wait_group.sync.aligned 1;")


def trade_registers(groups: int, blocks: int) -> tuple[Callable[[], None], Callable[[], None]]:
    """The instructions by which the loading group gives its registers up, and `groups` others take them."""
    at_launch = 512 // blocks // (groups + 1) // 8 * 8
    taken = min(232, (at_launch * (groups + 1) - 24) // groups // 8 * 8)
    if taken <= at_launch:
        return instruction(""), instruction("")
    kept = at_launch * (groups + 1) - taken * groups
    return instruction(f"setmaxnreg.dec.sync.aligned.u32 {kept};"), instruction(
        f"setmaxnreg.inc.sync.aligned.u32 {taken};"
    )


@device
def _next_buffer(stage: int, sent: Registers) -> int:
    _wait_for_earlier_stores()
    sync_warp()
    sent[0] ^= 1
    return int(stage + sent[0] * PATCH_ROWS * ROW_BYTES)


@device
def _send(out: Matrix, out_map: int, row: int, column: int, buffer: int) -> None:
    _publish()
    sync_warp()
    if lane_index() == 0:
        if out.format == ADD:
            _add_tile(out_map, row, column, buffer)
        else:
            _store_tile(out_map, row, column, buffer)


def _half_stager(convert: Callable[..., int]) -> Callable[[int, Registers], None]:
    @device
    def stage_halves(buffer: int, sums: Registers) -> None:
        for j in range(4):
            upper = convert(sums[8 * j], sums[8 * j + 1]), convert(sums[8 * j + 4], sums[8 * j + 5])
            lower = convert(sums[8 * j + 2], sums[8 * j + 3]), convert(sums[8 * j + 6], sums[8 * j + 7])
            address = swizzled(buffer, lane_index() & 15, 2 * j + (lane_index() >> 4))
            _stage_square(address, upper[0], lower[0], upper[1], lower[1])

    return stage_halves


_stage_high, _stage_low = _half_stager(to_halves), _half_stager(low_halves)


@device
def send_patch(out: Matrix, out_map: int, stage: int, sent: Registers, row: int, column: int, sums: Registers) -> None:
    """`store_patch` by way of shared memory and the copy engine. `sent[0]` says which buffer was used last."""
    lane = lane_index()
    if out.format >= FLOAT:
        for side in range(2):
            buffer = _next_buffer(stage, sent)
            for i in range(8):
                address = swizzled(buffer, (lane >> 2) + 8 * (i & 1), (i & 6) + ((lane >> 1) & 1)) + 8 * (lane & 1)
                _stage_two(address, sums[16 * side + 2 * i], sums[16 * side + 2 * i + 1])
            _send(out, out_map, row, column + 32 * side, buffer)
        return
    buffer = _next_buffer(stage, sent)
    _stage_high(buffer, sums)
    _send(out, out_map, row, column, buffer)
    if out.format == SPLIT:
        buffer = _next_buffer(stage, sent)
        _stage_low(buffer, sums)
        _send(out, out_map, row, out.columns + column, buffer)


@device
def _describe(tile: int) -> int:
    """wgmma's descriptor: 128-byte swizzle, 1024 bytes from one eight rows to the next, and the address."""
    return (1 << 62) | (64 << 32) | (1 << 16) | ((tile & 0x3FFFF) >> 4)


def product(columns: int, *, fresh: bool = False) -> Callable[[Registers, int, int], None]:
    """sums += left · rightᵀ for tiles of 64 and of `columns` rows. A `fresh` product overwrites the sums."""
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16"
    add = instruction(f"{name} $0, $1, $2, 1, 1, 1, 0, 0;", f"+f*{columns // 2} l l")
    first = instruction(f"{name} $0, $1, $2, 0, 1, 1, 0, 0;", f"=f*{columns // 2} l l") if fresh else add

    @device
    def multiply(sums: Registers, left: int, right: int) -> None:
        left, right = _describe(left), _describe(right)
        first(sums, left, right)
        for step in range(1, 4):
            add(sums, left + 2 * step, right + 2 * step)

    return multiply


_weigh = instruction("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 $0, $1, $2, 1, 1, 1, 1;", "+f*32 r*4 l")


@device
def weigh(sums: Registers, weights: Registers, tile: int, step: int) -> None:
    """sums += weights · the step-th 16 rows of a tile, for 16 columns of fp16 weights in registers."""
    _weigh(sums, weights, _describe(tile) + step * ROW_BYTES)
