"""Whisper's log-mel spectrogram."""

import functools
from collections.abc import Callable
from numbers import Integral

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .audio import SAMPLE_RATE, Audio, borrow_audio
from .engine.errors import MelencError

HOP, FFT_SIZE = 160, 400
EDGE = FFT_SIZE // 2  # the samples that a frame reads on each side of its centre
WINDOW_FRAMES = 3000
SMALLEST_POWER = 1e-10
DYNAMIC_RANGE = 8.0  # decades kept below the loudest value
HANN = np.hanning(FFT_SIZE + 1)[:-1]
# Temporaries this small stay in cache, and the allocator reuses them instead of faulting in new pages.
FRAMES_AT_ONCE, FFTS_AT_ONCE = 500, 100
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
    samples = borrow_audio(audio, sample_rate)
    if pad and len(samples) > WINDOW_FRAMES * HOP:
        raise MelencError(
            f"the audio has {len(samples)} samples, more than the {WINDOW_FRAMES * HOP} of a 30 s window; "
            "use encode_audio, or pad=False"
        )
    return window_mel(samples, int(n_mels), WINDOW_FRAMES * HOP if pad else len(samples))


def window_mel(
    samples: np.ndarray, n_mels: int, length: int, power_of: Callable[..., np.ndarray] | None = None
) -> np.ndarray:
    """The log-mel of checked samples, padded with silence to `length`."""
    frames = frame_count(length)
    if frames == 0:
        return np.empty((n_mels, 0), np.float32)
    whole = samples if len(samples) == length else np.pad(samples, (0, length - len(samples)))
    padded = np.pad(whole, EDGE, "reflect")
    sounding = min(frames, frame_count(len(samples) + EDGE) + 1)
    power = (power_of or log_power)(padded[: (sounding - 1) * HOP + FFT_SIZE], n_mels)
    if sounding < frames:
        power = np.pad(power, ((0, 0), (0, frames - sounding)), constant_values=np.log10(SMALLEST_POWER))
    return normalised(power, power.max(), out=power)


def normalised(power: np.ndarray, peak: np.ndarray | float, out: np.ndarray | None = None) -> np.ndarray:
    mel: np.ndarray = np.maximum(power, peak - DYNAMIC_RANGE, out=out)
    mel += 4
    mel /= 4
    return mel


def log_power(samples: np.ndarray, n_mels: int) -> np.ndarray:
    """log10 of the mel power of each whole FFT window in `samples`, (n_mels, frames).

    A frame's bits do not depend on its neighbours, and no BLAS threads are woken.
    """
    frames = (len(samples) - FFT_SIZE) // HOP + 1
    result = np.empty((n_mels, frames), np.float32)
    for first in range(0, frames, FRAMES_AT_ONCE):
        spectrum = _power_spectrum(samples[first * HOP : (first + FRAMES_AT_ONCE - 1) * HOP + FFT_SIZE])
        power = np.zeros((n_mels, spectrum.shape[1]), np.float32)
        for lowest, bins, weights in filter_terms(n_mels):
            power[lowest:] += spectrum[bins] * weights
        np.log10(np.maximum(power, SMALLEST_POWER, out=power), out=result[:, first : first + FRAMES_AT_ONCE])
    return result


def _power_spectrum(samples: np.ndarray) -> np.ndarray:
    """(bins, frames). The FFT is in float64: in float32, a loud bin's rounding would show in the quiet ones."""
    windows = sliding_window_view(samples.astype(np.float64), FFT_SIZE)[::HOP]
    spectrum = np.empty((FFT_SIZE // 2 + 1, len(windows)), np.float32)
    for first in range(0, len(windows), FFTS_AT_ONCE):
        parts = np.fft.rfft(windows[first : first + FFTS_AT_ONCE] * HANN).astype(np.complex64).view(np.float32)
        parts *= parts
        spectrum[:, first : first + FFTS_AT_ONCE] = (parts[:, 0::2] + parts[:, 1::2]).T
    return spectrum


@functools.lru_cache(8)
def filter_terms(n_mels: int) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Slaney's triangles of equal area. Term k is the first filter with a k-th bin, then each one's bin and weight."""
    # The scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels for each factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(SAMPLE_RATE / 2 / 1000) / np.log(6.4), n_mels + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    dense = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0) * 2 / (high - low)
    starts, widths = (dense > 0).argmax(1), (dense > 0).sum(1)
    terms = []
    for step in range(widths.max()):
        filters = np.arange((widths > step).argmax(), n_mels)
        bins = np.minimum(starts[filters] + step, len(hertz) - 1)
        weights = np.where(widths[filters] > step, dense[filters, bins], 0)
        terms.append((int(filters[0]), bins, weights.astype(np.float32)[:, None]))
    return terms
