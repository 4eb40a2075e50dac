"""The job from start to end: check everything, say what is coming, then encode and commit."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..ahead import mapped
from ..decoding import stated_seconds
from ..encoder import Encoder
from ..engine.errors import MelencError
from ..features import FRAMES_PER_SECOND, MOST_HELPERS
from ..files import read_npy
from .folder import OutputFolder
from .inputs import Recording, check_names
from .manifest import Manifest
from .progress import Progress, say, size_in_words
from .results import Recipe, is_mel
from .worker import Advance, Failed, Outcome, Report

Runner = Callable[[Sequence[Recording], Path, Report, Advance], None]  # `stage_recordings`, here or on a cluster


def settings_of(encoder: Encoder, recipe: Recipe, **runtime: str) -> dict[str, Any]:
    """What must not change within one folder. `runtime` is the precision and the device of whoever encodes."""
    return {
        "model": "@".join(filter(None, encoder.model.origin or ())),
        "weights": encoder.digest,
        **runtime,
        "results": {result.suffix: ":".join(filter(None, (result.tap, result.pool))) for result in recipe.results},
        **asdict(recipe.options),
    }


def run_job(
    encoder: Encoder,
    recipe: Recipe,
    settings: dict[str, Any],
    recordings: Sequence[Recording],
    output: Path,
    runner: Runner,
) -> int:
    """Bring the output folder up to date, and return how many recordings failed."""
    suffixes = [result.suffix for result in recipe.results]
    check_names(recordings, suffixes)
    with closing(Manifest(output, settings)) as manifest:
        manifest.read()
        folder = OutputFolder(output, manifest, suffixes)
        waiting = [recording for recording in recordings if not folder.is_done(recording)]
        lengths = mapped(lambda one: _seconds(one.path, encoder.n_mels), waiting, min(encoder.threads, MOST_HELPERS))
        seconds = dict(zip(waiting, lengths, strict=True))
        expected = sum(recipe.expected_bytes(encoder.model, length) for length in seconds.values())
        say(
            f"{len(waiting)} of {len(recordings)} files to encode, {sum(seconds.values()) / 3600:.2f} hours of audio; "
            f"expecting to use {size_in_words(expected)} of disk, with {size_in_words(folder.free_bytes())} free"
        )
        try:
            with folder.staging() as staging:
                failures = _encode(seconds, folder, staging, runner) if waiting else 0
        except OSError as error:
            cause = error.strerror or error
            raise MelencError(f"{output} cannot be written: {cause}; what is finished is kept: run again") from error
    print(
        f"{output}: {len(waiting) - failures} encoded, {len(recordings) - len(waiting)} up to date, {failures} failed"
    )
    return failures


def _seconds(path: Path, n_mels: int) -> float:
    try:
        if not path.is_file():
            return 0
        return read_npy(path).size / n_mels / FRAMES_PER_SECOND if is_mel(path) else stated_seconds(path)
    except (MelencError, OSError):
        return 0  # it is reported when its turn comes


def _encode(seconds: dict[Recording, float], folder: OutputFolder, staging: Path, runner: Runner) -> int:
    failures = []

    def fail(recording: Recording, reason: str) -> None:
        failures.append(recording)
        say(f"melenc: {reason}" if recording.path.name in reason else f"melenc: {recording.path}: {reason}")

    def report(outcome: Outcome) -> None:
        progress.advance(outcome.recording)
        if isinstance(outcome, Failed):
            return fail(*outcome)
        try:
            folder.commit(outcome)
        except MelencError as error:
            fail(outcome.recording, str(error))

    with closing(Progress(seconds)) as progress:
        runner(list(seconds), staging, report, progress.advance)
    return len(failures)
