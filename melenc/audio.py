"""Audio files and sample arrays, as mono float32 at 16 kHz. PyAV (FFmpeg) decodes and resamples."""

import os
from collections.abc import Generator, Iterable, Iterator
from functools import reduce
from itertools import groupby
from numbers import Integral
from typing import IO, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from .arrays import as_array
from .collectors import GrowingArray
from .engine.errors import MelencError

SAMPLE_RATE = 16_000
RATES = range(1_000, 768_001)
MOST_CHANNELS = 64
LOUDEST = 1e12  # samples lie within ±1; far beyond that, the mel's power overflows float32
PIECE = 1 << 16  # samples of each channel that are converted at once

File = str | os.PathLike[str] | IO[bytes]
Audio = File | ArrayLike


def load_audio(audio: Audio, *, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """A path, a binary file object, or samples at `sample_rate`, as mono float32 at 16 kHz. Channels are averaged."""
    samples = GrowingArray((), np.dtype(np.float32))
    for piece in stream_audio(audio, sample_rate):
        samples.add(piece)
    return samples.result()


def borrow_audio(audio: Audio, sample_rate: int) -> np.ndarray:
    """What `load_audio` returns, for reading only: samples that need no conversion are checked and not copied."""
    is_plain = type(audio) is np.ndarray and audio.dtype == np.float32 and audio.ndim == 1
    if is_plain and isinstance(sample_rate, Integral) and sample_rate == SAMPLE_RATE:
        return _checked(cast(np.ndarray, audio))
    return load_audio(audio, sample_rate=sample_rate)


def stream_audio(audio: Audio, sample_rate: int = SAMPLE_RATE) -> Generator[np.ndarray, None, None]:
    """What `load_audio` returns, in pieces of bounded length."""
    if isinstance(audio, str | os.PathLike) or hasattr(audio, "read"):
        from .decoding import decode  # PyAV is slow to import

        pieces = decode(cast(File, audio))
    else:
        pieces = _cut(audio, sample_rate)
    yield from map(_checked, _resample((_mono(samples), rate) for samples, rate in pieces))


def _checked(samples: np.ndarray) -> np.ndarray:
    peak = max(samples.max(initial=0), -samples.min(initial=0))
    if not np.isfinite(peak):
        raise MelencError("the audio holds NaN or infinity")
    if peak > LOUDEST:
        raise MelencError(f"the audio reaches {peak:.3g}, beyond ±{LOUDEST:.0e}: are its bytes of another type?")
    return samples


def _cut(audio: Any, rate: int) -> Iterator[tuple[np.ndarray, int]]:
    """An array in pieces of shape (time, channels), each with its rate."""
    if not isinstance(rate, Integral) or int(rate) not in RATES:
        raise MelencError(f"sample_rate must be a whole number from {RATES[0]} to {RATES[-1]}, not {rate!r}")
    if isinstance(audio, bytes):
        raise MelencError("the audio is bytes: wrap a file's content in io.BytesIO, and raw samples in np.frombuffer")
    samples = as_array(audio, "the audio")
    if samples.dtype.kind != "f" and not (samples.dtype.kind in "iu" and samples.dtype.itemsize <= 4):
        raise MelencError(f"samples must be floats or 8-, 16- or 32-bit integers, not {samples.dtype}")
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.ndim == 2 and 1 <= min(samples.shape) <= MOST_CHANNELS:
        samples = samples.T if samples.shape[0] <= samples.shape[1] else samples
    else:
        raise MelencError(f"samples must be one axis of time and at most one of channels, not shape {samples.shape}")
    return ((samples[start : start + PIECE], int(rate)) for start in range(0, len(samples), PIECE))


def _mono(samples: np.ndarray) -> np.ndarray:
    """The mean of the channels, with integers scaled to ±1. FFmpeg's own downmix has a gain of 1.414 on stereo."""
    floats: np.ndarray = samples.astype(np.float32, copy=False)
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        half = (limits.max - limits.min + 1) // 2
        floats = (floats - (limits.min + half)) / half
    return np.asarray(reduce(np.add, floats.T) / floats.shape[1])  # `mean` is slow along a short axis


def _resample(pieces: Iterable[tuple[np.ndarray, int]]) -> Iterator[np.ndarray]:
    for rate, run in groupby(pieces, lambda piece: piece[1]):
        if rate == SAMPLE_RATE:
            yield from (samples for samples, _ in run)
            continue
        import av

        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        for samples, _ in run:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = rate
            yield from (result.to_ndarray()[0] for result in resampler.resample(frame))
        yield from (result.to_ndarray()[0] for result in resampler.resample(None))
