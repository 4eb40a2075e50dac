"""Audio files and sample arrays, as mono float32 at 16 kHz. PyAV (FFmpeg) decodes and resamples."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .arrays import as_array
from .engine.errors import MelencError

SAMPLE_RATE = 16_000
RATES = range(1_000, 768_001)
MOST_CHANNELS = 64

Audio = str | os.PathLike[str] | ArrayLike


def load_audio(audio: Audio, *, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """An audio file, or samples at `sample_rate`, as mono float32 at 16 kHz. Channels are averaged."""
    if isinstance(audio, str | os.PathLike):
        samples = _join(_resample(_decode(audio)))
    else:
        if not isinstance(sample_rate, Integral) or int(sample_rate) not in RATES:
            raise MelencError(f"sample_rate must be a whole number from {RATES[0]} to {RATES[-1]}, not {sample_rate!r}")
        samples = _join(_resample([(_mono(audio), int(sample_rate))]))
    if not np.isfinite(samples).all():
        raise MelencError("the audio holds NaN or infinity")
    return samples


def _join(pieces: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.float32), *pieces])


def _mono(audio: Any) -> np.ndarray:
    samples = as_array(audio, "the audio")
    if samples.dtype.kind in "iu" and samples.dtype.itemsize <= 4:
        limits = np.iinfo(samples.dtype)
        half = (limits.max - limits.min + 1) // 2
        samples = (samples.astype(np.float32) - (limits.min + half)) / half
    elif samples.dtype.kind != "f":
        raise MelencError(f"samples must be floats or 8-, 16- or 32-bit integers, not {samples.dtype}")
    if samples.ndim == 2 and 1 <= min(samples.shape) <= MOST_CHANNELS:
        samples = samples.mean(int(np.argmin(samples.shape)), dtype=np.float32)
    if samples.ndim != 1:
        raise MelencError(f"samples must be one axis of time and at most one of channels, not shape {samples.shape}")
    return np.ascontiguousarray(samples, np.float32)


def _decode(path: str | os.PathLike[str]) -> Iterator[tuple[np.ndarray, int]]:
    """Mono pieces of a file's first audio stream, each with its rate."""
    import av  # slow to import

    try:
        # FFmpeg gets an open file and no protocols: a name or a playlist must not make it fetch anything.
        with open(path, "rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise MelencError(f"{path} has no audio stream")
            frames = container.decode(container.streams.audio[0])
            for (rate, *_), run in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
                to_float = av.AudioResampler("fltp")
                for frame in run:
                    # FFmpeg's own downmix is not the mean: it has a gain of 1.414 on stereo.
                    yield from ((planar.to_ndarray().mean(0), rate) for planar in to_float.resample(frame))
    except av.FFmpegError as error:
        raise MelencError(f"{path} cannot be decoded as audio: {error.strerror}") from error
    except OSError as error:
        raise MelencError(f"{path} cannot be read: {error.strerror}") from error


def _resample(pieces: Iterable[tuple[np.ndarray, int]]) -> Iterator[np.ndarray]:
    for rate, run in groupby(pieces, lambda piece: piece[1]):
        if rate == SAMPLE_RATE:
            yield from (samples for samples, _ in run)
            continue
        import av

        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        for samples, _ in run:
            if samples.size:
                frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
                frame.sample_rate = rate
                yield from (result.to_ndarray()[0] for result in resampler.resample(frame))
        yield from (result.to_ndarray()[0] for result in resampler.resample(None))
