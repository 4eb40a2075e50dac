"""Flash attention over a matrix of [queries | keys | values] that holds several clips, one below the other.

A task is one head and a slab of queries for each multiplying group. The groups share the keys and values but do not
wait for each other, so some use the tensor cores while others take exponentials.

A weight is 2 ** (score - peak). A row's peak is its highest score when it was last raised, and it is raised only when
a weight would leave fp16's range: most blocks need no maximum and no rescaling.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from numba import cuda
from numba.cuda.types import float32, int32

from . import ptx
from .build import Kernel, template
from .layout import CHUNK, PATCH_COLUMNS, PATCH_ROWS, ROW_BYTES, SLAB, Matrix, low_halves, strip_store
from .ptx import GROUP, Registers, device, divide, instruction
from .ring import BARRIER_BYTES, make_ring
from .rows import Clips, length_of

QUERIES, KEYS = range(2)  # tile maps of the same matrix; values are loaded as keys are
HIDDEN, NO_PEAK = np.float32(-np.inf), np.float32(-1e38)
LARGEST_WEIGHT = 2.0**15  # within fp16


class Tiling(NamedTuple):
    size: int  # of a head: 64 or 128
    parts: int  # 2 if the operands are split
    groups: int
    keys: int  # in a block
    slots: int  # each holds a block of keys and their values; one is released only once the next has come
    query_slots: int = 2
    resident: int = 1  # blocks that share a multiprocessor


class Attention(NamedTuple):
    clips: Clips
    ranges: int  # for each row of a clip, its first key and the one after its last; neither may ever fall
    heads: int
    scale: float  # positive, and for powers of two
    out: Matrix


@template
def attention(isa: ModuleType, tiling: Tiling) -> Kernel:
    size, parts, groups, keys, slots, query_slots, resident = tiling
    assert slots > 1, "the groups would wait for ever"
    chunks, count, sum_count, key_steps = size // CHUNK, keys // 2, size // 2, keys // 16
    # A slot holds one tile for each part and chunk.
    query_tile, key_tile = groups * SLAB * ROW_BYTES, keys * ROW_BYTES
    query_bytes, key_bytes = parts * chunks * query_tile, parts * chunks * key_tile
    barriers = query_slots * query_bytes + slots * 2 * key_bytes
    query_barriers = barriers + slots * BARRIER_BYTES
    query_ring = make_ring(isa, 0, query_barriers, query_slots, query_bytes, isa.ANNOUNCERS, 4 * groups)
    ring = make_ring(isa, query_slots * query_bytes, barriers, slots, 2 * key_bytes, isa.ANNOUNCERS, 4 * groups)
    multiply_first, multiply = isa.product(keys, fresh=True), isa.product(keys)
    store_strip = strip_store(size // PATCH_COLUMNS)
    settle_scores, settle_sums = instruction("", f"+f*{count}"), instruction("", f"+f*{sum_count}")
    settle_weights = instruction("", f"+r*{parts * keys // 4}")
    give_registers, take_registers = isa.trade_registers(groups, resident)

    @device
    def tasks_in_head(job: Attention) -> int:
        return divide(job.clips.rows + groups * SLAB - 1, groups * SLAB)[0]

    @device
    def key_range(job: Attention, length: int, query: int) -> tuple[int, int]:
        """Rows past the clip's end see at least its last key, so that they stay finite."""
        entry = job.ranges + 8 * min(query, job.clips.rows - 1)
        return int32(min(ptx.load_int(entry), length - 1)), int32(min(ptx.load_int(entry + 4), length))

    @device
    def locate(job: Attention, task: int) -> tuple[int, int, int, int, int, int]:
        """The clip's first row and length, the head's column, the first query, and the range of keys."""
        rest, share = divide(task, tasks_in_head(job))
        clip, head = divide(rest, job.heads)
        length, query = max(length_of(job.clips, clip), 1), share * groups * SLAB
        first, last = key_range(job, length, query)[0], key_range(job, length, query + groups * SLAB - 1)[1]
        return clip * job.clips.rows, length, head * size, query, first, last

    @device
    def load_parts(job: Attention, slot: int, full: int, tile_map: int, row: int, column: int, tile: int) -> None:
        for part in range(parts):
            for chunk in range(chunks):
                at = part * 3 * job.heads * size + column + chunk * CHUNK
                isa.load_tile(slot + (part * chunks + chunk) * tile, full, ptx.tile_map(tile_map), row, at)

    @device
    def load_tasks(job: Attention) -> None:
        load, done, task = int32(0), 0, ptx.block_index() + 0
        while task < job.clips.number * job.heads * tasks_in_head(job):
            top, _, column, query, key, last = locate(job, task)
            if done == 0:
                isa.follow_predecessor()
            slot, full = query_ring.claim(done)
            load_parts(job, slot, full, QUERIES, top + query, column, query_tile)
            isa.announce(full, query_bytes)
            while key < last:
                slot, full = ring.claim(load)
                load_parts(job, slot, full, KEYS, top + key, job.heads * size + column, key_tile)
                load_parts(job, slot + key_bytes, full, KEYS, top + key, 2 * job.heads * size + column, key_tile)
                isa.announce(full, 2 * key_bytes)
                key, load = int32(key + keys), int32(load + 1)
            done += 1
            task += ptx.block_count()
        isa.finish_loading()

    @device
    def score(scores: Registers, queries: int, block: int) -> None:
        isa.begin_products()
        multiply_first(scores, queries + (parts - 1) * chunks * query_tile, block)
        for i in range(1, (2 * parts - 1) * chunks):  # low · high, high · low, high · high
            term, chunk = i // chunks, i % chunks
            query_part, key_part = (parts - 1) * (term == 0), 1 * (term == 1)
            query_at, key_at = query_part * chunks + chunk, key_part * chunks + chunk
            multiply(scores, queries + query_at * query_tile, block + key_at * key_tile)
        isa.commit_products()
        isa.wait_for_products()
        settle_scores(scores)

    @device
    def hide(job: Attention, scores: Registers, length: int, query: int, key: int) -> None:
        key += 2 * (ptx.lane_index() & 3)
        for half in range(2):
            first, last = key_range(job, length, query + (ptx.lane_index() >> 2) + 8 * half)
            first, last = int32(first - key), int32(last - key)
            for j in range(keys // 8):
                for e in range(2):
                    at, seen = 4 * j + 2 * half + e, (first <= 8 * j + e) & (8 * j + e < last)
                    scores[at] = scores[at] if seen else HIDDEN

    @device
    def raise_peaks(scores: Registers, scale: float, peaks: Registers, totals: Registers, sums: Registers) -> None:
        """Bring each row's peak up to its highest score, and rescale what came before."""
        for half in range(2):
            even, odd = scores[2 * half], scores[2 * half + 1]
            for j in range(1, keys // 8):
                even, odd = ptx.maximum(even, scores[4 * j + 2 * half]), ptx.maximum(odd, scores[4 * j + 2 * half + 1])
            peak = ptx.maximum(even, odd)
            peak = ptx.maximum(peak, ptx.swap_floats(peak, 1))
            peak = ptx.maximum(ptx.maximum(peak, ptx.swap_floats(peak, 2)) * scale, peaks[half])
            decay, peaks[half] = ptx.exp2(peaks[half] - peak), peak
            totals[half] *= decay
            for j in range(size // 8):
                for e in range(2):
                    sums[4 * j + 2 * half + e] *= decay

    @device
    def exponentiate(weights: Registers, scores: Registers, scale: float, peaks: Registers, gains: Registers) -> None:
        for i in range(keys // 4):
            left = ptx.exp2(scores[2 * i] * scale - peaks[i & 1])
            right = ptx.exp2(scores[2 * i + 1] * scale - peaks[i & 1])
            gains[i & 1] = left + right if i < 2 else gains[i & 1] + left + right
            weights[0, i >> 2, i & 3] = ptx.to_halves(left, right)
            if parts == 2:
                weights[1, i >> 2, i & 3] = low_halves(left, right)

    @device
    def add_values(sums: Registers, weights: Registers, block: int) -> None:
        """This only starts the products: the next wait finishes them."""
        settle_weights(weights)
        settle_sums(sums)
        isa.begin_products()
        for term in range(2 * parts - 1):
            for chunk in range(chunks):
                values = block + ((term == 2) * chunks + chunk) * key_tile
                for step in range(key_steps):
                    isa.weigh(sums[32 * chunk :], weights[1 * (term == 1), step], values, step)
        isa.commit_products()

    @device
    def store_mean(out: Matrix, row: int, column: int, sums: Registers, totals: Registers) -> None:
        for half in range(2):
            totals[half] = ptx.reciprocal(ptx.sum_over_lanes(totals[half], 2))
        for i in range(sum_count):
            sums[i] *= totals[(i >> 1) & 1]
        store_strip(sums, out, row, column)

    @device
    def attend_tasks(job: Attention, group: int, warp: int) -> None:
        scores, sums = cuda.local.array(count, float32), cuda.local.array(sum_count, float32)
        peaks, totals = cuda.local.array(2, float32), cuda.local.array(2, float32)
        weights, gains = cuda.local.array((parts, key_steps, 4), int32), cuda.local.array(2, float32)
        scale = ptx.swap_floats(job.scale, 0)  # a value that the assembler cannot convert anew for every block
        load, done, task = int32(0), 0, ptx.block_index() + 0
        while task < job.clips.number * job.heads * tasks_in_head(job):
            top, length, column, query, first, last = locate(job, task)
            query += group * SLAB + PATCH_ROWS * warp
            # All of this warp's queries see the blocks that start between these two keys.
            open_from = key_range(job, length, query + PATCH_ROWS - 1)[0]
            open_to = int32(key_range(job, length, query)[1] - keys)
            peaks[0], peaks[1], totals[0], totals[1] = NO_PEAK, NO_PEAK, 0, 0
            for i in range(sum_count):
                sums[i] = 0
            queries, key = query_ring.receive(done) + group * SLAB * ROW_BYTES, first
            while key < last:
                block = ring.receive(load)
                score(scores, queries, block)
                settle_sums(sums)
                if key != first:
                    ring.release(load - 1)
                is_open = (open_from <= key) & (key <= open_to)
                is_usual = is_open & (key != first)
                if is_usual:
                    exponentiate(weights, scores, scale, peaks, gains)
                if not is_usual or ptx.any_lane_above(ptx.maximum(gains[0], gains[1]), LARGEST_WEIGHT):
                    if not is_open:
                        hide(job, scores, length, query, key)
                    raise_peaks(scores, scale, peaks, totals, sums)
                    settle_scores(scores)  # or the compiler would keep the scaled scores of the first attempt
                    exponentiate(weights, scores, scale, peaks, gains)
                totals[0], totals[1] = totals[0] + gains[0], totals[1] + gains[1]
                add_values(sums, weights, block + key_bytes)
                key, load = int32(key + keys), int32(load + 1)
            isa.wait_for_products()
            settle_sums(sums)
            ring.release(load - 1)
            query_ring.release(done)
            out = Matrix(job.out.address, top + job.clips.rows, job.out.columns, job.out.format)
            store_mean(out, top + query, column, sums, totals)
            done += 1
            task += ptx.block_count()

    def attention(job: Attention) -> None:
        group, warp = divide(ptx.warp_index(), 4)
        if ptx.thread_index() == 0:
            isa.open_map(ptx.tile_map(QUERIES))
            isa.open_map(ptx.tile_map(KEYS))
            ring.initialise()
            query_ring.initialise()
            isa.publish_barriers()
        ptx.sync_block()
        if group == 0:
            give_registers()
            if warp < isa.LOADING_WARPS:
                load_tasks(job)
        else:
            take_registers()
            attend_tasks(job, group - 1, warp)

    return Kernel(isa, attention, (groups + 1) * GROUP, query_barriers + query_slots * BARRIER_BYTES, resident=resident)
