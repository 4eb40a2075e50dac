"""Vector loads and stores through pointers. `pointer + n` moves by n elements; nothing checks bounds."""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, type_callable

from .isa import ISA, LANES
from .isa.portable import I8, I16, I32, call
from .native import Floats, inline, primitive
from .vector import VECTOR, WORDS, Emitter, Vector, lanes_below, shuffled, splat

LINE = 16  # 32-bit words in a cache line


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    def typer(pointer: types.Type, count: types.Type) -> types.Type | None:
        return pointer if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer) else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _lower_offset(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return b.gep(args[0], [args[1]])


def offset(b: ir.IRBuilder, pointer: ir.Value, count: ir.Value | int) -> ir.Value:
    return b.gep(pointer, [cgutils.intp_t(count) if isinstance(count, int) else count])


def read(b: ir.IRBuilder, pointer: ir.Value, register: ir.Type = ISA.floats) -> ir.Value:
    """A register from memory; fp16 is widened to float32."""
    if pointer.type.pointee == I16:
        return ISA.widen(b, b.load(b.bitcast(pointer, ISA.halves.as_pointer()), align=2))
    return b.load(b.bitcast(pointer, register.as_pointer()), align=4)


def write(b: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    """A register to memory; through an fp16 pointer it is narrowed, toward zero."""
    narrow = pointer.type.pointee == I16
    value = ISA.narrow(b, value) if narrow else value
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=2 if narrow else 4)


def hint(b: ir.IRBuilder, pointer: ir.Value, locality: int) -> None:
    """Prefetch a line for reading: locality 3 is into L1, 2 into L2. A bad address is harmless."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(pointer, I8.as_pointer()), I32(0), I32(locality), I32(1))


@primitive
def load(pointer: types.Type) -> Emitter:
    return VECTOR, read


@primitive
def load_words(pointer: types.Type) -> Emitter:
    return WORDS, lambda b, pointer: read(b, pointer, ISA.ints)


@primitive
def store(pointer: types.Type, value: types.Type) -> Emitter:
    return types.void, write


@primitive
def prefetch(pointer: types.Type) -> Emitter:
    return types.void, lambda b, pointer: hint(b, pointer, 2)


@primitive
def _load_masked(pointer: types.Type, count: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
        address = b.bitcast(pointer, ISA.floats.as_pointer())
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return call(b, name, ISA.floats, address, I32(4), lanes_below(b, count), ISA.floats(0.0))

    return VECTOR, emit


@primitive
def _store_masked(pointer: types.Type, count: types.Type, value: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, pointer: ir.Value, count: ir.Value, value: ir.Value) -> None:
        address = b.bitcast(pointer, ISA.floats.as_pointer())
        call(b, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, I32(4), lanes_below(b, count))

    return types.void, emit


@inline
def load_some(pointer: Floats, count: int) -> Vector:
    """Up to `count` values, then zeros. Memory past them is not touched."""
    return load(pointer) if count >= LANES else _load_masked(pointer, count)


@inline
def store_some(pointer: Floats, count: int, value: Vector) -> None:
    if count >= LANES:
        store(pointer, value)
    else:
        _store_masked(pointer, count, value)


@inline
def prefetch_span(pointer: Floats, count: int) -> None:
    for i in range(0, count, LINE):
        prefetch(pointer + i)


@inline
def fill(pointer: Floats, count: int, value: float) -> None:
    """Set `count` values, rounded up to whole registers."""
    for i in range(0, count, LANES):
        store(pointer + i, splat(value))


@primitive
def _transpose_square(out: types.Type, out_stride: types.Type, source: types.Type, stride: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, out: ir.Value, out_stride: ir.Value, source: ir.Value, stride: ir.Value) -> None:
        half = LANES // 2
        rows = [read(b, offset(b, source, b.mul(stride, stride.type(i)))) for i in range(LANES)]
        zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles are a transposition
            rows = [shuffled(b, rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
        for i, row in enumerate(rows):
            write(b, offset(b, out, b.mul(out_stride, out_stride.type(i))), row)

    return types.void, emit


@inline
def transpose(out: Floats, source: Floats, rows: int, columns: int) -> None:
    """(rows, columns) -> (columns, rows), both multiples of LANES."""
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            _transpose_square(out + j * rows + i, rows, source + i * columns + j, columns)
