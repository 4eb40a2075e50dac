"""`load`: from a model's name or path to an encoder."""

import os
from typing import Any

from .encoder import Encoder
from .engine.errors import MelencError
from .engine.runtime import check_options, default_threads
from .models.checkpoint import read_checkpoint
from .models.model import Model


def read_model(source: Any, *, revision: str | None = None) -> Model:
    """The graph of anything that `load` takes. Its weights are read when they are needed."""
    if not isinstance(source, str | os.PathLike):
        raise MelencError(f"the model must be a hub name or a path, not {type(source).__name__}")
    return read_checkpoint(source, revision)


def load(
    model: Any,
    *,
    precision: str = "accurate",
    device: str = "cpu",
    threads: int | None = None,
    revision: str | None = None,
) -> Encoder:
    """The encoder of a Whisper checkpoint, given its hub name or its folder.

    `precision` is "accurate" (within 1e-3 of the reference), "fast" (as close as a 16-bit runtime) or "reference"
    (float64 NumPy). `threads` defaults to the cores that this process may use.
    """
    check_options(precision, device, threads)
    return Encoder(read_model(model, revision=revision), precision, device, int(threads or default_threads()))
