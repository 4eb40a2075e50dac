"""The output folder: what is left to do in it, and how staged results take their final names."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..engine.errors import MelencError
from .inputs import Recording, real
from .manifest import Entry, Manifest
from .worker import Staged

STAGING = ".melenc-staging"


class OutputFolder:
    def __init__(self, path: Path, manifest: Manifest, suffixes: Sequence[str]) -> None:
        self.path, self._manifest, self._suffixes = path, manifest, suffixes
        self._real = real(path)

    def is_done(self, recording: Recording) -> bool:
        """Whether the recording's results are there and current. Raises if writing them would lose something."""
        self._check_ours(recording.name, errno.ENAMETOOLONG)  # that fails this recording alone, in `commit`
        entries = self._manifest.entries.get(recording.name)
        targets = {suffix: self.path / (recording.name + suffix) for suffix in self._suffixes}
        if not entries or not any(target.exists() for target in targets.values()):
            return False
        last = entries[-1]
        if last.input.describes(recording.path):
            return all(suffix in last.outputs and last.outputs[suffix].describes(targets[suffix]) for suffix in targets)
        if last.source != self._source(recording):
            earlier = os.path.normpath(f"{self._real}/{last.source}")
            raise MelencError(
                f"the names of {recording.path} and {earlier}, encoded earlier, collide: "
                f"use another folder, or delete {', '.join(map(str, targets.values()))}"
            )
        return False

    def _check_ours(self, name: str, *harmless: int) -> None:
        for suffix in self._suffixes:
            target = self.path / (name + suffix)
            try:
                target.lstat()
            except OSError as error:
                if error.errno in (errno.ENOENT, *harmless):
                    continue
                raise MelencError(f"{target} cannot be written: {error.strerror}") from error
            stamps = (entry.outputs.get(suffix) for entry in reversed(self._manifest.entries.get(name, [])))
            if not any(stamp and stamp.describes(target) for stamp in stamps):
                raise MelencError(f"{target} exists, and this job did not write it as it is now: move it or delete it")

    def _source(self, recording: Recording) -> str:
        return os.path.relpath(real(recording.path.parent) / recording.path.name, self._real)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder for unfinished files. Whatever a killed job left in it goes."""
        self._manifest.begin()
        staging = self._real / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(exist_ok=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def commit(self, staged: Staged) -> None:
        name = staged.recording.name
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        self._check_ours(name)  # again: a file may have appeared, or this disk may not tell a.wav from A.wav
        stamps = {suffix: stamp for suffix, (_, stamp) in staged.outputs.items()}
        self._manifest.add(Entry(name, self._source(staged.recording), staged.input, stamps))
        for suffix, (path, _) in staged.outputs.items():
            path.replace(self.path / (name + suffix))

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self._real, *self._real.parents) if path.exists())).free
