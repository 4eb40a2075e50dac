"""What is written for one input: a .npy for each result."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..arrays import shaped_mel
from ..collectors import GrowingNpy, Mean
from ..encoder import Encoder
from ..engine.errors import MelencError
from ..features import (
    FRAMES_PER_SECOND,
    POOLS,
    Options,
    audio_windows,
    check_choice,
    tap_shape,
    window_rows,
)
from ..files import read_npy
from ..models.model import Model
from ..tracing import HIDDEN_STATES, tap_names
from ..windows import Window

NPY_HEADER_BYTES = 128


class Result(NamedTuple):
    tap: str  # a tap's name, or "hidden_states"
    pool: str | None
    suffix: str  # what follows the input's name

    def joined(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Hidden states share one array, on the axis before the last."""
        return np.stack(values, -2) if self.tap == HIDDEN_STATES else values[0]


def checked_results(model: Model, taps: Sequence[str], pool: str | None) -> tuple[Result, ...]:
    """The results for specifications such as "layers.8" and "hidden_states:mean", in a fixed order."""
    results = set()
    for specification in taps:
        tap, colon, own_pool = specification.partition(":")
        chosen = own_pool if colon else pool
        check_choice(f"the pooling of {tap}", chosen, POOLS)
        if len({tap_shape(model, name) for name in tap_names(model, tap)}) > 1 and not chosen:
            raise MelencError(f"this model's {tap} differ in length, so they fit no one array: ask for each, or a mean")
        results.add(Result(tap, chosen, f".{tap}.{chosen}.npy" if chosen else f".{tap}.npy"))
    return tuple(sorted(results, key=lambda result: result.suffix)) or (Result("output", pool, ".npy"),)


def is_mel(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


@dataclass(frozen=True)
class Recipe:
    """Everything but the encoder that decides what is written."""

    results: tuple[Result, ...]
    options: Options

    def expected_bytes(self, model: Model, seconds: float) -> int:
        whole, rest = divmod(round(seconds * FRAMES_PER_SECOND), model.max_frames)
        values = 0
        for result in self.results:
            for name in tap_names(model, result.tap):
                rows, width = tap_shape(model, name)
                last = tap_shape(model, name, rest)[0] if self.options.trim else rows * bool(rest)
                values += width * (1 if result.pool else whole * rows + last)
        return values * np.dtype(self.options.dtype).itemsize + NPY_HEADER_BYTES * len(self.results)

    def windows(self, encoder: Encoder, path: Path) -> Generator[Window, None, None]:
        """The mels of an audio file, or those that a .npy holds, as they are."""
        if not is_mel(path):
            yield from audio_windows(encoder, path, self.options)
            return
        mels = shaped_mel(read_npy(path), encoder.model)
        if mels.ndim == 3 and any(result.pool for result in self.results):
            raise MelencError("a batch of mels cannot be pooled: give each mel a file of its own")
        for mel in mels.reshape(-1, *mels.shape[-2:]):
            yield Window(mel, mel.shape[1])

    def write(self, encoder: Encoder, path: Path, windows: Iterable[Window], files: Sequence[BinaryIO]) -> None:
        """Encode the windows of `path` into a file for each result, holding one window's features at a time."""
        dtype = np.dtype(self.options.dtype)
        writers = [_Writer(encoder.model, *pair, dtype) for pair in zip(self.results, files, strict=True)]
        names = tuple(dict.fromkeys(name for writer in writers for name in writer.names))
        trim = read_npy(path).ndim == 2 if is_mel(path) else self.options.trim  # a batch axis in, a batch axis out
        rows = None
        for rows in window_rows(encoder, windows, names, trim):
            for writer in writers:
                writer.add(rows)
        if rows is None:
            raise MelencError("the audio is too short to give a frame")
        for writer in writers:
            writer.finish()


class _Writer:
    def __init__(self, model: Model, result: Result, file: BinaryIO, dtype: np.dtype) -> None:
        self.names = tap_names(model, result.tap)
        self._result, self._npy = result, GrowingNpy(file, dtype)
        self._means = {name: Mean(tap_shape(model, name)[1:], dtype) for name in self.names if result.pool}

    def add(self, rows: Mapping[str, np.ndarray]) -> None:
        for name, mean in self._means.items():
            mean.add(rows[name])
        if not self._means:
            self._npy.add(self._result.joined([rows[name] for name in self.names]))

    def finish(self) -> None:
        if self._means:
            self._npy.add(self._result.joined([mean.result() for mean in self._means.values()]))
