"""`load`: from a model's name or path to an encoder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from .encoder import Encoder
from .engine.errors import MelencError
from .engine.runtime import check_options, default_threads
from .models.checkpoint import read_checkpoint
from .models.coreml.bundle import is_coreml
from .models.coreml.encoder import read_coreml
from .models.in_memory import find_encoder, read_module, torch_module
from .models.model import Model


def read_model(source: Any, *, revision: str | None = None) -> Model:
    """The graph of anything that `load` takes. Its weights are read when they are needed."""
    if is_coreml(source):
        if revision is not None:
            raise MelencError(f"revision is for hub names, but {source} is a path")
        return replace(read_coreml(source), origin=(str(Path(source).expanduser().absolute()), None))
    if isinstance(source, str | os.PathLike):
        return read_checkpoint(source, revision)
    if torch_module(source) is None:
        raise MelencError(f"the model must be a hub name, a path or a transformers model, not {type(source).__name__}")
    if revision is not None:
        raise MelencError("revision is for hub names, but the model is already in memory")
    return read_module(find_encoder(source))


def load(
    model: Any,
    *,
    precision: str = "accurate",
    device: str = "cpu",
    threads: int | None = None,
    revision: str | None = None,
) -> Encoder:
    """The encoder of a model, given its hub name, its folder or file, or the transformers model itself.

    `precision` is "accurate" (within 1e-3 of the reference), "fast" (as close as a 16-bit runtime) or "reference"
    (float64 NumPy). `threads` defaults to the cores that this process may use. `revision` is a branch, tag or commit
    on the hub.
    """
    check_options(precision, device, threads)
    return Encoder(read_model(model, revision=revision), precision, device, int(threads or default_threads()))
