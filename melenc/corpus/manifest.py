"""The record of what an output folder holds: a line of settings, then a line for each finished input.

A line is on the disk before its files take their final names. So whenever the job stops, each file under a final
name is on record, and a line whose files never arrived only means that its input is encoded again.
"""

import fcntl
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from ..engine.errors import MelencError

MANIFEST = "melenc-manifest.jsonl"
FORMAT, VERSION = "melenc-corpus", 1
OPENING = b'{"format": "%s"' % FORMAT.encode()
LONGEST_LINE = 1 << 20


class Stamp(NamedTuple):
    """A file's content. The times save reading it again, and the digest serves when a copy has changed them."""

    size: int
    mtime_ns: int
    ctime_ns: int | None  # None for an output, because renaming changes it
    sha256: str

    @staticmethod
    def of(path: Path) -> "Stamp":
        status = path.stat()
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest)

    def describes(self, path: Path) -> bool:
        try:
            status = path.stat()
            if status.st_size != self.size or not path.is_file():
                return False
            is_untouched = status.st_mtime_ns == self.mtime_ns and self.ctime_ns in (None, status.st_ctime_ns)
            return is_untouched or Stamp.of(path).sha256 == self.sha256
        except OSError:
            return False


class Entry(NamedTuple):
    name: str
    source: str  # relative to the output folder
    input: Stamp
    outputs: Mapping[str, Stamp]  # by suffix

    def as_json(self) -> dict[str, Any]:
        outputs = {suffix: stamp._asdict() for suffix, stamp in self.outputs.items()}
        return self._asdict() | {"input": self.input._asdict(), "outputs": outputs}

    @staticmethod
    def from_json(line: Any) -> "Entry":
        outputs = {suffix: Stamp(**stamp) for suffix, stamp in line["outputs"].items()}
        return Entry(line["name"], line["source"], Stamp(**line["input"]), outputs)


class Manifest:
    """It changes nothing on the disk before `begin`, and holds a lock until `close` or the death of the process."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._path, self._settings = folder / MANIFEST, settings
        self._file: BinaryIO | None = None
        self._whole_bytes = 0  # a kill or a full disk can leave part of a line after these
        self._lacks_newline = False  # an editor may drop the last one
        self.entries: dict[str, list[Entry]] = defaultdict(list)  # by name, oldest first

    def read(self) -> None:
        if not self._path.exists():
            return
        file = self._open("r+b")
        first = file.readline(LONGEST_LINE)
        if not first.endswith(b"\n") and OPENING.startswith(first[: len(OPENING)]):
            return
        recorded = self._recorded_settings(first)
        whole_bytes = file.tell()
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 2):
            try:
                if line.strip():
                    entry = Entry.from_json(json.loads(line))
                    self.entries[entry.name].append(entry)
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
                if not line.endswith(b"\n") and len(line) < LONGEST_LINE:
                    break
                raise MelencError(f"{self._path} is damaged in line {number}: delete that line") from error
            whole_bytes, self._lacks_newline = file.tell(), not line.endswith(b"\n")
        if self.entries:  # otherwise there is nothing to mix with, and the manifest starts again
            self._whole_bytes = whole_bytes
            self._check_same(recorded)

    def _recorded_settings(self, line: bytes) -> Mapping[str, Any]:
        header = None
        with suppress(ValueError, RecursionError):
            header = json.loads(line)
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise MelencError(f"{self._path} exists, and melenc did not write it")
        if header.get("version") != VERSION:
            raise MelencError(f"{self._path} has format version {header.get('version')!r}; this melenc reads {VERSION}")
        return header

    def _check_same(self, recorded: Mapping[str, Any]) -> None:
        refusal = f"{self._path.parent} holds features made with"
        if recorded.get("weights") != self._settings["weights"]:
            raise MelencError(f"{refusal} another model or other weights ({recorded.get('model')}): use another folder")
        for key, value in self._settings.items():
            if key != "model" and recorded.get(key) != value:  # a model may be moved or renamed
                difference = f"{key}={recorded.get(key)} and not {value}"
                raise MelencError(f"{refusal} other settings, {difference}: use another folder")

    def _open(self, mode: Literal["r+b", "x+b"]) -> BinaryIO:
        self._file = open(self._path, mode)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MelencError(f"another job is writing to {self._path.parent}") from None
        return self._file

    def begin(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        file = self._file or self._open("x+b")
        file.seek(self._whole_bytes)
        file.truncate()
        if not self._whole_bytes:
            self._append({"format": FORMAT, "version": VERSION, **self._settings})
        elif self._lacks_newline:
            file.write(b"\n")

    def add(self, entry: Entry) -> None:
        self._append(entry.as_json())

    def _append(self, value: Mapping[str, Any]) -> None:
        assert self._file
        self._file.write(json.dumps(value).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # a line that could not be written has been reported
                self._file.close()
