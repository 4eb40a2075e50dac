"""Reading arrays and writing files so that a failure leaves nothing half done."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .engine.errors import MelencError
from .models.repository import first_words


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path`, whole, only if the block succeeds."""
    partial = path.parent / f".melenc-{secrets.token_hex(8)}.part"
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise MelencError(f"{path} cannot be written: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def read_npy(path: Path) -> np.ndarray:
    """An array from a .npy file. It is mapped, so a header that lies about the size allocates nothing."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser raises whatever Python's own does
        raise MelencError(f"{path} cannot be read as a .npy array: {first_words(error)}") from error
