"""The `Encoder` that `load` returns."""

from typing import Any, overload

import numpy as np

from . import batches
from .audio import SAMPLE_RATE, Audio, load_audio
from .engine.masks import Blocks
from .engine.runtime import make_runtime
from .mel import HOP, window_mel
from .models.model import Model


class Encoder:
    """Turns log-mel frames into features. Any number of threads may share one."""

    def __init__(self, model: Model, precision: str, device: str, threads: int) -> None:
        self.model, self.precision, self.device, self.threads = model, precision, device, threads
        self.n_mels, self.max_frames = model.n_mels, model.max_frames
        window_frames, self.width = model.output_shape(model.max_frames)
        self._samples_per_frame = HOP * round(model.max_frames / window_frames)
        self.frame_rate = SAMPLE_RATE // self._samples_per_frame
        self.dtype = np.dtype(np.float64 if precision == "reference" else np.float32)
        self.runtime = make_runtime(model.graph, precision, device, threads)

    def __repr__(self) -> str:
        return f"<melenc.Encoder {self.n_mels} mels -> {self.width}, {self.precision}, {self.device}>"

    @overload
    def encode(self, mel: np.ndarray, *, lengths: Any = None, mask: Blocks | None = None) -> np.ndarray: ...
    @overload
    def encode(self, mel: list[Any], *, lengths: Any = None, mask: Blocks | None = None) -> list[np.ndarray]: ...

    def encode(self, mel: Any, *, lengths: Any = None, mask: Blocks | None = None) -> Any:
        """(n_mels, T) -> (ceil(T / 2), width). A batch axis in gives a batch axis out, and a list gives a list.

        The mel is never padded or cut. A short mel's features are not the first frames of the padded one's.
        With `lengths`, each mel is encoded up to its length, and zeros follow. `mask` limits what a frame attends to.
        """
        return batches.encode(self, mel, lengths, mask)

    def encode_audio(self, audio: Audio, *, sample_rate: int = SAMPLE_RATE, trim: bool = True) -> np.ndarray:
        """Features for a file or samples of any length, encoded in windows that are each padded with silence.

        The result is (ceil(samples / 320), width), or with `trim=False` (windows, 1500, width), as a decoder needs.
        """
        samples, window = load_audio(audio, sample_rate=sample_rate), self.max_frames * HOP
        starts = range(0, len(samples), window)
        features = np.empty((len(starts), *self.model.output_shape(self.max_frames)), self.dtype)
        for row, start in zip(features, starts, strict=True):
            row[...] = self.encode(window_mel(samples[start : start + window], self.n_mels, window))
        return features.reshape(-1, self.width)[: -(-len(samples) // self._samples_per_frame)] if trim else features
