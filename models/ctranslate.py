"""CTranslate2's `model.bin`, which faster-whisper loads. It is little-endian:

    u32 version, string model class, u32 its revision
    u32 count, then for each variable: string name, u8 rank, u32 sizes[rank], u8 dtype, u32 bytes, the values
    u32 count, then for each alias: string name, string variable

A string is a u16 length and that many bytes, the last of them zero.
"""

import math
import os
import struct
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

from ..engine.errors import MelencError
from .architecture import Architecture
from .tensors import RawFile, Tensor, computed, encoder_part, numpy_dtype, renamed

VERSION, MODEL_CLASS, REVISION = 6, "WhisperSpec", 3
DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
MOST_VARIABLES = 100_000
NAMES = {
    r"^layer_(\d+)\.": r"layers.\1.",
    r"\.self_attention\.layer_norm\.": ".self_attn_layer_norm.",
    r"\.self_attention\.linear_0\.": ".self_attn.qkv_proj.",
    r"\.self_attention\.linear_1\.": ".self_attn.out_proj.",
    r"\.ffn\.layer_norm\.": ".final_layer_norm.",
    r"\.ffn\.linear_0\.": ".fc1.",
    r"\.ffn\.linear_1\.": ".fc2.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^position_encodings\.encodings$": "embed_positions.weight",
}


def is_ctranslate(path: Path) -> bool:
    """Whether the file starts with a small version number, as neither a zip archive nor a pickle does."""
    with open(path, "rb") as file:
        return 0 < int.from_bytes(file.read(4), "little") < 64


def read_ctranslate(path: Path) -> tuple[dict[str, Tensor], Architecture]:
    try:
        with open(path, "rb") as file:
            variables = _variables(file, RawFile(path))
    except (struct.error, UnicodeDecodeError, LookupError) as error:
        raise MelencError(f"{path} is truncated or damaged: its list of variables cannot be read") from error
    tensors = renamed(encoder_part(renamed(variables, {"/": "."}), path), NAMES)
    heads = tensors.pop("num_heads", None)
    if heads is None or heads.shape or not heads.dtype.startswith("int") or heads.read() < 1:
        raise MelencError(f"{path} does not give encoder/num_heads as a positive whole number")
    for name in [name for name in tensors if name.endswith(".weight") and f"{name}_scale" in tensors]:
        tensors[name] = _dequantised(tensors[name], tensors.pop(f"{name}_scale"))
    for name in [name for name in tensors if ".qkv_proj." in name]:
        for letter, third in zip("qkv", _thirds(tensors.pop(name)), strict=True):
            tensors[name.replace("qkv", letter)] = third
    return tensors, Architecture(int(heads.read()), sum(name.endswith(".fc1.weight") for name in tensors))


def _variables(file: BinaryIO, raw: RawFile) -> dict[str, Tensor]:
    def number(code: str) -> int:
        return int(struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0])

    def string() -> str:
        return file.read(number("H"))[:-1].decode()

    def entries() -> range:
        if (count := number("I")) > MOST_VARIABLES:
            raise MelencError(f"{raw.path} lists {count} variables, more than the {MOST_VARIABLES} allowed")
        return range(count)

    kind = number("I"), string(), number("I")
    if kind != (VERSION, MODEL_CLASS, REVISION):
        raise MelencError(
            f"{raw.path} has the version, class and revision {kind!r:.80}, not {VERSION, MODEL_CLASS, REVISION}"
        )
    variables = {}
    for _ in entries():
        name, shape = string(), tuple(number("I") for _ in range(number("B")))
        dtype, size = numpy_dtype(DTYPES[number("B")]), number("I")
        if size != math.prod(shape) * dtype.itemsize:
            raise MelencError(f"{raw.path} is damaged: the {size} bytes of {name!r:.200} do not fit its shape")
        variables[name] = raw.tensor(name, shape, dtype, file.tell())
        file.seek(size, os.SEEK_CUR)
    return variables | {string(): variables[string()] for _ in entries()}


def _dequantised(weight: Tensor, scale: Tensor) -> Tensor:
    """The weight was multiplied by a scale: one for each row in int8, one for all in int16."""
    if scale.floating().shape:
        scale.require_shape(*weight.shape[:1])
    return computed(weight.name, weight.shape, lambda weight, scale: (weight.T / scale).T, weight, scale)


def _thirds(fused: Tensor) -> list[Tensor]:
    if not fused.shape or fused.shape[0] % 3:
        raise MelencError(f"the checkpoint's {fused.name} has shape {fused.shape}, which is not q, k and v stacked")
    rows = fused.shape[0] // 3
    return [fused.rearranged((rows, *fused.shape[1:]), itemgetter(slice(i * rows, (i + 1) * rows))) for i in range(3)]
