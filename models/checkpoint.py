"""A transformers checkpoint, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..engine.errors import MelencError
from ..engine.graph import Node, stored
from . import whisper
from .model import Model

CONFIG, WEIGHTS = "config.json", "model.safetensors"
PREFIXES = ("model.encoder.", "encoder.")
FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")


def read_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Model:
    config = _read_config(_fetch(source, CONFIG, revision))
    heads, layers = _count(config, "encoder_attention_heads"), _count(config, "encoder_layers")
    return whisper.build(_encoder_tensors(_fetch(source, WEIGHTS, revision)), heads, layers)


def _fetch(source: str | os.PathLike[str], name: str, revision: str | None) -> Path:
    """A file of the checkpoint, downloaded if need be."""
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / name).is_file():
            raise MelencError(f"{path} has no {name}")
        return path / name
    if path.exists() or not isinstance(source, str) or source.count("/") != 1 or source.startswith((".", "/", "~")):
        raise MelencError(f"{source} is neither a checkpoint's folder nor a hub name such as openai/whisper-tiny")
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except Exception as error:  # the hub's, the HTTP client's and the disk's errors have no common base
        reason = " ".join(str(error).split())[:200]
        raise MelencError(f"{source} is no folder, and its {name} cannot be had from the hub: {reason}") from error


def _read_config(path: Path) -> Mapping[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise MelencError(f"{path} cannot be read as JSON: {error}") from error
    kind = config.get("model_type") if isinstance(config, dict) else None
    if kind != "whisper":
        raise MelencError(f"{path} is not a Whisper model's: its model_type is {kind!r}")
    if (activation := config.get("activation_function", "gelu")) != "gelu":
        raise MelencError(f"{path} asks for the activation {activation!r}; only Whisper's 'gelu' is supported")
    if config.get("encoder_causal_convolution"):
        raise MelencError(f"{path} sets encoder_causal_convolution, which Whisper's encoder does not have")
    return dict(config)


def _count(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    if type(value) is not int or value < 1:
        raise MelencError(f"{CONFIG} must give {key} as a positive whole number, not {value!r}")
    return value


def _encoder_tensors(path: Path) -> dict[str, Node]:
    try:
        # Mapped pages would count as a second copy of the weights.
        file = safe_open(path, "numpy", backend="pread")
    except (OSError, SafetensorError) as error:
        raise MelencError(f"{path} is truncated or not a safetensors file: {error}") from error
    names = file.keys()
    prefix = next((prefix for prefix in PREFIXES if any(name.startswith(prefix) for name in names)), None)
    if prefix is None:
        raise MelencError(f"{path} holds no Whisper encoder: no tensor's name starts with {' or '.join(PREFIXES)}")
    tensors = {}
    for name in (name for name in names if name.startswith(prefix)):
        header = file.get_slice(name)
        if header.get_dtype() not in FLOAT_DTYPES:
            raise MelencError(f"the checkpoint's {name} is {header.get_dtype()}, not a floating-point tensor")
        shape = tuple(header.get_shape())
        tensors[name.removeprefix(prefix)] = stored(name=name, shape=shape, read=partial(_read, file, path, name))
    return tensors


def _read(file: Any, path: Path, name: str) -> np.ndarray:
    import ml_dtypes  # noqa: F401  teaches NumPy bfloat16

    try:
        return np.asarray(file.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise MelencError(f"{name} cannot be read from {path}: {error}") from error
