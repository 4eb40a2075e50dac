"""`Encoder.stream`: features for live audio, block by block."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .arrays import as_array, checked_mel
from .audio import SAMPLE_RATE, borrow_audio
from .engine.errors import MelencError
from .engine.masks import Blocks, key_ranges
from .engine.shapes import concrete
from .engine.streaming import Halves, ReferenceStepper, Step, Stepper, halves_of
from .live_mel import LiveMel

if TYPE_CHECKING:
    from .encoder import Encoder

CATCH_UP_FRAMES = 256  # blocks that are ready together are run together, up to this many frames


def _stepper(encoder: "Encoder", halves: Halves, mask: Blocks, longest_step: int) -> Stepper:
    if encoder.precision == "reference":
        return ReferenceStepper(halves, encoder.threads)
    from .engine.cpu.runtime import CpuRuntime
    from .engine.cpu.streaming import CpuStepper

    if not isinstance(encoder.runtime, CpuRuntime):
        raise MelencError(f"streams run on the CPU only, not on {encoder.device}: load the model with device='cpu'")
    return CpuStepper(halves, encoder.runtime, mask, longest_step)


class Stream:
    """Gives what `encode(window, mask=mask)` gives for each `max_frames` of mel, as soon as each block is final.

    It takes either mel frames or samples, from one thread at a time. An encoder may have any number of streams.
    """

    def __init__(self, encoder: "Encoder", mask: Blocks) -> None:
        if not isinstance(mask, Blocks):
            raise MelencError(f"a stream needs a melenc.Blocks, not {type(mask).__name__}")
        halves = halves_of(encoder.model.graph)
        self._encoder, self._reach, self._pooling = encoder, halves.reach, halves.pooling
        self._stem_shape = halves.graph.named["stem"].shape
        capacity = self._stem_frames(encoder.max_frames)
        self._size = min(int(mask.size) * halves.pooling, capacity)  # in the stem's frames, like the counts below
        self._first_keys, self._last_keys = key_ranges(Blocks(self._size, mask.left), capacity)
        self._stepper = _stepper(encoder, halves, mask, max(self._size, CATCH_UP_FRAMES))
        self._mel = np.empty((encoder.max_frames, encoder.n_mels), encoder.dtype)
        self._live_mel = LiveMel(encoder.n_mels, encoder.max_frames)
        self._heard = self._done = 0  # in this window: mel frames received, and frames encoded
        self._takes: str | None = None
        self._refusal: str | None = None

    def push(self, mel: Any) -> np.ndarray:
        """Take any number of mel frames, (n_mels, T). Return the frames that became final, (n, width): maybe none."""
        mel = as_array(mel, "the mel")
        if mel.shape != (self._encoder.n_mels, 0):
            mel = checked_mel(mel, replace(self._encoder.model, max_frames=sys.maxsize))
        with self._turn("push"):
            return self._joined(self._feed(mel))

    def push_audio(self, samples: Any) -> np.ndarray:
        """The same for mono samples at 16 kHz. The mel is floored by the loudest value so far in its window."""
        samples = as_array(samples, "the audio")
        if samples.ndim != 1:  # in a short piece, channels and time could not be told apart
            raise MelencError(f"push_audio takes mono samples on one axis, not shape {samples.shape}")
        samples = borrow_audio(samples, SAMPLE_RATE)
        with self._turn("push_audio"):
            # Mel frames cost far less together than a few at a time, and none is of use before its block is whole.
            block_end = (self._done + self._size - 1) * self._reach.stride + self._reach.after + 1
            return self._joined(self._feed_audio(samples, min(block_end, len(self._mel)) - self._heard))

    def flush(self) -> np.ndarray:
        """End the stream, and return the frames that remain."""
        with self._turn(None):
            waiting = [*self._feed_audio(np.empty(0, np.float32), 1), *self._feed(self._live_mel.flush())]
            rest = self._joined([*waiting, *self._advance(is_complete=True)])
        self._refusal = "the stream has been flushed; start another with encoder.stream"
        del self._stepper
        return rest

    def __reduce__(self) -> NoReturn:
        # A copy would write to the original's caches, whose addresses its programs hold.
        raise MelencError("a stream cannot be copied or pickled; start another with encoder.stream")

    @contextmanager
    def _turn(self, method: str | None) -> Iterator[None]:
        if self._refusal:
            raise MelencError(self._refusal)
        if method and self._takes not in (None, method):
            raise MelencError(f"this stream was started with {self._takes}, and cannot also take {method}")
        # This stays in force if the call is interrupted, since the caches are then half written.
        self._refusal = "an earlier call on this stream was interrupted, or is still running in another thread"
        self._takes = method
        yield
        self._refusal = None

    def _joined(self, pieces: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.empty((0, self._encoder.width), self._encoder.dtype), *pieces])

    def _stem_frames(self, mel_frames: int) -> int:
        return concrete(self._stem_shape, mel_frames)[0]

    def _feed_audio(self, samples: np.ndarray, fewest: int) -> Iterator[np.ndarray]:
        for mel in self._live_mel.push(samples, fewest):
            yield from self._feed(mel)

    def _feed(self, mel: np.ndarray) -> Iterator[np.ndarray]:
        while mel.size:
            taken, mel = np.split(mel, [len(self._mel) - self._heard], axis=1)
            self._mel[self._heard : self._heard + taken.shape[1]] = taken.T
            self._heard += taken.shape[1]
            yield from self._advance(is_complete=self._heard == len(self._mel))

    def _advance(self, is_complete: bool) -> Iterator[np.ndarray]:
        """Encode the blocks whose input has all arrived. When the window is complete, that is all of them."""
        if is_complete:
            ready = self._stem_frames(self._heard)
        else:
            ready = ((self._heard - 1 - self._reach.after) // self._reach.stride + 1) // self._size * self._size
        while ready - self._done >= self._pooling:  # fewer would give no output, and are keys to no other frame
            blocks = max(1, min(ready - self._done, CATCH_UP_FRAMES) // self._size)
            # Each length of step is a program to bind, so there are few: powers of two.
            end = min(ready, self._done + (self._size << (blocks.bit_length() - 1)))
            yield self._encode(self._done, end)
            self._done = end
        if is_complete:
            self._heard = self._done = 0

    def _encode(self, start: int, end: int) -> np.ndarray:
        stride, before, after = self._reach
        # The stem pads whatever it is given, so it also gets the frames around the step, and their results are dropped.
        first = max(0, (start * stride - before) // stride)
        stem = self._stepper.stem(self._mel[first * stride : min(self._heard, (end - 1) * stride + after + 1)])
        frames = stem[start - first : end - first] + self._stepper.positions[start:end]
        step = Step(start, self._first_keys[start:end], np.minimum(self._last_keys[start:end], end))
        return self._stepper.body(frames, step)
