"""Encoding recordings into a staging folder, in this process."""

import os
import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..encoder import Encoder
from ..engine.errors import MelencError
from ..features import FRAMES_PER_SECOND, helper_count, read_ahead
from ..windows import Window
from .inputs import Recording
from .manifest import Stamp
from .results import Recipe


class Staged(NamedTuple):
    """A recording's results, whole and on the disk, under names of their own."""

    recording: Recording
    input: Stamp
    outputs: dict[str, tuple[Path, Stamp]]  # by suffix


class Failed(NamedTuple):
    recording: Recording
    reason: str


Outcome = Staged | Failed
Report = Callable[[Outcome], None]
Advance = Callable[[Recording, float], None]  # by so many seconds of audio


class _Reading:
    """A recording that is being stamped and decoded."""

    stamp: Stamp

    def __init__(self, encoder: Encoder, recipe: Recipe, recording: Recording) -> None:
        self.recording = recording
        self.windows = read_ahead(encoder, self._read(encoder, recipe, recording.path))

    def _read(self, encoder: Encoder, recipe: Recipe, path: Path) -> Generator[Window, None, None]:
        try:
            if path.exists() and not (path.is_file() or path.is_dir()):
                raise MelencError(f"{path} is not a regular file")
            self.stamp = Stamp.of(path)  # first, so that a file that changes meanwhile is encoded again next time
        except OSError as error:
            raise MelencError(f"{path} cannot be read: {error.strerror}") from error
        yield from recipe.windows(encoder, path)


def stage_recordings(
    encoder: Encoder,
    recipe: Recipe,
    recordings: Iterable[Recording],
    staging: Path,
    report: Report,
    advance: Advance = lambda recording, seconds: None,
) -> None:
    """Encode each recording, while the next ones are decoded and the last one is synced and reported.

    `report` is called in order, on another thread. `advance` hears of each window. A disk that fails raises OSError.
    """

    def watched(reading: _Reading) -> Iterator[Window]:
        for window in reading.windows:
            yield window
            advance(reading.recording, window.heard / FRAMES_PER_SECOND)

    def stage(reading: _Reading) -> Callable[[], Outcome]:
        """Write the results, and return what is left to do."""
        paths = {result.suffix: staging / f"{secrets.token_hex(8)}.part" for result in recipe.results}
        try:
            with closing(reading.windows), ExitStack() as stack:
                files = [stack.enter_context(open(path, "xb")) for path in paths.values()]
                recipe.write(encoder, reading.recording.path, watched(reading), files)
        except MelencError as error:
            for path in paths.values():
                path.unlink()
            failed = Failed(reading.recording, str(error))
            return lambda: failed
        return lambda: Staged(
            reading.recording, reading.stamp, {suffix: (path, _sealed(path)) for suffix, path in paths.items()}
        )

    waiting, readings = iter(recordings), deque[_Reading]()
    try:
        with ThreadPoolExecutor(1, "melenc-sync") as syncer:
            syncing = syncer.submit(lambda: None)
            while True:
                room = 1 + helper_count(encoder) - len(readings)
                readings += (_Reading(encoder, recipe, recording) for recording in islice(waiting, room))
                if not readings:
                    return syncing.result()
                finish = stage(readings.popleft())
                syncing.result()
                syncing = syncer.submit(lambda finish: report(finish()), finish)
    finally:
        for reading in readings:
            reading.windows.close()


def _sealed(path: Path) -> Stamp:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
    return Stamp.of(path)._replace(ctime_ns=None)
