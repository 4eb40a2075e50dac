"""`Encoder.encode_audio`: audio of any length, window by window."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from .ahead import Ahead
from .arrays import check_values
from .audio import SAMPLE_RATE, Audio, stream_audio
from .collectors import GrowingArray, Mean
from .engine.errors import MelencError
from .engine.masks import FirstKeys
from .engine.runtime import run_each
from .engine.shapes import Time, concrete
from .mel import HOP
from .models.model import Model
from .spectra import log_power_for
from .tracing import Taps, tap_names
from .windows import Framing, Window, mel_per_file, mel_per_window

if TYPE_CHECKING:
    from .encoder import Encoder

POOLS = ("mean",)
MELS = ("window", "file")
DTYPES = ("float16", "float32", "float64")
FRAMES_PER_SECOND = SAMPLE_RATE // HOP
WINDOWS_AHEAD = 2
MOST_HELPERS = 8
THREADS_PER_HELPER = 4  # on a CPU, one thread's mels keep about this many busy with the smallest model


@dataclass(frozen=True)
class Options:
    """How a recording becomes features. `mel` is "window", "file" or, for Voxtral alone, "padded-file"."""

    dtype: str
    trim: bool
    pad: bool
    mel: str

    @staticmethod
    def checked(model: Model, *, dtype: DTypeLike, trim: bool, pad: bool, mel: str | None) -> "Options":
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = str(dtype)
        check_choice("dtype", name, DTYPES)
        check_choice("mel", mel, MELS)
        if not trim and not pad:
            raise MelencError("whole windows need padding: trim and pad cannot both be off")
        if not pad and model.has_fixed_length:
            raise MelencError(f"this model's graph takes exactly {model.max_frames} frames, so pad cannot be off")
        return Options(name, bool(trim), bool(pad), mel or ("padded-file" if model.one_mel else "window"))


def check_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and (not isinstance(value, str) or value not in choices):
        raise MelencError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def tap_shape(model: Model, name: str, heard: int | None = None) -> tuple[int, int]:
    """The shape of a tap for one window, or of the part of it that covers the first `heard` mel frames."""
    shape = model.graph.named[name].shape
    rows, width = concrete(shape, model.max_frames)
    if heard is not None:
        rows = concrete(shape, heard)[0] if isinstance(shape[0], Time) else -(-heard * rows // model.max_frames)
    return rows, width


def helper_count(encoder: "Encoder") -> int:
    """How many threads prepare mels while the encoder runs. An encoder of one thread keeps to one core."""
    if encoder.threads == 1:
        return 0
    return min(MOST_HELPERS, -(-encoder.threads // THREADS_PER_HELPER) if encoder.device == "cpu" else encoder.threads)


def audio_windows(
    encoder: "Encoder", audio: Audio, options: Options, sample_rate: int = SAMPLE_RATE
) -> Generator[Window, None, None]:
    fewest = encoder.max_frames if options.pad else FRAMES_PER_SECOND // encoder.frame_rate
    framing = Framing(encoder.n_mels, encoder.max_frames, fewest, log_power_for(encoder))
    threads = helper_count(encoder)
    with closing(stream_audio(audio, sample_rate)) as pieces:
        if options.mel == "window":
            yield from mel_per_window(pieces, framing, threads)
        else:
            yield from mel_per_file(pieces, framing, threads, pad_samples=options.mel == "padded-file")


def read_ahead(encoder: "Encoder", windows: Generator[Window, None, None]) -> Ahead[Window]:
    return Ahead(windows, WINDOWS_AHEAD if helper_count(encoder) else 0)


def window_rows(
    encoder: "Encoder", windows: Iterable[Window], names: tuple[str, ...], trim: bool
) -> Iterator[dict[str, np.ndarray]]:
    """The rows that each window adds to each tap: the frames that cover audio, or else itself as one row.

    A GPU works on later windows meanwhile, so the rows are valid only until the next are asked for.
    """
    model, heard = encoder.model, deque[int]()

    def mask_of(window: Window) -> FirstKeys | None:
        is_masked = model.masks_padding and window.heard < window.mel.shape[1]
        return FirstKeys(tap_shape(model, "stem", window.heard)[0]) if is_masked else None

    def feeds(window: Window) -> dict[str, np.ndarray]:
        check_values(window.mel)
        heard.append(window.heard)
        return {"mel": window.mel.T}

    for mask, alike in groupby(windows, mask_of):
        for values in run_each(encoder.runtime, map(feeds, alike), names, mask, model.max_frames):
            frames = heard.popleft()
            yield {name: x[: tap_shape(model, name, frames)[0]] if trim else x[None] for name, x in values.items()}


def encode_audio(
    encoder: "Encoder", audio: Audio, sample_rate: int, taps: Taps, pool: str | None, options: Options
) -> np.ndarray | dict[str, np.ndarray]:
    check_choice("pool", pool, POOLS)
    names, dtype = tap_names(encoder.model, "output" if taps is None else taps), np.dtype(options.dtype)

    def collector(shape: tuple[int, int]) -> Mean | GrowingArray:
        return Mean(shape[1:], dtype) if pool else GrowingArray(shape[1:] if options.trim else shape, dtype)

    collectors = {name: collector(tap_shape(encoder.model, name)) for name in names}
    with closing(read_ahead(encoder, audio_windows(encoder, audio, options, sample_rate))) as windows:
        for taps_rows in window_rows(encoder, windows, names, options.trim):
            for name, rows in taps_rows.items():
                collectors[name].add(rows)
    results = {name: collectors[name].result() for name in names}
    return results["output"] if taps is None else results
