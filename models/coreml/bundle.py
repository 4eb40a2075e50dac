"""Finding and reading the program in a compiled Core ML model."""

import gc
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...engine.errors import MelencError
from ...engine.graph import Graph, Node
from ..repository import LFS_POINTER
from .blobs import Blobs
from .lowering import check_interface, lower
from .parser import parse
from .syntax import Function

TEXT, WHISPERKIT_ENCODER = "model.mil", "AudioEncoder.mlmodelc"
UNCOMPILED = (".mlpackage", ".mlmodel")
LARGEST_TEXT = 2**28

Source = str | os.PathLike[str]


def _path(source: Source) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111  Path's own raises for an unknown user


def is_coreml(source: object) -> bool:
    """Whether this names a Core ML model, its `model.mil`, or a folder of WhisperKit's that holds an encoder."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = _path(source)
    holds_one = any(os.path.exists(path / name) for name in (TEXT, WHISPERKIT_ENCODER))  # noqa: PTH110  never raises
    return holds_one or path.suffix.lower() in (".mlmodelc", ".mil", *UNCOMPILED)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (MelencError, OSError, UnicodeDecodeError) as error:
        raise MelencError(f"{path}: {error}") from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is a million small objects in no cycle. Searching them again and again would take 40 % of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _text_file(path: Path) -> Path:
    if path.suffix.lower() in UNCOMPILED:
        command = shlex.join(["xcrun", "coremlcompiler", "compile", str(path), str(path.parent)])
        raise MelencError(f"this model is not compiled; on a Mac, run `{command}` and load the .mlmodelc")
    if (path / WHISPERKIT_ENCODER).is_dir():
        path /= WHISPERKIT_ENCODER
    if path.is_dir() and not (path / TEXT).is_file():
        raise MelencError(f"there is no {TEXT}: only ML programs are supported, not the older neural networks")
    if not path.is_dir() and not path.is_file():
        raise MelencError("there is no such file or folder")
    return path / TEXT if path.is_dir() else path


@dataclass(frozen=True)
class Bundle:
    path: Path  # of the text
    function: Function
    blobs: Blobs

    def graph(self, inputs: Mapping[str, Node] | None = None) -> Graph:
        with _naming(self.path):
            return lower(self.function, self.blobs, inputs)


@collector_paused()
def read_bundle(source: Source, function: str | None = None, *, needs_weights: bool = True) -> Bundle:
    """One function of a program: by default `main`, or the only one."""
    path = _path(source)
    with _naming(path):
        path = _text_file(path)
    with _naming(path):
        if path.stat().st_size > LARGEST_TEXT:
            raise MelencError(f"the text is larger than {LARGEST_TEXT >> 20} MiB")
        text = path.read_text("utf-8-sig")
        if text.startswith(LFS_POINTER.decode()):
            raise MelencError("this is a Git LFS pointer, not the program: run `git lfs pull`")
        functions = parse(text)
        name = function or (next(iter(functions)) if len(functions) == 1 else "main")
        if name not in functions:
            raise MelencError(f"there is no function {name}, only {', '.join(list(functions)[:10])}")
        check_interface(functions[name])
        return Bundle(path, functions[name], Blobs(path.parent, optional=not needs_weights))
