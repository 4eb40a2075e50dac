"""The instruction set, chosen from Numba's target so that NUMBA_CPU_FEATURES can select a lesser one."""

from numba.core import config
from numba.core.codegen import get_host_cpu_features

from .avx2 import Avx2
from .avx512 import Avx512
from .portable import Format, Portable

__all__ = ["FEATURES", "ISA", "LANES", "PANEL", "STRIP", "Format"]

FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _choose() -> Portable:
    features = {feature[1:]: feature[0] == "+" for feature in FEATURES.split(",") if feature}
    for candidate in (Avx512, Avx2):
        if all(features.get(feature) for feature in candidate.needs):
            return candidate(features)
    return Portable(features)


ISA = _choose()
LANES = ISA.lanes
STRIP = ISA.tile_rows  # the rows of a register tile
PANEL = ISA.tile_vectors * LANES  # its columns
