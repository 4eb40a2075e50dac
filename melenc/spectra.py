"""Where an encoder's mels are computed: beside it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

import numpy as np

from . import mel

if TYPE_CHECKING:
    from .encoder import Encoder
    from .engine.cuda.runtime import CudaRuntime

LogPower = Callable[[np.ndarray, int], np.ndarray]
_on_gpu: "WeakKeyDictionary[Encoder, LogPower]" = WeakKeyDictionary()


def log_power_for(encoder: "Encoder") -> LogPower:
    """`mel.log_power`, or its like on the GPU."""
    if encoder.device == "cpu":
        return mel.log_power
    if encoder not in _on_gpu:
        from .engine.cuda.spectra import GpuLogPower

        filters = np.zeros((encoder.n_mels, mel.FFT_SIZE // 2 + 1))
        for lowest, bins, weights in mel.filter_terms(encoder.n_mels):
            filters[np.arange(lowest, encoder.n_mels), bins] += weights[:, 0]
        runtime = cast("CudaRuntime", encoder.runtime)
        _on_gpu[encoder] = GpuLogPower(runtime, filters, mel.FFT_SIZE, mel.HOP, mel.SMALLEST_POWER)
    return _on_gpu[encoder]
