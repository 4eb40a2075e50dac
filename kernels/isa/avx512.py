"""AVX-512: 24 of the 32 registers hold a 6 x 64 tile."""

from llvmlite import ir

from .portable import I16, I32, call
from .x86 import ROUND_TOWARD_ZERO, X86

ALL_LANES, CURRENT_ROUNDING, ROUND_DOWN_QUIETLY = I16(-1), I32(4), I32(9)


class Avx512(X86):
    name = "avx512"
    needs = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
    lanes = 16
    tile_vectors = 4
    vnni_feature = "avx512vnni"
    multiply_pairs = "llvm.x86.avx512.pmaddw.d.512"

    def narrow(self, b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.mask.vcvtps2ph.512"
        return call(b, name, self.halves, x, I32(ROUND_TOWARD_ZERO), self.halves(0), ALL_LANES)

    def fraction(self, b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.mask.reduce.ps.512"
        return call(b, name, self.floats, x, ROUND_DOWN_QUIETLY, x, ALL_LANES, CURRENT_ROUNDING)

    def scale(self, b: ir.IRBuilder, value: ir.Value, x: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return call(b, name, self.floats, value, x, x, ALL_LANES, CURRENT_ROUNDING)
