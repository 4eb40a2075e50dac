"""Turning what callers pass into checked arrays."""

from typing import Any

import numpy as np

from .engine.errors import MelencError
from .models.model import Model

LARGEST_MEL = 1e4  # a log-mel lies within ±10; far beyond that, float32 sums could overflow


def as_array(value: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MelencError(f"{what} cannot be read as an array: {' '.join(str(error).split())}") from error


def checked_mel(mel: Any, model: Model, *, batches: bool = True) -> np.ndarray:
    """A mel (n_mels, frames), or a batch of them, that the model can encode."""
    mel = as_array(mel, "the mel")
    if mel.dtype.kind != "f":
        raise MelencError(f"the mel must be float16, float32 or float64, not {mel.dtype}")
    if mel.ndim not in ((2, 3) if batches else (2,)):
        expected = "(n_mels, frames)" + (" or (batch, n_mels, frames)" if batches else "")
        raise MelencError(f"the mel has shape {mel.shape}, not {expected}")
    bins, frames = mel.shape[-2:]
    if bins != model.n_mels and frames == model.n_mels:
        raise MelencError(f"the mel looks transposed: its shape is {mel.shape}, and time must be the last axis")
    if bins != model.n_mels:
        raise MelencError(f"the mel has {bins} bins, but the model takes {model.n_mels}")
    if mel.size == 0:
        raise MelencError(f"the mel is empty: its shape is {mel.shape}")
    if frames > model.max_frames:
        raise MelencError(
            f"the mel has {frames} frames, but the model takes at most {model.max_frames}; "
            "encode_audio takes audio of any length"
        )
    peak = max(float(mel.max()), -float(mel.min()))
    if not np.isfinite(peak):
        raise MelencError("the mel holds NaN or infinity")
    if peak > LARGEST_MEL:
        raise MelencError(f"the mel reaches {peak:.3g}, beyond ±{LARGEST_MEL:.0f}: it is not a log-mel")
    return mel
