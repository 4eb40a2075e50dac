"""The micro-kernel: a strip block times a panel block, summed in registers. Every product goes through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from .isa import ISA, LANES, PANEL, STRIP, Format
from .isa.portable import F32, I32, call
from .memory import LINE, hint, offset, read, write
from .native import Floats, inline, primitive
from .operands import INT8, INT16, PANEL_HEADER, steps_of
from .vector import Emitter, spread

Sums = dict[tuple[int, int], ir.Value]
_ROWS, _COLUMNS = range(STRIP), range(0, PANEL, LANES)


@contextmanager
def _loop(b: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """A loop of at least one turn that LLVM leaves as it is: unrolled, the sums no longer fit the registers."""
    before, body, after = b.block, b.append_basic_block("step"), b.append_basic_block("summed")
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(count.type)
    yield index
    following = b.add(index, count.type(1))
    index.add_incoming(count.type(0), before)
    index.add_incoming(following, b.block)
    options = ir.MDValue(b.module, [], str(len(b.module.metadata)))
    options.operands = options, b.module.add_metadata(["llvm.loop.unroll.disable"])  # it must name itself first
    b.cbranch(b.icmp_signed("<", following, count), body, after).set_metadata("llvm.loop", options)
    b.position_at_end(after)


def _sum(b: ir.IRBuilder, format: Format, strip: ir.Value, panel: ir.Value, steps: ir.Value, ahead: ir.Value) -> Sums:
    word = steps.type
    starts = {j: read(b, offset(b, panel, PANEL + j), ISA.ints) if format == INT8 else ISA.ints(0) for j in _COLUMNS}
    sums = {(i, j): cgutils.alloca_once_value(b, starts[j]) for i, j in product(_ROWS, _COLUMNS)}
    with _loop(b, steps) as index:
        hint(b, offset(b, ahead, b.mul(index, word(STRIP))), 3)
        rows = offset(b, strip, b.add(b.mul(b.and_(index, word(-LANES)), word(STRIP - 1)), index))
        step = offset(b, panel, b.mul(index, word(PANEL)))
        columns = {j: read(b, offset(b, step, PANEL_HEADER + j), ISA.ints) for j in _COLUMNS}
        for i in _ROWS:
            row = spread(b, read(b, offset(b, rows, LINE + i * LANES), I32), ISA.ints)
            for j in _COLUMNS:
                b.store(ISA.dot(b, format, b.load(sums[i, j]), row, columns[j]), sums[i, j])
    return {place: b.load(slot) for place, slot in sums.items()}


def _flush(
    b: ir.IRBuilder, format: Format, sums: Sums, strip: ir.Value, panel: ir.Value, out: ir.Value, add: bool
) -> None:
    """Write or add the sums to (STRIP, PANEL) floats at `out`, with their scales applied."""
    column_units = {j: read(b, offset(b, panel, j)) for j in _COLUMNS}
    for i in _ROWS:
        row_unit = spread(b, read(b, offset(b, strip, i), F32))
        for j in _COLUMNS:
            place = offset(b, out, i * PANEL + j)
            if format == Format.FLOAT32:
                value = b.bitcast(sums[i, j], ISA.floats)
                write(b, place, b.fadd(value, read(b, place)) if add else value)
                continue
            value = b.fmul(b.sitofp(sums[i, j], ISA.floats), column_units[j])
            if add:  # left to itself LLVM fuses only some rows, and a frame's bits depend on its place in the strip
                write(b, place, call(b, f"llvm.fmuladd.v{LANES}f32", ISA.floats, value, row_unit, read(b, place)))
            else:
                write(b, place, b.fmul(value, row_unit))


def _tile(format: Format, add: bool) -> Callable[..., Any]:
    def emit(
        b: ir.IRBuilder, out: ir.Value, strip: ir.Value, panel: ir.Value, steps: ir.Value, ahead: ir.Value
    ) -> None:
        if format in ISA.formats:
            _flush(b, format, _sum(b, format, strip, panel, steps, ahead), strip, panel, out, add)

    def tile(*arguments: types.Type) -> Emitter:
        return types.void, emit

    return primitive(tile)


def _multiplier(add: bool) -> Callable[[int, Floats, Floats, Floats, int, Floats], None]:
    float32_tile, int16_tile, int8_tile = (_tile(format, add) for format in Format)

    @inline
    def multiply(format: int, out: Floats, strip: Floats, panel: Floats, depth: int, ahead: Floats) -> None:
        steps = steps_of(format, depth)
        if format == INT8:
            int8_tile(out, strip, panel, steps, ahead)
        elif format == INT16:
            int16_tile(out, strip, panel, steps, ahead)
        else:
            float32_tile(out, strip, panel, steps, ahead)

    return multiply


TILE = STRIP * PANEL
# out (STRIP, PANEL) = or += strip · panel, prefetching the strip block at `ahead` meanwhile.
multiply, multiply_add = _multiplier(add=False), _multiplier(add=True)
