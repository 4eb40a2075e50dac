"""out = x · weightsᵀ + bias, with GELU and the residual, in tiles of 128 rows.

Each block stays for many tiles. One group of warps loads, and two multiply: either both on one tile, a slab each,
or taking turns with a tile each, so that one stores its results while the other keeps the tensor cores busy.
"""

from types import ModuleType
from typing import NamedTuple

from numba import cuda
from numba.cuda.types import float32, int32

from . import ptx
from .build import Kernel, template
from .layout import CHUNK, ROW_BYTES, SLAB, Matrix
from .ptx import GROUP, Registers, device, divide, instruction
from .ring import BARRIER_BYTES, make_ring

TILE_ROWS = 2 * SLAB
X, WEIGHTS, OUT = range(3)  # the tile maps

# log2 of the normal distribution's tail beyond a >= 0, lowest power first, fitted so that GELU errs by at most 7e-7.
# It keeps falling past the fitted range, so large arguments need no clamp.
LOG2_NORMAL_TAIL = (-1.0, -1.15104016, -0.459467682, -0.0522838366, 0.00725763192, -0.000496797757)


class Tiling(NamedTuple):
    columns: int
    slots: int
    teams: int  # 1 if both groups work on one tile, 2 if they take turns
    blocks: int = 1  # 2 if blocks pair up, one tile above the other, and each loads half of the weights for both


class Product(NamedTuple):
    depth: int
    terms: int  # 1 for fp16 operands, 2 if x is split, 3 if the weights are too
    bias: int
    scale: float  # undoes a scaling of the weights and the bias
    gelu: bool
    out: Matrix


@device
def _gelu(i: int, sums: Registers) -> None:
    """x Φ(x), the erf form, as max(x, 0) - |x| Φ(-|x|)."""
    distance, exponent = abs(sums[i]), float32(LOG2_NORMAL_TAIL[-1])
    for power in range(len(LOG2_NORMAL_TAIL) - 2, -1, -1):
        exponent = exponent * distance + float32(LOG2_NORMAL_TAIL[power])
    sums[i] = ptx.maximum(sums[i], 0) - distance * ptx.exp2(exponent)


_gelu_of_patch = ptx.unrolled(_gelu, 32)


@template
def matmul(isa: ModuleType, tiling: Tiling) -> Kernel:
    columns, slots, teams, blocks = tiling
    # A thread's sums are (patches, 32). A product runs through all the patches of a slab, starting from its first.
    slabs, count = teams, columns // 2  # of a group, and a thread's sums in each
    x_bytes, slot_bytes = TILE_ROWS * ROW_BYTES, (TILE_ROWS + columns) * ROW_BYTES
    stages, chunks = slots * slot_bytes, columns // CHUNK
    patches, barriers = slabs * chunks, stages + 8 * isa.STAGE_BYTES
    ring = make_ring(isa, 0, barriers, slots, slot_bytes, 8 // teams, blocks)
    multiply, settle = isa.product(columns), instruction("", f"+f*{count}")
    load_weights = isa.load_tile if blocks == 1 else isa.load_tile_for_pair
    give_registers, take_registers = isa.trade_registers(2, 1)

    @device
    def tile_count(job: Product) -> int:
        down = divide(job.out.rows + blocks * TILE_ROWS - 1, blocks * TILE_ROWS)[0]
        return blocks * down * divide(job.out.columns + columns - 1, columns)[0]

    @device
    def corner(job: Product, tile: int) -> tuple[int, int]:
        """Tiles run along the rows, so x is read from memory once while the weights stay in L2."""
        pair, member = divide(tile, blocks)
        down, across = divide(pair, divide(job.out.columns + columns - 1, columns)[0])
        return (down * blocks + member) * TILE_ROWS, across * columns

    @device
    def load_tiles(job: Product) -> None:
        load, tile, share = 0, ptx.block_index() + 0, divide(ptx.block_index(), blocks)[1] * (columns // blocks)
        for k in range(0, min(job.depth, slots * CHUNK), CHUNK):
            isa.prefetch_tile(ptx.tile_map(WEIGHTS), corner(job, tile)[1] + share, k)
        isa.follow_predecessor()
        while tile < tile_count(job):
            row, column = corner(job, tile)
            term, k = job.terms - 1, 0  # the small terms go first, because tensor cores truncate their sums
            while term >= 0:
                slot, full = ring.claim(load)
                isa.load_tile(slot, full, ptx.tile_map(X), row, k + job.depth * (term == 1))
                load_weights(
                    slot + x_bytes + share * ROW_BYTES,
                    full,
                    ptx.tile_map(WEIGHTS),
                    column + share,
                    k + job.depth * (term == 2),
                )
                isa.announce(full, slot_bytes)
                term, k = (term - 1, 0) if k + CHUNK == job.depth else (term, k + CHUNK)
                load += 1
            tile += ptx.block_count()
        isa.finish_loading()

    @device
    def start_from_bias(job: Product, column: int, sums: Registers) -> None:
        for j in range(columns // 8):
            pair = ptx.load_two(job.bias + 4 * (column + 8 * j + 2 * (ptx.lane_index() & 3)))
            for slab in range(slabs):
                patch, at = sums[slab * chunks + (j >> 3)], 4 * (j & 7)
                patch[at], patch[at + 1] = pair
                patch[at + 2], patch[at + 3] = pair

    @device
    def finish_patch(i: int, job: Product, stage: int, sent: Registers, row: int, column: int, sums: Registers) -> None:
        row, column, patch = row + i // chunks * SLAB, column + i % chunks * CHUNK, sums[i]
        if column < job.out.columns:
            if job.scale != 1:
                for at in range(32):
                    patch[at] *= float32(job.scale)
            if job.gelu:
                _gelu_of_patch(patch)
            isa.send_patch(job.out, ptx.tile_map(OUT), stage, sent, row, column, patch)

    finish = ptx.unrolled(finish_patch, patches)

    @device
    def multiply_tiles(job: Product, group: int, warp: int) -> None:
        sums, sent = cuda.local.array((patches, 32), float32), cuda.local.array(1, int32)
        sent[0], stage = 0, ptx.shared_start() + stages + (4 * group + warp) * isa.STAGE_BYTES
        team, first_slab = (group, 0) if teams == 2 else (0, group)
        steps = job.terms * (job.depth >> 6)
        load, tile = team * steps, ptx.block_index() + team * ptx.block_count()
        while tile < tile_count(job):
            row, column = corner(job, tile)
            start_from_bias(job, column, sums)
            if teams == 2 and load > 0:
                ptx.sync_named(1 + team, 2 * GROUP)
            for step in range(steps):
                slot = ring.receive(load + step)
                for slab in range(slabs):
                    settle(sums[slab * chunks])
                isa.begin_products()
                for slab in range(slabs):
                    multiply(sums[slab * chunks], slot + (first_slab + slab) * SLAB * ROW_BYTES, slot + x_bytes)
                isa.commit_products()
                isa.wait_for_earlier_products()
                if step > 0:
                    ring.release(load + step - 1)
            if teams == 2 and tile + ptx.block_count() < tile_count(job):
                ptx.arrive_named(2 - team, 2 * GROUP)
            isa.wait_for_products()
            ring.release(load + steps - 1)
            for slab in range(slabs):
                settle(sums[slab * chunks])
            finish(job, stage, sent, row + first_slab * SLAB + 16 * warp, column, sums)
            load += teams * steps
            tile += teams * ptx.block_count()
        isa.finish_storing()

    def matmul(job: Product) -> None:
        group, warp = divide(ptx.warp_index(), 4)
        if ptx.thread_index() == 0:
            for matrix in range(3):
                isa.open_map(ptx.tile_map(matrix))
            ring.initialise()
            isa.publish_barriers()
        ptx.sync_block()
        if blocks == 2:
            isa.sync_pair()
        if group == 0:
            give_registers()
            if ptx.thread_index() < isa.LOADERS:
                load_tiles(job)
            if blocks == 2:
                isa.sync_pair()
        else:
            take_registers()
            multiply_tiles(job, group - 1, warp)
            if blocks == 2:
                isa.sync_pair()  # the other block may still signal this one's barriers

    return Kernel(isa, matmul, 3 * GROUP, barriers + slots * BARRIER_BYTES, cluster=blocks)
