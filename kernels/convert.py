"""Heads in float32 or fp16: reading and writing either, and the kernel that converts and rotates them."""

from typing import NamedTuple

from llvmlite import ir
from numba.core import types

from .isa import ISA, LANES
from .isa.portable import I32, call
from .memory import load, load_some, store, store_some
from .native import Floats, Halves, Pointer, ceil_div, inline, kernel, primitive, round_up
from .vector import VECTOR, Emitter, Vector, lanes_below

TOKENS_PER_TASK = 16


class Tensor(NamedTuple):
    """A (heads, tokens, head size) view. Both pointers hold one address, and `is_half` says which is right."""

    is_half: bool
    floats: Floats
    halves: Halves
    head_stride: int
    token_stride: int


@primitive
def _load_halves(pointer: types.Type, count: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
        address, name = b.bitcast(pointer, ISA.halves.as_pointer()), f"llvm.masked.load.v{LANES}i16.p0"
        return ISA.widen(b, call(b, name, ISA.halves, address, I32(2), lanes_below(b, count), ISA.halves(0)))

    return VECTOR, emit


@primitive
def _store_halves(pointer: types.Type, count: types.Type, value: types.Type) -> Emitter:
    """Round to nearest, ties to even. `ISA.narrow` truncates, so the rounding is done first, in float32."""

    def emit(b: ir.IRBuilder, pointer: ir.Value, count: ir.Value, value: ir.Value) -> None:
        words = b.bitcast(value, ISA.ints)
        exponent, smallest = b.and_(words, ISA.ints(0x7F800000)), ISA.ints((127 - 14) << 23)
        exponent = b.select(b.icmp_signed("<", exponent, smallest), smallest, exponent)
        # A float32 2 ** 13 times as large has fp16's spacing, so adding it rounds, and taking it off is exact.
        sign = b.and_(words, ISA.ints(0x80000000))
        rounder = b.bitcast(b.or_(b.add(exponent, ISA.ints(13 << 23)), sign), ISA.floats)
        halves = ISA.narrow(b, b.fsub(b.fadd(value, rounder), rounder))
        address, name = b.bitcast(pointer, ISA.halves.as_pointer()), f"llvm.masked.store.v{LANES}i16.p0"
        call(b, name, ir.VoidType(), halves, address, I32(2), lanes_below(b, count))

    return types.void, emit


@inline
def place_of(tensor: Tensor, head: int, token: int) -> int:
    return head * tensor.head_stride + token * tensor.token_stride


@inline
def read(tensor: Tensor, place: int, count: int) -> Vector:
    """Up to `count` values, then zeros."""
    if not tensor.is_half:
        return load_some(tensor.floats + place, count)
    return load(tensor.halves + place) if count >= LANES else _load_halves(tensor.halves + place, count)


@inline
def write(tensor: Tensor, place: int, count: int, value: Vector) -> None:
    if tensor.is_half:
        _store_halves(tensor.halves + place, count, value)
    else:
        store_some(tensor.floats + place, count, value)


class Turns(NamedTuple):
    """Rotary embedding: a row of `pairs` cosines and sines for each token. The rest of a head is left as it is."""

    cos: Floats = None
    sin: Floats = None
    pairs: int = 0
    interleaved: bool = False  # a pair is two neighbours, not one value from each half


class Convert(NamedTuple):
    """out = source, turned."""

    source: Tensor
    out: Tensor
    heads: int
    tokens: int
    head_size: int
    turns: Turns

    @property
    def tasks(self) -> int:
        return ceil_div(self.tokens, TOKENS_PER_TASK)

    @property
    def scratch_words(self) -> int:
        return round_up(self.head_size, LANES)


@inline
def _turn(row: Floats, cos: Floats, sin: Floats, pairs: int, interleaved: bool) -> None:
    if interleaved:
        for i in range(pairs):
            x, y = row[2 * i], row[2 * i + 1]
            row[2 * i], row[2 * i + 1] = x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]
        return
    for i in range(0, pairs, LANES):
        x, y = load_some(row + i, pairs - i), load_some(row + pairs + i, pairs - i)
        c, s = load_some(cos + i, pairs - i), load_some(sin + i, pairs - i)
        store_some(row + i, pairs - i, x * c - y * s)
        store_some(row + pairs + i, pairs - i, y * c + x * s)


@kernel
def convert(jobs: Pointer[Convert], task: int, scratch: Floats) -> None:
    source, out, heads, tokens, size, turns = jobs[0]
    cos, sin, pairs, interleaved = turns
    for head in range(heads):
        for token in range(task * TOKENS_PER_TASK, min(tokens, (task + 1) * TOKENS_PER_TASK)):
            for i in range(0, size, LANES):
                store(scratch + i, read(source, place_of(source, head, token) + i, size - i))
            _turn(scratch, cos + token * pairs, sin + token * pairs, pairs, interleaved)
            for i in range(0, size, LANES):
                write(out, place_of(out, head, token) + i, size - i, load(scratch + i))
