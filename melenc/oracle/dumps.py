"""A backend's values, in memory or in files, read one at a time; and the file that `melenc trace` writes."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from ..engine.errors import MelencError
from ..files import read_npy
from ..tracing import HIDDEN_STATES

RECORD_KEY, MEL_KEY, FORMAT_VERSION = "melenc.trace", "melenc.mel", 1
SUFFIXES = (".npz", ".safetensors")
LARGEST_MEMBER = 1 << 30  # bytes of one unpacked array in an .npz: twice the large model's hidden states in float64

Reader = Callable[[], Any]


@dataclass(frozen=True)
class Dump:
    readers: dict[str, Reader]  # by the backend's own keys
    record: dict[str, Any] = field(default_factory=dict)  # what `melenc trace` wrote about the model and the input


def write_trace(
    file: BinaryIO, suffix: str, values: Mapping[str, np.ndarray], mel: np.ndarray, record: Mapping[str, Any]
) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record})
    arrays = {name: np.asarray(value, order="C") for name, value in {**values, MEL_KEY: mel}.items()}
    if suffix == ".safetensors":
        file.write(save(arrays, {RECORD_KEY: text}))
        return
    with zipfile.ZipFile(file, "w") as archive:  # np.savez would take a variable named "file" for its own argument
        for name, array in {**arrays, RECORD_KEY: np.array(text)}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


@contextmanager
def opened(source: Any) -> Iterator[Dump]:
    """A mapping, a path, transformers' tuple of hidden states, or the output alone."""
    if isinstance(source, str | os.PathLike):
        with ExitStack() as stack:
            yield _open_path(Path(source).expanduser(), stack)
        return
    if not isinstance(source, Mapping):
        source = {HIDDEN_STATES if isinstance(source, tuple | list) else "output": source}
    yield Dump({str(key): partial(source.__getitem__, key) for key in source})


def _open_path(path: Path, stack: ExitStack) -> Dump:
    import ml_dtypes  # noqa: F401  teaches NumPy bfloat16

    suffix = path.suffix.lower()
    if not path.exists():
        raise MelencError(f"{path} does not exist")
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npy")
        return Dump({file.stem: partial(read_npy, file) for file in files})
    if suffix == ".npy":
        is_named = re.fullmatch(r"stem|hidden_states|layers\.\d+(\.\w+)?", path.stem)
        return Dump({path.stem if is_named else "output": partial(read_npy, path)})
    if suffix not in SUFFIXES:
        raise MelencError(f"{path} is not an .npz, a .safetensors, a .npy or a folder of .npy files")

    def guarded(read: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return read(*arguments)
        except Exception as error:  # zipfile, zlib, NumPy's header parser and safetensors have no common base
            raise MelencError(f"{path} cannot be read as {suffix}: {' '.join(str(error).split())[:200]}") from error

    if suffix == ".safetensors":
        file = stack.enter_context(guarded(partial(safe_open, backend="pread"), path, "numpy"))
        readers: dict[str, Reader] = {key: partial(guarded, file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
        text = (file.metadata() or {}).get(RECORD_KEY)
    else:
        archive = stack.enter_context(guarded(zipfile.ZipFile, path))
        readers = {name.removesuffix(".npy"): partial(guarded, _member, archive, name) for name in archive.namelist()}
        text = str(readers.pop(RECORD_KEY)()) if RECORD_KEY in readers else None
    if text is None:
        return Dump(readers)
    record = guarded(json.loads, text)
    if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
        raise MelencError(f"{path} is not a trace of format version {FORMAT_VERSION}; a newer melenc may read it")
    return Dump(readers, record)


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    if archive.getinfo(name).file_size > LARGEST_MEMBER:
        raise MelencError(f"{name} unpacks to more than {LARGEST_MEMBER >> 30} GiB")
    with archive.open(name) as member:
        return np.asarray(np.lib.format.read_array(member))
