"""A register of LANES float32 values as a Numba type, with arithmetic operators and a few shuffles.

Numba's auto-vectoriser prefers 256 bits and cannot reorder sums, so the kernels say what they mean.
A scalar beside a vector is broadcast. `a * b + c` becomes one fused instruction where the CPU has it.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba.core import types
from numba.extending import lower_builtin, models, register_model, type_callable

from .isa import ISA, LANES
from .isa.portable import F32, I32, call
from .native import primitive

Emitter = tuple[types.Type, Callable[..., Any]]
FUSED = ["contract"]


class _Register(types.Type):
    pass


VECTOR, WORDS = _Register("vector"), _Register("words")
Vector = Annotated[Any, VECTOR]  # float32 lanes
Words = Annotated[Any, WORDS]  # int32 lanes


@register_model(_Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, register: _Register) -> None:
        super().__init__(manager, register, ISA.floats if register == VECTOR else ISA.ints)


def shuffled(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lanes: list[int]) -> ir.Value:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(lanes))


def spread(b: ir.IRBuilder, x: ir.Value, register: ir.VectorType = ISA.floats) -> ir.Value:
    """`x` if it is a register already; otherwise a register with the scalar `x` in every lane."""
    if isinstance(x.type, ir.VectorType):
        return x
    if register.element != F32:
        x = b.trunc(x, I32)
    else:
        x = b.sitofp(x, F32) if isinstance(x.type, ir.IntType) else b.fptrunc(x, F32)
    first = b.insert_element(register(ir.Undefined), x, I32(0))
    return shuffled(b, first, first, [0] * LANES)


def _define_operator(symbol: Any, register: _Register, instruction: str) -> None:
    def typer(left: types.Type, right: types.Type) -> types.Type | None:
        return register if register in (left, right) else None

    def lower(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        operands = (spread(b, arg, context.get_value_type(register)) for arg in args)
        return getattr(b, instruction)(*operands, flags=FUSED if register == VECTOR else ())

    type_callable(symbol)(lambda context: typer)
    for pair in (register, register), (register, types.Number), (types.Number, register):
        lower_builtin(symbol, *pair)(lower)


for _register, _instructions in {
    VECTOR: {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"},
    WORDS: {"add": "add", "mul": "mul", "xor": "xor", "lshift": "shl", "rshift": "ashr"},
}.items():
    for _name, _instruction in _instructions.items():
        _define_operator(getattr(operator, _name), _register, _instruction)
        _define_operator(getattr(operator, "i" + _name), _register, _instruction)


def _larger(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _unary(b: ir.IRBuilder, name: str, x: ir.Value) -> ir.Value:
    return call(b, f"llvm.{name}.v{LANES}f32", ISA.floats, x)


def _across(b: ir.IRBuilder, combine: Callable[..., ir.Value], x: ir.Value) -> ir.Value:
    distance = LANES
    while distance := distance // 2:
        x = combine(x, shuffled(b, x, x, [lane ^ distance for lane in range(LANES)]))
    return x


@primitive
def splat(x: types.Type) -> Emitter:
    return VECTOR, spread


@primitive
def maximum(x: types.Type, y: types.Type) -> Emitter:
    return VECTOR, lambda b, x, y: _larger(b, spread(b, x), spread(b, y))


@primitive
def minimum(x: types.Type, limit: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, x: ir.Value, limit: ir.Value) -> ir.Value:
        return b.select(b.fcmp_ordered("<", x, spread(b, limit)), x, spread(b, limit))

    return VECTOR, emit


@primitive
def where_negative(x: types.Type, then: types.Type, otherwise: types.Type) -> Emitter:
    return VECTOR, lambda b, x, then, otherwise: b.select(b.fcmp_ordered("<", x, ISA.floats(0.0)), then, otherwise)


@primitive
def absolute(x: types.Type) -> Emitter:
    return VECTOR, lambda b, x: _unary(b, "fabs", x)


@primitive
def sqrt(x: types.Type) -> Emitter:
    return VECTOR, lambda b, x: _unary(b, "sqrt", x)


@primitive
def fraction(x: types.Type) -> Emitter:
    """x - floor(x), for x <= 0."""
    return VECTOR, ISA.fraction


@primitive
def scale(value: types.Type, x: types.Type) -> Emitter:
    """value * 2 ** floor(x), for x <= 0."""
    return VECTOR, ISA.scale


@primitive
def sum_across(x: types.Type) -> Emitter:
    """The sum of the lanes, in every lane."""
    return VECTOR, lambda b, x: _across(b, b.fadd, x)


@primitive
def max_across(x: types.Type) -> Emitter:
    """The largest lane, in every lane."""
    return VECTOR, lambda b, x: _across(b, lambda p, q: _larger(b, p, q), x)


@primitive
def first_lane(x: types.Type) -> Emitter:
    return types.float32, lambda b, x: b.extract_element(x, I32(0))


def lanes_below(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return b.icmp_signed("<", ISA.ints(list(range(LANES))), spread(b, count, ISA.ints))


@primitive
def splice(low: types.Type, count: types.Type, high: types.Type) -> Emitter:
    """The first `count` lanes from `low` and the others from `high`. Any 32-bit count will do."""
    return VECTOR, lambda b, low, count, high: b.select(lanes_below(b, count), spread(b, low), spread(b, high))


@primitive
def bits(x: types.Type) -> Emitter:
    return WORDS, lambda b, x: b.bitcast(x, ISA.ints)


@primitive
def to_float(x: types.Type) -> Emitter:
    return VECTOR, lambda b, x: b.sitofp(x, ISA.floats)
