"""The kernel jobs that compute one fused node. Their temporaries come from an arena and go back to it."""

import numpy as np

from ...kernels import attention, matmul, rows
from ...kernels.isa import Format
from ...kernels.native import Job
from ...kernels.operands import GRAIN
from ...kernels.weights import BYTE, Weights
from ..masks import Mask, key_ranges
from .constants import block_size
from .memory import Arena
from .policy import Arithmetic


def rows_of(x: np.ndarray) -> rows.Rows:
    width = x.shape[-1]
    return rows.Rows(x, x.size, x.size // width, width, width)


def _centre(source: rows.Rows, centred: bool, arena: Arena) -> tuple[list[Job], np.ndarray, list[np.ndarray]]:
    """Jobs that find the centre, the array that then holds it, and what to release after its last use."""
    if not centred:
        return [], np.zeros(rows.padded(source.width), np.float32), []
    centre = arena.take(rows.centre_words(source.width))
    return [*rows.find_centre(source, centre)], centre, [centre]


def product(
    source: rows.Rows,
    weights: Weights,
    bias: np.ndarray,
    gelu: bool,
    residual: np.ndarray | None,
    out: np.ndarray,
    arithmetic: Arithmetic,
    arena: Arena,
    threads: int,
) -> list[Job]:
    rotated = weights.storage == BYTE
    # A tap inside a block can move a product's site, but its weights stay as they were first stored.
    format = min(arithmetic.format, Format.INT8 if rotated else Format.INT16)
    block = weights.block if format == Format.INT8 else block_size(weights.depth, arithmetic.block, GRAIN)
    words = arena.take(rows.strips_words(source.length, format, weights.depth, block))
    strips = rows.Strips(words, source.length, format, weights.depth, block)
    jobs, centre, taken = _centre(source, arithmetic.centred, arena)
    jobs.append(rows.Pack(source, centre, rotated, strips))
    if rotated and arithmetic.centred:
        jobs.append(rotation := rows.rotate_centre(centre, source.width))
        centre = rotation.out
    share = matmul.strips_per_task(source.length, weights.columns, threads)
    add = residual is not None
    jobs.append(matmul.Matmul(strips, weights, arithmetic.centred, centre, bias, gelu, add, residual, out, share))
    arena.release(words, *taken)
    return jobs


def self_attention(
    qkv: np.ndarray, heads: int, scale: float, mask: Mask | None, out: np.ndarray, arithmetic: Arithmetic, arena: Arena
) -> list[Job]:
    frames, width = out.shape
    size, flat = width // heads, qkv.reshape(-1)
    queries, keys, values = (attention.Heads(flat[part * width :], size, 3 * width) for part in range(3))
    layout = attention.Packed(None, heads, frames, size, arithmetic.block, arithmetic.format, arithmetic.format)
    packed = layout._replace(words=arena.take(attention.packed_words(layout)))
    jobs, centre, taken = _centre(rows_of(qkv)._replace(start=width, width=2 * width), arithmetic.centred, arena)
    first_keys, last_keys = key_ranges(mask, frames)
    result = attention.Heads(out, size, width)
    jobs.append(attention.PackKeys(keys, values, centre, centre[width:], packed))
    jobs.append(attention.Attend(queries, heads, frames, scale, first_keys, last_keys, packed, centre[width:], result))
    arena.release(packed.words, *taken)
    return jobs
