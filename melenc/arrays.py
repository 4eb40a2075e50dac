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


def checked_mel(value: Any, model: Model) -> np.ndarray:
    """One mel, (n_mels, frames), that the model can encode."""
    mel = shaped_mel(value, model, batches=False)
    check_values(mel)
    return mel


def shaped_mel(value: Any, model: Model, *, batches: bool = True) -> np.ndarray:
    """A mel (n_mels, frames), or a batch of them, whose type and shape suit the model."""
    mel = as_array(value, "the mel")
    if mel.ndim == 4 and mel.shape[2] == 1:  # Core ML's (batch, n_mels, 1, frames)
        mel = mel[:, :, 0] if batches or len(mel) != 1 else mel[0, :, 0]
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
    if model.has_fixed_length and frames != model.max_frames:
        raise MelencError(f"the mel has {frames} frames, but this model's graph takes exactly {model.max_frames}")
    if frames > model.max_frames:
        raise MelencError(
            f"the mel has {frames} frames, but the model takes at most {model.max_frames}; "
            "encode_audio takes audio of any length"
        )
    return mel


def check_values(mel: np.ndarray) -> None:
    peak = max(float(mel.max(initial=0)), -float(mel.min(initial=0)))
    if not np.isfinite(peak):
        raise MelencError("the mel holds NaN or infinity")
    if peak > LARGEST_MEL:
        raise MelencError(f"the mel reaches {peak:.3g}, beyond ±{LARGEST_MEL:.0f}: it is not a log-mel")
