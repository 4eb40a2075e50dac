"""What the job tells its user, on standard error."""

import sys
import threading
from collections.abc import Mapping

from tqdm import tqdm

from ..terminal import printable
from .inputs import Recording

BAR = "{percentage:3.0f}%|{bar}| {n:.2f} of {total:.2f} hours of audio [{elapsed}<{remaining}]"
SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str) -> None:
    """One line, above any bar."""
    tqdm.write(printable(message), sys.stderr)


def size_in_words(count: int) -> str:
    return str(tqdm.format_sizeof(count, "B"))


class Progress:
    """A bar in hours of audio. A recording counts for its expected length, whatever it turns out to hold."""

    def __init__(self, seconds: Mapping[Recording, float]) -> None:
        # Whole milliseconds, so that the steps add up to the total exactly.
        self._left = {recording: max(1, round(1000 * length)) for recording, length in seconds.items()}
        self._lock = threading.Lock()
        interval = 0.1 if sys.stderr.isatty() else SECONDS_BETWEEN_LOG_LINES
        total = sum(self._left.values())
        self._bar = tqdm(total=total, unit_scale=1 / 3_600_000, bar_format=BAR, mininterval=interval, miniters=0)

    def advance(self, recording: Recording, seconds: float = float("inf")) -> None:
        with self._lock:
            step = round(min(1000 * seconds, self._left[recording]))
            self._left[recording] -= step
            self._bar.update(step)

    def close(self) -> None:
        self._bar.close()
