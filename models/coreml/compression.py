"""Compressed constants as ops. They work in the stored types, since a constant's value is of its declared type."""

import math

import numpy as np

from ...engine.errors import MelencError
from ...engine.graph import op
from ...engine.ops import require
from ...engine.shapes import Shape, concrete
from ...engine.tensor_ops import Sizes

PACKED_WIDTHS = {2**bits: bits for bits in (1, 2, 4, 6, 8)}  # by the length of the table


def unpack(data: np.ndarray, bits: int, shape: Sizes) -> np.ndarray:
    """The fields of a stream of bits, low bit first, one to a byte."""
    count = math.prod(shape)
    if bits == 1:
        return np.unpackbits(data, count=count, bitorder="little").reshape(shape)
    # The shortest run of bytes that holds whole fields is one little-endian word.
    run = math.lcm(bits, 8) // 8
    words = data if run == 1 else np.pad(data, (0, -len(data) % run)).reshape(-1, run) @ 256 ** np.arange(run)
    fields = np.empty((len(words), 8 * run // bits), np.uint8)
    for index in range(fields.shape[1]):
        fields[:, index] = words >> index * bits & 2**bits - 1
    return fields.reshape(-1)[:count].reshape(shape)


def _widened(values: np.ndarray) -> np.ndarray:
    """NumPy converts fp16 slowly, so it is done before the values are multiplied in number."""
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _require_bytes(data: Shape, bits: int, shape: Sizes) -> Shape:
    require(
        data == (-(-math.prod(shape) * bits // 8),), f"these bytes are not {bits} bits for each element", data, shape
    )
    return shape


def _packed_lookup_shape(indices: Shape, table: Shape, shape: Sizes) -> Shape:
    require(len(table) == 1 and table[0] in PACKED_WIDTHS, "a table must have 2, 4, 16, 64 or 256 entries", table)
    return _require_bytes(indices, PACKED_WIDTHS[concrete(table)[0]], shape)


@op(_packed_lookup_shape, rearranges=True)
def packed_lookup(indices: np.ndarray, table: np.ndarray, shape: Sizes) -> np.ndarray:
    """One table, and indices packed at the width that its length implies."""
    bits, table = PACKED_WIDTHS[len(table)], _widened(table)
    if 8 % bits:
        return np.asarray(table[unpack(indices, bits, shape)])
    by_byte = table[unpack(np.arange(256, dtype=np.uint8), bits, (256, 8 // bits))]
    return np.asarray(by_byte.take(indices, axis=0).reshape(-1)[: math.prod(shape)].reshape(shape))


def _require_blocks(data: Shape, blocks: Shape) -> None:
    pairs = zip(concrete(data), concrete(blocks), strict=False)
    fits = len(data) == len(blocks) and all(0 < count <= size and size % count == 0 for size, count in pairs)
    require(fits, "a tensor cannot be cut into this many blocks", data, blocks)


def _in_blocks(data: np.ndarray, blocks: Sizes) -> np.ndarray:
    """Each axis as two: which block, and where in it."""
    return data.reshape([n for size, count in zip(data.shape, blocks, strict=True) for n in (count, size // count)])


def _lookup_shape(indices: Shape, tables: Shape, axis: int) -> Shape:
    require(bool(indices) and 0 not in indices + tables, "the indices or the tables are empty", indices, tables)
    _require_blocks(indices, tables[:-2])
    return tuple(size * concrete(tables)[-1] if index == axis else size for index, size in enumerate(concrete(indices)))


@op(_lookup_shape, rearranges=True)
def lookup(indices: np.ndarray, tables: np.ndarray, axis: int) -> np.ndarray:
    """tables: (*blocks, entries, vector). Each entry's vector runs along `axis`."""
    *blocks, entries, vector = tables.shape
    first_entries = np.arange(0, math.prod(blocks) * entries, entries).reshape(blocks)
    rows = _in_blocks(indices, tuple(blocks)) + _in_blocks(first_entries, tuple(blocks))
    vectors = _widened(tables).reshape(-1, vector).take(rows.reshape(indices.shape), axis=0)
    shape = concrete(_lookup_shape(indices.shape, tables.shape, axis))
    return np.asarray(np.moveaxis(vectors, -1, axis + 1).reshape(shape))


@op(lambda data, shape: _require_bytes(data, 1, shape), rearranges=True)
def unpack_mask(data: np.ndarray, shape: Sizes) -> np.ndarray:
    return unpack(data, 1, shape)


def _scatter_shape(values: Shape, mask: Shape) -> Shape:
    require(len(values) == 1, "the values of a sparse tensor must be a vector", values)
    return mask


def _places(mask: np.ndarray, count: int) -> np.ndarray:
    places = np.flatnonzero(mask.view(bool))
    if len(places) != count:
        raise MelencError(f"a sparse constant is corrupt: its mask has {len(places):,} set bits for {count:,} values")
    return places


@op(_scatter_shape, rearranges=True)
def scatter(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The values, in order, where the mask is 1."""
    values = _widened(values)
    dense = np.zeros(mask.size, values.dtype)
    dense[_places(mask, len(values))] = values
    return dense.reshape(mask.shape)


@op(lambda dense, mask, count: (count,), rearranges=True)
def gather(dense: np.ndarray, mask: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(dense.reshape(-1)[_places(mask, count)])


def _dequantize_shape(data: Shape, scale: Shape, offset: Shape, dtype: np.dtype) -> Shape:
    _require_blocks(data, scale)
    _require_blocks(data, offset)
    return data


@op(_dequantize_shape, rearranges=True)
def dequantize(data: np.ndarray, scale: np.ndarray, offset: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """scale · (data - offset), where each element of those two serves one block."""
    result = data.astype(np.float32, order="C")
    for operation, operand in (np.subtract, offset), (np.multiply, scale):
        blocks = _in_blocks(result, operand.shape)
        operation(blocks, _in_blocks(operand.astype(np.float32), operand.shape), out=blocks)
    return result.astype(dtype, copy=False)
