"""Plain LLVM vectors, which LLVM lowers for any CPU. Other instruction sets refine this one."""

from collections.abc import Mapping
from enum import IntEnum

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


class Format(IntEnum):
    """An operand format. Its value is how many numbers one 32-bit word holds."""

    FLOAT32 = 1
    INT16 = 2
    INT8 = 4


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C library function, declaring it on first use."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


class Portable:
    """The sizes of a register tile, and the few operations that differ between CPUs."""

    name = "portable"
    lanes = 8  # two 128-bit registers on NEON and SSE
    tile_rows = 6
    tile_vectors = 1
    formats: tuple[Format, ...] = (Format.FLOAT32,)

    def __init__(self, features: Mapping[str, bool]) -> None:
        self.floats = ir.VectorType(F32, self.lanes)
        self.ints = ir.VectorType(I32, self.lanes)
        self.halves = ir.VectorType(I16, self.lanes)

    def dot(self, b: ir.IRBuilder, format: Format, total: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
        """The micro-kernel's one instruction: total + row · column within each 32-bit word."""
        operands = (b.bitcast(words, self.floats) for words in (row, column, total))
        return b.bitcast(call(b, f"llvm.fmuladd.v{self.lanes}f32", self.floats, *operands), self.ints)

    def widen(self, b: ir.IRBuilder, halves: ir.Value) -> ir.Value:
        """fp16 to float32 by integer arithmetic: `fpext` may call a helper that the JIT lacks."""
        bits = b.zext(halves, self.ints)
        magnitude = b.and_(bits, self.ints(0x7FFF))
        rebiased = b.add(b.shl(magnitude, self.ints(13)), self.ints((127 - 15) << 23))
        subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, self.floats), self.floats(2.0**-24)), self.ints)
        value = b.select(b.icmp_signed("<", magnitude, self.ints(0x400)), subnormal, rebiased)
        infinite = b.icmp_signed(">=", magnitude, self.ints(0x7C00))
        value = b.select(infinite, b.or_(value, self.ints(0x7F800000)), value)
        return b.bitcast(b.or_(value, b.shl(b.xor(bits, magnitude), self.ints(16))), self.floats)

    def narrow(self, b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        """float32 to fp16, rounding toward zero, so that no finite value becomes infinite."""
        bits = b.bitcast(x, self.ints)
        magnitude = b.and_(bits, self.ints(0x7FFFFFFF))
        largest = self.ints(0x477FE000)  # 65504
        magnitude = b.select(b.icmp_signed("<", magnitude, largest), magnitude, largest)
        normal = b.sub(b.lshr(magnitude, self.ints(13)), self.ints((127 - 15) << 10))
        subnormal = b.fptosi(b.fmul(b.bitcast(magnitude, self.floats), self.floats(2.0**24)), self.ints)
        value = b.select(b.icmp_signed("<", normal, self.ints(0x400)), subnormal, normal)
        return b.trunc(b.or_(value, b.and_(b.lshr(bits, self.ints(16)), self.ints(0x8000))), self.halves)

    def fraction(self, b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        """x - floor(x) for -127 <= x <= 0, and 0 below that."""
        clamped, whole = self._floor(b, x)
        return b.fsub(clamped, b.sitofp(whole, self.floats))

    def scale(self, b: ir.IRBuilder, value: ir.Value, x: ir.Value) -> ir.Value:
        """value * 2 ** floor(x) for x <= 0; exactly 0 far below float32's range."""
        _, whole = self._floor(b, x)
        power = b.shl(b.add(whole, self.ints(127)), self.ints(23))
        return b.fmul(value, b.bitcast(power, self.floats))

    def _floor(self, b: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        lowest = self.floats(-127.0)
        clamped = b.select(b.fcmp_ordered("<", x, lowest), lowest, x)  # a NaN stays
        truncated = b.fptosi(clamped, self.ints)
        too_high = b.fcmp_ordered(">", b.sitofp(truncated, self.floats), clamped)
        return clamped, b.add(truncated, b.sext(too_high, self.ints))

    def set_float_mode(self, b: ir.IRBuilder, mode: ir.Value | None) -> ir.Value:
        """Set this thread's rounding and subnormal mode (None is the kernels' own); return the old one."""
        return I32(0)
