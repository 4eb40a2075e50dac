"""MLX's checkpoints: OpenAI's sizes and nearly its names, channels last, perhaps quantised, with no position table."""

import math
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from .architecture import Architecture
from .openai import from_openai
from .repository import first_words
from .tensors import Tensor, Tensors, computed, numpy_dtype, positive, renamed

NAMES = {r"\.mlp1\.": ".mlp.0.", r"\.mlp2\.": ".mlp.2.", r"^_positional": "positional"}
BITS = (2, 3, 4, 5, 6, 8)
MOST_POSITIONS = 30_000
MOST_COMPRESSION = 20


def from_mlx(tensors: Tensors, config: Mapping[str, Any]) -> tuple[dict[str, Tensor], Architecture]:
    dims = {key: value for key, value in config.items() if key not in ("model_type", "quantization")}
    result, architecture = from_openai(renamed(tensors, NAMES), dims)
    for layer in [name.removesuffix(".scales") for name in result if name.endswith(".scales")]:
        parts = [result.pop(f"{layer}.{part}", None) for part in ("weight", "scales", "biases")]
        result[f"{layer}.weight"] = _dequantised(layer, config.get("quantization"), *parts)
    for name in "conv1.weight", "conv2.weight":
        if name not in result or len(result[name].shape) != 3:
            raise MelencError(f"the checkpoint has no tensor {name} with three axes")
        width, taps, channels = result[name].shape
        result[name] = result[name].rearranged((width, channels, taps), lambda weight: weight.swapaxes(1, 2))
    length = positive(dims, "n_audio_ctx")
    if length > MOST_POSITIONS or width % 2:
        raise MelencError(f"sinusoids need an even width and at most {MOST_POSITIONS} positions: {width}, {length}")
    result.setdefault(
        "embed_positions.weight", computed("sinusoids", (length, width), partial(_sinusoids, length, width))
    )
    return result, architecture


def _sinusoids(length: int, width: int) -> np.ndarray:
    angles = np.outer(np.arange(length), np.geomspace(1, 1e-4, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])


def _dequantised(
    layer: str, scheme: Any, packed: Tensor | None, scales: Tensor | None, biases: Tensor | None
) -> Tensor:
    """scale · q + bias for each group of a row, whose fields form one bit stream, low bit first."""
    if not isinstance(scheme, dict) or scheme.get("mode", "affine") != "affine" or not (packed and scales and biases):
        raise MelencError(f"the checkpoint's {layer} is quantised as {scheme!r:.80}; only MLX's affine mode is read")
    bits, group = positive(scheme, "bits"), positive(scheme, "group_size")
    if bits not in BITS or group % 32 or packed.dtype != "uint32" or len(scales.shape) != 2:
        raise MelencError(f"the checkpoint's {packed.name} is not MLX's {bits}-bit packing in groups of {group}")
    rows, groups = scales.floating().shape
    packed.require_shape(rows, groups * group * bits // 32)

    def fields(words: np.ndarray) -> np.ndarray:
        stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")
        return np.packbits(stream.reshape(rows, groups, group, bits), -1, bitorder="little")[..., 0]

    return computed(
        packed.name,
        (rows, groups * group),
        lambda q, scale, bias: q * scale[..., None] + bias[..., None],
        packed.rearranged((rows, groups, group), fields),
        scales,
        biases.floating().require_shape(rows, groups),
    )


def read_npz(path: Path) -> dict[str, Tensor]:
    try:
        archive = zipfile.ZipFile(path)
        return {member.filename.removesuffix(".npy"): _member(archive, member) for member in archive.infolist()}
    except Exception as error:  # zipfile, zlib and NumPy's header parser have no common base
        raise MelencError(f"{path} cannot be read as a .npz file: {first_words(error)}") from error


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tensor:
    npy, name = np.lib.format, member.filename.removesuffix(".npy")
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    room = min(member.file_size, MOST_COMPRESSION * member.compress_size + (1 << 20))
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > room:
        raise ValueError(f"{name} claims the shape {shape}, which its {member.compress_size} bytes cannot hold")
    kind = "bfloat16" if dtype == "V2" else dtype.name  # the format has no name for it

    def read() -> np.ndarray:
        try:
            with archive.open(member) as file:
                value = npy.read_array(file, allow_pickle=False)
        except Exception as error:
            raise MelencError(f"{name} cannot be read from {archive.filename}: {first_words(error)}") from error
        return value.view(numpy_dtype(kind)) if kind == "bfloat16" else value.astype(kind, copy=False)

    return Tensor(name, shape, kind, read)
