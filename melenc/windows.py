"""A stream of samples, as the mels of a model's windows."""

import tempfile
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from .ahead import mapped
from .mel import EDGE, HOP, frame_count, log_power, normalised, window_mel
from .spectra import LogPower

SPOOL_BYTES = 16 << 20  # a file's mel goes to a temporary file beyond this


class Window(NamedTuple):
    mel: np.ndarray  # (n_mels, frames)
    heard: int  # how many of the first frames cover audio; the rest is padding


class Framing(NamedTuple):
    n_mels: int
    frames: int  # of a whole window
    fewest: int  # the frames to which a window is padded at least
    power_of: LogPower = log_power

    def heard_and_padded(self, samples: int) -> tuple[int, int]:
        heard = -(-samples // HOP)
        return heard, max(heard, self.fewest)


def mel_per_window(pieces: Iterable[np.ndarray], framing: Framing, threads: int) -> Generator[Window, None, None]:
    """Each window's samples are padded with silence and get a mel of their own, as in transformers."""

    def window(samples: np.ndarray) -> Window:
        heard, frames = framing.heard_and_padded(len(samples))
        return Window(window_mel(samples, framing.n_mels, frames * HOP, framing.power_of), heard)

    yield from mapped(window, _regrouped(pieces, framing.frames * HOP), threads)


def mel_per_file(
    pieces: Iterable[np.ndarray], framing: Framing, threads: int, *, pad_samples: bool
) -> Generator[Window, None, None]:
    """One mel, floored by the whole recording's maximum, and cut into windows.

    faster-whisper pads the last window's mel with zeros. Voxtral pads its samples with silence: that is `pad_samples`.
    """

    def power_and_peak(neighbours: tuple[np.ndarray, np.ndarray, np.ndarray]) -> tuple[np.ndarray, float, int]:
        before, samples, after = neighbours
        count = len(samples)
        if pad_samples:
            samples = np.pad(samples, (0, framing.heard_and_padded(count)[1] * HOP - count))
        if pad_samples and not len(after):
            after = samples[::-1][1 : EDGE + 1]
        samples_and_after = np.pad(np.concatenate([samples, after]), (0, EDGE + 1 - len(after)))
        before = before if len(before) else samples_and_after[EDGE:0:-1]
        power = framing.power_of(np.concatenate([before, samples_and_after]), framing.n_mels)
        kept = power[:, : frame_count(len(samples))]
        # faster-whisper drops the last frame only after it has taken the maximum.
        return kept, float((kept if pad_samples else power).max()), count

    peak, counts = -np.inf, []
    windows = _with_edges(_regrouped(pieces, framing.frames * HOP))
    with tempfile.SpooledTemporaryFile(SPOOL_BYTES) as spool:
        for power, most, count in mapped(power_and_peak, windows, threads):
            spool.write(power.astype(np.float32, copy=False).tobytes())
            counts.append((count, power.shape[1]))
            peak = max(peak, most)
        spool.seek(0)
        for count, kept in counts:
            power = np.frombuffer(spool.read(4 * framing.n_mels * kept), np.float32).reshape(framing.n_mels, kept)
            heard, frames = framing.heard_and_padded(count)
            yield Window(np.pad(normalised(power, peak), ((0, 0), (0, frames - kept))), heard)


def _regrouped(pieces: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """The same samples in runs of `length`, and then what is left."""
    run, filled = np.empty(length, np.float32), 0
    for piece in pieces:
        while len(piece):
            taken, piece = piece[: length - filled], piece[length - filled :]
            run[filled : filled + len(taken)] = taken
            filled += len(taken)
            if filled == length:
                yield run
                run, filled = np.empty(length, np.float32), 0
    if filled:
        yield run[:filled]


def _with_edges(runs: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each run between the EDGE samples before it and those after it, where there are any."""
    before = nothing = np.empty(0, np.float32)
    for run, following in pairwise(chain(runs, [nothing])):
        yield before, run, following[:EDGE]
        before = run[-EDGE:]
