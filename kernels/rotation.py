"""An orthogonal rotation that spreads outliers over their neighbours before they are rounded to int8.

Applied to both operands of a product it changes nothing. It is a Hadamard transform after fixed sign flips;
without those, a row of positive values would pile up in one coefficient.
"""

import hashlib

from llvmlite import ir
from numba.core import types

from .isa import ISA, LANES
from .memory import offset, read, write
from .native import Floats, inline, primitive
from .vector import FUSED, Emitter, shuffled

ROTATION = 128  # values mixed together
_SIGNED_SCALES = [(-1) ** byte / ROTATION**0.5 for byte in hashlib.shake_128(b"melenc").digest(ROTATION)]


@primitive
def _rotate_once(values: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, values: ir.Value) -> None:
        starts = range(0, ROTATION, LANES)
        x = [b.fmul(read(b, offset(b, values, i)), ISA.floats(_SIGNED_SCALES[i : i + LANES])) for i in starts]
        for distance in (1 << stage for stage in range(ROTATION.bit_length() - 1)):
            if distance < LANES:
                partners = [lane ^ distance for lane in range(LANES)]
                signs = ISA.floats([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
                x = [b.fadd(b.fmul(v, signs, flags=FUSED), shuffled(b, v, v, partners), flags=FUSED) for v in x]
            else:
                apart = distance // LANES
                x = [b.fsub(x[i ^ apart], v) if i & apart else b.fadd(v, x[i ^ apart]) for i, v in enumerate(x)]
        for i, v in zip(starts, x, strict=True):
            write(b, offset(b, values, i), v)

    return types.void, emit


@inline
def rotate(values: Floats, count: int) -> None:
    """Rotate in place; `count` is a multiple of ROTATION."""
    for i in range(0, count, ROTATION):
        _rotate_once(values + i)
