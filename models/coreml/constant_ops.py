"""MIL's `constexpr_` ops, in their iOS 16 and iOS 18 forms."""

import math
from collections.abc import Mapping

import numpy as np

from ...engine import ops
from ...engine.errors import MelencError
from ...engine.graph import Node, constant
from ...engine.shapes import concrete
from ...engine.tensor_ops import reshaped
from . import compression
from .arguments import Arguments, Lower
from .syntax import ELEMENTS

INDICES = ("uint1", "uint2", "uint3", "uint4", "uint6", "uint8")
SCALES = ("fp16", "fp32")


def _lookup(a: Arguments, indices: Node, element: str) -> tuple[Node, int]:
    """The dense tensor, and the axis along which its entries' vectors lie."""
    tables, entries = a.constant("lut"), 2 ** ELEMENTS[element].bits
    ops.require(tables.shape[-2:-1] == (entries,), f"{element} indices need tables of {entries} entries", tables.shape)
    if tables.shape[-1] != 1 and "vector_axis" not in a:
        raise MelencError("a table of vectors needs a vector_axis")
    axis = a.axis("vector_axis", len(indices.shape), 0)
    return compression.lookup(indices, tables, axis=axis), axis


def lut_to_dense(a: Arguments) -> Node:
    if "shape" in a:
        return compression.packed_lookup(a.constant("indices", ["uint8"]), a.constant("lut"), shape=a.integers("shape"))
    return _lookup(a, a.constant("indices", INDICES), a.element("indices"))[0]


def sparse_to_dense(a: Arguments) -> Node:
    if "shape" in a:
        mask = compression.unpack_mask(a.constant("mask", ["uint8"]), shape=a.integers("shape"))
    else:
        mask = a.constant("mask", ["uint1"])
    return compression.scatter(a.constant("nonzero_data"), mask)


def affine_dequantize(a: Arguments) -> Node:
    data = a.constant("quantized_data")
    rank = len(data.shape)
    axis = a.axis("axis", rank)

    def along_axis(vector: Node) -> Node:
        size = math.prod(concrete(vector.shape))
        ops.require(size in (1, data.shape[axis]), f"a vector does not fit axis {axis}", vector.shape, data.shape)
        return reshaped(vector, *(size if other == axis else 1 for other in range(rank)))

    scale, offset = along_axis(a.constant("scale", SCALES)), along_axis(a.constant("zero_point"))
    return compression.dequantize(data, scale, offset, dtype=ELEMENTS[a.element("scale")].dtype)


def _shift_scale(a: Arguments, data: Node) -> Node:
    offset = a.constant("offset") if "offset" in a else constant(np.zeros((1,) * len(data.shape), np.int8))
    return compression.dequantize(data, a.constant("scale", SCALES), offset, dtype=ELEMENTS[a.element("scale")].dtype)


def _sparse(a: Arguments, dense: Node, mask: Node) -> list[Node]:
    """The two results of an op that keeps a tensor sparse."""
    return [mask, compression.gather(dense, mask, count=math.prod(a.results[-1].shape))]


def sparse_blockwise_shift_scale(a: Arguments) -> list[Node]:
    mask = a.constant("data_mask", ["uint1"])
    return _sparse(a, _shift_scale(a, compression.scatter(a.constant("nonzero_data"), mask)), mask)


def lut_to_sparse(a: Arguments) -> list[Node]:
    mask, indices = a.constant("indices_mask", ["uint1"]), a.constant("indices_nonzero_data", INDICES)
    dense, axis = _lookup(a, compression.scatter(indices, mask), a.element("indices_nonzero_data"))
    # The mask stretches as the values do: it is looked up in a table of all zeros and all ones.
    vector = concrete(a.constant("lut").shape)[-1]
    bits = np.broadcast_to(np.array([[0], [1]], np.uint8), (*(1,) * len(mask.shape), 2, vector))
    return _sparse(a, dense, compression.lookup(mask, constant(bits), axis=axis))


def cast(a: Arguments) -> Node:
    a.text("output_dtype", choices=["fp32"])
    return a.constant("source_val", ["fp16"])


CONSTANT_OPS: Mapping[str, Lower] = {
    "constexpr_affine_dequantize": affine_dequantize,
    "constexpr_blockwise_shift_scale": lambda a: _shift_scale(a, a.constant("data")),
    "constexpr_cast": cast,
    "constexpr_lut_to_dense": lut_to_dense,
    "constexpr_lut_to_sparse": lut_to_sparse,
    "constexpr_sparse_blockwise_shift_scale": sparse_blockwise_shift_scale,
    "constexpr_sparse_to_dense": sparse_to_dense,
}
