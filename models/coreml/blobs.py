"""`weight.bin`: a 64-byte header, then for each blob a 64-byte record that points to its payload. Little-endian."""

import mmap
import os
import struct
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from ...engine.errors import MelencError
from ..repository import LFS_POINTER
from .compression import unpack
from .syntax import ELEMENTS, Blob

ALIGNMENT, VERSION, SENTINEL = 64, 2, 0xDEADBEEF
HEADER = struct.Struct("<II")  # blobs, version
RECORD = struct.Struct("<IIQQ")  # sentinel, element code, bytes, payload offset; older writers leave garbage after
BUNDLE_PREFIX = "@model_path/"


class BlobFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise MelencError(f"{path} is missing")
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size
        header = bytes(self._map(0, ALIGNMENT))
        if header.startswith(LFS_POINTER):
            raise MelencError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if (version := HEADER.unpack_from(header)[1]) != VERSION:
            raise MelencError(f"{path} is corrupt or no Core ML weight file: its version is {version}, not {VERSION}")

    def _map(self, offset: int, size: int) -> memoryview:
        """Each read has a mapping of its own, so pages stay resident only while their array lives."""
        self._require(offset + size)
        start = offset - offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(self._descriptor, offset + size - start, access=mmap.ACCESS_READ, offset=start)
        except (OSError, ValueError) as error:
            raise MelencError(f"{self._path} can no longer be read: {error}") from error
        return memoryview(pages)[offset - start :]

    def _require(self, end: int) -> None:
        if end > self._size:
            raise MelencError(f"{self._path} is too short: it has {self._size:,} bytes, and {end:,} are needed")

    def reader(self, blob: Blob) -> Callable[[], np.ndarray]:
        """A function that returns the blob, whose record is checked now."""
        where = f"offset {blob.offset} of {self._path}"
        if blob.offset < ALIGNMENT or blob.offset % ALIGNMENT:
            raise MelencError(f"no blob can start at {where}")
        sentinel, code, size, start = RECORD.unpack(self._map(blob.offset, RECORD.size))
        if sentinel != SENTINEL or start < blob.offset + ALIGNMENT or start % ALIGNMENT:
            raise MelencError(f"there is no blob at {where}: the file is corrupt, or another model's")
        if code != ELEMENTS[blob.type.element].code:
            found = next((name for name, element in ELEMENTS.items() if element.code == code), f"code {code}")
            raise MelencError(f"the blob at {where} has type {found}, not {blob.type.element}")
        if size != blob.bytes:
            raise MelencError(f"the blob at {where} has {size:,} bytes, but {blob.type} takes {blob.bytes:,}")
        self._require(start + size)
        return partial(self._read, blob, start)

    def _read(self, blob: Blob, start: int) -> np.ndarray:
        dtype, bits = ELEMENTS[blob.type.element].dtype, ELEMENTS[blob.type.element].bits
        data = np.frombuffer(self._map(start, blob.bytes) if blob.bytes else b"", np.uint8)
        if bits >= 8:
            return data.view(dtype).reshape(blob.type.shape)
        fields = unpack(data, bits, blob.type.shape)
        return fields if dtype.kind == "u" else (fields << 8 - bits).view(np.int8) >> 8 - bits


class Blobs:
    """The weight files of a bundle. If they are `optional`, a missing one is an error only once it is read."""

    def __init__(self, bundle: Path, *, optional: bool = False) -> None:
        self._bundle, self._optional = bundle.resolve(), optional
        self._files: dict[str, BlobFile] = {}

    def reader(self, blob: Blob) -> Callable[[], np.ndarray]:
        if blob.path not in self._files:
            path = self._locate(blob.path)
            if self._optional and not path.exists():
                return lambda: BlobFile(path).reader(blob)()
            self._files[blob.path] = BlobFile(path)
        return self._files[blob.path].reader(blob)

    def _locate(self, name: str) -> Path:
        relative = PurePosixPath(name.removeprefix(BUNDLE_PREFIX))
        if not name.startswith(BUNDLE_PREFIX) or relative.is_absolute() or ".." in relative.parts or "\0" in name:
            raise MelencError(f"the blob path {name!r} leaves the bundle")
        # In the Hugging Face cache, every file of a bundle is a link to elsewhere in that cache.
        home = next((up.parent for up in self._bundle.parents if up.name.startswith("models--")), self._bundle)
        path = self._bundle / relative
        if not Path(os.path.realpath(path)).is_relative_to(home):
            raise MelencError(f"the blob path {name!r} leaves the bundle through a link: copy the file into it")
        return path
