"""The input of `compare`, and the files that `melenc trace` and `melenc compare` take."""

from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import checked_mel
from ..audio import SAMPLE_RATE, load_audio
from ..engine.errors import MelencError
from ..files import read_npy
from ..mel import HOP, window_mel
from ..models.model import Model
from .layouts import numbers

INPUT_HELP = "a .npy mel, or an audio file of at most one window, which is padded with silence"


def one_mel(value: Any, model: Model) -> np.ndarray:
    """The mel as a backend takes it: it may have a batch axis of one, and any float type."""
    mel = numbers(value, "the mel")[0]
    return checked_mel(mel[0] if mel.ndim == 3 and len(mel) == 1 else mel, model)


def read_mel(path: Path, model: Model) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return one_mel(read_npy(path), model)
    samples, window = load_audio(path), model.max_frames * HOP
    if len(samples) > window:
        seconds = f"{len(samples) / SAMPLE_RATE:.2f} s, more than the model's window of {window / SAMPLE_RATE:g} s"
        raise MelencError(f"{path} lasts {seconds}; cut it, or give the backend's mel as a .npy")
    return window_mel(samples, model.n_mels, window)


def refuse_to_overwrite(output: Path, *inputs: str | Path) -> None:
    """An input may be a folder, such as a checkpoint's; its weights and arrays are inputs too."""
    for source in map(Path, inputs) if output.exists() else ():
        source = source.expanduser()
        is_inside = source.is_dir() and output.parent.samefile(source) and output.suffix in (".safetensors", ".npy")
        if is_inside or (source.exists() and output.samefile(source)):
            raise MelencError(
                f"the output {output} would replace {'a file of ' if is_inside else ''}the input {source}"
            )
