"""out = x · weightsᵀ and its epilogue, in tiles of 128 rows.

Each block stays for many tiles. One group of warps loads, and two multiply: either both on one tile, a slab each,
or taking turns with a tile each, so that one stores its results while the other keeps the tensor cores busy.

Blocks may form a cluster on neighbouring tiles. Each then loads a share of what several need, for all of them.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from numba import cuda
from numba.cuda.types import float32, int32

from . import ptx
from .build import Kernel, template
from .epilogue import NOTE_TAKERS, Epilogue, make_epilogue, notes_bytes
from .layout import CHUNK, FLOAT, PATCH_COLUMNS, PATCH_ROWS, ROW_BYTES, SLAB, TILE_ROWS, WEIGHTS_MAP, X_MAP, Stage
from .ptx import GROUP, WARP, Registers, device, divide, instruction
from .ring import BARRIER_BYTES, make_ring

WARPS = 8  # that multiply
EARLY_STEPS = 2  # whose weights are loaded while the kernel before is finishing; more would hold up the first x


class Tiling(NamedTuple):
    columns: int
    teams: int  # 1 if both groups work on one tile, 2 if they take turns
    down: int = 1  # a cluster's tiles one above the other, which share their weights
    across: int = 1  # and side by side, which share their x
    pieces: int = 1  # in which a tile's columns are stored; more need less shared memory


class Product(NamedTuple):
    tiles: int  # of whole clusters
    clusters_across: int
    depth: int
    terms: int  # 1 for fp16 operands, 2 if x is split, 3 if the weights are too
    is_last_use: bool  # of each tile of the operands, which L2 should then let go first
    epilogue: Epilogue


@template
def matmul(isa: ModuleType, tiling: Tiling, format: int, gelu: bool) -> Kernel:
    columns, teams, down, across, pieces = tiling
    blocks, slabs, count = down * across, teams, columns // 2  # `slabs` of a group, and a thread's sums in each
    x_bytes, slot_bytes = TILE_ROWS * ROW_BYTES, (TILE_ROWS + columns) * ROW_BYTES
    patch_bytes = isa.FLOAT_PATCH_BYTES if format == FLOAT else isa.HALF_PATCH_BYTES
    stage_bytes, note_bytes = columns // pieces // PATCH_COLUMNS * patch_bytes, notes_bytes(columns, format)
    # Shared memory holds each warp's stage, the slots, two tiles' notes, and the barriers of all three.
    others = WARPS * (stage_bytes + 8) + 2 * (note_bytes + BARRIER_BYTES)
    slots = (isa.SHARED_BYTES - others) // (slot_bytes + BARRIER_BYTES)
    notes_start = WARPS * stage_bytes + slots * slot_bytes
    note_barriers = notes_start + 2 * note_bytes
    stage_barriers = note_barriers + 2 * BARRIER_BYTES
    barriers = stage_barriers + WARPS * 8
    ring = make_ring(isa, WARPS * stage_bytes, barriers, slots, slot_bytes, isa.ANNOUNCERS, WARPS // teams, blocks)
    notes = make_ring(isa, notes_start, note_barriers, 2, note_bytes, NOTE_TAKERS, WARPS // teams)
    epilogue = make_epilogue(isa, columns, pieces, slabs, format, gelu)
    settle = instruction("", f"+f*{count}")
    load_for_row, load_for_column = isa.tile_loader(across), isa.tile_loader(down)
    first_row_of_blocks, first_column_of_blocks = sum(1 << down * i for i in range(across)), (1 << down) - 1
    give_registers, take_registers = isa.trade_registers(2, 1)

    @device
    def corner(job: Product, tile: int) -> tuple[int, int]:
        """Clusters run along the rows, so x is read from memory once while the weights stay in L2."""
        cluster, member = divide(tile, blocks)
        (above, before), (right, below) = divide(cluster, job.clusters_across), divide(member, down)
        return int32((above * down + below) * TILE_ROWS), int32((before * across + right) * columns)

    @device
    def load_x(slot: int, full: int, row: int, k: int, policy: int) -> None:
        right, below = divide(divide(ptx.block_index(), blocks)[1], down)
        share, sharers = right * (TILE_ROWS // across), first_row_of_blocks << below
        load_for_row(slot + share * ROW_BYTES, full, ptx.tile_map(X_MAP), row + share, k, sharers, policy)

    @device
    def load_weights(slot: int, full: int, column: int, k: int, policy: int) -> None:
        right, below = divide(divide(ptx.block_index(), blocks)[1], down)
        share, sharers = below * (columns // down), first_column_of_blocks << down * right
        slot += x_bytes + share * ROW_BYTES
        load_for_column(slot, full, ptx.tile_map(WEIGHTS_MAP), column + share, k, sharers, policy)

    @device
    def load_tiles(job: Product, row: int, column: int) -> None:
        load, tile, early = int32(0), ptx.block_index(), int32(min(job.depth >> 6, EARLY_STEPS))
        policy = isa.cache_policy(job.is_last_use)
        for step in range(EARLY_STEPS):
            if step < early:
                slot, full, _ = ring.locate(step)
                load_weights(slot, full, column, step * CHUNK + job.depth * (job.terms == 3), policy)
        isa.follow_predecessor()
        while tile < job.tiles:
            term, k = int32(job.terms - 1), int32(0)  # the small terms go first: tensor cores truncate their sums
            while term >= 0:
                slot, full = ring.claim(load)
                load_x(slot, full, row, k + job.depth * (term == 1), policy)
                if load >= early:
                    load_weights(slot, full, column, k + job.depth * (term == 2), policy)
                isa.announce(full, slot_bytes)
                load, k = int32(load + 1), int32(k + CHUNK)
                if k == int32(job.depth):
                    term, k = int32(term - 1), int32(0)
            tile = int32(tile + ptx.block_count())
            row, column = corner(job, tile)
        isa.finish_loading()

    @device
    def take_notes(job: Product) -> None:
        done, tile = int32(0), ptx.block_index()
        isa.follow_predecessor()
        while tile < job.tiles:
            (slot, full), (row, column) = notes.claim(done), corner(job, tile)
            epilogue.take_notes(job.epilogue, slot, ptx.thread_index() & (NOTE_TAKERS - 1), row, column)
            ptx.arrive(full)
            done, tile = int32(done + 1), int32(tile + ptx.block_count())

    def stepper(multiply: Callable[[Registers, int, int], None]) -> Callable[[Registers, int, int], None]:
        @device
        def step(sums: Registers, load: int, first_slab: int) -> None:
            slot = ring.receive(load)
            isa.begin_products()
            for slab in range(slabs):
                multiply(sums[slab], slot + (first_slab + slab) * SLAB * ROW_BYTES, slot + x_bytes)
            isa.commit_products()

        return step

    first_step, next_step = stepper(isa.product(columns, fresh=True)), stepper(isa.product(columns))

    @device
    def later_steps(sums: Registers, load: int, end: int, first_slab: int) -> None:
        while load != end:
            next_step(sums, load, first_slab)
            isa.wait_for_earlier_products()
            ring.release(load - 1)
            load = int32(load + 1)

    @device
    def multiply_tiles(job: Product, warp: int) -> None:
        sums, arrivals = cuda.local.array((slabs, count), float32), cuda.local.array(1, int32)
        start, arrivals[0] = ptx.shared_start(), 0
        stage = Stage(start + warp * stage_bytes, start + stage_barriers + 8 * warp, arrivals)
        team, first_slab = (warp >> 2, 0) if teams == 2 else (0, warp >> 2)
        steps = int32(job.terms * (job.depth >> 6))
        done, tile = int32(team), int32(ptx.block_index() + team * ptx.block_count())
        while tile < job.tiles:
            row, column = corner(job, tile)
            row += first_slab * SLAB + PATCH_ROWS * (warp & 3)
            if teams == 2 and done > 0:
                ptx.sync_named(1 + team, 2 * GROUP)
            load, end = int32(done * steps + 1), int32((done + 1) * steps)
            first_step(sums, load - 1, first_slab)
            # Warps ask for their residuals one by one, or the operands would have to wait behind them.
            turn = int32(0)
            while format == FLOAT and turn < WARPS:
                pause = int32(load + (steps >> 4))
                later_steps(sums, load, pause, first_slab)
                if turn == warp:
                    epilogue.request_residual(job.epilogue, stage, row, column)
                load, turn = pause, int32(turn + 1)
            later_steps(sums, load, end, first_slab)
            if teams == 2 and tile + ptx.block_count() < job.tiles:
                ptx.arrive_named(2 - team, 2 * GROUP)
            noted = notes.receive(done)
            isa.wait_for_products()
            ring.release(end - 1)
            for slab in range(slabs):
                settle(sums[slab])
            epilogue.finish(job.epilogue, stage, noted, row, column, sums)
            notes.release(done)
            done, tile = int32(done + teams), int32(tile + teams * ptx.block_count())
        isa.finish_storing()

    @device
    def initialise(warp: int) -> None:
        """Shared out among the warps, because the tensor cores are idle until it is done."""
        if ptx.lane_index() == 0:
            if warp == 1:
                ring.initialise()
            elif warp == 2:
                notes.initialise()
            elif warp == 3:
                for matrix in range(4):
                    isa.open_map(ptx.tile_map(matrix))
            elif warp >= 4:
                ptx.init_barrier(ptx.shared_start() + stage_barriers + 8 * (warp - 4), 1)
            isa.publish_barriers()

    def matmul(job: Product) -> None:
        warp, (row, column) = ptx.warp_index(), corner(job, ptx.block_index())
        initialise(warp)
        isa.sync_cluster() if blocks > 1 else ptx.sync_block()
        if warp < 4:
            give_registers()
            if warp < isa.LOADING_WARPS:
                load_tiles(job, row, column)
            elif warp >= 4 - NOTE_TAKERS // WARP:
                take_notes(job)
            if blocks > 1:
                isa.sync_cluster()
        else:
            take_registers()
            multiply_tiles(job, warp - 4)
            if blocks > 1:
                isa.sync_cluster()  # the other blocks may still signal this one's barriers

    return Kernel(isa, matmul, 3 * GROUP, barriers + slots * BARRIER_BYTES, cluster=blocks)
