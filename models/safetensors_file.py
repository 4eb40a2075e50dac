"""A safetensors file."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..engine.errors import MelencError
from .repository import first_words
from .tensors import Tensor, numpy_dtype

DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "U32": "uint32"}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        # Mapped pages would count as a second copy of the weights.
        file = safe_open(path, "numpy", backend="pread")
    except (OSError, SafetensorError) as error:
        raise MelencError(f"{path} is truncated or not a safetensors file: {first_words(error)}") from error
    tensors = {}
    for name in file.keys():  # noqa: SIM118  it is not iterable
        header = file.get_slice(name)
        dtype = DTYPES.get(header.get_dtype(), header.get_dtype())
        tensors[name] = Tensor(name, tuple(header.get_shape()), dtype, partial(_read, file, path, name, dtype))
    return tensors


def _read(file: Any, path: Path, name: str, dtype: str) -> np.ndarray:
    known = numpy_dtype(dtype)  # first, or safetensors could not name bfloat16
    try:
        return np.asarray(file.get_tensor(name), known)
    except (OSError, SafetensorError) as error:
        raise MelencError(f"{name} cannot be read from {path}: {first_words(error)}") from error
