"""Which tiles a kernel should work in, and the maps by which it finds them."""

import ctypes
from types import ModuleType

import numpy as np
from cuda.bindings import driver

from ...kernels.cuda import attention, hopper, matmul, rows
from ...kernels.cuda.layout import CHUNK, FLOAT, HALF, SLAB, SPLIT, TILE_ROWS, Matrix, row_bytes
from ...kernels.native import ceil_div, round_up
from .gpu import Gpu, check

MAP_BYTES = 128

AMPERE_PRODUCT = matmul.Tiling(128, teams=1)
_NARROW = matmul.Tiling(64, teams=1), matmul.Tiling(128, teams=1, down=2), matmul.Tiling(128, teams=2, down=2)
_FOR_SPLIT = *_NARROW, matmul.Tiling(128, teams=2, down=4, across=2), matmul.Tiling(160, teams=2, down=2)
HOPPER_PRODUCTS = {  # by the result's format, which decides what fits in registers and shared memory
    HALF: (*_FOR_SPLIT, matmul.Tiling(192, teams=2, down=2), matmul.Tiling(192, teams=2, down=4, across=2)),
    SPLIT: _FOR_SPLIT,
    FLOAT: (*_NARROW, matmul.Tiling(128, teams=1, down=4, across=2), matmul.Tiling(192, teams=2, down=2, pieces=2)),
}
# Each with the microseconds that one wave of its tasks takes over 1500 keys.
HOPPER_ATTENTIONS = {
    attention.Tiling(64, 1, groups=1, keys=128, slots=3, query_slots=1, resident=2): 14.2,
    attention.Tiling(64, 1, groups=3, keys=128, slots=4): 18.3,
    attention.Tiling(64, 1, groups=4, keys=64, slots=8): 23.3,
}
HOPPER_SPLIT_ATTENTION = attention.Tiling(64, 2, groups=2, keys=128, slots=2)


def tile_count(tiling: matmul.Tiling, out: Matrix) -> int:
    down, across = ceil_div(out.rows, TILE_ROWS), ceil_div(out.columns, tiling.columns)
    return round_up(down, tiling.down) * round_up(across, tiling.across)


def capacity(gpu: Gpu, tiling: matmul.Tiling) -> int:
    """How many of a product's blocks run at once. Some multiprocessors are too far apart to join a cluster."""
    cluster = tiling.down * tiling.across
    if cluster == 1:
        return gpu.multiprocessors
    # Any kernel that takes all of shared memory answers for one that has yet to be compiled.
    stand_in = rows.copy(hopper, 1)._replace(shared_bytes=hopper.SHARED_BYTES, cluster=cluster)
    return cluster * gpu.clusters_at_once(stand_in)


def product_tiling(isa: ModuleType, out: Matrix, depth: int, gpu: Gpu) -> matmul.Tiling:
    def cycles(tiling: matmul.Tiling) -> float:
        """Fitted to an H100 at its power limit, where every row that is read from L2 lowers the clock."""
        waves = ceil_div(tile_count(tiling, out), capacity(gpu, tiling))
        rows_read = TILE_ROWS / tiling.across + tiling.columns / tiling.down
        products = 600 + depth / 16 * max(tiling.columns + 0.16 * rows_read, 104)
        stores = tiling.columns * (38 if out.format == FLOAT else 14)
        if tiling.teams == 1:
            return waves * (products + stores)
        return waves * max(products, (products + 3.3 * stores) / 2) + 1.3 * stores  # slower beside the other's loads

    if isa is not hopper:
        return AMPERE_PRODUCT
    return min((tiling for tiling in HOPPER_PRODUCTS[out.format] if capacity(gpu, tiling)), key=cycles)


def task_count(tiling: attention.Tiling, heads: int, length: int) -> int:
    return heads * ceil_div(length, tiling.groups * SLAB)


def attention_tiling(
    isa: ModuleType, size: int, parts: int, heads: int, length: int, multiprocessors: int
) -> attention.Tiling:
    """`heads` counts those of all clips."""

    def cost(tiling: attention.Tiling) -> float:
        waves = ceil_div(task_count(tiling, heads, length), multiprocessors * tiling.resident)
        return waves * HOPPER_ATTENTIONS[tiling]

    if isa is hopper and size == 64:
        return min(HOPPER_ATTENTIONS, key=cost) if parts == 1 else HOPPER_SPLIT_ATTENTION
    groups, keys = (1, 32) if size * parts > 128 else (2, 64)
    return attention.Tiling(size, parts, groups, keys, slots=4 if size * parts == 64 else 2, query_slots=1)


def tile_map(isa: ModuleType, matrix: Matrix, tile_rows: int, tile_columns: int = CHUNK) -> bytes:
    """The description by which tiles of a matrix are loaded or stored. Tiles may reach past its last row."""
    pitch, size = row_bytes(matrix), 4 if matrix.format == FLOAT else 2
    if isa is not hopper:
        return np.array([matrix.address, pitch, matrix.rows, tile_rows], np.int64).tobytes().ljust(MAP_BYTES, b"\0")
    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    encoded = check(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_FLOAT{8 * size}"),
            2,
            matrix.address,
            [wide(pitch // size), wide(matrix.rows)],
            [wide(pitch)],
            [narrow(tile_columns), narrow(tile_rows)],
            [narrow(1), narrow(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{size * tile_columns}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
        )
    )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
