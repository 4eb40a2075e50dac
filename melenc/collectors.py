"""Places for rows that arrive a few at a time, when nobody knows how many there will be."""

from typing import BinaryIO

import numpy as np

from .engine.errors import MelencError


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(values, dtype)
    except FloatingPointError as error:
        raise MelencError(f"the features reach {np.abs(values).max():.3g}, too much for {dtype}") from error


class GrowingArray:
    """Rows in memory. A bytearray grows in place, where joining pieces would hold them twice."""

    def __init__(self, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._row_shape, self._dtype, self._bytes = row_shape, dtype, bytearray()

    def add(self, rows: np.ndarray) -> None:
        self._bytes += converted(rows, self._dtype).data

    def result(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype).reshape(-1, *self._row_shape)


class GrowingNpy:
    """Rows in a .npy file. NumPy leaves room in the header for the first axis to grow."""

    def __init__(self, file: BinaryIO, dtype: np.dtype) -> None:
        self._file, self._dtype, self._count = file, dtype, 0

    def add(self, rows: np.ndarray) -> None:
        self._count += len(rows)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._count, *rows.shape[1:])}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.seek(0, 2)
        self._file.write(converted(rows, self._dtype).data)


class Mean:
    """The mean of all frames. A row is one frame of `frame_shape`, or a whole window of them."""

    def __init__(self, frame_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._sum, self._dtype, self._count = np.zeros(frame_shape), dtype, 0

    def add(self, rows: np.ndarray) -> None:
        self._sum += rows.reshape(-1, *self._sum.shape).sum(0, np.float64)
        self._count += rows.size // self._sum.size

    def result(self) -> np.ndarray:
        if not self._count:
            raise MelencError("the audio is too short to give a frame, so it has no mean")
        return converted(self._sum / self._count, self._dtype)
