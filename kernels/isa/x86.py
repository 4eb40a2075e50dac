"""What AVX2 and AVX-512 share: integer dot products, fp16 conversion and the MXCSR register."""

from collections.abc import Mapping

from llvmlite import ir
from numba.core import cgutils

from .portable import I8, I16, I32, Format, Portable, call

ROUND_TOWARD_ZERO = 3
# Round to nearest, exceptions masked, subnormals flushed: each one costs Intel cores a microcode assist.
KERNEL_MXCSR = 0x9FC0


class X86(Portable):
    vnni_feature: str
    multiply_pairs: str

    def __init__(self, features: Mapping[str, bool]) -> None:
        super().__init__(features)
        self.vnni = features.get(self.vnni_feature, False)
        # Without VNNI the only int8 product, vpmaddubsw, saturates at 16 bits.
        self.formats = tuple(Format) if self.vnni else (Format.FLOAT32, Format.INT16)
        self.name += "-vnni" if self.vnni else ""

    def dot(self, b: ir.IRBuilder, format: Format, total: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
        if format == Format.FLOAT32:
            return super().dot(b, format, total, row, column)
        if self.vnni:
            instruction = "vpdpbusd" if format == Format.INT8 else "vpdpwssd"
            return call(b, f"llvm.x86.avx512.{instruction}.{32 * self.lanes}", self.ints, total, row, column)
        pairs = ir.VectorType(I16, 2 * self.lanes)
        return b.add(total, call(b, self.multiply_pairs, self.ints, b.bitcast(row, pairs), b.bitcast(column, pairs)))

    def widen(self, b: ir.IRBuilder, halves: ir.Value) -> ir.Value:
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), self.lanes)), self.floats)

    def set_float_mode(self, b: ir.IRBuilder, mode: ir.Value | None) -> ir.Value:
        slot = cgutils.alloca_once(b, I32)
        address = b.bitcast(slot, I8.as_pointer())
        call(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
        previous = b.load(slot)
        b.store(I32(KERNEL_MXCSR) if mode is None else mode, slot)
        call(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)
        return previous
