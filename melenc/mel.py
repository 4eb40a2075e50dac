"""Whisper's log-mel spectrogram."""

import functools
from numbers import Integral

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .audio import SAMPLE_RATE, Audio, load_audio
from .engine.errors import MelencError

HOP, FFT_SIZE = 160, 400
WINDOW_FRAMES = 3000
SMALLEST_POWER = 1e-10
DYNAMIC_RANGE = 8.0  # decades kept below the loudest value
FRAMES_AT_ONCE = 128  # small enough to stay in cache
MOST_BINS = 512


def frame_count(samples: int) -> int:
    """Frames are centred on every HOP-th sample, and the last one is dropped."""
    return samples // HOP


def log_mel(audio: Audio, n_mels: int = 80, *, sample_rate: int = SAMPLE_RATE, pad: bool = True) -> np.ndarray:
    """The (n_mels, frames) log-mel of an audio file or of samples.

    The audio is padded with silence to 30 s, which gives 3000 frames; with `pad=False` it may have any length.
    """
    if not isinstance(n_mels, Integral) or not 1 <= n_mels <= MOST_BINS:
        raise MelencError(f"n_mels must be a whole number from 1 to {MOST_BINS}, not {n_mels!r}")
    samples = load_audio(audio, sample_rate=sample_rate)
    if pad and len(samples) > WINDOW_FRAMES * HOP:
        raise MelencError(
            f"the audio has {len(samples)} samples, more than the {WINDOW_FRAMES * HOP} of a 30 s window; "
            "use encode_audio, or pad=False"
        )
    return window_mel(samples, n_mels, WINDOW_FRAMES * HOP if pad else len(samples))


def window_mel(samples: np.ndarray, n_mels: int, length: int) -> np.ndarray:
    """The log-mel of checked samples, padded with silence to `length`."""
    frames = frame_count(length)
    if frames == 0:
        return np.empty((n_mels, 0), np.float32)
    padded = np.pad(np.pad(samples, (0, length - len(samples))), FFT_SIZE // 2, "reflect")
    sounding = min(frames, frame_count(len(samples) + FFT_SIZE // 2) + 1)
    power = np.full((n_mels, frames), np.log10(SMALLEST_POWER), np.float32)
    power[:, :sounding] = log_power(padded[: (sounding - 1) * HOP + FFT_SIZE], n_mels)
    return normalised(power, power.max())


def normalised(power: np.ndarray, peak: np.ndarray | float) -> np.ndarray:
    return np.asarray((np.maximum(power, peak - DYNAMIC_RANGE) + 4) / 4)


def log_power(samples: np.ndarray, n_mels: int) -> np.ndarray:
    """log10 of the mel power of each whole FFT window in `samples`, (n_mels, frames)."""
    windows = sliding_window_view(samples, FFT_SIZE)[::HOP]
    hann = np.hanning(FFT_SIZE + 1)[:-1]
    bins, weights, starts = _filters(n_mels)
    result = np.empty((n_mels, len(windows)), np.float32)
    for first in range(0, len(windows), FRAMES_AT_ONCE):
        spectrum = np.fft.rfft(windows[first : first + FRAMES_AT_ONCE] * hann)
        power = np.add.reduceat((spectrum.real**2 + spectrum.imag**2)[:, bins] * weights, starts, axis=1)
        result[:, first : first + FRAMES_AT_ONCE] = np.log10(np.maximum(power, SMALLEST_POWER)).T
    return result


@functools.lru_cache(8)
def _filters(n_mels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Slaney's triangles of equal area, sparse: the FFT bins, their weights, and where each filter's start."""
    # The scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels for each factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(SAMPLE_RATE / 2 / 1000) / np.log(6.4), n_mels + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    dense = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0) * 2 / (high - low)
    kept = dense > 0
    kept[:, 0] |= ~kept.any(1)  # reduceat needs an entry even in a filter that falls between two bins
    filters, bins = np.nonzero(kept)
    return bins, dense[kept], np.searchsorted(filters, np.arange(n_mels))
