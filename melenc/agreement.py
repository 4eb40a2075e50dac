"""Whether an encoder is the one that a model's decoder was trained with."""

from collections.abc import Callable

import numpy as np

from .audio import SAMPLE_RATE
from .encoder import Encoder
from .engine.errors import MelencError
from .mel import HOP, window_mel

# The largest difference that rounding explains. It is at least twice what was measured from tiny to large-v3-turbo.
EXACT, ROUNDED, INTEGER = 0.01, 0.1, 0.27


def probe(n_mels: int, frames: int) -> np.ndarray:
    """A window of something like speech: syllables of a gliding buzz under two moving formants, over faint noise."""
    seconds = np.arange(frames * HOP) / SAMPLE_RATE
    pitch = 130 + 40 * np.sin(2.3 * seconds)
    phase = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE
    formants = 550 + 250 * np.sin(11 * seconds), 1600 + 700 * np.sin(7 * seconds)
    voice = sum(np.sin(k * phase) / (1 + ((k * pitch - f) / 120) ** 2) for k in range(1, 25) for f in formants)
    noise = np.random.default_rng(0).standard_normal(len(seconds))
    return window_mel(voice * np.sin(12 * seconds) ** 2 / 20 + noise / 1000, n_mels, len(seconds))


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The typical frame's relative difference. Rounding moves a few frames a lot, and other weights move all."""
    with np.errstate(all="ignore"):
        return float(np.median(np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)))


def check_agreement(
    encoder: Encoder, own: Callable[[np.ndarray], np.ndarray], window: tuple[int, int], allowance: float
) -> None:
    """`own` is the model's encoder, for a batch of mels whose shape is `window`; `allowance` is for its rounding."""
    if (shape := (encoder.n_mels, encoder.max_frames)) != window:
        raise MelencError(f"the encoder is not this model's: it takes mels of shape {shape}, and the model {window}")
    mel = probe(*window)[None]
    ours, theirs = encoder.encode(mel), own(mel)
    if ours.shape != theirs.shape:
        raise MelencError(
            f"the encoder is not this model's: it gives {ours.shape[1:]}, and the model {theirs.shape[1:]}"
        )
    if not (apart := difference(ours, theirs)) <= max(allowance, ROUNDED if encoder.precision == "fast" else EXACT):
        raise MelencError(f"the encoder is not this model's: on a test window their features differ by {apart:.0%}")
