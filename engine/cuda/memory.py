"""Memory on the GPU, and pinned memory on the way to it."""

import ctypes
from enum import IntEnum
from functools import partial

import numpy as np
from cuda.bindings import driver

from ...kernels.cuda.layout import CHUNK, Matrix, row_bytes
from ...kernels.cuda.rows import Watch
from ...kernels.native import round_up
from ..errors import MelencError
from .gpu import Gpu, check

MOST_VALUES = 2**31 - 1  # in one matrix: kernels count them in 32 bits
DOCKS_KEPT, DOCK_BYTES_KEPT = 32, 2**30


def _free(gpu: Gpu, addresses: list[int]) -> None:
    driver.cuStreamSynchronize(gpu.stream)
    for address in addresses:
        driver.cuMemFree(address)


class Heap:
    """Allocations that last as long as the heap. A released matrix's memory goes to the next that it suits."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.size = gpu, 0
        self._addresses: list[int] = []
        self._sizes: dict[int, int] = {}  # of the matrices, by address
        self._released: list[int] = []
        gpu.release_with(self, partial(_free, gpu, self._addresses))

    def allocate(self, size: int) -> int:
        self._addresses.append(int(check(driver.cuMemAlloc(size))))
        self.size += size
        return self._addresses[-1]

    def upload(self, array: np.ndarray, address: int | None = None) -> int:
        array = np.ascontiguousarray(array)
        address = address or self.allocate(array.nbytes)
        check(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.gpu.stream))
        check(driver.cuStreamSynchronize(self.gpu.stream))
        return address

    def download(self, address: int, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
        array: np.ndarray = np.empty(shape, dtype)
        check(driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.gpu.stream))
        check(driver.cuStreamSynchronize(self.gpu.stream))
        return array

    def take(self, rows: int, width: int, format: int) -> Matrix:
        matrix = Matrix(0, rows, round_up(width, CHUNK), format)
        if rows * matrix.columns > MOST_VALUES:
            raise MelencError(f"a value of {rows} × {width} is too large for the GPU's kernels")
        size = rows * row_bytes(matrix)
        # Reusing the latest, even if it is larger, keeps more of a layer's values in L2.
        if suitable := [address for address in self._released if size <= self._sizes[address] <= 2 * size]:
            address = suitable[-1]
            self._released.remove(address)
        else:
            address = self.allocate(size)
            self._sizes[address] = size
        return matrix._replace(address=address)

    def release(self, *matrices: Matrix) -> None:
        self._released += [matrix.address for matrix in matrices]


def padded(values: np.ndarray, rows: int = 1, dtype: type = np.float32) -> np.ndarray:
    """Values as a matrix whose columns are padded to a multiple of CHUNK, and its rows to a multiple of `rows`."""
    flat = values.reshape(-1, *values.shape[-1:] or (1,))
    result: np.ndarray = np.zeros((round_up(len(flat), rows), round_up(flat.shape[1], CHUNK)), dtype)
    result[: len(flat), : flat.shape[1]] = flat
    return result


class Report(IntEnum):
    BAD_INPUT, UNUSUAL_INPUT, OVERFLOW = range(3)


class Dock:
    """Pinned floats and as many on the GPU, through which one piece of a batch goes in and out.

    Kernels can write pinned memory directly, and leave values that are out of range in `reports`.
    """

    def __init__(self, gpu: Gpu, floats: int) -> None:
        self._gpu, self._heap = gpu, Heap(gpu)
        self.address = self._heap.allocate(4 * (floats + len(Report)))
        pinned = int(check(driver.cuMemAllocHost(4 * (floats + len(Report)))))
        self._event = event = gpu.event()

        def release() -> None:
            driver.cuCtxSynchronize()  # an abandoned transfer may still be under way
            driver.cuMemFreeHost(pinned)
            driver.cuEventDestroy(event)

        block = (ctypes.c_float * (floats + len(Report))).from_address(pinned)
        gpu.release_with(block, release)  # which every view keeps alive
        self.host, self.reports = np.split(np.ctypeslib.as_array(block), [floats])
        self._reports_address = pinned + 4 * floats

    def watch(self, report: Report, limit: float) -> Watch:
        return Watch(limit, self._reports_address + 4 * report)

    def send(self, floats: int) -> None:
        check(driver.cuMemcpyHtoDAsync(self.address, self.host.ctypes.data, 4 * floats, self._gpu.uploads))
        self._gpu.order(self._gpu.uploads, self._gpu.stream)

    def fetch(self, start: int, floats: int) -> None:
        self._gpu.order(self._gpu.stream, self._gpu.downloads)
        host = self.host[start:].ctypes.data
        check(driver.cuMemcpyDtoHAsync(host, self.address + 4 * start, 4 * floats, self._gpu.downloads))
        self.mark(self._gpu.downloads)

    def mark(self, stream: object) -> None:
        check(driver.cuEventRecord(self._event, stream))

    def wait(self) -> None:
        """Wait for the last mark. This needs no turn."""
        check(driver.cuEventSynchronize(self._event))


class Docks:
    """Docks that are not in use, kept because pinning memory is slow."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._idle: list[Dock] = []

    def take(self, floats: int) -> Dock:
        size = 1 << max(floats - 1, 0).bit_length()
        with self._gpu.turn():
            fitting = [index for index, dock in enumerate(self._idle) if len(dock.host) == size]
            dock = self._idle.pop(fitting[-1]) if fitting else Dock(self._gpu, size)
        dock.reports[:] = 0
        return dock

    def put_back(self, dock: Dock) -> None:
        with self._gpu.turn():
            self._idle.append(dock)
            while len(self._idle) > DOCKS_KEPT or sum(idle.host.nbytes for idle in self._idle) > DOCK_BYTES_KEPT:
                del self._idle[0]
