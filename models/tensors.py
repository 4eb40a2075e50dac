"""A checkpoint's tensors, whatever its format: named, shaped, and read only when they are needed."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from ..engine.graph import Node, stored

FLOATS = ("float16", "bfloat16", "float32", "float64")
LONGEST_NAME = 200
PREFIXES = ("model.encoder.", "encoder.", "audio_tower.", "model.audio_tower.")


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  teaches NumPy the name, and is slow to import
    return np.dtype(name)


@dataclass(frozen=True)
class Tensor:
    name: str  # as its file spells it, for messages
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]

    def __post_init__(self) -> None:
        if len(self.name) > LONGEST_NAME or not self.name.isprintable():
            raise MelencError(f"a tensor's name is unprintable or over {LONGEST_NAME} characters: {self.name!r:.80}")

    def floating(self) -> "Tensor":
        if self.dtype not in FLOATS:
            raise MelencError(f"the checkpoint's {self.name} is {self.dtype}, not a floating-point tensor")
        return self

    def node(self) -> Node:
        return stored(name=self.name, shape=self.shape, read=self.floating().read)

    def require_shape(self, *shape: int) -> "Tensor":
        if self.shape != shape:
            raise MelencError(f"the checkpoint's {self.name} has shape {self.shape}, not {shape}")
        return self

    def rearranged(self, shape: tuple[int, ...], move: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        return Tensor(self.name, shape, self.dtype, lambda: move(self.read()))


Tensors = Mapping[str, Tensor]


def computed(name: str, shape: tuple[int, ...], formula: Callable[..., np.ndarray], *operands: Tensor) -> Tensor:
    """A float32 tensor worked out in float64 from others."""

    def read() -> np.ndarray:
        with np.errstate(all="ignore"):  # what is not finite is refused, by name, when it is loaded
            return formula(*(x.read().astype(np.float64) for x in operands)).astype(np.float32).reshape(shape)

    return Tensor(name, shape, "float32", read)


def encoder_prefix(names: Iterable[str], where: object) -> str:
    """What the names of the encoder's tensors start with. It is empty if the encoder was saved alone."""
    names = list(names)
    for prefix in PREFIXES:
        if any(name.startswith(prefix) for name in names):
            return prefix
    if "conv1.weight" in names:
        return ""
    raise MelencError(f"{where} holds no Whisper encoder: no tensor's name starts with {', '.join(PREFIXES)} or conv1")


def encoder_part(tensors: Tensors, where: object) -> dict[str, Tensor]:
    prefix = encoder_prefix(tensors, where)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def renamed(tensors: Tensors, rules: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors under new names, which each pattern in turn rewrites."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        if name in result:
            raise MelencError(f"the checkpoint has both {result[name].name} and {tensor.name}")
        result[name] = tensor
    return result


def positive(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = config.get(key, default)
    if type(value) is not int or not 1 <= value < 2**31:
        raise MelencError(f"the config must give {key} as a positive whole number, not {value!r:.80}")
    return value


class RawFile:
    """A file with arrays at known offsets. They are read and not mapped: mapped pages would be a second copy."""

    def __init__(self, path: Path) -> None:
        self.path, self._state = path, path.stat()

    def tensor(self, name: str, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> Tensor:
        if offset + math.prod(shape) * dtype.itemsize > self._state.st_size:
            raise MelencError(f"{self.path} is truncated: it ends before {name!r:.200} does")
        return Tensor(name, shape, dtype.name, lambda: self._read(shape, dtype, offset))

    def _read(self, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
        try:
            with open(self.path, "rb") as file:
                state = os.fstat(file.fileno())
                if (state.st_size, state.st_mtime_ns) != (self._state.st_size, self._state.st_mtime_ns):
                    raise MelencError(f"{self.path} has changed since it was loaded")
                return np.fromfile(file, dtype, math.prod(shape), offset=offset).reshape(shape)
        except OSError as error:
            raise MelencError(f"{self.path} cannot be read: {error.strerror}") from error
