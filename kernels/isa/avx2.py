"""AVX2 with FMA and F16C: 12 of the 16 registers hold a 6 x 16 tile."""

from llvmlite import ir

from .portable import I32, call
from .x86 import ROUND_TOWARD_ZERO, X86


class Avx2(X86):
    name = "avx2"
    needs = ("avx2", "fma", "f16c")
    lanes = 8
    tile_vectors = 2
    vnni_feature = "avxvnni"
    multiply_pairs = "llvm.x86.avx2.pmadd.wd"

    def narrow(self, b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return call(b, "llvm.x86.vcvtps2ph.256", self.halves, x, I32(ROUND_TOWARD_ZERO))

    def _floor(self, b: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        clamped = call(b, "llvm.x86.avx.max.ps.256", self.floats, self.floats(-127.0), x)  # a NaN stays
        return clamped, b.fptosi(call(b, "llvm.floor.v8f32", self.floats, clamped), self.ints)
