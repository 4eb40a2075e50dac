"""Hopper: the copy engine (TMA) loads tiles, and a group of four warps multiplies them asynchronously (wgmma)."""

from collections.abc import Callable

from . import tma
from .layout import ROW_BYTES
from .ptx import Registers, device, instruction

SUFFIX, STARTS_EARLY = "a", True  # "a" names the instructions that no later GPU has
LOADING_WARPS, ANNOUNCERS = 1, 1  # the second counts threads
SHARED_BYTES = 227 * 1024
HALF_PATCH_BYTES, FLOAT_PATCH_BYTES = tma.HALF_PATCH_BYTES, tma.FLOAT_PATCH_BYTES

load_tile, tile_loader, cache_policy = tma.load_tile, tma.tile_loader, tma.cache_policy
announce, wait, make_strips, finish_storing = tma.announce, tma.wait, tma.make_strips, tma.finish_storing

# A kernel may start while the one before it is finishing, and must not touch its memory until this returns.
follow_predecessor = instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")

open_map = instruction("prefetch.tensormap [$0];", "l")
publish_barriers = instruction("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")
finish_loading = instruction("")

arrive_in_block = instruction(
    "{ .reg .b32 a; mapa.shared::cluster.u32 a, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [a]; }", "r r"
)
sync_cluster = instruction("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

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
