"""PTX instructions as functions that kernels can call, and those that every supported GPU has.

Addresses are plain integers. Registers are small local arrays, indexed only by loops that the compiler unrolls.
"""

import re
from collections.abc import Callable
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Registers = Any

WARP, GROUP = 32, 128  # threads in a warp, and in a group of four warps
_TYPES = {"r": types.int32, "l": types.int64, "f": types.float32}


def device(function: Function) -> Function:
    """Make a function callable from GPU kernels, which absorb its body."""
    return cast(Function, register_jitable(forceinline=True)(function))


class _Operand(NamedTuple):
    mode: str  # "" is read, "=" is written and "+" is both
    kind: str
    length: int  # of an array; 0 for a scalar

    @property
    def is_result(self) -> bool:
        return self.mode == "=" and not self.length


def instruction(text: str, constraints: str = "", *, pure: bool = False) -> Callable[..., Any]:
    """PTX as a function. `$i` in the text is the i-th constraint, which reads as in CUDA's `asm`.

    A scalar output such as `=f` is returned. `f*4`, `=f*4` and `+f*4` take an array, and stand for its first four.
    """
    operands = [_Operand(m, k, int(n or 0)) for m, k, n in re.findall(r"([=+]?)([rlf])(?:\*(\d+))?", constraints)]
    written = [(i, j) for i, operand in enumerate(operands) if operand.mode for j in range(operand.length or 1)]
    read = [(i, j) for i, operand in enumerate(operands) if operand.mode != "=" for j in range(operand.length or 1)]
    numbers = dict(zip(read, count(len(written)))) | dict(zip(written, count()))
    codes = [f"={operands[i].kind}" for i, _ in written]
    codes += [str(numbers[i, j]) if operands[i].mode else operands[i].kind for i, j in read]
    codes += [] if pure else ["~{memory}"]

    def spell(match: re.Match[str]) -> str:
        i = int(match[1])
        names = ", ".join(f"${numbers[i, j]}" for j in range(operands[i].length or 1))
        return f"{{{names}}}" if operands[i].length else names

    def define(_: Any, *argument_types: Any) -> Any:
        position = dict(zip((i for i, operand in enumerate(operands) if not operand.is_result), count()))
        result_types = [_TYPES[operand.kind] for operand in operands if operand.is_result]
        result_type = types.Tuple(result_types) if len(result_types) > 1 else [*result_types, types.void][0]

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            def argument(i: int) -> tuple[Any, Any]:
                return builder.extract_value(packed[0], position[i]), argument_types[position[i]]

            arrays = {i: argument(i) for i, operand in enumerate(operands) if operand.length}
            starts = {i: context.make_array(type_)(context, builder, x).data for i, (x, type_) in arrays.items()}

            def element(i: int, j: int) -> Any:
                return builder.gep(starts[i], [ir.IntType(32)(j)])

            inputs = [
                builder.load(element(i, j))
                if i in arrays
                else context.cast(builder, *argument(i), _TYPES[operands[i].kind])
                for i, j in read
            ]
            kinds = [context.get_value_type(_TYPES[operands[i].kind]) for i, _ in written]
            returned = ir.LiteralStructType(kinds) if len(kinds) > 1 else [*kinds, ir.VoidType()][0]
            function = ir.FunctionType(returned, [value.type for value in inputs])
            outputs = builder.asm(function, re.sub(r"\$(\d+)", spell, text), ",".join(codes), inputs, not pure)
            results = []
            for index, (i, j) in enumerate(written):
                value = builder.extract_value(outputs, index) if len(written) > 1 else outputs
                if i in arrays:
                    builder.store(value, element(i, j))
                else:
                    results.append(value)
            if len(results) > 1:
                return context.make_tuple(builder, result_type, results)
            return results[0] if results else context.get_dummy_value()

        return result_type(types.StarArgTuple.from_types(argument_types)), generate

    return cast(Callable[..., Any], intrinsic(define))


def guarded(text: str, constraints: str) -> Callable[..., Any]:
    """Instructions that run only if $0 > $1. An `if` around them would cost a branch."""
    return instruction(
        f"{{ .reg .pred p; setp.gt.s32 p, $0, $1; @p {text.replace('; ', '; @p ')} }}", f"r r {constraints}"
    )


def unrolled(steps: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorates `step(i, *arguments)` to run for each i below `steps`. The compiler leaves so large a loop a loop."""
    return lambda step: _repeated(device(step), steps)


def _repeated(step: Callable[..., None], steps: int) -> Callable[..., None]:
    def define(typing: Any, *argument_types: Any) -> Any:
        callee = typing.resolve_value_type(step)
        step_signature = callee.get_call_type(typing, (types.int64, *argument_types), {})

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            call = context.get_function(callee, step_signature)
            arguments = [builder.extract_value(packed[0], i) for i in range(len(argument_types))]
            for i in range(steps):
                call(builder, [context.get_constant(types.int64, i), *arguments])
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(argument_types)), generate

    return cast(Callable[..., None], intrinsic(define))


def namespace(**functions: Callable[..., Any]) -> ModuleType:
    """A module is the one namespace that Numba can look into."""
    module = ModuleType("namespace")
    vars(module).update(functions)
    return module


nothing = instruction("", pure=True)  # it takes any arguments
# An address that the compiler cannot take apart, so that it leaves constant offsets from it to the instructions.
opaque = instruction("mov.b64 $0, $1;", "=l l", pure=True)
opaque_word = instruction("mov.b32 $0, $1;", "=r r", pure=True)

thread_index = instruction("mov.u32 $0, %tid.x;", "=r", pure=True)
block_index = instruction("mov.u32 $0, %ctaid.x;", "=r", pure=True)
block_count = instruction("mov.u32 $0, %nctaid.x;", "=r", pure=True)
shared_start = instruction("mov.u32 $0, dynamic_shared;", "=r", pure=True)
# Tile maps describe matrices to an instruction set. They are passed beside the job, and so need no fence.
tile_map = instruction("mov.u64 $0, tile_maps; mad.wide.u32 $0, $1, 128, $0; cvta.param.u64 $0, $0;", "=l r", pure=True)
MAPS_BYTES = 4 * 128
MAPS_DECLARATION = f".param .align 64 .b8 tile_maps[{MAPS_BYTES}]"
SHARED_DECLARATION = ".extern .shared .align 1024 .b8 dynamic_shared[];"

sync_warp = instruction("bar.warp.sync -1;")
sync_block = instruction("barrier.sync 0;")
sync_named = instruction("bar.sync $0, $1;", "r r")
arrive_named = instruction("bar.arrive $0, $1;", "r r")
init_barrier = instruction("mbarrier.init.shared.b64 [$0], $1;", "r r")
arrive = instruction("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [$0]; }", "r")

from_first_lane = instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r r")
swap_floats = instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f f r")
swap_words = instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r r r")
any_lane_above = instruction(
    "{ .reg .pred p; setp.gt.f32 p, $1, $2; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }", "=r f f"
)

load_int = instruction("ld.global.s32 $0, [$1];", "=r l")
load_half = instruction("{ .reg .f16 h; ld.global.b16 h, [$1]; cvt.f32.f16 $0, h; }", "=f l")
load_bfloat = instruction("{ .reg .b16 h; ld.global.b16 h, [$1]; mov.b32 $0, {0, h}; }", "=f l")
load_float = instruction("ld.global.f32 $0, [$1];", "=f l")
load_double = instruction("{ .reg .f64 d; ld.global.f64 d, [$1]; cvt.rn.f32.f64 $0, d; }", "=f l")
load_two = instruction("ld.global.v2.f32 {$0, $1}, [$2];", "=f =f l")
load_four = instruction("ld.global.v4.f32 $0, [$1];", "=f*4 l")
store_int = instruction("st.global.s32 [$0], $1;", "l r")
store_float = instruction("st.global.f32 [$0], $1;", "l f")
store_four = instruction("st.global.v4.f32 [$0], $1;", "l f*4")
store_words = instruction("st.global.v2.b32 [$0], {$1, $2};", "l r r")
shared_two = instruction("ld.shared.v2.f32 {$0, $1}, [$2];", "=f =f r")
shared_four = instruction("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];", "=f =f =f =f r")
share_two = instruction("st.shared.v2.f32 [$0], {$1, $2};", "r f f")

exp2 = instruction("ex2.approx.ftz.f32 $0, $1;", "=f f", pure=True)
maximum = instruction("max.f32 $0, $1, $2;", "=f f f", pure=True)
reciprocal = instruction("rcp.approx.ftz.f32 $0, $1;", "=f f", pure=True)
reciprocal_root = instruction("rsqrt.approx.f32 $0, $1;", "=f f", pure=True)
to_halves = instruction("cvt.rn.f16x2.f32 $0, $2, $1;", "=r f f", pure=True)
from_halves = instruction(
    "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }", "=f =f r", pure=True
)


@device
def divide(number: int, divisor: int) -> tuple[int, int]:
    """divmod for 32-bit counts. Python's own is signed and 64 bits wide, which a GPU emulates slowly."""
    number, divisor = types.uint32(number), types.uint32(divisor)
    return types.int32(number // divisor), types.int32(number % divisor)


@device
def warp_index() -> int:
    """Reading it from one lane tells the assembler that the whole warp agrees."""
    return int(from_first_lane(thread_index() >> 5))


@device
def lane_index() -> int:
    return int(thread_index() & (WARP - 1))


@device
def sum_over_lanes(value: float, bits: int) -> float:
    """Over 2 ** bits neighbours: a row of a patch lies in 2 ** 2 lanes, and a warp has 2 ** 5."""
    for step in range(bits):
        value += swap_floats(value, 1 << step)
    return value
