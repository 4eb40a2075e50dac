"""PyTorch's pickles. Only `torch.load` opens them, with `weights_only`, so no code in them runs."""

import pickle
import struct
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from .repository import first_words
from .tensors import FLOATS, RawFile, Tensor, numpy_dtype

SAFE_TORCH = "2.6"  # before it, a file could run code in spite of `weights_only`
LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's header ends with the lengths of its name and extra field


def from_torch(name: str, tensor: Any) -> Tensor:
    return Tensor(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), partial(to_numpy, tensor))


def to_numpy(tensor: Any) -> np.ndarray:
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(numpy_dtype("bfloat16"))
    return np.asarray(tensor.numpy())


def read_pickle(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors of a state dict, and the `dims` that OpenAI's files keep beside it."""
    try:
        import torch
    except ImportError as error:
        raise MelencError(f"{path} is a PyTorch pickle, which needs: pip install 'melenc[torch]'") from error
    if torch.__version__ < SAFE_TORCH:
        raise MelencError(f"{path} is a pickle, and PyTorch before {SAFE_TORCH} cannot open one safely")

    def load(device: str) -> tuple[dict[str, Any], Any]:
        content = torch.load(path, map_location=device, weights_only=True)
        state = content.get("model_state_dict", content)
        kept = {name: x for name, x in state.items() if isinstance(name, str) and isinstance(x, torch.Tensor)}
        return kept, content.get("dims")

    try:
        # On the meta device nothing is read, but each storage says where it lies. That spares a copy of the model.
        if members := _members(path):
            state, dims = load("meta")
            if all(_lies_in(members, tensor) for tensor in state.values()):
                file = RawFile(path)
                return {name: _in_file(file, name, tensor) for name, tensor in state.items()}, dims
        state, dims = load("cpu")
        return {name: from_torch(name, tensor.to_dense()) for name, tensor in state.items()}, dims
    except pickle.UnpicklingError as error:
        raise MelencError(f"{path} is damaged or holds more than weights, and code in a pickle is never run") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise MelencError(f"{path} cannot be read as a PyTorch state dict: {first_words(error)}") from error


def _members(path: Path) -> dict[int, int]:
    """Offset -> size for each uncompressed member of the zip archive. PyTorch's older format has none."""
    if not zipfile.is_zipfile(path):
        return {}
    members = {}
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/byteorder") and archive.open(member).read(3) == b"big":
                return {}
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
                members[file.tell() + sum(lengths)] = member.file_size
    return members


def _extent(tensor: Any) -> int:
    """How many elements lie between the tensor's first and last, inclusive."""
    return int(1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)))


def _lies_in(members: dict[int, int], tensor: Any) -> bool:
    if tensor.is_sparse:
        return False
    size = members.get(getattr(tensor.untyped_storage(), "_checkpoint_offset", -1), -1)
    return bool((tensor.storage_offset() + _extent(tensor)) * tensor.element_size() <= size)


def _in_file(file: RawFile, name: str, tensor: Any) -> Tensor:
    described = from_torch(name, tensor)
    if described.dtype not in FLOATS or not tensor.numel():
        return described  # refused before it is read, if it is the encoder's
    dtype, shape = numpy_dtype(described.dtype), described.shape
    if tensor.numel() > _extent(tensor):
        raise ValueError(f"{name} is larger than its storage")
    offset = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * dtype.itemsize
    strides = [step * dtype.itemsize for step in tensor.stride()]
    stretch = file.tensor(name, (_extent(tensor),), dtype, offset)
    return stretch.rearranged(shape, lambda values: np.ndarray(shape, dtype, values.view(np.uint8), 0, strides))
