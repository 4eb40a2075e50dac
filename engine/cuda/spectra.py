"""Mel spectra on the GPU. NumPy's take longer than the encoder does, and hold Python's lock too often to share out."""

import numpy as np
from cuda.bindings import driver

from ...kernels.cuda import spectrum
from ...kernels.native import ceil_div
from .gpu import check
from .memory import Heap
from .runtime import CudaRuntime


class GpuLogPower:
    """From samples to log10 of the mel power of each whole window, (n_mels, frames). Threads may share it."""

    def __init__(self, runtime: CudaRuntime, filters: np.ndarray, size: int, hop: int, floor: float) -> None:
        """filters: (n_mels, size // 2 + 1)."""
        self._runtime, self._size, self._hop, self._floor = runtime, size, hop, floor
        self._kernel, self._heap = spectrum.spectrum(runtime.isa, size, hop), Heap(runtime.gpu)
        with runtime.gpu.turn():
            self._filters = self._heap.upload(filters.T.astype(np.float32))

    def __call__(self, samples: np.ndarray, n_mels: int) -> np.ndarray:
        gpu, count, frames = self._runtime.gpu, len(samples), (len(samples) - self._size) // self._hop + 1
        if frames < 1:
            return np.empty((n_mels, 0), np.float32)
        dock = self._runtime.docks.take(count + n_mels * frames)
        dock.host[:count], result = samples, dock.host[count : count + n_mels * frames]
        job = spectrum.Spectrum(dock.address, frames, self._filters, n_mels, self._floor, dock.address + 4 * count)
        with gpu.turn():
            check(driver.cuMemcpyHtoDAsync(dock.address, dock.host.ctypes.data, 4 * count, gpu.urgent))
            gpu.launch(self._kernel, ceil_div(frames, spectrum.FRAMES), job, stream=gpu.urgent)
            check(driver.cuMemcpyDtoHAsync(result.ctypes.data, job.out, result.nbytes, gpu.urgent))
            dock.mark(gpu.urgent)
        dock.wait()
        power: np.ndarray = result.reshape(n_mels, frames).copy()
        self._runtime.docks.put_back(dock)
        return power
