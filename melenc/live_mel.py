"""Whisper's log-mel for samples that arrive in pieces."""

from collections.abc import Iterator

import numpy as np

from .mel import EDGE, FFT_SIZE, HOP, frame_count, log_power, normalised


class LiveMel:
    """The frames of `log_mel(samples, pad=False)`, but for the floor, which cannot wait for the loudest frame.

    Each frame is floored by the loudest one up to itself, counting from the start of its window.
    """

    def __init__(self, n_mels: int, window_frames: int) -> None:
        self._n_mels, self._window_frames = n_mels, window_frames
        self._samples = np.empty(0, np.float32)  # from the next frame's first on; before the first frame, all of them
        self._heard = self._frames = 0
        self._peak = np.float32(-np.inf)

    def push(self, samples: np.ndarray, fewest: int = 1) -> Iterator[np.ndarray]:
        """The frames whose samples have now all arrived, in pieces. Fewer than `fewest` wait for a later call."""
        self._samples = np.concatenate([self._samples, samples])
        had_edge, self._heard = self._heard > EDGE, self._heard + len(samples)
        if self._heard > EDGE:
            if not had_edge:
                self._samples = np.pad(self._samples, (EDGE, 0), "reflect")
            if len(self._samples) < FFT_SIZE + (fewest - 1) * HOP:
                return
            while len(self._samples) >= FFT_SIZE:
                yield self._take((len(self._samples) - FFT_SIZE) // HOP + 1)
            self._samples = self._samples.copy()  # not a view that keeps a long push alive

    def flush(self) -> np.ndarray:
        """The last frame, if there is one that reaches past the last sample."""
        if self._frames == frame_count(self._heard):
            return np.empty((self._n_mels, 0), np.float32)
        self._samples = np.pad(self._samples, (0 if self._heard > EDGE else EDGE, EDGE), "reflect")
        return self._take(1)

    def _take(self, count: int) -> np.ndarray:
        """Up to `count` frames, stopping at the end of the window."""
        place = self._frames % self._window_frames
        count = min(count, self._window_frames - place)
        power = log_power(self._samples[: (count - 1) * HOP + FFT_SIZE], self._n_mels)
        peaks = np.maximum(np.maximum.accumulate(power.max(0)), self._peak if place else -np.inf)
        self._samples, self._frames, self._peak = self._samples[count * HOP :], self._frames + count, peaks[-1]
        return normalised(power, peaks)
