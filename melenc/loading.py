"""`load`: from a model's name or path to an encoder."""

import os

from .encoder import Encoder
from .engine.errors import MelencError
from .engine.runtime import check_options, default_threads
from .models.checkpoint import read_checkpoint


def load(
    model: str | os.PathLike[str], *, precision: str = "accurate", device: str = "cpu", threads: int | None = None
) -> Encoder:
    """The encoder of a Whisper checkpoint, given its hub name or its folder.

    `precision` is "accurate" (within 1e-3 of the reference), "fast" (as close as a 16-bit runtime) or "reference"
    (float64 NumPy). `threads` defaults to the cores that this process may use.
    """
    check_options(precision, device, threads)
    if not isinstance(model, str | os.PathLike):
        raise MelencError(f"the model must be a hub name or a path, not {type(model).__name__}")
    return Encoder(read_checkpoint(model), precision, device, int(threads or default_threads()))
