"""`load` and the `Encoder` that it returns."""

import os
from typing import Any, overload

import numpy as np

from .arrays import checked_mel
from .audio import SAMPLE_RATE, Audio, load_audio
from .engine.errors import MelencError
from .engine.runtime import check_options, default_threads, make_runtime
from .mel import HOP, window_mel
from .models.checkpoint import read_checkpoint
from .models.model import Model


def load(
    model: str | os.PathLike[str], *, precision: str = "accurate", device: str = "cpu", threads: int | None = None
) -> "Encoder":
    """The encoder of a Whisper checkpoint, given its hub name or its folder.

    `precision` is "accurate" (within 1e-3 of the reference) or "reference" (float64 NumPy).
    `threads` defaults to the cores that this process may use.
    """
    check_options(precision, device, threads)
    if not isinstance(model, str | os.PathLike):
        raise MelencError(f"the model must be a hub name or a path, not {type(model).__name__}")
    return Encoder(read_checkpoint(model), precision, device, int(threads or default_threads()))


class Encoder:
    """Turns log-mel frames into features. Any number of threads may share one."""

    def __init__(self, model: Model, precision: str, device: str, threads: int) -> None:
        self.model, self.precision, self.device, self.threads = model, precision, device, threads
        self.n_mels, self.max_frames = model.n_mels, model.max_frames
        window_frames, self.width = model.output_shape(model.max_frames)
        self._samples_per_frame = HOP * round(model.max_frames / window_frames)
        self.frame_rate = SAMPLE_RATE // self._samples_per_frame
        self.runtime = make_runtime(model.graph, precision, device, threads)

    def __repr__(self) -> str:
        return f"<melenc.Encoder {self.n_mels} mels -> {self.width}, {self.precision}, {self.device}>"

    @overload
    def encode(self, mel: list[Any] | tuple[Any, ...]) -> list[np.ndarray]: ...
    @overload
    def encode(self, mel: np.ndarray) -> np.ndarray: ...

    def encode(self, mel: Any) -> np.ndarray | list[np.ndarray]:
        """(n_mels, T) -> (ceil(T / 2), width). A batch axis in gives a batch axis out, and a list gives a list.

        The mel is never padded or cut. A short mel's features are not the first frames of the padded one's.
        """
        if isinstance(mel, list | tuple):
            return [self._encode(one) for one in [checked_mel(one, self.model, batches=False) for one in mel]]
        mel = checked_mel(mel, self.model)
        if mel.ndim == 2:
            return self._encode(mel)
        features = np.empty((len(mel), *self.model.output_shape(mel.shape[-1])), self._dtype)
        for row, one in zip(features, mel, strict=True):
            row[...] = self._encode(one)
        return features

    def encode_audio(self, audio: Audio, *, sample_rate: int = SAMPLE_RATE, trim: bool = True) -> np.ndarray:
        """Features for a file or samples of any length, encoded in windows that are each padded with silence.

        The result is (ceil(samples / 320), width), or with `trim=False` (windows, 1500, width), as a decoder needs.
        """
        samples, window = load_audio(audio, sample_rate=sample_rate), self.max_frames * HOP
        starts = range(0, len(samples), window)
        features = np.empty((len(starts), *self.model.output_shape(self.max_frames)), self._dtype)
        for row, start in zip(features, starts, strict=True):
            row[...] = self._encode(window_mel(samples[start : start + window], self.n_mels, window))
        return features.reshape(-1, self.width)[: -(-len(samples) // self._samples_per_frame)] if trim else features

    @property
    def _dtype(self) -> type[np.floating]:
        return np.float64 if self.precision == "reference" else np.float32

    def _encode(self, mel: np.ndarray) -> np.ndarray:
        return self.runtime.run({"mel": mel.T}, ("output",))["output"]
