"""Arrays on the GPU, as they come in and go out through DLPack."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from ...kernels.cuda.layout import FLOAT, Matrix
from ...kernels.cuda.rows import FLOAT_TYPES
from ..errors import MelencError
from ..runtime import DLPACK_CUDA
from .gpu import Gpu, check

LEGACY_STREAM, NO_STREAM = 1, -1
RESULT_BYTES_KEPT = 2**29  # of freed results' memory, for the next ones


class View(NamedTuple):
    """Another library's array. Strides are in bytes."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object = None

    def stand_in(self) -> np.ndarray:
        """A host array of this shape and kind, which takes no memory."""
        return np.broadcast_to(np.zeros((), np.float32 if self.dtype in FLOAT_TYPES else self.dtype), self.shape)

    def transposed_mels(self) -> list["View"]:
        """Each (frames, n_mels) of a mel or of a batch, which may have an axis of one before the frames."""
        bins = min(len(self.shape) - 2, 1)
        mel = self._replace(shape=(self.shape[-1], self.shape[bins]), strides=(self.strides[-1], self.strides[bins]))
        return [mel._replace(address=mel.address + i * self.strides[0]) for i in range(self.shape[0] if bins else 1)]


def view_of(array: Any, gpu: Gpu) -> View:
    """Kernels that are queued from now on see all that the array's library has queued for it."""
    try:
        with gpu.turn():
            view = StridedMemoryView.from_dlpack(array, int(gpu.stream))
        dtype, shape = view.dtype, view.shape
    except MelencError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise MelencError(f"the array cannot be read through DLPack: {' '.join(str(error).split())}") from error
    if view.device_id != 0:
        raise MelencError(f"the array is on GPU {view.device_id}, but the encoder is on GPU 0")
    steps = view.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # CuPy divides a negative stride as if it were unsigned, which wrapping around undoes.
    return View(view.ptr, dtype, shape, tuple(ctypes.c_int64(step * dtype.itemsize).value for step in steps), view)


@functools.cache
def _result_pool() -> Any:
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
    pool = check(driver.cuMemPoolCreate(properties))
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    check(driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(RESULT_BYTES_KEPT)))
    return pool


def _free(gpu: Gpu, address: int) -> None:
    gpu.wait_for_every_stream()  # a library drops an array as soon as its last kernel on it is queued
    check(driver.cuMemFreeAsync(address, gpu.stream))


class DeviceArray:
    """float32 features on the GPU. Take them with `torch.from_dlpack` or any other library's `from_dlpack`."""

    dtype = np.dtype(np.float32)

    def __init__(self, gpu: Gpu, shape: tuple[int, ...]) -> None:
        self._gpu, self.shape, self.nbytes = gpu, shape, 4 * math.prod(shape)
        with gpu.turn():
            self.address = int(check(driver.cuMemAllocFromPoolAsync(self.nbytes, _result_pool(), gpu.stream)))
        gpu.release_with(self, functools.partial(_free, gpu, self.address), promptly=False)

    def matrices(self) -> list[Matrix]:
        rows, width = self.shape[-2:]
        starts = range(self.address, self.address + self.nbytes, 4 * rows * width)
        return [Matrix(start, rows, width, FLOAT) for start in starts]

    def __repr__(self) -> str:
        return f"<melenc array on the GPU: float32 {self.shape}>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("these features are on the GPU: take them with a library's from_dlpack")

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, 0

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        with self._gpu.turn():
            if stream != NO_STREAM:
                self._gpu.order(self._gpu.stream, stream or LEGACY_STREAM)
            buffer = Buffer.from_handle(self.address, self.nbytes, owner=self)
            return StridedMemoryView.from_buffer(buffer, self.shape, dtype=self.dtype).__dlpack__(**options)
