"""The `Encoder` that `load` returns."""

from collections.abc import Iterable
from typing import Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from . import batches, features, identity, tracing
from .audio import SAMPLE_RATE, Audio
from .engine.lazy import lazy
from .engine.masks import Blocks
from .mel import HOP
from .models.model import Model
from .streaming import Stream


class Encoder:
    """Turns log-mel frames into features. Any number of threads may share one."""

    def __init__(self, model: Model, precision: str, device: str, threads: int) -> None:
        self.model, self.precision, self.device, self.threads = model, precision, device, threads
        self.n_mels, self.max_frames = model.n_mels, model.max_frames
        window_frames, self.width = model.output_shape(model.max_frames)
        self.frame_rate = SAMPLE_RATE // (HOP * round(model.max_frames / window_frames))
        self.dtype = np.dtype(np.float64 if precision == "reference" else np.float32)
        self.runtime = model.runtime(precision, device, threads)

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

    @overload
    def encode_audio(self, audio: Audio, *, taps: None = None, **options: Any) -> np.ndarray: ...
    @overload
    def encode_audio(self, audio: Audio, *, taps: str | Iterable[str], **options: Any) -> dict[str, np.ndarray]: ...

    def encode_audio(  # type: ignore[misc]  # the overloads abridge the options
        self,
        audio: Audio,
        *,
        sample_rate: int = SAMPLE_RATE,
        taps: tracing.Taps = None,
        pool: str | None = None,
        dtype: DTypeLike | None = None,
        trim: bool = True,
        mel: str | None = None,
        pad: bool = True,
    ) -> Any:
        """Features, (ceil(samples / 320), width), for a path, a binary file object or samples of any length.

        `taps` gives a dict of those values instead, and stops at the last. `pool="mean"` averages over the frames.
        `trim=False` gives (windows, 1500, width), as a decoder needs.

        Two options move the features far. `mel="file"` is faster-whisper's one mel per file, where Whisper's default,
        "window", is transformers'. `pad=False` encodes a short clip, or a last window, at its own length.
        """
        dtype = self.dtype if dtype is None else dtype
        options = features.Options.checked(self.model, dtype=dtype, trim=trim, pad=pad, mel=mel)
        return features.encode_audio(self, audio, sample_rate, taps, pool, options)

    def trace(self, mel: Any, names: tracing.Taps = None) -> dict[str, np.ndarray]:
        """Name -> array for one mel: by default `stem`, every `layers.N` and `output`. It stops at the last tap."""
        return tracing.trace(self, mel, names)

    def stream(self, mask: Blocks) -> Stream:
        """An encoder for live input, which gives each block's features under `mask` as soon as they are final."""
        return Stream(self, mask)

    @lazy
    def digest(self) -> str:
        """SHA-256 of the model's graph and weights, which it reads once more."""
        return identity.digest(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        return identity.reopen, (identity.EncoderReference.to(self),)

    def __copy__(self) -> Self:
        return self  # nothing in an encoder changes

    def __deepcopy__(self, memo: Any) -> Self:
        return self
