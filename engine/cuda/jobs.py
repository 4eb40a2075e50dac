"""Kernel launches for each kind of work."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from ...kernels.cuda import attention, matmul, rows
from ...kernels.cuda.epilogue import Epilogue, Moments
from ...kernels.cuda.layout import (
    CHUNK,
    FLOAT,
    HALF,
    PATCH_COLUMNS,
    PATCH_ROWS,
    SLAB,
    SPLIT,
    TILE_ROWS,
    Matrix,
    row_bytes,
)
from ...kernels.cuda.rows import Clips, Spans
from ...kernels.functions import LOG2_E
from ...kernels.native import ceil_div, round_up
from ..errors import MelencError
from ..masks import Mask, key_ranges
from .constants import Layer
from .gpu import Launch
from .memory import Heap
from .tilings import attention_tiling, capacity, product_tiling, task_count, tile_count, tile_map

HEAD_SIZES = (64, 128)


class NextNorm(NamedTuple):
    gain: int
    scale: float  # the gain was multiplied by it
    width: int
    epsilon: float


class HalfNormed(NamedTuple):
    """What a product leaves for the next when they share the norm between them."""

    operand: Matrix
    moments: Matrix
    norm: NextNorm


def _as_moments(matrix: Matrix) -> Moments:
    return Moments(matrix.address, matrix.rows, row_bytes(matrix))


class Jobs:
    """Collects launches. Products and attention read operands in `format`, which is HALF or SPLIT."""

    def __init__(self, isa: ModuleType, format: int, heap: Heap) -> None:
        self.isa, self.format, self.heap = isa, format, heap
        self.launches: list[Launch] = []
        self._multiprocessors = heap.gpu.multiprocessors
        self._ranges: dict[tuple[Mask | None, int], int] = {}

    def normalise(self, x: Matrix, width: int, gain: Matrix, shift: Matrix, epsilon: float, out: Matrix) -> None:
        job = rows.Normalise(x.address, gain.address, shift.address, float(epsilon), out)
        self.launches.append(Launch(rows.normalise(self.isa, width), ceil_div(out.rows, rows.NORM_ROWS), job))

    def gather(self, x: Matrix, clips: Clips, spans: Spans, out: Matrix) -> None:
        """If x holds only one clip, all of the result's clips come from it. x is float32, or fp16 in whole pairs."""
        if x.format == HALF:  # each pair moves as the bits of one float
            x, out = (matrix._replace(columns=matrix.columns // 2, format=FLOAT) for matrix in (x, out))
            spans = spans._replace(size=spans.size // 2, spacing=spans.spacing // 2, column_step=spans.column_step // 2)
        job = rows.Gather(x, clips, clips.rows * (x.rows > clips.rows), spans, out.rows // clips.number, out)
        kernel = rows.gather(self.isa, not any(size % 4 for size in (spans.size, spans.spacing, spans.column_step)))
        self.launches.append(Launch(kernel, ceil_div(out.rows * out.columns, 16 * rows.THREADS), job))

    def product(
        self,
        x: Matrix | HalfNormed,
        layer: Layer,
        gelu: bool,
        out: Matrix,
        adds: bool = False,
        next_norm: NextNorm | None = None,
    ) -> HalfNormed | None:
        """It `adds` to what `out` holds, or overwrites it. With a `next_norm`, it also makes the next product's x."""
        weights, halves = layer.weights, out
        epilogue = Epilogue(out, layer.bias, weights.scale, adds)
        if isinstance(x, HalfNormed):
            epilogue = epilogue._replace(
                bias=layer.bias_after_norm,
                scale=weights.scale / x.norm.scale,
                moments=_as_moments(x.moments),
                gains=layer.weight_sums,
                share=1 / x.norm.width,
                epsilon=float(x.norm.epsilon),
            )
            x = x.operand
        terms = 1 + (x.format == SPLIT) + (weights.matrix.format == SPLIT)
        tiling, half_normed = product_tiling(self.isa, out, terms * x.columns, self.heap.gpu), None
        if next_norm:
            halves = self.heap.take(out.rows, out.columns, HALF)
            moments = self.heap.take(ceil_div(out.columns * tiling.pieces, tiling.columns), 2 * out.rows, FLOAT)
            epilogue = epilogue._replace(moments=_as_moments(moments), gains=next_norm.gain, operand=halves)
            half_normed = HalfNormed(halves, moments, next_norm)
        maps = (
            tile_map(self.isa, x, TILE_ROWS // tiling.across),
            tile_map(self.isa, weights.matrix, tiling.columns // tiling.down),
            *(tile_map(self.isa, result, PATCH_ROWS, PATCH_COLUMNS) for result in (halves, out)),
        )
        kernel = matmul.matmul(self.isa, tiling, out.format, gelu)
        tiles, blocks = tile_count(tiling, out), capacity(self.heap.gpu, tiling)
        clusters_across = ceil_div(out.columns, tiling.across * tiling.columns)
        # In a single wave all blocks read the same depth at the same time, and never again.
        job = matmul.Product(tiles, clusters_across, x.columns, terms, tiles <= blocks and terms == 1, epilogue)
        self.launches.append(Launch(kernel, min(tiles, blocks), job, b"".join(maps)))
        return half_normed

    def attention(
        self, qkv: Matrix, clips: Clips, heads: int, size: int, scale: float, mask: Mask | None, out: Matrix
    ) -> None:
        """qkv may be an operand already if the heads have one of HEAD_SIZES. Others are padded with zeros."""
        if size > HEAD_SIZES[-1]:
            raise MelencError(f"the GPU's attention takes heads of up to {HEAD_SIZES[-1]} values, not {size}")
        if not scale > 0:
            raise MelencError(f"the GPU's attention needs a positive scale, not {scale}")
        spacing, operand, result = round_up(size, CHUNK), qkv, out
        if qkv.format == FLOAT:
            operand = self.heap.take(qkv.rows, 3 * heads * spacing, self.format)
            self.gather(qkv, clips, Spans(3 * heads, size, spacing, column_step=size), operand)
        if spacing != size:
            result = self.heap.take(out.rows, heads * spacing, FLOAT)
        self._attend(operand, clips, heads, spacing, scale, mask, result)
        if result is not out:
            self.gather(result, clips, Spans(heads, size, size, column_step=spacing), out)
            self.heap.release(result)
        if operand is not qkv:
            self.heap.release(operand)

    def _attend(
        self, qkv: Matrix, clips: Clips, heads: int, size: int, scale: float, mask: Mask | None, out: Matrix
    ) -> None:
        all_heads, parts = clips.number * heads, 1 if self.format == HALF else 2
        tiling = attention_tiling(self.isa, size, parts, all_heads, clips.rows, self._multiprocessors)
        if (mask, clips.rows) not in self._ranges:
            self._ranges[mask, clips.rows] = self.heap.upload(np.stack(key_ranges(mask, clips.rows), axis=1))
        maps = tile_map(self.isa, qkv, tiling.groups * SLAB) + tile_map(self.isa, qkv, tiling.keys)
        job = attention.Attention(clips, self._ranges[mask, clips.rows], heads, float(scale) * LOG2_E, out)
        blocks = min(task_count(tiling, all_heads, clips.rows), self._multiprocessors * tiling.resident)
        self.launches.append(Launch(attention.attention(self.isa, tiling), blocks, job, maps))
